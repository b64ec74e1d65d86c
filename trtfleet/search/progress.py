"""How far a campaign has come, for whoever watches it."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from trtfleet.records.columns import Row
from trtfleet.records.scales import Scale
from trtfleet.records.trial import split_log_note

_MAX_ERROR_CHARACTERS = 300


@dataclass(frozen=True)
class CardProgress:
    """What one card is doing."""

    host: str
    stage: str
    configuration: str | None


@dataclass(frozen=True)
class Progress:
    """Where the study of one device type stands."""

    device_type: str
    measured: int
    failed: int
    planned: int
    seconds_left: float | None  # Of the search; None until there is a pace to judge by.
    best: str | None  # The best that meets the targets so far, with its figures.
    cards: tuple[CardProgress, ...]
    done: bool


Watcher = Callable[[Sequence[Progress]], None]


def describe_outcome(row: Row, folder: str = ".") -> str:
    """A row's main figures, or its failure, in one line. `folder` is the campaign's."""
    if row["status"] != "ok":
        cause, log = split_log_note(row.get("error") or "")
        error = " ".join(cause.split())
        cut = error[:_MAX_ERROR_CHARACTERS] + ("..." if len(error) > _MAX_ERROR_CHARACTERS else "")
        return f"{row['status']}: {cut}" + (f" (the builder's log: {folder}/{log})" if log else "")
    words = [f"{row['latency_ms']:.4g} ms", f"{row['throughput_per_s']:,.0f}/s"]
    if (p99_ms := row.get("request_p99_ms")) is not None:
        rate, how = (
            row.get("rate_per_gpu_per_s"),
            "under load" if row.get("load_tested") else "simulated",
        )
        carried = f"{rate:,.0f} requests/s at" if rate else "no rate within the limit, at best"
        words = [f"{carried} a p99 of {p99_ms:.3g} ms ({how})"]
    if (accuracy := row.get("accuracy")) is not None:
        shown = Scale.of_row(row).show(accuracy, decimals=2)
        words.append(f"{row.get('accuracy_metric') or 'accuracy'} {shown}")
    if row.get("energy_mj_per_sample") is not None:
        words.append(f"{row['energy_mj_per_sample']:.3g} mJ")
    if row.get("calibrated") is False:
        words.append("uncalibrated")
    if row.get("accuracy_partial"):
        words.append("partial accuracy")
    if fallback := row.get("float_fallback"):
        words.append(f"{len(json.loads(fallback)['nodes'])} of its nodes built only in float")
    return ", ".join(words)
