"""Planning which slabs of a lazy array to load, before anything is read.

A job is a sequence of *turns*, usually one for each piece, and each turn reads a box of the array. A *slab* is the part
of the array that is held in memory for some consecutive turns. It is made of *units*. These are the array's own chunks
if those fit in memory. Otherwise the array is divided into units at the edges of the boxes.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fe_slicing.backend._base import Shape
from fe_slicing.sources._chunks import Edges

# Gives the reads in pages. A page is two arrays: each box's turn, and each box's start and stop on each axis. Starts
# and stops may lie outside the array on an axis that wraps around.
Pages = Callable[[], Iterable[tuple[np.ndarray, np.ndarray]]]
_Flat = tuple[int, ...]  # A box, as a start and a stop for each axis.
_WORTH_A_READ = 1 << 20  # Bytes. A slab of this size is large enough to be worth a read of its own.
_LARGEST_WITHOUT_CHUNKS = 1 << 24  # Bytes. A larger read of an array without chunks would save nothing more.
_FEWEST_SLABS = 16  # Aim for at least this many slabs, so that even a small array is not read whole.
# The limit on the total size of crowded slabs (see `_divided`), in multiples of the array's size. Above it, reading
# just the boxes is faster than reading whole chunks.
_MOST_CROWDED = 4


class Schedule(NamedTuple):
    """Which slabs to read.

    Attributes:
        edges: For each axis, the cell positions at which a slab may start or stop.
        firsts: For each slab, its first turn.
        boxes: For each slab, the distinct boxes that its turns read, in units.
    """

    edges: Edges
    firsts: list[int]
    boxes: list[np.ndarray]


def schedule(
    pages: Pages, shape: Shape, chunks: Edges | None, itemsize: int, most_bytes: int, is_masked: bool
) -> Schedule:
    """Choose the slabs.

    A slab exceeds `most_bytes` only if a single box does, or if the array is one chunk of up to twice that size. With
    `is_masked`, a mask skips some pieces, so boxes are not joined and the cells between them are not read.
    """
    enough = min(_WORTH_A_READ // itemsize, math.prod(shape) // _FEWEST_SLABS)
    if chunks is not None:
        # With one chunk there is no second slab to read ahead, so the only slab may be twice as large.
        is_one_chunk = all(len(own) == 2 for own in chunks)
        most = most_bytes * (1 + is_one_chunk) // itemsize
        found, crowded = _divided(pages, chunks, enough, most)
        if crowded <= _MOST_CROWDED * math.prod(shape):
            return found
    most = most_bytes // itemsize
    if chunks is None:
        most = min(most, _LARGEST_WITHOUT_CHUNKS // itemsize, math.prod(shape) // _FEWEST_SLABS)
    listed = list(pages() if is_masked else _joined(pages, most))
    edges = list(chunks or (np.array([0, length]) for length in shape))
    for _, boxes in listed:
        edges = [np.union1d(own, boxes[:, axis] % own[-1]) for axis, own in enumerate(edges)]
    most = 0 if chunks is None else most
    return _divided(listed.__iter__, edges, most, most)[0]


def _joined(pages: Pages, most: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Replace each run of consecutive boxes by its bounding box.

    The bounding box may have at most `most` cells, and no more cells than the run's boxes have together.
    """
    for turns, boxes in pages():
        while len(turns):
            lows, highs = np.minimum.accumulate(boxes[..., 0]), np.maximum.accumulate(boxes[..., 1])
            together = np.diff(boxes).prod((1, 2), float).cumsum()
            last = np.flatnonzero((highs - lows).prod(1, float) <= np.minimum(together, most)).max(initial=0)
            yield turns[:1], np.stack([lows[last], highs[last]], -1)[None]
            turns, boxes = turns[last + 1 :], boxes[last + 1 :]


def _in_units(turns: np.ndarray, boxes: np.ndarray, edges: Edges) -> tuple[np.ndarray, np.ndarray]:
    """The boxes counted in units. A box with the same units as the box before it is left out."""
    ends = np.ascontiguousarray(boxes.transpose(1, 2, 0))  # NumPy is slow along a short last axis.
    units = np.empty_like(ends)
    for axis, own in enumerate(edges):
        laps, cells = np.divmod(ends[axis] - [[0], [1]], own[-1])
        units[axis] = laps * (len(own) - 1) + np.searchsorted(own, cells, "right") - [[1], [0]]
    is_new = np.r_[True, (units[..., 1:] != units[..., :-1]).any((0, 1))]
    return turns[is_new], units[..., is_new].transpose(2, 0, 1)


def _divided(pages: Pages, edges: Edges, enough: int, most: int) -> tuple[Schedule, float]:
    """A schedule for the units with these edges, and the total number of cells in its crowded slabs.

    A slab ends before it would exceed `most` cells. Once it has `enough` cells, it also ends where the next row of
    units begins. A slab is *crowded* if the limit ends it in the middle of a row. The total is infinite if a single
    turn needs more than `most` cells.
    """
    if not (tables := [_in_units(turns, boxes, edges) for turns, boxes in pages() if len(turns)]):
        return Schedule(edges, [], []), 0
    turns, boxes = map(np.concatenate, zip(*tables, strict=True))
    starts = np.flatnonzero(np.diff(turns, prepend=-1))
    lows, highs = np.minimum.reduceat(boxes[..., 0], starts), np.maximum.reduceat(boxes[..., 1], starts)
    swept = np.flatnonzero((np.diff(lows, axis=0) >= 0).all(0) & (highs[-1] > highs[0]))[:1].tolist()
    sizes = [np.diff(own).tolist() for own in edges]
    slab, firsts, crowded, held = _Extent(sizes), [0], 0.0, [set[_Flat]()]
    flat = list(zip(*boxes.reshape(len(boxes), -1).T.tolist(), strict=True))
    for start, stop in itertools.pairwise([*starts.tolist(), len(turns)]):
        if held[-1].issuperset(own := flat[start:stop]):
            continue
        before = slab.lengths.copy()
        slab.add(own)
        if slab.lengths != before and (cells := math.prod(before)):
            is_next_row = cells >= enough and any(slab.lengths[axis] > before[axis] for axis in swept)
            if slab.cells > most or is_next_row:
                crowded += 0 if is_next_row else cells
                firsts.append(start)
                held.append(set())
                (slab := _Extent(sizes)).add(own)
        held[-1].update(own)
        crowded = math.inf if slab.cells > most else crowded
    by_slab = [np.array(list(own)).reshape(len(own), -1, 2) for own in held]
    return Schedule(edges, turns[firsts].tolist(), by_slab), crowded


def units_in(span: Sequence[int], count: int) -> list[int]:
    return [unit % count for unit in range(*span)]


class _Extent:
    """How long a slab is on each axis, if the units that no box touches there are left out."""

    def __init__(self, sizes: list[list[int]]) -> None:
        self._sizes, self.lengths = sizes, [0] * len(sizes)
        self._spans, self._units = [set[tuple[int, int]]() for _ in sizes], [set[int]() for _ in sizes]

    @property
    def cells(self) -> int:
        return math.prod(self.lengths)

    def add(self, boxes: Iterable[_Flat]) -> None:
        for box in boxes:
            for axis, (low, high) in enumerate(zip(box[::2], box[1::2], strict=True)):
                if (low, high) not in self._spans[axis]:
                    self._spans[axis].add((low, high))
                    new = set(units_in((low, high), len(self._sizes[axis]))) - self._units[axis]
                    self._units[axis] |= new
                    self.lengths[axis] += sum(self._sizes[axis][unit] for unit in new)
