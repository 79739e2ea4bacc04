"""The plans of the built-in slicers: geometry, together with the way to cut along it."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from fe_slicing.backend import _dtypes as dtypes
from fe_slicing.backend._base import Shape, Tensor
from fe_slicing.backend._places import dtype_of, dtype_when_read, is_array, shape_of
from fe_slicing.backend._registry import backend_of
from fe_slicing.backend._rows import reader
from fe_slicing.config._arguments import Key
from fe_slicing.errors import SlicingError
from fe_slicing.geometry._grid import Axis, Grid, cut_lengths, runs
from fe_slicing.geometry._parts import TrackPart
from fe_slicing.geometry._plan import PlanContext
from fe_slicing.geometry._tracks import Track
from fe_slicing.geometry._windows import WindowAxis
from fe_slicing.slicer._options import ByKey
from fe_slicing.slicer._reading import LazyBox, Padding, read_box


class GridPlan(Grid):
    """Windows or tiles, padded where they hang over."""

    def __init__(
        self,
        shape: Shape,
        axes: Mapping[int, Axis],
        dropped: Sequence[int] = (),
        pad_mode: str = "constant",
        pad_val: ByKey | None = None,
    ) -> None:
        super().__init__(shape, axes, dropped)
        self._padding, self._pad_val = Padding(pad_mode), pad_val
        self._squeeze = (*(0 if axis in self.dropped else slice(None) for axis in range(len(shape))), ...)

    @property
    def overhangs(self) -> bool:
        return any(
            axis.start(0) < 0 or axis.start(axis.count - 1) + axis.size(axis.count - 1) > axis.length
            for axis in self.axes.values()
        )

    def for_leaf(self, key: Key, leaf: Any) -> "GridPlan":
        """This plan, ready to cut one array."""
        if not is_array(leaf):
            raise TypeError(f"windows are cut from dense arrays, but got {type(leaf).__name__}. Convert it to one.")
        if not self.overhangs or self._padding.mode != "constant" or self._pad_val is None:
            return self
        own = copy.copy(self)
        own._padding = Padding("constant", _fitted(self._pad_val[key], leaf))
        return own

    def cut(self, array: Any, index: int) -> Tensor:
        box = read_box(array, shape_of(array), self.extents(index), self._padding)
        return box[self._squeeze] if self.dropped else box

    def cutter(self, array: Any) -> Callable[[int], Any]:
        """`cut` for one array, with whatever can be done once for all its pieces done."""
        return partial(self.cut, array)

    def cut_runs(self, array: Tensor, indices: range) -> Iterator[tuple[range, Tensor]]:
        """Equal-shaped pieces on a new first axis. Neighbours in a row come as one view."""
        backend, (at, axis) = backend_of(array), next(reversed(self.axes.items()))
        shape = backend.shape(array)
        regular = range(0)
        if isinstance(axis, WindowAxis):
            is_last_regular = not axis.is_moved and axis.last_size == axis.window
            regular = range(axis.count - (not is_last_regular))
        for index, many in runs(indices, self.counts, regular):
            extents = self.extents(index)
            start, size = extents[at][0], extents[at][1] - extents[at][0]
            extents[at] = start, start + (many - 1) * axis.step + size
            windows = backend.window_view(read_box(array, shape, extents, self._padding), at, size, axis.step)
            yield range(index, index + many), windows[(slice(None), *self._squeeze)] if self.dropped else windows

    def lazy_piece(self, array: Any, index: int) -> LazyBox:
        return LazyBox(array, self.extents(index), self.dropped, self._padding)


def _fitted(pad_val: Any, leaf: Any) -> Any:
    try:
        return dtypes.representable(pad_val, dtype_of(leaf), "pad_val")
    except SlicingError:
        return dtypes.representable(pad_val, dtype_when_read(leaf), "pad_val")


class ChunkPlan(GridPlan):
    """Consecutive chunks of one axis. The arrays may differ in rank, and need not be dense."""

    def __init__(self, context: PlanContext, axis: int, size: int, drop: bool) -> None:
        [length] = cut_lengths(context.shapes, [axis])
        self._whole = WindowAxis.place(length, size, size, "partial")
        at = axis % len(context.shape)
        super().__init__(context.shape, {at: self._whole}, [at] if drop else [])
        self._axis, self._at = axis, at
        self.cuts_ragged = any(None in shape for shape in context.shapes.values())

    def for_leaf(self, key: Key, leaf: Any) -> "ChunkPlan":
        shape = shape_of(leaf)
        if not is_array(leaf) and self._axis % len(shape):
            raise SlicingError(f"a {type(leaf).__name__} like this can only be cut on axis 0, not axis {self._axis}.")
        if len(shape) == len(self.shape):
            return self
        own = ChunkPlan(PlanContext({repr(key): shape}), self._axis, self._whole.window, bool(self.dropped))
        return own if self.block is None else own.restricted(self.block, False)

    @property
    def track(self) -> Track:
        [part] = self.parts
        return self._whole if part is None else TrackPart(self._whole, part)

    def cut(self, array: Any, index: int) -> Tensor:
        return self.cutter(array)(index)

    def cutter(self, array: Any) -> Callable[[int], Any]:
        read, first = reader(array, self._at), self.track.first
        if self.dropped:
            return (lambda index: read(first + index)) if first else read
        size, length = self._whole.window, self._whole.length
        return lambda index: read(slice((first + index) * size, min((first + index + 1) * size, length)))

    def weight(self, index: int) -> float:
        return self.axes[self._at].size(index)
