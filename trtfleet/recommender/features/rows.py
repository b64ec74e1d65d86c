"""The part of a store that the recommender reads."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from trtfleet.recommender.features.catalogue import SPEC_COLUMNS
from trtfleet.recommender.features.encoding import (
    GRAPH_COLUMNS,
    Array,
    floats,
    log_of_positive,
    read_config,
    texts,
)
from trtfleet.recommender.features.quantities import PREDICTED_COLUMNS
from trtfleet.records.columns import Cells
from trtfleet.records.kernels import KernelGraph, stored_name
from trtfleet.records.notes import CampaignNotes
from trtfleet.records.scales import SCALE_COLUMNS
from trtfleet.results import current_rows, load_results, open_store
from trtfleet.results.schema import SCHEMA, table_to_frame

# What a candidate is, whatever the device.
CONFIGURATION_COLUMNS = (
    "model",
    "runtime",
    "precision",
    "calibrator",
    "sparsity",
    "batch_size",
    "accuracy_metric",
    *SCALE_COLUMNS,
    "calibrated",
    "backend",
    "input_shapes",
    "config",
    "config_id",
    "campaign",
    "origin",
    "model_hash",
    "data_hash",
    "metric_hash",
    "decoding_hash",
    *GRAPH_COLUMNS,
)
KEPT_COLUMNS = (
    "device_type",
    *CONFIGURATION_COLUMNS,
    *PREDICTED_COLUMNS,
    *SPEC_COLUMNS,
    "trial_id",
    "purpose",
    "status",
    "latency_low_ms",
    "latency_high_ms",
    "timer",
    "runtime_version",
    "accuracy_partial",
    "accuracy_drop_high",
    "placed",
    "quantized_regions",
)
KEPT_SCHEMA = pa.schema([SCHEMA.field(name) for name in KEPT_COLUMNS])
_CAMPAIGN_TABLES = ("runtimes", "quantization", "measurement", "tolerances")


def load_rows(locations: Sequence[str | Path]) -> pd.DataFrame:
    """The current rows of some stores, failures included."""
    rows = current_rows(load_results(*locations, columns=[*KEPT_COLUMNS, "started_at", "outdated"]))
    return rows[list(KEPT_COLUMNS)].reset_index(drop=True)


def stale_trials(rows: pd.DataFrame, locations: Sequence[str | Path]) -> set[str]:
    """The trials among `rows` that their stores have since outdated, or given other hashes."""
    hashes = ["data_hash", "metric_hash", "decoding_hash"]
    stored = load_results(*locations, columns=["trial_id", "outdated", *hashes])
    unchanged = rows[["trial_id", *hashes]].merge(stored[stored["outdated"].isna()])
    return set(stored["trial_id"]) & set(rows["trial_id"]) - set(unchanged["trial_id"])


def kept_frame(rows: list[Cells]) -> pd.DataFrame:
    """`rows` of built-in values, typed as `load_rows` gives them."""
    return table_to_frame(pa.Table.from_pylist(rows, KEPT_SCHEMA))


def load_model_notes(locations: Sequence[str | Path]) -> dict[str, Any]:
    """By model name, the settings under which it was measured: enough to measure it again."""
    notes: dict[str, Any] = {}
    for location in locations:
        campaign = open_store(location).read_notes() or CampaignNotes()
        notes |= measuring_notes(campaign.settings, campaign.models)
    return notes


def measuring_notes(settings: Cells, models: Mapping[str, Cells]) -> dict[str, Any]:
    """`load_model_notes` for one campaign, from these two parts of its notes."""
    tables = {name: settings[name] for name in _CAMPAIGN_TABLES if name in settings}
    # A dotted key repeats a setting of another table. A baseline's engine suits only its own GPU.
    models = {name: {**model, "baseline": None} for name, model in models.items()}
    return {
        name: {"model": {k: v for k, v in model.items() if "." not in k}, **tables}
        for name, model in models.items()
    }


def kernel_names(rows: pd.DataFrame) -> list[str]:
    """For each row, the name under which the kernels of its model are stored."""
    dims = (read_config(config)[1] for config in texts(rows, "config"))
    keys = list(zip(texts(rows, "model_hash"), dims, strict=True))
    names = {key: stored_name(key[0], json.loads(key[1])) for key in set(keys)}
    return [names[key] for key in keys]


def load_kernels(rows: pd.DataFrame, locations: Sequence[str | Path]) -> dict[str, KernelGraph]:
    """By `kernel_names`, those that the stores hold. An import has none."""
    graphs: dict[str, KernelGraph] = {}
    names = set(kernel_names(rows[rows["model_hash"].notna()]))
    for store in map(open_store, locations):
        stored = ((name, store.read_json(name)) for name in names - graphs.keys())
        graphs |= {name: KernelGraph.from_fields(fields) for name, fields in stored if fields}
    return graphs


def is_learnable(rows: pd.DataFrame) -> Array:
    """Where a row worked and says how long which batch took."""
    log_ms, log_size = (log_of_positive(floats(rows, it)) for it in ("latency_ms", "batch_size"))
    return np.asarray(rows["status"].isin(["ok"]).to_numpy() & np.isfinite(log_ms + log_size))
