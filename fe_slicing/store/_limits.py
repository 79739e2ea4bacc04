"""Refusing, before any work, a file that cannot be made or that the disk has no room for."""

import os
import shutil
from pathlib import Path

from fe_slicing.backend._memory import in_gigabytes
from fe_slicing.errors import SlicingError

_LONGEST_NAME = 255  # In bytes, on the usual file systems.


def check_fits_disk(size: int, folder: Path) -> None:
    disk = shutil.disk_usage(folder)
    if disk.total and size > disk.free:  # Some mounted file systems report no size at all.
        raise SlicingError(
            f"A .npy of the result would take {in_gigabytes(size)}, and the limit is the {in_gigabytes(disk.free)} "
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
