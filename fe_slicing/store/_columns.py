"""The sweeps behind a lazy result, which are paused between reads.

A read is divided into *columns*. A column is computed one band of rows at a time, along one split. Its sweep pauses
when the read is served, so a later read that continues from there runs no piece again.
"""

import itertools
import math
import threading
from bisect import bisect_left
from collections.abc import Iterator
from typing import Any

import numpy as np

from fe_slicing.backend import _dtypes as dtypes
from fe_slicing.backend._gradients import differentiable
from fe_slicing.backend._threads import thread_modes
from fe_slicing.config._arguments import Key
from fe_slicing.engine._group import Group
from fe_slicing.engine._mergers import Mergers
from fe_slicing.engine._sinks import Block
from fe_slicing.engine._workers import Workers
from fe_slicing.geometry._grid import consecutive
from fe_slicing.store._blocks import Blocks, Watch
from fe_slicing.store._budget import Sizes
from fe_slicing.store._targets import Name, Owned, Target

_BAND_BYTES = 1 << 26  # A larger read is computed in several bands, so that no second copy of it exists.
_MOST_COLUMNS = 256


class Columns:
    """The columns of one lazy call, shared by all its outputs. The most recent are kept, up to half of the budget."""

    def __init__(self, blocks: Blocks, memory: int, sizes: Sizes) -> None:
        self.blocks, self._memory, self._sizes, splits = blocks, memory, sizes, blocks.splits
        along = next((n for n, split in enumerate(splits) if split.overlaps), 0)
        self._along = along if splits and splits[along].is_ordered else -1  # With -1, a column is one block.
        if blocks.job.skips_by_value and blocks.job.ordered_by:
            cause = "with skip or nodata, a lazy result cannot tell whether it is read in order"
            blocks.check_any_order(cause, "Use store, and read its result.")
        self._kept: list[_Column] = []
        self._lock, self._modes = threading.Lock(), thread_modes()
        # The next piece if the model is called in order; or None once a check has shown that order does not matter.
        self._next_piece: int | None = blocks.first[0].indices[-1] + 1 if blocks.first else -1

    def __reduce__(self) -> tuple[Any, ...]:
        return Columns, (self.blocks, self._memory, self._sizes)

    def _watch_order(self, group: Group, _: object) -> None:
        if self._next_piece is None or (self.blocks.first and group is self.blocks.first[0]):
            return
        expected, self._next_piece = self._next_piece, group.indices[-1] + 1
        job = self.blocks.job
        may_have_gaps = job.skips_by_value
        has_gaps = not may_have_gaps and len(job.unmasked(range(max(0, expected), self._next_piece))) != len(group)
        if has_gaps or not 0 <= expected <= group.indices[0]:
            self._next_piece = -1  # If the check raises, later reads are checked again.
            self.blocks.check_any_order("this lazy result is read out of order", "Use store, and read its result.")
            self._next_piece = None

    def read(self, name: Name, cells: list[range], out: np.ndarray) -> None:
        """Fill `out` with these cells of one output."""
        blocks, target, used = self.blocks, self.blocks.targets[name], set()
        with self._lock, self._modes(), differentiable(False), blocks.function.threads(blocks.job) as workers:
            for box in itertools.product(*self._parts(target, cells)):
                column = self._taken(box)  # Put back only on success, since an error leaves its sweep half done.
                for owned, values in column.bands(box, workers):
                    shared = list(map(_shared_cells, cells, target.region(owned)))
                    out[tuple(own for own, _ in shared)] = values[name][tuple(own for _, own in shared)]
                self._kept = [*self._kept, column][-_MOST_COLUMNS:]
                used.add(id(column))
                while len(self._kept) > 1 and 2 * sum(own.bytes_held for own in self._kept) > self._memory:
                    del self._kept[0]
            self._kept = [column for column in self._kept if id(column) in used or not column.has_ended]

    def _taken(self, box: Owned) -> "_Column":
        """A kept column that can give this box without running a piece again, or else a new one."""
        found = next((column for column in self._kept if column.serves(box)), None)
        self._kept = [column for column in self._kept if column is not found and (found or not column.is_across(box))]
        band_bytes = min(_BAND_BYTES, self._memory // 4)
        return found or _Column(self.blocks, box, self._along, self._sizes, band_bytes, self._watch_order)

    def _parts(self, target: Target, cells: list[range]) -> Iterator[list[range]]:
        """For each split, the pieces that own these cells, in parts that are no wider than a column may be."""
        for n, (split, (axis, _, step, _)) in enumerate(zip(self.blocks.splits, target.tracks, strict=True)):
            own, last = cells[axis], split.owners - 1
            numbers: Any = range(min(own[0] // step, last), min(own[-1] // step, last) + 1)
            if own.step > step:  # Some pieces in between own none of the cells.
                numbers = sorted({min(cell // step, last) for cell in own})
            runs = (range(numbers[run.start], numbers[run.stop - 1] + 1) for run in consecutive(numbers))
            width = 1 if n < self._along else last + 1 if n == self._along else self._sizes[n]
            parts = (run[start : start + width] for run in runs for start in range(0, len(run), width))
            yield [range(part.start, split.axis.count) if part.stop > last else part for part in parts]


def _shared_cells(cells: range, block: slice) -> tuple[slice, slice]:
    """The overlap of `cells` and `block` on one axis, as a slice into `cells` and a slice into the block."""
    start, stop = bisect_left(cells, block.start), bisect_left(cells, block.stop)
    inside = cells[start:stop] or range(block.start, block.start)
    return slice(start, stop), slice(inside.start - block.start, inside.stop - block.start, inside.step)


class _Finished(dict[Owned, dict[Name, np.ndarray]]):
    """The sink of a column: each output's values in each finished band."""

    def __init__(self, blocks: Blocks) -> None:
        self._blocks = blocks

    def write(self, block: Block, values: dict[Key, Any], mergers: Mergers) -> None:
        self[block.name] = self._blocks.results(block, values, mergers).values


class _Column:
    """A sweep from the start of a box to the end of the split `along`. If that is -1, the box is its only band.

    Bands are as thick as the box, so that a small read computes little. `sizes` and `band_bytes` limit the thickness.
    """

    def __init__(self, blocks: Blocks, box: Owned, along: int, sizes: Sizes, band_bytes: int, watch: Watch) -> None:
        self._blocks, self._box, self._along, self._finished = blocks, box, along, _Finished(blocks)
        self._band_bytes, whole = band_bytes, box
        if along >= 0:
            row_bytes = max(1, self._bytes_in(self._with_rows(box[along][:1])))
            self._thickness = max(1, min(len(box[along]), sizes[along], band_bytes // row_bytes))
            whole = self._with_rows(range(box[along].start, blocks.splits[along].axis.count))
        self._next: Owned | None = next(self._bands_from(box))  # The first band that is not finished.
        bands = map(blocks.block, self._bands_from(box))
        _, self._sweep = blocks.start(bands, blocks.block(whole).indices, self._finished, blocks.job.data, watch)

    def _rows(self, box: Owned) -> range:
        return box[self._along] if self._along >= 0 else range(1)

    def _with_rows(self, rows: range) -> Owned:
        return tuple(rows if n == self._along else part for n, part in enumerate(self._box))

    def _bands_from(self, box: Owned) -> Iterator[Owned]:
        """The bands from the one in which `box` begins to the end of the column."""
        if self._along < 0:
            return iter([self._box])
        row = self._rows(box).start
        first = row - (row - self._rows(self._box).start) % self._thickness
        return map(self._with_rows, self._blocks.splits[self._along].blocks(self._thickness, first))

    def _bands_holding(self, box: Owned) -> Iterator[Owned]:
        return itertools.takewhile(lambda band: self._rows(band).start < self._rows(box).stop, self._bands_from(box))

    def _bytes_in(self, owned: Owned) -> int:
        return sum(math.prod(t.shape_in(owned)) * dtypes.bits(t.dtype) // 8 for t in self._blocks.targets.values())

    @property
    def has_ended(self) -> bool:
        return self._next is None

    @property
    def bytes_held(self) -> float:
        """The bytes of the finished bands, plus one row of pieces' results as an estimate for the open bands."""
        row = 0 if self.has_ended else math.prod(map(len, self._with_rows(range(1))))
        return sum(map(self._bytes_in, self._finished)) + row * self._blocks.piece_cells * self._blocks.width

    def is_across(self, box: Owned) -> bool:
        """Whether the box has the same range as this column on every split other than `along`."""
        return self._with_rows(self._rows(box)) == box

    def serves(self, box: Owned) -> bool:
        """Whether the column has already computed the box, or can continue into it without computing other cells."""
        around = zip(self._with_rows(self._rows(box)), box, strict=True)
        is_inside = all(ours.start <= own.start and own.stop <= ours.stop for ours, own in around)
        if not is_inside or self._rows(box).start < self._rows(self._box).start:
            return False
        missing = next((band for band in self._bands_holding(box) if band not in self._finished), None)
        return missing is None or (missing == self._next and self.is_across(box))

    def bands(self, box: Owned, workers: Workers | None) -> Iterator[tuple[Owned, dict[Name, np.ndarray]]]:
        """Yield the bands that hold the box, computing them as needed.

        Bands before the box are freed. Bands already yielded are freed too, once they exceed `band_bytes`.
        """
        first = next(self._bands_holding(box))
        for band in self._bands_holding(box):
            earlier = [own for own in self._finished if self._rows(own).start < self._rows(band).start]
            for own in earlier:
                is_too_much = len(earlier) * self._bytes_in(own) > self._band_bytes
                if is_too_much or self._rows(own).start < self._rows(first).start:
                    del self._finished[own]
            while self._next is not None and (band not in self._finished or self._next in self._finished):
                self._sweep.run(workers, max(self._blocks.block(self._next).indices[-1:], default=-1))
                self._next = next(itertools.islice(self._bands_from(self._next), 1, None), None)
            yield band, self._finished[band]
