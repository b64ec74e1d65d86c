"""Large arrays on disk, written a piece at a time so that none need fit in memory."""

from __future__ import annotations

import os
import shutil
from pathlib import Path

import numpy as np

from trtfleet.records.errors import InputError
from trtfleet.records.samples import Array


def file_stamp(file: Path) -> list[object]:
    """What changes when a file does. Reading 50,000 photos to learn that would take too long."""
    status = file.stat()
    return [str(file.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def need_space(folder: Path, size_bytes: int, origin: str) -> None:
    """Refuse at once what would fill the disk."""
    free_bytes = shutil.disk_usage(folder).free
    if size_bytes > free_bytes:
        raise InputError(
            f"{origin} needs {size_bytes / 2**30:.1f} GiB in the cache, and {folder.parent} has "
            f"{free_bytes / 2**30:.1f} GiB free. Set `limit`, or TRTFLEET_CACHE to a larger disk."
        )


def append_rows(file: Path, rows: Array, total: int, origin: str) -> None:
    """Add to a .npy file that will hold `total` rows like these."""
    with file.open("ab") as stream:
        if not stream.tell():
            need_space(file.parent, rows.nbytes // len(rows) * total, origin)
            shape = (total, *rows.shape[1:])
            header = {"descr": rows.dtype.str, "fortran_order": False, "shape": shape}
            np.lib.format.write_array_header_1_0(stream, header)
        stream.write(np.ascontiguousarray(rows).reshape(-1).data)


def link_or_copy(source: Path, to: Path) -> None:
    """Share a cached file's blocks where the file system allows."""
    try:
        os.link(source, to)
    except OSError:
        shutil.copyfile(source, to)


def save_ragged(file: Path, arrays: list[Array]) -> None:
    np.savez(file, rows=np.concatenate(arrays), ends=np.cumsum([len(array) for array in arrays]))


def load_ragged(file: Path) -> list[Array]:
    with np.load(file) as stored:
        return np.split(stored["rows"], stored["ends"][:-1])
