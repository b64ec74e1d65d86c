"""Ray Tune's search and a campaign's, replayed over recorded rows at each side's measured costs."""

import statistics
from collections import deque

from recorded_grid import SHARE_OF_HYPERVOLUME
from sides import key_of
from tune_searcher import new_searcher, point_of

from trtfleet.records.campaign_tables import SearchSettings
from trtfleet.records.devices import Device
from trtfleet.records.targets import OBJECTIVES

# Tune repeats itself and may never arrive. It is then charged only this far, in its favour.
TUNE_TRIALS_PER_CONFIGURATION = 3


def kernels_of(point):
    """Trials that agree in this find their kernels in the cache."""
    return point["precision"], point["batch_size"]


def campaign_search(recorded, seed, in_flight):
    """What a campaign measures, in order. It chooses each trial before the last few have rows."""
    first = next(iter(recorded.rows.values()))
    device = Device(first["device_type"], first["device_name"], "", "")
    proposals = recorded.proposals(device, {"seed": seed}, SearchSettings().anchors)
    pending = deque()
    while pending or proposals.any_left():
        while len(pending) < in_flight and proposals.any_left():
            pending.append(proposals.ask(has_peers=False))
        config = pending.popleft()
        proposals.tell(config, recorded.rows[config])
        yield config


def tune_search(recorded, grid, seed):
    """What OptunaSearch proposes, one at a time, repeats included."""
    configs = {key_of(config.to_dict()): config for config in recorded.rows}
    searcher = new_searcher(grid, recorded.objectives, seed)
    columns = [OBJECTIVES[name].column for name in recorded.objectives]
    for trial_id in map(str, range(TUNE_TRIALS_PER_CONFIGURATION * len(configs))):
        config = configs[key_of(point_of(searcher.suggest(trial_id), grid))]
        row = recorded.rows[config]
        # With no result a trial counts as pruned, which TPE learns from. An error teaches nothing.
        result = {name: row[name] for name in columns} if row["status"] == "ok" else None
        searcher.on_trial_complete(trial_id, result)
        yield config


def tune_time_s(recorded, trials, costs):
    total_s, cached = costs["fixed_s"], set()
    for config in trials:
        # A failed build is free, in Tune's favour. Its function would measure a wrong engine.
        if recorded.rows[config]["status"] in ("ok", "wrong_output"):
            kernels = kernels_of(config.to_dict())
            total_s += costs["cached_trial_s" if kernels in cached else "trial_s"]
            cached.add(kernels)
    return total_s


def replay_seed(recorded, grid, costs, seed, in_flight):
    ours = recorded.trials_to_goal(campaign_search(recorded, seed, in_flight))
    theirs = recorded.trials_to_goal(tune_search(recorded, grid, seed))
    distinct = list(dict.fromkeys(theirs))
    return {
        "campaign_trials": len(ours),
        "campaign_s": costs["campaign"]["fixed_s"] + len(ours) * costs["campaign"]["trial_s"],
        "tune_trials": len(theirs),
        "tune_distinct_trials": len(distinct),
        "tune_s": tune_time_s(recorded, theirs, costs["tune"]),
        "tune_without_repeats_s": tune_time_s(recorded, distinct, costs["tune"]),
        "tune_arrived": bool(recorded.hypervolume(distinct) >= recorded.goal),
    }


def replay(recorded, grid, costs, seed_count, in_flight):
    seeds = [replay_seed(recorded, grid, costs, seed, in_flight) for seed in range(seed_count)]
    names = [name for name in seeds[0] if name != "tune_arrived"]
    medians = {name: round(statistics.median(it[name] for it in seeds), 1) for name in names}
    arrivals = sum(it["tune_arrived"] for it in seeds)
    summary = {
        "ratio": round(medians["tune_s"] / medians["campaign_s"], 3),
        "ratio_is_a_lower_bound": arrivals < seed_count or costs.get("favour_tune", False),
        "ratio_if_repeats_were_free": round(
            medians["tune_without_repeats_s"] / medians["campaign_s"], 3
        ),
        "medians": medians,
        "seeds": seed_count,
        "seeds_in_which_tune_arrived": arrivals,
        "configurations": len(recorded.rows),
        "failed_configurations": len(recorded.rows) - len(recorded.costs),
        "objectives": recorded.objectives,
        "share_of_hypervolume": SHARE_OF_HYPERVOLUME,
        "campaign_trials_in_flight": in_flight,
    }
    return {"summary": summary, "seeds": seeds}
