"""How the time for confirming one engine is shared among its steps."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Literal

from trtfleet.actors.figures import runs_to_support
from trtfleet.actors.trial import Trial
from trtfleet.actors.worker.measuring import WindowPlan
from trtfleet.records.samples import sample_count
from trtfleet.records.trial import MeasurementSettings, TrialRequest

_DEFAULT_S_PER_RUN = 0.04
_ROUNDS_SHARE, _OTHER_STEP_SHARE = 0.7, 0.1
# The fewest runs with which each further step can do, its warm-up included.
_RUNS = {"copies": 12, "instances": 67, "layers": 15}


def bounded(plan: WindowPlan, request: TrialRequest, rounds: int) -> WindowPlan:
    """The plan of one round. A target on p99 gets the runs that it needs, whatever they take."""
    needs_p99 = request.targets.max_p99_ms is not None or request.targets.rank_by == "p99"
    scoring_s = _slow_scoring_s(request) if allows_scoring(request) else 0.0
    return replace(
        plan,
        runs_limit_s=(_ROUNDS_SHARE * _limit_s(request.measurement) - scoring_s) / rounds,
        fewest_runs=math.ceil(runs_to_support(99) / rounds) if needs_p99 else 1,
    )


def allows(step: Literal["copies", "instances", "layers"], trial: Trial) -> bool:
    """Whether an engine that has been timed is fast enough for a further step."""
    return _RUNS[step] * trial.run_s() <= _OTHER_STEP_SHARE * _limit_s(trial.request.measurement)


def allows_scoring(request: TrialRequest) -> bool:
    """Whether the engine is scored again. A slow one may spend half its rounds' time on that."""
    return _slow_scoring_s(request) <= _ROUNDS_SHARE * _limit_s(request.measurement) / 2


def _slow_scoring_s(request: TrialRequest) -> float:
    """0 for an engine that is not known to be too slow for all its runs, however many samples."""
    settings, row = request.measurement, request.first_row
    run_s = ((row and row.get("latency_ms")) or 0) / 1000
    if run_s * settings.confirm_runs <= _ROUNDS_SHARE * _limit_s(settings):
        return 0.0
    return run_s * math.ceil(sample_count(request.workload.evaluation) / request.config.batch_size)


def _limit_s(settings: MeasurementSettings) -> float:
    return settings.confirm_limit_s or _DEFAULT_S_PER_RUN * settings.confirm_runs
