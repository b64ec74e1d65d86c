"""What is said of an engine that is not the model's. test_bindings.py checks TensorRT's names."""

from enum import Enum
from types import SimpleNamespace

import pytest

from trtfleet.engines.interface import BuildRequest
from trtfleet.engines.tensorrt_existing import fitting_profile
from trtfleet.records.errors import TrialError
from trtfleet.records.workload import TensorSpec

Format = Enum("Format", "LINEAR CHW4")
TRT = SimpleNamespace(TensorIOMode=SimpleNamespace(INPUT=True), TensorFormat=Format)


def fit(batch_size=4, name="x", shape=(-1, 32), dtype="FLOAT", layout="LINEAR", ranges=((1, 8),)):
    shapes = {name: shape, "y": (shape[0], 16)}
    engine = SimpleNamespace(
        num_io_tensors=2,
        num_optimization_profiles=len(ranges),
        get_tensor_name=list(shapes).__getitem__,
        get_tensor_mode=name.__eq__,
        get_tensor_shape=shapes.get,
        get_tensor_dtype=lambda _: SimpleNamespace(name=dtype),
        get_tensor_format=lambda _: Format[layout],
        get_tensor_profile_shape=lambda _, at: [(ranges[at][end], 32) for end in (0, 1, 1)],
    )
    x, y = (TensorSpec(it, "float32", ("batch", n), 0) for it, n in (("x", 32), ("y", 16)))
    return fitting_profile(TRT, engine, BuildRequest("", {"x": (batch_size, 32)}, "", (x,), (y,)))


def test_the_profile_that_is_tuned_nearest_is_used():
    ranges = (1, 32), (1, 4), (5, 8)
    assert [fit(size, ranges=ranges) for size in (1, 4, 6, 9)] == [1, 1, 2, 0]
    assert fit(shape=(4, 32), dtype="HALF") == 0


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"name": "images"}, "inputs are ['images'], but the model's are ['x']"),
        ({"shape": (-1, 64)}, "has the shape [-1, 64], but the model's has ['batch', 32]"),
        ({"shape": (-1, 32, 1)}, "has the shape [-1, 32, 1]"),
        ({"shape": (2, 32)}, "takes 'x' as [2, 32], not as [4, 32]"),
        ({"batch_size": 9}, "takes 'x' as [1, 32] to [8, 32], not as [9, 32]"),
        ({"dtype": "INT8"}, "is int8, but the model's is float32"),
        ({"layout": "CHW4"}, "has the format CHW4"),
    ],
)
def test_another_interface_is_refused_with_the_difference(change, said):
    with pytest.raises(TrialError) as refusal:
        fit(**change)
    assert refusal.value.status == "unsupported" and said in str(refusal.value)
