"""What `trtfleet.sweep` makes of a module, data and a function. test_end_to_end.py runs one."""

import copy
import functools
import os
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import trtfleet
from testbed.scripted import ScriptedFleet
from trtfleet import InputError, workloads
from trtfleet.records.fingerprints import Fingerprint
from trtfleet.records.model_spec import ModelSpec
from trtfleet.workloads.in_memory import model_table

LEFT, RIGHT = torch.randn(2, 20, 4, generator=torch.Generator().manual_seed(0))
LABELS = (LEFT + RIGHT).argmax(1).index_fill(0, torch.arange(5), 3)
RIGHT_SHARE = ((LEFT + RIGHT).argmax(1) == LABELS).double().mean().item()


def adder(sign=1):
    class Adder(torch.nn.Module):
        def forward(self, left, right):
            return left + sign * right

    return Adder()


def prepared(model, data, metric=None):
    with model_table(model, {"evaluation": data}, metric, None) as table:
        return workloads.prepare(ModelSpec(**table), calibration_samples=0)[0]


def test_each_form_of_the_same_data_gives_the_same_samples():
    dataset = TensorDataset(LEFT, RIGHT, LABELS)
    forms = [
        (LEFT.numpy(), RIGHT.numpy(), LABELS.numpy()),
        {"right": RIGHT, "left": LEFT.clone().requires_grad_(), "labels": LABELS},
        dataset,
        iter(list(dataset)),
        DataLoader([({"left": a, "right": b}, label) for a, b, label in dataset], batch_size=2),
        DataLoader(dataset, batch_size=8, shuffle=True),
        DataLoader(dataset, batch_sampler=[range(15), range(15, 20)]),
    ]
    found = [prepared(adder(), it) for it in forms]
    assert {(it.data_hash, it.reference_accuracy) for it in found} == {
        (found[0].data_hash, RIGHT_SHARE)
    }


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.nn.LSTM(4, 2),
        lambda: torch.jit.script(torch.nn.Sequential(torch.nn.Linear(4, 2))),
        lambda: torch.fx.symbolic_trace(torch.nn.Sequential(torch.nn.Linear(4, 2))),
    ],
)
def test_a_module_that_is_made_again_is_the_same_in_either_mode(make):
    tables = []
    for is_training in (True, False):
        torch.manual_seed(0)
        with model_table(make().train(is_training), {}, None, None) as table:
            tables.append(table)
    assert tables[0] == tables[1]


class Scaled(torch.nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.backward_scale = scale

    def forward(self, left, right=None):
        return left * self.backward_scale if right is None else left + right


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "wrapped",
    [
        lambda it: it,
        lambda it: torch.nn.Sequential(torch.jit.trace(it, LEFT)),
        lambda it: torch.jit.script(torch.nn.LeakyReLU(it.backward_scale)),
    ],
)
def test_a_module_with_another_setting_is_another_model(wrapped):
    tables = []
    for scale in (1.0, 1.0, -1.0):
        with model_table(wrapped(Scaled(scale)), {}, None, None) as table:
            tables.append(table)
    assert tables[0] == tables[1] != tables[2]


def test_an_optional_input_is_fed_where_the_data_has_it():
    assert prepared(Scaled(1), (LEFT, RIGHT, LABELS)).reference_accuracy == RIGHT_SHARE
    assert len(prepared(Scaled(1), (LEFT, LABELS)).inputs) == 1


def test_the_module_is_left_as_it_was_though_a_lambda_in_it_holds_its_layers():
    model = torch.nn.Sequential(torch.nn.BatchNorm1d(4, affine=False), torch.nn.Dropout().eval())
    model[1].forward = lambda values: model[0](values)
    assert prepared(model, (LEFT + RIGHT, LABELS)).reference_accuracy == RIGHT_SHARE
    assert [it.training for it in model.modules()] == [True, True, False]
    assert model[0].num_batches_tracked == 0


def test_a_fingerprint_follows_attributes_wrappers_and_late_imports(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "own_package").mkdir()
    (helper := tmp_path / "own_package/helper.py").write_text("SHARE = 0.5")

    @functools.wraps(copy.copy)
    def metric(outputs, labels):
        from own_package import helper

        return helper.SHARE * metric.weight

    hashes = [Fingerprint(metric).hash]
    metric.weight = 0.5
    hashes.append(Fingerprint(metric).hash)
    helper.write_text("SHARE = 0.6")
    hashes += [Fingerprint(metric).hash, Fingerprint(metric).hash]
    assert len(set(hashes)) == 3


def test_a_lone_output_comes_as_an_array_or_by_name():
    by_array, by_name = (
        prepared(adder(), (LEFT, RIGHT, LABELS), it)
        for it in (
            lambda scores, labels: np.argmax(scores, -1) == labels,
            lambda outputs, labels: next(iter(outputs.values())).argmax(1) == labels,
        )
    )
    assert by_array.reference_accuracy == by_name.reference_accuracy == RIGHT_SHARE
    assert by_array.metric_hash != by_name.metric_hash


def test_a_sweep_resumes_until_the_code_of_its_module_or_metric_changes(tmp_path, monkeypatch):
    fleet = ScriptedFleet(monkeypatch, tmp_path)

    def sweep(sign=1, share=0.5, **keys):
        keys |= {"precision": "fp32", "batch_size": [1, 8], "confirm": 0, "out": tmp_path / "out"}
        data = LEFT, RIGHT, LABELS
        return trtfleet.sweep(adder(sign), data, metric=lambda *_: share, **keys)

    assert sorted(sweep().batch_size) == [1, 8]
    assert list(sweep().model) == ["Adder"] * 2 and not fleet.calls
    for change, said in [
        ({"sign": -1}, "the model 'Adder' has changed"),
        ({"share": 0.6}, "the source of the metric"),
        ({"share": threading.Lock()}, "metric refers to something that cannot be pickled"),
        ({"max_latency": 1}, "Did you mean 'max_latency_ms'"),
    ]:
        with pytest.raises(InputError, match=said):
            sweep(**change)


def test_a_function_keeps_its_fingerprint_in_another_process_and_on_another_line():
    script = """
import dataclasses, enum, functools, typing
from trtfleet.records.fingerprints import Fingerprint
Kind = enum.Enum("Kind", "cat dog")
@dataclasses.dataclass
class Weights:
    rare: typing.Optional[float] = {}
NAMES, WEIGHTS = set("abcdefg"), Weights()
@functools.cache
def weight(name): return WEIGHTS.rare if name in NAMES else Kind.cat.value
def metric(outputs, labels): return [weight(it) for it in labels]
print(Fingerprint(metric).hash)
"""

    def fingerprint(seed, text):
        environment = os.environ | {"PYTHONHASHSEED": seed}
        return subprocess.check_output([sys.executable, "-c", text], env=environment)

    first = fingerprint("1", script.format(2))
    assert first == fingerprint("2", "\n\n" + script.format(2))
    assert first != fingerprint("1", script.format(3))
