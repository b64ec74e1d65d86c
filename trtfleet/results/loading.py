"""Reading one or several stores that a user names."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Sequence
from pathlib import Path

import pandas as pd

from trtfleet.records.columns import COLUMNS
from trtfleet.records.errors import InputError, did_you_mean
from trtfleet.records.notes import CampaignNotes
from trtfleet.records.serving import Demand
from trtfleet.records.targets import DEFAULT_OBJECTIVES, OBJECTIVES, Targets
from trtfleet.results.groups import FOLDER, GROUPING_COLUMNS, is_current, metrics_of, select_rows
from trtfleet.results.ranking import DOUBT_COLUMNS, pareto_front
from trtfleet.results.schema import table_to_frame
from trtfleet.results.store import ResultStore
from trtfleet.results.strays import SEGMENT_COLUMN

logger = logging.getLogger(__name__)

# Reading this many more columns costs less than opening the segments a second time.
_FEW_COLUMNS = 10


def open_store(location: str | Path) -> ResultStore:
    """A store that must already exist. `DIR/results` is taken for `DIR`."""
    store = _store_at(location)
    folder = store.folder
    if folder and folder.is_file():
        raise InputError(f"{store} is a file. Give the folder that a campaign wrote (its --out).")
    if store.exists():
        return store
    problem = "does not exist" if folder and not folder.exists() else "holds no results"
    raise InputError(
        f"{store} {problem}. Give the --out folder of `trtfleet run` or `trtfleet import`."
    )


def load_results(
    *locations: str | Path | Iterable[str | Path], columns: Sequence[str] | None = None
) -> pd.DataFrame:
    """Every row of one or more result folders or `s3://` addresses, failures included.

    docs/reference/columns.md lists the columns; `columns` reads only some, which is quicker.
    With several locations, a further column `folder` says where each row is from, and a row in two
    of them is given once. `trtfleet.results.current_rows` leaves one row for each configuration.
    """
    columns = [columns] if isinstance(columns, str) else columns
    check_columns(columns or ())
    lists = ([it] if isinstance(it, str | Path) else it for it in locations)
    return _read(_open_stores([location for it in lists for location in it]), columns)


def load_front(
    *locations: str | Path,
    objectives: Sequence[str] = DEFAULT_OBJECTIVES,
    targets: Targets | None = None,
    columns: Sequence[str] | None = None,
    device: str | None = None,
    model: str | None = None,
) -> pd.DataFrame:
    """`pareto_front` of `load_results`, reading the other columns only where the front lies.

    With `device` or `model`, it is the front among their rows alone.
    """
    check_columns(columns or ())
    stores = _open_stores(locations)
    deciding = [*GROUPING_COLUMNS, *DOUBT_COLUMNS, "trial_id", "status"]
    deciding += [OBJECTIVES[name].column for name in objectives if name in OBJECTIVES]
    deciding += [limit.column for limit in (targets.limits() if targets else ())]
    wanted = list(dict.fromkeys(columns or COLUMNS))
    others = [name for name in wanted if name not in deciding]
    at_once = len(others) <= _FEW_COLUMNS
    rows = _read(stores, [*deciding, *(others if at_once else [SEGMENT_COLUMN])])
    rows = select_rows(rows, device, model)
    check_targets(rows, targets or Targets(), *locations)
    front = pareto_front(rows, objectives, targets)
    if not at_once:
        parts = []
        for store in stores:
            own = front[front[FOLDER] == str(store)] if FOLDER in front else front
            table = store.read_table(["trial_id", *others], sorted(set(own[SEGMENT_COLUMN])))
            table = table.filter(table["trial_id"].to_pandas().isin(own["trial_id"]).to_numpy())
            parts.append(table_to_frame(table))
        front = front.merge(pd.concat(parts).drop_duplicates("trial_id"), "left", on="trial_id")
    return front.filter([*wanted, FOLDER]).reset_index(drop=True)


def campaign_targets(*locations: str | Path) -> Targets:
    """The `[targets]` of the first location that holds a campaign; else no limits."""
    found = [(store, notes.targets) for store, notes in _campaigns(locations)]
    if any(targets != found[0][1] for _, targets in found):
        logger.warning("These campaigns have different targets; using those of %s.", found[0][0])
    return found[0][1] if found else Targets()


def campaign_demand(*locations: str | Path) -> Demand | None:
    """The traffic and the prices of the first location whose campaign has `[serving]`."""
    tables = (notes.settings.get("serving") for _, notes in _campaigns(locations))
    table = next(filter(None, tables), None)
    return table and Demand(**{key: table[key] for key in Demand.model_fields})


def check_targets(frame: pd.DataFrame, targets: Targets, *locations: str | Path) -> None:
    """Refuse limits that make no sense for the metrics of `frame`, such as `min_accuracy` on WER.

    A limit of a campaign in `locations` need not fit while one of its models has no figure here.
    """
    if not any(limit.is_on_accuracy for limit in targets.limits()):
        return
    scored = frame.filter(GROUPING_COLUMNS)[is_current(frame)].dropna(subset="accuracy")
    excused = [
        limit
        for _, notes in _campaigns(locations)
        if notes.models.keys() - set(scored["model"].unique())
        for limit in notes.targets.limits()
    ]
    targets.check(metrics_of(scored), excused)


def campaign_objectives(*locations: str | Path) -> tuple[str, ...]:
    """The objectives of the first location that holds a campaign; else the default ones."""
    found = (notes.objectives for _, notes in _campaigns(locations))
    return tuple(next(filter(None, found), DEFAULT_OBJECTIVES))


def with_current_data_hashes(frame: pd.DataFrame, stores: Iterable[ResultStore]) -> pd.DataFrame:
    """An older row's `data_hash` covers its calibration data too. A campaign on the same data
    notes what that hash stands for, so that rows of both can be compared."""
    known: dict[str, str | None] = {}
    for store in stores if "data_hash" in frame else ():
        known |= (store.read_notes() or CampaignNotes()).data_hashes
    if not known:
        return frame
    hashes = frame["data_hash"]
    return frame.assign(data_hash=hashes.mask(hashes.isin(known), hashes.map(known)))


def _campaigns(locations: Sequence[str | Path]) -> list[tuple[ResultStore, CampaignNotes]]:
    return [(it, notes) for it in map(_store_at, locations) if (notes := it.read_notes())]


def _store_at(location: str | Path) -> ResultStore:
    store = ResultStore(location)
    if store.folder and store.folder.name == "results" and any(store.folder.glob("device_type=*")):
        return ResultStore(store.folder.parent)
    # The folder of a campaign whose results are on S3 holds only their address.
    notes = store.read_notes() if store.folder else None
    if notes and notes.results_location and notes.results_location.startswith("s3://"):
        return ResultStore(notes.results_location)
    return store


def check_columns(columns: Sequence[str]) -> None:
    """Refuse a name that is no result column."""
    for name in columns:
        if name not in COLUMNS:
            remedy = did_you_mean(name, COLUMNS) or " docs/reference/columns.md lists them."
            raise InputError(f"There is no column {name!r}.{remedy}")


def _open_stores(locations: Sequence[str | Path]) -> list[ResultStore]:
    if not locations:
        raise InputError("Name at least one folder of results.")
    return [open_store(location) for location in locations]


def _read(stores: Sequence[ResultStore], columns: Sequence[str] | None) -> pd.DataFrame:
    if len(stores) == 1:
        return stores[0].read(columns and list(dict.fromkeys(columns)))
    wanted = list(dict.fromkeys(columns or COLUMNS))
    read = list(dict.fromkeys([*wanted, "trial_id"]))
    frame = pd.concat([store.read(read).assign(**{FOLDER: str(store)}) for store in stores])
    frame = frame.drop_duplicates("trial_id", ignore_index=True)[[*wanted, FOLDER]]
    return with_current_data_hashes(frame, stores)
