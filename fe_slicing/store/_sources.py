"""Reading the part of a lazy array that a block needs, at once."""

import itertools
import math
import sys
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from fe_slicing.backend._functions import to_number
from fe_slicing.backend._places import as_tensor, cells_of, index_within, shape_of
from fe_slicing.store._locations import is_from, is_zarr

_MOST_DECODED_BYTES = 1 << 25


def _bounds(index: Any, shape: tuple[int, ...]) -> list[range]:
    return [range(cells, cells + 1) if isinstance(cells, int) else cells for cells in cells_of(index, shape)]


class Footprint:
    """Stands in for an array, and notes what is read from it: each box if `is_sparse`, else one around them all."""

    def __init__(self, array: Any, is_sparse: bool) -> None:
        self.array, self.shape, self.dtype, self._is_sparse = array, shape_of(array), np.dtype(float), is_sparse
        self.boxes: list[list[range]] = []

    def __getitem__(self, index: Any) -> np.ndarray:
        bounds = _bounds(index, self.shape)
        if self.boxes and not self._is_sparse:
            pairs = zip(bounds, self.boxes.pop(), strict=True)
            bounds = [range(min(a.start, b.start), max(a.stop, b.stop)) for a, b in pairs]
        self.boxes.append(bounds)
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


def _stretches(spans: Sequence[range]) -> list[range]:
    """The same cells, in as few spans as can be."""
    found: list[range] = []
    for span in sorted(spans, key=lambda span: span.start):
        if found and span.start <= found[-1].stop:
            found[-1] = range(found[-1].start, max(span.stop, found[-1].stop))
        else:
            found.append(range(span.start, span.stop))
    return found


def _disjoint(boxes: Sequence[Sequence[range]]) -> list[list[range]]:
    """The same cells, in boxes that do not overlap."""
    if len(boxes[0]) == 1:
        return [[span] for span in _stretches([box[0] for box in boxes])]
    edges = sorted({edge for box in boxes for edge in (box[0].start, box[0].stop)})
    bands: list[set[tuple[range, ...]]] = [set() for _ in edges[1:]]
    for first, *rest in boxes:
        for band in bands[bisect_right(edges, first.start) - 1 : bisect_right(edges, first.stop) - 1]:
            band.add(tuple(rest))
    found, start = [], 0
    for sections, run in itertools.groupby(_disjoint(list(band)) if band else [] for band in bands):
        stop = start + len(list(run))
        found += [[range(edges[start], edges[stop]), *section] for section in sections]
        start = stop
    return found


def _to_chunks(span: range, chunk: int, limits: range) -> range:
    return range(max(span.start - span.start % chunk, limits.start), min(span.stop + -span.stop % chunk, limits.stop))


class Slab:
    """Some boxes of a lazy array, read at once so that each compressed chunk is decoded once.

    They lie in one array, from which the stretches of each axis that no box touches are left out.
    """

    def __init__(self, array: Any, boxes: Sequence[Sequence[range]]) -> None:
        self.shape, self._spans = shape_of(array), [_stretches(spans) for spans in zip(*boxes, strict=True)]
        self._offsets = [list(itertools.accumulate(map(len, spans), initial=0)) for spans in self._spans]
        chunks = array.chunks if is_zarr(array) else ()
        chunk_bytes = math.prod(chunks) * array.dtype.itemsize if chunks else 0
        if len(boxes) > 1:
            units = array.chunks if chunks or is_from(array, "h5py", "Dataset") else None
            boxes = _disjoint([self._widened(box, units) for box in boxes] if units else boxes)
        strips = [strip for box in boxes for _, strip in in_whole_chunks(box, chunks, chunk_bytes, _MOST_DECODED_BYTES)]
        self._cells = read_box(array, strips[0])
        if len(strips) > 1:
            first = to_number(self._cells)
            self._cells = np.empty([offsets[-1] for offsets in self._offsets], first.dtype)
            for number, strip in enumerate(strips):
                index = tuple(slice(cells.start, cells.stop) for cells in strip)
                self._cells[self._within(index)] = to_number(read_box(array, strip)) if number else first
        self.dtype = self._cells.dtype

    def _numbers(self, box: Sequence[range]) -> list[int]:
        """On each axis, the stretch that a box lies in."""
        pairs = zip(self._spans, box, strict=True)
        return [bisect_right(spans, cells.start, key=lambda span: span.start) - 1 for spans, cells in pairs]

    def _widened(self, box: Sequence[range], chunks: Sequence[int]) -> list[range]:
        limits = [spans[number] for spans, number in zip(self._spans, self._numbers(box), strict=True)]
        return list(map(_to_chunks, box, chunks, limits))

    def _within(self, index: Any) -> tuple[Any, ...]:
        each = zip(self._spans, self._offsets, self._numbers(_bounds(index, self.shape)), strict=True)
        return index_within(index, self.shape, [spans[n].start - offsets[n] for spans, offsets, n in each])

    def __getitem__(self, index: Any) -> np.ndarray:
        return self._cells[self._within(index)]


def _is_on_worker() -> bool:
    try:
        return "distributed" in sys.modules and sys.modules["distributed"].get_worker() is not None
    except ValueError:
        return False
