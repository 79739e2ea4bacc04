"""Buffers: the running state of an output's cells, kept only until the sweep has passed them."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

from fe_slicing.backend._base import Shape, Tensor
from fe_slicing.backend._places import Workspace, along
from fe_slicing.geometry._piece import Window
from fe_slicing.merge.canvas._frame import Frame, Run, Slot


class Buffer(ABC):
    """Cells that start as `blank`, and take each value through `op`: "add", "max", "min" or "set"."""

    columns: Window = ()  # If set, a ring's `take` and `release` touch only these cells.

    def __init__(self, workspace: Workspace, frame: Frame, shape: Shape, op: str, blank: Any, dtype: str) -> None:
        self._workspace, self._backend, self._frame = workspace, workspace.backend, frame
        self._shape, self._op, self._blank, self._dtype = shape, op, blank, dtype
        self._axis = frame.swept_axis

    @abstractmethod
    def put(self, slots: Sequence[Slot], value: Tensor, weight: Tensor = None) -> None: ...

    @abstractmethod
    def take(self, start: int, stop: int) -> Tensor:
        """The next finished rows of the swept axis. They are valid until `release`."""

    def release(self, start: int, stop: int) -> None:  # noqa: B027 - only some buffers reuse memory.
        """The rows from `start` to `stop` are no longer needed."""

    def _blanks(self, shape: Sequence[int | None]) -> Tensor:
        """An array of `blank`. An uncut length that is unknown while tracing is broadcast from the first result."""
        workspace, backend, frame = self._workspace, self._backend, self._frame
        known = tuple(1 if length is None else length for length in shape)
        block = backend.full(known, self._blank, self._dtype, workspace.device)
        if None not in shape:
            return block
        cell = workspace.traced_sample[frame.unsqueeze][frame.index([slice(0, 1)] * len(frame.axes))]
        cell = backend.cast(backend.xp.zeros_like(cell), self._dtype)
        return backend.where(cell == cell, block, cell)


class RingBuffer(Buffer):
    """A ring buffer of `rows` rows of the swept axis, written in place. With all the rows, it can be the output."""

    def __init__(
        self, workspace: Workspace, frame: Frame, shape: Shape, op: str, blank: Any, dtype: str, rows: int
    ) -> None:
        super().__init__(workspace, frame, shape, op, blank, dtype)
        self._rows = rows
        ring = (*shape[: self._axis], rows, *shape[self._axis + 1 :])
        self.array = self._backend.buffer(ring, blank, dtype, workspace.device)

    def put(self, slots: Sequence[Slot], value: Tensor, weight: Tensor = None) -> None:
        for index, rows in self.boxes(slots):
            target = self.array[index]
            if rows is None:
                self._backend.combine_into(self._op, target, value, weight)
            else:
                part = along(self._axis, rows)
                self._backend.combine_into(self._op, target, value[part], None if weight is None else weight[part])

    def put_run(self, slots: Sequence[Slot], run: Run, values: Tensor, weight: Tensor = None) -> None:
        """`slots` are those of the run's first window, and `values` and `weight` have a new first axis of windows."""
        for index, rows in self.boxes(slots, run):
            windows = self._backend.window_view(self.array[index], self._frame.axes[-1], run.size, run.step)
            own_values, own_weight = values, weight
            if rows is not None:
                own_values = values[along(self._axis + 1, rows)]
                own_weight = None if weight is None else weight[along(self._axis + 1, rows)]
            is_shared = own_weight is None or len(own_weight) == 1
            for phase in run.phases:
                phase_weight = own_weight if is_shared else own_weight[phase]
                self._backend.combine_into(self._op, windows[phase], own_values[phase], phase_weight)

    def boxes(self, slots: Sequence[Slot], run: Run | None = None) -> Iterator[tuple[Window, slice | None]]:
        """Where a window or run lies in the ring: one box, or two if it wraps around the ring's end.

        Each box comes with the slice of the window's rows that go into it, or with None for all rows.
        """
        parts = [slot.target for slot in slots]
        if run is not None:
            parts[-1] = slice(parts[-1].start, parts[-1].start + (run.windows - 1) * run.step + run.size)
        sweep = self._frame.sweep
        start, size = parts[sweep].start % self._rows, parts[sweep].stop - parts[sweep].start
        room = self._rows - start
        parts[sweep] = slice(start, start + min(size, room))
        yield self._frame.index(parts), None if size <= room else slice(0, room)
        if size > room:
            parts[sweep] = slice(0, size - room)
            yield self._frame.index(parts), slice(room, size)

    def take(self, start: int, stop: int) -> Tensor:
        first = start % self._rows
        rows = self.array[along(self._axis, slice(first, first + stop - start))]
        return rows[self.columns] if self.columns else rows

    def release(self, start: int, stop: int) -> None:
        if self._blank is not None and start + self._rows < self._shape[self._axis]:
            self.take(start, stop)[...] = self._workspace.scalar(self._blank, self._dtype)
