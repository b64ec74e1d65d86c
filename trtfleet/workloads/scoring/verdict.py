"""Scoring one engine's outputs: is it wrong, and how accurate is it?"""

from __future__ import annotations

import base64
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from trtfleet.records.columns import Row
from trtfleet.records.errors import InputError
from trtfleet.records.samples import Array, Batch, read_batches
from trtfleet.records.scales import SCALE_COLUMNS, SHARE, Scale
from trtfleet.records.tolerances import Tolerances
from trtfleet.records.workload import BATCH, GRAPH_FILE, TensorSpec, Workload
from trtfleet.workloads.data.shapes import fits
from trtfleet.workloads.scoring.distances import bad_slot, sample_errors, whole_error
from trtfleet.workloads.scoring.evaluation import REFERENCE_GRAPH_FOLDER, load_reference_accuracy
from trtfleet.workloads.scoring.intervals import Accuracy, drop_interval
from trtfleet.workloads.scoring.metrics import MetricAccumulator, metric_of
from trtfleet.workloads.tasks import load_task

if TYPE_CHECKING:
    from trtfleet.graphs.session import Session

QUALITY_COLUMNS = (
    *("accuracy", "accuracy_metric", "accuracy_drop", "accuracy_drop_low", "accuracy_drop_high"),
    *("evaluated_samples", "correct_samples", "output_error", "accuracy_partial"),
    *SCALE_COLUMNS,
)
_SAMPLES_COMPARED_WHOLE = 32  # The reference runs again for these, on the node's CPU.
_CONSTANT_ERROR = 0.25  # An output that never changes may lie this far off: it may be saturated.
_FLIP_ALLOWANCE = 0.02  # Near ties let an honest engine choose another index now and then.


@dataclass(frozen=True)
class Score:
    """A row's "Quality" columns, and the reason that it is `wrong_output` if it is."""

    columns: Row
    problem: str | None = None


class _Wrong(Exception):
    """The outputs cannot be scored at all."""


def score(
    workload: Workload,
    batches: Iterable[Batch],
    precision: str,
    tolerances: Tolerances,
    batch_size: int | None = None,
    *,
    first: int | None = None,
    rows: Sequence[int] | None = None,
) -> Score:
    """Check an engine's outputs against the FP32 reference and measure its accuracy.

    `batches` are the outputs for `read_batches(workload.evaluation, ..., pad=True)`; the padding is
    checked too. `precision` picks the tolerance: a recipe's precision, "lossy", or "uncalibrated",
    for which only NaN and infinity are wrong and no accuracy is given. `batch_size` is needed only
    where no output has a batch axis. With `first`, the batches hold only that many samples from the
    start of the set; they are checked as usual, and no accuracy is given. With `rows`, from
    `first_look_rows`, they hold those samples, and the accuracy is an estimate.
    """
    check = _OutputCheck(workload, precision != "uncalibrated", first, rows)
    columns: Any = dict.fromkeys(QUALITY_COLUMNS)
    try:
        for batch in batches:
            check.add(batch, batch_size)
        if check.seen != check.count:
            raise _Wrong(f"the engine gave outputs for {check.seen} of {check.count} samples")
        if precision == "uncalibrated":
            return Score(columns)
        columns["output_error"] = check.output_error()
        if first is None:
            columns.update(check.accuracy_columns())
    except (_Wrong, InputError) as error:  # The user's functions took the reference's outputs.
        return Score(columns, str(error))
    if precision in ("fp32", "tf32") and any(spec.dtype == "float16" for spec in workload.outputs):
        precision = "fp16"  # The outputs are rounded, whatever computed them.
    problem = check.distance_problem(precision, tolerances) or _collapse(columns, tolerances)
    return Score(columns, problem)


def _collapse(columns: dict[str, Any], tolerances: Tolerances) -> str | None:
    scale = Scale.of_row(columns)
    if columns["accuracy_drop"] is None or scale.unit != SHARE:  # Others have no natural zero.
        return None
    accuracy = columns["accuracy"]
    reference = accuracy + scale.sign * columns["accuracy_drop"]
    right, right_before = (it if scale.sign > 0 else 1 - it for it in (accuracy, reference))
    is_certain = (columns["accuracy_drop_low"] or 0) > 0
    if is_certain and right_before > 0 and right < tolerances.min_accuracy_share * right_before:
        way, what = ("fell", "") if scale.sign > 0 else ("rose", "so what is right is ")
        return (
            f"{columns['accuracy_metric']} {way} from {reference:.1%} to {accuracy:.1%}, "
            f"{what}below {tolerances.min_accuracy_share:g} of the FP32 reference's "
            "(tolerances.min_accuracy_share)"
        )
    return None


class _OutputCheck:
    def __init__(
        self, workload: Workload, compares: bool, first: int | None, rows: Sequence[int] | None
    ) -> None:
        self._workload = workload
        self._folder = workload.evaluation
        self._task = load_task(self._folder)
        self.manifest = self._task.manifest
        self._rows = np.arange(self.manifest.count)[:first] if rows is None else np.array(rows)
        self.count = len(self._rows)
        self._compares = compares
        self._accumulator = MetricAccumulator(self._task)
        self._errors: dict[str, list[Array]] = defaultdict(list)  # By output, batch and slot.
        self._match_errors: list[Array] = []
        self._constants: dict[str, Array | None] = {}  # None once two samples have differed.
        self.seen = 0

    @cached_property
    def _session(self) -> Session:
        from trtfleet.graphs.session import Session

        return Session(self._folder / REFERENCE_GRAPH_FOLDER / GRAPH_FILE)

    def add(self, batch: Batch, batch_size: int | None) -> None:
        manifest = self.manifest
        slots = self._slot_count(batch, batch_size)
        rows = self._rows[self.seen : self.seen + batch.size]
        if self.seen + batch.size > self.count:
            raise _Wrong(f"the engine gave outputs for more than the {self.count} samples")
        padded = np.resize(rows, slots)
        outputs = manifest.by_sample(batch.tensors)
        for name, found in outputs.items():
            expected = (
                manifest.reference(self._folder, name, padded) if manifest.has_reference else None
            )
            counted = self._task.counted(found, padded)
            part = ... if counted is None else counted
            _need_finite(name, found[part], None if expected is None else expected[part])
            if expected is not None and self._compares:
                errors = sample_errors(found, expected, manifest.spreads[name], counted)
                self._errors[name].append(errors)
                constant = self._constants.setdefault(name, found[0].copy())
                if constant is not None and (found != constant).any():
                    self._constants[name] = None
        unbatched = [spec for spec in manifest.repeatable_outputs if spec.name not in outputs]
        for name in manifest.random:  # A draw may be infinite where a logit is masked.
            _need_finite(name, batch.tensors[name][~np.isinf(batch.tensors[name])], None)
        self._compare_whole(unbatched, batch, rows, slots)
        if self._compares:
            predictions = self._task.predict(batch.tensors, padded)
            self._accumulator.add(rows, predictions)
            if (matching := self._task.matching) and manifest.has_reference:
                matched = map(matching.error, predictions, self._task.reference_predictions(padded))
                self._match_errors.append(np.array(list(matched)))
        self.seen += batch.size

    def _slot_count(self, batch: Batch, batch_size: int | None) -> int:
        """The engine's batch size. Also refuses outputs that are missing or misshapen."""
        slots = batch_size or self._workload.fixed_batch_size
        for spec in self.manifest.outputs:
            if spec.name not in batch.tensors:
                raise _Wrong(f"the engine gave no output {spec.name!r}")
            shape = batch.tensors[spec.name].shape
            if slots is None and BATCH in spec.shape[: len(shape)]:
                slots = max(shape[spec.shape.index(BATCH)], batch.size)
            wanted = [slots if size == BATCH else size for size in spec.shape]
            is_known = spec.name not in self.manifest.random  # Its length may be drawn too.
            if is_known and not fits(shape, ["" if size is None else size for size in wanted]):
                raise _Wrong(f"output {spec.name!r} has the shape {list(shape)}, not {wanted}")
        return slots or batch.size

    def _compare_whole(
        self, specs: list[TensorSpec], batch: Batch, rows: Array, slots: int
    ) -> None:
        """Outputs with no batch axis are held to the reference's for the very same batch."""
        expected, folder = {}, self._folder
        is_due = specs and self.seen < _SAMPLES_COMPARED_WHOLE
        if is_due and (folder / REFERENCE_GRAPH_FOLDER).is_dir():
            feed = read_batches(folder, self._workload.inputs, slots, pad=True, rows=rows.tolist())
            expected = self._session.run(next(feed).tensors)
        for spec in specs:
            found, wanted = batch.tensors[spec.name], expected.get(spec.name)
            is_aligned = wanted is not None and wanted.shape == found.shape
            _need_finite(spec.name, found, wanted if is_aligned else None)
            if wanted is not None and self._compares:
                error = whole_error(found, wanted, _found_axis(spec))
                self._errors[spec.name].append(np.array([error]))

    def output_error(self) -> float | None:
        means = [float(np.concatenate(each).mean()) for each in self._errors.values()]
        return max(means, default=None)

    def accuracy_columns(self) -> dict[str, Any]:
        accuracy, metric = self._accumulator.accuracy(), metric_of(self._task)
        if accuracy is None or metric is None:
            return {}
        if not np.isfinite(accuracy.value):
            raise _Wrong(f"{self.manifest.metric_name} is not defined for the engine's outputs")
        scale = self.manifest.scale
        whole = reference = load_reference_accuracy(self._folder)
        value, is_partial = accuracy.value, self.count < self.manifest.count
        columns: dict[str, Any] = {}
        if is_partial:
            if whole is None or whole.per_sample is None:
                return {}
            # The reference's accuracy is known on the whole set, so only the drop is estimated.
            reference = Accuracy.of_samples(whole.per_sample[self._rows])
            value = whole.value - (reference.value - value)
            value = min(max(value, 0.0), 1.0) if scale == Scale() else value
        elif accuracy.per_sample is not None and accuracy.per_sample.dtype == bool:
            bits = np.packbits(accuracy.per_sample ^ (scale.direction == "lower")).tobytes()
            columns["correct_samples"] = base64.b64encode(bits).decode()
        if whole and reference:
            interval = drop_interval(accuracy, reference, metric.is_label_free, scale)
            columns["accuracy_drop"] = scale.drop(whole.value, value)
            columns["accuracy_drop_low"], columns["accuracy_drop_high"] = interval or (None, None)
        return columns | {
            "accuracy": value,
            "accuracy_metric": self.manifest.metric_name,
            **scale.columns(),
            "evaluated_samples": self.count,
            "accuracy_partial": is_partial,
        }

    def distance_problem(self, precision: str, tolerances: Tolerances) -> str | None:
        limit: float = getattr(tolerances, precision)
        key = f"tolerances.{precision}"
        problems = []
        for spec in self.manifest.outputs:
            if spec.name not in self._errors:
                continue
            is_choice = not spec.dtype.startswith("float") or _found_axis(spec) is not None
            may_flip = is_choice or (spec.name in self.manifest.flipping and precision != "fp32")
            own_limit = limit + _FLIP_ALLOWANCE * is_choice
            factor = np.inf if may_flip else tolerances.sample_factor
            problems.append(
                _too_far(f"output {spec.name!r}", self._errors[spec.name], own_limit, factor, key)
                or self._constant_problem(spec.name)
            )
        problem = next(filter(None, problems), None)
        matching = self._task.matching
        has_matches = any(not np.isnan(errors).all() for errors in self._match_errors)
        if (
            matching
            and has_matches
            and (problem or len(self._errors) < len(self.manifest.repeatable_outputs))
        ):
            limit += getattr(tolerances, matching.tolerance)
            key += f" plus tolerances.{matching.tolerance}"
            return _too_far(matching.what, self._match_errors, limit, np.inf, key)
        return problem

    def _constant_problem(self, name: str) -> str | None:
        """The widest tolerances would let a dead engine through."""
        error = np.concatenate(self._errors[name]).mean()
        if self._constants.get(name) is None or self.count < 2 or error <= _CONSTANT_ERROR:
            return None
        return f"output {name!r} is the same for every sample, with a mean error of {error:.2g}"


def _found_axis(spec: TensorSpec) -> int | None:
    """The axis whose size depends on the data."""
    axes = (axis for axis, size in enumerate(spec.shape) if isinstance(size, str) and size != BATCH)
    return next(axes, None)


def _need_finite(name: str, found: Array, expected: Array | None) -> None:
    is_bad = ~np.isfinite(found)
    if is_bad.any() and expected is not None:
        is_bad &= ~((found == expected) | (np.isnan(found) & np.isnan(expected)))
    if is_bad.any():
        what = "NaN" if np.isnan(found[is_bad]).any() else "infinity"
        raise _Wrong(
            f"output {name!r} holds {what}, in {is_bad.sum()} of a batch's {found.size} values"
        )


def _too_far(
    what: str, batches: list[Array], limit: float, sample_factor: float, key: str
) -> str | None:
    errors = np.concatenate(batches)
    if (mean := np.nanmean(errors)) > limit:
        return (
            f"the mean error of {what} against the FP32 reference is {mean:.2g}; "
            f"the limit is {limit:g} ({key})"
        )
    full = np.stack([each for each in batches if len(each) == len(batches[0])])
    if (slot := bad_slot(full, limit)) is not None:
        return (
            f"slot {slot} of the batch is wrong: the error of {what} there is "
            f"{np.nanmean(full[:, slot]):.2g}; the limit is {limit:g} ({key})"
        )
    if (worst := np.nanmax(errors)) > limit * sample_factor:
        slot = int(np.nanargmax(errors)) % len(batches[0])
        return (
            f"one sample's error of {what} is {worst:.2g}, in slot {slot} of its batch; "
            f"the limit is {limit * sample_factor:g} ({key} times tolerances.sample_factor)"
        )
    return None
