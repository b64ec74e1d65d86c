"""`trtfleet capacity`: how many of which GPU, for this traffic and this p99."""

from __future__ import annotations

import argparse
import logging
from typing import TYPE_CHECKING

from trtfleet.cli.output import add_format_option, print_rows
from trtfleet.cli.targets import add_price_option, add_target_options, targets_from
from trtfleet.records.errors import InputError
from trtfleet.records.targets import LIMIT_ROUNDING, LIMITS_BESIDE_SPEED

if TYPE_CHECKING:
    import pandas as pd

    from trtfleet.serving.traffic import Bursts, Trace

logger = logging.getLogger(__name__)

_SHOWN = (
    *("device_type", "model", "runtime", "precision", "variant", "accuracy", "buckets"),
    *("max_batch_size", "instances", "queue_delay_ms", "rate_per_gpu_per_s", "request_p99_ms"),
    *("gpus", "cost_per_month", "basis"),
)


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folders", nargs="+", metavar="DIR", help="a folder of results or a trained recommender")
    add(
        "--device",
        metavar="NAME",
        help="only this device type, which is predicted if it has no rows",
    )
    add("--model", metavar="NAME", help="only this model")
    add("--predict", action="store_true", help="also consider configurations that were not run")
    add_format_option(parser)
    group = parser.add_argument_group(
        "the traffic", "Each replaces the same key of the campaign's [serving]."
    )
    add = group.add_argument
    add("--rate", type=float, metavar="N", help="requests a second, on average")
    add(
        "--max-p99-ms",
        type=float,
        metavar="X",
        dest="limit_ms",
        help="the highest 99th percentile of a request's time, from its arrival to its answer",
    )
    add(
        "--headroom",
        type=float,
        metavar="SHARE",
        help="the share of each GPU's capacity to keep spare, such as 0.2",
    )
    add_price_option(group, "a GPU's hourly price, which gives the cost of a month")
    add = parser.add_argument_group(
        "arrivals", "By default, requests arrive at random (a Poisson process)."
    ).add_argument
    add(
        "--burst-factor",
        type=float,
        metavar="X",
        help="how many times the average rate a burst reaches",
    )
    add("--burst-s", type=float, metavar="S", help="how many seconds a burst lasts (default: 1)")
    add(
        "--burst-every-s",
        type=float,
        metavar="S",
        help="seconds from one burst to the next (default: 10)",
    )
    add(
        "--trace",
        metavar="FILE",
        help="replay a table of real arrival times, scaled to --rate if that is given",
    )
    add_target_options(parser, ranks=False, keys=LIMITS_BESIDE_SPEED)


def execute(arguments: argparse.Namespace) -> int:
    from trtfleet.results import campaign_targets
    from trtfleet.serving import capacity

    answer = capacity(
        *arguments.folders,
        rate_per_s=arguments.rate,
        max_p99_ms=arguments.limit_ms,
        headroom=arguments.headroom,
        prices=dict(arguments.price),
        traffic=_traffic(arguments),
        targets=(targets := targets_from(arguments, campaign_targets(*arguments.folders))),
        device=arguments.device,
        model=arguments.model,
        predict=arguments.predict,
    )
    if is_missed := answer["gpus"].isna().all():
        nearest = answer.iloc[0]
        logger.warning(
            "No device serves a request within the limit, at any rate. The nearest miss is %s, "
            "whose least p99 is %.3g ms.",
            *(nearest["device_type"], nearest["request_p99_ms"]),
        )
    elif not any(limit.is_on_accuracy for limit in targets.limits()):
        _warn_of_losses(answer)
    if arguments.format == "table":
        print_fleet(answer)
    else:
        print_rows(answer, arguments.format)
    return int(is_missed)


def print_fleet(answer: pd.DataFrame) -> None:
    from trtfleet.report.labels import with_variants

    has_one_runtime = answer["runtime"].nunique() < 2
    columns = [it for it in _SHOWN if not (it == "runtime" and has_one_runtime)]
    print_rows(with_variants(answer), "table", columns)


def _traffic(arguments: argparse.Namespace) -> Bursts | Trace | None:
    from trtfleet.serving import Bursts, read_trace

    times_s = {"duration_s": arguments.burst_s, "period_s": arguments.burst_every_s}
    times_s = {key: it for key, it in times_s.items() if it is not None}
    if arguments.burst_factor is None:
        if times_s:
            raise InputError("Bursts need a height. Give --burst-factor too.")
        return None if arguments.trace is None else read_trace(arguments.trace)
    if arguments.trace is not None:
        raise InputError("A trace has bursts of its own. Leave out --trace or --burst-factor.")
    return Bursts(arguments.burst_factor, **times_s)


def _warn_of_losses(answer: pd.DataFrame) -> None:
    from trtfleet.records.scales import Scale
    from trtfleet.results import to_rows
    from trtfleet.results.accuracies import wholes
    from trtfleet.results.ranking import NOTABLE_LOSS, accuracy_losses

    losses = accuracy_losses(answer)
    costly = answer.assign(loss=losses)[losses / wholes(answer) > NOTABLE_LOSS + LIMIT_ROUNDING]
    for row in to_rows(costly[:10]):
        logger.warning(
            "%s in %s on %s loses %s of accuracy, and no target limits that. "
            "Give --max-accuracy-drop or --min-accuracy to choose.",
            *(row["model"], row["precision"], row["device_type"]),
            Scale.of_row(row).show_difference(row["loss"]),
        )
    if answer["calibrated"].eq(False).any():
        logger.warning(
            "These engines were not calibrated: they show a cost, but cannot be shipped."
        )
