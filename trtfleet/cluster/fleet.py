"""The devices that one campaign holds, as nodes join and leave."""

from __future__ import annotations

import logging
import threading
import time
import uuid
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress

import ray

from trtfleet.cluster.artifacts import DamagedInTransit
from trtfleet.cluster.autoscaling import Demand
from trtfleet.cluster.claims import Claim
from trtfleet.cluster.cpu_tasks import require_connection
from trtfleet.cluster.holdings import Holdings, close_claims
from trtfleet.cluster.nodes import Sighting
from trtfleet.cluster.scratch import scratch_folder
from trtfleet.cluster.slot import NodeUnfit, Slot, SlotLost
from trtfleet.records.devices import match_device_types
from trtfleet.records.errors import InputError, TrtfleetError
from trtfleet.records.files import cache_root
from trtfleet.records.runtimes import RuntimeSpec, Station
from trtfleet.records.trial import TrialRequest, TrialResult

logger = logging.getLogger(__name__)

_TEND_INTERVAL_S = 1.0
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
        self._admitted: dict[str, Claim] = {}
        self._first_of_type: dict[str, Station] = {}
        self._released_types: set[str] = set()  # Those whose last slot was given back.
        self._warned: set[str] = set()
        self._closing = False
        self._is_claiming = False
        self._resources = ExitStack()

    @contextmanager
    def claiming(self) -> Iterator[None]:
        """Have the actors start in the background, for a fleet that is entered within the block.

        It does not wait, and whatever is wrong with a device is raised only on entering.
        """
        require_connection()
        self._holdings = Holdings(
            uuid.uuid4().hex[:8], self._runtimes, self._devices, self._wait_s > 0
        )
        self._is_claiming = True
        try:
            with closing(self._holdings):
                self._holdings.tend()
                yield
        finally:
            self._is_claiming = False

    def __enter__(self) -> Fleet:
        require_connection()
        with ExitStack() as stack:
            self._inbox = stack.enter_context(scratch_folder(cache_root() / "in-transit"))
            if self._is_claiming:
                stack.callback(self._holdings.close)
            else:
                stack.enter_context(self.claiming())
            with Demand() as demand:
                self._find_devices(demand)
            self._await_first_slot()
            keeper = threading.Thread(target=self._keep, daemon=True)
            keeper.start()
            stack.callback(self._stop_keeping, keeper)
            self._resources = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._resources.close()

    def slots(self) -> list[Slot]:
        """The devices held now."""
        with self._lock:
            claims = self._admitted.values()
            return [c.slot for c in claims if c.slot and not (c.has_ended or c.was_closed)]

    def awaited(self) -> list[str]:
        """The chosen types that have had no slot yet, because other work holds all their cards."""
        with self._lock:
            sightings = self._holdings.sightings()
            busy = {s.device_type for s in sightings if s.state == "busy" and s.device is not None}
            if self._devices:  # Work that is not a campaign may never end: wait only if told to.
                busy |= {s.device_type for s in sightings if s.state == "busy"}
            waiting = {name for name in busy if name and self._is_chosen(name)}
            return sorted(waiting - self._first_of_type.keys())

    def run(self, slot: Slot, request: TrialRequest, *upcoming: TrialRequest) -> TrialResult:
        """Run one trial and wait for it. The result's engine is a folder on this machine.

        The `upcoming` trials are not run, but the device may build their engines with this one.

        Raises:
            SlotLost: The actor or its node is gone.
        """
        return self._measure(slot, [request, *upcoming], confirm=False)[0]

    def confirm(self, slot: Slot, requests: Sequence[TrialRequest]) -> list[TrialResult]:
        """Measure several engines at length, in turn with one another; otherwise as `run`."""
        return self._measure(slot, requests, confirm=True)

    def release(self, slot: Slot) -> None:
        """Give a device back to the cluster for good. A slot that was lost is left alone."""
        with self._lock:
            claim = self._admitted.pop(slot.id, None)
            device_type = slot.station.device.device_type
            if all(other.station.device.device_type != device_type for other in self.slots()):
                self._released_types.add(device_type)
            if claim is None or claim.has_ended:
                return
            self._holdings.give_up(claim)
        claim.close()

    def _measure(
        self, slot: Slot, requests: Sequence[TrialRequest], *, confirm: bool
    ) -> list[TrialResult]:
        try:
            return slot._measure(requests, self._inbox, confirm=confirm)
        except SlotLost:
            with self._lock:
                claim = self._admitted.pop(slot.id, None)
            if claim is not None:
                claim.has_ended = True  # Its own thread may not have heard yet.
                self._holdings.changed.set()
            raise
        except (NodeUnfit, DamagedInTransit) as error:
            self.release(slot)
            if not self.slots():
                raise
            self._warn(f"Set aside a {slot.station.device.device_type}. {error}")
            raise SlotLost(str(error)) from None
        except OSError as error:
            raise TrtfleetError(
                f"Could not move a trial's files: {error}. Check the space left for "
                f"{cache_root()}, then run the same command again."
            ) from None

    def _find_devices(self, demand: Demand) -> None:
        """Wait until the cluster is known to have every type that was named."""
        deadline = time.monotonic() + self._wait_s
        while True:
            sightings = self._holdings.settle()
            problems = [s.problem for s in sightings if s.problem]
            absent = self._absent(sightings)
            # With every named type found, a broken device is probably not one that is wanted.
            if problems and (absent or not self._devices):
                raise TrtfleetError("\n".join(dict.fromkeys(problems)))
            if not absent:
                return
            names = ", ".join(name or "GPU" for name in absent)
            if any(s.state == "busy" and s.device_type is None for s in sightings):
                self._warn(f"Waiting for GPUs that other work holds, to see if they are {names}.")
            elif time.monotonic() >= deadline:
                raise self._absence(names, sightings)
            elif demand.ask_for(absent):
                logger.info("Asked the autoscaler for %s; waiting up to %g s.", names, self._wait_s)
            self._holdings.pause(_TEND_INTERVAL_S)

    def _absent(self, sightings: Sequence[Sighting]) -> list[str | None]:
        """The named types that are not there. None stands for any GPU."""
        if not self._devices:
            return [] if sightings else [None]
        present = [s.device_type for s in sightings if s.device_type]
        return [name for name in self._devices if not match_device_types(name, present)]

    def _absence(self, names: str, sightings: Sequence[Sighting]) -> InputError:
        counts = Counter(s.device_type for s in sightings if s.device_type)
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
            sightings = self._holdings.settle()
            self._admit(strict=True)
            if self.slots():
                break
            busy = [s for s in sightings if s.state == "busy" and self._may_be_chosen(s)]
            problems = dict.fromkeys(s.problem for s in sightings if s.problem)
            # A chosen device with no slot has lost its actor, and another is on its way.
            is_returning = any(s.state == "free" and self._may_be_chosen(s) for s in sightings)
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
            self._holdings.pause(_TEND_INTERVAL_S)
        if awaited := self.awaited():
            logger.warning("Other work holds every %s; each joins when free.", ", ".join(awaited))

    def _may_be_chosen(self, sighting: Sighting) -> bool:
        return sighting.device_type is None or self._is_chosen(sighting.device_type)

    def _is_chosen(self, device_type: str) -> bool:
        known = {device_type, *(s.device_type for s in self._holdings.sightings())} - {None}
        return not self._devices or any(
            device_type in match_device_types(name, map(str, known)) for name in self._devices
        )

    def _admit(self, *, strict: bool) -> None:
        """Turn newly identified devices into slots, or let them go."""
        refused = []
        with self._lock:
            self._admitted = {key: c for key, c in self._admitted.items() if not c.was_closed}
            for claim, slot in self._holdings.identified():
                if slot.id in self._admitted:
                    continue
                device_type = slot.station.device.device_type
                if not self._is_chosen(device_type):
                    refused.append(claim)
                elif mismatch := self._version_mismatch(slot.station):
                    if strict:
                        raise TrtfleetError(mismatch)
                    self._warn(f"{mismatch} The later one is left out.")
                    refused.append(claim)
                else:
                    self._first_of_type.setdefault(device_type, slot.station)
                    self._released_types.discard(device_type)
                    self._admitted[slot.id] = claim
            for claim in refused:
                self._holdings.give_up(claim)
            for sighting in self._holdings.sightings():
                if sighting.problem:
                    self._warn(f"A device on {sighting.host} is left out. {sighting.problem}")
        close_claims(refused)

    def _version_mismatch(self, station: Station) -> str | None:
        """Cards of one type share a study, so their rows must come from the same software."""

        def described(station: Station) -> str:
            return ", ".join(f"{info.backend} {info.version}" for info in station.runtimes)

        device = station.device
        first = self._first_of_type.get(device.device_type, station)
        if described(first) == described(station):
            return None
        return (
            f"Version mismatch: the {device.device_type} on {first.device.host} has "
            f"{described(first)}, and the one on {device.host} has {described(station)}. "
            "Install the same versions on both."
        )

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            logger.warning("%s", message)

    def _keep(self) -> None:
        with suppress(ray.exceptions.RayError), Demand() as demand:
            while not self._closing:
                # The head may be out of reach for a moment.
                with suppress(ray.exceptions.RayError):
                    self._holdings.tend()
                    self._admit(strict=False)
                    if self._wait_s and demand.ask_for(departed := self._departed_types()):
                        logger.info("Asked the autoscaler for another %s.", ", ".join(departed))
                self._holdings.pause(_TEND_INTERVAL_S)

    def _departed_types(self) -> list[str]:
        """The GPU types that are still wanted, and of which the cluster has none any more."""
        with self._lock:
            present = {sighting.device_type for sighting in self._holdings.sightings()}
            gpus = {name for name, station in self._first_of_type.items() if station.device.is_gpu}
            return sorted(gpus - self._released_types - present)

    def _stop_keeping(self, keeper: threading.Thread) -> None:
        self._closing = True
        self._holdings.changed.set()
        keeper.join()
