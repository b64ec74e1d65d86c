"""Writing a plan's Q/DQ nodes and types into a graph, in the form that one target needs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import NodeProto

from trtfleet.graphs.bodies import all_bodies, edit_bodies
from trtfleet.graphs.graph import RESHAPING_OPS, Graph, all_nodes, attribute, inner_nodes, is_op
from trtfleet.graphs.opsets import fit_to_target
from trtfleet.quantize.layers import (
    QUANTIZED,
    WEIGHT_ONLY,
    WITH_ACTIVATIONS,
    MatrixLayer,
    find_layers,
)
from trtfleet.quantize.layers import int4_block_size as fitting_block_size
from trtfleet.quantize.mixed_precision import NORM_OPS, cast_to_half, computing_nodes
from trtfleet.quantize.placement import Placement, place
from trtfleet.quantize.plan import LayerPlan, Plan
from trtfleet.quantize.weights import (
    CODE_TYPES,
    Grid,
    block_scales,
    channel_scales,
    mean_output_error,
    shift_bias,
    usable_scale,
)
from trtfleet.records.runtimes import GraphTarget
from trtfleet.records.samples import Array

MIN_OPSETS = {"int8": 13, "int8_weights": 13, "fp8": 19, "int4_weights": 21}
_FP16_SCALES_OPSET = 19
_BF16_CONVOLUTION_OPSET = 22
_SIGN_KEEPING_OPS = (*RESHAPING_OPS, "AveragePool", "GlobalAveragePool", "MaxPool")


def quantized_layers(graph: Graph, plan: Plan) -> dict[str, MatrixLayer]:
    """The plan's quantized layers, less those whose input it has been edited to leave in float."""
    layers = find_layers(graph)
    chosen = {
        name: layers[name]
        for name, entry in plan.layers.items()
        if name in layers  # Others are in the graph's bodies, or around it.
        and entry.precision in QUANTIZED
        and not (
            entry.precision in WITH_ACTIVATIONS
            and any(plan.tensors[t].precision != entry.precision for t in layers[name].activations)
        )
    }
    # Half of an attention block cannot fuse.
    return {
        n: layer for n, layer in chosen.items() if all(p.name in chosen for p in layer.attention)
    }


def planned_placement(graph: Graph, plan: Plan, for_cpu: bool = False) -> Placement:
    if plan.precision not in WITH_ACTIVATIONS:
        return Placement()
    return place(
        graph,
        quantized_layers(graph, plan).values(),
        plan.precision,
        float_nodes=set(plan.float_nodes),
        scaled={name for name, entry in plan.tensors.items() if entry.precision == plan.precision},
        for_cpu=for_cpu,
    )


def weight_grid(graph: Graph, layer: MatrixLayer, entry: LayerPlan) -> Grid:
    weight = graph.weights[layer.node.input[1]]
    if entry.precision == "int4_weights":
        size = fitting_block_size(layer, entry.block_size or 128) or 0
        return Grid(entry.precision, block_scales(weight, layer.in_axis, size), layer.in_axis, size)
    if entry.weight_scale is None:
        scale = channel_scales(weight, layer.out_axis, entry.precision)
    else:
        scale = usable_scale(np.array(entry.weight_scale))
    return Grid(entry.precision, scale, layer.out_axis)


def sums_may_overflow(layer: MatrixLayer, entry: LayerPlan) -> bool:
    """Whether TensorRT-RTX 1.6 may hold the layer's sums of codes in FP16, before it scales them.

    FP32 scales prevent it.
    """
    is_per_channel = not isinstance(entry.weight_scale, float)
    return entry.precision in WITH_ACTIVATIONS and layer.is_linear and is_per_channel


def needs_fp32_sums(target: GraphTarget) -> bool:
    """They are not for every card: TensorRT-RTX cannot build them for Turing."""
    return target.can.sums_codes_in_fp16 and (target.compute_capability or (8, 0)) >= (8, 0)


def _with_fp8_channel_scales(plan: Plan, layers: Sequence[MatrixLayer]) -> Plan:
    """The plan with each FP8 convolution's one weight scale repeated for every channel."""
    entries = dict(plan.layers)
    for layer in layers:
        entry = entries[layer.name]
        if (
            entry.precision == "fp8"
            and isinstance(entry.weight_scale, float)
            and not layer.is_linear
        ):
            repeated = [entry.weight_scale] * layer.weight_shape[layer.out_axis]
            entries[layer.name] = entry.model_copy(update={"weight_scale": repeated})
    return plan.model_copy(update={"layers": entries})


def plan_fp32_nodes(plan: Plan) -> set[str]:
    return {*plan.fp32_nodes, *(n for n, e in plan.layers.items() if e.precision == "fp32")}


def keeping_in_fp32(plan: Plan, nodes: Sequence[str]) -> Plan:
    """The plan with `nodes` in FP32 too. A quantized layer stays so, with FP32 scales."""
    floats = {n for n in nodes if n in plan.layers and plan.layers[n].precision not in QUANTIZED}
    layers = {n: LayerPlan(precision="fp32") if n in floats else e for n, e in plan.layers.items()}
    listed = dict.fromkeys([*plan.fp32_nodes, *(name for name in nodes if name not in floats)])
    return plan.model_copy(update={"layers": layers, "fp32_nodes": list(listed)})


def float_type_for(plan: Plan, target: GraphTarget) -> str:
    """A CPU has no FP16 arithmetic, and casts would stand between it and its integer kernels."""
    is_for_cpu = target.can.quantizes_for_cpu and plan.precision in QUANTIZED
    return "fp32" if is_for_cpu else plan.float_type


def fit_for_plan(
    graph: Graph, plan: Plan, target: GraphTarget
) -> tuple[set[str], dict[str, list[str]]]:
    """Bring a graph to the operators and the opset that the plan and the target need.

    Returns its FP32 nodes, and the nodes that now stand for each one that was decomposed.
    """
    float_type = float_type_for(plan, target)
    min_opset = MIN_OPSETS.get(plan.precision, 0)
    if target.strongly_typed and float_type != "fp32" and plan.precision in QUANTIZED:
        min_opset = max(min_opset, _FP16_SCALES_OPSET)
    elif float_type == "bf16":
        min_opset = min(_BF16_CONVOLUTION_OPSET, target.max_opset)
    nodes, fp32_nodes = all_nodes(graph.nodes), plan_fp32_nodes(plan)
    norms = {node.name for node in nodes if is_op(node, *NORM_OPS)}
    fp32_nodes.update([it.name for n in nodes if n.name in fp32_nodes for it in inner_nodes(n)])
    parts = fit_to_target(graph, target, min_opset)
    for name in parts.keys() & (fp32_nodes | norms):
        fp32_nodes.update(parts[name])
    return fp32_nodes, parts


def apply_plan(graph: Graph, plan: Plan, target: GraphTarget) -> tuple[dict[str, str], list[str]]:
    """Rewrite a graph that is already pruned and smoothed.

    Returns the precision asked of each node, and the nodes that a weakly typed builder must keep
    in FP32.
    """
    float_type, for_cpu = float_type_for(plan, target), target.can.quantizes_for_cpu
    has_casts = target.strongly_typed and float_type != "fp32"
    fp32_nodes, _ = fit_for_plan(graph, plan, target)
    scopes = (graph, *all_bodies(graph))
    computing = [node.name for scope in scopes for node in computing_nodes(scope)]
    quantized: dict[str, str] = {}

    def quantize(scope: Graph) -> None:
        layers, placement = quantized_layers(scope, plan), planned_placement(scope, plan, for_cpu)
        quantized.update(dict.fromkeys(placement.reads, plan.precision))
        quantized.update({name: plan.layers[name].precision for name in layers})
        if needs_fp32_sums(target):
            fp32_nodes.update(n for n in layers if sums_may_overflow(layers[n], plan.layers[n]))
        weighted = [layer for layer in layers.values() if layer.has_weights]
        repeats = target.can.needs_fp8_channel_scales
        written = _with_fp8_channel_scales(plan, weighted) if repeats else plan
        writer = QdqWriter(scope, written, fp32_nodes, has_casts, for_cpu)
        with scope.linked():
            for layer in weighted:
                writer.quantize_weights(layer)
        for node in list(scope.nodes):
            for tensor in placement.reads.get(node.name, ()):
                writer.quantize_input(node, tensor)
        scope.cleanup()

    if plan.precision in WEIGHT_ONLY:
        edit_bodies(graph, quantize)
    quantize(graph)
    if has_casts:
        narrow = cast_to_half(graph, float_type, fp32_nodes)
    else:
        narrow = set(computing) - fp32_nodes
    requested = {name: float_type if name in narrow else "fp32" for name in computing} | quantized
    kept = [name for name in computing if name in fp32_nodes and requested[name] == "fp32"]
    return requested, kept


class QdqWriter:
    """Adds Q/DQ nodes with FP32 types, and lists in `fp32_nodes` those that must keep them."""

    def __init__(
        self, graph: Graph, plan: Plan, fp32_nodes: set[str], has_casts: bool, for_cpu: bool
    ) -> None:
        self._graph, self._plan, self._fp32_nodes = graph, plan, fp32_nodes
        self._has_casts, self._for_cpu = has_casts, for_cpu
        # Without VNNI, x86 saturates in products of unsigned and signed bytes, but not of unsigned.
        self._unsigned = for_cpu and plan.precision == "int8"
        self._producers = graph.producers()
        self._written: dict[object, str] = {}

    def quantize_input(self, node: NodeProto, tensor: str) -> None:
        key = (tensor, self._is_fp16(node))
        if key not in self._written:
            scale, zero = self._activation_grid(node, tensor)
            self._written[key] = self._add_pair(node, tensor, tensor, scale, zero, quantize=True)
        node.input[:] = [self._written[key] if name == tensor else name for name in node.input]

    def quantize_weights(self, layer: MatrixLayer) -> None:
        graph, node, entry = self._graph, layer.node, self._plan.layers[layer.name]
        name, bias = node.input[1], graph.constant(node, 2)
        weight, grid = graph.weights[name], weight_grid(graph, layer, entry)
        scale = usable_scale(grid.scale, self._is_fp16(node))
        if self._unsigned and bias is not None and not layer.is_linear:
            # ONNX Runtime holds the bias in 32 bits, in units of both scales; leave it room.
            least = np.abs(bias) / self._activation_grid(node, node.input[0])[0] / 2**29
            scale = np.maximum(scale, least if least.shape == scale.shape else least.max())
        grid = replace(grid, scale=np.asarray(scale))
        codes = grid.encode(weight, self._plan.weight_rounding)
        if entry.input_mean is not None:
            error = grid.decode(codes) - weight
            shift_bias(graph, layer, -mean_output_error(layer, error, np.array(entry.input_mean)))
        key = (name, grid.precision, grid.axis, grid.scale.tobytes(), self._is_fp16(node))
        if key not in self._written:
            self._written[key] = self._add_weights(node, name, grid, codes)
        node.input[1] = self._written[key]
        if self._unsigned:
            self._quantize_bias(layer, grid.scale)

    def _add_weights(self, node: NodeProto, name: str, grid: Grid, codes: Array) -> str:
        code_type = np.uint8 if self._unsigned else CODE_TYPES[grid.precision]
        offset = 128 if self._unsigned else 0
        zero = None if grid.block_size else np.full(grid.scale.shape, offset, code_type)
        attributes = {"axis": grid.axis} if grid.scale.ndim else {}
        if grid.block_size:
            attributes["block_size"] = grid.block_size
        # Float weights behind a Q node are the one form that every TensorRT fuses. They lie on the
        # grid already, so the rounding chosen here survives TensorRT's own.
        as_float = grid.precision in WITH_ACTIVATIONS and not self._for_cpu
        values = grid.decode(codes) if as_float else (codes + offset).astype(code_type)
        stored = self._graph.add_weight(f"{name}_{grid.precision.partition('_')[0]}", values)
        return self._add_pair(node, stored, name, grid.scale, zero, as_float, **attributes)

    def _add_pair(
        self,
        reader: NodeProto,
        source: str,
        stem: str,
        scale: Array,
        zero: Array | None,
        quantize: bool,
        **attributes: Any,
    ) -> str:
        graph = self._graph
        grid = [graph.add_weight(f"{stem}_scale", scale)]
        if zero is not None:
            grid.append(graph.add_weight(f"{stem}_zero_point", zero))
        added = [source]
        if quantize:
            added.append(
                graph.add_node("QuantizeLinear", [source, *grid], f"{stem}_Q", **attributes)
            )
        added.append(
            graph.add_node("DequantizeLinear", [added[-1], *grid], f"{stem}_DQ", **attributes)
        )
        if not self._is_fp16(reader):
            self._fp32_nodes.update(added[1:])
        return added[-1]

    def _is_fp16(self, node: NodeProto) -> bool:
        return self._has_casts and node.name not in self._fp32_nodes

    def _activation_grid(self, reader: NodeProto, tensor: str) -> tuple[Array, Array]:
        scale = usable_scale(self._plan.tensors[tensor].scale or 0.0, self._is_fp16(reader))
        if not self._unsigned:
            return scale, np.zeros((), CODE_TYPES[self._plan.precision])
        # ONNX Runtime fuses a ReLU only into a zero point of 0.
        if self._is_never_negative(tensor):
            return usable_scale(scale * (127 / 255)), np.array(0, np.uint8)
        return scale, np.array(128, np.uint8)

    def _is_never_negative(self, tensor: str) -> bool:
        source = self._producers.get(tensor)
        if source is not None and is_op(source, *_SIGN_KEEPING_OPS):
            return self._is_never_negative(source.input[0])
        if source is not None and is_op(source, "Clip"):
            lowest = self._graph.constant(source, 1)
            return lowest is not None and bool(lowest >= 0)
        return is_op(source, "Relu")

    def _quantize_bias(self, layer: MatrixLayer, weight_scale: Array) -> None:
        graph, node = self._graph, layer.node
        bias = graph.constant(node, 2)
        if bias is None:
            return
        if is_op(node, "Gemm"):  # ONNX Runtime 1.32's unsigned QGemm adds its bias twice.
            added = graph.add_weight(
                node.input.pop(), bias * np.float32(attribute(node, "beta", 1))
            )
            product = graph.new_name(node.name)
            graph.add_node("Add", [product, added], f"{node.name}_bias", node.output[0])
            node.output[0] = product
            return
        scale = np.asarray(weight_scale * self._activation_grid(node, node.input[0])[0])
        codes = np.clip(np.rint(bias / scale.astype(np.float64)), -(2**31), 2**31 - 1)
        stored = graph.add_weight(f"{node.input[2]}_int32", codes.astype(np.int32))
        node.input[2] = self._add_pair(node, stored, node.input[2], scale, None, False, axis=0)
