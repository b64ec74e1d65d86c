"""Making the evaluation folder: the FP32 reference's outputs and accuracy, beside the samples."""

from __future__ import annotations

import logging
import math
import shutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np

from trtfleet.graphs.features import describe, measure_work
from trtfleet.graphs.foreign import arrived_precision, hash_model
from trtfleet.graphs.interface import fixed_batch_size
from trtfleet.graphs.offloading import needs_cpu_reference
from trtfleet.graphs.outputs import first_batch, probe_outputs, stated_outputs
from trtfleet.graphs.randomness import random_outputs
from trtfleet.graphs.session import GraphError, Session
from trtfleet.graphs.simplifying import widen
from trtfleet.records import user_code
from trtfleet.records.errors import InputError
from trtfleet.records.files import cached_folder
from trtfleet.records.kernels import KERNELS_FILE, KERNELS_VERSION
from trtfleet.records.offloads import read_run
from trtfleet.records.onnx_files import adopt, read_onnx, save_scratch
from trtfleet.records.samples import Batch, input_path, read_batches, sample_count
from trtfleet.records.workload import CACHE_VERSION, GRAPH_FILE, TensorSpec
from trtfleet.workloads import pipelines, tasks
from trtfleet.workloads.data.classes import class_names
from trtfleet.workloads.data.disk import append_rows, link_or_copy, save_ragged
from trtfleet.workloads.pipeline.storage import fact_path, load_facts, save_labels
from trtfleet.workloads.scoring import evaluation as files
from trtfleet.workloads.scoring.choice import choose_task, reads_labels, tell_choice
from trtfleet.workloads.scoring.distances import RunningStd, are_shares
from trtfleet.workloads.scoring.evaluation import Manifest
from trtfleet.workloads.scoring.gpu_reference import outputs_from_gpu
from trtfleet.workloads.scoring.metrics import MetricAccumulator
from trtfleet.workloads.tasks import TASKS, EvaluationSetup, Task, load_task

_log = logging.getLogger(__name__)
_BATCH_BYTES = 4 << 20  # Of inputs: a few photos, or many small samples.
_MAX_BATCH_SIZE = 32
_CHOICE_VERSION = 4  # Raise it when the same data would get another metric or other labels.
_ANNOUNCED_BYTES = 64 << 20


def prepare_evaluation(
    setup: EvaluationSetup, labels_hash: str | None, before_reference: Callable[[Manifest], None]
) -> Task:
    """The task, on the cached folder that `score` reads."""
    spec = setup.spec
    postprocess = spec.postprocess or setup.defaults.postprocess
    functions = {"metric": spec.metric, "postprocess": postprocess}
    code = {role: name for role, name in functions.items() if name and user_code.is_reference(name)}
    for name in code.values():
        if not user_code.has_file(name, spec.folder):
            raise InputError(
                f"{spec.name}: {name} is defined in the running program, so it cannot travel to "
                "the nodes. Move it to a file of its own, and name it as file.py:function."
            )
        if not callable(user_code.load_object(name, spec.folder)):
            raise InputError(f"{spec.name}: {name} is not a function. Name one.")
    reference_hash = spec.reference and hash_model(spec.reference)
    key = [
        [CACHE_VERSION, _CHOICE_VERSION, KERNELS_VERSION],
        [setup.graph.name, setup.samples.name, labels_hash],
        [functions, spec.output, spec.coco_ids, class_names(spec, setup.defaults)],
        [setup.dataset is None, repr(setup.defaults), reference_hash],
        [spec.task, spec.metric_unit, spec.metric_direction, spec.output_range, repr(spec.images)],
        [tasks.keeps_first_tasks(spec), spec.tokenizer, pipelines.source_hash()],
        spec.evaluation and spec.evaluation.first_label,
        [user_code.source_hashes(name, spec.folder) for name in code.values()],
        {name: tasks.source_hashes(kind) for name, kind in TASKS.items()},
    ]
    was_cached = True

    def fill(folder: Path) -> None:
        nonlocal was_cached
        was_cached = False
        for number in range(len(setup.inputs)):
            link_or_copy(input_path(setup.samples, number), input_path(folder, number))
        _link_facts(setup, folder)
        carried = {role: _carry(name, spec.folder, folder / role) for role, name in code.items()}
        try:
            _fill(folder, setup, functions | carried, before_reference)
        except GraphError as error:
            raise InputError(
                f"{spec.name} does not run in ONNX Runtime on these inputs: {error}. "
                "Check the data and `dims`."
            ) from None

    folder = cached_folder("evaluations", key, fill)
    if files.reference_device(folder) and needs_cpu_reference(spec.name):
        folder = cached_folder("evaluations", [*key, "cpu only"], fill)
    if was_cached and (device := files.reference_device(folder)):
        _log.info(f"{spec.name}: the FP32 reference is the cached one from the {device}.")
    task = load_task(folder)
    tell_choice(setup, task)
    if was_cached and reads_labels(task):
        task.make_labels(setup)  # For its warnings of how classes are numbered.
    return task


def _link_facts(setup: EvaluationSetup, folder: Path) -> None:
    facts = load_facts(setup.samples)
    for name in facts:
        link_or_copy(fact_path(setup.samples, name), fact_path(folder, name))
    for number, each in enumerate(setup.inputs):  # Text that came as arrays.
        is_mask = each.name.startswith(("attention_mask", "input_mask")) and each.batch_axis == 0
        if is_mask and len(each.shape) == 2 and not facts:
            mask = np.load(input_path(folder, number)) != 0
            np.save(fact_path(folder, "mask"), mask | ~mask.any(axis=1, keepdims=True))


def _carry(reference: str, base_folder: Path, to: Path) -> str:
    """Copy the user's modules; returns the reference that finds the function among the copies."""
    root, module, name = user_code.locate(reference, base_folder)
    sources = user_code.module_files(reference, base_folder)
    _copy({file.relative_to(root): file for file in sources}, to)
    return f"{module}.py:{name}" if ".py:" in reference else reference


def _copy(sources: Mapping[Any, Path], to: Path) -> None:
    for name, file in sources.items():
        (to / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, to / name)


def _fill(
    folder: Path,
    setup: EvaluationSetup,
    functions: Mapping[str, str | None],
    before_reference: Callable[[Manifest], None],
) -> None:
    spec, inputs = setup.spec, setup.inputs
    model = read_onnx(setup.graph / GRAPH_FILE)
    fixed = fixed_batch_size(inputs)
    batch_size = fixed or _batch_size(folder, inputs)
    graph_folder = folder / files.REFERENCE_GRAPH_FOLDER
    graph_folder.mkdir()
    session = _reference_session(spec.reference or setup.graph / GRAPH_FILE, graph_folder)
    features = describe(model)
    if session:
        smallest = first_batch(folder, inputs, fixed or 1)
        work, kernels = measure_work(graph_folder / GRAPH_FILE, smallest, fixed or 1)
        features |= work
        if kernels:
            kernels = kernels.doubted() if spec.reference else kernels  # It is only a twin.
            (folder / KERNELS_FILE).write_text(kernels.to_json())
        outputs = probe_outputs(model, session, inputs, folder)
    else:
        outputs = stated_outputs(model, setup.dims, fixed)
    manifest = Manifest(
        sample_count(folder),
        outputs,
        has_reference=session is not None,
        is_single=fixed == 1,
        postprocess=functions["postprocess"],
        features=features,
        random=random_outputs(model),
        settings={"masks_padding": not tasks.keeps_first_tasks(spec)},
    )
    if not manifest.repeatable_outputs:
        manifest.postprocess = None
    # A first look, so that a metric or labels that do not fit are refused before the long run.
    if session:
        first = manifest.by_sample(session.run(first_batch(folder, inputs, batch_size)))
        manifest.flipping = tuple(n for n, v in first.items() if are_shares(v))
    task = choose_task(setup, folder, manifest)
    manifest.metric = manifest.metric and (functions["metric"] or manifest.metric)
    if manifest.task == setup.defaults.task:
        manifest.settings |= setup.defaults.decoding
    task.store(setup)
    if reads_labels(task) and (labels := task.make_labels(setup)) is not None:
        save_labels(folder, labels)
    _note_cut_samples(setup, task)
    if session:
        before_reference(manifest)
        # A quantized graph's roundings fall otherwise on each device.
        _run_reference(setup, session, task, batch_size, not arrived_precision(model))
        task.review(setup, model.graph)
        task = TASKS[manifest.task](folder, manifest)  # The review may have chosen another.
        _score_reference(setup, task, batch_size)
    is_by_sample = task.matching or manifest.per_sample_outputs == manifest.repeatable_outputs
    if is_by_sample or not session:
        del session  # It maps the weights, and NFS would not let their folder go.
        shutil.rmtree(graph_folder)
    kind = type(task)
    _copy(tasks.source_files(kind), folder / "task")
    manifest.task_class = f"{kind.__module__}:{kind.__qualname__}"
    manifest.task_sources = tasks.source_hashes(kind)
    manifest.exported_arrays = dict(task.exported_arrays)
    manifest.save(folder)
    pipelines.write_pipeline(setup, task)


def _note_cut_samples(setup: EvaluationSetup, task: Task) -> None:
    if count := int(np.sum(task.facts.get("is_cut", 0))):
        sizes = ", ".join(f"{name} = {size}" for name, size in setup.dims.items())
        task.manifest.notes.append(
            f"{count:,} of the {task.manifest.count:,} samples are longer than its input"
            f"{sizes and f' ({sizes})'}, and are cut."
        )


def _reference_session(file: Path, folder: Path) -> Session | None:
    """The graph in FP32, saved in `folder`; None if ONNX Runtime lacks one of its operators."""
    model = adopt(file, folder)
    widen(model)
    try:
        return Session(save_scratch(model, folder))
    except GraphError as error:
        if error.lacks_operator:
            return None
        raise


def _batch_size(folder: Path, inputs: Sequence[TensorSpec]) -> int:
    size_bytes = sum(input_path(folder, number).stat().st_size for number in range(len(inputs)))
    count = sample_count(folder)
    return max(1, min(_BATCH_BYTES * count // size_bytes, _MAX_BATCH_SIZE, count))


def _run_reference(
    setup: EvaluationSetup, session: Session, task: Task, batch_size: int, may_offload: bool
) -> None:
    inputs, folder, manifest = setup.inputs, task.folder, task.manifest
    if input_path(folder, 0).stat().st_size > _ANNOUNCED_BYTES:
        _log.info(f"{setup.spec.name}: running the FP32 reference on {manifest.count:,} samples")
    with (
        outputs_from_gpu(setup, folder, manifest, session) if may_offload else nullcontext() as gpu
    ):
        if gpu:
            (folder / files.DEVICE_FILE).write_text(gpu.device_name)
            return _store_reference(setup, task, read_run(gpu.folder, 0))
    batches = read_batches(folder, inputs, batch_size, pad=bool(fixed_batch_size(inputs)))
    _store_reference(setup, task, (Batch(size, session.run(fed)) for size, fed in batches))


def _store_reference(setup: EvaluationSetup, task: Task, outputs: Iterable[Batch]) -> None:
    name, folder, manifest = setup.spec.name, task.folder, task.manifest
    fixed = fixed_batch_size(setup.inputs)
    spreads = {each.name: RunningStd() for each in manifest.per_sample_outputs}
    predictions, start = [], 0
    shapes: dict[str, tuple[int, ...]] = {}
    for batch in outputs:
        for output, values in manifest.by_sample(batch.tensors).items():
            values = values[: batch.size]
            counted = task.counted(values, np.arange(start, start + batch.size))
            real = values if counted is None else values[counted]
            if np.isnan(real).any():
                raise InputError(
                    f"{name} gives NaN in FP32, in its output {output!r}. Check its weights, and "
                    "give data that is normalised as it expects."
                )
            file = manifest.reference_file(folder, output)
            if values.shape[1:] != shapes.setdefault(output, values.shape[1:]):
                raise InputError(
                    f"{name}: the shape of output {output!r} changes with the data, but the file "
                    "does not say so. Export it with a dynamic axis there."
                )
            append_rows(file, values, manifest.count, name)
            spreads[output].add(real)
        if task.matching:
            rows = np.resize(np.arange(start, start + batch.size), fixed or batch.size)
            predictions += task.predict(batch.tensors, rows)[: batch.size]
        start += batch.size
    if predictions:
        save_ragged(folder / files.PREDICTIONS_FILE, predictions)
    manifest.spreads = {output: spread.unit for output, spread in spreads.items()}
    manifest.flipping = tuple(output for output, spread in spreads.items() if spread.is_probability)


def _score_reference(setup: EvaluationSetup, task: Task, batch_size: int) -> None:
    accumulator, count = MetricAccumulator(task), task.manifest.count
    for rows in np.split(np.arange(count), range(batch_size, count, batch_size)):
        accumulator.add(rows, task.reference_predictions(rows))
    if accuracy := accumulator.accuracy():
        if math.isnan(accuracy.value):
            raise InputError(
                f"{setup.spec.name}: {task.manifest.metric_name} is not defined on these samples: "
                "their labels are all alike, or all empty. Give more data, or another `metric`."
            )
        files.save_reference_accuracy(task.folder, accuracy)
