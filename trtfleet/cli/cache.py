"""`trtfleet cache`: show or clear what this machine keeps to save time."""

from __future__ import annotations

import argparse
import logging
import sys

from trtfleet.cli.output import add_format_option, print_rows
from trtfleet.records import cache_limit
from trtfleet.records.errors import printable
from trtfleet.records.files import cache_root

logger = logging.getLogger(__name__)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "action",
        nargs="?",
        choices=["clear"],
        help="remove all that no running command uses; results and kept engines are not here",
    )
    add_format_option(parser)
    parser.epilog = (
        "TRTFLEET_CACHE sets the cache's folder, and TRTFLEET_CACHE_GIB its limit (default: 20). "
        "Past the limit, what has lain unused for longest is removed first."
    )


def execute(arguments: argparse.Namespace) -> int:
    import pandas as pd

    limit_mib = cache_limit.limit_bytes() / 2**20
    kinds = cache_limit.usage()
    size_mib = sum(it.size_mib for it in kinds)
    said = f"{cache_root()} holds {_size(size_mib)}. Its limit is {_size(limit_mib)}."
    if arguments.action:
        cache_limit.clear()
        kinds = cache_limit.usage()
        left_mib = sum(it.size_mib for it in kinds)
        said = f"Removed {_size(max(size_mib - left_mib, 0))} from {cache_root()}."
        if kinds:
            in_use = any(it.in_use_mib for it in kinds)
            why = "Running commands use" if in_use else "Could not remove"
            said += f" {why} the other {_size(left_mib)}."
    rows = pd.DataFrame(kinds, columns=cache_limit.KindUsage._fields)
    is_table = arguments.format == "table"
    if kinds or not is_table:
        print_rows(rows.round(2) if is_table else rows, arguments.format)
    print(printable(said), file=sys.stdout if is_table else sys.stderr)
    return 0


def _size(mib: float) -> str:
    return f"{mib / 1024:,.1f} GiB" if mib >= 1024 else f"{mib:,.1f} MiB"
