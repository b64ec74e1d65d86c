"""Telling a card's faults and slowness from those of a configuration."""

from __future__ import annotations

import logging
import statistics
from collections import Counter
from typing import Any

from trtfleet.records.campaign_tables import HardwareSettings
from trtfleet.records.columns import Row
from trtfleet.records.config import Config
from trtfleet.records.devices import Device
from trtfleet.records.notes import SlowCard
from trtfleet.search.folder.campaign_folder import CampaignFolder
from trtfleet.search.space.configurations import DeviceSpace, Family, family_of

logger = logging.getLogger(__name__)

LOST = "lost"
_FAULTS = ("crashed", "timeout", "out_of_memory", LOST)
# Those that every GPU runs come first, so that each type arrives at the same anchors by itself.
_ANCHOR_PRECISIONS = ("fp32", "fp16", "int8")


def choose_anchors(space: DeviceSpace, count: int, may_grow: bool = False) -> list[Config]:
    """The configurations to measure first on every type, and again on every card.

    Of a space that `may_grow`, only those that no further model's would go before.
    """
    plainest: dict[tuple[Any, ...], Family] = {}
    for family in sorted(space.families, key=_plainness):
        model, dims, runtime, recipe = family
        plainest.setdefault((model, dims, runtime, recipe.precision), family)
    subjects = list(dict.fromkeys(family[:3] for family in space.families))
    families = sorted(plainest.values(), key=lambda it: (_plainness(it), subjects.index(it[:3])))
    if may_grow:
        families = [it for it in families if it[2] == subjects[0][2] and not any(_plainness(it))]
    return [space.typical(family) for family in families[:count]]


def _plainness(family: Family) -> tuple[bool, bool, bool]:
    recipe = family[3]
    return (
        recipe.sparsity,
        recipe.precision not in _ANCHOR_PRECISIONS,
        bool(recipe.keep_float_share),
    )


class CardHealth:
    """Finds the cards of one type that keep failing.

    A run of faults may be the configurations' doing. So the card is first probed with one that has
    worked on this type, and is set aside only if that fails too.
    """

    def __init__(self, settings: HardwareSettings) -> None:
        self._max_failures = settings.max_failures
        self._streaks: Counter[str] = Counter()
        self._working: set[Family] = set()
        self.known_good: Config | None = None
        self.set_aside: dict[str, str] = {}  # A card's uuid, and the last error that it gave.

    def note_success(self, config: Config) -> None:
        self._working.add(family_of(config))
        if self.known_good is None or config.batch_size < self.known_good.batch_size:
            self.known_good = config

    def note(self, device: Device, config: Config, status: str, error: str, probe: bool) -> None:
        """Count one outcome on a card; `status` is a row's, or `LOST`."""
        if status == "ok":
            self._streaks[device.uuid] = 0
            self.note_success(config)
            return
        if probe or status in _FAULTS or family_of(config) in self._working:
            self._streaks[device.uuid] += 1
        streak = self._streaks[device.uuid]
        if probe or (self.known_good is None and streak >= 2 * self._max_failures):
            self.set_aside[device.uuid] = error
            logger.warning(
                "The %s on %s (%s) failed %d times in a row, and is set aside. The last error: %s",
                *(device.device_type, device.host, device.uuid, streak, error),
            )

    def needs_probe(self, card: str) -> bool:
        return self.known_good is not None and self._streaks[card] >= self._max_failures


class AnchorTimes:
    """Each card's latency on the anchors of one type."""

    def __init__(
        self,
        anchors: list[Config],
        settings: HardwareSettings,
        folder: CampaignFolder,
        device: Device,
    ) -> None:
        self._ratio, self._folder, self._device_type = (
            settings.slow_card_ratio,
            folder,
            device.device_type,
        )
        self.slow_cards: set[str] = set()
        self._latencies_ms: dict[Config, dict[str, float | None]] = {it: {} for it in anchors}
        self._hosts: dict[str, str] = {}

    def note(self, config: Config, row: Row) -> None:
        if config in self._latencies_ms and row["purpose"] in ("search", "anchor"):
            latency_ms = row.get("latency_ms") if row["status"] == "ok" else None
            self._latencies_ms[config][row["device_uuid"]] = latency_ms
            self._hosts[row["device_uuid"]] = row["host"]

    def owed_by(self, card: str) -> list[Config]:
        """The anchors that have worked on another card, and that this one has not run."""
        return [
            config
            for config, cards in self._latencies_ms.items()
            if card not in cards and any(cards.values())
        ]

    def flag_slow_cards(self) -> None:
        """Name those that take longer than their peers' median on every anchor, by the ratio."""
        found = []
        for card, host in self._hosts.items():
            ratios = []
            for cards in self._latencies_ms.values():
                peers = [ms for other, ms in cards.items() if other != card and ms]
                if peers and (own := cards.get(card)):
                    ratios.append(own / statistics.median(peers))
            if ratios and min(ratios) >= self._ratio and not self.owed_by(card):
                slowdown = round(statistics.geometric_mean(ratios), 3)
                found.append(SlowCard(device_uuid=card, host=host, slowdown=slowdown))
                if card not in self.slow_cards:
                    logger.warning(
                        "The %s on %s (%s) takes %.0f%% longer than its peers on the anchors. "
                        "Check its cooling, its power limit and what else runs on it.",
                        *(self._device_type, host, card, 100 * (slowdown - 1)),
                    )
        self.slow_cards = {it.device_uuid for it in found}
        if self._folder.notes.slow_cards.get(self._device_type, []) != found:
            self._folder.notes.slow_cards[self._device_type] = found
            self._folder.queue_notes()
