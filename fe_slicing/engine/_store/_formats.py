"""The kinds of file that a result is stored in. Each also keeps the record of the job that wrote it."""

import json
import math
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fe_slicing.errors import SlicingError, require

_CHUNK_BYTES = 1 << 21


class Format(ABC):
    @abstractmethod
    def holds_array(self, path: Path) -> bool:
        """Whether `path` is such an array and nothing more, so that replacing it loses nothing else."""

    @abstractmethod
    def create(
        self, path: Path, shape: Sequence[int], dtype: str, block: Sequence[int], record: Mapping[str, Any]
    ) -> None: ...

    @abstractmethod
    def write(self, path: Path, index: tuple[slice, ...], values: np.ndarray) -> None: ...

    @abstractmethod
    def record(self, path: Path) -> Any:
        """What `create` was given, or None."""

    @abstractmethod
    def open(self, path: Path) -> Any:
        """The array, for reading."""

    def tidy(self, path: Path) -> None:  # noqa: B027 - not every format leaves anything.
        """Remove what a killed writer left behind."""


class _Zarr(Format):
    def __init__(self) -> None:
        self._zarr = require("zarr", "zarr")

    def holds_array(self, path: Path) -> bool:
        try:
            self.open(path)
        except Exception:  # Zarr's errors for a group, a file and broken metadata share no other base.
            return False
        return all(re.fullmatch(r"zarr\.json|\.zarray|\.zattrs|c|(c\.)?[\d.]+", entry.name) for entry in path.iterdir())

    def create(
        self, path: Path, shape: Sequence[int], dtype: str, block: Sequence[int], record: Mapping[str, Any]
    ) -> None:
        chunks = _chunks(shape, block, np.dtype(dtype).itemsize)
        self._zarr.create_array(str(path), shape=shape, dtype=dtype, chunks=chunks, attributes={"fe_slicing": record})

    def write(self, path: Path, index: tuple[slice, ...], values: np.ndarray) -> None:
        self._zarr.open_array(str(path), mode="r+")[index] = values

    def record(self, path: Path) -> Any:
        return self.open(path).attrs.get("fe_slicing")

    def open(self, path: Path) -> Any:
        return self._zarr.open_array(str(path), mode="r")

    def tidy(self, path: Path) -> None:
        for leftover in path.rglob("*.partial"):
            leftover.unlink()


def _chunks(shape: Sequence[int], block: Sequence[int], itemsize: int) -> tuple[int, ...]:
    """Chunks that divide a block evenly, so that no two writers ever share one."""
    chunks = [max(1, min(length, size)) for length, size in zip(shape, block, strict=True)]
    while math.prod(chunks) * itemsize > _CHUNK_BYTES:
        axis = chunks.index(max(chunks))
        if block[axis] >= shape[axis]:
            chunks[axis] = -(-chunks[axis] // 2)
        else:
            chunks[axis] //= next(factor for factor in range(2, chunks[axis] + 1) if chunks[axis] % factor == 0)
    return tuple(chunks)


class _Npy(Format):
    """The record follows the array's bytes, where NumPy does not look."""

    def holds_array(self, path: Path) -> bool:
        try:
            return isinstance(self.open(path), np.ndarray)
        except (OSError, ValueError, EOFError):
            return False

    def create(
        self, path: Path, shape: Sequence[int], dtype: str, block: Sequence[int], record: Mapping[str, Any]
    ) -> None:
        np.lib.format.open_memmap(path, "w+", dtype, tuple(shape)).flush()
        with path.open("ab") as file:
            file.write(json.dumps(record).encode())
            file.flush()
            if hasattr(os, "posix_fallocate"):  # A full disk under a memory map would kill the process instead.
                os.posix_fallocate(file.fileno(), 0, file.tell())

    def write(self, path: Path, index: tuple[slice, ...], values: np.ndarray) -> None:
        array = np.load(path, mmap_mode="r+")
        array[index] = values
        array.flush()

    def record(self, path: Path) -> Any:
        array = self.open(path)
        with path.open("rb") as file:
            file.seek(array.offset + array.nbytes)
            try:
                return json.load(file)
            except ValueError:
                return None

    def open(self, path: Path) -> Any:
        return np.load(path, mmap_mode="r")


def format_for(path: Path) -> Format:
    if path.suffix not in (".zarr", ".npy"):
        raise SlicingError(f"Cannot tell which format to write to {path}. End the name in .zarr or .npy.")
    return _Zarr() if path.suffix == ".zarr" else _Npy()
