"""Exporting a torch model to ONNX, and proving that the export computes the same."""

from __future__ import annotations

import contextlib
import io
import logging
import sys
import tempfile
import threading
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import cloudpickle
import onnx
import torch

from trtfleet.graphs.opsets import OPSET, at_common_opset
from trtfleet.graphs.randomness import random_outputs
from trtfleet.graphs.session import GraphError, Session, same_values
from trtfleet.graphs.tidy import tidy
from trtfleet.records.errors import InputError
from trtfleet.records.files import cached_folder
from trtfleet.records.model_spec import ModelSource
from trtfleet.records.onnx_files import adopt, save
from trtfleet.records.samples import Array
from trtfleet.records.user_code import describe_fault, module_files
from trtfleet.records.workload import BATCH, CACHE_VERSION, TORCH_FILE
from trtfleet.workloads.data.synthetic import ID_LIMITS, made_up
from trtfleet.workloads.models import flat, zoo
from trtfleet.workloads.models.torch_model import TorchModel

_log = logging.getLogger(__name__)
_TRACED_BATCH_SIZE = 2  # Exporters take a size of 1 for a constant.
_CHECKED_BATCH_SIZES = (1, 3)
_TOLERANCE = 1e-3  # Of the largest output.
_Case = tuple[dict[str, Array], list[Array]]  # Inputs, and what PyTorch makes of them.


def export(
    model: TorchModel, name: str, model_hash: str, sizes: Sequence[Mapping[str, int]]
) -> Path:
    """The cached folder of a verified graph. `sizes` are the other dimensions to verify it at."""

    def fill(folder: Path) -> None:
        _log.info(f"{name}: exporting to ONNX")
        id_limit = _id_limit(model, name, sizes[0])
        example = _inputs(model, sizes[0], _TRACED_BATCH_SIZE, id_limit)
        feeds = [_inputs(model, sizes[0], count, id_limit) for count in _CHECKED_BATCH_SIZES]
        feeds += [_inputs(model, each, 2, id_limit) for each in sizes[1:]]
        runs = [_run(model, name, feed) for feed in feeds]
        cases = [(feed, list(run.values())) for feed, run in zip(feeds, runs, strict=True)]
        outputs = [f"{key}_out" if key in example else key for key in runs[0]]
        names: dict[str, Any] = {"input_names": list(example), "output_names": outputs}
        tensors, faults = tuple(map(torch.from_numpy, example.values())), []
        # Tracing is first: only it writes opset 17 directly, and names nodes after their modules.
        for options in _export_options(model):
            with tempfile.TemporaryDirectory(dir=folder) as scratch:
                file = Path(scratch, "exported.onnx")
                try:
                    with _quiet():
                        torch.onnx.export(model.flat, tensors, str(file), **names, **options)
                    _finish(adopt(file, folder), model, cases, folder)
                    return
                except GraphError as error:
                    faults.append(str(error))
                except Exception as error:  # Exporters raise whatever the model or they run into.
                    faults.append(describe_fault(error)[:300])
            for leftover in folder.iterdir():
                leftover.unlink()
        raise InputError(
            f"{name} cannot be exported to ONNX with the dynamic shapes "
            f"{[list(each.shape) for each in model.inputs]}. "
            f"By tracing: {faults[0]}. By torch.export: {faults[1]}. "
            "Change the model, or export it yourself and give the ONNX file."
        )

    key = [CACHE_VERSION, model_hash, repr(model.inputs), list(sizes), torch.__version__]
    return cached_folder("graphs", key, fill)


def pickled(model: TorchModel, spec: ModelSource, model_hash: str) -> Path:
    """A cached folder with the whole module, which loads where the user's code is not."""

    def fill(folder: Path) -> None:
        carried = [flat, zoo]
        if spec.kind == "factory":
            files = set(map(str, module_files(spec.source, spec.folder)))
            loaded = list(sys.modules.values())
            carried += [it for it in loaded if getattr(it, "__dict__", {}).get("__file__") in files]
        for module in carried:
            cloudpickle.register_pickle_by_value(module)
        try:
            torch.save(model.flat, folder / TORCH_FILE, pickle_module=cloudpickle)
        except Exception as error:
            raise InputError(
                f"{spec.name} cannot be pickled for the torch runtime: {describe_fault(error)}. "
                "Remove what holds a file or a lock, or drop that runtime."
            ) from None
        finally:
            for module in {module.__name__: module for module in carried}.values():
                cloudpickle.unregister_pickle_by_value(module)

    key = [CACHE_VERSION, model_hash, model.flat.keywords, torch.__version__, sys.version]
    return cached_folder("modules", key, fill)


def _id_limit(model: TorchModel, name: str, sizes: Mapping[str, int]) -> int:
    """A bound on made-up integers that the model's tables allow: proteins have 33 tokens."""
    if any(each.dtype.startswith("int") for each in model.inputs):
        try:
            _run(model, name, _inputs(model, sizes, max(_CHECKED_BATCH_SIZES), ID_LIMITS[0]))
        except InputError:
            return ID_LIMITS[1]
    return ID_LIMITS[0]


def _inputs(
    model: TorchModel, sizes: Mapping[str, int], count: int, id_limit: int
) -> dict[str, Array]:
    inputs = {each.name: made_up(each, sizes, count, id_limit) for each in model.inputs}
    for name, values in inputs.items():
        if "mask" in name and values.ndim == 2:
            # With no padding in sight, transformers drops the mask, and the graph would ignore it.
            values[-1, (values.shape[1] + 1) // 2 :] = 0
    return inputs


def _run(model: TorchModel, name: str, inputs: Mapping[str, Array]) -> dict[str, Array]:
    try:
        with torch.no_grad():
            outputs = model.flat.named_outputs(*map(torch.tensor, inputs.values()))
    except Exception as error:
        shapes = {key: list(values.shape) for key, values in inputs.items()}
        raise InputError(
            f"{name} fails in PyTorch on inputs of {shapes}: {describe_fault(error)}. "
            "Give it shapes and types that it takes."
        ) from None
    if not outputs:
        raise InputError(f"{name} returns no tensor. Return one, or a tuple or dict of them.")
    return {key: tensor.detach().numpy() for key, tensor in outputs.items()}


def _export_options(model: TorchModel) -> list[dict[str, Any]]:
    """For tracing, and for torch.export."""
    axes = {
        each.name: {axis: n for axis, n in enumerate(each.shape) if isinstance(n, str)}
        for each in model.inputs
    }
    shapes = (tuple(dict.fromkeys(each, torch.export.Dim.DYNAMIC) for each in axes.values()),)
    return [
        {"dynamo": False, "dynamic_axes": axes, "opset_version": OPSET},
        {"dynamo": True, "dynamic_shapes": shapes, "opset_version": OPSET + 1, "verbose": False},
    ]


def _finish(
    graph: onnx.ModelProto, model: TorchModel, cases: Sequence[_Case], folder: Path
) -> None:
    """Save the graph, at the common opset if it is still right there."""
    for node in graph.graph.node:
        node.name = node.name.removeprefix("/module")
        node.ClearField("metadata_props")  # Stack traces, with this machine's paths.
        node.ClearField("doc_string")
    present = {value.name for value in graph.graph.input}
    for each in model.inputs:
        if each.name not in present:  # Tracing drops an input that nothing reads.
            element = onnx.helper.np_dtype_to_tensor_dtype(cases[0][0][each.name].dtype)
            unread = onnx.helper.make_tensor_value_info(each.name, element, each.shape)
            graph.graph.input.append(unread)
    for number, output in enumerate(graph.graph.output):
        shapes = [expected[number].shape for _, expected in cases]
        for axis, dim in enumerate(output.type.tensor_type.shape.dim):
            if tuple(shape[axis] for shape in shapes[:2]) == _CHECKED_BATCH_SIZES:
                dim.dim_param = BATCH
    if (converted := at_common_opset(graph)) is not None:
        with contextlib.suppress(GraphError):
            return _save_verified(tidy(converted, model.inputs), folder, cases)
    return _save_verified(tidy(graph, model.inputs), folder, cases)


def _save_verified(graph: onnx.ModelProto, folder: Path, cases: Sequence[_Case]) -> None:
    session, random = Session(save(graph, folder)), random_outputs(graph)
    for inputs, expected in cases:
        for (name, found), wanted in zip(session.run(inputs).items(), expected, strict=True):
            if name not in random and not same_values(found, wanted, _TOLERANCE):
                shape = list(next(iter(inputs.values())).shape)
                raise GraphError(f"output {name!r} differs from PyTorch's for an input of {shape}")


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The exporters warn of what might go wrong; the check that follows shows whether it did."""
    make_record, exporting = logging.getLogRecordFactory(), threading.get_ident()

    def hushed(*arguments: Any, **keywords: Any) -> logging.LogRecord:
        record = make_record(*arguments, **keywords)
        if record.thread == exporting:  # Other threads may be logging trials.
            record.levelno = -1  # Below every handler's level.
        return record

    logging.setLogRecordFactory(hushed)
    try:
        with (
            warnings.catch_warnings(),
            contextlib.redirect_stdout(io.StringIO()),
            contextlib.redirect_stderr(io.StringIO()),
        ):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.setLogRecordFactory(make_record)
