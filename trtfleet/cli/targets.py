"""The options that override a campaign's `[targets]`, and those that give prices."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Iterable

from trtfleet.records.errors import InputError
from trtfleet.records.settings import validate
from trtfleet.records.targets import OBJECTIVES, Targets

_LIMITS = {
    "max_latency_ms": "the highest median latency of one batch",
    "max_p99_ms": "the highest 99th percentile of one batch's latency",
    "min_throughput": "the lowest throughput, in samples a second",
    "min_accuracy": "the lowest accuracy, for a metric where higher is better; 0.9 is 90%%",
    "max_error": "the highest error, for a metric where lower is better, such as WER",
    "max_accuracy_drop": "the largest loss of accuracy against FP32; 0.01 is one point",
    "max_energy_mj": "the most energy for one sample, in millijoules",
    "max_memory_mib": "the most GPU memory, in MiB",
}


def add_target_options(
    parser: argparse.ArgumentParser,
    *,
    ranks: bool = True,
    keys: Iterable[str] = tuple(_LIMITS),
    note: str = "Each replaces the same key of the campaign's [targets].",
) -> None:
    group = parser.add_argument_group("targets", note)
    for key in keys:
        group.add_argument(f"--{key.replace('_', '-')}", type=float, metavar="X", help=_LIMITS[key])
    if ranks:
        meaning = f"how to rank those that meet the targets: {', '.join(OBJECTIVES)}"
        group.add_argument("--rank-by", choices=list(OBJECTIVES), metavar="OBJECTIVE", help=meaning)


def targets_from(arguments: argparse.Namespace, base: Targets | None) -> Targets:
    """`base` with the options that were given in place of its own values."""
    options = vars(arguments)
    given = {key: options[key] for key in Targets.model_fields if options.get(key) is not None}
    return validate(Targets, (base or Targets()).model_dump() | given, "the command line")


def add_price_option(parser: argparse._ActionsContainer, purpose: str) -> None:
    parser.add_argument(
        "--price",
        action="append",
        default=[],
        type=_price,
        metavar="DEVICE=PER_HOUR",
        help=f"{purpose}; repeatable",
    )


def named_value(text: str) -> tuple[str, str]:
    name, mark, value = text.partition("=")
    if not (name and mark and value):
        raise argparse.ArgumentTypeError(f"{text!r} needs something on each side of '='")
    return name, value


def _price(text: str) -> tuple[str, float]:
    name, value = named_value(text)
    try:
        return name, float(value)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{value!r} is not a number; write T4=0.35") from None


def add_dim_option(add: Callable[..., object], help: str) -> None:
    add("--dim", action="append", default=[], metavar="NAME=SIZE", help=help)


def dims_from(arguments: argparse.Namespace) -> dict[str, int]:
    dims = {}
    for text in arguments.dim:
        name, _, size = text.partition("=")
        if not size.isdecimal():
            raise InputError(f"--dim {text} gives no size. Write it as --dim sequence=128.")
        dims[name] = int(size)
    return dims
