"""The kinds of file that a result is stored in. Each also keeps the record of the job that wrote it."""

import contextlib
import errno
import itertools
import json
import math
import os
import re
import shutil
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import filelock
import numpy as np

from fe_slicing._files import is_litter, sync, sync_folder
from fe_slicing.backend import _dtypes as dtypes
from fe_slicing.backend._memory import in_gigabytes
from fe_slicing.backend._places import index_within
from fe_slicing.errors import SlicingError, require
from fe_slicing.store._groups import group_version, groups_around, is_consolidated, without_format_warnings
from fe_slicing.store._labelled import RECORD, VARIABLES, create_group, open_labelled, stored_attributes
from fe_slicing.store._targets import Target

_CHUNK_BYTES = 1 << 21
_FAST_ZSTD = {"name": "zstd", "configuration": {"level": 1, "checksum": False}}
_READS = "fe_slicing_inputs"
CHUNK_LOCK = "chunks.lock"
Index = tuple[slice, ...]


class Format(ABC):
    is_mapped = False  # Whether it is written through a memory map.

    @abstractmethod
    def holds_array(self, path: Path) -> bool:
        """Whether `path` is such an array and nothing more, so that replacing it loses nothing else."""

    @abstractmethod
    def create(self, path: Path, target: Target, block: Sequence[int], record: Mapping[str, Any], labels: Any) -> None:
        """`labels` is None, or a DataArray whose dimensions and coordinates are kept if the format can."""

    @abstractmethod
    def write(self, path: Path, index: Index, values: np.ndarray) -> None: ...

    @abstractmethod
    def record(self, path: Path) -> Any:
        """The record that `create` was given, or None."""

    @abstractmethod
    def complete(self, path: Path, reads: str, labels: Any) -> None:
        """Called once every block is written. Keeps `reads`, the checksums of the inputs that each block read."""

    @abstractmethod
    def reads(self, path: Path) -> Any:
        """The `reads` that `complete` was given, if it has been called."""

    @abstractmethod
    def open(self, path: Path, mode: Literal["r", "r+"] = "r") -> Any: ...

    def result(self, path: Path, labels: Any) -> Any:
        """The array that `store` returns."""
        return self.open(path)

    def make_way(self, path: Path) -> None:  # noqa: B027 - only Zarr has groups.
        """Make the missing groups around `path`, just before the result is moved there."""

    def announce(self, path: Path) -> None:  # noqa: B027 - only Zarr has groups.
        """Tell the groups around `path` that the result is in place."""

    def has_all_of(self, path: Path, index: Index) -> bool:
        """Whether every cell of a region is really stored, and none is made up when it is read."""
        return True

    def remove_unreadable(self, path: Path, regions: Sequence[Index]) -> None:  # noqa: B027 - only Zarr has chunks.
        """Remove damaged chunks, so that these regions can be written again."""

    @abstractmethod
    def seal(self, path: Path) -> None:
        """Remove what a killed writer left behind, and flush the rest to the disk."""


class _Zarr(Format):
    """An array, or for a result with labels a group that holds it. `version` is Zarr's format."""

    def __init__(self, version: int) -> None:
        require("zarr", "zarr")
        self._zarr_format = version

    @property
    def _zarr(self) -> Any:
        return require("zarr", "zarr")

    def _root(self, path: Path, mode: str = "r") -> Any:
        """The array or group at `path`. Its attributes describe the job."""
        if group_version(path):
            return self._zarr.open_group(str(path), mode=mode, use_consolidated=False)
        return self._zarr.open_array(str(path), mode=mode)

    def _variables(self, path: Path) -> list[str]:
        """The names of a labelled result's array and then its coordinates. A plain array has none."""
        return json.loads(self._root(path).attrs.get(VARIABLES, "[]")) if group_version(path) else []

    def _array_in(self, path: Path) -> Path:
        return path / names[0] if (names := self._variables(path)) else path

    def holds_array(self, path: Path) -> bool:
        try:
            self.open(path)
        except Exception:  # Zarr's errors for a group, a file and broken metadata share no other base.
            return False
        variables = map(re.escape, self._variables(path))
        metadata = r"zarr\.json|\.z(array|attrs|group|metadata)|.*\.[0-9a-f]{32}\.partial"  # The last is a temporary.
        expected = "|".join([metadata, *(list(variables) or [r"c|(c\.)?[\d.]+"])])
        return all(re.fullmatch(expected, entry.name) or is_litter(entry) for entry in path.iterdir())

    def create(self, path: Path, target: Target, block: Sequence[int], record: Mapping[str, Any], labels: Any) -> None:
        options: dict[str, Any] = {"attributes": {RECORD: record}, "fill_value": 0, "zarr_format": self._zarr_format}
        with contextlib.suppress(SlicingError):  # A fill value need not fit the dtype if no cell gets it.
            options["fill_value"] = dtypes.representable(target.fill, target.dtype, "fill")
        if self._zarr_format == 2:  # As in format 3, and as OME-Zarr asks.
            options["chunk_key_encoding"] = {"name": "v2", "separator": "/"}
        if dtypes.kind(target.dtype) in "fc":  # Zarr's level 3 takes two to seven times as long, and saves little.
            options["compressors"] = {"id": "zstd", "level": 1} if self._zarr_format == 2 else _FAST_ZSTD
        if labels is not None:
            options.update(create_group(path, labels, record, self._zarr_format))
        chunks = _chunks(target.shape, block, np.dtype(target.dtype).itemsize)
        self._zarr.create_array(
            str(self._array_in(path)), shape=target.shape, dtype=target.dtype, chunks=chunks, **options
        )
        if labels is not None:
            self._consolidate(path)

    def write(self, path: Path, index: Index, values: np.ndarray) -> None:
        array = self.open(path, "r+")
        shares_chunks = any(
            part.start % chunk or (part.stop % chunk and part.stop < length)
            for part, chunk, length in zip(index, array.chunks, array.shape, strict=True)
        )
        with filelock.FileLock(path.with_name(CHUNK_LOCK)) if shares_chunks else contextlib.nullcontext():
            for part, cells in _worth_writing(array, index, values):
                array[part] = cells

    def record(self, path: Path) -> Any:
        attrs = self._root(path).attrs if group_version(path) else {}
        return json.loads(attrs[RECORD]) if RECORD in attrs else self.open(path).attrs.get(RECORD)

    def complete(self, path: Path, reads: str, labels: Any) -> None:
        self._root(path, "r+").attrs[_READS] = reads
        if labels is not None:  # A resume need not have the attributes that the job began with.
            self.open(path, "r+").attrs.put(stored_attributes(labels, self._zarr_format))
            self._consolidate(path)

    def reads(self, path: Path) -> Any:
        return self._root(path).attrs.get(_READS)

    def open(self, path: Path, mode: Literal["r", "r+"] = "r") -> Any:
        return self._zarr.open_array(str(self._array_in(path)), mode=mode)

    def result(self, path: Path, labels: Any) -> Any:
        return self.open(path) if (array := self._array_in(path)) == path else open_labelled(path, array.name, labels)

    def make_way(self, path: Path) -> None:
        for folder in reversed(groups := groups_around(path)):
            if group_version(folder) is None:
                self._zarr.create_group(str(folder), zarr_format=group_version(groups[-1]))

    def announce(self, path: Path) -> None:
        """Stale consolidated metadata would hide a new array, and describe a replaced one wrongly."""
        for folder in filter(is_consolidated, groups_around(path)):
            self._consolidate(folder)

    def _consolidate(self, group: Path) -> None:
        with without_format_warnings():
            self._zarr.consolidate_metadata(str(group), zarr_format=group_version(group))

    def has_all_of(self, path: Path, index: Index) -> bool:
        return all(file.exists() for _, file in _chunk_files(self.open(path), index))

    def remove_unreadable(self, path: Path, regions: Sequence[Index]) -> None:
        array = self.open(path)
        for position, file in {found for index in regions for found in _chunk_files(array, index)}:
            try:
                if file.exists():
                    array.blocks[position]
            except (RuntimeError, ValueError):  # What the codecs raise for bytes that are not a chunk.
                file.unlink()

    def seal(self, path: Path) -> None:
        entries = [entry for entry in path.rglob("*") if not is_litter(entry)]
        for file in filter(Path.is_file, entries):
            file.unlink() if file.suffix == ".partial" else sync(file)
        for folder in (path, *filter(Path.is_dir, entries)):
            sync_folder(folder)


def _chunk_files(array: Any, index: Index) -> Iterator[tuple[tuple[int, ...], Path]]:
    spans = (range(part.start // size, -(-part.stop // size)) for part, size in zip(index, array.chunks, strict=True))
    return ((at, array.store.root / array.metadata.encode_chunk_key(at)) for at in itertools.product(*spans))


def _worth_writing(array: Any, index: Index, values: np.ndarray) -> list[tuple[Index, np.ndarray]]:
    """The parts of a block to write. Zarr stores no chunk that holds only the fill value, but is slow to spot one."""
    if not values.ndim or values.itemsize > 8:
        return [(index, values)]
    unsigned = f"u{values.itemsize}"  # Bits are compared, since NaN differs from itself and -0.0 equals 0.0.
    fill = np.asarray(0 if array.fill_value is None else array.fill_value, values.dtype).view(unsigned)
    chunks, parts = list(_chunk_files(array, index)), []
    for position, file in chunks:
        spans = zip(position, array.chunks, index, strict=True)
        part = tuple(slice(max(n * size, own.start), min((n + 1) * size, own.stop)) for n, size, own in spans)
        cells = values[index_within(part, array.shape, [own.start for own in index])]
        if (bits := cells.view(unsigned)).flat[0] != fill or file.exists() or (bits != fill).any():
            parts.append((part, cells))
    return parts if 2 * len(parts) <= len(chunks) else [(index, values)]


def _chunks(shape: Sequence[int], block: Sequence[int], itemsize: int) -> tuple[int, ...]:
    """A chunk shape that divides a block evenly, so that writers share no chunk, if one of a sensible size exists."""
    chunks = [max(1, min(length, size)) for length, size in zip(shape, block, strict=True)]
    while (size := math.prod(chunks) * itemsize) > _CHUNK_BYTES:
        for axis in sorted(range(len(chunks)), key=lambda axis: -chunks[axis]):
            length = chunks[axis]
            is_free = block[axis] >= shape[axis] or block[axis] % length
            factor = 2 if is_free else next((n for n in range(2, math.isqrt(length) + 1) if length % n == 0), length)
            if length > 1 and size // factor >= _CHUNK_BYTES // 16:
                break
        else:  # Only large primes are left.
            if size <= 4 * _CHUNK_BYTES:
                break
            axis, factor = chunks.index(max(chunks)), 2
        chunks[axis] = -(-chunks[axis] // factor)
    return tuple(chunks)


class _Npy(Format):
    """The record follows the array's bytes, where NumPy does not look. The inputs' checksums are on the next line.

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

    def complete(self, path: Path, reads: str, labels: Any) -> None:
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
        if error.errno not in (errno.EOPNOTSUPP, errno.EINVAL, errno.ENOSYS):  # Not every file system can.
            raise


def format_for(path: Path) -> Format:
    if path.suffix == ".npy":
        return _Npy()
    if (groups := groups_around(path)) and not re.match(r"zarr\.json$|\.|__", path.name):
        return _Zarr(group_version(groups[-1]) or 3)
    if path.suffix != ".zarr":
        raise SlicingError(
            f"Cannot tell which format to write to {path}. End the name in .zarr or .npy, or name an array inside a "
            "Zarr group that exists."
        )
    return _Zarr(3)
