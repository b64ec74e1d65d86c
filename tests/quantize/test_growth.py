"""Work grows with a graph's size and no faster. It is counted here, and timed in the benchmarks."""

import pytest

from tests.support.deep_models import resnet, transformer
from tests.support.small_graphs import WEAK, rewritten, workload_of
from trtfleet.graphs import graph


@pytest.mark.parametrize(
    ("make", "depths", "choices"),
    [
        (resnet, (4, 24), {"sparsity": True}),
        (transformer, (2, 5), {"smoothquant_alpha": 0.5, "target": WEAK}),
    ],
)
def test_a_rewrite_looks_at_a_node_no_more_often_in_a_deeper_graph(
    tmp_path, monkeypatch, make, depths, choices
):
    looks = []
    monkeypatch.setattr(graph, "captured_tensors", lambda node: looks.append(node.name) or [])

    def looks_per_node(depth):
        net = make(depth)
        looks.clear()
        rewritten(workload_of(tmp_path, net.model(), net.samples(4)), "int8", **choices)
        return len(looks) / len(net.nodes)

    assert looks_per_node(depths[1]) < 1.2 * looks_per_node(depths[0])
