"""The campaign file. The manual's reference and `trtfleet schema` quote its descriptions."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pydantic import Field, ValidationInfo, field_validator, model_validator

from trtfleet.records.campaign_tables import (
    HardwareSettings,
    Name,
    Runtime,
    SearchSettings,
    StorageSettings,
)
from trtfleet.records.errors import InputError, did_you_mean
from trtfleet.records.model_spec import HUBS, ModelSpec, default_name
from trtfleet.records.quantization import QuantizationSettings
from trtfleet.records.runtimes import RuntimeSpec
from trtfleet.records.serving import DEFAULT_BATCH_SIZES, ServingSettings
from trtfleet.records.settings import Settings, as_list, read_toml, validate
from trtfleet.records.space import Space
from trtfleet.records.targets import Targets
from trtfleet.records.tolerances import Tolerances
from trtfleet.records.trial import MeasurementSettings
from trtfleet.records.user_code import is_reference

_SERVING_DEFAULTS: dict[str, Any] = {
    "batch_size": DEFAULT_BATCH_SIZES,
    "objectives": ("capacity", "accuracy", "energy"),
    "rank_by": "capacity",
}


def _refuse_repeats(names: Iterable[str], what: str) -> None:
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"two {what} are named {repeated[0]!r}. Give each its own `name`.")


class Campaign(Settings):
    """What to build and measure, on what hardware, and what counts as best."""

    name: Name = Field(
        description="The campaign's name. By default the file's, without its suffix."
    )
    models: tuple[ModelSpec, ...] = Field(
        min_length=1, description="The models to measure, each with its data."
    )
    # Before the tables whose defaults it changes.
    serving: ServingSettings | None = Field(
        default=None,
        description="The traffic to carry. With this table, the best engine is the one that "
        "carries the most requests within the limit.",
    )
    space: Space = Field(
        default_factory=Space,
        validate_default=True,
        description="What varies between trials. Each key lists its choices, and a single choice "
        "needs no brackets.",
    )
    search: SearchSettings = Field(
        default_factory=SearchSettings,
        validate_default=True,
        description="The sampler, the budget and the objectives.",
    )
    targets: Targets = Field(
        default_factory=Targets,
        validate_default=True,
        description="What an engine must meet, and how those that do are ranked. A row with no "
        "figure for a limit does not meet it.",
    )
    hardware: HardwareSettings = Field(
        default_factory=HardwareSettings,
        description="Which devices to use, and when to give one up.",
    )
    runtimes: tuple[Runtime, ...] = Field(
        default=(),
        description="TensorRT versions and baselines. By default a GPU runs TensorRT, else "
        "TensorRT-RTX, and a CPU runs ONNX Runtime. A key of `[space]` given here "
        "replaces it for that runtime.",
    )
    quantization: QuantizationSettings = Field(
        default_factory=QuantizationSettings,
        description="Calibration, and your own rules, passes and plan.",
    )
    measurement: MeasurementSettings = Field(
        default_factory=MeasurementSettings, description="How engines are timed and metered."
    )
    tolerances: Tolerances = Field(
        default_factory=Tolerances,
        description="How far outputs may lie from FP32's before a row is `wrong_output`. These "
        "catch broken engines; to bound a loss of accuracy, use `[targets]`.",
    )
    storage: StorageSettings = Field(
        default_factory=StorageSettings,
        description="Where results are kept, if not in the campaign's folder.",
    )

    @model_validator(mode="before")
    @classmethod
    def _fill_in(cls, tables: Any) -> Any:
        if not isinstance(tables, Mapping):
            return tables
        for key in ("models", "runtimes"):
            if isinstance(tables.get(key), Mapping):
                raise ValueError(f"[{key}] needs double brackets. Write [[{key}]].")
        models = tables.get("models")
        if not models or any(isinstance(model, str) for model in as_list(models)):
            raise ValueError('give each model a [[models]] table, with source = "model.onnx".')
        for key in cls.model_fields.keys() - {"name", "models", "runtimes"}:
            if isinstance(tables.get(key), list | str | int | float):
                raise ValueError(f"{key} is one table. Write [{key}], with its keys below it.")
        return {"name": "campaign", **tables}

    @field_validator("space", "search", "targets")
    @classmethod
    def _follow_serving(cls, table: Settings, info: ValidationInfo) -> Settings:
        keys = dict(table)
        if serving := info.data.get("serving"):
            unset = (keys.keys() & _SERVING_DEFAULTS.keys()) - table.model_fields_set
            changes = {key: _SERVING_DEFAULTS[key] for key in unset}
            if isinstance(table, Targets):
                changes["max_request_p99_ms"] = serving.max_p99_ms
            return table.model_copy(update=changes)
        named = (keys.get("rank_by"), *keys.get("objectives", ()))
        if "serving" in info.data and ("capacity" in named or keys.get("max_request_p99_ms")):
            raise ValueError("capacity is for some traffic. Add [serving] with its rate and limit.")
        return table

    @model_validator(mode="after")
    def _check_names(self) -> Campaign:
        models = [model.name for model in self.models]
        _refuse_repeats(models, "models")
        _refuse_repeats((runtime.name for runtime in self.runtimes), "runtimes")
        for index, runtime in enumerate(self.runtimes):
            if unknown := [name for name in runtime.models if name not in models]:
                remedy = did_you_mean(unknown[0], models) or f" Name one of: {', '.join(models)}."
                raise ValueError(f"runtimes[{index}].models: no model is {unknown[0]!r}.{remedy}")
        return self

    def runtime_specs(self) -> list[RuntimeSpec]:
        """The runtimes to start on each device; empty for the device's default."""
        return [runtime.spec() for runtime in self.runtimes]

    def space_for(self, runtime_name: str) -> Space:
        """`[space]`, with what the runtime of that name replaces."""
        for runtime in self.runtimes:
            if runtime.name == runtime_name:
                keys = runtime.model_fields_set & set(Space.model_fields)
                own = {key: getattr(runtime, key) for key in keys}
                own["dims"] = {**self.space.dims, **runtime.dims}
                return self.space.model_copy(update=own)
        return self.space

    def spaces(self) -> list[Space]:
        """Each runtime's; `[space]` itself where the campaign names none."""
        return [self.space_for(runtime.name) for runtime in self.runtimes] or [self.space]

    def local_paths(self) -> list[Path]:
        """Every file or folder that the driver reads. Interpreters and plugins are the nodes'."""
        paths = [path for model in self.models for path in model.local_paths()]
        paths += self.quantization.local_paths()
        if self.search.recommender:
            paths.append(self.search.recommender)
        return list(dict.fromkeys(paths))


def load_campaign(path: str | Path, overrides: Mapping[str, Any] | None = None) -> Campaign:
    """The campaign in a TOML file, or the default one for a model.

    A model is an ONNX file, a name such as `timm:resnet50`, or `FILE.py:FUNCTION`.
    `overrides` has the file's layout and replaces its keys: `{"search": {"trials": 5}}`. What it
    gives under `"models"` is one table, which applies to every model. A dotted key, such as
    `"images.mean"`, replaces one key of an inner table.
    """
    file = Path(path).expanduser()
    if file.is_dir():
        raise InputError(
            f"{file} is a folder. Name a campaign's .toml file or an .onnx model; "
            "to resume, repeat the command that began the campaign."
        )
    tables = tables_for_model(str(path)) or {"name": file.stem, **_read_campaign(file)}
    origin = file if file.exists() else str(path)
    return validate(Campaign, with_overrides(tables, overrides or {}), origin)


def tables_for_model(source: str) -> dict[str, Any] | None:
    """The least campaign for a model that is named from the current folder; None for no model."""
    hub, _, rest = source.partition(":")
    file = Path(source).expanduser().absolute()
    if hub in HUBS and rest:
        folder = Path(rest).expanduser().absolute()
        source = f"hf:{folder}" if hub == "hf" and folder.is_dir() else source
    elif file.suffix.lower() == ".onnx":
        return {"name": file.stem, "models": [{"source": str(file)}]}
    elif not is_reference(source) or file.exists():
        return None
    return {"name": default_name(source), "models": [{"source": source}]}


def with_overrides(tables: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """A campaign's tables, changed as `load_campaign` describes."""
    changed = dict(tables)
    for key, override in overrides.items():
        if override == {}:
            continue
        present = tables.get(key, [] if key == "models" and isinstance(override, Mapping) else {})
        if key == "models" and isinstance(present, list):
            changed[key] = [_updated(model, override) for model in present]
        else:
            changed[key] = _updated(present, override)
    return changed


def _read_campaign(path: Path) -> dict[str, Any]:
    try:
        return read_toml(path)
    except InputError:
        if path.suffix.lower() in ("", ".toml") or not path.exists():
            raise
        raise InputError(
            f"{path} is neither a campaign's .toml file nor an .onnx model. For another kind of "
            "model, give FILE.py:FUNCTION or write a campaign that names it as a `source`. "
            "Weights go in --checkpoint, and an existing engine in --baseline."
        ) from None


def _updated(table: Any, override: Any) -> Any:
    if not isinstance(override, Mapping):
        return override
    if not isinstance(table, Mapping):
        return table  # For validation to refuse.
    changed = dict(table)
    for dotted, value in override.items():
        key, dot, inner = dotted.partition(".")
        present = changed.get(key, {})
        if dot and key in ("evaluation", "calibration") and isinstance(present, str):
            present = {"factory" if is_reference(present) else "path": present}
        changed[key] = {**present, inner: value} if dot and isinstance(present, Mapping) else value
    return changed
