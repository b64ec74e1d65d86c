"""Whether an engine that trtfleet did not build can stand in for the model."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from trtfleet.engines.interface import BuildRequest, Shape
from trtfleet.engines.tensorrt_tensors import numpy_type
from trtfleet.records.errors import TrialError
from trtfleet.records.workload import TensorSpec

_Range = Sequence[Shape]  # The least, the tuned and the greatest shape.


def fitting_profile(trt: Any, engine: Any, request: BuildRequest) -> int:
    """Of the profiles that take the request's shapes, the one that is tuned nearest to them.

    Raises `TrialError` where there is none, or where the inputs or outputs are not the model's.
    """
    names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
    inputs = [name for name in names if engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT]
    _check_names("inputs", inputs, request.inputs)
    _check_names("outputs", [name for name in names if name not in inputs], request.outputs)
    for spec in (*request.inputs, *request.outputs):
        _check_tensor(trt, engine, spec, is_input=spec.name in inputs)
    profiles = [
        {name: _range(engine, name, index) for name in inputs}
        for index in range(engine.num_optimization_profiles)
    ]
    shapes = request.input_shapes
    distances = {
        index: sum(abs(math.prod(it[name][1]) - math.prod(shapes[name])) for name in inputs)
        for index, it in enumerate(profiles)
        if all(_holds(it[name], shapes[name]) for name in inputs)
    }
    if distances:
        return min(distances, key=distances.__getitem__)
    name = next(name for name in inputs if not _holds(profiles[0][name], shapes[name]))
    taken = " or ".join(dict.fromkeys(_describe(it[name]) for it in profiles))
    raise TrialError(
        "unsupported",
        f"The engine takes {name!r} as {taken}, not as {list(shapes[name])}. "
        "Give the campaign a batch_size and dims that it takes.",
    )


def _check_names(kind: str, found: Sequence[str], specs: Sequence[TensorSpec]) -> None:
    wanted = [spec.name for spec in specs]
    if set(found) != set(wanted):
        raise _misfit(f"The engine's {kind} are {list(found)}, but the model's are {wanted}.")


def _check_tensor(trt: Any, engine: Any, spec: TensorSpec, is_input: bool) -> None:
    name = spec.name
    shape, dtype = tuple(engine.get_tensor_shape(name)), numpy_type(engine.get_tensor_dtype(name))
    if len(shape) != len(spec.shape) or any(
        own not in (-1, size) and isinstance(size, int)
        for own, size in zip(shape, spec.shape, strict=True)
    ):
        raise _misfit(
            f"The engine's {name!r} has the shape {list(shape)}, but the model's has "
            f"{list(spec.shape)}."
        )
    # A narrower type of the same kind is usual: FP16 for FP32, or INT32 for INT64.
    if dtype.kind != np.dtype(spec.dtype).kind or (dtype == np.int8 and spec.dtype != "int8"):
        raise _misfit(f"The engine's {name!r} is {dtype}, but the model's is {spec.dtype}.")
    # Any other layout is padded or reordered, so its buffer would be too small or misread.
    if (layout := engine.get_tensor_format(name)) != trt.TensorFormat.LINEAR:
        raise TrialError(
            "unsupported",
            f"The engine's {name!r} has the format {layout.name}, and trtfleet can only "
            f"{'feed' if is_input else 'read'} LINEAR. Give an engine with that format.",
        )


def _misfit(finding: str) -> TrialError:
    return TrialError("unsupported", f"{finding} Give the model that the engine was built from.")


def _range(engine: Any, name: str, profile_index: int) -> _Range:
    if -1 not in (shape := tuple(engine.get_tensor_shape(name))):
        return [shape] * 3
    return [tuple(it) for it in engine.get_tensor_profile_shape(name, profile_index)]


def _holds(shapes: _Range, shape: Shape) -> bool:
    return all(low <= n <= high for low, n, high in zip(shapes[0], shape, shapes[2], strict=True))


def _describe(shapes: _Range) -> str:
    return " to ".join(dict.fromkeys(str(list(it)) for it in (shapes[0], shapes[2])))
