"""Measuring the models that are ready, while the driver's own thread prepares the later ones."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

from trtfleet.records.campaign import Campaign
from trtfleet.records.cores import leaving_cores
from trtfleet.records.files import on_cache_miss
from trtfleet.results import ResultStore
from trtfleet.search.folder.campaign_folder import measured_rows
from trtfleet.search.head_start import HeadStart
from trtfleet.search.loop.scheduler import Scheduler
from trtfleet.search.preparing import can_stand_alone
from trtfleet.search.space.configurations import Workloads


class EarlyTrials:
    """They begin once the cache is found to lack something, if a GPU is at hand.

    A campaign with earlier rows has none, since those rows are judged by all of its models.
    """

    def __init__(
        self,
        campaign: Campaign,
        store: ResultStore,
        head_start: HeadStart,
        open_scheduler: Callable[[Workloads], Scheduler],
    ) -> None:
        self._campaign, self._store, self._head_start = campaign, store, head_start
        self._open_scheduler = open_scheduler
        self.scheduler: Scheduler | None = None
        self._thread = ThreadPoolExecutor(1, "trtfleet-early-trials")
        self._ready: tuple[Campaign, Workloads] | None = None  # Not yet offered to the scheduler.
        self._latest: Campaign | None = None  # What it is to measure now.
        self._has_missed, self._while_measuring = False, ExitStack()
        self._failure: BaseException | None = None

    @contextmanager
    def measuring(self) -> Iterator[None]:
        """Around the preparation. It waits for running trials, unless the block has failed."""
        with self._while_measuring, self._thread, on_cache_miss(self._note_miss):
            try:
                yield
                self._latest = None
                self._thread.submit(lambda: None).result()
                self._raise_failure()
            except BaseException:
                self._latest = None
                if self.scheduler:
                    self.scheduler.interrupt()
                raise

    def before_model(self, index: int, prepared: Workloads) -> None:
        if prepared:
            part = self._campaign.model_copy(update={"models": self._campaign.models[:index]})
            self._ready = part, prepared
        if self._has_missed:
            self._offer()
        self._raise_failure()
        self._head_start.before_model(index)

    def _note_miss(self) -> None:
        self._has_missed = True
        self._offer()

    def _offer(self) -> None:
        if self._failure or not self._ready:
            return
        (part, workloads), self._ready = self._ready, None
        try:
            if not self.scheduler and measured_rows(self._campaign, self._store):
                return
            if can_stand_alone(part, workloads) and (self.scheduler or self._head_start.has_gpu()):
                if not self.scheduler:
                    self.scheduler = self._open_scheduler(workloads)
                    self._while_measuring.enter_context(leaving_cores())
                self._latest = part
                self._thread.submit(self._measure, self.scheduler, part, workloads)
        except Exception as error:  # Raised within a model's preparation, it would seem its fault.
            self._failure = error

    def _measure(self, scheduler: Scheduler, part: Campaign, workloads: Workloads) -> None:
        try:
            if part is self._latest and not self._failure:
                scheduler.run_early(part, workloads, lambda: part is not self._latest)
        except BaseException as error:  # The user's `watch` may raise anything.
            self._failure = error

    def _raise_failure(self) -> None:
        if self._failure:
            raise self._failure
