"""Graphs rewritten in the background, once for all trials that share one."""

from __future__ import annotations

import functools
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import Future
from contextlib import nullcontext, suppress
from typing import TYPE_CHECKING, Any

from trtfleet import cluster, quantize
from trtfleet.graphs.offloading import GpuAccess
from trtfleet.records.activities import activity
from trtfleet.records.config import Recipe
from trtfleet.records.errors import MachineError, TrialError
from trtfleet.records.faults import cached_folders, machine_faults
from trtfleet.records.files import folder_bytes, hash_json
from trtfleet.records.quantization import QuantizationSettings
from trtfleet.records.runtimes import GraphTarget
from trtfleet.records.workload import RewrittenGraph, Workload
from trtfleet.search.loop.fallbacks import Fallback
from trtfleet.search.loop.remote_rewrites import RemoteRewrites, Rewrite, source_of
from trtfleet.search.loop.rewrite_lanes import Lane, lane_name

if TYPE_CHECKING:
    from trtfleet.cluster.spare_nodes import Claim

# A rewrite waits this long for its lane before each look for a spare node. Quick ones never go.
_PATIENCE_S = 2.0
_Graph = Future[RewrittenGraph]


class Rewrites:
    """Starts rewrites, and calls `on_ready` from another thread as each one ends."""

    def __init__(self, settings: QuantizationSettings, gpu_access: GpuAccess) -> None:
        self._settings, self._gpu_access = settings, gpu_access
        self.on_ready: Callable[[], None] = lambda: None
        self._graphs: dict[object, _Graph] = {}
        self._unfinished: set[_Graph] = set()
        self._lanes: dict[tuple[Hashable, str | None], Lane] = defaultdict(Lane)
        self._graph_bytes = functools.cache(folder_bytes)
        self._remote = RemoteRewrites(gpu_access)
        self._durations_s: dict[_Graph, float] = {}
        self._closed = False

    def start(
        self,
        workload: Workload,
        recipe: Recipe,
        target: GraphTarget,
        layer_times_ms: Mapping[str, float] | None,
        fallback: Fallback,
    ) -> _Graph:
        """The graph, which may be ready or under way already."""
        key = (source_of(workload), recipe, target, hash_json(layer_times_ms), fallback.nodes)
        if key in self._graphs:
            return self._graphs[key]
        graph = self._graphs[key] = _Graph()
        self._unfinished.add(graph)
        lane = self._lane(workload, recipe)
        lane.join(graph)

        def in_turn() -> None:
            try:
                settings = fallback.applied_to(self._settings)
                rewrite = Rewrite(workload, recipe, target, settings, layer_times_ms)
                graph.set_result(self._make(graph, lane, rewrite))
            except BaseException as error:
                graph.set_exception(error)
            self._unfinished.remove(graph)
            lane.leave(graph)
            self.on_ready()

        # A daemon, unlike a pool's thread, does not hold up the exit after Ctrl-C.
        threading.Thread(target=in_turn, name="trtfleet-rewrite", daemon=True).start()
        return graph

    def busy(self) -> bool:
        return bool(self._unfinished)

    def spent_s(self) -> float:
        return sum(list(self._durations_s.values()))

    def duration_s(self, graph: _Graph | None) -> float | None:
        return self._durations_s.get(graph) if graph else None

    def close(self) -> None:
        """Start no more: a call into a Ray that has shut down would start a new one."""
        self._closed = True
        self._remote.nodes.close()

    def _lane(self, workload: Workload, recipe: Recipe) -> Lane:
        name = None
        with suppress(OSError):  # The rewrite will say what has become of its model.
            name = lane_name(recipe, self._graph_bytes(workload.graph))
        return self._lanes[source_of(workload), name]

    def _make(self, graph: _Graph, lane: Lane, rewrite: Rewrite) -> RewrittenGraph:
        title = f"Rewriting {rewrite.workload.name} in {rewrite.recipe.precision}"
        claim = self._await_turn_or_node(graph, lane, rewrite)
        began, is_cached = time.monotonic(), False
        if claim:
            lane.leave(graph)
            with activity(f"{title} on {claim.node.host}"):
                is_cached = self._remote.make(claim, rewrite)
            if not is_cached:
                lane.join(graph, is_next=True)
                lane.await_turn(graph)
                began = time.monotonic()
        if self._closed:
            raise InterruptedError
        noting = nullcontext() if is_cached else self._remote.noting_measurements(rewrite)
        with noting, activity(title), machine_faults(*cached_folders(rewrite.workload)):
            rewritten = _rewrite_in_task(self._gpu_access, is_cached, *rewrite)
            self._durations_s[graph] = time.monotonic() - began
        return rewritten

    def _await_turn_or_node(self, graph: _Graph, lane: Lane, rewrite: Rewrite) -> Claim | None:
        while True:
            has_turn = lane.await_turn(graph, _PATIENCE_S)
            if not (has_turn and cluster.has_free_turn()):
                with suppress(OSError):  # As in `_lane`.
                    graph_bytes = self._graph_bytes(rewrite.workload.graph)
                    if claim := self._remote.claim(rewrite, graph_bytes):
                        return claim
            if has_turn:
                return None


def _rewrite_in_task(gpu_access: GpuAccess, is_cached: bool, *arguments: object) -> RewrittenGraph:
    """A spare node's graph is read from the cache here too, so it is found by the driver's key."""

    def rewrite(*arguments: object) -> Any:
        return gpu_access.call(quantize.rewrite, *arguments)

    try:
        graph: RewrittenGraph = cluster.on_cpu(rewrite, *arguments, is_brief=is_cached)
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
