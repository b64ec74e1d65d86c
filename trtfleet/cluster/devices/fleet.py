"""The devices that one campaign holds, as nodes join and leave."""

from __future__ import annotations

import logging
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress

import ray

from trtfleet.cluster.artifacts import DamagedInTransit
from trtfleet.cluster.cpu_tasks import require_connection
from trtfleet.cluster.devices.autoscaling import Demand
from trtfleet.cluster.devices.nodes import DeviceStatus
from trtfleet.cluster.devices.reservations import Reservations, close_slots
from trtfleet.cluster.devices.slot import Slot, SlotLost
from trtfleet.cluster.scratch import scratch_folder
from trtfleet.records.devices import match_device_types
from trtfleet.records.errors import FilesLost, InputError, MachineError, TrtfleetError
from trtfleet.records.faults import cached_folders, files_lost, machine_faults
from trtfleet.records.files import cache_root
from trtfleet.records.interrupts import deferred_interrupt
from trtfleet.records.runtimes import DeviceInfo, RuntimeSpec
from trtfleet.records.trial import TrialRequest, TrialResult

logger = logging.getLogger(__name__)

_REFRESH_INTERVAL_S = 1.0
_REMIND_INTERVAL_S = 300.0


class Fleet:
    """One actor on each chosen device of the connected cluster, within a `with` block.

    Entering returns once there is a device to work on. If other work holds them all, it waits and
    says so. Devices that come free or join later appear in `slots()`.

    Args:
        runtimes: What must work on every device. Empty: each device's default.
        devices: Device types as users name them. Empty: every GPU, or one CPU if there is none.
        wait_s: How long the autoscaler may take to bring a type that is absent. With any such
            time, it is also asked again for a type whose last node leaves.

    Raises:
        InputError: A type is absent.
        TrtfleetError: A device cannot be used, or two of one type differ in a runtime's version.
    """

    def __init__(
        self, runtimes: Sequence[RuntimeSpec] = (), devices: Sequence[str] = (), wait_s: float = 0
    ) -> None:
        self._runtimes = tuple(runtimes)
        self._devices = tuple(devices)
        self._wait_s = wait_s
        self._lock = threading.RLock()
        self._admitted: list[Slot] = []
        self._first_of_type: dict[str, DeviceInfo] = {}
        self._released_types: set[str] = set()  # Those whose last slot was given back.
        self._warned: set[str] = set()
        self._closing = False
        self._is_claiming = False
        self._resources = ExitStack()

    @contextmanager
    def claiming(self, expects_offloads: bool = False) -> Iterator[None]:
        """Have the actors start in the background, for a fleet that is entered within the block.

        It does not wait, and whatever is wrong with a device is raised only on entering.
        """
        require_connection()
        self._reservations = Reservations(
            self._runtimes, self._devices, self._wait_s > 0, int(expects_offloads)
        )
        self._is_claiming = True
        try:
            with closing(self._reservations):
                self._reservations.refresh()
                yield
        finally:
            self._is_claiming = False

    def __enter__(self) -> Fleet:
        require_connection()
        with ExitStack() as stack:
            self._inbox = stack.enter_context(scratch_folder(cache_root() / "in-transit"))
            self._closers = stack.enter_context(ThreadPoolExecutor())
            if self._is_claiming:
                stack.callback(self._reservations.close)
            else:
                stack.enter_context(self.claiming())
            with closing(Demand()) as demand:
                self._find_devices(demand)
            self._await_first_slot()
            keeper = threading.Thread(target=self._keep, daemon=True)
            keeper.start()
            stack.callback(self._stop_keeping, keeper)
            self._resources = stack.pop_all()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        # Ctrl-C would leave released devices half closed. After one, the next is not held back.
        with nullcontext() if kind else deferred_interrupt():
            self._resources.close()

    def slots(self) -> list[Slot]:
        """The devices held now."""
        with self._lock:
            return [slot for slot in self._admitted if not slot.has_ended]

    def gpus(self) -> list[Slot]:
        """The chosen GPUs that are ready now, also while `claiming`. Any thread may ask."""
        slots = self._reservations.ready() if self._is_claiming else []
        devices = ((slot, slot.device_info.device) for slot in slots)
        return [slot for slot, it in devices if it.is_gpu and self._is_chosen(it.device_type)]

    def await_gpus(self) -> list[Slot]:
        """`gpus`, once the actors have started. It waits for none that other work holds."""
        if self._reservations.has_gpus():
            self._reservations.settle()
        return self.gpus()

    def awaited(self) -> list[str]:
        """The chosen types that have had no slot yet, because other work holds all their cards."""
        with self._lock:
            statuses = self._reservations.statuses()
            busy = {s.device_type for s in statuses if s.state == "busy" and s.device is not None}
            if self._devices:  # Work that is not a campaign may never end: wait only if told to.
                busy |= {s.device_type for s in statuses if s.state == "busy"}
            waiting = {name for name in busy if name and self._is_chosen(name)}
            return sorted(waiting - self._first_of_type.keys())

    def run(self, slot: Slot, request: TrialRequest, *upcoming: TrialRequest) -> TrialResult:
        """Run one trial and wait for it. The result's engine is a folder on this machine.

        The `upcoming` trials are not run, but the device may build their engines with this one.

        Raises:
            SlotLost: The actor or its node is gone. Its cause is a `MachineError` where the node
                lost its files, or was set aside as unfit.
            MachineError: This machine, or the last device's, cannot go on.
        """
        return self._measure(slot, [request, *upcoming], confirm=False)[0]

    def confirm(self, slot: Slot, requests: Sequence[TrialRequest]) -> list[TrialResult]:
        """Measure several engines at length, in turn with one another; otherwise as `run`."""
        return self._measure(slot, requests, confirm=True)

    def release(self, slot: Slot, *, wait: bool = True) -> None:
        """Give a device back to the cluster for good. A slot that was lost is left alone.

        Its workers may take seconds to end. Without `wait`, that is awaited on leaving the fleet.
        """
        with self._lock:
            is_held = slot in self.slots()
            self._admitted = [other for other in self.slots() if other is not slot]
            device_type = slot.device_info.device.device_type
            if all(other.device_info.device.device_type != device_type for other in self._admitted):
                self._released_types.add(device_type)
            if not is_held:
                return
            self._reservations.give_up(slot)
        if wait:
            slot.close()
        else:
            self._closers.submit(slot.close)

    def _measure(
        self, slot: Slot, requests: Sequence[TrialRequest], *, confirm: bool
    ) -> list[TrialResult]:
        folders = {it for one in requests for it in cached_folders(one.workload, one.graph)}
        device = slot.device_info.device
        with machine_faults(*folders, trust_ours=True):
            try:
                return slot.measure(requests, self._inbox, confirm=confirm)
            except SlotLost:
                self._replace(slot)
                raise
            except (MachineError, DamagedInTransit) as error:
                if not self._inbox.is_dir():  # It is this machine's cache that has gone.
                    raise files_lost(cache_root()) from None
                if isinstance(error, FilesLost):  # A new actor makes them again, or is sent them.
                    self._replace(slot)
                    message = f"{device.host} lost its cache or its temporary files."
                    raise SlotLost(message) from error
                self.release(slot)
                if not self.slots():
                    raise
                self._warn(f"Set aside a {device.device_type}. {error}")
                raise SlotLost(str(error)) from MachineError(error)

    def _replace(self, slot: Slot) -> None:
        slot.has_ended = True  # Its own thread may not have heard yet.
        self._reservations.changed.set()

    def _find_devices(self, demand: Demand) -> None:
        """Wait until the cluster is known to have every type that was named."""
        deadline = time.monotonic() + self._wait_s
        while True:
            statuses = self._reservations.settle()
            problems = [s.problem for s in statuses if s.problem]
            absent = self._absent(statuses)
            # With every named type found, a broken device is probably not one that is wanted.
            if problems and (absent or not self._devices):
                raise TrtfleetError("\n".join(dict.fromkeys(problems)))
            if not absent:
                return
            names = ", ".join(name or "GPU" for name in absent)
            if any(s.state == "busy" and s.device_type is None for s in statuses):
                self._warn(f"Waiting for GPUs that other work holds, to see if they are {names}.")
            elif time.monotonic() >= deadline:
                raise self._absence(names, statuses)
            elif demand.ask_for(absent):
                logger.info("Asked the autoscaler for %s; waiting up to %g s.", names, self._wait_s)
            self._reservations.pause(_REFRESH_INTERVAL_S)

    def _absent(self, statuses: Sequence[DeviceStatus]) -> list[str | None]:
        """The named types that are not there. None stands for any GPU."""
        if not self._devices:
            return [] if statuses else [None]
        present = [s.device_type for s in statuses if s.device_type]
        return [name for name in self._devices if not match_device_types(name, present)]

    def _absence(self, names: str, statuses: Sequence[DeviceStatus]) -> InputError:
        counts = Counter(s.device_type for s in statuses if s.device_type)
        present = ", ".join(f"{count} × {name}" for name, count in sorted(counts.items()))
        remedy = (
            f"None joined within {self._wait_s:g} s: check the autoscaler's log and the "
            "ray.io/accelerator-type label of its worker groups."
            if self._wait_s
            else "Change hardware.devices, or set hardware.wait_s to ask Ray's autoscaler."
        )
        return InputError(f"The cluster has no {names}. It has {present or 'no GPU'}. {remedy}")

    def _await_first_slot(self) -> None:
        remind_at = time.monotonic()
        self._admit(strict=True)
        while not self.slots():
            statuses = self._reservations.settle()
            self._admit(strict=True)
            if self.slots():
                break
            busy = [s for s in statuses if s.state == "busy" and self._may_be_chosen(s)]
            problems = dict.fromkeys(s.problem for s in statuses if s.problem)
            # A chosen device with no slot has lost its actor, and another is on its way.
            is_returning = any(s.state == "free" and self._may_be_chosen(s) for s in statuses)
            if not busy and (problems or not is_returning):
                raise TrtfleetError("\n".join(problems) or "The devices have left the cluster.")
            if busy and time.monotonic() >= remind_at:
                remind_at = time.monotonic() + _REMIND_INTERVAL_S
                held = ", ".join(sorted({f"{s.device_type or 'GPU'} on {s.host}" for s in busy}))
                logger.warning(
                    "Waiting for a device: another campaign or Ray job holds %s. "
                    "This one starts when one comes free.",
                    held,
                )
            self._reservations.pause(_REFRESH_INTERVAL_S)
        if awaited := self.awaited():
            logger.warning("Other work holds every %s; each joins when free.", ", ".join(awaited))

    def _may_be_chosen(self, status: DeviceStatus) -> bool:
        return status.device_type is None or self._is_chosen(status.device_type)

    def _is_chosen(self, device_type: str) -> bool:
        known = {device_type, *(s.device_type for s in self._reservations.statuses())} - {None}
        return not self._devices or any(
            device_type in match_device_types(name, map(str, known)) for name in self._devices
        )

    def _admit(self, *, strict: bool) -> None:
        """Turn newly identified devices into slots, or let them go."""
        refused = []
        with self._lock:
            self._admitted = self.slots()
            for slot in self._reservations.identified():
                if slot in self._admitted:
                    continue
                device_type = slot.device_info.device.device_type
                if not self._is_chosen(device_type):
                    refused.append(slot)
                elif mismatch := self._version_mismatch(slot.device_info):
                    if strict:
                        raise TrtfleetError(mismatch)
                    self._warn(f"{mismatch} The later one is left out.")
                    refused.append(slot)
                else:
                    self._first_of_type.setdefault(device_type, slot.device_info)
                    self._released_types.discard(device_type)
                    self._admitted.append(slot)
            for slot in refused:
                self._reservations.give_up(slot)
            for status in self._reservations.statuses():
                if status.problem:
                    self._warn(f"A device on {status.host} is left out. {status.problem}")
        close_slots(refused)

    def _version_mismatch(self, device_info: DeviceInfo) -> str | None:
        """Cards of one type share a study, so their rows must come from the same software."""

        def described(device_info: DeviceInfo) -> str:
            return ", ".join(f"{info.backend} {info.version}" for info in device_info.runtimes)

        device = device_info.device
        first = self._first_of_type.get(device.device_type, device_info)
        if described(first) == described(device_info):
            return None
        return (
            f"Version mismatch: the {device.device_type} on {first.device.host} has "
            f"{described(first)}, and the one on {device.host} has {described(device_info)}. "
            "Install the same versions on both."
        )

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            logger.warning("%s", message)

    def _keep(self) -> None:
        with suppress(ray.exceptions.RayError), closing(Demand()) as demand:
            while not self._closing:
                # The head may be out of reach for a moment.
                with suppress(ray.exceptions.RayError):
                    self._reservations.refresh()
                    self._admit(strict=False)
                    if self._wait_s and demand.ask_for(departed := self._departed_types()):
                        logger.info("Asked the autoscaler for another %s.", ", ".join(departed))
                self._reservations.pause(_REFRESH_INTERVAL_S)

    def _departed_types(self) -> list[str]:
        """The GPU types that are still wanted, and of which the cluster has none any more."""
        with self._lock:
            present = {status.device_type for status in self._reservations.statuses()}
            gpus = {name for name, it in self._first_of_type.items() if it.device.is_gpu}
            return sorted(gpus - self._released_types - present)

    def _stop_keeping(self, keeper: threading.Thread) -> None:
        self._closing = True
        self._reservations.changed.set()
        keeper.join()
