"""Bringing the builders' logs from the nodes to the driver's log, for `--verbose`."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from trtfleet.records.errors import TrtfleetError

logger = logging.getLogger(__name__)
_wanted = threading.Event()


@contextmanager
def showing_builder_logs() -> Iterator[None]:
    """For the actors that start within the block."""
    _wanted.set()
    try:
        yield
    finally:
        _wanted.clear()


def follow_builder_log(call: Callable[[str], list[str]], host: str) -> None:
    """If they are wanted, log an actor's lines until it ends. `call` calls one of its methods."""

    def follow() -> None:
        with suppress(TrtfleetError):
            while True:
                for line in call("next_log_lines"):
                    logger.info("[%s] %s", host, line)

    if _wanted.is_set():
        threading.Thread(target=follow, name="trtfleet-builder-log", daemon=True).start()
