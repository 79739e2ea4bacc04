"""The buffer for values that cannot be written in place."""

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
        """Hand every strip below `level` to the one above it."""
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
            # An uncut length that is unknown while tracing is left to broadcasting.
            known = tuple(1 if length is None else length for length in shape)
            block = self._backend.full(known, self._blank, self._dtype, self._workspace.device)
            return block if None not in shape else self._stretched(block)

        return blank

    def _stretched(self, block: Tensor) -> Tensor:
        sample = next(strip.sample for strip in reversed(self._strips) if strip.sample is not None)
        cell = self._backend.xp.zeros_like(sample[self._frame.index([slice(0, 1)] * len(self._order))])
        return self._backend.where(cell == cell, block, cell)

    def take(self, start: int, stop: int) -> Tensor:
        if self._last:
            self._close(0)
            self._last = ()
        return self._strips[0].take(stop, self._filler(0))


class _Strip:
    """Consecutive segments along one axis, from the last `take` up to `_end`."""

    def __init__(self, workspace: Workspace, axis: int, op: str) -> None:
        self._backend, self.axis, self._op = workspace.backend, axis, op
        self._segments: list[tuple[int, Tensor]] = []
        self._end = 0
        self.sample: Tensor = None

    def put(self, target: slice, value: Tensor, blank: Callable[[int], Tensor]) -> None:
        self.sample = value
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
