"""An ONNX graph to walk and edit. Weights live outside the protobuf, so it may pass 2 GB."""

from __future__ import annotations

import copy
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import onnx
import onnx.inliner
from onnx import GraphProto, NodeProto, TensorProto, external_data_helper, helper, numpy_helper

from trtfleet.graphs.links import Links
from trtfleet.records.onnx_files import (
    MAX_INLINE_BYTES,
    SCRATCH_INLINE_BYTES,
    move_out,
    read_onnx,
    save,
    subgraphs,
)
from trtfleet.records.samples import Array

_SMALL_WEIGHT_ELEMENTS = 256  # Shapes, axes and scalars, whose values shape inference reads.
STANDARD_DOMAINS = ("", "ai.onnx")
# These only move values about, so a tensor's range and scale pass through them.
RESHAPING_OPS = ("Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")
QDQ_OPS = ("QuantizeLinear", "DequantizeLinear")
INTEGER_OPS = ("QLinearConv", "QLinearMatMul", "ConvInteger", "MatMulInteger")


class TensorType(NamedTuple):
    element: int
    rank: int | None


def attribute(node: NodeProto, name: str, default: Any = None) -> Any:
    found = next((entry for entry in node.attribute if entry.name == name), None)
    return default if found is None else helper.get_attribute_value(found)


def is_op(node: NodeProto | None, *op_types: str) -> bool:
    return node is not None and node.op_type in op_types and node.domain in STANDARD_DOMAINS


def inner_nodes(node: NodeProto) -> Iterator[NodeProto]:
    """The nodes in a node's bodies, at any depth."""
    for body in subgraphs(node):
        for inner in body.node:
            yield inner
            yield from inner_nodes(inner)


def all_nodes(nodes: Sequence[NodeProto]) -> list[NodeProto]:
    """`nodes`, then those in their bodies."""
    return [*nodes, *(inner for node in nodes for inner in inner_nodes(node))]


def outer_tensors(body: GraphProto) -> list[str]:
    """The names that a body reads from the graphs around it."""
    own = {"", *(value.name for value in (*body.input, *body.initializer))}
    own.update(name for node in body.node for name in node.output)
    read = [name for node in body.node for name in tensors_read(node)]
    return [name for name in (*(output.name for output in body.output), *read) if name not in own]


def captured_tensors(node: NodeProto) -> list[str]:
    """The names that a node's bodies read from outside."""
    return [name for body in subgraphs(node) for name in outer_tensors(body)]


def tensors_read(node: NodeProto) -> list[str]:
    return [*node.input, *captured_tensors(node)]


def downstream(graph: GraphProto, names: set[str], of_operators: Sequence[str] = ()) -> set[str]:
    """`names`, the outputs of `of_operators`, and every tensor that is computed from them."""
    reached = set(names)
    for node in graph.node:
        is_reached = node.op_type in of_operators or not reached.isdisjoint(node.input)
        for body in subgraphs(node):
            inner = downstream(body, reached, of_operators)
            is_reached = is_reached or any(output.name in inner for output in body.output)
        if is_reached:
            reached.update(filter(None, node.output))
    return reached


class Graph:
    """`nodes` and `weights` are edited freely; `cleanup` restores order. Arrays never change."""

    _links: Links | None = None

    def __init__(self, model: onnx.ModelProto, weights: dict[str, Array] | None = None) -> None:
        self.weights: dict[str, Array] = dict(weights or {})
        self.replace_with(model)

    @classmethod
    def load(cls, path: Path) -> Graph:
        model = read_onnx(path)
        folder = str(path.parent)
        weights = {
            each.name: numpy_helper.to_array(each, folder) for each in model.graph.initializer
        }
        model.graph.ClearField("initializer")
        external_data_helper.load_external_data_for_model(model, folder)
        graph = cls(model, weights)
        if model.functions:
            graph.replace_with(onnx.inliner.inline_local_functions(graph.skeleton()))
        return graph

    def replace_with(self, model: onnx.ModelProto) -> None:
        """Become `model`, such as an edited `skeleton`."""
        for tensor in model.graph.initializer:
            self.weights[tensor.name] = numpy_helper.to_array(tensor)
        self.nodes: list[NodeProto] = [copy.deepcopy(node) for node in model.graph.node]
        self.inputs = [copy.deepcopy(i) for i in model.graph.input if i.name not in self.weights]
        self.outputs = [copy.deepcopy(output) for output in model.graph.output]
        self._declared = [copy.deepcopy(value) for value in model.graph.value_info]
        # A new message, so that the memory of the old one's weights is freed.
        self._shell = onnx.ModelProto(
            ir_version=max(model.ir_version, 4),
            producer_name="trtfleet",
            opset_import=model.opset_import,
            metadata_props=model.metadata_props,
            functions=model.functions,
            graph=GraphProto(name=model.graph.name or "model"),
        )
        self._names = {name for node in all_nodes(self.nodes) for name in (node.name, *node.output)}
        self._names.update(self.weights, (value.name for value in self.inputs))
        for body in (body for node in all_nodes(self.nodes) for body in subgraphs(node)):
            self._names.update(value.name for value in (*body.input, *body.initializer))
        named: set[str] = set()
        for node in all_nodes(self.nodes):
            if not node.name or node.name in named:
                node.name = self.new_name(node.name or node.op_type)
            named.add(node.name)

    def copy(self) -> Graph:
        return Graph(self.skeleton(), self.weights)

    @property
    def opset(self) -> int:
        imports = self._shell.opset_import
        return next((int(each.version) for each in imports if each.domain in STANDARD_DOMAINS), 0)

    @property
    def output_names(self) -> set[str]:
        return {output.name for output in self.outputs}

    def new_name(self, wanted: str) -> str:
        name, count = wanted, 1
        while name in self._names:
            count += 1
            name = f"{wanted}_{count}"
        self._names.add(name)
        return name

    def add_weight(self, wanted_name: str, values: Array) -> str:
        name = self.new_name(wanted_name)
        self.weights[name] = values
        return name

    def add_node(
        self, op_type: str, inputs: Sequence[str], wanted: str, output: str = "", **attributes: Any
    ) -> str:
        """Append a node and return its one output, which by default bears the node's name."""
        name = self.new_name(wanted)
        self.nodes.append(helper.make_node(op_type, inputs, [output or name], name, **attributes))
        if self._links:
            self._links.note(self.nodes[-1])
        return output or name

    @contextmanager
    def linked(self) -> Iterator[Links]:
        """For edits of many layers, none of which then has to walk the whole graph.

        The methods here keep the links true, and `Links` says what other edits must do. Nodes that
        are removed stay in `nodes` until `cleanup`, or until the block ends.
        """
        if self._links:
            yield self._links
            return
        self._links = Links(self.nodes, tensors_read)
        try:
            yield self._links
        finally:
            self._drop_removed()
            self._links = None

    def remove_node(self, node: NodeProto) -> None:
        with self.linked() as links:
            links.removed[id(node)] = node

    def _drop_removed(self) -> None:
        if self._links and self._links.removed:
            self.nodes = [node for node in self.nodes if id(node) not in self._links.removed]

    def sole_consumer(self, name: str) -> NodeProto | None:
        """The one node that reads a tensor, if it is no graph output."""
        with self.linked() as links:
            readers = list(itertools.islice(links.readers(name), 2))
        return readers[0] if len(readers) == 1 and name not in self.output_names else None

    def set_weight(self, node: NodeProto, index: int, values: Array) -> None:
        """Give one input of `node` new values, leaving other readers of the old ones alone."""
        node.input.extend([""] * (index + 1 - len(node.input)))
        name = node.input[index]
        with self.linked() as links:
            if name and self.sole_consumer(name) is node and tensors_read(node).count(name) == 1:
                self.weights[name] = values
            else:
                node.input[index] = self.add_weight(name or f"{node.name}_bias", values)
                links.note(node)

    def constant(self, node: NodeProto, index: int) -> Array | None:
        return self.weights.get(node.input[index]) if index < len(node.input) else None

    def producers(self) -> dict[str, NodeProto]:
        return {name: node for node in self.nodes for name in node.output if name}

    def consumers(self) -> defaultdict[str, list[NodeProto]]:
        readers = defaultdict(list)
        for node in self.nodes:
            for name in dict.fromkeys(tensors_read(node)):
                readers[name].append(node)
        return readers

    def sole_consumers(self) -> dict[str, NodeProto]:
        """For each tensor that one node reads and that is no graph output, that node."""
        outputs, readers = self.output_names, self.consumers().items()
        return {
            name: nodes[0] for name, nodes in readers if len(nodes) == 1 and name not in outputs
        }

    def data_inputs(self) -> set[str]:
        return {value.name for value in self.inputs}

    def data_tensors(self) -> set[str]:
        """The tensors whose values depend on the inputs' values, not on their shapes alone."""
        data = self.data_inputs()
        for node in self.nodes:
            if not data.isdisjoint(tensors_read(node)) and not is_op(node, "Shape", "Size"):
                data.update(filter(None, node.output))
        return data

    def types(self) -> dict[str, TensorType]:
        """The type of every tensor for which ONNX can infer one."""
        inferred = onnx.shape_inference.infer_shapes(self.skeleton(), data_prop=True).graph
        types = {}
        for value in (*inferred.input, *inferred.value_info, *inferred.output):
            tensor = value.type.tensor_type
            if tensor.elem_type:
                rank = len(tensor.shape.dim) if tensor.HasField("shape") else None
                types[value.name] = TensorType(tensor.elem_type, rank)
        for name, values in self.weights.items():
            types[name] = TensorType(helper.np_dtype_to_tensor_dtype(values.dtype), values.ndim)
        return types

    def float_tensors(self) -> set[str]:
        return {name for name, kind in self.types().items() if kind.element == TensorProto.FLOAT}

    def forget_declared_types(self) -> None:
        """Drop the file's notes on inner tensors, before an edit that makes them untrue."""
        self._declared = []

    def cleanup(self) -> None:
        """Put each node after those that it reads, and drop what no output needs."""
        self._drop_removed()
        outputs = self.output_names
        live = self._toposort([node for node in self.nodes if outputs.intersection(node.output)])
        # Again from every live node, so that those which are in order stay where they are.
        self.nodes = list(self._toposort([n for n in self.nodes if n.name in live]).values())
        needed = outputs.union(*map(tensors_read, self.nodes)) - {""}
        self.weights = {name: values for name, values in self.weights.items() if name in needed}
        self._declared = [value for value in self._declared if value.name in needed]

    def _toposort(self, roots: Sequence[NodeProto]) -> dict[str, NodeProto]:
        """`roots` and all that they depend on, by name, each after those that it reads."""
        producers = self.producers()
        ordered: dict[str, NodeProto] = {}
        entered: set[str] = set()
        stack = list(reversed(roots))
        while stack:
            node = stack[-1]
            if node.name in entered:
                ordered.setdefault(node.name, stack.pop())
                continue
            entered.add(node.name)
            sources = [producers[name] for name in tensors_read(node) if name in producers]
            stack += [source for source in reversed(sources) if source.name not in entered]
        return ordered

    def _model(self, initializers: Iterable[TensorProto] = ()) -> onnx.ModelProto:
        model = copy.deepcopy(self._shell)
        needed_ir = helper.find_min_ir_version_for(list(model.opset_import), ignore_unknown=True)
        model.ir_version = max(needed_ir, min(model.ir_version, 10))
        model.graph.node.extend(self.nodes)
        model.graph.input.extend(self.inputs)
        model.graph.output.extend(self.outputs)
        model.graph.value_info.extend(v for v in self._declared if v.name not in self.weights)
        model.graph.initializer.extend(initializers)
        return model

    def skeleton(self) -> onnx.ModelProto:
        """The model with its large weights as inputs, for ONNX's tools to work on cheaply."""
        model = self._model()
        for name, values in self.weights.items():
            if values.size <= _SMALL_WEIGHT_ELEMENTS:
                model.graph.initializer.append(numpy_helper.from_array(values, name))
            else:
                element = helper.np_dtype_to_tensor_dtype(values.dtype)
                model.graph.input.append(helper.make_tensor_value_info(name, element, values.shape))
        return model

    def to_model(self) -> onnx.ModelProto:
        """The whole model in memory."""
        return self._model(numpy_helper.from_array(v, name) for name, v in self.weights.items())

    def save(self, path: Path, extra_outputs: Iterable[str] = (), is_scratch: bool = False) -> None:
        """Write the model; large ones keep their weights in `path` + ".data"."""
        most_bytes = SCRATCH_INLINE_BYTES if is_scratch else MAX_INLINE_BYTES
        if sum(values.nbytes for values in self.weights.values()) <= most_bytes:
            model = self.to_model()
        else:
            model = self._model(self._write_weights(path.with_name(f"{path.name}.data")))
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in extra_outputs)
        save(model, path.parent, path.name)

    def _write_weights(self, path: Path) -> Iterator[TensorProto]:
        with path.open("wb") as file:
            for name, values in self.weights.items():
                tensor = numpy_helper.from_array(values, name)
                if values.size > _SMALL_WEIGHT_ELEMENTS and tensor.HasField("raw_data"):
                    move_out(tensor, file)
                yield tensor
