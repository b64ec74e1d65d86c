"""From a source to a torch model of trtfleet's own, with its weights and its inputs."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import torch

from trtfleet.records.data_spec import DataSpec
from trtfleet.records.errors import InputError
from trtfleet.records.files import hash_file
from trtfleet.records.model_spec import ModelSource, ShapeRange
from trtfleet.records.user_code import describe_fault, load_object, module_files
from trtfleet.records.workload import BATCH, IMAGE_SIZE, SEQUENCE, TensorSpec
from trtfleet.workloads.data.images import merged
from trtfleet.workloads.data.keys import label_key
from trtfleet.workloads.data.layouts import open_dataset
from trtfleet.workloads.data.pixels import channels_last
from trtfleet.workloads.data.targets import targets_of
from trtfleet.workloads.model_defaults import ModelDefaults
from trtfleet.workloads.models.checkpoints import load_checkpoint
from trtfleet.workloads.models.extras import hub_errors
from trtfleet.workloads.models.flat import FlatModule, SentenceModule
from trtfleet.workloads.models.hubs import LOADERS
from trtfleet.workloads.models.torch_model import TorchModel, image_input

_SIDES = ("height", "width")


def load_model(spec: ModelSource, data: DataSpec | None, seed: int = 0) -> TorchModel:
    """The model in eval mode. `data` may tell a factory's inputs; `seed` draws new weights."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        if spec.kind == "factory":
            model = _from_factory(spec, data, seed)
        else:
            with hub_errors(spec.source):
                model = LOADERS[spec.kind](spec.source.partition(":")[2], spec)
    model.flat.float().cpu().eval()
    if spec.checkpoint:
        module = model.flat.module
        encoder = module.model[0].auto_model if isinstance(module, SentenceModule) else module
        load_checkpoint(encoder, spec.checkpoint)
        model = replace(model, defaults=replace(model.defaults, is_trained=True))
    arguments = sorted((key, repr(value)) for key, value in spec.arguments.items())
    return replace(model, identity=[spec.kind, model.identity, arguments])


def sized(
    model: TorchModel, spec: ModelSource, swept: Collection[str], shapes: Mapping[str, ShapeRange]
) -> TorchModel:
    """Fix an image's height and width unless they are to vary; many models allow only their own."""
    (first, *_), asked = model.inputs, {*swept, *spec.dims}
    if first.shape[2:] != _SIDES or spec.inputs or not asked.isdisjoint(_SIDES):
        return model
    sides: tuple[int | str, ...] | None = merged(model.defaults.images, spec.images).crop
    if wanted := shapes.get(first.name):
        is_fixed = wanted.min[2:] == wanted.max[2:] and len(wanted.opt) == 4
        sides = wanted.opt[2:] if is_fixed else _SIDES
    if IMAGE_SIZE in asked:
        sides = (IMAGE_SIZE, IMAGE_SIZE)
    return replace(model, inputs=(replace(first, shape=(*first.shape[:2], *(sides or _SIDES))),))


def _from_factory(spec: ModelSource, data: DataSpec | None, seed: int) -> TorchModel:
    factory = load_object(spec.source, spec.folder)
    torch.default_generator.manual_seed(seed)  # A first import may have drawn numbers.
    try:
        made = factory if isinstance(factory, torch.nn.Module) else factory(**spec.arguments)
        module, example = made if isinstance(made, tuple) and len(made) == 2 else (made, None)
        module = _own_copy(module)
    except Exception as error:
        raise InputError(
            f"{spec.source} failed: {describe_fault(error)}. Correct it or its `arguments`."
        ) from None
    if not isinstance(module, torch.nn.Module):
        raise InputError(
            f"{spec.source} returned a {type(module).__name__}. Return a torch.nn.Module."
        )
    try:
        parameters = list(inspect.signature(module.forward).parameters.values())
    except ValueError:  # TorchScript.
        parameters = []
    names = [it.name for it in parameters if it.kind in (it.POSITIONAL_OR_KEYWORD, it.KEYWORD_ONLY)]
    example = getattr(module, "example_input_array", None) if example is None else example
    inputs = _factory_inputs(spec, names, example, data)
    keywords = [each.name for each in inputs] if all(each.name in names for each in inputs) else []
    code = [hash_file(file) for file in module_files(spec.source, spec.folder)]
    identity = [spec.source.rpartition(":")[2], code, repr(module).partition(" at 0x")[0]]
    return TorchModel(FlatModule(module, keywords), inputs, ModelDefaults(), identity)


def _own_copy(module: Any) -> Any:
    """Casting, loading weights and exporting change a module, and the user may still hold it."""
    if not isinstance(module, torch.nn.Module):
        return module
    # weight_norm and pruning leave computed tensors on a module, which deepcopy refuses.
    attributes = (value for part in module.modules() for value in vars(part).values())
    computed = (it for it in attributes if isinstance(it, torch.Tensor) and not it.is_leaf)
    return copy.deepcopy(module, {id(tensor): tensor.detach().clone() for tensor in computed})


def _factory_inputs(
    spec: ModelSource, names: list[str], example: Any, data: DataSpec | None
) -> tuple[TensorSpec, ...]:
    def described(name: str, shape: Any, dtype: object = "float32") -> TensorSpec:
        kind = str(dtype).removeprefix("torch.")
        kind = spec.input_types.get(name) or ("float32" if "float" in kind else kind)
        return TensorSpec(name, kind, (BATCH, *shape), 0)

    if spec.inputs:
        return tuple(described(name, shape) for name, shape in spec.inputs.items())
    if example is not None:
        if not isinstance(example, Mapping):
            tensors = example if isinstance(example, tuple | list) else [example]
            example = {
                names[i] if i < len(names) else f"input_{i}": t for i, t in enumerate(tensors)
            }
        if not all(isinstance(t, torch.Tensor) and t.ndim for t in example.values()):
            raise InputError(
                f"{spec.source}: the example inputs must be tensors with the batch first."
            )
        return tuple(described(name, t.shape[1:], t.dtype) for name, t in example.items())
    if data and targets_of(data):  # Its task reads those.
        data = data.model_copy(update={"labels": None, "first_label": None})
    is_text = spec.tokenizer and data and data.path and data.path.suffix not in (".npz", ".npy")
    dataset = open_dataset(data, "evaluation", (), spec.folder) if data and not is_text else None
    if dataset and dataset.kind == "arrays":
        sample = next(iter(dataset.read([0])))
        label = label_key(list(sample), (), None, dataset.origin)
        keys = [name for name in names if name in sample] or [k for k in sample if k != label]
        pixels = channels_last(sample[keys[0]]) if sample[keys[0]].dtype == "uint8" else None
        images = merged(ModelDefaults().images, spec.images)
        is_rescaled = images.mean or images.std or images.pixel_max
        if pixels is not None and len(keys) == 1 and is_rescaled:
            return (described(keys[0], (pixels.shape[2], *(images.crop or pixels.shape[:2]))),)
        return tuple(described(key, sample[key].shape, sample[key].dtype) for key in keys)
    if spec.tokenizer:
        known = [it for it in names if it in ("input_ids", "attention_mask", "token_type_ids")]
        return tuple(described(name, [SEQUENCE], "int64") for name in known or ["input_ids"])
    if dataset or spec.images.crop or isinstance(spec.images.resize, tuple):
        return image_input(names[0] if names else "input")
    raise InputError(
        f"{spec.name}: the shapes of its inputs are not known. Set them without the batch, as in "
        "inputs = { x = [3, 224, 224] }, or give data as an .npz."
    )
