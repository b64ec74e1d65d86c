"""`trtfleet explain`: where an engine's time goes, or where its outputs go wrong."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from trtfleet.cli.output import add_format_option, print_rows
from trtfleet.records.errors import InputError, printable
from trtfleet.records.layers import Layer


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "%(prog)s DIR TRIAL [TRIAL] [--format FORMAT]\n"
        "       %(prog)s DIR TRIAL --bisect [--campaign FILE] [--format FORMAT]\n"
        "       %(prog)s FILE... [--against FILE...] [--format FORMAT]"
    )
    parser.add_argument(
        "sources",
        nargs="+",
        metavar="DIR TRIAL | FILE",
        help="a results folder and one or two trial ids, or the exports or log of a trtexec run",
    )
    parser.add_argument(
        "--against",
        nargs="+",
        default=[],
        metavar="FILE",
        help="the files of a second trtexec run, to compare with",
    )
    parser.add_argument(
        "--bisect",
        action="store_true",
        help="build engines here to find the layer at which a wrong_output trial goes wrong",
    )
    parser.add_argument(
        "--campaign",
        metavar="FILE",
        help="with --bisect: the campaign file, if the model or its data have moved",
    )
    add_format_option(parser)


def execute(arguments: argparse.Namespace) -> int:
    from trtfleet.report.explanation import explain, explain_trtexec, model_nodes, short_name

    location, *trials = arguments.sources
    if arguments.bisect or arguments.campaign:
        if len(trials) != 1 or arguments.against or not arguments.bisect:
            raise InputError("To bisect, write: trtfleet explain DIR TRIAL --bisect")
        return _bisect(location, trials[0], arguments)
    if Path(location).is_dir() or "://" in location:
        if not 1 <= len(trials) <= 2 or arguments.against:
            raise InputError(
                "After a results folder, give one or two trial ids. `trtfleet results` lists them."
            )
        explanation = explain(location, *trials)
    else:
        explanation = explain_trtexec(arguments.sources, arguments.against)

    layers = explanation.layers
    is_table = arguments.format == "table"
    if is_table and "time_share" in layers:
        origins = layers["onnx_nodes"].map(
            lambda nodes: ", ".join(model_nodes(nodes.split(", "))), na_action="ignore"
        )
        layers = layers.assign(
            share=layers["time_share"].map("{:.1%}".format, na_action="ignore"),
            asked=layers["requested_precision"],
            built=layers["precision"],
            kind=layers["kind"].mask(layers["is_reformat"], "reformat"),
            # TensorRT names most layers after their nodes.
            onnx_origin=origins.fillna(layers["layer"].map(lambda name: short_name(Layer(name)))),
        )[["share", "time_ms", "asked", "built", "kind", "onnx_origin", "kernel"]]
    print_rows(layers, arguments.format)
    _print_findings(explanation.findings, is_table)
    return 0


def _bisect(location: str, trial: str, arguments: argparse.Namespace) -> int:
    from trtfleet.report.bisection import bisect

    found = bisect(location, trial, arguments.campaign)
    print_rows(found.builds, arguments.format, ["engine", "status", "samples", "output_error"])
    rules = ["", *found.rules.strip().split("\n")] if found.rules else []
    _print_findings([*found.findings, *rules], arguments.format == "table")
    return 0 if found.nodes else 1


def _print_findings(lines: list[str], is_table: bool) -> None:
    """Last, where a long table leaves them on the screen."""
    findings = "\n".join(printable(line).replace("\n", " ") for line in lines)
    print(f"\n{findings}" if is_table else findings, file=sys.stdout if is_table else sys.stderr)
