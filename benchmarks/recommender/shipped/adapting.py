"""The shipped recommender beside one trained on the table, on each table whose graphs are known.

`alone`: no rows at all, as in `check`. Otherwise both have the table's rows from the other GPUs,
and 0 or 10 random ones of the left-out GPU. The kernels' costs are trained again without that GPU,
and for the BERT table without BERT. `trials` is the count of a replayed search until it has 99% of
the grid's hypervolume, with the shipped recommender and with TPE alone.
"""

import dataclasses
import functools
import json
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import numpy as np
import optuna
import pandas as pd
import sources
import torch
from tables import import_table, new_parser
from tracing import traced_kernels
from train import chip

from benchmarks.speed.recorded_grid import RecordedGrid, measured_objectives
from trtfleet.recommender.features.quantities import PREDICTED_COLUMNS
from trtfleet.recommender.features.rows import is_learnable, kernel_names, load_rows
from trtfleet.recommender.kernels import adapting, fitting
from trtfleet.recommender.kernels.estimates import shipped_weights
from trtfleet.recommender.training import trainer
from trtfleet.workloads.models.zoo import ZOO

TABLES = ("mase", "bert", "energy", "paddle_trt_resnet50", "fastertransformer_swin")
REPLAYED = ("mase", "bert", "paddle_trt_resnet50")
SEEDS = 5
MOST_ROWS = 500
SWIN_NAMES = {
    "swinv2_base_window24_384": "swinv2_base_window12to24_192to384",
    "swinv2_large_window16_256": "swinv2_large_window12to16_192to256",
}


@functools.cache
def kernels(table, model, size):
    if table == "bert":
        return sources.bert_kernels(model, size)
    if table == "mase" and model.startswith("resnet"):
        # It does not give its graphs. With a stem for CIFAR-10 these would pass the GPUs' peaks.
        return sources.timm_kernels(model, 32)
    if table == "mase":
        with torch.device("meta"):
            return traced_kernels(ZOO[model](), (3, 32, 32))
    if model.startswith("swin") and table != "energy":
        model = model if "window" in model else f"{model}_patch4_window7_224"
        model = SWIN_NAMES.get(model, model)
        size = int(model[-3:])
    return sources.timm_kernels(model.partition(".")[0], size or 224)


def with_kernels(table, rows):
    """The rows as a campaign would have them, and their graphs."""
    rows = rows[is_learnable(rows) & ~rows["model"].str.startswith("sequencer")]
    rows = rows.assign(model_hash=rows["model"]).reset_index(drop=True)
    sizes = [max(json.loads(it).get("dims", {}).values(), default=None) for it in rows["config"]]
    found = (kernels(table, *key) for key in zip(rows["model"], sizes, strict=True))
    return rows, dict(zip(kernel_names(rows), found, strict=True))


def error(recommender, truth, own):
    rest = truth.drop(truth.index[own])
    blank = rest.assign(**dict.fromkeys(PREDICTED_COLUMNS, np.nan))
    forecast = recommender.with_rows(truth.iloc[own]).forecast(blank, ["latency"])
    low, median, high = forecast.interval("latency_ms")
    latency_ms = rest["latency_ms"].to_numpy(float)
    return np.mean(abs(median / latency_ms - 1)), np.mean(
        (low <= latency_ms) & (latency_ms <= high)
    )


def on_device(table, rows, graphs, name, weights):
    known, truth = rows[rows["device_type"] != name], rows[rows["device_type"] == name]
    truth = truth.sample(min(len(truth), MOST_ROWS), random_state=0)
    shipped, alone = (
        dataclasses.replace(adapting.shipped(it, graphs), cost_weights=weights)
        for it in (known, known[:0])
    )
    recommenders = {"shipped": trainer.refined(shipped), "trained": trainer.fit(known)}
    scores = {"alone": error(alone, truth, [])}
    draws = [np.random.default_rng(seed).permutation(len(truth))[:10] for seed in range(SEEDS)]
    for kind, recommender in recommenders.items():
        scores[f"{kind}_0"] = error(recommender, truth, [])
        scores[f"{kind}_10"] = np.mean([error(recommender, truth, own) for own in draws], axis=0)
    figures = {key: it[0] for key, it in scores.items()}
    figures |= {f"{key}_coverage": it[1] for key, it in scores.items()}
    if table in REPLAYED:
        adapting.shipped_weights = lambda: weights  # A campaign has no way to name other weights.
        grid = RecordedGrid(truth, measured_objectives(truth))
        for kind, given in {"shipped": graphs, "tpe": None}.items():
            searches = (grid.campaign_search({"seed": seed}, given) for seed in range(SEEDS))
            figures[f"trials_{kind}"] = np.median([*map(grid.count_to_goal, searches)])
    return figures


def main():
    arguments = new_parser(__doc__, TABLES).parse_args()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    examples = sources.load_examples(arguments.data)

    @functools.cache
    def weights_without(gpu, source):
        known = [it for it in examples if chip(it) != gpu and it.family != source]
        return shipped_weights() | fitting.fit(known)

    file = Path(__file__).with_suffix(".json")
    means = json.loads(file.read_text()) if file.exists() else {}
    for table in arguments.tables:
        with tempfile.TemporaryDirectory() as scratch:
            rows, graphs = with_kernels(
                table, load_rows([import_table(table, arguments.data, scratch)])
            )
        family = "bert" if table == "bert" else None
        others = {chip(it) for it in examples if it.family != family}
        figures = {}
        for name in sorted(set(rows["device_type"])):
            gpu = name.partition("-")[0]
            weights = weights_without(gpu if gpu in others else None, family)
            figures[name] = on_device(table, rows, graphs, name, weights)
        print(f"\n{table}\n{pd.DataFrame(figures).round(3).to_string()}", flush=True)
        means[table] = pd.DataFrame(figures).mean(axis=1).round(3).to_dict()
    file.write_text(json.dumps(means, indent=1) + "\n")


if __name__ == "__main__":
    main()
