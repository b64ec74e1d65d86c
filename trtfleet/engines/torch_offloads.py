"""Carrying out an offload. Tensors are reduced where they are made, so little leaves the GPU."""

from __future__ import annotations

import gc
import math
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trtfleet.engines.torch_graph import TorchGraph
from trtfleet.graphs.graph import Graph
from trtfleet.records.errors import TrialError
from trtfleet.records.offloads import (
    BINS,
    DistancesRun,
    Offload,
    OutputsRun,
    StatisticsRun,
    write_run,
)
from trtfleet.records.samples import Array, Batch, read_batches
from trtfleet.records.workload import GRAPH_FILE


def get_ready(device_type: str) -> None:
    """Choose true FP32, and load cuDNN and cuBLAS, which takes seconds."""
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cudnn.benchmark = False  # Timing kernels would cost more than it saves.
    ones = torch.ones(1, 1, 2, 2, device=device_type)
    torch.nn.functional.conv2d(ones @ ones, ones).cpu()


def carry_out(offload: Offload, device_type: str, results: Path) -> None:
    """Write each run's results into the folder `results`."""
    try:
        _write_runs(offload, device_type, results)
    except TrialError as error:  # After any other, the worker is replaced.
        traceback.clear_frames(error.__traceback__)  # They hold tensors, as its context's do.
        error.__context__ = None
        raise
    finally:
        gc.collect()
        torch.cuda.empty_cache()  # PyTorch would keep what it has freed, and the engines need it.


def _write_runs(offload: Offload, device_type: str, results: Path) -> None:
    graph = Graph.load(offload.graph / GRAPH_FILE)
    runner, outputs = TorchGraph(graph, torch.device(device_type)), [o.name for o in graph.outputs]
    free_bytes = torch.cuda.mem_get_info()[0] if device_type == "cuda" else 0
    for number, run in enumerate(offload.runs):
        batches = read_batches(
            *(offload.samples, offload.inputs, offload.batch_size_of(run, free_bytes)),
            pad=offload.pads,
            rows=run.rows,
            read_only=True,
        )
        if isinstance(run, OutputsRun):
            write_run(results, number, _outputs(runner, batches, outputs))
        elif isinstance(run, StatisticsRun):
            write_run(results, number, [_statistics(runner, batches, run)])
        else:
            write_run(results, number, [_distances(runner, batches, outputs, run)])


def _outputs(runner: TorchGraph, batches: Iterable[Batch], names: list[str]) -> Iterator[Batch]:
    for size, inputs in batches:
        outputs = {name: it.cpu().numpy() for name, it in runner.run(inputs, names).items()}
        if any(np.isnan(values).any() for values in outputs.values()):
            # Only the CPU may say that the model is at fault.
            raise TrialError("wrong_output", "an output holds NaN")
        yield Batch(size, outputs)


def _statistics(runner: TorchGraph, batches: Iterable[Batch], run: StatisticsRun) -> dict[str, Any]:
    totals = _Totals(run, runner.device)
    for batch in batches:
        runner.run(batch.tensors, (), totals.add)
    return totals.fields()


class _Totals:
    """What `quantize.statistics` gathers in numpy."""

    def __init__(self, run: StatisticsRun, device: torch.device) -> None:
        self._run, self._inputs, self._device = run, set(run.channels.values()), device
        self._peaks: dict[str, Tensor] = {}
        self._shapes: dict[str, list[int]] = {}
        self._histograms: dict[str, Tensor] = {}
        # These go by `Channels`, which query, key and value share.
        self._sums: dict[object, Tensor] = {}
        self._channel_peaks: dict[object, Tensor] = {}
        self._lengths: dict[object, int] = {}

    def add(self, name: str, values: Tensor) -> None:
        # A tensor that is made of a few integers may be on the host in a short batch alone.
        if name in self._run.watched:
            magnitudes = values.to(self._device).abs().flatten()
            finite = magnitudes.nan_to_num(0, 0)
            peak = finite.amax() if finite.numel() else finite.new_zeros(())
            self._peaks[name] = self._peaks.get(name, peak).maximum(peak)
            if name in self._run.with_histogram:
                self._count(name, magnitudes)
                if values.numel() or name not in self._shapes:
                    self._shapes[name] = list(values.shape)
        for are_last in (True, False):
            if (name, are_last) in self._inputs:
                self._add_channels((name, are_last), values.to(self._device))

    def fields(self) -> dict[str, Any]:
        sums = {key: it.cpu().numpy() for key, it in self._sums.items()}
        peaks = {key: it.cpu().numpy() for key, it in self._channel_peaks.items()}
        layers = self._run.channels.items()
        return {
            "peaks": {name: float(peak) for name, peak in self._peaks.items()},
            "shapes": self._shapes,
            "histograms": {name: it[:BINS].cpu().numpy() for name, it in self._histograms.items()},
            "channel_means": {layer: sums[key][0] for layer, key in layers},
            "channel_squares": {layer: sums[key][1] for layer, key in layers},
            "channel_peaks": {layer: peaks[key] for layer, key in layers},
            "channel_lengths": {layer: np.array(self._lengths[key]) for layer, key in layers},
        }

    def _count(self, name: str, magnitudes: Tensor) -> None:
        if name not in self._histograms:
            self._histograms[name] = magnitudes.new_zeros(1 << 15, dtype=torch.int64)
        bins = (magnitudes.view(torch.int32) >> 16 & 0x7FFF).short()
        # By sorting: `bincount` adds atomically, and half of a ReLU's values fall into one bin.
        used, counts = torch.unique(bins, return_counts=True)
        self._histograms[name].index_add_(0, used.long(), counts)

    def _add_channels(self, key: tuple[str, bool], values: Tensor) -> None:
        if key[1]:
            sums = values.reshape(-1, values.shape[-1])
            squares, peaks = sums.square(), sums.abs()
        else:
            planes = values.reshape(*values.shape[:2], math.prod(values.shape[2:]))
            sums, squares, peaks = planes.sum(2), planes.square().sum(2), planes.abs().amax(2)
        width = sums.shape[1]
        added = torch.stack([it.sum(0, dtype=torch.float64) for it in (sums, squares)])
        self._sums[key] = added + self._sums.get(key, 0)
        self._lengths[key] = self._lengths.get(key, 0) + values.numel() // width
        earlier = self._channel_peaks.get(key, peaks.new_zeros(2, width))
        self._channel_peaks[key] = torch.cat([earlier, peaks]).topk(2, dim=0).values


def _distances(
    runner: TorchGraph, batches: Iterable[Batch], names: list[str], run: DistancesRun
) -> Array:
    totals = np.zeros((len(run.choices) + 1, len(names)))
    for _, inputs in batches:
        exact = runner.run({**inputs, run.selector: np.array(-1)}, names)
        totals[-1] += [_squared_distance(it, torch.zeros_like(it)) for it in exact.values()]
        for row, choice in enumerate(run.choices):
            found = runner.run({**inputs, run.selector: np.array(choice)}, names)
            totals[row] += [_squared_distance(exact[name], found[name]) for name in names]
    return totals


def _squared_distance(exact: Tensor, other: Tensor) -> float:
    """As `quantize.sensitivity` takes it: over the values that are finite in both."""
    other = other if other.shape == exact.shape else torch.zeros_like(exact)
    return float((exact.double() - other.double()).nan_to_num(0, 0, 0).square().sum())
