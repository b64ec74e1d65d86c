"""Layers that do not build are left in float, and the row says so."""

import itertools
import json

import pytest
from optuna.trial import TrialState

from testbed.scripted import failed, station, stored_studies
from tests.support.placed_models import quantized, vision_transformer, write_net
from tests.support.small_graphs import STRONG, resnet, rewritten, workload_of
from trtfleet import report
from trtfleet.engines.tensorrt_offline import compile_for_gpu
from trtfleet.quantize import make_recipe, rewrite
from trtfleet.records.config import Config, Recipe
from trtfleet.records.errors import TrialError
from trtfleet.records.quantization import QuantizationSettings
from trtfleet.records.runtimes import GraphTarget
from trtfleet.records.workload import GRAPH_FILE
from trtfleet.report.labels import labelled
from trtfleet.search.loop.fallbacks import Fallbacks
from trtfleet.search.loop.suspects import Suspects

SETTINGS = QuantizationSettings()
INT8 = "[space]\nprecision = 'int8'\nbatch_size = {}\n[search]\nsampler = 'grid'\n"
# As TensorRT-RTX 1.6 refuses an INT8 convolution: it names no node.
NAMELESS = (
    "TensorRT could not build the engine.\n[E] IBuilder::buildSerializedNetwork: Error Code 1: "
    "Myelin (cudnn_impl.cpp:89: CHECK(dtype == myelinTypeFloat) failed.)"
)
NO_KERNEL = "[E] 10: Could not find any implementation for node {}."


@pytest.fixture
def sweep(sweep, tmp_path):
    for name in ("vit", "resnet"):
        write_net(tmp_path, name)
    return sweep


def spared(rows):
    return [sorted(json.loads(it)["nodes"]) for it in rows.float_fallback]


def failures(fleet):
    return sum(call.columns["status"] != "ok" for call in fleet.calls)


def test_one_failed_build_finds_the_convolution_for_every_batch_size(fleet, sweep, out, tmp_path):
    def script(call):
        if "patches" in quantized(call):
            failed(call.columns, "build_failed", NAMELESS)

    fleet.script = script
    rows = sweep(INT8.format([1, 8]) + "confirm = 2", ["vit"])
    assert failures(fleet) == 1 and set(rows.status) == {"ok"}
    assert sorted(rows.purpose) == ["confirm", "confirm", "search", "search"]
    assert spared(rows) == [["patches"]] * 4
    assert json.loads(rows.float_fallback[0])["cause"] == NAMELESS
    assert all("1 node built only in float" in it["variant"] for it in labelled(rows))
    (graph,) = {call.request.graph.folder for call in fleet.calls[1:]}
    assert "/1/up" in quantized(fleet.calls[-1])
    states = [trial.state for trial in stored_studies(out)["T4"].trials]
    assert states == [TrialState.FAIL, TrialState.COMPLETE, TrialState.COMPLETE]

    fleet.stations.append(station(card="1"))
    rows = sweep(INT8.format([1, 8, 32]), ["vit"])
    assert not failures(fleet) and {it.request.graph.folder for it in fleet.calls} == {graph}
    report.export(out, tmp_path / "shipped")
    (exported,) = (it for it in (tmp_path / "shipped").rglob(GRAPH_FILE) if it.is_file())
    assert exported.read_bytes() == (graph / GRAPH_FILE).read_bytes()


def test_a_row_that_built_whole_is_confirmed_whole(fleet, sweep):
    def script(call):
        if call.config.batch_size == 8 and "classes" in quantized(call):
            failed(call.columns, "build_failed", NO_KERNEL.format("classes"))

    fleet.script = script
    sweep(INT8.format(1) + "confirm = 0", ["vit"])
    rows = sweep(INT8.format([1, 8]) + "confirm = 2", ["vit"])
    assert list(rows.float_fallback.isna()) == list(rows.batch_size == 1)
    confirmed = {it.config.batch_size: quantized(it) for it in fleet.calls if it.confirming}
    assert confirmed[1] - confirmed[8] == {"classes"}


def test_where_nothing_builds_quantized_the_row_fails_and_the_search_is_made_once(fleet, sweep):
    def script(call):
        if quantized(call):
            failed(call.columns, "build_failed", NAMELESS)

    fleet.script = script
    rows = sweep(INT8.format([1, 8, 32]), ["resnet"])
    assert set(rows.status) == {"build_failed"} and rows.float_fallback.isna().all()
    assert all(error.startswith(NAMELESS) for error in rows.error) and "not help" in rows.error[0]
    assert all(map(quantized, fleet.calls)) and 3 < len(fleet.calls) <= 3 + 8


@pytest.fixture(scope="module")
def vit(tmp_path_factory):
    net = vision_transformer()
    return workload_of(tmp_path_factory.mktemp("vit"), net.model(), net.samples(8))


def build_until_done(workload, error_of, fallbacks=None, status="build_failed", target=STRONG):
    """The nodes left in float, or None if it never builds, and how many builds failed."""
    fallbacks = fallbacks or Fallbacks("fp16")
    config = Config("net", "trt", make_recipe(SETTINGS, "int8"), 2)
    for count in itertools.count():
        tried = fallbacks.for_config(config)
        graph = rewrite(workload, config.recipe, target, tried.applied_to(SETTINGS))
        if not (error := error_of(graph)):
            return [name for name, _ in tried.nodes], count
        if not fallbacks.tries_again(config, tried, graph, {"status": status, "error": error}):
            return None, count + 1


def refusing(nodes, message):
    def error_of(graph):
        culprits = [it for it in nodes if graph.requested_precisions[it] == "int8"]
        return culprits and message.format(culprits[0])

    return error_of


MLP = ["/0/down", "/0/up", "/1/down", "/1/up"]
ATTENTION = ["/0/mix", "/0/scores", "/1/mix", "/1/scores"]


@pytest.mark.parametrize(
    ("nodes", "message", "expected"),
    [
        (["/1/up"], NO_KERNEL, (["/1/up"], 1)),
        (["/0/up", "/1/up"], NO_KERNEL, (MLP, 2)),
        (["/0/mix"], NAMELESS, (ATTENTION, 2)),
        (["classes"], "TensorRT could not make an execution context.", (["classes"], 3)),
        (["/1/up"], NO_KERNEL.format("{{ForeignNode[/1/norm2.../1/act]}}"), (MLP, 1)),
        (["patches", "/0/mix"], NAMELESS, ([*ATTENTION, "patches"], 6)),
    ],
)
def test_the_culprit_is_found_in_few_builds(vit, nodes, message, expected):
    assert build_until_done(vit, refusing(nodes, message)) == expected


@pytest.mark.parametrize("status", ["out_of_memory", "timeout", "crashed", "wrong_output"])
def test_other_failures_are_not_the_layers(vit, status):
    assert build_until_done(vit, refusing(["patches"], NO_KERNEL), status=status) == (None, 1)


def test_a_model_that_fails_in_fp16_too_is_not_searched(vit):
    fallbacks = Fallbacks("fp16")
    fallbacks.note(Config("net", "trt", Recipe("fp16"), 2), {"status": "build_failed"})
    assert build_until_done(vit, refusing(["patches"], NAMELESS), fallbacks) == (None, 1)


def test_the_real_compilers_message_leads_to_the_layer(tmp_path):
    """INT8 as it is written for later GPUs has FP32 scales in linear layers, which Turing lacks."""
    pytest.importorskip("tensorrt_rtx")
    net = resnet()

    def error_of(graph):
        try:
            compile_for_gpu(graph.folder / GRAPH_FILE, {"x": (2, *net.sample_shape)}, (7, 5))
        except TrialError as error:
            return str(error)

    workload = workload_of(tmp_path, net.model(), net.samples(8))
    target = GraphTarget("tensorrt-rtx", compute_capability=(8, 0))
    assert build_until_done(workload, error_of, target=target) == (["head"], 1)


@pytest.fixture(scope="module")
def int8_resnet(tmp_path_factory):
    net = resnet()
    folder = tmp_path_factory.mktemp("resnet")
    return rewritten(workload_of(folder, net.model(), net.samples(8)), "int8")


@pytest.mark.parametrize(
    ("message", "named"),
    [
        (NO_KERNEL.format("a2.1 + a2.1_Q + a2 + a_add + PWN(a_out)"), {"a2", "a_add"}),
        (NO_KERNEL.format("a1_relu_Q_clone_0"), {"a2"}),
        ("Cannot compile operation 'head_U76' for Turing (SM75)", {"head"}),
        (NO_KERNEL.format("{ForeignNode[a1...head]}"), set()),
        (NO_KERNEL.format("/a1/other + a1_relu"), set()),
        ("The head size is not supported.", set()),
    ],
)
def test_names_in_a_message(int8_resnet, message, named):
    assert Suspects(int8_resnet, message).named() == named
