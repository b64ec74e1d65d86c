"""An offload: a long FP32 run of a graph that a GPU makes in the CPU's place."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from trtfleet.records.workload import TensorSpec

# A value's bin is the top half of its float32 bits, less the sign: 128 bins to each power of two.
# The edges are fixed beforehand, so counts do not depend on the order or batching of samples.
BINS = 0x7F80  # Beyond lie infinity and NaN.
_ASSUMED_BYTES = 8 << 30  # The GPU memory for which a `batch_size` is chosen.


@dataclass(frozen=True)
class OutputsRun:
    """Gives a `Batch` of outputs for each batch of samples."""

    rows: tuple[int, ...]


class Channels(NamedTuple):
    """Where a layer's input channels lie: on the last axis, or else on axis 1."""

    tensor: str
    are_last: bool


@dataclass(frozen=True)
class StatisticsRun:
    """Gives the fields of one `quantize.statistics.Statistics`, with sums in place of means."""

    rows: tuple[int, ...]
    watched: frozenset[str]
    with_histogram: frozenset[str]
    channels: dict[str, Channels]  # By layer.


@dataclass(frozen=True)
class DistancesRun:
    """Gives squared distances from the outputs at `selector` = -1, as [choice, output].

    A last row holds the distances of those outputs from zero.
    """

    rows: tuple[int, ...]
    selector: str  # An input of the graph.
    choices: tuple[int, ...]


Run = OutputsRun | StatisticsRun | DistancesRun


@dataclass(frozen=True)
class Offload:
    """Runs of one graph over one folder of samples."""

    graph: Path  # Holds GRAPH_FILE and its external weights.
    samples: Path
    inputs: tuple[TensorSpec, ...]
    batch_size: int
    pads: bool  # The graph takes only full batches.
    runs: tuple[Run, ...]
    timeout_s: float
    most_batch_size: int = 1  # What a GPU with more memory may raise `batch_size` to.

    def batch_size_of(self, run: Run, free_bytes: int) -> int:
        """A large model has few samples in a batch, and then the GPU waits for Python."""
        roomy = self.batch_size * (free_bytes // _ASSUMED_BYTES)
        # A run that the CPU repeats is short, and must be batched as it is there.
        return max(min(roomy, self.most_batch_size, len(run.rows) // 2), self.batch_size)

    def relocated(self, move: Callable[[Path], Path]) -> Offload:
        """The same on another machine; `move` is called for each folder that it reads."""
        return replace(self, graph=move(self.graph), samples=move(self.samples))


class OffloadResult(NamedTuple):
    folder: Path  # For `read_run`. The receiver deletes it.
    busy_s: float


def write_run(folder: Path, number: int, items: Iterable[object]) -> None:
    with (folder / f"run-{number}").open("wb") as file:
        for item in items:
            pickle.dump(item, file, protocol=5)


def read_run(folder: Path, number: int) -> Iterator[Any]:
    """What an offload's run of that number gave, one item in memory at a time."""
    with (folder / f"run-{number}").open("rb") as file:
        while file.peek(1):
            yield pickle.load(file)
