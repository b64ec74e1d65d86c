"""Fitting each layer's rounding and bias to FP32's outputs, behind the layers already quantized."""

from __future__ import annotations

import base64
import logging
import math
from collections.abc import Mapping, Sequence

import numpy as np

from trtfleet.graphs.graph import Graph, attribute, is_op
from trtfleet.graphs.opsets import convert_opset
from trtfleet.quantize.calibration import Samples
from trtfleet.quantize.layers import MatrixLayer
from trtfleet.quantize.learned_rounding import round_up
from trtfleet.quantize.plan import LayerPlan, Plan
from trtfleet.quantize.qdq import (
    MIN_OPSETS,
    QdqWriter,
    planned_placement,
    quantized_layers,
    weight_grid,
)
from trtfleet.quantize.stepping import Stepper
from trtfleet.quantize.weights import mean_output_error, shift_bias
from trtfleet.records.samples import Array

logger = logging.getLogger(__name__)
_BATCH_SIZE = 8
_ROWS = 8192  # Of each layer's input, from which its rounding is learned.
_BIAS_STEPS = 3


def reconstruct(graph: Graph, plan: Plan, samples: Samples, fits_biases: bool) -> Plan:
    """The plan with its layers' `rounded_up` and `bias_shift`. The graph is not changed."""
    logger.info("Fitting %s's layers on %d samples", samples.workload.name, len(samples.rows))
    exact_graph = graph.copy()
    convert_opset(
        exact_graph, max(graph.opset, MIN_OPSETS["fp8" if plan.precision == "fp8" else "int8"])
    )
    graph = exact_graph.copy()
    layers = {n: layer for n, layer in quantized_layers(graph, plan).items() if layer.has_weights}
    sources = {name: layer.node.input[0] for name, layer in layers.items()}
    reads = planned_placement(graph, plan).reads
    with graph.linked():
        results = _results(graph, layers, reads) if fits_biases else {}
    writer = QdqWriter(graph, plan, set(), has_casts=False, for_cpu=False)
    for node in list(graph.nodes):
        for tensor in reads.get(node.name, ()):
            writer.quantize_input(node, tensor)
    graph.cleanup()

    batches = list(samples.batches(_BATCH_SIZE))
    exact, rounded = Stepper(exact_graph, batches), Stepper(graph, batches)
    entries = dict(plan.layers)
    with graph.linked():
        for node in graph.nodes:
            if layer := layers.get(node.name):
                entry = entries[node.name]
                if plan.weight_rounding == "learned" and not is_op(node, "ConvTranspose"):
                    inputs = rounded.values_of(node.input[0]), exact.values_of(sources[node.name])
                    entry = entries[node.name] = _with_rounding(graph, layer, entry, *inputs)
                _round_weights(graph, layer, entry, plan.weight_rounding)
            if node.output[0] in results:
                layer, is_rectified = results[node.output[0]]
                found, wanted = (it.values_of(node.output[0]) for it in (rounded, exact))
                shift = _bias_shift(found, wanted, -1 if layer.is_linear else 1, is_rectified)
                listed = [float(f"{value:.4g}") for value in shift]
                entries[layer.name] = entries[layer.name].model_copy(update={"bias_shift": listed})
    return plan.model_copy(update={"layers": entries})


def apply_fits(graph: Graph, plan: Plan) -> None:
    """Put what `reconstruct` found into the weights, where any later rounding leaves it."""
    with graph.linked():
        for name, layer in quantized_layers(graph, plan).items():
            entry = plan.layers[name]
            if entry.rounded_up:
                _round_weights(graph, layer, entry, plan.weight_rounding)
            if entry.bias_shift:
                shift_bias(graph, layer, np.array(entry.bias_shift, np.float32))


def _round_weights(graph: Graph, layer: MatrixLayer, entry: LayerPlan, rounding: str) -> None:
    weight, grid = graph.weights[layer.node.input[1]], weight_grid(graph, layer, entry)
    if entry.rounded_up:
        is_up = entry.round_ups()[: weight.size].reshape(weight.shape)
        lower, upper = grid.neighbours(weight)
        rounded = grid.decode(np.where(is_up, upper, lower))
    else:
        rounded = grid.decode(grid.encode(weight, rounding))
        if entry.input_mean is not None:
            error = mean_output_error(layer, rounded - weight, np.array(entry.input_mean))
            shift_bias(graph, layer, -error)
    graph.set_weight(layer.node, 1, rounded)


def _with_rounding(
    graph: Graph, layer: MatrixLayer, entry: LayerPlan, found: list[Array], wanted: list[Array]
) -> LayerPlan:
    if not any(batch.size for batch in found) or not _are_comparable(found, wanted):
        return entry
    weight, grid = graph.weights[layer.node.input[1]], weight_grid(graph, layer, entry)
    steps, inputs = grid.decode(np.ones_like(weight)), _rows(layer, found)
    codes = np.array([layer.as_matrices(it) for it in grid.neighbours(weight)])
    drift = _rows(layer, wanted) - inputs
    is_up = round_up(layer.as_matrices(weight), layer.as_matrices(steps), codes, inputs, drift)
    bits = base64.b64encode(np.packbits(layer.from_matrices(is_up)).tobytes()).decode()
    return entry.model_copy(update={"rounded_up": bits, "input_mean": None})


def _are_comparable(found: Sequence[Array], wanted: Sequence[Array]) -> bool:
    """A quantized detector may find another number of boxes."""
    return [it.shape for it in found] == [it.shape for it in wanted]


def _results(
    graph: Graph, layers: Mapping[str, MatrixLayer], reads: Mapping[str, list[str]]
) -> dict[str, tuple[MatrixLayer, bool]]:
    """Where each layer's bias shows, before any activation, and whether that is a ReLU."""
    sole, results = graph.sole_consumers(), {}
    for layer in layers.values():
        tensor = layer.node.output[0]
        if not shift_bias(graph, layer, np.zeros(layer.output_width, np.float32)):
            continue
        if is_op(layer.node, "MatMul"):
            tensor = sole[tensor].output[0]
        add = sole.get(tensor)
        if add is not None and is_op(add, "Add") and is_op(sole.get(add.output[0]), "Relu"):
            if tensor in reads.get(add.name, ()):  # The other side's bias mends the sum.
                continue
            tensor = add.output[0]
        results[tensor] = layer, is_op(sole.get(tensor), "Relu")
    return results


def _bias_shift(found: list[Array], wanted: list[Array], axis: int, is_rectified: bool) -> Array:
    """The shift that brings `found` nearest to `wanted`, which is also added to it.

    A plain mean does harm in two ways. What a ReLU discards has large, harmless errors, so only
    values that pass it count. A few clipped tokens or pixels would outweigh all others, so the
    distances at each place are summed, not their squares.
    """
    shift = np.zeros(found[0].shape[axis], np.float32)
    if not _are_comparable(found, wanted):
        return shift
    pairs = [[np.moveaxis(it, axis, -1) for it in pair] for pair in zip(found, wanted, strict=True)]
    others = tuple(range(found[0].ndim - 1))
    for _ in range(_BIAS_STEPS):
        errors, weights = np.zeros_like(shift), np.zeros_like(shift)
        for values, exact in pairs:
            counted = values > 0 if is_rectified else np.isfinite(values)
            error = np.where(counted, (np.maximum(exact, 0) if is_rectified else exact) - values, 0)
            distances = np.linalg.norm(error, axis=-1, keepdims=True)
            weight = 1 / (distances + distances.sum() / max(10 * distances.size, 1) + 1e-20)
            errors += (weight * error).sum(axis=others)
            weights += (weight * counted).sum(axis=others)
        step = errors / np.maximum(weights, 1e-20)
        for values, _ in pairs:
            values += step
        shift += step
    return shift


def _rows(layer: MatrixLayer, batches: Sequence[Array]) -> Array:
    """By group, what the layer multiplies at some places of its output: always the same places."""
    random = np.random.default_rng(0)
    rows = []
    for values in batches:
        windows = values[..., None] if layer.is_linear else _windows(layer, values)
        places = windows.shape[: -2 if layer.is_linear else 1 - len(layer.weight_shape)]
        total = math.prod(places)
        chosen = np.sort(random.choice(total, min(total, -(-_ROWS // len(batches))), replace=False))
        if total:
            taken = windows[np.unravel_index(chosen, places)]
            rows.append(taken.reshape(len(chosen), layer.groups, -1))
    return np.concatenate(rows).transpose(1, 0, 2)


def _windows(layer: MatrixLayer, values: Array) -> Array:
    """A view by sample, place in the output, channel and place in the kernel."""
    node, kernel = layer.node, np.array(layer.weight_shape[2:])
    rank = len(kernel)
    strides, dilations = (
        np.array(attribute(node, key, [1] * rank)) for key in ("strides", "dilations")
    )
    span, sizes = (kernel - 1) * dilations + 1, np.array(values.shape[2:])
    pads = np.reshape(attribute(node, "pads", [0] * 2 * rank), (2, rank))
    if (mode := attribute(node, "auto_pad", b"")).startswith(b"SAME"):
        total = np.maximum((-(-sizes // strides) - 1) * strides + span - sizes, 0)
        pads = np.array([total // 2, total - total // 2])[:: 1 if mode == b"SAME_UPPER" else -1]
    padded = np.pad(values, [(0, 0), (0, 0), *pads.T]) if pads.any() else values
    windows = np.lib.stride_tricks.sliding_window_view(padded, span, (*range(2, 2 + rank),))
    steps = [slice(None, None, step) for step in (1, 1, *strides, *dilations)]
    return np.moveaxis(windows[tuple(steps)], 1, 1 + rank)
