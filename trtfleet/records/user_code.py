"""The user's own functions, named as `module:function` or `folder/file.py:function`."""

from __future__ import annotations

import ast
import functools
import hashlib
import importlib
import importlib.util
import pickle
import re
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from trtfleet.records.errors import InputError, did_you_mean
from trtfleet.records.files import hash_file

_DOTTED = r"[^\W\d]\w*(?:\.[^\W\d]\w*)*"
_REFERENCE = re.compile(rf"(?:.+\.py|{_DOTTED}):{_DOTTED}")
# A generated module begins with this and a hash, which stands for the rest of its text.
STATED_HASH = "# Written by trtfleet.sweep for the function with the hash "
_import_lock = threading.RLock()
_imported_hashes: dict[Path, str] = {}


def is_reference(text: str) -> bool:
    """Whether `text` has the form `module:function`."""
    return _REFERENCE.fullmatch(text) is not None


def locate(reference: str, base_folder: Path) -> tuple[Path, str, str]:
    """The folder to import from, the module's dotted name and the object's name."""
    if not is_reference(reference):
        raise InputError(f"{reference!r} names no function. Write it as module:function.")
    module, _, name = reference.rpartition(":")
    if module.endswith(".py"):
        file = (base_folder / module).absolute()
        return file.parent, file.stem, name
    return base_folder.absolute(), module, name


def module_files(reference: str, base_folder: Path) -> list[Path]:
    """The module's file and those beside it that it imports. Empty for an installed module."""
    root, module, _ = locate(reference, base_folder)
    return sorted(_local_modules(root, module).values())


def has_file(reference: str, base_folder: Path) -> bool:
    """Whether another process could import it: not so in a script's or a notebook's own code."""
    module = locate(reference, base_folder)[1]
    is_made_up = module in sys.modules and not getattr(sys.modules[module], "__spec__", None)
    return module != "__main__" and (not is_made_up or bool(module_files(reference, base_folder)))


def source_hashes(reference: str, base_folder: Path) -> dict[str, str]:
    """By file, a hash of the module and of each that it imports, less installed libraries.

    So a module on `PYTHONPATH` or in an editable install counts, though it does not travel.
    """
    root, module, _ = locate(reference, base_folder)

    def root_of(package: str) -> Path:
        if (root / package).is_dir() or (root / f"{package}.py").is_file():
            return root
        try:
            spec = importlib.util.find_spec(package)
        except (ImportError, ValueError):
            return root
        if spec is None:
            return root
        place = next(iter(spec.submodule_search_locations or ()), spec.origin)
        other = Path(place).parent if place else root
        is_library = package != module.partition(".")[0] and any(other.glob("*.dist-info"))
        return root if is_library else other

    return {
        f"{name.replace('.', '/')}.py": _source_hash(file)
        for name, file in _imported_modules(module, functools.cache(root_of)).items()
    }


def _source_hash(file: Path) -> str:
    text = file.read_bytes().replace(b"\r\n", b"\n")  # git may change the line ends.
    is_generated = text.startswith(STATED_HASH.encode())
    return hashlib.sha256(text.partition(b"\n")[0] if is_generated else text).hexdigest()


def load_object(reference: str, base_folder: Path) -> Any:
    """Import `module:function`, from `base_folder` if it is there, else from what is installed."""
    root, module_name, name = locate(reference, base_folder)
    with _import_lock:
        local = _local_modules(root, module_name)
        _forget_namesakes(local)
        # Bytecode would litter the user's folder, and change cache folders that never change.
        wrote_none, sys.dont_write_bytecode = sys.dont_write_bytecode, True
        sys.path.insert(0, str(root))
        importlib.invalidate_caches()
        try:
            found: Any = importlib.import_module(module_name)
            for other in local:  # One that a function imports late must still be this folder's.
                _import_if_possible(other)
        except (Exception, SystemExit) as error:
            if isinstance(error, ModuleNotFoundError) and not local:
                raise InputError(
                    f"{reference}: there is no module {error.name!r} in {root} or installed. "
                    "Put its file there, or correct the name."
                ) from None
            raise InputError(f"{reference} cannot be imported: {describe_fault(error)}") from None
        finally:
            sys.path.remove(str(root))
            sys.dont_write_bytecode = wrote_none
    for part in name.split("."):
        if not hasattr(found, part):
            hint = did_you_mean(part, dir(found)) or " Correct the name."
            raise InputError(f"{reference}: {module_name} defines no {part!r}.{hint}")
        found = getattr(found, part)
    return found


def unpickled_metric(pickled: bytes) -> Callable[[Any, Any], Any]:
    """A function from `trtfleet.sweep`, whose author need not know the name of a lone output."""
    function = pickle.loads(pickled)

    def metric(outputs: Any, labels: Any) -> Any:
        if isinstance(outputs, dict) and len(outputs) == 1:
            try:
                return function(*outputs.values(), labels)
            except (AttributeError, IndexError) as error:
                # It may be written for a campaign, and take the outputs by name.
                if not re.search("attribute '(values|items|keys|get)'|^only integers", str(error)):
                    raise
        return function(outputs, labels)

    return metric


def describe_fault(error: BaseException) -> str:
    """An exception from the user's code in one line, with the last place that is theirs."""
    ours = str(Path(__file__).parent.parent)
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith(("<", ours, sys.prefix, sys.base_prefix))
    ]
    place = f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:600]}{place}"


def _import_if_possible(module: str) -> None:
    try:
        importlib.import_module(module)
    except (Exception, SystemExit):
        return  # The user's code may never reach that import; if it does, it fails there.


def _forget_namesakes(local: dict[str, Path]) -> None:
    """Drop modules of these names that came from another folder, or from older text."""
    hashes = {file: hash_file(file) for file in local.values()}
    stale = any(
        getattr(sys.modules[name], "__file__", None) != str(file)
        or _imported_hashes.get(file, hashes[file]) != hashes[file]
        for name, file in local.items()
        if name in sys.modules
    )
    if stale:
        packages = {name.partition(".")[0] for name in local}
        for name in [name for name in sys.modules if name.partition(".")[0] in packages]:
            del sys.modules[name]
    _imported_hashes.update(hashes)


def _local_modules(root: Path, module: str) -> dict[str, Path]:
    return _imported_modules(module, lambda package: root)


def _imported_modules(module: str, root_of: Callable[[str], Path]) -> dict[str, Path]:
    found: dict[str, Path] = {}
    waiting = [module]
    while waiting:
        parts = waiting.pop().split(".")
        if parts[0] in sys.stdlib_module_names or parts[0] == "trtfleet":
            continue
        root = root_of(parts[0])
        for count in range(1, len(parts) + 1):
            name, stem = ".".join(parts[:count]), root.joinpath(*parts[:count])
            for file in (stem / "__init__.py", stem.with_name(f"{stem.name}.py")):
                if name not in found and file.is_file():
                    found[name] = file
                    waiting.extend(_imports(file, file.parent.relative_to(root).parts))
    return found


def _imports(file: Path, package: tuple[str, ...]) -> Iterator[str]:
    try:
        tree = ast.parse(file.read_bytes())
    except (SyntaxError, ValueError):
        return  # Importing it reports the fault.
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            start = package[: len(package) - node.level + 1] if node.level else ()
            for alias in node.names:
                yield ".".join(filter(None, [*start, node.module, alias.name]))
