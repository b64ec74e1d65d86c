"""The rows of existing engines, which no ranking holds, and what is said of them."""

from __future__ import annotations

import json
from collections.abc import Iterable

import pandas as pd

from trtfleet.records.columns import Cells
from trtfleet.records.devices import match_device_types
from trtfleet.records.model_spec import ModelSpec
from trtfleet.results.groups import FOLDER
from trtfleet.results.schema import is_one_of


def baseline_rows(frame: pd.DataFrame) -> pd.DataFrame:
    """Those that are not outdated, failures included."""
    rows = frame[is_one_of(frame, "purpose", "baseline")]
    return rows[rows["outdated"].isna()]


def beside(existing: pd.DataFrame, row: Cells) -> pd.DataFrame:
    """The `ok` ones of `row`'s campaign, device type, model and sizes, in a form that ranks."""
    rows = existing[is_one_of(existing, "status", "ok")]
    for column in (FOLDER, "campaign", "device_type", "model", "model_hash", "data_hash"):
        if row.get(column):
            rows = rows[is_one_of(rows, column, row[column])]
    dims = json.loads(row["config"] or "{}").get("dims")
    is_alike = [json.loads(config).get("dims") == dims for config in rows["config"]]
    return rows.loc[is_alike].assign(purpose="confirm")


def unmeasured(frame: pd.DataFrame, models: Iterable[ModelSpec]) -> list[str]:
    """A sentence, with the cause, for each of the models' baseline files that has no figures."""
    existing, found = baseline_rows(frame), []
    for model in models:
        for device, file in model.baseline_files().items():
            rows = existing[is_one_of(existing, "model", model.name)]
            if device:
                types = match_device_types(device, rows["device_type"].unique())
                rows = rows[rows["device_type"].isin(types)]
            if not is_one_of(rows, "status", "ok").any():
                absent = f"No {device or 'GPU'} in this campaign runs TensorRT."
                cause = rows["error"].iloc[0] if len(rows) else absent
                found.append(f"The baseline {file} was not measured. {cause}")
    return found
