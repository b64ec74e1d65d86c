"""The steps of one trial, each carried out by the worker, and the row that they add up to."""

from __future__ import annotations

import contextlib
import logging
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, cast

from trtfleet.actors.builds import (
    KERNELS_FILE,
    WaitingEngines,
    build_key,
    build_request,
    describe_build,
    log_label,
)
from trtfleet.actors.figures import condition_columns, energy_columns, speed_columns
from trtfleet.actors.inheritance import SPOT_CHECK_SAMPLES, Evaluations, bears_out
from trtfleet.actors.serving import ServingSteps
from trtfleet.actors.supervisor import Worker
from trtfleet.actors.worker.measuring import Window, WindowPlan
from trtfleet.actors.worker.outputs import read_outputs
from trtfleet.engines.inspection import summarize
from trtfleet.records.batching import Profile
from trtfleet.records.columns import Row
from trtfleet.records.devices import Device
from trtfleet.records.errors import MachineError, TrialError, TrtfleetError
from trtfleet.records.faults import machine_faults
from trtfleet.records.layers import Layer
from trtfleet.records.runtimes import RuntimeInfo, why_unsupported
from trtfleet.records.tolerances import tolerance_key
from trtfleet.records.trial import ENGINE_FILE, TrialRequest, TrialResult, planned_columns
from trtfleet.workloads import Score, score
from trtfleet.workloads.scoring.evaluation import at_full_length
from trtfleet.workloads.scoring.first_look import first_look_rows, is_hopeless
from trtfleet.workloads.scoring.metrics import check_scorable
from trtfleet.workloads.scoring.verdict import QUALITY_COLUMNS

logger = logging.getLogger(__name__)
# A soak is judged by its end, when the GPU is hottest.
_SOAK_TAIL_SHARE = 0.1
_Stage = Literal["build_s", "evaluate_s", "measure_s"]
# A first look at these would only add to their cost.
_SELDOM_HOPELESS = ("fp32", "tf32", "fp16", "bf16", "uncalibrated")


class Trial:
    """One engine on its way to a row. Its steps are taken within `attempt`."""

    def __init__(
        self,
        request: TrialRequest,
        worker: Worker,
        device: Device,
        runtime: RuntimeInfo,
        on_stage: Callable[[str], None],
    ) -> None:
        self.request, self.worker, self._on_stage = request, worker, on_stage
        self._device, self._runtime = device, runtime
        self.error: TrialError | None = None
        self.wants_layers = True
        self._folder = Path(tempfile.mkdtemp(prefix="trtfleet-engine-"))
        self._windows: list[Window] = []
        self._soak_windows: list[Window] = []
        self._layers: list[Layer] = []
        self._logged: list[str] = []
        self._card_build_s: float | None = None
        self._columns = planned_columns(request.config, request.workload, runtime)
        self._columns |= {**device.columns(), "calibrated": request.graph.calibrated}

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        """Note a `TrialError` on its way out as this trial's, unless the machine caused it."""
        try:
            with machine_faults():
                yield
        except TrialError as error:
            self.error = error
            raise

    def build(self, waiting: WaitingEngines) -> None:
        """Build the engine, or load it if it is among those `waiting`; a new one joins them."""
        request = self.request
        if reason := why_unsupported(request.config.recipe, self._runtime, self._device):
            raise TrialError("unsupported", reason)
        check_scorable(request.workload)
        order = build_request(request, self._folder)
        try:
            self.worker.start()
        except TrtfleetError as error:
            # It started before, and has not seen this configuration yet.
            raise MachineError(str(error)) from None
        engine_file, kernels_file = self._folder / ENGINE_FILE, self._folder / KERNELS_FILE
        key = build_key(request, self.worker.spec, self._runtime)
        timeout_s = request.measurement.build_timeout_s
        with self._stage("building", "build_s"):
            earlier = waiting.fetch(key, self._folder)
            if request.engine and not earlier:
                shutil.copyfile(request.engine / ENGINE_FILE, engine_file)
            if kernels_file.exists():
                order = replace(order, kernels_file=str(kernels_file))
            self._columns |= self._logged_call("build", order, timeout_s=timeout_s)
        kernels_file.unlink(missing_ok=True)
        if earlier:
            self._card_build_s = self._columns["build_s"]
            self._columns |= earlier
        elif built := describe_build(self._folder, self._columns):
            self._columns |= built
            if not request.engine:
                waiting.keep(key, self._folder, built)
        if request.engine:
            self._columns["build_s"] = self._card_build_s = None  # Loading is not building.

    def evaluate(self, evaluations: Evaluations | None = None) -> None:
        """Run the whole evaluation set at this batch size, against the FP32 reference.

        With `evaluations`, less may do: a spot check that agrees with this recipe's earlier one, or
        a sample that shows the accuracy targets to be out of reach.
        """
        if evaluations and (donor := evaluations.donor_for(self.request)):
            check = self._score(SPOT_CHECK_SAMPLES)
            output_error = check.columns["output_error"]
            if not check.problem and bears_out(donor, output_error):
                inherited = donor["accuracy"] is not None or None
                self._columns |= donor | {
                    "output_error": output_error,
                    "accuracy_inherited": inherited,
                }
                return
        result = (evaluations and self._hopeless_score()) or self._score()
        self._columns |= result.columns
        if result.columns["accuracy"] is not None:
            self._columns["accuracy_inherited"] = False
        if result.problem:
            if evaluations:
                evaluations.distrust(self.request)
            raise TrialError("wrong_output", result.problem)
        if evaluations:
            evaluations.remember(self.request, result.columns)

    def keep_first_score(self) -> None:
        """In place of `evaluate`. It still loads samples, since a run on zeros draws less power."""
        first: Any = self.request.first_row
        kept = {name: first.get(name) for name in (*QUALITY_COLUMNS, "accuracy_inherited")}
        self._columns |= cast(Row, kept)
        with self._stage("evaluating", "evaluate_s"):
            self._call("feed", str(self.request.workload.evaluation))

    def measure(self, plan: WindowPlan) -> None:
        """Add a window to those from which latency and energy come."""
        self._windows.append(self._window("measuring", plan))

    def run_s(self) -> float:
        """How long a run took in the latest window."""
        return statistics.median(self._windows[-1].times_ms) / 1000

    def measure_copies(self, plan: WindowPlan) -> None:
        if self._device.is_gpu and not self.request.measurement.include_copies:
            times_ms = self._window(None, plan).times_ms
            self._columns["latency_with_copies_ms"] = statistics.median(times_ms)

    def serve(self) -> None:
        """Time each profile of an engine that is built to serve; test it under load if asked."""
        if self.request.config.batch_sizes:
            self._columns |= self._serving_steps().time_profiles()
        if self.request.load_test:
            self._columns |= self._serving_steps().test_under_load(self.request.load_test)

    def time_instances(self) -> None:
        """For any other engine. Its measurement stands without this, so it fails no trial."""
        is_wanted = self._runtime.max_instances > 1 and not self.request.config.batch_sizes
        if self.request.config.baseline or not (is_wanted and self.worker.is_running):
            return
        try:
            with machine_faults():
                self._columns |= self._serving_steps().time_profiles()
        except TrialError as error:
            logger.warning("%s was not timed as a server: %s", self._columns["config_id"], error)

    def soak(self, plan: WindowPlan) -> None:
        self._soak_windows = [self._window("soaking", plan)]
        times_ms = self._soak_windows[0].times_ms
        tail = times_ms[int(len(times_ms) * (1 - _SOAK_TAIL_SHARE)) :]
        self._columns["soak_latency_ms"] = statistics.median(tail)

    def profile_layers(self) -> None:
        """The measurement stands without a profile, so this step fails no trial."""
        if not (self.wants_layers and self.worker.is_running):
            return
        self._on_stage("profiling")
        try:
            with machine_faults():
                self._layers = self._call("layers")
        except TrialError as error:
            logger.warning("%s has no layer profile: %s", self._columns["config_id"], error)
        if self._layers:
            self._columns |= summarize(self._layers)

    def succeed(self, own_processes: int) -> TrialResult:
        batch_size = self.request.config.batch_size
        columns: Row = {
            **self._columns,
            **speed_columns(self._windows, batch_size),
            **energy_columns(self._windows, batch_size),
            **condition_columns(self._windows + self._soak_windows, own_processes),
            "status": "ok",
            "transfer_mode": "copies" if self.request.measurement.include_copies else "device",
        }
        if self.request.measurement.include_copies or not self._device.is_gpu:
            columns["latency_with_copies_ms"] = columns["latency_ms"]
        if (self._folder / ENGINE_FILE).exists():
            log = "".join(self._logged) if self.request.config.baseline else None
            return TrialResult(columns, tuple(self._layers), self._folder, self._card_build_s, log)
        self.discard()
        return TrialResult(columns, tuple(self._layers))

    def fail(self, error: TrialError) -> TrialResult:
        self.discard()
        columns: Row = {**self._columns, "status": error.status, "error": str(error)}
        return TrialResult(columns, card_build_s=self._card_build_s, log="".join(self._logged))

    def discard(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def _serving_steps(self) -> ServingSteps:
        def call(method: str, *arguments: object) -> Any:
            with self._stage("serving", "measure_s"):
                return self._call(method, *arguments)

        def check(profile: Profile, rows: Sequence[int]) -> str | None:
            return self._score(len(rows), rows, profile).problem

        return ServingSteps(self.request, self._runtime.max_instances, call, check)

    def _expectation(self) -> str:
        recipe = self.request.config.recipe
        if self.request.graph.calibrated is False:
            return "uncalibrated"
        return tolerance_key(recipe)

    def _hopeless_score(self) -> Score | None:
        """The score on a sample, if that surely misses the accuracy targets."""
        request = self.request
        if (
            not request.measurement.stop_hopeless_evaluations
            or self._expectation() in _SELDOM_HOPELESS
            or not (rows := first_look_rows(request.workload, request.targets))
        ):
            return None
        look = self._score(rows=rows)
        return look if not look.problem and is_hopeless(look.columns, request.targets) else None

    def _score(
        self,
        first: int | None = None,
        rows: Sequence[int] | None = None,
        profile: Profile | None = None,
    ) -> Score:
        request, workload = self.request, self.request.workload
        chosen = rows or (range(first) if first else None)
        outputs_file = self._folder / "outputs"
        with self._stage("evaluating", "evaluate_s"):
            self._call("evaluate", str(workload.evaluation), str(outputs_file), chosen, profile)
            batches = read_outputs(outputs_file, workload.outputs)
            if profile and profile.length and rows:
                batches = at_full_length(workload, batches, rows)
            try:
                return score(
                    workload,
                    batches,
                    self._expectation(),
                    request.tolerances,
                    batch_size=(profile or request.config).batch_size,
                    first=first,
                    rows=rows,
                )
            except TrtfleetError as error:
                # The user's own metric scored the reference, so these outputs are what broke it.
                raise TrialError("wrong_output", str(error)) from None
            finally:
                outputs_file.unlink()

    def _window(self, stage: str | None, plan: WindowPlan) -> Window:
        with self._stage(stage, "measure_s"):
            window: Window = self._call("measure", plan, extra_time_s=plan.max_time_s)
        return window

    def _call(self, method: str, *arguments: object, extra_time_s: float = 0.0) -> Any:
        timeout_s = self.request.measurement.run_timeout_s + extra_time_s
        return self._logged_call(method, *arguments, timeout_s=timeout_s)

    def _logged_call(self, method: str, *arguments: object, timeout_s: float) -> Any:
        label = log_label(self.request.config)
        try:
            return self.worker.call(method, id(self), *arguments, timeout_s=timeout_s, label=label)
        finally:
            self._logged.append(self.worker.logged)

    @contextlib.contextmanager
    def _stage(self, name: str | None, column: _Stage) -> Iterator[None]:
        """With no name, the stage that was last announced goes on."""
        if name:
            self._on_stage(name)
        started_s = time.perf_counter()
        try:
            yield
        finally:
            spent_s = time.perf_counter() - started_s
            self._columns[column] = (self._columns.get(column) or 0.0) + spent_s
