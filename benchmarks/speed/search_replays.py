"""How many trials Ray Tune's search and a campaign's need, over many seeds and with no GPU.

    python benchmarks/speed/search_replays.py --out search_replays.json

Both are replayed over the rows by which against_ray_tune.py judges its one real race.
"""

import json
import statistics
from functools import partial
from pathlib import Path

import optuna
import sides
from record_grid import GRID, ROWS, load_recorded
from sides import key_of
from tune_searcher import TRIALS_PER_CONFIGURATION, new_searcher, point_of

from trtfleet.recommender.features.rows import load_kernels
from trtfleet.records.campaign_tables import SearchSettings
from trtfleet.records.targets import OBJECTIVES
from trtfleet.results import to_frame
from trtfleet.search.loop import device_search

# On one card: the trial that runs, the card's next, and those that wait beyond it.
_IN_FLIGHT = 2 + device_search._AHEAD_FOR_PARALLEL_BUILDS


def tune_search(recorded, grid, seed):
    """What OptunaSearch proposes, one at a time, repeats included."""
    configs = {key_of(config.to_dict()): config for config in recorded.rows}
    searcher = new_searcher(grid, recorded.objectives, seed)
    columns = [OBJECTIVES[name].column for name in recorded.objectives]
    for trial_id in map(str, range(TRIALS_PER_CONFIGURATION * len(configs))):
        config = configs[key_of(point_of(searcher.suggest(trial_id), grid))]
        row = recorded.rows[config]
        # With no result a trial counts as pruned, which TPE learns from. An error teaches nothing.
        result = {name: row[name] for name in columns} if row["status"] == "ok" else None
        searcher.on_trial_complete(trial_id, result)
        yield config


def replay(recorded, grid, seed, graphs):
    ours = partial(recorded.campaign_search, anchors=SearchSettings().anchors, in_flight=_IN_FLIGHT)
    theirs = recorded.trials_to_goal(tune_search(recorded, grid, seed))
    return {
        "campaign_trials": recorded.count_to_goal(ours({"seed": seed}, graphs)),
        "without_recommender": recorded.count_to_goal(ours({"seed": seed})),
        "tune_trials": len(theirs),
        "tune_distinct_trials": len(set(theirs)),
        "tune_arrived": bool(recorded.hypervolume(set(theirs)) >= recorded.goal),
    }


def main():
    parser = sides.new_parser(__doc__)
    parser.add_argument("--rows", type=Path, default=ROWS)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--out", type=Path, required=True, help="a JSON file for the results")
    arguments = parser.parse_args()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    grid = sides.grid_of(arguments, GRID)
    recorded = load_recorded(arguments.rows, arguments.backend, grid)
    graphs = load_kernels(to_frame(recorded.rows.values()), [arguments.rows])
    seeds = [replay(recorded, grid, seed, graphs) for seed in range(arguments.seeds)]
    counts = {name: [it[name] for it in seeds] for name in seeds[0]}
    summary = {"seeds_in_which_tune_arrived": sum(counts.pop("tune_arrived"))} | {
        name: {"median": statistics.median(it), "least": min(it), "most": max(it)}
        for name, it in counts.items()
    }
    sides.write_json(arguments.out, {"summary": summary, "seeds": seeds})
    print(json.dumps(summary, indent=1))


if __name__ == "__main__":
    main()
