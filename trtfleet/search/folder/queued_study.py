"""A stored study as the driver's thread sees it: each change waits for the writes before it."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from functools import partial

from trtfleet.records.columns import Row
from trtfleet.records.config import Config
from trtfleet.records.devices import Device
from trtfleet.search.folder.studies import StoredStudy
from trtfleet.search.folder.write_queue import WriteQueue
from trtfleet.search.sampling.objectives import StudyObjectives


class QueuedStudy:
    """It has `StoredStudy`'s methods."""

    def __init__(self, study: StoredStudy, objectives: StudyObjectives, writes: WriteQueue) -> None:
        self._study, self._objectives, self._writes = study, objectives, writes

    def start(self, trial_id: str, config: Config, device: Device) -> None:
        self._writes.add(partial(self._study.start, trial_id, config, device))

    def finish(self, config: Config, row: Row) -> None:
        self._objectives.note([row])  # At once, since the sampler goes by them too.
        self._writes.add(partial(self._study.finish, config, row, copy.copy(self._objectives)))

    def note_standing(self, rows: Sequence[Row], picks: Sequence[Row]) -> None:
        self._writes.add(partial(self._study.note_standing, list(rows), list(picks)))

    def abandon(self, reason: str, trial_id: str | None = None) -> None:
        self._writes.add(partial(self._study.abandon, reason, trial_id), despite_failure=True)
