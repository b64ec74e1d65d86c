"""Samples on disk: a folder with `input-0.npy`, `input-1.npy`, ... in the order of the inputs.

Axis 0 of each array counts samples and stands in for the input's batch axis. An input with no batch
axis has its whole shape after axis 0, and a batch takes the value of its first sample.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trtfleet.records.activities import count_samples
from trtfleet.records.workload import TensorSpec, Workload

Array = NDArray[Any]
_MOST_MAPPED_BYTES = 8 << 20


class Batch(NamedTuple):
    """Tensors by name, in the graph's own layout. Samples after the first `size` are padding."""

    size: int
    tensors: dict[str, Array]


@dataclass(frozen=True)
class PixelInput(TensorSpec):
    """Pictures in 8 bits. The graph makes `pixel * gain + offset` of them, for each channel."""

    channel_axis: int
    gain: tuple[float, ...]
    offset: tuple[float, ...]

    def factors(self) -> Array:
        """The gain and the offset, each shaped to broadcast over a batch."""
        shape = [-1 if axis == self.channel_axis else 1 for axis in range(len(self.shape))]
        return np.array([self.gain, self.offset], np.float32).reshape(2, *shape)

    def converted(self, values: Array) -> Array:
        gain, offset = self.factors()  # Samples are stored normalised.
        return super().converted(np.rint((values - offset) / gain))


def input_path(folder: Path, index: int) -> Path:
    return folder / f"input-{index}.npy"


def sample_count(folder: Path) -> int:
    return len(np.load(input_path(folder, 0), mmap_mode="r"))


def sample_lengths(workload: Workload) -> Array | None:
    """For each evaluation text, the least length to which it can be padded; None for other data."""
    if not (spec := workload.mask_input):
        return None
    mask = np.load(input_path(workload.evaluation, workload.inputs.index(spec)), mmap_mode="r")
    lengths: Array = mask.shape[1] - (mask[:, ::-1] != 0).argmax(axis=1)
    return lengths


def read_batches(
    folder: Path,
    inputs: Sequence[TensorSpec],
    batch_size: int,
    *,
    pad: bool = False,
    rows: Sequence[int] | None = None,
    read_only: bool = False,
) -> Iterator[Batch]:
    """Every sample, or those in `rows`, in order. `pad` fills the last batch by repeating it.

    With `read_only`, a tensor may be a view of its file, which saves a copy.
    """
    chosen = np.arange(sample_count(folder)) if rows is None else np.asarray(rows, dtype=np.intp)
    arrays: list[Array] = []
    mapped_bytes = 0
    for start in range(0, len(chosen), batch_size):
        # Mapped anew now and then, so that resident memory does not grow with the data.
        if not arrays or mapped_bytes > _MOST_MAPPED_BYTES:
            files = (input_path(folder, number) for number in range(len(inputs)))
            arrays, mapped_bytes = [np.asarray(np.load(it, mmap_mode="r")) for it in files], 0
        indices = chosen[start : start + batch_size]
        size = len(indices)
        if pad:
            indices = np.resize(indices, batch_size)
        tensors = {}
        is_view = read_only and bool((np.diff(indices) == 1).all())
        for spec, array in zip(inputs, arrays, strict=True):
            if spec.batch_axis is None:
                values = np.array(array[indices[0]])
            else:
                samples = array[indices[0] : indices[-1] + 1] if is_view else array[indices]
                values = np.moveaxis(samples, 0, spec.batch_axis)
            tensors[spec.name] = spec.converted(values)
            mapped_bytes += values.nbytes
        yield Batch(size, tensors)
        count_samples(start + size, len(chosen))
