"""An ONNX graph run node by node in PyTorch: true FP32, no build, and every tensor in sight.

TensorRT offers none of these: it fuses tensors away, and TensorRT-RTX cannot turn TF32 off.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Collection, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper
from torch import Tensor

from trtfleet.engines.torch_operators import OPERATORS, TENSOR_INPUTS, TYPES
from trtfleet.graphs.graph import STANDARD_DOMAINS, Graph, tensors_read
from trtfleet.records.errors import TrialError
from trtfleet.records.samples import Array

_OLDEST_OPSET = 13
# Shapes and axes stay on the host, where reading them does not wait for the device.
_MOST_HOST_VALUES = 64
Observer = Callable[[str, Tensor], None]


class _Step(NamedTuple):
    name: str
    op_type: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any]


class _Branch(NamedTuple):
    weights: dict[str, Tensor]
    steps: list[_Step]
    outputs: list[str]


class TorchGraph:
    """Raises `TrialError("unsupported", ...)` for what `torch_operators` does not define."""

    def __init__(self, graph: Graph, device: torch.device) -> None:
        if graph.opset < _OLDEST_OPSET:
            raise TrialError("unsupported", f"its opset is older than {_OLDEST_OPSET}")
        self.device = device
        self._steps = list(map(self._step, graph.nodes))
        self._weights = {name: self._tensor(values) for name, values in graph.weights.items()}
        self._input_types = {it.name: it.type.tensor_type.elem_type for it in graph.inputs}
        last_readers = {n: at for at, node in enumerate(graph.nodes) for n in tensors_read(node)}
        self._spent_after: list[list[str]] = [[] for _ in graph.nodes]
        for name, at in last_readers.items():
            self._spent_after[at].append(name)

    def run(
        self,
        inputs: Mapping[str, Array],
        outputs: Collection[str],
        observe: Observer = lambda *_: None,
    ) -> dict[str, Tensor]:
        """The tensors named in `outputs`. `observe` sees each tensor outside a branch, once."""
        values = dict(self._weights)
        for name, array in inputs.items():
            # FP16 samples are widened where the graph was.
            values[name] = self._tensor(array).to(TYPES[self._input_types[name]])
        for name, tensor in values.items():
            observe(name, tensor)
        for step, spent in zip(self._steps, self._spent_after, strict=True):
            self._take(step, values)
            for name in step.outputs:
                observe(name, values[name])
            for name in spent:
                if name not in outputs:
                    values.pop(name, None)
        return {name: values[name] for name in outputs}

    def _take(self, step: _Step, values: MutableMapping[str, Tensor]) -> None:
        inputs = [values[name] if name else None for name in step.inputs]
        try:
            if step.op_type == "If":
                branch = step.attributes["then_branch" if inputs[0] else "else_branch"]
                inner = ChainMap(dict(branch.weights), values)
                for inner_step in branch.steps:
                    self._take(inner_step, inner)
                made = [inner[name] for name in branch.outputs]
            else:
                made = self._compute(step, inputs)
            if len(made) < len(step.outputs):
                raise NotImplementedError("its further outputs")
        except (TypeError, NotImplementedError) as error:
            problem = f"{step.op_type} is not defined there as {step.name} uses it ({error})"
            raise TrialError("unsupported", problem) from None
        values.update(zip(step.outputs, made, strict=False))

    def _compute(self, step: _Step, inputs: Sequence[Tensor | None]) -> list[Tensor]:
        count = TENSOR_INPUTS.get(step.op_type, len(inputs))
        tensors = inputs[:count]
        if any(it is not None and it.device.type == self.device.type for it in tensors):
            tensors = [it if it is None else it.to(self.device) for it in tensors]
        plain = [it if it is None else it.tolist() for it in inputs[count:]]
        made = OPERATORS[step.op_type](*tensors, *plain, **step.attributes)
        return list(map(self._placed, [made] if isinstance(made, Tensor) else made))

    def _placed(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device) if tensor.numel() > _MOST_HOST_VALUES else tensor

    def _tensor(self, values: Array) -> Tensor:
        element = helper.np_dtype_to_tensor_dtype(values.dtype)
        if element not in TYPES:
            raise TrialError("unsupported", f"it has a tensor of {values.dtype}")
        if element == TensorProto.FLOAT8E4M3FN:  # PyTorch does not read it from numpy.
            return self._tensor(values.astype(np.float32)).to(TYPES[element])
        is_for_host = values.dtype.kind != "f" and values.size <= _MOST_HOST_VALUES
        return torch.tensor(values, device="cpu" if is_for_host else self.device)

    def _step(self, node: NodeProto) -> _Step:
        if node.domain not in STANDARD_DOMAINS or node.op_type not in (*OPERATORS, "If"):
            raise TrialError("unsupported", f"{node.op_type} is not defined there")
        values = {it.name: helper.get_attribute_value(it) for it in node.attribute}
        attributes = {name: self._attribute(value) for name, value in values.items()}
        if node.op_type == "Split":
            attributes["num_outputs"] = len(node.output)
        inputs, outputs = list(node.input), list(node.output)
        for names in (inputs, outputs):
            while names and not names[-1]:
                names.pop()
        return _Step(node.name, node.op_type, inputs, outputs, attributes)

    def _attribute(self, value: object) -> object:
        if isinstance(value, GraphProto):
            weights = {it.name: self._tensor(numpy_helper.to_array(it)) for it in value.initializer}
            outputs = [it.name for it in value.output]
            return _Branch(weights, list(map(self._step, value.node)), outputs)
        if isinstance(value, TensorProto):
            return self._tensor(numpy_helper.to_array(value))
        return value.decode() if isinstance(value, bytes) else value
