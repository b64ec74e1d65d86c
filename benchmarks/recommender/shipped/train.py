"""Trains the recommender that ships in the package, and measures its errors on the way.

Whole families of architectures are left out, in five folds; then the A100s, and the H100s, as well.
Their errors set the width of the intervals, and go to errors.json. The design was tuned on folds 0
to 2 alone, so the other two are also reported apart, with intervals that the first three set.
"""

import argparse
import json
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[3]))

import numpy as np
import pandas as pd
import safetensors.numpy
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.linear_model import HuberRegressor
from sources import BENCHMARKS, FOLDS, campaign_examples, fold_of, load_examples

from trtfleet.recommender.kernels import estimates
from trtfleet.recommender.kernels.fitting import calibrate, fit

TUNING_FOLDS = (0, 1, 2)
LEFT_OUT_GPUS = (None, "A100", "H100")


def chip(example):
    return example.case.device.device_type.partition("-")[0]


def split(examples, fold, gpu):
    """Those to train on, and those to be examined on."""
    known = [it for it in examples if fold_of(it.family) != fold and chip(it) != gpu]
    unseen = [it for it in examples if fold_of(it.family) == fold and gpu in (None, chip(it))]
    # TensorRT-RTX has no kernels made for the H100 that ran it, and predictions are for TensorRT.
    return known, [it for it in unseen if not it.source.startswith("tensorrt-rtx")]


def totals(example):
    """What a baseline reads: the whole graph's times at peak rates, and its number of kernels."""
    graph, size, precision, device = example.case
    flops = size * sum(it.flops for it in graph.kernels) / device.speed_against_fp16(precision)
    values = size * sum(it.reads + it.writes for it in graph.kernels) + graph.weights
    moving_ms = 2 * values / device.memory_bandwidth_gb_per_s / 1e6
    return flops / device.fp16_tflops / 1e9, moving_ms, len(graph.kernels) / 1000


def baselines(known, unseen):
    """Latencies by a roofline with fitted rates, and by boosting on that roofline's errors."""
    seen_ms, ours, theirs = (
        np.array([it.latency_ms for it in known]),
        *(np.array(list(map(totals, it))) for it in (known, unseen)),
    )
    rates = HuberRegressor(fit_intercept=False).fit(ours / seen_ms[:, None], np.ones(len(known)))
    rates = rates.coef_.clip(min=0.01)
    trees = HistGradientBoostingRegressor(loss="absolute_error", random_state=0)
    trees.fit(np.log(ours / (ours @ rates)[:, None]), np.log(seen_ms / (ours @ rates)))
    roofline_ms = theirs @ rates
    corrections = np.exp(trees.predict(np.log(theirs / roofline_ms[:, None])))
    return {"roofline": roofline_ms, "boosting": roofline_ms * corrections}


def scores(weights, known, unseen):
    estimated = estimates.estimate([it.case for it in unseen], weights)
    latency_ms = np.array([it.latency_ms for it in unseen])
    batch_mj = latency_ms * np.array([it.power_w for it in unseen], dtype=float)
    truths = {"latency_ms": latency_ms}
    truths["energy_mj_per_sample"] = batch_mj / [it.case.batch_size for it in unseen]
    columns = {name: abs(it / latency_ms - 1) for name, it in baselines(known, unseen).items()}
    for column, truth in truths.items():
        low, median, high = estimated.forecast.interval(column)
        name, inside = column.partition("_")[0], (low <= truth) & (truth <= high)
        columns[f"{name}_error"] = abs(median / truth - 1)
        columns[f"{name}_coverage"] = np.where(np.isnan(truth), np.nan, inside)
        columns[f"{name}_width"] = high / low
    chips = set(map(chip, known))
    return pd.DataFrame(columns).assign(
        gpu=["known" if chip(it) in chips else "unseen" for it in unseen],
        family=[it.family for it in unseen],
        source=[it.source for it in unseen],
        warned=estimated.is_unlike_training,
    )


def summary(rows):
    means = rows.mean(numeric_only=True)
    by_family = rows.groupby("family")["latency_error"].mean()
    figures = {**means, "latency_error_by_family": by_family.mean()}
    figures |= rows[["latency_width", "energy_width"]].median().to_dict()
    counts = {"rows": len(rows), "families": len(by_family)}
    return counts | {name: round(float(it), 3) for name, it in figures.items() if it == it}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=BENCHMARKS / "data", help="it holds tables/")
    examples = load_examples(parser.parse_args().data)
    exams = {}
    for gpu in LEFT_OUT_GPUS:
        for fold in range(FOLDS):
            print(f"Training without fold {fold}" + (f" and the {gpu}s" if gpu else ""), flush=True)
            known, unseen = split(examples, fold, gpu)
            exams[fold, gpu] = fit(known), known, unseen

    def spreads(folds):
        return calibrate([it[::2] for (fold, _), it in exams.items() if fold in folds])

    # No fold is judged by intervals that it helped to set.
    others = {fold: spreads({*TUNING_FOLDS} - {fold}) for fold in range(FOLDS)}
    rows = pd.concat(
        scores(weights | others[fold], *parts).assign(is_tuned=fold in TUNING_FOLDS)
        for (fold, _), (weights, *parts) in exams.items()
    )
    report = {}
    for gpu, of_gpu in rows.groupby("gpu"):
        parts = {"all": of_gpu, "untuned folds": of_gpu[~of_gpu["is_tuned"]]}
        parts |= dict(iter(of_gpu.groupby("source")))
        report[f"{gpu} GPU"] = {k: summary(it.drop(columns="is_tuned")) for k, it in parts.items()}
    ours = list(campaign_examples(Path(__file__).with_name("h100")))
    examined = [
        scores(weights | others[fold], known, part)
        for (fold, gpu), (weights, known, _) in exams.items()
        if not gpu and (part := [it for it in ours if fold_of(it.family) == fold])
    ]
    report["campaign.toml on an H100"] = summary(pd.concat(examined))
    known_gpu = rows[rows["gpu"] == "known"].groupby("family")["latency_error"].mean()
    report["latency_error_by_family"] = known_gpu.round(3).sort_values().to_dict()
    Path(__file__).with_name("errors.json").write_text(json.dumps(report, indent=1) + "\n")
    print(json.dumps(report, indent=1))

    weights = fit(examples) | spreads(range(FOLDS))
    file = Path(estimates.__file__).with_name(estimates.WEIGHTS_FILE)
    safetensors.numpy.save_file({k: np.ascontiguousarray(v) for k, v in weights.items()}, file)


if __name__ == "__main__":
    main()
