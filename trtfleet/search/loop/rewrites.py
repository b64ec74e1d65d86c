"""Graphs rewritten on the driver's CPUs in the background, once for all trials that share one."""

from __future__ import annotations

import functools
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait

from trtfleet import cluster, quantize
from trtfleet.actors.node_room import memory_bytes
from trtfleet.graphs.offloading import GpuAccess
from trtfleet.records.activities import activity
from trtfleet.records.config import Recipe
from trtfleet.records.cores import cpu_threads
from trtfleet.records.errors import MachineError, TrialError
from trtfleet.records.faults import cached_folders, machine_faults
from trtfleet.records.files import folder_bytes, hash_json
from trtfleet.records.quantization import QuantizationSettings
from trtfleet.records.runtimes import GraphTarget
from trtfleet.records.workload import RewrittenGraph, Workload
from trtfleet.search.loop.fallbacks import Fallback

# Copies and casts have lanes of their own, and keep the GPU fed while a model is quantized.
_LANES = {"fp32": "copy", "tf32": "copy", "fp16": "cast", "bf16": "cast"}
# On a large machine each precision has one. They share one calibration pass, by its lock.
_COPIES_IN_ALL_LANES, _CORES_FOR_ALL_LANES = 100, 8


class Rewrites:
    """Starts rewrites, and calls `on_ready` from another thread as each one ends."""

    def __init__(
        self, settings: QuantizationSettings, gpu_access: GpuAccess, on_ready: Callable[[], None]
    ) -> None:
        self._settings, self._gpu_access = settings, gpu_access
        self._on_ready = on_ready
        self._graphs: dict[object, Future[RewrittenGraph]] = {}
        self._latest: dict[tuple[int, str | None], Future[RewrittenGraph]] = {}
        self._durations_s: dict[Future[RewrittenGraph], float] = {}
        self._closed = False

    def start(
        self,
        workload: Workload,
        recipe: Recipe,
        target: GraphTarget,
        layer_times_ms: Mapping[str, float] | None,
        fallback: Fallback,
    ) -> Future[RewrittenGraph]:
        """The graph, which may be ready or under way already."""
        key = (id(workload), recipe, target, hash_json(layer_times_ms), fallback.nodes)
        if key in self._graphs:
            return self._graphs[key]
        graph: Future[RewrittenGraph] = Future()
        lane = (id(workload), _lane(workload, recipe))
        earlier = self._latest.get(lane)
        self._graphs[key] = self._latest[lane] = graph

        def in_turn() -> None:
            wait([earlier] if earlier else [])
            with activity(f"Rewriting {workload.name} in {recipe.precision}"):
                rewrite()

        def rewrite() -> None:
            began = time.monotonic()
            try:
                if self._closed:
                    raise InterruptedError
                settings = fallback.applied_to(self._settings)
                arguments = (workload, recipe, target, settings, layer_times_ms)
                with machine_faults(*cached_folders(workload)):
                    rewritten = _rewrite_in_task(self._gpu_access, *arguments)
                self._durations_s[graph] = time.monotonic() - began
                graph.set_result(rewritten)
            except BaseException as error:
                graph.set_exception(error)
            self._on_ready()

        # A daemon, unlike a pool's thread, does not hold up the exit after Ctrl-C.
        threading.Thread(target=in_turn, name="trtfleet-rewrite", daemon=True).start()
        return graph

    def busy(self) -> bool:
        return not all(graph.done() for graph in self._latest.values())

    def spent_s(self) -> float:
        return sum(list(self._durations_s.values()))

    def duration_s(self, graph: Future[RewrittenGraph] | None) -> float | None:
        return self._durations_s.get(graph) if graph else None

    def close(self) -> None:
        """Start no more: a call into a Ray that has shut down would start a new one."""
        self._closed = True


def _lane(workload: Workload, recipe: Recipe) -> str | None:
    """A model's rewrites in one lane take turns, so that its sensitivity is measured only once."""
    if recipe.sparsity:
        return None
    try:
        needed_bytes = _COPIES_IN_ALL_LANES * folder_bytes(workload.graph)
    except OSError:  # The rewrite will say what has become of it.
        return None
    has_room = needed_bytes < memory_bytes().total
    if has_room and cpu_threads() >= _CORES_FOR_ALL_LANES:
        return recipe.precision
    return _LANES.get(recipe.precision)


def _rewrite_in_task(gpu_access: GpuAccess, *arguments: object) -> RewrittenGraph:
    rewrite = functools.partial(gpu_access.call, quantize.rewrite)
    vars(rewrite)["__name__"] = "rewrite"  # For messages.
    try:
        graph: RewrittenGraph = cluster.on_cpu(rewrite, *arguments)
    except TrialError as error:
        if error.status not in ("out_of_memory", "crashed"):
            raise
        # No GPU has a part in a rewrite.
        raise MachineError(
            f"{str(error).rstrip('.')}. The driver's machine has probably run out of memory. Free "
            "some, lower quantization.calibration_samples, or take this precision out of [space]. "
            "Then run the same command again."
        ) from None
    return graph
