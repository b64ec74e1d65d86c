"""One engine's layers and times, from a campaign or from `trtexec`."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import pandas as pd

from trtfleet.engines.inspection import computes, describe_layers
from trtfleet.records.columns import Cells
from trtfleet.records.errors import InputError
from trtfleet.records.layers import Layer
from trtfleet.report.labels import describe
from trtfleet.report.trials import find_trial, trials_of_engine
from trtfleet.report.trtexec import read_trtexec
from trtfleet.results import ResultStore, open_store, to_frame
from trtfleet.results.noise import NOISE_FLOORS, relative_noise

_BITS = {"fp32": 32, "tf32": 32, "fp16": 16, "bf16": 16, "int8_weights": 12, "int4_weights": 10}


def bits(precision: str | None) -> int:
    """Orders precisions by width. Weight-only ones lie between 16-bit and 8-bit arithmetic."""
    return _BITS.get(precision or "fp32", 8)


@dataclass(frozen=True)
class Profile:
    """An engine's layers, with what is known of the whole."""

    title: str
    layers: Sequence[Layer]
    precision: str | None = None
    # Measured without the profiler, which slows every layer; so it is not the layers' sum.
    latency_ms: float | None = None
    batch_size: int | None = None
    noise: float = NOISE_FLOORS["latency_ms"] / 2**0.5
    advice: str | None = None

    @cached_property
    def layers_ms(self) -> float:
        return sum(layer.time_ms or 0 for layer in self.layers)

    @property
    def computing(self) -> list[Layer]:
        return [layer for layer in self.layers if computes(layer)]

    def share(self, layers: Sequence[Layer]) -> float | None:
        """The part of the profiled time that `layers` take; None where nothing was timed."""
        total_ms = self.layers_ms
        return sum(layer.time_ms or 0 for layer in layers) / total_ms if total_ms else None


def stored_layers(store: ResultStore, frame: pd.DataFrame, row: Cells) -> list[Layer] | None:
    """The layers of `row`'s engine, under whichever of its trials they were kept."""
    return next(filter(None, map(store.read_layers, trials_of_engine(frame, row))), None)


def trial_profiles(location: str | Path, trials: Sequence[str]) -> list[Profile]:
    """The profiles of a campaign's trials, each named by its id or the start of it."""
    store = open_store(location)
    frame = store.read()
    return [_trial_profile(store, frame, find_trial(frame, trial)) for trial in trials]


def _trial_profile(store: ResultStore, frame: pd.DataFrame, row: Cells) -> Profile:
    layers = stored_layers(store, frame, row)
    advice = None
    if row["status"] == "wrong_output" and row["purpose"] != "baseline":
        command = shlex.join(["trtfleet", "explain", str(store), row["trial_id"], "--bisect"])
        advice = f"To find the first layer that departs from FP32: {command}"
    if layers is None:
        if row["status"] != "ok":
            reason = f"it ended as {row['status']} ({row['error']})"
        elif row["origin"] == "imported":
            reason = "it was imported"
        else:
            reason = f"its runtime, {row['runtime']}, reported none"
        raise InputError(
            f"Trial {row['trial_id']} has no layers to explain: {reason}. "
            + (advice or "Choose an `ok` trial that TensorRT built.")
        )
    title = f"{describe(row)} on {row['device_type']} (trial {row['trial_id']})"
    timing = to_frame([{k: row[k] for k in row if k == "timer" or k.startswith("latency_")}])
    noise = float(relative_noise(timing, "latency_ms")[0])
    whole = row["precision"], row["latency_ms"], row["batch_size"]
    return Profile(title, layers, *whole, noise, advice)


def trtexec_profile(paths: Sequence[Path]) -> Profile:
    """The profile in the exports or the log of one `trtexec` run."""
    run = read_trtexec(paths)
    layers = describe_layers(run.entries, run.times_ms, {})
    built = sorted({layer.precision for layer in layers if layer.precision and computes(layer)})
    narrowest = min(built, key=bits, default=None)
    return Profile(", ".join(map(str, paths)), layers, narrowest, run.latency_ms)
