"""Putting results next to each other along one axis."""

from functools import partial
from typing import Any

from fe_slicing.backend import _dtypes as dtypes
from fe_slicing.backend._base import Shape, Tensor
from fe_slicing.backend._downloads import Downloads
from fe_slicing.backend._kinds import ragged_origin
from fe_slicing.backend._numpy._arrays import NUMPY
from fe_slicing.backend._places import Place, Workspace, along, as_tensor, detached, is_tensor_like, shape_of
from fe_slicing.backend._registry import backend_of, datasets_of, find, mixed_frameworks
from fe_slicing.backend._rows import join, joining_axis, reader, shape_mismatch
from fe_slicing.errors import SlicingError
from fe_slicing.geometry._parts import TrackPart
from fe_slicing.geometry._windows import WindowAxis
from fe_slicing.merge._base import BlockNeeds, MergeContext, Merger


def _assign(array: Tensor, index: Any, x: Tensor) -> None:
    array[index] = x if find(x) is find(array) else backend_of(x).to_numpy(x)


def _keep(values: list[Any], place: Place, x: Tensor) -> None:
    values.append(place.put(x, private=True))


class Output:
    """An array that is written in order along one axis: in place if possible, or else joined once, at the end."""

    def __init__(self, workspace: Workspace, shape: Shape, axis: int, home: Place | None, blank: Any = None) -> None:
        """`blank` is the initial value of the cells, if the array is written in place."""
        self._workspace, self._axis, self._before = workspace, axis, along(axis, None)[:-1]
        self._parts: list[Tensor] = []
        self._array: Tensor = None
        self._downloads: Downloads | None = None
        if dtypes.kind(workspace.dtype) == "O":
            return
        if workspace.goes_to_host(home):
            self._downloads = Downloads(workspace.backend)
        if workspace.in_place:
            self._array = workspace.backend.buffer(shape, blank, workspace.dtype, workspace.resting_device(home))
        elif self._downloads is not None:
            self._array = NUMPY.buffer(shape, blank, workspace.dtype)

    def write(self, rows: int | slice, x: Tensor) -> None:
        """If `rows` is a single number, `x` comes without the axis."""
        index = (*self._before, rows) if self._before else rows
        if self._downloads is not None:
            self._downloads.then(partial(_assign, self._array, index), x)
        elif self._array is not None:
            self._array[index] = x
        else:
            self._parts.append(self._workspace.backend.copy(x if isinstance(rows, slice) else x[(*self._before, None)]))

    @property
    def cells(self) -> Tensor:
        """The array itself, for writing in any order. None if it must be written through `write`."""
        return self._array if self._downloads is None else None

    def result(self) -> Tensor:
        if self._downloads is not None:
            self._downloads.flush()
            return self._array
        array = self._workspace.backend.concat(self._parts, self._axis) if self._array is None else self._array
        return self._workspace.give(array)


class JoinMerger(Merger):
    """Concatenates or stacks results of any length and any kind. Skipped pieces are left out."""

    borrows = True

    def __init__(self, axis: int, stack: bool, context: MergeContext, may_be_ragged: bool = False) -> None:
        self._axis, self._stack, self._context, self._may_be_ragged = axis, stack, context, may_be_ragged
        self._values: list[Any] = []
        self._downloads: Downloads | None = None
        self._is_empty = False

    def add(self, index: int, value: Tensor) -> None:
        value = value if self._context.gradients else detached(value)
        backend = find(value)
        if not self._values and self._downloads is None and backend is not None and self._goes_to_host(value):
            self._downloads, self._host = Downloads(backend), Place(backend, "cpu") if backend.mutable else Place(NUMPY)
            self._origin = backend
        if self._downloads is None:
            self._values.append(Place().put(value, private=True))
        elif backend is not self._origin:
            raise mixed_frameworks(self._origin, backend_of(as_tensor(value)))
        else:
            self._downloads.then(partial(_keep, self._values, self._host), value)

    def _goes_to_host(self, value: Tensor) -> bool:
        """Ragged results stay on their device, since only their own framework can join them."""
        is_ragged = self._may_be_ragged or ragged_origin(value) is not None
        return not is_ragged and Workspace(value, self._context.gradients).goes_to_host(self._context._destination)

    def all_skipped(self, index: int, sample: Tensor) -> None:
        self.add(index, sample)
        self._is_empty = True

    def result(self) -> Tensor:
        if self._downloads is not None:
            self._downloads.flush()
        joined = join(self._values, self._axis, self._stack, self._may_be_ragged)
        return reader(joined, self._axis % len(shape_of(joined)))(slice(0, 0)) if self._is_empty else joined


class ChunkMerger(Merger):
    """Writes each result to the place that its piece came from, on one axis without overlap."""

    borrows = fills_block = True

    def __init__(self, chunks: WindowAxis, axis: int, stack: bool, context: MergeContext) -> None:
        self._chunks, self._axis, self._stack, self._context = chunks, axis, stack, context
        part = context._level_region and context._level_region.part(0, chunks)
        self._track = TrackPart(chunks, part) if part else chunks
        self._output: Any = None  # An Output, once a result has shown its shape.
        self._others: JoinMerger | None = None
        self._done = 0

    def _fe_needs(self, width: int) -> BlockNeeds:
        return BlockNeeds(overlaps=False, sweeps=True, copies=1)

    def _start(self, value: Tensor) -> None:
        self._workspace = Workspace(value, self._context.gradients)
        shape = shape_of(value)
        self._axis = axis = joining_axis(self._axis, shape, self._stack)
        self._before, self._after = shape[:axis], shape[axis + (not self._stack) :]
        chunks = self._chunks
        self._context._placed([(axis, chunks.count, chunks.step, chunks.length)], [axis] * self._stack)
        sizes = chunks.window, chunks.last_size
        self._usual, self._last = ((size, shape if self._stack else self._shape(size)) for size in sizes)
        self._output = Output(self._workspace, self._shape(self._track.length), axis, self._context._destination)

    def _shape(self, length: int) -> Shape:
        return (*self._before, length, *self._after)

    def add(self, index: int, value: Tensor) -> None:
        if self._output is None:
            if not self._context.may_skip and (self._others is not None or find(value) is None):
                return self._add_other(index, value)
            self._start(value := as_tensor(value))
        value, chunks = self._workspace.take(value), self._chunks
        size, expected = self._last if index == chunks.count - 1 else self._usual
        if value.shape != expected and (shape := self._workspace.backend.shape(value)) != expected:
            self._check_length(index, shape)
            raise shape_mismatch(expected, shape)
        if (start := (index - self._track.first) * chunks.step) > self._done:
            self._fill_to(start)
        self._done = stop = start + size
        return self._output.write(start if self._stack else slice(start, stop), value)

    def _add_other(self, index: int, value: Any) -> None:
        """Values that are not dense tensors, such as lists and sparse matrices, are collected and joined at the end."""
        if not is_tensor_like(value) and datasets_of(value) is None:
            as_tensor(value)  # Raises an error that names the type, if the value is not an array of any kind.
        self._others = self._others or JoinMerger(self._axis, self._stack, self._context)
        self._check_length(index, shape_of(value))
        return self._others.add(index, value)

    def _check_length(self, index: int, shape: Shape) -> None:
        size = self._chunks.size(index)
        if not self._stack and shape[joining_axis(self._axis, shape, False)] != size:
            raise SlicingError(
                f"expected length {size} on axis {self._axis}, like the piece, but got shape {shape}. To join "
                "results of any length use ConcatUnslicer; to average a per-piece value use MeanUnslicer."
            )

    def all_skipped(self, index: int, sample: Tensor) -> None:
        self._start(as_tensor(sample))

    def _fill_to(self, stop: int) -> None:
        workspace = self._workspace
        fill = dtypes.representable(self._context.fill, workspace.dtype, "fill")
        blank = workspace.backend.full(self._shape(stop - self._done), fill, workspace.dtype, workspace.device)
        self._output.write(slice(self._done, stop), blank)

    def result(self) -> Tensor:
        if self._output is None:
            return self._others and self._others.result()
        if self._done < self._track.length:
            self._fill_to(self._track.length)
        return self._output.result()
