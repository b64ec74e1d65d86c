"""What each backend can do. No other code tests a backend's name.

What differs between versions or devices is in the `RuntimeInfo` that its adapter gives.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

from trtfleet.records.lazy import Registry


@dataclass(frozen=True)
class Capabilities:
    """One backend. Another package adds its own under the entry point `trtfleet.runtimes`."""

    title: str
    # `module:Class`, which the worker calls with the runtime's spec, the device and CUDA or None.
    adapter: str
    install_command: str
    library: str | None = None  # The module that the adapter imports, where it serves several.
    needs_gpu: bool = False
    default_on: Literal["gpu", "cpu"] | None = None  # The first that starts there is used.
    # It runs the model's PyTorch module and no graph, so it is a baseline with nothing to ship.
    runs_module: bool = False
    loads_plugins: bool = False
    has_sparse_kernels: bool = False
    missing_precisions: tuple[str, ...] = ()
    needs_symmetric_qdq: bool = False
    quantizes_for_cpu: bool = False  # Q/DQ go around whole operators, and the rest stays FP32.
    sums_codes_in_fp16: bool = False  # A quantized product can overflow before it is scaled.
    # The GPUs that it is made for, by compute capability; empty for any.
    compute_capabilities: tuple[tuple[int, int], ...] = ()
    gpus_follow_tensorrt_release: bool = False
    build_command: tuple[str, ...] = ()  # Its own tool, with the flags for a strongly typed graph.
    exported_script_runs_it: bool = False
    triton_platform: str | None = None
    needs_fp8_channel_scales: bool = False  # With one weight scale, its convolution saturates.
    # It takes graphs in these precisions, but documents no kernel that would gain from them.
    precisions_without_kernels: tuple[str, ...] = ()
    loads_engines: bool = False  # It can measure a model's `baseline`.


_TENSORRT = Capabilities(
    "TensorRT",
    "trtfleet.engines.tensorrt_backend:TensorRTBackend",
    "pip install tensorrt cuda-bindings",
    library="tensorrt",
    needs_gpu=True,
    default_on="gpu",
    loads_plugins=True,
    loads_engines=True,
    has_sparse_kernels=True,
    needs_symmetric_qdq=True,
    gpus_follow_tensorrt_release=True,
    build_command=("trtexec", "--stronglyTyped"),
    exported_script_runs_it=True,
    triton_platform="tensorrt_plan",
    precisions_without_kernels=("int8_weights",),  # Its weight-only products are INT4's alone.
)
BACKENDS = Registry(
    "trtfleet.runtimes",
    {
        "tensorrt": _TENSORRT,
        "tensorrt-rtx": replace(
            _TENSORRT,
            title="TensorRT-RTX",
            install_command="pip install tensorrt-rtx cuda-bindings",
            library="tensorrt_rtx",
            sums_codes_in_fp16=True,
            compute_capabilities=((7, 5), (8, 0), (8, 6), (8, 9), (12, 0)),
            gpus_follow_tensorrt_release=False,
            build_command=("tensorrt_rtx",),
            triton_platform=None,
            needs_fp8_channel_scales=True,
            precisions_without_kernels=(),
        ),
        "onnxruntime": Capabilities(
            "ONNX Runtime",
            "trtfleet.engines.onnxruntime_backend:OnnxRuntimeBackend",
            "pip install onnxruntime",
            default_on="cpu",
            missing_precisions=("bf16", "fp8"),
            quantizes_for_cpu=True,
            exported_script_runs_it=True,
            triton_platform="onnxruntime_onnx",
        ),
        "torch": Capabilities(
            "PyTorch",
            "trtfleet.engines.torch_backend:TorchBackend",
            "pip install torch cloudpickle",
            runs_module=True,
        ),
    },
)


def capabilities(backend: str | None) -> Capabilities:
    """A stored row may name a backend that is not installed here; that one can do nothing."""
    return BACKENDS.get(backend or "") or Capabilities(str(backend), "", "")


def baseline_backends() -> list[str]:
    return [name for name, it in BACKENDS.items() if it.runs_module]


def default_backends(on_gpu: bool) -> list[str]:
    """What a device tries, in turn, where a campaign names no runtime."""
    return [name for name, it in BACKENDS.items() if it.default_on == ("gpu" if on_gpu else "cpu")]
