"""Putting the report together as one HTML file that needs no network."""

from __future__ import annotations

import importlib.util
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd

from trtfleet import results
from trtfleet.records.columns import COLUMN_GROUPS, COLUMNS
from trtfleet.records.errors import InputError, TrtfleetError
from trtfleet.records.files import write_atomically
from trtfleet.records.serving import Demand
from trtfleet.records.targets import Targets
from trtfleet.report import labels, standings, traffic
from trtfleet.report.content import page_content
from trtfleet.results import ResultStore
from trtfleet.results.loading import campaign_demand
from trtfleet.serving.sizing import demand_of

_ASSETS = Path(__file__).parent / "assets"
_STORE_ENTRIES = (
    *("results", "layers", "engines", "graphs", "logs"),
    *("campaign.json", "studies.db", ".lock"),
)
_SCRIPTS = ("rows.js", "charts.js", "device_plots.js", "engine_plots.js", "table.js", "view.js")
_MAX_PREDICTIONS_PER_GROUP = 5
_MODEL_SIZES = tuple(column.name for column in COLUMN_GROUPS["Model"])
_UNUSED_PREFIXES = ("correct_", "build", "evaluate_s", "measure_s", "schema_", "trtfleet_")
_READ_COLUMNS = [name for name in COLUMNS if not name.startswith(_UNUSED_PREFIXES + _MODEL_SIZES)]


def write_report(
    locations: Sequence[str | Path] | str | Path,
    out: str | Path | None = None,
    *,
    targets: Targets | None = None,
    predict: bool = False,
    recommender: str | Path | None = None,
    prices: Mapping[str, float] | None = None,
    rate_per_s: float | None = None,
    headroom: float | None = None,
) -> Path:
    """Write the HTML report of one or more result folders, and return its path.

    `out` is by default `report.html` in the first folder, or in the current one for S3. One that
    is a folder, or ends in a slash, gets that file. `targets` are by default the first campaign's.
    `predict` adds the most promising configurations that were not run, as estimated by the trained
    `recommender` or by one fitted to these rows. `prices` are for an hour, by device type. They,
    `rate_per_s`, `headroom` and the targets' `max_request_p99_ms` replace those of `[serving]`.
    """
    locations = [locations] if isinstance(locations, str | Path) else list(locations)
    frame = results.load_results(*locations, columns=_READ_COLUMNS)
    stores = {str(store): store for store in map(results.open_store, locations)}
    home = next(iter(stores.values())).folder or ResultStore(locations[0]).folder
    path = Path(out or home or ".")
    is_folder = path.is_dir() or os.path.basename(out or "") in ("", ".")
    path = path / "report.html" if is_folder else path
    _refuse_overwrite(path, stores.values())
    targets = targets or results.campaign_targets(*locations)
    results.check_targets(frame, targets, *locations)
    objectives = results.campaign_objectives(*locations)
    demand, targets = _question(locations, targets, rate_per_s, headroom)
    hourly = traffic.hourly_prices(demand, prices or {}, frame["device_type"].unique())
    rows = results.current_rows(frame)
    if predict or recommender:
        predicted = _predicted_rows([*locations, *filter(None, [recommender])], targets)
        # A trained recommender also knows devices and models that this report is not about.
        is_known = predicted["device_type"].isin(rows["device_type"])
        predicted = predicted[is_known & predicted["model"].isin(rows["model"])]
        rows = pd.concat([rows, predicted], ignore_index=True).astype(rows.dtypes)
    rows = standings.numbered(rows)
    rows = traffic.with_capacity(rows, targets, demand) if demand else rows
    rows = traffic.with_costs(standings.ranked(rows, targets, objectives), demand, hourly)
    content = page_content(frame, rows, stores, targets, demand) | {"objectives": objectives}
    try:
        write_atomically(path, _render(content).encode(errors="backslashreplace"))
    except OSError as error:
        raise InputError(
            f"Cannot write {path}: {error.strerror}. Choose another place with --out."
        ) from None
    return path


def _question(
    locations: Sequence[str | Path],
    targets: Targets,
    rate_per_s: float | None,
    headroom: float | None,
) -> tuple[Demand | None, Targets]:
    """The traffic to carry, if there is any, and the targets with its limit."""
    stored = campaign_demand(*locations)
    given = {"rate_per_s": rate_per_s, "max_p99_ms": targets.max_request_p99_ms}
    given |= {"headroom": headroom}
    if not stored and all(value is None for value in given.values()):
        return None, targets
    demand = demand_of(locations, given, {}, "--max-request-p99-ms")
    rank_by = targets.rank_by if stored else "capacity"
    changes = {"max_request_p99_ms": demand.max_p99_ms, "rank_by": rank_by}
    return demand, targets.model_copy(update=changes)


def _refuse_overwrite(path: Path, stores: Iterable[ResultStore]) -> None:
    """A report replaces only a web page, and goes into none of a store's own folders."""
    place = path.resolve()
    for folder in filter(None, (store.folder for store in stores)):
        if any(place.is_relative_to((folder / name).resolve()) for name in _STORE_ENTRIES):
            raise InputError(f"{path} belongs to the results in {folder}. Choose another --out.")
    if path.is_file() and path.stat().st_size and path.suffix.lower() not in (".html", ".htm"):
        with path.open("rb") as file:
            if not file.read(1024).lstrip().startswith(b"<!doctype html>"):
                raise InputError(f"{path} exists, and is no web page. Choose another --out.")


def _predicted_rows(locations: Sequence[str | Path], targets: Targets) -> pd.DataFrame:
    """The predictions among the first entries that `recommend` gives for each device.

    Their status is `predicted`, so they enter no rank and no front. `promising` marks those that
    `recommend` puts before every measurement.
    """
    from trtfleet.recommender import recommend

    entries = recommend(*locations, targets=targets, top=_MAX_PREDICTIONS_PER_GROUP)
    is_measured = entries["basis"] == "measured"
    promising = ~is_measured.groupby(entries["group"]).cummax()
    entries = entries.assign(status="predicted", promising=promising)
    kept = entries[~is_measured & entries["meets_targets"]]
    return kept.drop(columns=["rank", "tied", "group", "trial_id"])


def _render(content: dict[str, Any]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_ASSETS),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    wordings = (labels.counted, labels.describe, labels.engine, labels.marks, labels.against_fp32)
    for words in (*wordings, labels.accuracy, labels.figure, labels.money, labels.percent):
        environment.filters[words.__name__] = words
    environment.filters["is_existing"] = labels.is_existing
    style = (_ASSETS / "report.css").read_text(encoding="utf-8")
    script_files = (_plotly_script(), *(_ASSETS / name for name in _SCRIPTS))
    scripts = [path.read_text(encoding="utf-8") for path in script_files]
    return environment.get_template("report.html.j2").render(content, style=style, scripts=scripts)


def _plotly_script() -> Path:
    package = importlib.util.find_spec("plotly")
    if package is None or package.origin is None:
        raise TrtfleetError("The report takes its plots from plotly. Run: pip install plotly")
    return Path(package.origin).parent / "package_data" / "plotly.min.js"
