"""The PyTorch worker that carries out offloads on a runner's GPU."""

from __future__ import annotations

import shutil
import tempfile
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from trtfleet.actors.supervisor import Worker
from trtfleet.records.errors import TrialError, TrtfleetError
from trtfleet.records.offloads import Offload, OffloadResult
from trtfleet.records.runtimes import RuntimeSpec

_READY_TIMEOUT_S = 120.0


class Offloader:
    """It runs in the actor's own Python or, failing that, in one of the `runtimes`'."""

    def __init__(self, runtimes: Sequence[RuntimeSpec]) -> None:
        places: list[tuple[str | None, str | None]]
        places = [(None, runtimes[0].cuda_binding if runtimes else None)]
        places += [(it.python, it.cuda_binding) for it in runtimes if it.python]
        specs = (RuntimeSpec("preparation", "torch", *it) for it in dict.fromkeys(places))
        self._workers = [Worker(spec, use_gpu=True) for spec in specs]
        self._starting: threading.Thread | None = None
        self._is_closed = False

    @property
    def is_running(self) -> bool:
        return any(it.is_running for it in self._workers)

    def start_ahead(self) -> None:
        """Start in the background, since importing PyTorch and opening the GPU take seconds."""

        def start() -> None:
            with suppress(TrtfleetError, OSError):  # An offload will say why.
                self._started()

        self._starting = threading.Thread(target=start, daemon=True)
        self._starting.start()

    def await_start(self) -> None:
        """No CUDA context may be made during a measurement."""
        if self._starting:
            self._starting.join()

    def run(self, offload: Offload) -> OffloadResult:
        """Raises `TrialError` where this offload fails, and `TrtfleetError` where any would."""
        self.await_start()
        worker, began_s = self._started(), time.perf_counter()
        folder = Path(tempfile.mkdtemp(prefix="trtfleet-offload-"))
        try:
            worker.call("offload", offload, str(folder), timeout_s=offload.timeout_s)
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        return OffloadResult(folder, time.perf_counter() - began_s)

    def stop(self) -> None:
        """Leave the GPU, until the next offload."""
        self.await_start()
        for worker in self._workers:
            worker.stop()

    def close(self) -> None:
        self._is_closed = True
        for worker in self._workers:
            worker.interrupt()
        self.stop()
        for worker in self._workers:
            worker.close()

    def _started(self) -> Worker:
        causes = []
        for worker in sorted(self._workers, key=lambda it: not it.is_running):
            try:
                if self._is_closed:
                    raise TrialError("crashed", "The device was given back.")
                worker.start()
                worker.call("ready_for_offloads", timeout_s=_READY_TIMEOUT_S)
                return worker
            except TrtfleetError as error:
                worker.stop()
                causes.append(str(error))
        raise TrtfleetError(" ".join(causes))
