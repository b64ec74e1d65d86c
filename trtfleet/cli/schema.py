"""`trtfleet schema`: print the campaign file's JSON Schema."""

from __future__ import annotations

import argparse
import json


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Save it with `trtfleet schema > campaign.schema.json`, and make "
        "`#:schema ./campaign.schema.json` the first line of your campaign. An editor that knows "
        "TOML then completes and checks its keys."
    )


def execute(arguments: argparse.Namespace) -> int:
    from trtfleet.records.campaign_schema import campaign_schema

    print(json.dumps(campaign_schema(), indent=2))
    return 0
