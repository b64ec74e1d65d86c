"""Hashes of functions and objects that exist only in a running script or notebook."""

from __future__ import annotations

import dis
import hashlib
import importlib.util
import pickle
import site
import sys
import sysconfig
import weakref
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

from trtfleet.records.user_code import source_hashes

_PROTOCOL = 5
_LIBRARY_FOLDERS = (
    *(sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()),
    str(Path(__file__).parents[1]),
)
# What Python notes on a class or a module. It says where that was defined, not what it does.
_BOOKKEEPING = frozenset(
    f"__{name}__"
    for name in (
        *("dict", "weakref", "doc", "module", "firstlineno", "slotnames", "annotations"),
        *("dataclass_fields", "dataclass_params", "builtins", "spec", "loader", "file", "cached"),
        *("path", "warningregistry"),
    )
) | {"_abc_impl"}


class Fingerprint(pickle.Pickler):
    """A hash of an object, with the user's code and values that it refers to.

    Unlike the object's pickle, it is the same in the next process, and wherever the code stands
    in its file. Installed libraries count by name alone.

    Attributes:
        own_modules: The imported modules that it needs, and that no other machine can import.
    """

    def __init__(self, value: object) -> None:
        digest = hashlib.sha256()
        super().__init__(SimpleNamespace(write=digest.update), _PROTOCOL)
        self.own_modules: set[ModuleType] = set()
        self._seen: dict[object, int] = {}
        self.dump(value)
        self.hash = digest.hexdigest()

    def persistent_id(self, value: Any) -> Any:
        """What stands for `value` in the hash; None where its pickle does."""
        if type(value) is str:  # Pickle would also note which equal strings are one object.
            return bytearray(value.encode(errors="surrogatepass"))
        if isinstance(value, set | frozenset):
            return sorted(value, key=lambda it: Fingerprint(it).hash)
        if isinstance(value, weakref.ref):  # An LSTM has them, to its own weights.
            return []
        if isinstance(value, CodeType):
            return [value.co_code, value.co_consts, value.co_names, value.co_varnames]
        if isinstance(value, staticmethod | classmethod):
            return [value.__func__]
        if isinstance(value, property):
            return [value.fget]
        if hasattr(type(value), "cache_info"):  # From `functools.cache`.
            return [value.__wrapped__]
        if hasattr(type(value), "attrname"):  # From `functools.cached_property`.
            return [value.func]
        if isinstance(value, FunctionType | type | ModuleType):
            return self._definition(value)
        return _of_torch(value)

    def _definition(self, value: Any) -> list[Any]:
        is_module = isinstance(value, ModuleType)
        home = value if is_module else sys.modules.get(value.__module__)
        name = value.__name__ if is_module else value.__qualname__
        # What a library's function returns may hold the user's values.
        is_closure = isinstance(value, FunctionType) and "<locals>" in name
        if home and _is_library(home) and isinstance(value, FunctionType):
            # `functools.wraps` gives the user's wrapper the name of a library's function.
            home = sys.modules.get(value.__globals__.get("__name__", home.__name__), home)
        if home and _is_library(home):
            return [home.__name__, name, _cells(value) if is_closure else None]
        if value in self._seen:
            return [self._seen[value]]
        self._seen[value] = len(self._seen)
        if home and home.__name__ != "__main__":
            self.own_modules.add(home)
        if isinstance(value, FunctionType):
            scope, names = value.__globals__, dict.fromkeys(_names(value.__code__))
            used = {it: scope[it] for it in names if it in scope and it not in _BOOKKEEPING}
            late = [_sources(it) for it in _imports(value.__code__, scope.get("__package__"))]
            defaults = value.__defaults__, value.__kwdefaults__
            return [value.__code__, defaults, _cells(value), vars(value), used, late]
        members = {key: it for key, it in vars(value).items() if key not in _BOOKKEEPING}
        return [name, getattr(value, "__bases__", ()), members]


def _is_library(module: ModuleType) -> bool:
    file = getattr(module, "__file__", None) or next(iter(getattr(module, "__path__", ())), None)
    package = sys.modules.get(module.__name__.partition(".")[0], module)
    if module.__name__ == "__main__":
        return False
    if package is not module:  # A compiled library's inner modules have no file.
        return _is_library(package)
    if file is None:
        return module.__name__ in sys.stdlib_module_names
    return _is_installed(file)


def _is_installed(file: str) -> bool:
    return any(Path(file).is_relative_to(folder) for folder in _LIBRARY_FOLDERS)


def _names(code: CodeType) -> Iterator[str]:
    """The globals that the code reads. Its `co_names` holds the names of attributes too."""
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            yield instruction.argval
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names(inner)


def _imports(code: CodeType, package: str | None) -> Iterator[str]:
    """The modules that the code may import as it runs."""
    steps = [it for it in dis.get_instructions(code) if it.opname != "EXTENDED_ARG"]
    for level, names, step in zip(steps, steps[1:], steps[2:], strict=False):
        if step.opname == "IMPORT_NAME" and (package or not level.argval):
            module = importlib.util.resolve_name("." * level.argval + step.argval, package)
            yield from (module, *(f"{module}.{it}" for it in names.argval or ()))
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _imports(inner, package)


def _sources(module: str) -> dict[str, str]:
    """The hashes of its files, if it is the user's own. It is not imported."""
    with suppress(ValueError):  # It has no spec, as `__main__`.
        if spec := importlib.util.find_spec(module.partition(".")[0]):
            place = next(iter(spec.submodule_search_locations or ()), spec.origin)
            if place and not _is_installed(place):
                return source_hashes(f"{module}:_", Path(place).parent)
    return {}


def _cells(function: FunctionType) -> list[Any]:
    return [cell.cell_contents for cell in function.__closure__ or ()]


def _of_torch(value: Any) -> list[Any] | None:
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):  # Its pickle holds its address.
        flat = value.detach().cpu().contiguous().reshape(-1).view(torch.uint8)
        return [str(value.dtype), list(value.shape), hashlib.sha256(flat.numpy().data).digest()]
    return None
