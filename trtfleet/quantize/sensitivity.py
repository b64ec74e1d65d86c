"""How much each layer's quantization harms the outputs, and which layers to spare."""

from __future__ import annotations

import copy
import functools
import itertools
import logging
import math
import statistics
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, helper

from trtfleet.graphs import offloading
from trtfleet.graphs.graph import Graph
from trtfleet.graphs.opsets import convert_opset
from trtfleet.graphs.session import Session
from trtfleet.quantize.calibration import CHECKED_SAMPLES, Samples, saved, session_in
from trtfleet.quantize.layers import MatrixLayer
from trtfleet.quantize.plan import Plan
from trtfleet.quantize.qdq import QdqWriter, planned_placement, quantized_layers, weight_grid
from trtfleet.quantize.weights import mean_output_error
from trtfleet.records.errors import TrialError
from trtfleet.records.offloads import DistancesRun, read_run
from trtfleet.records.samples import Array

logger = logging.getLogger(__name__)
_BATCH_SIZE = 8
# Between two devices: a value near the middle of two codes may take either.
_FLIPPED_SHARE = 0.05
_ROUNDING = 2e-5  # Of the outputs themselves.


def measure_sensitivity(graph: Graph, plan: Plan, samples: Samples) -> dict[str, float]:
    """For each quantized layer, the relative distance from FP32's outputs with it alone quantized.

    Attention's two products are measured together, and a convolution with its residual input.
    """
    graph = graph.copy()
    convert_opset(graph, max(graph.opset, 19 if plan.precision == "fp8" else 13))
    layers = quantized_layers(graph, plan)
    units = {n: layer.attention[0].name if layer.attention else n for n, layer in layers.items()}
    numbers = {unit: number for number, unit in enumerate(dict.fromkeys(units.values()))}
    placement = planned_placement(graph, plan)
    units.update(placement.fused_into)
    # One session serves every layer: an extra input says which If takes its quantized branch.
    selector = graph.new_name("quantized_layer")
    graph.inputs.append(helper.make_tensor_value_info(selector, TensorProto.INT64, []))
    for node in [node for node in graph.nodes if node.name in units]:
        number = graph.add_weight("layer_number", np.array(numbers[units[node.name]], np.int64))
        is_chosen = graph.add_node("Equal", [selector, number], "is_chosen")
        reads = placement.reads.get(node.name, [])
        branches = {
            "then_branch": _quantized_copy(graph, plan, node, layers.get(node.name), reads),
            "else_branch": [_renamed_copy(graph, node)],
        }
        bodies: dict[str, Any] = {key: _body(nodes) for key, nodes in branches.items()}
        node.CopyFrom(helper.make_node("If", [is_chosen], list(node.output), node.name, **bodies))
    graph.cleanup()

    logger.info(
        "Measuring the sensitivity of %d layers on %d samples", len(numbers), len(samples.rows)
    )
    with saved(graph) as folder:
        session = functools.cache(lambda: session_in(folder, keep_quantizers=True))
        run = DistancesRun(tuple(sorted(samples.rows)), selector, tuple(numbers.values()))
        totals = _from_gpu(folder, samples, run, session)
        totals = _distances(session(), samples, run) if totals is None else totals
    errors, energy = totals[:-1], totals[-1]
    if not energy.any():
        raise TrialError("unsupported", "Sensitivity needs an output that is not always zero.")
    distances = np.sqrt((errors[:, energy > 0] / energy[energy > 0]).mean(axis=1))
    return {name: float(distances[numbers[units[name]]]) for name in layers}


def _distances(session: Session, samples: Samples, run: DistancesRun) -> Array:
    totals = []
    for inputs in replace(samples, rows=run.rows).batches(_BATCH_SIZE):
        exact = session.run({**inputs, run.selector: np.array(-1, np.int64)})
        found = (session.run({**inputs, run.selector: np.array(n, np.int64)}) for n in run.choices)
        zeros = {name: np.zeros_like(values) for name, values in exact.items()}
        others = itertools.chain(found, [zeros])
        totals.append([[_squared_distance(exact[n], it[n]) for n in exact] for it in others])
    return np.asarray(np.sum(totals, axis=0))


def _from_gpu(
    folder: Path, samples: Samples, run: DistancesRun, session: Callable[[], Session]
) -> Array | None:
    """As `_distances`, where a GPU pays and agrees with the CPU."""
    workload = samples.workload
    cpu_s = offloading.cpu_time_s(workload.features, len(run.rows) * (len(run.choices) + 1))
    if not offloading.gpu_pays(workload.features, cpu_s):
        return None
    first_middle_last = {run.choices[at] for at in (0, len(run.choices) // 2, -1)}
    checked = replace(
        run, rows=run.rows[:CHECKED_SAMPLES], choices=tuple(sorted(first_middle_last))
    )

    def difference(expected: Array, results: Path) -> str | None:
        found, ours = np.sqrt(next(read_run(results, 0))), np.sqrt(expected)
        if (np.abs(found - ours) <= _FLIPPED_SHARE * ours + _ROUNDING * ours[-1]).all():
            return None
        return f"layers move the outputs by {found[:-1].sum():.3g}, not {ours[:-1].sum():.3g}"

    with offloading.offloaded(
        f"{workload.name}: the sensitivity of its layers",
        samples.offload(folder, [checked, run], cpu_s),
        lambda: _distances(session(), samples, checked),
        difference,
    ) as found:
        return np.asarray(next(read_run(found.folder, 1))) if found else None


def _squared_distance(exact: Array, other: Array) -> float:
    if exact.shape != other.shape:  # Such as a detector that now finds another number of boxes.
        other = np.zeros_like(exact)
    usable = np.isfinite(exact) & np.isfinite(other)
    return float(np.square(exact[usable].astype(np.float64) - other[usable]).sum())


def _renamed_copy(graph: Graph, node: NodeProto) -> NodeProto:
    twin = copy.deepcopy(node)
    twin.name = twin.output[0] = graph.new_name(f"{node.name}_branch")
    return twin


def _body(nodes: list[NodeProto]) -> GraphProto:
    result = helper.make_tensor_value_info(nodes[-1].output[0], TensorProto.FLOAT, None)
    return helper.make_graph(nodes, result.name, [], [result])


def _quantized_copy(
    graph: Graph, plan: Plan, node: NodeProto, layer: MatrixLayer | None, reads: list[str]
) -> list[NodeProto]:
    first, twin = len(graph.nodes), _renamed_copy(graph, node)
    writer = QdqWriter(graph, plan, set(), has_casts=False, for_cpu=False)
    for tensor in reads:
        writer.quantize_input(twin, tensor)
    graph.nodes.append(twin)
    if layer is not None and layer.has_weights:
        entry, weight = plan.layers[layer.name], graph.weights[node.input[1]]
        grid = weight_grid(graph, layer, entry)
        snapped = grid.decode(grid.encode(weight, plan.weight_rounding))
        twin.input[1] = graph.add_weight("snapped", snapped)
        if entry.input_mean is not None:
            shift = mean_output_error(layer, snapped - weight, np.array(entry.input_mean))
            shift_name = graph.add_weight("shift", shift.reshape(-1, *[1] * (weight.ndim - 2)))
            graph.add_node("Sub", [twin.output[0], shift_name], "corrected")
    nodes = graph.nodes[first:]
    del graph.nodes[first:]
    return nodes


def layers_to_keep_float(
    sensitivity: Mapping[str, float], share: float, times_ms: Mapping[str, float] | None
) -> list[str]:
    """The `share` of layers that remove the most error for the time that they would add.

    Independent errors add as squares, and what a layer loses in float grows with its time.
    """
    known = {name: time for name in sensitivity if (time := (times_ms or {}).get(name, 0)) > 0}
    typical = statistics.median(known.values()) if known else 1.0
    ranked = sorted(sensitivity, key=lambda n: -(sensitivity[n] ** 2) / known.get(n, typical))
    return ranked[: math.ceil(share * len(ranked) - 1e-9)]
