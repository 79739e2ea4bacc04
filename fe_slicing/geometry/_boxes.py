"""A plugin's windows as a table of boxes, so that the canvas can merge them and `store` can divide them."""

import contextlib
import copy
import zlib
from bisect import bisect_left
from collections.abc import Sequence
from fractions import Fraction
from functools import cached_property
from typing import Self

import numpy as np

from fe_slicing.backend._places import shape_of
from fe_slicing.errors import SlicingError
from fe_slicing.geometry._grid import GridPlan, grid_of
from fe_slicing.geometry._parts import Block
from fe_slicing.geometry._piece import Piece, Window, as_range, flipped_axes
from fe_slicing.geometry._plan import Plan, has_own_cut, input_shape
from fe_slicing.geometry._tracks import Span, Track
from fe_slicing.geometry._windows import WindowAxis, ceil_div


def tiling_of(plan: Plan) -> "GridPlan | Boxes":
    """The plan as a grid if it is one, and otherwise as boxes."""
    if (grid := grid_of(plan)) is not None:
        return grid
    return vars(plan).get("_fe_boxes") or vars(plan).setdefault("_fe_boxes", Boxes(plan))


def may_overlap(plan: Plan) -> bool:
    """Whether the results of several pieces may count for one cell."""
    try:
        return tiling_of(plan).depth > 1
    except SlicingError:
        return True


def block_window(plan: Plan, block: Block | None) -> Window:
    """The cells of the plan's input that a block stands for."""
    window = [slice(0, length) for length in input_shape(plan)]
    if block is not None and block.owned:
        for number, (at, axis) in enumerate(tiling_of(plan).axes.items()):
            window[at] = slice(*block.cells(number, axis))
    return tuple(window)


class _Steps(WindowAxis):
    """An axis in steps of its longest box. Blocks own such steps, since boxes lie in no order."""

    def needed(self, owned: range) -> range:
        return range(max(0, owned.start - 1), min(self.count, owned.stop + 1))


class Boxes:
    """The pieces of any plan whose windows are boxes. It answers `store` as a GridPlan does.

    Attributes:
        starts, stops: For each piece and input axis, its window.
        origins, sizes: Likewise, where its array begins and how long that is, padding included.
        indices: The pieces' indices in the plan. A block has only some.
        rank: That of a piece's array.
    """

    chunks, has_halos = None, False

    def __init__(self, plan: Plan) -> None:
        self.shape = input_shape(plan)
        self.starts, self.stops, self.origins = np.zeros((3, len(plan), len(self.shape)), np.int64)
        self.indices = np.arange(len(plan))
        cut = set[int]()
        for index in range(len(plan)):
            piece = _box(plan, index)
            self.starts[index], self.origins[index] = [part.start for part in piece.window], piece.origin
            self.stops[index] = [1 if part.stop is None else part.stop for part in piece.window]
            cut.update(piece.axes)
        self.sizes = self.stops - self.origins
        self.rank: int | None = None
        self._measure(plan, sorted(cut))
        longest = self.sizes.max(0).tolist()
        self.axes = {at: _Steps.place(self.shape[at], longest[at], longest[at], "partial") for at in sorted(cut)}
        self.whole_axes, self.largest_shape = list(self.axes.values()), tuple(longest)

    def _measure(self, plan: Plan, cut: Sequence[int]) -> None:
        """A piece does not say how far it is padded at the end, so those at an end are cut from zeros to see."""
        zeros = np.broadcast_to(0.0, [length or 1 for length in self.shape])
        at_end = self.stops == np.array(zeros.shape)
        for index in {0, *(np.flatnonzero(at_end[:, cut].any(1)).tolist() if has_own_cut(plan) else ())}:
            with contextlib.suppress(Exception):  # Its `cut` takes no NumPy. The results' shapes are checked anyway.
                self.rank = len(shape := shape_of(plan.cut(zeros, index)))
                for at, length in zip(plan._fe_kept_axes(plan.piece(index), len(shape)), shape, strict=True):
                    if at_end[index, at]:
                        self.sizes[index, at] = max(length, self.sizes[index, at])

    def __len__(self) -> int:
        return len(self.indices)

    def restricted(self, block: Block | None) -> Self:
        """Only the pieces that reach into one block. There may be none."""
        if block is None or not block.owned:
            return self
        touches = np.ones(len(self), bool)
        for number, (at, axis) in enumerate(self.axes.items()):
            start, stop = block.cells(number, axis)
            touches &= (self.starts[:, at] < stop) & (self.stops[:, at] > start)
        own = copy.copy(self)
        own.indices = np.flatnonzero(touches)
        return own

    def index_of(self, position: int) -> int:
        return int(self.indices[position])

    def position_of(self, index: int) -> int:
        return int(np.searchsorted(self.indices, index))

    def numbers_of(self, index: int) -> list[int]:
        return [int(self.starts[index, at]) // axis.step for at, axis in self.axes.items()]

    @cached_property
    def layers(self) -> np.ndarray:
        """For each piece of the plan, a number that it shares with no piece that it overlaps."""
        at = max(self.axes, key=lambda at: self.axes[at].count, default=0)
        order = np.argsort(self.starts[:, at], kind="stable")
        starts, stops, found = self.starts[order], self.stops[order], np.zeros(len(order), np.int64)
        firsts = starts[:, at].tolist()
        for n, first in enumerate(firsts):
            near = slice(bisect_left(firsts, first - self.largest_shape[at] + 1), n)
            taken = found[near][((starts[near] < stops[n]) & (stops[near] > starts[n])).all(1)].tolist()
            found[n] = min(set(range(len(taken) + 1)) - set(taken))
        return found[np.argsort(order)]

    @property
    def depth(self) -> int:
        return int(self.layers.max()) + 1

    @property
    def overhangs(self) -> bool:
        return bool((self.sizes != self.stops - self.starts).any())

    def checksum(self) -> int:
        return zlib.crc32(np.stack([self.starts, self.stops, self.origins]).astype("<i8").tobytes())

    def track(self, at: int, scale: Fraction, margin: int, cells: tuple[int, int] | None) -> "BoxTrack":
        """Where the results go on one axis of an output, or of the block with these input `cells`.

        `margin` cells of each box are left out, on the sides where the input goes on.
        """
        length, unit = self.shape[at], scale.denominator
        if len(odd := np.flatnonzero((self.origins[:, at] % unit != 0) | (self.sizes[:, at] % unit != 0))):
            raise SlicingError(
                f"with scale={scale}, window {odd[0]} of the plan falls between output cells on axis {at}. Its start "
                f"and its length must be multiples of {unit}."
            )
        starts, stops, origins, sizes = (
            x[self.indices, at] for x in (self.starts, self.stops, self.origins, self.sizes)
        )
        starts, stops = starts + margin * (starts > 0), stops - margin * (stops < length)
        low, high = (ceil_div(edge * scale.numerator, unit) for edge in cells or (0, length))
        starts, stops, origins, sizes = (-(-x * scale.numerator // unit) for x in (starts, stops, origins, sizes))
        starts = np.clip(starts, low, high)
        step = ceil_div(self.largest_shape[at] * scale.numerator, unit)
        return BoxTrack(high - low, step, starts - low, np.clip(stops, starts, high) - low, starts - origins, sizes)


def _box(plan: Plan, index: int) -> Piece:
    piece = plan.piece(index)
    if flipped_axes(piece) or any(part.step not in (None, 1) or not as_range(part) for part in piece.window):
        raise SlicingError(
            f"piece {index} of {type(plan).__name__} is strided, flipped or empty, at {piece.window}, and only boxes "
            "can be merged here. Give the slicer a _merger of its own."
        )
    return piece


class BoxTrack(Track):
    """One span for each box. Unlike a grid's, they come in any order."""

    def __init__(
        self, length: int, step: int, starts: np.ndarray, stops: np.ndarray, offsets: np.ndarray, sizes: np.ndarray
    ) -> None:
        self.count, self.length, self.step = len(starts), length, step
        self.starts, self.stops, self._offsets, self._sizes = starts, stops, offsets, sizes

    def size(self, index: int) -> int:
        return int(self._sizes[index])

    def span(self, index: int) -> Span:
        return Span(int(self.starts[index]), int(self.stops[index]), int(self._offsets[index]))
