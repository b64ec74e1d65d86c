"""Replays searches on a table: a recommender that never saw the device, against cold TPE.

Each count is the distinct configurations measured until the front has 99% of the full grid's
hypervolume. Objectives are in logarithms, scaled from 0 to 1, and the reference point is 1.1.
`warm` and `cold` go through a campaign's own proposals, with and without the recommender.
"""

import tempfile
from pathlib import Path

import numpy as np
import optuna
import pandas as pd
from tables import import_table, new_parser

from benchmarks.speed.recorded_grid import RecordedGrid, measured_objectives
from trtfleet.recommender.features.rows import load_rows
from trtfleet.recommender.model import storage
from trtfleet.recommender.training import trainer as training

# Plain TPE repeats itself and may never get there. Its count is then too low, in its favour.
MOST_PLAIN_TRIALS = 120


def plain_tpe(grid, seed):
    """What Optuna's TPE proposes with its own defaults, repeats included."""
    paths = {}
    for config in grid.rows:
        method = f"{config.recipe.precision} {config.recipe.sparsity}"
        paths[config.model, str(config.dims), method, config.batch_size] = config
    *choices, batch_sizes = (sorted(set(values)) for values in zip(*paths, strict=True))
    sampler = optuna.samplers.TPESampler(seed=seed)
    study = optuna.create_study(sampler=sampler, directions=["minimize"] * len(grid.objectives))
    for _ in range(MOST_PLAIN_TRIALS):
        trial = study.ask()
        path = [trial.suggest_categorical(str(at), values) for at, values in enumerate(choices)]
        path.append(batch_sizes[trial.suggest_int("batch", 0, len(batch_sizes) - 1)])
        if config := paths.get(tuple(path)):
            study.tell(trial, grid.costs[config].tolist())
            yield config
        else:
            study.tell(trial, state=optuna.trial.TrialState.PRUNED)


def replay(rows, device_type, seeds, folder):
    """The median count of each kind of search."""
    is_target = rows["device_type"] == device_type
    grid = RecordedGrid(rows[is_target], measured_objectives(rows))
    storage.save(training.fit(rows[~is_target]), folder)
    warm, cold = (
        [
            grid.count_to_goal(grid.campaign_search({"seed": seed, "recommender": trained}))
            for seed in range(seeds)
        ]
        for trained in (str(folder), None)
    )
    plain = [grid.count_to_goal(plain_tpe(grid, seed)) for seed in range(seeds)]
    medians = {"warm": np.median(warm), "cold": np.median(cold), "plain_optuna": np.median(plain)}
    return medians | {"warm_most": max(warm)}


def main():
    parser = new_parser(__doc__, tables=["mase", "bert"])
    parser.add_argument("--seeds", type=int, default=20)
    arguments = parser.parse_args()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    for name in arguments.tables:
        with tempfile.TemporaryDirectory() as scratch:
            rows = load_rows([import_table(name, arguments.data, scratch)])
            counts = {
                device_type: replay(rows, device_type, arguments.seeds, Path(scratch) / "trained")
                for device_type in sorted(set(rows["device_type"]))
            }
        table = pd.DataFrame(counts).T
        table.loc["median"] = table.median()
        table["warm_over_cold"] = table["warm"] / table["cold"]
        print(f"\n{name}\n{table.round(2).to_string()}", flush=True)


if __name__ == "__main__":
    main()
