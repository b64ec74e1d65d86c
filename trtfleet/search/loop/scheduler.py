"""The campaign loop. This thread owns all state; other threads only wait on Ray for it."""

from __future__ import annotations

import logging
import math
import queue
import tempfile
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import optuna
import pandas as pd

from trtfleet import cluster
from trtfleet.cluster.scratch import temporary_folder
from trtfleet.records import purposes
from trtfleet.records.campaign import Campaign
from trtfleet.records.errors import InputError, MachineError, TrtfleetError
from trtfleet.records.interrupts import deferred_interrupt
from trtfleet.records.runtimes import DeviceInfo
from trtfleet.records.trial import TrialResult
from trtfleet.search.folder.campaign_folder import CampaignFolder, Place
from trtfleet.search.folder.references import note_references
from trtfleet.search.folder.studies import delete_orphans
from trtfleet.search.loop.device_search import DeviceSearch
from trtfleet.search.loop.rewrites import Rewrites
from trtfleet.search.loop.time_use import TimeUse, log_time_use
from trtfleet.search.loop.trials import Assignment, Trial
from trtfleet.search.preparing import check_graphs, muted, nothing_to_run
from trtfleet.search.progress import CardProgress, Progress, Watcher
from trtfleet.search.sampling.objectives import StudyObjectives
from trtfleet.search.space.configurations import Workloads, device_space

if TYPE_CHECKING:
    from trtfleet.cluster import Fleet, Slot

logger = logging.getLogger(__name__)

_TICK_S = 0.5
_SAVE_INTERVAL_S = 10.0


class _Returned(NamedTuple):
    slot: Slot
    assignment: Assignment
    outcome: list[TrialResult] | BaseException
    seconds: float


class Scheduler:
    """Joins the fleet's cards to each type's `DeviceSearch`, until all of those are done.

    `run_early` may come before `run`, each time with more models. Each call makes the searches anew
    from the rows, and keeps the cards and the rewrites. One thread at a time makes these calls.
    """

    def __init__(
        self,
        campaign: Campaign,
        place: Place,
        fleet: Fleet,
        folder: CampaignFolder,
        studies: optuna.storages.RDBStorage,
        time_use: TimeUse,
        rewrites: Rewrites,
        watch: Watcher | None = None,
    ) -> None:
        self._campaign, self._place, self._fleet = campaign, place, fleet
        self._model_count = len(campaign.models)
        self._workloads: Workloads = {}
        self._is_early = self._is_interrupted = False
        self._is_superseded: Callable[[], bool] = lambda: False
        self._device_infos: dict[str, DeviceInfo] = {}  # Of each type that has a search.
        self._resting: set[str] = set()  # Cards that wait for `run`.
        self._folder, self._studies, self._time_use, self._watch = folder, studies, time_use, watch
        self._earlier_runs = list(folder.notes.time_use)
        self._events: queue.SimpleQueue[_Returned | None] = queue.SimpleQueue()
        self._graph_at = -math.inf  # When the latest rewrite ended.
        self._rewrites, rewrites.on_ready = rewrites, self._note_graph
        self._announced_at: dict[str, float] = {}  # By slot.
        self._searches: dict[str, DeviceSearch] = {}
        self._idle_types: dict[str, list[str]] = {}  # Those that can run nothing, and why.
        self._slots: dict[str, list[Slot]] = {}
        self._busy: dict[str, Assignment] = {}
        self._unrecorded: deque[tuple[DeviceSearch, Assignment, list[TrialResult]]] = deque()
        self._seen_cards: dict[str, set[str]] = defaultdict(set)
        self._away_since: dict[str, float] = {}
        self._checked_backends: set[str] = set()
        self._ticked_at = self._saved_at = time.monotonic()
        self._watched_at = -math.inf

    def run(self, campaign: Campaign, workloads: Workloads) -> pd.DataFrame:
        """Measure the whole campaign, and return all its rows."""
        self._is_early, self._is_superseded, self._resting = False, lambda: False, set()
        self._checked_backends = {runtime.backend for runtime in campaign.runtimes}
        self._measure(campaign, workloads)
        if self._time_use.trials:
            log_time_use(self._time_use.summary(self._rewrites.spent_s()))
        self._report_unfinished()
        return self._folder.store.read()

    def run_early(
        self, part: Campaign, workloads: Workloads, is_superseded: Callable[[], bool]
    ) -> None:
        """Measure the first models on GPUs. Once it `is_superseded`, finish the running trials."""
        self._is_early, self._is_superseded, self._checked_backends = True, is_superseded, set()
        with muted(StudyObjectives.__module__):
            self._measure(part, workloads)

    def interrupt(self) -> None:
        """From any thread: end `run_early` as Ctrl-C would."""
        self._is_interrupted = True
        self._events.put(None)

    def _take_in(self, campaign: Campaign, workloads: Workloads) -> None:
        if self._workloads:
            self._folder.take_in(campaign, workloads)
        self._campaign, self._workloads = campaign, workloads
        note_references(self._folder.notes, workloads)
        self._folder.begin(campaign, workloads, self._place)
        delete_orphans(self._studies)
        self._searches, self._idle_types, self._ticked_at = {}, {}, time.monotonic()

    def _measure(self, campaign: Campaign, workloads: Workloads) -> None:
        self._take_in(campaign, workloads)
        with ExitStack() as stack:
            stack.callback(self._save_last_notes)
            # A thread that is left behind at Ctrl-C would not clear up after itself.
            self._scratch = stack.enter_context(temporary_folder())
            stack.enter_context(self._folder.writes)
            try:
                for device_info in list(self._device_infos.values()):  # Its cards may be gone.
                    self._begin(device_info)
                self._loop()
            except (KeyboardInterrupt, MachineError):
                with suppress(MachineError):  # Those trials run again; the first cause is given.
                    self._record_finished()
                raise
            finally:
                for search in self._searches.values():
                    search.study.abandon("The campaign was stopped during this trial.")

    def _loop(self) -> None:
        events: list[_Returned] = []
        while True:
            with deferred_interrupt(), self._time_use.driver_working():
                self._handle(events)
                if self._is_interrupted:
                    raise KeyboardInterrupt
                if not self._step():
                    return
            events = self._await_results()

    def _handle(self, events: Sequence[_Returned]) -> None:
        """Give GPUs their next trials, and store just one result: more GPUs may be back by then."""
        if failures := [failure for event in events if (failure := self._receive(event))]:
            self._record(len(self._unrecorded))
            raise failures[0]
        self._find_slots()
        for search in self._searches.values():
            if search.device.is_gpu:
                self._dispatch(search)
        self._record(min(len(self._unrecorded), 1))

    def _step(self) -> bool:
        """Plan and start what can be started. Say whether there is anything left to wait for."""
        self._find_slots()
        self._folder.writes.check()
        has_peers = sum(map(len, self._seen_cards.values())) > 1
        for device_type, slots in self._slots.items():
            search = self._searches[device_type]
            self._dispatch(search)
            if not self._is_superseded():
                search.plan(_cards(slots), has_peers, self._has_other_work)
            self._dispatch(search)
            self._announce_late_graphs(search, slots)
            while slots and search.is_done():
                self._fleet.release(slots.pop(), wait=False)
        goes_on = bool(self._busy or self._unrecorded or self._expects_more())
        if self._watch and (not goes_on or time.monotonic() - self._watched_at > _TICK_S / 2):
            self._watched_at = time.monotonic()
            self._watch(list(map(self._progress, self._searches.values())))
        return goes_on

    def _expects_more(self) -> bool:
        if self._is_early:
            return not self._is_superseded()
        return bool(any(map(self._may_go_on, self._searches)) or self._fleet.awaited())

    def _has_other_work(self) -> bool:
        return bool(self._unrecorded) or not self._events.empty()

    def _await_results(self) -> list[_Returned]:
        # A rewrite that failed at once leaves a card idle with no event to come.
        starved = any(self._slots.values()) and not (self._busy or self._rewrites.busy())
        starved &= not self._is_early  # Then it may be idle for long, and others need the driver.
        events = []
        with suppress(queue.Empty):
            events.append(self._events.get(not self._unrecorded, 0.02 if starved else _TICK_S))
            while True:
                events.append(self._events.get_nowait())
        return [event for event in events if event]

    def _receive(self, event: _Returned) -> BaseException | None:
        """Free the card, and return the error that ends the campaign, if it met one."""
        del self._busy[event.slot.id]
        device = event.slot.device_info.device
        search = self._searches[device.device_type]
        outcomes = [] if isinstance(event.outcome, BaseException) else event.outcome
        self._time_use.note_return(device, event.seconds, outcomes)
        if isinstance(event.outcome, cluster.SlotLost):
            search.lose(event.assignment, device, event.outcome)
        elif isinstance(event.outcome, BaseException):
            return event.outcome
        else:
            search.judge_card(event.assignment, device, outcomes)
            if not search.builds_again(event.assignment, outcomes):
                self._unrecorded.append((search, event.assignment, outcomes))
        return None

    def _record(self, count: int) -> None:
        for _ in range(count):
            search, assignment, outcomes = self._unrecorded.popleft()
            search.finish(assignment, outcomes)

    def _record_finished(self) -> None:
        """As the run ends early: store what has come back, and let lost trials be."""
        while not self._events.empty():
            if (event := self._events.get()) and isinstance(event.outcome, list):
                self._receive(event)
        self._record(len(self._unrecorded))

    def _find_slots(self) -> None:
        self._keep_time()
        found = defaultdict(list)
        for slot in self._fleet.slots():
            device = slot.device_info.device
            if self._is_early and not device.is_gpu:  # Preparing would disturb its timings.
                continue
            self._seen_cards[device.device_type].add(device.uuid)
            if device.device_type not in self._searches.keys() | self._idle_types.keys():
                self._begin(slot.device_info)
            search = self._searches.get(device.device_type)
            if search and not (search.is_set_aside(device.uuid) or device.uuid in self._resting):
                found[device.device_type].append(slot)
                self._away_since.pop(device.device_type, None)
            elif not self._is_early:
                self._fleet.release(slot, wait=False)
            elif search:  # The fault may be the first models', and a later one may work on it.
                self._resting.add(device.uuid)
        self._slots = dict(found)

    def _begin(self, device_info: DeviceInfo) -> None:
        campaign, workloads = self._campaign, self._workloads
        device_type = device_info.device.device_type
        backends = {runtime.backend for runtime in device_info.runtimes}
        if backends - self._checked_backends:
            self._checked_backends |= backends
            check_graphs(campaign, workloads, backends)
        space = device_space(campaign, workloads, device_info)
        for reason in () if self._is_early else space.left_out:
            logger.info("%s leaves out %s.", device_type, reason)
        if space.families:
            self._device_infos[device_type] = device_info
            self._searches[device_type] = DeviceSearch(
                *(campaign, workloads, device_info, space, self._folder, self._studies),
                *(self._rewrites, len(campaign.models) / self._model_count),
            )
        else:
            self._idle_types[device_type] = space.left_out
            if not self._is_early:
                logger.warning("%s can run nothing in this campaign's space.", device_type)

    def _dispatch(self, search: DeviceSearch) -> None:
        if self._is_interrupted or self._is_superseded():
            return
        slots = self._slots.get(search.device.device_type, [])
        started = []
        for slot in slots:
            device = slot.device_info.device
            if slot.id in self._busy or (not device.is_gpu and self._rewrites.busy()):
                continue
            if assignment := search.start(device, _cards(slots)):
                self._busy[slot.id], self._announced_at[slot.id] = assignment, time.monotonic()
                self._time_use.note_start()
                started.append((slot, device, assignment))
        # Each card has its trial before any is promised more.
        for slot, device, assignment in started:
            upcoming = search.announce(device, _cards(slots), assignment[0])
            is_kept = any(it.kept_engine for it in assignment)
            work = slot, assignment, upcoming, self._folder.writes.mark() if is_kept else None
            threading.Thread(target=self._attend, args=work, daemon=True).start()
        # Only now, so that no card waits for the database.
        for _, device, (trial, *_) in started:
            if trial.purpose == "search":
                search.study.start(trial.trial_id, trial.config, device)

    def _note_graph(self) -> None:
        self._graph_at = time.monotonic()
        self._events.put(None)

    def _announce_late_graphs(self, search: DeviceSearch, slots: Sequence[Slot]) -> None:
        """A card that is still building need not leave its other cores idle until it is done."""
        for slot in (it for it in slots if it.id in self._busy and it.stage == "building"):
            running = self._busy[slot.id][0]
            if running.runtime.builds_on_cpu and self._announced_at[slot.id] < self._graph_at:
                self._announced_at[slot.id] = time.monotonic()
                if upcoming := search.announce(slot.device_info.device, _cards(slots), running):
                    requests = [it.request(self._campaign) for it in (running, *upcoming)]
                    threading.Thread(target=slot.build_ahead, args=[requests], daemon=True).start()

    def _attend(
        self,
        slot: Slot,
        assignment: Assignment,
        upcoming: list[Trial],
        await_engines: Callable[[], None] | None,
    ) -> None:
        outcome: list[TrialResult] | BaseException
        campaign, store, began = self._campaign, self._folder.store, time.monotonic()
        try:
            if await_engines:
                await_engines()
                began = time.monotonic()  # Until now the card was idle.
            if assignment[0].purpose in purposes.TIMED_AT_LENGTH:
                self._scratch.mkdir(exist_ok=True)  # Cleaners remove what lies unused.
                with tempfile.TemporaryDirectory(dir=self._scratch) as scratch:
                    requests = [
                        it.request(campaign, it.fetch_engine(store, Path(scratch)))
                        for it in assignment
                    ]
                    outcome = self._fleet.confirm(slot, requests)
            else:
                requests = [it.request(campaign) for it in assignment + upcoming]
                outcome = [self._fleet.run(slot, *requests)]
        except BaseException as error:
            outcome = error
        self._events.put(_Returned(slot, assignment, outcome, time.monotonic() - began))

    def _may_go_on(self, device_type: str) -> bool:
        search = self._searches[device_type]
        if search.is_done() or self._slots.get(device_type):
            return not search.is_done()
        if all(map(search.is_set_aside, self._seen_cards[device_type])):
            return False  # None can be expected back.
        rejoin_s = self._campaign.hardware.rejoin_s
        if device_type not in self._away_since:
            self._away_since[device_type] = time.monotonic()
            logger.info("No %s is left. Waiting up to %g s for one.", device_type, rejoin_s)
        return time.monotonic() - self._away_since[device_type] < rejoin_s

    def _keep_time(self) -> None:
        now = time.monotonic()
        for device_type in self._slots:
            if self._searches[device_type].is_searching():
                self._searches[device_type].spent_s += now - self._ticked_at
        self._ticked_at = now
        held = (it.device_info.device for slots in self._slots.values() for it in slots)
        self._time_use.note_held(held)
        if now - self._saved_at > _SAVE_INTERVAL_S:
            self._note_time_spent()
            self._folder.queue_notes()
            self._saved_at = now

    def _note_time_spent(self) -> None:
        notes = self._folder.notes
        notes.spent_s |= {name: round(it.spent_s, 3) for name, it in self._searches.items()}
        if self._time_use.trials:
            notes.time_use = [*self._earlier_runs, self._time_use.summary(self._rewrites.spent_s())]

    def _save_last_notes(self) -> None:
        self._note_time_spent()
        with suppress(TrtfleetError):  # What ended the run may be a full disk.
            self._folder.save_notes()

    def _report_unfinished(self) -> None:
        if self._idle_types and not self._searches:
            raise InputError(nothing_to_run(self._idle_types))
        unfinished = [name for name, search in self._searches.items() if not search.is_done()]
        message = (
            f"No working {' or '.join(unfinished)} was left to finish the campaign. "
            "The rows so far are safe: run the same command again to go on."
        )
        if unfinished and len(unfinished) == len(self._searches):
            raise TrtfleetError(message)
        if unfinished:
            logger.warning("%s", message)

    def _progress(self, search: DeviceSearch) -> Progress:
        cards = []
        for slot in self._slots.get(search.device.device_type, []):
            waiting = "waiting for a graph" if search.is_searching() else "idle"
            stage, what = slot.stage or waiting, None
            if assignment := self._busy.get(slot.id):
                stage, what = slot.stage or "starting", search.describe(assignment[0])
                if assignment[0].purpose == "confirm":
                    what = f"the best {len(assignment)} again, at length"
            cards.append(CardProgress(slot.device_info.device.host, stage, what))
        progress = search.progress(cards)
        return replace(progress, seconds_left=None) if self._is_early else progress


def _cards(slots: Sequence[Slot]) -> list[str]:
    return [slot.device_info.device.uuid for slot in slots]
