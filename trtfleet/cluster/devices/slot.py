"""The driver's side of one device: its actor, the calls to it, and the folders that they need."""

from __future__ import annotations

import functools
import pickle
import re
import shutil
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ray

from trtfleet.cluster.artifacts import bring_folder, send_folder
from trtfleet.cluster.bootstrap import DeviceActor, unwrap
from trtfleet.cluster.builder_logs import follow_builder_log
from trtfleet.cluster.cpu_tasks import import_paths, on_node
from trtfleet.cluster.devices.nodes import NAMESPACE
from trtfleet.cluster.shipping import source_archive
from trtfleet.cluster.versions import ACTOR_NEEDS, why_unfit
from trtfleet.records.errors import MachineError, TrtfleetError
from trtfleet.records.offloads import Offload, OffloadResult
from trtfleet.records.runtimes import DeviceInfo
from trtfleet.records.trial import TrialRequest, TrialResult

if TYPE_CHECKING:
    from trtfleet.cluster.devices.reservations import NodeReservations

_CLOSE_TIMEOUT_S = 5
# A trial, the question after its stage, pieces in flight, other campaigns' questions, closing.
_ACTOR_THREADS = 8
_remote_actor = ray.remote(DeviceActor)


class SlotLost(TrtfleetError):
    """The device's actor or node is gone. The trial left no result, and may run elsewhere."""


class Slot:
    """An actor that holds one device, followed by a thread from the request for it to its end.

    Attributes:
        id: Unique. A GPU whose actor died comes back as a new slot with the same `device.uuid`.
        device_info: The device, and the runtimes that work on it. Set once the slot `is_ready`,
            as all those are that a fleet gives out.
        stage: What the device is doing; None while it is idle.
    """

    device_info: DeviceInfo

    def __init__(self, owner: NodeReservations) -> None:
        self.id = uuid.uuid4().hex[:12]
        self.stage: str | None = None
        self.device_key: str | None = None  # Ray's id for the device, once it has granted one.
        self.unwanted_since: float | None = None  # Where the campaign has no use for that one.
        self.problem: TrtfleetError | None = None  # Why the device cannot be used.
        self.is_ready = self.has_ended = self.has_lost_node = False
        self._owner, self._node = owner, owner.node
        self._is_loaded = self._is_closing = self._has_offloader = False
        self._turn, self._actor_lock = threading.Lock(), threading.Lock()
        # All of a CPU is reserved, as all of a GPU is: shared, its timings would be wrong.
        self._actor: Any = _remote_actor.options(
            num_gpus=1 if owner.use_gpu else 0,
            num_cpus=0 if owner.use_gpu else owner.node.cpus,
            scheduling_strategy=on_node(owner.node.id),
            max_concurrency=_ACTOR_THREADS,
            name=f"{owner.cluster.id}-{self.id}",
            namespace=NAMESPACE,
        ).remote()
        self._thread = threading.Thread(target=self._follow, daemon=True)
        self._thread.start()

    @property
    def station(self) -> DeviceInfo:
        """`device_info`, by its released name."""
        return self.device_info

    def __repr__(self) -> str:
        device_type = self.device_info.device.device_type if self.is_ready else "starting"
        return f"<Slot {device_type} on {self._node.host}>"

    def measure(
        self, requests: Sequence[TrialRequest], inbox: Path, *, confirm: bool
    ) -> list[TrialResult]:
        """Send what the trials read, have the actor run them, and bring the engines to `inbox`."""
        with self._turn:
            send, measured = functools.cache(self._send), len(requests) if confirm else 1
            moved = [request.relocated(send) for request in requests[:measured]]
            moved += [_to_build(it, send) for it in requests[measured:]]
            return [self._bring_engine(it, inbox) for it in self._call("measure", moved, confirm)]

    def build_ahead(self, requests: Sequence[TrialRequest]) -> None:
        """During `measure` of the first, have the others built beside it, if there is time."""
        send = functools.cache(functools.partial(self._send, is_awaited=False))
        with suppress(TrtfleetError, OSError):  # Their own trials will meet the fault, and say so.
            self._call("build_ahead", [_to_build(it, send) for it in requests])

    def offload(self, offload: Offload, inbox: Path) -> OffloadResult:
        """As `measure`, and never during it. The results are brought to `inbox`."""
        with self._turn:
            self._has_offloader = True
            result: OffloadResult = self._call("offload", offload.relocated(self._send))
            return result._replace(folder=self._bring(result.folder, inbox))

    def offload_delay(self) -> tuple[bool, ...]:
        """Less where an offload would begin sooner; the longest waits come first."""
        return not self._node.is_local, self._turn.locked(), not self._has_offloader

    @property
    def was_given_back(self) -> bool:
        return self._is_closing and not self.has_lost_node

    def close(self) -> None:
        """End the actor, after its workers: the next user must find the GPU empty."""
        self._is_closing = self.has_ended = True
        if self._is_loaded:
            with suppress(TrtfleetError):
                self._finish(self._begin("close"), _CLOSE_TIMEOUT_S)
        with self._actor_lock:
            actor, self._actor = self._actor, None
            if actor is not None:
                ray.kill(actor)
        self._thread.join(timeout=10)

    def _follow(self) -> None:
        try:
            self._open()
            self._owner.cluster.changed.set()
            stage = None
            while self.is_ready:
                self.stage = stage = self._call("next_stage", stage)
        except SlotLost:
            self.has_ended = True
        except TrtfleetError as error:
            self.problem = error
        finally:
            self._owner.cluster.changed.set()

    def _open(self) -> None:
        owner, node = self._owner, self._node
        device_key, installed = self._call("arrive")
        self.unwanted_since = time.monotonic() if device_key in owner.unwanted else None
        self.device_key = device_key
        if self.unwanted_since:
            return
        if reason := why_unfit(node.host, installed, ACTOR_NEEDS):
            raise TrtfleetError(reason)
        self._call("load", import_paths() if node.is_local else source_archive())
        self._is_loaded = True
        follow_builder_log(self._call, node.host)
        cluster = owner.cluster
        self._has_offloader = owner.use_gpu and cluster.early_offloaders.acquire(blocking=False)
        self.device_info = self._call(
            "open", cluster.runtimes, owner.use_gpu, cluster.for_lack_of_gpu, self._has_offloader
        )
        self.is_ready = True

    def _send(self, folder: Path, is_awaited: bool = True) -> Path:
        """Where the actor finds `folder`. On the driver's node it is read in place."""
        if self._node.is_local:
            return folder

        def show_stage() -> None:
            if is_awaited:
                self.stage = "sending"

        with self._owner.sending:
            return send_folder(self._begin, self._finish, folder, show_stage)

    def _bring_engine(self, result: TrialResult, inbox: Path) -> TrialResult:
        return replace(result, engine=result.engine and self._bring(result.engine, inbox))

    def _bring(self, there: Path, inbox: Path) -> Path:
        here = Path(tempfile.mkdtemp(dir=inbox))
        try:
            if self._node.is_local:  # The actor's temporary folder ends with the actor.
                for path in there.iterdir():
                    shutil.move(path, here)
                there.rmdir()
            else:
                bring_folder(
                    self._call, self._node.host, self._call("manifest", there), there, here
                )
                self._call("discard", there)
        except BaseException:
            shutil.rmtree(here, ignore_errors=True)
            raise
        return here

    def _call(self, method: str, *arguments: Any) -> Any:
        """Go through `DeviceActor.call`, and wait for the answer."""
        return self._finish(self._begin(method, *arguments))

    def _begin(self, method: str, *arguments: Any) -> Any:
        with self._actor_lock:
            if self._actor is None:  # Stay away from Ray, which may have shut down.
                raise self._closed()
            return self._actor.call.remote(method, pickle.dumps(arguments))

    def _closed(self) -> SlotLost:
        if self.has_lost_node:
            return SlotLost(f"Lost the actor on {self._node.host}: its node has left the cluster.")
        return SlotLost(f"The device on {self._node.host} was given back.")

    def _finish(self, reference: Any, timeout_s: float | None = None) -> Any:
        host = self._node.host
        try:
            return unwrap(ray.get(reference, timeout=timeout_s))
        except ray.exceptions.RayTaskError as error:
            # A defect, or a broken installation: another try would end the same way.
            trace = re.sub(r"\x1b\[\d+m", "", getattr(error, "traceback_str", str(error)))
            raise TrtfleetError(f"The actor on {host} failed: {trace.strip()}") from None
        except ray.exceptions.RayError as error:
            lines = [line.strip() for line in str(error).splitlines() if line.strip()]
            cause = lines[-1].split(". ")[0] if lines else type(error).__name__
            raise SlotLost(f"Lost the actor on {host}: {cause.rstrip('.')}.") from None
        except OSError as error:
            raise MachineError(
                f"{host} cannot use its cache: {error}. Free some space there, or point "
                "TRTFLEET_CACHE at a folder that can be written."
            ) from None
        finally:
            # Closing kills the workers, and a trial cut short that way did not crash.
            if self._is_closing:
                raise self._closed()


def _to_build(request: TrialRequest, send: Callable[[Path], Path]) -> TrialRequest:
    """A build reads nothing but its graph."""
    return replace(request, graph=replace(request.graph, folder=send(request.graph.folder)))
