"""Times a function again and again: with CUDA events on a GPU, with the wall clock elsewhere."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

from trtfleet.engines.cuda import Cuda
from trtfleet.engines.interface import RunTimes

# Long enough to hide the host's bookkeeping, short enough to stop on time.
_CHUNK_MS = 10.0
_MAX_CHUNK_RUNS = 200
# Beside such a run the host's share is nothing, and one that is queued in vain costs much.
_SLOW_RUN_MS = 250.0


def wall_clock_times(run: Callable[[], object]) -> RunTimes:
    """Times of `run`, which returns when its work is done."""
    pause_s = None
    while True:
        times_ms: list[float] = []
        deadline = time.perf_counter() + _CHUNK_MS / 1000
        end = 0.0
        while end < deadline:
            start = time.perf_counter()
            run()
            end = time.perf_counter()
            times_ms.append((end - start) * 1000)
        if pause_s:
            _spin(pause_s)
        pause_s = yield times_ms


def event_times(cuda: Cuda, enqueue: Callable[[], object]) -> RunTimes:
    """Device times of what `enqueue` puts on the stream, each between its own pair of events.

    One chunk of runs is queued while another is read, so the GPU never waits for the host unasked.
    """

    def new_chunk(runs: int) -> list[tuple[Any, Any]]:
        return [(cuda.new_event(), cuda.new_event()) for _ in range(runs)]

    def launch(chunk: list[tuple[Any, Any]]) -> None:
        for start, end in chunk:
            cuda.record(start)
            enqueue()
            cuda.record(end)

    def read(chunk: list[tuple[Any, Any]]) -> list[float]:
        cuda.wait_for(chunk[-1][1])
        return [cuda.elapsed_ms(start, end) for start, end in chunk]

    def run_alone(runs: int) -> list[float]:
        launch(chunk := new_chunk(runs))
        return read(chunk)

    while (alone := run_alone(1))[0] >= _SLOW_RUN_MS:
        yield alone
    alone += run_alone(2)
    runs = max(1, min(_MAX_CHUNK_RUNS, round(_CHUNK_MS / max(min(alone), 1e-3))))
    yield alone  # Every run uses energy, so none is kept back.
    running, queued = new_chunk(runs), new_chunk(runs)
    launch(running)
    try:
        while True:
            launch(queued)
            pause_s = yield read(running)
            running, queued = queued, running
            if pause_s:
                cuda.wait_for(running[-1][1])
                _spin(pause_s)
    finally:
        cuda.synchronize()


def _spin(duration_s: float) -> None:
    """A sleep may overshoot by more than a whole run."""
    until_s = time.perf_counter() + duration_s
    while time.perf_counter() < until_s:
        pass
