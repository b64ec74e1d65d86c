"""Which rows count, and which of them may be compared with one another."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from trtfleet.records import purposes
from trtfleet.records.columns import Cells
from trtfleet.records.devices import match_device_types
from trtfleet.records.errors import InputError, did_you_mean
from trtfleet.records.metrics import is_label_free
from trtfleet.records.scales import SCALE_COLUMNS, Scale
from trtfleet.results.schema import is_one_of, numbers, to_rows

# `load_results` adds this column where it joins several stores.
FOLDER = "folder"
_CONFIGURATION_KEY = (FOLDER, "campaign", "device_type", "config_id")
_TASK_COLUMNS = (
    "device_type",
    "model",
    "origin",
    "campaign",
    "model_hash",
    "data_hash",
    "metric_hash",
    "decoding_hash",
    "accuracy_metric",
    *SCALE_COLUMNS,
    "batch_size",
    "input_shapes",
)
# What `current_rows` and `comparable_groups` read.
GROUPING_COLUMNS = (
    *_TASK_COLUMNS,
    "config_id",
    "config",
    "purpose",
    "started_at",
    "accuracy",
    "outdated",
)


def codes(frame: pd.DataFrame, columns: Iterable[str]) -> NDArray[np.intp]:
    """A number for each distinct combination in `columns`, counted from 0 as they first appear."""
    combined = np.zeros(len(frame), dtype=np.intp)
    for column in columns:
        if column in frame:
            own, distinct = pd.factorize(frame[column])
            combined = pd.factorize(combined * (len(distinct) + 1) + own + 1)[0]
    return combined


def is_current(frame: pd.DataFrame) -> NDArray[np.bool_]:
    """Where `current_rows` keeps a row."""
    keep = ~is_one_of(frame, "purpose", *purposes.NEVER_RANKED)
    if "outdated" in frame:
        keep &= frame["outdated"].isna().to_numpy()
    is_confirm = keep & is_one_of(frame, "purpose", "confirm")
    if not is_confirm.any() or "config_id" not in frame:
        return keep
    confirmed = frame["config_id"][is_confirm].dropna().unique()
    places = np.flatnonzero(keep & frame["config_id"].isin(confirmed).to_numpy(dtype=bool))
    rivals = frame.filter([*_CONFIGURATION_KEY, "started_at"]).iloc[places]
    rivals = rivals.assign(key=codes(rivals, _CONFIGURATION_KEY), place=places)
    confirms = rivals[is_confirm[places]]
    if "started_at" in confirms:
        confirms = confirms.sort_values("started_at", kind="stable", na_position="first")
    keep[places[rivals["key"].isin(confirms["key"]).to_numpy()]] = False
    keep[confirms.drop_duplicates("key", keep="last")["place"].to_numpy()] = True
    return keep


def current_rows(frame: pd.DataFrame) -> pd.DataFrame:
    """One row for each configuration and device type: its last `confirm` row, else its own.

    A failed confirmation supersedes too. Outdated rows are left out, as are those whose purpose is
    `anchor`, `screen` or `baseline`.
    """
    keep = is_current(frame)
    return frame if keep.all() else frame[keep]


def comparable_groups(frame: pd.DataFrame) -> NDArray[np.intp]:
    """A number for each row; only rows with the same number compete for a front or a rank.

    They share a device type, a data set, a metric with its source, unit and direction, and input
    shapes apart from the batch. Different models compete only where they were scored against the
    same labels.
    """
    facts = frame.filter(_TASK_COLUMNS).assign(
        scored=~np.isnan(numbers(frame, "accuracy")), dims=_dims(frame)
    )
    kinds = codes(facts, facts.columns)
    distinct = to_rows(facts.iloc[np.unique(kinds, return_index=True)[1]])
    # A row with no accuracy of its own, such as an uncalibrated one, stays with its model.
    metrics = {_subject(row): row for row in distinct if row["scored"]}
    keys: dict[tuple[Any, ...], int] = {}
    decodings: dict[tuple[Any, ...], list[str]] = defaultdict(list)
    groups = []
    for row, shapes in zip(distinct, _sample_shapes(distinct), strict=True):
        model, data = subject = _subject(row)
        scored = row if row["scored"] else metrics.get(subject, {})
        metric, scale = scored.get("accuracy_metric"), Scale.of_row(scored)
        labelled = data and subject in metrics and not is_label_free(metric, row)
        task = (row.get("device_type"), data, metric, scale, row.get("metric_hash"), shapes)
        # Each model has a decoding of its own, but no two of one model meet.
        known, decoding = decodings[model, task[1:]], row.get("decoding_hash")
        if decoding and decoding not in known:
            known.append(decoding)
        reading = known.index(decoding) if decoding else 0
        key = (*task, reading, None if labelled else (model, row.get("model_hash")))
        groups.append(keys.setdefault(key, len(keys)))
    return np.array(groups, dtype=np.intp)[kinds]


def metrics_of(frame: pd.DataFrame) -> set[tuple[str, Scale]]:
    """The name and the scale of each metric in which a row has a figure."""
    named = frame.reindex(columns=["accuracy_metric", *SCALE_COLUMNS])
    rows = to_rows(named[~np.isnan(numbers(frame, "accuracy"))].drop_duplicates())
    return {(row["accuracy_metric"] or "the metric", Scale.of_row(row)) for row in rows}


def select_rows(
    frame: pd.DataFrame, device: str | None = None, model: str | None = None
) -> pd.DataFrame:
    """The rows of the device types and the model that a user names; an error if none has them."""
    if device is not None:
        known = sorted(frame["device_type"].dropna().unique())
        if not (matches := match_device_types(device, known)):
            raise InputError(f"No rows are from {device!r}. Name one of: {', '.join(known)}.")
        frame = frame[frame["device_type"].isin(matches)]
    if model is not None:
        known = sorted(frame["model"].dropna().unique())
        if model not in known:
            remedy = did_you_mean(model, known) or f" Name one of: {', '.join(known[:20])}."
            raise InputError(f"No rows are of the model {model!r}.{remedy}")
        frame = frame[is_one_of(frame, "model", model)]
    return frame


def _subject(row: Cells) -> tuple[str | None, str | None]:
    # An import says nothing of its data, but one table's accuracies come from one source.
    imported = f"imported {row.get('campaign')}" if row.get("origin") == "imported" else None
    return row.get("model"), row.get("data_hash") or imported


def _dims(frame: pd.DataFrame) -> NDArray[np.intp]:
    """Tells apart the swept dimensions, such as a sequence length, of rows with no shapes."""
    found = np.zeros(len(frame), dtype=np.intp)
    if "config" not in frame:
        return found
    lacking = frame["input_shapes"].isna() if "input_shapes" in frame else np.ones(len(frame), bool)
    own, configs = pd.factorize(frame["config"][lacking])
    known = {"null": 0}
    dims = (json.loads(config).get("dims") if '"dims"' in config else None for config in configs)
    numbered = [known.setdefault(json.dumps(it, sort_keys=True), len(known)) for it in dims]
    found[np.asarray(lacking)] = np.array([*numbered, 0])[own]  # Null is -1, the last.
    return found


def _sample_shapes(rows: Sequence[Cells]) -> list[tuple[Any, ...]]:
    """Each row's input shapes less the batch axis: the one that follows a model's batch size."""
    shapes = [json.loads(row.get("input_shapes") or "{}") for row in rows]
    batch_axes: dict[tuple[str | None, str], set[int]] = {}
    for row, inputs in zip(rows, shapes, strict=True):
        for name, shape in inputs.items():
            axes = {axis for axis, size in enumerate(shape) if size == row.get("batch_size")}
            batch_axes.setdefault((row.get("model"), name), axes).intersection_update(axes)
    signatures = []
    for row, inputs in zip(rows, shapes, strict=True):
        per_sample = []
        for name, shape in inputs.items():
            batch_axis = min(batch_axes[row.get("model"), name], default=None)
            per_sample.append(tuple(size for axis, size in enumerate(shape) if axis != batch_axis))
        signatures.append((row["dims"], *sorted(per_sample)))
    return signatures
