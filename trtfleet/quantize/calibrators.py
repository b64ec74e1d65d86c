"""A streaming histogram of magnitudes, and the four calibrators that read it."""

from __future__ import annotations

import sys

import numpy as np

from trtfleet.records.offloads import BINS
from trtfleet.records.samples import Array

_EDGES = (np.arange(BINS + 1, dtype=np.uint32) << 16).view(np.float32).astype(np.float64)
_EDGES[-1] = np.finfo(np.float32).max
_HIGH_HALF = int(sys.byteorder == "little")
_CHUNK = 1 << 18  # Keeps bincount's temporary copy in the processor's cache.
_LEVELS = 127
_ENTROPY_BINS = 2048


def count_magnitudes(values: Array) -> Array:
    """The counts of a float32 array's finite magnitudes. Counts of several arrays add up."""
    high = np.ascontiguousarray(values).reshape(-1).view(np.uint16)[_HIGH_HALF::2]
    counts = np.zeros(BINS, np.int64)
    for start in range(0, len(high), _CHUNK):
        found = np.bincount(high[start : start + _CHUNK] & 0x7FFF)[:BINS]
        counts[: len(found)] += found
    return counts


def clipping_range(counts: Array, peak: float, calibrator: str, percentile: float) -> float:
    """The magnitude that the largest quantized value stands for. `peak` is the largest seen."""
    if calibrator == "max" or not counts[1:].any():
        return peak
    if calibrator == "percentile":
        chosen = _percentile(counts, percentile)
    elif calibrator == "mse":
        chosen = _least_squared_error(counts, peak)
    else:
        chosen = _least_divergence(counts, peak)
    return min(chosen, peak)


def _percentile(counts: Array, percentile: float) -> float:
    # Zeros are exact at any scale. Counting them would clip a sparse tensor to nothing.
    total = np.cumsum(counts[1:])
    return float(_EDGES[np.searchsorted(total, total[-1] * (percentile / 100)) + 2])


def _least_squared_error(counts: Array, peak: float) -> float:
    used = np.flatnonzero(counts[1:]) + 1
    centres = np.minimum((_EDGES[used] + _EDGES[used + 1]) / 2, peak)
    ranges = peak * np.geomspace(1 / 256, 1, 257)
    step = ranges / _LEVELS
    moments = counts[used] * centres ** np.arange(3)[:, None]
    below = np.pad(moments.cumsum(1), [(0, 0), (1, 0)])
    above = np.pad(moments[:, ::-1].cumsum(1)[:, ::-1], [(0, 0), (0, 1)])
    # A value below half a step becomes zero; any other is off by a uniform part of a step.
    zeroed = below[:, np.searchsorted(centres, step / 2)]
    count, total, squares = above[:, np.searchsorted(centres, ranges, "right")]
    rounding = zeroed[2] + (below[0, -1] - zeroed[0] - count) * step**2 / 12
    clipping = squares - 2 * ranges * total + ranges**2 * count
    return float(ranges[np.argmin(rounding + clipping)])


def _least_divergence(counts: Array, peak: float) -> float:
    """Minimize the KL divergence between the clipped distribution and its 128-level version."""
    last = np.flatnonzero(counts)[-1]
    edges = np.minimum(_EDGES[1 : last + 2], peak * (1 + 1e-6))
    below = np.concatenate([[0], np.cumsum(counts[1 : last + 1])])
    even = np.diff(np.interp(np.linspace(0, edges[-1], _ENTROPY_BINS + 1), edges, below))
    even[0] = even[1]  # The spike at zero survives any scale, and would swamp the rest.
    best, best_width = np.inf, _ENTROPY_BINS
    for width in range(_LEVELS + 1, _ENTROPY_BINS + 1, 8):
        kept, clipped = even[:width], even[:width].copy()
        clipped[-1] += even[width:].sum()
        level, used = np.arange(width) * (_LEVELS + 1) // width, clipped > 0
        spread = np.bincount(level, kept) / np.maximum(np.bincount(level, used), 1)
        quantized = spread[level][used]
        if not used.any() or not quantized.all():
            continue
        # Both are shares of all values, so that clipping nearly everything cannot look exact.
        divergence = np.sum(clipped[used] * np.log(clipped[used] / quantized))
        divergence -= clipped.sum() - quantized.sum()
        if divergence <= best:
            best, best_width = divergence, width
    return peak * best_width / _ENTROPY_BINS
