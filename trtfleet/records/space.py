"""The `[space]` table, made from the dimensions that `records.config` declares."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field, create_model, field_validator

from trtfleet.records.config import RECIPE_DIMENSIONS, RUNTIME_OPTIONS, Dimension
from trtfleet.records.settings import Settings, as_list
from trtfleet.records.workload import BATCH

Size = Annotated[int, Field(gt=0, lt=2**31, strict=True)]
_Sizes = Annotated[tuple[Size, ...], Field(min_length=1)]


def _choices(dimension: Dimension, container: Any) -> Any:
    choice: Any = Annotated[dimension.kind, Field(**dimension.bounds)]
    default, least = container(dimension.default), min(len(dimension.default), 1)
    return (
        container[choice] if container is list else container[choice, ...],
        Field(default, min_length=least, description=dimension.help),
    )


if TYPE_CHECKING:
    RecipeSpace = Settings
    _OptionSpace = Settings
else:
    RecipeSpace = create_model(
        "RecipeSpace",
        __base__=Settings,
        __module__=__name__,
        **{name: _choices(it, list) for name, it in RECIPE_DIMENSIONS.items()},
    )
    _OptionSpace = create_model(
        "_OptionSpace",
        __base__=RecipeSpace,
        __module__=__name__,
        **{name: _choices(it, tuple) for name, it in RUNTIME_OPTIONS.items()},
    )


class Space(_OptionSpace):
    """The choices for each dimension. One choice needs no brackets."""

    batch_size: _Sizes = Field(
        default=(1, 8, 32),
        description="Samples in one run. A model whose batch cannot change runs at its own. Under "
        "`[serving]` the default is 1, 2, 4, 8, 16 and 32.",
    )
    dims: dict[str, _Sizes] = Field(
        default_factory=dict,
        description="Other dynamic dimensions to sweep, by name: `{ sequence = [64, 128] }`.",
    )

    @field_validator(*RECIPE_DIMENSIONS, *RUNTIME_OPTIONS, "batch_size", mode="before")
    @classmethod
    def _list_one_choice(cls, value: Any) -> Any:
        return as_list(value)

    @field_validator("dims", mode="before")
    @classmethod
    def _list_one_size(cls, value: Any) -> Any:
        if not isinstance(value, Mapping):
            raise ValueError("write it as a table, such as dims = { sequence = [64, 128] }.")
        if BATCH in value:
            raise ValueError("the batch is not one of these. Use `batch_size`.")
        return {name: as_list(sizes) for name, sizes in value.items()}
