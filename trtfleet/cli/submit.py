"""`trtfleet submit`: send a campaign to a Ray cluster as a job."""

from __future__ import annotations

import argparse
import logging
import shlex
import sys

from trtfleet import cluster
from trtfleet.cli.jobs import add_address_option, print_log

logger = logging.getLogger(__name__)


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("campaign", metavar="CAMPAIGN.toml", help="a campaign file, or an .onnx model")
    add_address_option(parser)
    add(
        "--out",
        metavar="DIR",
        help="where results come back to; a folder used before resumes (default: runs/NAME)",
    )
    add("--no-wait", action="store_true", help="print the job's id and leave it running")


def execute(arguments: argparse.Namespace) -> int:
    from trtfleet.search import load_campaign, locate

    campaign = load_campaign(arguments.campaign)
    out = arguments.out or locate(campaign).folder
    job = cluster.submit(
        arguments.campaign, campaign.local_paths(), arguments.address, out, campaign.name
    )
    print(job.id, flush=True)
    how_to_return = (
        "Follow, stop or fetch it with: trtfleet jobs status|logs|stop|fetch "
        f"{job.id} --address {shlex.quote(arguments.address)}"
    )
    logger.info("Submitted. The job runs whether or not this command does. %s", how_to_return)
    if arguments.no_wait:
        return 0
    try:
        print_log(job, sys.stderr, follow=True)
    except KeyboardInterrupt:
        logger.info("The job goes on. %s", how_to_return)
        raise
    status = job.status()
    folder = job.fetch(out)
    if status.state != "succeeded":
        logger.warning("%s", f"The job has {status.state}. {status.message or ''}".strip())
    if (folder / "results").is_dir():
        logger.info("Fetched the results into %s.", folder)
    elif campaign.storage.results:
        logger.info("The results are in %s.", campaign.storage.results)
    if status.state == "succeeded":
        return 0
    return 2 if status.exit_status == 2 else 1
