"""Asking the campaign for a GPU where that would pay, and holding what it gives to the CPU's."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from multiprocessing.connection import Client
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from trtfleet.graphs.session import thread_count
from trtfleet.records.offloads import Offload

logger = logging.getLogger(__name__)

# Rough rates of a server's CPU. They only choose where a run is made.
_FLOPS_OF_A_THREAD = 3e10
_REDUCED_BYTES_PER_S = 1.5e9  # In numpy, on one thread.
_LOADED_PARAMETERS_PER_S = 5e7
_OVERHEAD_S = 3.0  # Of an offload, with its check.
_LEAST_TIMEOUT_S = 120.0
_BATCH_BYTES = 4e9  # Of all of a batch's tensors, of which few are in memory together.
_USUAL_BATCH_SIZE, MAX_BATCH_SIZE = 8, 64
_Expected = TypeVar("_Expected")


@dataclass(frozen=True)
class GpuAccess:
    """How a process on the driver's machine reaches `search.lending.Lender`."""

    address: Any
    key: bytes
    is_wanted: bool | None = None  # `hardware.prepare_on_gpu`
    cpu_references: frozenset[str] = frozenset()  # The models whose reference must be the CPU's.

    @property
    def is_allowed(self) -> bool:
        return self.is_wanted is not False

    @contextmanager
    def granted(self, find_gpu: Callable[[], bool] = lambda: True) -> Iterator[None]:
        """For this thread. `find_gpu` is called before each offload, and may refuse it."""
        token = _granted.set((self, find_gpu))
        try:
            yield
        finally:
            _granted.reset(token)

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        with self.granted():
            return function(*arguments)


_granted: ContextVar[tuple[GpuAccess, Callable[[], bool]]] = ContextVar("gpu_access")
_NO_ACCESS = GpuAccess(None, b""), lambda: False


class Offloaded(NamedTuple):
    """Results that the CPU has borne out."""

    folder: Path
    device_name: str


def cpu_only_key() -> list[str]:
    """For cache keys: a campaign that forbids the GPU gets nothing that one may have made."""
    return [] if _granted.get(_NO_ACCESS)[0].is_allowed else ["cpu only"]


def needs_cpu_reference(model: str) -> bool:
    return bool(cpu_only_key()) or model in _granted.get(_NO_ACCESS)[0].cpu_references


def cpu_time_s(features: Mapping[str, float], samples: int, reduces: bool = False) -> float:
    """About how long the CPU would take. It `reduces` where it also reads every tensor."""
    flops = features.get("model_flops_per_sample") or 2 * features.get("model_parameters", 0)
    read_bytes = features.get("model_activation_bytes_per_sample", 0) if reduces else 0
    running_s = flops / (_FLOPS_OF_A_THREAD * max(thread_count(), 1))
    return samples * (running_s + read_bytes / _REDUCED_BYTES_PER_S)


def gpu_pays(features: Mapping[str, float], cpu_s: float) -> bool:
    """Whether to offload a run that would take the CPU this long."""
    access, find_gpu = _granted.get(_NO_ACCESS)
    overhead_s = _OVERHEAD_S + features.get("model_parameters", 0) / _LOADED_PARAMETERS_PER_S
    return (cpu_s > overhead_s if access.is_wanted is None else access.is_wanted) and find_gpu()


def gpu_batch_size(features: Mapping[str, float]) -> int:
    if not (sample_bytes := features.get("model_activation_bytes_per_sample")):
        return _USUAL_BATCH_SIZE
    return min(max(int(_BATCH_BYTES / sample_bytes), 1), MAX_BATCH_SIZE)


def timeout_s(cpu_s: float) -> float:
    """A GPU that takes longer than the CPU would is not worth the wait."""
    return max(cpu_s, _LEAST_TIMEOUT_S)


@contextmanager
def offloaded(
    subject: str,
    offload: Offload,
    on_cpu: Callable[[], _Expected],
    difference: Callable[[_Expected, Path], str | None],
) -> Iterator[Offloaded | None]:
    """The results, or None where the CPU must do the work after all. The lender says which.

    `on_cpu` does a little of the work meanwhile, and `difference` says how the results differ
    from that, if they do. `subject` is for messages.
    """
    access = _granted.get()[0]
    try:
        lender = Client(access.address, authkey=access.key)
    except OSError as error:  # Ray's workers may be in another container than the driver.
        logger.warning(
            "%s is computed on the CPU: the driver is out of reach (%s).", subject, error
        )
        lender = None
    if lender is None:
        yield None
        return
    with lender:  # The results last as long.
        found = objection = None
        with suppress(EOFError, ConnectionError):  # The lender has no room for its files.
            lender.send((subject, offload))
            expected = on_cpu()
            found = lender.recv()
        if found:
            lender.send(objection := difference(expected, found.folder))
            lender.recv()  # The log has it.
        yield None if objection else found
