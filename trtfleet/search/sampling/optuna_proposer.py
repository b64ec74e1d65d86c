"""Ask and tell with Optuna's samplers, held to configurations that are still unmeasured.

The study here lives in memory and holds a bounded history, so that a proposal costs the same at any
number of trials. `studies` keeps the whole record for the dashboard.
"""

from __future__ import annotations

import math
import random
from collections.abc import Sequence
from typing import Any

import numpy as np
import optuna
from optuna.distributions import BaseDistribution
from optuna.samplers import BaseSampler
from optuna.trial import FrozenTrial, TrialState

from trtfleet.records.campaign_tables import SearchSettings
from trtfleet.records.columns import Row
from trtfleet.records.config import Config
from trtfleet.records.targets import OBJECTIVES
from trtfleet.results.dominance import dominates
from trtfleet.search.sampling.objectives import StudyObjectives
from trtfleet.search.space.tree import Dimension, SpaceTree, applies

# When the sampler's history passes the first, it is cut to the second.
_MAX_HISTORY, _KEPT_HISTORY = 160, 100
_BUILDS = "builds"


class _Steered(BaseSampler):
    """Lets a sampler choose, and moves its choice to the nearest that is still open.

    So the study records the configuration that is measured, and never a repeat.
    """

    def __init__(self, inner: BaseSampler, seed: int) -> None:
        self.inner = inner
        self.open: Sequence[int] = ()  # The choices left for the parameter being suggested.
        self.sampling = False  # False where the whole configuration is given.
        self._joint: dict[str, Any] = {}
        self._random = random.Random(seed)

    def infer_relative_search_space(
        self, study: optuna.Study, trial: FrozenTrial
    ) -> dict[str, BaseDistribution]:
        self._joint = {}
        if self.sampling:
            space = self.inner.infer_relative_search_space(study, trial)
            self._joint = self.inner.sample_relative(study, trial, space)
        elif isinstance(self.inner, optuna.samplers.NSGAIISampler):
            self.inner.get_trial_generation(study, trial)  # Without one it is in no population.
        return {}

    def sample_relative(
        self, study: optuna.Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        return {}

    def sample_independent(
        self,
        study: optuna.Study,
        trial: FrozenTrial,
        param_name: str,
        param_distribution: BaseDistribution,
    ) -> Any:
        if len(self.open) == 1 or not self.sampling:
            return self.open[0]
        wish = self._joint.get(param_name)
        if wish is None:
            wish = self.inner.sample_independent(study, trial, param_name, param_distribution)
        ordered = isinstance(param_distribution, optuna.distributions.IntDistribution)
        return min(
            self.open,
            key=lambda it: (abs(it - wish) if ordered else it != wish, self._random.random()),
        )


class OptunaProposer:
    """Proposes each configuration at most once, and learns from the rows."""

    def __init__(
        self, tree: SpaceTree, objectives: StudyObjectives, settings: SearchSettings
    ) -> None:
        self._tree = tree
        self._objectives = objectives
        self._settings = settings
        # These two model only the parameters that every trial has, so they are given them all.
        self._needs_every_dimension = settings.sampler in ("gp", "nsga2")
        self._history: list[tuple[Config, Row]] = []
        self._running: dict[Config, optuna.Trial | None] = {}
        self._study: optuna.Study | None = None
        self._names: list[str] = []
        self._unscored_cost = math.inf  # The least that the study was told for an unknown accuracy.

    def ask(self, wanted: Config | None = None) -> Config:
        """The sampler's choice, or `wanted`, which the sampler then learns from like any other."""
        stale = self._names != self._objectives.names or len(self._history) > _MAX_HISTORY
        if self._study is None or stale:
            self._restart()
        trial, config = self._walk(wanted)
        self._tree.take(config)
        self._running[config] = trial
        return config

    def tell(self, config: Config, row: Row) -> None:
        """Learn from a row, also from one that an earlier run measured."""
        self._tree.take(config)
        self._tree.note_outcome(config, row["status"])
        self._history.append((config, row))
        trial = self._running.pop(config, None)
        # A row with no accuracy must never seem better than one that has it.
        is_worst = self._unscored_cost < self._objectives.cost(row, "accuracy") < math.inf
        if trial is None or is_worst or self._names != self._objectives.names:
            self._study = None
        else:
            self._finish(trial, row)

    def _restart(self) -> None:
        if len(self._history) > _MAX_HISTORY:
            self._history = self._most_telling()
        self._names = list(self._objectives.names)
        self._unscored_cost = math.inf
        seed = (self._settings.seed + 7919 * len(self._tree.taken)) % 2**31
        self._sampler = _Steered(self._new_sampler(seed), seed)
        directions = [optuna.study.StudyDirection.MINIMIZE] * len(self._names)
        self._study = optuna.create_study(sampler=self._sampler, directions=directions)
        for config, row in self._history:
            self._finish(self._walk(config)[0], row)
        self._running = {config: self._walk(config)[0] for config in self._running}

    def _new_sampler(self, seed: int) -> BaseSampler:
        samplers = optuna.samplers
        budget = min(self._settings.trial_budget() or 200, len(self._tree.space))
        # Optuna's own sizes (10 and 50) would leave a short campaign a random search.
        start = min(max(budget // 4, 4), 10)
        match self._settings.sampler:
            case "tpe":
                return samplers.TPESampler(seed=seed, n_startup_trials=start, multivariate=False)
            case "gp":
                return samplers.GPSampler(seed=seed, n_startup_trials=start)
            case "nsga2":
                population = min(max(budget // 5, 4), 30)
                return samplers.NSGAIISampler(seed=seed, population_size=population)
        return samplers.RandomSampler(seed=seed)

    def _walk(self, wanted: Config | None) -> tuple[optuna.Trial, Config]:
        """Ask for a trial, and go down the tree by its suggestions or to `wanted`."""
        assert self._study is not None
        tree = self._tree
        path = tree.path(wanted) if wanted else None
        self._sampler.sampling = path is None
        trial = self._study.ask()
        node = tree.root
        for level, dimension in enumerate(tree.dimensions):
            values = tree.open_choices(node) if path is None else [path[level]]
            value = values[0]
            if dimension and applies(node):
                value = self._suggest(trial, dimension, values)
            elif dimension and self._needs_every_dimension:
                self._suggest(trial, dimension, dimension.choices)
            node = node.children[value]
        assert node.config is not None
        return trial, node.config

    def _suggest(self, trial: optuna.Trial, dimension: Dimension, values: Sequence[Any]) -> Any:
        # By index, since ordered choices such as 1, 8 and 128 are not evenly spaced.
        self._sampler.open = [dimension.choices.index(value) for value in values]
        count = len(dimension.choices)
        if dimension.ordered:
            return dimension.choices[trial.suggest_int(dimension.name, 0, count - 1)]
        return dimension.choices[trial.suggest_categorical(dimension.name, range(count))]

    def _finish(self, trial: optuna.Trial, row: Row) -> None:
        assert self._study is not None
        built = row["status"] == "ok"
        for key, violation in self._objectives.violations(row).items():
            trial.set_constraint(key, violation)
        # Otherwise TPE would prefer a failure to an engine that only misses a target.
        trial.set_constraint(_BUILDS, -1.0 if built else 1.0)
        if built:
            self._study.tell(trial, self._costs(row))
        elif self._needs_every_dimension:
            self._study.tell(trial, self._worst_costs())  # They learn from complete trials only.
        else:
            self._study.tell(trial, state=TrialState.PRUNED)  # A failed trial would teach nothing.

    def _costs(self, row: Row) -> list[float]:
        """Objectives to minimise. Times and sizes span decades, so they are taken in logs."""
        costs = []
        for name, value in zip(self._names, self._objectives.values(row), strict=True):
            if name == "accuracy":
                costs.append(self._accuracy_cost(row))
                continue
            if math.isinf(value):
                # A gap in a sensor's readings. An infinity would bend the sampler's whole model.
                value = self._worst_known(name, default=1.0)
            scaled = math.log(max(value, 1e-9))
            costs.append(-scaled if OBJECTIVES[name].maximize else scaled)
        return costs

    def _accuracy_cost(self, row: Row) -> float:
        """An unknown one counts as 0 for a score, and as twice the worst for an error."""
        if math.isinf(cost := self._objectives.cost(row, "accuracy")):
            worst = self._worst_known("accuracy", default=0.0)
            cost = worst + abs(worst)
            self._unscored_cost = min(self._unscored_cost, cost)
        return cost

    def _worst_known(self, objective: str, default: float) -> float:
        known = (self._objectives.cost(row, objective) for _, row in self._history)
        return max(filter(math.isfinite, known), default=default)

    def _worst_costs(self) -> list[float]:
        costs = [self._costs(row) for _, row in self._history if row["status"] == "ok"]
        return [max(column) for column in zip(*costs, strict=True)] or [0.0] * len(self._names)

    def _most_telling(self) -> list[tuple[Config, Row]]:
        """Half the rows that the fewest others beat, and half the latest."""
        good = [
            place
            for place, (_, row) in enumerate(self._history)
            if row["status"] == "ok"
            and max(self._objectives.violations(row).values(), default=0) <= 0
        ]
        self._names = list(self._objectives.names)
        costs = np.array([self._costs(self._history[place][1]) for place in good])
        beaten_by = [int(dominates(costs, it).sum()) for it in costs]
        # Among equals the latest stay, so that a wide front does not freeze the history.
        best = sorted(range(len(good)), key=lambda it: (beaten_by[it], -it))[: _KEPT_HISTORY // 2]
        kept = {good[it] for it in best}
        others = [place for place in range(len(self._history)) if place not in kept]
        kept.update(others[len(kept) - _KEPT_HISTORY :])
        return [self._history[place] for place in sorted(kept)]
