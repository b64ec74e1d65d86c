"""The report's closing tables: failures by cause, hardware, and method."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from trtfleet.records.errors import printable
from trtfleet.records.notes import CampaignNotes
from trtfleet.records.trial import split_log_note
from trtfleet.report.labels import VARIANT_COLUMNS, figure, labelled
from trtfleet.results.groups import codes
from trtfleet.results.locations import without_secrets
from trtfleet.results.schema import is_one_of

_MAX_LINES = 40
_MAX_NAMED = 30
_MAX_MESSAGE_CHARACTERS = 1500
_CAUSE_CHARACTERS = 160
_STAGES = {
    "prepare_s": "Preparing",
    "build_s": "Building",
    "evaluate_s": "Evaluating",
    "measure_s": "Measuring",
    "overhead_s": "Overhead",
    "idle_s": "Idle",
}


def failures(frame: pd.DataFrame) -> list[dict[str, Any]]:
    """The rows that are not `ok`, by status and message; the most frequent cause first."""
    named = ("device_type", "model", "runtime", "precision", "calibrator", "batch_size")
    failed = frame[["status", "error", "trial_id", *named, *VARIANT_COLUMNS]]
    failed = failed[~is_one_of(frame, "status", "ok")]
    # One cause comes with many sizes, addresses and layer numbers.
    plain = failed["error"].fillna("").map(lambda error: split_log_note(error)[0]).astype(str)
    cause = plain.str.replace(r"0x[0-9a-f]+|\d+(\.\d+)?", "#", regex=True)
    failed = failed.assign(plain=plain, cause=cause.str.slice(0, _CAUSE_CHARACTERS))
    return [
        {
            "count": len(rows),
            "status": _values(rows, "status"),
            "message": message(rows["error"].fillna("").iloc[0], _MAX_MESSAGE_CHARACTERS),
            "is_one_message": rows["plain"].nunique() < 2,
            "rows": labelled(rows[:_MAX_NAMED], among=frame),
        }
        for rows in _largest_groups(failed, ("status", "cause"))
    ]


def message(text: str, characters: int) -> str:
    """A runtime's message, safe to show and of a bounded length."""
    text = printable(without_secrets(text))
    return text if len(text) <= characters else f"{text[:characters]}…"


def hardware(frame: pd.DataFrame) -> list[dict[str, str]]:
    """One line for each device type and driver."""
    key = ("device_type", "driver_version")
    facts = ("device_name", "device_uuid", "compute_capability", "cuda_version", "throttle_reasons")
    loads = ("device_memory_mib", "power_limit_w", "sm_clock_mhz", "temperature_c")
    measured = frame[[*key, *facts, *loads]][frame["device_name"].notna()]
    return [
        {
            "Device": _values(rows, "device_type"),
            "Name": _values(rows, "device_name"),
            "Cards": str(rows["device_uuid"].nunique() or ""),
            "Compute capability": _values(rows, "compute_capability"),
            "Memory": _span(rows, "device_memory_mib", "MiB"),
            "Driver": _values(rows, "driver_version"),
            "CUDA": _values(rows, "cuda_version"),
            "Power limit": _span(rows, "power_limit_w", "W"),
            "Clock under load": _span(rows, "sm_clock_mhz", "MHz"),
            "Temperature": _span(rows, "temperature_c", "°C"),
            "Throttling": _values(rows, "throttle_reasons"),
        }
        for rows in _largest_groups(measured, key)
    ]


def slow_cards(campaigns: Iterable[CampaignNotes]) -> list[dict[str, Any]]:
    """The cards that a campaign's anchors found slower than the others of their type."""
    return [
        {"device_type": device_type, **dict(card)}
        for notes in campaigns
        for device_type, cards in notes.slow_cards.items()
        for card in cards
    ]


def time_use(campaigns: Iterable[CampaignNotes]) -> list[dict[str, str]]:
    """One line for each card in each run of a campaign: what its time went on."""
    lines = [
        {
            "Run started (UTC)": run.started_at[:16].replace("T", " "),
            "Whole run": figure(run.wall_s, "s"),
            "Card": f"{card.device_type} on {card.host}",
            **{heading: figure(getattr(card, key), "s") for key, heading in _STAGES.items()},
        }
        for notes in campaigns
        for run in notes.time_use
        for card in run.cards
    ]
    return lines[-_MAX_LINES:]


def methods(frame: pd.DataFrame) -> list[dict[str, str]]:
    """One line for each way in which `ok` rows were measured."""
    key = ("device_type", "origin", "runtime", "runtime_version", "timer", "transfer_mode")
    facts = ("backend", "cuda_graph", "run_count", "energy_method", "energy_window_s")
    quality = ("accuracy_metric", "evaluated_samples")
    ok = frame[[*key, *facts, *quality]][is_one_of(frame, "status", "ok")]
    return [
        {
            "Device": _values(rows, "device_type"),
            "Origin": _values(rows, "origin"),
            "Runtime": _values(rows, "runtime"),
            "Version": f"{_values(rows, 'backend')} {_values(rows, 'runtime_version')}".strip(),
            "Rows": f"{len(rows):,}",
            "Timer": _values(rows, "timer"),
            "Timed": _values(rows, "transfer_mode"),
            "CUDA graph": _values(rows, "cuda_graph").replace("True", "yes").replace("False", "no"),
            "Runs": _span(rows, "run_count"),
            "Energy from": _values(rows, "energy_method"),
            "Energy window": _span(rows, "energy_window_s", "s"),
            "Accuracy metric": _values(rows, "accuracy_metric"),
            "Samples": _span(rows, "evaluated_samples"),
        }
        for rows in _largest_groups(ok, key)
    ]


def _largest_groups(frame: pd.DataFrame, key: Sequence[str]) -> Iterator[pd.DataFrame]:
    numbered = codes(frame, key)
    for number in np.argsort(-np.bincount(numbered), kind="stable")[:_MAX_LINES]:
        yield frame[numbered == number]


def _values(rows: pd.DataFrame, column: str) -> str:
    values = sorted(filter(None, map(str, rows[column].dropna().unique())))
    return ", ".join(values[:8]) + (", …" if len(values) > 8 else "")


def _span(rows: pd.DataFrame, column: str, unit: str = "") -> str:
    values = rows[column].dropna()
    if values.empty:
        return ""
    whole = bool((values % 1 == 0).all())
    ends = (f"{end:,.0f}" if whole else figure(end) for end in (values.min(), values.max()))
    return f"{'–'.join(dict.fromkeys(ends))} {unit}".rstrip()
