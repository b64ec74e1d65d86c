"""`trtfleet demo`: train a small model, and sweep it on this machine."""

from __future__ import annotations

import argparse


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--out", metavar="DIR", default="runs/demo", help="where results go (default: runs/demo)"
    )


def execute(arguments: argparse.Namespace) -> int:
    from trtfleet.cli.run import run_and_print
    from trtfleet.search import demo_campaign

    return run_and_print(demo_campaign(arguments.out), arguments.out)
