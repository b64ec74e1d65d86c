"""Short windows against the truth, where the power sensor misleads."""

from dataclasses import replace

import numpy as np
import pytest

from testbed.power_sensor import BUSY_W, SimulatedGpu
from trtfleet.actors.figures import energy_columns
from trtfleet.actors.worker import meter
from trtfleet.actors.worker.measuring import WindowPlan, measure_window

PLAN = WindowPlan(warmup_s=0.2, max_time_s=3, median_precision=0.01, energy_window_s=0.6)
IN_STEP_S = 0.005 / 2


def measure(gpu, plan=PLAN):
    """The error of the energy, as a share; and the window."""
    window = measure_window(gpu, gpu, plan)
    energy_j = energy_columns([window], 1)["energy_mj_per_sample"] / 1000
    return energy_j / (BUSY_W * gpu.run_s) - 1, window


def test_runs_in_step_with_the_sensor_are_steadily_wrong_unless_shifted(monkeypatch):
    def worst(plan):
        gpus = (SimulatedGpu(monkeypatch, IN_STEP_S, 0.12, seed=seed) for seed in range(8))
        return max(abs(measure(gpu, plan)[0]) for gpu in gpus)

    assert worst(replace(PLAN, shifts_phase=False)) > 0.10
    assert worst(PLAN) < 0.05


def test_a_slow_beat_makes_the_window_longer(monkeypatch):
    for seed, offset in enumerate(np.linspace(-0.004, 0.004, 8)):
        gpu = SimulatedGpu(monkeypatch, IN_STEP_S * (1 + offset), 0.12, seed=seed)
        error, window = measure(gpu)
        assert abs(error) < 0.05
        assert 1 < window.duration_s < 3.1


@pytest.mark.parametrize("tick_s", [0.1, 0.01])
@pytest.mark.parametrize("run_s", [0.0008, 0.003, 0.012, 0.04])
def test_a_steady_gpu_pays_neither_in_time_nor_in_its_tail(monkeypatch, run_s, tick_s):
    gpu = SimulatedGpu(monkeypatch, run_s, sample_s=0.0002, tick_s=tick_s)
    error, window = measure(gpu)
    assert abs(error) < 0.015
    assert window.duration_s < (0.66 if tick_s == 0.1 else 1.2)  # Fast ticks are timed roughly.
    assert max(window.times_ms) == pytest.approx(1000 * run_s)
    paused_s = sum(seconds for _, seconds in window.pauses)
    run_count = len(window.times_ms) + len(window.pauses)
    assert run_count * run_s + paused_s == pytest.approx(window.duration_s, abs=0.001)


@pytest.mark.parametrize("blind_s", [(1.395, 1.49), (1.305, 1.401), (1.45, 1.72)])
def test_a_tick_that_was_seen_late_does_not_decide_the_power(monkeypatch, blind_s):
    gpu = SimulatedGpu(monkeypatch, 0.003, seed=4)  # Its first tick is at 1.4 s.
    gpu.blind_s = blind_s
    assert abs(measure(gpu)[0]) < 0.03


def test_a_window_that_may_not_go_on_says_how_unsure_it_is(monkeypatch):
    def error_share(ripple):
        gpu = SimulatedGpu(monkeypatch, IN_STEP_S, ripple)
        _, window = measure(gpu, replace(PLAN, max_time_s=0.6))
        assert window.duration_s < 0.65
        return energy_columns([window], 1)["energy_error_share"]

    assert error_share(0.0) < 0.01 < 0.02 < error_share(0.12)


def test_no_run_goes_uncounted_where_an_engine_speeds_up(monkeypatch):
    gpu = SimulatedGpu(monkeypatch, 0.251)
    enqueue = gpu.enqueue

    def speeding_up():
        gpu.run_s = 0.251 if len(gpu.starts_s) < 5 else 0.249
        enqueue()

    gpu.enqueue = speeding_up
    assert abs(measure(gpu)[0]) < 0.02


def test_a_first_run_that_stalls_is_not_taken_for_a_slow_engine(monkeypatch):
    gpu = SimulatedGpu(monkeypatch, 0.003)
    enqueue = gpu.enqueue

    def stalling():
        gpu.run_s = 0.003 if gpu.starts_s else 4.0
        enqueue()

    gpu.enqueue = stalling
    error, window = measure(gpu)
    assert abs(error) < 0.02
    assert max(window.times_ms) == pytest.approx(3)


def test_the_work_between_runs_does_not_grow_with_the_window(monkeypatch):
    """Or the GPU would wait for it, and cool down, late in a soak."""
    sizes = []
    monkeypatch.setattr(meter, "_error_share", lambda ticks: sizes.append(len(ticks)))
    gpu = SimulatedGpu(monkeypatch, 0.015, sample_s=0.025)
    measure(gpu, replace(PLAN, max_time_s=20, median_precision=0.0))
    *meanwhile, at_the_end = sizes
    assert max(meanwhile) < 0.6 * at_the_end
