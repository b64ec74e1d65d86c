"""`trtfleet run`: run or resume a campaign."""

from __future__ import annotations

import argparse
import logging
import shlex
import sys
from dataclasses import asdict
from typing import TYPE_CHECKING

from trtfleet.cli.campaign_flags import add_campaign_options, overrides_from, path
from trtfleet.cli.output import add_format_option, print_rows
from trtfleet.records.errors import printable

if TYPE_CHECKING:
    import pandas as pd

    from trtfleet.records.campaign import Campaign

logger = logging.getLogger(__name__)


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "campaign",
        metavar="CAMPAIGN|MODEL",
        help="a campaign's .toml file; or a model: an ONNX file, a name such as timm:resnet50, or "
        "FILE.py:FUNCTION",
    )
    add(
        "--out",
        type=path,
        metavar="DIR",
        help="where results go; a campaign that is there is resumed (default: runs/NAME)",
    )
    add("--address", metavar="HOST:PORT", help="a Ray cluster's head (default: only this machine)")
    add("--dry-run", action="store_true", help="check it and show the plan, but build nothing")
    add("--retry-failed", action="store_true", help="run the trials again that failed earlier")
    add("--verbose", action="store_true", help="print the builder's log as each engine is built")
    add_format_option(parser)
    add_campaign_options(parser)
    parser.epilog = "With a campaign file, a flag replaces the file's key of the same name."


def execute(arguments: argparse.Namespace) -> int:
    from trtfleet.records.campaign import load_campaign

    campaign = load_campaign(arguments.campaign, overrides_from(arguments, arguments.campaign))
    if arguments.dry_run:
        _print_plan(campaign, arguments)
        return 0
    return run_and_print(
        campaign,
        arguments.out,
        arguments.address,
        arguments.format,
        arguments.retry_failed,
        arguments.verbose,
    )


def run_and_print(
    campaign: Campaign,
    out: str | None,
    address: str | None = None,
    format: str = "table",
    retry_failed: bool = False,
    verbose: bool = False,
) -> int:
    """Run a campaign with its progress shown, print its front, and return the exit status."""
    from trtfleet import results, search
    from trtfleet.api import REPORT_FILE, run
    from trtfleet.cli.capacity import print_fleet
    from trtfleet.cli.progress import live_display
    from trtfleet.cli.results import print_summary
    from trtfleet.serving.sizing import fleet_for

    place = search.locate(campaign, out)
    try:
        with live_display() as watch:
            rows = run(
                campaign, out, address, watch=watch, retry_failed=retry_failed, verbose=verbose
            )
    except KeyboardInterrupt:
        logger.info("Stopped. Every finished trial is stored, and the same command resumes.")
        raise
    where = shlex.quote(str(results.ResultStore(place.results)))
    front = results.pareto_front(rows, campaign.search.objectives)
    if format != "table":
        print_rows(front, format)
    if front.empty:
        _warn_of_shortfalls(rows, campaign)
        logger.warning("No trial succeeded. For the causes: trtfleet results %s", where)
        return 1
    if format == "table":
        _say("\nThe Pareto front:")
        print_summary(front)
    sys.stdout.flush()
    ranked = results.rank(rows, campaign.targets)
    _say_picks(ranked, rows, campaign)
    if campaign.serving and len(ranked) and format == "table":
        _say(f"\nTo carry {campaign.serving.rate_per_s:g} requests a second:")
        print_fleet(fleet_for(ranked.drop_duplicates("group"), campaign.serving))
        sys.stdout.flush()
    steps = {
        str(place.folder / REPORT_FILE): "open it in a browser",
        f"trtfleet results {where}": "every row",
        f"trtfleet dashboard {shlex.quote(str(place.folder))}": "the Optuna studies",
    }
    if campaign.serving:
        steps[f"trtfleet capacity {where} --rate N --max-p99-ms X"] = "other traffic"
    if ranked.empty:
        steps[f"trtfleet recommend {where}"] = "the nearest misses"
    elif campaign.storage.keep_engines != "none":
        steps |= _export_step(ranked, where)
    width = max(map(len, steps))
    _say("\nNext:", *(f"  {step:<{width}}  # {meaning}" for step, meaning in steps.items()))
    if ranked.empty:
        logger.warning("No configuration meets the targets.")
    return int(_lacks_a_baseline(rows, campaign) or ranked.empty)


def _lacks_a_baseline(rows: pd.DataFrame, campaign: Campaign) -> bool:
    """Warn of each existing engine that could not be measured, and say whether there is one."""
    from trtfleet.report.baselines import unmeasured

    causes = unmeasured(rows, campaign.models)
    for cause in causes:
        logger.warning("%s", cause)
    return bool(causes)


def _export_step(ranked: pd.DataFrame, where: str) -> dict[str, str]:
    """`export` takes the one pick by itself. PyTorch has no engine, and several need a choice."""
    from trtfleet.records.capabilities import baseline_backends

    picks = ranked.drop_duplicates("group")["trial_id"]
    engines = ranked[~ranked["backend"].isin(baseline_backends())]["trial_id"]
    if engines.empty:
        return {}
    best = engines.iloc[0]
    if list(picks) == [best]:
        return {f"trtfleet export {where} --to shipped": "the engine that was measured"}
    meaning = "the engine of one pick" if best in set(picks) else "the best engine"
    return {f"trtfleet export {where} --trial {best} --to shipped": meaning}


def _say_picks(ranked: pd.DataFrame, rows: pd.DataFrame, campaign: Campaign) -> None:
    from trtfleet.report.answers import accuracy_warning, against_existing, answer
    from trtfleet.report.baselines import baseline_rows
    from trtfleet.report.labels import describe, with_variants
    from trtfleet.results import to_rows

    existing = baseline_rows(rows)
    _say(f"\nBest by {campaign.targets.rank_by}:" if len(ranked) else "")
    for _, group in ranked.groupby("group"):
        (row,) = to_rows(with_variants(group.iloc[:1], among=rows))
        _say(f"  {row['device_type']}: {describe(row)} (trial {row['trial_id']})")
        if len(existing) and (words := against_existing(answer(group, campaign.targets, existing))):
            _say(f"    {words}")
        if warning := accuracy_warning(group, campaign.targets):
            logger.warning("%s", warning)
        if row["gpu_shared"]:
            logger.warning(
                "Another process was on the GPU while this pick was measured, so its latency and "
                "energy may be too high. If that process was busy, run again in a new --out."
            )
    _warn_of_shortfalls(rows, campaign)


def _warn_of_shortfalls(rows: pd.DataFrame, campaign: Campaign) -> None:
    from trtfleet.report.answers import shortfalls, slower_than_fp16
    from trtfleet.results import current_rows

    for shortfall in (*slower_than_fp16(rows), *shortfalls(rows, campaign.targets)):
        logger.warning("%s", shortfall)
    for device_type, models in current_rows(rows).groupby("device_type")["model"]:
        if untried := [it.name for it in campaign.models if it.name not in set(models)]:
            logger.warning("No trial of %s has run on %s.", ", ".join(untried), device_type)


def _print_plan(campaign: Campaign, arguments: argparse.Namespace) -> None:
    import pandas as pd

    from trtfleet import search

    plans = search.plan(
        campaign, arguments.out, arguments.address, retry_failed=arguments.retry_failed
    )
    rows = [
        {**asdict(it), "runtimes": ", ".join(it.runtimes), "left_out": "; ".join(it.left_out)}
        for it in plans
    ]
    columns = ["device_type", "cards", "configurations", "measured", "trials", "runtimes"]
    print_rows(pd.DataFrame(rows), arguments.format, columns)
    for plan in plans if arguments.format == "table" else ():
        if plan.left_out:
            print(printable(f"\n{plan.device_type} cannot run:"))
            print(*(printable(f"  {reason}") for reason in plan.left_out), sep="\n")
    if minutes := campaign.search.minutes:
        logger.info("Each device type stops searching after %g minutes.", minutes)


def _say(*lines: str) -> None:
    print(*map(printable, lines), sep="\n", file=sys.stderr)
