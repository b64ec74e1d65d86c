"""Temporary folders that are cleared away even if their owner was killed."""

from __future__ import annotations

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from trtfleet.records.files import cache_root, draft_prefix, paths_matching


def lock_folder(folder: Path, operation: int) -> int | None:
    """A descriptor that holds `flock` on `folder`; None if the folder is gone or is taken."""
    try:
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    except OSError:
        return None
    try:
        fcntl.flock(descriptor, operation)
        # Whoever held the lock before may have removed the folder.
        if os.path.samestat(os.fstat(descriptor), folder.stat()):
            return descriptor
    except (BlockingIOError, FileNotFoundError):
        pass
    os.close(descriptor)
    return None


def remove_if_unused(folder: Path) -> bool:
    """Remove `folder` unless a process holds a lock on it."""
    descriptor = lock_folder(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
    if descriptor is None:
        return False
    shutil.rmtree(folder, ignore_errors=True)
    os.close(descriptor)
    return True


@contextmanager
def scratch_folder(parent: Path, prefix: str = "trtfleet-") -> Iterator[Path]:
    """A new private folder in `parent`. Those with this prefix whose owners died are removed."""
    parent.mkdir(parents=True, exist_ok=True)
    for earlier in paths_matching(parent, f"{prefix}*"):
        remove_if_unused(earlier)
    descriptor = None
    while descriptor is None:  # Another process may sweep it between these two steps.
        folder = Path(tempfile.mkdtemp(prefix=prefix, dir=parent))
        descriptor = lock_folder(folder, fcntl.LOCK_SH)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        os.close(descriptor)


@contextmanager
def temporary_folder() -> Iterator[Path]:
    """A TMPDIR for a process that may be killed. Its drafts in the cache go with it."""
    with scratch_folder(Path(tempfile.gettempdir()), "trtfleet-tmp-") as folder:
        try:
            yield folder
        finally:
            for draft in paths_matching(cache_root(), f"*/{draft_prefix(folder)}*"):
                shutil.rmtree(draft, ignore_errors=True)
