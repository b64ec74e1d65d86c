"""Lending the campaign's GPUs to its preparation and its rewrites, between trials."""

from __future__ import annotations

import logging
import secrets
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, Listener, answer_challenge, deliver_challenge
from pathlib import Path
from typing import TYPE_CHECKING

from trtfleet.cluster.scratch import temporary_folder
from trtfleet.graphs.offloading import GpuAccess, Offloaded
from trtfleet.records.errors import TrialError, TrtfleetError
from trtfleet.records.offloads import Offload
from trtfleet.search.loop.time_use import TimeUse

if TYPE_CHECKING:
    from trtfleet.cluster import Fleet, Slot

logger = logging.getLogger(__name__)


class Lender:
    """Answers `graphs.offloading.offloaded` on a thread of its own, and says what came of it.

    Rewrites are Ray tasks, which neither hold the fleet nor have their logs shown.
    """

    def __init__(self, fleet: Fleet, time_use: TimeUse) -> None:
        self._fleet, self._time_use = fleet, time_use
        self._unfit_cards: set[str] = set()
        self._answering: list[threading.Thread] = []
        self._key, self._is_closed = secrets.token_bytes(32), False

    @contextmanager
    def serving(
        self, is_wanted: bool | None, cpu_references: frozenset[str]
    ) -> Iterator[GpuAccess]:
        with Listener(("127.0.0.1", 0), backlog=64) as listener:
            access = GpuAccess(listener.address, self._key, is_wanted, cpu_references)
            accepting = threading.Thread(target=self._accept, args=[listener], daemon=True)
            accepting.start()
            try:
                yield access
            finally:
                self._is_closed = True
                socket.create_connection(access.address).close()  # Closing does not end `accept`.
                for thread in (accepting, *self._answering):  # Each has a folder to clear away.
                    thread.join(timeout=5)

    def _accept(self, listener: Listener) -> None:
        while not self._is_closed:
            with suppress(OSError):
                threading.Thread(target=self._greet, args=[listener.accept()], daemon=True).start()

    def _greet(self, caller: Connection) -> None:
        """Not in `accept`, where a caller that says nothing would hold up all the others."""
        with caller, suppress(OSError, EOFError, AuthenticationError):  # It may have been killed.
            deliver_challenge(caller, self._key)
            answer_challenge(caller, self._key)
            self._answering.append(threading.current_thread())
            self._answer(caller)

    def _answer(self, borrower: Connection) -> None:
        with temporary_folder() as inbox:
            subject, offload = borrower.recv()
            found = self._run(subject, offload, inbox)
            borrower.send(found)
            if found and (objection := borrower.recv()):
                logger.warning(
                    "%s is computed on the CPU, since the %s disagrees with it: %s.",
                    *(subject, found.device_name, objection),
                )
            elif found:
                logger.info(
                    "%s was computed on the %s, and agrees with the CPU on a few samples.",
                    *(subject, found.device_name),
                )
            borrower.send(None)
            borrower.recv()  # It hangs up when it has read the results.

    def _run(self, subject: str, offload: Offload, inbox: Path) -> Offloaded | None:
        if not (slot := self._choose()):
            return None
        device = slot.device_info.device
        try:
            result = slot.offload(offload, inbox)
        except (TrtfleetError, OSError) as error:
            status = error.status if isinstance(error, TrialError) else None
            if status in (None, "timeout"):  # Each further try would cost as much.
                self._unfit_cards.add(device.uuid)
            cause = f"it took over {offload.timeout_s:g} s" if status == "timeout" else str(error)
            if not (self._is_closed or slot.was_given_back):
                logger.log(
                    logging.INFO if status == "unsupported" else logging.WARNING,
                    "%s is computed on the CPU, since PyTorch could not do it on the %s: %s.",
                    *(subject, device.name, cause.rstrip(".")),
                )
            return None
        self._time_use.note_offload(device, result.busy_s)
        return Offloaded(result.folder, device.name)

    def _choose(self) -> Slot | None:
        slots = self._fleet.gpus()
        fit = [it for it in slots if it.device_info.device.uuid not in self._unfit_cards]
        return min(fit, key=lambda it: it.offload_delay(), default=None)
