"""Owns one device, and runs one trial on it at a time."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

from trtfleet.actors.builds import WaitingEngines, build_key
from trtfleet.actors.inheritance import Evaluations
from trtfleet.actors.parallel_builds import ParallelBuilds
from trtfleet.actors.supervisor import Worker
from trtfleet.actors.trial import Trial
from trtfleet.actors.worker.measuring import BLOCKS, WindowPlan
from trtfleet.records.errors import InputError, TrialError, TrtfleetError
from trtfleet.records.runtimes import RuntimeInfo, RuntimeSpec, Station, why_unsupported
from trtfleet.records.trial import MeasurementSettings, TrialRequest, TrialResult

OnStage = Callable[[str], None]
Step = tuple[Trial, Callable[[], None]]
# Winners take turns, so that a GPU that warms up favours none of them.
_CONFIRM_ROUNDS = 3


class DeviceRunner:
    """Builds and measures engines on the one visible GPU, or on the CPU.

    Each runtime has a worker process, which is replaced after a fault. With no `runtimes`, a GPU
    runs TensorRT, else TensorRT-RTX, and a CPU runs ONNX Runtime.
    """

    def __init__(self, runtimes: Sequence[RuntimeSpec], use_gpu: bool) -> None:
        self._use_gpu = use_gpu
        self._workers = {spec.name: Worker(spec, use_gpu) for spec in runtimes}
        self._station: Station | None = None
        self._evaluations = Evaluations()

    def describe(self) -> Station:
        """Start the workers. Raises `TrtfleetError` where the device or a runtime is unusable."""
        if self._station is None:
            if not self._workers:
                self._start_default_runtime()
            with ThreadPoolExecutor(len(self._workers)) as pool:
                found = list(pool.map(Worker.start, self._workers.values()))
            device = found[0][0]
            self._waiting = WaitingEngines(device)
            self._parallel = ParallelBuilds(device, self._waiting, self._use_gpu)
            self._station = Station(device, tuple(runtime for _, runtime in found))
        return self._station

    def run(
        self,
        request: TrialRequest,
        on_stage: OnStage = lambda _: None,
        upcoming: Sequence[TrialRequest] = (),
    ) -> TrialResult:
        """One trial. A hang, an abort or a wrong output is the result's status, not an error.

        The `upcoming` trials are expected on this device, in that order. They may be built beside
        this one, though never while it is timed, or share its engine.
        """
        began_s, key = time.perf_counter(), self._key(request)
        builds_on_cpu = self._runtime_of(request).builds_on_cpu
        if due := self._parallel.plan(self._buildable_ahead([request, *upcoming])):
            on_stage("building")
            self._parallel.order(self._workers[request.config.runtime].spec, due)
        elif not builds_on_cpu:
            self._parallel.stop()  # It times kernels, and may want all of the GPU's memory.
        self._parallel.wait_for(key)
        waited_s, has_builders = time.perf_counter() - began_s, self._parallel.process_count > 0
        steps = partial(_search_steps, self._waiting, self._evaluations, self._parallel)
        (result,) = self._carry_out([request], steps, on_stage)
        may_lack_memory = result.columns["status"] in ("out_of_memory", "crashed")
        if may_lack_memory and self._parallel.process_count:
            self._parallel.stop()
            (result,) = self._carry_out([request], steps, on_stage)
        # Only a builder that times kernels might choose better ones for this engine's twin.
        sound = ("ok", "wrong_output") if builds_on_cpu else ("ok",)
        if result.columns["status"] not in sound or key not in map(self._key, upcoming):
            self._waiting.drop(key)
        if not (due or has_builders):
            return result
        own_s = result.card_build_s or result.columns.get("build_s") or 0.0
        return replace(result, card_build_s=waited_s + own_s)

    def confirm(
        self, requests: Sequence[TrialRequest], on_stage: OnStage = lambda _: None
    ) -> list[TrialResult]:
        """Measure engines again: for longer, in turn with one another, and with copies too."""
        self.describe()
        self._parallel.stop()
        if due := self._parallel.plan(self._buildable_ahead(requests)):
            on_stage("building")
            self._parallel.build(self._workers[requests[0].config.runtime].spec, due)
        results = self._carry_out(requests, partial(_confirm_steps, self._waiting), on_stage)
        for request in requests:
            self._waiting.drop(self._key(request))
        return results

    def close(self) -> None:
        if self._station:
            self._parallel.stop()
        for worker in self._workers.values():
            worker.close()

    def _start_default_runtime(self) -> None:
        causes = []
        for backend in ("tensorrt", "tensorrt-rtx") if self._use_gpu else ("onnxruntime",):
            worker = Worker(RuntimeSpec(backend, backend), self._use_gpu)
            try:
                worker.start()
            except TrtfleetError as error:
                worker.close()
                causes.append(str(error))
            else:
                self._workers[backend] = worker
                return
        device = "GPU" if self._use_gpu else "CPU"
        raise TrtfleetError("\n".join([f"No runtime can use the {device}.", *causes]))

    def _buildable_ahead(self, requests: Sequence[TrialRequest]) -> dict[str, TrialRequest]:
        """By key, those of the first one's runtime, if that builds on the CPU."""
        runtime = self._runtime_of(requests[0]) if requests else None
        if not (runtime and runtime.builds_on_cpu):
            return {}
        device = self.describe().device
        return {
            self._key(it): it
            for it in requests
            if it.config.runtime == runtime.name
            and not why_unsupported(it.config.recipe, runtime, device)
        }

    def _key(self, request: TrialRequest) -> str:
        runtime = self._runtime_of(request)
        return build_key(request, self._workers[runtime.name].spec, runtime)

    def _carry_out(
        self,
        requests: Sequence[TrialRequest],
        steps: Callable[[list[Trial]], Iterator[Step]],
        on_stage: OnStage,
    ) -> list[TrialResult]:
        trials = [self._new_trial(request, on_stage) for request in requests]
        try:
            builders = self._parallel.process_count  # None joins them during a trial.
            failure = _first_failure(steps(trials))
            own_processes = builders + sum(it.is_running for it in self._workers.values())
            for trial in trials if failure is None else ():
                with self._parallel.paused():
                    trial.profile_layers()
        except BaseException:
            for trial in trials:
                trial.worker.stop()  # It may still be in the middle of a step.
                trial.discard()
            raise
        for worker in {trial.worker for trial in trials}:
            worker.unload()
        if failure is None:
            return [trial.succeed(own_processes) for trial in trials]
        failed, error = failure
        others = [trial for trial in trials if trial is not failed]
        for trial in others:
            trial.discard()
        if error.status == "out_of_memory" and others:
            # They may not fit on the GPU together.
            failed.discard()
            return [self._carry_out([request], steps, on_stage)[0] for request in requests]
        # The fault may have taken the others' engines with it, so they start afresh.
        results = self._carry_out([trial.request for trial in others], steps, on_stage)
        results.insert(trials.index(failed), failed.fail(error))
        return results

    def _new_trial(self, request: TrialRequest, on_stage: OnStage) -> Trial:
        runtime, device = self._runtime_of(request), self.describe().device
        return Trial(request, self._workers[runtime.name], device, runtime, on_stage)

    def _runtime_of(self, request: TrialRequest) -> RuntimeInfo:
        name = request.config.runtime
        for runtime in self.describe().runtimes:
            if runtime.name == name:
                return runtime
        raise InputError(f"No runtime here is named {name!r}. Use {', '.join(self._workers)}.")


def _first_failure(steps: Iterator[Step]) -> tuple[Trial, TrialError] | None:
    for trial, step in steps:
        try:
            step()
        except TrialError as error:
            return trial, error
    return None


def _search_plan(settings: MeasurementSettings) -> WindowPlan:
    return WindowPlan(
        warmup_s=settings.warmup_s,
        max_time_s=settings.max_time_s,
        median_precision=settings.median_precision,
        min_runs=settings.min_runs,
        with_copies=settings.include_copies,
        energy_window_s=settings.energy_window_s,
    )


def _search_steps(
    waiting: WaitingEngines, evaluations: Evaluations, builds: ParallelBuilds, trials: list[Trial]
) -> Iterator[Step]:
    for trial in trials:
        yield trial, partial(trial.build, waiting)
        yield trial, partial(trial.evaluate, evaluations)
        yield trial, partial(_measure_alone, builds, trial)


def _measure_alone(builds: ParallelBuilds, trial: Trial) -> None:
    with builds.paused():
        trial.measure(_search_plan(trial.request.measurement))


def _confirm_steps(waiting: WaitingEngines, trials: list[Trial]) -> Iterator[Step]:
    for trial in trials:
        yield trial, partial(trial.build, waiting)
        yield trial, trial.evaluate
    for round_number in range(_CONFIRM_ROUNDS):
        for trial in reversed(trials) if round_number % 2 else trials:
            settings = trial.request.measurement
            plan = replace(
                _search_plan(settings),
                max_time_s=settings.confirm_time_s / _CONFIRM_ROUNDS,
                median_precision=0.0,
                required_runs=max(BLOCKS, math.ceil(settings.confirm_runs / _CONFIRM_ROUNDS)),
            )
            yield trial, partial(trial.measure, plan)
    for trial in trials:
        settings = trial.request.measurement
        plan = _search_plan(settings)
        copies = replace(plan, with_copies=True, energy_window_s=None)
        yield trial, partial(trial.measure_copies, copies)
        if settings.soak_s:
            soak = replace(plan, max_time_s=settings.soak_s, median_precision=0.0)
            yield trial, partial(trial.soak, soak)
