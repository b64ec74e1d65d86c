"""`check`: a row for each GPU, precision and batch size."""

from __future__ import annotations

import itertools
import json
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from trtfleet import quantize, workloads
from trtfleet.checking import building
from trtfleet.checking.building import RTX, TENSORRT, Verdict
from trtfleet.checking.engines import Finding, Question, judge
from trtfleet.checking.predictions import FIGURES, with_picks, with_predictions
from trtfleet.recommender.answers.verification import write_campaign
from trtfleet.recommender.features.catalogue import Specs, catalogue_matches, named_gpu
from trtfleet.recommender.features.encoding import device_specs, floats
from trtfleet.recommender.features.rows import (
    kept_frame,
    load_rows,
    measuring_notes,
)
from trtfleet.records.cache_limit import using_cache
from trtfleet.records.campaign import Campaign, load_campaign
from trtfleet.records.config import Config
from trtfleet.records.devices import match_device_types
from trtfleet.records.errors import InputError
from trtfleet.records.workload import Workload
from trtfleet.results import to_frame

logger = logging.getLogger(__name__)

DEFAULT_PRECISIONS = ("fp16", "int8")
_CONTEXT_MIB = 500  # CUDA's own context and TensorRT's kernels, beside the engine.
_COLUMNS = [
    *("device_type", "model", "precision", "batch_size", "input_shapes", "status", "checked_by"),
    *("error", *FIGURES, "device_memory_mib", "fits_in_memory", "unlike_training", "accuracy"),
    *("accuracy_metric", "accuracy_unit", "accuracy_direction", "accuracy_drop"),
    *("accuracy_drop_low", "accuracy_drop_high", "output_error", "calibrated", "chance", "pick"),
    "config",
]


@using_cache()
def check(
    model: str | Path | Campaign,
    gpus: str | Sequence[str] = (),
    *,
    precision: str | Sequence[str] | None = None,
    batch_size: int | Sequence[int] | None = None,
    data: str | Path | None = None,
    runtime: str | None = None,
    results: Sequence[str | Path] = (),
    verifying_campaign: str | Path | None = None,
) -> pd.DataFrame:
    """Whether a model builds and fits on each of `gpus`, and its predicted speed and energy.

        check("model.onnx", ["T4", "L4"], precision="fp16", batch_size=[1, 8])

    `model` is an ONNX file, a hub's name or a campaign, whose devices, precisions, batch sizes and
    targets then apply. With `data`, each precision's graph is scored on the CPU. By default a graph
    is compiled where TensorRT-RTX can; `runtime` "tensorrt" only reads TensorRT's documentation,
    and "tensorrt-rtx" insists on compiling. Rows in the folders `results` refine the predictions.
    `verifying_campaign` names a file to write, which measures each GPU's `pick`.
    """
    space = {"precision": precision, "batch_size": batch_size}
    overrides: dict[str, Any] = {"space": {k: it for k, it in space.items() if it is not None}}
    overrides["models"] = {"evaluation": str(Path(data).expanduser().absolute())} if data else {}
    if isinstance(model, Campaign) and any(overrides.values()):
        raise InputError("A Campaign has its own space and data. Set them there.")
    campaign = model if isinstance(model, Campaign) else load_campaign(model, overrides)
    if verifying_campaign and Path(verifying_campaign).exists():
        raise InputError(f"{verifying_campaign} already exists. Remove it, or choose another name.")
    names = [gpus] if isinstance(gpus, str) else gpus or campaign.hardware.devices
    if not names:
        raise InputError("Name the GPUs to check, as in --target T4,L4.")
    measured = load_rows(results) if results else kept_frame([])
    measured_specs = device_specs(measured)
    devices = dict.fromkeys(_device(name, measured_specs) for name in names)
    runtimes = {device: _runtime_for(device, runtime) for device in devices}

    questions = _questions(campaign, runtimes)
    rows = with_predictions(questions, measured, results, campaign.targets)
    rows = _with_verdicts(campaign, questions, rows)
    rows = with_picks(rows, campaign.targets.for_one_batch())
    _tell_of_doubts(rows, runtimes)
    if verifying_campaign and rows["pick"].any():
        _write_campaign(campaign, rows[rows["pick"]], Path(verifying_campaign), runtime)
    return rows[_COLUMNS]


def _device(name: str, measured: Mapping[str, Specs]) -> Specs:
    """The measured type of this name, or else the catalogue's."""
    variants = catalogue_matches(name)
    for device_type in match_device_types(name, measured):
        is_another = variants and set(variants).isdisjoint(catalogue_matches(device_type))
        if measured[device_type].is_rated and not is_another:
            return measured[device_type]
    if len(variants) > 1:
        logger.warning(
            "%s may be %s, so this answers for their mean. Name one for closer figures.",
            *(name, " or ".join(variants)),
        )
    return named_gpu(name)


def _runtime_for(device: Specs, asked: str | None) -> str:
    if asked not in (None, RTX, TENSORRT):
        raise InputError(f"The runtime is {asked!r}. Choose {TENSORRT} or {RTX}.")
    assert device.compute_capability
    reason = building.why_not_compiled(device.compute_capability)
    if reason and asked == RTX:
        raise InputError(f"{device.device_type}: {reason}. Leave out --runtime.")
    if reason and not asked:
        logger.info("%s: nothing is compiled, since %s.", device.device_type, reason)
    return asked or (TENSORRT if reason else RTX)


def _questions(campaign: Campaign, runtimes: Mapping[Specs, str]) -> list[Question]:
    settings = campaign.quantization
    dims: dict[str, list[int]] = {}
    for space in campaign.spaces():
        dims |= {name: sorted({*dims.get(name, ()), *it}) for name, it in space.dims.items()}
    prepared: list[Workload] = []
    for model in campaign.models:
        prepared += workloads.prepare(
            model, dims, calibration_samples=settings.calibration_samples, seed=settings.seed
        )
    quantize.check(prepared, settings, ())
    asked_precisions, asked_sizes = _chosen(campaign, "precision"), _chosen(campaign, "batch_size")
    questions = []
    for workload, (device, runtime) in itertools.product(prepared, runtimes.items()):
        fixed, fixed_size = workload.fixed_precision, workload.fixed_batch_size
        precisions = asked_precisions or ([fixed] if fixed else DEFAULT_PRECISIONS)
        sizes = asked_sizes or ([fixed_size] if fixed_size else campaign.space.batch_size)
        for precision, size in itertools.product(precisions, sizes):
            recipe, sized = quantize.make_recipe(settings, precision), sorted(workload.dims.items())
            config = Config(workload.name, runtime, recipe, size, tuple(sized), cuda_graph=True)
            questions.append(Question(workload, config, device))
    return questions


def _chosen(campaign: Campaign, key: str) -> Sequence[Any]:
    """What `[space]` sets for a key, or else all that the runtimes set."""
    tables = [campaign.space] if key in campaign.space.model_fields_set else campaign.runtimes
    chosen = (it for table in tables for it in table.model_dump(exclude_unset=True).get(key, ()))
    return list(dict.fromkeys(chosen))


def _with_verdicts(
    campaign: Campaign, questions: Sequence[Question], rows: pd.DataFrame
) -> pd.DataFrame:
    room_mib = floats(rows, "device_memory_mib") - _CONTEXT_MIB
    is_too_large = floats(rows, "memory_mib") > room_mib
    judged = iter(judge(campaign, list(itertools.compress(questions, ~is_too_large))))
    sizes_mib = zip(rows["memory_mib"], rows["device_memory_mib"], is_too_large, strict=True)
    findings = [
        Finding(_out_of_memory(needed_mib, had_mib), {}) if too_large else next(judged)
        for needed_mib, had_mib, too_large in sizes_mib
    ]
    quality = to_frame(it.quality for it in findings)
    kept = [it for it in _COLUMNS if it.startswith("accuracy")]
    kept += ["output_error", "calibrated"]
    fits = np.select(
        [is_too_large, floats(rows, "memory_mib_high") > room_mib], ["no", "perhaps"], "yes"
    )
    rows = rows.assign(
        **{column: quality[column] for column in kept},
        status=[it.verdict.status for it in findings],
        checked_by=[it.verdict.checked_by for it in findings],
        error=pd.Series([it.verdict.error for it in findings], dtype="string"),
        input_shapes=[
            json.dumps(it.workload.input_shapes(it.config.batch_size)) for it in questions
        ],
        fits_in_memory=pd.Series(fits).where(rows["memory_mib"].notna()),
    )
    rows.loc[rows["status"] != "ok", [it for it in FIGURES if "memory" not in it]] = np.nan
    return rows


def _out_of_memory(needed_mib: float, had_mib: float) -> Verdict:
    error = (
        f"It needs about {needed_mib + _CONTEXT_MIB:,.0f} MiB, and the GPU has {had_mib:,.0f}. "
        "Use a smaller batch or a narrower precision."
    )
    return Verdict("out_of_memory", "an estimate of memory", error)


def _tell_of_doubts(rows: pd.DataFrame, runtimes: Mapping[Specs, str]) -> None:
    for name in rows["model"][rows["unlike_training"]].unique():
        logger.warning(
            "%s is unlike the models that the recommender was trained on, so its intervals are "
            "wide and may still miss. Measure it before you decide.",
            name,
        )
    for device in (it for it in runtimes if it.is_laptop):
        logger.warning(
            "%s: the laptop's maker sets its power limit, and so its clock. The figures are for "
            "%.0f W, and the intervals are wider for it.",
            *(device.device_type, device.power_limit_w),
        )


def _write_campaign(
    campaign: Campaign, picks: pd.DataFrame, path: Path, runtime: str | None
) -> None:
    from trtfleet.search.folder.resuming import model_notes  # It loads Optuna.

    notes = measuring_notes(campaign.model_dump(mode="json"), model_notes(campaign))
    picks = picks.assign(backend=runtime or TENSORRT)
    write_campaign(picks, path, notes, campaign.targets, {}, "check")
    logger.info("Measure the picks with `trtfleet run %s`.", path)
