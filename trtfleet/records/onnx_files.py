"""Reading and writing ONNX files, whose weights may lie in files beside them."""

from __future__ import annotations

import itertools
import math
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import onnx
from google.protobuf.message import DecodeError
from onnx import external_data_helper

from trtfleet.records.errors import InputError
from trtfleet.records.workload import GRAPH_FILE

MAX_INLINE_BYTES = 1 << 30  # Protobuf stops at 2 GiB, and widening FP16 doubles a graph.
# Where no user gets the file: weights that lie beside it are written and read five times as fast.
SCRATCH_INLINE_BYTES = 64 << 20
_SMALL_BYTES = 4096
_SMALL_ELEMENTS = 4096
_SCRATCH_WEIGHTS_FILE = "weights.bin"
_TORCH_SUFFIXES = (".pt", ".pth", ".ckpt", ".safetensors", ".bin")


def read_onnx(file: Path) -> onnx.ModelProto:
    """The model in `file`, with graph editors' slips mended. External weights stay on disk."""
    model = _parse(file)
    _mend(model)
    return model


@contextmanager
def loadable(file: Path) -> Iterator[Path]:
    """`file`, or a mended copy of it if runtimes would refuse or misread it."""
    if not _mend(_parse(file)):
        yield file
        return
    with tempfile.TemporaryDirectory() as folder:
        yield save(adopt(file, Path(folder)), Path(folder))


def _mend(model: onnx.ModelProto) -> bool:
    """Import each opset once, and name apart the nodes of one graph. True if it had to."""
    owners: list[onnx.ModelProto | onnx.FunctionProto] = [model, *model.functions]
    scopes = [model.graph.node, *(function.node for function in model.functions)]
    scopes += [
        inner.node
        for nodes in scopes
        for node in nodes
        for body in subgraphs(node)
        for inner in all_graphs(body)
    ]
    return any([*map(_import_once, owners), *map(_name_apart, scopes)])


def _import_once(owner: onnx.ModelProto | onnx.FunctionProto) -> bool:
    """ONNX says that the highest version of a domain counts."""
    versions: dict[str, int] = {}
    for entry in owner.opset_import:
        domain = "" if entry.domain == "ai.onnx" else entry.domain
        versions[domain] = max(entry.version, versions.get(domain, 0))
    if list(versions) == [entry.domain for entry in owner.opset_import]:
        return False
    del owner.opset_import[:]
    owner.opset_import.extend(itertools.starmap(onnx.helper.make_opsetid, versions.items()))
    return True


def _name_apart(nodes: Sequence[onnx.NodeProto]) -> bool:
    """The second `layer` becomes `layer_2`. Nodes with no name are left for `tidy`."""
    taken = {name for node in nodes for name in (node.name, *node.output)}
    counts: Counter[str] = Counter()
    for node in (node for node in nodes if node.name):
        name = node.name
        counts[name] += 1
        if counts[name] > 1:
            while f"{name}_{counts[name]}" in taken:
                counts[name] += 1
            node.name = f"{name}_{counts[name]}"
    return any(count > 1 for count in counts.values())


def _parse(file: Path) -> onnx.ModelProto:
    try:
        model = onnx.load(file, format="protobuf", load_external_data=False)
        if model.graph.output and model.opset_import:
            return model
    except OSError as error:
        raise InputError(f"{file}: {error.strerror}. Give the path of an ONNX file.") from None
    except DecodeError:
        pass
    with file.open("rb") as stream:
        is_pointer = stream.read(40).startswith(b"version https://git-lfs")
    if is_pointer:
        remedy = "It is a Git LFS pointer: run `git lfs pull`."
    elif file.suffix.lower() in _TORCH_SUFFIXES:
        remedy = "Give torch weights as `checkpoint`, with the architecture as `source`."
    else:
        remedy = "It is another format or cut short: export or copy it again."
    raise InputError(f"{file} is not an ONNX model. {remedy}")


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    """The bodies of an If, Loop or Scan."""
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def all_graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """A graph and every one nested in it."""
    yield graph
    for node in graph.node:
        for body in subgraphs(node):
            yield from all_graphs(body)


def all_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """Every initializer and constant."""
    for graph in all_graphs(model.graph):
        yield from graph.initializer
        for node in graph.node:
            yield from (attribute.t for attribute in node.attribute if attribute.HasField("t"))


def _external_tensors(model: onnx.ModelProto) -> Iterator[tuple[onnx.TensorProto, dict[str, str]]]:
    """The tensors that lie in other files, each with its location, offset and length."""
    for tensor in all_tensors(model):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            yield tensor, {entry.key: entry.value for entry in tensor.external_data}


def external_files(model: onnx.ModelProto, file: Path) -> dict[str, Path]:
    """The files of external weights, by the location that the model gives."""
    files = {}
    for _, entries in _external_tensors(model):
        location = entries.get("location", "")
        if Path(location).is_absolute() or ".." in Path(location).parts:
            raise InputError(
                f"{file} keeps weights in {location}, outside its own folder, which ONNX forbids. "
                "Save it again with the weights beside it."
            )
        path = files[location] = file.parent / location
        end = sum(
            int(entries[key]) for key in ("offset", "length") if entries.get(key, "").isdigit()
        )
        if not path.is_file() or path.stat().st_size < end:
            raise InputError(
                f"{file} keeps weights in {location}, which is missing or cut short. "
                "Copy that file beside it."
            )
    return files


def adopt(file: Path, folder: Path) -> onnx.ModelProto:
    """Read a model that will be saved in `folder`. Large weights are copied there, never read."""
    model = read_onnx(file)
    files = external_files(model, file)
    is_large = sum(path.stat().st_size for path in files.values()) > MAX_INLINE_BYTES
    names = {location: f"weights-{number}.bin" for number, location in enumerate(files)}
    for tensor, entries in _external_tensors(model):
        location, length = entries["location"], int(entries.get("length", -1))
        # Shape inference reads small tensors, and only from the graph itself.
        if is_large and not 0 <= length <= _SMALL_BYTES:
            if not (folder / names[location]).exists():
                shutil.copyfile(files[location], folder / names[location])
            next(it for it in tensor.external_data if it.key == "location").value = names[location]
            continue
        with files[location].open("rb") as stream:
            stream.seek(int(entries.get("offset", 0)))
            tensor.raw_data = stream.read(length)
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")
    return model


def save(model: onnx.ModelProto, folder: Path, name: str = GRAPH_FILE) -> Path:
    """Write a model whose external weights, if it has any, are in `folder` already."""
    (folder / name).write_bytes(model.SerializeToString(deterministic=True))
    return folder / name


def save_scratch(model: onnx.ModelProto, folder: Path) -> Path:
    """As `save`, but it may move the model's weights into a file of their own."""
    inline = [it for it in model.graph.initializer if math.prod(it.dims) > _SMALL_ELEMENTS]
    inline = [it for it in inline if it.HasField("raw_data")]
    if sum(4 * math.prod(it.dims) for it in inline) > SCRATCH_INLINE_BYTES:
        with (folder / _SCRATCH_WEIGHTS_FILE).open("wb") as file:
            for tensor in inline:
                move_out(tensor, file)
    return save(model, folder)


def move_out(tensor: onnx.TensorProto, file: BinaryIO) -> None:
    """Append a tensor's values to a file that will lie beside its model."""
    offset = file.seek(-file.tell() % 4096, 1)  # Aligned, so that it can be mapped.
    length = file.write(tensor.raw_data)
    external_data_helper.set_external_data(tensor, Path(file.name).name, offset, length)
    tensor.ClearField("raw_data")
