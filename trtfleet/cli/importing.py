"""`trtfleet import`."""

from __future__ import annotations

import argparse
import logging

logger = logging.getLogger(__name__)


def _pair(text: str, at_last: bool) -> tuple[str, str]:
    left, mark, right = text.rpartition("=") if at_last else text.partition("=")
    if not (left.strip() and mark and right.strip()):
        raise argparse.ArgumentTypeError(f"{text!r} needs a name on each side of '='")
    return left.strip(), right.strip()


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "files",
        nargs="+",
        metavar="FILE",
        help="trtfleet's CSV or Parquet, TensorRT-MASE's CSV, the JSON of `trtexec --exportTimes`, "
        "or any table",
    )
    parser.add_argument("--out", required=True, metavar="DIR", help="the results folder to add to")
    parser.add_argument(
        "--column",
        action="append",
        default=[],
        type=lambda text: _pair(text, at_last=True),
        metavar="THEIRS=OURS",
        help="what a column holds, as in mean_us=latency_us or tokens=dims.tokens; repeatable",
    )
    group = parser.add_argument_group("what a file does not say")
    group.add_argument(
        "--device", metavar="NAME", help="the GPU (default: the folder's name, if that is a GPU's)"
    )
    group.add_argument("--model", metavar="NAME", help="the model that was measured")
    group.add_argument("--precision", metavar="P", help="its precision, such as fp16")
    group.add_argument("--batch-size", type=int, metavar="N", help="its batch size")
    group.add_argument(
        "--decimal",
        metavar="MARK",
        help="the decimal mark, point or comma, where 2,400 is ambiguous",
    )
    group.add_argument(
        "--set",
        action="append",
        default=[],
        type=lambda text: _pair(text, at_last=False),
        metavar="OURS=VALUE",
        help="any other column, as in accuracy_metric=top1; repeatable",
    )


def execute(arguments: argparse.Namespace) -> int:
    from trtfleet.results.importing import import_results

    values = {"precision": arguments.precision, "batch_size": arguments.batch_size}
    summary = import_results(
        arguments.files,
        arguments.out,
        device=arguments.device,
        model=arguments.model,
        columns=dict(arguments.column),
        values=values | dict(arguments.set),
        decimal=arguments.decimal,
    )
    passed_over = f"{summary.repeated} repeated, {summary.empty} with no measured time"
    logger.info("Rows imported: %d. Passed over: %s.", summary.added, passed_over)
    return 0
