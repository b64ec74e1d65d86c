"""SmoothQuant and AWQ: dividing a linear layer's input channels, and multiplying its weights back.

SmoothQuant (Xiao et al., 2023) moves outliers from activations into weights. AWQ (Lin et al., 2024)
enlarges the weights that meet large activations, so that rounding harms them less.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from trtfleet.graphs.graph import Graph, is_op
from trtfleet.quantize.layers import MatrixLayer, int4_block_size
from trtfleet.quantize.statistics import Statistics
from trtfleet.quantize.weights import Grid, block_scales
from trtfleet.records.samples import Array

_AWQ_EXPONENTS = np.linspace(0, 1, 11)
_AWQ_COLUMNS = 256  # Of each matrix: enough to rank the exponents.
_MAX_FACTOR = 64.0  # Keeps both sides well inside FP16, whatever a dead channel's statistics say.


def linear_readers(layers: Iterable[MatrixLayer]) -> dict[str, list[MatrixLayer]]:
    """Linear layers by the tensor that they read: query, key and value share their factors."""
    readers = defaultdict(list)
    for layer in layers:
        if layer.is_linear:
            readers[layer.node.input[0]].append(layer)
    return readers


def smoothquant_factors(
    graph: Graph, layers: Iterable[MatrixLayer], statistics: Statistics, alpha: float
) -> dict[str, Array]:
    factors = {}
    for tensor, readers in linear_readers(layers).items():
        weight_peaks = np.max(
            [np.abs(_rows(graph, layer)).max(axis=1) for layer in readers], axis=0
        )
        input_peaks = statistics.channel_peaks[readers[0].name][0]
        factors[tensor] = _centred(
            _lifted(input_peaks) ** alpha / _lifted(weight_peaks) ** (1 - alpha)
        )
    return factors


def awq_factors(
    graph: Graph, layers: Iterable[MatrixLayer], statistics: Statistics, largest_block: int
) -> dict[str, Array]:
    """For each input, the power of its channels' magnitudes that leaves the least output error."""
    factors = {}
    for tensor, readers in linear_readers(layers).items():
        energy = statistics.channel_squares[readers[0].name]
        block_size = int4_block_size(readers[0], largest_block)
        if block_size is None:
            continue
        matrices = [_rows(graph, layer) for layer in readers]
        weight = np.hstack([rows[:, :: -(-rows.shape[1] // _AWQ_COLUMNS)] for rows in matrices])
        candidates = [_centred(_lifted(np.sqrt(energy)) ** power) for power in _AWQ_EXPONENTS]
        errors = []
        for candidate in candidates:
            scaled = weight * candidate[:, None]
            grid = Grid("int4_weights", block_scales(scaled, 0, block_size), 0, block_size)
            error = grid.decode(grid.encode(scaled)) / candidate[:, None] - weight
            errors.append(energy @ np.square(error).sum(axis=1))
        if best := int(np.argmin(errors)):
            factors[tensor] = candidates[best]
    return factors


def smooth(
    graph: Graph, layers: Iterable[MatrixLayer], factors: Mapping[str, Sequence[float] | Array]
) -> None:
    """Apply each tensor's factors. In exact arithmetic the graph's outputs do not change."""
    with graph.linked():
        _apply_factors(graph, layers, factors)
    graph.cleanup()


def _apply_factors(
    graph: Graph, layers: Iterable[MatrixLayer], factors: Mapping[str, Sequence[float] | Array]
) -> None:
    producers, consumers = graph.producers(), graph.consumers()
    outputs = graph.output_names
    all_readers = linear_readers(layers)
    for tensor, listed in factors.items():
        factor, readers = np.asarray(listed, np.float32), all_readers[tensor]
        for layer in readers:
            scaled = _rows(graph, layer) * factor[:, None]
            graph.set_weight(layer.node, 1, np.moveaxis(scaled, 0, layer.in_axis))
        source = producers.get(tensor)
        is_private = len(consumers[tensor]) == len(readers) and tensor not in outputs
        if (
            source is not None
            and is_private
            and is_op(source, "LayerNormalization")
            and all(name in graph.weights for name in source.input[1:])
        ):
            for index in range(1, len(source.input)):
                graph.set_weight(source, index, graph.weights[source.input[index]] / factor)
        else:
            reciprocal = graph.add_weight(f"{tensor}_smoothing", 1 / factor)
            smoothed = graph.add_node("Mul", [tensor, reciprocal], f"{tensor}_smoothed")
            for layer in readers:
                layer.node.input[0] = smoothed


def _rows(graph: Graph, layer: MatrixLayer) -> Array:
    """The weights with one row for each input channel."""
    return np.moveaxis(graph.weights[layer.node.input[1]], layer.in_axis, 0)


def _lifted(magnitudes: Array) -> Array:
    return np.asarray(np.maximum(magnitudes, max(magnitudes.max() * 1e-5, 1e-20)), np.float64)


def _centred(factor: Array) -> Array:
    return np.asarray(np.clip(factor / np.median(factor), 1 / _MAX_FACTOR, _MAX_FACTOR), np.float32)
