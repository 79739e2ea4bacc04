"""The interface of an output file format, and the .npy format. Every format also stores the job's record."""

import errno
import json
import math
import os
import shutil
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np

from fe_slicing._files import sync
from fe_slicing.backend._memory import in_gigabytes
from fe_slicing.errors import SlicingError
from fe_slicing.store._targets import Target

Index = tuple[slice, ...]
Where = Any  # A Path; or for Zarr, a Url too.


class Format(ABC):
    """A finished result at a path.

    Attributes:
        work: The format in which the job writes its blocks. For most formats it is `self`.
    """

    work: "WorkFormat"

    @abstractmethod
    def holds_array(self, path: Where) -> bool:
        """Whether `path` holds an array of this format and nothing else, so that replacing it loses no other data."""

    @abstractmethod
    def record(self, path: Where) -> Any:
        """The record that `create` was given, or None."""

    @abstractmethod
    def reads(self, path: Where) -> Any:
        """The `reads` that `complete` was given, if it has been called."""

    @abstractmethod
    def open(self, path: Where, mode: Literal["r", "r+"] = "r") -> Any: ...

    def result(self, path: Where, target: Target, labels: Any) -> Any:
        """The array that `store` returns."""
        return self.open(path)

    def check(self, path: Where, target: Target) -> None:  # noqa: B027 - most formats hold any array.
        """Refuse an output that this format cannot hold."""

    def assembled(self, data: Where, target: Target) -> Where:
        """The finished file, made from the job's whole `data`, and ready to be moved into place."""
        return data

    def make_way(self, path: Where) -> None:  # noqa: B027 - a lone file needs nothing.
        """Prepare the surroundings of `path`, just before the result is moved there."""

    def announce(self, path: Where) -> None:  # noqa: B027 - only Zarr has groups.
        """Tell the groups around `path` that the result is in place."""


class WorkFormat(Format):
    """A format that can be written block by block, in any order."""

    is_mapped = False  # Whether it is written through a memory map.

    def __init__(self) -> None:
        self.work = self

    @abstractmethod
    def create(self, path: Where, target: Target, block: Sequence[int], record: Mapping[str, Any], labels: Any) -> None:
        """`labels` is None, or a DataArray whose dimensions and coordinates are kept if the format can."""

    @abstractmethod
    def write(self, path: Where, index: Index, values: np.ndarray) -> None: ...

    @abstractmethod
    def complete(self, path: Where, reads: str, target: Target, labels: Any) -> None:
        """Called once every block is written. Keeps `reads`, the checksums of the inputs that each block read."""

    def has_all_of(self, path: Where, index: Index) -> bool:
        """Whether every cell of a region is stored. Zarr reads a missing chunk as the fill value, without an error."""
        return True

    def remove_unreadable(self, path: Where, regions: Sequence[Index]) -> None:
        """Remove damaged chunks, so that these regions can be written again."""

    @abstractmethod
    def seal(self, path: Where) -> None:
        """Remove what a killed writer left behind, and flush the rest to the disk."""


class Npy(WorkFormat):
    """A .npy file. Two lines follow the array, where NumPy does not look: the record, and the inputs' checksums.

    Windows cannot rename or shorten a file that is mapped, so no map outlives the method that opens it.
    """

    is_mapped = True

    def holds_array(self, path: Path) -> bool:
        try:
            return isinstance(self.open(path), np.ndarray)
        except (OSError, ValueError, EOFError):
            return False

    def create(self, path: Path, target: Target, block: Sequence[int], record: Mapping[str, Any], labels: Any) -> None:
        size, disk = math.prod(target.shape) * np.dtype(target.dtype).itemsize, shutil.disk_usage(path.parent)
        if disk.total and size > disk.free:  # Some mounted file systems report no size at all.
            raise SlicingError(
                f"A .npy of the result would take {in_gigabytes(size)}, and the limit is the {in_gigabytes(disk.free)} "
                f"that are free in {path.parent.parent}. Choose another disk, or write .zarr, which is compressed."
            )
        np.lib.format.open_memmap(path, "w+", target.dtype, target.shape).flush()
        with path.open("r+b") as file:  # glibc's emulation of fallocate needs to read, and fails in append mode.
            file.seek(0, os.SEEK_END)
            file.write(json.dumps(record).encode())
            file.flush()
            _reserve(file.fileno(), file.tell())

    def write(self, path: Path, index: Index, values: np.ndarray) -> None:
        array = np.load(path, mmap_mode="r+")
        array[index] = values
        array.flush()

    def _tail(self, path: Path) -> tuple[bytes, bytes, int]:
        """The two lines after the array, and the offset at which the first ends."""
        array = self.open(path)
        with path.open("rb") as file:
            start = file.seek(array.offset + array.nbytes)
            record, _, reads = file.read().partition(b"\n")
        return record, reads, start + len(record)

    def record(self, path: Path) -> Any:
        try:
            return json.loads(self._tail(path)[0])
        except ValueError:
            return None

    def complete(self, path: Path, reads: str, target: Target, labels: Any) -> None:
        end = self._tail(path)[2]
        with path.open("r+b") as file:
            file.truncate(file.seek(end))
            file.write(b"\n" + reads.encode())

    def reads(self, path: Path) -> Any:
        return self._tail(path)[1]

    def open(self, path: Path, mode: Literal["r", "r+"] = "r") -> Any:
        return np.load(path, mmap_mode=mode)

    def seal(self, path: Path) -> None:
        sync(path)


def _reserve(file: int, size: int) -> None:
    """Allocate the file now. A full disk raises an error here, but would kill the process under a memory map."""
    try:
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(file, 0, size)
    except OSError as error:
        if error.errno not in (errno.EOPNOTSUPP, errno.EINVAL, errno.ENOSYS):  # Some file systems lack it.
            raise
