"""Equalization: evening out a tensor's channels, so that its one scale suits them all.

A ReLU, a pooling or a residual add gives the same result whether a channel is divided before it or
after. So the layers that write a channel can divide it and those that read it multiply it back,
which adds no node (Nagel et al., 2019). A whole residual stream shares one set of factors.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from onnx import NodeProto

from trtfleet.graphs.graph import Graph, is_op
from trtfleet.quantize.layers import MatrixLayer
from trtfleet.quantize.statistics import Statistics
from trtfleet.records.samples import Array

_ELEMENTWISE_OPS = ("Add", "Identity", "LeakyRelu", "Relu", "Sub")
_POOLS = ("AveragePool", "GlobalAveragePool", "GlobalMaxPool", "MaxPool")
_EXPONENTS = (0.25, 0.5, 0.75, 1.0)
_FLOORS = (0.0, 0.25, 0.5, 0.75, 0.9)
_MAX_RATIO = 256.0  # Between two factors, which keeps both sides well inside FP16.
# A peak has neighbours that are nearly as high, and their errors do not cancel as rounding's do.
_CLIPPED_VALUES = 32
_LEAST_GAIN = 0.3  # Of the noise: a smaller one is within the estimate's own error.


@dataclass
class Stream:
    """Tensors that have the same channels, with all that writes and reads them."""

    width: int = 0
    # A node, the index of one of its constants, and that constant's axis of channels.
    written_by: list[tuple[NodeProto, int, int]] = field(default_factory=list)
    readers: list[MatrixLayer] = field(default_factory=list)


def find_streams(graph: Graph, layers: Mapping[str, MatrixLayer]) -> dict[str, Stream]:
    """Those whose channels can be rescaled, each by the first of its tensors that a layer reads."""
    finder = _Finder(graph, layers)
    starts = [layer.node.input[0] for layer in layers.values() if layer.has_weights]
    streams = {start: finder.stream_of(start) for start in dict.fromkeys(starts)}
    return {start: stream for start, stream in streams.items() if stream}


class _Finder:
    def __init__(self, graph: Graph, layers: Mapping[str, MatrixLayer]) -> None:
        self._graph, self._producers, self._consumers = graph, graph.producers(), graph.consumers()
        self._layers = {name: layer for name, layer in layers.items() if layer.has_weights}
        self._seen: set[str] = set()

    def stream_of(self, start: str) -> Stream | None:
        if start in self._seen:
            return None
        tensors, inner, writers, readers = [start], {}, {}, {}
        is_closed, weights, listed = True, self._graph.weights, {start}
        for tensor in tensors:
            source = self._producers.get(tensor)
            is_closed &= source is not None and tensor not in self._graph.output_names
            for node in filter(None, [source, *self._consumers[tensor]]):
                if self._passes_channels(node):
                    inner[node.name] = node
                    # Only a constant that is added is rescaled, not one behind a ReLU or a pool.
                    is_closed &= is_op(node, "Add", "Sub") or node.input[0] not in weights
                    sides = [*node.input[: 2 if is_op(node, "Add", "Sub") else 1], node.output[0]]
                    tensors += [
                        n for n in dict.fromkeys(sides) if n not in listed and n not in weights
                    ]
                    listed.update(sides)
                elif node is source:
                    writers[node.name] = node
                elif node.name in self._layers and list(node.input).count(tensor) == 1:
                    readers[node.name] = self._layers[node.name]
                    is_closed &= node.input[0] == tensor
                else:
                    is_closed &= is_op(node, "Shape")
        self._seen.update(tensors)
        if not is_closed:
            return None
        return self._checked([*writers.values()], [*inner.values()], [*readers.values()])

    def _passes_channels(self, node: NodeProto) -> bool:
        if is_op(node, "Flatten", "Reshape", "Squeeze"):  # Between the last pooling and the head.
            after = [self._layers.get(reader.name) for reader in self._consumers[node.output[0]]]
            is_pooled = is_op(self._producers.get(node.input[0]), "GlobalAveragePool")
            return is_pooled and all(layer and layer.is_linear for layer in after)
        return is_op(node, *_ELEMENTWISE_OPS, *_POOLS) and len(node.output) == 1

    def _checked(
        self, writers: list[NodeProto], inner: list[NodeProto], readers: list[MatrixLayer]
    ) -> Stream | None:
        """The stream, if all of its nodes agree on which axis holds the channels, and how many."""
        stream = Stream(readers[0].input_width, readers=readers)
        flattened = {
            node.output[0] for node in inner if not is_op(node, *_ELEMENTWISE_OPS, *_POOLS)
        }
        # The rank of a convolution's weights is that of its data; a linear layer's is 2.
        ranks = {len(it.weight_shape) for it in readers if it.node.input[0] not in flattened}
        for node in writers:
            layer = self._layers.get(node.name)
            if layer and not (is_op(node, "ConvTranspose") and layer.groups > 1):
                ranks.add(len(layer.weight_shape))
                stream.written_by.append((node, 1, layer.out_axis))
                stream.written_by += [(node, 2, -1)] * any(node.input[2:])
            elif is_op(node, "BatchNormalization") and len(node.output) == 1:
                stream.written_by += [(node, 1, 0), (node, 2, 0)]
            else:
                return None
        biases = [
            (node, index, -1)
            for node in inner
            for index, name in enumerate(node.input)
            if is_op(node, "Add", "Sub") and name in self._graph.weights
        ]
        stream.written_by += biases
        on_second_axis = any(is_op(n, "BatchNormalization", *_POOLS) for n in (*writers, *inner))
        if len(ranks) > 1 or (on_second_axis if ranks == {2} else biases):
            return None
        for node, index, axis in stream.written_by:
            values = self._graph.constant(node, index)
            if values is None or not values.ndim or values.shape[axis] != stream.width:
                return None
        return stream if all(it.input_width == stream.width for it in readers) else None


def equalize(
    graph: Graph, streams: Mapping[str, Stream], factors: Mapping[str, Sequence[float] | Array]
) -> None:
    """Divide each stream's channels by its factors. The graph's outputs do not change."""
    with graph.linked():
        for start, listed in factors.items():
            factor = np.asarray(listed, np.float32)
            for node, index, axis in streams[start].written_by:
                values = np.moveaxis(graph.weights[node.input[index]], axis, -1)
                graph.set_weight(node, index, np.moveaxis(values / factor, -1, axis))
            for layer in streams[start].readers:
                matrices = layer.as_matrices(graph.weights[layer.node.input[1]])
                taps = matrices.shape[2] * layer.groups // len(factor)
                spread = np.repeat(factor, taps).reshape(layer.groups, 1, -1)
                graph.set_weight(layer.node, 1, layer.from_matrices(matrices * spread))
    graph.cleanup()


def choose_factors(graph: Graph, stream: Stream, statistics: Statistics) -> Array | None:
    """The factors with the least expected noise in the readers' outputs; None if none helps.

    What the activations gain the weights lose, and a channel that is enlarged may be clipped on
    samples to come. So each candidate is judged as if each channel's highest sample were unseen.
    """
    readers = [_Reader(graph, it, statistics) for it in stream.readers]
    if not (readers := [it for it in readers if it.signal > 0]):
        return None
    highest, second = np.max([it.peaks / it.peaks.max() for it in readers], axis=0)

    def noise(shape: tuple[float, float]) -> float:
        factors = _factors(second, *shape)
        return sum(it.noise(factors) for it in readers)

    best = min(itertools.product(_EXPONENTS, _FLOORS), key=noise)
    return _factors(highest, *best) if noise(best) < (1 - _LEAST_GAIN) * noise((0, 0)) else None


def _factors(peaks: Array, exponent: float, floor: float) -> Array:
    """A power of the channels' peaks, of which the lowest share `floor` count as equal."""
    raised = np.maximum(peaks, max(np.quantile(peaks, floor), peaks.max() / _MAX_RATIO, 1e-30))
    return np.asarray((raised / np.median(raised)) ** exponent, np.float32)


class _Reader:
    """What rounding adds to one layer's output, as a share of that output's energy."""

    def __init__(self, graph: Graph, layer: MatrixLayer, statistics: Statistics) -> None:
        matrices = layer.as_matrices(graph.weights[layer.node.input[1]])
        kernels = matrices.reshape(*matrices.shape[:2], layer.input_width // layer.groups, -1)
        self._taps = kernels.shape[3]
        self._largest = np.abs(kernels).max(axis=3)  # By group, output and input.
        self._energy = np.square(kernels, dtype=np.float64).sum(axis=(1, 3)).ravel()
        self._squares = statistics.channel_squares[layer.name]
        self.peaks = statistics.channel_peaks[layer.name]
        self.signal = float(self._energy @ self._squares)
        self._length = float(statistics.channel_lengths[layer.name])

    def noise(self, factor: Array) -> float:
        groups = len(self._largest)
        ranges = (self.peaks[1] / factor).max() * factor
        clipping = np.maximum(self.peaks[0] - ranges, 0) ** 2 * _CLIPPED_VALUES / self._length
        # A channel that is finer than its step is lost, and no more.
        of_inputs = self._energy @ (np.minimum((ranges / 127) ** 2 / 12, self._squares) + clipping)
        weight_steps = (self._largest * factor.reshape(groups, 1, -1)).max(axis=2) / 127
        squares = (self._squares / factor**2).reshape(groups, -1).sum(axis=1)
        of_weights = np.square(weight_steps).sum(axis=1) @ squares * self._taps / 12
        return float(of_inputs + of_weights) / self.signal
