"""ONNX Runtime: on the CPU where there is no GPU, else through its CUDA provider."""

from __future__ import annotations

import copy
import json
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import onnxruntime
from onnxruntime.capi import onnxruntime_pybind11_state as ort_errors

from trtfleet.engines.cuda import Cuda
from trtfleet.engines.interface import BuildRequest, Engine, RunTimes, ServedEngine
from trtfleet.engines.timers import wall_clock_times
from trtfleet.records.batching import Profile
from trtfleet.records.cores import cpu_threads
from trtfleet.records.devices import Device
from trtfleet.records.errors import InputError, TrialError
from trtfleet.records.layers import Layer
from trtfleet.records.runtimes import GraphTarget, RuntimeInfo, RuntimeSpec
from trtfleet.records.samples import Array

_CUDA_PROVIDER = "CUDAExecutionProvider"
_CPU_PRECISIONS = ("fp32", "fp16", "int8", "int8_weights", "int4_weights")
# The CUDA provider has no INT8 kernels for Q/DQ graphs.
_CUDA_PRECISIONS = ("fp32", "tf32", "fp16")
_PROFILED_RUNS = 3
# The first of these among a kernel's input types is the precision that it computes in.
_PRECISION_OF_TYPE = {"int8": "int8", "uint8": "int8", "float16": "fp16", "float": "fp32"}
_REFORMATS = {"Cast", "QuantizeLinear", "DequantizeLinear", "ReorderInput", "ReorderOutput"}


class OnnxRuntimeBackend:
    def __init__(self, spec: RuntimeSpec, device: Device, cuda: Cuda | None) -> None:
        self._on_gpu = cuda is not None
        if self._on_gpu and _CUDA_PROVIDER not in onnxruntime.get_available_providers():
            raise InputError(
                "This ONNX Runtime has no CUDA provider, so it cannot use the GPU. Point the "
                "runtime's `python` at an environment with onnxruntime-gpu, or hide the GPU "
                "with CUDA_VISIBLE_DEVICES= to measure the CPU."
            )
        self.info = RuntimeInfo(
            name=spec.name,
            backend=spec.backend,
            version=onnxruntime.__version__,
            target=GraphTarget(spec.backend),
            precisions=_CUDA_PRECISIONS if self._on_gpu else _CPU_PRECISIONS,
            max_instances=1,  # A run holds the caller until it ends.
        )

    def build(self, request: BuildRequest) -> Engine:
        return _OnnxRuntimeEngine(request, self._on_gpu)

    def instance(self, request: BuildRequest, profiles: Sequence[Profile]) -> list[ServedEngine]:
        engine = _OnnxRuntimeEngine(request, self._on_gpu, shares_cores=True)
        return [copy.copy(engine) for _ in profiles]  # One session takes every shape.


class _OnnxRuntimeEngine:
    def __init__(self, request: BuildRequest, on_gpu: bool, shares_cores: bool = False) -> None:
        self._request, self._on_gpu, self._shares_cores = request, on_gpu, shares_cores
        self._session = self._open_session()
        self._output_names = [output.name for output in self._session.get_outputs()]
        self._inputs: dict[str, Array] = {}
        self.columns: dict[str, Any] = {"timer": "wall_clock", "cuda_graph": False}

    def infer(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        self._inputs = dict(inputs)
        return dict(zip(self._output_names, self._session.run(None, self._inputs), strict=True))

    def launch(self) -> None:
        self._session.run(None, self._inputs)

    def is_done(self) -> bool:
        return True

    def run_times(self, with_copies: bool) -> RunTimes:
        if with_copies or not self._on_gpu:
            return wall_clock_times(lambda: self._session.run(None, self._inputs))
        binding = self._session.io_binding()
        for name, array in self._inputs.items():
            value = onnxruntime.OrtValue.ortvalue_from_numpy(array, "cuda", 0)
            binding.bind_ortvalue_input(name, value)
        for name in self._output_names:
            binding.bind_output(name, "cuda")
        return wall_clock_times(lambda: self._session.run_with_iobinding(binding))

    def layers(self) -> list[Layer]:
        with tempfile.TemporaryDirectory() as folder:
            # Profiling is fixed when a session is made, and slows it: this needs one of its own.
            session = self._open_session(profile_prefix=f"{folder}/profile")
            for _ in range(_PROFILED_RUNS):
                session.run(None, self._inputs)
            events = json.loads(Path(session.end_profiling()).read_text())
        by_kernel: dict[str, list[dict[str, Any]]] = defaultdict(list)
        for event in events:
            if event["name"].endswith("_kernel_time"):
                by_kernel[event["name"].removesuffix("_kernel_time")].append(event)
        return [self._layer(name, runs) for name, runs in by_kernel.items()]

    def close(self) -> None:
        self._session = None

    def _layer(self, name: str, runs: list[dict[str, Any]]) -> Layer:
        details = runs[0]["args"]
        types = {kind for tensor in details.get("input_type_shape", []) for kind in tensor}
        # A fused kernel's name starts with that of a node that it replaces.
        requested = self._request.requested_precisions
        origin = max(
            (node for node in requested if name == node or name.startswith(f"{node}_")),
            key=len,
            default=None,
        )
        median_us = statistics.median(run["dur"] for run in runs)
        return Layer(
            name=name,
            kind=details["op_name"],
            onnx_nodes=(origin,) if origin else (),
            requested_precision=requested[origin] if origin else None,
            precision=next((p for kind, p in _PRECISION_OF_TYPE.items() if kind in types), None),
            time_ms=median_us / 1000 * len(runs) / _PROFILED_RUNS,
            is_reformat=details["op_name"] in _REFORMATS,
        )

    def _open_session(self, profile_prefix: str | None = None) -> Any:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = cpu_threads()
        options.log_severity_level = 3
        # Without VNNI, the quicker x86 INT8 kernels saturate and lose accuracy.
        options.add_session_config_entry("session.x64quantprecision", "1")
        if self._shares_cores:  # Or its idle threads spin, and starve the next bucket's session.
            options.add_session_config_entry("session.force_spinning_stop", "1")
        if profile_prefix:
            options.enable_profiling = True
            options.profile_file_prefix = profile_prefix
        use_tf32 = int(self._request.precision != "fp32")
        provider = (
            (_CUDA_PROVIDER, {"use_tf32": use_tf32}) if self._on_gpu else "CPUExecutionProvider"
        )
        try:
            session = onnxruntime.InferenceSession(
                self._request.graph_file, options, providers=[provider], enable_fallback=False
            )
        except (ort_errors.NotImplemented, ort_errors.InvalidGraph, ort_errors.Fail) as error:
            lacks_operator = isinstance(error, ort_errors.NotImplemented) or any(
                words in str(error) for words in ("is not a registered", "No Op registered")
            )
            status = "unsupported" if lacks_operator else "build_failed"
            raise TrialError(status, str(error)) from None
        if self._on_gpu and _CUDA_PROVIDER not in session.get_providers():
            raise TrialError("build_failed", "ONNX Runtime's CUDA provider did not start.")
        return session
