"""A streaming histogram of magnitudes, and the four calibrators that read it."""

from __future__ import annotations

import sys
from dataclasses import dataclass, field

import numpy as np

from trtfleet.records.offloads import BINS
from trtfleet.records.samples import Array

_EDGES = (np.arange(BINS + 1, dtype=np.uint32) << 16).view(np.float32).astype(np.float64)
_EDGES[-1] = np.finfo(np.float32).max
_HIGH_HALF = int(sys.byteorder == "little")
_CHUNK = 1 << 18  # Keeps the temporary copies in the processor's cache.
_LEVELS = 127
_ENTROPY_BINS = 2048


@dataclass
class Histogram:
    """Counts of float32 magnitudes. Only the run of bins in use is held: about a tenth of all."""

    # The zeros' bin, which lies far below the others, then the bins from `offset + 1` on.
    held: Array = field(default_factory=lambda: np.zeros(1, np.int64))
    offset: int = 0

    @classmethod
    def of_counts(cls, counts: Array) -> Histogram:
        used = np.flatnonzero(counts[1:])
        start, stop = (int(used[0]), int(used[-1]) + 1) if used.size else (0, 0)
        return cls(np.concatenate([counts[:1], counts[1 + start : 1 + stop]]), start)

    def add(self, values: Array) -> None:
        high = np.ascontiguousarray(values).reshape(-1).view(np.uint16)[_HIGH_HALF::2]
        for start in range(0, len(high), _CHUNK):
            bins = high[start : start + _CHUNK] & 0x7FFF
            if last := int(bins.max()):
                self._cover(int((bins - 1).min()), last)  # Zeros wrap around, out of the way.
            found = np.bincount(bins.clip(self.offset, 0x7FFF) - self.offset)
            self.held[: len(found)] += found

    def _cover(self, offset: int, last: int) -> None:
        if len(self.held) == 1:
            self.offset = offset
        before = max(self.offset - offset, 0)
        after = max(last + 1 - self.offset - len(self.held), 0)
        if before or after:
            held = np.zeros(before + len(self.held) + after, np.int64)
            held[0], held[before + 1 : len(held) - after] = self.held[0], self.held[1:]
            self.held, self.offset = held, self.offset - before

    def counts(self) -> Array:
        """Of every finite bin."""
        counts = np.zeros(1 << 15, np.int64)
        counts[0] = self.held[0]
        counts[self.offset + 1 : self.offset + len(self.held)] = self.held[1:]
        return counts[:BINS]


def count_magnitudes(values: Array) -> Array:
    """The counts of a float32 array's finite magnitudes. Counts of several arrays add up."""
    histogram = Histogram()
    histogram.add(values)
    return histogram.counts()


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
