"""Tracks the devices that this campaign has reserved on each node.

Ray grants *a* GPU of a node, never a chosen one, and only a worker can say what that GPU is. So
one actor is asked for each device, and those that land on a device that the campaign does not want
are let go. When a wanted device must be asked for later, on a node with unwanted ones, those are
held for a moment as well; otherwise Ray would hand out the same unwanted one each time.
"""

from __future__ import annotations

import logging
import threading
import time
import uuid
from collections.abc import Iterator, Sequence

from trtfleet.cluster.devices.nodes import DeviceStatus, Node, devices_of_others, live_nodes
from trtfleet.cluster.devices.slot import Slot
from trtfleet.cluster.ray_compat import free_resources
from trtfleet.records.devices import Device
from trtfleet.records.errors import TrtfleetError
from trtfleet.records.runtimes import DeviceInfo, RuntimeSpec

logger = logging.getLogger(__name__)

# An actor that has not arrived by then, on a device that looked free, lost it to other work.
_ARRIVAL_TIMEOUT_S = 90.0
# A device that looks taken, but by no campaign, may only just have been given back.
_HANDOVER_S = 8.0
_ASK_OTHERS_INTERVAL_S = 4.0
# Unwanted devices are held this long at most, then left to others for as long again.
_HOLD_UNWANTED_S = 15.0
_MAX_DEATHS_AT_START = 3


class Reservations:
    """Asks for every device that `devices` may name. One thread at a time refreshes it."""

    def __init__(
        self,
        runtimes: Sequence[RuntimeSpec],
        devices: Sequence[str] = (),
        expects_gpus: bool = False,
        early_offloaders: int = 0,
    ) -> None:
        self.id = uuid.uuid4().hex[:8]  # Begins the name of each actor.
        self.runtimes = runtimes
        # So many GPUs, the first to be granted, start their worker for offloads at once.
        self.early_offloaders = threading.Semaphore(early_offloaders)
        self.changed = threading.Event()  # Set whenever an actor has news.
        self.for_lack_of_gpu = not (devices or expects_gpus or any(it.gpus for it in live_nodes()))
        are_cpus = [name.strip().lower().startswith("cpu") for name in devices]
        self._uses_cpu = self.for_lack_of_gpu or any(are_cpus)
        self._uses_gpus = not (self.for_lack_of_gpu or (devices and all(are_cpus)))
        self._lock = threading.RLock()
        self._nodes: list[NodeReservations] = []
        self._ask_others_at = 0.0

    def pause(self, longest_s: float) -> None:
        """Sleep until an actor has news."""
        self.changed.wait(longest_s)
        self.changed.clear()

    def refresh(self) -> None:
        """Follow the nodes that joined and left, and replace the actors that died."""
        live = {node.id: node for node in live_nodes()}
        spent: list[Slot] = []
        with self._lock:
            for gone in [it for it in self._nodes if it.node.id not in live]:
                logger.warning("The node %s has left the cluster.", gone.node.host)
                self._nodes.remove(gone)
                for slot in gone.slots:
                    slot.has_lost_node = True
                spent += gone.slots
            known = {it.node.id for it in self._nodes if it.use_gpu}
            for node in live.values():
                if node.gpus and self._uses_gpus and node.id not in known:
                    self._nodes.append(NodeReservations(self, node, use_gpu=True))
            with_cpus = [node for node in live.values() if node.cpus]
            if self._uses_cpu and with_cpus and all(it.use_gpu for it in self._nodes):
                node = max(with_cpus, key=lambda it: (it.is_local, it.cpus))
                self._nodes.append(NodeReservations(self, node, use_gpu=False))
            for reserved in self._nodes:
                spent += reserved.refresh()
            has_strangers = any(it.unknown_count() for it in self._nodes)
        close_slots(spent)
        if has_strangers and time.monotonic() >= self._ask_others_at:
            held = devices_of_others(self.id)
            with self._lock:
                for reserved in self._nodes:
                    reserved.held_by_others |= held.get((reserved.node.id, reserved.use_gpu), {})
            self._ask_others_at = time.monotonic() + _ASK_OTHERS_INTERVAL_S

    def settle(self) -> list[DeviceStatus]:
        """Refresh until every device is identified, found unusable, or seen to be taken."""
        while True:
            self.refresh()
            with self._lock:
                if all(it.is_settled() for it in self._nodes):
                    return self.statuses()
            self.pause(0.5)

    def statuses(self) -> list[DeviceStatus]:
        """Every device. Those that this fleet holds or has let go count as free."""
        with self._lock:
            return [status for it in self._nodes for status in it.statuses()]

    def identified(self) -> list[Slot]:
        with self._lock:
            return [
                slot
                for it in self._nodes
                for slot in it.slots
                if slot.is_ready and slot.device_key in it.identified and not slot.has_ended
            ]

    def has_gpus(self) -> bool:
        with self._lock:
            return any(it.use_gpu for it in self._nodes)

    def ready(self) -> list[Slot]:
        """As `identified`, with those that have become ready since the last refresh."""
        with self._lock:
            slots = [slot for it in self._nodes for slot in it.slots]
        return [slot for slot in slots if slot.is_ready and not slot.has_ended]

    def give_up(self, slot: Slot) -> None:
        """Never ask for this slot's device again. The caller closes the slot."""
        with self._lock:
            for it in self._nodes:
                if slot in it.slots:
                    it.unwanted.add(slot.device_key)
                    it.slots.remove(slot)

    def close(self) -> None:
        with self._lock:
            nodes, self._nodes = self._nodes, []
        close_slots([slot for it in nodes for slot in it.slots])


class NodeReservations:
    """The slots on one node's GPUs, or on its CPU. The lock of `cluster` guards every call."""

    def __init__(self, cluster: Reservations, node: Node, *, use_gpu: bool) -> None:
        self.cluster, self.node, self.use_gpu = cluster, node, use_gpu
        self.slots: list[Slot] = []
        self.sending = threading.Lock()  # So that a folder goes to the node only once.
        # These four go by Ray's id for a device, and remember every one that was ever seen.
        self.unwanted: set[str | None] = set()
        self.identified: dict[str | None, DeviceInfo] = {}
        self.held_by_others: dict[str, Device] = {}
        self._problems: dict[str, TrtfleetError] = {}
        self._device_count = node.gpus if use_gpu else 1
        free = free_resources().get(node.id, {"GPU": node.gpus, "CPU": node.cpus})
        self._free_at_first = int(
            free.get("GPU", 0) if use_gpu else free.get("CPU", 0) >= node.cpus
        )
        self._first_seen_at = time.monotonic()
        self._deaths_at_start = 0
        self._next_request_at = 0.0

    def refresh(self) -> list[Slot]:
        """Take in the actors' news and ask for what is missing. Returns the slots to close."""
        spent = [slot for slot in self.slots if self._take_news(slot)]
        live = [slot for slot in self.slots if slot not in spent]
        holding = [it for it in live if it.device_key is not None and not it.unwanted_since]
        others = [slot for slot in live if slot not in holding]
        missing = self._device_count - len(self.unwanted) - len(holding)
        now = time.monotonic()
        if missing <= 0 or any(now - (it.unwanted_since or now) > _HOLD_UNWANTED_S for it in live):
            spent, live = spent + others, holding
            self._next_request_at = now + _HOLD_UNWANTED_S if missing > 0 else 0
        elif now >= self._next_request_at:
            live += [Slot(self) for _ in range(self._device_count - len(live))]
        self.slots = live
        return spent

    def statuses(self) -> Iterator[DeviceStatus]:
        host, known = self.node.host, self._known()
        for key, info in self.identified.items():
            if key not in self._problems:
                yield DeviceStatus(
                    host, "free", info.device.device_type, info.device, info.runtimes
                )
        for problem in self._problems.values():
            yield DeviceStatus(host, "unusable", problem=str(problem))
        for key, device in self.held_by_others.items():
            if key not in known:
                yield DeviceStatus(host, "busy", device.device_type, device)
        for _ in range(self.unknown_count()):
            yield DeviceStatus(host, "busy", self.node.labelled_type if self.use_gpu else "CPU")

    def unknown_count(self) -> int:
        return max(self._device_count - len(self._known() | self.held_by_others.keys()), 0)

    def is_settled(self) -> bool:
        known = self._known()
        if any(it.device_key is not None and it.device_key not in known for it in self.slots):
            return False  # Its worker is starting, under the runner's own time limit.
        patience_s = _ARRIVAL_TIMEOUT_S if len(known) < self._free_at_first else _HANDOVER_S
        return not self.unknown_count() or time.monotonic() - self._first_seen_at > patience_s

    def _known(self) -> set[str | None]:
        """The devices that this campaign has had an actor on."""
        return {*self.identified, *self._problems}

    def _take_news(self, slot: Slot) -> bool:
        """Whether the slot is over."""
        if slot.is_ready:
            self.identified[slot.device_key] = slot.device_info
            self._deaths_at_start = 0
        elif slot.has_ended and not slot.unwanted_since:
            self._deaths_at_start += 1
            self._next_request_at = time.monotonic() + 2**self._deaths_at_start
            if self._deaths_at_start >= _MAX_DEATHS_AT_START * self._device_count:
                slot.problem = TrtfleetError(
                    f"Actors keep dying as they start on {self.node.host}. "
                    "Ray's logs on that node say why."
                )
        if slot.problem is not None:
            key = slot.device_key or f"unknown-{len(self._problems)}"
            self._problems[key] = slot.problem
            self.unwanted.add(key)
        return slot.has_ended or slot.problem is not None


def close_slots(slots: Sequence[Slot]) -> None:
    """Side by side, since each may wait for its workers."""
    threads = [threading.Thread(target=slot.close) for slot in slots]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
