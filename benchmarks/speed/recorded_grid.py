"""A fully measured space, its hypervolume, and a campaign's proposals over it.

Objectives are in logarithms, scaled from 0 to 1, and the reference point is 1.1. A search has
arrived when what it has measured holds 99% of the full grid's hypervolume.
"""

import json
from collections import deque

import numpy as np
from optuna._hypervolume import compute_hypervolume

from trtfleet.recommender.features.catalogue import specs_of
from trtfleet.recommender.features.rows import CONFIGURATION_COLUMNS
from trtfleet.records.campaign import Campaign
from trtfleet.records.config import Config
from trtfleet.records.devices import Device
from trtfleet.records.settings import validate
from trtfleet.records.targets import DEFAULT_OBJECTIVES, OBJECTIVES, Targets
from trtfleet.results import to_rows
from trtfleet.search.loop.cards import choose_anchors
from trtfleet.search.sampling.objectives import StudyObjectives
from trtfleet.search.sampling.proposals import Proposals
from trtfleet.search.space.configurations import DeviceSpace, family_of
from trtfleet.search.space.tree import SpaceTree

SHARE_OF_HYPERVOLUME = 0.99
REFERENCE_POINT = 1.1


def config_of(row):
    return Config.from_dict({"runtime": "", **json.loads(row["config"])})


def measured_objectives(rows):
    """The default objectives for which every good row has a figure."""
    good = rows[rows["status"] == "ok"]
    return [it for it in DEFAULT_OBJECTIVES if good[OBJECTIVES[it].column].notna().all()]


class RecordedGrid:
    """One device's rows, as the space of a search. A failed row has no costs and adds nothing."""

    def __init__(self, rows, objectives):
        self.rows = {config_of(row): row for row in to_rows(rows)}
        self.objectives = objectives
        good = rows[rows["status"] == "ok"]
        figures = np.log(good[[OBJECTIVES[name].column for name in objectives]].to_numpy(float))
        costs = figures * [-1 if OBJECTIVES[name].maximize else 1 for name in objectives]
        spans = np.ptp(costs, axis=0)
        # Float precisions can all have one accuracy.
        scaled = (costs - costs.min(0)) / np.where(spans > 0, spans, 1)
        self.costs = dict(zip(map(config_of, to_rows(good)), scaled, strict=True))
        self.goal = SHARE_OF_HYPERVOLUME * self.hypervolume(self.rows)

    def hypervolume(self, configs):
        costs = np.array([self.costs[config] for config in configs if config in self.costs])
        if not len(costs):
            return 0.0
        return compute_hypervolume(costs, np.full(costs.shape[1], REFERENCE_POINT))

    def trials_to_goal(self, proposed):
        """`proposed` as far as the trial that arrives, repeats included; else all of it."""
        trials = []
        for config in proposed:
            is_new = config not in trials
            trials.append(config)
            if is_new and self.hypervolume(set(trials)) >= self.goal:
                break
        return trials

    def count_to_goal(self, proposed):
        return len(set(self.trials_to_goal(proposed)))

    def campaign_search(self, search, graphs=None, anchors=0, in_flight=1):
        """What a campaign with this `[search]` table measures, in order, with no budget to end it.

        It chooses each trial while up to `in_flight` less one have no row yet.
        """
        proposals, pending = self._proposals(search, graphs, anchors), deque()
        while pending or proposals.any_left():
            while len(pending) < in_flight and proposals.any_left():
                pending.append(proposals.ask(has_peers=False))
            config = pending.popleft()
            proposals.tell(config, self.rows[config])
            yield config

    def _proposals(self, search, graphs, anchors):
        name = next(iter(self.rows.values()))["device_type"]
        device = Device(name, name, "", "", specs_of(name).compute_capability)
        search = {"trials": len(self.rows), **search}
        settings = {"models": [{"source": "replayed:rows"}], "search": search}
        space = DeviceSpace()
        for config in self.rows:
            space.families.setdefault(family_of(config), []).append(config)
        return Proposals(
            validate(Campaign, settings, "the replay"),
            device,
            SpaceTree(space),
            StudyObjectives(device.device_type, self.objectives, Targets(), has_accuracy=True),
            choose_anchors(space, anchors),
            lambda config: {key: self.rows[config][key] for key in CONFIGURATION_COLUMNS},
            graphs=graphs,
        )
