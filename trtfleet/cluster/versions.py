"""What a machine must have installed, and how its versions differ from that."""

from __future__ import annotations

import importlib.metadata
import platform
import re
from collections.abc import Iterable, Mapping

# The oldest releases that work. They repeat the project's metadata, which is absent where
# trtfleet runs from a checkout or was shipped; a test keeps the two equal.
ACTOR_NEEDS = {"numpy": "2", "psutil": "5.9", "pydantic": "2.9", "ray": "2.61"}
DRIVER_NEEDS = {
    **ACTOR_NEEDS,
    "python": "3.11",
    "onnx": "1.18",
    "onnxruntime": "1.22",
    "optuna": "5",
    "pandas": "2.2",
    "pyarrow": "18",
    "rich": "13",
    "scipy": "1.13",
}
# The first releases that may not work: `ray_compat` and `study_tables` use private names.
TOO_NEW = {"ray": "2.62", "optuna": "6"}
# Another release of one of these may write other bytes for the same rewrite.
DECIDE_GRAPHS = ("ml_dtypes", "numpy", "onnx", "onnxruntime", "protobuf", "pydantic")


def installed_versions(names: Iterable[str]) -> dict[str, str]:
    """The versions of Python and of those of `names` that are installed."""
    versions = {"python": platform.python_version()}
    for name in names:
        for distribution in (name, f"{name}-gpu"):  # As ONNX Runtime comes.
            try:
                versions.setdefault(name, importlib.metadata.version(distribution))
            except importlib.metadata.PackageNotFoundError:
                continue
            break
    return versions


def release(version: str) -> tuple[int, ...]:
    """A version's major and minor numbers."""
    return (*map(int, re.findall(r"\d+", version)), 0, 0)[:2]


def why_too_old(machine: str, installed: Mapping[str, str], needs: Mapping[str, str]) -> str | None:
    """A message with what `machine` lacks, or None."""
    lacks = [
        f"{name} {oldest} or later (it has {installed.get(name, 'none')})"
        for name, oldest in needs.items()
        if name not in installed or release(installed[name]) < release(oldest)
    ]
    if not lacks:
        return None
    return (
        f"Version mismatch: {machine} needs {', '.join(lacks)}. "
        "Install trtfleet's dependencies in the Python that runs Ray there."
    )


def why_too_new(machine: str, installed: Mapping[str, str]) -> str | None:
    """A message with what `machine` has in a later release than trtfleet supports, or None."""
    for name, bound in TOO_NEW.items():
        if release(installed.get(name, "")) >= release(bound):
            return (
                f"Version mismatch: {machine} needs {name} before {bound} (it has "
                f"{installed[name]}). Install '{name}<{bound}' there, or upgrade trtfleet."
            )
    return None


def why_unfit(machine: str, installed: Mapping[str, str], needs: Mapping[str, str]) -> str | None:
    return why_too_old(machine, installed, needs) or why_too_new(machine, installed)
