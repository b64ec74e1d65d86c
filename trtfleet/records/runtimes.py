"""Runtimes, the graphs that they take, and what a device cannot run."""

from __future__ import annotations

from dataclasses import dataclass

from trtfleet.records.capabilities import Capabilities, capabilities
from trtfleet.records.config import UNKNOWN_PRECISION, Recipe
from trtfleet.records.devices import Device

_MIN_COMPUTE_CAPABILITY = {
    "fp32": (0, 0),
    "fp16": (5, 3),
    "int8": (6, 1),
    "int8_weights": (7, 5),
    "tf32": (8, 0),
    "bf16": (8, 0),
    "int4_weights": (8, 0),
    "fp8": (8, 9),
}
_MIN_SPARSE_COMPUTE_CAPABILITY = (8, 0)


@dataclass(frozen=True)
class RuntimeSpec:
    """A runtime as a campaign asks for it."""

    name: str
    backend: str
    python: str | None = None  # The worker's interpreter; by default the actor's own.
    cuda_binding: str | None = None  # "pycuda" or "cuda-bindings"; by default the first installed.
    plugins: tuple[str, ...] = ()  # TensorRT plugin libraries, as paths on the nodes.


@dataclass(frozen=True)
class GraphTarget:
    """The kind of graph that a runtime needs."""

    backend: str = "tensorrt"
    # A weakly typed builder (TensorRT 8) takes FP32 types, and precision from builder flags.
    strongly_typed: bool = True
    max_opset: int = 21
    compute_capability: tuple[int, int] | None = None
    missing_operators: tuple[str, ...] = ()  # Within `max_opset`; the rewrite spells them out.

    @property
    def can(self) -> Capabilities:
        return capabilities(self.backend)


@dataclass(frozen=True)
class RuntimeInfo:
    """A runtime as a worker found it on one device."""

    name: str
    backend: str
    version: str
    target: GraphTarget
    precisions: tuple[str, ...]
    # Which of `config.RUNTIME_OPTIONS` apply.
    options: tuple[str, ...] = ()
    has_own_calibrator: bool = False
    builds_on_cpu: bool = False  # A build times no kernel, so several may run at once.
    max_instances: int = 0  # Above 0, its adapter is a `ServingBackend`.


@dataclass(frozen=True)
class DeviceInfo:
    """A device with the runtimes that work on it."""

    device: Device
    runtimes: tuple[RuntimeInfo, ...]


def why_gpu_cannot_run(
    precision: str, sparsity: bool, compute_capability: tuple[int, int]
) -> str | None:
    """The hardware's reason to refuse a precision, or None."""
    needs = [(precision, _MIN_COMPUTE_CAPABILITY[precision])]
    if sparsity:
        needs.append(("2:4 sparsity", _MIN_SPARSE_COMPUTE_CAPABILITY))
    for feature, (major, minor) in needs:
        if compute_capability < (major, minor):
            return f"{feature} needs compute capability {major}.{minor} or later"
    return None


def why_unsupported(recipe: Recipe, runtime: RuntimeInfo, device: Device) -> str | None:
    """Why `recipe` is never proposed for this runtime and device, or None if it may be."""
    if recipe.precision == UNKNOWN_PRECISION:
        return None
    if device.compute_capability is not None:
        reason = why_gpu_cannot_run(recipe.precision, recipe.sparsity, device.compute_capability)
        if reason:
            return reason
    described = f"{runtime.backend} {runtime.version}"
    if recipe.precision not in runtime.precisions:
        if recipe.precision == "fp32" and "tf32" in runtime.precisions:
            return f"{described} cannot turn TF32 off for fp32 on this device; ask for tf32"
        return f"{described} does not run {recipe.precision} on this device"
    if recipe.calibrator == "tensorrt" and not runtime.has_own_calibrator:
        return f"{described} has no calibrator of its own"
    if recipe.sparsity and not capabilities(runtime.backend).has_sparse_kernels:
        return f"{described} has no 2:4 sparse kernels"
    return None


Station = DeviceInfo  # Its released name.
