"""Running a graph on calibration samples with ONNX Runtime."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

import numpy as np

from trtfleet.graphs.graph import Graph
from trtfleet.graphs.offloading import MAX_BATCH_SIZE, cpu_only_key, gpu_batch_size, timeout_s
from trtfleet.graphs.session import GraphError, Session
from trtfleet.records.errors import TrialError
from trtfleet.records.files import hash_folder
from trtfleet.records.offloads import Offload, Run
from trtfleet.records.quantization import QuantizationSettings
from trtfleet.records.samples import Array, read_batches, sample_count
from trtfleet.records.workload import GRAPH_FILE, Workload

CHECKED_SAMPLES = 2  # Of an offload, on the CPU. One would not show a fault in batching.
_STAND_IN_SAMPLES = 8
# The first drops a ReLU before an FP8 Q node, which changes the result.
_UNSAFE_FUSIONS = ("ReluQuantRewrite", "ClipQuantRewrite")
# A workload's folders never change, and may hold gigabytes.
content_hash = lru_cache(maxsize=256)(hash_folder)


@dataclass(frozen=True)
class Samples:
    """The samples that ranges are taken from."""

    workload: Workload
    folder: Path
    rows: tuple[int, ...]

    @classmethod
    def choose(cls, workload: Workload, settings: QuantizationSettings) -> Samples:
        """With no calibration data, a few other samples give ranges that are only plausible."""
        folder = workload.calibration or workload.evaluation
        count = settings.calibration_samples if workload.calibration else _STAND_IN_SAMPLES
        order = np.random.default_rng(settings.seed).permutation(sample_count(folder))
        return cls(workload, folder, tuple(order[:count].tolist()))

    def first(self, count: int) -> Samples:
        return replace(self, rows=self.rows[:count])

    def key(self) -> object:
        return [content_hash(self.folder), sorted(self.rows), *cpu_only_key()]

    def batches(self, batch_size: int) -> Iterator[dict[str, Array]]:
        pads, inputs = bool(self.workload.fixed_batch_size), self.workload.inputs
        size = self._allowed(batch_size)
        for batch in read_batches(self.folder, inputs, size, pad=pads, rows=sorted(self.rows)):
            yield batch.tensors

    def offload(
        self, graph: Path, runs: Sequence[Run], cpu_s: float, batch_size: int | None = None
    ) -> Offload:
        """`runs` over these samples, which would take the CPU `cpu_s`."""
        workload = self.workload
        size = self._allowed(batch_size or gpu_batch_size(workload.features))
        return Offload(
            *(graph, self.folder, workload.inputs, size),
            pads=bool(workload.fixed_batch_size),
            runs=tuple(runs),
            timeout_s=timeout_s(cpu_s),
            most_batch_size=self._allowed(batch_size or MAX_BATCH_SIZE),
        )

    def _allowed(self, batch_size: int) -> int:
        if any(spec.batch_axis is None for spec in self.workload.inputs):
            batch_size = 1  # A batch has one value of such an input, and each sample has its own.
        return self.workload.fixed_batch_size or batch_size


class CannotRun(TrialError):
    """ONNX Runtime cannot load or run the graph, as with a TensorRT plugin's operator."""


@contextmanager
def open_session(
    graph: Graph, tensors: Sequence[str] = (), keep_quantizers: bool = False
) -> Iterator[Session]:
    """A session that returns the inner `tensors` too. Its failures become `CannotRun`."""
    with saved(graph, tensors) as folder:
        yield session_in(folder, keep_quantizers)


@contextmanager
def saved(graph: Graph, tensors: Sequence[str] = ()) -> Iterator[Path]:
    """A folder with the graph, for `session_in` and for an offload. As `open_session`."""
    edges = {value.name for value in (*graph.inputs, *graph.outputs)}
    with tempfile.TemporaryDirectory(prefix="trtfleet-") as folder:
        extra = [name for name in tensors if name not in edges]
        graph.save(Path(folder, GRAPH_FILE), extra_outputs=extra, is_scratch=True)
        try:
            yield Path(folder)
        except GraphError as error:
            message = "Calibration needs ONNX Runtime to run the graph, and it says"
            raise CannotRun("unsupported", f"{message}: {error.full_text}") from None


def session_in(folder: Path, keep_quantizers: bool = False) -> Session:
    return Session(
        folder / GRAPH_FILE, keep_quantizers=keep_quantizers, disabled_optimizers=_UNSAFE_FUSIONS
    )
