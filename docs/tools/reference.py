"""Writes docs/reference/ from the descriptions in the code. `make reference` runs it."""

from __future__ import annotations

import argparse
import dataclasses
import importlib
import inspect
import json
import re
import textwrap
import types
import typing
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, SecretStr
from pydantic.fields import FieldInfo

from trtfleet.cli.main import COMMANDS, build_parser
from trtfleet.records.campaign import Campaign
from trtfleet.records.campaign_tables import Runtime
from trtfleet.records.columns import COLUMN_GROUPS
from trtfleet.records.config import PRECISIONS, RECIPE_DIMENSIONS
from trtfleet.records.space import Space
from trtfleet.workloads.training.settings import TrainingSettings

FOLDER = Path(__file__).parents[1] / "reference"
PACKAGES = (
    *("", ".search", ".results", ".report", ".serving", ".recommender", ".quantize"),
    *(".workloads", ".cluster", ".engines", ".actors"),
)
_MARK = "*Generated from the code by `make reference`. Edit the descriptions there.*"
_FILLED_IN_KEYS = ("folder", "classes_file", "context")
_PLAIN_TYPES = {
    bool: "`true`, `false`",
    int: "integer",
    float: "number",
    str: "text",
    SecretStr: "text",
    Path: "path",
}


def pages() -> dict[str, str]:
    """Each page's text, by its file's name."""
    parts = {
        "commands.md": ("Commands", _commands()),
        "campaign.md": ("Campaign keys", _campaign_keys()),
        "training.md": ("Training keys", _training_keys()),
        "columns.md": ("Result columns", _columns()),
        "python.md": ("Python API", _python_api()),
    }
    return {
        name: "\n\n".join([f"# {title}", _MARK, *blocks]) + "\n"
        for name, (title, blocks) in parts.items()
    }


def sentence(description: str | None, of: str) -> str:
    """A description with its capital and its full stop. None may be missing."""
    if not description:
        raise ValueError(f"{of} has no description. Give it one in the code.")
    text = " ".join(description.split())
    if not text.startswith(("trtfleet", "optuna")):
        text = text[0].upper() + text[1:]
    return text if text.endswith((".", "?")) else f"{text}."


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join(f"| {' | '.join(map(_cell, line))} |" for line in lines)


def _cell(text: str) -> str:
    # GitHub and MkDocs disagree on how to escape a bar within code, so it is put in words.
    return re.sub(r" ?\| ?", "` or `" if text.startswith("`") else " or ", text)


def _codes(values: Iterable[Any]) -> str:
    return ", ".join(f"`{value}`" for value in values)


def _commands() -> Iterator[str]:
    yield (
        "`trtfleet COMMAND --help` prints the same. The exit status is 0 when the work is done, 1 "
        "when it ran but the answer is no or it could not go on, and 2 for bad input. It is 130 "
        "after Ctrl-C, and 143 after SIGTERM."
    )
    summaries = ((name, sentence(summary, name)) for name, (_, summary) in COMMANDS.items())
    yield _table(
        ["Command", "Purpose"], ([f"[`{name}`](#trtfleet-{name})", it] for name, it in summaries)
    )
    for name in COMMANDS:
        yield from _command(*_subcommands(build_parser(name))[name], level=2)


def _subcommands(parser: argparse.ArgumentParser) -> dict[str, tuple[Any, str | None]]:
    """Each command under `parser`, with its own parser and its summary."""
    return {
        it.dest: (action.choices[it.dest], it.help)
        for action in parser._actions
        if isinstance(action, argparse._SubParsersAction)
        for it in action._choices_actions
    }


def _command(parser: argparse.ArgumentParser, summary: str | None, level: int) -> Iterator[str]:
    hidden = (argparse._HelpAction, argparse._SubParsersAction)
    actions = [
        it for it in parser._actions if not isinstance(it, hidden) and it.help != argparse.SUPPRESS
    ]
    yield f"{'#' * level} {parser.prog}"
    texts = [parser.description or summary, *filter(None, [parser.epilog])]
    yield " ".join(sentence(text, parser.prog) for text in texts)
    if not _subcommands(parser):
        words = [_spelling(it) for it in actions if it.required or not it.option_strings]
        options = ["[options]"] * (len(words) < len(actions))
        yield f"```text\n{' '.join([parser.prog, *words, *options])}\n```"
    if actions:
        rows = ([f"`{_spelling(it)}`", _flag_meaning(parser, it)] for it in actions)
        yield _table(["Argument", "Meaning"], rows)
    for below in _subcommands(parser).values():
        yield from _command(*below, level=level + 1)


def _spelling(action: argparse.Action) -> str:
    value = str(action.metavar or action.dest.rpartition("_")[2].upper())
    forms: dict[Any, str] = {0: "", "+": f"{value}...", "*": f"[{value}...]", "?": f"[{value}]"}
    return f"{', '.join(action.option_strings)} {forms.get(action.nargs, value)}".strip()


def _flag_meaning(parser: argparse.ArgumentParser, action: argparse.Action) -> str:
    text = sentence(action.help and action.help % vars(action), f"{parser.prog} {action.dest}")
    first, _, rest = text.partition(" ")
    choices = list(map(str, action.choices or ()))
    if first.lower() in choices:
        text = f"{first.lower()} {rest}"
    if all(re.search(rf"\b{it}\b", text, re.I) for it in choices):
        return text
    return f"{text} One of {_codes(choices)}." if choices[1:] else f"`{choices[0]}`: {text}"


def _campaign_keys() -> Iterator[str]:
    yield (
        "[Campaigns](../campaign.md) explains the file. Only `[[models]]` and its `source` are "
        "required, and paths are relative to the file."
    )
    yield from _key_tables(Campaign, "", {})


def _training_keys() -> Iterator[str]:
    yield "[Training](../training.md) explains the file. Paths are relative to it."
    yield from _key_tables(TrainingSettings, "", {})


def _key_tables(table: type[BaseModel], path: str, seen: dict[type, str]) -> Iterator[str]:
    """The keys of `table`, and then a section for each table within it that is not `seen`."""
    left_out = (*_FILLED_IN_KEYS, *(Space.model_fields if table is Runtime else ()))
    fields = {name: it for name, it in table.model_fields.items() if name not in left_out}
    rows, sections = [], []
    for name, field in fields.items():
        meaning = sentence(field.description, f"The key {path}{name}")
        if inner := _inner_table(field.annotation):
            if inner not in seen:
                seen[inner] = _heading(path + name, field.annotation)
                sections.append((inner, name, meaning))
                kind = f"[`{seen[inner]}`]"
            else:
                kind = f"[as `{seen[inner]}`]"
            kind += "(#" + re.sub(r"\W", "", seen[inner]).lower() + ")"
        else:
            kind = _kind(field.annotation)
        if table is Space and name in RECIPE_DIMENSIONS:
            precisions = RECIPE_DIMENSIONS[name].precisions
            meaning += f" For {_codes(precisions)}." * (precisions != PRECISIONS)
        rows.append([f"`{name}`", kind, "" if inner else _default(field), meaning])
    yield _table(["Key", "Type", "Default", "Meaning"], rows)
    for inner, name, meaning in sections:
        yield f"{'###' if path else '##'} `{seen[inner]}`"
        yield meaning
        yield from _key_tables(inner, f"{path}{name}.", seen)


def _inner_table(annotation: Any) -> type[BaseModel] | None:
    if inspect.isclass(annotation) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(_inner_table, typing.get_args(annotation))), None)


def _heading(path: str, annotation: Any) -> str:
    headings: dict[Any, str] = {tuple: f"[[{path}]]", dict: f"[{path}.NAME]"}
    return headings.get(typing.get_origin(annotation), f"[{path}]")


def _kind(annotation: Any) -> str:
    origin, parts = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Annotated:
        return _kind(parts[0])
    if origin is Literal:
        return _codes(parts)
    if origin in (typing.Union, types.UnionType):
        return " or ".join(_kind(it) for it in parts if it is not types.NoneType)
    if origin in (tuple, list):
        is_pair = len(parts) == 2 and parts[1] is not Ellipsis
        return f"{'pair' if is_pair else 'list'} ({_kind(parts[0])})"
    if origin is dict:
        return "table" if parts[1] is Any else f"table ({_kind(parts[1])})"
    return _PLAIN_TYPES[annotation]


def _default(field: FieldInfo) -> str:
    if field.is_required():  # Unless a validator fills it in.
        return "" if "By default" in str(field.description) else "required"
    value = field.get_default(call_default_factory=True)
    return "" if value in (None, "", (), [], {}) else f"`{json.dumps(value)}`"


def _columns() -> Iterator[str]:
    yield "Every trial is one row. Unknown is null, never zero. See [Results](../results.md)."
    for group, columns in COLUMN_GROUPS.items():
        yield f"## {group}"
        rows = ([f"`{it.name}`", it.kind, sentence(it.meaning, it.name)] for it in columns)
        yield _table(["Column", "Type", "Meaning"], rows)


def _python_api() -> Iterator[str]:
    yield "Most programs need only the first section. Every name here is kept between releases."
    first_names: dict[int, str] = {}
    for suffix in PACKAGES:
        package = importlib.import_module(f"trtfleet{suffix}")
        yield f"## {package.__name__}"
        yield _docstring(package, package.__name__).partition("\n\n")[0]
        for name in sorted(package.__all__, key=lambda name: (name[0].isupper(), name)):
            value, path = getattr(package, name), f"{package.__name__}.{name}"
            yield f"### {path}"
            if first_names.setdefault(id(value), path) != path:
                yield f"The same as `{first_names[id(value)]}`."
            elif typing.get_origin(value):
                alias = re.sub(r"(\w+\.)+", "", str(value))
                yield f"The type `{alias}`."
            else:
                yield from _definition(value, name, path)


def _definition(value: Any, name: str, path: str) -> Iterator[str]:
    if inspect.isclass(value) and issubclass(value, BaseModel):
        yield f"{_docstring(value, path)} Its fields are the [campaign keys](campaign.md)."
        return
    has_arguments = inspect.isroutine(value) or dataclasses.is_dataclass(value)
    if has_arguments or issubclass(value, tuple) or _has_own_init(value):
        yield f"```python\n{_signature(name, value)}\n```"
    yield _docstring(value, path)
    members = _members(value).items() if inspect.isclass(value) else ()
    listed = [
        f"- `{key}{_parameter_names(it)}`: {' '.join(it.__doc__.split())}"
        for key, it in members
        if key[0] != "_" and (inspect.isfunction(it) or isinstance(it, property)) and it.__doc__
    ]
    if listed:
        yield "\n".join(listed)


def _members(kind: type) -> dict[str, Any]:
    """With those that it inherits from trtfleet's classes."""
    ours = [it for it in reversed(kind.__mro__) if it.__module__.startswith("trtfleet.")]
    return {name: member for it in ours for name, member in vars(it).items()}


def _has_own_init(kind: type) -> bool:
    return "__init__" in vars(kind) and not getattr(kind, "_is_protocol", False)


def _parameter_names(member: Any) -> str:
    if isinstance(member, property):
        return ""
    return f"({', '.join(list(inspect.signature(member).parameters)[1:])})"


class _Text(str):
    """Shown without quotes in a signature."""

    def __repr__(self) -> str:
        return str(self)


def _shown_type(annotation: Any) -> Any:
    text = getattr(annotation, "__forward_arg__", annotation)
    return _Text(text) if isinstance(text, str) else annotation


def _shown_default(default: Any) -> Any:
    is_plain = default is None or isinstance(default, str | int | float | tuple | type)
    return default if is_plain else _Text("...")


def _signature(name: str, value: Any) -> str:
    signature = inspect.signature(value)
    words: list[str] = []
    for it in signature.parameters.values():
        if it.kind is it.KEYWORD_ONLY and not any(word[0] == "*" for word in words):
            words.append("*")
        shown = it.replace(
            annotation=_shown_type(it.annotation), default=_shown_default(it.default)
        )
        words.append(str(shown))
    returned = signature.return_annotation
    end = "" if inspect.isclass(value) or returned is signature.empty else f" -> {returned}"
    line = f"{name}({', '.join(words)}){end}"
    if len(line) <= 88:
        return line
    return "".join([f"{name}(\n", *(f"    {word},\n" for word in words), f"){end}"])


def _docstring(value: Any, path: str) -> str:
    """As Markdown: the entries of a section such as `Args:` become a list."""
    text = inspect.getdoc(value) or sentence(None, path)
    paragraphs = []
    for paragraph in text.split("\n\n"):
        title, _, body = paragraph.partition("\n")
        if re.fullmatch(r"\w+:", title):
            entries = re.sub(r"\n +", " ", textwrap.dedent(body))
            paragraph = f"{title}\n\n" + re.sub(r"(?m)^([\w*, ]+):", r"- `\1`:", entries)
        paragraphs.append(paragraph)
    return re.sub(r"docs/([\w/-]+\.md)", r"[\1](../\1)", "\n\n".join(paragraphs))


if __name__ == "__main__":
    for file, page in pages().items():
        (FOLDER / file).write_text(page)
