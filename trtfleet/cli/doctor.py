"""`trtfleet doctor`."""

from __future__ import annotations

import argparse
import json
import os
from dataclasses import asdict
from datetime import datetime, timezone
from pathlib import Path
from typing import TYPE_CHECKING

from trtfleet.records.errors import InputError, printable

if TYPE_CHECKING:
    from trtfleet.actors.doctor import Finding
    from trtfleet.records.runtimes import RuntimeSpec


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--address",
        metavar="RAY",
        help="check every node and free GPU of a cluster: a head's HOST:PORT, its Jobs URL, or "
        "`local` for all of this machine's GPUs (default: this machine and its first GPU)",
    )
    parser.add_argument(
        "--runtime",
        action="append",
        default=[],
        metavar="BACKEND[=PYTHON]",
        help="check this runtime, in that interpreter; may be repeated (default: each TensorRT "
        "that is installed, and ONNX Runtime)",
    )
    parser.add_argument(
        "--full",
        action="store_true",
        help="also build and check a set of test models, which takes minutes",
    )
    parser.add_argument(
        "--out", type=Path, metavar="FILE", help="also write a JSON file for a bug report"
    )
    parser.add_argument(
        "--format", choices=["table", "json"], default="table", help="how to print the findings"
    )
    parser.epilog = "The exit status is 1 if something is broken. Having no GPU does not count."


def execute(arguments: argparse.Namespace) -> int:
    from trtfleet import cluster
    from trtfleet.actors.doctor import examine

    runtimes = list(map(_runtime, dict.fromkeys(arguments.runtime)))
    findings: list[Finding] = []

    def note(finding: Finding) -> None:
        if arguments.format == "table":
            if arguments.address and not (findings and findings[-1].host == finding.host):
                print(f"{printable(finding.host)}:")
            print(f"{finding.status:8} {finding.check:14} {printable(finding.detail)}", flush=True)
            if finding.remedy:
                print(f"{'':23} -> {printable(finding.remedy)}")
        findings.append(finding)
        _write_report(arguments, findings, is_complete=False)  # A GPU may hang the next check.

    _write_report(arguments, findings, is_complete=False)
    if arguments.address:
        for finding in cluster.examine_cluster(arguments.address, runtimes, arguments.full):
            note(finding)
    else:
        examine(runtimes, arguments.full, on_finding=note)
    _write_report(arguments, findings, is_complete=True)
    if arguments.format == "json":
        print(json.dumps([asdict(finding) for finding in findings], indent=2))
    return int(any(finding.status == "broken" for finding in findings))


def _runtime(text: str) -> RuntimeSpec:
    from trtfleet.records.capabilities import BACKENDS
    from trtfleet.records.runtimes import RuntimeSpec

    backend, _, python = text.partition("=")
    if BACKENDS.get(backend) is None:
        raise InputError(f"--runtime names no backend: {backend!r}. Use {', '.join(BACKENDS)}.")
    if text.endswith("="):
        raise InputError(f"--runtime {text} names no interpreter. Give its path, or drop the `=`.")
    is_relative = os.sep in python and not python.startswith(("~", os.sep))
    return RuntimeSpec(backend, backend, os.path.abspath(python) if is_relative else python or None)


def _write_report(
    arguments: argparse.Namespace, findings: list[Finding], is_complete: bool
) -> None:
    if arguments.out is None:
        return
    from trtfleet.results.locations import without_secrets

    report = {
        "written_at": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "full": arguments.full,
        "runtimes": arguments.runtime,
        "is_complete": is_complete,
        "findings": [asdict(finding) for finding in findings],
    }
    try:
        arguments.out.write_text(without_secrets(json.dumps(report, indent=1)) + "\n")
    except OSError as error:
        raise InputError(f"Cannot write {arguments.out}: {error.strerror}. Change --out.") from None
