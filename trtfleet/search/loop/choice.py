"""What a free card does next. The functions here are pure: they change nothing."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from trtfleet.records import purposes
from trtfleet.records.config import Config
from trtfleet.records.devices import Device
from trtfleet.search.loop.trials import Assignment, Trial
from trtfleet.search.space.configurations import Family, Subject, family_of, subject_of

_MOST_BUILT_AHEAD = 47


class CacheAffinity:
    """What the cards of one type have been given in this run, and so have in their caches."""

    def __init__(self) -> None:
        self._hosts_with_kernels: dict[Hashable, set[str]] = {}
        self._cards_with_graph: dict[Family, set[str]] = {}
        self._last_subject: dict[str, Subject] = {}

    def note(self, device: Device, config: Config) -> None:
        self._hosts_with_kernels.setdefault(_kernels_of(config), set()).add(device.host)
        self._cards_with_graph.setdefault(family_of(config), set()).add(device.uuid)
        self._last_subject[device.uuid] = subject_of(config)

    def of(self, device: Device, trial: Trial) -> tuple[bool, ...]:
        """Greater for a trial that suits `device` better; the largest saving comes first."""
        cards = self._cards_with_graph.get(family_of(trial.config), ())
        return (
            trial.expected_on == device.uuid,
            trial.expected_on is None,
            # The card has the graph, and has measured its accuracy.
            device.uuid in cards,
            # The node's timing or runtime cache has these layers at this shape.
            device.host in self._hosts_with_kernels.get(_kernels_of(trial.config), ()),
            # It would be cheaper still on another card, so leave it to that one.
            not cards,
            self._last_subject.get(device.uuid) == subject_of(trial.config),
        )


@dataclass(frozen=True)
class Card:
    """All that the choice knows of a free card."""

    device: Device
    affinity: CacheAffinity
    peers: frozenset[str] = frozenset()  # The other cards of its type.
    needs_probe: bool = False
    may_confirm: bool = True  # Or judge a placement. A slow card may not.
    may_reorder: bool = False  # The whole space will be measured, so the order costs nothing.
    builds_ahead: bool = True

    def can_start(self, assignment: Assignment) -> bool:
        first = assignment[0]
        return (
            first.card in (None, self.device.uuid)
            and self.needs_probe == (first.purpose == "probe")
            and (self.may_confirm or first.purpose not in purposes.NOT_FOR_A_SLOW_CARD)
            and all(trial.has_graph() for trial in assignment)
        )


def choose(card: Card, waiting: Sequence[Assignment]) -> Assignment | None:
    """Of the assignments that are ready, one that is due, else the cheapest on this card."""
    ready = list(filter(card.can_start, waiting))
    if not ready:
        return None
    built = [it for it in ready if it[0].expected_on == card.device.uuid]
    # An urgent row is for other cards' sake. A lone card would only wait for its build.
    must_hurry = any(it[0].losses or (it[0].urgent and card.peers) for it in ready)
    if built and card.may_reorder and not must_hurry:
        return min(built, key=lambda it: it[0].announced)  # The card builds in this order.
    # Where the sampler's order matters, cards only trade trials that they would start anyway.
    patience = math.inf if card.may_reorder else len(card.peers)
    due = (it for it in ready if it[0].urgent or it[0].passed_over >= patience)
    return next(due, None) or max(ready, key=lambda it: card.affinity.of(card.device, it[0]))


def build_with(card: Card, started: Trial, waiting: Sequence[Assignment]) -> list[Trial]:
    """The waiting trials that share the engine of `started`, or that the card can build ahead."""
    # After a loss it goes alone, or another trial's build could cost it its row.
    if started.purpose not in purposes.BUILT_TOGETHER or started.losses:
        return []
    expected = [
        trial
        for trial, *_ in waiting
        if trial.purpose in purposes.BUILT_TOGETHER
        and trial.config.runtime == started.config.runtime
        and trial.has_graph()
        and not trial.losses
    ]
    most = 0
    if started.runtime.builds_on_cpu and card.builds_ahead:
        most = min(math.ceil(len(expected) / (1 + len(card.peers))), _MOST_BUILT_AHEAD)
    free = [it for it in expected if (it.card or it.expected_on) not in card.peers]
    free.sort(key=lambda it: it.announced if it.expected_on == card.device.uuid else math.inf)
    engine = started.config.as_built()
    return [it for place, it in enumerate(free) if place < most or it.config.as_built() == engine]


def _kernels_of(config: Config) -> Hashable:
    recipe, level = config.recipe, config.optimization_level
    return subject_of(config), recipe.precision, recipe.sparsity, config.batch_size, level
