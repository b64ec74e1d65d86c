"""A model, data and a metric from a running program, under names that a campaign can give."""

from __future__ import annotations

import base64
import copy
import inspect
import itertools
import keyword
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle
import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from trtfleet.records.errors import InputError
from trtfleet.records.files import cached_folder
from trtfleet.records.fingerprints import Fingerprint
from trtfleet.records.user_code import STATED_HASH, describe_fault

# Only the driver loads the model and the data, so a module with no file can hold them.
_HOLDER = "trtfleet_sweep"
_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_NO_SETTINGS = {*vars(torch.nn.Module()), "_trainer"}  # PyTorch's and Lightning's bookkeeping.


@contextmanager
def model_table(
    model: Any, data: Mapping[str, Any], metric: Any, example: Any
) -> Iterator[dict[str, Any]]:
    """A `[[models]]` entry that holds until the block ends. `data` is by key."""
    holder = ModuleType(_HOLDER)
    table: dict[str, Any] = {"source": model}
    inputs: list[inspect.Parameter] = []
    modes: dict[torch.nn.Module, bool] = {}
    if isinstance(model, torch.nn.Module):
        model = getattr(model, "_orig_mod", model)  # From under `torch.compile`.
        made = model if example is None else (model, _as_tensors(example))
        vars(holder)["model"] = lambda fingerprint: made
        # The weights do not show that `forward` was edited, and a stale export would be measured.
        arguments = {"fingerprint": _fingerprint(_structure(model), "model").hash}
        name, inputs = type(model).__name__, _inputs(model)
        modes = {part: part.training for part in model.modules()}
        table = {"source": f"{_HOLDER}:model", "name": name, "arguments": arguments}
    elif not isinstance(model, str | Path):
        raise InputError(
            f"The model is a {type(model).__name__}. Give a torch.nn.Module, an ONNX file's path, "
            "or a name such as timm:resnet50."
        )
    elif example is not None:
        raise InputError("`example` is for a torch.nn.Module. Leave it out.")
    for key, given in data.items():
        if _is_in_memory(given):
            vars(holder)[key] = _factory(given, inputs)
            table[key] = {"factory": f"{_HOLDER}:{key}"}
        elif given is not None:
            table[key] = given
    table["metric"] = _write_metric(metric) if callable(metric) else metric
    if sys.modules.setdefault(_HOLDER, holder) is not holder:
        raise InputError("This process is running another sweep. Wait until that has ended.")
    try:
        # A copy is measured, but a lambda in it still calls the original's layers.
        for part in modes:
            part.training = False
        yield table
    finally:
        for part, is_training in modes.items():
            part.training = is_training
        del sys.modules[_HOLDER]


def _fingerprint(value: object, what: str) -> Fingerprint:
    try:
        return Fingerprint(value)
    except Exception as error:
        raise _unpicklable(what, error) from None


def _unpicklable(what: str, error: Exception) -> InputError:
    return InputError(
        f"The {what} refers to something that cannot be pickled: {describe_fault(error)}. "
        'Remove that, or put it in a file and give it as "FILE.py:FUNCTION".'
    )


def _structure(part: torch.nn.Module) -> list[Any]:
    """Each part's class and settings. Weights are hashed as the model is loaded."""
    if isinstance(part, torch.jit.ScriptModule):
        # Only a frozen module's code shows its attributes and the functions that it calls.
        frozen = torch.jit.freeze(copy.deepcopy(part).eval(), optimize_numerics=False)
        code, constants = frozen.code_with_constants
        return [code, constants.const_mapping]
    inner = {name: _structure(it) for name, it in part.named_children()}
    if isinstance(part, torch.fx.GraphModule):
        return [part.code, dict(part.named_buffers()), inner]
    own = {
        # A hook's id counts all the hooks that this process has made.
        key: list(value.values()) if key in _HOOKS else value
        for key, value in vars(part).items()
        if key in (*_HOOKS, "_buffers") or key not in _NO_SETTINGS
    }
    return [type(part), own, inner]


def _write_metric(function: Callable[..., Any]) -> str:
    """A file that travels to the nodes as any metric's does. Gives its `FILE.py:FUNCTION`."""
    fingerprint = _fingerprint(function, "metric")
    for module in fingerprint.own_modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        pickled = base64.b64encode(cloudpickle.dumps(function))
    except Exception as error:
        raise _unpicklable("metric", error) from None
    finally:
        for module in fingerprint.own_modules:
            cloudpickle.unregister_pickle_by_value(module)
    name = getattr(getattr(function, "func", function), "__name__", "")
    name = name if name.isidentifier() and not keyword.iskeyword(name) else "metric"
    text = (
        f"{STATED_HASH}{fingerprint.hash}\nimport base64\n"
        "from trtfleet.records.user_code import unpickled_metric\n"
        f"{name} = unpickled_metric(base64.b64decode({pickled!r}))\n"
    )

    def fill(folder: Path) -> None:
        (folder / "sweep_metric.py").write_text(text, encoding="utf-8")

    key = [fingerprint.hash, name, sys.version, cloudpickle.__version__]
    return f"{cached_folder('metrics', key, fill)}/sweep_metric.py:{name}"


def _inputs(model: torch.nn.Module) -> list[inspect.Parameter]:
    if isinstance(model, torch.jit.ScriptModule):
        return []
    parameters = inspect.signature(model.forward).parameters.values()
    return [it for it in parameters if it.kind == it.POSITIONAL_OR_KEYWORD]


def _as_tensors(example: Any) -> Any:
    if isinstance(example, Mapping):
        return {name: torch.as_tensor(value) for name, value in example.items()}
    parts = example if isinstance(example, tuple | list) else [example]
    return [torch.as_tensor(part) for part in parts]


def _is_in_memory(data: Any) -> bool:
    """Otherwise it is a path, or a table as a campaign has it."""
    if isinstance(data, Mapping):
        return not any(isinstance(data.get(key), str | Path) for key in ("path", "factory"))
    return not (data is None or isinstance(data, str | Path))


def _factory(data: Any, inputs: Sequence[inspect.Parameter]) -> Callable[[], Iterator[Any]]:
    data = list(data) if isinstance(data, Iterator) else data  # It is read more than once.

    def samples() -> Iterator[Any]:
        # Random transforms would otherwise give other data on a resume.
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            yield from (_named(item, inputs) for item in _items(data))

    return samples


def _items(data: Any) -> Iterable[Any]:
    if isinstance(data, DataLoader):
        batches = _unshuffled(data)
        is_batched = data.batch_sampler is not None
        return itertools.chain.from_iterable(map(_unbatched, batches)) if is_batched else batches
    if isinstance(data, Mapping | tuple) or hasattr(data, "shape"):
        return _unbatched(data)
    if hasattr(data, "__len__") and not isinstance(data, IterableDataset):
        return (data[index] for index in range(len(data)))
    return (item for item in data)


def _unshuffled(loader: DataLoader[Any]) -> DataLoader[Any]:
    """The same samples in a fixed order, since the order is a part of the data's identity."""
    sampler = loader.sampler
    if isinstance(sampler, torch.utils.data.SubsetRandomSampler):
        order = sorted(sampler.indices)
    elif isinstance(sampler, torch.utils.data.RandomSampler):
        if len(sampler) != len(sampler.data_source):
            return loader
        order = list(range(len(sampler)))
    else:
        return loader
    return DataLoader(
        loader.dataset,
        loader.batch_size,
        sampler=order,
        num_workers=loader.num_workers,
        collate_fn=loader.collate_fn,
        drop_last=loader.drop_last,
    )


def _unbatched(batch: Any) -> Iterable[Any]:
    if not isinstance(batch, Mapping | tuple | list):
        return (row for row in _array(batch))
    given = batch.values() if isinstance(batch, Mapping) else batch
    parts = [list(_unbatched(it)) if isinstance(it, Mapping) else _array(it) for it in given]
    if len(lengths := dict.fromkeys(map(len, parts))) > 1:
        raise InputError(
            f"The data's arrays hold {' and '.join(map(str, lengths))} samples. Give each one row "
            "for each sample."
        )
    rows = zip(*parts, strict=True)
    return (
        (dict(zip(batch, it, strict=True)) for it in rows) if isinstance(batch, Mapping) else rows
    )


def _array(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    return np.asarray(value) if hasattr(value, "iloc") else value


def _named(item: Any, inputs: Sequence[inspect.Parameter]) -> Any:
    """One sample. A tuple holds the inputs in the order of `forward`, and then any label."""
    if isinstance(item, Mapping):
        return {key: _array(value) for key, value in item.items()}
    if not isinstance(item, tuple | list):
        return _array(item)
    parts = tuple(map(_array, item))
    if len(parts) == 2 and isinstance(parts[0], Mapping):
        return {**_named(parts[0], ()), "labels": parts[1]}
    # An optional input is fed only where the tuple is too long to hold just the others and a label.
    count = max(sum(it.default is it.empty for it in inputs), len(parts) - 1)
    if 1 < count <= min(len(inputs), len(parts)):
        return dict(zip([*(it.name for it in inputs[:count]), "labels"], parts, strict=False))
    return parts[0] if len(parts) == 1 else parts
