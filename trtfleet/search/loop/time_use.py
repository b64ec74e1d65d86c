"""Where the time of one run went: on the driver, and on each card."""

from __future__ import annotations

import logging
import math
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime, timezone
from typing import Any, NamedTuple

from trtfleet.records.devices import Device
from trtfleet.records.notes import CardTime, RunTime
from trtfleet.records.trial import TrialResult

logger = logging.getLogger(__name__)

_STAGES = ("prepare", "build", "evaluate", "measure", "overhead", "idle")


class _Offload(NamedTuple):
    device: Device
    began: float
    ended: float


class TimeUse:
    """A stopwatch that starts with the run. The first trial ends preparing and start-up."""

    def __init__(self) -> None:
        self.started_at = datetime.now(timezone.utc).isoformat()
        self.trials = 0
        self._began = self._preparing = self._ticked = time.monotonic()
        self._prepared = math.inf
        self._first_trial: float | None = None
        self._driver_s = 0.0
        self._cards: dict[str, CardTime] = {}
        self._assigned_s: dict[str, float] = defaultdict(float)
        self._offloads: list[_Offload] = []

    def note_preparing(self) -> None:
        self._preparing = time.monotonic()

    def note_prepared(self) -> None:
        self._prepared = time.monotonic()

    def note_start(self) -> None:
        """A trial begins."""
        if self._first_trial is None:
            self._first_trial = self._ticked = time.monotonic()

    def note_held(self, devices: Iterable[Device]) -> None:
        """These cards have been the campaign's since the last call."""
        now = time.monotonic()
        for device in devices if self._first_trial is not None else ():
            self._card(device).held_s += now - self._ticked
        self._ticked = now

    def note_return(self, device: Device, seconds: float, results: Iterable[TrialResult]) -> None:
        """An assignment has ended after `seconds`; a lost one has no results."""
        card = self._card(device)
        # It may have begun by waiting for an offload.
        waited_s = self._offloaded_s(device.uuid, since=time.monotonic() - seconds)
        self._assigned_s[device.uuid] += seconds - waited_s
        for result in results:
            self.trials += 1
            build_s = result.columns.get("build_s")
            card.build_s += (build_s if result.card_build_s is None else result.card_build_s) or 0
            card.evaluate_s += result.columns.get("evaluate_s") or 0
            card.measure_s += result.columns.get("measure_s") or 0

    def note_offload(self, device: Device, seconds: float) -> None:
        """One has just ended. Any thread may call this."""
        now = time.monotonic()
        self._offloads.append(_Offload(device, now - seconds, now))

    @contextmanager
    def driver_working(self) -> Iterator[None]:
        """Count the block as the driver's own work: proposing, storing and ranking."""
        began = time.monotonic()
        yield
        if self._first_trial is not None:
            self._driver_s += time.monotonic() - max(began, self._first_trial)

    def summary(self, rewriting_s: float) -> RunTime:
        now = time.monotonic()
        first_trial = self._first_trial or now
        preparing_s = min(self._prepared, first_trial) - self._preparing
        for device in [it.device for it in self._offloads]:
            self._card(device).prepare_s = self._offloaded_s(device.uuid, since=-math.inf)
        wall_s = now - self._began
        cards = [
            _settled(it, self._assigned_s[key], self._offloaded_s(key, since=first_trial), wall_s)
            for key, it in self._cards.items()
        ]
        run = RunTime(
            started_at=self.started_at,
            trials=self.trials,
            wall_s=wall_s,
            preparing_s=preparing_s,
            starting_s=first_trial - self._began - preparing_s,
            trials_s=now - first_trial,
            rewriting_s=rewriting_s,
            driver_s=self._driver_s,
            cards=cards,
        )
        return run.model_copy(update=_to_milliseconds(run))

    def _offloaded_s(self, uuid: str, since: float) -> float:
        own = [it for it in self._offloads if it.device.uuid == uuid]
        return sum(max(it.ended - max(it.began, since), 0.0) for it in own)

    def _card(self, device: Device) -> CardTime:
        if device.uuid not in self._cards:
            self._cards[device.uuid] = CardTime(
                device_type=device.device_type, device_uuid=device.uuid, host=device.host
            )
        return self._cards[device.uuid]


def _settled(card: CardTime, assigned_s: float, offloaded_s: float, wall_s: float) -> CardTime:
    """`offloaded_s` is the part of its `prepare_s` that came after the first trial began."""
    busy_s = card.build_s + card.evaluate_s + card.measure_s
    assigned_s = max(assigned_s, busy_s)
    used_s = assigned_s + offloaded_s
    held_s = max(card.held_s, used_s)
    rest = {"held_s": held_s, "overhead_s": assigned_s - busy_s, "idle_s": held_s - used_s}
    share = {"busy_share": round((busy_s + offloaded_s) / held_s, 4) if held_s else None}
    share["wall_busy_share"] = round((card.prepare_s + busy_s) / wall_s, 4)
    return card.model_copy(update=_to_milliseconds(dict(card) | rest) | share)


def _to_milliseconds(times: RunTime | Mapping[str, Any]) -> dict[str, Any]:
    return {key: round(it, 3) for key, it in dict(times).items() if key.endswith("_s")}


def log_time_use(run: RunTime) -> None:
    """Say in a few lines where a run's time went."""
    logger.info(
        "Took %s: preparing %s, start-up %s, trials %s.",
        *map(_duration, (run.wall_s, run.preparing_s, run.starting_s, run.trials_s)),
    )
    logger.info(
        "  driver: rewriting %s, proposing and storing %s",
        *map(_duration, (run.rewriting_s, run.driver_s)),
    )
    alike = Counter((card.device_type, card.host) for card in run.cards)
    for card in sorted(run.cards, key=lambda it: (it.device_type, it.host)):
        name = f"{card.device_type} on {card.host}"
        if alike[card.device_type, card.host] > 1:
            name += f" ({card.device_uuid})"
        stages = (f"{it} {_duration(getattr(card, f'{it}_s'))}" for it in _STAGES)
        logger.info(
            "  %s: %.0f%% busy, and %.0f%% from the first trial on; %s",
            *(name, 100 * (card.wall_busy_share or 0), 100 * (card.busy_share or 0)),
            ", ".join(stages),
        )


def _duration(seconds: float) -> str:
    if seconds >= 7200:
        return f"{seconds / 3600:.1f} h"
    return f"{seconds / 60:.1f} min" if seconds >= 120 else f"{seconds:.1f} s"
