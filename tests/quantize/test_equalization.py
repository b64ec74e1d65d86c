import json

import numpy as np
import pytest

from tests.support.small_graphs import (
    WEAK,
    Net,
    distance,
    load,
    resnet,
    rewritten,
    run,
    unet,
    workload_of,
)
from trtfleet import quantize
from trtfleet.graphs.graph import Graph
from trtfleet.graphs.simplifying import simplify
from trtfleet.quantize.equalization import equalize, find_streams
from trtfleet.quantize.layers import find_layers
from trtfleet.records.errors import InputError
from trtfleet.records.workload import PLAN_FILE


def perceptron():
    net = Net(5, 32)
    hidden = net.op("LeakyRelu", "act", net.linear("up", "x", 32, 48))
    net.linear("down", hidden, 48, 32)
    return net


def preactivation():
    net = Net(16, 8, 8)
    constants = [net.normal(16), net.normal(16), net.normal(16), 1 + net.normal(16) ** 2]
    active = net.op("Relu", "act", net.op("BatchNormalization", "norm", "x", *constants))
    grouped = net.op("Relu", "grouped_act", net.conv("grouped", active, 16, 32, group=4))
    net.op("ConvTranspose", "up", grouped, net.normal(32, 8, 2, 2), strides=[2, 2], group=2)
    return net


def between_convolutions(middle):
    net = Net(16, 16, 16)
    net.conv("last", middle(net, net.conv("first", "x", 16, 16)), 16, 16)
    return net


def streams_of(net, *outputs):
    graph = Graph(net.model(*outputs))
    simplify(graph)
    return graph, find_streams(graph, find_layers(graph))


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (resnet, {"max_pool", "a1_relu", "b1_relu", "flat"}),
        (unet, {"down_relu"}),  # A concatenation reads the other.
        (perceptron, {"act"}),
        (preactivation, {"act", "grouped_act"}),
    ],
)
def test_any_factors_leave_the_outputs_as_they_were(make, expected):
    net = make()
    graph, streams = streams_of(net)
    assert set(streams) == expected
    factors = {name: np.exp(net.normal(it.width)) for name, it in streams.items()}
    equalize(graph, streams, factors)
    samples = net.samples(4)
    assert distance(run(graph.to_model(), samples), run(net.model(), samples)) < 1e-5


@pytest.mark.parametrize(
    "middle",
    [
        lambda net, x: net.op("Clip", "six", x, 0.0, 6.0),
        lambda net, x: net.op("Mul", "swish", x, net.op("Sigmoid", "gate", x)),
        lambda net, x: net.op("Add", "input_skip", x, "x"),
        lambda net, x: net.op("Add", "by_column", x, net.normal(16)),
        lambda net, x: net.op("Add", "one_for_all", x, net.conv("narrow", "x", 16, 1)),
        lambda net, x: net.linear("along_rows", x, 16, 16),
        lambda net, x: net.op("Add", "table", x, net.op("Relu", "cut", net.normal(16, 16, 16))),
    ],
)
def test_channels_that_cannot_be_rescaled_are_left(middle):
    assert not streams_of(between_convolutions(middle))[1]


def test_an_output_keeps_its_channels():
    net = between_convolutions(lambda net, x: net.op("Relu", "act", x))
    assert streams_of(net)[1] and not streams_of(net, "act", "last")[1]


def test_a_weight_that_is_shared_or_an_output_keeps_its_values():
    net = between_convolutions(lambda net, x: net.op("Relu", "act", x))
    net.nodes[-1].input[1] = "first.1"
    model = net.model("last", "first.2")
    graph, streams = streams_of(net, "last", "first.2")
    equalize(graph, streams, {"act": np.exp(net.normal(16))})
    assert np.array_equal(graph.weights["first.2"], net.weights["first.2"])
    samples = net.samples(2)
    assert distance(run(graph.to_model(), samples), run(model, samples)) < 1e-5


@pytest.fixture
def uneven(tmp_path):
    """Two channels of a residual stream are 50 times the others, which changes no output."""
    net = resnet()
    for writer in ("stem.1", "stem.2", "a2.1", "a2.2"):
        net.weights[writer][:2] *= 50
    for reader in ("a1.1", "b1.1", "shortcut.1"):
        net.weights[reader][:, :2] /= 50
    return net, workload_of(tmp_path, net.model(), net.samples(64))


def test_it_regains_accuracy_on_unseen_samples_and_adds_no_node(uneven):
    net, workload = uneven
    even, plain = (load(rewritten(workload, "int8", WEAK, equalization=it)) for it in (None, False))
    unseen = net.samples()
    errors = [distance(run(it, unseen), run(net.model(), unseen)) for it in (even, plain)]
    assert errors[0] < errors[1] / 3
    assert [it.op_type for it in even.graph.node] == [it.op_type for it in plain.graph.node]


def test_a_calibration_cache_stays_that_of_the_model_as_it_came(uneven, tmp_path):
    _, workload = uneven
    for name, choice in (("even", True), ("plain", False)):
        graph = rewritten(workload, "int8", WEAK, equalization=choice)
        quantize.save(graph, tmp_path / "out.onnx", calibration_cache=tmp_path / name)
    assert (tmp_path / "even").read_text() == (tmp_path / "plain").read_text()


def test_its_plan_gives_the_same_graph_and_refuses_other_widths(uneven, tmp_path):
    net, workload = uneven
    graph = rewritten(workload, "int8", WEAK)
    again = rewritten(workload, "int8", WEAK, {"plan": graph.folder / PLAN_FILE})
    samples = net.samples(4)
    assert np.array_equal(run(load(again), samples), run(load(graph), samples))
    plan = json.loads((graph.folder / PLAN_FILE).read_text())
    plan["equalization"]["max_pool"].pop()
    (tmp_path / "plan.json").write_text(json.dumps(plan))
    with pytest.raises(InputError, match="31 factors for 32 channels"):
        rewritten(workload, "int8", WEAK, {"plan": tmp_path / "plan.json"})


def test_a_model_can_be_both_equalized_and_smoothed(tmp_path):
    net = perceptron()
    net.weights["up.1"] *= np.float32(np.exp(np.linspace(-3, 0, 48)))
    net.weights["down.1"] /= np.float32(np.exp(np.linspace(-3, 0, 48)))[:, None]
    workload = workload_of(tmp_path, net.model(), net.samples(16))
    graph = rewritten(workload, "int8", smoothquant_alpha=0.5)

    plan = json.loads((graph.folder / PLAN_FILE).read_text())
    assert plan["equalization"] and plan["tensors"].keys() == {"x_smoothed", "act_smoothed"}
