"""Rewrites on other nodes' idle CPUs. Their graphs come back into the driver's cache."""

from __future__ import annotations

import logging
import pickle
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import ray

from trtfleet.cluster.artifacts import bring_folder, send_folder
from trtfleet.cluster.bootstrap import DeviceActor, unwrap
from trtfleet.cluster.cpu_tasks import on_node
from trtfleet.cluster.devices.nodes import Node, live_nodes
from trtfleet.cluster.ray_compat import free_resources
from trtfleet.cluster.rewrite_host import RewriteHost, simd_extensions
from trtfleet.cluster.shipping import source_archive
from trtfleet.cluster.versions import DECIDE_GRAPHS, installed_versions
from trtfleet.records.files import cache_root, named_cached_folder
from trtfleet.records.workload import Workload

logger = logging.getLogger(__name__)

_CORES_FOR_A_GPU = 4
_SHARE_OF_MEMORY = 0.5  # Builds need the rest.
_ARRIVAL_TIMEOUT_S = 60  # Other work may have taken the core.
_CLOSE_TIMEOUT_S = 10
# A CPU that is measured as a device is reserved whole, so Ray never puts this beside it.
_remote_actor: Any = ray.remote(num_cpus=1)(DeviceActor)


class Claim(NamedTuple):
    """An actor on a spare node, for one rewrite."""

    node: Node
    actor: Any
    memory_bytes: int


class SpareNodes:
    """The nodes other than the driver's that have room, and have not failed in this campaign."""

    def __init__(self) -> None:
        self._claims: list[Claim] = []
        self._changed = threading.Condition()
        self._passed_over: set[str] = set()
        self._sending: dict[str, threading.Lock] = defaultdict(threading.Lock)
        self._is_closed = False

    def claim(self, memory_bytes: int) -> Claim | None:
        """A core and that much memory on the node with the most room. Pass it to `rewrite`."""
        with self._changed, suppress(ray.exceptions.RayError):  # The head may be out of reach.
            if self._is_closed or not ray.is_initialized():
                return None
            nodes = [it for it in live_nodes() if not (it.is_local or it.id in self._passed_over)]
            free = free_resources() if nodes else {}
            cores = {it: self._spare_cores(it, free.get(it.id, {}), memory_bytes) for it in nodes}
            if (node := max(cores, key=cores.__getitem__, default=None)) and cores[node] >= 1:
                actor = _remote_actor.options(scheduling_strategy=on_node(node.id)).remote()
                self._claims.append(Claim(node, actor, memory_bytes))
                return self._claims[-1]
        return None

    def _spare_cores(self, node: Node, free: dict[str, float], memory_bytes: int) -> float:
        own = [it.memory_bytes for it in self._claims if it.node == node]
        if sum(own) + memory_bytes > _SHARE_OF_MEMORY * free.get("memory", 0):
            return 0
        # Ray's count may not have the latest claims yet.
        return min(free.get("CPU", 0), node.cpus - len(own)) - _CORES_FOR_A_GPU * node.gpus

    def rewrite(
        self, claim: Claim, measurements: Iterable[Path], may_use_gpu: bool, *arguments: Any
    ) -> bool:
        """Whether the driver's cache now holds the graph of `quantize.rewrite(*arguments)`."""
        try:
            if _load_if_alike(partial(self._call, claim)):
                return self._rewrite(claim, measurements, may_use_gpu, *arguments)
            self._pass_over(claim.node, logging.INFO, "it has other packages or another CPU")
        except Exception as error:  # If the fault is not the node's, the driver will meet it too.
            cause = (str(error).strip() or repr(error)).splitlines()[-1]
            self._pass_over(claim.node, logging.WARNING, cause.strip(" ."))
        finally:
            with self._changed:
                if not self._is_closed:
                    ray.kill(claim.actor)
                self._claims.remove(claim)
                self._changed.notify_all()
        return False

    def _call(self, claim: Claim, method: str, *arguments: Any) -> Any:
        timeout_s = _ARRIVAL_TIMEOUT_S if method == "arrive" else None
        return _finish(self._begin(claim, method, *arguments), timeout_s)

    def _begin(self, claim: Claim, method: str, *arguments: Any) -> Any:
        pickled = pickle.dumps(arguments)
        with self._changed:
            if self._is_closed:  # Stay away from Ray, which may have shut down.
                raise InterruptedError
            return claim.actor.call.remote(method, pickled)

    def _pass_over(self, node: Node, level: int, cause: str) -> None:
        if not (self._is_closed or node.id in self._passed_over):
            self._passed_over.add(node.id)
            logger.log(level, "No more graphs are rewritten on %s: %s.", node.host, cause)

    def _rewrite(
        self,
        claim: Claim,
        measurements: Iterable[Path],
        may_use_gpu: bool,
        workload: Workload,
        *rest: Any,
    ) -> bool:
        call = partial(self._call, claim)
        send = partial(send_folder, partial(self._begin, claim), _finish)
        with self._sending[claim.node.id]:  # So that a folder goes to the node only once.
            graph = send(workload.graph)
            samples = send(workload.calibration or workload.evaluation)
        workload = replace(
            workload, graph=graph, evaluation=samples, calibration=workload.calibration and samples
        )
        for path in filter(Path.exists, measurements):
            name = path.relative_to(cache_root())
            call("add_measurement", name, path.read_bytes(), path.stat().st_mtime_ns)
        made = call("rewrite", may_use_gpu, workload, *rest)
        for there, manifest in made.items():
            bring = partial(bring_folder, call, claim.node.host, manifest, there)
            named_cached_folder("graphs", there.name, bring)
        call("close")
        return bool(made)

    def close(self) -> None:
        """End the rewrites and wait for their threads; Ray cannot shut down under them."""
        with self._changed:
            if self._is_closed:
                return
            self._is_closed = True
            for claim in self._claims:
                ray.kill(claim.actor)
            self._changed.wait_for(lambda: not self._claims, _CLOSE_TIMEOUT_S)


def _finish(reference: Any, timeout_s: float | None = None) -> Any:
    return unwrap(ray.get(reference, timeout=timeout_s))


def _load_if_alike(call: Callable[..., Any]) -> bool:
    """Whether the node would make the very graph that the driver would."""
    if call("arrive", DECIDE_GRAPHS)[1] != installed_versions(DECIDE_GRAPHS):
        return False
    call("load", source_archive(), f"{RewriteHost.__module__}:{RewriteHost.__name__}")
    return bool(call("simd_extensions") == simd_extensions())
