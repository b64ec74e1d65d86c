"""Graphs get the kernels that TensorRT would run, however an exporter spells them."""

import collections
import importlib
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

from testbed.operator_graphs import write_graph
from tests.support.small_graphs import parsed
from trtfleet.graphs.features import measure_work
from trtfleet.recommender.features.catalogue import specs_of
from trtfleet.recommender.kernels.encoding import Case
from trtfleet.recommender.kernels.estimates import estimate

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:Converting a tensor")


def exported(module, shape, folder, opset=17, batch_size=1):
    batch = torch.zeros(batch_size, *shape)
    file = folder / "model.onnx"
    torch.onnx.export(
        module.eval(), batch, file, input_names=["x"], dynamo=False, opset_version=opset
    )
    return measure_work(file, {"x": batch.numpy()}, batch_size)[1]


def kinds(graph):
    return collections.Counter(it.kind for it in graph.kernels)


class Residual(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.wide = torch.nn.Conv2d(8, 16, 3, padding=1)
        self.each = torch.nn.Conv2d(16, 16, 3, padding=1, groups=16)
        self.narrow = torch.nn.Conv2d(16, 8, 1, groups=2)

    def forward(self, x):
        return torch.relu(x + self.narrow(self.each(torch.nn.functional.silu(self.wide(x)))))


@pytest.mark.parametrize("batch_size", [1, 3])
def test_activations_and_a_residual_join_their_convolutions(tmp_path, batch_size):
    graph = exported(Residual(), (8, 10, 10), tmp_path, batch_size=batch_size)
    wide, each, narrow = graph.kernels
    assert [it.kind for it in graph.kernels] == ["convolution", "depthwise", "grouped"]
    assert (wide.rows, wide.depth, wide.columns, wide.flops) == (100, 72, 16, 2 * 100 * 72 * 16)
    assert (wide.reads, wide.writes, wide.traits) == (800, 1600, ("costly_function",))
    assert (each.flops, narrow.reads, narrow.writes) == (2 * 1600 * 9, 1600 + 800, 800)
    assert (graph.weights, graph.peak_values, graph.io_values) == (1168 + 160 + 72, 3200, 1600)


class Encoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = torch.nn.LayerNorm(32)
        self.query, self.key, self.value, self.out = (torch.nn.Linear(32, 32) for _ in range(4))

    def forward(self, x):
        normal = self.norm(x)
        heads = [
            it(normal).reshape(-1, 12, 4, 8).transpose(1, 2)
            for it in (self.query, self.key, self.value)
        ]
        attended = torch.nn.functional.scaled_dot_product_attention(*heads)
        return torch.nn.functional.gelu(self.out(attended.transpose(1, 2).flatten(2)))


@pytest.mark.parametrize("opset", [14, 17, 20])  # With neither, one and both of these operators.
def test_a_normalization_and_a_gelu_are_the_same_whole_or_spelt_out(tmp_path, opset):
    graph = exported(Encoder(), (12, 32), tmp_path, opset)
    assert [it.kind for it in graph.kernels] == ["normalization", "matmul", "attention", "matmul"]
    _, heads, attention, out = graph.kernels
    assert (heads.columns, heads.reads, heads.writes) == (96, 12 * 32, 12 * 96)
    assert (attention.groups, attention.flops) == (4, 4 * 4 * 12 * 12 * 8)
    assert (attention.writes, "gelu" in out.traits) == (12 * 32, True)


@pytest.mark.parametrize("name", ["branch", "vendor_operator"])
def test_an_operator_that_hides_its_work_is_marked(tmp_path, name):
    file = write_graph(name, tmp_path)
    columns, graph = measure_work(file, {"x": np.ones((1, 8, 16, 16), np.float32)}, 1)
    assert columns == {} and "hides_work" in graph.kernels[-1].traits
    assert onnx.load(file).graph.output[0].name == "y"


@pytest.mark.parametrize("name", ["test_resnet", "test_efficientnet", "test_convnext", "test_vit"])
def test_training_traces_a_model_into_the_kernels_of_its_export(tmp_path, monkeypatch, name):
    timm = pytest.importorskip("timm")
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks/recommender/shipped")
    with torch.device("meta"):
        module = timm.create_model(name)
    traced = importlib.import_module("tracing").traced_kernels(module, (3, 160, 160))
    real = exported(timm.create_model(name), (3, 160, 160), tmp_path)
    assert kinds(traced) == kinds(real)
    cases = [Case(it, 64, "fp16", specs_of("A100")) for it in (traced, real)]
    one_ms, other_ms = estimate(cases).terms_ms.sum(1)
    assert one_ms == pytest.approx(other_ms, rel=0.03)


@pytest.mark.parametrize(
    ("nodes", "shape"),
    [
        ("y = MatMul(x, w)", (8, 12)),
        ("v = CastLike(w, x) y = MatMul(x, v)", (8, 12)),
        ('y = Einsum<equation="bsd,dhk->bshk">(x, w)', (8, 3, 4)),
        ('y = Einsum<equation="...d,dk">(x, w)', (8, 12)),
    ],
)
def test_a_product_is_the_same_however_it_is_written(tmp_path, nodes, shape):
    model = parsed(f"(float[n,5,8] x) => (float[] y) {{ {nodes} }}", w=np.ones(shape))
    onnx.save(model, tmp_path / "model.onnx")
    _, graph = measure_work(tmp_path / "model.onnx", {"x": np.ones((2, 5, 8), np.float32)}, 2)
    (it,) = graph.kernels
    assert (it.kind, it.rows, it.depth, it.columns, graph.weights) == ("matmul", 5, 8, 12, 96)


_PEAK_MIB_OF_MEASURING = """
import pathlib, sys, numpy
from trtfleet.graphs.features import measure_work
assert measure_work(pathlib.Path(sys.argv[1]), {"t0": numpy.ones((1, 1 << 22), "float32")}, 1)[0]
print(int(pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) >> 10)
"""


def test_finding_shapes_does_not_hold_every_tensor_at_once(tmp_path):
    nodes = " ".join(f"t{it + 1} = Sin(t{it})" for it in range(64))  # Of 16 MiB each.
    onnx.save(parsed(f"(float[n,m] t0) => (float[] t64) {{ {nodes} }}"), tmp_path / "model.onnx")
    command = [sys.executable, "-c", _PEAK_MIB_OF_MEASURING, tmp_path / "model.onnx"]
    assert int(subprocess.check_output(command)) < 512
