"""The worker's requests, served one at a time over a socket to its supervisor."""

from __future__ import annotations

import ctypes
import faulthandler
import gc
import os
import pickle
import signal
import sys
import traceback
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn, cast

from trtfleet.actors.worker.hardware import open_hardware
from trtfleet.actors.worker.measuring import Window, WindowPlan, measure_window
from trtfleet.actors.worker.outputs import write_outputs
from trtfleet.actors.worker.server import Server
from trtfleet.engines import BuildRequest, Engine, open_backend
from trtfleet.engines.interface import Compiler, ServingBackend
from trtfleet.records.batching import LoadTest, Profile
from trtfleet.records.devices import Device
from trtfleet.records.errors import TrialError, TrtfleetError
from trtfleet.records.layers import Layer
from trtfleet.records.offloads import Offload
from trtfleet.records.runtimes import RuntimeInfo, RuntimeSpec
from trtfleet.records.samples import Array, Batch, read_batches

PICKLE_PROTOCOL = 5  # The newest that Python 3.10 reads.
_PR_SET_PDEATHSIG = 1


class Service:
    """One runtime on one device. Several engines may be loaded, each under a key."""

    def __init__(self) -> None:
        self._engines: dict[int, tuple[Engine, BuildRequest]] = {}
        self.servers: dict[int, Server] = {}

    def open_device(self, use_gpu: bool, cuda_binding: str | None) -> Device:
        self._hardware = open_hardware(use_gpu, cuda_binding)
        return self._hardware.device

    def start(self, spec: RuntimeSpec, use_gpu: bool) -> tuple[Device, RuntimeInfo]:
        device = self.open_device(use_gpu, spec.cuda_binding)
        self._backend = open_backend(spec, device, self._hardware.cuda)
        return device, self._backend.info

    def ping(self) -> None:
        """The reply shows that the worker is alive."""

    def build(self, key: int, request: BuildRequest) -> dict[str, Any]:
        if request.compile_only:
            return cast(Compiler, self._backend).compile(request)
        engine = self._backend.build(request)
        self._engines[key] = engine, request
        cuda = self._hardware.cuda
        return {**engine.columns, "cuda_binding": cuda.binding if cuda else None}

    def evaluate(
        self,
        key: int,
        samples_folder: str,
        outputs_file: str,
        rows: Sequence[int] | None,
        profile: Profile | None = None,
    ) -> None:
        """Run every sample, or those in `rows`; then leave the first batch in place for timing.

        A `profile` is one of the open server's.
        """
        engine, request = self._engine(key, profile)
        with open(outputs_file, "wb") as file:
            for batch in _batches(request, samples_folder, profile, rows):
                write_outputs(file, batch.size, engine.infer(batch.tensors), request.outputs)
        self.feed(key, samples_folder, profile)

    def feed(self, key: int, samples_folder: str, profile: Profile | None = None) -> None:
        """Put the first batch in place for timing."""
        engine, request = self._engine(key, profile)
        engine.infer(next(_batches(request, samples_folder, profile)).tensors)

    def _engine(self, key: int, profile: Profile | None) -> tuple[Engine, BuildRequest]:
        engine, request = self._engines[key]
        return self.servers[key].engine(profile) if profile else engine, request

    def open_server(
        self, key: int, samples_folder: str, lengths: Sequence[int | None], instances: int
    ) -> int:
        """Gives how many of the instances fit."""
        backend, request = cast(ServingBackend, self._backend), self._engines[key][1]

        def batch_for(profile: Profile) -> dict[str, Array]:
            return next(_batches(request, samples_folder, profile)).tensors

        self.servers[key] = Server(backend, request, lengths, instances, batch_for)
        return self.servers[key].instances

    def batch_times_ms(self, key: int, profile: Profile, window_s: float) -> dict[int, float]:
        return self.servers[key].batch_times_ms(profile, window_s)

    def request_p99_ms(self, key: int, test: LoadTest) -> float:
        return self.servers[key].request_p99_ms(test)

    def close_server(self, key: int) -> None:
        self.servers.pop(key).close()
        gc.collect()

    def measure(self, key: int, plan: WindowPlan) -> Window:
        return measure_window(self._engines[key][0], self._hardware.sensors, plan)

    def layers(self, key: int) -> list[Layer]:
        return self._engines[key][0].layers()

    def ready_for_offloads(self) -> None:
        from trtfleet.engines import torch_offloads  # Other workers do without torch and onnx.

        torch_offloads.get_ready("cuda" if self._hardware.cuda else "cpu")

    def offload(self, offload: Offload, results_folder: str) -> None:
        from trtfleet.engines import torch_offloads

        torch_offloads.carry_out(
            offload, "cuda" if self._hardware.cuda else "cpu", Path(results_folder)
        )

    def unload(self) -> None:
        """Free every engine. Raises if an earlier fault has poisoned the CUDA context."""
        if self._hardware.cuda:
            self._hardware.cuda.synchronize()
        while self.servers:
            self.servers.popitem()[1].close()
        while self._engines:
            self._engines.popitem()[1][0].close()
        gc.collect()


def _batches(
    request: BuildRequest, folder: str, profile: Profile | None, rows: Sequence[int] | None = None
) -> Iterator[Batch]:
    size = profile.batch_size if profile else request.batch_size
    batches = read_batches(Path(folder), request.inputs, size, pad=True, rows=rows, read_only=True)
    for batch in batches:
        for name, shape in request.profile_shapes()[profile].items() if profile else ():
            if batch.tensors[name].shape != shape:  # Padding is cut off.
                batch.tensors[name] = batch.tensors[name][tuple(map(slice, shape))].copy()
        yield batch


def serve(descriptor: int) -> NoReturn:
    """Answer each (method, arguments) with (result, None) or (None, error) until hung up on."""
    if sys.platform == "linux":
        # A hung build never reads the socket again, so only the kernel can end it with its parent.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    for number in (signal.SIGINT, signal.SIGTERM):  # Sent to a whole job, they are the driver's.
        signal.signal(number, signal.SIG_IGN)
    faulthandler.enable()
    connection, service = Connection(descriptor), Service()
    try:
        while True:
            method, arguments = pickle.loads(connection.recv_bytes())
            reply = _answer(service, method, arguments)
            connection.send_bytes(pickle.dumps(reply, PICKLE_PROTOCOL))
    except (EOFError, OSError):
        os._exit(0)  # Tearing down CUDA libraries in Python's order can abort.


def _answer(service: Service, method: str, arguments: tuple[Any, ...]) -> tuple[Any, Any]:
    try:
        return getattr(service, method)(*arguments), None
    except TrtfleetError as error:
        return None, error
    except Exception as error:
        # As text: the supervisor may lack the library that defines the exception.
        message = "".join(traceback.format_exception_only(error)).strip()
        place = traceback.extract_tb(error.__traceback__)[-1]
        status = "build_failed" if method == "build" else "crashed"
        return None, TrialError(status, f"{message} ({Path(place.filename).name}:{place.lineno})")
