"""The recommender in the package, and how rows and campaigns use it."""

import dataclasses
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from testbed.campaigns import write_campaign
from testbed.scripted import ScriptedFleet
from trtfleet import recommender, search
from trtfleet.recommender.features.catalogue import catalogue_types, specs_of
from trtfleet.recommender.features.rows import load_kernels, load_rows
from trtfleet.recommender.kernels import estimates, fitting
from trtfleet.recommender.kernels.adapting import shipped
from trtfleet.recommender.kernels.encoding import Case
from trtfleet.recommender.kernels.network import Example
from trtfleet.recommender.training.trainer import refined
from trtfleet.records.config import PRECISIONS
from trtfleet.records.kernels import Kernel, KernelGraph

RESNET_RUN = Path(__file__).parents[2] / "benchmarks/resnet18/run"


@pytest.fixture(scope="module")
def resnet18():
    (graph,) = load_kernels(load_rows([RESNET_RUN]), [RESNET_RUN]).values()
    return graph


def latencies_ms(cases, weights=None):
    return estimates.estimate(cases, weights).terms_ms.sum(1)


def test_it_is_small():
    assert Path(estimates.__file__).with_name(estimates.WEIGHTS_FILE).stat().st_size < 5e6


@pytest.mark.parametrize("kind", ["unknown", "recurrent"])
def test_a_kind_of_kernel_that_it_has_not_learned_counts_as_unseen(kind):
    case = Case(layered(kind, 512), 8, "fp16", specs_of("A100"))
    assert estimates.time_cases(estimates.shipped_weights(), [case]).unseen_share == pytest.approx(
        1
    )


def test_on_every_gpu_a_larger_batch_takes_longer_and_nothing_beats_the_peak(resnet18):
    flops, sizes = sum(it.flops for it in resnet18.kernels), np.array([1, 4, 32, 256])
    for device in map(specs_of, catalogue_types()):
        for precision in PRECISIONS:
            times_ms = latencies_ms([Case(resnet18, size, precision, device) for size in sizes])
            assert (np.diff(times_ms) > 0).all() and (
                np.diff(times_ms / sizes) < 0.02 * times_ms[-1]
            ).all()
            peak_tflops = device.fp16_tflops * device.speed_against_fp16(precision)
            assert (sizes * flops / times_ms / 1e9 < peak_tflops).all(), (device, precision)


def test_the_memory_of_measured_engines_is_within_its_interval():
    inside = []
    for kernels in RESNET_RUN.parents[1].glob("**/kernels/*.json"):
        rows = load_rows([folder := kernels.parents[1]]).query(
            "status == 'ok' and backend != 'torch'"
        )
        forecast = shipped(rows[:0], load_kernels(rows, [folder])).forecast(rows)
        low, _, high = forecast.interval("memory_mib")
        inside.append(rows["memory_mib"].between(low, high).mean())
    assert len(inside) > 5 and np.mean(inside) > 0.8


def test_rows_pull_the_prediction_to_them_and_narrow_it():
    rows = load_rows([RESNET_RUN]).query("status == 'ok' and runtime == 'trt8.5'")
    graphs = load_kernels(rows, [RESNET_RUN])
    slow = rows.assign(latency_ms=3 * rows["latency_ms"])
    given, asked = slow.query("precision != 'int8'"), slow.query("precision == 'int8'")
    before, after = (shipped(it, graphs).forecast(asked) for it in (given[:0], given))
    errors = [
        abs(it.means["latency"] - np.log(asked["latency_ms"])).max() for it in (before, after)
    ]
    assert errors[1] < errors[0] / 2 and errors[0] > 0.5
    as_measured = shipped(rows.query("precision != 'int8'"), graphs).forecast(asked)
    assert (as_measured.spreads["latency"] < before.spreads["latency"]).all()


def test_many_rows_train_the_heads_once(caplog):
    folders = [
        RESNET_RUN.parents[1] / it
        for it in ("resnet18/run", "cifar10/run", "speed/results/recorded")
    ]
    rows = load_rows(folders)
    plain = shipped(rows, load_kernels(rows, folders))
    with caplog.at_level("INFO"):
        first, second = refined(plain), refined(plain)
    assert caplog.text.count("Training on 1") == 1
    measured = plain.examples
    for trained in (first, second):
        assert trained.weights["latency.noise"] != plain.weights["latency.noise"]
        errors = trained.forecast(measured, ["latency"]).means["latency"] - np.log(
            measured["latency_ms"]
        )
        assert abs(errors).mean() < 0.05


def test_recommend_and_capacity_answer_for_a_new_gpu_with_no_training():
    script = f"""
import sys, trtfleet
from trtfleet.serving import capacity
rows = trtfleet.recommend({str(RESNET_RUN)!r}, device="T4", max_accuracy_drop=0.02)
fleet = capacity({str(RESNET_RUN)!r}, rate_per_s=20000, max_p99_ms=20, device="T4")
assert "torch" not in sys.modules and fleet["gpus"].iloc[0] > 1
print(rows.iloc[0].to_json())"""
    pick = json.loads(subprocess.check_output([sys.executable, "-c", script]))
    assert (pick["basis"], pick["precision"], pick["batch_size"]) == ("predicted", "int8", 32)
    assert 3 * 0.304 < pick["latency_ms"] < 20 * 0.304  # That is the H100's.
    assert pick["accuracy"] == pytest.approx(0.858, abs=0.005)


@pytest.mark.parametrize(
    ("settings", "is_used"),
    [("", True), ("recommended_trials = 0", False), ('sampler = "random"', False)],
)
def test_a_campaign_stores_its_kernels_and_its_first_trials_are_picks(
    tmp_path, monkeypatch, settings, is_used
):
    picks, pending, warm_start = [], [], recommender.warm_start

    def watched(*arguments, **keywords):
        chosen = warm_start(*arguments, **keywords)
        picks.extend(arguments[2][index]["config_id"] for index in chosen)
        pending.extend(row["config_id"] for row in keywords["pending"])
        return chosen

    monkeypatch.setattr(recommender, "warm_start", watched)
    tables = (
        f"[space]\nbatch_size = [1, 2, 4, 8, 16, 32]\n[search]\ntrials = 4\nconfirm = 0\n{settings}"
    )
    ScriptedFleet(monkeypatch, tmp_path).script = lambda call: call.columns.update(
        call.request.workload.features
    )
    search.run(write_campaign(tmp_path, tables), tmp_path / "out")
    rows = load_rows([tmp_path / "out"])
    assert set(rows["config_id"][2:]) <= set(picks) if is_used else not picks  # After 2 anchors.
    assert bool(pending) == is_used and set(pending) <= set(rows["config_id"])
    (graph,) = load_kernels(rows, [tmp_path / "out"]).values()
    assert sum(it.flops for it in graph.kernels) == rows["model_flops_per_sample"][0]


def layered(kind, width, layers=4):
    flops = 2 * 196 * width * width
    sizes = (196 * width, 196 * width, width * width, flops, 196, width, width)
    kernels = (Kernel(kind, (f"{kind}{number}",), *sizes) for number in range(layers))
    return KernelGraph(tuple(kernels), layers * width * width, 400 * width, 400 * width)


def test_training_learns_what_each_kind_of_kernel_costs_from_totals_and_from_layer_times():
    device = specs_of("A100-PCIe-40GB")

    def example(width, convolutions, has_layers=False):
        parts = (
            layered("convolution", width, convolutions),
            layered("matmul", width, 8 - convolutions),
        )
        kernels = parts[0].kernels + parts[1].kernels
        graph = dataclasses.replace(parts[0], kernels=kernels)
        # Convolutions are made five times as slow as the same product.
        times = [
            (it.nodes, 64 * it.flops / (2e10 if it.kind == "convolution" else 1e11))
            for it in kernels
        ]
        case, latency_ms = Case(graph, 64, "fp16", device), sum(time for _, time in times)
        return Example(case, latency_ms, 200, "made up", "one", times * has_layers)

    widths = (384, 512, 640, 768, 1024)
    unseen = [example(896, count) for count in (0, 8)]
    from_totals = [example(width, count) for width in widths for count in range(1, 8)] * 20
    from_layers = [example(width, 4, has_layers=True) for width in widths * 40]
    for examples in (from_totals, from_layers):
        weights = estimates.shipped_weights() | fitting.fit(examples, steps=120)
        products_ms, convolutions_ms = latencies_ms([it.case for it in unseen], weights)
        assert 2.5 < convolutions_ms / products_ms < 7


def test_intervals_hold_nine_tenths_of_the_errors_that_they_were_set_on(resnet18):
    generator, weights = np.random.default_rng(0), estimates.shipped_weights()
    cases = [
        Case(resnet18, int(size), "fp16", specs_of("A100"))
        for size in generator.integers(1, 200, 400)
    ]
    truths_ms = latencies_ms(cases) * np.exp(0.5 * generator.standard_normal(len(cases)))
    examples = [
        Example(*it, 200, "made up", str(it[1])) for it in zip(cases, truths_ms, strict=True)
    ]
    calibrated = weights | fitting.calibrate([(weights, examples)])
    calibrated["greatest_novelty"] = weights["greatest_novelty"]
    low, _, high = estimates.estimate(cases, calibrated).forecast.interval("latency_ms")
    assert pd.Series(truths_ms).between(low, high).mean() == pytest.approx(0.9, abs=0.02)
