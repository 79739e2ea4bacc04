"""A plugin's windows as a table of boxes, so that the canvas can merge them and `store` can divide them."""

import contextlib
import copy
import itertools
import zlib
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Self

import numpy as np

from fe_slicing.backend._places import shape_of
from fe_slicing.errors import SlicingError
from fe_slicing.geometry._grid import GridPlan, grid_of
from fe_slicing.geometry._parts import LevelRegion
from fe_slicing.geometry._piece import Piece, Window, as_range, flipped_axes
from fe_slicing.geometry._plan import Plan, geometry_of, has_own_cut, has_own_piece, input_shape, levels_of
from fe_slicing.geometry._tracks import Span, Track
from fe_slicing.geometry._windows import WindowAxis, ceil_div


def tiling_of(plan: Plan) -> "GridPlan | Boxes":
    """The plan as a grid if it is one, and otherwise as boxes."""
    return boxes_of(plan) if (grid := grid_of(plan)) is None else grid


def boxes_of(plan: Plan) -> "Boxes":
    geometry = geometry_of(geometry_of(plan).placed_as())
    if geometry.boxes is None:
        geometry.boxes = Boxes(geometry.plan)
    return geometry.boxes


def may_overlap(plan: Plan) -> bool:
    """Whether several pieces may contribute to one output cell. True if the plan does not say where they lie."""
    try:
        return tiling_of(plan).depth > 1
    except SlicingError:
        return True


def is_known_to_overlap(plan: Plan) -> bool:
    """Like `may_overlap`, but windows that are not boxes overlap only if they hold more cells than the input."""
    with contextlib.suppress(SlicingError):
        if (tiling := tiling_of(plan)).misfit is None:
            return tiling.depth > 1
    with contextlib.suppress(SlicingError, TypeError, IndexError):
        cells = np.broadcast_to(False, input_shape(plan))
        return sum(cells[window].size for window in plan.windows) > cells.size
    return False


def shares_cores(plan: Plan, index: int) -> bool:
    """Whether, at any nesting level of this piece, a chain or a plugin's plan has cores that overlap."""
    levels = (level for level, _ in levels_of(plan, index) if grid_of(level) is None)
    return any(geometry_of(level).links[1:] or boxes_of(level).has_shared_cores for level in levels)


class _Steps(WindowAxis):
    """An axis divided into equal steps, each as long as the longest box.

    A region of a grid owns a range of pieces. Boxes come in any order, so a region owns a range of steps instead.
    """

    def needed(self, owned: range) -> range:
        return range(max(0, owned.start - 1), min(self.count, owned.stop + 1))


class Boxes:
    """The pieces of any plan whose windows are boxes. It has the members of a GridPlan that `store` and mergers use.

    Attributes:
        starts, stops: For each piece and input axis, the bounds of its window.
        origins, sizes: For each piece and input axis, where its array begins and how long it is, padding included.
        cores: The starts and the stops of the pieces' cores.
        has_own_cores: Whether the plan overrides `piece` to give other cores than the default.
        indices: The pieces' indices in the plan. After `restricted`, only the pieces that a region needs.
        rank: The rank of a piece's array.
        misfit: For an error message, why some piece is not a plain box, such as a flip. None if every piece is one.
    """

    chunks, has_halos, dropped = None, False, ()

    def __init__(self, plan: Plan) -> None:
        self.shape = input_shape(plan)
        self.starts, self.stops, self.origins = np.zeros((3, len(plan), len(self.shape)), np.int64)
        self.indices, self.cores = np.arange(len(plan)), np.zeros((2, *self.starts.shape), np.int64)
        cut, self.has_own_cores = set[int](), False
        self.misfit: str | None = None
        for index in range(len(plan)):
            piece = plan.piece(index)
            self.starts[index], self.stops[index] = _bounds(piece.window)
            self.origins[index] = np.minimum(piece.origin, self.starts[index])
            self.cores[:, index] = _bounds(piece.core)
            if has_own_piece(plan) and not self.has_own_cores:
                self.has_own_cores = piece.core != Plan.piece(plan, piece.index).core
            self.misfit = self.misfit or _misfit(piece)
            cut.update(piece.axes)
        self.sizes = self.stops - self.origins
        self.rank: int | None = None
        self._measure(plan, sorted(cut))
        if has_own_cut(plan) and self.misfit is None:
            self._check_cut(plan, sorted(cut))
        longest = self.sizes.max(0).clip(1).tolist()
        self.axes = {at: _Steps.place(self.shape[at], longest[at], longest[at], "partial") for at in sorted(cut)}
        self.whole_axes, self.largest_shape = list(self.axes.values()), tuple(longest)

    def _measure(self, plan: Plan, cut: Sequence[int]) -> None:
        """Cut an array of zeros to find `rank` and any padding after the input's end. A Piece records neither."""
        zeros = np.broadcast_to(0.0, [length or 1 for length in self.shape])
        at_end = self.stops == np.array(zeros.shape)
        for index in {0, *(np.flatnonzero(at_end[:, cut].any(1)).tolist() if has_own_cut(plan) else ())}:
            with contextlib.suppress(Exception):  # `cut` may refuse NumPy. The results' shapes are checked anyway.
                self.rank = len(shape := shape_of(plan.cut(zeros, index)))
                for at, length in zip(geometry_of(plan).kept_axes(plan.piece(index), len(shape)), shape, strict=True):
                    if at_end[index, at]:
                        self.sizes[index, at] = max(length, self.sizes[index, at])

    def _check_cut(self, plan: Plan, cut: Sequence[int]) -> None:
        for index, at in itertools.product({*range(len(plan))[:4], len(plan) - 1}, cut):
            with contextlib.suppress(Exception):  # As in `_measure`.
                if self._is_moved(plan, index, at):
                    self.misfit = (
                        f"its `cut` moves the cells of piece {index} on axis {at}, so that they do not run in "
                        "order from its origin. If it pads before them, override `piece` to give that origin"
                    )

    def _is_moved(self, plan: Plan, index: int, at: int) -> bool:
        """Whether `cut` reorders cells along axis `at`, tested on an array whose values encode their positions.

        If `cut` changes the values too, the test cannot tell, and returns False.
        """
        marks = np.arange(self.shape[at]) + 4099.25
        whole = np.broadcast_to(marks.reshape(-1, *[1] * (len(self.shape) - at - 1)), [n or 1 for n in self.shape])
        piece, start, stop = np.asarray(plan.cut(whole, index)), self.starts[index], self.stops[index]
        kept = geometry_of(plan).kept_axes(plan.piece(index), piece.ndim)
        real = piece[tuple(slice(*(np.array([start[a], stop[a]]) - self.origins[index, a])) for a in kept)]
        expected = whole[tuple(map(slice, start, stop))].reshape(real.shape)
        return bool(np.isin(marks[start[at] : stop[at]], piece).all()) and not np.array_equal(real, expected)

    def restricted(self, region: LevelRegion | None) -> Self:
        """Only the pieces that reach into a region. There may be none."""
        if region is None or not region.owned:
            return self
        touches = np.ones(len(self.starts), bool)
        for number, (at, axis) in enumerate(self.axes.items()):
            start, stop = region.cells(number, axis)
            touches &= (self.starts[:, at] < stop) & (self.stops[:, at] > start)
        own = copy.copy(self)
        own.indices = np.flatnonzero(touches)
        return own

    @property
    def needed(self) -> Sequence[int]:
        return self.indices.tolist()

    def position_of(self, index: int) -> int:
        return int(np.searchsorted(self.indices, index))

    def numbers_of(self, index: int) -> list[int]:
        return [int(self.starts[index, at]) // axis.step for at, axis in self.axes.items()]

    @cached_property
    def layers(self) -> np.ndarray:
        """A layer number for each piece of the plan. Pieces that overlap are in different layers."""
        return _layers(self.starts, self.stops)

    @cached_property
    def has_shared_cores(self) -> bool:
        """Whether cores overlap. If every window is repeated equally often, as under flips, each counts once."""
        _, firsts, repeats = np.unique(np.c_[self.starts, self.stops], return_index=True, return_counts=True, axis=0)
        chosen = firsts if len(set(repeats)) == 1 else self.indices
        starts, stops = self.cores[:, chosen]
        is_real = (stops > starts).all(1)
        return self.misfit is None and bool(is_real.any() and _layers(starts[is_real], stops[is_real]).any())

    @property
    def depth(self) -> int:
        return int(self.layers.max()) + 1

    @property
    def overhangs(self) -> bool:
        return bool((self.sizes != self.stops - self.starts).any())

    def checksum(self) -> int:
        return zlib.crc32(np.stack([self.starts, self.stops, self.origins, *self.cores]).astype("<i8").tobytes())

    def track(self, at: int, scale: Fraction, margin: tuple[int, int], cells: tuple[int, int] | None) -> "BoxTrack":
        """Where the results go on one axis of an output. With `cells`, only in that range of the input.

        `margin` cells are left out at each box's start and end, except at the input's edges. If there is a margin and
        the plan has its own cores, only the cores are kept.
        """
        length, unit = self.shape[at], scale.denominator
        if len(odd := np.flatnonzero((self.origins[:, at] % unit != 0) | (self.sizes[:, at] % unit != 0))):
            raise SlicingError(
                f"with scale={scale}, window {odd[0]} of the plan falls between output cells on axis {at}. Its start "
                f"and its length must be multiples of {unit}."
            )
        columns = (x[self.indices, at] for x in (self.starts, self.stops, self.origins, self.sizes, *self.cores))
        starts, stops, origins, sizes, *cores = columns
        if any(margin):
            inner = starts + margin[0] * (starts > 0), stops - margin[1] * (stops < length)
            starts, stops = cores if self.has_own_cores else inner
        low, high = (ceil_div(edge * scale.numerator, unit) for edge in cells or (0, length))
        scaled = (-(-x * scale.numerator // unit) for x in (starts, stops, origins, sizes, *cores))
        starts, stops, origins, sizes, *cores = scaled
        starts = np.clip(starts, low, high)
        step = ceil_div(self.largest_shape[at] * scale.numerator, unit)
        spans = starts - low, np.clip(stops, starts, high) - low, starts - origins
        return BoxTrack(high - low, step, *spans, sizes, np.stack(cores, 1) - origins[:, None])


def _bounds(window: Window) -> tuple[list[int], list[int]]:
    return [part.start or 0 for part in window], [1 if part.stop is None else part.stop for part in window]


def _misfit(piece: Piece) -> str | None:
    if not all(map(as_range, piece.window)):
        return f"piece {piece.index} is empty. A negative start counts from the end: clip it at 0"
    if flipped_axes(piece) or any(part.step not in (None, 1) for part in piece.window):
        return f"piece {piece.index} is strided or flipped, at {piece.window}. Give the slicer a _merger of its own"
    return None


def _layers(starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """A layer number for each box. Boxes that overlap are in different layers."""
    longest = (stops - starts).max(0).clip(1)
    at = int(np.argmax(stops.max(0) / longest))
    order = np.argsort(starts[:, at], kind="stable")
    starts, stops, found = starts[order], stops[order], np.zeros(len(order), np.int64)
    firsts = starts[:, at].tolist()
    for n, first in enumerate(firsts):
        near = slice(bisect_left(firsts, first - int(longest[at]) + 1), n)
        taken = found[near][((starts[near] < stops[n]) & (stops[near] > starts[n])).all(1)].tolist()
        found[n] = min(set(range(len(taken) + 1)) - set(taken))
    return found[np.argsort(order)]


@dataclass(eq=False)
class BoxTrack(Track):
    """One span for each box. Unlike a grid's spans, they come in any order."""

    length: int
    step: int
    starts: np.ndarray
    stops: np.ndarray
    offsets: np.ndarray
    sizes: np.ndarray
    cores: np.ndarray  # For each box, the start and the stop of its core within its own result.

    def __post_init__(self) -> None:
        self.count = len(self.starts)

    def size(self, index: int) -> int:
        return int(self.sizes[index])

    def span(self, index: int) -> Span:
        return Span(int(self.starts[index]), int(self.stops[index]), int(self.offsets[index]))
