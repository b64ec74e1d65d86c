"""Many trials of a study at once. Every use of Optuna's private tables is here.

Optuna's own calls take some forty statements for each trial. A test holds these to their results.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import sqlalchemy
from optuna.distributions import distribution_to_json
from optuna.storages import RDBStorage
from optuna.storages._rdb import models
from optuna.trial import FrozenTrial, TrialState
from sqlalchemy.orm import Session

_TRIALS = models.TrialModel


class StoredTrial(NamedTuple):
    id: int
    state: TrialState
    label: Any


def list_trials(storage: RDBStorage, study_id: int, label_key: str) -> list[StoredTrial]:
    """In their order, each with one of its user attributes, or None."""
    labels = models.TrialUserAttributeModel
    query = (
        sqlalchemy.select(_TRIALS.trial_id, _TRIALS.state, labels.value_json)
        .outerjoin(labels, (labels.trial_id == _TRIALS.trial_id) & (labels.key == label_key))
        .where(_TRIALS.study_id == study_id)
        .order_by(_TRIALS.trial_id)
    )
    with Session(storage.engine) as session:
        found = session.execute(query)
        return [StoredTrial(it, state, json.loads(label or "null")) for it, state, label in found]


def add_trials(storage: RDBStorage, study_id: int, trials: Sequence[FrozenTrial]) -> list[int]:
    """All of them or none. Gives their ids. Raises `KeyError` where the study is gone."""
    count = sqlalchemy.select(sqlalchemy.func.count()).where(_TRIALS.study_id == study_id)
    with Session(storage.engine) as session, session.begin():
        models.StudyModel.find_or_raise_by_id(study_id, session, for_update=True)
        stored = [
            _TRIALS(
                study_id=study_id,
                number=number,
                state=trial.state,
                datetime_start=trial.datetime_start,
                datetime_complete=trial.datetime_complete,
            )
            for number, trial in enumerate(trials, start=session.execute(count).scalar_one())
        ]
        session.add_all(stored)
        session.flush()
        ids = [it.trial_id for it in stored]
        for model, cells_of in _PARTS.items():
            pairs = zip(ids, trials, strict=True)
            if rows := [{"trial_id": id_, **it} for id_, trial in pairs for it in cells_of(trial)]:
                session.connection().execute(sqlalchemy.insert(model), rows)
    return ids


def delete_study(storage: RDBStorage, study_id: int) -> None:
    is_ours = _TRIALS.study_id == study_id
    ids = sqlalchemy.select(_TRIALS.trial_id).where(is_ours)
    with storage.engine.begin() as connection:
        for model in _ALL_PARTS:
            connection.execute(sqlalchemy.delete(model).where(model.trial_id.in_(ids)))
        connection.execute(sqlalchemy.delete(_TRIALS).where(is_ours))
    storage.delete_study(study_id)


def delete_orphans(storage: RDBStorage) -> None:
    """Remove what was written to a study while someone deleted it.

    SQLite checks no foreign keys, and gives the ids out again, so new trials would inherit it.
    """
    if storage.engine.name != "sqlite":
        return
    studies, ids = map(sqlalchemy.select, (models.StudyModel.study_id, _TRIALS.trial_id))
    with storage.engine.begin() as connection:
        connection.execute(sqlalchemy.delete(_TRIALS).where(_TRIALS.study_id.not_in(studies)))
        for model in _ALL_PARTS:
            connection.execute(sqlalchemy.delete(model).where(model.trial_id.not_in(ids)))


def _parameters(trial: FrozenTrial) -> list[dict[str, Any]]:
    return [
        {
            "param_name": name,
            "param_value": trial.distributions[name].to_internal_repr(value),
            "distribution_json": distribution_to_json(trial.distributions[name]),
        }
        for name, value in trial.params.items()
    ]


def _values(trial: FrozenTrial) -> list[dict[str, Any]]:
    stored = map(models.TrialValueModel.value_to_stored_repr, trial.values or ())
    return [
        {"objective": place, "value": value, "value_type": kind}
        for place, (value, kind) in enumerate(stored)
    ]


def _attributes(attributes: dict[str, Any]) -> list[dict[str, Any]]:
    return [{"key": key, "value_json": json.dumps(value)} for key, value in attributes.items()]


_PARTS: dict[Any, Any] = {
    models.TrialParamModel: _parameters,
    models.TrialValueModel: _values,
    models.TrialUserAttributeModel: lambda trial: _attributes(trial.user_attrs),
    models.TrialSystemAttributeModel: lambda trial: _attributes(trial.system_attrs),
}
_ALL_PARTS = (*_PARTS, models.TrialIntermediateValueModel, models.TrialHeartbeatModel)
