"""Keeps one worker process alive, and turns its hangs and deaths into typed failures."""

from __future__ import annotations

import contextlib
import os
import pickle
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import Any

import psutil

from trtfleet.actors.builder_log import FEED
from trtfleet.actors.worker import launch
from trtfleet.actors.worker.service import PICKLE_PROTOCOL
from trtfleet.records.capabilities import capabilities
from trtfleet.records.devices import Device
from trtfleet.records.errors import InputError, TrialError, TrtfleetError
from trtfleet.records.runtimes import RuntimeInfo, RuntimeSpec

_START_TIMEOUT_S = 300.0
_UNLOAD_TIMEOUT_S = 60.0
_MESSAGE_LIMIT = 3000
_LOG_LIMIT_BYTES = 4 << 20  # For one call.
_FEED_INTERVAL_S = 0.25
_BACKGROUND_NICENESS = 10
_OUT_OF_MEMORY = re.compile(
    r"out[ _]?of[ _]?memory|MemoryError|bad_alloc|MemoryAllocation|failed to allocate", re.I
)
# These CUDA errors are sticky: every later call in the process fails too.
_POISONED = re.compile(r"illegal[ _](memory|address|instruction)|launch[ _]fail|misaligned", re.I)
# After these the worker's state is unknown, so it is replaced.
_FAULTS = ("out_of_memory", "timeout", "crashed")


class Worker:
    """One runtime's process. It starts on demand, so also after a fault."""

    def __init__(self, spec: RuntimeSpec, use_gpu: bool, in_background: bool = False) -> None:
        """One that is `in_background` yields its cores to others, and may be suspended."""
        self.spec, self._use_gpu, self._in_background = spec, use_gpu, in_background
        self._suspensions: tuple[float, float | None] = 0.0, None  # Their sum; the latest's start.
        self.logged = ""
        self._process: subprocess.Popen[bytes] | None = None
        self._groups: set[int] = set()  # The process groups of one that is in the background.
        # Linux ends the worker when the *thread* that started it ends, so that thread must last.
        self._starter = ThreadPoolExecutor(1, thread_name_prefix="worker-parent")

    @property
    def is_running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def start(self) -> tuple[Device, RuntimeInfo]:
        """Raises `TrtfleetError` with the cause where the device or the runtime is unusable."""
        if not self._answers():
            self.stop()
            self._spawn()
            try:
                self._identity: tuple[Device, RuntimeInfo] = self.call(
                    "start", self.spec, self._use_gpu, timeout_s=_START_TIMEOUT_S
                )
            except TrtfleetError as error:
                self.stop()
                kind = InputError if isinstance(error, InputError) else TrtfleetError
                place = f"Runtime {self.spec.name!r} on {socket.gethostname()}"
                raise kind(f"{place}: {error}") from None
            if self._in_background and (process := self._process):
                # Found once: the search reads all of /proc, and each trial suspends each builder.
                self._groups = _groups_of(process)
        return self._identity

    def identify_device(self) -> Device:
        """Open the device alone, with no runtime, in a process that then ends."""
        self.stop()
        self._spawn()
        try:
            device: Device = self.call(
                "open_device", self._use_gpu, self.spec.cuda_binding, timeout_s=_START_TIMEOUT_S
            )
            return device
        finally:
            self.stop()

    def call(self, method: str, *arguments: Any, timeout_s: float, label: str = "") -> Any:
        """Run one of `Service`'s methods. Raises `TrialError` with the runtime's own message.

        What the runtime logs meanwhile is in `logged` afterwards. With a `label`, it also goes to
        a driver that follows the log.
        """
        log_start = self._fed_bytes = self._log_bytes()
        self.logged = ""
        # Only a build: waking up would disturb a measurement on the CPU.
        is_live = label and method == "build" and FEED.is_followed
        try:
            self._connection.send_bytes(pickle.dumps((method, arguments), PICKLE_PROTOCOL))
            if self._answers_within(timeout_s, label if is_live else None):
                result, error = pickle.loads(self._connection.recv_bytes())
            else:
                key = "build_timeout_s" if method == "build" else "run_timeout_s"
                error = TrialError(
                    "timeout",
                    f"The worker's {method} step did not finish in {timeout_s:g} s. "
                    f"If it was only slow, raise measurement.{key}.",
                )
        except (EOFError, OSError):
            error = TrialError("crashed", f"The worker {self._cause_of_death()} during {method}.")
        if not self._log.closed:  # Another thread may have stopped the worker.
            self.logged = self._read_log(log_start)
            if label and FEED.is_followed:
                FEED.add(label, self._read_log(self._fed_bytes))
        if error is None:
            return result
        if isinstance(error, TrialError):
            error = self._explained(error)
            if error.status in _FAULTS:
                self.stop()
        raise error

    def unload(self) -> None:
        """Free the engines. A worker that cannot, as after a CUDA error, is stopped."""
        if self.is_running:
            with contextlib.suppress(TrialError):
                self.call("unload", timeout_s=_UNLOAD_TIMEOUT_S)

    def stop(self) -> None:
        if self._process is None:
            return
        process, self._process = self._process, None
        _kill(process)
        # A process stuck in the driver may outlive even SIGKILL.
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_UNLOAD_TIMEOUT_S)
        self._connection.close()
        self._log.close()

    def interrupt(self) -> None:
        """From another thread: fail the call that is under way."""
        if process := self._process:
            _kill(process)

    def suspend(self) -> None:
        """Take a started background worker off the CPU until `resume`, from any thread."""
        self._suspensions = self._suspensions[0], time.perf_counter()
        self._signal_groups(signal.SIGSTOP)

    def resume(self) -> None:
        self._signal_groups(signal.SIGCONT)
        self._suspensions = time.perf_counter() - self.clock_s(), None

    def clock_s(self) -> float:
        """A clock that stands still while the worker is suspended."""
        earlier_s, since_s = self._suspensions
        return (since_s or time.perf_counter()) - earlier_s

    def close(self) -> None:
        self.stop()
        self._starter.shutdown()

    def _signal_groups(self, number: int) -> None:
        process = self._process
        for group in self._groups if process and process.poll() is None else ():
            with contextlib.suppress(OSError):
                os.killpg(group, number)

    def _answers_within(self, timeout_s: float, label: str | None = None) -> bool:
        deadline_s, longest_s = self.clock_s() + timeout_s, _FEED_INTERVAL_S if label else timeout_s
        while not self._connection.poll(max(min(deadline_s - self.clock_s(), longest_s), 0.01)):
            if self.clock_s() >= deadline_s:
                return False
            if label:
                new = os.pread(self._log.fileno(), _LOG_LIMIT_BYTES, self._fed_bytes)
                whole_lines = new[: new.rfind(b"\n") + 1]
                self._fed_bytes += len(whole_lines)
                FEED.add(label, whole_lines.decode(errors="replace"))
        return True

    def _log_bytes(self) -> int:
        return os.fstat(self._log.fileno()).st_size

    def _read_log(self, start: int) -> str:
        """From that offset on. Of a very long log, the beginning and the end."""
        file, end, half = self._log.fileno(), self._log_bytes(), _LOG_LIMIT_BYTES // 2
        if end - start <= _LOG_LIMIT_BYTES:
            return os.pread(file, end - start, start).decode(errors="replace")
        ends = os.pread(file, half, start), os.pread(file, half, end - half)
        return b"\n[...]\n".join(ends).decode(errors="replace")

    def _answers(self) -> bool:
        # A killed process counts as running until its last thread has left, which CUDA delays.
        if self.is_running:
            with contextlib.suppress(TrialError):
                self.call("ping", timeout_s=_UNLOAD_TIMEOUT_S)
        return self.is_running

    def _spawn(self) -> None:
        python = shutil.which(os.path.expanduser(self.spec.python or sys.executable))
        if python is None:
            raise InputError(
                f"Runtime {self.spec.name!r}: {self.spec.python} is not a program on "
                f"{socket.gethostname()}. Set its `python` to an interpreter that every node has."
            )
        environment = {**os.environ, "PYTHONUNBUFFERED": "1"}
        environment.pop("NVIDIA_TF32_OVERRIDE", None)  # It would overrule the row's precision.
        environment.setdefault("CUDA_MODULE_LOADING", "LAZY")
        if python != sys.executable:
            environment.pop("PYTHONPATH", None)  # Its packages are built for this interpreter.
        elif not capabilities(self.spec.backend).adapter.startswith("trtfleet."):
            # Another package's runtime may lie on a path that the driver added for itself.
            environment["PYTHONPATH"] = os.pathsep.join(sys.path)
        # Append mode, since both processes share one file offset.
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        ours, theirs = socket.socketpair()
        with ours, theirs:
            self._process = self._starter.submit(
                lambda: subprocess.Popen(
                    [python, launch.__file__, str(theirs.fileno())],
                    pass_fds=[theirs.fileno()],
                    stdin=subprocess.DEVNULL,
                    stdout=self._log,
                    stderr=self._log,
                    env=environment,
                    # The system ends a stopped group whose parent dies, a wrapper's children too.
                    process_group=0 if self._in_background else None,
                )
            ).result()
            self._connection = Connection(ours.detach())
        if self._in_background:
            with contextlib.suppress(OSError):  # This process may be nicer still.
                os.setpriority(os.PRIO_PROCESS, self._process.pid, _BACKGROUND_NICENESS)

    def _cause_of_death(self) -> str:
        try:
            code = self._process.wait(5) if self._process else 0
        except subprocess.TimeoutExpired:
            return "hung up"
        if code >= 0:
            return f"exited with status {code}"
        return f"was ended by signal {-code} ({signal.strsignal(-code)})"

    def _explained(self, error: TrialError) -> TrialError:
        """`error` with what the runtime logged during the call."""
        lines = [line for line in self.logged.splitlines() if "[TRT] [I]" not in line]
        # TensorRT marks errors with [E]; 8.5 also logs a harmless one about its timing cache.
        errors = [line for line in lines if "[E]" in line and "will not be used" not in line]
        if not errors:
            errors = [line for line in lines if line.strip() and not line.startswith("Extension ")]
        logged = "\n".join(dict.fromkeys(re.sub(r"^\[[^]]*\] \[TRT\] ", "", e) for e in errors))
        message = f"{error}\n{_shortened(logged)}".strip()
        if error.status in ("build_failed", "crashed"):
            for pattern, status in ((_POISONED, "crashed"), (_OUT_OF_MEMORY, "out_of_memory")):
                if pattern.search(message):
                    return TrialError(status, message)
        return TrialError(error.status, message)


def _descendants(process: subprocess.Popen[bytes]) -> list[psutil.Process]:
    """A runtime's `python` may be a wrapper that keeps the real worker as its child."""
    with contextlib.suppress(psutil.Error):
        return psutil.Process(process.pid).children(recursive=True)
    return []


def _groups_of(leader: subprocess.Popen[bytes]) -> set[int]:
    """Its own, and any that a wrapper such as `timeout` has begun."""
    groups = {leader.pid}
    for child in _descendants(leader):
        with contextlib.suppress(ProcessLookupError):
            groups.add(os.getpgid(child.pid))
    return groups


def _kill(process: subprocess.Popen[bytes]) -> None:
    if process.poll() is None:
        for child in _descendants(process):
            with contextlib.suppress(psutil.Error):
                child.kill()
        process.kill()


def _shortened(text: str) -> str:
    half = _MESSAGE_LIMIT // 2
    return text if len(text) <= _MESSAGE_LIMIT else f"{text[:half]}\n[...]\n{text[-half:]}"
