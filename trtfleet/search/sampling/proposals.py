"""What one device type measures next: anchors, a recommender's picks, then the sampler's."""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Mapping, Sequence

from trtfleet.records.campaign import Campaign
from trtfleet.records.columns import Row
from trtfleet.records.config import Config
from trtfleet.records.devices import Device
from trtfleet.records.kernels import KernelGraph
from trtfleet.search.sampling.grid import GridProposer
from trtfleet.search.sampling.objectives import StudyObjectives
from trtfleet.search.sampling.optuna_proposer import OptunaProposer
from trtfleet.search.space.tree import SpaceTree

_MAX_CANDIDATES = 2000


class Proposals:
    """Hands out each configuration at most once, up to the trial budget."""

    def __init__(
        self,
        campaign: Campaign,
        device: Device,
        tree: SpaceTree,
        objectives: StudyObjectives,
        anchors: Sequence[Config],
        planned_columns: Callable[[Config], Row],
        to_repeat: Sequence[Config] = (),
        graphs: Mapping[str, KernelGraph] | None = None,
        prepared_share: float = 1.0,
    ) -> None:
        """With `graphs`, the shipped recommender serves a campaign that names none.

        `prepared_share` is the share of the campaign's models that `tree` has.
        """
        self.to_repeat = dict.fromkeys(to_repeat)  # Their rows are outdated. They go first.
        self._campaign = campaign
        self._device = device
        self._tree = tree
        self._objectives = objectives
        self._anchors = anchors
        self._planned_columns = planned_columns
        search = campaign.search
        self._is_early = prepared_share < 1
        if self._is_early:  # A sampler's choices must wait until it has every model.
            search = search.model_copy(update={"sampler": "grid", "recommender": None})
        self._proposer = (
            GridProposer(tree)
            if search.sampler == "grid"
            else OptunaProposer(tree, objectives, search)
        )
        self.learns = search.sampler not in ("grid", "random") or bool(search.recommender)
        self._graphs = graphs if self.learns and device.is_gpu else None
        self.planned = min(search.trial_budget() or len(tree.space), len(tree.space))
        if self._is_early:
            self.planned = _early_trials(campaign, len(tree.space), len(anchors), prepared_share)
        self.measured: list[tuple[Config, Row]] = []
        self._picks: list[Config] = []
        self._placements = 0

    def any_left(self) -> bool:
        return len(self._tree.taken) < self.planned

    def can_ask_for(self, config: Config) -> bool:
        return self.any_left() and config in self._tree.space and config not in self._tree.taken

    def next_repeat(self) -> Config | None:
        return next(filter(self.can_ask_for, self.to_repeat), None)

    def ask_for(self, config: Config) -> Config:
        """Also beyond the default budget, for the placement search."""
        self.planned = max(self.planned, len(self._tree.taken) + 1)
        return self._proposer.ask(config)

    def trials_left(self) -> float:
        """Of a `trials` that the user gave."""
        trials = self._campaign.search.trials
        return math.inf if trials is None else trials - len(self._tree.taken) - self._placements

    def note_placement(self) -> None:
        """It lies outside the space, but counts towards a `trials` that the user gave."""
        self._placements += 1
        if trials := self._campaign.search.trials:
            self.planned = min(self.planned, max(trials - self._placements, 0))

    def ask(self, has_peers: bool) -> Config:
        """The next configuration. `has_peers`: there is another card to compare this one with."""
        wanted = self.next_repeat()
        if not wanted and (has_peers or not self._campaign.search.recommender):
            wanted = next(filter(self.can_ask_for, self._anchors), None)
        return self._proposer.ask(wanted or self._recommended())

    def tell(self, config: Config, row: Row) -> None:
        self.measured.append((config, row))
        if self._is_early:  # Fewer models may have had room for more.
            self.planned = max(self.planned, len(self.measured))
        self.to_repeat.pop(config, None)
        self._proposer.tell(config, row)
        self._picks = []  # The recommender knows more now.

    def _recommended(self) -> Config | None:
        search, tree = self._campaign.search, self._tree
        left = min(search.recommended_trials, self.planned) - len(tree.taken)
        if not (self.learns and (search.recommender or self._graphs)) or left <= 0:
            return None
        if not (picks := list(filter(self.can_ask_for, self._picks))):
            from trtfleet import recommender  # Most campaigns do without its imports.

            untaken = [it for it in tree.space if it not in tree.taken]
            candidates = [it for it in untaken if it not in tree.put_off] or untaken
            if len(candidates) > _MAX_CANDIDATES:
                candidates = random.Random(search.seed).sample(candidates, _MAX_CANDIDATES)
            pending = tree.taken.difference(config for config, _ in self.measured)
            chosen = recommender.warm_start(
                search.recommender,
                self._device,
                list(map(self._planned_columns, candidates)),
                [row for _, row in self.measured],
                self._campaign.targets.for_one_batch(),
                [it.replace("capacity", "throughput") for it in self._objectives.names],
                min(left, 4),
                seed=search.seed,
                graphs=self._graphs,
                pending=[self._planned_columns(it) for it in tree.space if it in pending],
            )
            picks = self._picks = [candidates[index] for index in chosen]
        return picks[0] if picks else None


def _early_trials(campaign: Campaign, configurations: int, anchors: int, share: float) -> int:
    """All that the prepared models have, if their share of the budget covers it; else anchors."""
    search = campaign.search
    allowed = share * (search.trial_budget() or math.inf)
    if configurations <= allowed and not search.minutes:
        return configurations
    return 0 if search.recommender else int(min(anchors, allowed))
