"""Moving the biases of attention's projections, for each of which TensorRT copies the tensor.

The keys' bias shifts a whole row of scores, which the softmax undoes. The values' bias passes
through, since a row of probabilities sums to 1, and joins the output projection's. The queries'
is added once the heads are apart.
"""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

from onnx import NodeProto

from trtfleet.graphs.attention import redirect, rename_output, sole_reader
from trtfleet.graphs.graph import Graph, attribute, is_op
from trtfleet.graphs.known_values import Shape, infer_known
from trtfleet.graphs.links import Links

_HEADS_FIRST = [0, 2, 1, 3]  # From batch, token, head and feature.
_TOKENS_LAST = [0, 2, 3, 1]


class _Projection(NamedTuple):
    product: NodeProto
    add: NodeProto
    place: int  # Of the bias, among the Add's inputs.
    width: int
    moves: list[NodeProto]  # The Reshape and Transpose nodes that follow.


class _Block(NamedTuple):
    queries: _Projection
    keys: _Projection
    values: _Projection
    output: _Projection
    scores: list[NodeProto]  # The first product, with its scales and masks.
    softmax: NodeProto
    mixing: list[NodeProto]  # The second product, with what merges the heads.

    @property
    def changing(self) -> list[NodeProto]:
        """The nodes whose results change."""
        moves = [*self.queries.moves, *self.keys.moves, *self.values.moves]
        return [*moves, *self.scores, *self.mixing, self.output.product]


def move_biases(graph: Graph, keep: Container[str] = ()) -> bool:
    """For cleaned attention with three separate projections and no NaN guard."""
    with graph.linked():
        blocks = _find_blocks(graph)
    if not blocks:
        return False
    shapes, changed = infer_known(graph).shapes, False
    with graph.linked() as links:
        for block in [block for block in blocks if _has_usual_layout(block, shapes, graph.opset)]:
            projections = (block.queries, block.keys, block.values, block.output)
            linear = [node for it in projections for node in (it.product, it.add)]
            if not any(node.name in keep for node in (*linear, *block.changing, block.softmax)):
                _move(graph, links, block, int(shapes[block.queries.moves[0].output[0]][-1]))
                changed = True
    graph.cleanup()
    return changed


def _find_blocks(graph: Graph) -> list[_Block]:
    def follow(node: NodeProto, *op_types: str) -> tuple[list[NodeProto], NodeProto | None]:
        """The run of `op_types` that alone reads the node, and what alone reads that."""
        run: list[NodeProto] = []
        while (reader := sole_reader(graph, node.output[0])) and is_op(reader, *op_types):
            if is_op(reader, "Div", "Mul"):  # Only a scale keeps a row's shift the same throughout.
                scale = graph.constant(reader, 1)
                if scale is None or scale.size != 1:
                    break
            run.append(node := reader)
        return run, reader

    by_product, by_result = {}, {}
    for node in (node for node in graph.nodes if is_op(node, "MatMul")):
        weight, add = graph.constant(node, 1), follow(node)[1]
        if weight is None or add is None or not is_op(add, "Add"):
            continue
        place = 1 - list(add.input).index(node.output[0])
        bias = graph.constant(add, place)
        if bias is not None and bias.ndim == 1 and weight.shape[1:] == bias.shape:
            moves, reader = follow(add, "Reshape", "Transpose")
            by_product[node.name] = _Projection(node, add, place, bias.size, moves)
            if moves and reader:
                by_result[moves[-1].output[0]] = by_product[node.name]
    blocks = []
    for first in graph.nodes:
        if not is_op(first, "MatMul") or any(name not in by_result for name in first.input):
            continue
        scores, softmax = follow(first, "Add", "Div", "Mul")
        second = follow(softmax)[1] if softmax and is_op(softmax, "Softmax") else None
        if softmax and second and is_op(second, "MatMul") and second.input[1] in by_result:
            merging, last = follow(second, "Reshape", "Transpose")
            if last and last.name in by_product:
                queries, keys, values = (by_result[n] for n in (*first.input, second.input[1]))
                projections = (queries, keys, values, by_product[last.name])
                blocks.append(_Block(*projections, [first, *scores], softmax, [second, *merging]))
    return [
        it for it in blocks if len(graph.weights[it.output.product.input[1]]) == it.values.width
    ]


def _has_usual_layout(block: _Block, shapes: Mapping[str, Shape], opset: int) -> bool:
    """Whether each head gets its own run of features, and the heads merge in the same order."""

    def ends(node: NodeProto) -> tuple[Shape, Shape]:
        return shapes.get(node.input[0], ()), shapes.get(node.output[0], ())

    def splits(projection: _Projection, order: list[int]) -> bool:
        split, *transposes = projection.moves
        whole, apart = ends(split)
        if not is_op(split, "Reshape") or len(apart) != 4 or not isinstance(apart[3], int):
            return False
        has_heads = whole[:-1] == apart[:2] or apart[2] == projection.width / apart[3]
        return has_heads and _order(transposes) == order

    def is_idle(node: NodeProto) -> bool:
        """A Reshape that keeps three sizes of four keeps the last one too."""
        before, after = ends(node)
        same = sum(one == other for one, other in zip(before, after, strict=False))
        return is_op(node, "Reshape") and len(before) == len(after) == 4 and same >= 3

    merging = [node for node in block.mixing[1:] if not is_idle(node)]
    while merging and is_op(merging[-1], "Reshape"):
        merging.pop()
    return (
        attribute(block.softmax, "axis", -1 if opset >= 13 else 1) in (-1, 3)
        and splits(block.queries, _HEADS_FIRST)
        and splits(block.keys, _TOKENS_LAST)
        and splits(block.values, _HEADS_FIRST)
        and _order(merging) == _HEADS_FIRST
    )


def _order(transposes: Sequence[NodeProto]) -> list[int]:
    """Where they leave four axes; empty if any of them does something else."""
    order = [0, 1, 2, 3]
    for node in transposes:
        if len(perm := attribute(node, "perm", [])) != len(order):
            return []
        order = [order[axis] for axis in perm]
    return order


def _move(graph: Graph, links: Links, block: _Block, head_size: int) -> None:
    for node in block.changing:
        rename_output(graph, node, "unbiased")
    queries, output, first = block.queries, block.output, block.scores[0]
    for projection in (queries, block.keys, block.values):
        redirect(graph, projection.add.output[0], projection.product.output[0])
    query_bias, value_bias, output_bias = (
        graph.weights[it.add.input[it.place]] for it in (queries, block.values, output)
    )
    bias = graph.add_weight(f"{first.name}_query_bias", query_bias.reshape(-1, 1, head_size))
    first.input[0] = graph.add_node("Add", [first.input[0], bias], f"{first.name}_queries")
    links.note(first)
    passed = value_bias @ graph.weights[output.product.input[1]]
    graph.set_weight(output.add, output.place, output_bias + passed)
