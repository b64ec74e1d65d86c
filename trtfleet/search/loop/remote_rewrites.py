"""Which rewrites may go to a spare node, and the driver's measurements that go with them."""

from __future__ import annotations

import time
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from trtfleet import cluster
from trtfleet.graphs.offloading import GpuAccess
from trtfleet.records.config import Recipe
from trtfleet.records.quantization import QuantizationSettings
from trtfleet.records.runtimes import GraphTarget
from trtfleet.records.workload import Workload
from trtfleet.search.loop.rewrite_lanes import is_copy

if TYPE_CHECKING:
    from trtfleet.cluster.spare_nodes import Claim

_COPIES_IN_ONE_REWRITE = 15
_CLOCK_LAG_S = 1.0  # Of the times of files.


class Rewrite(NamedTuple):
    """The arguments of `quantize.rewrite`."""

    workload: Workload
    recipe: Recipe
    target: GraphTarget
    settings: QuantizationSettings
    layer_times_ms: Mapping[str, float] | None = None

    def may_travel(self) -> bool:
        workload, recipe, target, settings, _ = self
        only_copies = workload.fixed_precision or is_copy(recipe)
        runs_samples = recipe.bias_fitting or recipe.weight_rounding == "learned"
        reads_users_files = recipe.passes or settings.plan
        return not (only_copies or target.can.runs_module or runs_samples or reads_users_files)

    def family(self) -> Hashable:
        """Equal for rewrites that share statistics and sensitivity. The driver makes the first."""
        workload, recipe, target, settings, _ = self
        shared: Hashable = replace(recipe, keep_float_share=None, input_type=None, output_type=None)
        if not recipe.keep_float_share:
            rescaling = recipe.equalization, recipe.smoothquant_alpha, recipe.int4_method
            shared = recipe.precision, recipe.sparsity, rescaling
        on_any_gpu = replace(target, compute_capability=None)
        return source_of(workload), shared, on_any_gpu, settings.model_dump_json()


def source_of(workload: Workload) -> Hashable:
    """The same for a workload and its draft."""
    return workload.name, workload.graph, workload.calibration or workload.evaluation


class RemoteRewrites:
    """Sends a rewrite away only once the driver has made one of its family."""

    def __init__(self, gpu_access: GpuAccess) -> None:
        self.nodes = cluster.SpareNodes()
        self._gpu_access = gpu_access
        self._measurements: dict[Hashable, set[Path]] = {}  # Cached files, by family.

    @contextmanager
    def noting_measurements(self, rewrite: Rewrite) -> Iterator[None]:
        """Around a rewrite that the driver makes."""
        since_s = time.time() - _CLOCK_LAG_S
        yield
        if rewrite.may_travel():
            used, family = cluster.measurements_used(since_s), rewrite.family()
            self._measurements[family] = self._measurements.get(family, set()) | used

    def claim(self, rewrite: Rewrite, graph_bytes: int) -> Claim | None:
        if rewrite.may_travel() and rewrite.family() in self._measurements:
            return self.nodes.claim(_COPIES_IN_ONE_REWRITE * graph_bytes)
        return None

    def make(self, claim: Claim, rewrite: Rewrite) -> bool:
        """Whether the driver's cache now holds the graph."""
        measurements = self._measurements[rewrite.family()]
        return self.nodes.rewrite(claim, measurements, self._gpu_access.is_allowed, *rewrite)
