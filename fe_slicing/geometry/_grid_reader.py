"""The reader of a grid. It can cut all pieces of a model call at once, and send the input to a device early."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from fe_slicing import nest
from fe_slicing.backend import _dtypes as dtypes
from fe_slicing.backend._base import InPlaceBackend, Shape, Tensor
from fe_slicing.backend._numpy._arrays import NUMPY
from fe_slicing.backend._places import Place, is_array, is_lazy, shape_of
from fe_slicing.backend._registry import find
from fe_slicing.config._arguments import Key
from fe_slicing.geometry._corners import IRREGULAR, Corners
from fe_slicing.geometry._grid import Axis, GridPlan, consecutive, grid_of, runs
from fe_slicing.geometry._padding import LazyBox, read_box
from fe_slicing.geometry._plan import Plan, geometry_of
from fe_slicing.geometry._reader import Data, Reader, ReadOptions
from fe_slicing.geometry._windows import WindowAxis
from fe_slicing.kernels import _compiled as compiled
from fe_slicing.sources._slabs import Slabs


def reader_for(name: str, plan: Plan, data: Data, options: ReadOptions, skip: Callable[[Any], bool] | None) -> Reader:
    return (Reader if grid_of(plan) is None else GridReader)(name, plan, data, options, skip)


class GridReader(Reader):
    knows_shapes = True

    def __init__(self, name: str, plan: Plan, data: Data, options: ReadOptions, skip: Any) -> None:
        self._grid: GridPlan = geometry_of(plan).grid
        self._arrays: dict[Key, list[_GridArray]] = {key: [] for key in data}
        super().__init__(name, plan, data, options, skip)

    def _array_cutter(self, key: Key, array: Any) -> Any:
        self._arrays[key].append(own := _GridArray(self._grid.for_array(key, array), array, self.options))
        return own.cutter()

    def alike_until(self, index: int) -> int:
        return self._grid.alike_until(index)

    def piece_shape(self, key: Key, index: int) -> Shape:
        first = self._arrays[key][0]
        return first.grid.piece_shape(first.shape, index)

    def joined(self, key: Key, indices: Sequence[int], stacks: bool, place: Place) -> Any:
        """Pieces of equal shape, copied into one new array; or None if they must be cut one by one."""
        first = self._arrays[key][0]
        return first.group(indices, stacks, place) if first.cuts_groups and not nest.is_nest(self.data[key]) else None

    def loses_first_axis(self, key: Key) -> bool:
        return 0 in self._arrays[key][0].grid.dropped

    def alike(self) -> Iterator[tuple[range, Callable[[int], Data]]]:
        if not all(is_array(leaf) and None not in shape_of(leaf) for leaf in nest.leaves(dict(self.data))):
            yield from super().alike()
            return
        start = 0
        while start < self.count:
            yield range(start, start := self.alike_until(start)), self._unread

    def _unread(self, index: int) -> Data:
        return {
            key: nest.Structure(value).build(array.unread(index) for array in self._arrays[key])
            for key, value in self.data.items()
        }


def _start_inside(axis: Axis, index: int) -> int:
    start = axis.start(index)
    return start if 0 <= start <= axis.length - axis.size(index) else IRREGULAR


def _gather_from(slabs: Slabs, pieces: np.ndarray, corners: np.ndarray, team: compiled.Team) -> None:
    """Fill `pieces` from slabs. If no single slab holds them all, split the group in half and try again."""
    columns = np.ascontiguousarray(corners.T)  # NumPy reduces a long first axis slowly.
    starts, stops = columns.min(1), columns.max(1) + pieces.shape[1:]
    box = list(map(range, starts.tolist(), stops.tolist()))
    if (memory := slabs.find(box)) is not None and compiled.can_copy(pieces, memory):
        compiled.gather(pieces, memory, corners - starts, team)
    elif half := len(corners) // 2:
        _gather_from(slabs, pieces[:half], corners[:half], team)
        _gather_from(slabs, pieces[half:], corners[half:], team)
    else:
        pieces[0] = slabs[tuple(slice(cells.start, cells.stop) for cells in box)]


class _GridArray:
    """An array that a grid cuts. TensorFlow and JAX arrays on the host are cut through NumPy, which is far faster."""

    def __init__(self, grid: GridPlan, array: Any, options: ReadOptions) -> None:
        self.grid, self.shape, self._array = grid, shape_of(array), array
        self._stays_lazy = options.lazily and is_lazy(array)
        # The framework and device to convert pieces back to, if they are cut through NumPy.
        self._home: Place | None = None
        backend: Any = find(array)
        is_constant = backend is not None and not backend.mutable and not backend.is_live(array, options.gradients)
        if is_constant and backend.is_on_host(array):
            self._home, self._array = Place.of(array), backend.to_numpy(array)
        elif options.bound_for is not None and options.bound_for.device is not None:
            self._send_ahead(options)
        self._slabs = self._array if isinstance(self._array, Slabs) and self._array.gives_numpy else None
        self._backend: Any = find(self._array) if self._slabs is None else NUMPY
        self.cuts_groups = (
            isinstance(self._backend, InPlaceBackend)
            and not self._backend.is_live(self._array, options.gradients)
            and dtypes.kind(self._backend.dtype(self._array)) != "O"
        )
        self._alike, self._piece_shape = range(0), self.shape

    def _send_ahead(self, options: ReadOptions) -> None:
        if self.grid.wraps or not is_array(self._array):
            return
        grid, box = self.grid, [slice(0, length) for length in self.shape]
        for at, (_, stop) in grid.extents(len(grid) - 1).items():  # A grid starts at cell 0, but may stop short.
            box[at] = slice(0, min(stop, self.shape[at]))
        swept = next((at for at, axis in grid.axes.items() if axis.count > 1), next(iter(grid.axes)))
        self._array = options.sent_ahead(self._array, swept, tuple(box))

    def cutter(self) -> Callable[[int], Any]:
        if self._stays_lazy:
            return self.unread
        cut, home, array = self.grid.cutter(self._array), self._home, self._array
        if home is None:
            return cut
        return lambda index: home.put(NUMPY.copy(np.asarray(cut(index), array.dtype)), ours=True)

    def unread(self, index: int) -> LazyBox:
        return LazyBox(self._array, self.grid.extents(index), self.grid.dropped, self.grid.padding)

    def group(self, indices: Sequence[int], stacks: bool, place: Place) -> Tensor:
        group = self._stacked(indices, place)
        if not stacks:
            group = group.reshape(group.shape[0] * group.shape[1], *group.shape[2:])
        if self._home is not None and place.backend is None:
            group = self._home.put(group, ours=True)
        return place.put(group, ours=True)

    @cached_property
    def _corners(self) -> Corners:
        starts = {at: partial(_start_inside, axis) for at, axis in self.grid.axes.items()}
        return Corners(len(self.shape), self.grid.counts, starts)

    @cached_property
    def _unsqueeze(self) -> tuple[slice | None, ...]:
        return (slice(None), *(None if at in self.grid.dropped else slice(None) for at in range(len(self.shape))))

    def _stacked(self, indices: Sequence[int], place: Place) -> Tensor:
        """Copies of equal-shaped pieces on a new first axis."""
        grid, array, backend = self.grid, self._array, self._backend
        if indices[0] not in self._alike:
            self._alike = range(indices[0], grid.alike_until(indices[0]))
            self._piece_shape = grid.piece_shape(self.shape, indices[0])
        group = backend.buffer((len(indices), *self._piece_shape), None, backend.dtype(array), backend.device(array))
        for members in consecutive(indices):
            run = range(indices[members.start], indices[members.stop - 1] + 1)
            self._gather(group if len(run) == len(indices) else group[members], run, place)
        return group

    def _gather(self, group: Tensor, indices: range, place: Place) -> None:
        backend = self._backend
        memory, pieces = backend.host_view(self._array if self._slabs is None else group), backend.host_view(group)
        if memory is None or pieces is None or not compiled.can_copy(pieces, memory):
            self._assign(group, indices, indices.start)
            return
        pieces, team = pieces[self._unsqueeze], place.team(backend)
        for own, stretch in self._corners.split(indices):
            rows = slice(own.start - indices.start, own.stop - indices.start)
            if stretch is None:
                self._assign(group, own, indices.start)
            elif self._slabs is None:
                compiled.gather(pieces[rows], memory, stretch.page.corners[stretch.rows], team)
            else:
                _gather_from(self._slabs, pieces[rows], stretch.page.corners[stretch.rows], team)

    def _assign(self, group: Tensor, indices: range, first: int) -> None:
        """Fill the group without the compiled loops. Neighbours in a row are copied as one view."""
        grid, (at, axis) = self.grid, next(reversed(self.grid.axes.items()))
        is_one_array = self._slabs is None or self._slabs.holds_one
        regular = axis.regular if isinstance(axis, WindowAxis) and is_one_array else range(0)
        for index, many in runs(indices, grid.counts, regular):
            extents = grid.extents(index)
            start, size = extents[at][0], extents[at][1] - extents[at][0]
            extents[at] = start, start + (many - 1) * axis.step + size
            box = read_box(self._array, self.shape, extents, grid.padding)
            windows = self._backend.window_view(box, at, size, axis.step)
            rows = slice(index - first, index - first + many)
            group[rows] = windows[(slice(None), *grid.squeeze)] if grid.dropped else windows
