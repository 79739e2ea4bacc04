"""Reading the part of a lazy array that a block needs, at once."""

import itertools
import math
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from fe_slicing.backend._places import as_tensor, cells_of, index_within, shape_of
from fe_slicing.store._locations import is_from, is_zarr

_MOST_DECODED_BYTES = 1 << 25


def _bounds(index: Any, shape: tuple[int, ...]) -> list[range]:
    return [range(cells, cells + 1) if isinstance(cells, int) else cells for cells in cells_of(index, shape)]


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


def read_box(array: Any, box: Sequence[range]) -> np.ndarray:
    part = array[tuple(slice(cells.start, cells.stop) for cells in box)]
    # On a worker, a Dask array would otherwise hand its tasks back to the cluster and wait for them.
    is_on_worker = is_from(part, "dask.array", "Array") and _is_on_worker()
    return as_tensor(part.compute(scheduler="synchronous") if is_on_worker else part)


def in_whole_chunks(
    box: Sequence[range], chunks: Sequence[int], chunk_bytes: int, most_bytes: int
) -> Iterator[tuple[tuple[slice, ...], tuple[range, ...]]]:
    """The box in parts of a few chunks, each with its place in the box. Zarr would work on ten chunks at once."""
    per_axis = [[cells] for cells in box]
    if 10 * chunk_bytes > most_bytes:
        room = max(1, most_bytes // chunk_bytes)
        for axis in reversed(range(len(box))):
            cells, chunk = box[axis], chunks[axis]
            starts = range(cells.start - cells.start % chunk, cells.stop, chunk)
            per_axis[axis] = [
                range(max(start, cells.start), min(start + room * chunk, cells.stop)) for start in starts[::room]
            ]
            room = max(1, room // len(starts))
    for strip in itertools.product(*per_axis):
        pairs = zip(strip, box, strict=True)
        yield tuple(slice(own.start - cells.start, own.stop - cells.start) for own, cells in pairs), strip


class Slab:
    """One box of a lazy array, read at once so that each compressed chunk is decoded once."""

    def __init__(self, array: Any, box: list[range]) -> None:
        self.shape, self._box = shape_of(array), box
        chunks = array.chunks if is_zarr(array) else ()
        chunk_bytes = math.prod(chunks) * array.dtype.itemsize if chunks else 0
        strips = list(in_whole_chunks(box, chunks, chunk_bytes, _MOST_DECODED_BYTES))
        self._cells = read_box(array, strips[0][1])
        if len(strips) > 1:
            first, self._cells = self._cells, np.empty([len(cells) for cells in box], self._cells.dtype)
            for number, (inside, strip) in enumerate(strips):
                self._cells[inside] = read_box(array, strip) if number else first
        self.dtype = self._cells.dtype

    def __getitem__(self, index: Any) -> np.ndarray:
        return self._cells[index_within(index, self.shape, [cells.start for cells in self._box])]


def _is_on_worker() -> bool:
    try:
        return "distributed" in sys.modules and sys.modules["distributed"].get_worker() is not None
    except ValueError:
        return False
