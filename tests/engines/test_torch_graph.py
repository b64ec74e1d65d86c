"""The graphs that an offload runs compute what ONNX defines, or are refused."""

import importlib
import pkgutil
import warnings

import numpy as np
import onnx
import pytest
import torch
from onnx.backend.test.case import node as node_cases

from tests.support.placed_models import vision_transformer
from tests.support.small_graphs import resnet
from trtfleet.engines.torch_graph import TorchGraph
from trtfleet.engines.torch_operators import OPERATORS
from trtfleet.graphs.graph import Graph
from trtfleet.records.errors import TrialError


def onnx_cases():
    """Importing a module makes its cases. Those of every operator would take much longer."""
    wanted = {name.lower() for name in (*OPERATORS, "If", "BatchNorm", "InstanceNorm")}
    wanted |= {"greaterequal", "lessequal", "rangeop"}
    with warnings.catch_warnings(action="ignore"):
        for module in pkgutil.iter_modules(node_cases.__path__):
            if module.name.replace("_", "") in wanted:
                importlib.import_module(f"{node_cases.__name__}.{module.name}")
    return [case for case in node_cases._NodeTestCases if "_expanded" not in case.name]


def arrays(values):
    return [onnx.numpy_helper.to_array(v) if isinstance(v, onnx.TensorProto) else v for v in values]


def test_each_of_onnxs_own_cases_is_right_or_refused():
    right, wrong = set(), []
    for case in onnx_cases():
        operators = {node.op_type for node in case.model.graph.node}
        inputs, expected = map(arrays, case.data_sets[0])
        kinds = {str(getattr(it, "dtype", "other")) for it in (*inputs, *expected)}
        if operators - {*OPERATORS, "If"} or kinds & {"other", "float16", "float8_e4m3fn"}:
            continue
        if operators <= {"And", "If", "Not", "Or", "Xor"}:  # Unchanged since their cases' opsets.
            case.model.opset_import[0].version = 17
        if operators == {"LayerNormalization"}:  # Exporters do not ask for its mean and deviation.
            del case.model.graph.node[0].output[1:], case.model.graph.output[1:], expected[1:]
        graph = Graph(case.model)
        fed = {it.name: np.asarray(values) for it, values in zip(graph.inputs, inputs, strict=True)}
        try:
            found = TorchGraph(graph, torch.device("cpu")).run(fed, [o.name for o in graph.outputs])
        except (TrialError, RuntimeError, IndexError):  # The CPU would take over.
            continue
        pairs = zip((it.numpy() for it in found.values()), expected, strict=True)
        if all(
            (a.shape, a.dtype) == (b.shape, b.dtype) and np.allclose(a, b, 1e-3, 1e-5, True)
            for a, b in pairs
        ):
            right |= operators
        else:
            wrong.append(case.name)
    assert not wrong
    assert right >= {*OPERATORS, "If"}


@pytest.mark.parametrize("make", [vision_transformer, resnet])
def test_shapes_stay_on_the_host_and_tensors_on_the_device(make):
    """The meta device holds no values, and like a GPU does not mix with the host's tensors."""
    net = make()
    graph, seen = Graph(net.model()), {}
    TorchGraph(graph, torch.device("meta")).run({"x": net.samples(2)}, (), seen.__setitem__)
    assert all(it.is_meta == it.is_floating_point() for it in seen.values())
    assert seen.keys() >= {name for node in graph.nodes for name in node.output}
