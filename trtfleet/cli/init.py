"""`trtfleet init`: inspect a model and its data, and write a campaign for them."""

from __future__ import annotations

import argparse
import logging
import shlex
from pathlib import Path

from trtfleet.cli.campaign_flags import add_campaign_options, function_for, overrides_from, path

logger = logging.getLogger(__name__)


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "model",
        type=path,
        metavar="MODEL",
        help="an ONNX file, a name such as timm:resnet50, or FILE.py:FUNCTION for a PyTorch model",
    )
    add(
        "--out",
        type=path,
        default="campaign.toml",
        metavar="FILE",
        help="the file to write, which must not exist yet (default: campaign.toml)",
    )
    add_campaign_options(parser)


def execute(arguments: argparse.Namespace) -> int:
    from trtfleet.cli.progress import live_display
    from trtfleet.records.model_spec import HUBS
    from trtfleet.records.user_code import is_reference
    from trtfleet.search.first_campaign import write_first_campaign

    file, source = Path(arguments.out).expanduser(), arguments.model
    if is_reference(source) and source.partition(":")[0] not in HUBS:
        source = function_for(source, file)
    with live_display():
        write_first_campaign(file, source, overrides_from(arguments, file))
    logger.info("Wrote %s. Read it, and then: trtfleet run %s", file, shlex.quote(str(file)))
    return 0
