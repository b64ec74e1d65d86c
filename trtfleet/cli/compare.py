"""`trtfleet compare`: list what changed, and fail on a regression."""

from __future__ import annotations

import argparse
import logging
from typing import NamedTuple

from trtfleet.cli.output import add_format_option, comma_separated, print_rows
from trtfleet.records.columns import Cells
from trtfleet.records.errors import InputError
from trtfleet.records.scales import SHARE, Scale

logger = logging.getLogger(__name__)


class _Threshold(NamedTuple):
    value: float | None = None
    is_percentage: bool = False


def _threshold(text: str) -> _Threshold:
    try:
        number = float(text.removesuffix("%"))
    except ValueError:
        raise argparse.ArgumentTypeError(f"write {text!r} as 0.05 or 5%") from None
    return _Threshold(number / 100, True) if text.endswith("%") else _Threshold(number)


def _share(text: str) -> float | None:
    number, is_percentage = _threshold(text)
    # Mostly meant as a percentage, and the gate would then never close.
    if number and number >= 1 and not is_percentage:
        raise argparse.ArgumentTypeError(f"write {text} as {text}% or {100 * number:g}%")
    return number


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("before", metavar="DIR", help="the earlier results")
    parser.add_argument("after", metavar="DIR", nargs="?", help="the later results")
    parser.add_argument(
        "--runtimes",
        type=comma_separated,
        metavar="BEFORE,AFTER",
        help="the two runtimes to compare; not needed for one folder that has just two",
    )
    parser.add_argument(
        "--threshold",
        type=_share,
        default="5%",
        metavar="X",
        help="the rise in latency or energy past which a change is a regression (default: 5%%)",
    )
    parser.add_argument(
        "--accuracy-threshold",
        type=_threshold,
        default=_Threshold(),
        metavar="X",
        help="the loss of accuracy that is a regression, in the metric's unit (default: "
        "0.005 for a share, "
        "else 0.5%% of the figure)",
    )
    parser.add_argument(
        "--allow-incomparable",
        action="store_true",
        help="pass although some figures cannot be compared, as after a change of data",
    )
    parser.add_argument("--all", action="store_true", help="also list what did not change")
    add_format_option(parser)


def execute(arguments: argparse.Namespace) -> int:
    from trtfleet.report.comparison import CONFIGURATION_COLUMNS, compare
    from trtfleet.results import to_rows

    changes = compare(
        arguments.before,
        arguments.after,
        runtimes=arguments.runtimes,
        threshold=arguments.threshold,
        accuracy_threshold=arguments.accuracy_threshold.value,
    )
    units = sorted(set(changes["accuracy_unit"].dropna()) - {SHARE})
    if units and arguments.accuracy_threshold.is_percentage:
        raise InputError(
            f"--accuracy-threshold is a percentage, but a metric's unit is {units[0]}. "
            "Give it in that unit, with no percent sign."
        )
    listed = changes if arguments.all else changes[changes["verdict"] != "same"]
    if arguments.format != "table":
        print_rows(listed, arguments.format)
    elif len(listed):
        table = listed.assign(runtime=listed["runtime_after"].fillna(listed["runtime_before"]))
        table["change"] = list(map(_worded_change, to_rows(listed)))
        figures = ["runtime", "quantity", "before", "after", "change", "note"]
        print_rows(table, "table", ["verdict", *CONFIGURATION_COLUMNS, *figures])
    tally = changes["verdict"].value_counts(sort=False)
    counts = ", ".join(f"{verdict} {count}" for verdict, count in tally.items())
    logger.info("Compared %d figures: %s.", len(changes), counts)
    if "incomparable" in tally and not arguments.allow_incomparable:
        logger.warning(
            "What cannot be compared does not pass. Measure both sides alike, or give "
            "--allow-incomparable."
        )
        return 1
    return 1 if "regression" in tally else 0


def _worded_change(row: Cells) -> str | None:
    if row["change"] is None:
        return None
    if row["quantity"] != "accuracy":
        return f"{row['change']:+.1%}"
    scale = Scale.of_row(row)
    change = scale.show_difference(row["change"], "+", decimals=2)
    return change if scale.direction == "higher" else f"{change} (lower is better)"
