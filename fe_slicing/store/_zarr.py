"""Zarr, on a disk or in an object store."""

import contextlib
import itertools
import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import filelock
import numpy as np

from fe_slicing._files import is_litter, sync, sync_folder
from fe_slicing.backend import _dtypes as dtypes
from fe_slicing.backend._places import index_within
from fe_slicing.errors import SlicingError, require
from fe_slicing.sources._described import NODATA, SPACE
from fe_slicing.store._formats import Index, Where, WorkFormat
from fe_slicing.store._groups import group_version, groups_around, is_consolidated, without_format_warnings
from fe_slicing.store._labelled import RECORD, VARIABLES, create_group, open_labelled, stored_attributes
from fe_slicing.store._targets import Target
from fe_slicing.store._urls import for_zarr

_CHUNK_BYTES = 1 << 21
_FAST_ZSTD = {"name": "zstd", "configuration": {"level": 1, "checksum": False}}
_READS = "fe_slicing_inputs"
CHUNK_LOCK = "chunks.lock"


class Zarr(WorkFormat):
    """A Zarr array, or for an xarray result a group with the array and coordinates. `version` is Zarr's format."""

    def __init__(self, version: int) -> None:
        super().__init__()
        require("zarr", "zarr")
        self._zarr_format = version

    @property
    def _zarr(self) -> Any:
        return require("zarr", "zarr")

    def _root(self, path: Where, mode: str = "r") -> Any:
        """The array or group at `path`. Its attributes describe the job."""
        if group_version(path):
            return self._zarr.open_group(for_zarr(path, mode), mode=mode, use_consolidated=False)
        return self._zarr.open_array(for_zarr(path, mode), mode=mode)

    def _variables(self, path: Where) -> list[str]:
        """The names of a labelled result's array and then its coordinates. A plain array has none."""
        return json.loads(self._root(path).attrs.get(VARIABLES, "[]")) if group_version(path) else []

    def _array_in(self, path: Where) -> Where:
        return path / names[0] if (names := self._variables(path)) else path

    def holds_array(self, path: Where) -> bool:
        try:
            self.open(path)
        except Exception:  # Zarr's errors for a group, a file and broken metadata share no narrower base class.
            return False
        variables = map(re.escape, self._variables(path))
        metadata = r"zarr\.json|\.z(array|attrs|group|metadata)|.*\.[0-9a-f]{32}\.partial"  # The last is a temporary.
        expected = "|".join([metadata, *(list(variables) or [r"c|(c\.)?[\d.]+"])])
        return all(re.fullmatch(expected, entry.name) or is_litter(entry) for entry in path.iterdir())

    def create(self, path: Where, target: Target, block: Sequence[int], record: Mapping[str, Any], labels: Any) -> None:
        if labels is None:
            self._create_array(path, target, block, {"attributes": {RECORD: record}})
            return
        options = create_group(path, labels, record, self._zarr_format)
        self._create_array(self._array_in(path), replace(target, space=None, nodata=None), block, options)
        self._consolidate(path)

    def _create_array(self, folder: Where, target: Target, block: Sequence[int], more: Mapping[str, Any]) -> Any:
        options: dict[str, Any] = {"fill_value": 0, "zarr_format": self._zarr_format}
        with contextlib.suppress(SlicingError):  # A fill value need not fit the dtype if no cell gets it.
            options["fill_value"] = dtypes.representable(target.fill, target.dtype, "fill")
        if self._zarr_format == 2:  # Nest chunks in folders, as format 3 does and OME-Zarr requires.
            options["chunk_key_encoding"] = {"name": "v2", "separator": "/"}
        if dtypes.kind(target.dtype) in "fc":  # Zarr's level 3 takes two to seven times as long, and saves little.
            options["compressors"] = {"id": "zstd", "level": 1} if self._zarr_format == 2 else _FAST_ZSTD
        options |= {**more, "attributes": {**more.get("attributes", {}), **_described(target)}}
        chunks = _chunks(target.shape, block, np.dtype(target.dtype).itemsize, may_share=isinstance(folder, Path))
        return self._zarr.create_array(
            for_zarr(folder), shape=target.shape, dtype=target.dtype, chunks=chunks, **options
        )

    def write(self, path: Where, index: Index, values: np.ndarray) -> None:
        array, index = self._array(folder := self._array_in(path), "r+"), self._stored(path, index)
        shares_chunks = isinstance(path, Path) and any(
            part.start % chunk or (part.stop % chunk and part.stop < length)
            for part, chunk, length in zip(index, array.chunks, array.shape, strict=True)
        )
        with filelock.FileLock(path.with_name(CHUNK_LOCK)) if shares_chunks else contextlib.nullcontext():
            for part, cells in _worth_writing(array, folder, index, values):
                array[part] = cells

    def record(self, path: Where) -> Any:
        attrs = self._root(path).attrs if group_version(path) else {}
        return json.loads(attrs[RECORD]) if RECORD in attrs else self.open(path).attrs.get(RECORD)

    def complete(self, path: Where, reads: str, target: Target, labels: Any) -> None:
        self._root(path, "r+").attrs[_READS] = reads
        if labels is not None:  # Rewrite the attributes, which may have changed since the job began.
            self.open(path, "r+").attrs.put(stored_attributes(labels, self._zarr_format))
            self._consolidate(path)

    def reads(self, path: Where) -> Any:
        return self._root(path).attrs.get(_READS)

    def open(self, path: Where, mode: Literal["r", "r+"] = "r") -> Any:
        return self._array(self._array_in(path), mode)

    def _array(self, folder: Where, mode: str) -> Any:
        return self._zarr.open_array(for_zarr(folder, mode), mode=mode)

    def _stored(self, path: Where, index: Index) -> Index:
        """A box of the result, as a box of the stored array."""
        return index

    def result(self, path: Where, target: Target, labels: Any) -> Any:
        return self.open(path) if (array := self._array_in(path)) == path else open_labelled(path, array.name, labels)

    def make_way(self, path: Where) -> None:
        for folder in reversed(groups := groups_around(path)):
            if group_version(folder) is None:
                self._zarr.create_group(str(folder), zarr_format=group_version(groups[-1]))

    def announce(self, path: Where) -> None:
        """Stale consolidated metadata would hide a new array, and describe a replaced one wrongly."""
        for folder in filter(is_consolidated, groups_around(path)):
            self._consolidate(folder)

    def _consolidate(self, group: Where) -> None:
        with without_format_warnings():
            self._zarr.consolidate_metadata(for_zarr(group), zarr_format=group_version(group))

    def has_all_of(self, path: Where, index: Index) -> bool:
        array = self._array(folder := self._array_in(path), "r")
        return all(file.is_file() for _, file in _chunk_files(array, folder, self._stored(path, index)))

    def remove_unreadable(self, path: Where, regions: Sequence[Index]) -> None:
        if not isinstance(path, Path):  # An object is never half written.
            return
        array, boxes = self._array(folder := self._array_in(path), "r"), map(partial(self._stored, path), regions)
        for position, file in {found for index in boxes for found in _chunk_files(array, folder, index)}:
            try:
                if file.exists():
                    array.blocks[position]
            except (RuntimeError, ValueError):  # What the codecs raise for bytes that are not a chunk.
                file.unlink()

    def seal(self, path: Where) -> None:
        if not isinstance(path, Path):
            return
        entries = [entry for entry in path.rglob("*") if not is_litter(entry)]
        for file in filter(Path.is_file, entries):
            file.unlink() if file.suffix == ".partial" else sync(file)
        for folder in (path, *filter(Path.is_dir, entries)):
            sync_folder(folder)


def _described(target: Target) -> dict[str, Any]:
    """The attributes that say where an array lies, and which of its cells have no data."""
    found: dict[str, Any] = {} if target.nodata is None else {NODATA: json.dumps(target.nodata.real)}
    if target.space is not None and target.space.is_known:
        found[SPACE] = target.space.as_json()
        found |= {} if target.space.affine is None else {"affine": target.space.affine.tolist()}
    return found


def _chunk_files(array: Any, folder: Where, index: Index) -> Iterator[tuple[tuple[int, ...], Where]]:
    spans = (range(part.start // size, -(-part.stop // size)) for part, size in zip(index, array.chunks, strict=True))
    return ((at, folder / array.metadata.encode_chunk_key(at)) for at in itertools.product(*spans))


def _worth_writing(array: Any, folder: Where, index: Index, values: np.ndarray) -> list[tuple[Index, np.ndarray]]:
    """The parts of a block to write. Chunks of only the fill value are dropped here, since Zarr is slow to do so."""
    if not values.ndim or values.itemsize > 8:
        return [(index, values)]
    unsigned = f"u{values.itemsize}"  # Bits are compared, since NaN differs from itself and -0.0 equals 0.0.
    fill = np.asarray(0 if array.fill_value is None else array.fill_value, values.dtype).view(unsigned)
    chunks, parts = list(_chunk_files(array, folder, index)), []
    for position, file in chunks:
        spans = zip(position, array.chunks, index, strict=True)
        part = tuple(slice(max(n * size, own.start), min((n + 1) * size, own.stop)) for n, size, own in spans)
        cells = values[index_within(part, array.shape, [own.start for own in index])]
        if (bits := cells.view(unsigned)).flat[0] != fill or file.is_file() or (bits != fill).any():
            parts.append((part, cells))
    return parts if 2 * len(parts) <= len(chunks) else [(index, values)]


def _chunks(shape: Sequence[int], block: Sequence[int], itemsize: int, may_share: bool = True) -> tuple[int, ...]:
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
            if size <= 4 * _CHUNK_BYTES or not may_share:
                break
            axis, factor = chunks.index(max(chunks)), 2
        chunks[axis] = -(-chunks[axis] // factor)
    return tuple(chunks)
