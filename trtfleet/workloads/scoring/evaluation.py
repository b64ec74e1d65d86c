"""The evaluation folder: samples with all that scoring needs, so that it can go to any node."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from trtfleet.records.errors import TrtfleetError
from trtfleet.records.samples import Array, Batch
from trtfleet.records.scales import Scale
from trtfleet.records.workload import TensorSpec, Workload
from trtfleet.workloads.scoring.intervals import Accuracy

FORMAT_VERSION = 3
MANIFEST_FILE = "evaluation.json"
LABELS_FILE = "labels.npy"
PREDICTIONS_FILE = "reference-predictions.npz"
REFERENCE_GRAPH_FOLDER = "reference"  # Present where an output is compared whole.
DEVICE_FILE = "reference-device.txt"  # Names the GPU, where one computed the reference.
_ACCURACY_FILE = "reference-accuracy.npz"
_MOST_MAPPED_BYTES = 8 << 20


@dataclass
class Manifest:
    """What an evaluation folder holds. It is filled in while the folder is made."""

    count: int
    outputs: tuple[TensorSpec, ...]
    has_reference: bool
    is_single: bool  # The batch is fixed at 1, so an output with no batch axis is one sample's.
    task: str = ""
    task_class: str = ""  # As `module:Class`, under "task/" where another package adds it.
    task_sources: dict[str, str] = field(default_factory=dict)  # The hashes of those files.
    settings: dict[str, Any] = field(default_factory=dict)  # The task's own.
    exported_arrays: dict[str, str] = field(default_factory=dict)
    metric: str | None = None  # A ready one's name, or `module:function` under "metric/".
    output: str | None = None  # The one that the metric reads.
    postprocess: str | None = None  # Likewise under "postprocess/".
    spreads: dict[str, float] = field(default_factory=dict)  # The unit of each output's error.
    # Outputs of integers or probabilities, where one honest flip is a whole unit of error.
    flipping: tuple[str, ...] = ()
    features: dict[str, float] = field(default_factory=dict)
    # Where the outputs left the default metric in doubt: a logging level, the reason, the remedy.
    doubt: tuple[int, str, str] | None = None
    random: tuple[str, ...] = ()  # Outputs that are drawn at random: neither compared nor scored.
    scale: Scale = field(default_factory=Scale)  # The metric's.
    notes: list[str] = field(default_factory=list)  # Warnings, to follow the model's name.

    @property
    def repeatable_outputs(self) -> list[TensorSpec]:
        return [spec for spec in self.outputs if spec.name not in self.random]

    @property
    def metric_name(self) -> str | None:
        return self.metric and self.metric.rpartition(":")[2]

    @cached_property
    def per_sample_outputs(self) -> list[TensorSpec]:
        """Those that can be told apart by sample."""
        return [
            spec
            for spec in self.repeatable_outputs
            if spec.batch_axis is not None
            or (self.is_single and all(isinstance(size, int) for size in spec.shape))
        ]

    def output_named(self, name: str | None) -> TensorSpec:
        return next(spec for spec in self.outputs if spec.name == name)

    def by_sample(self, tensors: Mapping[str, Array]) -> dict[str, Array]:
        """The `per_sample_outputs`, with samples on axis 0."""
        return {
            spec.name: tensors[spec.name][None]
            if spec.batch_axis is None
            else np.moveaxis(tensors[spec.name], spec.batch_axis, 0)
            for spec in self.per_sample_outputs
        }

    def reference_file(self, folder: Path, name: str) -> Path:
        return folder / f"reference-{[spec.name for spec in self.outputs].index(name)}.npy"

    def reference(self, folder: Path, name: str, rows: Array) -> Array:
        array, read_bytes = self._mapped.get((folder, name), (None, 0))
        # Mapped anew now and then, so that resident memory does not grow with the data.
        if array is None or read_bytes > _MOST_MAPPED_BYTES:
            array = np.asarray(np.load(self.reference_file(folder, name), mmap_mode="r"))
            read_bytes = 0
        values: Array = array[rows]
        self._mapped[folder, name] = array, read_bytes + values.nbytes
        return values

    @cached_property
    def _mapped(self) -> dict[tuple[Path, str], tuple[Array, int]]:
        return {}

    def save(self, folder: Path) -> None:
        stored = {"format_version": FORMAT_VERSION, **asdict(self)}
        (folder / MANIFEST_FILE).write_text(json.dumps(stored))

    @classmethod
    def load(cls, folder: Path) -> Manifest:
        stored: dict[str, Any] = json.loads((folder / MANIFEST_FILE).read_text())
        if stored.pop("format_version") != FORMAT_VERSION:
            raise TrtfleetError(
                f"Another version of trtfleet prepared {folder}. "
                "Install the same one on every node."
            )
        stored["outputs"] = tuple(
            TensorSpec(**{**each, "shape": tuple(each["shape"])}) for each in stored["outputs"]
        )
        stored["scale"] = Scale(*stored["scale"])
        return cls(**stored)


def at_full_length(
    workload: Workload, batches: Iterable[Batch], rows: Sequence[int]
) -> Iterator[Batch]:
    """Outputs for texts with less padding, filled out with the reference's for that padding."""
    manifest, seen = Manifest.load(workload.evaluation), 0
    for size, tensors in batches:
        for spec in (it for it in manifest.outputs if it.batch_axis is not None):
            found, axis = tensors[spec.name], spec.batch_axis or 0
            if found.ndim != len(spec.shape):
                continue
            shape = [n if isinstance(n, int) else found.shape[i] for i, n in enumerate(spec.shape)]
            whole = np.zeros(np.maximum(shape, found.shape), found.dtype)
            if manifest.has_reference and spec.name not in manifest.random:
                padded = np.resize(rows[seen : seen + size], found.shape[axis])
                reference = manifest.reference(workload.evaluation, spec.name, padded)
                whole[tuple(map(slice, shape))] = np.moveaxis(reference, 0, axis)
            whole[tuple(map(slice, found.shape))] = found
            tensors[spec.name] = whole
        seen += size
        yield Batch(size, tensors)


def exported_arrays(folder: Path) -> dict[str, Path]:
    """What the task ships with the samples. A folder of an earlier release has only labels."""
    file = folder / MANIFEST_FILE
    stored = json.loads(file.read_text()) if file.exists() else {}
    names = stored.get("exported_arrays", {"labels": LABELS_FILE})
    return {key: folder / name for key, name in names.items() if (folder / name).exists()}


def reference_device(folder: Path) -> str | None:
    return (folder / DEVICE_FILE).read_text() if (folder / DEVICE_FILE).exists() else None


def save_reference_accuracy(folder: Path, accuracy: Accuracy) -> None:
    parts: dict[str, Any] = {key: part for key, part in vars(accuracy).items() if part is not None}
    np.savez(folder / _ACCURACY_FILE, **parts)


def load_reference_accuracy(folder: Path) -> Accuracy | None:
    if not (folder / _ACCURACY_FILE).exists():
        return None
    with np.load(folder / _ACCURACY_FILE) as stored:
        value = float(stored["value"])
        return Accuracy(value, stored.get("per_sample"), stored.get("without_group"))
