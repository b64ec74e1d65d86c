"""One device type's search: its study, its budget, and what it measures next."""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

import optuna

from trtfleet.records import purposes
from trtfleet.records.campaign import Campaign
from trtfleet.records.columns import Row
from trtfleet.records.config import Config
from trtfleet.records.devices import Device
from trtfleet.records.errors import MachineError
from trtfleet.records.faults import machine_faults
from trtfleet.records.kernels import graphs_of
from trtfleet.records.purposes import Purpose
from trtfleet.records.runtimes import DeviceInfo
from trtfleet.records.trial import TrialResult, planned_columns
from trtfleet.search.folder.campaign_folder import CampaignFolder
from trtfleet.search.folder.queued_study import QueuedStudy
from trtfleet.search.folder.resuming import config_of, provenance
from trtfleet.search.folder.studies import StoredStudy
from trtfleet.search.loop.baseline_trials import baseline_trials, warn_of_another_gpu
from trtfleet.search.loop.cards import LOST, AnchorTimes, CardHealth, choose_anchors
from trtfleet.search.loop.choice import Card
from trtfleet.search.loop.fallbacks import Fallbacks
from trtfleet.search.loop.layer_times import LayerTimes, fully_quantized
from trtfleet.search.loop.placement_phase import PlacementPhase
from trtfleet.search.loop.recorder import Recorder
from trtfleet.search.loop.rewrites import Rewrites
from trtfleet.search.loop.trial_queue import TrialQueue
from trtfleet.search.loop.trials import Assignment, Trial
from trtfleet.search.loop.winners import Winners
from trtfleet.search.progress import CardProgress, Progress, describe_outcome
from trtfleet.search.sampling.objectives import StudyObjectives
from trtfleet.search.sampling.proposals import Proposals
from trtfleet.search.space.configurations import DeviceSpace, Workloads, family_of, subject_of
from trtfleet.search.space.tree import SpaceTree
from trtfleet.serving.goal import load_test_of

logger = logging.getLogger(__name__)

# A configuration that takes down this many actors gets a row that says so.
_MAX_LOSSES = 5
# Trials that wait, beyond one for each card. Each is chosen without the rows that arrive meanwhile.
_AHEAD_OF_A_LEARNER, _AHEAD_OF_A_SURVEY, _AHEAD_IN_ANY_ORDER = 1, 7, 63
# Enough to hide a build. In replays on recorded tables this cost TPE 6% more trials, and six 20%.
_AHEAD_FOR_PARALLEL_BUILDS = 3


class DeviceSearch:
    """Measures the anchors, searches the space and then placements, and confirms the winners.

    It is rebuilt from the rows on every start. `cards` are always the type's present ones, by uuid.
    """

    def __init__(
        self,
        campaign: Campaign,
        workloads: Workloads,
        device_info: DeviceInfo,
        space: DeviceSpace,
        folder: CampaignFolder,
        studies: optuna.storages.RDBStorage,
        rewrites: Rewrites,
        prepared_share: float = 1.0,
    ) -> None:
        self._is_early = prepared_share < 1  # With models to come, it places and confirms nothing.
        self._campaign, self._workloads, self._rewrites = campaign, workloads, rewrites
        self.device = device = device_info.device
        self._runtimes = {runtime.name: runtime for runtime in device_info.runtimes}
        rows, to_repeat = folder.resume_on(device_info, space)
        existing = baseline_trials(campaign, workloads, folder.earlier.baselines, device_info, rows)
        scales = {workload.scale for workload in workloads.values() if workload.metric}
        objectives = StudyObjectives(
            device.device_type, campaign.search.objectives, campaign.targets, bool(scales), scales
        )
        objectives.note(row for row in rows if row["purpose"] == "search")
        self._tree = SpaceTree(space)
        self._anchors = choose_anchors(space, campaign.search.anchors, self._is_early)
        self._proposals = Proposals(
            *(campaign, device, self._tree, objectives, self._anchors, self._candidate, to_repeat),
            graphs_of(workloads.values()),
            prepared_share,
        )
        self._health = CardHealth(campaign.hardware)
        self._anchor_times = AnchorTimes(self._anchors, campaign.hardware, folder, device)
        self._layer_times = LayerTimes(folder, device, space)
        self._placements = PlacementPhase(campaign, device, space, folder.store)
        self._fallbacks = Fallbacks(campaign.quantization.float_type)
        self._failed = 0
        for row in rows:
            self._learn(config_of(row), row)
        self._anchor_times.flag_slow_cards()
        has_outdated_rows = any(row["outdated"] for row in folder.earlier.rows)
        self._winners = Winners(campaign, rows, folder.store.engine_trials(), has_outdated_rows)
        name, measured = folder.study_name(device.device_type), self._proposals.measured
        firsts = [(config_of(it), it) for it in rows if it["purpose"] in purposes.CANDIDATE]
        stored = StoredStudy(studies, name, device, self._tree, objectives, firsts)
        self.study = QueuedStudy(stored, objectives, folder.writes)
        self.study.note_standing(rows, self._winners.picks)
        self._recorder = Recorder(campaign, folder, self.study, self._winners, rewrites)
        self._queue = TrialQueue()
        for trial in existing:
            self._queue.add(trial)
        self._store = folder.store
        self._ahead = self._trials_ahead()
        self._is_confirmed = False
        # Searching with at least one card, over every run.
        self.spent_s = folder.notes.spent_s.get(device.device_type, 0.0)
        self._spent_before_s, self._measured_before = self.spent_s, len(measured)
        logger.info(
            "%s (%s): %d of %d configurations planned%s%s%s.",
            device.device_type,
            ", ".join(f"{it.backend} {it.version}" for it in device_info.runtimes),
            *(self._proposals.planned, len(space)),
            " while later models are prepared" if self._is_early else "",
            f", {len(measured)} measured already" if measured else "",
            f"; {self._failed} failed, which --retry-failed measures again" if self._failed else "",
        )

    def is_searching(self) -> bool:
        pending = any(trial.purpose in purposes.EXPLORING for trial in self._queue.trials())
        return pending or self._may_ask()

    def is_done(self) -> bool:
        return self._is_confirmed and self._queue.is_empty()

    def is_set_aside(self, card: str) -> bool:
        return card in self._health.set_aside

    def describe(self, trial: Trial) -> str:
        return self._tree.describe(trial.config)

    def plan(self, cards: Collection[str], has_peers: bool, must_yield: Callable[[], bool]) -> None:
        """Keep enough trials rewritten ahead that no card waits for one.

        Where the driver `must_yield` to other work, a sampler that learns is asked only once.
        """
        queue = self._queue
        for unwanted in [it for it in queue.waiting if not self._is_wanted(it[0], cards)]:
            queue.remove(unwanted)
        for card in cards:
            self._plan_for_card(card)
        while self._may_ask() and self._has_room(len(cards)):
            self._add(self._new_trial(self._proposals.ask(has_peers), "search"))
            self._start_rewrites()
            if self._proposals.learns and must_yield():
                break
        if not (self._is_early or self._may_ask()):
            self._plan_placements()
            if queue.is_empty() and not (self._is_confirmed or self._may_ask()):
                self._plan_confirmation()
        self._start_rewrites()
        for assignment in list(queue.waiting):
            for trial in assignment:
                if failure := trial.rewrite_failure(self.device, self._tree.describe):
                    self.finish(assignment, [failure])

    def start(self, device: Device, cards: Collection[str]) -> Assignment | None:
        """What a free card is to do now."""
        return self._queue.start(self._card(device, cards))

    def announce(self, device: Device, cards: Collection[str], started: Trial) -> list[Trial]:
        """What a card may build together with the trial that it has just `started`."""
        # Copies, since another thread reads them while a trial that waits may get another graph.
        return list(map(replace, self._queue.announce(self._card(device, cards), started)))

    def judge_card(
        self, assignment: Assignment, device: Device, outcomes: Sequence[TrialResult]
    ) -> None:
        """As soon as an assignment is back, before its card is given the next."""
        for trial, outcome in zip(assignment, outcomes, strict=True):
            status, error = outcome.columns["status"], outcome.columns.get("error") or ""
            if trial.purpose == "baseline":  # It could not serve as a probe.
                warn_of_another_gpu(outcome)
            else:
                self._health.note(device, trial.config, status, error, trial.purpose == "probe")

    def builds_again(self, assignment: Assignment, outcomes: Sequence[TrialResult]) -> bool:
        """Queue a trial again, if its build may succeed with some layers left in float."""
        trial, row = assignment[0], outcomes[0].columns
        if row["status"] == "ok" or trial.purpose not in purposes.EXPLORING:
            return False
        with machine_faults(*trial.folders(), trust_ours=True):
            again = self._fallbacks.tries_again(
                trial.config, trial.fallback, trial.rewritten(), row
            )
        if again:
            trial.first_error, trial.urgent = trial.first_error or row.get("error"), True
            count = len(self._fallbacks.for_config(trial.config).nodes)
            logger.info(
                "[%s] %s: %s. It is built again with %s in float.",
                *(self.device.device_type, self.describe(trial), describe_outcome(row).rstrip(".")),
                "1 node" if count == 1 else f"{count} nodes",
            )
            self.study.abandon("It is built again with some layers in float.", trial.trial_id)
            self._queue.remove(assignment)
            self._queue.add(trial, first=True)
        for waiting in (it for each in self._queue.waiting for it in each):
            if waiting.fallback != self._fallbacks.for_config(waiting.config):
                waiting.graph = waiting.expected_on = None
        return again

    def finish(self, assignment: Assignment, outcomes: Sequence[TrialResult]) -> None:
        """Record an assignment, and learn from its rows."""
        # A probe leaves no row.
        for trial, row in zip(
            assignment, self._recorder.record(assignment, outcomes), strict=False
        ):
            self._learn(trial.config, row)
            step = f"{len(self._proposals.measured)}/{self._proposals.planned}"
            if trial.purpose != "search":
                step = f"anchor on {row['host']}" if trial.purpose == "anchor" else trial.purpose
            what = f"{self.describe(trial)}: {describe_outcome(row, str(self._store))}"
            self._recorder.announce(f"[{self.device.device_type} {step}] {what}")
        self._anchor_times.flag_slow_cards()
        self._queue.remove(assignment)

    def lose(self, assignment: Assignment, device: Device, loss: Exception) -> None:
        """Run an assignment again, since its actor or its node has gone."""
        first = assignment[0]
        if isinstance(loss.__cause__, MachineError):  # It counts against neither card nor trial.
            first.machine_faults += 1
            if first.machine_faults >= _MAX_LOSSES:
                raise MachineError(
                    f"{loss} One trial has met {_MAX_LOSSES} such faults. Mend the nodes, and "
                    "run the same command again."
                )
        else:
            self._health.note(device, first.config, LOST, str(loss), first.purpose == "probe")
            first.losses += 1
        if first.losses >= _MAX_LOSSES and first.purpose != "probe":
            error = f"Its actor was lost {first.losses} times. {loss}"
            self.finish(assignment, [it.failure(device, "crashed", error) for it in assignment])
            return
        logger.warning("%s %s will run again.", loss, self.describe(first))
        self.study.abandon(str(loss), first.trial_id)
        first.urgent = True
        self._queue.remove(assignment)
        self._queue.add(*assignment, first=True)

    def progress(self, cards: Sequence[CardProgress]) -> Progress:
        measured, planned = len(self._proposals.measured), self._proposals.planned
        estimates = [self._seconds_allowed()]
        if measured > self._measured_before:
            pace_s = (self.spent_s - self._spent_before_s) / (measured - self._measured_before)
            estimates.append(pace_s * max(planned - measured, 0))
        best = self._winners.best
        return Progress(
            *(self.device.device_type, measured, self._failed, planned),
            min((it for it in estimates if it is not None), default=None),
            f"{self._tree.describe(config_of(best))}: {describe_outcome(best)}" if best else None,
            tuple(cards),
            self.is_done(),
        )

    def _trials_ahead(self) -> int:
        search = self._campaign.search
        if self._proposals.learns:
            builds_ahead = any(it.builds_on_cpu for it in self._runtimes.values())
            builds_ahead &= self._campaign.measurement.parallel_builds != 1
            hurries = builds_ahead and not search.recommender
            return _AHEAD_FOR_PARALLEL_BUILDS if hurries else _AHEAD_OF_A_LEARNER
        is_survey = search.minutes or self._proposals.planned < len(self._tree.space)
        return _AHEAD_OF_A_SURVEY if is_survey else _AHEAD_IN_ANY_ORDER

    def _card(self, device: Device, cards: Collection[str]) -> Card:
        slow = self._anchor_times.slow_cards
        return Card(
            device,
            self._queue.affinity,
            peers=frozenset(cards) - {device.uuid},
            needs_probe=self._health.needs_probe(device.uuid),
            may_confirm=device.uuid not in slow or slow >= set(cards),
            may_reorder=self._ahead == _AHEAD_IN_ANY_ORDER,
            builds_ahead=self._campaign.measurement.parallel_builds != 1,
        )

    def _new_trial(self, config: Config, purpose: Purpose, card: str | None = None) -> Trial:
        workload = self._workloads[config.model, config.dims]
        urgent = purpose != "search" or config in self._anchors
        runtime, is_placed = self._runtimes[config.runtime], purpose == "placement"
        return Trial(config, purpose, workload, runtime, card, is_placed=is_placed, urgent=urgent)

    def _candidate(self, config: Config) -> Row:
        workload = self._workloads[config.model, config.dims]
        return {
            **planned_columns(config, workload, self._runtimes[config.runtime]),
            **provenance(config, workload, self._campaign.tolerances),
            "accuracy_metric": workload.metric,
            **workload.scale.columns(),
        }

    def _learn(self, config: Config, row: Row) -> None:
        if config.baseline:
            return
        self._fallbacks.note(config, row)
        self._layer_times.note(config, row)
        self._anchor_times.note(config, row)
        self._placements.note(config, row)
        if row["purpose"] == "placement" and config not in self._tree.space:
            self._proposals.note_placement()
        elif row["purpose"] in purposes.CANDIDATE:  # A wider space may have taken it in.
            self._proposals.tell(config, row)
            if row["status"] == "ok":
                self._health.note_success(config)
            else:
                self._failed += 1

    def _seconds_allowed(self) -> float | None:
        minutes = self._campaign.search.minutes
        return None if minutes is None else max(60 * minutes - self.spent_s, 0)

    def _may_ask(self) -> bool:
        has_time = self._seconds_allowed() != 0
        return self._proposals.any_left() and bool(has_time or self._proposals.next_repeat())

    def _is_wanted(self, trial: Trial, cards: Collection[str]) -> bool:
        if trial.purpose not in purposes.EXPLORING:
            return trial.card is None or trial.card in cards
        # What has lost its row is measured again, also when the time is spent.
        repeats = self._proposals.to_repeat
        waits = (subject_of(it) for it in repeats if not self._layer_times.are_settled(it))
        has_time = self._seconds_allowed() != 0 or bool(trial.first_error)  # It has begun.
        return has_time or trial.config in repeats or subject_of(trial.config) in waits

    def _has_room(self, cards: int) -> bool:
        if not self.device.is_gpu:  # A rewrite would disturb a measurement on the same cores.
            return self._queue.is_empty()
        return sum(it[0].card is None for it in self._queue.waiting) < cards + self._ahead

    def _plan_for_card(self, card: str) -> None:
        own = {(it.config, it.purpose) for it in self._queue.trials() if it.card == card}
        for config in self._anchor_times.owed_by(card):
            if (config, "anchor") not in own:
                self._queue.add(self._new_trial(config, "anchor", card), first=True)
        good = self._health.known_good
        if good and self._health.needs_probe(card) and all(it[1] != "probe" for it in own):
            self._queue.add(self._new_trial(good, "probe", card), first=True)

    def _add(self, trial: Trial) -> None:
        if not self._layer_times.are_settled(trial.config):
            self._measure_layers_first(trial.config)
        self._queue.add(trial)

    def _measure_layers_first(self, config: Config) -> None:
        for other in self._queue.trials():
            plain = other.config == fully_quantized(other.config)
            is_alike = other.config.recipe.precision == config.recipe.precision
            if plain and is_alike and subject_of(other.config) == subject_of(config):
                other.urgent = True
                return
        batch_size = self._tree.space.typical(family_of(config)).batch_size
        twin = replace(fully_quantized(config), batch_size=batch_size)
        if self._proposals.can_ask_for(twin):
            trial = self._new_trial(self._proposals.ask_for(twin), "search")
        else:
            trial = self._new_trial(twin, "screen")
        trial.urgent = True
        self._queue.add(trial)

    def _awaits_float_times(self, config: Config) -> bool:
        """A layer's cost needs its time in float too, where the space and the budget have room."""
        if not (twin := self._layer_times.missing_float(config)):
            return False
        if self._proposals.can_ask_for(twin):
            self._queue.add(self._new_trial(self._proposals.ask_for(twin), "search"))
        awaited = [trial for trial in self._queue.trials() if trial.config == twin]
        for trial in awaited:
            trial.urgent = True
        return bool(awaited)

    def _plan_placements(self) -> None:
        """Each step of a model's search waits for all of its earlier rows."""
        pending = self._queue.trials()
        trials_left = self._proposals.trials_left() - sum(it.is_placed for it in pending)
        for model in self._placements.models():
            is_busy = any(trial.config.model == model for trial in pending)
            if is_busy or not (config := self._placements.next_for(model)):
                continue
            if trials_left < 1 or self._seconds_allowed() == 0:
                key = "trials" if trials_left < 1 else "minutes"
                self._placements.say_once(model, f"search.{key} is spent. Raise it to go on")
                continue
            trials_left -= 1
            if config in self._tree.space:
                self._add(self._new_trial(self._proposals.ask_for(config), "search"))
            else:
                self._add(self._new_trial(config, "placement"))

    def _plan_confirmation(self) -> None:
        for rows in self._winners.to_confirm():
            trials = [self._new_trial(config_of(row), "confirm") for row in rows]
            for trial, row in zip(trials, rows, strict=True):
                trial.is_placed = bool(row.get("placed"))
                trial.load_test = load_test_of(row, self._campaign.measurement.load_test_s)
                trial.kept_engine = self._winners.engines.get(trial.config.config_id)
                trial.first_row = row if trial.kept_engine == row["trial_id"] else None
            self._queue.add(*trials)
        if self._queue.is_empty():
            self._is_confirmed = True
            self._recorder.finish()

    def _start_rewrites(self) -> None:
        if self._queue.running and not self.device.is_gpu:
            return
        for trial in self._queue.trials():
            if trial.graph is not None:
                continue
            if not self._layer_times.are_settled(trial.config):
                # The trial that it waited for may have failed.
                self._measure_layers_first(trial.config)
            elif not self._awaits_float_times(trial.config):
                with machine_faults(*trial.folders(), trust_ours=True):
                    times_ms = self._layer_times.for_config(trial.config, trial.workload)
                trial.fallback = self._fallbacks.for_config(trial.config)
                recipe, target = trial.config.recipe, trial.runtime.target
                trial.graph = self._rewrites.start(
                    trial.workload, recipe, target, times_ms, trial.fallback
                )
