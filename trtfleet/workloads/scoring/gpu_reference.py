"""The reference's outputs from a GPU, where it agrees with the CPU on a few samples."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from trtfleet.graphs import offloading
from trtfleet.graphs.interface import fixed_batch_size
from trtfleet.graphs.session import Session
from trtfleet.records.offloads import Offload, OutputsRun, read_run
from trtfleet.records.samples import Array, Batch, read_batches
from trtfleet.records.tolerances import Tolerances
from trtfleet.records.workload import TensorSpec
from trtfleet.workloads.scoring.distances import RunningStd, sample_errors
from trtfleet.workloads.scoring.evaluation import REFERENCE_GRAPH_FOLDER, Manifest
from trtfleet.workloads.tasks import EvaluationSetup

_CHECKED_SAMPLES = 4
# It leaves an FP32 engine most of its tolerance. DETR's rounding alone is up to a quarter of it.
_LIMIT = 0.4 * Tolerances().fp32
_BySample = dict[str, Array]


@contextmanager
def outputs_from_gpu(
    setup: EvaluationSetup, folder: Path, manifest: Manifest, session: Session
) -> Iterator[offloading.Offloaded | None]:
    """For every sample, as the offload's only run; None where the CPU is to compute them."""
    name, inputs, features = setup.spec.name, tuple(setup.inputs), manifest.features
    cpu_s, fixed = offloading.cpu_time_s(features, manifest.count), fixed_batch_size(inputs)
    # Otherwise the outputs depend on how samples are batched, or cannot be compared.
    is_by_sample = len(manifest.per_sample_outputs) == len(manifest.outputs) and (
        fixed == 1 or all(it.batch_axis is not None for it in inputs)
    )
    may_offload = is_by_sample and not offloading.needs_cpu_reference(name)
    if not (may_offload and offloading.gpu_pays(features, cpu_s)):
        yield None
        return
    rows = np.unique(np.linspace(0, manifest.count - 1, _CHECKED_SAMPLES).astype(int))
    offload = Offload(
        *(folder / REFERENCE_GRAPH_FOLDER, setup.samples, inputs),
        batch_size=fixed or offloading.gpu_batch_size(features),
        pads=bool(fixed),
        runs=(OutputsRun(tuple(range(manifest.count))),),
        timeout_s=offloading.timeout_s(cpu_s),
        most_batch_size=fixed or offloading.MAX_BATCH_SIZE,
    )

    def on_cpu() -> _BySample:
        batches = read_batches(folder, inputs, fixed or 1, pad=True, rows=rows.tolist())
        outputs = (Batch(size, session.run(tensors)) for size, tensors in batches)
        return _picked(manifest, outputs, np.arange(len(rows)))

    def difference(expected: _BySample, results: Path) -> str | None:
        found = _picked(manifest, read_run(results, 0), rows)
        return _difference(manifest.outputs, found, expected)

    with offloading.offloaded(f"{name}: the FP32 reference", offload, on_cpu, difference) as found:
        yield found


def _picked(manifest: Manifest, batches: Iterator[Batch], rows: Array) -> _BySample:
    parts, start = [], 0
    for size, tensors in batches:
        if (here := rows[(rows >= start) & (rows < start + size)] - start).size:
            parts.append({name: it[here] for name, it in manifest.by_sample(tensors).items()})
        start += size
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _difference(outputs: Sequence[TensorSpec], found: _BySample, expected: _BySample) -> str | None:
    for name in (it.name for it in outputs):
        ours, theirs = expected[name], found[name]
        if (theirs.shape, theirs.dtype) != (ours.shape, ours.dtype):
            return f"output {name!r} has another shape or type"
        spread = RunningStd()
        spread.add(ours)
        error = sample_errors(theirs, ours, spread.unit).mean()
        if not error <= (_LIMIT if ours.dtype.kind == "f" else 0):
            return f"output {name!r} has a mean error of {error:.2g}, and the limit is {_LIMIT:g}"
        if (theirs != ours)[~np.isfinite(ours)].any():
            return f"output {name!r} is finite in other places"
    return None
