"""Bringing attention into the form that TensorRT fuses best: Softmax(Q K * scale + mask) V."""

from __future__ import annotations

import math
from collections.abc import Container, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise, zip_longest

import numpy as np
from onnx import NodeProto, TensorProto, helper

from trtfleet.graphs.graph import RESHAPING_OPS, Graph, attribute, is_op
from trtfleet.graphs.known_values import Known, ValueBounds, infer_known
from trtfleet.graphs.links import Links

_SCORE_OPS = ("Add", "Cast", "Div", "Flatten", "Identity", "Mul", "Where")
_PROBABILITY_OPS = ("Cast", "Dropout", "Identity", "IsNaN", "Reshape", "Where")
_OPERAND_OPS = (*RESHAPING_OPS, "Div", "Mul")
_LARGEST_FLOAT = float(np.finfo(np.float32).max)
_MAX_STEPS = 8  # Between a product and the softmax.


@dataclass(frozen=True)
class _Block:
    scores: NodeProto  # The product of queries and keys.
    before: list[NodeProto]  # From there to the softmax.
    softmax: NodeProto
    after: list[NodeProto]  # From there to the product with the values, which is last.


def clean_attention(graph: Graph, keep: Container[str] = ()) -> bool:
    """Rewrite a simplified graph's attention in place. True if anything changed.

    A block with a node named in `keep` is left alone. The products and the softmax keep their
    names, and a tensor that keeps its name keeps its values.
    """
    with graph.linked() as links:
        cleaner = _Cleaner(graph, links)
        blocks = [
            block
            for block in cleaner.find_blocks()
            if not any(node.name in keep for node in cleaner.nodes_of(block))
        ]
        changed = False
        for block in blocks:
            changed |= cleaner.clean(block)
    if changed:
        graph.cleanup()
    return changed


class _Cleaner:
    def __init__(self, graph: Graph, links: Links) -> None:
        self._graph, self._links = graph, links
        self._data = graph.data_tensors()
        self._is_in_order = True

    def _in_order(self) -> Graph:
        """ONNX's inference needs that."""
        if not self._is_in_order:
            self._graph.cleanup()
            self._is_in_order = True
        return self._graph

    @cached_property
    def _known(self) -> Known:
        return infer_known(self._in_order())

    @cached_property
    def _bounds(self) -> ValueBounds:
        return ValueBounds(self._in_order(), self._known.values)

    @cached_property
    def _floats(self) -> set[str]:
        return self._in_order().float_tensors()

    def find_blocks(self) -> Iterator[_Block]:
        for softmax in (node for node in self._graph.nodes if is_op(node, "Softmax")):
            before, after = self._path_from_scores(softmax.input[0]), self._path_to_values(softmax)
            if before and after:
                yield _Block(before[0], before[1:], softmax, after)

    def _is_product(self, node: NodeProto | None) -> bool:
        return node is not None and is_op(node, "MatMul") and self._data.issuperset(node.input)

    def _path_from_scores(self, name: str, steps: int = _MAX_STEPS) -> list[NodeProto]:
        node = self._links.producer(name)
        if node is None or self._is_product(node):
            return [node] if node else []
        if steps and is_op(node, *_SCORE_OPS):
            for source in node.input:
                if path := self._path_from_scores(source, steps - 1):
                    return [*path, node]
        return []

    def _path_to_values(self, softmax: NodeProto) -> list[NodeProto]:
        path: dict[str, NodeProto] = {}
        frontier = [softmax]
        for _ in range(_MAX_STEPS):
            readers = [it for node in frontier for it in self._links.readers(node.output[0])]
            if product := next(filter(self._is_product, readers), None):
                return [*path.values(), product]
            frontier = [node for node in readers if is_op(node, *_PROBABILITY_OPS)]
            path |= {node.name: node for node in frontier}
        return []

    def nodes_of(self, block: _Block) -> list[NodeProto]:
        operands = [node for side in (0, 1) for node in self._operand_path(block.scores, side)]
        return [*operands, block.scores, *block.before, block.softmax, *block.after]

    def _operand_path(self, product: NodeProto, side: int) -> list[NodeProto]:
        """The nodes that scale and reshape an operand for this product alone, the last first."""
        path: list[NodeProto] = []
        name = product.input[side]
        while (node := self._links.producer(name)) and is_op(node, *_OPERAND_OPS):
            scaled = self._scaled(node)
            is_shared = not sole_reader(self._graph, name)
            if is_shared or (is_op(node, "Div", "Mul") and not scaled):
                break
            path.append(node)
            name = scaled[0] if scaled else node.input[0]
        return path

    def _scaled(self, node: NodeProto) -> tuple[str, float] | None:
        """The tensor and the factor, if the node multiplies or divides by one number."""
        if not is_op(node, "Div", "Mul"):
            return None
        for tensor, number in [node.input, node.input[::-1]][: 1 + is_op(node, "Mul")]:
            value = self._graph.weights.get(number, self._known.values.get(number))
            if value is None or value.shape not in ((), (1,)) or value.dtype != np.float32:
                continue
            if 0 < abs(value.item()) < math.inf:
                return tensor, value.item() if is_op(node, "Mul") else 1 / value.item()
        return None

    def clean(self, block: _Block) -> bool:
        steps = (
            self._unflatten_softmax,
            self._guard_by_nan,
            self._drop_idle_nodes,
            self._join_scales,
            self._transpose_keys_at_once,
        )
        changed = False
        for step in steps:
            nodes = self.nodes_of(block)
            sources = [self._links.producer(name) for node in nodes for name in node.input]
            if step(block):
                changed, self._is_in_order = True, False
                for node in nodes:
                    self._links.note(node)
                self._links.remove_unread([*nodes, *sources], self._graph.output_names)
        return changed

    def _unflatten_softmax(self, block: _Block) -> bool:
        """Converting from opset 12 or older puts a Flatten and a Reshape around the softmax."""
        softmax, restore = block.softmax, block.after[0]
        flatten = self._source(softmax, "Softmax", "Flatten")
        shape = self._links.producer(restore.input[1]) if is_op(restore, "Reshape") else None
        if not (flatten and shape and is_op(shape, "Shape") and shape.input == flatten.input):
            return False
        last_axis = len(self._known.shapes.get(flatten.input[0], ())) - 1
        if shape.attribute or attribute(flatten, "axis", 1) not in (-1, last_axis):
            return False
        is_shared = len(list(self._links.readers(softmax.output[0]))) > 1
        is_shared |= softmax.output[0] in self._graph.output_names
        if is_shared or attribute(softmax, "axis", -1) not in (-1, 1):
            return False
        self._graph.remove_node(restore)
        softmax.input[0], softmax.output[0] = flatten.input[0], restore.output[0]
        softmax.ClearField("attribute")
        softmax.attribute.append(helper.make_attribute("axis", -1))
        return True

    def _guard_by_nan(self, block: _Block) -> bool:
        """ONNX's Attention zeroes the rows whose mask peaks at -inf, which gets an older kernel."""
        guard = block.after[0]
        test = self._source(guard, "Where", "Equal")
        peak = self._source(test, "Equal", "ReduceMax")
        masks = [name for node in block.before[-1:] if is_op(node, "Add") for name in node.input]
        if not (
            test and peak and peak.input[0] in masks and guard.input[2] in block.softmax.output
        ):
            return False
        axes = attribute(peak, "axes", self._graph.constant(peak, 1))
        settings = (attribute(peak, "keepdims", 1), attribute(block.softmax, "axis", -1))
        if not np.array_equal(axes, [-1]) or settings != (1, -1):
            return False
        if self._bounds[test.input[1]].high > -math.inf:
            return False
        guard.input[0] = self._graph.add_node("IsNaN", guard.input[2:], f"{guard.name}_test")
        return True

    def _source(self, node: NodeProto | None, op_type: str, source_type: str) -> NodeProto | None:
        """What makes the node's first input, if both are of these types."""
        source = self._links.producer(node.input[0]) if node and is_op(node, op_type) else None
        return source if is_op(source, source_type) else None

    def _drop_idle_nodes(self, block: _Block) -> bool:
        """Masks that hide nothing, guards against a NaN that cannot arise, and casts to FP32."""
        idle = []  # Each with the input that it passes on.
        reach = 1.0  # How far the masks can move a score.
        for last, node in pairwise([block.scores, *block.before]):
            for other in set(node.input[-2:]) - set(last.output):
                low, high = self._bounds[other]
                if is_op(node, "Add") and low == high == 0:
                    place = 1 - list(node.input).index(other)
                    if not self._widens(other, node.input[place]):
                        idle.append((node, place))
                elif is_op(node, "Add", "Where"):
                    reach += max(-low, high)
                else:
                    scaled = self._scaled(node)
                    reach *= abs(scaled[1]) if scaled else math.inf
        for node in [*block.before, *block.after]:
            is_cast = is_op(node, "Cast") and attribute(node, "to") == TensorProto.FLOAT
            test = self._source(node, "Where", "IsNaN") if node in block.after else None
            if is_cast and node.input[0] in self._floats:
                idle.append((node, 0))
            elif test and test.input[0] == node.input[2] and reach <= _LARGEST_FLOAT:
                idle.append((node, 2))
        return (
            sum(redirect(self._graph, node.output[0], node.input[place]) for node, place in idle)
            > 0
        )

    def _widens(self, mask: str, scores: str) -> bool:
        """Whether adding the mask is seen to broadcast the scores to another shape."""
        if mask not in self._known.shapes or scores not in self._known.shapes:
            return False
        sizes = zip_longest(self._known.shapes[mask][::-1], self._known.shapes[scores][::-1])
        return any(own is None or (own == 1 and its not in (1, None)) for its, own in sizes)

    def _join_scales(self, block: _Block) -> bool:
        """Exporters scale queries and keys apart, which adds work around the fused kernel."""
        paths = [self._operand_path(block.scores, side) for side in (0, 1)]
        factors = [scaled[1] for path in paths for node in path if (scaled := self._scaled(node))]
        if not factors:
            return False
        for path in paths:
            is_rescaled = False
            for node in reversed(path):
                if scaled := self._scaled(node):
                    is_rescaled = True
                    redirect(self._graph, node.output[0], scaled[0])
                elif is_rescaled:
                    rename_output(self._graph, node, "unscaled")
        graph, product = self._graph, block.scores
        scores, product.output[0] = product.output[0], graph.new_name(f"{product.name}_unscaled")
        scale = graph.add_weight(f"{product.name}_factor", np.array(math.prod(factors), np.float32))
        graph.add_node("Mul", [product.output[0], scale], f"{product.name}_scale", scores)
        return True

    def _transpose_keys_at_once(self, block: _Block) -> bool:
        """torch.export swaps the keys' last two axes by a Reshape, a Transpose and a Reshape."""
        path = self._operand_path(block.scores, 1)[:3]
        if [node.op_type for node in path] != ["Reshape", "Transpose", "Reshape"]:
            return False
        restore, swap, merge = path
        keys, merged, restored = (
            self._known.shapes.get(name, ())
            for name in (merge.input[0], merge.output[0], restore.output[0])
        )
        if len(keys) < 3 or attribute(swap, "perm") != [0, 2, 1] or merged[1:] != keys[-2:]:
            return False
        if restored != (*keys[:-2], keys[-1], keys[-2]):
            return False
        axes = list(range(len(keys)))
        name = f"{swap.name}_keys"
        perm = [*axes[:-2], axes[-1], axes[-2]]
        redirect(
            self._graph,
            restore.output[0],
            self._graph.add_node("Transpose", merge.input[:1], name, perm=perm),
        )
        return True


def sole_reader(graph: Graph, name: str) -> NodeProto | None:
    """The node that reads a tensor's values, if that is their only use."""
    with graph.linked() as links:
        readers = [node for node in links.readers(name) if not is_op(node, "Shape")]
    is_read_once = len(readers) == 1 and list(readers[0].input).count(name) == 1
    return readers[0] if is_read_once and name not in graph.output_names else None


def redirect(graph: Graph, old: str, new: str) -> bool:
    """Have nodes read `new` in place of `old`, which stays only for an output or a body."""
    with graph.linked() as links:
        readers = [node for node in links.readers(old) if old in node.input]
        for node in readers:
            node.input[:] = [new if name == old else name for name in node.input]
            links.note(node)
    return bool(readers)


def rename_output(graph: Graph, node: NodeProto, suffix: str) -> None:
    """For one whose values change, so that no scale in a saved plan is taken for it."""
    old, node.output[0] = node.output[0], graph.new_name(f"{node.output[0]}_{suffix}")
    redirect(graph, old, node.output[0])
