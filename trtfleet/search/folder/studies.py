"""The studies that the dashboard shows, in SQLite or PostgreSQL. They follow the rows."""

from __future__ import annotations

import copy
import logging
import sqlite3
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

import optuna
import sqlalchemy
from optuna import distributions
from optuna.storages import RDBStorage
from optuna.trial import FrozenTrial, TrialState

from trtfleet.records.columns import Row
from trtfleet.records.config import Config
from trtfleet.records.devices import Device
from trtfleet.records.errors import InputError, TrtfleetError
from trtfleet.records.files import hash_json
from trtfleet.search.folder import study_tables
from trtfleet.search.sampling.objectives import StudyObjectives
from trtfleet.search.space.tree import Dimension, SpaceTree

logger = logging.getLogger(__name__)

STUDIES_FILE = "studies.db"
_FAULTS = (sqlalchemy.exc.SQLAlchemyError, optuna.exceptions.StorageInternalError)
# optuna-dashboard reads only this list, and not what `Trial.set_constraint` writes.
_CONSTRAINTS = "constraints"
_SIGNATURE = "space"
# A study's own attributes, since Optuna lets nobody change a finished trial. By a trial's
# `trial_id`, what its confirmation found; and the trials to ship. The dashboard reads them.
CONFIRMED, PICKS = "trtfleet:confirmed", "trtfleet:picks"
_CARD_COLUMNS = ("device_name", "device_uuid", "host")


def without_password(url: str) -> str:
    """A database URL that is safe to store and to print."""
    parsed = _parse(url)
    public = sqlalchemy.URL.create(
        parsed.drivername, parsed.username, None, parsed.host, parsed.port, parsed.database
    )
    query = {key: value for key, value in parsed.query.items() if "password" not in key.lower()}
    return public.set(query=query).render_as_string()


def open_postgresql(url: str, kind: type[RDBStorage] = RDBStorage) -> RDBStorage:
    """Optuna's storage in a PostgreSQL database."""
    parsed = _parse(url)
    if "+" not in parsed.drivername:
        parsed = parsed.set(drivername="postgresql+psycopg")
    options = {"pool_pre_ping": True, "connect_args": {"connect_timeout": 15}}
    try:
        return kind(parsed.render_as_string(False), engine_kwargs=options)
    except ImportError:
        raise InputError(
            "Studies in PostgreSQL need its driver. Run: pip install 'trtfleet[postgres]'"
        ) from None
    except _FAULTS as error:
        raise InputError(
            f"storage.studies: cannot use {without_password(url)}: {_cause(error)}. "
            "Check the address, and give the password in the URL or in PGPASSWORD."
        ) from None


def open_sqlite(file: Path, kind: type[RDBStorage] = RDBStorage) -> RDBStorage:
    """Optuna's storage in a file."""
    url = sqlalchemy.URL.create("sqlite", database=str(file)).render_as_string()
    try:
        storage = kind(url, engine_kwargs={"connect_args": {"timeout": 30}})
    except (*_FAULTS, RuntimeError) as error:  # The last is for another Optuna's tables.
        if "is full" in _cause(error):
            raise TrtfleetError(
                f"Cannot write to {file}. The disk is full. Every row stored so far is intact: "
                "free some space and give the same command again."
            ) from None
        raise InputError(
            f"Cannot use {file}: {_cause(error)}. Check the disk, or delete the file: "
            "`trtfleet run` fills it again from the rows."
        ) from None
    # The rows are what must survive a power cut; waiting for the disk here would cost every trial.
    storage.engine.dispose()
    sqlalchemy.event.listen(
        storage.engine, "connect", lambda connection, _: connection.execute("PRAGMA synchronous=0")
    )
    return storage


def set_aside_if_damaged(file: Path) -> None:
    """Move an SQLite file out of the way that a power cut or a failing disk has left unsound."""
    if not file.is_file():
        return
    try:
        with closing(sqlite3.connect(file, timeout=30)) as database:
            if database.execute("PRAGMA quick_check(1)").fetchone() == ("ok",):
                return
    except sqlite3.OperationalError:  # Locked or unreadable, which is no damage.
        return
    except sqlite3.DatabaseError:
        pass
    kept = file.replace(file.with_name(f"{file.name}.damaged"))
    logger.warning("%s was damaged, and is now %s. The rows fill a new one.", file, kept.name)


def delete_orphans(storage: RDBStorage) -> None:
    with suppress(*_FAULTS):  # Each study meets the same fault, and tells of it.
        study_tables.delete_orphans(storage)


def close_storage(storage: RDBStorage) -> None:
    storage.remove_session()
    storage.engine.dispose()


class StoredStudy:
    """One device type's study. A database fault costs the dashboard, never the campaign."""

    def __init__(
        self,
        storage: RDBStorage,
        name: str,
        device: Device,
        tree: SpaceTree,
        objectives: StudyObjectives,
        measured: Sequence[tuple[Config, Row]],
    ) -> None:
        self._storage = storage
        self._name = name
        self._device = device
        self._tree = tree
        self._objectives = copy.copy(objectives)  # The driver's thread goes on to change its own.
        self._distributions = {it.name: _distribution(it) for it in tree.dimensions if it}
        self._running: dict[str, tuple[int, Config, Device]] = {}
        self._study_id: int | None = None
        self._measured = list(measured)
        self._confirmations: dict[str, Row] = {}  # By `config_id`.
        self._picks: list[str] = []
        self._follow()

    def _follow(self) -> None:
        """Make the study hold just the measured rows and the trials that are running now."""
        measured = self._measured
        told = {row["trial_id"] for _, row in measured}
        running = {key: value for key, value in self._running.items() if key not in told}
        self._running = {}
        with self._surviving_faults():
            self._study_id = self._open(told)
            stored = {it.label: it for it in self._stored_trials(self._study_id)}
            missing = []
            for config, row in measured:
                trial = stored.get(row["trial_id"])
                if trial is None or trial.state == TrialState.FAIL:
                    missing.append(self._finished(config, row))
                elif trial.state == TrialState.RUNNING:
                    self._finish(trial.id, row)
            study_tables.add_trials(self._storage, self._study_id, missing)
            for trial in self._stored_trials(self._study_id):
                if trial.state == TrialState.RUNNING:
                    self._fail(trial.id, "The driver stopped during this trial.")
        self._write_standing()
        for trial_id, (_, config, device) in running.items():
            self.start(trial_id, config, device)

    def start(self, trial_id: str, config: Config, device: Device) -> None:
        """Show a trial as running on `device`."""
        if self._study_id is not None:
            with self._surviving_faults():
                row: Row = {"trial_id": trial_id, **device.columns()}
                trial = self._trial(config, row, TrialState.RUNNING)
                (stored_id,) = study_tables.add_trials(self._storage, self._study_id, [trial])
                self._running[trial_id] = (stored_id, config, device)

    def finish(self, config: Config, row: Row, objectives: StudyObjectives) -> None:
        """Record a row's outcome. One that has changed the `objectives` starts the study anew."""
        self._measured.append((config, row))
        names, self._objectives = self._objectives.names, objectives
        if names != objectives.names:
            self._follow()
            return
        running = self._running.pop(row["trial_id"], None)
        if self._study_id is not None:
            with self._surviving_faults():
                if running:
                    self._finish(running[0], row)
                else:
                    trial = self._finished(config, row)
                    study_tables.add_trials(self._storage, self._study_id, [trial])

    def note_standing(self, rows: Iterable[Row], picks: Iterable[Row]) -> None:
        """Record the confirmations among `rows`, and which configurations are now to be shipped."""
        confirmations = {row["config_id"]: row for row in rows if row["purpose"] == "confirm"}
        picked = [row["config_id"] for row in picks]
        if confirmations or picked != self._picks:
            self._confirmations |= confirmations
            self._picks = picked
            self._write_standing()

    def _write_standing(self) -> None:
        if self._study_id is None:
            return
        trial_ids = {row["config_id"]: row["trial_id"] for _, row in self._measured}
        confirmed = {
            trial_ids[config_id]: self._confirmation(row)
            for config_id, row in self._confirmations.items()
            if config_id in trial_ids
        }
        picks = [trial_ids[it] for it in self._picks if it in trial_ids]
        with self._surviving_faults():
            self._storage.set_study_system_attr(self._study_id, CONFIRMED, confirmed)
            self._storage.set_study_system_attr(self._study_id, PICKS, picks)

    def _confirmation(self, row: Row) -> dict[str, Any]:
        is_ok = row["status"] == "ok"
        violations = list(self._objectives.violations(row).values())
        card = {column: row.get(column) for column in _CARD_COLUMNS}
        return {
            "values": self._objectives.values(row) if is_ok else None,
            "system_attrs": {_CONSTRAINTS: violations} if is_ok and violations else {},
            "user_attrs": {"confirmed_by": row["trial_id"], **card, **self._outcome(row)},
        }

    def abandon(self, reason: str, trial_id: str | None = None) -> None:
        """Close a running trial that will have no row, or all of them."""
        for key in [trial_id] if trial_id else list(self._running):
            running = self._running.pop(key, None)
            if running and self._study_id is not None:
                with self._surviving_faults():
                    self._fail(running[0], reason)

    def _open(self, trial_ids: set[str]) -> int:
        objectives = self._objectives
        # Optuna cannot change a study's choices or directions, so a change starts it anew.
        signature = hash_json([repr(self._distributions), *objectives.signature()])[:12]
        try:
            study_id = self._storage.get_study_id_from_name(self._name)
        except KeyError:
            pass
        else:
            told = (TrialState.COMPLETE, TrialState.PRUNED)
            trials = [it for it in self._stored_trials(study_id) if it.state in told]
            same = self._storage.get_study_user_attrs(study_id).get(_SIGNATURE) == signature
            if same and all(trial.label in trial_ids for trial in trials):
                return study_id
            study_tables.delete_study(self._storage, study_id)
        study = optuna.create_study(
            storage=self._storage, study_name=self._name, directions=objectives.directions()
        )
        with warnings.catch_warnings(action="ignore"):
            study.set_metric_names(objectives.columns())
        study.set_user_attr("device_type", self._device.device_type)
        study.set_user_attr("constraints", list(map(str, objectives.limits)))
        study.set_user_attr(_SIGNATURE, signature)
        return self._storage.get_study_id_from_name(self._name)

    def _stored_trials(self, study_id: int) -> list[study_tables.StoredTrial]:
        return study_tables.list_trials(self._storage, study_id, "trial_id")

    def _finish(self, stored_id: int, row: Row) -> None:
        for key, value in self._outcome(row).items():
            self._storage.set_trial_user_attr(stored_id, key, value)
        if row["status"] != "ok":
            self._storage.set_trial_state_values(stored_id, TrialState.PRUNED)
            return
        if violations := list(self._objectives.violations(row).values()):
            self._storage.set_trial_system_attr(stored_id, _CONSTRAINTS, violations)
        self._storage.set_trial_state_values(
            stored_id, TrialState.COMPLETE, self._objectives.values(row)
        )

    def _outcome(self, row: Row) -> dict[str, str]:
        outcome = {key: str(row[key]) for key in ("status", "error") if row.get(key)}
        violations = self._objectives.violations(row)
        missed = [str(limit) for limit in self._objectives.limits if violations[limit.key] > 0]
        if missed and row["status"] == "ok":
            outcome["infeasible"] = f"misses {', '.join(missed)}"
        return outcome

    def _fail(self, stored_id: int, reason: str) -> None:
        self._storage.set_trial_user_attr(stored_id, "error", reason)
        self._storage.set_trial_state_values(stored_id, TrialState.FAIL)

    def _finished(self, config: Config, row: Row) -> FrozenTrial:
        ok = row["status"] == "ok"
        trial = self._trial(config, row, TrialState.COMPLETE if ok else TrialState.PRUNED)
        trial.user_attrs.update(self._outcome(row))
        if ok and (violations := list(self._objectives.violations(row).values())):
            trial.system_attrs[_CONSTRAINTS] = violations
        if isinstance(started := row.get("started_at"), datetime):
            seconds = sum(
                filter(None, (row.get("build_s"), row.get("evaluate_s"), row.get("measure_s")))
            )
            trial.datetime_start = started.astimezone().replace(tzinfo=None)
            trial.datetime_complete = trial.datetime_start + timedelta(seconds=seconds)
        return trial

    def _trial(self, config: Config, row: Row, state: TrialState) -> FrozenTrial:
        parameters = {
            name: value if _is_categorical(self._distributions[name]) else value or 0
            for name, value in self._parameters(config).items()
        }
        return optuna.trial.create_trial(
            state=state,
            values=self._objectives.values(row) if state == TrialState.COMPLETE else None,
            params=parameters,
            distributions={name: self._distributions[name] for name in parameters},
            user_attrs={
                "trial_id": row["trial_id"],
                "configuration": self._tree.describe(config),
                **{column: row.get(column) for column in _CARD_COLUMNS},
            },
        )

    def _parameters(self, config: Config) -> dict[str, Any]:
        """A placement lies outside the space, and has those of its values that the space has."""
        if config in self._tree.space:
            return self._tree.parameters(config)
        values = zip(self._tree.dimensions, self._tree.path(config), strict=True)
        return {it.name: value for it, value in values if it and value in it.choices}

    @contextmanager
    def _surviving_faults(self) -> Iterator[None]:
        try:
            yield
        # The last two arise where someone deletes the study or ends a trial in the dashboard.
        except (*_FAULTS, KeyError, optuna.exceptions.UpdateFinishedTrialError) as error:
            self._study_id = None
            logger.warning(
                "The study %s can no longer be written: %s. The campaign goes on, and running it "
                "again brings the dashboard up to date.",
                self._name,
                _cause(error),
            )


def _distribution(dimension: Dimension) -> distributions.BaseDistribution:
    if not dimension.ordered:
        return distributions.CategoricalDistribution(dimension.choices)
    low, high = dimension.choices[0] or 0, dimension.choices[-1]
    if all(isinstance(value, int) for value in dimension.choices):
        return distributions.IntDistribution(low, high, log=low > 0)
    return distributions.FloatDistribution(low, high)


def _is_categorical(distribution: distributions.BaseDistribution) -> bool:
    return isinstance(distribution, distributions.CategoricalDistribution)


def _parse(url: str) -> sqlalchemy.URL:
    try:
        parsed = sqlalchemy.make_url(url)
        # A raw "@" in the password would leave the rest of it in the host, which messages show.
        if "@" not in f"{parsed.host}{parsed.database}":
            return parsed
    except (sqlalchemy.exc.ArgumentError, ValueError):
        pass
    raise InputError(
        "storage.studies is not a valid URL. Write postgresql://user@host:5432/database, "
        "and percent-encode a password in it or give that in PGPASSWORD."
    )


def _cause(error: BaseException) -> str:
    """The database's own first line, without the statement that SQLAlchemy adds."""
    inner: Any = getattr(error.__cause__, "orig", None) or getattr(error, "orig", None) or error
    return str(inner).strip().split("\n")[0].rstrip(".")
