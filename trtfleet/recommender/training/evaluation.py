"""Leaves out one device at a time, and one model at a time."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from trtfleet.recommender.features.catalogue import Specs
from trtfleet.recommender.features.encoding import Array, device_specs, floats
from trtfleet.recommender.features.quantities import PREDICTED_COLUMNS, Forecast
from trtfleet.recommender.features.rows import is_learnable, load_rows
from trtfleet.recommender.model import classifier
from trtfleet.recommender.model.predictor import MOST_CANDIDATES_AT_ONCE, Recommender
from trtfleet.recommender.training.baselines import Baselines
from trtfleet.recommender.training.scoring import pick_scores, prediction_scores, questions
from trtfleet.recommender.training.trainer import fit
from trtfleet.records.errors import InputError

logger = logging.getLogger(__name__)

DEFAULT_SEEDS = 10
DEFAULT_ROWS_ON_DEVICE = (0, 5, 10)
EVERY_DEVICE = "mean"
_KEYS = ["left_out", "rows_on_device", "selection", "method"]
SCORES = (
    *("latency_mape", "rank_correlation", "latency_coverage", "regret", "broken_share"),
    *("unanswered_share", "energy_mape", "energy_coverage", "accuracy_mae", "accuracy_coverage"),
)
_SCORED_HEADS = ("latency", "power", "accuracy")
_MOST_MODEL_FOLDS = 5
_FEWEST_TEST_ROWS = 3


def evaluate(
    *locations: str | Path,
    seeds: int = DEFAULT_SEEDS,
    rows_on_device: Sequence[int] = DEFAULT_ROWS_ON_DEVICE,
    leave_out: Sequence[str] = ("device", "model"),
    epochs: int = classifier.DEFAULT_EPOCHS,
) -> pd.DataFrame:
    """Score the recommender and simple baselines on rows that none of them saw.

    There is a row for each way of leaving out, number and selection of rows on the device, method
    and device, and one with the `device_type` "mean". Errors and coverages are shares, not
    percentages. `seeds` is the number of random selections.

    Columns:
        latency_mape, energy_mape, accuracy_mae: Mean absolute error, relative for the first two.
        latency_coverage, energy_coverage, accuracy_coverage: Measurements in the 90% interval.
        rank_correlation: Spearman's, of latency.
        regret: The throughput that the first pick gives up; all of it where the pick breaks a
            target or there is none. The targets are each quartile of latency, without and with
            the median accuracy.
        broken_share, unanswered_share: Picks that break a target, and questions with no pick.

    Baselines:
        nearest_scaled: The device most alike on the given rows, times their mean ratio.
        peak_flops_scaled, bandwidth_scaled: With no rows, the device nearest in that figure,
            times the ratio.
        ridge: Ridge regression of the log ratio to the other devices.
        boosting: Gradient boosting on all rows.
    """
    if seeds < 1 or min(rows_on_device, default=-1) < 0:
        raise InputError("Give 1 or more seeds, and 0 or more rows on the device.")
    if not set(leave_out) <= {"device", "model"}:
        raise InputError(f"Cannot leave out {', '.join(leave_out)}. Choose device, model or both.")
    rows = load_rows(locations)
    specs = device_specs(rows)
    rows = rows[is_learnable(rows)].reset_index(drop=True)
    # A configuration that one device measured twice must not be on both sides of a split.
    is_repeat = rows.duplicated(["device_type", "config_id", "model_hash"])
    rows = rows[~is_repeat | rows["config_id"].isna()]
    results: list[dict[str, Any]] = []
    if "device" in leave_out and rows["device_type"].nunique() > 1:
        for name in sorted(rows["device_type"].unique()):
            logger.info("Leaving out the device %s.", name)
            results += _without_device(rows, specs, name, seeds, rows_on_device, epochs)
    if "model" in leave_out:
        results += _without_each_model(rows, specs)
    if not results:
        raise InputError(
            "There is nothing to leave out. Give rows from two or more devices, or of two or more "
            f"models, with at least {_FEWEST_TEST_ROWS} of each."
        )
    frame = pd.DataFrame(results).reindex(columns=[*_KEYS, "device_type", *SCORES])
    by_device = frame.groupby([*_KEYS, "device_type"], sort=False).mean().reset_index()
    means = by_device.groupby(_KEYS, sort=False)[list(SCORES)].mean().reset_index()
    table = pd.concat([by_device, means.assign(device_type=EVERY_DEVICE)], ignore_index=True)
    table = table[["device_type", *_KEYS, *SCORES]]
    return table.sort_values("left_out", kind="stable", ignore_index=True)


@dataclass(frozen=True)
class _Exam:
    """Rows of one device that are predicted, and a recommender that was trained without them."""

    truth: pd.DataFrame
    recommender: Recommender

    @property
    def blank(self) -> pd.DataFrame:
        return self.truth.assign(**dict.fromkeys(PREDICTED_COLUMNS, np.nan))

    def scores(self, own: Array, rivals: Mapping[str, Array]) -> Iterator[dict[str, Any]]:
        """Each method's scores on the rows other than `own`, which all of them may read."""
        rest = np.setdiff1d(np.arange(len(self.truth)), own)
        truth = self.truth.iloc[rest]
        recommender = self.recommender.with_rows(self.truth.iloc[own])
        forecast = recommender.forecast(self.blank.iloc[rest], _SCORED_HEADS)
        asked = questions(truth)
        scores = prediction_scores(truth, forecast) | pick_scores(truth, forecast, asked)
        yield {"method": "predictor", **scores}
        if recommender.classifier and asked:
            choose = classifier.preferences(self.recommender, truth)
            yield {"method": "classifier", **pick_scores(truth, forecast, asked, choose)}
        for method, log_ms in rivals.items():
            plain = _with_latency(forecast, log_ms[rest])
            scores = prediction_scores(truth, plain) | pick_scores(truth, plain, asked)
            latency_only = {k: v for k, v in scores.items() if not k.startswith("accuracy")}
            yield {"method": method, **latency_only}


def _with_latency(forecast: Forecast, log_ms: Array) -> Forecast:
    """A baseline's latencies with no intervals. It borrows the predicted accuracies to pick."""
    means = {**forecast.means, "latency": log_ms, "power": np.full(len(log_ms), np.nan)}
    spreads = {head: np.zeros(len(log_ms)) for head in means}
    return replace(forecast, means=means, spreads=spreads)


def _sample(rows: pd.DataFrame) -> pd.DataFrame:
    most = MOST_CANDIDATES_AT_ONCE
    return rows.sample(most, random_state=0) if len(rows) > most else rows


def _without_device(
    rows: pd.DataFrame,
    specs: Mapping[str, Specs],
    name: str,
    seeds: int,
    counts: Sequence[int],
    epochs: int,
) -> Iterator[dict[str, Any]]:
    is_there = rows["device_type"] == name
    known, truth = rows[~is_there], _sample(rows[is_there])
    possible = [count for count in counts if count + _FEWEST_TEST_ROWS <= len(truth)]
    if len(possible) < len(counts):
        logger.warning("%s has only %d rows, so some of its scores are left out.", name, len(truth))
    if not possible:
        return
    exam = _Exam(truth, fit(known, epochs).with_specs(specs[name]))
    baselines = Baselines(known, exam.blank, specs)
    log_ms = np.log(floats(truth, "latency_ms"))
    for count in possible:
        selections = [("none", np.zeros(0, dtype=int))]
        if count:
            orders = (np.random.default_rng(seed).permutation(len(truth)) for seed in range(seeds))
            selections = [("random", order[:count]) for order in orders]
            chosen = exam.recommender.most_informative(exam.blank, count)
            selections.append(("chosen", np.array(chosen)))
        for selection, own in selections:
            labels = {"left_out": "device", "rows_on_device": count, "selection": selection}
            for scores in exam.scores(own, baselines.for_new_device(own, log_ms[own])):
                yield labels | scores | {"device_type": name}


def _without_each_model(rows: pd.DataFrame, specs: Mapping[str, Specs]) -> Iterator[dict[str, Any]]:
    # Checkpoints of one architecture, such as "resnet18.a1" and "resnet18.a2", leave together.
    families = rows["model"].str.replace(r"\.(?!\d).*", "", regex=True)
    names = np.random.default_rng(0).permutation(sorted(families.unique()))
    if len(names) < 2:
        return
    labels = {"left_out": "model", "rows_on_device": 0, "selection": "none"}
    for fold in np.array_split(names, min(len(names), _MOST_MODEL_FOLDS)):
        logger.info("Leaving out %s.", fold[0] if len(fold) == 1 else f"{len(fold)} models")
        known, held_out = rows[~families.isin(fold)], rows[families.isin(fold)]
        recommender = fit(known)
        for name in sorted(held_out["device_type"].unique()):
            truth = _sample(held_out[held_out["device_type"] == name])
            exam = _Exam(truth, recommender.with_specs(specs[name]))
            rivals = Baselines(known, exam.blank, specs).for_new_model()
            for scores in exam.scores(np.zeros(0, dtype=int), rivals):
                yield labels | scores | {"device_type": name}
