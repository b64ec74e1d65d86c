"""A model, data and a metric from a running program, under names that a campaign can give."""

from __future__ import annotations

import base64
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


@contextmanager
def model_table(
    model: Any, data: Mapping[str, Any], metric: Any, example: Any
) -> Iterator[dict[str, Any]]:
    """A `[[models]]` entry that holds until the block ends. `data` is by key."""
    holder = ModuleType(_HOLDER)
    table: dict[str, Any] = {"source": model}
    names: list[str] = []
    if isinstance(model, torch.nn.Module):
        model = getattr(model, "_orig_mod", model)  # From under `torch.compile`.
        made = model if example is None else (model, _as_tensors(example))
        vars(holder)["model"] = lambda fingerprint: made
        # The weights do not show that `forward` was edited, and a stale export would be measured.
        arguments = {"fingerprint": _fingerprint(_structure(model), "model").hash}
        name, names = type(model).__name__, _input_names(model)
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
            vars(holder)[key] = _factory(given, names)
            table[key] = {"factory": f"{_HOLDER}:{key}"}
        elif given is not None:
            table[key] = given
    table["metric"] = _write_metric(metric) if callable(metric) else metric
    if sys.modules.setdefault(_HOLDER, holder) is not holder:
        raise InputError("This process is running another sweep. Wait until that has ended.")
    try:
        yield table
    finally:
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


def _structure(model: torch.nn.Module) -> list[Any]:
    """Each part's class and settings. Weights are hashed as the model is loaded."""
    structure = []
    for name, part in model.named_modules():
        if isinstance(part, torch.jit.ScriptModule | torch.fx.GraphModule):
            structure.append([name, getattr(part, "code", None)])
            continue
        own = {
            key: list(value.values()) if _is_hooks(key, value) else value
            for key, value in vars(part).items()
            if key not in ("training", "_parameters", "_modules", "_trainer")
            and not (key.endswith(("_with_kwargs", "_always_called")) or "backward" in key)
        }
        structure.append([name, type(part), own])
    return structure


def _is_hooks(key: str, value: object) -> bool:
    """Their ids count all the hooks that this process has made."""
    return key.endswith("_hooks") and isinstance(value, dict)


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


def _input_names(model: torch.nn.Module) -> list[str]:
    if isinstance(model, torch.jit.ScriptModule):
        return []
    parameters = inspect.signature(model.forward).parameters.values()
    return [
        it.name
        for it in parameters
        if it.kind == it.POSITIONAL_OR_KEYWORD and it.default is it.empty
    ]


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


def _factory(data: Any, names: Sequence[str]) -> Callable[[], Iterator[Any]]:
    data = list(data) if isinstance(data, Iterator) else data  # It is read more than once.

    def samples() -> Iterator[Any]:
        # Random transforms would otherwise give other data on a resume.
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            yield from (_named(item, names) for item in _items(data))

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
    parts = [_array(it) for it in (batch.values() if isinstance(batch, Mapping) else batch)]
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


def _named(item: Any, names: Sequence[str]) -> Any:
    """One sample. A tuple holds the inputs in the order of `forward`, and then any label."""
    if isinstance(item, Mapping):
        return {key: _array(value) for key, value in item.items()}
    if not isinstance(item, tuple | list):
        return _array(item)
    parts = tuple(map(_array, item))
    if len(names) > 1 and len(parts) - len(names) in (0, 1):
        return dict(zip([*names, "labels"], parts, strict=False))
    return parts[0] if len(parts) == 1 else parts
