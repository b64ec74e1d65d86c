"""Regions of a graph, which are quantized or left in float as one.

They follow from what lies before and after each layer, so repeated blocks share a region whatever
their names. docs/quantization.md lists them.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping

from trtfleet.graphs.graph import Graph, is_op, tensors_read
from trtfleet.quantize.layers import MatrixLayer

_Links = dict[str, list[str]]  # From each node to its neighbours on one side, which come earlier.


def find_regions(graph: Graph, layers: Mapping[str, MatrixLayer]) -> dict[str, str]:
    """The region of each layer and each residual Add, by name.

    Pooling and concatenation have none: they are quantized where the layers around them are.
    """
    sources, readers = _data_flow(graph)
    products = {name for name, layer in layers.items() if layer.attention}
    adds = _residual_adds(graph, sources, layers)
    stops = {*layers, *adds}
    before, after = _nearest(sources, stops), _nearest(readers, stops)
    trunk = {name for name in stops if name not in layers or not layers[name].is_linear}
    follows_trunk, feeds_trunk = _nearest(sources, trunk), _nearest(readers, trunk)

    def region_of(name: str, layer: MatrixLayer) -> str:
        if layer.attention:
            return "attention"
        if products & (before[name] | after[name]):
            return "projections"
        if not before[name]:
            return "stem"
        if not after[name] or (layer.is_linear and follows_trunk[name] and not feeds_trunk[name]):
            return "head"
        if layer.is_linear:
            return "mlp"
        return "depthwise" if layer.groups > 1 and layer.weight_shape[1] == 1 else "body"

    regions = {name: region_of(name, layer) for name, layer in layers.items()}
    return regions | dict.fromkeys(adds, "residual")


def _data_flow(graph: Graph) -> tuple[_Links, _Links]:
    """The nodes that each node reads, and those that read it. A shape carries no data."""
    data, producers = graph.data_tensors(), graph.producers()
    sources: _Links = {}
    readers: _Links = {node.name: [] for node in reversed(graph.nodes)}
    for node in graph.nodes:
        read = [] if data.isdisjoint(node.output) else tensors_read(node)
        sources[node.name] = [producers[it].name for it in read if it in data and it in producers]
        for source in sources[node.name]:
            readers[source].append(node.name)
    return sources, readers


def _nearest(links: _Links, stops: Container[str]) -> dict[str, set[str]]:
    """For each node, the first of `stops` on each path along `links`."""
    found: dict[str, set[str]] = {}
    for name, neighbours in links.items():
        found[name] = _reached(neighbours, found, stops)
    return found


def _reached(
    names: Iterable[str], found: Mapping[str, set[str]], stops: Container[str]
) -> set[str]:
    return {stop for name in names for stop in ({name} if name in stops else found[name])}


def _residual_adds(graph: Graph, sources: _Links, layers: Mapping[str, MatrixLayer]) -> list[str]:
    """Those that join two paths through different layers, unlike a bias, a mask or a GELU's."""
    data, producers, before = graph.data_tensors(), graph.producers(), _nearest(sources, layers)
    adds = []
    for node in graph.nodes:
        if is_op(node, "Add") and data.issuperset(node.input):
            first, second = (
                _reached([producers[it].name] if it in producers else [], before, layers)
                for it in node.input
            )
            if first != second and not any(layers[name].attention for name in first | second):
                adds.append(node.name)
    return adds
