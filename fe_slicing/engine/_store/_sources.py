"""Arrays that live in storage: reading a slab at once, telling where they are, and reopening them elsewhere."""

import importlib
import itertools
import math
import mmap
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fe_slicing.backend._places import as_tensor, shape_of

_MOST_DECODED_BYTES = 1 << 25


def _bounds(index: Any, shape: tuple[int, ...]) -> list[range]:
    parts = [part for part in index if part is not ...]
    chosen = [range(length)[part] for length, part in zip(shape, parts + [slice(None)] * len(shape), strict=False)]
    return [range(cells, cells + 1) if isinstance(cells, int) else cells for cells in chosen]


class Footprint:
    """Stands in for an array, and notes the box around all that is read from it."""

    def __init__(self, array: Any) -> None:
        self.array, self.shape, self.dtype = array, shape_of(array), np.dtype(float)
        self.box: list[range] = []

    def __getitem__(self, index: Any) -> np.ndarray:
        bounds = _bounds(index, self.shape)
        pairs = zip(bounds, self.box or bounds, strict=True)
        self.box = [range(min(a.start, b.start), max(a.stop, b.stop)) for a, b in pairs]
        return np.broadcast_to(np.zeros((), self.dtype), self.shape)[index]


def _read_box(array: Any, box: Sequence[range]) -> np.ndarray:
    part = array[tuple(slice(cells.start, cells.stop) for cells in box)]
    # On a worker, a Dask array would otherwise hand its tasks back to the cluster and wait for them.
    is_on_worker = _is_from(part, "dask.array", "Array") and _is_on_worker()
    return as_tensor(part.compute(scheduler="synchronous") if is_on_worker else part)


def _strips(array: Any, box: Sequence[range]) -> list[tuple[range, ...]]:
    """The box in parts of a few whole chunks. Zarr decodes ten at once, which for large ones would break the budget."""
    chunk_bytes = math.prod(array.chunks) * array.dtype.itemsize if is_zarr(array) else 0
    if 10 * chunk_bytes <= _MOST_DECODED_BYTES:
        return [tuple(box)]
    room, per_axis = max(1, _MOST_DECODED_BYTES // chunk_bytes), []
    for cells, chunk in zip(reversed(box), reversed(array.chunks), strict=True):
        starts = range(cells.start - cells.start % chunk, cells.stop, chunk)
        per_axis.append(
            [range(max(start, cells.start), min(start + room * chunk, cells.stop)) for start in starts[::room]]
        )
        room = max(1, room // len(starts))
    return list(itertools.product(*reversed(per_axis)))


class Slab:
    """One box of a lazy array, read at once so that each compressed chunk is decoded once."""

    def __init__(self, array: Any, box: list[range]) -> None:
        self.shape, self._box = shape_of(array), box
        strips = _strips(array, box)
        self._cells = _read_box(array, strips[0])
        if len(strips) > 1:
            first, self._cells = self._cells, np.empty([len(cells) for cells in box], self._cells.dtype)
            for number, strip in enumerate(strips):
                inside = (
                    slice(own.start - cells.start, own.stop - cells.start)
                    for own, cells in zip(strip, box, strict=True)
                )
                self._cells[tuple(inside)] = _read_box(array, strip) if number else first
        self.dtype = self._cells.dtype

    def __getitem__(self, index: Any) -> np.ndarray:
        is_int = [isinstance(part, int) for part in index if part is not ...] + [False] * len(self.shape)
        inside = (
            cells.start - box.start if drops else slice(cells.start - box.start, cells.stop - box.start)
            for cells, box, drops in zip(_bounds(index, self.shape), self._box, is_int, strict=False)
        )
        return self._cells[(*inside, ...)]


def _is_from(x: Any, package: str, name: str) -> bool:
    return package in sys.modules and isinstance(x, getattr(sys.modules[package], name))


def _is_on_worker() -> bool:
    try:
        return "distributed" in sys.modules and sys.modules["distributed"].get_worker() is not None
    except ValueError:
        return False


def is_zarr(x: Any) -> bool:
    return _is_from(x, "zarr", "Array")


def locations(x: Any) -> list[Any]:
    """Where an array's data is: a path, which for HDF5 goes on inside the file; or an in-memory store and name."""
    if is_zarr(x):
        root = getattr(x.store, "root", None)
        return [
            Path(root, x.path).resolve()
            if root
            else (getattr(x.store, "path", None) or id(getattr(x.store, "_store_dict", x.store)), x.path)
        ]
    if _is_from(x, "h5py", "Dataset"):
        return [Path(x.file.filename).resolve() / (x.name or "").lstrip("/")]
    if _is_from(x, "dask.array", "Array"):
        held = (
            getattr(node, "value", node)
            for layer in x.dask.layers.values()
            if layer.is_materialized()
            for node in layer.values()
        )
        return [place for value in held if hasattr(value, "shape") for place in locations(value)]
    name = getattr(x, "filename", None) or getattr(x, "file_like", None)  # A memmap, or a nibabel proxy.
    return [Path(name).resolve()] if isinstance(name, str | os.PathLike) else []


def overlaps(a: Any, b: Any) -> bool:
    if isinstance(a, Path) and isinstance(b, Path):
        return a.is_relative_to(b) or b.is_relative_to(a)
    return bool(a == b)


def is_whole_memmap(x: Any) -> bool:
    return isinstance(x, np.memmap) and isinstance(x.base, mmap.mmap) and x.mode != "c"


@dataclass(frozen=True)
class Reference:
    """Unpickles as the array itself, opened afresh."""

    reopen: Callable[[], Any]

    def __reduce__(self) -> tuple[Any, ...]:
        return self.reopen, ()


def _open_hdf5(filename: str, name: str) -> Any:
    return importlib.import_module("h5py").File(filename, "r")[name]


def by_reference(x: Any, mode: Any = "r") -> Any:
    """What to send to a worker for `x`. Pickle would copy a memmap's contents, and refuses an HDF5 dataset."""
    if is_whole_memmap(x):
        order: Any = "C" if x.flags.c_contiguous else "F"
        return Reference(partial(np.memmap, x.filename, x.dtype, mode, x.offset, x.shape, order))
    if _is_from(x, "h5py", "Dataset"):
        return Reference(partial(_open_hdf5, os.path.abspath(x.file.filename), x.name))
    if is_zarr(x) and (root := getattr(x.store, "root", None)):  # A worker may have another working directory.
        return Reference(partial(sys.modules["zarr"].open_array, str(Path(root).resolve()), path=x.path, mode=mode))
    return x
