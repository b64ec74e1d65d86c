"""The graphs that an offload runs compute what ONNX defines, or are refused."""

import importlib
import pkgutil
import warnings
from pathlib import Path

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
from trtfleet.graphs.session import Session
from trtfleet.records.errors import TrialError
from trtfleet.records.offloads import Offload, OutputsRun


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


def one_node(op_type, *inputs, **attributes):
    """ONNX Runtime's and PyTorch's ways to run it."""
    given = {f"in{at}": np.asarray(it) for at, it in enumerate(inputs) if it is not None}
    names = ["" if it is None else f"in{at}" for at, it in enumerate(inputs)]
    graph = onnx.helper.make_graph(
        [onnx.helper.make_node(op_type, names, ["y"], **attributes)],
        *("one", [], [onnx.helper.make_empty_tensor_value_info("y")]),
        [onnx.numpy_helper.from_array(it, name) for name, it in given.items()],
    )
    opsets = [onnx.helper.make_opsetid("", 17)]
    model = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=8)
    return (
        lambda: Session(model.SerializeToString()).run({})["y"],
        lambda: TorchGraph(Graph(model), torch.device("cpu")).run({}, ["y"])["y"].numpy(),
    )


PICTURE = np.arange(26 * 14, dtype=np.float32).reshape(1, 1, 26, 14)
NEAREST = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
CUBIC = {"coordinate_transformation_mode": "align_corners", "mode": "cubic"}


@pytest.mark.parametrize(
    ("arguments", "attributes"),
    [
        (("Resize", PICTURE, None, None, [1, 1, 22, 46]), NEAREST),
        (("Resize", PICTURE, None, np.float32([1, 1, 1.5, 3])), NEAREST),
        (("Slice", PICTURE, [-99], [-999], [3], [-1]), {}),
        (("Squeeze", PICTURE, np.int64([])), {}),
        (("Range", 0.1, 1e9, 123456789.123), {}),
        (("GatherElements", [5, 6, 7], np.int32([-1, 0])), {}),
    ],
)
def test_corners_that_onnxs_cases_miss_are_right(arguments, attributes):
    expected, found = (run() for run in one_node(*arguments, **attributes))
    np.testing.assert_allclose(found, expected, 1e-12, strict=True)


@pytest.mark.parametrize(
    ("arguments", "attributes"),
    [
        (("Resize", PICTURE, None, np.float32([1, 1, 2.03, 1])), NEAREST),
        (("Resize", PICTURE, None, None, [1, 1, 9, 9]), CUBIC | {"cubic_coeff_a": -0.5}),
        (("GatherElements", [5, 6, 7], [3]), {}),
    ],
)
def test_corners_that_pytorch_takes_otherwise_are_refused(arguments, attributes):
    with pytest.raises((TrialError, RuntimeError), match=r"not defined there|out of bounds"):
        one_node(*arguments, **attributes)[1]()


@pytest.mark.parametrize("make", [vision_transformer, resnet])
def test_shapes_stay_on_the_host_and_tensors_on_the_device(make):
    """The meta device holds no values, and like a GPU does not mix with the host's tensors."""
    net = make()
    graph, seen = Graph(net.model()), {}
    TorchGraph(graph, torch.device("meta")).run({"x": net.samples(2)}, (), seen.__setitem__)
    assert all(it.is_meta == it.is_floating_point() for it in seen.values())
    assert seen.keys() >= {name for node in graph.nodes for name in node.output}


@pytest.mark.parametrize(
    ("free_gib", "samples", "most", "size"),
    [(7, 200, 64, 2), (79, 200, 64, 18), (139, 200, 8, 8), (139, 200, 1, 2), (139, 2, 64, 2)],
)
def test_a_gpu_with_more_memory_takes_larger_batches_of_a_long_run(free_gib, samples, most, size):
    run = OutputsRun(tuple(range(samples)))
    offload = Offload(Path(), Path(), (), 2, False, (run,), 1.0, most_batch_size=most)
    assert offload.batch_size_of(run, free_gib << 30) == size
