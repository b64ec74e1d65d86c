"""Which task and metric a model gets, and what the user is told of that."""

from __future__ import annotations

import logging
from pathlib import Path

from trtfleet.records.errors import InputError, did_you_mean
from trtfleet.records.model_spec import ModelSpec
from trtfleet.records.scales import NUMBER, SHARE, Scale
from trtfleet.workloads.models.extras import import_extra
from trtfleet.workloads.scoring.evaluation import Manifest
from trtfleet.workloads.scoring.metrics import metric_of
from trtfleet.workloads.tasks import TASKS, EvaluationSetup, Task, UnfitMetric, candidates

_log = logging.getLogger(__name__)


def choose_task(setup: EvaluationSetup, folder: Path, manifest: Manifest) -> Task:
    """The task, which is noted in `manifest` with the metric and the output that it reads."""
    spec, names = setup.spec, [each.name for each in manifest.outputs]
    if spec.output and spec.output not in names:
        hint = did_you_mean(spec.output, names) or f" It has {', '.join(names)}."
        raise InputError(f"{spec.name}: output: the model has no output {spec.output!r}.{hint}")
    is_all_random = not manifest.repeatable_outputs
    if spec.output in manifest.random or (spec.metric and is_all_random):
        key, what = ("metric", "every output") if not spec.output else ("output", repr(spec.output))
        raise InputError(
            f"{spec.name}: {key}: {what} is drawn at random, so it cannot be scored. Leave `{key}` "
            "out, or export the model with its noise as an input and dropout off."
        )
    is_scored = setup.dataset is not None and setup.defaults.is_trained and not is_all_random
    tasks = {name: TASKS[name](folder, manifest) for name in candidates(spec, setup.defaults)}
    if setup.defaults.task in tasks:
        manifest.task = str(setup.defaults.task)
    else:
        suited = (name for name, it in tasks.items() if it.suits(setup))
        manifest.task = next(suited, list(tasks)[-1])
    task = tasks[manifest.task]
    name = (spec.metric or task.default_metric(setup)) if is_scored else None
    if name and name in task.metrics:
        try:
            if task.metrics[name].is_label_free and not manifest.has_reference:
                if not spec.metric:
                    return task
                raise UnfitMetric("needs a reference that ONNX Runtime can run. Set `reference`")
            manifest.output = task.output_for(setup, name)
        except UnfitMetric as reason:
            raise InputError(f"{spec.name}: the metric {name} {reason}.") from None
        if library := task.metrics[name].library:
            import_extra(library, f"the metric {name}", "tasks")
    manifest.metric = name
    if spec.metric_unit and name in task.metrics and name not in ("mae", "rmse"):
        raise InputError(f"{spec.name}: {name} has a unit of its own. Remove metric_unit.")
    usual = task.metrics[name].scale if name and name in task.metrics else Scale()
    unit = spec.metric_unit or (NUMBER if spec.metric_direction == "lower" else usual.unit)
    manifest.scale = Scale(unit, spec.metric_direction or usual.direction)
    return task


def reads_labels(task: Task) -> bool:
    metric = metric_of(task)
    return metric is not None and not metric.is_label_free


def tell_choice(setup: EvaluationSetup, task: Task) -> None:
    """Say which task and metric were chosen, and why wherever the user might expect others."""
    spec, dataset, manifest = setup.spec, setup.dataset, task.manifest
    unit, direction = manifest.scale
    scale = f"{'' if unit in (SHARE, NUMBER) else f'in {unit}, '}{direction} is better"
    scored = f", scored by {manifest.metric_name} ({scale})" if manifest.metric else ""
    if scored or manifest.task != "similarity":  # With nothing to score, that is no choice.
        _log.info(f"{spec.name}: the task is {manifest.task}{scored}.")
    for note in manifest.notes:
        _log.warning(f"{spec.name}: {note}")
    if manifest.random:
        _warn_of_random_outputs(spec, manifest)
    if (
        spec.metric
        or dataset is None
        or not (setup.defaults.is_trained and manifest.repeatable_outputs)
    ):
        return
    chosen = f"the metric is {manifest.metric}" if manifest.metric else "no accuracy is reported"
    own = "Set `metric` to your own function"
    # An output that is chosen for a label-free metric is one that the labels did not suit.
    is_unused = manifest.metric is None or (manifest.output and not reads_labels(task))
    if manifest.doubt:
        level, reason, remedy = manifest.doubt
        _log.log(level, f"{spec.name}: {reason}, and {chosen}. {remedy}.")
    elif dataset.labels is not None and is_unused:
        _log.warning(
            f"{spec.name}: the labels of {dataset.origin} are not classes that its output scores, "
            f"so they are not used, and {chosen}. {own} to use them."
        )
    elif manifest.metric is None:
        _log.warning(f"{spec.name}: no ready metric suits its outputs, so {chosen}. {own}.")


def _warn_of_random_outputs(spec: ModelSpec, manifest: Manifest) -> None:
    names = ", ".join(map(repr, manifest.random))
    if manifest.repeatable_outputs:
        finding = (
            f"outputs that are drawn at random are left out of the check and the score: {names}"
        )
    else:
        finding = (
            f"EVERY OUTPUT IS DRAWN AT RANDOM ({names}), so engines are timed and checked for NaN, "
            "but nothing shows that they are right, and no accuracy is reported"
        )
    _log.warning(
        f"{spec.name}: {finding}. To check them, export the model with its noise as an input and "
        "dropout off."
    )


def warn_of_chance(spec: ModelSpec, task: Task, accuracy: float | None) -> None:
    """Warn where the labels and the reference's outputs hardly agree."""
    if accuracy is None or not reads_labels(task):
        return
    if finding := task.near_chance(spec, accuracy):
        _log.warning(
            f"{spec.name}: THE FP32 REFERENCE IS NEAR CHANCE, so no accuracy or accuracy drop of "
            f"this run can be trusted. Its {task.manifest.metric_name} is "
            f"{task.manifest.scale.show(accuracy)}. {finding} The usual causes are "
            f"{task.usual_causes}."
        )
