"""Where a campaign is kept, and whether what is there may be continued."""

from __future__ import annotations

import itertools
import json
import logging
import os
import re
import threading
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import NamedTuple

import optuna

from trtfleet import __version__
from trtfleet.records.campaign import Campaign
from trtfleet.records.columns import Row
from trtfleet.records.config import Config
from trtfleet.records.errors import InputError, TrtfleetError
from trtfleet.records.files import write_atomically
from trtfleet.records.kernels import graphs_of
from trtfleet.records.notes import NOTES_FILE, CampaignNotes
from trtfleet.records.runtimes import DeviceInfo
from trtfleet.results import ResultStore
from trtfleet.search.folder import studies
from trtfleet.search.folder.locks import Lease, lock_folder
from trtfleet.search.folder.resuming import Resumption, model_notes
from trtfleet.search.folder.write_queue import WriteQueue
from trtfleet.search.space.configurations import DeviceSpace, Workloads

logger = logging.getLogger(__name__)


class Place(NamedTuple):
    """Where a campaign writes."""

    folder: Path  # The report, the SQLite studies, and the results unless they go to S3.
    results: str


def locate(campaign: Campaign, out: str | Path | None = None) -> Place:
    """Where `campaign` writes. `out` is a folder or an `s3://` address; by default `runs/NAME`."""
    folder = Path("runs") / (re.sub(r"[^\w.-]+", "-", campaign.name).strip(".-") or "campaign")
    if out is not None and re.match(r"[A-Za-z][A-Za-z0-9+]+:/", str(out)):
        return Place(folder, str(out))
    folder = folder if out is None else Path(out).expanduser()
    return Place(folder, campaign.storage.results or str(folder))


class CampaignFolder:
    """A campaign's store, held by this driver."""

    def __init__(
        self,
        campaign: Campaign,
        workloads: Workloads,
        store: ResultStore,
        lease: Lease | None = None,
        retry_failed: bool = False,
    ) -> None:
        """Refuses a store whose rows are of other models or data. Nothing is written yet."""
        self.store = store
        self.writes = WriteQueue()
        self._lease, self._writing_notes = lease, threading.Lock()
        self.notes = store.read_notes() or CampaignNotes()
        rows = measured_rows(campaign, store)
        self.earlier = Resumption(campaign, workloads, str(store), self.notes, rows, retry_failed)

    def take_in(self, campaign: Campaign, workloads: Workloads) -> None:
        """Go on with more models, from the rows that this run has stored."""
        rows = measured_rows(campaign, self.store)
        self.earlier = Resumption(campaign, workloads, str(self.store), self.notes, rows)

    def resume_on(
        self, device_info: DeviceInfo, space: DeviceSpace
    ) -> tuple[list[Row], list[Config]]:
        """`Resumption.on_device`, with what that outdates written down."""
        device_type = device_info.device.device_type
        rows, to_repeat = self.earlier.on_device(device_type, space)
        self.store.amend(self.earlier.take_changes())
        for runtime in device_info.runtimes:
            versions = {row["runtime_version"] for row in rows if row["runtime"] == runtime.name}
            if others := sorted(filter(None, versions - {runtime.version})):
                logger.warning(
                    "%s: earlier rows of %s are from version %s, and it is %s now. They are not "
                    "measured again; to compare the two, run into a new --out.",
                    *(device_type, runtime.name, ", ".join(others), runtime.version),
                )
        return rows, to_repeat

    def check_still_ours(self) -> None:
        if self._lease:
            self._lease.check()

    def save_notes(self) -> None:
        """At once. While `writes` is open use `queue_notes`, or older notes may land later."""
        self._write_notes(self.notes.model_dump(mode="json"))

    def queue_notes(self) -> None:
        """Have the notes written as they are now, before any row that is recorded later."""
        self.writes.add(partial(self._write_notes, self.notes.model_dump(mode="json")))

    def _write_notes(self, notes: object) -> None:
        self.check_still_ours()
        with self._writing_notes:  # A second Ctrl-C leaves a queued write under way.
            self.store.write_json(NOTES_FILE, notes)

    def study_name(self, device_type: str) -> str:
        name = f"{self.notes.name} on {device_type}"
        # The id keeps two campaigns of one name apart in a shared database.
        return f"{name} ({self.notes.id})" if self.notes.studies else name

    def begin(self, campaign: Campaign, workloads: Workloads, place: Place) -> None:
        """Write down the campaign as it is now."""
        # First, since what the older notes say of the rows is about to be replaced.
        self.store.amend(self.earlier.take_changes())
        notes, url = self.notes, campaign.storage.studies
        notes.id = notes.id or self.store.usual_campaign_id() or uuid.uuid4().hex[:6]
        self.store.campaign_id = notes.id
        notes.name, notes.trtfleet_version = campaign.name, __version__
        notes.studies = studies.without_password(url.get_secret_value()) if url else None
        notes.targets, notes.objectives = campaign.targets, list(campaign.search.objectives)
        notes.runtimes = [runtime.name for runtime in campaign.runtimes]
        notes.models = notes.models | model_notes(campaign)
        notes.settings = campaign.model_dump(mode="json", exclude={"storage", "models"})
        for workload in workloads.values():
            if workload.mixed_data_hash:
                notes.data_hashes[workload.mixed_data_hash] = workload.data_hash
        for name, graph in graphs_of(workloads.values()).items():
            self.store.write_json(name, asdict(graph))
        if not self.earlier.rows:
            notes.spent_s = {}
        self.save_notes()
        self._delete_engines_without_rows()
        if self.store.folder is None:
            pointer = notes.model_copy(update={"results_location": place.results}).model_dump_json(
                include={"format_version", "name", "studies", "results_location"}, indent=1
            )
            try:
                write_atomically(place.folder / NOTES_FILE, pointer.encode())
            except OSError as error:
                raise TrtfleetError(f"Cannot write to {place.folder}: {error.strerror}.") from None

    def _delete_engines_without_rows(self) -> None:
        """An engine is stored before its row, and a driver may have died between the two."""
        if self.store.strays:  # Their rows are in a file that is not read.
            return
        for trial_id in self.store.engine_trials() - {row["trial_id"] for row in self.earlier.rows}:
            self.store.delete_engine(trial_id)


@contextmanager
def open_folder(
    campaign: Campaign, place: Place, workloads: Workloads, retry_failed: bool = False
) -> Iterator[CampaignFolder]:
    """Lock the campaign's place, and refuse it if its rows are of other models or data."""
    store = ResultStore(place.results)
    in_job = "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ
    if in_job and store.folder and not place.folder.is_absolute():
        logger.warning(
            "%s lies in Ray's copy of the job's folder, which Ray may delete. "
            "Give an absolute --out, or use `trtfleet submit`.",
            store.folder,
        )
    with ExitStack() as stack:
        stack.enter_context(lock_folder(place.folder))
        _check_same_store(place, store)
        lease = None if store.folder else stack.enter_context(Lease(store))
        yield CampaignFolder(campaign, workloads, store, lease, retry_failed)


@contextmanager
def open_studies(campaign: Campaign, place: Place) -> Iterator[optuna.storages.RDBStorage]:
    """The database for the campaign's studies."""
    if url := campaign.storage.studies:
        storage = studies.open_postgresql(url.get_secret_value())
    else:
        file = place.folder.absolute() / studies.STUDIES_FILE
        studies.set_aside_if_damaged(file)
        storage = studies.open_sqlite(file)
    try:
        yield storage
    finally:
        studies.close_storage(storage)


def measured_rows(campaign: Campaign, store: ResultStore) -> list[Row]:
    """The campaign's rows in a store, which may also hold imported ones but no other campaign's."""
    rows = [row for row in store.rows() if row["origin"] == "measured"]
    if others := {row["campaign"] for row in rows} - {campaign.name}:
        other = min(map(str, others))
        raise InputError(
            f"{store} holds the campaign {other!r}, not {campaign.name!r}. Choose another --out, "
            f"or continue that campaign with name = {json.dumps(other)}."
        )
    return rows


def default_metrics(campaign: Campaign, place: Place, workloads: Workloads) -> dict[str, str]:
    """By model, the metric that a campaign began with, where the default has since changed."""
    store = ResultStore(place.results)
    before = (store.read_notes() or CampaignNotes()).models
    unset = {it.name for it in campaign.models if not it.metric}
    unset &= {name for name, settings in before.items() if not settings["metric"]}
    if not unset:
        return {}
    began_with = {}
    columns = ["model", "data_hash", "accuracy_metric"]
    rows = store.read(columns).dropna().drop_duplicates().itertuples(index=False)
    for (model, data_hash, metric), it in itertools.product(rows, workloads.values()):
        is_same = it.name == model and data_hash in (it.data_hash, it.mixed_data_hash)
        if is_same and model in unset and metric != it.metric:
            began_with[model] = metric
    return began_with


def _check_same_store(place: Place, store: ResultStore) -> None:
    notes = ResultStore(place.folder).read_notes()
    before = str(ResultStore((notes and notes.results_location) or place.folder))
    if notes and before != str(store):
        raise InputError(
            f"{place.folder} holds a campaign whose results are in {before}, not in {store}. "
            "Restore storage.results, or choose another --out."
        )
