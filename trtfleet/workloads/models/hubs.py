"""Models by name, each with its own preprocessing."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from trtfleet.records.data_spec import ImageSettings
from trtfleet.records.errors import InputError, did_you_mean
from trtfleet.records.model_spec import ModelSource
from trtfleet.workloads.data.classes import imagenet_names
from trtfleet.workloads.model_defaults import CIFAR10_CLASSES, ModelDefaults
from trtfleet.workloads.models.extras import import_extra
from trtfleet.workloads.models.flat import FlatModule
from trtfleet.workloads.models.hugging_face import load_hugging_face
from trtfleet.workloads.models.torch_model import TorchModel, image_input
from trtfleet.workloads.models.zoo import ZOO

# The channel statistics of CIFAR-10's training images.
_CIFAR10_IMAGES = ImageSettings(
    resize=32, crop=(32, 32), mean=(0.4914, 0.4822, 0.4465), std=(0.247, 0.2435, 0.2616)
)


def _zoo(name: str, spec: ModelSource) -> TorchModel:
    if name not in ZOO:
        raise InputError(f"The zoo has no {name!r}. Use one of: {', '.join(ZOO)}.")
    classes = CIFAR10_CLASSES if spec.arguments.get("num_classes", 10) == 10 else None
    defaults = ModelDefaults(_CIFAR10_IMAGES, classes=classes, is_trained=False)
    return TorchModel(FlatModule(ZOO[name](**spec.arguments)), image_input("input"), defaults, name)


def _timm(name: str, spec: ModelSource) -> TorchModel:
    timm = import_extra("timm", spec.source)
    if ":" not in name and not timm.is_model(name):
        hint = did_you_mean(name.partition(".")[0], timm.list_models())
        raise InputError(f"timm has no model {name!r}.{hint or ' See timm.list_models().'}")
    arguments = {"pretrained": spec.checkpoint is None, **spec.arguments}
    module = timm.create_model(name, exportable=True, **arguments)
    own = timm.data.resolve_model_data_config(module)
    channels, height, width = own["input_size"]
    if size := arguments.get("img_size"):
        height, width = (size, size) if isinstance(size, int) else size
    resize = int(height / own["crop_pct"]), int(width / own["crop_pct"])
    channels = arguments.get("in_chans", channels)
    statistics: dict[str, Any] = {
        key: own[key] if len(own[key]) == channels else sum(own[key]) / len(own[key])
        for key in ("mean", "std")
    }
    images = ImageSettings(
        resize=resize[0] if height == width and own["crop_mode"] != "squash" else resize,
        crop=(height, width),
        interpolation=own["interpolation"],
        **statistics,
    )
    classes = getattr(module, "num_classes", 0)
    has_new_head = classes not in (0, module.pretrained_cfg.get("num_classes", classes))
    is_trained = arguments["pretrained"] and not has_new_head
    names = imagenet_names() if is_trained and classes == 1000 and not spec.checkpoint else None
    defaults = ModelDefaults(
        images, is_encoder=not classes, is_trained=is_trained, decoding={"classes": names}
    )
    return TorchModel(FlatModule(module), image_input("input", channels), defaults, name)


def _torchvision(name: str, spec: ModelSource) -> TorchModel:
    models = import_extra("torchvision.models", spec.source)
    architecture, _, version = name.partition(".")
    segmenters = models.list_models(models.segmentation)
    if architecture not in (known := [*models.list_models(models), *segmenters]):
        hint = did_you_mean(architecture, known) or " Give other models as module:factory."
        raise InputError(f"torchvision has no classifier or segmenter {architecture!r}.{hint}")
    weights = models.get_model_weights(architecture)[version.upper() or "DEFAULT"]
    arguments = dict(spec.arguments)
    is_pretrained = arguments.pop("pretrained", spec.checkpoint is None)
    is_segmenter = architecture in segmenters
    if is_segmenter and not is_pretrained:
        arguments.setdefault("weights_backbone", None)
    module = models.get_model(architecture, weights=weights if is_pretrained else None, **arguments)
    own = weights.transforms()
    side = own.resize_size[0]
    images = ImageSettings(
        resize=(side, side) if is_segmenter else side,
        crop=side if is_segmenter else own.crop_size[0],
        interpolation=own.interpolation.value,
        mean=own.mean,
        std=own.std,
    )
    names = weights.meta["categories"] if is_pretrained and not spec.checkpoint else None
    task, kept = ("segmentation", ["out"]) if is_segmenter else (None, [])
    defaults = ModelDefaults(
        images, is_trained=is_pretrained, task=task, decoding={"classes": names}
    )
    return TorchModel(FlatModule(module, wanted=kept), image_input("input"), defaults, name)


LOADERS: dict[str, Callable[[str, ModelSource], TorchModel]] = {
    "zoo": _zoo,
    "timm": _timm,
    "torchvision": _torchvision,
    "hf": load_hugging_face,
}
