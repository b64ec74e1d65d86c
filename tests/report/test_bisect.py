"""ONNX Runtime is real throughout. Where a test plants a fault, the GPU is a stand-in."""

import json
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import tomlkit
from onnx import TensorProto
from onnx.helper import make_node

from testbed.campaigns import QUICK, model_table
from testbed.graphs import save_graph
from tests.support.manual import quoted
from trtfleet import quantize, search
from trtfleet.actors import DeviceRunner
from trtfleet.cli.main import main
from trtfleet.records.config import Config
from trtfleet.records.errors import InputError
from trtfleet.records.quantization import QuantizationSettings
from trtfleet.records.runtimes import GraphTarget, RuntimeInfo
from trtfleet.records.trial import TrialRequest, planned_columns
from trtfleet.report import bisect
from trtfleet.search.folder.campaign_folder import open_folder
from trtfleet.search.folder.resuming import provenance
from trtfleet.search.preparing import prepare

LAYERS = 16
CPU = GraphTarget("onnxruntime")


def write_chain(folder, ruined=(), squared=None, seed=0):
    """Linear layers. A `ruined` one reads a signal that rides on an offset, and INT8 loses it."""
    random = np.random.default_rng(seed)
    nodes, weights = [], {"offset": np.float32(1000), "large": np.float32(1000)}

    def add(op_type, name, *constants):
        source = nodes[-1].output[0] if nodes else "x"
        inputs = [source if it is None else it for it in (None, *constants)]
        nodes.append(make_node(op_type, inputs, [f"{name}_out"], name))

    for n in range(LAYERS):
        weight = weights[f"w{n}"] = np.linalg.qr(random.normal(size=(32, 32)))[0].astype("float32")
        if n in ruined:
            add("Add", f"lift{n}", "offset")
            add("Abs", f"abs{n}")
        add("MatMul", f"layer{n}", f"w{n}")
        if n in ruined:
            weights[f"drop{n}"] = 1000 * weight.sum(axis=0)
            add("Sub", f"lower{n}", f"drop{n}")
        if n == squared:
            add("Mul", "enlarge", "large")
            add("Mul", "square", None)
            add("Sqrt", "root")
            add("Div", "shrink", "large")
        add("Neg", f"between{n}")
    nodes[-1].output[0] = "y"
    ends = ({name: (TensorProto.FLOAT, ["n", 32])} for name in "xy")
    read = {name: it for name, it in weights.items() if any(name in node.input for node in nodes)}
    save_graph(folder / "net.onnx", nodes, *ends, read)
    for name in ("net", "net-calibration"):
        np.savez(folder / f"{name}.npz", x=random.normal(size=(48, 32)).astype(np.float32))


def store_trial(folder, precision="int8", tables="", status="wrong_output", measure=False):
    """One trial as a campaign would store it, without the wait for Ray."""
    (folder / "sweep.toml").write_text(model_table() + tables + QUICK)
    campaign = search.load_campaign(folder / "sweep.toml")
    workloads, place = prepare(campaign), search.locate(campaign, folder / "out")
    (workload,) = workloads.values()
    recipe = quantize.make_recipe(campaign.quantization, precision)
    config = Config("net", "onnxruntime", recipe, 16)
    runtime = RuntimeInfo("onnxruntime", "onnxruntime", onnxruntime.__version__, CPU, ())
    row = planned_columns(config, workload, runtime)
    row |= {"status": status, "device_type": "T4" if campaign.runtimes else "CPU"}
    if measure:
        with closing(DeviceRunner([], use_gpu=False)) as runner:
            graph = quantize.rewrite(workload, recipe, CPU, campaign.quantization)
            row = runner.run(TrialRequest(config, workload, graph, campaign.measurement)).columns
        assert row["status"] == status, row.get("error")
    row |= provenance(config, workload, campaign.tolerances)
    with open_folder(campaign, place, workloads) as opened:
        opened.begin(campaign, workloads, place)
        named = {"campaign": "sweep", "trial_id": status, "purpose": "search", "origin": "measured"}
        opened.store.append(row | named)
    return folder / "out", status


@pytest.fixture
def plant(tmp_path, monkeypatch):
    """Plants a fault, and gives the table of a runtime that has it."""
    python = tmp_path / "python"
    worker = Path(__file__).with_name("planted_worker.py")
    python.write_text(f'#!/bin/sh\nexec "{sys.executable}" "{worker}" "$@"\n')
    python.chmod(0o755)
    monkeypatch.setenv("PLANTED", str(tmp_path / "fault.json"))
    write_chain(tmp_path)

    def plant(**fault):
        (tmp_path / "fault.json").write_text(json.dumps(fault))
        return f'[[runtimes]]\nbackend = "onnxruntime"\npython = "{python}"\n'

    return plant


def rules_of(found):
    return tomlkit.loads(found.rules)["quantization"]["rules"]


def test_the_printed_rule_mends_a_campaign_whose_one_layer_int8_ruins(tmp_path, capsys):
    write_chain(tmp_path, ruined=[11])
    out, trial = map(str, store_trial(tmp_path, measure=True))
    assert main(["explain", out, trial]) == 2
    assert f"trtfleet explain {out} {trial} --bisect" in capsys.readouterr().err

    words = quoted("how-to/debug-an-engine.md", "explain $FOLDER", FOLDER=out, TRIAL=trial)
    assert main([*words, "--format", "json"]) == 0
    printed = capsys.readouterr()
    assert len(json.loads(printed.out)) == 3 + np.log2(LAYERS)
    for words in ("departs is layer11:", "fault is the recipe's", "the engine is mended"):
        assert words in printed.err
    rule = printed.err[printed.err.index("[[quantization.rules]]") :]
    store_trial(tmp_path, tables=rule, status="ok", measure=True)
    with pytest.raises(InputError, match=r"changed: \[quantization\]"):
        bisect(out, trial)


def test_an_error_that_grows_gradually_blames_no_layer(tmp_path):
    write_chain(tmp_path)
    found = bisect(*store_trial(tmp_path, tables="[tolerances]\nint8 = 0.025\n"))
    assert (found.nodes, found.rules) == ((), None)
    assert "the error grows gradually" in found.findings[2]


def test_a_plan_is_edited_since_rules_do_not_bear_on_it(tmp_path):
    write_chain(tmp_path, ruined=[15])
    files = [str(tmp_path / it) for it in ("net.onnx", "net.npz", "q.onnx", "plan.json")]
    (workload,) = prepare(
        search.load_campaign(files[0], {"models": {"calibration": files[1]}})
    ).values()
    settings = QuantizationSettings()
    graph = quantize.rewrite(workload, quantize.make_recipe(settings, "int8"), CPU, settings)
    quantize.save(graph, Path(files[2]), plan=Path(files[3]))
    found = bisect(*store_trial(tmp_path, tables='[quantization]\nplan = "plan.json"\n'))
    assert (found.nodes, found.rules, found.is_mended) == (("layer15",), None, True)


def test_a_runtimes_fault_is_found_past_builds_that_crash(tmp_path, plant):
    runtime = plant(wrong={"layer5": "int8"}, aborts=["layer7"], gpu_graphs=True)
    found = bisect(*store_trial(tmp_path, tables=runtime))
    assert rules_of(found) == [{"name": "layer5", "precision": "fp16"}] and found.is_mended
    assert "The fault is the runtime's" in found.findings[3]
    assert list(found.builds["status"]).count("crashed") == 1


def test_layers_that_no_build_tells_apart_are_all_kept_in_float(tmp_path, plant):
    found = bisect(
        *store_trial(tmp_path, tables=plant(wrong={"layer7": "int8"}, aborts=["layer7"]))
    )
    assert found.nodes == ("layer7", "layer8") and found.is_mended


def test_a_fault_in_the_fp16_around_int8_is_kept_in_fp32(tmp_path, plant):
    runtime = plant(wrong={"between3": "fp16"}, gpu_graphs=True)
    found = bisect(*store_trial(tmp_path, tables=runtime))
    assert "It is wrong in FP16 too." in found.findings
    assert rules_of(found) == [{"name": "between3", "precision": "fp32"}] and found.is_mended


def test_an_overflow_is_the_graphs_though_a_cpu_would_hide_it(tmp_path, plant):
    write_chain(tmp_path, squared=4)
    rule = '[[quantization.rules]]\nname = "square"\nprecision = "fp16"\n'
    found = bisect(*store_trial(tmp_path, "fp16", plant(true_fp16=True) + rule))
    assert rules_of(found) == [{"name": "square", "precision": "fp32"}] and found.is_mended
    assert "The fault is the recipe's" in found.findings[3]


def test_a_fault_in_fp32_is_found_by_cutting_the_graph(tmp_path, plant):
    found = bisect(*store_trial(tmp_path, "fp32", plant(wrong={"between9": "any"})))
    assert (found.nodes, found.rules) == (("between9",), None)
    assert len(found.builds) <= 2 + np.log2(2 * LAYERS)


def test_a_fault_that_is_not_steady_is_not_bisected(tmp_path, plant, capsys):
    fault = {"wrong": {"layer5": "int8"}}
    out, trial = store_trial(tmp_path, tables=plant(**fault))
    for later, words in (({}, "does not recur"), ({**fault, "flaky": True}, "comes and goes")):
        plant(**later)
        assert main(["explain", str(out), trial, "--bisect"]) == 1
        assert words in capsys.readouterr().out


def test_files_that_have_moved_are_named_anew_and_changed_ones_are_refused(tmp_path):
    home, moved = tmp_path / "home", tmp_path / "moved"
    home.mkdir()
    write_chain(home, ruined=[0, 9])
    store_trial(home)
    home.rename(moved)
    with pytest.raises(InputError, match=r"(?s)does not exist.*--campaign"):
        bisect(moved / "out", "wrong_output")
    found = bisect(moved / "out", "wrong_output", moved / "sweep.toml")
    # Of two faults the first is found, and its rule is not called a cure.
    assert (found.nodes, found.is_mended) == (("layer0",), False)
    assert "With layer0 in FP32, the engine is still wrong" in found.findings[-2]
    write_chain(moved, seed=1)
    with pytest.raises(InputError, match=r"the model .*the evaluation data .*the calibration data"):
        bisect(moved / "out", "wrong_output", moved / "sweep.toml")
