"""Reading TOML into validated settings, with errors that name the file, the key and the remedy."""

from __future__ import annotations

import re
import tomllib
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationError, ValidationInfo

from trtfleet.records.errors import InputError, did_you_mean
from trtfleet.records.text_files import read_text

MAX_TOML_MIB = 16
MAX_TOML_DEPTH = 100
FILLED_IN_KEYS = ("folder", "classes_file", "context")  # Fields that users do not write.
# tomllib's time grows with the square of a dotted key's length, so this is looked for first.
_DEEP_KEY = re.compile(rf"""(?:\.[ \t]*+[\w"'-]++[ \t]*+){{{MAX_TOML_DEPTH}}}""")


class Settings(BaseModel):
    """A table of a settings file. Unknown keys are errors."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


SettingsT = TypeVar("SettingsT", bound=BaseModel)


def as_list(value: Any) -> Any:
    """For keys where one value needs no brackets."""
    return value if isinstance(value, list | tuple) else [value]


def base_folder(info: ValidationInfo) -> Path:
    """The folder that relative paths start from: the settings file's, else the current one."""
    return Path((info.context or {}).get("base_folder", Path.cwd()))


LocalPath = Annotated[
    Path, AfterValidator(lambda path, info: base_folder(info) / path.expanduser())
]
"""A path that a file gives relative to itself; absolute once validated."""


def read_toml(path: Path) -> dict[str, Any]:
    """The tables of a TOML file."""
    text = read_text(path, MAX_TOML_MIB)
    too_deep = InputError(f"{path} is over the limit of {MAX_TOML_DEPTH} levels. Flatten it.")
    if _DEEP_KEY.search(text):
        raise too_deep
    try:
        tables = tomllib.loads(text)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        remedy = _toml_remedy(text, str(error))
        raise InputError(f"{path} is not valid TOML: {error}. {remedy}") from None
    if _depth(tables) > MAX_TOML_DEPTH:
        raise too_deep
    return tables


def _toml_remedy(text: str, error: str) -> str:
    number = re.search(r"at line (\d+)", error)
    line = text.split("\n")[int(number[1]) - 1 if number else -1]
    if "\\" in line:
        return "Put a path with backslashes in single quotes."
    if re.search("[\u2018\u2019\u201c\u201d]", line):
        return "Use straight quotes in place of the curly ones."
    if "\u00a0" in line:
        return "Use plain spaces in place of the non-breaking ones."
    if re.search(r"\b(True|False|TRUE|FALSE)\b", line):
        return "Write true and false in lower case."
    return "Correct it there."


def _depth(tables: dict[str, Any]) -> int:
    depth, level = 0, list[Any]([tables])
    while level:
        parts = (each.values() if isinstance(each, dict) else each for each in level)
        level = [inner for part in parts for inner in part if isinstance(inner, dict | list)]
        depth += 1
    return depth


def validate(
    kind: type[SettingsT], tables: Mapping[str, Any], origin: Path | str, folder: Path | None = None
) -> SettingsT:
    """`tables` as `kind`. `origin` is the file that they came from, or words for messages.

    Relative paths start from that file's folder, else from `folder`, else from the current one.
    """
    folder = origin.absolute().parent if isinstance(origin, Path) else folder
    context = folder and {"base_folder": folder}
    try:
        return kind.model_validate(tables, context=context)
    except ValidationError as error:
        # pydantic also calls a list too short when its only item is wrong.
        real = (each for each in error.errors() if not _follows_from_an_item(each))
        problems = (f"{origin}: {_describe(kind, problem)}" for problem in real)
        raise InputError("\n".join(problems)) from None


def _follows_from_an_item(problem: Mapping[str, Any]) -> bool:
    is_short = problem["type"] == "too_short"
    return is_short and len(problem["input"]) >= int(problem["ctx"]["min_length"])


def _describe(kind: type[BaseModel], problem: Mapping[str, Any]) -> str:
    place = problem["loc"]
    key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in place)[1:]
    if problem["type"] == "extra_forbidden":
        known = _keys_at(kind, place[:-1])
        known = [name for name in known if name not in FILLED_IN_KEYS]
        listing = f" The keys here are: {', '.join(known)}."
        remedy = did_you_mean(place[-1].lower(), known) or listing
        return f"unknown key {key}.{remedy}"
    if problem["type"] == "missing":
        return f"{key} is missing. Add it."
    if problem["type"] == "too_short" and not problem["input"]:
        return f"{key} is empty. List at least one."
    if problem["type"] == "value_error":
        return f"{key}: {problem['ctx']['error']}".removeprefix(": ")
    return f"{key} is {repr(problem['input'])[:200]}. {problem['msg']}."


def _keys_at(annotation: Any, place: tuple[str | int, ...]) -> list[str]:
    if not (isinstance(annotation, type) and issubclass(annotation, BaseModel)):
        return [key for inner in typing.get_args(annotation) for key in _keys_at(inner, place)]
    fields = annotation.model_fields
    for index, part in enumerate(place):
        if isinstance(part, str) and part in fields:
            return _keys_at(fields[part].annotation, place[index + 1 :])
    return list(fields)
