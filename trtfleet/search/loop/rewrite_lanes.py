"""Which of a model's rewrites take turns on the driver, and which run side by side."""

from __future__ import annotations

import threading

from trtfleet.actors.node_room import memory_bytes
from trtfleet.records.config import Recipe
from trtfleet.records.cores import cpu_threads

# Copies and casts have lanes of their own, and keep the GPU fed while a model is quantized.
_LANES = {"fp32": "copy", "tf32": "copy", "fp16": "cast", "bf16": "cast"}
# On a large machine each precision has one. They share one calibration pass, by its lock.
_COPIES_IN_ALL_LANES, _CORES_FOR_ALL_LANES = 100, 8


def is_copy(recipe: Recipe) -> bool:
    return _LANES.get(recipe.precision) == "copy"


def lane_name(recipe: Recipe, graph_bytes: int) -> str | None:
    """None is the lane of all that have no other."""
    if recipe.sparsity:
        return None
    has_room = _COPIES_IN_ALL_LANES * graph_bytes < memory_bytes().total
    if has_room and cpu_threads() >= _CORES_FOR_ALL_LANES:
        return recipe.precision
    return _LANES.get(recipe.precision)


class Lane:
    """Rewrites that take turns, so that their model's sensitivity is measured once."""

    def __init__(self) -> None:
        self._tickets: list[object] = []  # The first has its turn.
        self._changed = threading.Condition()

    def join(self, ticket: object, *, is_next: bool = False) -> None:
        with self._changed:
            self._tickets.insert(1 if is_next else len(self._tickets), ticket)

    def await_turn(self, ticket: object, timeout_s: float | None = None) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: self._tickets[0] is ticket, timeout_s)

    def leave(self, ticket: object) -> None:
        with self._changed:
            self._tickets = [it for it in self._tickets if it is not ticket]
            self._changed.notify_all()
