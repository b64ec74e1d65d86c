"""Rows and figures in the few words that a reader needs."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any

import pandas as pd

from trtfleet.records.columns import Cells
from trtfleet.records.config import IO_TYPES, UNKNOWN_PRECISION
from trtfleet.records.scales import NUMBER, SCALE_COLUMNS, SHARE, Scale
from trtfleet.results import to_rows
from trtfleet.results.accuracies import has_default_scale

# What `with_variants` reads.
VARIANT_COLUMNS = ("config", "calibrated", "float_fallback")
# What `marks` reads.
MARK_COLUMNS = (
    *("origin", "basis", "throttle_reasons", "calibrated"),
    *("accuracy_inherited", "accuracy_partial", "gpu_shared", "transfer_mode"),
)
METRIC_COLUMNS = ("accuracy_metric", *SCALE_COLUMNS)
_OWN_COLUMNS = (
    "model",
    "runtime",
    "precision",
    "calibrator",
    "batch_size",
    "batch_sizes",
    "baseline",
)
_SAMPLE_ROWS = 5000
# An idle GPU and clocks set on purpose slow nothing down unexpectedly.
_THROTTLING_WORDS = ("power", "thermal", "slowdown")


def options(config: str | None) -> dict[str, Any]:
    """The options of a configuration that have no column of their own."""
    flat = json.loads(config) if config else {}
    flat.update(flat.pop("dims", {}))
    return {key: value for key, value in flat.items() if key not in _OWN_COLUMNS}


def _describe_options(chosen: Mapping[str, Any]) -> str:
    words = []
    for key, value in chosen.items():
        if value is True:
            words.append(key)
        elif key == "float_regions":
            words.append(f"({', '.join(value)} in float)")
        elif isinstance(value, list):
            words.append(f"{key}={'+'.join(map(str, value))}")
        elif value is not False:
            words.append(f"{key}={value}")
    return " ".join(words)


def with_variants(frame: pd.DataFrame, among: pd.DataFrame | None = None) -> pd.DataFrame:
    """`frame` with a column `variant`: the further options that set its rows apart.

    They are set apart from one another, and from a sample of the rows `among`.
    """
    configs = frame["config"]
    if among is not None:
        configs = pd.concat([configs, among["config"].iloc[:: len(among) // _SAMPLE_ROWS + 1]])
    parsed = {config: options(config) for config in configs.dropna().unique()}
    values: dict[str, set[str]] = {}
    for chosen in parsed.values():
        for key, value in chosen.items():
            values.setdefault(key, set()).add(str(value))
    # These change what is computed even where every row that has them agrees.
    telling = {key for key, seen in values.items() if len(seen) > 1}
    telling |= {"sparsity", "keep_float_share", "smoothquant_alpha", "passes", "float_regions"}
    telling |= set(IO_TYPES)
    words = {
        config: _describe_options({key: it for key, it in parsed[config].items() if key in telling})
        for config in frame["config"].dropna().unique()
    }
    columns = (frame.reindex(columns=VARIANT_COLUMNS)[name].tolist() for name in VARIANT_COLUMNS)
    variants = [
        _variant(words.get(config, ""), calibrated, fallback)
        for config, calibrated, fallback in zip(*columns, strict=True)
    ]
    return frame.assign(variant=pd.Series(variants, index=frame.index, dtype=object))


def _variant(words: str, calibrated: object, fallback: object) -> str | None:
    if calibrated is False:
        words += " uncalibrated"
    if isinstance(fallback, str):
        words += f" ({counted(len(json.loads(fallback)['nodes']), 'node')} built only in float)"
    return words.strip() or None


def labelled(frame: pd.DataFrame, among: pd.DataFrame | None = None) -> list[Cells]:
    """The rows of `with_variants`, ready for `describe`."""
    return to_rows(with_variants(frame, among))


def is_existing(row: Cells) -> bool:
    """Whether the row is of an engine that the user gave."""
    return row.get("precision") == UNKNOWN_PRECISION and row.get("origin") != "imported"


def describe(row: Cells) -> str:
    """A configuration, such as "resnet18 · tensorrt · int8 (entropy) · batch 32"."""
    precision = "existing engine" if is_existing(row) else row.get("precision")
    if precision and row.get("calibrator"):
        precision += f" ({row['calibrator']})"
    batch = f"batch {row['batch_size']}" if row.get("batch_size") else None
    if row.get("max_batch_size"):
        batch = f"batches up to {row['max_batch_size']}"
    parts = [row.get("model"), row.get("runtime"), precision, row.get("variant"), batch]
    return " · ".join(filter(None, parts))


def engine(row: Cells) -> str:
    """A configuration less its model."""
    return describe({**row, "model": None})


def circumstances(row: Cells) -> list[str]:
    """What a row shares with its comparable ones, beside the device: its sizes and its source."""
    dims = json.loads(row["config"] or "{}").get("dims", {})
    words = [f"{name} {size}" for name, size in dims.items()]
    if row["origin"] == "imported":
        words.append(f"imported from {row['campaign']}" if row["campaign"] else "imported")
    return words


def marks(row: Cells) -> list[str]:
    """What a reader must know before trusting a row's figures."""
    reasons = row.get("throttle_reasons") or ""
    found = {
        "imported": row.get("origin") == "imported",
        "predicted": row.get("basis") == "predicted",
        "throttled": any(word in reasons.lower() for word in _THROTTLING_WORDS),
        "uncalibrated": row.get("calibrated") is False,
        "inherited accuracy": bool(row.get("accuracy_inherited")),
        "partial accuracy": bool(row.get("accuracy_partial")),
        "shared GPU": bool(row.get("gpu_shared")),
        "with copies": row.get("transfer_mode") == "copies",
    }
    return [mark for mark, applies in found.items() if applies]


def figure(value: float | None, unit: str = "") -> str:
    """A quantity to three significant digits, or a dash for unknown."""
    if value is None:
        return "–"
    digits = f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:#.3g}" if value else "0"
    return f"{digits} {unit}".rstrip()


def money(amount: float | None) -> str:
    """In the prices' own currency. A million samples can cost a small part of a cent."""
    if amount is None or not 0 < amount < 0.001:
        return figure(amount)
    return f"{Decimal(f'{amount:#.3g}'):f}"


def percent(share: float | None, decimals: int = 1) -> str:
    return "–" if share is None else f"{100 * share:z.{decimals}f}%"


def accuracy(row: Cells) -> str:
    """A row's figure in its metric's unit."""
    value, scale = row["accuracy"], Scale.of_row(row)
    if value is not None and scale.unit != SHARE and abs(value) >= 1000:
        return figure(value, "" if scale.unit == NUMBER else scale.unit)
    return "–" if value is None else scale.show(value)


def against_fp32(row: Cells) -> list[str]:
    """How far a row's figure lies above the reference's, and that change's interval if known."""
    scale = Scale.of_row(row)
    drops = (row[f"accuracy_drop{end}"] for end in ("", "_low", "_high"))
    change, *ends = (0 - scale.sign * drop for drop in drops if drop is not None)
    # Less than this is the rounding of a subtraction.
    noise = 1e-11 * abs(row["accuracy"] or 1)
    changes = (it if abs(it) > noise else 0.0 for it in [change, *sorted(ends)])
    shown = (scale.show_difference(it, "+").partition(" ") for it in changes)
    (digits, space, unit), *interval = shown
    words = [_signed(digits) + space + unit]
    if len(interval) == 2:
        words.append(" to ".join(_signed(end[0]) for end in interval))
    return words


def _signed(digits: str) -> str:
    """What rounds to nothing has no sign."""
    return digits.replace("-", "−") if float(digits) else digits.lstrip("+")


def metric_columns(rows: pd.DataFrame) -> list[str]:
    """What a table must show beside `accuracy`, where that is not always a score from 0 to 1."""
    return [] if has_default_scale(rows).all() else list(METRIC_COLUMNS)


def listed(names: Sequence[str], joint: str = "and") -> str:
    """Such as "A100, L4 and T4"."""
    return f" {joint} ".join(filter(None, (", ".join(names[:-1]), names[-1])))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
