"""A model with its data, as a campaign or a training file names them."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import (
    Field,
    ValidationInfo,
    field_validator,
    model_validator,
)

from trtfleet.records.data_spec import (
    AudioSettings,
    Data,
    DataSpec,
    ExistingPath,
    ImageSettings,
    Size,
    must_exist,
)
from trtfleet.records.data_yaml import is_data_yaml, read_data_yaml, yolo_label_folder
from trtfleet.records.errors import did_you_mean
from trtfleet.records.metrics import OWN_METRICS, OWN_TASKS, metric_names, task_names
from trtfleet.records.scales import Direction
from trtfleet.records.settings import Settings, base_folder
from trtfleet.records.user_code import is_reference, locate, module_files

HUBS = ("timm", "torchvision", "hf", "zoo")
POSTPROCESSES = ("yolo", "yolov5", "detr", "boxes")


def _engine_file(name: Any, info: ValidationInfo) -> Path:
    if not isinstance(name, str | Path):
        raise ValueError('give a file, or one for each GPU as in { T4 = "t4.engine" }.')
    file = must_exist(base_folder(info) / Path(name).expanduser())
    if not (file.is_file() and file.stat().st_size) or file.suffix.lower() == ".onnx":
        raise ValueError(f"{file} is not a TensorRT engine. Give the .engine or .plan file.")
    return file


def _named_or_function(text: str | None, known: tuple[str, ...]) -> str | None:
    if text is None or text in known or is_reference(text):
        return text
    if (plain := re.sub(r"(?<=top)[-_ ]", "", text.lower())) in known:
        return plain
    raise ValueError(f"{text!r} is unknown. Use {', '.join(known)} or module:function.")


class CampaignContext(NamedTuple):
    """What a model's campaign decides about its preparation."""

    calibrates: bool = True  # Whether any recipe learns from the calibration samples.
    holds_out: bool = True  # Whether those of a lone data set are kept from evaluation.
    first_tasks_only: bool = False  # Whether its rows are from before the other tasks existed.


class ShapeRange(Settings):
    """The shapes of one input that an engine must accept, batch included."""

    min: tuple[Size, ...] = Field(description="The smallest shape.")
    opt: tuple[Size, ...] = Field(description="The usual shape.")
    max: tuple[Size, ...] = Field(description="The largest shape.")

    @model_validator(mode="after")
    def _ordered(self) -> ShapeRange:
        if not len(self.min) == len(self.opt) == len(self.max):
            raise ValueError("min, opt and max differ in length. Give each the input's rank.")
        if any(not a <= b <= c for a, b, c in zip(self.min, self.opt, self.max, strict=True)):
            raise ValueError("every axis needs min <= opt <= max. Correct the sizes.")
        return self


class ModelSource(Settings):
    """A model and how samples are fed to it."""

    # Where the user's modules are looked for. It is filled in, and left out of dumps.
    folder: Path = Field(default=Path(), exclude=True, repr=False)
    source: str = Field(
        description="An ONNX file; a name after `timm:`, `torchvision:`, `hf:` or `zoo:`; or a "
        "`module:function` that makes a torch module."
    )
    name: str = Field(
        default="",
        max_length=200,
        description="The model's name in the rows. By default the end of `source`.",
    )
    arguments: dict[str, Any] = Field(
        default={}, description="Keywords for whatever makes a torch model: `{ num_classes = 5 }`."
    )
    checkpoint: ExistingPath | None = Field(
        default=None,
        description="Weights for a torch model: a state dict, a Lightning checkpoint or "
        "safetensors. No pickled code is run, and a common prefix such as `module.` "
        "is removed.",
    )
    inputs: dict[str, tuple[Size | str, ...]] = Field(
        default={},
        description="A factory's input shapes without the batch, where a name marks a dynamic "
        'size: `{ ids = ["sequence"] }`. Not needed if it returns `(module, '
        "example_inputs)`, has `example_input_array`, or is given arrays as data.",
    )
    input_types: dict[str, Literal["float32", "int64", "int32", "uint8", "bool"]] = Field(
        default={},
        description='The types of those inputs that are not float32: `{ ids = "int64" }`.',
    )
    dims: dict[str, Annotated[int, Field(ge=0)]] = Field(
        default={},
        description="Sizes of dynamic dimensions that are not swept: `{ sequence = 64 }`.",
    )
    images: ImageSettings = Field(
        default=ImageSettings(),
        description="How a picture becomes a tensor. What is not set is the model's own.",
    )
    tokenizer: str | None = Field(
        default=None,
        description="A hub name or a folder, for text or speech into a model that brings none.",
    )
    classes: tuple[str, ...] | None = Field(
        default=None,
        description="The class names in the order of the scores: a list, or a file with one on "
        "each line.",
    )
    classes_file: ExistingPath | None = None  # Where `classes` was given as a file.

    @model_validator(mode="before")
    @classmethod
    def _fill_in(cls, table: Any, info: ValidationInfo) -> Any:
        if not isinstance(table, dict):
            return table
        filled = {"folder": base_folder(info), **table}
        if isinstance(source := table.get("source"), str | Path):
            filled["source"] = str(source)
            filled["name"] = table.get("name") or default_name(str(source))
        if isinstance(file := table.get("classes"), str | Path):
            filled.pop("classes")
            filled["classes_file"] = file
        return filled

    @field_validator("source")
    @classmethod
    def _resolve_source(cls, source: str, info: ValidationInfo) -> str:
        hub, colon, rest = source.partition(":")
        if colon and hub in HUBS:
            if not rest:
                raise ValueError(f"{source!r} names no model. Add its name after the colon.")
            return f"hf:{_folder_or_name(rest, info)}" if hub == "hf" else source
        path = base_folder(info) / Path(source).expanduser()
        if path.is_file() or not colon:
            return str(must_exist(path))
        if is_reference(source):
            return source
        prefixes = ", ".join(f"{known}:" for known in HUBS)
        raise ValueError(
            f"{source!r} is no file. Give an ONNX file, module:factory, or a name after {prefixes}"
        )

    @field_validator("tokenizer")
    @classmethod
    def _resolve_tokenizer(cls, name: str | None, info: ValidationInfo) -> str | None:
        return name and _folder_or_name(name.removeprefix("hf:"), info)

    @model_validator(mode="after")
    def _keys_suit_the_source(self) -> ModelSource:
        if self.kind == "onnx" and (self.checkpoint or self.arguments):
            raise ValueError("an ONNX file takes no checkpoint or arguments. Remove them.")
        if self.kind != "factory" and (self.inputs or self.input_types):
            raise ValueError("only a module:factory takes inputs and input_types. Remove them.")
        return self

    @property
    def kind(self) -> str:
        """One of `HUBS`, "onnx" or "factory"."""
        hub = self.source.partition(":")[0]
        if hub in HUBS:
            return hub
        return "factory" if is_reference(self.source) else "onnx"

    def local_paths(self) -> list[Path]:
        """Every file or folder that it reads."""
        paths = [self.checkpoint, self.classes_file]
        if self.kind == "onnx":
            paths += onnx_files(Path(self.source))
        elif self.kind == "factory":
            paths += self._code_files(self.source)
        names = (self.source.removeprefix("hf:") if self.kind == "hf" else None, self.tokenizer)
        paths += [Path(name) for name in names if name and Path(name).is_absolute()]
        return [path for path in paths if path]

    def _code_files(self, reference: str | None) -> list[Path]:
        return module_files(reference, self.folder) if reference and is_reference(reference) else []


class ModelSpec(ModelSource):
    """One `[[models]]` entry."""

    calibration: Data | None = Field(
        default=None,
        description="Samples from which INT8 and FP8 get their scales: a path, a "
        "`module:function` or a table. By default, some are held out of `evaluation`.",
    )
    evaluation: Data | None = Field(
        default=None,
        description="Samples on which engines are checked and scored: a path, a `module:function` "
        "or a table. With none, no accuracy is reported.",
    )
    shapes: dict[str, ShapeRange] = Field(
        default={},
        description="By input, the range of shapes that the engine must also accept, batch "
        "included.",
    )
    batch_axis: dict[str, Annotated[int, Field(ge=0)]] = Field(
        default={},
        description="By input, the axis of the batch, where the guess is wrong: `{ state = 1 }`.",
    )
    reference: ExistingPath | None = Field(
        default=None,
        description="For a model with plugin operators, an equivalent ONNX file in standard ones. "
        "With none, outputs are checked only for NaN and infinity.",
    )
    metric: str | None = Field(
        default=None,
        description="A task's metric, or your own `module:function`. By default the first that "
        "the data allows.",
    )
    output: str | None = Field(default=None, description="The output that the metric reads.")
    postprocess: str | None = Field(
        default=None,
        description="How a detector's outputs become boxes: `yolo`, `yolov5`, `detr`, `boxes` or "
        "a `module:function`.",
    )
    coco_ids: Literal["contiguous", "as_is"] | None = Field(
        default=None,
        description="For a model with no class names, whether COCO's categories are numbered in "
        "order or keep their ids. By default only `detr` keeps them.",
    )
    task: str | None = Field(
        default=None,
        description="What the outputs and labels mean. By default it is recognised from the model "
        "and the data.",
    )
    metric_unit: str | None = Field(
        default=None,
        min_length=1,
        max_length=20,
        description="The unit of your own metric or of a regression, such as `mm`; `number` "
        "stands for none.",
    )
    metric_direction: Direction | None = Field(
        default=None,
        description="Which way your own metric is better. By default it is a share from 0 to 1, "
        "and higher is better.",
    )
    prompts: dict[Literal["query", "passage", "default"], str] = Field(
        default={},
        description='Put before each text of an embedding model: `{ default = "query: " }`. '
        "`query` and `passage` are for a BEIR folder.",
    )
    audio: AudioSettings = Field(
        default=AudioSettings(),
        description="How a clip becomes a tensor. What is not set is the model's own.",
    )
    output_range: tuple[float, float] | None = Field(
        default=None,
        description="Black and white in an output picture, such as `[0, 255]`. By default as in "
        "the input.",
    )
    baseline: Path | dict[str, Path] | None = Field(
        default=None,
        description="An existing TensorRT engine of this model, which is measured and scored for "
        'comparison. For several GPUs, give one for each: `{ T4 = "t4.engine" }`.',
    )
    context: CampaignContext = Field(default=CampaignContext(), exclude=True, repr=False)

    @field_validator("baseline", mode="before")
    @classmethod
    def _find_engines(cls, value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, dict):
            return {device: _engine_file(file, info) for device, file in value.items()}
        return None if value is None else _engine_file(value, info)

    def baseline_files(self) -> dict[str | None, Path]:
        """The existing engines, by the device that each is for; None stands for any."""
        if isinstance(self.baseline, Path):
            return {None: self.baseline}
        return dict((self.baseline or {}).items())

    @field_validator("task")
    @classmethod
    def _known_task(cls, task: str | None) -> str | None:
        if task is None or task in OWN_TASKS or task in task_names():
            return task
        hint = did_you_mean(task, task_names()) or f" Use one of: {', '.join(task_names())}."
        raise ValueError(f"{task!r} is unknown.{hint}")

    @model_validator(mode="after")
    def _scale_suits_the_metric(self) -> ModelSpec:
        is_own = self.metric and is_reference(self.metric)
        if self.metric_direction and not is_own:
            raise ValueError(
                "metric_direction is for your own function. Name that as `metric`, or remove it."
            )
        if is_own and self.metric_unit and not self.metric_direction:
            raise ValueError('a metric with a unit needs metric_direction: "higher" or "lower".')
        if self.output_range and self.output_range[0] == self.output_range[1]:
            raise ValueError("output_range has black equal to white. Write it as [0, 255], say.")
        return self

    @field_validator("metric")
    @classmethod
    def _known_metric(cls, metric: str | None) -> str | None:
        if metric is None or metric in OWN_METRICS or is_reference(metric):
            return metric  # With no need to import the installed tasks.
        return _named_or_function(metric, metric_names())

    @field_validator("postprocess")
    @classmethod
    def _known_postprocess(cls, postprocess: str | None) -> str | None:
        return _named_or_function(postprocess, POSTPROCESSES)

    def local_paths(self) -> list[Path]:
        """Every file or folder that it reads."""
        paths = super().local_paths()
        paths += self._code_files(self.metric) + self._code_files(self.postprocess)
        paths += self.baseline_files().values()
        paths += onnx_files(self.reference) if self.reference else []
        for data in filter(None, (self.calibration, self.evaluation)):
            paths += data_paths(data) + self._code_files(data.factory)
        return list(dict.fromkeys(paths))

    def names_code(self) -> bool:
        """Whether preparing it runs a function of the user's."""
        return (
            self.kind == "factory"
            or any(data and data.factory for data in (self.calibration, self.evaluation))
            or any(name and is_reference(name) for name in (self.metric, self.postprocess))
        )


def data_paths(data: DataSpec) -> list[Path]:
    """The files and folders of a data set."""
    if data.path and is_data_yaml(data.path):
        return [data.path, *read_data_yaml(data.path).paths(data.split)]
    labels = data.labels or (data.path and yolo_label_folder(data.path))
    return [path for path in (data.path, labels) if path]


def onnx_files(file: Path) -> list[Path]:
    """An ONNX file and those of its external weights."""
    from trtfleet.records.onnx_files import external_files, read_onnx

    return [file, *external_files(read_onnx(file), file).values()]


def _folder_or_name(name: str, info: ValidationInfo) -> str:
    folder = base_folder(info) / Path(name).expanduser()
    return str(folder) if folder.is_dir() else name


def default_name(source: str) -> str:
    hub, colon, rest = source.partition(":")
    if colon and hub in HUBS:
        return rest.rstrip("/").rpartition("/")[2]
    if is_reference(source):
        return locate(source, Path())[2]
    return Path(source).stem
