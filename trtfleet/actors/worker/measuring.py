"""One window of sustained load, from which latency and energy are both taken."""

from __future__ import annotations

import contextlib
import gc
import itertools
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from trtfleet.actors.worker.meter import Conditions, Meter, Power
from trtfleet.actors.worker.phase_shifts import PhaseShifts
from trtfleet.actors.worker.sensors import Sensors
from trtfleet.engines.interface import Engine, RunTimes

BLOCKS = 10
# Student's t, by the count of blocks.
_T_95 = dict(enumerate((12.71, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262), start=2))
# With fewer, the true median lies outside the range of the runs more than once in twenty times.
_RUNS_THAT_BRACKET = 6
# Where time is short, a run this long is its own warm-up: the clocks rise in its first few percent.
_WARM_RUN_S = 3.0
_Z_95 = 1.96
_CHECK_PERIOD_S = 0.1


@dataclass(frozen=True)
class WindowPlan:
    """Stop once the median is known to `median_precision`, or at `max_time_s`."""

    warmup_s: float
    max_time_s: float
    median_precision: float = 0.0
    min_runs: int = BLOCKS  # Before the median may count as known.
    required_runs: int = BLOCKS  # Even past `max_time_s`.
    # Then `fewest_runs` will do in their place, if one more would end later. The warm-up counts.
    runs_limit_s: float = math.inf
    fewest_runs: int = 1
    with_copies: bool = False
    energy_window_s: float | None = None  # None meters nothing.
    shifts_phase: bool = True  # Against the power sensor's; see `PhaseShifts`.


@dataclass(frozen=True)
class Window:
    times_ms: list[float]
    duration_s: float
    power: Power | None = None
    conditions: Conditions = field(default_factory=Conditions)
    # When each pause came, and its seconds. The run after it used energy, but is not in `times_ms`.
    pauses: list[tuple[float, float]] = field(default_factory=list)
    counts: list[tuple[float, float]] = field(default_factory=list)  # Times, and NVML's joules.
    is_cut_short: bool = False  # `runs_limit_s` came before the required runs.


def median_interval(times_ms: list[float]) -> tuple[float, float, float]:
    """The median, and the ends of its 95% interval.

    The interval from order statistics assumes independent runs, and clocks drift. So it is widened
    to the spread of the medians of consecutive blocks, where that is larger. Where runs are too few
    for ten blocks, each is a block.
    """
    times = np.asarray(times_ms)
    ordered, count = np.sort(times), len(times)
    median = float(np.median(ordered))
    rank = max(0, math.floor((count - _Z_95 * math.sqrt(count)) / 2) - 1)
    blocks = min(count, BLOCKS)
    block_medians = [np.median(block) for block in np.array_split(times, blocks)]
    drift = _T_95[blocks] * float(np.std(block_medians, ddof=1)) / math.sqrt(blocks)
    lowest = ordered[0] if count >= _RUNS_THAT_BRACKET else 0.0
    low = max(min(ordered[rank], median - drift), lowest)
    return median, float(low), float(max(ordered[count - 1 - rank], median + drift))


@contextlib.contextmanager
def without_collections() -> Iterator[None]:
    """A garbage collection would starve the GPU's queue, and show in a CPU's times."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def measure_window(engine: Engine, sensors: Sensors | None, plan: WindowPlan) -> Window:
    meter = Meter(sensors, plan.energy_window_s) if sensors and plan.energy_window_s else None
    with (
        without_collections(),
        contextlib.closing(engine.run_times(plan.with_copies)) as runs,
        meter or contextlib.nullcontext(),
    ):
        began_s = started_s = time.perf_counter()
        times_ms = next(runs)
        # With a warm-up, the first run that counts is the third.
        if times_ms[0] < 1000 * max(_WARM_RUN_S, plan.warmup_s, plan.runs_limit_s / 3):
            # The first chunk may have paid for lazy set-up, so the warm-up begins after it.
            warm_at_s = time.perf_counter() + plan.warmup_s
            while time.perf_counter() < warm_at_s:
                next(runs)
            if meter:
                meter.restart()
            started_s = time.perf_counter()
            times_ms = next(runs)
        window = _collect(runs, plan, meter, times_ms, started_s, began_s + plan.runs_limit_s)
    if meter is None:
        return window
    log = meter.log
    return replace(window, power=log.power(), conditions=meter.conditions, counts=log.counts)


def _collect(
    runs: RunTimes,
    plan: WindowPlan,
    meter: Meter | None,
    first_chunk: list[float],
    started_s: float,
    limit_at_s: float,
) -> Window:
    # The clock starts and stops as a chunk ends, so that exactly the counted runs lie between.
    check_at_s = started_s + _CHECK_PERIOD_S
    times_ms: list[float] = []
    shifts = PhaseShifts()
    for chunk in itertools.chain([first_chunk], runs):
        times_ms += chunk
        run_s = times_ms[-1] / 1000
        if meter and plan.shifts_phase:
            times_ms += shifts.pause_if_due(runs, run_s, meter.log)
        now_s = time.perf_counter()
        required_runs = plan.required_runs if now_s + run_s <= limit_at_s else plan.fewest_runs
        if len(times_ms) < required_runs or (meter and not meter.log.is_complete(now_s)):
            continue
        if now_s - started_s >= plan.max_time_s:
            break
        if meter and meter.log.is_unsettled():
            continue
        if plan.median_precision and len(times_ms) >= plan.min_runs and now_s >= check_at_s:
            median, low, high = median_interval(times_ms)
            if max(median - low, high - median) <= plan.median_precision * median:
                break
            check_at_s = time.perf_counter() + _CHECK_PERIOD_S
    is_cut_short = len(times_ms) < plan.required_runs
    return Window(times_ms, now_s - started_s, pauses=shifts.pauses, is_cut_short=is_cut_short)
