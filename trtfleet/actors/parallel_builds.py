"""Several engines built at once, for a runtime that builds on the CPU and times no kernel."""

from __future__ import annotations

import contextlib
import logging
import queue
import tempfile
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from trtfleet.actors.builds import KERNELS_FILE, WaitingEngines, build_request, describe_build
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


def builder_count(request: TrialRequest, device: Device) -> int:
    """How many builds like this one the card's share of its node has room for."""
    if request.measurement.parallel_builds is not None:
        return request.measurement.parallel_builds
    # The node's other cards may be measuring, and their launches need a core each.
    cores, room_bytes = room_of_a_card()
    if device.memory_mib:
        room_bytes = min(room_bytes, device.memory_mib * MIB)
    needed_bytes = _BUILDER_BYTES + _COPIES_OF_A_GRAPH * folder_bytes(request.graph.folder)
    return min(cores, int(_SHARE_OF_MEMORY * room_bytes / needed_bytes))


class ParallelBuilds:
    """Fills `waiting` in bursts. Each builder has left the GPU before a burst ends.

    A builder needs a CUDA context and loads weights, so beside a measurement it would be in it.
    """

    def __init__(self, device: Device, waiting: WaitingEngines, use_gpu: bool) -> None:
        self._device, self._waiting, self._use_gpu = device, waiting, use_gpu
        # Their own trials build these again, alone, and give the cause if they fail then too.
        self._failed: set[str] = set()
        self._builders: list[Worker] = []

    def plan(self, requests: Mapping[str, TrialRequest]) -> dict[str, TrialRequest]:
        """Those to build now, by key: none unless the first is among them and has company."""
        due = {
            key: request
            for key, request in requests.items()
            if not (request.engine or key in self._waiting or key in self._failed)
        }
        return due if next(iter(requests), None) in due and self._count(due) > 1 else {}

    def build(self, spec: RuntimeSpec, due: Mapping[str, TrialRequest]) -> None:
        jobs: queue.SimpleQueue[tuple[str, TrialRequest]] = queue.SimpleQueue()
        for job in due.items():
            jobs.put(job)

        def work(builder: Worker) -> None:
            with contextlib.closing(builder), contextlib.suppress(queue.Empty):
                while self._builders:
                    self._build_one(builder, *jobs.get_nowait())

        self._builders = [Worker(spec, self._use_gpu) for _ in range(max(self._count(due), 1))]
        with ThreadPoolExecutor(len(self._builders)) as pool:
            try:
                list(pool.map(work, self._builders))
            finally:
                self.stop()

    def stop(self) -> None:
        """End a burst. Any thread may call this."""
        builders, self._builders = self._builders, []
        for builder in builders:
            builder.interrupt()

    def _count(self, due: Mapping[str, TrialRequest]) -> int:
        largest = max(due.values(), key=lambda it: folder_bytes(it.graph.folder))
        return min(len(due), builder_count(largest, self._device))

    def _build_one(self, builder: Worker, key: str, request: TrialRequest) -> None:
        try:
            with tempfile.TemporaryDirectory(prefix="trtfleet-engine-") as scratch:
                folder = Path(scratch)
                order = build_request(request, folder)
                order = replace(order, cuda_graph=False, kernels_file=str(folder / KERNELS_FILE))
                builder.start()
                began_s = time.perf_counter()
                built = builder.call(
                    "build", 0, order, timeout_s=request.measurement.build_timeout_s
                )
                built["build_s"] = time.perf_counter() - began_s
                if columns := describe_build(folder, built):
                    self._waiting.keep(key, folder, columns)
        except (TrtfleetError, OSError) as error:
            logger.debug("%s was not built ahead: %s", request.config.config_id, error)
        builder.unload()
        if key not in self._waiting:
            self._failed.add(key)
