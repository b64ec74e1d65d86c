"""`trtfleet report`: write one HTML file that works offline."""

from __future__ import annotations

import argparse

from trtfleet.cli.targets import add_price_option, add_target_options, targets_from
from trtfleet.records.errors import printable


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folders", nargs="+", metavar="DIR", help="a folder or s3:// address")
    add(
        "--out",
        metavar="PATH",
        help="the file to write, or a folder for report.html (default: the first DIR)",
    )
    add("--predict", action="store_true", help="add promising configurations that were not run")
    add("--recommender", metavar="DIR", help="predict with this trained recommender")
    add_target_options(parser)
    group = parser.add_argument_group(
        "GPUs and cost", "Each replaces the same key of the campaign's [serving]."
    )
    add_price_option(group, "rank the device types by cost")
    add = group.add_argument
    add("--rate", type=float, metavar="N", help="requests a second, on average")
    add(
        "--max-request-p99-ms",
        type=float,
        metavar="X",
        help="the highest 99th percentile of a request's time, from its arrival to its answer",
    )
    add(
        "--headroom",
        type=float,
        metavar="SHARE",
        help="the share of each GPU's capacity to keep spare, such as 0.2",
    )


def execute(arguments: argparse.Namespace) -> int:
    from trtfleet.report import write_report
    from trtfleet.results import campaign_targets

    targets = targets_from(arguments, campaign_targets(*arguments.folders))
    path = write_report(
        arguments.folders,
        arguments.out,
        targets=targets,
        predict=arguments.predict,
        recommender=arguments.recommender,
        prices=dict(arguments.price),
        rate_per_s=arguments.rate,
        headroom=arguments.headroom,
    )
    print(printable(str(path)))
    return 0
