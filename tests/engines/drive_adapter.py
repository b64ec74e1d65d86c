"""Takes the TensorRT adapter through all its paths, on a twin of the bindings that are importable.

    python drive_adapter.py BACKEND MODULE FOLDER

It prints the adapter's lines that ran, and the names that the bindings have.
"""

import importlib
import json
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np

from testbed.tensorrt_twin import Twin
from trtfleet.engines import tensorrt_backend, tensorrt_builder, tensorrt_engine
from trtfleet.engines.cuda import Cuda
from trtfleet.engines.interface import BuildRequest
from trtfleet.records.batching import Profile
from trtfleet.records.capabilities import BACKENDS
from trtfleet.records.devices import Device
from trtfleet.records.errors import TrialError
from trtfleet.records.runtimes import RuntimeSpec
from trtfleet.records.samples import Batch
from trtfleet.records.workload import TensorSpec

backend_name, module_name, folder = sys.argv[1:]
real = importlib.import_module(module_name)
ran = set()
# An input, an output, and an output whose shape depends on the data.
SHAPES = {"x": (2, 4), "y": (2, 4), "found": (-1,)}


def trace(frame, *_):
    if "trtfleet/engines/" not in frame.f_code.co_filename:
        return None
    ran.add((Path(frame.f_code.co_filename).name, frame.f_lineno))
    return trace


def call_back(method, *arguments):
    """As TensorRT would."""
    for override in twin.overrides:
        if hasattr(override, method):
            getattr(override, method)(*arguments)
    return True


answers = {
    "later overrides": ["reallocate_output_async"] * real.__version__.startswith("8."),
    "get_plugin_registry": lambda: twin.instance(real.IPluginRegistry),
    "IPluginRegistry.load_library": lambda _: 1,
    "OnnxParser.parse_from_file": lambda file: file != "refused.onnx",
    "OnnxParser.get_error": lambda _: "an error",
    "ITensor.name": lambda: "x",
    "ITensor.shape": lambda: (-1, 4),
    "ITensor.dtype": lambda: real.DataType.FLOAT,
    "ITensor.is_shape_tensor": lambda: False,
    "ILayer.name": lambda: "layer",
    "ILayer.type": lambda: real.LayerType.NON_ZERO,
    "ICudaEngine.num_io_tensors": lambda: len(SHAPES),
    "ICudaEngine.get_tensor_name": list(SHAPES).__getitem__,
    "ICudaEngine.get_tensor_dtype": lambda _: real.DataType.FLOAT,
    "ICudaEngine.get_tensor_shape": lambda _: (-1, 4),
    "ICudaEngine.get_tensor_mode": lambda name: real.TensorIOMode(1 if name == "x" else 2),
    "ICudaEngine.get_tensor_format": lambda _: real.TensorFormat.LINEAR,
    "ICudaEngine.get_tensor_profile_shape": lambda *_: [(1, 4), (2, 4), (8, 4)],
    "IExecutionContext.get_tensor_shape": SHAPES.__getitem__,
    "ICudaEngine.create_engine_inspector": lambda: twin.instance(real.EngineInspector),
    "IExecutionContext.execute_async_v3": lambda _: call_back("report_layer_time", "layer", 1.0),
    "EngineInspector.get_engine_information": lambda _: '{"Layers": []}',
}
twin = Twin(real, answers)
sys.modules[BACKENDS[backend_name].library] = twin.module
cuda = mock.create_autospec(Cuda, instance=True, stream=1)
cuda.allocate.return_value = 1
cuda.allocate_pinned.side_effect = lambda size_bytes: np.zeros(size_bytes, np.uint8)
cuda.on_new_stream.return_value = cuda
tensorrt_backend.ctypes = mock.Mock()  # A plugin library.
tensorrt_engine.capture_graph = lambda _, enqueue: enqueue
inputs = {"x": np.zeros(SHAPES["x"], np.float32)}
tensorrt_builder.read_batches = lambda *_, **__: iter([Batch(2, inputs)])


def open_backend():
    device = Device("T4", "Tesla T4", "GPU-0", "host", (7, 5))
    spec = RuntimeSpec("twin", backend_name, plugins=("plugin.so",))
    return tensorrt_backend.TensorRTBackend(spec, device, cuda)


sys.settrace(trace)
backend, shapes = open_backend(), {"x": SHAPES["x"]}
plain = BuildRequest("model.onnx", shapes, "fp32")
full = replace(
    plain,
    precision="int8",
    sparsity=True,
    workspace_mib=64,
    optimization_level=3,
    fp32_nodes=("layer",),
    shape_ranges={"x": ((1, 4), (2, 4), (8, 4))},
    engine_file=f"{folder}/engine",
    kernels_file=f"{folder}/kernels.cache",
    calibration_folder=folder if backend.info.has_own_calibrator else None,
)
served = replace(full, profiles={Profile(size): (shapes,) * 3 for size in (2, 1)})
if backend.info.builds_on_cpu:
    backend.compile(full)
engines = [backend.build(it) for it in (full, plain, served)]
engines += backend.instance(served, list(served.profiles))
with suppress(TrialError):
    backend.build(replace(plain, graph_file="refused.onnx"))
x, *outputs = (TensorSpec(name, "float32", ("batch", 4), 0) for name in SHAPES)
existing = replace(full, is_existing=True, inputs=(x,), outputs=tuple(outputs))
engines.append(backend.build(existing))
for change in ({"input_shapes": {"x": (9, 4)}}, {"outputs": ()}):
    with suppress(TrialError):
        backend.build(replace(existing, **change))
# Another card has added to the timing cache, and this graph's shapes are fixed.
answers |= {"ITensor.shape": lambda: (2, 4), "ITimingCache.serialize": lambda: b"another's"}
open_backend().build(plain)
del SHAPES["found"]
engines.append(backend.build(replace(plain, cuda_graph=True)))
for engine in engines:
    engine.infer(inputs), engine.launch(), engine.is_done(), engine.run_times(True)
    engine._enqueue(), engine.layers(), engine.close()

call_back("reallocate_output_async", "found", 0, 64, 1, 1)
call_back("notify_shape", "found", (3,))
call_back("get_batch", ["x"])
sys.settrace(None)
names = {name: dir(it) for name, it in vars(real).items() if not name.startswith("_")}
print(json.dumps({"ran": sorted(ran), "names": names}))
