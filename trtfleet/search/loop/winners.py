"""Which rows of one device type may yet be shipped: their engines, and measuring them again."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from trtfleet import results
from trtfleet.records import purposes
from trtfleet.records.campaign import Campaign
from trtfleet.records.columns import Row
from trtfleet.records.scales import SCALE_COLUMNS
from trtfleet.records.targets import OBJECTIVES
from trtfleet.results.dominance import dominates
from trtfleet.results.groups import GROUPING_COLUMNS
from trtfleet.results.noise import relative_noise, within_noise
from trtfleet.results.ranking import DOUBT_COLUMNS
from trtfleet.results.schema import numbers
from trtfleet.search.folder.resuming import config_of
from trtfleet.search.sampling.objectives import cost, violations

# A card that is slower under sustained load would otherwise have every row confirmed in turn.
_MAX_CONFIRM_ROUNDS = 3

_RANKING_COLUMNS = (
    *GROUPING_COLUMNS,
    *("trial_id", "status", "calibrated", "timer", "latency_low_ms", "latency_high_ms"),
    *("precision", "quantized_regions", "request_p99_ms"),
    *DOUBT_COLUMNS,
    *(objective.column for objective in OBJECTIVES.values()),
)


# Rows that agree in these and in their dimensions are sure to compete with one another.
_KIN_COLUMNS = ("model", "data_hash", "accuracy_metric", *SCALE_COLUMNS)
# An engine that only a row of other kin has beaten is kept until this much of the shortlist is new.
_UNRANKED_SHARE, _FEWEST_UNRANKED = 0.1, 10

_Ranks = list[tuple[int, int]]  # Each row's place and rank, in the order of `results.rank`.


class _Standing(NamedTuple):
    kin: tuple[object, ...]
    meets_targets: bool
    costs: tuple[float, ...]
    rank_cost: float


class _Ranking:
    """Of rows that stay as they are. Each part is worked out once, when it is first needed."""

    def __init__(self, rows: Sequence[Row], campaign: Campaign) -> None:
        self.rows, self._campaign = rows, campaign

    @cached_property
    def frame(self) -> pd.DataFrame:
        return _frame(self.rows)

    @cached_property
    def ranked(self) -> pd.DataFrame:
        return results.rank(self.frame, self._campaign.targets)

    @property
    def ranks(self) -> _Ranks:
        return list(zip(self.ranked.index, self.ranked["rank"], strict=True))

    @cached_property
    def front(self) -> set[int]:
        """The places of those on the front of all rows, or of the rows that meet the targets."""
        objectives, targets = self._campaign.search.objectives, self._campaign.targets
        places = set(results.pareto_front(self.frame, objectives).index)
        if targets.limits():
            places.update(results.pareto_front(self.frame, objectives, targets).index)
        return places


class Winners:
    """Keeps a shortlist, so that a new row is ranked against few others."""

    def __init__(
        self,
        campaign: Campaign,
        rows: Sequence[Row],
        kept_trials: set[str],
        has_outdated_rows: bool = False,
    ) -> None:
        self._campaign = campaign
        self._limits = campaign.targets.limits()
        # A winner may have lost its engine to a row that is now outdated.
        self._rebuilds_winners = has_outdated_rows and campaign.storage.keep_engines != "none"
        self._rows = list(rows)
        self._overall = _Ranking(self._rows, campaign)  # Until a row is added.
        self._shortlist: list[Row] = []
        self._standings: list[_Standing] = []  # Of each row on the shortlist.
        self._unranked = 0
        self._ranked_ahead: set[str] = set()  # The trials that led at the latest ranking.
        self.picks: list[Row] = []  # One for each comparable group, the best first.
        # By config_id, the trial under which the store keeps that configuration's engine.
        self.engines = {
            row["config_id"]: row["trial_id"] for row in rows if row["trial_id"] in kept_trials
        }
        self.review()

    @property
    def best(self) -> Row | None:
        return self.picks[0] if self.picks else None

    def add(self, *rows: Row) -> None:
        self._rows += rows
        self._overall = _Ranking(self._rows, self._campaign)
        if any(row["purpose"] in ("confirm", "placement") for row in rows):
            self.review()
            return
        for row in rows:
            if row["purpose"] == "search" and row["status"] == "ok":
                self._consider(row)

    def row_of(self, trial_id: str) -> Row:
        return next(row for row in reversed(self._rows) if row["trial_id"] == trial_id)

    def review(self, final: bool = False) -> None:
        """Make the shortlist anew from every row. The final one has no runners-up."""
        self._shorten(self._overall, 1 if final else self._campaign.search.confirm)

    def wants_engine(self, config_id: str, final: bool = False) -> bool:
        """Whether a configuration's engine is to be kept, for the user or to be measured again."""
        keep = self._campaign.storage.keep_engines
        if keep == "front":
            return config_id in self._listed
        return keep == "all" or (not final and config_id in self._leading)

    def to_confirm(self) -> list[list[Row]]:
        """For each group of comparable rows whose winner is unconfirmed, its leaders.

        It depends on the rows alone, so a resumed campaign repeats nothing.
        """
        count = self._campaign.search.confirm
        if not count:
            return [[row] for row in self._picks_without_engines()]
        by_trial = {row["trial_id"]: row for row in self._rows}
        searched = (at for at, row in enumerate(self._rows) if row["purpose"] in purposes.CANDIDATE)
        since = self._rows[max(searched, default=0) :]
        spent = Counter(row["model"] for row in since if row["purpose"] == "confirm")
        ranked = self._overall.ranked
        groups = [[by_trial[it] for it in ids] for _, ids in ranked.groupby("group")["trial_id"]]
        groups_with = Counter(model for group in groups for model in {it["model"] for it in group})
        rounds = []
        for group in groups:
            models = {row["model"] for row in group}
            allowed = _MAX_CONFIRM_ROUNDS * count * max(groups_with[model] for model in models)
            if sum(spent[it] for it in models) >= allowed:
                continue
            if group[0]["purpose"] == "confirm":
                if group[0]["config_id"] not in self.engines and self._rebuilds_winners:
                    rounds.append(group[:1])
            else:
                leaders = self._contenders(group[:count])
                rounds.append([row for row in leaders if row["purpose"] in purposes.CANDIDATE])
        return rounds

    def _contenders(self, leaders: list[Row]) -> list[Row]:
        """The first, and those that tie with it; all, if their count was given.

        A row that is further behind is confirmed only if the leader then falls back.
        """
        if "confirm" in self._campaign.search.model_fields_set:
            return leaders
        frame, column = _frame(leaders), OBJECTIVES[self._campaign.targets.rank_by].column
        values, noise = numbers(frame, column), relative_noise(frame, column)
        is_close = within_noise(values, values[0], np.hypot(noise, noise[0]))
        return list(itertools.compress(leaders, is_close | np.isnan(values - values[0])))

    def _picks_without_engines(self) -> list[Row]:
        """By tying with it, a placement can bring forward a row whose engine was deleted."""
        campaign, rows = self._campaign, self._rows
        if campaign.storage.keep_engines == "none" or not any(it.get("placed") for it in rows):
            return []
        picks = (rows[place] for place, rank in self._overall.ranks if rank == 1)
        return [
            it
            for it in picks
            if it["purpose"] in purposes.CANDIDATE and it["config_id"] not in self.engines
        ]

    def _consider(self, row: Row) -> None:
        """Ranking the shortlist would be most of a trial's cost, so most rows do without it."""
        depth = self._campaign.search.confirm
        new = self._standing(row)
        kin = [it for it in self._standings if it.kin == new.kin]
        rivals = [it for it in kin if it.meets_targets] if new.meets_targets else kin
        ahead = sum(it.rank_cost < new.rank_cost for it in rivals)
        may_lead = new.meets_targets and ahead < max(depth, 1)
        if (
            not may_lead
            and rivals
            and dominates(np.array([it.costs for it in rivals]), np.array(new.costs)).any()
        ):
            return
        self._shortlist.append(row)
        self._standings.append(new)
        self._unranked += 1
        most_unranked = max(_UNRANKED_SHARE * len(self._shortlist), _FEWEST_UNRANKED)
        if self._unranked > most_unranked:
            self._shorten(_Ranking(self._shortlist, self._campaign), depth)
            return
        if may_lead:
            ranks = self._ranks_by_cost() or _Ranking(self._shortlist, self._campaign).ranks
            self._note_leaders(self._shortlist, ranks, depth)
        self._strike_beaten(new)

    def _ranks_by_cost(self) -> _Ranks | None:
        """The shortlist's at a fraction of the time, if no rule but the cost can decide them."""
        rivals = [(it.rank_cost, at) for at, it in enumerate(self._standings) if it.meets_targets]
        if (
            len({it.kin for it in self._standings}) > 1
            or len(dict(rivals)) < len(rivals)
            or any(row["purpose"] != "search" or row.get("placed") for row in self._shortlist)
        ):
            return None
        return [(place, rank) for rank, (_, place) in enumerate(sorted(rivals), start=1)]

    def _strike_beaten(self, new: _Standing) -> None:
        beaten = dominates(np.array(new.costs), np.array([it.costs for it in self._standings]))
        staying = [
            (row, old)
            for row, old, is_beaten in zip(self._shortlist, self._standings, beaten, strict=True)
            if not (is_beaten and old.kin == new.kin and new.meets_targets >= old.meets_targets)
            or row["trial_id"] in self._ranked_ahead
        ]
        self._shortlist, self._standings = [it for it, _ in staying], [it for _, it in staying]
        self._listed = {row["config_id"] for row in self._shortlist}

    def _standing(self, row: Row) -> _Standing:
        campaign = self._campaign
        lacks = row.get("accuracy") is None, row.get("calibrated") is False
        kin = (*map(row.get, _KIN_COLUMNS), config_of(row).dims, *lacks)
        meets_targets = all(it <= 0 for it in violations(row, self._limits).values())
        costs = tuple(cost(row, name) for name in campaign.search.objectives)
        return _Standing(kin, meets_targets, costs, cost(row, campaign.targets.rank_by))

    def _shorten(self, ranking: _Ranking, depth: int) -> None:
        leading = self._note_leaders(ranking.rows, ranking.ranks, depth)
        self._shortlist = [ranking.rows[place] for place in sorted({*leading, *ranking.front})]
        self._standings = list(map(self._standing, self._shortlist))
        self._unranked = 0
        self._listed = {row["config_id"] for row in self._shortlist}

    def _note_leaders(self, rows: Sequence[Row], ranks: _Ranks, depth: int) -> list[int]:
        """Their places among `rows`."""
        places = [place for place, rank in ranks if rank <= max(depth, 1)]
        self._ranked_ahead = {rows[it]["trial_id"] for it in places}
        confirms = self._campaign.search.confirm
        self._leading = {rows[it]["config_id"] for it in places} if confirms else set()
        self.picks = [rows[place] for place, rank in ranks if rank == 1]
        return places


def _frame(rows: Sequence[Row]) -> pd.DataFrame:
    return results.to_frame(rows, _RANKING_COLUMNS)
