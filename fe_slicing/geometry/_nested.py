"""One slicer inside another: the plan, and its reader."""

import itertools
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from fe_slicing import nest
from fe_slicing.backend._places import in_memory, shape_of
from fe_slicing.config._arguments import Key
from fe_slicing.errors import SlicingError, blame
from fe_slicing.geometry._boxes import tiling_of
from fe_slicing.geometry._parts import Block
from fe_slicing.geometry._piece import Piece, Window
from fe_slicing.geometry._plan import MOST_PIECES, Plan, Shape, check_count, input_shape, levels_of
from fe_slicing.geometry._reader import Data, Reader, ReadOptions

# Opens one level's reader on a batch, with a plan that was made earlier or else a new one.
Opener = Callable[[Data, ReadOptions, Plan | None], Reader]


class NestedPlan(Plan):
    """`inner` holds a plan for each piece of `outer`. `cuts_twice` says that both cut the first key."""

    def __init__(self, outer: Plan, inner: list[Plan], cuts_twice: bool) -> None:
        self.outer, self.inner, self.cuts_twice = outer, inner, cuts_twice
        self._fe_shape = outer._fe_shape
        self._starts = list(itertools.accumulate(map(len, inner), initial=0))

    def __len__(self) -> int:
        return self._starts[-1]

    def indices_in(self, outer: int) -> range:
        return range(self._starts[outer], self._starts[outer + 1])

    def any_in(self, flags: np.ndarray) -> np.ndarray:
        """From a flag for each piece, one for each outer piece."""
        return np.logical_or.reduceat(flags, self._starts[:-1])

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
        piece = self.placed(outer, self.inner[outer].piece(inner)) if self.cuts_twice else self.outer.piece(outer)
        return replace(piece, index=self._starts[outer] + inner)

    def placed(self, outer: int, piece: Piece) -> Piece:
        """A piece of the inner plan at `outer`, in this plan's coordinates."""
        return self.outer._fe_placed(outer, piece) if self.cuts_twice else piece

    def weight(self, index: int) -> float:
        outer, inner = self.split(index)
        plan = self.inner[outer]
        return self.outer.weight(outer) / (plan._fe_whole_weight or 1) * plan.weight(inner)

    @property
    def _fe_whole_weight(self) -> float:
        return self.outer._fe_whole_weight

    def _fe_placed(self, index: int, inner: Piece) -> Piece:
        outer, middle = self.split(index)
        return self.outer._fe_placed(outer, self.inner[outer]._fe_placed(middle, inner) if self.cuts_twice else inner)

    def _fe_padded_shape(self, index: int) -> Shape:
        outer, inner = self.split(index)
        if not self.cuts_twice:
            return self.outer._fe_padded_shape(outer)
        return self.outer._fe_on_input_axes(outer, self.inner[outer]._fe_padded_shape(inner))

    def _fe_levels(self, index: int) -> list[tuple[Plan, int]]:
        outer, inner = self.split(index)
        return [*self.outer._fe_levels(outer), *self.inner[outer]._fe_levels(inner)]

    def _fe_plans(self) -> list[list[Plan]]:
        inner = [plan._fe_plans() for plan in {id(plan): plan for plan in self.inner}.values()]
        return [*self.outer._fe_plans(), *(list(itertools.chain(*level)) for level in zip(*inner, strict=True))]

    def _fe_summary(self) -> str:
        return f"{super()._fe_summary()}: {self.outer._fe_summary()}, the first cut into {self.inner[0]._fe_summary()}"


class NestedReader(Reader):
    """Reads one outer piece at a time, and the inner pieces of that.

    Args:
        name: The slicer's, for errors.
        open_outer: Opens the outer level's reader.
        open_inner: Opens the inner level's, on a batch that holds one outer piece.
        data: The keys that either level cuts.
        batch: All keys.
        options: How to read them.
        plan: One that was made earlier for this batch.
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
        self.name, self.data, self._batch, self._blocks = name, data, batch, options.blocks
        self._open_inner, self._is_planned = open_inner, is_planned
        depth = 0 if plan is None else len(levels_of(plan.outer))
        self._options = replace(options, blocks=options.blocks[depth:])
        outer_options = replace(options, lazily=True, blocks=options.blocks[:depth])
        self._outer = open_outer(batch, outer_options, None if plan is None else plan.outer)
        self.plan = self._surveyed() if plan is None else plan
        self.count = len(indices_in(self.plan, options.blocks))

    def _surveyed(self) -> NestedPlan:
        """Plan every outer piece before the model runs. Equal shapes share a plan that depends on nothing else."""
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
                self._check_count(total, total * self._outer.count // (len(plans) + many))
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

    def _check_count(self, total: int, estimate: int) -> None:
        try:
            check_count(estimate if estimate > 2 * MOST_PIECES else total)
        except SlicingError as error:
            blame(error, self.name)
            raise

    def indices(self, positions: range) -> Sequence[int]:
        return indices_in(self.plan, self._blocks)[positions.start : positions.stop]

    def pieces(self, kept: np.ndarray | None = None) -> Iterator[tuple[int, Data, bool]]:
        for outer, piece, is_outer_skipped in self._outer.pieces(None if kept is None else self.plan.any_in(kept)):
            self._inner = inner = self._opened(outer, piece)
            first = self.plan.indices_in(outer).start
            passed = {
                key: value if self._options.lazily else nest.map_leaves(in_memory, value)
                for key, value in piece.items()
                if key not in inner.data
            }
            for index, data, is_skipped in inner.pieces(
                None if kept is None else kept[first : first + len(inner.plan)]
            ):
                yield first + index, {**passed, **data}, is_outer_skipped or is_skipped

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
        self.plan.inner[outer] = inner.plan  # Its merger goes by the cut that the model sees.
        return inner

    def must_merge_after(self, index: int) -> bool:
        """A plugin that cannot plan may keep the shape of what it last cut, and needs it to merge those pieces."""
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

    Each comes with its own piece, and with the input's axis for each axis of the array that it cuts.
    """
    axes: Sequence[int] = range(len(input_shape(plan)))
    outer: tuple[Plan, Piece] | None = None
    for level, number in _levels_that_cut(plan, index):
        piece = level.piece(number)
        if outer is not None:
            axes = [axes[at] for at in outer[0]._fe_kept_axes(outer[1], len(piece.window))]
        yield level, piece, axes
        outer = level, piece


def _levels_that_cut(plan: Plan, index: int) -> list[tuple[Plan, int]]:
    if not isinstance(plan, NestedPlan):
        return [(plan, index)]
    outer, inner = plan.split(index)
    levels = _levels_that_cut(plan.outer, outer)
    return levels + _levels_that_cut(plan.inner[outer], inner) if plan.cuts_twice else levels


def indices_in(plan: Plan, blocks: Sequence[Block]) -> Sequence[int]:
    """The pieces that a block needs."""
    if not any(block.owned for block in blocks):
        return range(len(plan))
    if not isinstance(plan, NestedPlan):
        part = tiling_of(plan).restricted(blocks[0])
        return list(map(part.index_of, range(len(part))))
    depth, inner = len(levels_of(plan.outer)), dict[int, Sequence[int]]()
    found: list[int] = []
    for outer in indices_in(plan.outer, blocks[:depth]):
        if id(own := plan.inner[outer]) not in inner:
            inner[id(own)] = indices_in(own, blocks[depth:])
        found += map(plan.indices_in(outer).__getitem__, inner[id(own)])
    return found


def block_window(plan: Plan, blocks: Sequence[Block]) -> Window:
    """The cells of the plan's input that a block stands for. Only chunks have levels inside them that are divided."""
    window = [slice(0, length) for length in input_shape(plan)]
    axes = list(range(len(window)))
    for depth, (level, _) in enumerate(levels_of(plan)):
        if not any(block.owned for block in blocks[depth:]):
            break
        tiling = tiling_of(level)
        for number, (at, axis) in enumerate(tiling.axes.items()):
            if number in blocks[depth].owned:
                window[axes[at]] = slice(*blocks[depth].cells(number, axis))
        axes = [axis for at, axis in enumerate(axes) if at not in tiling.dropped]
    return tuple(window)
