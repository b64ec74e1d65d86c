"""Confirming engines of any speed: the runner's own steps, on a GPU in simulated time."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from testbed.power_sensor import BUSY_W, SimulatedGpu
from testbed.scripted import station
from trtfleet.actors import DeviceRunner, confirm_limit
from trtfleet.actors.doctor.small_models import linear_classifier, trial_request
from trtfleet.actors.trial import Trial
from trtfleet.actors.worker import server
from trtfleet.actors.worker.measuring import measure_window, median_interval
from trtfleet.engines.tensorrt_engine import _PROFILED_RUNS
from trtfleet.records.batching import INSTANCE_COUNTS
from trtfleet.records.targets import Targets
from trtfleet.records.trial import MeasurementSettings

SAMPLES = 800


class SimulatedWorker:
    is_running, logged = True, ""

    def __init__(self, gpu):
        self.gpu = gpu

    def call(self, method, key, *arguments, **_):
        gpu = self.gpu
        if method == "measure":
            return measure_window(gpu, gpu, *arguments)
        if method == "batch_times_ms":
            engine = SimpleNamespace(launch=gpu.enqueue, is_done=lambda: not gpu.synchronize())
            return {it: server._round_ms([engine] * it, arguments[1]) for it in INSTANCE_COUNTS}
        runs = {"layers": _PROFILED_RUNS, "open_server": max(INSTANCE_COUNTS), "feed": 1}
        runs["evaluate"] = 1 + SAMPLES // 8
        for _ in range(runs.get(method, 0)):
            gpu.enqueue()
        gpu.synchronize()
        return []


@pytest.fixture(scope="module")
def request_of_a_model(tmp_path_factory):
    workload = linear_classifier(tmp_path_factory.mktemp("model"))
    runner = SimpleNamespace(describe=station)
    return trial_request(runner, workload)


@pytest.fixture
def confirm(monkeypatch, request_of_a_model):
    """Gives the row, the seconds that the GPU was held, and how often it ran."""
    monkeypatch.setattr(Trial, "build", lambda *_: None)
    monkeypatch.setattr(Trial, "evaluate", lambda it: it._call("evaluate"))
    monkeypatch.setattr(confirm_limit, "sample_count", lambda _: SAMPLES)

    def confirm(run_s, targets=None, **settings):
        gpu, card = SimulatedGpu(monkeypatch, run_s, sample_s=0.02), station()
        monkeypatch.setattr(server, "time", gpu)
        request = replace(
            request_of_a_model,
            measurement=MeasurementSettings(**settings),
            targets=targets or Targets(),
            config=replace(request_of_a_model.config, batch_size=8),
            first_row={"latency_ms": 1000 * run_s, "accuracy": 0.7, "accuracy_inherited": True},
        )
        runtime, began_s = replace(card.runtimes[0], max_instances=4), gpu.now_s
        trial = Trial(request, SimulatedWorker(gpu), card.device, runtime, lambda _: None)
        runner = DeviceRunner([], use_gpu=True)
        runner._waiting = None
        runner._confirm_steps([trial])
        trial.profile_layers()
        return trial.succeed(1).columns, gpu.now_s - began_s, len(gpu.starts_s)

    return confirm


@pytest.mark.parametrize(
    "run_s", [0.027, 0.03, 0.059, 0.139, 0.141, 0.245, 0.26, 0.33, 2.9, 4.6, 9.0, 16.0]
)
def test_confirming_takes_under_45_seconds_or_three_runs(confirm, run_s):
    row, held_s, runs = confirm(run_s)

    assert held_s < 45 or runs == 1 + 3  # One puts the samples in place.
    kept = {name: row.get(name) for name in ("accuracy", "accuracy_inherited")}
    assert (kept == {"accuracy": 0.7, "accuracy_inherited": True}) == (run_s > 0.14)
    assert row["run_count"] >= 3
    assert row["latency_ms"] == pytest.approx(1000 * run_s, rel=0.001)
    assert row["energy_mj_per_sample"] * row["batch_size"] == pytest.approx(
        1000 * BUSY_W * run_s, rel=0.05
    )
    assert (row["latency_p99_ms"] is None) == (row["run_count"] < 100)
    assert (row["latency_p90_ms"] is None) == (row["run_count"] < 10)


def test_a_quick_engine_gets_all_its_runs_and_every_step(confirm):
    row, _, _ = confirm(0.005)
    assert row["run_count"] >= 1000
    assert row["latency_p99_ms"] and row["latency_with_copies_ms"]
    assert row["throughput_4_instances_per_s"]


def test_what_a_campaign_asks_for_goes_before_the_default_limit(confirm):
    assert confirm(0.02, confirm_runs=2000)[0]["run_count"] >= 2000
    assert confirm(1.0, confirm_time_s=45)[0]["run_count"] >= 45
    assert confirm(0.4, Targets(max_p99_ms=900))[0]["latency_p99_ms"]
    assert confirm(0.05, confirm_limit_s=5)[1] < 5


@pytest.mark.parametrize("count", [3, 5, 6, 9])
def test_the_interval_of_a_few_runs_still_covers_the_true_median(count):
    random = np.random.default_rng(0)
    intervals = [median_interval(list(random.lognormal(0, 0.1, count))) for _ in range(600)]
    assert 0.93 <= np.mean([low <= 1 <= high for _, low, high in intervals]) < 1
