"""Engines built ahead on other cores, for a runtime that builds on the CPU and times no kernel."""

from __future__ import annotations

import contextlib
import logging
import tempfile
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from trtfleet.actors.builds import (
    KERNELS_FILE,
    WaitingEngines,
    build_request,
    describe_build,
    log_label,
)
from trtfleet.actors.node_room import room_of_a_card
from trtfleet.actors.supervisor import Worker
from trtfleet.engines.interface import MIB
from trtfleet.records.devices import Device
from trtfleet.records.errors import TrtfleetError
from trtfleet.records.files import folder_bytes
from trtfleet.records.runtimes import RuntimeSpec
from trtfleet.records.trial import TrialRequest

logger = logging.getLogger(__name__)

# What a builder is allowed, on the host and on the card: its libraries and its CUDA context, and
# the weights as a graph, an engine and their copies.
_BUILDER_BYTES = 1024 * MIB
_COPIES_OF_A_GRAPH = 4
_SHARE_OF_MEMORY = 0.5
# TensorRT-RTX 1.6 compiles kernels on about four cores, but parses and plans on one.
_CORES_OF_A_BUILDER = 2


def builder_count(request: TrialRequest, device: Device) -> int:
    """How many builds like this one the card's share of its node has room for."""
    if request.measurement.parallel_builds is not None:
        return request.measurement.parallel_builds
    cores, room_bytes = room_of_a_card()
    if device.memory_mib:
        room_bytes = min(room_bytes, device.memory_mib * MIB)
    needed_bytes = _BUILDER_BYTES + _COPIES_OF_A_GRAPH * folder_bytes(request.graph.folder)
    return min(
        max(cores // _CORES_OF_A_BUILDER, 2),
        cores,
        int(_SHARE_OF_MEMORY * room_bytes / needed_bytes),
    )


class ParallelBuilds:
    """Builder processes that fill `waiting` in the background. They run no engine."""

    def __init__(self, device: Device, waiting: WaitingEngines, use_gpu: bool) -> None:
        self._device, self._waiting, self._use_gpu = device, waiting, use_gpu
        self._changed = threading.Condition()
        self._builders: list[Worker] = []
        self._threads: list[threading.Thread] = []
        self._queued: dict[str, TrialRequest] = {}
        self._under_way: set[str] = set()
        # Their own trials build these again, alone, and give the cause if they fail then too.
        self._failed: set[str] = set()
        self._room = 0  # For builds at once. A smaller model may have left more builders.
        self._ordering = threading.Lock()
        self._takes_more_beside: str | None = None

    @property
    def process_count(self) -> int:
        return len(self._builders)

    def plan(self, requests: Mapping[str, TrialRequest]) -> dict[str, TrialRequest]:
        """Those that are still to be built, by key; none if builders would gain nothing."""
        due = {
            key: request
            for key, request in requests.items()
            if not (request.engine or key in self._waiting or key in self._failed)
        }
        has_company = bool(due.keys() - list(requests)[:1])
        return due if has_company and self._room_for(due) > 1 else {}

    def build(self, spec: RuntimeSpec, due: Mapping[str, TrialRequest]) -> None:
        """Build all of `due`, and leave the GPU."""
        try:
            self.order(spec, due)
            for key in due:
                self.wait_for(key)
        finally:
            self.stop()

    def order(self, spec: RuntimeSpec, due: Mapping[str, TrialRequest]) -> None:
        """Have these built in turn, in place of those that have not begun.

        Builders start only here, so that no CUDA context is made during a measurement.
        """
        if any(builder.spec != spec for builder in self._builders):
            self.stop()
        with self._changed:
            self._queued = {
                key: request
                for key, request in due.items()
                if not (key in self._under_way or key in self._waiting or key in self._failed)
            }
            self._room = max(self._room_for(due), 1) if due else 0
            self._changed.notify_all()
            wanted = min(len(due), self._room) if self._queued else 0
            missing = range(wanted - len(self._builders))
            new = [Worker(spec, self._use_gpu, in_background=True) for _ in missing]
            self._builders += new
        if new:
            try:
                with ThreadPoolExecutor(len(new)) as pool:
                    started = list(pool.map(self._start, new))
            except BaseException:
                self.stop()
                raise
            if not any(started) and len(new) == wanted:
                self._failed.update(due)  # Or each trial would wait for them to fail again.

    @contextlib.contextmanager
    def taking_more(self, key: str | None) -> Iterator[None]:
        """Let `add` start builders beside that engine's, during a block that times nothing."""
        self._takes_more_beside = key
        try:
            yield
        finally:
            with self._ordering:
                self._takes_more_beside = None

    def add(self, spec: RuntimeSpec, requests: Mapping[str, TrialRequest]) -> None:
        """Order anew while the trial of the first request builds. Any thread may call this."""
        with self._ordering:
            # A list may arrive during a later trial, whose build may be timing kernels.
            own = next(iter(requests), None)
            if own and own == self._takes_more_beside and (due := self.plan(requests)):
                with self._changed:
                    if own not in self._under_way | self._queued.keys():
                        due.pop(own, None)  # The trial's own worker is building it.
                self.order(spec, due)

    def wait_for(self, key: str) -> None:
        """Until that engine is built, or no builder will build it."""
        with self._changed:
            self._changed.wait_for(
                lambda: not (key in self._under_way or (key in self._queued and self._builders))
            )

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Freeze the builders: each kernel that one loads would stall the block's GPU work."""
        with self._changed:
            builders = list(self._builders) if self._queued or self._under_way else []
        try:
            for builder in builders:
                builder.suspend()
            yield
        finally:
            for builder in builders:
                builder.resume()

    def stop(self) -> None:
        """End the builders, and wait until they have left the GPU. Any thread may call this."""
        with self._changed:
            builders, self._builders, self._queued = self._builders, [], {}
            threads, self._threads = self._threads, []
            self._changed.notify_all()
        for builder in builders:
            builder.interrupt()
        for thread in threads:
            thread.join()

    def _room_for(self, due: Mapping[str, TrialRequest]) -> int:
        graphs = {request.graph.folder: request for request in due.values()}
        return builder_count(graphs[max(graphs, key=folder_bytes)], self._device)

    def _start(self, builder: Worker) -> bool:
        try:
            builder.start()
        except (TrtfleetError, OSError) as error:
            logger.debug("A builder did not start: %s", error)
            self._dismiss(builder)
            return False
        with self._changed:
            thread = threading.Thread(target=self._work, args=[builder], daemon=True)
            thread.start()
            self._threads = [it for it in self._threads if it.is_alive()] + [thread]
        return True

    def _work(self, builder: Worker) -> None:
        try:
            while builder.is_running and (job := self._next_job(builder)):
                self._do(builder, *job)
        finally:
            self._dismiss(builder)

    def _dismiss(self, builder: Worker) -> None:
        builder.close()
        with self._changed:
            self._builders = [it for it in self._builders if it is not builder]
            self._changed.notify_all()

    def _next_job(self, builder: Worker) -> tuple[str, TrialRequest] | None:
        with self._changed:
            self._changed.wait_for(
                lambda: (
                    (self._queued and len(self._under_way) < self._room)
                    or builder not in self._builders
                )
            )
            if builder not in self._builders:
                return None
            key = next(iter(self._queued))
            self._under_way.add(key)
            return key, self._queued.pop(key)

    def _do(self, builder: Worker, key: str, request: TrialRequest) -> None:
        try:
            self._build_one(builder, key, request)
        except (TrtfleetError, OSError) as error:
            logger.debug("%s was not built ahead: %s", request.config.config_id, error)
            builder.unload()  # It stops a builder whose CUDA context the fault has poisoned.
        finally:
            with self._changed:
                if key not in self._waiting and builder in self._builders:
                    self._failed.add(key)
                self._under_way.remove(key)
                self._changed.notify_all()

    def _build_one(self, builder: Worker, key: str, request: TrialRequest) -> None:
        with tempfile.TemporaryDirectory(prefix="trtfleet-engine-") as scratch:
            folder = Path(scratch)
            order = replace(
                build_request(request, folder),
                kernels_file=str(folder / KERNELS_FILE),
                compile_only=True,
            )
            began_s = builder.clock_s()
            timeout_s, label = request.measurement.build_timeout_s, log_label(request.config)
            built = builder.call("build", 0, order, timeout_s=timeout_s, label=label)
            built["build_s"] = builder.clock_s() - began_s
            if columns := describe_build(folder, built):
                self._waiting.keep(key, folder, columns)
