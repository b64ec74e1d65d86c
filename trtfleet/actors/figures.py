"""From windows of timed runs to a row's figures."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence

import numpy as np

from trtfleet.actors.worker.measuring import Window, median_interval
from trtfleet.records.columns import Row


def runs_to_support(percent: int) -> int:
    """The fewest runs of which one can be expected past a percentile."""
    return math.ceil(100 / (100 - percent))


def speed_columns(windows: Sequence[Window], batch_size: int) -> Row:
    times_ms = [time_ms for window in windows for time_ms in window.times_ms]
    median, low, high = median_interval(times_ms)

    def percentile(percent: int) -> float | None:
        if any(it.is_cut_short for it in windows) and len(times_ms) < runs_to_support(percent):
            return None
        # "higher" never reports a tail that is better than what was seen.
        return float(np.percentile(times_ms, percent, method="higher"))

    return {
        "latency_ms": median,
        "latency_low_ms": low,
        "latency_high_ms": high,
        "latency_p90_ms": percentile(90),
        "latency_p99_ms": percentile(99),
        "throughput_per_s": batch_size * 1000 / median,
        "run_count": len(times_ms),
    }


def energy_columns(windows: Sequence[Window], batch_size: int) -> Row:
    """Mean power times the time that a sample took, gaps between runs included."""
    metered = [(window, window.power) for window in windows if window.power]
    if not metered:
        return {}
    energy_j = sum(power.mean_w * window.duration_s for window, power in metered)
    samples = batch_size * sum(len(it.times_ms) + len(it.pauses) for it, _ in metered)
    errors_j = [
        power.error_share * power.mean_w * window.duration_s
        for window, power in metered
        if power.error_share is not None
    ]
    error_share = math.hypot(*errors_j) / energy_j if len(errors_j) == len(metered) else None
    return {
        "energy_mj_per_sample": 1000 * energy_j / samples,
        "energy_error_share": error_share,
        "power_w": energy_j / sum(window.duration_s for window, _ in metered),
        "energy_method": ",".join(sorted({power.method for _, power in metered})),
        "energy_window_s": sum(power.window_s for _, power in metered),
    }


def condition_columns(windows: Sequence[Window], own_processes: int) -> Row:
    seen = [window.conditions for window in windows]
    sm_clocks = [mhz for conditions in seen for mhz in conditions.sm_clocks_mhz]
    memory_clocks = [mhz for conditions in seen for mhz in conditions.memory_clocks_mhz]
    temperatures = [degrees for conditions in seen for degrees in conditions.temperatures_c]
    reasons = [reading for conditions in seen for reading in conditions.throttle_reasons]
    counts = [count for conditions in seen for count in conditions.process_counts]
    return {
        "sm_clock_mhz": float(statistics.median(sm_clocks)) if sm_clocks else None,
        "memory_clock_mhz": float(statistics.median(memory_clocks)) if memory_clocks else None,
        "temperature_c": float(max(temperatures)) if temperatures else None,
        "throttle_reasons": ",".join(sorted(set().union(*reasons))) if reasons else None,
        "gpu_shared": max(counts) > own_processes if counts else None,
    }
