"""`trtfleet recommend`."""

from __future__ import annotations

import argparse
import json
import logging
from typing import TYPE_CHECKING, Any

from trtfleet.cli.output import MAIN_FIGURES, add_format_option, print_rows, rounded, with_interval
from trtfleet.cli.targets import add_price_option, add_target_options, named_value, targets_from
from trtfleet.records.columns import Cells
from trtfleet.records.config import RUNTIME_OPTIONS
from trtfleet.records.targets import OBJECTIVES, Targets

if TYPE_CHECKING:
    import pandas as pd

logger = logging.getLogger(__name__)

_OWN_COLUMNS = ("model", "runtime", "precision", "batch_size", "dims", "options")
# Every row to which these apply has them, mostly at their defaults.
_USUAL_CHOICES = ("weight_granularity", "weight_rounding", "bias_correction", "settings_hash")
_HIDDEN_WHERE_ALIKE = {*_USUAL_CHOICES, *RUNTIME_OPTIONS}


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "folders",
        nargs="+",
        metavar="DIR",
        help="a folder of results or a trained recommender; given both, it adapts to the results",
    )
    add(
        "--device",
        metavar="NAME",
        help="the device type to recommend for (default: each that has rows)",
    )
    add("--model", metavar="NAME", help="only this model")
    add("--metric", metavar="NAME", help="the metric that --min-accuracy or --max-error refers to")
    add_price_option(parser, "rank the devices by cost per million inferences")
    add(
        "--method",
        choices=["predictor", "classifier", "measured"],
        default="predictor",
        help="predictor also ranks configurations that were not run (the default); classifier "
        "lets a neural network choose; measured ranks only what was run",
    )
    add("--top", type=int, default=5, metavar="N", help="entries for each device (default: 5)")
    add("--all", action="store_true", help="also list those that miss the targets")
    add("--write-campaign", metavar="FILE", help="write a campaign that measures the top picks")
    add(
        "--source",
        action="append",
        default=[],
        type=named_value,
        metavar="MODEL=SOURCE",
        help="with --write-campaign: the source of an imported model; repeatable",
    )
    add_target_options(parser)
    add_format_option(parser)


def execute(arguments: argparse.Namespace) -> int:
    from trtfleet import recommender
    from trtfleet.results import campaign_targets

    targets = targets_from(arguments, campaign_targets(*arguments.folders))
    if targets != targets.for_one_batch():
        logger.warning("This ranks single batches. For requests, ask `trtfleet capacity`.")
        targets = targets.for_one_batch()
    logger.info("%s", _describe_targets(targets, arguments))
    answer = recommender.recommend(
        *arguments.folders,
        targets=targets,
        device=arguments.device,
        model=arguments.model,
        metric=arguments.metric,
        prices=dict(arguments.price),
        method=arguments.method,
        top=arguments.top,
        everything=arguments.all,
    )
    picks = answer[answer["meets_targets"]]
    if answer.empty and arguments.method == "measured":
        logger.warning("No such measurement succeeded. Leave out --method to get predictions.")
    elif answer.empty:
        logger.warning("No configuration that has worked is known to run on this device.")
    elif picks.empty:
        logger.warning("Nothing meets the targets. These are the nearest misses.")
    elif arguments.write_campaign:
        recommender.write_verifying_campaign(
            picks.groupby("group").head(arguments.top),
            arguments.write_campaign,
            *arguments.folders,
            targets=targets,
            sources=dict(arguments.source),
        )
        logger.info("Measure these with `trtfleet run %s`.", arguments.write_campaign)
    print_rows(_table(answer, targets) if arguments.format == "table" else answer, arguments.format)
    return 1 if picks.empty else 0


def _describe_targets(targets: Targets, arguments: argparse.Namespace) -> str:
    """A campaign's own targets apply too, which the reader may have forgotten."""

    def origin(key: str) -> str:
        return "the campaign" if getattr(arguments, key, None) is None else "the command line"

    limits = ", ".join(f"{limit} (from {origin(limit.key)})" for limit in targets.limits())
    return f"Targets: {limits or 'no limits'}. Ranked by {targets.rank_by}."


def _table(answer: pd.DataFrame, targets: Targets) -> pd.DataFrame:
    """The main columns, with each interval beside its figure."""
    from trtfleet.report.labels import metric_columns
    from trtfleet.results import to_rows

    rows = to_rows(answer)
    asked = [limit.column for limit in targets.limits()] + [OBJECTIVES[targets.rank_by].column]
    figures = list(dict.fromkeys([*MAIN_FIGURES, *asked]))
    cells: dict[str, Any] = {
        **{column: [_figure(row, column) for row in rows] for column in figures},
        "variant": _variants(rows),
        "basis": [_basis(row) for row in rows],
        "chance": [_chance(row) if targets.limits() else None for row in rows],
    }
    table = answer.assign(**cells)
    columns = ["device_rank", "device_type", "rank", "model", "runtime", "precision", "variant"]
    needed = metric_columns(answer)
    columns += ["batch_size", "basis", "chance", *figures, *(needed or ["accuracy_metric"])]
    columns += ["cost_per_million"]
    # The campaign tells apart two models of one name, such as for CIFAR-10 and for ImageNet.
    telling = ("device_rank", "runtime", "accuracy_metric", "campaign")
    alike = [it for it in telling if table[it].nunique() < 2 and it not in needed]
    return table[[column for column in [*columns, "campaign", "missed"] if column not in alike]]


def _figure(row: Cells, column: str) -> str | None:
    if row["basis"] == "measured" and row[column] is not None:
        return rounded(row[column], 4)
    return with_interval(row, column)


def _basis(row: Cells) -> str:
    notes = {
        "imported": row["origin"] == "imported" and row["basis"] == "measured",
        "uncalibrated": row["calibrated"] is False,
        "partial accuracy": row["accuracy_partial"],
        "tie": row["tied"],
    }
    return ", ".join([row["basis"], *(note for note, applies in notes.items() if applies)])


def _chance(row: Cells) -> str | None:
    if row["basis"] == "measured":
        return None
    chance = row["chance"]
    return ">99%" if chance > 0.99 else "<1%" if chance < 0.01 else f"{chance:.0%}"


def _variants(rows: list[Cells]) -> list[str | None]:
    """What else tells each configuration from the others."""
    settings = []
    for row in rows:
        config = json.loads(row["config"] or "{}")
        own = {key: value for key, value in config.items() if key not in _OWN_COLUMNS}
        settings.append(config.get("dims", {}) | config.get("options", {}) | own)
    seen = {key: {str(it[key]) for it in settings if key in it} for key in _HIDDEN_WHERE_ALIKE}
    hidden = {key for key, values in seen.items() if len(values) < 2}
    shown = (
        [(k, v) for k, v in it.items() if v is not False and k not in hidden] for it in settings
    )
    return [" ".join(k if v is True else f"{k}={v}" for k, v in it) or None for it in shown]
