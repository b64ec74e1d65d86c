"""The driver's side of one device: calls to its actor, and the folders that go with them."""

from __future__ import annotations

import functools
import pickle
import re
import shutil
import tempfile
import threading
import uuid
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import ray

from trtfleet.cluster.artifacts import DamagedInTransit, Manifest, read_piece, write_piece
from trtfleet.cluster.bootstrap import unwrap
from trtfleet.records.errors import TrtfleetError
from trtfleet.records.runtimes import Station
from trtfleet.records.trial import TrialRequest, TrialResult

_PIECES_IN_FLIGHT = 2
_CLOSE_TIMEOUT_S = 5


class SlotLost(TrtfleetError):
    """The device's actor or node is gone. The trial left no result, and may run elsewhere."""


class NodeUnfit(TrtfleetError):
    """The node cannot store what a trial needs."""


class Link:
    """Calls to one actor. Once closed it stays away from Ray, which may have shut down."""

    def __init__(self, actor: Any, host: str) -> None:
        self._actor = actor
        self._lock = threading.Lock()
        self._closing = self._closed = False
        self.host = host
        self.has_host = False

    def start(self, method: str, *arguments: Any) -> Any:
        """Begin a call of the actor's own method."""
        with self._lock:
            if self._closed:
                raise SlotLost(f"The device on {self.host} was given back.")
            return getattr(self._actor, method).remote(*arguments)

    def wait(self, reference: Any, timeout_s: float | None = None) -> Any:
        try:
            return ray.get(reference, timeout=timeout_s)
        except ray.exceptions.RayTaskError as error:
            # A defect, or a broken installation: another try would end the same way.
            trace = re.sub(r"\x1b\[\d+m", "", getattr(error, "traceback_str", str(error)))
            raise TrtfleetError(f"The actor on {self.host} failed: {trace.strip()}") from None
        except ray.exceptions.RayError as error:
            lines = [line.strip() for line in str(error).splitlines() if line.strip()]
            cause = lines[-1].split(". ")[0] if lines else type(error).__name__
            raise SlotLost(f"Lost the actor on {self.host}: {cause.rstrip('.')}.") from None

    def begin(self, method: str, *arguments: Any) -> Any:
        """Begin a call of a `DeviceHost` method."""
        return self.start("call", method, pickle.dumps(arguments))

    def finish(self, reference: Any, timeout_s: float | None = None) -> Any:
        try:
            return unwrap(self.wait(reference, timeout_s))
        except OSError as error:
            raise NodeUnfit(
                f"{self.host} cannot use its cache: {error}. Free some space there, or point "
                "TRTFLEET_CACHE at a folder that can be written."
            ) from None

    def call(self, method: str, *arguments: Any) -> Any:
        reference = self.begin(method, *arguments)
        try:
            return self.finish(reference)
        finally:
            # Closing kills the workers, and a trial cut short that way did not crash.
            if self._closing:
                raise SlotLost(f"The device on {self.host} was given back.")

    def close(self) -> None:
        """End the actor, after its workers: the next user must find the GPU empty."""
        self._closing = True
        try:
            if self.has_host:
                self.finish(self.begin("close"), _CLOSE_TIMEOUT_S)
        except TrtfleetError:
            pass
        with self._lock:
            if not self._closed:
                self._closed = True
                ray.kill(self._actor)


class Slot:
    """A device that this campaign holds.

    Attributes:
        id: Unique. A GPU whose actor died comes back as a new slot with the same `device.uuid`.
        station: The device, and the runtimes that work on it.
        stage: What the device is doing; None while it is idle.
    """

    def __init__(self, link: Link, station: Station, sending: threading.Lock | None) -> None:
        self.id = uuid.uuid4().hex[:12]
        self.station = station
        self.stage: str | None = None
        self._link = link
        # One for all the slots of a node, so that a folder goes there once. None on the driver's
        # node, where folders are read in place.
        self._sending = sending
        self._turn = threading.Lock()

    def __repr__(self) -> str:
        return f"<Slot {self.station.device.device_type} on {self.station.device.host}>"

    def _measure(
        self, requests: Sequence[TrialRequest], inbox: Path, *, confirm: bool
    ) -> list[TrialResult]:
        with self._turn:
            send, measured = functools.cache(self._send), len(requests) if confirm else 1
            moved = [request.relocated(send) for request in requests[:measured]]
            # The others are only built, which reads nothing but their graphs.
            moved += [
                replace(it, graph=replace(it.graph, folder=send(it.graph.folder)))
                for it in requests[measured:]
            ]
            results = (
                self._link.call("confirm", moved) if confirm else self._link.call("run", *moved)
            )
            return [self._bring_engine(result, inbox) for result in results]

    def _send(self, folder: Path) -> Path:
        if self._sending is None:
            return folder
        manifest = Manifest.of(folder)
        with self._sending:
            there: Path | None = self._link.call("find", manifest)
            if there is not None:
                return there
            self.stage = "sending"
            in_flight: deque[Any] = deque()
            for name, offset in manifest.pieces():
                piece = read_piece(folder, name, offset)
                in_flight.append(self._link.begin("write", manifest.key, name, offset, piece))
                if len(in_flight) >= _PIECES_IN_FLIGHT:
                    self._link.finish(in_flight.popleft())
            for reference in in_flight:
                self._link.finish(reference)
            return Path(self._link.call("commit", manifest))

    def _bring_engine(self, result: TrialResult, inbox: Path) -> TrialResult:
        if result.engine is None or self._sending is None:
            return result
        manifest: Manifest = self._link.call("manifest", result.engine)
        here = Path(tempfile.mkdtemp(dir=inbox))
        try:
            for name, offset in manifest.pieces():
                write_piece(
                    here, name, offset, self._link.call("read", result.engine, name, offset)
                )
            if Manifest.of(here) != manifest:
                raise DamagedInTransit(f"An engine from {self._link.host} arrived damaged.")
            self._link.call("discard", result.engine)
        except BaseException:
            shutil.rmtree(here, ignore_errors=True)
            raise
        return replace(result, engine=here)
