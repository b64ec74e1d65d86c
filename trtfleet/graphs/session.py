"""Running a graph with ONNX Runtime on the CPU: for references, checks and calibration."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from trtfleet.records.cores import cpu_threads
from trtfleet.records.faults import check_machine
from trtfleet.records.samples import Array

_LACKS_OPERATOR = re.compile(
    r"is not a registered function/op|No Op registered|Could not find an implementation"
)


class GraphError(Exception):
    """ONNX Runtime refused a graph or its inputs."""

    def __init__(self, cause: object) -> None:
        self.full_text = str(cause)
        # Its messages lead with codes and places in its own source.
        text = re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : ", "", self.full_text)
        text = re.sub(
            r"Load model from .*? failed:|/\S+\.(?:cc|h):\d+ (?:[^()]*\(.*?\) )?", "", text
        )
        super().__init__(" ".join(text.split())[:600].rstrip("."))

    @property
    def lacks_operator(self) -> bool:
        return _LACKS_OPERATOR.search(str(self)) is not None


class Session:
    """One loaded graph."""

    def __init__(
        self,
        file: Path | bytes,
        optimize: bool = True,
        keep_quantizers: bool = True,
        disabled_optimizers: Sequence[str] = (),
        shapes_first: bool = False,
    ) -> None:
        """`keep_quantizers` runs Q/DQ as written: fused integer kernels saturate on some CPUs.

        `shapes_first` runs each Shape node as soon as it can, so that its input can be freed.
        """
        import onnxruntime

        options = onnxruntime.SessionOptions()
        if not optimize:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        if shapes_first:
            options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
        options.log_severity_level = 4
        options.intra_op_num_threads = thread_count()
        # Between runs the cores are needed for numpy.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.add_session_config_entry("session.disable_quant_qdq", str(int(keep_quantizers)))
        with _graph_errors():
            self._session = onnxruntime.InferenceSession(
                file, options, ["CPUExecutionProvider"], disabled_optimizers=disabled_optimizers
            )
        self._names = [output.name for output in self._session.get_outputs()]
        self._float_inputs = {
            each.name for each in self._session.get_inputs() if each.type == "tensor(float)"
        }

    def run(self, tensors: Mapping[str, Array]) -> dict[str, Array]:
        """The outputs by name. FP16 inputs are widened where the graph was."""
        feed = {
            name: tensor.astype(np.float32, copy=False) if name in self._float_inputs else tensor
            for name, tensor in tensors.items()
        }
        with _graph_errors():
            return dict(zip(self._names, self._session.run(None, feed), strict=True))


@contextmanager
def _graph_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # ONNX Runtime's errors share no narrower base.
        check_machine(error)  # Callers do without a graph that is refused, and cache that.
        raise GraphError(error) from None


def thread_count() -> int:
    """ONNX Runtime's own default ignores both the affinity mask and OMP_NUM_THREADS."""
    if (chosen := os.environ.get("OMP_NUM_THREADS", "")).isdecimal():
        return int(chosen)
    return min(cpu_threads(), 16)


def same_values(found: Array, expected: Array, tolerance: float = 1e-4) -> bool:
    """Whether two outputs agree within `tolerance` of the larger of their values."""
    if found.shape != expected.shape:
        return False
    if expected.dtype.kind != "f":
        return bool(np.array_equal(found, expected))
    tolerance = max(tolerance, 5 * float(np.finfo(expected.dtype).eps))
    largest = float(np.abs(expected[np.isfinite(expected)]).max(initial=0))
    return bool(
        np.allclose(found, expected, rtol=0, atol=tolerance * largest + 1e-7, equal_nan=True)
    )


def same_outputs(found: Mapping[str, Array], expected: Mapping[str, Array]) -> bool:
    return all(same_values(found[name], values) for name, values in expected.items())
