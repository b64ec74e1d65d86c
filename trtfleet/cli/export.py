"""`trtfleet export`: hand over the engine that was measured."""

from __future__ import annotations

import argparse
import shlex
from pathlib import Path

from trtfleet.cli.targets import add_target_options, targets_from
from trtfleet.records.errors import printable


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", metavar="DIR", help="a campaign's folder or s3:// address")
    add(
        "--to",
        required=True,
        type=Path,
        metavar="DIR",
        help="the folder to write, which must be new or empty",
    )
    add("--device", metavar="NAME", help="the device type, if the campaign ran on several")
    add("--model", metavar="NAME", help="export the best engine of this model")
    add("--trial", metavar="TRIAL", help="export this trial's engine instead of the best one")
    add("--with-data", action="store_true", help="add the evaluation set, for run.py to check")
    add_target_options(parser)


def execute(arguments: argparse.Namespace) -> int:
    from trtfleet.report.exporting import SAMPLES_FILE, export
    from trtfleet.results import campaign_targets

    manifest = export(
        arguments.folder,
        arguments.to,
        device=arguments.device,
        model=arguments.model,
        trial=arguments.trial,
        targets=targets_from(arguments, campaign_targets(arguments.folder)),
        with_data=arguments.with_data,
    )
    file = arguments.to / SAMPLES_FILE
    samples = next((str(it) for it in (file.with_suffix(""), file) if it.exists()), "SAMPLES.npz")
    command = shlex.join(["python", str(arguments.to / "run.py"), samples])
    exported = f"{manifest['description']} (trial {manifest['row']['trial_id']})"
    print(printable(f"Exported {exported} to {arguments.to}."))
    if (arguments.to / "run.py").exists():
        print(printable(f"To check and time it: {command}"))
    return 0
