"""Content hashes, atomic writes and the cache folder."""

from __future__ import annotations

import errno
import fcntl
import glob
import hashlib
import json
import os
import shutil
import tempfile
import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EIO)


def cache_root() -> Path:
    """Where this machine keeps what can be made again: `TRTFLEET_CACHE`, else the user's cache."""
    if chosen := os.environ.get("TRTFLEET_CACHE"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "trtfleet"


def paths_matching(folder: Path, pattern: str) -> list[Path]:
    """For folders that may be deleted meanwhile, where Python 3.11's `Path.glob` would raise."""
    return [folder / name for name in glob.glob(pattern, root_dir=folder, include_hidden=True)]


def hash_json(value: object) -> str:
    """SHA-256 of a JSON value, whatever the order of its keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def hash_file(path: Path) -> str:
    """SHA-256 of a file, as `sha256sum` prints it."""
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            digest.update(chunk)
    return digest.hexdigest()


def hash_folder(folder: Path) -> str:
    """SHA-256 over the relative names and contents of every file below `folder`."""
    files = (path for path in folder.rglob("*") if path.is_file())
    return hash_json({path.relative_to(folder).as_posix(): hash_file(path) for path in files})


def folder_bytes(folder: Path) -> int:
    """The size of every file below `folder`."""
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def write_atomically(path: Path, content: bytes) -> None:
    """Make `path` durably hold `content`; a reader or a crash sees the old file or the new."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # The leading dot hides the draft from Parquet readers.
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}")
    try:
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    directory = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(directory)
    finally:
        os.close(directory)


def file_stamps(folder: Path) -> dict[str, list[int]]:
    """The size and time of each file below `folder`, which show damage without reading it."""
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): _stamp(path) for path in files}


def _stamp(file: Path) -> list[int]:
    status = file.stat()
    return [status.st_size, status.st_mtime_ns]


def has_stamps(folder: Path, stamps: dict[str, list[int]]) -> bool:
    """Whether those files are as they were. Others, such as bytecode, may have joined them."""
    try:
        return folder.is_dir() and all(_stamp(folder / name) == it for name, it in stamps.items())
    except OSError:
        return False


def is_damaged(folder: Path) -> bool:
    """Whether a folder that `cached_folder` gave has lost or changed a file; False for others."""
    if folder.parent.parent != cache_root():
        return False
    try:
        stamps = dict(json.loads(stamps_file(folder).read_bytes())["files"])
    except (OSError, ValueError, TypeError, KeyError):
        return True
    return not has_stamps(folder, stamps)


def cached_folder(kind: str, key: object, fill: Callable[[Path], None]) -> Path:
    """The cache's folder for the JSON value `key`, made by `fill` on first use or after damage.

    The folder appears whole or not at all, and never changes afterwards.
    """
    return named_cached_folder(kind, hash_json(key)[:32], fill)


def named_cached_folder(kind: str, name: str, fill: Callable[[Path], None]) -> Path:
    """As `cached_folder`, for one that another machine has named."""
    folder = cache_root() / kind / name
    # The time of its last use keeps it from eviction; see `cache_limit`.
    with suppress(OSError), stamps_file(folder).open() as file:
        fcntl.flock(file, fcntl.LOCK_SH)
        os.utime(file.fileno())
    if not is_damaged(folder):
        return folder
    getattr(threading.current_thread(), "on_cache_miss", lambda: None)()
    for parent in (folder.parent, stamps_file(folder).parent):
        parent.mkdir(parents=True, exist_ok=True)
    draft = Path(tempfile.mkdtemp(prefix=draft_prefix(tempfile.gettempdir()), dir=folder.parent))
    try:
        fill(draft)
        with stamps_file(folder).open("a") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            if is_damaged(folder):  # Otherwise another process made the same folder first.
                file.truncate(0)
                if folder.is_dir():
                    shutil.rmtree(folder)
                folder.unlink(missing_ok=True)
                json.dump({"files": file_stamps(draft.rename(folder))}, file)
    except OSError as error:
        if error.errno in DISK_ERRORS and not error.filename:  # A failed write does not say where.
            error.filename = str(draft)
        raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return folder


@contextmanager
def on_cache_miss(callback: Callable[[], None]) -> Iterator[None]:
    """Within the block, call it before this thread fills a `cached_folder`."""
    # Not a ContextVar, which could not be pickled when Ray sends this module by value.
    attributes = vars(threading.current_thread())
    attributes["on_cache_miss"] = callback
    try:
        yield
    finally:
        attributes.pop("on_cache_miss", None)


def draft_prefix(temporary_folder: str | Path) -> str:
    """Drafts are named after their process's temporary folder, to be found if it is killed."""
    return f".draft-{Path(temporary_folder).name}-"


def stamps_file(folder: Path) -> Path:
    """Outside the folder, whose files are hashed, stored and exported."""
    return cache_root() / "stamps" / f"{folder.parent.name}-{folder.name}.json"
