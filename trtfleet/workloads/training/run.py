"""From a training file to a checkpoint that a campaign takes."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from trtfleet.records.data_spec import DataSpec
from trtfleet.records.errors import InputError, TrtfleetError
from trtfleet.records.files import hash_json, write_atomically
from trtfleet.records.samples import Array, input_path
from trtfleet.records.settings import read_toml, validate
from trtfleet.records.user_code import describe_fault, load_object
from trtfleet.workloads import dimensions
from trtfleet.workloads.data.classes import class_indices, class_names
from trtfleet.workloads.data.decoding import content_hash, decode
from trtfleet.workloads.data.overlap import shared_samples
from trtfleet.workloads.models.loading import load_model, sized
from trtfleet.workloads.models.torch_model import TorchModel
from trtfleet.workloads.scoring.chance import near_chance
from trtfleet.workloads.splits import open_for, sample_rows
from trtfleet.workloads.training.feeding import Tensors, batches
from trtfleet.workloads.training.loop import STATE_KEY, STATE_VERSION, Learner, choose_device, fit
from trtfleet.workloads.training.settings import Schedule, TrainingSettings

_log = logging.getLogger(__name__)
_MAY_CHANGE_ON_RESUME = {
    "epochs",
    "time_limit_s",
    "device",
    "mixed_precision",
    "num_workers",
    "save_every_s",
}


@dataclass(frozen=True)
class TrainingResult:
    """What `train` made."""

    checkpoint: Path
    epochs: int
    validation_accuracy: float | None  # Top-1 of the saved weights in FP32.
    validation_loss: float | None  # In its place, with the user's own loss.


@dataclass(frozen=True)
class _Labelled:
    files: list[Path]
    labels: Array
    content: str

    def batches(self, schedule: Schedule, device: torch.device, shuffle: bool) -> Iterable[Tensors]:
        size, workers = schedule.batch_size, schedule.num_workers
        return batches(self.files, self.labels, size, shuffle, device, workers)


def train(file: str | Path, *, restart: bool = False) -> TrainingResult:
    """Train as the TOML `file` says, going on from an earlier run of it unless `restart` is set."""
    settings = validate(TrainingSettings, read_toml(Path(file)), Path(file))
    device = choose_device(settings)
    model = sized(load_model(settings, settings.train, settings.seed), settings, (), {})
    loss = load_object(settings.loss, settings.folder) if settings.loss else None
    training, validation = _read_data(settings, model)
    schedule = Schedule.model_validate(settings.model_dump(include=set(Schedule.model_fields)))
    fingerprint = schedule.model_dump(mode="json", exclude=_MAY_CHANGE_ON_RESUME)
    fingerprint |= {"the model": model.content_hash(), "the data": training.content}
    fingerprint["loss"] = settings.loss
    state_file = settings.out.with_suffix(".resume.ckpt")
    try:
        settings.out.parent.mkdir(parents=True, exist_ok=True)
        if restart:
            state_file.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(
            f"{file}: out: {error.filename}: {error.strerror}. Choose another place."
        ) from None
    if state_file.exists():
        _check_resumable(state_file, fingerprint, settings)
    feed = training.batches(settings, device, shuffle=True)
    try:
        learner = Learner(model.flat, settings, settings.name, loss, fingerprint)
        epochs = fit(learner, settings, feed, device, state_file)
    except (RuntimeError, TypeError, ValueError, IndexError) as error:
        raise TrtfleetError(f"Training {settings.name} failed: {describe_fault(error)}") from None
    state = model.flat.module.state_dict()
    weights = {key: tensor.detach().cpu().contiguous().clone() for key, tensor in state.items()}
    write_atomically(settings.out, safetensors.torch.save(weights))
    if validation is None:
        return TrainingResult(settings.out, epochs, None, None)
    mean = _validate(model, validation.batches(settings, device, shuffle=False), device, loss)
    return TrainingResult(settings.out, epochs, None if loss else mean, mean if loss else None)


def _read_data(settings: TrainingSettings, model: TorchModel) -> tuple[_Labelled, _Labelled | None]:
    told: set[str] = set()
    open_set = partial(open_for, settings, model.defaults, model.inputs)
    first = open_set(settings.train, "calibration", told)
    dims, _ = dimensions.settle(settings, model.defaults, model.inputs, {}, {}, first)
    if settings.augment and len(model.inputs[0].shape) != 4:
        raise InputError(
            f"{settings.name}: augment is for images, and the model takes none. Remove it."
        )

    def read(spec: DataSpec, dataset: Any) -> _Labelled:
        if dataset.labels is None:
            raise InputError(f"{dataset.origin} has no labels, which training needs. Add them.")
        rows = sample_rows(range(dataset.count), spec.limit, 0)
        folder = decode(dataset, rows, settings, model.defaults, model.inputs, dims)
        files = [input_path(folder, number) for number in range(len(model.inputs))]
        labels, count = np.asarray(dataset.labels[rows]), _score_count(model, files, settings)
        are_names = labels.dtype.kind in "US"
        if not settings.loss or are_names:
            # Names are numbered among those of both sets, so that they mean the same in each.
            every = np.concatenate([first.labels, dataset.labels]) if are_names else dataset.labels
            classes = class_names(settings, model.defaults)
            labels = class_indices(labels, every, classes, count, dataset.origin)
        labels = labels.astype(np.float32) if labels.dtype.kind == "f" else labels
        return _Labelled(files, labels, hash_json([content_hash(folder), labels.tolist()]))

    training = read(settings.train, first)
    if settings.validation is None:
        return training, None
    validation = read(settings.validation, open_set(settings.validation, "evaluation", told))
    folders = validation.files[0].parent, training.files[0].parent
    if count := shared_samples(*folders, len(model.inputs)):
        _log.warning(
            f"{settings.name}: {count:,} of the {len(validation.labels):,} validation samples are "
            "in the training data, so its accuracy will flatter. Give `validation` other data."
        )
    return training, validation


def _score_count(model: TorchModel, files: list[Path], settings: TrainingSettings) -> int:
    try:
        with torch.no_grad():
            sample = [torch.tensor(np.load(file, mmap_mode="r")[:1]) for file in files]
            scores = model.flat(*sample)[0]
    except Exception as error:
        raise InputError(
            f"{settings.name} fails on its data: {describe_fault(error)}. "
            "Give it shapes that it takes."
        ) from None
    if scores.ndim != 2 and not settings.loss:
        raise InputError(
            f"{settings.name} gives {list(scores.shape)}, not a score for each class. "
            "Set `loss` to your own function."
        )
    return int(scores.shape[-1])


def _check_resumable(
    state_file: Path, fingerprint: dict[str, Any], settings: TrainingSettings
) -> None:
    remedy = "Pass --restart to begin again, or choose another `out`."
    try:
        checkpoint = torch.load(state_file, map_location="cpu", weights_only=True, mmap=True)
        state, epochs_done = checkpoint[STATE_KEY], checkpoint["epoch"] + 1
    except Exception:  # A damaged archive or pickle can raise anything.
        raise InputError(f"{state_file} is damaged. {remedy}") from None
    if state["format_version"] > STATE_VERSION:
        raise InputError(f"A newer trtfleet wrote {state_file}. Upgrade. Or: {remedy}")
    if changed := [key for key in fingerprint if state["fingerprint"].get(key) != fingerprint[key]]:
        raise InputError(
            f"{state_file} is from a training that differs in {', '.join(changed)}. {remedy}"
        )
    if epochs_done > settings.epochs:
        raise InputError(
            f"{state_file} is at epoch {epochs_done}, past epochs = {settings.epochs}. {remedy}"
        )
    _log.info(f"{settings.name}: resuming after epoch {epochs_done}")


@torch.no_grad()
def _validate(model: TorchModel, feed: Iterable[Tensors], device: torch.device, loss: Any) -> float:
    flat, total, count = model.flat.to(device), 0.0, 0
    picks, classes = [], []
    for batch in feed:
        *inputs, labels = (tensor.to(device) for tensor in batch)
        scores = flat(*inputs)[0]
        count += len(labels)
        if loss:
            total += float(loss(scores, labels) * len(labels))
        else:
            total += float((scores.argmax(1) == labels).sum())
            picks.append(scores.argmax(1, keepdim=True).cpu().numpy())
            classes.append(labels.cpu().numpy())
    if picks and (
        finding := near_chance(np.concatenate(picks), np.concatenate(classes), scores.shape[1])
    ):
        _log.warning(
            f"Validation is near chance. {finding} Train for longer, or check that both sets "
            "number their classes alike."
        )
    return total / count
