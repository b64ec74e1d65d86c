"""Graphs rewritten in the background, once for all trials that share one."""

from __future__ import annotations

import functools
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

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

if TYPE_CHECKING:
    from trtfleet.cluster.spare_nodes import Claim

# Copies and casts have lanes of their own, and keep the GPU fed while a model is quantized.
_LANES = {"fp32": "copy", "tf32": "copy", "fp16": "cast", "bf16": "cast"}
# On a large machine each precision has one. They share one calibration pass, by its lock.
_COPIES_IN_ALL_LANES, _CORES_FOR_ALL_LANES = 100, 8
_COPIES_IN_ONE_REWRITE = 15
# A rewrite waits this long for its lane before each look for a spare node. Quick ones never go.
_PATIENCE_S = 2.0
_CLOCK_LAG_S = 1.0  # Of the times of files.
_Lane = list[Future[RewrittenGraph]]  # The first has its turn.


class Rewrites:
    """Starts rewrites, and calls `on_ready` from another thread as each one ends."""

    def __init__(self, settings: QuantizationSettings, gpu_access: GpuAccess) -> None:
        self._settings, self._gpu_access = settings, gpu_access
        self.on_ready: Callable[[], None] = lambda: None
        self._graphs: dict[object, Future[RewrittenGraph]] = {}
        self._lanes: dict[tuple[Hashable, str | None], _Lane] = defaultdict(list)
        self._lanes_changed = threading.Condition()
        self._graph_bytes = functools.cache(folder_bytes)
        self._spare_nodes = cluster.SpareNodes()
        # The cached files that the driver's rewrites have used, by `_family`.
        self._measurements: dict[Hashable, set[Path]] = {}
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
        key = (_subject(workload), recipe, target, hash_json(layer_times_ms), fallback.nodes)
        if key in self._graphs:
            return self._graphs[key]
        graph: Future[RewrittenGraph] = Future()
        self._graphs[key] = graph
        lane = self._lanes[_subject(workload), self._lane(workload, recipe)]
        with self._lanes_changed:
            lane.append(graph)
        family = _family(workload, recipe, target, fallback)
        may_travel = _may_travel(workload, recipe, target, self._settings)
        title = f"Rewriting {workload.name} in {recipe.precision}"

        def find_node() -> Claim | None:
            if not (may_travel and family in self._measurements):
                return None
            needed_bytes = _COPIES_IN_ONE_REWRITE * self._graph_bytes(workload.graph)
            return self._spare_nodes.claim(needed_bytes)

        def rewrite() -> RewrittenGraph:
            settings = fallback.applied_to(self._settings)
            arguments = (workload, recipe, target, settings, layer_times_ms)
            claim = self._await_turn(graph, lane, find_node)
            began, is_cached = time.monotonic(), False
            if claim:
                given = self._measurements[family], self._gpu_access.is_wanted is not False
                with activity(f"{title} on {claim.node.host}"):
                    is_cached = self._spare_nodes.rewrite(claim, *given, *arguments)
                if not is_cached:
                    with self._lanes_changed:
                        lane.insert(1, graph)
                    self._await_turn(graph, lane, lambda: None)
                    began = time.monotonic()
            if self._closed:
                raise InterruptedError
            since_s = time.time() - _CLOCK_LAG_S
            with activity(title), machine_faults(*cached_folders(workload)):
                rewritten = _rewrite_in_task(self._gpu_access, is_cached, *arguments)
            self._durations_s[graph] = time.monotonic() - began
            if may_travel and not is_cached:
                known = self._measurements.get(family, set())
                self._measurements[family] = known | cluster.measurements_used(since_s)
            return rewritten

        def in_turn() -> None:
            try:
                graph.set_result(rewrite())
            except BaseException as error:
                graph.set_exception(error)
            self._leave(graph, lane)
            self.on_ready()

        # A daemon, unlike a pool's thread, does not hold up the exit after Ctrl-C.
        threading.Thread(target=in_turn, name="trtfleet-rewrite", daemon=True).start()
        return graph

    def busy(self) -> bool:
        return not all(graph.done() for graph in list(self._graphs.values()))

    def spent_s(self) -> float:
        return sum(list(self._durations_s.values()))

    def duration_s(self, graph: Future[RewrittenGraph] | None) -> float | None:
        return self._durations_s.get(graph) if graph else None

    def close(self) -> None:
        """Start no more: a call into a Ray that has shut down would start a new one."""
        self._closed = True
        self._spare_nodes.close()

    def _await_turn(
        self, graph: Future[RewrittenGraph], lane: _Lane, find_node: Callable[[], Claim | None]
    ) -> Claim | None:
        """Wait until the graph is first in its lane, or leave the lane for a spare node."""
        while True:
            with self._lanes_changed:
                is_first = self._lanes_changed.wait_for(lambda: lane[0] is graph, _PATIENCE_S)
            if not (is_first and cluster.has_free_turn()) and (claim := find_node()):
                self._leave(graph, lane)
                return claim
            if is_first:
                return None

    def _leave(self, graph: Future[RewrittenGraph], lane: _Lane) -> None:
        with self._lanes_changed:
            lane[:] = [it for it in lane if it is not graph]
            self._lanes_changed.notify_all()

    def _lane(self, workload: Workload, recipe: Recipe) -> str | None:
        """A model's rewrites in one lane take turns, so that its sensitivity is measured once."""
        try:
            needed_bytes = _COPIES_IN_ALL_LANES * self._graph_bytes(workload.graph)
        except OSError:  # The rewrite will say what has become of it.
            return None
        if recipe.sparsity:
            return None
        has_room = needed_bytes < memory_bytes().total
        if has_room and cpu_threads() >= _CORES_FOR_ALL_LANES:
            return recipe.precision
        return _LANES.get(recipe.precision)


def _subject(workload: Workload) -> Hashable:
    """The same for a workload and its draft."""
    return workload.name, workload.graph, workload.calibration or workload.evaluation


def _may_travel(
    workload: Workload, recipe: Recipe, target: GraphTarget, settings: QuantizationSettings
) -> bool:
    is_copy = workload.fixed_precision or _LANES.get(recipe.precision) == "copy"
    runs_samples = recipe.bias_fitting or recipe.weight_rounding == "learned"
    reads_users_files = recipe.passes or settings.plan
    return not (is_copy or target.can.runs_module or runs_samples or reads_users_files)


def _family(
    workload: Workload, recipe: Recipe, target: GraphTarget, fallback: Fallback
) -> Hashable:
    """Equal for rewrites that share statistics and sensitivity. The driver makes the first."""
    shared: Hashable = replace(recipe, keep_float_share=None, input_type=None, output_type=None)
    if not recipe.keep_float_share:
        rescaling = recipe.equalization, recipe.smoothquant_alpha, recipe.int4_method
        shared = recipe.precision, recipe.sparsity, rescaling
    return _subject(workload), shared, replace(target, compute_capability=None), fallback.nodes


def _rewrite_in_task(gpu_access: GpuAccess, is_cached: bool, *arguments: object) -> RewrittenGraph:
    """A spare node's graph is read from the cache here too, so it is found by the driver's key."""

    def rewrite(*arguments: object) -> Any:
        return gpu_access.call(quantize.rewrite, *arguments)

    on_cpu = functools.partial(cluster.on_cpu, is_brief=True) if is_cached else cluster.on_cpu
    try:
        graph: RewrittenGraph = on_cpu(rewrite, *arguments)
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
