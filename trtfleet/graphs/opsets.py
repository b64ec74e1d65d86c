"""Converting opsets, and decomposing the operators that a runtime lacks."""

from __future__ import annotations

import copy
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import numpy as np
from onnx import (
    GraphProto,
    ModelProto,
    NodeProto,
    TensorProto,
    TypeProto,
    defs,
    helper,
    numpy_helper,
    version_converter,
)

from trtfleet.graphs.attention import clean_attention
from trtfleet.graphs.functions import written_out
from trtfleet.graphs.graph import STANDARD_DOMAINS, Graph, all_nodes, attribute, is_op
from trtfleet.graphs.known_values import tensor_types
from trtfleet.graphs.simplifying import constant_value, fold_constants
from trtfleet.records.errors import TrialError
from trtfleet.records.onnx_files import all_graphs, subgraphs
from trtfleet.records.runtimes import GraphTarget

OPSET = 17  # The newest that TensorRT 8.5 parses.
_HIDDEN = "trtfleet"  # A domain.
_AXES_AS_INPUT_OPSET = 18
_NAME_CLASH = re.compile(r"'_v_\d+' has been used as output names multiple times")
_PADDING, _PADDING_COUNTS = "trtfleet::padding", [4**power for power in range(1, 8)]


def opset_of(model: ModelProto) -> int:
    versions = (each.version for each in model.opset_import if each.domain in STANDARD_DOMAINS)
    return max(versions, default=OPSET)


def at_common_opset(model: ModelProto) -> ModelProto | None:
    """The model at `OPSET`, or None if it is there already or cannot be converted."""
    if opset_of(model) == OPSET:
        return None
    try:
        return _converted(model, OPSET)
    except Exception:  # The converter raises whatever its C++ asserts.
        return None


def _converted(model: ModelProto, opset: int) -> ModelProto:
    """ONNX's converter, which may give a body's new tensor a name that is taken outside it.

    It numbers new names on from each graph's count of tensors, so padding a body moves them on.
    """
    padded = model
    for count in _PADDING_COUNTS:
        try:
            converted = version_converter.convert_version(padded, opset)
            break
        except (RuntimeError, version_converter.ConvertError) as error:
            if count == _PADDING_COUNTS[-1] or not _NAME_CLASH.search(str(error)):
                raise
        padded = copy.deepcopy(model)
        _pad_bodies(padded.graph, count)
    for graph in all_graphs(converted.graph):
        while graph.node and graph.node[-1].name == _PADDING:
            graph.node.pop()
    return converted


def _pad_bodies(graph: GraphProto, count: int, depth: int = 1) -> None:
    zero = numpy_helper.from_array(np.zeros((), np.float32))
    for body in (body for node in graph.node for body in subgraphs(node)):
        _pad_bodies(body, count, depth + 1)
        body.node.extend(
            helper.make_node("Constant", [], [f"{_PADDING}{depth}.{number}"], _PADDING, value=zero)
            for number in range(count * depth)
        )


def needs_fitting(graph: Graph, target: GraphTarget) -> bool:
    missing = any(is_op(node, *target.missing_operators) for node in all_nodes(graph.nodes))
    return missing or graph.opset > target.max_opset


def fit_to_target(graph: Graph, target: GraphTarget, min_opset: int = 0) -> dict[str, list[str]]:
    """Returns, for each node that had to be decomposed, the nodes that now stand for it."""
    if min_opset > target.max_opset:
        raise TrialError(
            "unsupported",
            f"This precision needs opset {min_opset}, and the runtime stops at {target.max_opset}.",
        )
    opset = min(max(graph.opset, min_opset), target.max_opset)

    def is_missing(node: NodeProto) -> bool:
        is_newer = opset < graph.opset and _exists(node, graph.opset) and not _exists(node, opset)
        return is_newer or is_op(node, *target.missing_operators)

    own = {node.name for node in graph.nodes if is_op(node, "Softmax")}
    origins: dict[str, str] = {}
    while any(map(is_missing, all_nodes(graph.nodes))):  # A function may call another.
        types = tensor_types(graph)
        with graph.linked():
            for node in [node for node in graph.nodes if is_missing(node)]:
                if is_op(node, "LayerNormalization") and not any(node.output[1:]):
                    origins |= dict.fromkeys(_decompose_layer_norm(graph, node, types), node.name)
        bodies = [it for node in all_nodes(graph.nodes) for it in subgraphs(node)]
        for nodes in [*(body.node for body in reversed(bodies)), graph.nodes]:
            for index in reversed([i for i, node in enumerate(nodes) if is_missing(node)]):
                node = nodes.pop(index)
                for part in reversed(written_out(graph, node, types) or _refuse(node)):
                    nodes.insert(index, part)
                    origins[part.name] = origins.get(node.name, node.name)
    graph.cleanup()
    if origins:
        fold_constants(graph)
        clean_attention(graph, keep=own)
    convert_opset(graph, opset)
    parts = defaultdict(list)
    for node in all_nodes(graph.nodes):
        if origin := origins.get(node.name):
            parts[origin].append(node.name)
    return dict(parts)


def _exists(node: NodeProto, opset: int) -> bool:
    """GroupNormalization's first version is deprecated, and scales by group, not by channel."""
    try:
        return is_op(node, node.op_type) and not defs.get_schema(node.op_type, opset).deprecated
    except defs.SchemaError:
        return False


def _refuse(node: NodeProto) -> NoReturn:
    raise TrialError(
        "unsupported",
        f"The runtime lacks {node.op_type} (node {node.name}), and ONNX does not define it in "
        "other operators. Use a newer runtime, or replace the node in a pass of your own.",
    )


def convert_opset(graph: Graph, opset: int) -> None:
    if opset == graph.opset:
        return
    fold_constants(graph)
    model = graph.skeleton()
    if opset < _AXES_AS_INPUT_OPSET <= graph.opset:
        _hide_splits(model, tensor_types(graph))
        _copy_axes_into_bodies(model.graph, {}, graph.new_name)
    try:
        model = _converted(model, opset)
    except (RuntimeError, version_converter.ConvertError) as error:
        reason = str(error).rpartition("failed: ")[2].strip()
        raise TrialError(
            "unsupported",
            f"The graph cannot be converted from opset {graph.opset} to {opset}: {reason}. "
            f"Export the model at opset {opset}.",
        ) from None
    for node in (node for node in all_nodes(model.graph.node) if node.domain == _HIDDEN):
        node.ClearField("domain")
    if model.opset_import[-1].domain == _HIDDEN:
        model.opset_import.pop()
    graph.replace_with(model)
    fold_constants(graph)


def _copy_axes_into_bodies(
    graph: GraphProto, outer: Mapping[str, TensorProto], new_name: Callable[[str], str]
) -> None:
    """The converter makes axes an attribute only if they are a constant of the node's own graph."""
    for node in graph.node:
        if node.op_type.startswith(("Reduce", "DFT")) and node.input[-1] in outer:
            axes = graph.initializer.add()
            axes.CopyFrom(outer[node.input[-1]])
            axes.name = node.input[-1] = new_name(node.input[-1])
    known = {**outer, **{tensor.name: tensor for tensor in graph.initializer}}
    for node in graph.node:
        if is_op(node, "Constant") and (values := constant_value(node)) is not None:
            known[node.output[0]] = numpy_helper.from_array(values)
        for body in subgraphs(node):
            _copy_axes_into_bodies(body, known, new_name)


def _hide_splits(model: ModelProto, types: Mapping[str, TypeProto]) -> None:
    """Write each Split as opset 17 does, where the converter, which cannot, will not look."""
    model.opset_import.add(domain=_HIDDEN, version=1)
    for node in (node for node in all_nodes(model.graph.node) if is_op(node, "Split")):
        axis, count = attribute(node, "axis", 0), attribute(node, "num_outputs")
        dims = types.get(node.input[0], TypeProto()).tensor_type.shape.dim
        if count and dims and (size := dims[axis].dim_value) % count:  # The last part is shorter.
            sizes = np.diff([*range(0, size, -(-size // count)), size])
            node.input[1:] = [f"{node.output[0]}::sizes"]
            model.graph.initializer.append(numpy_helper.from_array(sizes, node.input[1]))
        node.domain = _HIDDEN
        node.ClearField("attribute")
        node.attribute.append(helper.make_attribute("axis", axis))


def _builder(graph: Graph, node: NodeProto) -> Callable[..., str]:
    def add(op_type: str, *inputs: str | float, **attributes: Any) -> str:
        names = [
            each
            if isinstance(each, str)
            else graph.add_weight(f"{node.name}/constant", np.array(each, np.float32))
            for each in inputs
        ]
        if "axes" in attributes and graph.opset >= _AXES_AS_INPUT_OPSET:
            axes = np.array(attributes.pop("axes"), np.int64)
            names.append(graph.add_weight(f"{node.name}/axes", axes))
        return graph.add_node(op_type, names, f"{node.name}/{op_type}", **attributes)

    return add


def _decompose_layer_norm(
    graph: Graph, node: NodeProto, types: Mapping[str, TypeProto]
) -> list[str]:
    """As torch writes it. ONNX's body subtracts two large squares, and loses the variance."""
    graph.remove_node(node)
    add, first = _builder(graph, node), len(graph.nodes)
    axis, gain = attribute(node, "axis", -1), graph.constant(node, 1)
    if axis >= 0:
        if rank := len(types.get(node.input[0], TypeProto()).tensor_type.shape.dim):
            axis -= rank
        else:
            axis = -1 if gain is None else -gain.ndim
    axes = list(range(axis, 0))
    centred = add("Sub", node.input[0], add("ReduceMean", node.input[0], axes=axes))
    variance = add("ReduceMean", add("Pow", centred, 2.0), axes=axes)
    deviation = add("Sqrt", add("Add", variance, attribute(node, "epsilon", 1e-5)))
    scaled = add("Mul", add("Div", centred, deviation), node.input[1])
    if any(node.input[2:]):
        add("Add", scaled, node.input[2])
    graph.nodes[-1].name, graph.nodes[-1].output[0] = node.name, node.output[0]
    return [part.name for part in graph.nodes[first:]]
