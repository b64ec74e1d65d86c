"""How the time for confirming one engine is shared among its steps."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Literal

from trtfleet.actors.figures import runs_to_support
from trtfleet.actors.trial import Trial
from trtfleet.actors.worker.measuring import WindowPlan
from trtfleet.records.trial import MeasurementSettings, TrialRequest

_DEFAULT_S_PER_RUN = 0.04
_ROUNDS_SHARE, _OTHER_STEP_SHARE = 0.7, 0.1
# The fewest runs with which each further step can do, its warm-up included.
_RUNS = {"copies": 12, "instances": 67, "layers": 15}


def bounded(plan: WindowPlan, request: TrialRequest, rounds: int) -> WindowPlan:
    """The plan of one round. A target on p99 gets the runs that it needs, whatever they take."""
    needs_p99 = request.targets.max_p99_ms is not None or request.targets.rank_by == "p99"
    return replace(
        plan,
        runs_limit_s=_ROUNDS_SHARE * _limit_s(request.measurement) / rounds,
        fewest_runs=math.ceil(runs_to_support(99) / rounds) if needs_p99 else 1,
    )


def allows(step: Literal["copies", "instances", "layers"], trial: Trial) -> bool:
    """Whether an engine that has been timed is fast enough for a further step."""
    return _RUNS[step] * trial.run_s() <= _OTHER_STEP_SHARE * _limit_s(trial.request.measurement)


def _limit_s(settings: MeasurementSettings) -> float:
    return settings.confirm_limit_s or _DEFAULT_S_PER_RUN * settings.confirm_runs
