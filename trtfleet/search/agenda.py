"""The trials that one device type has waiting and running."""

from __future__ import annotations

import functools
import itertools
import logging
import math
from collections.abc import Callable, Collection
from dataclasses import replace

from trtfleet.records.campaign import Campaign
from trtfleet.records.config import Config
from trtfleet.records.devices import Device
from trtfleet.records.errors import TrialError, TrtfleetError
from trtfleet.records.files import folder_bytes
from trtfleet.records.trial import TrialResult
from trtfleet.search.cards import LOST
from trtfleet.search.folder import config_of
from trtfleet.search.layer_times import fully_quantized, subject_of
from trtfleet.search.ledger import Ledger
from trtfleet.search.rewrites import Rewrites
from trtfleet.search.space import family_of
from trtfleet.search.trials import Trial
from trtfleet.search.warmth import Warmth

logger = logging.getLogger(__name__)

# One trial, or the contenders that are confirmed in turn with one another.
Assignment = list[Trial]
# A configuration that takes down this many actors gets a row that says so.
_MAX_LOSSES = 5
# Trials that wait, beyond one for each card. Each is chosen without the rows that arrive meanwhile.
_AHEAD_OF_A_LEARNER, _AHEAD_OF_A_SURVEY, _AHEAD_IN_ANY_ORDER = 1, 7, 63
# Enough to hide a build. In replays on recorded tables this cost TPE 6% more trials, and six 20%.
_AHEAD_FOR_PARALLEL_BUILDS = 3
_MOST_BUILT_AHEAD, _MOST_BYTES_AHEAD = 47, 4 << 30


class Agenda:
    """Keeps enough trials rewritten ahead that a GPU never waits for one."""

    def __init__(
        self, campaign: Campaign, ledger: Ledger, device: Device, rewrites: Rewrites, spent_s: float
    ) -> None:
        self.ledger = ledger
        self.device = device
        self.spent_s = spent_s  # Searching with at least one card, over every run.
        self._search = campaign.search
        self._rewrites = rewrites
        self._waiting: list[Assignment] = []
        self._running: list[Assignment] = []
        self._is_confirmed = False
        self._seen_cards: set[str] = set()
        self._warmth = Warmth()
        self._announcements = itertools.count()
        self._builds_in_parallel = campaign.measurement.parallel_builds != 1
        search = campaign.search
        self._learns = search.sampler not in ("grid", "random") or bool(search.recommender)
        if self._learns:
            builds_ahead = any(it.builds_on_cpu for it in ledger.runtimes.values())
            hurries = builds_ahead and self._builds_in_parallel and not search.recommender
            self._ahead = _AHEAD_FOR_PARALLEL_BUILDS if hurries else _AHEAD_OF_A_LEARNER
        elif search.minutes or ledger.proposals.planned < len(ledger.tree.space):
            self._ahead = _AHEAD_OF_A_SURVEY
        else:  # Everything will be measured, whatever the order.
            self._ahead = _AHEAD_IN_ANY_ORDER

    def seconds_allowed(self) -> float | None:
        minutes = self._search.minutes
        return None if minutes is None else max(60 * minutes - self.spent_s, 0)

    def is_searching(self) -> bool:
        pending = any(trial.purpose in ("search", "screen") for trial in self._pending())
        return pending or self._may_ask()

    def is_done(self) -> bool:
        return self._is_confirmed and not (self._waiting or self._running)

    def has_only_bad_cards(self) -> bool:
        """Whether every card so far was set aside, so that none can be expected back."""
        return self._seen_cards <= self.ledger.health.set_aside.keys()

    def plan(self, cards: Collection[str], has_peers: bool, must_yield: Callable[[], bool]) -> None:
        """Bring the waiting trials up to date for the cards that the type has now.

        Where the driver `must_yield` to other work, a sampler that learns is asked only once.
        """
        self._seen_cards.update(cards)
        self._waiting = [it for it in self._waiting if self._is_still_wanted(it[0], cards)]
        for card in cards:
            self._plan_for_card(card)
        while self._may_ask() and self._has_room(len(cards)):
            self._add(self.ledger.new_trial(self.ledger.proposals.ask(has_peers), "search"))
            self._start_rewrites()
            if self._learns and must_yield():
                break
        if not (self._is_confirmed or self._waiting or self._running or self._may_ask()):
            self._plan_confirmation()
        self._start_rewrites()
        self._record_failed_rewrites()

    def take(self, device: Device, cards: Collection[str]) -> Assignment | None:
        """What `device` should start now: of those that are ready, the warmest there."""
        ledger = self.ledger
        probing = ledger.health.needs_probe(device.uuid)
        may_confirm = device.uuid not in ledger.slow_cards or ledger.slow_cards >= set(cards)
        ready = []
        for assignment in self._waiting:
            first = assignment[0]
            if first.card not in (None, device.uuid) or probing != (first.purpose == "probe"):
                continue
            if first.purpose == "confirm" and not may_confirm:
                continue
            if all(trial.is_ready() and not _rewrite_error(trial) for trial in assignment):
                ready.append(assignment)
        if not ready:
            return None
        # Where the sampler's order matters, cards only trade trials that they would start anyway.
        patience = math.inf if self._ahead == _AHEAD_IN_ANY_ORDER else len(cards) - 1
        due = (it for it in ready if it[0].urgent or it[0].passed_over >= patience)
        built = [it for it in ready if it[0].expected_on == device.uuid]
        # An urgent row is for other cards' sake. A lone card would only wait for its build.
        must_hurry = any(it[0].losses or (it[0].urgent and len(cards) > 1) for it in ready)
        chosen: Assignment | None
        if built and patience == math.inf and not must_hurry:
            chosen = min(built, key=lambda it: it[0].announced)  # The card builds in this order.
        else:
            chosen = next(due, None) or max(ready, key=lambda it: self._fit(it[0], device))
        for assignment in ready[: ready.index(chosen)]:
            assignment[0].passed_over += 1
        self._warmth.note(device, chosen[0].config)
        self._waiting.remove(chosen)
        self._running.append(chosen)
        return chosen

    def upcoming(self, started: Trial, device: Device, cards: Collection[str]) -> list[Trial]:
        """The waiting trials that `device` may build with `started`. They are left to it."""
        # After a loss it goes alone, or another trial's build could cost it its row.
        if started.purpose in ("confirm", "probe") or started.losses:
            return []
        expected = [
            trial
            for trial, *_ in self._waiting
            if trial.purpose in ("search", "screen", "anchor")
            and trial.config.runtime == started.config.runtime
            and trial.is_ready()
            and not (trial.losses or _rewrite_error(trial))
        ]
        most = 0
        if started.runtime.builds_on_cpu and self._builds_in_parallel:
            most = min(math.ceil(len(expected) / len(cards)), _MOST_BUILT_AHEAD)
        others = set(cards) - {device.uuid}
        free = [it for it in expected if (it.card or it.expected_on) not in others]
        free.sort(key=lambda it: it.announced if it.expected_on == device.uuid else math.inf)
        engine = started.config.as_built()
        chosen = [
            trial
            for place, trial in enumerate(free)
            if place < most or trial.config.as_built() == engine
        ]
        chosen = _within_room(chosen)
        for trial in chosen:
            if trial.expected_on != device.uuid:
                trial.expected_on, trial.announced = device.uuid, next(self._announcements)
        return chosen

    def note_outcomes(
        self, assignment: Assignment, device: Device, outcomes: list[TrialResult]
    ) -> None:
        """Judge the card by an assignment, before it is given the next."""
        for trial, outcome in zip(assignment, outcomes, strict=True):
            status, error = outcome.columns["status"], outcome.columns.get("error") or ""
            self.ledger.health.note(device, trial.config, status, error, trial.purpose == "probe")

    def finish(self, assignment: Assignment, outcomes: list[TrialResult]) -> None:
        self.ledger.record(assignment, outcomes)
        self._running.remove(assignment)

    def lose(self, assignment: Assignment, device: Device, cause: str) -> None:
        """Run an assignment again, since its actor or its node has gone."""
        first = assignment[0]
        self.ledger.health.note(device, first.config, LOST, cause, first.purpose == "probe")
        first.losses += 1
        if first.losses >= _MAX_LOSSES and first.purpose != "probe":
            error = f"Its actor was lost {first.losses} times. {cause}"
            failures = [TrialResult(it.failure(device, "crashed", error)) for it in assignment]
            self.finish(assignment, failures)
            return
        logger.warning("%s %s will run again.", cause, self.ledger.tree.describe(first.config))
        self.ledger.study.abandon(cause, first.trial_id)
        first.urgent = True
        self._running.remove(assignment)
        self._waiting.insert(0, assignment)

    def _fit(self, trial: Trial, device: Device) -> tuple[bool, ...]:
        built_here, built_nowhere = trial.expected_on == device.uuid, trial.expected_on is None
        return built_here, built_nowhere, *self._warmth.of(device, trial.config)

    def _pending(self) -> list[Trial]:
        return [trial for assignment in (*self._waiting, *self._running) for trial in assignment]

    def _may_ask(self) -> bool:
        return self.ledger.proposals.any_left() and self.seconds_allowed() != 0

    def _is_still_wanted(self, trial: Trial, cards: Collection[str]) -> bool:
        if trial.purpose in ("search", "screen"):
            return self.seconds_allowed() != 0
        return trial.card is None or trial.card in cards

    def _has_room(self, cards: int) -> bool:
        if not self.device.is_gpu:  # A rewrite would disturb a measurement on the same cores.
            return not (self._waiting or self._running)
        waiting = sum(assignment[0].card is None for assignment in self._waiting)
        return waiting < cards + self._ahead

    def _plan_for_card(self, card: str) -> None:
        ledger = self.ledger
        own = {(trial.config, trial.purpose) for trial in self._pending() if trial.card == card}
        for config in ledger.anchor_times.owed_by(card):
            if (config, "anchor") not in own:
                self._waiting.insert(0, [ledger.new_trial(config, "anchor", card)])
        good = ledger.health.known_good
        if good and ledger.health.needs_probe(card) and all(it[1] != "probe" for it in own):
            self._waiting.insert(0, [ledger.new_trial(good, "probe", card)])

    def _add(self, trial: Trial) -> None:
        if not self.ledger.layer_times.are_settled(trial.config):
            self._measure_layers_first(trial.config)
        self._waiting.append([trial])

    def _measure_layers_first(self, config: Config) -> None:
        ledger = self.ledger
        twin = fully_quantized(config)
        for other in self._pending():
            plain = not other.config.recipe.keep_float_share
            if plain and subject_of(other.config) == subject_of(config):
                other.urgent = True
                return
        space = ledger.tree.space
        twin = replace(twin, batch_size=space.typical(family_of(config)).batch_size)
        if ledger.proposals.can_ask_for(twin):
            trial = ledger.new_trial(ledger.proposals.ask_for(twin), "search")
        else:
            trial = ledger.new_trial(twin, "screen")
        trial.urgent = True
        self._waiting.append([trial])

    def _plan_confirmation(self) -> None:
        ledger = self.ledger
        for rows in ledger.winners.to_confirm(lambda row: config_of(row) in ledger.tree.space):
            self._waiting.append([ledger.new_trial(config_of(row), "confirm") for row in rows])
            for trial in self._waiting[-1]:
                trial.kept_engine = ledger.winners.engines.get(trial.config.config_id)
        if not self._waiting:
            self._is_confirmed = True
            ledger.finish()

    def _start_rewrites(self) -> None:
        if self._running and not self.device.is_gpu:
            return
        layer_times = self.ledger.layer_times
        for trial in self._pending():
            if trial.graph is not None:
                continue
            if layer_times.are_settled(trial.config):
                times_ms = layer_times.for_config(trial.config)
                trial.graph = self._rewrites.start(
                    trial.workload, trial.config.recipe, trial.runtime.target, times_ms
                )
            else:  # The trial that it waited for may have failed.
                self._measure_layers_first(trial.config)

    def _record_failed_rewrites(self) -> None:
        for assignment in list(self._waiting):
            errors = {trial: error for trial in assignment if (error := _rewrite_error(trial))}
            for trial, error in errors.items():
                if trial.purpose in ("confirm", "probe") or isinstance(error, OSError):
                    # Not the configuration's fault, so it must not cost its row.
                    raise TrtfleetError(
                        f"Could not rewrite {self.ledger.tree.describe(trial.config)}: {error}. "
                        "The rows so far are safe: mend that and run the same command again."
                    )
                status = error.status if isinstance(error, TrialError) else "build_failed"
                known = isinstance(error, TrtfleetError)
                message = str(error) if known else f"The rewrite failed: {error!r}"
                device = (
                    self.device if trial.card is None else replace(self.device, uuid=trial.card)
                )
                self._waiting.remove(assignment)
                self.ledger.record([trial], [TrialResult(trial.failure(device, status, message))])


def _within_room(trials: list[Trial]) -> list[Trial]:
    """The first few: each has its graph sent to the node, and its engine kept there."""
    size_bytes = functools.cache(folder_bytes)
    totals = itertools.accumulate(size_bytes(trial.rewritten().folder) for trial in trials)
    return [it for it, total in zip(trials, totals, strict=True) if total <= _MOST_BYTES_AHEAD]


def _rewrite_error(trial: Trial) -> BaseException | None:
    return trial.graph.exception() if trial.graph and trial.graph.done() else None
