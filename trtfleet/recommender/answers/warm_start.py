"""What a campaign should measure next."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from statistics import NormalDist

import numpy as np
import pandas as pd

from trtfleet.recommender.answers.ordering import LIKELY_CHANCE, merit_costs
from trtfleet.recommender.features.catalogue import specs_of
from trtfleet.recommender.features.encoding import Array, floats
from trtfleet.recommender.features.quantities import (
    HEADS_OF,
    PREDICTED_COLUMNS,
    learnt_accuracies,
    meets,
)
from trtfleet.recommender.features.rows import CONFIGURATION_COLUMNS, KEPT_COLUMNS
from trtfleet.recommender.kernels.adapting import can_estimate, shipped
from trtfleet.recommender.model import storage
from trtfleet.recommender.model.predictor import Recommender
from trtfleet.records.columns import Row
from trtfleet.records.devices import Device
from trtfleet.records.kernels import KernelGraph
from trtfleet.records.scales import SCALE_COLUMNS, Scale
from trtfleet.records.targets import OBJECTIVES, Targets
from trtfleet.results import current_rows, to_frame
from trtfleet.results.dominance import no_worse

# Picks teach too, so a few rows chosen only to teach are enough.
TEACHING_ROWS = 2
# Lessons come from among this many likely picks, so that they may reach the front as well.
_HOPEFULS = 10
_GAIN_WORTH_A_PICK = 0.05  # Over the best that is measured or chosen, as a logarithm.
# An objective in which all are alike, as accuracy often is, would be scaled until its noise ruled.
_LEAST_LOG_RANGE = 0.05
_REFERENCE_POINT = 1.1
_DRAWS = 64
_VOLUME_SAMPLES = 40_000
_MOST_VOLUME_SAMPLES_KEPT = 1500
_MOST_CONTENDERS = 150
_FILLED_FROM_ROWS = ("accuracy_metric", *SCALE_COLUMNS, "data_hash", "metric_hash", "decoding_hash")


def warm_start(
    recommender_folder: Path | None,
    device: Device,
    candidates: Sequence[Row],
    measured: Sequence[Row],
    targets: Targets,
    objectives: Sequence[str],
    count: int,
    running: int = 0,
    seed: int = 0,
    graphs: Mapping[str, KernelGraph] | None = None,
    pending: Sequence[Row] = (),
) -> list[int]:
    """The indices of up to `count` of the `candidates` to measure next on `device`.

    On a device that is new to the recommender, the first are those that teach it most about its
    likely picks. Then come its pick under `targets`, the best in each of the `objectives`, and
    those expected to add most to their front. None of them is among `measured`, the campaign's
    rows so far. `pending` are former candidates that have been handed out and have no row yet; the
    picks add to what those promise. `running` counts any further such trials. Call it again as rows
    arrive. `seed` fixes the draws from which gains are estimated.

    With no folder it is the shipped recommender, which needs a GPU that the catalogue or its own
    figures rate, and the kernels of every candidate in `graphs`. Without those it picks nothing.
    """
    specs = specs_of(device.device_type, device.columns())
    rows = current_rows(to_frame(measured))[list(KEPT_COLUMNS)]
    own = rows[rows["device_type"] == device.device_type]
    options = to_frame((*candidates, *pending), CONFIGURATION_COLUMNS)
    options = options[~options["config_id"].isin(own["config_id"].dropna())]
    taken = np.flatnonzero(options.index >= len(candidates)).tolist()
    if len(options) == len(taken) or count < 1:
        return []
    options = options.assign(device_type=device.device_type)
    if recommender_folder is not None:
        recommender = storage.load(recommender_folder).with_specs(specs).with_rows(rows)
    elif can_estimate(options, graphs or {}, {device.device_type: specs}).all():
        recommender = shipped(rows, graphs or {}).with_specs(specs)
    else:
        return []
    options = _with_metrics(options, recommender.examples)

    # Failed lessons count too, or a device that fails them all would never get to the picks.
    seen = int((recommender.rows["device_type"] == device.device_type).sum())
    lessons = min(count, TEACHING_ROWS - seen - running - len(taken))
    done = own[own["status"] == "ok"]
    add_picks = partial(_add_picks, recommender, options, done, targets, objectives, seed, taken)
    chosen: list[int] = []
    if lessons > 0:
        hopefuls = add_picks([], _HOPEFULS)
        telling = recommender.most_informative(options.iloc[hopefuls], lessons)
        chosen = [hopefuls[position] for position in telling]
    if len(chosen) < count:
        chosen = add_picks(chosen, count)
    return [int(options.index[position]) for position in chosen]


def _with_metrics(options: pd.DataFrame, examples: pd.DataFrame) -> pd.DataFrame:
    """Takes each model to be scored as in its latest row, where the candidate does not say."""
    scored = examples[examples["accuracy"].notna()]
    latest = scored.drop_duplicates("model", keep="last").set_index("model")
    unsaid, models = options["accuracy_metric"].isna(), options["model"]
    filled = {key: options[key].mask(unsaid, models.map(latest[key])) for key in _FILLED_FROM_ROWS}
    return options.assign(**filled)


def _add_picks(
    recommender: Recommender,
    options: pd.DataFrame,
    done: pd.DataFrame,
    targets: Targets,
    objectives: Sequence[str],
    seed: int,
    taken: list[int],
    chosen: list[int],
    count: int,
) -> list[int]:
    """Fills `chosen` up to `count`. It and the pending trials, `taken`, are places in `options`."""
    chosen, count = [*taken, *chosen], len(taken) + count
    columns = [OBJECTIVES[name].column for name in (*objectives, targets.rank_by)]
    columns += [limit.column for limit in targets.limits()]
    heads = {head for column in columns for head in HEADS_OF[column]} | {"latency"}
    forecast = recommender.forecast(options, heads)
    figures = {column: floats(done, column) for column in PREDICTED_COLUMNS}
    figures["accuracy"] = learnt_accuracies(done)
    # What cannot be predicted rules nothing out; the measurement will tell.
    known = {it for it in PREDICTED_COLUMNS if np.isfinite(forecast.interval(it)[1]).all()}
    limits = [it for it in targets.limits() if it.column in known and it.fits(Scale())]
    figures = {column: values[meets(figures, limits)] for column, values in figures.items()}
    chance = forecast.chance(limits)

    rank_by = targets.rank_by if OBJECTIVES[targets.rank_by].column in known else "throughput"
    medians = {column: forecast.interval(column)[1] for column in known}
    names = [name for name in objectives if OBJECTIVES[name].column in known] or [rank_by]
    is_likely = chance >= LIKELY_CHANCE

    def by_merit(name: str) -> list[int]:
        column, maximize = OBJECTIVES[name]
        return list(np.lexsort([merit_costs(medians[column], chance, maximize), ~is_likely]))

    # The ends of the front add little volume, but are what a user looks for first.
    for name in dict.fromkeys([rank_by, *names]):
        best, costs = by_merit(name)[0], _costs(medians, [name])[:, 0]
        at_hand = np.append(_costs(figures, [name]), costs[chosen][is_likely[chosen]])
        if is_likely[best] and not (at_hand <= costs[best] + _GAIN_WORTH_A_PICK).any():
            chosen.append(best)

    if len(chosen) < count:
        generator = np.random.default_rng(seed)
        # Every candidate gets the same quantiles, in its own order, so none wins by lucky draws.
        quantiles = [NormalDist().inv_cdf((draw + 0.5) / _DRAWS) for draw in range(_DRAWS)]
        ladders = np.tile(quantiles, (len(options), 1)).T
        normals = {head: generator.permuted(ladders, axis=0) for head in forecast.means}
        drawn = forecast.sample(normals, known)
        outcomes = np.where(meets(drawn, limits)[..., None], _costs(drawn, names), np.inf)
        span = np.vstack([_costs(medians, names), _costs(figures, names)])
        chosen = _grow_front(outcomes, _costs(figures, names), span, chosen, count, generator)
    rest = [position for position in by_merit(rank_by) if position not in chosen]
    return [*chosen, *rest][len(taken) : count]


def _costs(figures: Mapping[str, Array], objectives: Sequence[str]) -> Array:
    """Logarithms in which lower is better, with the objectives along the last axis."""
    logs = [
        np.log(figures[column].clip(min=1e-9)) * (-1 if maximize else 1)
        for column, maximize in (OBJECTIVES[name] for name in objectives)
    ]
    return np.stack(logs, axis=-1)


def _dominated(costs: Array, samples: Array) -> Array:
    """Whether each of `costs` is at least as good as each of `samples` in every objective."""
    # Objectives are compared one at a time, several times as fast where each lies in one piece.
    return no_worse(costs[..., None, :], np.asfortranarray(samples))


def _grow_front(
    outcomes: Array,
    front: Array,
    span: Array,
    chosen: list[int],
    count: int,
    generator: np.random.Generator,
) -> list[int]:
    """Adds candidates greedily by their expected gain in hypervolume, estimated by sampling.

    `outcomes` holds costs by draw, candidate and objective; `span` sets their scale.
    """
    low = np.nanmin(span, 0)
    width = np.maximum(np.nanmax(span, 0) - low, _LEAST_LOG_RANGE)
    outcomes, front = (outcomes - low) / width, (front - low) / width
    samples = generator.uniform(-0.1, _REFERENCE_POINT, (_VOLUME_SAMPLES, span.shape[1]))
    samples = samples[~_dominated(front, samples).any(0)]
    hopes = outcomes.min(0)
    promise = _dominated(hopes, samples[:_MOST_VOLUME_SAMPLES_KEPT]).sum(1)
    promise[chosen] = _VOLUME_SAMPLES
    contenders = np.argsort(-promise, kind="stable")[: max(_MOST_CONTENDERS, count)]
    samples = samples[_dominated(hopes[contenders], samples).any(0)][:_MOST_VOLUME_SAMPLES_KEPT]
    # By draw, contender and sample; a draw at a time, which fits the processor's cache.
    covers = np.array([np.packbits(_dominated(it[contenders], samples), -1) for it in outcomes])
    taken = [int(np.flatnonzero(contenders == position)[0]) for position in chosen]
    while len(taken) < count:
        is_open = ~np.bitwise_or.reduce(covers[:, taken], 1, keepdims=True)
        gains = np.bitwise_count(covers & is_open).sum((0, 2))
        if not gains.any():
            break
        taken.append(int(gains.argmax()))
    return [int(contenders[index]) for index in taken]
