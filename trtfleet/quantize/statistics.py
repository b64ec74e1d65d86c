"""The one streaming pass over the calibration samples, and its cache."""

from __future__ import annotations

import fcntl
import functools
import io
import json
import logging
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from trtfleet.graphs import offloading
from trtfleet.graphs.graph import RESHAPING_OPS, Graph, is_op
from trtfleet.graphs.session import Session, same_values
from trtfleet.quantize.calibration import CHECKED_SAMPLES, Samples, saved, session_in
from trtfleet.quantize.calibrators import Histogram, clipping_range, count_magnitudes
from trtfleet.quantize.layers import MatrixLayer
from trtfleet.records.errors import InputError
from trtfleet.records.files import cache_root, hash_json, write_atomically
from trtfleet.records.offloads import BINS, Channels, StatisticsRun, read_run
from trtfleet.records.samples import Array

logger = logging.getLogger(__name__)
CACHE_VERSION = 6  # Raise it when the same inputs would give other statistics or another graph.
_BATCH_BYTES = 32 << 20
_GROUP_BYTES = 32 << 10  # Of the mean tensor: with less, a visit costs more than its values do.
_MAX_BATCH_SIZE = 32
_ROUNDING = 1e-3  # Between two devices, in FP32. A histogram's bin is up to eight times as wide.
_NOISE = 1e-6  # What is left where values cancel.
_CHANNEL_FIELDS = tuple(f"channel_{it}" for it in ("means", "peaks", "squares", "lengths"))


@dataclass
class Statistics:
    """What the FP32 graph's tensors held. Its size does not depend on the number of samples."""

    peaks: dict[str, float] = field(default_factory=dict)  # Largest finite magnitude, by tensor.
    shapes: dict[str, list[int]] = field(default_factory=dict)  # The last that was not empty.
    histograms: dict[str, Histogram] = field(default_factory=dict)
    # Of each input channel, by layer.
    channel_means: dict[str, Array] = field(default_factory=dict)
    channel_peaks: dict[str, Array] = field(default_factory=dict)  # Of the two highest samples.
    channel_squares: dict[str, Array] = field(default_factory=dict)
    channel_lengths: dict[str, Array] = field(default_factory=dict)  # Values seen in each.

    def range_of(self, tensor: str, calibrator: str, percentile: float) -> float:
        counts = self.histograms[tensor].counts()
        return clipping_range(counts, self.peaks[tensor], calibrator, percentile)


def collect(
    graph: Graph,
    samples: Samples,
    layers: Collection[MatrixLayer],
    quantizable: Collection[str],
    batch_size: int | None = None,
) -> Statistics:
    """Ranges of all tensors, histograms of the `quantizable` ones, and channels of `layers`."""
    floats = graph.float_tensors().difference(graph.weights).union(quantizable)
    borrowed = {a: b for a, b in _borrowed_peaks(graph).items() if a not in quantizable}
    watched = sorted(floats.difference(borrowed))
    weighted = [layer for layer in layers if layer.has_weights]
    logger.info("Calibrating %s on %d samples", samples.workload.name, len(samples.rows))
    with saved(graph, watched) as folder:
        session = functools.cache(lambda: session_in(folder))

        def on_cpu(part: Samples, size: int | None) -> Statistics:
            return _gather(session(), part, watched, quantizable, weighted, size)

        channels = {it.name: Channels(it.node.input[0], it.is_linear) for it in weighted}
        run = StatisticsRun((), frozenset(watched), frozenset(quantizable), channels)
        statistics = _from_gpu(folder, samples, run, batch_size, on_cpu)
        statistics = statistics or on_cpu(samples, batch_size)
    for sums in (statistics.channel_means, statistics.channel_squares):
        for name in sums:
            sums[name] = sums[name] / max(statistics.channel_lengths[name], 1)
            if not np.isfinite(sums[name]).all():
                raise InputError(
                    f"{samples.workload.name}: the calibration samples bring NaN or infinity to "
                    f"node {name}. Check the data and its preprocessing."
                )
    for name, lender in borrowed.items():
        while lender in borrowed:
            lender = borrowed[lender]
        if name in floats and lender in statistics.peaks:
            statistics.peaks[name] = statistics.peaks[lender]
    return statistics


def _gather(
    session: Session,
    samples: Samples,
    watched: Sequence[str],
    quantizable: Collection[str],
    layers: Sequence[MatrixLayer],
    batch_size: int | None,
) -> Statistics:
    """With sums in place of the channels' means."""
    statistics = Statistics()
    for runs in _grouped_runs(session, samples, batch_size or _batch_size(session, samples)):
        for name in watched:
            _add_tensor(statistics, name, [run[name] for run in runs], name in quantizable)
        for layer in layers:
            _add_channels(statistics, layer, [run[layer.node.input[0]] for run in runs])
    return statistics


def _batch_size(session: Session, samples: Samples) -> int:
    sample_bytes = _size_bytes(session.run(next(samples.batches(1))))
    return min(max(_BATCH_BYTES // max(sample_bytes, 1), 1), _MAX_BATCH_SIZE)


def _grouped_runs(
    session: Session, samples: Samples, batch_size: int
) -> Iterator[list[dict[str, Array]]]:
    """The tensors of a few batches at a time, which last until the next are asked for.

    A deeper graph has more tensors and smaller batches, so a visit to each tensor after each batch
    would be quadratic. Larger batches would change the last digits of ONNX Runtime's results.
    """
    runs, held_bytes, held_samples = [], 0, 0
    for inputs in samples.batches(batch_size):
        runs.append({**inputs, **session.run(inputs)})
        held_bytes, held_samples = held_bytes + _size_bytes(runs[-1]), held_samples + batch_size
        if held_bytes >= _GROUP_BYTES * len(runs[-1]) or held_samples >= _MAX_BATCH_SIZE:
            yield runs
            runs.clear()
            held_bytes = held_samples = 0
    if runs:
        yield runs


def _size_bytes(tensors: Mapping[str, Array]) -> int:
    return sum(np.asarray(values).nbytes for values in tensors.values())


def _from_gpu(
    folder: Path,
    samples: Samples,
    run: StatisticsRun,
    batch_size: int | None,
    on_cpu: Callable[[Samples, int], Statistics],
) -> Statistics | None:
    """As `_gather`, where a GPU pays and agrees with the CPU."""
    workload, checked = samples.workload, samples.first(CHECKED_SAMPLES)
    cpu_s = offloading.cpu_time_s(workload.features, len(samples.rows), reduces=True)
    if not offloading.gpu_pays(workload.features, cpu_s):
        return None
    runs = [replace(run, rows=tuple(sorted(it.rows))) for it in (checked, samples)]

    def difference(expected: Statistics, results: Path) -> str | None:
        found, whole = (_read(results, number) for number in (0, 1))
        if not all(np.isfinite(it).all() for it in whole.channel_squares.values()):
            return "it meets NaN or infinity"  # Only the CPU may say that the data is at fault.
        return _difference(found, expected)

    offload = samples.offload(folder, runs, cpu_s, batch_size)
    with offloading.offloaded(
        f"{workload.name}: the calibration",
        offload,
        lambda: on_cpu(checked, offload.batch_size),
        difference,
    ) as found:
        return _read(found.folder, 1) if found else None


def _read(results: Path, run: int) -> Statistics:
    fields = next(read_run(results, run))
    histograms = {name: Histogram.of_counts(it) for name, it in fields["histograms"].items()}
    return Statistics(**{**fields, "histograms": histograms})


def _difference(found: Statistics, expected: Statistics) -> str | None:
    """In what two devices' statistics of the same samples differ by more than rounding."""
    if found.shapes != expected.shapes or found.peaks.keys() != expected.peaks.keys():
        return "the tensors have other shapes"
    for name, peak in expected.peaks.items():
        if not math.isclose(found.peaks[name], peak, rel_tol=_ROUNDING, abs_tol=_NOISE):
            return f"the peak of {name} is {found.peaks[name]:.6g}, not {peak:.6g}"
    noise_bin = count_magnitudes(np.array([_NOISE], np.float32)).argmax()
    is_noise = np.arange(BINS - 1, 0, -1) <= noise_bin
    for name, histogram in expected.histograms.items():
        # Rounding moves a value to the next bin at most, though many equal values may move at once.
        ours, theirs = (np.cumsum(it.counts()[::-1]) for it in (histogram, found.histograms[name]))
        excess = np.maximum(ours[:-1] - theirs[1:], theirs[:-1] - ours[1:])
        if ours[-1] != theirs[-1] or excess[~is_noise].max() > 1 + _ROUNDING * ours[-1]:
            return f"the histogram of {name} differs"
    for name, length in expected.channel_lengths.items():
        # Sums may cancel, so their unit is the most that they could be.
        most = math.sqrt(length * expected.channel_squares[name].max())
        means_gap = np.abs(found.channel_means[name] - expected.channel_means[name]).max()
        if not (
            found.channel_lengths[name] == length
            and means_gap <= _ROUNDING * most + _NOISE
            and same_values(found.channel_squares[name], expected.channel_squares[name], _ROUNDING)
            and same_values(found.channel_peaks[name], expected.channel_peaks[name], _ROUNDING)
        ):
            return f"the input channels of {name} differ"
    return None


def _borrowed_peaks(graph: Graph) -> dict[str, str]:
    """Tensors that need no watching, which would cost a copy or a fusion, and whose peak to use."""
    sole = graph.sole_consumers()
    borrowed = {
        node.output[0]: node.input[0] for node in graph.nodes if is_op(node, *RESHAPING_OPS)
    }
    # What a ReLU discards may overflow harmlessly.
    borrowed.update({name: node.output[0] for name, node in sole.items() if is_op(node, "Relu")})
    return borrowed


def _joined(parts: Sequence[Array], axis: int | None = 0) -> Array:
    return parts[0] if len(parts) == 1 else np.concatenate(parts, axis)


def _add_tensor(
    statistics: Statistics, name: str, batches: Sequence[Array], with_histogram: bool
) -> None:
    values = _joined(batches, axis=None)
    peak = max(values.max(initial=0), -values.min(initial=0))
    if not np.isfinite(peak):
        peak = np.abs(values[np.isfinite(values)]).max(initial=0)
    statistics.peaks[name] = max(statistics.peaks.get(name, 0.0), float(peak))
    if with_histogram:
        for batch in batches:
            if batch.size or name not in statistics.shapes:
                statistics.shapes[name] = list(batch.shape)
        statistics.histograms.setdefault(name, Histogram()).add(values)


def _add_channels(statistics: Statistics, layer: MatrixLayer, batches: Sequence[Array]) -> None:
    name = layer.name
    if layer.is_linear:
        table = _joined([it.reshape(-1, it.shape[-1]) for it in batches])
        sums, squares, peaks = table, np.square(table), np.abs(table)
    else:
        sums, squares, peaks = map(_joined, zip(*map(_reduce_planes, batches), strict=True))
    for totals, added in (
        (statistics.channel_means, sums.sum(axis=0, dtype=np.float64)),
        (statistics.channel_squares, squares.sum(axis=0, dtype=np.float64)),
        (statistics.channel_lengths, np.array(sum(it.size for it in batches) // layer.input_width)),
    ):
        totals[name] = totals.get(name, 0) + added
    earlier = statistics.channel_peaks.get(name, np.zeros((2, layer.input_width), np.float32))
    peaks = np.vstack([earlier, peaks])
    highest = peaks.max(axis=0)
    is_highest = peaks == highest
    second = np.where(is_highest, 0, peaks).max(axis=0)
    is_tied = np.count_nonzero(is_highest, axis=0) > 1
    statistics.channel_peaks[name] = np.array([highest, np.where(is_tied, highest, second)])


def _reduce_planes(values: Array) -> tuple[Array, Array, Array]:
    """Sums, sums of squares and peaks, by sample and channel."""
    planes = values.reshape(*values.shape[:2], math.prod(values.shape[2:]))
    peaks = np.maximum(planes.max(axis=2, initial=0), -planes.min(axis=2, initial=0))
    return planes.sum(axis=2), np.einsum("nci,nci->nc", planes, planes), peaks


def cached_statistics(
    key: object, fresh_since: float | None, make: Callable[[], Statistics]
) -> Statistics:
    """The statistics for the JSON value `key`. A damaged or stale entry is made again."""
    path = cache_root() / "statistics" / f"{hash_json([CACHE_VERSION, key])[:32]}.npz"
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Trials that start together share one pass.
        try:
            if fresh_since is None or path.stat().st_mtime >= fresh_since:
                with np.load(path) as stored:
                    return _unpack(stored)
        except Exception:  # A damaged archive can raise anything.
            pass
        statistics = make()
        write_atomically(path, _pack(statistics))
        return statistics


def _pack(statistics: Statistics) -> bytes:
    index: dict[str, object] = {"peaks": statistics.peaks, "shapes": statistics.shapes}
    index["offsets"] = {name: it.offset for name, it in statistics.histograms.items()}
    arrays = [it.held for it in statistics.histograms.values()]
    for kind in _CHANNEL_FIELDS:
        index[kind] = list(getattr(statistics, kind))
        arrays += getattr(statistics, kind).values()
    buffer = io.BytesIO()
    np.savez(buffer, *arrays, index=json.dumps(index))
    return buffer.getvalue()


def _unpack(stored: Mapping[str, Array]) -> Statistics:
    index = json.loads(stored["index"].item())
    arrays = (stored[f"arr_{number}"] for number in range(len(stored)))
    histograms = {name: Histogram(next(arrays), it) for name, it in index["offsets"].items()}
    tables = {kind: {name: next(arrays) for name in index[kind]} for kind in _CHANNEL_FIELDS}
    return Statistics(index["peaks"], index["shapes"], histograms, **tables)
