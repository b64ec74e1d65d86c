"""Ray Tune's OptunaSearch over a grid, the same for the measured run and for the replays."""

import optuna
from ray.tune.search.optuna import OptunaSearch

from trtfleet.records.targets import OBJECTIVES

# Tune repeats itself and may never arrive, so its search ends here.
TRIALS_PER_CONFIGURATION = 3


def new_searcher(grid, objectives, seed):
    """With its default sampler. Batch sizes go by index, so that TPE knows their order."""
    space = {key: optuna.distributions.CategoricalDistribution(it) for key, it in grid.items()}
    space["batch_size"] = optuna.distributions.IntDistribution(0, len(grid["batch_size"]) - 1)
    return OptunaSearch(
        space,
        metric=[OBJECTIVES[name].column for name in objectives],
        mode=["max" if OBJECTIVES[name].maximize else "min" for name in objectives],
        seed=seed,
    )


def point_of(suggestion, grid):
    return {**suggestion, "batch_size": grid["batch_size"][suggestion["batch_size"]]}
