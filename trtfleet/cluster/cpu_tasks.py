"""Work that needs no device, kept out of the driver's process."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack, nullcontext, suppress
from typing import Any

import ray
from ray import cloudpickle

from trtfleet.cluster import bootstrap
from trtfleet.cluster.scratch import temporary_folder
from trtfleet.records.activities import carried
from trtfleet.records.cores import cpu_threads
from trtfleet.records.errors import MachineError, TrialError, TrtfleetError
from trtfleet.records.files import cache_root

# The tasks reserve no CPU, since a head often offers Ray none; this bounds them instead.
_turns = threading.BoundedSemaphore(max(2, cpu_threads() // 2))
_running: set[Any] = set()
_running_changed = threading.Condition()
_task: Any = ray.remote(num_cpus=0, max_retries=1)(bootstrap.call_as_driver)


def import_paths() -> list[str]:
    """This process's `sys.path`, for another process on the same machine."""
    return [os.path.abspath(path) for path in sys.path]


def on_node(node_id: str) -> Any:
    """The scheduling strategy that allows only one node."""
    return ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node_id, soft=False)


def require_connection() -> None:
    """Ray would otherwise start an instance of its own accord, open to the network."""
    if not ray.is_initialized():
        raise TrtfleetError("Not connected to Ray. Do this inside `with cluster.connect():`.")


def _threads(wanted: int | None) -> str:
    """Ray would allow a task one. The other cores are left to the node's GPUs."""
    return os.environ.get("OMP_NUM_THREADS") or str(wanted or min(max(cpu_threads() // 4, 1), 8))


def has_free_turn() -> bool:
    """Whether `on_cpu` would begin at once."""
    if is_free := _turns.acquire(blocking=False):
        _turns.release()
    return is_free


def on_cpu(
    function: Callable[..., Any],
    *arguments: Any,
    threads: int | None = None,
    is_brief: bool = False,
) -> Any:
    """Call `function` in a Ray task on the driver's node, and wait for what it returns.

    trtfleet's own errors and `OSError` are raised as they are. A process that dies twice, as of
    too little memory, raises `TrialError`. A call that `is_brief` waits for no turn.
    """
    call = cloudpickle.dumps((carried(function), arguments))  # type: ignore[no-untyped-call]
    with nullcontext() if is_brief else _turns, ExitStack() as scratch:
        with _running_changed:
            require_connection()
            here = on_node(ray.get_runtime_context().get_node_id())
            task = _task.options(scheduling_strategy=here)
            temporary = str(scratch.enter_context(temporary_folder()))
            outcome = task.remote(
                import_paths(), str(cache_root()), call, _threads(threads), temporary
            )
            _running.add(outcome)
        try:
            return bootstrap.unwrap(ray.get(outcome))
        except ray.exceptions.OutOfMemoryError as error:
            raise TrialError("out_of_memory", f"The driver's node is full: {error}") from None
        except (ray.exceptions.WorkerCrashedError, ray.exceptions.TaskCancelledError):
            name = getattr(function, "__name__", "the task")
            raise TrialError("crashed", f"The process that ran {name} died.") from None
        except ray.exceptions.RayTaskError:
            raise
        except ray.exceptions.RayError as error:
            raise MachineError(f"Ray failed: {error}. Check its logs on this node.") from None
        finally:
            scratch.close()  # Before `cancel_cpu_tasks` lets the process end.
            with _running_changed:
                _running.discard(outcome)
                _running_changed.notify_all()


def import_ahead(function: Callable[..., Any]) -> None:
    """Have a process ready for `on_cpu(function)`, with its imports done. It does not wait."""

    def send() -> None:
        with suppress(Exception):  # The real call will say why.
            on_cpu(callable, function)

    threading.Thread(target=send, name="trtfleet-import-ahead", daemon=True).start()


def cancel_cpu_tasks() -> None:
    """Free the threads that wait in `on_cpu`; Ray cannot shut down under them."""
    with _running_changed:
        for _ in range(20):
            for outcome in _running:
                ray.cancel(outcome, force=True)
            if _running_changed.wait_for(lambda: not _running, timeout=0.5):
                return
