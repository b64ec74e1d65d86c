"""A node's cache of the folders that trials read: checked by hash, and bounded in size."""

from __future__ import annotations

import fcntl
import functools
import os
import shutil
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trtfleet.cluster.scratch import lock_folder, remove_if_unused
from trtfleet.records.cache_limit import limit_bytes
from trtfleet.records.errors import TrtfleetError
from trtfleet.records.files import (
    file_stamps,
    folder_bytes,
    has_stamps,
    hash_file,
    hash_json,
    paths_matching,
)

# Small enough for the smallest object store that Ray starts, with several in flight.
PIECE_BYTES = 8 << 20
_PIECES_IN_FLIGHT = 2


class DamagedInTransit(TrtfleetError):
    """What arrived is not what was sent."""


def cache_limit_bytes() -> int:
    """How much this machine keeps of what was sent to it."""
    return limit_bytes("TRTFLEET_NODE_CACHE_GIB")


@functools.lru_cache(maxsize=65536)
def _hash_of_unchanged(path: Path, *_stamp: int) -> str:
    return hash_file(path)


@dataclass(frozen=True)
class Manifest:
    """Each file of a folder: its relative name, its size and its SHA-256."""

    files: tuple[tuple[str, int, str], ...]

    @classmethod
    def of(cls, folder: Path) -> Manifest:
        """Files are read again only if they were touched since this process last read them."""
        files = []
        for path in sorted(path for path in folder.rglob("*") if path.is_file()):
            status = path.stat()
            digest = _hash_of_unchanged(path, status.st_ino, status.st_size, status.st_ctime_ns)
            files.append((path.relative_to(folder).as_posix(), status.st_size, digest))
        return cls(tuple(files))

    @property
    def key(self) -> str:
        return hash_json(self.files)[:32]

    @property
    def size_bytes(self) -> int:
        return sum(size for _, size, _ in self.files)

    def pieces(self) -> Iterator[tuple[str, int]]:
        """The name and offset of each piece. An empty file has one."""
        for name, size, _ in self.files:
            for offset in range(0, size or 1, PIECE_BYTES):
                yield name, offset


def read_piece(folder: Path, name: str, offset: int) -> bytes:
    with (folder / name).open("rb") as file:
        file.seek(offset)
        return file.read(PIECE_BYTES)


def write_piece(folder: Path, name: str, offset: int, content: bytes) -> None:
    """Pieces may arrive in any order."""
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o644), "wb") as file:
        file.seek(offset)
        file.write(content)


def send_folder(
    begin: Callable[..., Any],
    finish: Callable[[Any], Any],
    folder: Path,
    on_missing: Callable[[], None] = lambda: None,
) -> Path:
    """Where an actor has `folder` pinned. `begin` calls its host's `cache`, and `finish` waits."""
    manifest = Manifest.of(folder)
    if there := finish(begin("cache.pin", manifest)):
        return Path(there)
    finish(begin("cache.make_room", manifest))
    on_missing()
    in_flight: deque[Any] = deque()
    for name, offset in manifest.pieces():
        piece = read_piece(folder, name, offset)
        in_flight.append(begin("cache.write", manifest.key, name, offset, piece))
        if len(in_flight) >= _PIECES_IN_FLIGHT:
            finish(in_flight.popleft())
    for reference in in_flight:
        finish(reference)
    return Path(finish(begin("cache.commit", manifest)))


def bring_folder(
    call: Callable[..., Any], host: str, manifest: Manifest, there: Path, here: Path
) -> None:
    """Copy an actor's folder into the empty one `here`."""
    for name, offset in manifest.pieces():
        write_piece(here, name, offset, call("read", there, name, offset))
    if Manifest.of(here) != manifest:
        raise DamagedInTransit(f"A folder from {host} arrived damaged.")


class ArtifactCache:
    """One process's view of a cache that all the actors of a node share.

    A folder that any of them has pinned is never evicted, so one trial may exceed the limit.
    """

    def __init__(self, root: Path, drafts: Path, limit_bytes: int) -> None:
        root.mkdir(parents=True, exist_ok=True)
        self._root = root
        self._drafts = drafts
        self._limit_bytes = limit_bytes
        self._pins: list[int] = []
        self._stamps: dict[Path, dict[str, list[int]]] = {}

    def pin(self, manifest: Manifest) -> Path | None:
        """The folder, kept until `unpin_all`; None if it is absent or was damaged."""
        folder = self._root / manifest.key
        descriptor = lock_folder(folder, fcntl.LOCK_SH)
        if descriptor is None:
            return None
        if Manifest.of(folder) != manifest:
            shutil.rmtree(folder, ignore_errors=True)
            os.close(descriptor)
            return None
        self._pins.append(descriptor)
        self._stamps[folder] = file_stamps(folder)
        os.utime(folder)
        return folder

    def damaged(self) -> list[Path]:
        """The folders in use that something else has deleted or changed."""
        in_use = {self._root: None, self._drafts: None, **self._stamps}
        return [
            folder
            for folder, stamps in in_use.items()
            if not (folder.is_dir() if stamps is None else has_stamps(folder, stamps))
        ]

    def unpin_all(self) -> None:
        self._stamps = {}
        while self._pins:
            os.close(self._pins.pop())

    def make_room(self, manifest: Manifest) -> None:
        """Evict the folders unused for longest until this one fits."""
        entries = []
        for folder in paths_matching(self._root, "[0-9a-f]" * 32):  # Others are not ours.
            try:
                size = folder_bytes(folder)
                entries.append((folder.stat().st_mtime_ns, size, folder))
            except FileNotFoundError:  # Another actor evicted it.
                continue
        excess = sum(size for _, size, _ in entries) + manifest.size_bytes - self._limit_bytes
        for _, size, folder in sorted(entries):
            if excess > 0 and remove_if_unused(folder):
                excess -= size

    def write(self, key: str, name: str, offset: int, content: bytes) -> None:
        write_piece(self._drafts / key, name, offset, content)

    def commit(self, manifest: Manifest) -> Path:
        """Check the pieces written, enter them in the cache, and pin them."""
        draft, folder = self._drafts / manifest.key, self._root / manifest.key
        draft.mkdir(exist_ok=True)
        # The lock moves with the folder, so that it cannot be evicted before it is pinned.
        descriptor = lock_folder(draft, fcntl.LOCK_SH)
        try:
            try:
                draft.rename(folder)
            except OSError:
                if not folder.is_dir():  # Otherwise another campaign sent it first.
                    raise
            if self.pin(manifest) is None:
                raise DamagedInTransit("A folder arrived with another hash than it was sent with.")
        finally:
            shutil.rmtree(draft, ignore_errors=True)
            if descriptor is not None:
                os.close(descriptor)
        return folder
