"""A dynamic batcher in front of one GPU, event by event. numba compiles it on first use."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import cast

import numpy as np
from numba import njit

from trtfleet.records.samples import Array

# On an H100, a batch that starts this share of its work behind another catches up with it.
_CATCH_UP_SHARE = 0.25
# Batches that lose this share of their time to one another are fully in step.
_IN_STEP_LOSS = 0.25


def simulate(
    arrivals_ms: Array,
    starts: Array,
    batch_ms: Array,
    spreads: Array,
    noise: Array,
    delay_ms: float,
) -> Array:
    """Each request's time from its arrival to its answer.

    Queue q has the sorted `arrivals_ms[starts[q] : starts[q + 1]]`. A free instance takes what
    waits in its queue once that fills a batch, or is older than `delay_ms`. Among r like it, a
    batch of n requests takes `batch_ms[q, n - 1, r - 1]`, times `exp(spreads[n - 1] * noise)`. The
    queues have as many instances between them as r can be.

    A GPU takes a kernel from each stream in turn, and an engine has about as many kernels at any
    size. So batches that slow one another advance in step, at the mean of their paces, and
    those of one queue that start close together also end together.
    """
    # Made here, since each numpy call in the loop's function would add to its compilation.
    slots, request_ms = batch_ms.shape[2], np.empty_like(arrivals_ms)
    (firsts, sizes), (work, paces_ms) = np.zeros((2, slots), int), np.zeros((2, slots))
    state = starts[:-1].copy(), firsts, sizes, work, paces_ms
    _run(arrivals_ms, starts, batch_ms, spreads, noise, float(delay_ms), request_ms, state)
    return request_ms


def _compiled(function: Callable[..., None]) -> Callable[..., None]:
    compile = functools.partial(njit, function, nogil=True, error_model="numpy")
    try:
        return cast(Callable[..., None], compile(cache=True))
    except RuntimeError:  # No folder can hold the cache, as in a read-only container.
        return cast(Callable[..., None], compile())


@_compiled
def _run(
    arrivals_ms: Array,
    starts: Array,
    batch_ms: Array,
    spreads: Array,
    noise: Array,
    delay_ms: float,
    request_ms: Array,
    state: tuple[Array, Array, Array, Array, Array],
) -> None:
    # Each queue's next request. Each instance's batch, the share of it left to do, and its pace.
    heads, firsts, sizes, work, paces_ms = state
    largest, instances = batch_ms.shape[1], len(work) // len(heads)
    now_ms, running, batches = 0.0, 0, 0
    while now_ms < math.inf:
        next_ms = math.inf
        for slot in range(len(work)):
            queue = slot // instances
            first, stop = heads[queue], starts[queue + 1]
            if sizes[slot] == 0 and first < stop:
                is_full = first + largest <= stop
                full_ms = arrivals_ms[first + largest - 1] if is_full else math.inf
                ready_ms = min(arrivals_ms[first] + delay_ms, full_ms)
                if ready_ms > now_ms:
                    next_ms = min(next_ms, ready_ms)
                    continue
                end = first
                while end < stop and end < first + largest and arrivals_ms[end] <= now_ms:
                    end += 1
                heads[queue], firsts[slot], sizes[slot] = end, first, end - first
                work[slot] = math.exp(spreads[end - first - 1] * noise[batches])
                running, batches = running + 1, batches + 1
                own_ms = batch_ms[queue, sizes[slot] - 1]
                reach = min(_CATCH_UP_SHARE, 1 - own_ms[0] / own_ms[running - 1])
                for other in range(queue * instances, (queue + 1) * instances):
                    if sizes[other] > 0 and abs(work[other] - work[slot]) < reach:
                        work[other] = work[slot] = (work[other] + work[slot]) / 2
        alone_ms, shared_ms = 0.0, 0.0
        for slot in range(len(work)):
            if sizes[slot] > 0:
                own_ms = batch_ms[slot // instances, sizes[slot] - 1]
                alone_ms, shared_ms = alone_ms + own_ms[0], shared_ms + own_ms[running - 1]
                paces_ms[slot] = own_ms[running - 1]
        in_step = min(max(1 - alone_ms / shared_ms, 0.0) / _IN_STEP_LOSS, 1.0)
        for slot in range(len(work)):
            if sizes[slot] > 0:
                paces_ms[slot] += in_step * (shared_ms / running - paces_ms[slot])
                next_ms = min(next_ms, now_ms + work[slot] * paces_ms[slot])
        for slot in range(len(work)):
            if sizes[slot] > 0:
                if now_ms + work[slot] * paces_ms[slot] > next_ms:
                    work[slot] -= (next_ms - now_ms) / paces_ms[slot]
                    continue
                for request in range(firsts[slot], firsts[slot] + sizes[slot]):
                    request_ms[request] = next_ms - arrivals_ms[request]
                sizes[slot], running = 0, running - 1
        now_ms = next_ms
