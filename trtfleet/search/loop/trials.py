"""A trial on its way from a proposal to a row."""

from __future__ import annotations

import uuid
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from pathlib import Path

from trtfleet.records.batching import LoadTest
from trtfleet.records.campaign import Campaign
from trtfleet.records.columns import Row
from trtfleet.records.config import Config
from trtfleet.records.devices import Device
from trtfleet.records.errors import MachineError, TrialError, TrtfleetError
from trtfleet.records.faults import cached_folders
from trtfleet.records.purposes import Purpose
from trtfleet.records.runtimes import RuntimeInfo
from trtfleet.records.trial import ENGINE_FILE, TrialRequest, TrialResult, planned_columns
from trtfleet.records.workload import RewrittenGraph, Workload
from trtfleet.results import ResultStore
from trtfleet.search.loop.fallbacks import Fallback


@dataclass(eq=False)
class Trial:
    """One configuration to measure once."""

    config: Config
    purpose: Purpose
    workload: Workload
    runtime: RuntimeInfo
    card: str | None = None  # The uuid of the only card that may run it.
    graph: Future[RewrittenGraph] | None = None  # None until its rewrite can start.
    fallback: Fallback = field(default_factory=Fallback)  # What that graph leaves in float.
    first_error: str | None = None  # Of a build that is being tried again with more in float.
    kept_engine: str | None = None  # The trial whose stored engine is to be measured.
    first_row: Row | None = None  # The row that it is to confirm.
    existing_engine: Path | None = None  # The folder of a baseline's.
    load_test: LoadTest | None = None
    is_placed: bool = False  # The placement search made its configuration.
    urgent: bool = False  # Other trials, or other cards, wait for its row.
    losses: int = 0
    machine_faults: int = 0
    expected_on: str | None = None  # The uuid of the card that may have built it ahead.
    announced: int = 0  # Its place in the order in which that card was told of its trials.
    passed_over: int = 0  # Times that a later trial went first, for its warmer caches.
    trial_id: str = field(default_factory=lambda: uuid.uuid4().hex[:12])

    def has_graph(self) -> bool:
        return self.graph is not None and self.graph.done() and not self.graph.exception()

    def rewritten(self) -> RewrittenGraph:
        assert self.graph is not None
        return self.graph.result()

    def folders(self) -> list[Path | None]:
        """What it reads from the driver's cache."""
        graph = self.rewritten() if self.has_graph() else None
        return [*cached_folders(self.workload, graph), self.existing_engine]

    def request(self, campaign: Campaign, engine: Path | None = None) -> TrialRequest:
        return TrialRequest(
            self.config,
            self.workload,
            self.rewritten(),
            measurement=campaign.measurement,
            tolerances=campaign.tolerances,
            engine=engine or self.existing_engine,
            targets=campaign.targets,
            load_test=self.load_test,
            first_row=self.first_row if engine else None,  # A new build must be scored.
        )

    def fetch_engine(self, store: ResultStore, scratch: Path) -> Path | None:
        """A folder below `scratch` with its kept engine, if there is a file of one."""
        kept, folder = self.kept_engine, scratch / self.trial_id
        if not (kept and (store.engine_contents(kept) or {}).get("engine_hash")):
            return None
        # The graph travels by itself, and the node may have it already.
        whole, alone = store.fetch_engine(kept, folder / "whole"), folder / "engine"
        alone.mkdir()
        (whole / ENGINE_FILE).rename(alone / ENGINE_FILE)
        return alone

    def failure(self, device: Device, status: str, error: str) -> TrialResult:
        """A failure that no device reported."""
        card = replace(device, uuid=self.card or device.uuid)
        columns = planned_columns(self.config, self.workload, self.runtime) | card.columns()
        return TrialResult({**columns, "status": status, "error": error})

    def rewrite_failure(
        self, device: Device, describe: Callable[[Config], str]
    ) -> TrialResult | None:
        """Its outcome if its rewrite has failed. Raises where that must not cost it its row."""
        if not (self.graph and self.graph.done() and (error := self.graph.exception())):
            return None
        if isinstance(error, MachineError):
            raise MachineError(f"Could not rewrite {describe(self.config)}. {error}")
        if self.purpose in ("confirm", "probe") or isinstance(error, OSError):
            raise TrtfleetError(
                f"Could not rewrite {describe(self.config)}: {error}. "
                "The rows so far are safe: mend that and run the same command again."
            )
        status = error.status if isinstance(error, TrialError) else "build_failed"
        is_ours = isinstance(error, TrtfleetError)
        return self.failure(
            device, status, str(error) if is_ours else f"The rewrite failed: {error!r}"
        )


# One trial, or the contenders that are confirmed in turn with one another.
Assignment = list[Trial]
