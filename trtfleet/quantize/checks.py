"""Refusing, before any build, what no trial could use."""

from __future__ import annotations

import logging
import math
from collections.abc import Collection, Iterable, Sequence

import numpy as np
from onnx import NodeProto, TensorProto

from trtfleet.graphs.bodies import all_bodies
from trtfleet.graphs.graph import INTEGER_OPS, QDQ_OPS, Graph, all_nodes, attribute, is_op
from trtfleet.graphs.simplifying import fold_constants
from trtfleet.quantize.equalization import equalize, find_streams
from trtfleet.quantize.layers import QUANTIZED, WITH_ACTIVATIONS, can_take, find_layers
from trtfleet.quantize.passes import after_passes
from trtfleet.quantize.plan import Plan, read_plan, weights_hash
from trtfleet.quantize.reconstruction import apply_fits
from trtfleet.quantize.rules import check_rules, matches, nearest_names
from trtfleet.quantize.smoothing import linear_readers, smooth
from trtfleet.quantize.starting import starting_graph
from trtfleet.quantize.weights import channel_scales, prune_two_of_four
from trtfleet.records.capabilities import capabilities
from trtfleet.records.errors import InputError
from trtfleet.records.quantization import QuantizationSettings
from trtfleet.records.workload import GRAPH_FILE, Workload

logger = logging.getLogger(__name__)

_INTEGER_PREFIXES = (*INTEGER_OPS, "DynamicQuantize", "MatMulNBits", "QGemm", "QLinear")
_REMEDY = (
    "Give trtfleet the float model, or quantize it again as symmetric INT8 Q/DQ with float biases."
)


def check(
    workloads: Sequence[Workload], settings: QuantizationSettings, backends: Collection[str]
) -> None:
    """Raise `InputError` for a bad rule, pass or plan, or for a graph that TensorRT cannot take."""
    plan = read_plan(settings.plan) if settings.plan else None
    for_tensorrt = any(capabilities(backend).needs_symmetric_qdq for backend in backends)
    nodes: list[NodeProto] = []
    simplified_nodes: list[NodeProto] = []
    for workload in {workload.graph: workload for workload in workloads}.values():
        source = after_passes(workload, settings.passes, settings)
        graph = Graph.load(source / GRAPH_FILE)
        nodes += all_nodes(graph.copy().nodes) if settings.rules else []
        if for_tensorrt and (reason := why_tensorrt_refuses(graph)):
            raise InputError(f"{workload.name}: {reason}. {_REMEDY}")
        if workload.fixed_precision or not (plan or settings.rules):
            continue
        graph = starting_graph(source, settings, None)[0]
        simplified_nodes += all_nodes(graph.nodes)
        graph = starting_graph(source, settings, plan)[0] if plan else graph
        if isinstance(plan, Plan):
            fit_graph_to_plan(graph, plan, workload, settings)
        elif plan and graph.data_tensors().isdisjoint(plan):
            raise InputError(
                f"{settings.plan} names no tensor of {workload.name}. Use the ONNX file that the "
                "cache was made from."
            )
    check_rules(settings.rules, [*nodes, *simplified_nodes])
    for index, rule in enumerate(settings.rules):
        if not any(matches(rule, node) for node in simplified_nodes):
            raise InputError(
                f"quantization.rules[{index}] matches only nodes that are folded into a neighbour, "
                "or that are in a model that arrived quantized. Name the neighbour, or remove it."
            )


def warn_of_other_weights(workload: Workload, settings: QuantizationSettings) -> None:
    """Say so if the user's plan was made for another set of weights."""
    plan = read_plan(settings.plan) if settings.plan and not workload.fixed_precision else None
    if isinstance(plan, Plan) and _is_for_other_weights(plan, workload, settings):
        logger.warning(
            "The weights of %s differ from those that %s was made for, so its scales and FP32 "
            "layers may be wrong. Quantize again with data, or check the accuracy.",
            *(workload.name, settings.plan),
        )


def _is_for_other_weights(plan: Plan, workload: Workload, settings: QuantizationSettings) -> bool:
    if plan.weights_hash:
        return plan.weights_hash != weights_hash(workload.graph)
    graph = starting_graph(after_passes(workload, settings.passes, settings), settings, plan)[0]
    fit_graph_to_plan(graph, plan, workload, settings)
    # A plan that does not name its weights still has the scales that followed from them.
    for name, layer in find_layers(graph).items():
        entry = plan.layers.get(name)
        if entry and entry.weight_scale and layer.has_weights and entry.precision in QUANTIZED:
            weight = graph.weights[layer.node.input[1]]
            scales = channel_scales(weight, layer.out_axis, entry.precision)
            if np.ptp(entry.weight_scale) == 0:
                scales = scales.max()
            if not np.allclose(scales, entry.weight_scale, rtol=1e-3, atol=0):
                return True
    return False


def why_tensorrt_refuses(graph: Graph) -> str | None:
    """What is wrong with the quantization that a graph arrived with, if anything."""
    for node in all_nodes(graph.nodes):
        if node.op_type.startswith(_INTEGER_PREFIXES):
            return f"TensorRT has no {node.op_type} operator (node {node.name})"
    if not any(node.op_type in QDQ_OPS for node in graph.nodes):
        return None
    fold_constants(graph)
    types, data = graph.types(), graph.data_tensors()
    for node in graph.nodes:
        if node.op_type not in QDQ_OPS:
            continue
        scale, zero = graph.constant(node, 1), graph.constant(node, 2)
        codes = types.get(node.output[0] if node.op_type == "QuantizeLinear" else node.input[0])
        if zero is not None and zero.astype(np.float32).any():
            return f"{node.name} is asymmetric, and TensorRT takes only a zero point of 0"
        if codes and codes.element in (TensorProto.UINT8, TensorProto.UINT4, TensorProto.INT32):
            kind = TensorProto.DataType.Name(codes.element)
            return f"{node.name} works on {kind}, which TensorRT does not quantize to"
        if scale is not None and not (scale.astype(np.float32) > 0).all():
            return f"{node.name} has a scale that is not above zero"
        is_activation = is_op(node, "QuantizeLinear") and node.input[0] in data
        is_per_channel = scale is not None and scale.size > 1 and not attribute(node, "block_size")
        if is_activation and is_per_channel:
            return f"{node.name} scales an activation by channel, and TensorRT allows one scale"
    return None


def fit_graph_to_plan(
    graph: Graph, plan: Plan, workload: Workload, settings: QuantizationSettings
) -> None:
    """Change a simplified graph's weights as the user's plan says, checking the plan on the way."""

    def refuse(key: str, problem: str) -> InputError:
        return InputError(
            f"{settings.plan} does not fit {workload.name}: {key} {problem}. Correct the plan."
        )

    def require(key: str, names: Iterable[str], known: Collection[str]) -> None:
        for name in names:
            if name not in known:
                near = nearest_names(name, list(known)) or "none"
                raise refuse(key, f"names {name!r}, which the graph lacks. The nearest are {near}")

    layers = find_layers(graph)
    inner = {name: it for body in all_bodies(graph) for name, it in find_layers(body).items()}
    require("layers", plan.layers, layers | inner)
    require("sparse_layers", plan.sparse_layers, layers)
    with graph.linked():
        for name in plan.sparse_layers:
            if not prune_two_of_four(graph, layers[name]):
                raise refuse("sparse_layers", f"names {name!r}, whose weights have no 2:4 form")
    streams = find_streams(graph, layers)
    require("equalization", plan.equalization, streams)
    for name, factors in plan.equalization.items():
        if len(factors) != (width := streams[name].width):
            raise refuse(
                f"equalization[{name!r}]", f"has {len(factors)} factors for {width} channels"
            )
    equalize(graph, streams, plan.equalization)
    readers = linear_readers(layers.values())
    require("smoothing", plan.smoothing, readers)
    for name, factors in plan.smoothing.items():
        width = readers[name][0].input_width
        if len(factors) != width:
            raise refuse(f"smoothing[{name!r}]", f"has {len(factors)} factors for {width} channels")
    smooth(graph, layers.values(), plan.smoothing)

    node_names = {node.name for node in all_nodes(graph.nodes)}
    require("fp32_nodes", plan.fp32_nodes, node_names)
    require("float_nodes", plan.float_nodes, node_names)
    require("tensors", plan.tensors, graph.data_tensors())
    float_types = {"fp32": ["fp32"], "tf32": ["fp32"], "fp16": ["fp16"], "bf16": ["bf16"]}
    if plan.float_type not in float_types.get(plan.precision, ["fp16", "fp32"]):
        raise refuse("float_type", f"cannot be {plan.float_type} in a plan for {plan.precision}")
    allowed = {"fp32", plan.float_type, plan.precision}
    allowed.update(["int8_weights"] if plan.precision == "int4_weights" else [])
    for name, tensor in plan.tensors.items():
        if tensor.precision not in allowed:
            raise refuse(f"tensors[{name!r}]", f"must be one of {', '.join(sorted(allowed))}")
        if tensor.precision in WITH_ACTIVATIONS and tensor.scale is None:
            raise refuse(f"tensors[{name!r}]", "has no scale")
    for name, entry in plan.layers.items():
        key, layer = f"layers[{name!r}]", layers.get(name) or inner[name]
        if entry.precision not in allowed:
            raise refuse(key, f"must be one of {', '.join(sorted(allowed))}")
        if entry.precision in QUANTIZED and not can_take(layer, entry.precision):
            raise refuse(key, f"cannot run in {entry.precision}")
        for activation in layer.activations if entry.precision in WITH_ACTIVATIONS else []:
            if activation not in plan.tensors:
                raise refuse(key, f"reads {activation!r}, which has no entry under tensors")
        if not layer.has_weights:
            continue
        outputs, inputs = layer.weight_shape[layer.out_axis], layer.input_width
        if isinstance(entry.weight_scale, list) and len(entry.weight_scale) != outputs:
            raise refuse(key, f"has {len(entry.weight_scale)} weight scales for {outputs} channels")
        if entry.input_mean is not None and len(entry.input_mean) != inputs:
            raise refuse(key, f"has {len(entry.input_mean)} input means for {inputs} channels")
        if entry.bias_shift is not None and len(entry.bias_shift) != layer.output_width:
            raise refuse(key, f"needs a bias_shift of {layer.output_width} values")
        if entry.rounded_up and len(entry.round_ups()) // 8 != -(
            -math.prod(layer.weight_shape) // 8
        ):
            raise refuse(key, "has a rounded_up for another number of weights")
    apply_fits(graph, plan)
