"""For each device, the engine to ship, its gain over the baseline, and what to beware of."""

from __future__ import annotations

import json
import math
from dataclasses import dataclass, field, fields

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from trtfleet.records.capabilities import baseline_backends
from trtfleet.records.columns import Cells
from trtfleet.records.config import Recipe
from trtfleet.records.scales import SHARE, Scale
from trtfleet.records.targets import FIGURE_KEYS, OBJECTIVES, Limit, Targets
from trtfleet.report.baselines import beside
from trtfleet.report.labels import (
    accuracy,
    circumstances,
    counted,
    describe,
    engine,
    figure,
    is_existing,
    labelled,
    percent,
)
from trtfleet.results import current_rows, meets_targets, rank, to_rows
from trtfleet.results.accuracies import signs, wholes
from trtfleet.results.groups import FOLDER, codes
from trtfleet.results.noise import NOISE_FLOORS, relative_noise
from trtfleet.results.ranking import NOTABLE_LOSS, costly_pick, excess, held_to_limit, judged
from trtfleet.results.schema import is_one_of

_LISTED_ROWS = 5
_NOTABLE_SHORTFALL = 0.89
_QUANTIZED = ("int8", "fp8", "int8_weights", "int4_weights")
_TIMING = ("runtime_version", "timer", "transfer_mode")
_RECIPE_KEYS = frozenset(it.name for it in fields(Recipe))
_GAIN_WORDS = {
    "latency": "as fast as",
    "p99": "as fast at p99 as",
    "throughput": "the throughput of",
    "capacity": "the requests of",
    "energy": "the samples for each joule of",
    "memory": "as small in memory as",
}


@dataclass
class Answer:
    """The decision within one comparable group. `pick` is None where nothing meets the targets."""

    device_type: str
    subject: str
    pick: Cells | None = None
    baseline: Cells | None = None
    gain: str | None = None  # Such as "2.7× ± 0.1".
    gain_words: str = ""
    unlike: str | None = None  # How the baseline differs from the pick, beside its engine.
    ties: list[Cells] = field(default_factory=list)
    tie_count: int = 0
    promising: list[Cells] = field(default_factory=list)  # Predicted to beat the pick.
    nearest_miss: Cells | None = None
    lacks_figures: bool = False  # The nearest miss breaks no limit, but cannot be judged by one.
    warning: str | None = None  # Of the accuracy that the pick gives up.
    cautions: list[str] = field(default_factory=list)


def subject(rows: pd.DataFrame) -> str:
    """What a comparable group's rows have in common, in a few words."""
    models = list(rows["model"].dropna().unique())
    words = [", ".join(models) if len(models) <= 3 else counted(len(models), "model")]
    return " · ".join(filter(None, [*words, *circumstances(to_rows(rows.iloc[:1])[0])]))


def answer(rows: pd.DataFrame, targets: Targets, existing: pd.DataFrame | None = None) -> Answer:
    """The decision among the current rows of one comparable group.

    `existing` are the `baseline_rows`. One of the pick's model is preferred as the baseline.
    """
    found = Answer(str(rows["device_type"].iloc[0]), subject(rows))
    promising = rows[is_one_of(rows, "promising", True)]
    if len(promising):
        found.promising = labelled(promising, among=rows)
    ranked = rank(rows, targets)
    if ranked.empty:
        _add_nearest_miss(found, rows, targets)
        return found
    ties = ranked[ranked["tied"]]
    given = None if existing is None else beside(existing, to_rows(ranked.iloc[:1])[0])
    baseline = _baseline(rows, ranked.iloc[:1], targets, given)
    parts = [ranked.iloc[:1], ties.iloc[:_LISTED_ROWS], baseline]
    described = iter(labelled(pd.concat(parts), among=rows))
    [found.pick], found.ties, baselines = (
        [next(described) for _ in range(len(part))] for part in parts
    )
    found.tie_count = len(ties)
    found.baseline = baselines[0] if baselines else None
    _add_gain(found, pd.concat([ranked.iloc[:1], baseline]), targets)
    found.cautions = [*cautions(found.pick, targets), *slower_than_fp16(rows)[:_LISTED_ROWS]]
    found.warning = accuracy_warning(ranked, targets)
    gains = signs(ties) * (judged(ties, "accuracy") - judged(ranked, "accuracy")[0])
    if (gains > NOTABLE_LOSS * wholes(ties)).any():
        rival = labelled(ties.iloc[[int(np.nanargmax(gains))]], among=rows)[0]
        gain = Scale.of_row(rival).show_difference(np.nanmax(gains))
        found.cautions.append(
            f"It ties with {describe(rival)}, which is {gain} more accurate. "
            "A limit on accuracy would choose between them."
        )
    return found


def accuracy_warning(ranked: pd.DataFrame, targets: Targets) -> str | None:
    """What the first of one group's `ranked` rows loses, and what to ship in its place."""
    if not (costly := costly_pick(ranked, targets)):
        return None
    loss, margin, safe, scale = costly
    pick, *others = labelled(pd.concat([ranked.iloc[:1], safe]), among=ranked)
    instead = f"Nothing that meets the targets is within {margin}."
    for row in others:
        named = f"{describe(row)} (trial {row['trial_id']})"
        instead = f"The best within {margin} is {named}: {_figures(row)}."
    limit = FIGURE_KEYS[scale.direction] if pick["accuracy_drop"] is None else "max_accuracy_drop"
    return (
        f"This pick loses {loss}, and no target limits that: "
        f"{_figures(pick)}. {instead} Set {limit} to choose."
    )


def _figures(row: Cells) -> str:
    speed = f"{figure(row['latency_ms'], 'ms')}, {figure(row['throughput_per_s'])}/s"
    if row["accuracy"] is None:
        return speed
    return f"{row['accuracy_metric']} {accuracy(row)}, {speed}"


def shortfalls(frame: pd.DataFrame, targets: Targets) -> list[str]:
    """A sentence for each device type, model and size that has rows, but none to ship."""
    rows = current_rows(frame)
    rows = rows[~is_one_of(rows, "origin", "imported")]
    dims = rows["config"].map(lambda config: str(json.loads(config).get("dims")))
    found = []
    for _, own in rows.groupby([rows["device_type"], rows["model"], dims]):
        if meets_targets(own, targets).any():
            continue
        miss = answer(own, targets)
        why = "No trial succeeded."
        if miss.nearest_miss:
            why = " ".join([f"The nearest is {describe(miss.nearest_miss)}.", *miss.cautions])
        found.append(f"Nothing meets the targets for {miss.subject} on {miss.device_type}. {why}")
    return found


def slower_than_fp16(frame: pd.DataFrame) -> list[str]:
    """A sentence for each device type, model and size with quantized engines that FP16 outruns.

    Each is held against the FP16 engine of the same runtime, batch size and options.
    """
    rows = current_rows(frame)
    rows = rows[is_one_of(rows, "status", "ok") & is_one_of(rows, "origin", "measured")]
    rows = rows[is_one_of(rows, "precision", "fp16", *_QUANTIZED)]
    if not is_one_of(rows, "precision", *_QUANTIZED).any():
        return []
    rows = rows.dropna(subset=["latency_ms", "config"])
    rows = rows.assign(noise=relative_noise(rows, "latency_ms")).sort_values("latency_ms")
    built = {config: _less_recipe(config) for config in rows["config"].unique()}
    rows = rows.assign(setting=rows["config"].map(built))
    rows["setting"] = codes(rows, [FOLDER, "campaign", "device_type", "setting", *_TIMING])
    is_fp16 = is_one_of(rows, "precision", "fp16") & ~is_one_of(rows, "sparsity", True)
    fp16 = rows[is_fp16].drop_duplicates("setting")[["setting", "latency_ms", "noise", "trial_id"]]
    quantized = rows[is_one_of(rows, "precision", *_QUANTIZED)]
    pairs = quantized.merge(fp16, on="setting", suffixes=("", "_fp16"))
    pairs["ratio"] = pairs["latency_ms"] / pairs["latency_ms_fp16"]
    pairs["is_slower"] = pairs["ratio"] > 1 + np.hypot(pairs["noise"], pairs["noise_fp16"])
    dims = pairs["config"].map(lambda config: str(json.loads(config).get("dims")))
    found = []
    for _, own in pairs.groupby([pairs["device_type"], pairs["model"], dims, pairs["runtime"]]):
        if not own["is_slower"].any():
            continue
        worst = to_rows(own[own["is_slower"]].nlargest(1, "ratio"))[0]
        clauses = [
            _slower_clause(it) for _, it in own.groupby("precision") if it["is_slower"].any()
        ]
        found.append(
            f"Slower than FP16 for {subject(own)} · {worst['runtime']} on {worst['device_type']}: "
            f"{'; '.join(clauses)}. To see why, `trtfleet explain` the trials "
            f"{worst['trial_id']} and {worst['trial_id_fp16']}."
        )
    return found


def _slower_clause(pairs: pd.DataFrame) -> str:
    slower = pairs[pairs["is_slower"]]
    batches = ", ".join(map(str, sorted(set(slower["batch_size"]))))
    share = f"{len(slower)} of {len(pairs)} engines, " if len(slower) < len(pairs) else ""
    ratio = f"{'up to ' if len(slower) > 1 else ''}{slower['ratio'].max():.2f}× the latency"
    return f"{pairs['precision'].iloc[0].upper()} at batch {batches} ({share}{ratio})"


def _less_recipe(config: str) -> str:
    return json.dumps({k: v for k, v in json.loads(config).items() if k not in _RECIPE_KEYS})


def cautions(row: Cells, targets: Targets) -> list[str]:
    """Reasons to look twice before shipping `row`."""
    found = [f"It is outdated: {row['outdated']}."] if row.get("outdated") else []
    scale, metric = Scale.of_row(row), row["accuracy_metric"]
    if row[OBJECTIVES[targets.rank_by].column] is None:
        found.append(f"Its {targets.rank_by} was not measured, so throughput decided.")
    if row["calibrated"] is False:
        found.append("It was built without calibration data, so its outputs are of no use.")
    elif row["accuracy"] is None:
        found.append("Its accuracy was not measured.")
    elif note := targets.unlimited_note(metric, scale):
        found.append(note)
    elif targets.min_accuracy is not None and scale == Scale() and metric != "top1":
        found.append(f"Here min_accuracy refers to {metric}, not to top-1.")
    if row["accuracy_inherited"]:
        found.append("Its accuracy is that of another engine of this recipe, not its own.")
    if row["accuracy_partial"]:
        found.append("Its accuracy is estimated from a part of the evaluation set.")
    limit, high = targets.max_accuracy_drop, row["accuracy_drop_high"]
    if limit is not None and high is not None and high > limit:
        allowed = 100 * limit if scale.unit == SHARE else limit
        found.append(
            f"The accuracy drop may be as much as {scale.show_difference(high)}, past the limit of "
            f"{allowed:g}. More evaluation samples would settle it."
        )
    soak_ms, latency_ms = row["soak_latency_ms"], row["latency_ms"]
    if soak_ms and latency_ms and soak_ms > latency_ms * (1 + NOISE_FLOORS["latency_ms"]):
        found.append(
            f"After a soak under load it is {percent(soak_ms / latency_ms - 1, 0)} slower: "
            f"{figure(soak_ms, 'ms')}."
        )
    if row["origin"] == "measured" and row["purpose"] != "confirm":
        found.append("It was measured once, and not confirmed by a longer run.")
    rate, simulated = row.get("rate_per_gpu_per_s"), row.get("simulated_rate_per_s")
    if rate and simulated and rate < _NOTABLE_SHORTFALL * simulated:
        found.append(
            f"Under load it carried {percent(rate / simulated, 0)} of the simulated rate, so "
            "simulated rates on this device are too hopeful."
        )
    return found


def _baseline(
    rows: pd.DataFrame, pick: pd.DataFrame, targets: Targets, existing: pd.DataFrame | None
) -> pd.DataFrame:
    """The best row of the `existing` engine, else the same model's best PyTorch row, else its best
    FP32 row: at the pick's batch size if one is, and then under the targets if one is."""
    rows = rows[is_one_of(rows, "model", pick["model"].iloc[0]) & is_one_of(rows, "status", "ok")]
    is_fp32 = is_one_of(rows, "precision", "fp32") & ~is_one_of(rows, "sparsity", True)
    same_runtime = is_one_of(rows, "runtime", pick["runtime"].iloc[0])
    kinds = [is_one_of(rows, "backend", *baseline_backends()), is_fp32 & same_runtime, is_fp32]
    if existing is not None and len(existing):
        rows, kinds = existing, [np.ones(len(existing), dtype=bool)]
    same_batch = is_one_of(rows, "batch_size", pick["batch_size"].iloc[0])
    for chosen in (*(kind & same_batch for kind in kinds), *kinds):
        for limits in (targets, Targets(rank_by=targets.rank_by)) if chosen.any() else ():
            if len(ranked := rank(rows[chosen], limits)):
                return ranked.iloc[:1]
    return pick.iloc[:0]


def against_existing(found: Answer) -> str | None:
    """How the pick compares with the existing engine, where that is its baseline."""
    if not (found.pick and found.baseline and is_existing(found.baseline) and found.gain):
        return None
    figures = f"It has {_figures(found.pick)}; the existing engine has {_figures(found.baseline)}."
    return " ".join(filter(None, [f"{found.gain} {found.gain_words}.", figures, found.unlike]))


def _add_gain(found: Answer, pair: pd.DataFrame, targets: Targets) -> None:
    if not (found.pick and found.baseline):
        found.gain_words = "There is no PyTorch or FP32 row to serve as a baseline."
        return
    if found.pick["trial_id"] == found.baseline["trial_id"]:
        found.gain_words = "This is the baseline itself: nothing within the targets beats it."
        return
    named = f"the baseline, {engine(found.baseline)}"
    own_size, base_size = found.pick["batch_size"], found.baseline["batch_size"]
    if own_size != base_size:
        found.unlike = (
            f"No baseline was measured at batch {own_size}, so this compares batch {own_size} "
            f"with batch {base_size}: some of the difference is the batch size's."
        )
    for objective in (targets.rank_by, "throughput", "latency"):
        column, maximize = OBJECTIVES[objective]
        own, base = found.pick[column], found.baseline[column]
        if objective in _GAIN_WORDS and own and base:
            ratio = own / base if maximize else base / own
            noise = math.hypot(*relative_noise(pair, column))
            found.gain = f"{ratio:.2f}×" + (f" ± {ratio * noise:.2f}" if noise else "")
            found.gain_words = f"{_GAIN_WORDS[objective]} {named}"
            if max(ratio, 1 / ratio) <= 1 + noise:
                found.gain, found.gain_words = "A tie", f"with {named}"
            return


def _relative_misses(rows: pd.DataFrame, limit: Limit) -> NDArray[np.float64]:
    least = 0.01 * (wholes(rows) if limit.is_on_accuracy else 1)  # A limit may be 0.
    return np.asarray(np.maximum(excess(rows, limit), 0) / np.maximum(abs(limit.value), least))


def _add_nearest_miss(found: Answer, rows: pd.DataFrame, targets: Targets) -> None:
    # Best first, so that the objective decides between equally near rows.
    rows = rank(rows, Targets(rank_by=targets.rank_by))
    if rows.empty:
        found.cautions = ["No trial succeeded; the failures are listed below."]
        return
    limits = targets.limits()
    misses = np.array([_relative_misses(rows, limit) for limit in limits])
    # An unknown figure is further from a limit than any known one.
    nearest = int(np.nan_to_num(misses, nan=1e9).sum(axis=0).argmin())
    found.nearest_miss = labelled(rows.iloc[[nearest]], among=rows)[0]
    found.lacks_figures = not (misses[:, nearest] > 0).any()
    for limit, miss in zip(limits, misses[:, nearest], strict=True):
        if np.isnan(miss):
            found.cautions.append(f"It has no {limit.column}, so {limit} cannot be checked.")
        elif miss > 0:
            value = figure(found.nearest_miss[limit.column])
            is_doubted = found.nearest_miss["accuracy_partial"] or found.nearest_miss.get("placed")
            if is_doubted and limit.is_on_accuracy:
                worst = figure(float(held_to_limit(found.nearest_miss, limit.column)))
                value += f", an estimate that may be as bad as {worst},"
            name = limit.column
            if name == "accuracy" and Scale.of_row(found.nearest_miss) != Scale():
                name = found.nearest_miss["accuracy_metric"]
            found.cautions.append(f"Its {name} of {value} misses {limit}.")
