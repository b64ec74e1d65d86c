"""Hashes of functions and objects that exist only in a running script or notebook."""

from __future__ import annotations

import dis
import hashlib
import pickle
import site
import sys
import sysconfig
import weakref
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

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
            return [value.__code__, value.__defaults__, value.__kwdefaults__, _cells(value), used]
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
    return any(Path(file).is_relative_to(folder) for folder in _LIBRARY_FOLDERS)


def _names(code: CodeType) -> Iterator[str]:
    """The globals that the code reads. Its `co_names` holds the names of attributes too."""
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            yield instruction.argval
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names(inner)


def _cells(function: FunctionType) -> list[Any]:
    return [cell.cell_contents for cell in function.__closure__ or ()]


def _of_torch(value: Any) -> list[Any] | None:
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):  # Its pickle holds its address.
        flat = value.detach().cpu().contiguous().reshape(-1).view(torch.uint8)
        return [str(value.dtype), list(value.shape), hashlib.sha256(flat.numpy().data).digest()]
    return None
