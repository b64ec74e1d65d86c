"""Watches a GPU's power, clocks and temperature from a thread while it is under load."""

from __future__ import annotations

import math
import statistics
import threading
import time
from dataclasses import dataclass, field
from types import TracebackType
from typing import NamedTuple

import numpy as np

from trtfleet.actors.worker.sensors import Sensors

_POLL_S = 0.002
_CONDITIONS_PERIOD_S = 0.25
# How long a counter may stand still, and how far the averaged power reading lags.
_PATIENCE_S = 1.0
# Some laptops report many times the power that they can draw.
_PLAUSIBLE_SHARE_OF_LIMIT = 1.5
# A tick's time is known to a few milliseconds, so faster counters' ticks are taken together.
_SHORTEST_STEP_S = 0.08
_FEWEST_STEPS = 4
# Disagreement has averaged out by then, and judging ever more steps would keep the GPU waiting.
_MOST_STEPS_JUDGED = 100
# The standard error at which a window may end: under a third of the 5% that counts as noise.
_SETTLED_ERROR_SHARE = 0.016


@dataclass(frozen=True)
class Power:
    mean_w: float
    window_s: float
    method: str
    error_share: float | None = None  # The mean's standard error, from the counter's steps.


@dataclass
class Conditions:
    """Readings taken under load; a list is empty where the GPU refuses that reading."""

    sm_clocks_mhz: list[float] = field(default_factory=list)
    memory_clocks_mhz: list[float] = field(default_factory=list)
    temperatures_c: list[float] = field(default_factory=list)
    throttle_reasons: list[set[str]] = field(default_factory=list)
    process_counts: list[int] = field(default_factory=list)


class _Tick(NamedTuple):
    time_s: float
    energy_j: float
    doubt_s: float  # The standard deviation of its time, which lies between two readings.


class PowerLog:
    """Readings with their times, and the mean power that they show."""

    def __init__(self, started_s: float, window_s: float, limit_w: float | None) -> None:
        self._started_s, self._window_s, self._limit_w = started_s, window_s, limit_w
        self.counts: list[tuple[float, float]] = []  # Every reading of the counter.
        self._ticks: list[_Tick] = []
        self._watts: list[tuple[float, float]] = []
        self._has_watts = False

    def add_count(self, time_s: float, energy_j: float) -> None:
        """Only the moments at which the counter moves are known exactly, so only they count."""
        if self.counts and energy_j != self.counts[-1][1]:
            gap_s = time_s - self.counts[-1][0]
            tick = _Tick(time_s - gap_s / 2, energy_j, gap_s / math.sqrt(12))
            if not self._ticks or tick.time_s - self._ticks[-1].time_s >= _SHORTEST_STEP_S:
                self._ticks.append(tick)
        self.counts.append((time_s, energy_j))

    def add_watts(self, time_s: float, power_w: float, lags: bool) -> None:
        self._has_watts = True
        if not lags or time_s >= self._started_s + _PATIENCE_S:
            self._watts.append((time_s, power_w))

    @property
    def step_count(self) -> int:
        return max(0, len(self._ticks) - 1)

    @property
    def counter_works(self) -> bool:
        return self.step_count > 0

    def is_complete(self, time_s: float) -> bool:
        """Whether more time under load would add nothing that was asked for."""
        elapsed_s = time_s - self._started_s
        if self.counter_works or (not self.counts and not self._has_watts):
            return elapsed_s >= self._window_s
        return elapsed_s >= self._window_s + _PATIENCE_S

    def is_unsettled(self) -> bool:
        """Whether the counter's steps disagree, so that more of them would change the mean."""
        power = self._counter_power() if self.step_count < _MOST_STEPS_JUDGED else None
        if power is None or power.error_share is None:
            return False
        # Like Student's t, this asks more of few steps, which may agree by chance.
        return power.error_share > _SETTLED_ERROR_SHARE * (1 - 2 / self.step_count)

    def power(self) -> Power | None:
        candidates = [power] if (power := self._counter_power()) else []
        if len({watts for _, watts in self._watts}) > 1:  # One unchanging value is a stuck sensor.
            span_s = self._watts[-1][0] - self._watts[0][0]
            candidates.append(Power(statistics.fmean(w for _, w in self._watts), span_s, "power"))
        highest_w = (self._limit_w or float("inf")) * _PLAUSIBLE_SHARE_OF_LIMIT
        return next((power for power in candidates if 0 < power.mean_w <= highest_w), None)

    def _counter_power(self) -> Power | None:
        ticks = self._ticks.copy()  # Another thread adds to them.
        if len(ticks) < 2 or ticks[-1].energy_j <= ticks[0].energy_j:
            return None
        span_s = ticks[-1].time_s - ticks[0].time_s
        mean_w = (ticks[-1].energy_j - ticks[0].energy_j) / span_s
        return Power(mean_w, span_s, "counter", _error_share(ticks))


def _error_share(ticks: list[_Tick]) -> float | None:
    """The standard error of the mean power, from how far the counter's steps disagree."""
    if len(ticks) <= _FEWEST_STEPS:
        return None
    times_s, energies_j, doubts_s = np.array(ticks).T
    steps_s, steps_j = np.diff(times_s), np.diff(energies_j)
    time_shares, energy_shares = steps_s / steps_s.sum(), steps_j / steps_j.sum()
    root_count = math.sqrt(len(steps_s))
    as_timed = root_count * np.std(energy_shares - time_shares, ddof=1)
    # Where ticks are regular, the jitter of our polling matters only at the first and the last.
    at_the_ends = math.hypot(doubts_s[0], doubts_s[-1]) / steps_s.sum()
    as_regular = math.hypot(root_count * np.std(energy_shares, ddof=1), at_the_ends)
    return min(float(as_timed), as_regular)


class Meter:
    """A context manager: reads the sensors from entry to exit."""

    def __init__(self, sensors: Sensors, window_s: float) -> None:
        self._sensors = sensors
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._window_s, self._limit_w = window_s, sensors.power_limit_w()
        self.restart()

    def restart(self) -> None:
        """Forget what was read so far."""
        self.log = PowerLog(time.perf_counter(), self._window_s, self._limit_w)
        self.conditions = Conditions()
        self._conditions_due_s = 0.0

    def __enter__(self) -> Meter:
        self._thread.start()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._stop.set()
        self._thread.join()

    def _watch(self) -> None:
        while not self._stop.wait(_POLL_S):
            self.read()

    def read(self) -> None:
        self._read_power()
        if time.perf_counter() >= self._conditions_due_s:
            self._conditions_due_s = time.perf_counter() + _CONDITIONS_PERIOD_S
            self._read_conditions()

    def _read_power(self) -> None:
        log, before_s = self.log, time.perf_counter()
        energy_j = self._sensors.energy_j()
        time_s = (before_s + time.perf_counter()) / 2  # One read takes milliseconds.
        if energy_j is not None:
            log.add_count(time_s, energy_j)
        if log.counter_works:
            return
        if (power_w := self._sensors.instant_power_w()) is not None:
            log.add_watts(time_s, power_w, lags=False)
        elif (power_w := self._sensors.lagging_power_w()) is not None:
            log.add_watts(time_s, power_w, lags=True)

    def _read_conditions(self) -> None:
        sensors, conditions = self._sensors, self.conditions
        for readings, value in (
            (conditions.sm_clocks_mhz, sensors.sm_clock_mhz()),
            (conditions.memory_clocks_mhz, sensors.memory_clock_mhz()),
            (conditions.temperatures_c, sensors.temperature_c()),
        ):
            if value is not None:
                readings.append(value)
        if (reasons := sensors.throttle_reasons()) is not None:
            conditions.throttle_reasons.append(reasons)
        if (count := sensors.process_count()) is not None:
            conditions.process_counts.append(count)
