"""Mergers that put results next to each other."""

from typing import Any

from fe_slicing.backend import _dtypes as dtypes
from fe_slicing.backend._base import Shape, Tensor
from fe_slicing.backend._places import Place, Workspace, as_tensor, detached, is_tensor_like, shape_of
from fe_slicing.backend._registry import datasets_of, find
from fe_slicing.backend._rows import join, joining_axis, reader, shape_mismatch
from fe_slicing.errors import SlicingError
from fe_slicing.geometry._parts import TrackPart
from fe_slicing.geometry._windows import WindowAxis
from fe_slicing.merge._base import MergeContext, Merger
from fe_slicing.merge._output import Output


class JoinMerger(Merger):
    """Joins whatever arrives, of any length and any kind of leaf. Skipped pieces are simply absent."""

    borrows = True

    def __init__(self, axis: int, stack: bool, context: MergeContext, may_be_ragged: bool = False) -> None:
        self._axis, self._stack, self._gradients = axis, stack, context.gradients
        self._may_be_ragged = may_be_ragged
        self._values: list[Any] = []
        self._is_empty = False

    def add(self, index: int, value: Tensor) -> None:
        value = value if self._gradients else detached(value)
        self._values.append(Place().put(value, private=True))

    def all_skipped(self, index: int, sample: Tensor) -> None:
        self.add(index, sample)
        self._is_empty = True

    def result(self) -> Tensor:
        joined = join(self._values, self._axis, self._stack, self._may_be_ragged)
        return reader(joined, self._axis % len(shape_of(joined)))(slice(0, 0)) if self._is_empty else joined


class ChunkMerger(Merger):
    """Writes each result to the place that its piece came from, on one axis without overlap."""

    borrows = fills_block = True
    _fe_overlaps, _fe_sweeps = False, True

    def __init__(self, chunks: WindowAxis, axis: int, stack: bool, context: MergeContext) -> None:
        self._chunks, self._axis, self._stack, self._context = chunks, axis, stack, context
        part = context._block and context._block.part(0, chunks)
        self._track = TrackPart(chunks, part) if part else chunks
        self._output: Output | None = None
        self._others: JoinMerger | None = None
        self._done = 0

    def _fe_copies(self) -> int:
        return 1

    def _start(self, value: Tensor) -> Output:
        self._workspace = Workspace(value, self._context.gradients)
        shape = shape_of(value)
        self._axis = axis = joining_axis(self._axis, shape, self._stack)
        self._before, self._after = shape[:axis], shape[axis + (not self._stack) :]
        chunks = self._chunks
        self._context._placed([(axis, chunks.count, chunks.step, chunks.length)], [axis] * self._stack)
        sizes = chunks.window, chunks.last_size
        self._usual, self._last = ((size, shape if self._stack else self._shape(size)) for size in sizes)
        self._output = Output(self._workspace, self._shape(self._track.length), axis, self._context._home)
        return self._output

    def _shape(self, length: int) -> Shape:
        return (*self._before, length, *self._after)

    def add(self, index: int, value: Tensor) -> None:
        if (output := self._output) is None:
            if self._others is not None or find(value) is None:
                return self._add_other(index, value)
            output = self._start(value)
        value, chunks = self._workspace.take(value), self._chunks
        size, expected = self._last if index == chunks.count - 1 else self._usual
        if value.shape != expected and (shape := self._workspace.backend.shape(value)) != expected:
            self._check_length(index, shape)
            raise shape_mismatch(expected, shape)
        if (start := (index - self._track.first) * chunks.step) > self._done:
            self._fill_to(start)
        self._done = stop = start + size
        return output.write(start if self._stack else slice(start, stop), value)

    def _add_other(self, index: int, value: Any) -> None:
        """Leaves that have no place in one dense array are collected, then joined in their own way."""
        if self._context.may_skip:
            value = as_tensor(value)
            self._start(value)
            return self.add(index, value)
        if not is_tensor_like(value) and datasets_of(value) is None:
            as_tensor(value)  # Refuses an object that is no kind of array, by name.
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
        if self._output is not None:
            block = workspace.backend.full(self._shape(stop - self._done), fill, workspace.dtype, workspace.device)
            self._output.write(slice(self._done, stop), block)

    def result(self) -> Tensor:
        if self._output is None:
            return self._others and self._others.result()
        if self._done < self._track.length:
            self._fill_to(self._track.length)
        return self._output.result()
