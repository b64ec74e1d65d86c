"""The campaign file. The manual's reference and `trtfleet schema` quote its descriptions."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, SecretStr, ValidationInfo, field_validator, model_validator

from trtfleet.records.capabilities import BACKENDS, capabilities
from trtfleet.records.errors import InputError, did_you_mean
from trtfleet.records.model_spec import HUBS, ModelSpec, default_name
from trtfleet.records.quantization import QuantizationSettings
from trtfleet.records.runtimes import RuntimeSpec
from trtfleet.records.serving import DEFAULT_BATCH_SIZES, ServingSettings
from trtfleet.records.settings import LocalPath, Settings, as_list, base_folder, read_toml, validate
from trtfleet.records.space import Size, Space
from trtfleet.records.targets import DEFAULT_OBJECTIVES, ObjectiveName, Targets
from trtfleet.records.tolerances import Tolerances
from trtfleet.records.trial import MeasurementSettings
from trtfleet.records.user_code import is_reference

Sampler = Literal["tpe", "grid", "random", "nsga2", "gp"]
_DEFAULT_TRIALS = 40
_SERVING_DEFAULTS: dict[str, Any] = {
    "batch_size": DEFAULT_BATCH_SIZES,
    "objectives": ("capacity", "accuracy", "energy"),
    "rank_by": "capacity",
}
_Name = Annotated[str, Field(min_length=1, max_length=200)]


def _refuse_repeats(names: Iterable[str], what: str) -> None:
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"two {what} are named {repeated[0]!r}. Give each its own `name`.")


class Runtime(Space):
    """One `[[runtimes]]` entry. A key of `[space]` given here replaces it for this runtime."""

    name: _Name = Field(description="The runtime's name in the rows. By default the backend's.")
    backend: str = Field(
        description="`tensorrt`, `tensorrt-rtx`, `onnxruntime`, or `torch` for a PyTorch baseline."
    )
    python: _Name | None = Field(
        default=None,
        description="The interpreter that runs it: a path on the nodes, or a name on their PATH. "
        "It needs Python 3.10 or later, numpy, nvidia-ml-py and cuda-bindings. By "
        "default trtfleet's own.",
    )
    cuda_binding: Literal["pycuda", "cuda-bindings"] | None = Field(
        default=None,
        description="The library for buffers and events. By default pycuda if it is installed. "
        "CUDA graphs always need cuda-bindings.",
    )
    plugins: tuple[str, ...] = Field(
        default=(), description="TensorRT plugin libraries, as paths on the nodes."
    )
    models: tuple[str, ...] = Field(
        default=(),
        description="The models that this runtime gets; by default all. `torch` gets only those "
        "that have a PyTorch module.",
    )

    @model_validator(mode="before")
    @classmethod
    def _name_after_backend(cls, table: Any) -> Any:
        if isinstance(table, Mapping) and "name" not in table:
            return {**table, "name": str(table.get("backend", "runtime"))}
        return table

    @field_validator("plugins", "models", mode="before")
    @classmethod
    def _list_one_name(cls, value: Any) -> Any:
        return as_list(value)

    @field_validator("backend")
    @classmethod
    def _known_backend(cls, backend: str) -> str:
        if backend not in BACKENDS:
            raise ValueError(f"{backend!r} is unknown. Use one of: {', '.join(BACKENDS)}.")
        return backend

    @field_validator("python")
    @classmethod
    def _anchor_python(cls, python: str | None, info: ValidationInfo) -> str | None:
        return python and _path_on_nodes(python, info)

    @field_validator("plugins")
    @classmethod
    def _anchor_plugins(cls, plugins: tuple[str, ...], info: ValidationInfo) -> tuple[str, ...]:
        return tuple(_path_on_nodes(plugin, info) for plugin in plugins)

    @model_validator(mode="after")
    def _plugins_need_tensorrt(self) -> Runtime:
        if self.plugins and not capabilities(self.backend).loads_plugins:
            raise ValueError(f"{self.backend} loads no TensorRT plugins. Remove `plugins`.")
        return self

    def spec(self) -> RuntimeSpec:
        """What a worker needs to start this runtime."""
        return RuntimeSpec(self.name, self.backend, self.python, self.cuda_binding, self.plugins)


def _path_on_nodes(path: str, info: ValidationInfo) -> str:
    # A bare name is for the node to look up, and "~" is the node's home, not the driver's.
    if "/" not in path or path.startswith("~"):
        return path
    return str(base_folder(info) / path)


class SearchSettings(Settings):
    """The `[search]` table. Budgets are per device type."""

    sampler: Sampler = Field(
        default="tpe",
        description="How Optuna proposes configurations. `grid` covers every model, runtime and "
        "recipe once before it repeats one at another batch size.",
    )
    trials: Size | None = Field(
        default=None,
        description="The most trials for each device type. By default 40, or no limit with "
        "`minutes` or the grid. A smaller space ends sooner.",
    )
    minutes: float | None = Field(
        default=None,
        gt=0,
        strict=True,
        description="A time limit, counted over every run of the campaign. A trial that has begun "
        "is finished.",
    )
    objectives: tuple[ObjectiveName, ...] = Field(
        default=DEFAULT_OBJECTIVES,
        min_length=1,
        description="What the Pareto front trades off. Under `[serving]` the default is capacity, "
        "accuracy and energy.",
    )
    seed: int = Field(
        default=0,
        ge=0,
        lt=2**31,
        description="The sampler's seed. On GPUs, the order in which results arrive steers it too.",
    )
    anchors: int = Field(
        default=2,
        ge=0,
        strict=True,
        description="How many plain configurations are measured first, and on every card, to find "
        "a slow card.",
    )
    confirm: int = Field(
        default=3,
        ge=0,
        description="How many leaders are measured again before a winner is named; 0 for none. "
        "Unless it is set, those that are clearly behind the first are left out.",
    )
    recommender: LocalPath | None = Field(
        default=None,
        description="The folder of a trained recommender, which chooses the first trials. By "
        "default the one that ships with trtfleet.",
    )
    recommended_trials: int = Field(
        default=20,
        ge=0,
        strict=True,
        description="How many trials the recommender chooses before the sampler takes over; 0 for "
        "none.",
    )
    placement_minutes: float | None = Field(
        default=None,
        ge=0,
        strict=True,
        description="Each model's time for finding which regions to leave in float; 0 turns that "
        "off. By default 5 on a GPU with an accuracy target, and otherwise 0.",
    )

    @field_validator("objectives", mode="before")
    @classmethod
    def _list_one_objective(cls, value: Any) -> Any:
        return as_list(value)

    @field_validator("objectives")
    @classmethod
    def _drop_repeats(cls, names: tuple[ObjectiveName, ...]) -> tuple[ObjectiveName, ...]:
        return tuple(dict.fromkeys(names))

    @model_validator(mode="before")
    @classmethod
    def _true_is_the_default(cls, table: Any) -> Any:
        """It gives no count, so it must not count as set."""
        if isinstance(table, dict) and table.get("confirm") is True:
            return {key: it for key, it in table.items() if key != "confirm"}
        return table

    def trial_budget(self) -> int | None:
        """The most trials for one device type; None where only time or the space ends it."""
        if self.trials is None and self.minutes is None and self.sampler != "grid":
            return _DEFAULT_TRIALS
        return self.trials


class HardwareSettings(Settings):
    """The `[hardware]` table."""

    devices: tuple[_Name, ...] = Field(
        default=(),
        description='The device types to use, such as `["T4", "A100"]`. An absent one is an '
        "error. By default every GPU, or the CPU if there is none.",
    )
    wait_s: float = Field(
        default=0.0,
        ge=0,
        description="How long Ray's autoscaler may take to bring a type that is absent.",
    )
    rejoin_s: float = Field(
        default=300.0, ge=0, description="How long to wait for a type that has lost its last card."
    )
    max_failures: int = Field(
        default=3,
        ge=1,
        description="After this many faults in a row, a card runs a configuration that is known "
        "to work, and is set aside if that fails too.",
    )
    slow_card_ratio: float = Field(
        default=1.1,
        gt=1,
        description="A card whose latency is this many times its peers' on every anchor gets a "
        "warning, and confirms no winner.",
    )
    prepare_on_gpu: bool | None = Field(
        default=None,
        description="Compute the FP32 reference, calibration statistics and sensitivity on a GPU, "
        "checked against the CPU. By default only where the CPU would take over a few seconds.",
    )

    @field_validator("devices", mode="before")
    @classmethod
    def _list_one_device(cls, value: Any) -> Any:
        return as_list(value)


class StorageSettings(Settings):
    """The `[storage]` table. What it does not name lives in the campaign's folder."""

    results: str | None = Field(
        default=None,
        description="`s3://bucket/prefix` for the rows, layers and engines. The bucket must "
        "exist. By default the campaign's folder.",
    )
    studies: SecretStr | None = Field(
        default=None,
        description="`postgresql://user@host:5432/database` for Optuna's studies; it needs the "
        "`postgres` extra. Give the password in PGPASSWORD or ~/.pgpass, since one in "
        "the URL is never saved for `dashboard`. By default `studies.db` in the "
        "campaign's folder.",
    )
    keep_engines: Literal["front", "all", "none"] = Field(
        default="front",
        description="Which engines are kept for `export`. `front` keeps the winners and those on "
        "a Pareto front.",
    )

    @field_validator("results", mode="before")
    @classmethod
    def _check_results(cls, url: Any) -> Any:
        # No message here repeats the value, which may hold a key.
        if url is None:
            return None
        if not isinstance(url, str) or not re.match(r"s3://[^/]", url):
            raise ValueError("write it as s3://bucket/prefix. For a folder, use --out.")
        if "@" in url:
            raise ValueError(
                "take the keys out of the URL, and set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
            )
        return url

    @field_validator("studies", mode="before")
    @classmethod
    def _check_studies(cls, url: Any) -> Any:
        text = url.get_secret_value() if isinstance(url, SecretStr) else url
        if url is None or re.match(r"postgres(ql)?(\+\w+)?://", str(text)):
            return url
        raise ValueError(
            "write it as postgresql://user@host:5432/database, or leave it out for SQLite."
        )


class Campaign(Settings):
    """What to build and measure, on what hardware, and what counts as best."""

    name: _Name = Field(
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
