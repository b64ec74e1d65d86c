"""Work grows with a graph's size and no faster. It is counted here, and timed in the benchmarks."""

import numpy as np
import pytest

from tests.support.deep_models import resnet, transformer
from tests.support.small_graphs import WEAK, rewritten, workload_of
from trtfleet.graphs import graph
from trtfleet.quantize import statistics
from trtfleet.quantize.calibrators import Histogram
from trtfleet.records.offloads import BINS


@pytest.mark.parametrize(
    ("make", "depths", "choices"),
    [
        (resnet, (4, 24), {"sparsity": True}),
        (resnet, (4, 40), {"bias_fitting": True}),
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


def test_calibration_visits_a_tensor_no_more_often_in_a_deeper_graph(tmp_path, monkeypatch):
    visits, add_tensor = [], statistics._add_tensor

    def counted(found, name, *rest):
        visits.append(name)
        add_tensor(found, name, *rest)

    monkeypatch.setattr(statistics, "_add_tensor", counted)
    monkeypatch.setattr(statistics, "_BATCH_BYTES", 1 << 19)  # So that a few blocks outgrow it.

    def visits_per_tensor(depth):
        net = transformer(depth)
        visits.clear()
        rewritten(workload_of(tmp_path, net.model(), net.samples(12)), "int8", equalization=False)
        return len(visits) / len(set(visits))

    assert visits_per_tensor(4) < 1.2 * visits_per_tensor(2)


def test_a_histogram_holds_only_the_run_of_bins_in_use():
    histogram = Histogram()
    histogram.add(np.maximum(np.random.default_rng(0).normal(size=10_000), 0).astype(np.float32))
    assert histogram.held.sum() == 10_000
    assert histogram.held.size < BINS / 10
