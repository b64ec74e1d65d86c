"""`trtfleet check`: will it build on that GPU, and how fast will it be?"""

from __future__ import annotations

import argparse
import logging
from typing import TYPE_CHECKING, Any

from trtfleet.cli.campaign_flags import add_data_option, add_space_options, overrides_from
from trtfleet.cli.output import add_format_option, comma_separated, print_rows, with_interval
from trtfleet.cli.targets import add_dim_option, add_target_options
from trtfleet.records.errors import printable

if TYPE_CHECKING:
    import pandas as pd

logger = logging.getLogger(__name__)

_WITH_INTERVALS = ("latency_ms", "throughput_per_s", "energy_mj_per_sample")


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "campaign",
        metavar="MODEL",
        help="an ONNX file, a name such as timm:resnet50, or a campaign",
    )
    add(
        "--target",
        type=comma_separated,
        default=[],
        metavar="GPU[,GPU]",
        help="the GPUs to check for, such as T4,L4",
    )
    add_data_option(add)
    add_space_options(add)
    add_dim_option(add, "the size of a dynamic dimension, such as sequence=128; repeatable")
    add(
        "--runtime",
        choices=["tensorrt", "tensorrt-rtx"],
        help="tensorrt checks against its documented operators, and tensorrt-rtx compiles "
        "the model (default: compile where possible)",
    )
    add(
        "--results",
        action="append",
        default=[],
        metavar="DIR",
        help="a folder of your own results, to improve the predictions; repeatable",
    )
    add("--write-campaign", metavar="FILE", help="write a campaign that measures each GPU's pick")
    add_target_options(parser)
    add_format_option(parser)


def execute(arguments: argparse.Namespace) -> int:
    from trtfleet.checking import check
    from trtfleet.cli.progress import live_display
    from trtfleet.records.campaign import load_campaign

    campaign = load_campaign(arguments.campaign, overrides_from(arguments, arguments.campaign))
    targets = campaign.targets
    with live_display():
        rows = check(
            campaign,
            arguments.target,
            runtime=arguments.runtime,
            results=arguments.results,
            verifying_campaign=arguments.write_campaign,
        )
    builds = rows["status"] == "ok"
    print_rows(
        _table(rows, bool(targets.limits())) if arguments.format == "table" else rows,
        arguments.format,
    )
    if arguments.format == "table":
        print(printable("\n".join(["", *_notes(rows)])))
    misses = (
        bool(targets.limits()) and rows["chance"][builds].notna().any() and not rows["pick"].any()
    )
    if misses:
        logger.warning("Nothing is likely to meet the targets.")
    if arguments.write_campaign and not rows["pick"].any():
        logger.warning("There is no pick, so %s was not written.", arguments.write_campaign)
    return int(not builds.any())


def _table(rows: pd.DataFrame, has_limits: bool) -> pd.DataFrame:
    from trtfleet.results import to_rows

    cells: dict[str, Any] = {
        it: [with_interval(row, it) for row in to_rows(rows)] for it in _WITH_INTERVALS
    }
    cells["memory_mib"] = rows["memory_mib"].round()
    cells["chance"] = [f"{it:.0%}" if has_limits and it == it else None for it in rows["chance"]]
    cells["pick"] = ["*" if it else "" for it in rows["pick"]]
    several = [it for it in ("model",) if rows[it].nunique() > 1]
    if rows["input_shapes"].nunique() > rows.groupby(["model", "batch_size"]).ngroups:
        several.append("input_shapes")
    columns = ["device_type", *several, "precision", "batch_size", "status", *_WITH_INTERVALS]
    columns += ["memory_mib", "accuracy", "accuracy_drop", "chance", "pick"]
    return rows.assign(**cells)[columns]


def _notes(rows: pd.DataFrame) -> list[str]:
    """Each cause once, with the rows that it concerns."""
    from trtfleet.checking.building import caveat

    notes = []
    for (device, model, precision, error), failed in rows.groupby(
        ["device_type", "model", "precision", "error"], sort=False
    ):
        sizes = ", ".join(map(str, failed["batch_size"].unique()))
        notes.append(f"{device}, {model} in {precision} at batch {sizes}: {error}")
    for row in rows[rows["fits_in_memory"] == "perhaps"].itertuples():
        notes.append(
            f"{row.device_type}, {row.precision} at batch {row.batch_size} may not fit in memory."
        )
    built = rows[rows["checked_by"].str.contains("TensorRT")]
    for checked_by, judged in built.groupby("checked_by", sort=False):
        devices = ", ".join(judged["device_type"].unique())
        notes.append(f"{devices}: checked by {checked_by}. {caveat(str(checked_by))}")
    if rows["latency_ms"].notna().any():
        metrics = ", ".join(rows["accuracy_metric"].dropna().unique())
        notes.append(
            "Figures are predictions for TensorRT 10, with 90% intervals; * marks each GPU's pick. "
            + (
                f"Accuracy ({metrics}) was measured on the CPU."
                if metrics
                else "Give --data for accuracy."
            )
        )
    return notes
