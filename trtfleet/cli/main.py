"""The entry point: picks a command, and turns errors into messages and exit statuses."""

from __future__ import annotations

import argparse
import atexit
import gc
import importlib
import io
import logging
import sys
from collections.abc import Sequence

from trtfleet import __version__
from trtfleet.cli.output import checked_stdout
from trtfleet.records.errors import LogFormatter, TrtfleetError, printable
from trtfleet.records.faults import machine_faults
from trtfleet.records.interrupts import Terminated, interrupted_by_sigterm

# Command: (module with `configure(parser)` and `execute(arguments) -> int`, summary).
# Only the chosen command's module is imported, so that `--help` stays quick.
COMMANDS = {
    "demo": ("demo", "train a small model and sweep it on this machine"),
    "init": ("init", "inspect a model and its data, and write a campaign for them"),
    "check": ("check", "say whether a model builds on a GPU that you lack, and how fast it runs"),
    "run": ("run", "run or resume a campaign"),
    "submit": ("submit", "send a campaign to a Ray cluster as a job"),
    "jobs": ("jobs", "follow, stop or fetch a submitted campaign"),
    "devices": ("devices", "list the devices that a cluster has"),
    "doctor": ("doctor", "check the driver, CUDA, TensorRT and NVML"),
    "results": ("results", "print a campaign's rows or its Pareto front"),
    "capacity": ("capacity", "say how many of which GPU carry your traffic within a p99"),
    "dashboard": ("dashboard", "serve optuna-dashboard for a campaign"),
    "report": ("report", "write an HTML report"),
    "compare": ("compare", "find regressions between two campaigns or runtimes"),
    "explain": ("explain", "show where an engine's time goes, layer by layer"),
    "export": ("export", "export the chosen engine, with a script that runs it"),
    "import": ("importing", "bring outside measurements into a results folder"),
    "quantize": ("quantize", "rewrite an ONNX model in another precision"),
    "train": ("train", "train or fine-tune a model with Lightning"),
    "recommender": ("recommender", "train or evaluate a recommender"),
    "recommend": ("recommend", "say which configuration meets your targets"),
    "cache": ("cache", "show or clear the cache"),
    "schema": ("schema", "print the campaign file's JSON Schema, for your editor"),
    "completion": ("completion", "print a script that completes commands in your shell"),
}


def build_parser(*chosen: str | None) -> argparse.ArgumentParser:
    """The parser of every command's name, and of the arguments of those `chosen`."""
    parser = argparse.ArgumentParser(
        prog="trtfleet",
        description="Find the TensorRT engine to ship on each kind of GPU that you own.",
        epilog="Exit status: 0 for success; 1 if the work failed or the answer is no, as when "
        "nothing meets the targets; 2 for bad input. To begin: trtfleet init MODEL --data PATH",
    )
    parser.add_argument("--version", action="version", version=f"trtfleet {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, (module_name, summary) in COMMANDS.items():
        subparser = commands.add_parser(name, help=summary, description=summary)
        if name in chosen:
            module = importlib.import_module(f"trtfleet.cli.{module_name}")
            module.configure(subparser)
            subparser.set_defaults(execute=module.execute)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Not every pipe is UTF-8.
    atexit.register(gc.freeze)  # Collecting PyTorch's objects would hold up the exit by a second.
    words = list(sys.argv[1:] if argv is None else argv)
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(LogFormatter())
    logger = logging.getLogger("trtfleet")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        with interrupted_by_sigterm(), machine_faults(trust_ours=True), checked_stdout():
            arguments = build_parser(words[0] if words else None).parse_args(words)
            status: int = arguments.execute(arguments)
        return status
    except TrtfleetError as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        return error.exit_status
    except Terminated:
        print("terminated", file=sys.stderr)
        return 143
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:  # The reader, such as `head`, has had enough.
        return 0
    finally:
        logger.removeHandler(handler)
