"""ONNX's common operators in PyTorch, as they are defined from opset 13 on.

Inputs are positional and attributes are keywords, so an attribute that a function does not know
is an error, and is never ignored.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from onnx import TensorProto
from torch import Tensor
from torch.nn import functional

Sizes = Sequence[int]
TYPES: dict[int, torch.dtype] = {
    TensorProto.FLOAT: torch.float32,
    TensorProto.FLOAT16: torch.float16,
    TensorProto.DOUBLE: torch.float64,
    TensorProto.BOOL: torch.bool,
    TensorProto.UINT8: torch.uint8,
    TensorProto.INT8: torch.int8,
    TensorProto.INT32: torch.int32,
    TensorProto.INT64: torch.int64,
    TensorProto.FLOAT8E4M3FN: torch.float8_e4m3fn,
}
_REDUCTIONS = ("ReduceL2", "ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum")
# How many leading inputs are tensors. The others are sizes or axes, and come as Python values.
TENSOR_INPUTS = {
    "ConstantOfShape": 0,
    **dict.fromkeys(("CumSum", "Expand", "Pad", "Reshape", "Resize", "Slice", "Split"), 1),
    **dict.fromkeys(("Squeeze", "Tile", "Trilu", "Unsqueeze", *_REDUCTIONS), 1),
}


def _need(condition: object, what: str) -> None:
    if not condition:
        raise NotImplementedError(what)


def _margins(pads: Sizes) -> list[int]:
    """ONNX lists all starts and then all ends; PyTorch lists pairs, from the last axis."""
    rank = len(pads) // 2
    return [pads[axis + end] for axis in reversed(range(rank)) for end in (0, rank)]


def _padded(x: Tensor, pads: Sizes | None, auto_pad: str, fill: float) -> tuple[Tensor, Sizes]:
    """`x`, and the padding on both sides that is left to the kernel."""
    _need(auto_pad in ("NOTSET", "VALID"), f"auto_pad = {auto_pad}")
    rank = x.dim() - 2
    if pads and pads[:rank] == pads[rank:]:
        return x, pads[:rank]
    return functional.pad(x, _margins(pads), value=fill) if pads else x, [0] * rank


def _conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sizes | int = 1,
    group: int = 1,
    kernel_shape: Sizes = (),
    pads: Sizes | None = None,
    strides: Sizes | int = 1,
) -> Any:
    x, padding = _padded(x, pads, auto_pad, 0)
    convolve = getattr(functional, f"conv{x.dim() - 2}d")
    return convolve(x, weight, bias, strides, padding, dilations, group)


def _conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    dilations: Sizes | int = 1,
    group: int = 1,
    kernel_shape: Sizes = (),
    output_padding: Sizes | int = 0,
    pads: Sizes = (),
    strides: Sizes | int = 1,
) -> Tensor:
    convolve = getattr(functional, f"conv_transpose{x.dim() - 2}d")
    whole = convolve(x, weight, bias, strides, 0, output_padding, group, dilations)
    return functional.pad(whole, [-it for it in _margins(pads)])


def _max_pool(
    x: Tensor,
    *,
    kernel_shape: Sizes,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sizes | int = 1,
    pads: Sizes | None = None,
    storage_order: int = 0,
    strides: Sizes | int = 1,
) -> Any:
    padded, padding = _padded(x, pads, auto_pad, -math.inf)
    _need(padded is x or not ceil_mode, "ceil_mode with uneven pads")
    pool = getattr(functional, f"max_pool{x.dim() - 2}d")
    return pool(padded, kernel_shape, strides, padding, dilations, ceil_mode=bool(ceil_mode))


def _average_pool(
    x: Tensor,
    *,
    kernel_shape: Sizes,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    pads: Sizes | None = None,
    strides: Sizes | int = 1,
) -> Any:
    padded, padding = _padded(x, pads, auto_pad, 0)
    _need(padded is x, "uneven pads")
    pool = getattr(functional, f"avg_pool{x.dim() - 2}d")
    return pool(x, kernel_shape, strides, padding, bool(ceil_mode), bool(count_include_pad))


def _gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    product = alpha * ((a.mT if transA else a) @ (b.mT if transB else b))
    return product if c is None else product + beta * c


def _layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    scaled = functional.layer_norm(x, x.shape[axis:], eps=epsilon) * scale
    return scaled if bias is None else scaled + bias


def _reduction(reduce: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def run(
        x: Tensor, axes: Sizes | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Tensor:
        _need(axes or not noop_with_empty_axes, "a reduction over no axis")
        return reduce(x, dim=axes or list(range(x.dim())), keepdim=bool(keepdims)).to(x.dtype)

    return run


def _reshape(x: Tensor, shape: Sizes, *, allowzero: int = 0) -> Tensor:
    return x.reshape([it if it or allowzero else x.shape[axis] for axis, it in enumerate(shape)])


def _unsqueeze(x: Tensor, axes: Sizes | int) -> Tensor:
    listed = [axes] if isinstance(axes, int) else axes
    return functools.reduce(
        torch.unsqueeze, sorted(it % (x.dim() + len(listed)) for it in listed), x
    )


def _slice(
    x: Tensor, starts: Sizes, ends: Sizes, axes: Sizes | None = None, steps: Sizes | None = None
) -> Tensor:
    axes, steps = axes or range(len(starts)), steps or [1] * len(starts)
    for start, end, axis, step in zip(starts, ends, axes, steps, strict=True):
        # Going backwards, ONNX moves a start that is too low to the first value.
        taken = range(x.shape[axis])[max(start, -x.shape[axis]) : end : step]
        forwards = taken if step > 0 else taken[::-1]  # PyTorch has no negative steps.
        part = slice(forwards[0], forwards[-1] + 1, abs(step)) if taken else slice(0)
        x = x[(slice(None),) * (axis % x.dim()) + (part,)]
        x = x if step > 0 else x.flip(axis)
    return x


def _split(
    x: Tensor, sizes: list[int] | None = None, *, axis: int = 0, num_outputs: int
) -> Sequence[Tensor]:
    return torch.split(x, sizes or -(-x.shape[axis] // num_outputs), axis)


def _pad(x: Tensor, pads: Sizes, value: float | None = None, *, mode: str = "constant") -> Tensor:
    if mode == "constant":
        return functional.pad(x, _margins(pads), value=value)
    _need(not any(_margins(pads)[-4:]), f"{mode} padding of the first two axes")
    named = {"edge": "replicate", "wrap": "circular"}.get(mode, mode)
    return functional.pad(x, _margins(pads)[:-4], named)


def _resize(
    x: Tensor,
    roi: object = None,
    scales: list[float] | None = None,
    sizes: list[int] | None = None,
    *,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Any:
    """Only as `torch.nn.functional.interpolate` is exported."""
    origin = coordinate_transformation_mode
    kept = sizes[:2] == list(x.shape[:2]) if sizes else scales and scales[:2] == [1, 1]
    _need(kept and x.dim() == 4, "resizing anything but a picture's two sides")
    scaled = [side * it for side, it in zip(x.shape, scales or (), strict=False)]
    # Each library rounds those in its own way.
    _need(all(it == int(it) for it in scaled), "a scale that gives part of a pixel")
    sides = (sizes or list(map(int, scaled)))[2:]
    if mode == "nearest":
        _need((origin, nearest_mode) == ("asymmetric", "floor"), f"{origin}, {nearest_mode}")
        # In ONNX Runtime's arithmetic: `interpolate` takes the neighbour at some exact borders.
        for axis, side in enumerate(sides, 2):
            sources = torch.arange(side) / (torch.tensor(side) / x.shape[axis])
            x = x.index_select(axis, sources.long().to(x.device))
        return x
    _need(cubic_coeff_a == -0.75, f"cubic_coeff_a = {cubic_coeff_a}")
    is_centred = origin in ("half_pixel", "pytorch_half_pixel")
    _need(is_centred or (origin == "align_corners" and sizes), f"{mode} with {origin}")
    _need(origin != "pytorch_half_pixel" or 1 not in sides, "resizing to one pixel")
    return functional.interpolate(x, sides, mode=f"bi{mode}", align_corners=not is_centred)


def _cum_sum(x: Tensor, axis: int | list[int], *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    _need(not (exclusive or reverse), "an exclusive or reversed sum")
    return x.cumsum(axis if isinstance(axis, int) else axis[0], dtype=x.dtype)


def _range(start: Tensor, limit: Tensor, delta: Tensor) -> Tensor:
    count = max(math.ceil((limit - start).item() / delta.item()), 0)
    return torch.arange(count, dtype=start.dtype, device=start.device) * delta + start


def _cast(x: Tensor, *, to: int, saturate: int = 1) -> Tensor:
    _need(to in TYPES and to != TensorProto.FLOAT8E4M3FN, f"a cast to type {to}")
    return x.to(TYPES[to])


def _quantize(x: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    _need(scale.numel() == 1, "a scale for each channel")
    if zero.is_floating_point():
        largest = torch.finfo(zero.dtype).max
        return (x / scale).clamp(-largest, largest).to(zero.dtype)
    codes = torch.iinfo(zero.dtype)
    return ((x / scale).round() + zero).clamp(codes.min, codes.max).to(zero.dtype)


def _dequantize(x: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    _need(scale.numel() == 1, "a scale for each channel")
    return (x.float() if zero is None else x.float() - zero.float()) * scale


def _batch_norm(
    x: Tensor, *values: Tensor, epsilon: float = 1e-5, momentum: float = 0.9, training_mode: int = 0
) -> Tensor:
    _need(not training_mode, "training")
    scale, bias, mean, variance = values
    return functional.batch_norm(x, mean, variance, scale, bias, eps=epsilon)


_SAME_IN_TORCH = "Abs Add Ceil Cos Erf Exp Floor Log MatMul Mul Neg Reciprocal Relu Round Sigmoid"
_SAME_IN_TORCH += " Sign Sin Sqrt Sub Tanh Where IsNaN Less Greater"
OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: getattr(torch, name.lower()) for name in _SAME_IN_TORCH.split()},
    **{name: getattr(torch, f"logical_{name.lower()}") for name in ("And", "Not", "Or", "Xor")},
    "AveragePool": _average_pool,
    "BatchNormalization": _batch_norm,
    "Cast": _cast,
    "Clip": lambda x, low=None, high=None: x if low is high is None else x.clamp(low, high),
    "Concat": lambda *parts, axis: torch.cat(parts, axis),
    "Constant": lambda *, value: value,
    "ConstantOfShape": lambda shape, *, value=None: (
        torch.zeros(()) if value is None else value.reshape(())
    ).expand(shape),
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "CumSum": _cum_sum,
    "DequantizeLinear": _dequantize,
    "Div": lambda a, b: a / b if a.is_floating_point() else a.div(b, rounding_mode="trunc"),
    "Einsum": lambda *parts, equation: torch.einsum(equation, *parts),
    "Equal": torch.eq,
    "Expand": lambda x, shape: x.expand(torch.broadcast_shapes(x.shape, shape)),  # type: ignore[no-untyped-call]
    "Flatten": lambda x, *, axis=1: x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:])),
    "Gather": lambda x, at, *, axis=0: x[(slice(None),) * (axis % x.dim()) + (at.long(),)],
    "GatherElements": lambda x, at, *, axis=0: x.gather(axis, at + (at < 0) * x.shape[axis]),
    "Gelu": lambda x, *, approximate="none": functional.gelu(x, approximate=approximate),
    "Gemm": _gemm,
    "GlobalAveragePool": lambda x: x.mean(list(range(2, x.dim())), keepdim=True),
    "GreaterOrEqual": torch.ge,
    "HardSigmoid": lambda x, *, alpha=0.2, beta=0.5: (alpha * x + beta).clamp(0, 1),
    "HardSwish": functional.hardswish,
    "Identity": lambda x: x,
    "InstanceNormalization": lambda x, scale, bias, *, epsilon=1e-5: functional.group_norm(
        x, x.shape[1], scale, bias, epsilon
    ),
    "LayerNormalization": _layer_norm,
    "LeakyRelu": lambda x, *, alpha=0.01: functional.leaky_relu(x, alpha),
    "LessOrEqual": torch.le,
    "LogSoftmax": lambda x, *, axis=-1: x.log_softmax(axis),
    "Max": lambda *parts: functools.reduce(torch.maximum, parts),
    "MaxPool": _max_pool,
    "Min": lambda *parts: functools.reduce(torch.minimum, parts),
    "Mod": lambda a, b, *, fmod=0: a.fmod(b) if fmod else a.remainder(b),
    "PRelu": lambda x, slope: torch.where(x < 0, x * slope, x),
    "Pad": _pad,
    "Pow": lambda x, power: x.pow(power).to(x.dtype),
    "QuantizeLinear": _quantize,
    "Range": _range,
    "ReduceL2": _reduction(torch.linalg.vector_norm),
    "ReduceMax": _reduction(torch.amax),
    "ReduceMean": _reduction(torch.mean),
    "ReduceMin": _reduction(torch.amin),
    "ReduceSum": _reduction(torch.sum),
    "Reshape": _reshape,
    "Resize": _resize,
    "Shape": lambda x, *, start=0, end=None: torch.tensor(x.shape[start:end], dtype=torch.int64),
    "Slice": _slice,
    "Softmax": lambda x, *, axis=-1: x.softmax(axis),
    "Softplus": functional.softplus,
    "Split": _split,
    "Squeeze": lambda x, axes=None: x.squeeze(axes) if axes else x.squeeze(),
    "Tile": lambda x, repeats: x.repeat(repeats),
    "Transpose": lambda x, *, perm=None: x.permute(perm or list(range(x.dim()))[::-1]),
    "Trilu": lambda x, k=0, *, upper=1: x.triu(k) if upper else x.tril(k),
    "Unsqueeze": _unsqueeze,
}
