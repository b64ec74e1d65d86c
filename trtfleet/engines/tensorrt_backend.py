"""TensorRT or TensorRT-RTX on one GPU, with the cache that makes later builds quicker."""

from __future__ import annotations

import ctypes
import importlib
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from trtfleet.engines.cuda import Cuda
from trtfleet.engines.interface import MIB, BuildRequest, Engine, ServedEngine
from trtfleet.engines.kernel_cache import KernelCacheFile
from trtfleet.engines.tensorrt_builder import Build
from trtfleet.engines.tensorrt_dialects import dialect_of
from trtfleet.engines.tensorrt_engine import TensorRTEngine
from trtfleet.engines.tensorrt_existing import fitting_profile
from trtfleet.engines.timing_caches import TimingCaches
from trtfleet.records.batching import Profile
from trtfleet.records.capabilities import BACKENDS
from trtfleet.records.devices import Device
from trtfleet.records.errors import InputError, TrialError, TrtfleetError
from trtfleet.records.files import hash_json
from trtfleet.records.runtimes import RuntimeSpec

_NO_CONTEXT = "TensorRT could not make an execution context."


class TensorRTBackend:
    def __init__(self, spec: RuntimeSpec, device: Device, cuda: Cuda) -> None:
        self._trt = trt = importlib.import_module(str(BACKENDS[spec.backend].library))
        self._cuda = cuda
        self._dialect = dialect_of(spec.backend, trt.__version__)
        self.info = self._dialect.describe(
            spec.name, spec.backend, trt.__version__, device.compute_capability
        )
        # The native logger writes to the worker's log, from which failures take their message.
        # One in Python could deadlock: TensorRT logs from its own threads.
        self._logger = trt.Logger(trt.Logger.INFO)
        try:
            # Kept between builds, since a builder loads its kernel library anew.
            self._builder = trt.Builder(self._logger)
            self._runtime = trt.Runtime(self._logger)
        except TypeError:  # How the bindings report a null pointer.
            raise TrtfleetError(
                f"{spec.backend} {trt.__version__} does not start on {device.name} with driver "
                f"{device.driver_version}. `trtfleet doctor` says which build suits both."
            ) from None
        trt.init_libnvinfer_plugins(self._logger, "")
        for library in spec.plugins:
            self._load_plugins(os.path.expanduser(library))
        self._refusal = (
            f"{BACKENDS[spec.backend].title} {trt.__version__} cannot load the engine on "
            f"{device.name}. An engine needs the TensorRT version, the kind of GPU and the plugins "
            "that it was built with. Add a runtime that has them, or give an engine for this one."
        )
        self._cache_part = partial(KernelCacheFile, device, spec.backend, trt.__version__)
        self._timing_caches = TimingCaches(self._cache_part)

    def build(self, request: BuildRequest) -> Engine:
        serialized, warm = self._read_or_serialize(request)
        try:
            loaded = self._load(self._runtime, serialized)
            profile = fitting_profile(self._trt, loaded, request) if request.is_existing else 0
            engine, has_kernels = self._start(loaded, request, self._cuda, profile)
        except TrialError as error:
            if not (request.is_existing and error.status == "build_failed"):
                raise
            raise TrialError("unsupported", self._refusal) from None
        warm = has_kernels if self._dialect.compiles_just_in_time else warm
        context_bytes = getattr(loaded, self._dialect.context_memory_attribute)
        engine.columns.update(
            # The serialized engine stands for the weights: not every version reports their size.
            memory_mib=(len(serialized) + context_bytes + engine.buffer_bytes) / MIB,
            build_cache=None if warm is None else "warm" if warm else "cold",
        )
        return engine

    def instance(self, request: BuildRequest, profiles: Sequence[Profile]) -> list[ServedEngine]:
        # TensorRT 8.5 lets only one context use a profile, so the engine itself is not shared.
        loaded = self._load(self._runtime, Path(str(request.engine_file)).read_bytes())
        cuda, shapes = self._cuda.on_new_stream(), request.profile_shapes()
        engines: list[ServedEngine] = []
        for profile in profiles:
            own = replace(request, input_shapes=shapes[profile], kernels_file=None)
            engines.append(self._start(loaded, own, cuda, list(shapes).index(profile))[0])
        return engines

    def compile(self, request: BuildRequest) -> dict[str, Any]:
        serialized, _ = self._read_or_serialize(request)
        # The GPU's memory is left to the trial that runs: no weights, and no activations.
        runtime = self._trt.Runtime(self._logger)
        if hasattr(runtime, "defer_weights_loading"):
            runtime.defer_weights_loading = True
        loaded = self._load(runtime, serialized)
        config = loaded.create_runtime_config()
        strategies = self._trt.ExecutionContextAllocationStrategy
        config.set_execution_context_allocation_strategy(strategies.USER_MANAGED)
        with self._cached_kernels(config, request) as (cache, warm):
            context = loaded.create_execution_context(config)
            if context is None:
                raise TrialError("build_failed", _NO_CONTEXT)
        del context, config, cache, loaded  # TensorRT requires this order.
        return {"build_cache": "warm" if warm else "cold"}

    def _read_or_serialize(self, request: BuildRequest) -> tuple[bytes, bool | None]:
        engine_file = Path(request.engine_file) if request.engine_file else None
        if engine_file and engine_file.exists():
            return engine_file.read_bytes(), None
        serialized, warm = self._serialize(request)
        if engine_file:
            engine_file.write_bytes(serialized)
        return serialized, warm

    def _load(self, runtime: Any, serialized: bytes) -> Any:
        loaded = runtime.deserialize_cuda_engine(serialized)
        if loaded is None:
            raise TrialError("build_failed", "TensorRT could not load the engine.")
        return loaded

    def _load_plugins(self, library: str) -> None:
        try:
            # Loading runs the library's own registration.
            handle = ctypes.CDLL(library, mode=ctypes.RTLD_GLOBAL)
        except OSError as error:
            raise InputError(
                f"The plugin library {library} does not load: {error}. "
                "Give its path on the GPU's machine in the runtime's `plugins`."
            ) from None
        if hasattr(handle, "getCreators") or hasattr(handle, "getPluginCreators"):
            self._trt.get_plugin_registry().load_library(library)

    def _serialize(self, request: BuildRequest) -> tuple[bytes, bool | None]:
        """The engine, and whether a timing cache helped."""
        build = Build(self._trt, self._dialect, self._builder, self._logger, request, self._cuda)
        if self._dialect.compiles_just_in_time:
            build.target_gpu("CURRENT")
            return build.serialize(), None
        with self._timing_caches.attached(build.config, request.optimization_level) as warm:
            return build.serialize(), warm

    @contextmanager
    def _cached_kernels(self, config: Any, request: BuildRequest) -> Iterator[tuple[Any, bool]]:
        """Gives the runtime cache and whether it is warm, and stores what the block compiles."""
        # The lazy strategy would time a fallback kernel while the real one compiles.
        strategies = self._trt.DynamicShapesKernelSpecializationStrategy
        config.dynamic_shapes_kernel_specialization_strategy = strategies.EAGER
        cache = config.create_runtime_cache()
        own_file = Path(request.kernels_file) if request.kernels_file else None
        compiled = own_file.read_bytes() if own_file and own_file.exists() else b""
        # Kernels are compiled for one shape, and builders side by side would overwrite one file.
        shared_file = self._cache_part(hash_json([request.precision, request.input_shapes])[:16])
        stored = compiled or shared_file.read()
        warm = bool(stored) and bool(cache.deserialize(stored))
        config.set_runtime_cache(cache)
        yield cache, warm
        if not compiled:
            compiled = bytes(cache.serialize())
            shared_file.write(compiled)
            if own_file:
                own_file.write_bytes(compiled)

    def _start(
        self, loaded: Any, request: BuildRequest, cuda: Cuda, profile_index: int = 0
    ) -> tuple[TensorRTEngine, bool]:
        """A context that is ready to run, and whether its kernels were cached."""

        def bound(context: Any) -> TensorRTEngine:
            if context is None:
                raise TrialError("build_failed", _NO_CONTEXT)
            if profile_index and not context.set_optimization_profile_async(
                profile_index, cuda.stream
            ):
                raise TrialError("build_failed", f"TensorRT refused profile {profile_index}.")
            return TensorRTEngine(self._trt, cuda, loaded, context, request)

        if not self._dialect.compiles_just_in_time:
            return bound(loaded.create_execution_context()), False
        config = loaded.create_runtime_config()
        with self._cached_kernels(config, request) as (cache, warm):
            engine = bound(loaded.create_execution_context(config))
        engine.keep_alive(config, cache)
        return engine, warm
