"""GPUs that answer from a formula, for tests of what the driver decides.

The models, rewrites, Optuna studies and the store are real. test_end_to_end.py covers Ray.
"""

import hashlib
import json
import tempfile
import threading
import uuid
from contextlib import nullcontext
from dataclasses import dataclass, field
from datetime import datetime, timezone
from pathlib import Path

import optuna

from trtfleet import cluster
from trtfleet.records.config import PRECISIONS
from trtfleet.records.devices import Device
from trtfleet.records.layers import Layer
from trtfleet.records.runtimes import DeviceInfo, GraphTarget, RuntimeInfo
from trtfleet.records.trial import ENGINE_FILE, TrialResult

CAPABILITIES = {"T4": (7, 5), "A100": (8, 0), "RTX4060": (8, 9), "CPU": None}
OPTIONS = ("workspace_mib", "optimization_level", "cuda_graph")
_COST = {"fp32": 4.0, "tf32": 3.0, "fp16": 2.0, "bf16": 2.1, "int8": 1.0}


def station(device_type="T4", card="0", runtimes=(("trt", "tensorrt"),)):
    capability = CAPABILITIES[device_type]
    device = Device(device_type, device_type, f"{device_type}-{card}", f"host-{card}", capability)
    found = [
        RuntimeInfo(
            name,
            backend,
            "10.0",
            GraphTarget(compute_capability=capability),
            PRECISIONS,
            OPTIONS if backend == "tensorrt" else (),
        )
        for name, backend in runtimes
    ]
    return DeviceInfo(device, tuple(found))


def figures(config):
    """Lower precision is faster and less accurate; keeping layers in float undoes both."""
    recipe = config.recipe
    share = recipe.keep_float_share or 0
    cost = _COST.get(recipe.precision, 1.5) + share - 0.01 * (config.optimization_level or 0)
    latency_ms = 0.5 + 0.1 * cost * config.batch_size
    drop = max(0.05 - 0.1 * share, 0) if recipe.precision == "int8" else 0.0
    return {
        "status": "ok",
        "latency_ms": latency_ms,
        "latency_p99_ms": 1.1 * latency_ms,
        "throughput_per_s": 1000 * config.batch_size / latency_ms,
        "accuracy": 0.8 - drop,
        "accuracy_metric": "top1",
        "accuracy_drop": drop,
        "energy_mj_per_sample": 50 * latency_ms / config.batch_size,
        "timer": "cuda_events",
        "transfer_mode": "device",
    }


def slowed(columns, factor):
    columns["latency_ms"] *= factor
    columns["throughput_per_s"] /= factor


def failed(columns, status, error="no kernel"):
    for name in ("latency_ms", "throughput_per_s", "accuracy", "energy_mj_per_sample"):
        columns[name] = None
    columns.update(status=status, error=error)


@dataclass
class Slot:
    device_info: DeviceInfo
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    stage: str | None = None
    told_late: list = field(default_factory=list)

    def build_ahead(self, requests):
        self.told_late.append(requests)


@dataclass
class Call:
    """One measurement. A script may change its columns or give its layers, or raise."""

    slot: Slot
    request: object
    confirming: bool
    columns: dict
    layers: tuple | None = None

    @property
    def config(self):
        return self.request.config

    @property
    def card(self):
        return self.slot.device_info.device.uuid


class ScriptedFleet:
    def __init__(self, monkeypatch, scratch):
        self.stations = [station()]
        self.script = lambda call: None
        self.calls, self.rewrites, self.released, self.rounds = [], [], [], []
        self.announced = []
        self.is_ready_early = False  # While the models are prepared.
        self._scratch = scratch
        self._lock = threading.Lock()
        monkeypatch.setattr(cluster, "connect", lambda address: nullcontext())
        monkeypatch.setattr(cluster, "would_be_private", lambda address: False)
        monkeypatch.setattr(cluster, "Fleet", lambda *_: self)
        monkeypatch.setattr(cluster, "on_cpu", self.on_cpu)
        monkeypatch.setattr(cluster, "list_devices", lambda *_: self.stations)

    def __enter__(self):
        self._slots = list(map(Slot, self.stations))
        self.calls.clear()
        self.rewrites.clear()
        return self

    def __exit__(self, *_):
        pass

    def on_cpu(self, function, *arguments, is_brief=False):
        self.rewrites.append(arguments)
        return function(*arguments)

    def slots(self):
        return list(self._slots)

    def claiming(self, expects_offloads):
        return nullcontext()

    def gpus(self):
        return [Slot(it) for it in self.stations if self.is_ready_early and it.device.is_gpu]

    await_gpus = gpus

    def awaited(self):
        return []

    def join(self, new):
        with self._lock:
            self._slots.append(Slot(new))

    def lose(self, slot):
        self._remove(slot)
        raise cluster.SlotLost("Lost the actor.")

    def release(self, slot, wait=True):
        self.released.append(slot.device_info.device.uuid)
        self._remove(slot)

    def run(self, slot, request, *upcoming):
        self.announced.append((slot.device_info.device.uuid, request, upcoming))
        return self._measure(slot, request, confirming=False)

    def confirm(self, slot, requests):
        self.rounds.append([request.config for request in requests])
        return [self._measure(slot, request, confirming=True) for request in requests]

    def _remove(self, slot):
        with self._lock:
            self._slots = [other for other in self._slots if other is not slot]

    def _measure(self, slot, request, confirming):
        config, workload = request.config, request.workload
        (runtime,) = (it for it in slot.device_info.runtimes if it.name == config.runtime)
        engine = (
            (request.engine / ENGINE_FILE).read_bytes() if request.engine else uuid.uuid4().bytes
        )
        columns = {
            **config.columns(),
            **slot.device_info.device.columns(),
            **figures(config),
            "started_at": datetime.now(timezone.utc),
            "model_hash": workload.model_hash,
            "data_hash": workload.data_hash,
            "input_shapes": json.dumps(workload.input_shapes(config.batch_size)),
            "backend": runtime.backend,
            "runtime_version": runtime.version,
            "accuracy_metric": workload.metric,
            "engine_hash": hashlib.sha256(engine).hexdigest(),
        }
        call = Call(slot, request, confirming, columns)
        self.calls.append(call)
        self.script(call)
        if columns["status"] != "ok":
            return TrialResult(columns)
        folder = Path(tempfile.mkdtemp(dir=self._scratch))
        (folder / ENGINE_FILE).write_bytes(engine)
        layers = (
            Layer("first+relu", onnx_nodes=("first", "relu"), time_ms=0.8 * columns["latency_ms"]),
            Layer("second", onnx_nodes=("second",), time_ms=0.2 * columns["latency_ms"]),
        )
        return TrialResult(columns, layers if call.layers is None else call.layers, folder)


def stored_studies(out):
    """By device type."""
    storage = out if "://" in str(out) else f"sqlite:///{out}/studies.db"
    names = optuna.get_all_study_names(storage)
    studies = [optuna.load_study(study_name=name, storage=storage) for name in names]
    by_type = {study.user_attrs["device_type"]: study for study in studies}
    assert len(by_type) == len(studies)
    return by_type
