"""Keeps an engine's runs from falling into step with the power sensor.

Power rises and falls within a run, and the sensor only samples it. At some periods it meets the
same layers each time, and a whole window is steadily wrong. A pause of part of a run makes it meet
others, so the error shows as disagreement between the counter's steps, and averages out.
"""

from __future__ import annotations

import time

from trtfleet.actors.worker.meter import PowerLog
from trtfleet.engines.interface import RunTimes

# Shares of a run, after the counter's first steps. Equal ones would only make another period, which
# could be in step in its turn. In simulation these hid the fewest errors in a window of five steps.
_FIRST_SHIFTS = (0.2, 0.4, 0.5, 0.0)
# While steps disagree, shifts go on. Multiples of this share are as unlike as shares can be.
_GOLDEN_SHARE = 0.618
# Longer runs are shifted as if they took this, so that the first pauses stay under 1% of a window.
_LONGEST_SHIFT_S = 0.004
_LONGEST_SHIFTED_RUN_S = 0.02


class PhaseShifts:
    def __init__(self) -> None:
        self.pauses: list[tuple[float, float]] = []  # When, and for how many seconds.
        self._step = 0

    def pause_if_due(self, runs: RunTimes, run_s: float, log: PowerLog) -> list[float]:
        """At most once for each step of the counter. Gives the times of the runs meanwhile."""
        if log.step_count == self._step or run_s > _LONGEST_SHIFTED_RUN_S:
            return []
        self._step = step = log.step_count
        if step <= len(_FIRST_SHIFTS):
            share = _FIRST_SHIFTS[step - 1]
        else:
            share = (step - len(_FIRST_SHIFTS)) * _GOLDEN_SHARE % 1 if log.is_unsettled() else 0.0
        if not share:
            return []
        pause_s = share * min(run_s, _LONGEST_SHIFT_S)
        self.pauses.append((time.perf_counter(), pause_s))
        # The run after a pause also waits for its own launch, so its time is not the device's.
        return runs.send(pause_s) + next(runs)[1:]
