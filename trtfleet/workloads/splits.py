"""Which samples calibrate and which evaluate."""

from __future__ import annotations

import hashlib
import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from trtfleet.records.data_spec import DataSpec
from trtfleet.records.files import hash_file
from trtfleet.records.model_spec import ModelSource, ModelSpec
from trtfleet.records.workload import TensorSpec
from trtfleet.workloads.data.dataset import Dataset
from trtfleet.workloads.data.layouts import file_errors, open_dataset
from trtfleet.workloads.data.pixels import with_pixels
from trtfleet.workloads.model_defaults import ModelDefaults
from trtfleet.workloads.tasks import TASKS, DataRequest, candidates

_log = logging.getLogger(__name__)
DEFAULT_CALIBRATION_SAMPLES = 512
_HELD_OUT_SHARE = 0.2


class Subset(NamedTuple):
    """Some of a data set's samples."""

    dataset: Dataset
    rows: list[int]  # Ascending.

    def labels_hash(self) -> str:
        digest = hashlib.sha256()
        if self.dataset.labels is not None:
            # Names are numbered among all that the data set has, not only those in these rows.
            for labels in (self.dataset.labels[self.rows], np.unique(self.dataset.labels)):
                digest.update(repr(labels.shape).encode() + labels.tobytes())
        if boxes := self.dataset.boxes:
            chosen = [boxes.boxes[row].tolist() for row in self.rows]
            digest.update(repr([boxes.categories, chosen]).encode())
        if notes := self.dataset.annotations:
            for each in (notes[row] for row in self.rows):
                digest.update(repr(hash_file(each) if isinstance(each, Path) else each).encode())
        if self.dataset.groups is not None:
            digest.update(self.dataset.groups[self.rows].tobytes())
        return digest.hexdigest()


def sample_rows(rows: Sequence[int], count: int | None, seed: int) -> list[int]:
    """A seeded sample, ascending; all of them if there are no more than `count`."""
    if count is None or count >= len(rows):
        return list(rows)
    # RandomState's stream is frozen, so the same seed picks the same samples after an upgrade.
    order = np.random.RandomState(seed % 2**32).permutation(len(rows))
    return sorted(rows[index] for index in order[:count])


def sample_groups(dataset: Dataset, rows: Sequence[int], count: int | None, seed: int) -> list[int]:
    """Likewise, of whole groups: as many as fit in `count`, and at least one."""
    if dataset.groups is None or count is None or count >= len(rows):
        return sample_rows(rows, count, seed)
    groups = dataset.groups[list(rows)]
    numbers, sizes = np.unique(groups, return_counts=True)
    order = np.random.RandomState(seed % 2**32).permutation(len(numbers))
    order = order[np.argsort(numbers[order] >= 0, kind="stable")]  # First those that always stay.
    taken = order[: max(np.searchsorted(sizes[order].cumsum(), count, side="right"), 1)]
    return [row for row, kept in zip(rows, np.isin(groups, numbers[taken]), strict=True) if kept]


def _open_for_task(
    spec: ModelSpec,
    defaults: ModelDefaults,
    inputs: Sequence[TensorSpec],
    data: DataSpec,
    role: str,
) -> Dataset | None:
    names = candidates(spec, defaults)
    # A model's own task reads its data, whichever task's metric scores it.
    for name in dict.fromkeys([*filter(None, [defaults.task]), *names]):
        is_sure = name == defaults.task or len(names) == 1
        with file_errors(data):
            dataset = TASKS[name].open_data(
                DataRequest(spec, defaults, inputs, data, role, is_sure)
            )
        if dataset:
            return replace(dataset, task=name)
    return None


def open_for(
    spec: ModelSource,
    defaults: ModelDefaults,
    inputs: Sequence[TensorSpec],
    data: DataSpec,
    role: str,
    told: set[str],
) -> Dataset:
    """A data set as a model takes it. Warns of those of its notes that are not yet `told`."""
    dataset = None
    if isinstance(spec, ModelSpec):
        dataset = _open_for_task(spec, defaults, inputs, data, role)
    dataset = dataset or open_dataset(data, role, inputs, spec.folder)
    dataset = with_pixels(dataset, defaults.images, spec.images, inputs)
    for note in dataset.notes:
        if note not in told:
            _log.warning(note)
            told.add(note)
    return dataset


def split_data(
    spec: ModelSpec,
    inputs: Sequence[TensorSpec],
    calibration_samples: int | None,
    seed: int,
    defaults: ModelDefaults | None = None,
) -> tuple[Subset | None, Subset | None]:
    """The calibration and the evaluation samples, which share no row if any can be held out."""
    wanted = DEFAULT_CALIBRATION_SAMPLES if calibration_samples is None else calibration_samples
    told: set[str] = set()

    def open_part(data: DataSpec | None, role: str) -> Subset | None:
        if data is None:
            return None
        dataset = open_for(spec, defaults or ModelDefaults(), inputs, data, role, told)
        return Subset(dataset, sample_groups(dataset, range(dataset.count), data.limit, seed))

    evaluation = open_part(spec.evaluation, "evaluation")
    if not wanted:
        return None, evaluation
    # A lone path may hold several splits, as CIFAR-10 does.
    lone = spec.evaluation if spec.evaluation and spec.evaluation.path else None
    calibration = open_part(spec.calibration or lone, "calibration")
    if evaluation and (not calibration or _identity(calibration) == _identity(evaluation)):
        dataset, rows = evaluation
        spare = sorted(set(range(dataset.count)) - set(rows))
        if len(spare) >= min(wanted, len(rows) * _HELD_OUT_SHARE):
            return Subset(dataset, sample_rows(spare, wanted, seed)), evaluation
        count = min(wanted, max(int(len(rows) * _HELD_OUT_SHARE), 1), len(rows) - 1)
        held = sample_groups(dataset, rows, count, seed)
        if dataset.is_whole or len(held) == len(rows) or not spec.context.holds_out:
            # Even FP16 tries its graph on some samples.
            return Subset(dataset, sample_rows(rows, max(count, 1), seed)), evaluation
        _log.info(
            f"{spec.name}: {len(held):,} of the {len(rows):,} samples calibrate and are kept out "
            "of evaluation. Give `calibration` its own data to evaluate on all."
        )
        rest = Subset(dataset, sorted(set(rows) - set(held)))
        return Subset(dataset, sample_rows(held, wanted, seed)) if held else None, rest
    if calibration:
        calibration = Subset(calibration.dataset, sample_rows(calibration.rows, wanted, seed))
    return calibration, evaluation


def _identity(part: Subset) -> object:
    """The same for two parts of one data set."""
    dataset = part.dataset
    return [file.resolve() for file in dataset.files], dataset.reading, dataset.content_hash
