"""From a `[[models]]` entry to workloads: a graph, samples, and the FP32 reference's outputs."""

from __future__ import annotations

import ast
import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import onnx

from trtfleet.graphs.foreign import arrived_precision, hash_model, normalize
from trtfleet.graphs.interface import fixed_batch_size, read_inputs, with_batch
from trtfleet.records.faults import machine_faults
from trtfleet.records.files import hash_json
from trtfleet.records.model_spec import ModelSpec
from trtfleet.records.onnx_files import read_onnx
from trtfleet.records.samples import input_path
from trtfleet.records.workload import BATCH, GRAPH_FILE, TensorSpec, Workload
from trtfleet.workloads import dimensions
from trtfleet.workloads.data import synthetic
from trtfleet.workloads.data.decoding import content_hash, decode
from trtfleet.workloads.data.encoding import pixel_input
from trtfleet.workloads.data.images import merged
from trtfleet.workloads.data.overlap import warn_of_overlap
from trtfleet.workloads.model_defaults import ModelDefaults
from trtfleet.workloads.scoring.choice import warn_of_chance
from trtfleet.workloads.scoring.evaluation import (
    Manifest,
    load_reference_accuracy,
    reference_device,
)
from trtfleet.workloads.scoring.identity import decoding_hash, metric_hash
from trtfleet.workloads.scoring.reference import prepare_evaluation
from trtfleet.workloads.splits import Subset, split_data
from trtfleet.workloads.tasks import TASKS, EvaluationSetup, candidates, load_task

if TYPE_CHECKING:
    from trtfleet.workloads.models.torch_model import TorchModel

_log = logging.getLogger(__name__)


class _Model(NamedTuple):
    file: Path
    model_hash: str
    inputs: tuple[TensorSpec, ...]
    defaults: ModelDefaults
    fixed_precision: str | None = None
    torch_module: Path | None = None


@machine_faults()
def prepare(
    spec: ModelSpec,
    dims: Mapping[str, Sequence[int]] | None = None,
    *,
    calibration_samples: int | None = None,
    seed: int = 0,
    keep_torch_module: bool = False,
    on_draft: Callable[[Workload], None] | None = None,
) -> list[Workload]:
    """One workload for each combination of the `dims` that the model has. Every step is cached.

    `calibration_samples` is the most to calibrate on: 512 by default, and with 0 a lone data set is
    evaluated whole. `seed` picks them. `keep_torch_module` also stores a torch model for the
    PyTorch baseline. Before a reference is computed, `on_draft` is given a workload that has
    calibration data, and can be rewritten but not scored. Raises InputError for whatever is wrong
    with the model or its data.
    """
    swept = dict(dims or {})
    model = _from_onnx(spec, swept) if spec.kind == "onnx" else _load_torch(spec, swept)
    calibration, evaluation = split_data(
        spec, model.inputs, calibration_samples, seed, model.defaults
    )
    spec, defaults = _for_its_task(spec, model, swept, evaluation or calibration)
    if isinstance(model, _Model):
        model = model._replace(defaults=defaults)
    else:
        model = _exported(spec, replace(model, defaults=defaults), swept, keep_torch_module)
    _warn_of_gaps(spec, model, evaluation or calibration)
    prepared = [
        _workload(spec, model, chosen, calibration, evaluation, on_draft)
        for chosen in dimensions.combinations(model.inputs, swept)
    ]
    if evaluation:
        # A corpus is indexed whole, so it is what an engine is calibrated on in service too.
        if spec.context.calibrates and not evaluation.dataset.is_whole:
            warn_of_overlap(prepared[0])
        for workload in prepared:
            warn_of_chance(spec, load_task(workload.evaluation), workload.reference_accuracy)
    return prepared


def _from_onnx(spec: ModelSpec, swept: Mapping[str, Sequence[int]]) -> _Model:
    file = Path(spec.source)
    model = read_onnx(file)
    inputs = read_inputs(model, str(file), spec.batch_axis, {*swept, *spec.dims})
    stated = ModelDefaults(classes=_stated_classes(model), score_count=_stated_scores(model))
    defaults = _with_task_defaults(spec, stated)
    return _Model(file, hash_model(file), inputs, defaults, arrived_precision(model))


def _with_task_defaults(spec: ModelSpec, defaults: ModelDefaults) -> ModelDefaults:
    for task in TASKS.values():
        defaults = task.model_defaults(spec, defaults)
    return defaults


def _stated_scores(model: onnx.ModelProto) -> int | None:
    """How many scores a sample has, if the file says that its first output is a row of them."""
    sizes = [
        it.dim_value for out in model.graph.output[:1] for it in out.type.tensor_type.shape.dim
    ]
    return {1: 1, 2: sizes[-1] or None}.get(len(sizes)) if sizes else None


def _stated_classes(model: onnx.ModelProto) -> tuple[str, ...] | None:
    """Ultralytics writes its classes into the file, as a Python dict."""
    text = next((entry.value for entry in model.metadata_props if entry.key == "names"), "")
    try:
        names = ast.literal_eval(text)
        return tuple(str(names[index]) for index in range(len(names)))
    except (ValueError, SyntaxError, TypeError, LookupError, RecursionError, MemoryError):
        return None


def _for_its_task(
    spec: ModelSpec, model: _Model | TorchModel, swept: Collection[str], part: Subset | None
) -> tuple[ModelSpec, ModelDefaults]:
    """How samples are fed, where the task is known before the outputs are."""
    names, defaults = candidates(spec, model.defaults), model.defaults
    # With no data, a `metric` is not used, and so says nothing.
    is_named = len(names) == 1 and (part or spec.task)
    name = (part and part.dataset.task) or (names[0] if is_named else defaults.task)
    if name is None:
        return spec, defaults
    task = TASKS[name]
    defaults = task.own_defaults(spec, replace(defaults, task=name, picture_fit=task.picture_fit))
    if part and task.takes_size_from_data:
        needed = dimensions.from_data(spec, defaults, model.inputs, swept, *part)
        spec = spec.model_copy(update={"dims": spec.dims | needed})
    return spec, defaults


def _load_torch(spec: ModelSpec, swept: Collection[str]) -> TorchModel:
    from trtfleet.workloads.models.loading import load_model, sized

    model = load_model(spec, spec.evaluation or spec.calibration)
    model = replace(model, defaults=_with_task_defaults(spec, model.defaults))
    return sized(model, spec, swept, spec.shapes)


def _exported(
    spec: ModelSpec, model: TorchModel, swept: Mapping[str, Sequence[int]], keep_module: bool
) -> _Model:
    from trtfleet.workloads.models.export import export, pickled

    model_hash = model.content_hash()
    sizes = dimensions.extremes(spec, model.defaults, model.inputs, swept)
    folder = export(model, spec.name, model_hash, sizes)
    kept = pickled(model, spec, model_hash) if keep_module else None
    return _Model(folder / GRAPH_FILE, model_hash, model.inputs, model.defaults, torch_module=kept)


def _warn_of_gaps(spec: ModelSpec, model: _Model, part: Subset | None) -> None:
    if not model.defaults.is_trained:
        _log.warning(
            f"{spec.name} has untrained weights, so it is timed but reports no accuracy. "
            "Give it a `checkpoint`."
        )
    images = merged(model.defaults.images, spec.images)
    is_told = images.mean is not None or images.std is not None or images.pixel_max
    is_silent = not (is_told or model.defaults.takes_unit_pixels)
    if part and part.dataset.kind == "images" and is_silent and model.inputs[0].dtype != "uint8":
        _log.warning(
            f"{spec.name} does not say how its images are normalised, so pixels run from 0 to 1. "
            "Set images.mean and images.std if it expects otherwise."
        )


def _workload(
    spec: ModelSpec,
    model: _Model,
    chosen: Mapping[str, int],
    calibration: Subset | None,
    evaluation: Subset | None,
    on_draft: Callable[[Workload], None] | None,
) -> Workload:
    # A fixed batch may yet be freed, so it is not held against `shapes` here.
    asked = dimensions.dimension_ranges(spec, with_batch(model.inputs, BATCH))
    checked = evaluation or (
        calibration and Subset(calibration.dataset, calibration.rows[: synthetic.SAMPLES])
    )
    dims, assumed = dimensions.settle(
        spec, model.defaults, model.inputs, chosen, asked, checked.dataset if checked else None
    )

    def decoded(part: Subset) -> Path:
        return decode(part.dataset, part.rows, spec, model.defaults, model.inputs, dims)

    calibration_folder = decoded(calibration) if calibration else None
    if checked:
        samples = decoded(checked)
    else:
        samples = synthetic.synthesize(model.file, model.model_hash, model.inputs, dims, assumed)
        made = (np.load(input_path(samples, n), mmap_mode="r") for n in range(len(model.inputs)))
        shapes = {each.name: it.shape[1:] for each, it in zip(model.inputs, made, strict=True)}
        dims = dict(sorted(dimensions.seen_in(shapes, model.inputs).items()))
    if assumed:
        sizes = ", ".join(f"{name} = {dims[name]}" for name in assumed)
        _log.warning(
            f"{spec.name}: nothing gives the size of some dimensions, so it uses {sizes}. "
            "Set `dims` to choose."
        )
    graph, inputs = model.file.parent, model.inputs
    if spec.kind == "onnx":
        graph, inputs = normalize(model.file, model.model_hash, inputs, samples)
    ranges = dimensions.dimension_ranges(spec, inputs)
    labels_hash = evaluation.labels_hash() if evaluation else None
    data_hashes = [content_hash(samples), labels_hash] if checked else []
    calibration_hash = content_hash(calibration_folder) if calibration_folder else None

    def draft(manifest: Manifest) -> Workload:
        pixels = checked and pixel_input(inputs[0], checked.dataset, spec, model.defaults, dims)
        return Workload(
            name=spec.name,
            model_hash=model.model_hash,
            data_hash=hash_json(data_hashes) if evaluation else None,
            graph=graph,
            inputs=inputs,
            outputs=manifest.outputs,
            evaluation=samples,
            calibration=calibration_folder,
            dims=dims,
            shape_ranges=dimensions.shape_ranges(inputs, ranges, dims),
            fixed_batch_size=fixed_batch_size(inputs),
            fixed_precision=model.fixed_precision,
            torch_module=model.torch_module,
            features=manifest.features,
            calibration_hash=calibration_hash,
            mixed_data_hash=hash_json([*data_hashes, calibration_hash]) if checked else None,
            pixel_input=pixels,
        )

    def before_reference(manifest: Manifest) -> None:
        if on_draft and calibration_folder:
            on_draft(draft(manifest))

    dataset, rows = evaluation or (None, [])
    setup = EvaluationSetup(spec, model.defaults, graph, inputs, dims, samples, dataset, rows)
    task = prepare_evaluation(setup, labels_hash, before_reference)
    manifest, accuracy = task.manifest, load_reference_accuracy(task.folder)
    if not manifest.has_reference:
        _log.warning(
            f"{spec.name} has an operator that ONNX Runtime lacks, so there is no FP32 reference: "
            "outputs are checked only for NaN. Set `reference` to an ONNX file without it."
        )
    return replace(
        draft(manifest),
        evaluation=task.folder,
        metric=manifest.metric_name,
        reference_accuracy=accuracy.value if accuracy else None,
        metric_hash=metric_hash(spec) if manifest.metric else None,
        decoding_hash=decoding_hash(spec, task),
        scale=manifest.scale,
        reference_device=reference_device(task.folder),
    )
