"""The short, commented campaign that `trtfleet init` writes for a model and its data."""

from __future__ import annotations

import logging
import os
import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomlkit

from trtfleet.records.cache_limit import using_cache
from trtfleet.records.campaign import Campaign, tables_for_model, with_overrides
from trtfleet.records.defaults import defaults_of, with_defaults
from trtfleet.records.errors import InputError, printable
from trtfleet.records.model_spec import ModelSpec
from trtfleet.records.scales import SHARE
from trtfleet.records.settings import validate
from trtfleet.records.workload import TensorSpec, Workload
from trtfleet.search.driver import needs_calibration
from trtfleet.search.preparing import prepare
from trtfleet.workloads.tasks import load_task

logger = logging.getLogger(__name__)

_Tables = dict[str, Any]
_COMMENT_COLUMN = 36
_MEANINGS = {
    "evaluation": "accuracy is measured on this",
    "calibration": "INT8 is calibrated on this",
    "baseline": "an existing engine to compare with",
    "images": "must match how the model was trained",
    "dims": "the sizes of the dynamic dimensions",
    "precision": "also tf32, bf16, fp8, int8_weights, int4_weights",
    "trials": "the most trials on each device type",
    "minutes": "the longest search on each device type",
    "max_accuracy_drop": "the largest loss against FP32",
    "max_latency_ms": "for one batch",
    "rank_by": "or latency, p99, throughput, accuracy, energy, memory",
}
_HEADINGS = {
    "space": "# The configurations to try: every combination of these.\n",
    "targets": "# What the chosen engine must meet.\n",
}


@using_cache()
def write_first_campaign(file: Path, source: str, overrides: Mapping[str, Any]) -> None:
    """Prepare the model as a run would, so that what is written is known to work.

    `overrides` are as for `load_campaign`.
    """
    if os.path.lexists(file):
        raise InputError(f"{file} exists already. Delete it, or choose another --out.")
    if tables_for_model(str(file)):
        raise InputError(f"`run` would take {file} for a model. Give --out a .toml file.")
    if (tables := tables_for_model(source)) is None:
        raise InputError(
            f"{source} is not a model that trtfleet reads. Give an .onnx file, a name such as "
            "timm:resnet50, or FILE.py:FUNCTION for a function that returns a PyTorch module. "
            "Weights go in --checkpoint, and an existing engine in --baseline."
        )
    tables = with_overrides(tables, overrides)
    folder = file.absolute().parent
    campaign = validate(Campaign, tables, "the command line", folder)
    calibrates = needs_calibration(campaign)
    defaults = defaults_of(None) | {"holds_out": calibrates}
    [workload] = prepare(with_defaults(campaign, defaults, calibrates)).values()
    findings = _findings(workload)
    logger.info("%s", "\n".join(findings))
    [model] = tables.pop("models")
    tables = _relative({**tables, "models": model}, folder)
    text = _text(campaign, workload, tables, findings)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with file.open("x", encoding="utf-8") as new:  # It may have appeared meanwhile.
            new.write(text)
    except OSError as error:
        raise InputError(f"Cannot write {file}: {error.strerror}. Choose another --out.") from None


def _findings(workload: Workload) -> list[str]:
    def listed(specs: tuple[TensorSpec, ...]) -> str:
        shown = [f"{it.name} {it.dtype} [{', '.join(map(str, it.shape))}]" for it in specs]
        return ", ".join(shown[:4]) + (f" and {len(shown) - 4} more" if len(shown) > 4 else "")

    found = [f"Inputs: {listed(workload.inputs)}.", f"Outputs: {listed(workload.outputs)}."]
    if workload.reference_accuracy is None:
        return [*found, "No accuracy is measured, only speed."]
    manifest = load_task(workload.evaluation).manifest
    figure = workload.scale.show(workload.reference_accuracy)
    return [
        *found,
        f"Task: {manifest.task}. In FP32, {workload.metric} is {figure} on {manifest.count:,} "
        "samples.",
    ]


def _text(campaign: Campaign, workload: Workload, given: _Tables, findings: list[str]) -> str:
    [model] = campaign.models
    chosen, suggested = _chosen(model, workload), _suggested(model, workload)
    comments = (line for it in findings for line in textwrap.wrap(printable(it), 98))
    parts = ["".join(f"# {line}\n" for line in comments) + _line("name", campaign.name)]
    for name in ("models", "space", "search", "targets", "hardware"):
        own = given.get(name, {})
        keys = own | {key: it for key, it in chosen.get(name, {}).items() if key not in own}
        lines = [_line(key, value) for key, value in keys.items()]
        lines += [_line(k, it, "# ") for k, it in suggested.get(name, {}).items() if k not in keys]
        title = "[[models]]" if name == "models" else f"[{name}]"
        if lines:
            parts.append(f"{_HEADINGS.get(name, '')}{title}\n{''.join(lines)}")
    return "\n".join(parts)


def _chosen(model: ModelSpec, workload: Workload) -> dict[str, _Tables]:
    """The keys that suit this model, where the user gave none."""
    precisions = ["fp32", "fp16", *(["int8"] if workload.calibration else [])]
    space: _Tables = {} if workload.fixed_precision else {"precision": precisions}
    space["batch_size"] = [workload.fixed_batch_size] if workload.fixed_batch_size else [1, 8, 32]
    # A graph that arrived quantized has no FP32 engine to fall back on.
    is_limited = workload.reference_accuracy is not None and not workload.fixed_precision
    limits = {"max_accuracy_drop": 0.01} if is_limited and workload.scale.unit == SHARE else {}
    return {
        "models": {"dims": workload.dims} if workload.dims and not model.evaluation else {},
        "space": space,
        "targets": limits | {"rank_by": "throughput"},
    }


def _suggested(model: ModelSpec, workload: Workload) -> dict[str, _Tables]:
    """The keys that users most often add next, with examples of their values."""
    keys: _Tables = {}
    if workload.pixel_input and model.kind in ("onnx", "factory"):
        keys["images"] = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
    if not model.evaluation:
        keys["evaluation"] = "data.npz"
    return {
        "models": keys | {"baseline": "production.engine"},
        "search": {"trials": 40, "minutes": 30},
        "targets": {"max_latency_ms": 10},
    }


def _line(key: str, value: Any, prefix: str = "") -> str:
    line = f"{prefix}{key} = {_inline(value)}"
    return f"{line:<{_COMMENT_COLUMN}}  # {_MEANINGS[key]}\n" if key in _MEANINGS else f"{line}\n"


def _inline(value: Any) -> str:
    if not isinstance(value, dict):
        return str(tomlkit.item(value).as_string())
    pairs = (f"{tomlkit.key(key).as_string()} = {_inline(it)}" for key, it in value.items())
    return f"{{ {', '.join(pairs)} }}"


def _relative(value: Any, folder: Path) -> Any:
    """Paths near the campaign start from its folder, so that they can be moved together."""
    if isinstance(value, dict):
        # A tensor's name often begins with a slash.
        return {key: it if key == "output" else _relative(it, folder) for key, it in value.items()}
    if not (isinstance(value, str) and os.path.isabs(value)):
        return value
    # Through a link, ".." would lead elsewhere.
    start = folder if Path(value).is_relative_to(folder) else folder.resolve()
    relative = os.path.relpath(value, start)
    is_same = os.path.realpath(start / relative) == os.path.realpath(value)
    return relative if is_same and not relative.startswith("../../") else value
