"""Runs the real worker under a made-up GPU's name; see standins.py."""

import hashlib
import json
import os
import runpy
import socket
import sys
import time
from dataclasses import replace
from pathlib import Path
from unittest import mock

runpy.run_path(sys.argv[1])["load_package"]()

from trtfleet.actors.worker import service  # noqa: E402
from trtfleet.actors.worker.hardware import Hardware  # noqa: E402
from trtfleet.engines import onnxruntime_backend  # noqa: E402
from trtfleet.records.devices import Device, device_type_of  # noqa: E402
from trtfleet.records.errors import TrialError  # noqa: E402

GPUS = {
    "T4": ("Tesla T4", (7, 5)),
    "A100": ("NVIDIA A100-SXM4-40GB", (8, 0)),
    "RTX4060": ("NVIDIA GeForce RTX 4060", (8, 9)),
}


def open_standin(use_gpu, cuda_binding):
    index = int(os.environ.get("CUDA_VISIBLE_DEVICES") or 0)
    name, capability = GPUS[os.environ.get("STANDIN_GPUS", "T4").split(",")[index]]
    node = os.environ.get("STANDIN_NODE") or os.environ.get("TRTFLEET_CACHE", "")
    card = hashlib.sha256(f"{node}/{name}/{index}".encode()).hexdigest()[:12]
    host = socket.gethostname()
    return Hardware(Device(device_type_of(name), name, f"STANDIN-{card}", host, capability))


def take_fault(folder):
    for waiting in sorted(folder.glob("*.fault"), key=lambda it: it.name.split("-")[1]):
        taken = waiting.with_suffix(".taken")
        try:
            claimed = waiting.rename(waiting.with_suffix(f".{os.getpid()}"))
        except FileNotFoundError:
            continue
        claimed.write_text(str(os.getpid()))
        return claimed.rename(taken)
    return None


def has_quantized_convolution(request):
    import onnx  # Only here: a real worker does without it.

    nodes = onnx.load(request.graph_file).graph.node
    dequantized = {it.output[0] for it in nodes if it.op_type == "DequantizeLinear"}
    return any(it.op_type == "Conv" and it.input[1] in dequantized for it in nodes)


class FaultyService(service.Service):
    poisoned = False

    def start(self, spec, use_gpu):
        device, runtime = super().start(spec, use_gpu)
        if os.environ.get("STANDIN_NO_START"):
            raise RuntimeError("no room for another context")
        self.is_fussy = spec.name == "fussy"
        self.writes_engines = spec.name in ("builder", "compiler")
        if self.writes_engines:
            compiles = spec.name == "compiler"
            runtime = replace(runtime, builds_on_cpu=compiles, options=("cuda_graph",))
        return device, runtime

    def write_what_is_missing(self, request):
        files = {"engine": request.engine_file, "kernels": request.kernels_file}
        missing = [kind for kind, path in files.items() if path and not Path(path).exists()]
        for kind in missing:
            Path(files[kind]).write_bytes(os.urandom(16))
        return {
            "made": missing,
            "given_kernels": bool(files["kernels"]) and not missing,
            "engine_hash": hashlib.sha256(Path(request.engine_file).read_bytes()).hexdigest(),
        }

    def build(self, key, request):
        if self.is_fussy and has_quantized_convolution(request):
            print("[TRT] [E] Myelin: CHECK(dtype == myelinTypeHalf) failed.", file=sys.stderr)
            raise TrialError("build_failed", "TensorRT could not build the engine.")
        if "STANDIN_FAULTS" not in os.environ:
            return super().build(key, request)
        folder = Path(os.environ["STANDIN_FAULTS"])
        folder.mkdir(parents=True, exist_ok=True)
        marker = take_fault(folder)
        kind = marker.name.split("-")[0] if marker else None
        while kind == "hang" or (kind == "pause" and marker.exists()):
            time.sleep(0.05)
        if kind == "abort":
            print("Assertion failed in the stand-in builder", file=sys.stderr)
            os.abort()
        if kind == "out_of_memory":
            raise RuntimeError("CUDA failed with CUDA_ERROR_OUT_OF_MEMORY")
        self.poisoned |= kind == "poison"
        self.check_context()
        columns = super().build(key, request)
        device = self._hardware.device
        entry = {
            "device_type": device.device_type,
            "device_uuid": device.uuid,
            "host": device.host,
            "precision": request.precision,
            "batch_size": request.batch_size,
            "pid": os.getpid(),
        }
        if self.writes_engines:
            entry |= self.write_what_is_missing(request)
        with (folder / "builds.log").open("a") as log:
            log.write(json.dumps(entry) + "\n")
        return columns

    def offload(self, offload, results_folder):
        marker = Path(os.environ.get("STANDIN_FAULTS", ""), "offloads")
        kind = marker.read_text() if marker.exists() else None
        while kind == "hang":
            time.sleep(0.05)
        if kind == "abort":
            os.abort()
        if kind != "wrong":
            return super().offload(offload, results_folder)
        from trtfleet.engines.torch_operators import OPERATORS

        with mock.patch.dict(OPERATORS, MatMul=lambda a, b: a.bfloat16().float() @ b):
            return super().offload(offload, results_folder)

    def unload(self):
        self.check_context()
        super().unload()

    def check_context(self):
        """Like a real CUDA error, the poison fails every later call in its process."""
        if self.poisoned:
            raise RuntimeError("CUDA failed with CUDA_ERROR_ILLEGAL_ADDRESS")


onnxruntime_backend.OnnxRuntimeBackend.compile = lambda *_: {"build_cache": "cold"}
service.open_hardware = open_standin
service.Service = FaultyService
onnxruntime_backend.cpu_threads = lambda: 1  # Several stand-ins share this machine's cores.
service.serve(int(sys.argv[2]))
