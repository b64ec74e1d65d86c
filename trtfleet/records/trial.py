"""What the driver asks of a device, and what comes back."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from datetime import datetime, timezone
from pathlib import Path
from typing import cast

from pydantic import Field

from trtfleet import __version__
from trtfleet.records.batching import LoadTest
from trtfleet.records.columns import Row
from trtfleet.records.config import Config
from trtfleet.records.layers import Layer
from trtfleet.records.runtimes import RuntimeInfo
from trtfleet.records.settings import Settings
from trtfleet.records.targets import Targets
from trtfleet.records.tolerances import Tolerances
from trtfleet.records.workload import RewrittenGraph, Workload

ENGINE_FILE = "engine.plan"
# The last line of a failed row's `error`, with the log's name in the store.
LOG_NOTE = "\nThe builder's log is {} in the campaign's folder."


def split_log_note(error: str) -> tuple[str, str | None]:
    """A row's error without its `LOG_NOTE`, and the name of the log."""
    before, after = LOG_NOTE.split("{}")
    cause, found, name = error.rpartition(before)
    return (cause, name.removesuffix(after)) if found else (error, None)


class MeasurementSettings(Settings):
    """The `[measurement]` table; docs/measurement.md gives the method."""

    warmup_s: float = Field(
        default=0.2, ge=0, description="How long an engine runs before it is timed."
    )
    max_time_s: float = Field(
        default=3.0,
        gt=0,
        description="Timing stops after this long, even if the median is not yet precise.",
    )
    min_runs: int = Field(
        default=50,
        ge=10,
        description="The fewest runs after which the median may count as precise.",
    )
    median_precision: float = Field(
        default=0.01,
        gt=0,
        lt=1,
        description="Timing stops when the median's 95% interval lies within this share of it.",
    )
    include_copies: bool = Field(
        default=False, description="Count the copies between host and device in `latency_ms`."
    )
    energy_window_s: float = Field(
        default=0.6,
        gt=0,
        description="How long energy is metered. Raise it where small differences in energy "
        "decide.",
    )
    inherit_accuracy: bool = Field(
        default=True,
        description="Let an engine take its accuracy from an earlier one of the same recipe, if "
        "their outputs are alike on 64 samples.",
    )
    stop_hopeless_evaluations: bool = Field(
        default=True,
        description="End an evaluation early once a sample of the set has surely missed the "
        "accuracy target.",
    )
    parallel_builds: int | None = Field(
        default=None,
        ge=1,
        description="How many TensorRT-RTX engines each card builds ahead at once; 1 turns that "
        "off. By default it follows the cores and the memory.",
    )
    build_timeout_s: float = Field(
        default=1800.0,
        gt=0,
        description="A build that takes longer is killed, and its row is `timeout`.",
    )
    run_timeout_s: float = Field(
        default=1800.0,
        gt=0,
        description="The same limit for each later step, such as evaluating or timing.",
    )
    confirm_runs: int = Field(
        default=1000,
        ge=1000,
        description="The runs for which a winner is timed again, time allowing.",
    )
    confirm_time_s: float = Field(
        default=3.0, gt=0, description="The least time for which a winner is timed again."
    )
    confirm_limit_s: float | None = Field(
        default=None,
        gt=0,
        description="The most time for confirming one winner, which then has fewer than "
        "`confirm_runs` runs, but at least three. By default 40 s for every 1,000 of those.",
    )
    soak_s: float = Field(
        default=0.0,
        ge=0,
        description="Further continuous load for each winner. `soak_latency_ms` is the median of "
        "its last tenth, and shows whether the card throttles.",
    )
    profile_time_s: float = Field(
        default=0.1,
        gt=0,
        description="How long each optimisation profile is timed, for each number of instances.",
    )
    load_test_s: float = Field(
        default=2.0,
        gt=0,
        description="The length of one load test under `[serving]`. At a low rate it lasts up to "
        "ten times as long.",
    )


@dataclass(frozen=True)
class TrialRequest:
    """Build one configuration, check it, time it and meter it."""

    config: Config
    workload: Workload
    graph: RewrittenGraph
    measurement: MeasurementSettings = field(default_factory=MeasurementSettings)
    tolerances: Tolerances = field(default_factory=Tolerances)
    engine: Path | None = None  # A folder with ENGINE_FILE to measure in place of a new build.
    targets: Targets = field(default_factory=Targets)  # Only to see when accuracy is hopeless.
    load_test: LoadTest | None = None  # For a confirmation under `[serving]`.
    first_row: Row | None = None  # For a confirmation, what the search found of this very `engine`.

    def relocated(self, move: Callable[[Path], Path]) -> TrialRequest:
        """The same request on another machine; `move` is called for each folder that it reads."""
        workload = self.workload
        needs_calibration = self.config.recipe.calibrator == "tensorrt"
        workload = replace(
            workload,
            evaluation=move(workload.evaluation),
            calibration=(
                move(workload.calibration) if needs_calibration and workload.calibration else None
            ),
            torch_module=move(workload.torch_module) if workload.torch_module else None,
        )
        return replace(
            self,
            workload=workload,
            graph=replace(self.graph, folder=move(self.graph.folder)),
            engine=move(self.engine) if self.engine else None,
        )


def planned_columns(config: Config, workload: Workload, runtime: RuntimeInfo) -> Row:
    """What is known of a trial's row as it starts, but for its device."""
    return {
        **config.columns(),
        **cast(Row, workload.features),
        "started_at": datetime.now(timezone.utc),
        "model_hash": workload.model_hash,
        "data_hash": workload.data_hash,
        "input_shapes": json.dumps(workload.input_shapes(config.batch_size)),
        "backend": runtime.backend,
        "runtime_version": runtime.version,
        "trtfleet_version": __version__,
    }


@dataclass(frozen=True)
class TrialResult:
    """A measurement or a typed failure."""

    # Every column of the row but campaign, trial_id, purpose, origin and schema_version.
    columns: Row
    layers: tuple[Layer, ...] = ()
    # A folder with ENGINE_FILE on the device's machine, which the receiver deletes when done.
    # None after a failure, and for runtimes that serialize no engine.
    engine: Path | None = None
    # How long building held the card. It differs from `build_s` where the engine was built ahead,
    # or served several trials.
    card_build_s: float | None = None
    log: str | None = None  # What the runtime logged, of a failure or an existing engine.
