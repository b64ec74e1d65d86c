"""A campaign's `[[runtimes]]`, `[search]`, `[hardware]` and `[storage]` tables."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import Field, SecretStr, ValidationInfo, field_validator, model_validator

from trtfleet.records.capabilities import BACKENDS, capabilities
from trtfleet.records.runtimes import RuntimeSpec
from trtfleet.records.settings import LocalPath, Settings, as_list, base_folder
from trtfleet.records.space import Size, Space
from trtfleet.records.targets import DEFAULT_OBJECTIVES, ObjectiveName

Sampler = Literal["tpe", "grid", "random", "nsga2", "gp"]
_DEFAULT_TRIALS = 40
Name = Annotated[str, Field(min_length=1, max_length=200)]


class Runtime(Space):
    """One `[[runtimes]]` entry. A key of `[space]` given here replaces it for this runtime."""

    name: Name = Field(description="The runtime's name in the rows. By default the backend's.")
    backend: str = Field(
        description="`tensorrt`, `tensorrt-rtx`, `onnxruntime`, or `torch` for a PyTorch baseline."
    )
    python: Name | None = Field(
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
        "Unless it is set, only those that tie with the first join it.",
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

    devices: tuple[Name, ...] = Field(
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
