"""A trial on its way from a proposal to a row."""

from __future__ import annotations

import json
import uuid
from concurrent.futures import Future
from dataclasses import dataclass, field
from datetime import datetime, timezone
from typing import Literal

from trtfleet import __version__
from trtfleet.records.columns import Row
from trtfleet.records.config import Config
from trtfleet.records.devices import Device
from trtfleet.records.runtimes import RuntimeInfo
from trtfleet.records.workload import RewrittenGraph, Workload

# A probe only tests a card, and leaves no row.
Purpose = Literal["search", "anchor", "screen", "confirm", "probe"]


@dataclass(eq=False)
class Trial:
    """One configuration to measure once."""

    config: Config
    purpose: Purpose
    workload: Workload
    runtime: RuntimeInfo
    card: str | None = None  # The uuid of the only card that may run it.
    graph: Future[RewrittenGraph] | None = None  # None until its rewrite can start.
    kept_engine: str | None = None  # The trial whose stored engine is to be measured.
    urgent: bool = False  # Other trials, or other cards, wait for its row.
    losses: int = 0
    expected_on: str | None = None  # The uuid of the card that may have built it ahead.
    announced: int = 0  # Its place in the order in which that card was told of its trials.
    passed_over: int = 0  # Times that a later trial went first, for its warmer caches.
    trial_id: str = field(default_factory=lambda: uuid.uuid4().hex[:12])

    def is_ready(self) -> bool:
        return self.graph is not None and self.graph.done()

    def rewritten(self) -> RewrittenGraph:
        assert self.graph is not None
        return self.graph.result()

    def planned_columns(self) -> Row:
        """What is known of its row before it runs."""
        workload = self.workload
        return {
            **self.config.columns(),
            **workload.features,
            "input_shapes": json.dumps(workload.input_shapes(self.config.batch_size)),
            "model_hash": workload.model_hash,
            "data_hash": workload.data_hash,
            "backend": self.runtime.backend,
            "runtime_version": self.runtime.version,
        }

    def failure(self, device: Device, status: str, error: str) -> Row:
        """The columns of a failure that no device reported."""
        return {
            **self.planned_columns(),
            **device.columns(),
            "started_at": datetime.now(timezone.utc),
            "trtfleet_version": __version__,
            "status": status,
            "error": error,
        }
