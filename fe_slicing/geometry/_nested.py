"""The plan and the reader of one slicer inside another, and functions that follow a piece through all the levels."""

import itertools
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from fe_slicing import nest
from fe_slicing.backend._places import in_memory, shape_of
from fe_slicing.config._arguments import Key
from fe_slicing.errors import SlicingError, blaming
from fe_slicing.geometry._boxes import tiling_of
from fe_slicing.geometry._chain import ChainPlan, shifted
from fe_slicing.geometry._grid import grid_of
from fe_slicing.geometry._parts import Region
from fe_slicing.geometry._piece import Piece, Window
from fe_slicing.geometry._plan import (
    BuiltInPlan,
    Plan,
    Shape,
    check_count,
    geometry_of,
    has_foreign_cut,
    input_shape,
    levels_of,
)
from fe_slicing.geometry._reader import Data, Reader, ReadOptions

# Opens one level's reader on a batch, with a plan that was made earlier or else a new one.
Opener = Callable[[Data, ReadOptions, Plan | None], Reader]


class NestedPlan(BuiltInPlan):
    """`inner` holds a plan for each piece of `outer`. `cuts_twice` says that both levels cut the first key."""

    def __init__(self, outer: Plan, inner: list[Plan], cuts_twice: bool) -> None:
        self.outer, self.inner, self.cuts_twice = outer, inner, cuts_twice
        self.shape = input_shape(outer)
        self._starts = list(itertools.accumulate(map(len, inner), initial=0))

    def __len__(self) -> int:
        return self._starts[-1]

    def indices_in(self, outer: int) -> range:
        return range(self._starts[outer], self._starts[outer + 1])

    def split(self, index: int) -> tuple[int, int]:
        """The outer piece that a piece belongs to, and its index there."""
        index = range(len(self))[index]
        outer = bisect_right(self._starts, index) - 1
        return outer, index - self._starts[outer]

    def split_all(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """`split`, for many pieces."""
        first, last = (self.split(int(index))[0] for index in (indices.min(), indices.max()))
        starts = np.array(self._starts[first : last + 1])
        outer = np.searchsorted(starts, indices, "right") - 1
        return first + outer, indices - starts[outer]

    def window(self, index: int) -> Window:
        return self.piece(index).window

    def cut(self, array: Any, index: int) -> Any:
        outer, inner = self.split(index)
        piece = self.outer.cut(array, outer)
        return self.inner[outer].cut(piece, inner) if self.cuts_twice else piece

    def piece(self, index: int) -> Piece:
        outer, inner = self.split(index)
        piece = self.in_whole(outer, self.inner[outer].piece(inner)) if self.cuts_twice else self.outer.piece(outer)
        return replace(piece, index=self._starts[outer] + inner)

    def in_whole(self, outer: int, piece: Piece) -> Piece:
        """A piece of the inner plan at `outer`, in this plan's coordinates."""
        return geometry_of(self.outer).placed(outer, piece) if self.cuts_twice else piece

    def weight(self, index: int) -> float:
        outer, inner = self.split(index)
        plan = self.inner[outer]
        return self.outer.weight(outer) / (geometry_of(plan).whole_weight or 1) * plan.weight(inner)

    @property
    def whole_weight(self) -> float:
        return geometry_of(self.outer).whole_weight

    def placed(self, index: int, inner: Piece) -> Piece:
        outer, middle = self.split(index)
        in_outer = geometry_of(self.inner[outer]).placed(middle, inner) if self.cuts_twice else inner
        return geometry_of(self.outer).placed(outer, in_outer)

    def padded_shape(self, index: int) -> Shape:
        outer, inner = self.split(index)
        if not self.cuts_twice:
            return geometry_of(self.outer).padded_shape(outer)
        return geometry_of(self.outer).on_input_axes(outer, geometry_of(self.inner[outer]).padded_shape(inner))

    def levels(self, index: int) -> list[tuple[Plan, int]]:
        outer, inner = self.split(index)
        return levels_of(self.outer, outer) + levels_of(self.inner[outer], inner)

    def plans(self) -> list[list[Plan]]:
        inner = [geometry_of(plan).plans() for plan in {id(plan): plan for plan in self.inner}.values()]
        return geometry_of(self.outer).plans() + [list(itertools.chain(*level)) for level in zip(*inner, strict=True)]

    def summary(self) -> str:
        outer, inner = (geometry_of(plan).summary() for plan in (self.outer, self.inner[0]))
        return f"{super().summary()}: {outer}, the first cut into {inner}"


class NestedReader(Reader):
    """Reads one outer piece at a time, and then its inner pieces.

    Args:
        name: The slicer's name, for errors.
        open_outer: Opens the outer level's reader.
        open_inner: Opens the inner level's reader, on a batch that holds one outer piece.
        data: The keys that either level cuts.
        batch: All keys.
        options: How to read them.
        plan: A plan that was made earlier for this batch, or None to make one.
        is_planned: Whether the inner level can plan without cutting. If not, it cuts each outer piece twice.
    """

    plan: NestedPlan

    def __init__(
        self,
        name: str,
        open_outer: Opener,
        open_inner: Opener,
        data: Data,
        batch: Data,
        options: ReadOptions,
        plan: Any,
        is_planned: bool,
    ) -> None:
        self.name, self.data, self._batch, self._options = name, data, batch, options
        self._open_inner, self._is_planned = open_inner, is_planned
        self._outer = open_outer(batch, replace(options, lazily=True), None if plan is None else plan.outer)
        self.plan = self._surveyed() if plan is None else plan
        self.count = len(self.plan)
        if self._sends_outer_pieces():
            self._outer = open_outer(batch, options, self.plan.outer)

    def _sends_outer_pieces(self) -> bool:
        """Whether the outer level should upload the input to the device, so that overlapping cells are sent once."""
        options, plan = self._options, self.plan
        if options.lazily or not self._is_planned or not options.sends_to_device(self.data):
            return False
        grids = filter(None, (grid_of(level) for level, _ in levels_of(plan.outer)))
        overlaps = any(grid.has_halos or grid.depth > 1 for grid in grids)
        return overlaps and not has_foreign_cut(plan)

    def _surveyed(self) -> NestedPlan:
        """Plan every outer piece before the model runs. If a plan depends only on shapes, equal pieces share it."""
        plans: list[Plan] = []
        shared: dict[Any, Plan] = {}
        total = 0
        for indices, unread in self._outer.alike() if self._is_planned else Reader.alike(self._outer):
            while len(plans) < indices.stop:
                piece = unread(len(plans))
                shapes = tuple(shape_of(leaf) for leaf in nest.leaves(dict(piece)))
                plan, is_shared = (shared[shapes], True) if shapes in shared else self._planned(len(plans), piece)
                many = indices.stop - len(plans) if is_shared else 1
                total += many * len(plan)
                with blaming(self.name):
                    check_count(total, total * self._outer.count // (len(plans) + many))
                plans += [shared.setdefault(shapes, plan)] * many if is_shared else [plan]
        return NestedPlan(self._outer.plan, plans, next(iter(self._outer.data)) in self._inner.data)

    def _planned(self, index: int, piece: Data) -> tuple[Plan, bool]:
        """The inner plan for one outer piece, and whether it follows from the shapes alone."""
        options, looked = self._options, []

        def seed() -> tuple[int, ...]:
            looked.append("seed")
            return _inner_seed(options, index)

        def on_read() -> None:
            looked.append("data")
            options.on_read()

        watched = replace(options, bound_for=None, seed=seed, on_read=on_read)
        self._inner = self._open_inner({**self._batch, **piece}, watched, None)
        return self._inner.plan, self._is_planned and not looked

    def pieces(self, indices: Sequence[int] | None = None) -> Iterator[tuple[int, Data, bool]]:
        if not (indices := range(self.count) if indices is None else indices):
            return
        outers: Sequence[int] = range(self.plan.split(indices[0])[0], self.plan.split(indices[-1])[0] + 1)
        if not isinstance(indices, range):
            outers = np.unique(self.plan.split_all(np.array(indices))[0]).tolist()
        for outer, piece, is_outer_skipped in self._outer.pieces(outers):
            self._inner = inner = self._opened(outer, piece)
            span = self.plan.indices_in(outer)
            own = indices[bisect_left(indices, span.start) : bisect_left(indices, span.stop)]
            passed = {
                key: value if self._options.lazily else nest.map_leaves(in_memory, value)
                for key, value in piece.items()
                if key not in inner.data
            }
            for index, data, is_skipped in inner.pieces(shifted(own, -span.start)):
                yield span.start + index, {**passed, **data}, is_outer_skipped or is_skipped

    def _opened(self, outer: int, piece: Data) -> Reader:
        batch, plan = {**self._batch, **piece}, self.plan.inner[outer]
        if self._is_planned:
            return self._open_inner(batch, self._options, plan)
        inner = self._open_inner(batch, replace(self._options, seed=partial(_inner_seed, self._options, outer)), None)
        if inner.count != len(plan):
            raise SlicingError(
                f"{inner.name} cut one piece into {len(plan)} and then into {inner.count}. "
                "Inside a NestedSlicer, the number of pieces must be repeatable."
            )
        self.plan.inner[outer] = inner.plan  # The merger must use the plan of the pieces that the model gets.
        return inner

    def must_merge_after(self, index: int) -> bool:
        """A plugin without `_plan` may remember only its latest cut, so merge those pieces before it cuts again."""
        outer, inner = self.plan.split(index)
        is_last = inner == len(self.plan.inner[outer]) - 1
        if self._is_planned:
            return is_last and self._outer.must_merge_after(outer)
        return is_last or self._inner.must_merge_after(inner)

    def loses_first_axis(self, key: Key) -> bool:
        return any(key in level.data and level.loses_first_axis(key) for level in (self._outer, self._inner))


def _inner_seed(options: ReadOptions, outer: int) -> tuple[int, ...]:
    return (*options.seed(), outer + 1)


def cutting_levels(plan: Plan, index: int) -> Iterator[tuple[Plan, Piece, Sequence[int]]]:
    """The levels that cut a piece out of the first key, outermost first.

    Yields the level's plan, its piece, and the input axis that matches each axis of the array that the level cuts.
    """
    if isinstance(plan, ChainPlan):
        yield from cutting_levels(*plan.in_link(index))
        return
    if not isinstance(plan, NestedPlan):
        yield plan, plan.piece(index), range(len(input_shape(plan)))
        return
    outer, inner = plan.split(index)
    for level, piece, axes in cutting_levels(plan.outer, outer):
        yield level, piece, axes
    if plan.cuts_twice:
        kept = [axes[at] for at in geometry_of(level).kept_axes(piece, len(input_shape(plan.inner[outer])))]
        for level, piece, axes in cutting_levels(plan.inner[outer], inner):
            yield level, piece, [kept[at] for at in axes]


def touching(plan: Plan, region: Region) -> Sequence[int]:
    """The indices of the pieces that a region needs, in order."""
    if not any(level.owned for level in region):
        return range(len(plan))
    if not isinstance(plan, NestedPlan):
        return tiling_of(plan).restricted(region[0]).needed
    depth, inner = len(levels_of(plan.outer)), dict[int, Sequence[int]]()
    parts = []
    for outer in touching(plan.outer, region[:depth]):
        if id(own := plan.inner[outer]) not in inner:
            inner[id(own)] = touching(own, region[depth:])
        parts.append(shifted(inner[id(own)], plan.indices_in(outer).start))
    if parts and all(parts) and parts[-1][-1] - parts[0][0] < sum(map(len, parts)):
        return range(parts[0][0], parts[-1][-1] + 1)
    return list(itertools.chain(*parts))


def cells_in(plan: Plan, region: Region) -> Window:
    """The input cells that a region covers. A region divides an inner level only if the outer levels cut chunks."""
    window = [slice(0, length) for length in input_shape(plan)]
    axes = list(range(len(window)))
    for depth, (level, _) in enumerate(levels_of(plan)):
        if not any(own.owned for own in region[depth:]):
            break
        tiling = tiling_of(level)
        for number, (at, axis) in enumerate(tiling.axes.items()):
            if number in region[depth].owned:
                window[axes[at]] = slice(*region[depth].cells(number, axis))
        axes = [axis for at, axis in enumerate(axes) if at not in tiling.dropped]
    return tuple(window)


def halos_of(plan: Plan) -> dict[int, int]:
    """For each axis of the input that is cut into tiles with halos, the smallest halo of any level."""
    halos: dict[int, int] = {}
    for level, _, input_axes in cutting_levels(plan, 0):
        if (grid := grid_of(level)) is not None and grid.has_halos:
            for at, axis in zip(grid.axes, grid.whole_axes, strict=True):
                halos[input_axes[at]] = min(size := max(axis.halo), halos.get(input_axes[at], size))
    return halos


def _wraps(plan: Plan, index: int) -> bool:
    return any(
        _wraps(*level.in_link(own)) if isinstance(level, ChainPlan) else getattr(grid_of(level), "wraps", False)
        for level, own in levels_of(plan, index)
    )


def wrapped_cells(plan: Plan, index: int, axes: Collection[int]) -> dict[int, range]:
    """See `MergeContext.wrapped`."""
    if not _wraps(plan, index):
        return {}
    shape, wrapping = input_shape(plan), set()
    held, origins = [range(length) for length in shape], [0] * len(shape)
    for level, piece, input_axes in cutting_levels(plan, index):
        grid = grid_of(level)
        for at in (at for at in piece.axes if input_axes[at] in axes):
            axis = input_axes[at]
            start, stop = (origins[axis] + edge for edge in (piece.window[at].start, piece.window[at].stop))
            cells = range(max(start, held[axis].start), min(stop, held[axis].stop))
            origins[axis] += piece.origin[at]
            if grid is not None and grid.padding.modes[at] == "wrap":
                length = geometry_of(level).padded_shape(piece.index)[at]
                if held[axis] == range(shape[axis]) == range(grid.shape[at]):
                    cells = range(origins[axis], origins[axis] + length)
                    wrapping.add(axis)
                elif length > stop - start:
                    raise SlicingError(
                        f"an inner slicer has pad_mode='wrap' on axis {axis}, so it joins the two ends of an outer "
                        "piece, and would fuse objects that are far apart. Give the inner slicer another pad_mode. If "
                        "the input itself wraps around, give pad_mode='wrap' to the outermost slicer that cuts it."
                    )
            held[axis] = cells
    return {axis: held[axis] for axis in sorted(wrapping)}
