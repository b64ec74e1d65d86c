"""Owns one device, and runs one trial on it at a time."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial

from trtfleet.actors import confirm_limit
from trtfleet.actors.builds import WaitingEngines, build_key
from trtfleet.actors.inheritance import Evaluations
from trtfleet.actors.offloader import Offloader
from trtfleet.actors.parallel_builds import ParallelBuilds
from trtfleet.actors.supervisor import Worker
from trtfleet.actors.trial import Trial
from trtfleet.actors.worker.measuring import BLOCKS, WindowPlan
from trtfleet.records.capabilities import default_backends
from trtfleet.records.errors import InputError, MachineError, TrialError, TrtfleetError
from trtfleet.records.offloads import Offload, OffloadResult
from trtfleet.records.runtimes import DeviceInfo, RuntimeInfo, RuntimeSpec, why_unsupported
from trtfleet.records.trial import MeasurementSettings, TrialRequest, TrialResult

OnStage = Callable[[str], None]
# Winners take turns, so that a GPU that warms up favours none of them.
_CONFIRM_ROUNDS = 3
# On a smaller GPU, the memory of an idle PyTorch could cost a builder its fastest kernels.
_ROOMY_MIB = 20 << 10
# The GPU is warm by then, and a winner's copies are timed again for longer.
_GLANCE_AT_COPIES = WindowPlan(warmup_s=0.0, max_time_s=0.02, with_copies=True)


class DeviceRunner:
    """Builds and measures engines on the one visible GPU, or on the CPU.

    Each runtime has a worker process, which is replaced after a fault. With no `runtimes`, a GPU
    runs TensorRT, else TensorRT-RTX, and a CPU runs ONNX Runtime.
    """

    def __init__(self, runtimes: Sequence[RuntimeSpec], use_gpu: bool) -> None:
        self._use_gpu = use_gpu
        self._workers = {spec.name: Worker(spec, use_gpu) for spec in runtimes}
        self._device_info: DeviceInfo | None = None
        self._evaluations = Evaluations()
        self._offloader = Offloader(runtimes)

    def describe(self) -> DeviceInfo:
        """Start the workers. Raises `TrtfleetError` where the device or a runtime is unusable."""
        if self._device_info is None:
            if not self._workers:
                self._start_default_runtime()
            with ThreadPoolExecutor(len(self._workers)) as pool:
                found = list(pool.map(Worker.start, self._workers.values()))
            device = found[0][0]
            self._waiting = WaitingEngines(device)
            self._parallel = ParallelBuilds(device, self._waiting, self._use_gpu)
            self._device_info = DeviceInfo(device, tuple(runtime for _, runtime in found))
        return self._device_info

    def run(
        self,
        request: TrialRequest,
        on_stage: OnStage = lambda _: None,
        upcoming: Sequence[TrialRequest] = (),
    ) -> TrialResult:
        """One trial. A hang, an abort or a wrong output is the result's status, not an error.

        A fault of the machine, such as a full disk, raises `MachineError` and gives no result.
        The `upcoming` trials are expected on this device, in that order. They may be built beside
        this one, though never while it is timed, or share its engine.
        """
        self._offloader.await_start()
        began_s, key = time.perf_counter(), self._key(request)
        builds_on_cpu = self._runtime_of(request).builds_on_cpu
        if due := self._parallel.plan(self._buildable_ahead([request, *upcoming])):
            on_stage("building")
            self._parallel.order(self._workers[request.config.runtime].spec, due)
        elif not builds_on_cpu:
            self._parallel.stop()  # It times kernels, and may want all of the GPU's memory.
            if (self.describe().device.memory_mib or 0) < _ROOMY_MIB:
                self._offloader.stop()
        with self._parallel.taking_more(key):
            self._parallel.wait_for(key)
        waited_s, has_builders = time.perf_counter() - began_s, self._parallel.process_count > 0
        try:
            steps = partial(self._search_steps, shared_key=key)
            (result,) = self._carry_out([request], steps, on_stage)
            may_lack_room = result.columns["status"] in ("out_of_memory", "crashed")
            is_crowded = may_lack_room and self._helper_count() > 0
        except MachineError:
            if not (is_crowded := self._helper_count() > 0):
                raise
        if is_crowded:
            self._parallel.stop()
            self._offloader.stop()
            (result,) = self._carry_out([request], self._search_steps, on_stage)
        # Only a builder that times kernels might choose better ones for this engine's twin.
        sound = ("ok", "wrong_output") if builds_on_cpu else ("ok",)
        if result.columns["status"] not in sound or key not in map(self._key, upcoming):
            self._waiting.drop(key)
        if not (due or has_builders):
            return result
        own_s = result.card_build_s or result.columns.get("build_s") or 0.0
        return replace(result, card_build_s=waited_s + own_s)

    def build_ahead(self, running: TrialRequest, upcoming: Sequence[TrialRequest]) -> None:
        """Give `run` a longer list, from another thread. It counts only while `running` builds."""
        spec = self._workers[running.config.runtime].spec
        self._parallel.add(spec, self._buildable_ahead([running, *upcoming]))

    def confirm(
        self, requests: Sequence[TrialRequest], on_stage: OnStage = lambda _: None
    ) -> list[TrialResult]:
        """Measure engines again: for longer, in turn with one another, and with copies too."""
        self.describe()
        self._parallel.stop()
        self._offloader.stop()
        if due := self._parallel.plan(self._buildable_ahead(requests)):
            on_stage("building")
            self._parallel.build(self._workers[requests[0].config.runtime].spec, due)
        results = self._carry_out(requests, self._confirm_steps, on_stage)
        for request in requests:
            self._waiting.drop(self._key(request))
        return results

    def expect_offloads(self) -> None:
        """Get ready for `offload` in the background."""
        self._offloader.start_ahead()

    def offload(self, offload: Offload) -> OffloadResult:
        """Raises `TrialError` where this offload fails, and `TrtfleetError` where any would."""
        return self._offloader.run(offload)

    def close(self) -> None:
        self._offloader.close()
        if self._device_info:
            self._parallel.stop()
        for worker in self._workers.values():
            worker.close()

    def _helper_count(self) -> int:
        """The processes on the device that no trial needs."""
        return self._parallel.process_count + self._offloader.is_running

    def _start_default_runtime(self) -> None:
        causes = []
        for backend in default_backends(self._use_gpu):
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

    def _search_steps(self, trials: list[Trial], shared_key: str | None = None) -> None:
        """Builders may start during the build only if its key is given."""
        for trial in trials:
            with trial.attempt():
                with self._parallel.taking_more(shared_key):
                    trial.build(self._waiting)
                trial.evaluate(self._evaluations)
                with self._parallel.paused():
                    trial.measure(_search_plan(trial.request.measurement))
                    trial.measure_copies(_GLANCE_AT_COPIES)
                    trial.serve()

    def _confirm_steps(self, trials: list[Trial]) -> None:
        for trial in trials:
            with trial.attempt():
                trial.build(self._waiting)
                if confirm_limit.allows_scoring(trial.request):
                    trial.evaluate()
                else:
                    trial.keep_first_score()
        for round_number in range(_CONFIRM_ROUNDS):
            for trial in reversed(trials) if round_number % 2 else trials:
                plan = _confirm_plan(trial.request.measurement)
                with trial.attempt():
                    trial.measure(confirm_limit.bounded(plan, trial.request, _CONFIRM_ROUNDS))
        for trial in trials:
            settings = trial.request.measurement
            plan = _search_plan(settings)
            with trial.attempt():
                if confirm_limit.allows("copies", trial):
                    trial.measure_copies(replace(plan, with_copies=True, energy_window_s=None))
                if settings.soak_s:
                    trial.soak(replace(plan, max_time_s=settings.soak_s, median_precision=0.0))
                trial.serve()
        for trial in trials:
            if confirm_limit.allows("instances", trial):
                trial.time_instances()
            trial.wants_layers = confirm_limit.allows("layers", trial)

    def _carry_out(
        self,
        requests: Sequence[TrialRequest],
        steps: Callable[[list[Trial]], None],
        on_stage: OnStage,
    ) -> list[TrialResult]:
        trials = [self._new_trial(request, on_stage) for request in requests]
        try:
            helpers = self._helper_count()
            with suppress(TrialError):
                steps(trials)
            helpers = max(helpers, self._helper_count())  # Builders may have come or gone.
            failure = next(((it, it.error) for it in trials if it.error), None)
            own_processes = helpers + sum(it.is_running for it in self._workers.values())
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


def _search_plan(settings: MeasurementSettings) -> WindowPlan:
    return WindowPlan(
        warmup_s=settings.warmup_s,
        max_time_s=settings.max_time_s,
        median_precision=settings.median_precision,
        min_runs=settings.min_runs,
        with_copies=settings.include_copies,
        energy_window_s=settings.energy_window_s,
    )


def _confirm_plan(settings: MeasurementSettings) -> WindowPlan:
    return replace(
        _search_plan(settings),
        max_time_s=settings.confirm_time_s / _CONFIRM_ROUNDS,
        median_precision=0.0,
        required_runs=max(BLOCKS, math.ceil(settings.confirm_runs / _CONFIRM_ROUNDS)),
    )
