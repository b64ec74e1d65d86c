"""`trtfleet dashboard`: serve optuna-dashboard for a campaign."""

from __future__ import annotations

import argparse
import logging
from contextlib import suppress

logger = logging.getLogger(__name__)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", help="a campaign's folder; it may be running")
    parser.add_argument(
        "--port",
        type=int,
        default=8080,
        help="the port to serve on; 0 picks a free one (default: 8080)",
    )
    waiting = "seconds to wait for a campaign that has not begun (default: 600)"
    parser.add_argument("--wait-s", type=float, default=600.0, metavar="S", help=waiting)


def execute(arguments: argparse.Namespace) -> int:
    from trtfleet.search import dashboard_server

    serving = dashboard_server(arguments.folder, arguments.port, wait_s=arguments.wait_s)
    with serving as server, suppress(KeyboardInterrupt):
        print(f"http://127.0.0.1:{server.server_port}/", flush=True)
        logger.info("Serving on this machine only. Ctrl-C stops it.")
        server.serve_forever()
    return 0
