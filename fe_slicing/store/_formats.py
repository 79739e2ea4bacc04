"""The kinds of file that a result is stored in. Each also keeps the record of the job that wrote it."""

import contextlib
import errno
import itertools
import json
import math
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import filelock
import numpy as np

from fe_slicing._files import is_litter, sync, sync_folder
from fe_slicing.backend import _dtypes as dtypes
from fe_slicing.backend._places import index_within
from fe_slicing.errors import SlicingError, require
from fe_slicing.store._blocks import Target
from fe_slicing.store._groups import (
    add_missing_groups,
    group_version,
    groups_around,
    refresh_listings,
    without_format_warnings,
)
from fe_slicing.store._labelled import RECORD, VARIABLES, create_group, open_labelled, stored_attributes
from fe_slicing.store._limits import check_fits_disk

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
    def write(self, path: Path, index: tuple[slice, ...], values: np.ndarray) -> None: ...

    @abstractmethod
    def record(self, path: Path) -> Any:
        """What `create` was given, or None."""

    @abstractmethod
    def complete(self, path: Path, reads: str, labels: Any) -> None:
        """Every block is written. Keep the text that says what they read, in place of any earlier one."""

    @abstractmethod
    def reads(self, path: Path) -> Any:
        """What `complete` was given, if it has been called."""

    @abstractmethod
    def open(self, path: Path, mode: Literal["r", "r+"] = "r") -> Any: ...

    def result(self, path: Path, labels: Any) -> Any:
        """What the caller gets."""
        return self.open(path)

    def make_way(self, path: Path) -> None:  # noqa: B027 - only in a group is the work done elsewhere.
        """The result is about to get its name."""

    def announce(self, path: Path) -> None:  # noqa: B027 - only a group lists what is in it.
        """The result is in place."""

    def has_all_of(self, path: Path, index: Index) -> bool:
        """Whether every cell of a region is really stored, and none is made up when it is read."""
        return True

    def remove_unreadable(self, path: Path, regions: Sequence[Index]) -> None:  # noqa: B027 - only chunks can be.
        """Clear the way for writing these regions again."""

    @abstractmethod
    def seal(self, path: Path) -> None:
        """Remove what a killed writer left behind, and have the rest on the disk."""


class _Zarr(Format):
    """An array, or for a result with labels a group that holds it. `version` is Zarr's format."""

    def __init__(self, version: int) -> None:
        require("zarr", "zarr")
        self._zarr_format = version

    @property
    def _zarr(self) -> Any:
        return require("zarr", "zarr")

    def _labels(self, path: Path) -> Mapping[str, Any]:
        """The attributes of a group, and none of an array."""
        return self._zarr.open_group(str(path), mode="r", use_consolidated=False).attrs if group_version(path) else {}

    def _array_in(self, path: Path) -> Path:
        attrs = self._labels(path)
        return path / json.loads(attrs[VARIABLES])[0] if VARIABLES in attrs else path

    def holds_array(self, path: Path) -> bool:
        try:
            self.open(path)
        except Exception:  # Zarr's errors for a group, a file and broken metadata share no other base.
            return False
        variables = map(re.escape, json.loads(self._labels(path).get(VARIABLES, "[]")))
        metadata = r"zarr\.json|\.z(array|attrs|group|metadata)|.*\.[0-9a-f]{32}\.partial"  # Or Zarr's copy on its way.
        expected = "|".join([metadata, *(list(variables) or [r"c|(c\.)?[\d.]+"])])
        return all(re.fullmatch(expected, entry.name) or is_litter(entry) for entry in path.iterdir())

    def create(self, path: Path, target: Target, block: Sequence[int], record: Mapping[str, Any], labels: Any) -> None:
        options: dict[str, Any] = {"attributes": {RECORD: record}, "fill_value": 0, "zarr_format": self._zarr_format}
        with contextlib.suppress(SlicingError):  # A fill that no cell gets need not fit.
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
            with without_format_warnings():
                self._zarr.consolidate_metadata(str(path))

    def write(self, path: Path, index: Index, values: np.ndarray) -> None:
        lock, path = path.with_name(CHUNK_LOCK), self._array_in(path)
        array = self._zarr.open_array(str(path), mode="r+")
        shares_chunks = any(
            part.start % chunk or (part.stop % chunk and part.stop < length)
            for part, chunk, length in zip(index, array.chunks, array.shape, strict=True)
        )
        with filelock.FileLock(lock) if shares_chunks else contextlib.nullcontext():
            for part in _worth_writing(array, path, index, values):
                array[part] = values[index_within(part, array.shape, [own.start for own in index])]

    def record(self, path: Path) -> Any:
        attrs = self._labels(path)
        return json.loads(attrs[RECORD]) if RECORD in attrs else self.open(path).attrs.get(RECORD)

    def _recorder(self, path: Path, mode: str) -> Any:
        """The array or group whose attributes describe the job."""
        if group_version(path):
            return self._zarr.open_group(str(path), mode=mode, use_consolidated=False)
        return self._zarr.open_array(str(path), mode=mode)

    def complete(self, path: Path, reads: str, labels: Any) -> None:
        self._recorder(path, "r+").attrs[_READS] = reads
        if labels is not None:  # A resume need not have the attributes that the job began with.
            self.open(path, "r+").attrs.put(stored_attributes(labels, self._zarr_format))
            with without_format_warnings():
                self._zarr.consolidate_metadata(str(path))

    def reads(self, path: Path) -> Any:
        return self._recorder(path, "r").attrs.get(_READS)

    def open(self, path: Path, mode: Literal["r", "r+"] = "r") -> Any:
        return self._zarr.open_array(str(self._array_in(path)), mode=mode)

    def result(self, path: Path, labels: Any) -> Any:
        return self.open(path) if (array := self._array_in(path)) == path else open_labelled(path, array.name, labels)

    def make_way(self, path: Path) -> None:
        add_missing_groups(path)

    def announce(self, path: Path) -> None:
        refresh_listings(path)

    def has_all_of(self, path: Path, index: Index) -> bool:
        return all(file.exists() for _, file in _chunk_files(self.open(path), self._array_in(path), index))

    def remove_unreadable(self, path: Path, regions: Sequence[Index]) -> None:
        array, path = self.open(path), self._array_in(path)
        for position, file in {found for index in regions for found in _chunk_files(array, path, index)}:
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


def _chunk_files(array: Any, path: Path, index: Index) -> Iterator[tuple[tuple[int, ...], Path]]:
    spans = (range(part.start // size, -(-part.stop // size)) for part, size in zip(index, array.chunks, strict=True))
    return ((position, path / array.metadata.encode_chunk_key(position)) for position in itertools.product(*spans))


def _worth_writing(array: Any, path: Path, index: Index, values: np.ndarray) -> list[Index]:
    """Zarr stores no chunk that holds only its fill, but is slow to find that out. A mask leaves many."""
    if not values.ndim or values.itemsize > 8:
        return [index]
    bits, fill = (
        np.asarray(x, values.dtype).view(f"u{values.itemsize}")
        for x in (values, 0 if array.fill_value is None else array.fill_value)
    )
    chunks, parts = list(_chunk_files(array, path, index)), []
    for position, file in chunks:
        spans = zip(position, array.chunks, index, strict=True)
        part = tuple(slice(max(n * size, own.start), min((n + 1) * size, own.stop)) for n, size, own in spans)
        cells = bits[index_within(part, array.shape, [own.start for own in index])]
        if cells.flat[0] != fill or file.exists() or (cells != fill).any():
            parts.append(part)
    return parts if 2 * len(parts) <= len(chunks) else [index]


def _chunks(shape: Sequence[int], block: Sequence[int], itemsize: int) -> tuple[int, ...]:
    """Chunks that divide a block evenly, so that writers share none; unless no such chunk is of an ordinary size."""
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
    """The record follows the array's bytes, where NumPy does not look. What the job read is on the next line.

    Windows cannot rename or shorten a file that is mapped, so no map outlives the method that opens it.
    """

    is_mapped = True

    def holds_array(self, path: Path) -> bool:
        try:
            return isinstance(self.open(path), np.ndarray)
        except (OSError, ValueError, EOFError):
            return False

    def create(self, path: Path, target: Target, block: Sequence[int], record: Mapping[str, Any], labels: Any) -> None:
        check_fits_disk(math.prod(target.shape) * np.dtype(target.dtype).itemsize, path.parent)
        np.lib.format.open_memmap(path, "w+", target.dtype, target.shape).flush()
        with path.open("r+b") as file:  # Where glibc stands in for fallocate, it must read, and cannot append.
            file.seek(0, os.SEEK_END)
            file.write(json.dumps(record).encode())
            file.flush()
            _reserve(file.fileno(), file.tell())

    def write(self, path: Path, index: tuple[slice, ...], values: np.ndarray) -> None:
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
    """A full disk under a memory map would kill the process, where this raises."""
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
