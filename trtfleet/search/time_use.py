"""Where the time of one run went: on the driver, and on each card."""

from __future__ import annotations

import logging
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime, timezone
from typing import Any

from trtfleet.records.columns import Row
from trtfleet.records.devices import Device
from trtfleet.records.trial import TrialResult

logger = logging.getLogger(__name__)

# A card is busy in these stages, which its rows time.
_BUSY_STAGES = {"build_s": "build", "evaluate_s": "evaluate", "measure_s": "measure"}
_CARD_STAGES = {**_BUSY_STAGES, "overhead_s": "overhead", "idle_s": "idle"}


@dataclass
class _Card:
    device: Device
    held_s: float = 0.0
    assigned_s: float = 0.0
    stages_s: dict[str, float] = field(default_factory=lambda: dict.fromkeys(_BUSY_STAGES, 0.0))

    def summary(self) -> dict[str, Any]:
        busy_s = sum(self.stages_s.values())
        assigned_s = max(self.assigned_s, busy_s)
        held_s = max(self.held_s, assigned_s)
        seconds = {
            "held_s": held_s,
            **self.stages_s,
            "overhead_s": assigned_s - busy_s,
            "idle_s": held_s - assigned_s,
        }
        return {
            "device_type": self.device.device_type,
            "device_uuid": self.device.uuid,
            "host": self.device.host,
            **{key: round(value, 3) for key, value in seconds.items()},
            "busy_share": round(busy_s / held_s, 4) if held_s else None,
        }


class TimeUse:
    """A stopwatch that starts with the run. Start-up ends when the first trial begins."""

    def __init__(self) -> None:
        self.started_at = datetime.now(timezone.utc).isoformat()
        self.trials = 0
        self._began = self._preparing = self._prepared = self._ticked = time.monotonic()
        self._first_trial: float | None = None
        self._driver_s = 0.0
        self._cards: dict[str, _Card] = {}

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

    def note_return(self, device: Device, seconds: float, rows: Iterable[Row]) -> None:
        """An assignment has ended after `seconds`; a lost one has no rows."""
        card = self._card(device)
        card.assigned_s += seconds
        for row in rows:
            self.trials += 1
            for column in _BUSY_STAGES:
                card.stages_s[column] += row.get(column) or 0.0

    @contextmanager
    def driver_working(self) -> Iterator[None]:
        """Count the block as the driver's own work: proposing, storing and ranking."""
        began = time.monotonic()
        yield
        if self._first_trial is not None:
            self._driver_s += time.monotonic() - max(began, self._first_trial)

    def summary(self, rewriting_s: float) -> dict[str, Any]:
        """One entry of `time_use` in campaign.json; docs/campaign.md explains the keys."""
        now = time.monotonic()
        first_trial = self._first_trial or now
        preparing_s = self._prepared - self._preparing
        seconds = {
            "wall_s": now - self._began,
            "preparing_s": preparing_s,
            "starting_s": first_trial - self._began - preparing_s,
            "trials_s": now - first_trial,
            "rewriting_s": rewriting_s,
            "driver_s": self._driver_s,
        }
        return {
            "started_at": self.started_at,
            "trials": self.trials,
            **{key: round(value, 3) for key, value in seconds.items()},
            "cards": [card.summary() for card in self._cards.values()],
        }

    def _card(self, device: Device) -> _Card:
        return self._cards.setdefault(device.uuid, _Card(device))


def card_columns(result: TrialResult) -> Row:
    """A result's columns, with the time that its card really spent on building."""
    if result.card_build_s is None:
        return result.columns
    return result.columns | {"build_s": result.card_build_s}


def log_time_use(run: Mapping[str, Any]) -> None:
    """Say in a few lines what `TimeUse.summary` holds."""
    logger.info(
        "Took %s: preparing %s, start-up %s, trials %s.",
        *(_duration(run[f"{key}_s"]) for key in ("wall", "preparing", "starting", "trials")),
    )
    logger.info(
        "  driver: rewriting %s, proposing and storing %s",
        *(_duration(run[f"{key}_s"]) for key in ("rewriting", "driver")),
    )
    alike = Counter((card["device_type"], card["host"]) for card in run["cards"])
    for card in sorted(run["cards"], key=lambda it: (it["device_type"], it["host"])):
        name = f"{card['device_type']} on {card['host']}"
        if alike[card["device_type"], card["host"]] > 1:
            name += f" ({card['device_uuid']})"
        stages = (f"{stage} {_duration(card[key])}" for key, stage in _CARD_STAGES.items())
        logger.info(
            "  %s: %.0f%% busy; %s", name, 100 * (card["busy_share"] or 0), ", ".join(stages)
        )


def _duration(seconds: float) -> str:
    if seconds >= 7200:
        return f"{seconds / 3600:.1f} h"
    return f"{seconds / 60:.1f} min" if seconds >= 120 else f"{seconds:.1f} s"
