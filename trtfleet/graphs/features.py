"""The size of a graph, for the recommender."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import onnx
from onnx import NodeProto

from trtfleet.graphs.fusion import fuse
from trtfleet.graphs.graph import (
    INTEGER_OPS,
    STANDARD_DOMAINS,
    attribute,
    downstream,
    inner_nodes,
    is_op,
    tensors_read,
)
from trtfleet.graphs.operations import PRODUCTS, Operation, Shapes, product_of
from trtfleet.graphs.session import GraphError, Session
from trtfleet.records.kernels import KernelGraph
from trtfleet.records.onnx_files import read_onnx, save
from trtfleet.records.samples import Array

_WRITE_NOTHING = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity", "Shape", "Dropout")
_OPAQUE = ("If", "Loop", "Scan", "Einsum", "Attention", *INTEGER_OPS)


def describe(model: onnx.ModelProto) -> dict[str, float]:
    """The "Model" columns that need no run."""
    weights = [t for t in model.graph.initializer if t.data_type != t.INT64 and t.dims]
    return {
        "model_parameters": float(sum(math.prod(tensor.dims) for tensor in weights)),
        "model_layers": float(len(model.graph.node)),
    }


def measure_work(
    file: Path, inputs: Mapping[str, Array], batch_size: int
) -> tuple[dict[str, float], KernelGraph | None]:
    """The other "Model" columns, and the graph's kernels where a run can show their sizes.

    There are no columns where an operator hides what it does. Operations are those of convolutions
    and matrix products, two to a multiply-add.
    """
    model = read_onnx(file)
    graph = model.graph
    outputs = [output.name for output in graph.output]
    activations = downstream(graph, set(inputs))
    nodes = [node for node in graph.node if not activations.isdisjoint(node.output)]
    if any(inner.op_type in PRODUCTS for node in nodes for inner in inner_nodes(node)):
        return {}, None  # Most of its time may lie in a loop or a branch.
    try:
        shapes = _shapes(model, nodes, inputs, file.parent)
    except GraphError:
        return {}, None
    operations = _operations(nodes, shapes, set(inputs))
    kernels = fuse(operations, shapes, list(inputs), outputs, batch_size)
    if any(node.domain not in STANDARD_DOMAINS or node.op_type in _OPAQUE for node in nodes):
        return {}, kernels
    products = filter(None, (product_of(operation, shapes) for operation in operations))
    written = (next(filter(None, it.output)) for it in nodes if it.op_type not in _WRITE_NOTHING)
    work = {
        "model_flops_per_sample": sum(product.flops for product in products),
        "model_activation_bytes_per_sample": 4 * sum(math.prod(shapes[name]) for name in written),
    }
    return {column: total / batch_size for column, total in work.items() if total}, kernels


def _shapes(
    model: onnx.ModelProto, nodes: Sequence[NodeProto], inputs: Mapping[str, Array], folder: Path
) -> Shapes:
    """Of all that `nodes` use. They come from a run: inference loses them at a computed Reshape."""
    graph = model.graph
    shapes = {tensor.name: tuple(tensor.dims) for tensor in graph.initializer}
    shapes |= {name: values.shape for name, values in inputs.items()}
    used = (name for node in nodes for name in (*tensors_read(node), *node.output))
    names = [name for name in dict.fromkeys(used) if name and name not in shapes]
    graph.ClearField("output")
    for name in names:
        graph.node.append(onnx.helper.make_node("Shape", [name], [f"{name}::shape"]))
        graph.output.append(
            onnx.helper.make_tensor_value_info(f"{name}::shape", onnx.TensorProto.INT64, None)
        )
    probe = save(model, folder, "shapes.onnx")  # Beside any external weights.
    try:
        seen = Session(probe, optimize=False, shapes_first=True).run(inputs).values()
    finally:
        probe.unlink()
    return shapes | {name: tuple(it.tolist()) for name, it in zip(names, seen, strict=True)}


def _operations(nodes: Sequence[NodeProto], shapes: Shapes, inputs: set[str]) -> list[Operation]:
    """Less what follows from shapes alone, which a builder works out once."""
    operations, varying = [], set(inputs)
    for node in nodes:
        read = tuple(
            filter(None, node.input[:1] if is_op(node, "CastLike") else tensors_read(node))
        )
        if is_op(node, "Shape", "Size") or varying.isdisjoint(read):
            continue
        written = tuple(filter(None, node.output))
        varying.update(written)
        is_convolution = is_op(node, "Conv", "ConvTranspose")
        window = shapes[read[1]][2:] if is_convolution else attribute(node, "kernel_shape", ())
        op_type = node.op_type if is_op(node, node.op_type) else f"{node.domain}.{node.op_type}"
        group, equation = attribute(node, "group", 1), attribute(node, "equation", b"").decode()
        operations.append(
            Operation(op_type, node.name, read, written, group, math.prod(window), equation)
        )
    return operations
