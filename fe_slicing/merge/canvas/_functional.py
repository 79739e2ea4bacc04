"""The buffers for values that cannot be written in place."""

from collections.abc import Callable, Sequence
from typing import Any

from fe_slicing.backend._base import Shape, Tensor
from fe_slicing.backend._places import Workspace, along
from fe_slicing.merge._reductions import combined
from fe_slicing.merge.canvas._buffers import Buffer
from fe_slicing.merge.canvas._frame import Frame, Slot


class FunctionalBuffer(Buffer):
    """Built only from new arrays, so that it can be traced and differentiated.

    Pieces are joined into rows, rows into planes, and so on. Each step touches only the overlap and the
    new part, so the cost stays in proportion to the pieces and no step copies the whole output.
    """

    def __init__(self, workspace: Workspace, frame: Frame, shape: Shape, op: str, blank: Any, dtype: str) -> None:
        super().__init__(workspace, frame, shape, op, 0 if blank is None else blank, dtype)
        self._order = [frame.sweep, *(number for number in range(len(frame.axes)) if number != frame.sweep)]
        self._strips = [self._strip(level) for level in range(len(self._order))]
        self._last: Sequence[Slot] = ()

    def _strip(self, level: int) -> "_Strip":
        return _Strip(self._workspace, self._frame.axes[self._order[level]], self._op)

    def put(self, slots: Sequence[Slot], value: Tensor, weight: Tensor = None) -> None:
        backend = self._backend
        value = backend.cast(value, self._dtype)
        value = backend.copy(value) if weight is None else value * weight
        slots = [slots[number] for number in self._order]
        if self._last:
            self._close(next(n for n, (a, b) in enumerate(zip(slots, self._last, strict=True)) if a.number != b.number))
        self._last = slots
        self._strips[-1].put(slots[-1].target, value, self._filler(len(slots) - 1))

    def _close(self, level: int) -> None:
        """Join each strip deeper than `level` into one segment, and add that to the strip one level out."""
        for inner in range(len(self._strips) - 1, level, -1):
            strip = self._strips[inner]
            whole = strip.take(self._shape[strip.axis], self._filler(inner))
            self._strips[inner] = self._strip(inner)
            self._strips[inner - 1].put(self._last[inner - 1].target, whole, self._filler(inner - 1))

    def _filler(self, level: int) -> Callable[[int], Tensor]:
        def blank(length: int) -> Tensor:
            shape = list(self._shape)
            for strip, slot in zip(self._strips[:level], self._last, strict=False):
                shape[strip.axis] = slot.target.stop - slot.target.start
            shape[self._strips[level].axis] = length
            return self._blanks(shape)

        return blank

    def take(self, start: int, stop: int) -> Tensor:
        if self._last:
            self._close(0)
            self._last = ()
        return self._strips[0].take(stop, self._filler(0))


class SplicedBuffer(Buffer):
    """For immutable arrays, and boxes in any order. The unfinished rows are one array, rebuilt for each piece."""

    def __init__(self, workspace: Workspace, frame: Frame, shape: Shape, op: str, blank: Any, dtype: str) -> None:
        super().__init__(workspace, frame, shape, op, 0 if blank is None else blank, dtype)
        self._rows: Tensor = None
        self._start = self._stop = 0

    def _reach(self, stop: int) -> None:
        if stop > self._stop:
            blank = self._blanks([stop - self._stop if a == self._axis else n for a, n in enumerate(self._shape)])
            self._rows = blank if self._start == self._stop else self._backend.concat([self._rows, blank], self._axis)
            self._stop = stop

    def put(self, slots: Sequence[Slot], value: Tensor, weight: Tensor = None) -> None:
        value = self._backend.cast(value, self._dtype)
        parts = {axis: slot.target for axis, slot in zip(self._frame.axes, slots, strict=True)}
        rows = parts[self._axis]
        self._reach(rows.stop)
        parts[self._axis] = slice(rows.start - self._start, rows.stop - self._start)
        value = self._backend.copy(value) if weight is None else value * weight
        self._rows = self._spliced(self._rows, list(parts.items()), value)

    def _spliced(self, old: Tensor, parts: Sequence[tuple[int, slice]], value: Tensor) -> Tensor:
        if not parts:
            return value if self._op == "set" else combined(self._backend, self._op, old, value)
        (axis, part), *others = parts
        before, after = old[along(axis, slice(0, part.start))], old[along(axis, slice(part.stop, None))]
        return self._backend.concat([before, self._spliced(old[along(axis, part)], others, value), after], axis)

    def take(self, start: int, stop: int) -> Tensor:
        self._reach(stop)
        rows, count = self._rows, stop - self._start
        self._rows, self._start = rows[along(self._axis, slice(count, None))], stop
        return rows[along(self._axis, slice(0, count))]


class _Strip:
    """Consecutive segments along one axis, from the last `take` up to `_end`."""

    def __init__(self, workspace: Workspace, axis: int, op: str) -> None:
        self._backend, self.axis, self._op = workspace.backend, axis, op
        self._segments: list[tuple[int, Tensor]] = []
        self._end = 0

    def put(self, target: slice, value: Tensor, blank: Callable[[int], Tensor]) -> None:
        self._extend(target.start, blank)
        shared = self._end - target.start
        if shared:
            old = self._joined(self._split(target.start))
            self._segments.append((target.start, combined(self._backend, self._op, old, self._part(value, 0, shared))))
        if target.stop > self._end:
            self._segments.append((self._end, self._part(value, shared, None) if shared else value))
            self._end = target.stop

    def take(self, stop: int, blank: Callable[[int], Tensor]) -> Tensor:
        self._extend(stop, blank)
        rest = self._split(stop)
        taken, self._segments = self._segments, rest
        return self._joined(taken)

    def _extend(self, stop: int, blank: Callable[[int], Tensor]) -> None:
        if stop > self._end:
            self._segments.append((self._end, blank(stop - self._end)))
            self._end = stop

    def _split(self, at: int) -> list[tuple[int, Tensor]]:
        """Remove and return everything from `at` on."""
        rest: list[tuple[int, Tensor]] = []
        end = self._end
        while end > at:
            end, segment = self._segments.pop()
            if end < at:
                self._segments.append((end, self._part(segment, 0, at - end)))
                rest.append((at, self._part(segment, at - end, None)))
            else:
                rest.append((end, segment))
        return rest[::-1]

    def _part(self, x: Tensor, start: int, stop: int | None) -> Tensor:
        return x[along(self.axis, slice(start, stop))]

    def _joined(self, segments: list[tuple[int, Tensor]]) -> Tensor:
        tensors = [tensor for _, tensor in segments]
        return tensors[0] if len(tensors) == 1 else self._backend.concat(tensors, self.axis)
