"""The arithmetic of quantizing and pruning weights."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from trtfleet.graphs.graph import Graph, attribute, is_op
from trtfleet.quantize.layers import MatrixLayer
from trtfleet.records.samples import Array

LARGEST_CODE = {"int8": 127.0, "int8_weights": 127.0, "int4_weights": 7.0, "fp8": 448.0}
CODE_TYPES: dict[str, Any] = {
    "int8": np.int8,
    "int8_weights": np.int8,
    "int4_weights": ml_dtypes.int4,
    "fp8": ml_dtypes.float8_e4m3fn,
}
# The smallest normal FP16 number. Below it a scale loses digits, and soon its reciprocal overflows.
MIN_FP16_SCALE = 2.0**-14
_MIN_FP32_SCALE = 2.0**-40


def _round_balanced(steps: Array) -> Array:
    """To nearest, but each kernel's closest calls go the other way until its errors cancel.

    Neighbouring pixels are alike, so the sum of a kernel's errors is most of what its output feels
    (Guo et al., SQuant, 2022).
    """
    if math.prod(steps.shape[2:]) == 1:
        return np.asarray(np.rint(steps))
    codes = np.rint(steps).reshape(*steps.shape[:2], -1)
    errors = codes - steps.reshape(codes.shape)
    excess = np.rint(errors.sum(axis=2, keepdims=True))
    ranks = np.argsort(np.argsort(-errors * np.sign(excess), axis=2), axis=2)
    return np.asarray(codes - np.sign(excess) * (ranks < np.abs(excess))).reshape(steps.shape)


_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "balanced": _round_balanced,
    "nearest": np.rint,
    "learned": np.rint,  # Such weights are on their grid already.
    "floor": np.floor,
    "ceiling": np.ceil,
    "truncate": np.trunc,
}


def usable_scale(scale: Array | float, fp16: bool = False) -> Array:
    """Above zero, as TensorRT demands, and exact in the type that it will be stored in."""
    if not fp16:
        return np.asarray(np.maximum(scale, _MIN_FP32_SCALE), np.float32)
    bounded = np.clip(scale, MIN_FP16_SCALE, float(np.finfo(np.float16).max))
    return np.asarray(bounded, np.float16).astype(np.float32)


@dataclass(frozen=True)
class Grid:
    """The values that a weight may take, in the terms of ONNX's DequantizeLinear."""

    precision: str
    scale: Array  # A scalar, one for each slice along `axis`, or one for each block along it.
    axis: int
    block_size: int | None = None

    def encode(self, weight: Array, rounding: str = "nearest") -> Array:
        """The quantized values, still as float32."""
        steps, largest = weight / self._spread(weight.ndim), LARGEST_CODE[self.precision]
        if self.precision == "fp8":
            return np.clip(steps, -largest, largest).astype(CODE_TYPES["fp8"]).astype(np.float32)
        return np.asarray(np.clip(_ROUNDINGS[rounding](steps), -largest - 1, largest))

    def neighbours(self, weight: Array) -> tuple[Array, Array]:
        """The whole codes below and above. A weight that sets a scale has but one, and stays."""
        steps, largest = weight / self._spread(weight.ndim), LARGEST_CODE[self.precision]
        lower, upper = np.floor(steps + 1e-3), np.ceil(steps - 1e-3)
        return np.clip(lower, -largest, largest), np.clip(upper, -largest, largest)

    def decode(self, codes: Array) -> Array:
        return np.asarray(codes * self._spread(codes.ndim), np.float32)

    def _spread(self, rank: int) -> Array:
        if self.block_size:
            return np.repeat(self.scale, self.block_size, self.axis)
        return self.scale.reshape([-1 if axis == self.axis else 1 for axis in range(rank)])


def channel_scales(weight: Array, out_axis: int, precision: str) -> Array:
    others = tuple(axis for axis in range(weight.ndim) if axis != out_axis)
    return usable_scale(np.abs(weight).max(axis=others) / LARGEST_CODE[precision])


def block_scales(weight: Array, in_axis: int, block_size: int) -> Array:
    """INT4 scales of a matrix, one for each run of `block_size` weights along `in_axis`."""
    rows = np.moveaxis(weight, in_axis, 0)
    peaks = np.abs(rows).reshape(-1, block_size, rows.shape[1]).max(axis=1)
    return usable_scale(np.moveaxis(peaks, 0, in_axis) / LARGEST_CODE["int4_weights"])


def mean_output_error(layer: MatrixLayer, weight_error: Array, input_means: Array) -> Array:
    """How far an error in the weights moves each output channel's mean, padding aside."""
    summed = weight_error.reshape(*weight_error.shape[:2], -1).sum(axis=2, dtype=np.float64)
    grouped = summed.reshape(layer.groups, -1, summed.shape[1])
    means = input_means.reshape(layer.groups, -1)
    shift = np.einsum("goi,gi->go" if layer.in_axis else "gio,gi->go", grouped, means).ravel()
    if is_op(layer.node, "ConvTranspose"):  # Each output meets only some of the kernel's taps.
        shift /= math.prod(attribute(layer.node, "strides", [1]))
    return np.asarray(shift * attribute(layer.node, "alpha", 1.0), np.float32)


def prune_two_of_four(graph: Graph, layer: MatrixLayer) -> bool:
    """Zero the two smallest of every four consecutive input channels. False if it has no fours."""
    if not layer.has_weights or is_op(layer.node, "ConvTranspose"):
        return False
    weight = np.moveaxis(graph.weights[layer.node.input[1]], layer.in_axis, -1)
    if weight.shape[-1] % 4:
        return False
    fours = weight.reshape(-1, 4).copy()
    smallest = np.argsort(np.abs(fours), axis=1, kind="stable")[:, :2]
    np.put_along_axis(fours, smallest, 0, axis=1)
    graph.set_weight(layer.node, 1, np.moveaxis(fours.reshape(weight.shape), -1, layer.in_axis))
    return True


def shift_bias(graph: Graph, layer: MatrixLayer, shift: Array) -> bool:
    """Add to each of a layer's output channels. False where that would take a new node."""
    node, index = layer.node, 2
    if is_op(node, "MatMul"):  # Its bias is the Add that follows.
        follower = graph.sole_consumer(node.output[0])
        if follower is None or not is_op(follower, "Add"):
            return False
        node, index = follower, int(follower.input[0] == node.output[0])
    bias, beta = graph.constant(node, index), attribute(node, "beta", 1.0)
    if not beta or (bias is None and any(node.input[index:])):
        return False
    graph.set_weight(node, index, (0 if bias is None else bias) + shift / np.float32(beta))
    return True
