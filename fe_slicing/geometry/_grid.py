"""Plans whose pieces form a grid over some axes."""

import copy
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any, Self

import numpy as np

from fe_slicing.backend import _dtypes as dtypes
from fe_slicing.backend._base import Tensor
from fe_slicing.backend._places import dtype_of, dtype_when_read, is_array, shape_of
from fe_slicing.backend._rows import reader
from fe_slicing.config._arguments import Key
from fe_slicing.errors import SlicingError
from fe_slicing.geometry._halos import HaloAxis
from fe_slicing.geometry._padding import Padding, read_box
from fe_slicing.geometry._parts import LevelRegion, Part
from fe_slicing.geometry._piece import Piece, Window
from fe_slicing.geometry._plan import (
    BuiltInPlan,
    Plan,
    PlanContext,
    Shape,
    check_count,
    check_padding,
    cut_lengths,
    geometry_of,
)
from fe_slicing.geometry._windows import WindowAxis

Axis = WindowAxis | HaloAxis

# `Plan.cut` has no argument for the key, but `pad_val` may differ by key. A context variable carries the key, so that
# it reaches a grid even when a plugin's plan delegates to that grid.
key_being_cut: ContextVar[Key | None] = ContextVar("key_being_cut", default=None)


def unravel(index: int, counts: Sequence[int]) -> list[int]:
    """A piece's position on each axis. Pieces come in row-major order."""
    position = [0] * len(counts)
    for axis in range(len(counts) - 1, -1, -1):
        index, position[axis] = divmod(index, counts[axis])
    return position


def runs(indices: range, counts: Sequence[int], regular: range) -> Iterator[tuple[int, int]]:
    """Split consecutive pieces into runs, each given as (first index, count).

    Neighbours on the last axis form one run if their positions are in `regular`. Any other piece is a run by itself.
    """
    index, row = indices.start, counts[-1]
    while index < indices.stop:
        column = index % row
        many = min(regular.stop - column, indices.stop - index) if column in regular else 1
        yield index, many
        index += many


def consecutive(numbers: Sequence[int]) -> list[slice]:
    """Slices that divide ascending numbers into runs without gaps."""
    if not numbers or numbers[-1] - numbers[0] < len(numbers):
        return [slice(0, len(numbers))] if numbers else []
    gaps = (at for at in range(1, len(numbers)) if numbers[at] != numbers[at - 1] + 1)
    return list(itertools.starmap(slice, itertools.pairwise([0, *gaps, len(numbers)])))


def grid_of(plan: Plan | None) -> "GridPlan | None":
    return None if plan is None else geometry_of(plan).grid


class GridPlan(BuiltInPlan):
    """Windows or tiles, padded where they hang over.

    Args:
        context: The shapes and keys of the arrays to cut.
        axes: One `Axis` for each cut axis of the input. Here and below, a negative axis counts from each array's end.
        dropped: The axes that pieces do not have.
        pad_modes: For each cut axis, one of `PADDINGS`. The default is "constant".
        pad_val: The value of constant padding, by key.
    """

    misfit = None  # Unlike in Boxes, every piece is a plain box.
    chunks: WindowAxis | None = None  # The cut axis, if this is a ChunkPlan.

    def __init__(
        self,
        context: PlanContext,
        axes: Mapping[int, Axis],
        dropped: Sequence[int] = (),
        pad_modes: Mapping[int, str] | None = None,
        pad_val: Any = None,
    ) -> None:
        self._modes, self._dropped = {at: (pad_modes or {}).get(at, "constant") for at in axes}, tuple(dropped)
        self.whole_axes: list[Any] = list(axes.values())
        self._lay_out(context.shape)
        self.counts = tuple(axis.count for axis in axes.values())
        self._count = math.prod(self.counts)
        check_count(self._count)
        check_padding([axis.size(0) for axis in axes.values()], [axis.length for axis in axes.values()])
        self._pad_val, self._first_key = pad_val, next(iter(context.keys), None)
        self.has_ragged_input = any(None in shape for shape in context.shapes.values())
        self.parts: list[Part | None] = [None] * len(axes)

    def _lay_out(self, shape: Shape) -> None:
        self.shape = shape
        self.padding = Padding({at % len(shape): mode for at, mode in self._modes.items()})
        self.axes: dict[int, Axis] = dict(zip(self.padding.modes, self.whole_axes, strict=True))
        self.dropped = tuple(at % len(shape) for at in self._dropped)
        self.piece_axes = [at for at in range(len(shape)) if at not in self.dropped]
        self.rank = len(self.piece_axes)
        self.squeeze = (*(0 if axis in self.dropped else slice(None) for axis in range(len(shape))), ...)

    def __len__(self) -> int:
        return self._count

    def window(self, index: int) -> Window:
        window = [slice(0, length) for length in self.shape]
        for at, (start, stop) in self.extents(index).items():
            window[at] = slice(max(start, 0), min(stop, self.shape[at]))
        return tuple(window)

    def cut(self, array: Any, index: int) -> Tensor:
        key = key_being_cut.get()
        return self.for_array(self._first_key if key is None else key, array).cutter(array)(range(self._count)[index])

    def piece(self, index: int) -> Piece:
        index = range(self._count)[index]
        window = self.window(index)
        origin, core = [0] * len(window), list(window)
        for at, axis, i in self._located(index):
            origin[at], core[at] = axis.start(i), slice(*axis.core(i))
        return Piece(index, tuple(self.axes), window, tuple(origin), tuple(core))

    def weight(self, index: int) -> float:
        return math.prod(stop - start for start, stop in self.counted(index).values())

    def _located(self, index: int) -> Iterator[tuple[int, Axis, int]]:
        return zip(self.axes, self.axes.values(), unravel(index, self.counts), strict=True)

    def extents(self, index: int) -> dict[int, tuple[int, int]]:
        """The piece's start and stop on each cut axis. Where it is padded, they lie outside the input."""
        return {at: (start := axis.start(i), start + axis.size(i)) for at, axis, i in self._located(index)}

    def counted(self, index: int) -> dict[int, tuple[int, int]]:
        """The cells that the piece's result contributes to: a tile's core, or all of a window."""
        return {at: axis.counted(i) for at, axis, i in self._located(index)}

    def piece_shape(self, shape: Shape, index: int) -> Shape:
        sizes = {at: axis.size(i) for at, axis, i in self._located(index)}
        return tuple(sizes.get(at, length) for at, length in enumerate(shape) if at not in self.dropped)

    def alike_until(self, index: int) -> int:
        """The index of the first later piece that may have another shape than piece `index`."""
        stride = 1
        for _, axis, i in reversed(list(self._located(index))):
            if axis.size(0) != axis.size(axis.count - 1):
                row_start = index - index % (stride * axis.count)
                return row_start + stride * (axis.count if i == axis.count - 1 else axis.count - 1)
            stride *= axis.count
        return self._count

    @property
    def largest_shape(self) -> Shape:
        return self.piece_shape(self.shape, 0)

    @property
    def has_halos(self) -> bool:
        return isinstance(self.whole_axes[0], HaloAxis)

    @property
    def depth(self) -> int:
        """The number of layers that the results need, if results in the same layer must not overlap."""
        return 1 if self.has_halos else math.prod(axis.depth for axis in self.whole_axes)

    @property
    def overhangs(self) -> bool:
        return any(map(_overhangs, self.axes.values()))

    @property
    def wraps(self) -> bool:
        return "wrap" in self.padding.modes.values()

    def for_shape(self, shape: Shape) -> "GridPlan":
        """This plan, for an array that may have other uncut axes."""
        own = copy.copy(self)
        own._lay_out(shape)
        return own

    def for_array(self, key: Key | None, array: Any) -> "GridPlan":
        """This plan, adapted to one array's rank and to the `pad_val` of its key."""
        if not is_array(array):
            raise TypeError(f"windows are cut from dense arrays, but got {type(array).__name__}. Convert it to one.")
        shape, padded = shape_of(array), (mode for at, mode in self.padding.modes.items() if _overhangs(self.axes[at]))
        has_value = self._pad_val is not None and "constant" in padded
        if len(shape) == len(self.shape) and not has_value:
            return self
        own = self.for_shape(shape)
        if has_value:
            own.padding = Padding(own.padding.modes, _fitted(self._pad_val[key], array))
        return own

    @property
    def extras(self) -> list[int]:
        """For tiles, the cells that are added at the end of each cut axis to reach a multiple."""
        return [axis.extra for axis in self.whole_axes]

    def padded_whole(self, key: Key, axes: Sequence[int], rank: int, array: Any) -> Any:
        """The whole array, padded by `extras`. `axes` and `rank` are the cut axes and rank of the outermost input."""
        shape = shape_of(array)
        axes = [at + len(shape) - rank if own < 0 else at for at, own in zip(axes, self._modes, strict=True)]
        modes = dict(zip(axes, self._modes.values(), strict=True))
        value = _fitted(self._pad_val[key], array) if "constant" in modes.values() else 0
        extents = {at: (0, shape[at] + extra) for at, extra in zip(axes, self.extras, strict=True)}
        return read_box(array, shape, extents, Padding(modes, value))

    def cutter(self, array: Any) -> Callable[[int], Any]:
        """A function from an index to that piece of the array that `for_array` was given."""
        return partial(self._cut, array, shape_of(array))

    def _cut(self, array: Any, shape: Shape, index: int) -> Tensor:
        box = read_box(array, shape, self.extents(index), self.padding)
        return box[self.squeeze] if self.dropped else box

    def restricted(self, region: LevelRegion | None) -> Self:
        """This plan, with the `parts` of its axes that a region needs."""
        if region is None or not region.owned:
            return self
        own = copy.copy(self)
        own.parts = [region.part(number, axis) for number, axis in enumerate(self.whole_axes)]
        return own

    @property
    def needed(self) -> Sequence[int]:
        """The indices of the pieces that `parts` need."""
        spans = [part.needed if part else range(count) for part, count in zip(self.parts, self.counts, strict=True)]
        first, last = (int(np.ravel_multi_index([span[end] for span in spans], self.counts)) for end in (0, -1))
        if last - first < math.prod(map(len, spans)):
            return range(first, last + 1)
        return np.ravel_multi_index(np.ix_(*spans), self.counts).ravel().tolist()

    def position_of(self, index: int) -> int:
        """A piece's position in `needed`."""
        position = 0
        for count, part, i in zip(self.counts, self.parts, self.numbers_of(index), strict=True):
            position = position * len(part.needed) + i - part.needed.start if part else position * count + i
        return position

    def numbers_of(self, index: int) -> list[int]:
        """Where the piece lies along each cut axis."""
        return unravel(index, self.counts)

    @property
    def grid(self) -> Self:
        return self

    @property
    def whole_weight(self) -> float:
        return math.prod(axis.length for axis in self.axes.values())

    def kept_axes(self, piece: Piece, rank: int) -> list[int]:
        return self.piece_axes if rank == self.rank else super().kept_axes(piece, rank)

    def padded_shape(self, index: int) -> Shape:
        sizes = {at: axis.size(i) for at, axis, i in self._located(index)}
        return tuple(sizes.get(at, length) for at, length in enumerate(self.shape))

    def summary(self) -> str:
        grid = f" ({' x '.join(map(str, self.counts))})" if len(self.counts) > 1 else ""
        return f"{super().summary()}{grid} of shape {self.largest_shape} from {self.shape}"


def _overhangs(axis: Axis) -> bool:
    return axis.start(0) < 0 or axis.start(axis.count - 1) + axis.size(axis.count - 1) > axis.length


def _fitted(pad_val: Any, array: Any) -> Any:
    try:
        return dtypes.representable(pad_val, dtype_of(array), "pad_val")
    except SlicingError:
        return dtypes.representable(pad_val, dtype_when_read(array), "pad_val")


class ChunkPlan(GridPlan):
    """Consecutive chunks of one axis. The arrays may differ in rank, and need not be dense."""

    chunks: WindowAxis

    def __init__(self, context: PlanContext, axis: int, size: int, drop: bool) -> None:
        [length] = cut_lengths(context.shapes, [axis])
        self.chunks = WindowAxis.place(length, size, size, "partial")
        at = axis % len(context.shape)
        super().__init__(context, {at: self.chunks}, [at] if drop else [])
        self._axis, self._at = axis, at

    def for_shape(self, shape: Shape) -> "ChunkPlan":
        return ChunkPlan(PlanContext({"": shape}), self._axis, self.chunks.window, bool(self.dropped))

    def for_array(self, key: Key | None, array: Any) -> "ChunkPlan":
        shape = shape_of(array)
        if not is_array(array) and self._axis % len(shape):
            raise SlicingError(f"a {type(array).__name__} like this can only be cut on axis 0, not axis {self._axis}.")
        return self if len(shape) == len(self.shape) else self.for_shape(shape)

    def cutter(self, array: Any) -> Callable[[int], Any]:
        read, size, length = reader(array, self._at), self.chunks.window, self.chunks.length
        return read if self.dropped else lambda index: read(slice(index * size, min((index + 1) * size, length)))

    def weight(self, index: int) -> float:
        return self.axes[self._at].size(index)
