"""What a task is: all that depends on the meaning of a model's outputs and labels."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from trtfleet.records.data_spec import DataSpec
from trtfleet.records.errors import InputError
from trtfleet.records.metrics import LABEL_FREE_ENDINGS
from trtfleet.records.model_spec import ModelSpec
from trtfleet.records.samples import Array
from trtfleet.records.scales import Scale
from trtfleet.records.workload import TensorSpec
from trtfleet.workloads.data.classes import class_indices, class_names
from trtfleet.workloads.data.dataset import Dataset
from trtfleet.workloads.data.disk import load_ragged
from trtfleet.workloads.data.shapes import sized_shape
from trtfleet.workloads.model_defaults import ModelDefaults
from trtfleet.workloads.pipeline.decoder import Decoder, Figure
from trtfleet.workloads.pipeline.storage import Facts, load_facts, load_labels
from trtfleet.workloads.scoring.evaluation import LABELS_FILE, PREDICTIONS_FILE, Manifest
from trtfleet.workloads.scoring.intervals import Accuracy
from trtfleet.workloads.scoring.output_kinds import score_count

if TYPE_CHECKING:
    import onnx

    from trtfleet.workloads.pipeline.pictures import Fit

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class DataRequest:
    """A data set that is to be opened for a model."""

    spec: ModelSpec
    defaults: ModelDefaults
    inputs: Sequence[TensorSpec]
    data: DataSpec
    role: str  # "calibration" or "evaluation".
    is_sure: bool  # Whether the user or the model has named the task that is asked.

    @property
    def takes_text(self) -> bool:
        has_tokenizer = self.spec.tokenizer or self.defaults.tokenizer
        return bool(has_tokenizer) and self.inputs[0].dtype.startswith("int")


class PictureLayout(NamedTuple):
    size: tuple[int, ...]  # Height and width.
    channels: int
    channel_axis: int  # In one sample.


@dataclass(frozen=True)
class EvaluationSetup:
    """A graph with the samples that it is evaluated on."""

    spec: ModelSpec
    defaults: ModelDefaults
    graph: Path
    inputs: tuple[TensorSpec, ...]
    dims: Mapping[str, int]
    samples: Path
    dataset: Dataset | None  # None where the samples serve only to check outputs.
    rows: Sequence[int]

    @cached_property
    def labels(self) -> Array | None:
        """Those of the evaluated samples, as the data set has them."""
        every = self.dataset.labels if self.dataset else None
        return None if every is None else np.asarray(every[list(self.rows)])

    @cached_property
    def annotations(self) -> list[Any]:
        """Likewise those that fit no array; empty where there are none."""
        every = self.dataset and self.dataset.annotations
        return [every[row] for row in self.rows] if every else []

    @property
    def input_size(self) -> int:
        """How many values one sample has in the first input."""
        return math.prod(sized_shape(self.inputs[0], self.dims))

    @property
    def picture_layout(self) -> PictureLayout | None:
        """That of the first input that can take a picture."""
        from trtfleet.graphs.interface import image_axes  # It needs onnx, which a node may lack.

        for spec in self.inputs:
            if axes := image_axes(spec):
                shape, axis = sized_shape(spec, self.dims), 3 - sum(axes)
                return PictureLayout(tuple(shape[each] for each in axes), shape[axis], axis)
        return None

    def class_indices(self, count: int | None) -> Array:
        """The labels as indices into `count` scores."""
        data, labels = self.dataset, self.labels
        assert data and data.labels is not None and labels is not None
        classes = class_names(self.spec, self.defaults)
        return class_indices(labels, data.labels, classes, count, data.origin)

    def usable_outputs(self, manifest: Manifest) -> list[TensorSpec]:
        return [it for it in manifest.per_sample_outputs if self.spec.output in (None, it.name)]

    def main_output(self, manifest: Manifest) -> TensorSpec | None:
        """The user's `output`, else the first that can hold class scores, else the first."""
        usable = self.usable_outputs(manifest)
        return next((it for it in usable if (score_count(it) or 0) > 1), next(iter(usable), None))


class Metric(NamedTuple):
    """`compare(task, predictions, expected)` gives scores on the `scale`."""

    compare: Callable[[Any, Any, Any], Array | Accuracy]
    # A mean gets a batch at a time and scores each sample, so a part of the set can estimate it.
    # Any other gets the whole set, and returns an `Accuracy`.
    is_mean: bool = True
    is_label_free: bool = False  # What it expects is the reference's predictions.
    scale: Scale = Scale()
    # Where the figure is not the mean of the scores, which may then be rows: how to work it out.
    combine: Callable[[Array], float] | None = None
    library: str | None = None  # One that it needs, which a node may lack.


def metrics_of(decoder: type[Decoder]) -> dict[str, Metric]:
    """A decoder's figures, which an export can work out as well."""

    def metric(name: str, figure: Figure) -> Metric:
        return Metric(
            lambda task, found, expected: figure.score(task.decoder, found, expected),
            not figure.needs_all,
            name.endswith(LABEL_FREE_ENDINGS),
            Scale(figure.unit, figure.direction),
            figure.combine,
            figure.library,
        )

    return {name: metric(name, figure) for name, figure in decoder.figures.items()}


class Matching(NamedTuple):
    """How to compare predictions that can be the same though the raw outputs differ."""

    what: str  # For messages.
    error: Callable[[Array, Array], float]  # Of one sample; NaN where nothing is predicted.
    tolerance: str  # The key of `[tolerances]` that is added to the limit.


class Task:
    """One task, on one evaluation folder. Another package adds its own under `trtfleet.tasks`.

    Methods that take a `setup` run while the folder is made. The others also run on the nodes, so
    whatever they need must be in the folder, and readers are imported only where they are used.
    """

    metrics: ClassVar[Mapping[str, Metric]] = {}
    decoder_class: ClassVar[type[Decoder]] = Decoder  # It gets the manifest's `settings`.
    output_ranks: ClassVar[tuple[int, ...]] = ()  # Where its output must have one, batch included.
    picture_fit: ClassVar[Fit] = "cover"
    # Whether a size that nothing else gives is that of the samples, so that none of them is cut.
    takes_size_from_data: ClassVar[bool] = False
    usual_causes: ClassVar[str] = (  # Of a reference that is near chance.
        "a label offset (`first_label`), another class order (`classes`), other preprocessing than "
        "in training (`images`), and labels in another order than the samples"
    )
    # Hugging Face heads, as in `AutoModelFor...`, with the outputs to keep.
    hub_heads: ClassVar[Mapping[str, tuple[str, ...]]] = {}
    # With one, the reference's predictions are stored, as an array for each sample.
    matching: ClassVar[Matching | None] = None
    # The folder's .npy files that an export ships with the samples, by their names there.
    exported_arrays: ClassVar[Mapping[str, str]] = {"labels": LABELS_FILE}

    def __init_subclass__(cls) -> None:
        for name, metric in cls.metrics.items():
            if metric.is_label_free != name.endswith(LABEL_FREE_ENDINGS):
                raise TypeError(
                    f"{cls.__name__}: rename the metric {name!r}. Stored rows are told to be "
                    f"label-free by a name that ends in {' or '.join(LABEL_FREE_ENDINGS)}."
                )

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self.folder, self.manifest = folder, manifest

    @classmethod
    def model_defaults(cls, spec: ModelSpec, defaults: ModelDefaults) -> ModelDefaults:
        """Asked of every task before the data is read: how to feed a model that is of this one."""
        return defaults

    @classmethod
    def own_defaults(cls, spec: ModelSpec, defaults: ModelDefaults) -> ModelDefaults:
        """Likewise once the user, the model or the data has shown that this is the task."""
        return defaults

    @classmethod
    def open_data(cls, request: DataRequest) -> Dataset | None:
        """Asked of each task that may take the model: the data set, if its layout is this one's."""
        return None

    @staticmethod
    def warn(message: str) -> None:
        """For `make_labels`, which runs each time. `store` runs once, and adds to the `notes`."""
        _log.warning(message)

    def suits(self, setup: EvaluationSetup) -> bool:
        """Whether to take this model and data, where nothing has named the task."""
        return False

    def default_metric(self, setup: EvaluationSetup) -> str | None:
        return next(iter(self.metrics), None)

    def main_output(self, setup: EvaluationSetup) -> str | None:
        """The output that holds the answers."""
        if self.output_ranks:
            return next((each.name for each in self.ranked_outputs(setup)), None)
        output = setup.main_output(self.manifest)
        return output.name if output else None

    def ranked_outputs(self, setup: EvaluationSetup) -> list[TensorSpec]:
        usable = setup.usable_outputs(self.manifest)
        return [each for each in usable if len(each.shape) in self.output_ranks]

    def unfit(self, setup: EvaluationSetup, reason: str) -> InputError:
        """Why it cannot take this model, in words that follow "the task NAME"."""
        return InputError(
            f"{setup.spec.name}: the task {self.manifest.task} {reason}. Correct that, or set "
            "`task` or `output`."
        )

    def required_output(self, setup: EvaluationSetup, what: str) -> TensorSpec:
        if name := self.main_output(setup):
            return self.manifest.output_named(name)
        outputs = ", ".join(f"{each.name} {list(each.shape)}" for each in self.manifest.outputs)
        raise self.unfit(setup, f"needs {what}, and the outputs are {outputs}")

    def output_for(self, setup: EvaluationSetup, metric: str) -> str | None:
        """The output that one of `metrics` reads. Raises `UnfitMetric` if it cannot be used."""
        output = self.main_output(setup)
        if self.manifest.postprocess:
            raise UnfitMetric("does not read boxes. Use map, box_agreement or your own function")
        if output is None:
            raise UnfitMetric(
                "needs an output with a batch axis, and of its task's shape. Set `output`, or use "
                "your own function"
            )
        if (
            setup.dataset
            and not setup.dataset.has_labels
            and not self.metrics[metric].is_label_free
        ):
            others = "".join(f", or use {n}" for n, it in self.metrics.items() if it.is_label_free)
            raise UnfitMetric(
                f"needs labels, and {setup.dataset.origin} has none. Add them{others}"
            )
        return output

    def make_labels(self, setup: EvaluationSetup) -> Array | list[Any] | Iterator[Array] | None:
        """What is stored as `labels`: the data's, with the names of known classes as indices."""
        labels, classes = setup.labels, class_names(setup.spec, setup.defaults)
        if labels is not None and labels.dtype.kind in "US" and classes:
            return setup.class_indices(len(classes))
        return setup.annotations or labels

    def store(self, setup: EvaluationSetup) -> None:
        """Put whatever else scoring needs in the folder or the manifest's `settings`."""

    def served_settings(self, setup: EvaluationSetup) -> dict[str, Any]:
        """What the decoder gets in an export."""
        return self.manifest.settings

    def review(self, setup: EvaluationSetup, graph: onnx.GraphProto) -> None:
        """Once the reference has run: amend the manifest by what its outputs show."""

    def decode(self, values: Array, rows: Array) -> Any:
        """Predictions for the samples `rows`, as an array or a list, from the metric's output."""
        return self.decoder.decode(values, self.facts_of(rows))

    def counted(self, values: Array, rows: Array) -> Array | None:
        """Which places along axis 1 of an output are not padding; None if it has none."""
        return self.decoder.counted(values, self.facts_of(rows)) if self.facts else None

    @cached_property
    def decoder(self) -> Decoder:
        return self.decoder_class(self.manifest.settings, self.folder)

    @cached_property
    def facts(self) -> Facts:
        return load_facts(self.folder)

    def facts_of(self, rows: Array) -> Facts:
        return {name: values[rows] for name, values in self.facts.items()}

    def predict(self, tensors: Mapping[str, Array], rows: Array) -> Any:
        """Predictions for a whole batch. The user's own function gets every output as it is."""
        outputs, name = self.manifest.by_sample(tensors), self.manifest.output
        return self.decode(outputs[name], rows) if name else outputs

    def reference_predictions(self, rows: Array) -> Any:
        if self.matching:
            return [self._stored_predictions[row] for row in rows]
        name, reference = self.manifest.output, self.manifest.reference
        if name:
            return self.decode(reference(self.folder, name, rows), rows)
        return {name: reference(self.folder, name, rows) for name in self.manifest.spreads}

    @cached_property
    def _stored_predictions(self) -> list[Array]:
        return load_ragged(self.folder / PREDICTIONS_FILE)

    @cached_property
    def labels(self) -> Any:
        """Every sample's, as an array or a list; None where there are none."""
        return load_labels(self.folder)

    def label_bytes(self) -> bytes:
        """For `decoding_hash`: how the labels are numbered."""
        return bytes(self.labels.tobytes()) if isinstance(self.labels, np.ndarray) else b""

    def near_chance(self, spec: ModelSpec, accuracy: float) -> str | None:
        """A finding in words, if the reference does no better against the labels than guessing."""
        return None


class UnfitMetric(Exception):
    """Why a metric cannot score a model or its data, in words that follow "the metric NAME"."""
