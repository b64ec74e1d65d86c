"""`trtfleet results`: print rows, or their Pareto front."""

from __future__ import annotations

import argparse
import logging
from typing import TYPE_CHECKING

from trtfleet.cli.output import MAIN_FIGURES, add_format_option, comma_separated, print_rows
from trtfleet.cli.targets import add_target_options, targets_from

if TYPE_CHECKING:
    import pandas as pd

logger = logging.getLogger(__name__)

_NAMING_COLUMNS = ("trial_id", "device_type", "model", "runtime", "precision", "calibrator")
_SUMMARY_COLUMNS = (*_NAMING_COLUMNS, "batch_size", *MAIN_FIGURES, "rate_per_gpu_per_s")


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folders", nargs="+", metavar="DIR", help="a folder or s3:// address")
    add(
        "--front",
        action="store_true",
        help="only the Pareto front: rows that no other beats in every objective",
    )
    add("--device", metavar="NAME", help="only this device type")
    add("--model", metavar="NAME", help="only this model")
    add("--columns", type=comma_separated, metavar="a,b", help="print these columns")
    add(
        "--objectives",
        type=comma_separated,
        metavar="a,b",
        help="the objectives of --front (default: the campaign's)",
    )
    add_format_option(parser)
    add_target_options(parser, ranks=False, note="Only rows within the limits given are printed.")


def print_summary(rows: pd.DataFrame, with_outcome: bool = False) -> None:
    """A table of each row's configuration and main figures."""
    from trtfleet.report.labels import metric_columns, with_variants

    columns = list(_SUMMARY_COLUMNS)
    columns.insert(columns.index("batch_size"), "variant")
    if "accuracy_partial" in rows and rows["accuracy_partial"].any():
        columns.insert(columns.index("accuracy") + 1, "accuracy_partial")
    after = columns.index("energy_mj_per_sample")
    columns[after:after] = metric_columns(rows)
    outcome = ["purpose", "status", "outdated", "error"] if with_outcome else []
    print_rows(with_variants(rows), "table", [*columns, *outcome])


def execute(arguments: argparse.Namespace) -> int:
    from trtfleet import results
    from trtfleet.report.labels import METRIC_COLUMNS, VARIANT_COLUMNS

    targets = targets_from(arguments, None)
    objectives = arguments.objectives or results.campaign_objectives(*arguments.folders)
    shown = arguments.columns
    is_summary = arguments.format == "table" and not shown
    summarised = [*_SUMMARY_COLUMNS, *VARIANT_COLUMNS, *METRIC_COLUMNS, "accuracy_partial"]
    wanted = summarised if is_summary else shown
    if arguments.front:
        rows = results.load_front(
            *arguments.folders,
            objectives=objectives,
            targets=targets,
            columns=wanted,
            device=arguments.device,
            model=arguments.model,
        )
    else:
        rows = results.load_results(*arguments.folders)
        results.check_columns(shown or ())
        rows = results.select_rows(rows, arguments.device, arguments.model)
        results.check_targets(rows, targets, *arguments.folders)
        if targets.limits():
            rows = rows[results.meets_targets(rows, targets)]

    if is_summary:
        print_summary(rows, with_outcome=not arguments.front)
        _tell_of_logs(rows, arguments.folders)
    else:
        print_rows(rows[shown] if shown else rows, arguments.format)
    if rows.empty and (arguments.front or targets.limits()):
        why = "No row meets the targets." if targets.limits() else "No trial has succeeded."
        logger.warning(why)
        return 1
    return 0


def _tell_of_logs(rows: pd.DataFrame, folders: list[str]) -> None:
    """The table shows only the start of each error, and so not where its log is."""
    from trtfleet.records.trial import split_log_note
    from trtfleet.results import open_store

    if "error" in rows and any(split_log_note(it)[1] for it in rows["error"].dropna()):
        folder = open_store(folders[0]) if len(folders) == 1 else "DIR"
        logger.info("The builder's log of a failed trial is %s/logs/TRIAL_ID.log.", folder)
