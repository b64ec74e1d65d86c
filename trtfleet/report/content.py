"""All that the page's template and its script are given."""

from __future__ import annotations

import shlex
from collections.abc import Mapping
from datetime import datetime, timezone
from typing import Any, NamedTuple

import pandas as pd

from trtfleet import __version__
from trtfleet.records.capabilities import capabilities
from trtfleet.records.serving import Demand
from trtfleet.records.targets import Targets
from trtfleet.report import labels, plot_data, summaries, traffic
from trtfleet.report.answers import Answer, answer
from trtfleet.report.baselines import baseline_rows
from trtfleet.report.decisions import Decision, decide
from trtfleet.report.standings import Subject, subjects_of
from trtfleet.report.trials import trials_of_engine
from trtfleet.results import ResultStore
from trtfleet.results.groups import FOLDER
from trtfleet.results.noise import NOISE_FLOORS, WALL_CLOCK_NOISE_FLOOR
from trtfleet.results.schema import is_one_of, numbers

# Models get a table and cards until either runs out. Further ones get a line each.
_MAX_TABLES, _MAX_CARDS = 12, 36
_MAX_FURTHER = 200


class Card(NamedTuple):
    """One model on one device type: a line of its table, and the card behind that."""

    view: int
    answer: Answer
    place: int | None
    command: str | None


class Model(NamedTuple):
    subject: Subject
    decision: Decision
    cards: list[Card]  # Best first. Empty for a further model.


def page_content(
    frame: pd.DataFrame,
    rows: pd.DataFrame,
    stores: Mapping[str, ResultStore],
    targets: Targets,
    demand: Demand | None,
) -> dict[str, Any]:
    """`frame` has every row, and `rows` the current ones, ranked and priced."""
    subjects, members = subjects_of(rows), rows.groupby("subject").indices
    models: list[Model] = []
    further: list[Model] = []
    curves: list[dict[str, Any] | None] = []
    for number, subject in enumerate(subjects[: _MAX_TABLES + _MAX_FURTHER]):
        own = rows.iloc[members[number]]
        decision = decide(own, targets)
        if number >= _MAX_TABLES or sum(len(it.cards) for it in models) >= _MAX_CARDS:
            further.append(Model(subject, decision, []))
            continue
        models.append(Model(subject, decision, _cards(own, decision, targets, frame, stores)))
        curves += [traffic.curve_of_pick(view, targets) for _, view in own.groupby("view")]
    cards = [card for model in models for card in model.cards]
    baselines = [it.answer.baseline["trial_id"] for it in cards if it.answer.baseline]
    shown = plot_data.choose_rows(rows, baselines)
    picks = rows[(numbers(rows, "rank") == 1) & (rows["subject"] < len(models))]
    orders = [[pick["device_type"] for pick in it.decision.picks] for it in (*models, *further)]
    return {
        **_about(frame, stores),
        "targets": targets,
        "demand": demand,
        "is_priced": bool(rows["price_per_hour"].count()),
        "fleet": traffic.fleet_notes(picks, demand) if demand else {},
        "models": models,
        "further": further,
        "further_count": len(subjects) - len(models),
        "best_models": _best_models(rows),
        "shown_count": len(shown),
        "current_count": len(rows),
        "data": {
            "subjects": [{**it._asdict(), "label": it.label} for it in subjects],
            "device_orders": orders,
            "baselines": baselines,
            "is_simulated": bool(demand and rows["serving_basis"].count()),
            "targets": targets.model_dump(),
            "limits": list(map(str, targets.limits())),
            "curves": [plot_data.packed_curve(curve) for curve in curves if curve],
            **plot_data.packed_rows(shown),
            **plot_data.layer_plots(stores, frame, shown),
        },
    }


def _about(frame: pd.DataFrame, stores: Mapping[str, ResultStore]) -> dict[str, Any]:
    """The head of the page and its closing sections, which no target changes."""
    standing = frame[frame["outdated"].isna()]
    campaigns = list(frame["campaign"].dropna().unique())
    notes = list(filter(None, map(ResultStore.read_notes, stores.values())))
    return {
        "title": ", ".join(campaigns[:3]) + (", …" if len(campaigns) > 3 else "") or "Results",
        "written": f"{datetime.now(timezone.utc):%Y-%m-%d %H:%M} UTC",
        "version": __version__,
        "trial_count": len(frame),
        "failure_count": int((~is_one_of(standing, "status", "ok")).sum()),
        "outdated_count": len(frame) - len(standing),
        "device_count": frame["device_type"].nunique(),
        "failures": summaries.failures(standing),
        "hardware": summaries.hardware(frame),
        "slow_cards": summaries.slow_cards(notes),
        "time_use": summaries.time_use(notes),
        "methods": summaries.methods(frame),
        "noise_floors": NOISE_FLOORS,
        "wall_clock_noise_floor": WALL_CLOCK_NOISE_FLOOR,
    }


def _cards(
    own: pd.DataFrame,
    decision: Decision,
    targets: Targets,
    frame: pd.DataFrame,
    stores: Mapping[str, ResultStore],
) -> list[Card]:
    places = {pick["view"]: pick["place"] for pick in decision.picks}
    cards, existing = [], baseline_rows(frame)
    for view in dict.fromkeys([*places, *own.sort_values("device_type")["view"].unique()]):
        found = answer(own[own["view"] == view], targets, existing)
        cards.append(Card(view, found, places.get(view), _export_command(found, frame, stores)))
    return cards


def _best_models(rows: pd.DataFrame) -> list[dict[str, Any]]:
    """Where several models compete on a device, the pick among all of them."""
    rivals = rows.groupby(["task", "device_type"])["subject"].transform("nunique")
    best = rows[(numbers(rows, "task_rank") == 1) & (rivals > 1)]
    return labels.labelled(best.sort_values(["task", "device_type"])[:_MAX_FURTHER], among=rows)


def _export_command(
    found: Answer, frame: pd.DataFrame, stores: Mapping[str, ResultStore]
) -> str | None:
    pick = found.pick
    if pick is None or capabilities(pick["backend"]).runs_module:
        return None
    # An export has its row's own batcher, and not one that was simulated for this page.
    if pick.get("serving_basis"):
        return None
    name = pick.get(FOLDER) or next(iter(stores))
    if not any(map(stores[name].engine_contents, trials_of_engine(frame, pick))):
        return None
    return shlex.join(["trtfleet", "export", name, "--trial", pick["trial_id"], "--to", "engine"])
