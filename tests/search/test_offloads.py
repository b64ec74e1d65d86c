"""Preparing on a stand-in GPU: a real runner, worker and PyTorch. test_end_to_end.py adds Ray."""

import json
import logging
import socket
from contextlib import contextmanager
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client
from types import SimpleNamespace

import numpy as np
import pytest

from testbed.campaigns import write_campaign, write_model
from testbed.standins import standin_runtime
from tests.support.placed_models import vision_transformer, write_net
from trtfleet import quantize, search, workloads
from trtfleet.actors import DeviceRunner
from trtfleet.graphs import offloading
from trtfleet.graphs.graph import Graph
from trtfleet.quantize import statistics
from trtfleet.quantize.calibration import Samples
from trtfleet.quantize.layers import find_layers
from trtfleet.records.model_spec import ModelSpec
from trtfleet.records.quantization import QuantizationSettings
from trtfleet.records.runtimes import GraphTarget
from trtfleet.records.settings import validate
from trtfleet.search.folder import references
from trtfleet.search.folder.locks import lock_folder
from trtfleet.search.head_start import HeadStart
from trtfleet.search.lending import Lender
from trtfleet.search.loop import time_use as stopwatch
from trtfleet.search.loop.time_use import TimeUse

SETTINGS = QuantizationSettings(sensitivity_samples=2)
ONE_TRIAL = "[space]\nprecision = 'fp32'\nbatch_size = 1\n[search]\nconfirm = 0\n"


@pytest.fixture(scope="module")
def gpu(tmp_path_factory):
    faults = tmp_path_factory.mktemp("faults")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STANDIN_FAULTS", str(faults))
        runner = DeviceRunner([standin_runtime()], use_gpu=True)
        yield SimpleNamespace(
            device_info=runner.describe(),
            offload=lambda offload, inbox: runner.offload(offload),
            offload_delay=tuple,
            was_given_back=False,
            fault=faults / "offloads",
        )
        runner.close()


@pytest.fixture
def lend(gpu, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("TRTFLEET_CACHE", str(tmp_path / "cache"))
    caplog.set_level(logging.INFO, "trtfleet")

    @contextmanager
    def lent(is_wanted=True, cpu_references=(), fault=""):
        gpu.fault.write_text(fault)
        lender = Lender(SimpleNamespace(gpus=lambda: [gpu]), time_use := TimeUse())
        with lender.serving(is_wanted, frozenset(cpu_references)) as access, access.granted():
            yield time_use

    return lent


def prepare(folder, name="vit", net=None):
    if not (folder / f"{name}.onnx").exists():
        net = net or (vision_transformer(1) if name == "vit" else None)
        write_net(folder, name, net, samples=70)
    table = {"source": f"{name}.onnx", "evaluation": f"{name}.npz"}
    table["calibration"] = f"{name}-calibration.npz"
    return workloads.prepare(validate(ModelSpec, table, folder / "campaign.toml"))[0]


def reference(workload):
    return np.load(workload.evaluation / "reference-0.npy")


def quantized(workload, precision="int8"):
    recipe = quantize.make_recipe(SETTINGS, precision, keep_float_share=0.2)
    graph = quantize.rewrite(workload, recipe, GraphTarget(), SETTINGS)
    tensors = json.loads((graph.folder / "plan.json").read_text())["tensors"]
    return graph, {name: it["scale"] for name, it in tensors.items()}


@pytest.mark.parametrize(("name", "precision"), [("vit", "fp8"), ("resnet", "int8")])
def test_the_gpu_gives_what_the_cpu_gives(lend, tmp_path, caplog, monkeypatch, name, precision):
    with lend() as time_use, monkeypatch.context() as patch:
        for module in ("graphs.graph", "records.onnx_files"):  # As a large model is stored.
            patch.setattr(f"trtfleet.{module}.SCRATCH_INLINE_BYTES", 0)
        theirs = prepare(tmp_path, name)
        their_graph, their_scales = quantized(theirs, precision)
    for what in ("FP32 reference", "calibration", "sensitivity of its layers"):
        assert f"the {what} was computed on the Tesla T4" in caplog.text
    run = time_use.summary(0)
    assert run.cards[0].wall_busy_share == pytest.approx(run.cards[0].prepare_s / run.wall_s, 0.02)
    with lend(is_wanted=False):
        ours = prepare(tmp_path, name)
        graph, scales = quantized(ours, precision)
    assert (theirs.reference_device, ours.reference_device) == ("Tesla T4", None)
    assert graph.folder != their_graph.folder and "computed on the CPU" not in caplog.text
    np.testing.assert_allclose(reference(theirs), reference(ours), atol=1e-4)
    assert (theirs.data_hash, theirs.decoding_hash) == (ours.data_hash, ours.decoding_hash)
    assert theirs.reference_accuracy == ours.reference_accuracy == 1
    assert their_scales == pytest.approx(scales, 1e-4)
    assert their_graph.sensitivity == pytest.approx(graph.sensitivity, 0.02)


@pytest.mark.parametrize("name", ["vit", "resnet"])
def test_statistics_over_several_batches_are_the_cpus(lend, tmp_path, name):
    workload = prepare(tmp_path, name)
    graph = Graph.load(workload.graph / "model.onnx")
    layers = list(find_layers(graph).values())
    arguments = Samples.choose(workload, SETTINGS), layers, {it.node.input[0] for it in layers}, 3
    with lend() as time_use:
        found = statistics.collect(graph, *arguments)
    assert time_use.summary(0).cards
    for field, table in vars(statistics.collect(graph, *arguments)).items():
        assert getattr(found, field).keys() == table.keys()
        for key, values in table.items():
            theirs = getattr(found, field)[key]
            if field == "histograms":  # A value may fall into the next bin.
                np.testing.assert_allclose(theirs.counts(), values.counts(), 1e-4, 2)
            else:
                np.testing.assert_allclose(theirs, values, 1e-4, 1e-4)


def test_a_gpu_that_disagrees_leaves_nothing_of_its_own(lend, tmp_path, caplog):
    with lend(fault="wrong"):
        workload = prepare(tmp_path)
        graph, scales = quantized(workload)
    for what in ("FP32 reference", "calibration", "sensitivity of its layers"):
        assert f"the {what} is computed on the CPU, since the Tesla T4 disagrees" in caplog.text
    with lend(is_wanted=False):
        ours = prepare(tmp_path)
        our_graph, our_scales = quantized(ours)
    assert workload == ours and workload.reference_device is None
    assert (scales, graph.sensitivity) == (our_scales, our_graph.sensitivity)


def test_an_operator_that_pytorch_lacks_is_left_to_the_cpu(lend, tmp_path, caplog):
    net = vision_transformer(1)
    net.op("Softsign", "squashed", net.nodes[-1].output[0])
    with lend():
        assert prepare(tmp_path, net=net).reference_device is None
    assert "could not do it on the Tesla T4: Softsign is not defined there" in caplog.text


def test_a_driver_that_is_out_of_reach_leaves_it_to_the_cpu(lend, tmp_path, caplog):
    with Lender(None, TimeUse()).serving(True, frozenset()) as access:
        pass
    with access.granted():
        assert prepare(tmp_path).reference_accuracy == 1
    assert "the driver is out of reach" in caplog.text


def test_a_silent_caller_holds_up_no_other_and_the_key_is_needed():
    lender = Lender(SimpleNamespace(gpus=list), TimeUse())
    with lender.serving(True, frozenset()) as access, socket.create_connection(access.address):
        with pytest.raises(AuthenticationError):
            Client(access.address, authkey=b"another")
        with Client(access.address, authkey=access.key) as borrower:
            borrower.send(("nothing", None))
            assert borrower.recv() is None


def test_no_gpu_is_borrowed_once_another_driver_has_the_folder(tmp_path):
    fleet = SimpleNamespace(await_gpus=lambda: ["a GPU"])
    head_start = HeadStart(None, tmp_path, None, fleet, None, None, None)
    head_start._has_claimed = True
    assert head_start.find_gpu()
    with lock_folder(tmp_path):
        assert not head_start.find_gpu()


def test_an_offload_between_trials_is_neither_idle_time_nor_overhead(monkeypatch):
    clock = SimpleNamespace(now_s=0)
    monkeypatch.setattr(stopwatch, "time", SimpleNamespace(monotonic=lambda: clock.now_s))
    time_use, device = TimeUse(), SimpleNamespace(uuid="GPU-1", device_type="T4", host="node")
    trial = SimpleNamespace(columns={"measure_s": 4}, card_build_s=None)
    clock.now_s = 10
    time_use.note_offload(device, 5)
    time_use.note_start()
    clock.now_s = 15
    time_use.note_return(device, 5, [trial])
    clock.now_s = 25
    time_use.note_offload(device, 8)
    clock.now_s = 30
    time_use.note_return(device, 8, [trial])  # It waited 3 s for the offload.
    time_use.note_held([device])
    for _ in range(2):
        (card,) = time_use.summary(0).cards
        assert (card.prepare_s, card.held_s, card.overhead_s, card.idle_s) == (13, 20, 2, 2)
        assert (card.busy_share, card.wall_busy_share) == (0.8, 0.7)


def test_only_a_long_run_is_worth_a_gpu(lend, tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "16")
    vit_b = {"model_flops_per_sample": 3.5e10, "model_parameters": 8.6e7}
    with lend(is_wanted=None) as time_use:
        prepare(tmp_path)
        pays = [offloading.gpu_pays(vit_b, offloading.cpu_time_s(vit_b, n)) for n in (8, 800)]
    assert pays == [False, True] and not time_use.summary(0).cards
    assert not offloading.gpu_pays(vit_b, 1e6)


def test_a_campaign_keeps_to_the_device_that_it_began_with(
    lend, sweep, tmp_path, out, caplog, monkeypatch
):
    def began_with(folder):
        return json.loads((folder / "campaign.json").read_text())["references"]["net"]["{}"]

    write_model(tmp_path)
    with lend():
        shared = prepare(tmp_path, "net")
    sweep(ONE_TRIAL)
    assert "the FP32 reference is the cached one from the Tesla T4" in caplog.text
    assert began_with(out) == {"device_name": "Tesla T4", "accuracy": 0.8}
    sweep(ONE_TRIAL + "[hardware]\nprepare_on_gpu = false")
    assert "from the Tesla T4, and now has one from the CPU. They differ by" in caplog.text

    # As a release that knew only the CPU left it.
    notes = json.loads((out / "campaign.json").read_text())
    del notes["references"]
    (out / "campaign.json").write_text(json.dumps(notes))
    sweep(ONE_TRIAL)
    assert began_with(out)["device_name"] is None
    caplog.clear()
    monkeypatch.setattr(search.driver.cluster, "list_devices", lambda *_: [])
    assert search.plan(write_campaign(tmp_path, ONE_TRIAL, ["net"]), out) == []
    assert "Preparing net" in caplog.text and "Tesla T4" not in caplog.text

    notes = references.CampaignNotes(references={"net": {"{}": {"accuracy": 0.75}}})
    references.note_references(notes, {("net", ()): shared})
    assert "They score 0.75 and 0.8" in caplog.text


def test_a_gpu_that_hangs_is_not_asked_again(lend, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(offloading, "_LEAST_TIMEOUT_S", 0.2)
    with lend(fault="hang"):
        workload = prepare(tmp_path)
        assert quantized(workload)[1] and workload.reference_accuracy == 1
    assert caplog.text.count("could not do it on the Tesla T4: it took over 0.2 s") == 1
