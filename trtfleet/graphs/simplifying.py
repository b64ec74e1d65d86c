"""Rewrites that keep a graph's meaning and bring it into the form that placement expects."""

from __future__ import annotations

from collections.abc import Container, Iterable

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from trtfleet.graphs.graph import RESHAPING_OPS, Graph, all_nodes, attribute, is_op
from trtfleet.graphs.known_values import tensor_types
from trtfleet.records.onnx_files import all_graphs, subgraphs
from trtfleet.records.samples import Array

# Softmax gives exactly zero this far below a row's peak, and FP16 has room to add scores to it.
_MASK_VALUE = -1e4
_MASK_CARRIERS = (*RESHAPING_OPS, "Add", "Cast", "Expand", "Mul", "Slice", "Trilu", "Where")
_HALF_TYPES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)


def simplify(graph: Graph) -> None:
    """The FP32 form that recipes start from. Nodes that remain, and their outputs, keep names."""
    widen_to_fp32(graph)
    fold_constants(graph)
    with graph.linked():
        _fold_into_convolutions(graph)
    _means_to_global_pools(graph)
    _clamp_masks(graph)
    graph.cleanup()


def fold_constants(graph: Graph) -> None:
    """Turn constants, and weights that are only renamed, reshaped, split or cast, into weights."""
    outputs = graph.output_names
    remaining = []
    for node in graph.nodes:
        if not outputs.isdisjoint(node.output):
            remaining.append(node)
        elif is_op(node, "Split") and all(name in graph.weights for name in node.input if name):
            graph.weights.update(zip(node.output, _split_weight(graph, node), strict=True))
        elif (values := _constant_result(graph, node)) is not None:
            graph.weights[node.output[0]] = values
        else:
            remaining.append(node)
    graph.nodes = remaining
    graph.cleanup()


def _split_weight(graph: Graph, node: NodeProto) -> list[Array]:
    """torch.export leaves the three projections of nn.MultiheadAttention in one tensor."""
    values, axis = graph.weights[node.input[0]], attribute(node, "axis", 0)
    sizes = attribute(node, "split", graph.constant(node, 1))
    if sizes is None:
        sizes = [-(-values.shape[axis] // len(node.output))] * len(node.output)
    return np.split(values, np.cumsum(sizes)[:-1], axis)


def constant_value(node: NodeProto) -> Array | None:
    """Of a Constant node; None for a sparse one, or text."""
    (entry,) = node.attribute
    value = helper.get_attribute_value(entry)
    if entry.name == "value":
        return numpy_helper.to_array(value)
    if entry.name.startswith(("value_float", "value_int")):
        return np.array(value, np.float32 if "float" in entry.name else np.int64)
    return None


def _constant_result(graph: Graph, node: NodeProto) -> Array | None:
    if is_op(node, "Constant"):
        return constant_value(node)
    values, shape = graph.constant(node, 0), graph.constant(node, 1)
    if values is None:
        return None
    if is_op(node, "Identity"):
        return values
    if is_op(node, "Transpose"):
        return values.transpose(attribute(node, "perm"))
    if is_op(node, "Reshape") and shape is not None and shape.all():
        return values.reshape(shape)
    if is_op(node, "Cast") and attribute(node, "to") == TensorProto.FLOAT:
        return values.astype(np.float32)
    return None


def widen(model: ModelProto) -> None:
    """Make an FP16 model its own FP32 reference, inputs and outputs too. No weight is read."""
    half, single = TensorProto.FLOAT16, TensorProto.FLOAT
    for graph in all_graphs(model.graph):
        _widen_values(graph, [half])
        _widen_attributes(graph.node, [half])
        for tensor in (tensor for tensor in graph.initializer if tensor.data_type == half):
            name, tensor.name = tensor.name, f"{tensor.name}::fp16"
            graph.node.insert(0, helper.make_node("Cast", [tensor.name], [name], to=single))


def widen_to_fp32(graph: Graph) -> bool:
    """Make an FP16 or BF16 graph compute in FP32, as recipes assume. True if it was one.

    Its inputs and outputs keep their types, since engines are built from the result.
    """
    types = tensor_types(graph).items()
    halves = {name for name, kind in types if kind.tensor_type.elem_type in _HALF_TYPES}
    if not halves:
        return False
    fold_constants(graph)
    graph.forget_declared_types()
    for name in halves.intersection(graph.weights):
        graph.weights[name] = graph.weights[name].astype(np.float32)
    nodes = all_nodes(graph.nodes)
    bodies = [body for node in nodes for body in subgraphs(node)]
    _widen_attributes(nodes, _HALF_TYPES)
    for body in bodies:
        _widen_values(body, _HALF_TYPES)
        for tensor in body.initializer:
            _widen_tensor(tensor, _HALF_TYPES)
    edges = [value for value in (*graph.inputs, *graph.outputs) if value.name in halves]
    inner = {value.name: graph.new_name(f"{value.name}_fp32") for value in edges}
    for node in nodes:
        node.input[:] = [inner.get(name, name) for name in node.input]
        node.output[:] = [inner.get(name, name) for name in node.output]
    for body in bodies:
        for named in (*body.input, *body.output, *body.value_info, *body.initializer):
            named.name = inner.get(named.name, named.name)
    for value in edges:
        if value in graph.inputs:
            source, result, to = value.name, inner[value.name], int(TensorProto.FLOAT)
        else:
            source, result, to = inner[value.name], value.name, value.type.tensor_type.elem_type
        graph.add_node("Cast", [source], f"{result}_cast", result, to=to)
    graph.cleanup()
    return True


def _widen_attributes(nodes: Iterable[NodeProto], halves: Container[int]) -> None:
    for entry in (entry for node in nodes for entry in node.attribute):
        if entry.name in ("to", "dtype", "output_dtype") and entry.i in halves:
            entry.i = TensorProto.FLOAT
        else:
            _widen_tensor(entry.t, halves)


def _widen_tensor(tensor: TensorProto, halves: Container[int]) -> None:
    if tensor.data_type in halves:
        wide = numpy_helper.to_array(tensor).astype(np.float32)
        tensor.CopyFrom(numpy_helper.from_array(wide, tensor.name))


def _widen_values(graph: GraphProto, halves: Container[int]) -> None:
    for value in (*graph.input, *graph.output, *graph.value_info):
        for kind in (value.type, value.type.sequence_type.elem_type):
            if kind.tensor_type.elem_type in halves:
                kind.tensor_type.elem_type = TensorProto.FLOAT


def _fold_into_convolutions(graph: Graph) -> None:
    """Fold batch normalization and added biases, so that the weights quantized are those run."""
    sole = graph.sole_consumers()
    for node in [node for node in graph.nodes if is_op(node, "Conv", "ConvTranspose")]:
        while (weight := graph.constant(node, 1)) is not None and node.output[0] in sole:
            follower, bias = sole[node.output[0]], graph.constant(node, 2)
            out_axis = int(node.op_type == "ConvTranspose")
            if (bias is None and any(node.input[2:])) or (
                out_axis and attribute(node, "group", 1) > 1
            ):
                break
            affine = _channel_affine(graph, follower, weight.shape[out_axis], weight.ndim)
            if affine is None:
                break
            gain, shift = affine
            gain_shape = [-1 if axis == out_axis else 1 for axis in range(weight.ndim)]
            graph.set_weight(node, 1, (weight * gain.reshape(gain_shape)).astype(weight.dtype))
            shift = shift if bias is None else shift + bias * gain
            graph.set_weight(node, 2, shift.astype(weight.dtype))
            node.output[0] = follower.output[0]
            graph.remove_node(follower)


def batch_norm_affine(
    node: NodeProto, constants: Iterable[Array], bias: Array | float = 0.0
) -> tuple[Array, Array]:
    """Each channel's gain and shift, for adding `bias` and then normalizing."""
    scale, shift, mean, variance = (values.astype(np.float64) for values in constants)
    gain = scale / np.sqrt(variance + attribute(node, "epsilon", 1e-5))
    return gain, (bias - mean) * gain + shift


def _channel_affine(
    graph: Graph, node: NodeProto, channels: int, rank: int
) -> tuple[Array, Array] | None:
    constants = [graph.weights[name] for name in node.input if name in graph.weights]
    if is_op(node, "BatchNormalization") and len(constants) == 4 and len(node.output) == 1:
        return batch_norm_affine(node, constants)
    per_channel = (channels, *[1] * (rank - 2))
    if is_op(node, "Add") and constants and constants[0].shape in (per_channel, (1, *per_channel)):
        return np.ones(channels), constants[0].ravel()
    return None


def _means_to_global_pools(graph: Graph) -> None:
    """Exporters write global average pooling as ReduceMean, which has no fused INT8 form."""
    means = [node for node in graph.nodes if is_op(node, "ReduceMean")]
    types = graph.types() if means else {}
    for node in means:
        axes = attribute(node, "axes", graph.constant(node, 1))
        if axes is None or node.input[0] not in types or types[node.input[0]].rank != 4:
            continue
        if sorted(int(axis) % 4 for axis in axes) != [2, 3]:
            continue
        if not attribute(node, "keepdims", 1):
            pooled = graph.new_name(f"{node.name}_pooled")
            graph.add_node("Flatten", [pooled], f"{node.name}_flat", node.output[0])
            node.output[0] = pooled
        node.op_type = "GlobalAveragePool"
        del node.input[1:], node.attribute[:]


def _clamp_masks(graph: Graph) -> None:
    """An attention mask of -3e38 would force all of attention into FP32; -1e4 masks as well."""
    consumers = graph.consumers()
    outputs = graph.output_names

    def only_masks(name: str, depth: int = 0) -> bool:
        return (name not in outputs and depth < 12) and all(
            is_op(node, "Softmax", "Shape")
            or (is_op(node, *_MASK_CARRIERS) and only_masks(node.output[0], depth + 1))
            for node in consumers[name]
        )

    for name, values in graph.weights.items():
        if values.dtype == np.float32 and values.size and only_masks(name):
            is_mask = np.isfinite(values) & (values <= -1e9)
            if is_mask.any():
                graph.weights[name] = np.where(is_mask, np.float32(_MASK_VALUE), values)
