"""Refusing, before any work, a result that the machine has no room for."""

import contextlib
import math
import os
import re
import shutil
import tempfile
from pathlib import Path

from fe_slicing.errors import SlicingError

_LONGEST_NAME = 255  # In bytes, on the usual file systems.


def _in_gigabytes(size: int) -> str:
    return f"{size / 1e9:,.1f} GB"


def _memory_and_swap() -> float:
    """Infinite on Windows, which refuses an allocation that it cannot back."""
    with contextlib.suppress(OSError):
        sizes = re.findall(r"^(?:Mem|Swap)Total:\s*(\d+) kB", Path("/proc/meminfo").read_text(), re.MULTILINE)
        return 1024 * sum(map(int, sizes)) or math.inf
    if not hasattr(os, "sysconf"):
        return math.inf
    swap = shutil.disk_usage(tempfile.gettempdir()).free  # macOS adds swap files while the disk has room.
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") + swap


def check_fits_memory(size: int) -> None:
    if size > (limit := _memory_and_swap()):
        raise SlicingError(
            f"The result would take {_in_gigabytes(size)}, and the limit is this machine's {_in_gigabytes(int(limit))} "
            "of memory and swap. `memory` bounds only the work beside the result. Write the result to disk with "
            "store, or make it smaller with finish."
        )


def check_fits_disk(size: int, folder: Path) -> None:
    disk = shutil.disk_usage(folder)
    if disk.total and size > disk.free:  # Some mounted file systems report no size at all.
        raise SlicingError(
            f"A .npy of the result would take {_in_gigabytes(size)}, and the limit is the {_in_gigabytes(disk.free)} "
            f"that are free in {folder.parent}. Choose another disk, or write .zarr, which is compressed."
        )


def check_path(path: Path) -> None:
    """Refuse a path at which nothing can be made."""
    if "\0" in str(path):
        raise SlicingError(f"The path {str(path)!r} has a null character, which no file name can. Choose another.")
    if max(len(os.fsencode(name)) for name in (*path.parts, f"{path.name}.partial")) > _LONGEST_NAME:
        raise SlicingError(
            f"The path {path} has too long a name. The limit is {_LONGEST_NAME} bytes, and the work in progress adds "
            "'.partial'. Choose a shorter one."
        )
    if (nearest := next(filter(os.path.exists, path.parents), None)) is not None and not nearest.is_dir():
        raise SlicingError(f"{path} cannot be made, since {nearest} is a file and not a folder. Choose another path.")
