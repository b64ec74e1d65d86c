"""Describes what a program can rely on. At a release, its output becomes released_api.json."""

import dataclasses
import importlib
import inspect
import json
import typing

from pydantic import BaseModel

PACKAGES = ["", ".actors", ".cluster", ".engines", ".quantize", ".recommender", ".report"]
PACKAGES += [".results", ".results.importing", ".search", ".workloads"]
DOCUMENTED = [
    "trtfleet.records.model_spec:ModelSpec",
    "trtfleet.records.quantization:QuantizationSettings",
    "trtfleet.records.runtimes:GraphTarget",
]


def parameters(function):
    """Positional names in order, then `*` and the keywords. An `=` marks an optional one."""
    words = []
    for it in inspect.signature(function).parameters.values():
        stars = {it.VAR_POSITIONAL: "*", it.VAR_KEYWORD: "**"}.get(it.kind, "")
        if it.kind is it.KEYWORD_ONLY and not any(word.startswith("*") for word in words):
            words.append("*")
        words.append(stars + it.name + "=" * (it.default is not it.empty))
    return " ".join(words)


def keys(annotation, prefix):
    """Every key of a settings table, with its default where that is plain."""
    if not (isinstance(annotation, type) and issubclass(annotation, BaseModel)):
        return {k: v for it in typing.get_args(annotation) for k, v in keys(it, prefix).items()}
    found = {}
    for name, field in annotation.model_fields.items():
        is_plain = isinstance(field.default, str | int | float | list | tuple)
        found[prefix + name] = json.dumps(field.default) if is_plain else ""
        found |= keys(field.annotation, f"{prefix}{name}.")
    return found


def calls(path, value):
    if isinstance(value, type) and issubclass(value, BaseException | BaseModel):
        return {path: ""}
    found = {path: parameters(value) if inspect.isroutine(value) or inspect.isclass(value) else ""}
    if path.endswith(":Slot"):  # Only a `Fleet` has what it takes to make one.
        found[path] = ""
    ours = [it for it in getattr(value, "__mro__", ()) if it.__module__.startswith("trtfleet.")]
    for name, member in (item for it in reversed(ours) for item in vars(it).items()):
        if not name.startswith("_") and not dataclasses.is_dataclass(member):
            found[f"{path}.{name}"] = parameters(member) if inspect.isfunction(member) else ""
    return found


def describe():
    packages = [importlib.import_module(f"trtfleet{name}") for name in PACKAGES]
    paths = [f"{it.__name__}:{name}" for it in packages for name in it.__all__] + DOCUMENTED
    found = {}
    for path in paths:
        module, name = path.split(":")
        found |= calls(path, getattr(importlib.import_module(module), name))
    campaign = importlib.import_module("trtfleet.search").Campaign
    return {"calls": found, "campaign_keys": keys(campaign, "")}


if __name__ == "__main__":
    print(json.dumps(describe(), indent=1, sort_keys=True))
