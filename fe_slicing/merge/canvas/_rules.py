"""Rules: what becomes of a cell that several windows cover."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from fe_slicing.backend import _dtypes as dtypes
from fe_slicing.backend._base import Shape, Tensor
from fe_slicing.backend._numpy._arrays import NUMPY
from fe_slicing.backend._places import Workspace
from fe_slicing.geometry._piece import Window
from fe_slicing.merge.canvas._buffers import Buffer, RingBuffer
from fe_slicing.merge.canvas._frame import Frame, Run, Slot
from fe_slicing.merge.canvas._functional import FunctionalBuffer, SplicedBuffer
from fe_slicing.merge.canvas._weights import WeightMap, Weights, outer


class Rule(ABC):
    """Keeps the buffers of one output.

    Attributes:
        has_holes: Whether there may be cells that no piece covers.
        whole: The output itself, if pieces are written straight into it and nothing is left to do.
    """

    def __init__(self, frame: Frame, workspace: Workspace, may_skip: bool, tally_dtype: str = "float32") -> None:
        self._frame, self._workspace, self._backend = frame, workspace, workspace.backend
        self.has_holes = may_skip or frame.has_gaps
        self.whole: Tensor = None
        self._buffers: list[Buffer] = []
        self._cells: Any = None
        self._counts: dict[int, np.ndarray] = {}
        # If pieces may be missing, a cell's total weight does not factor by axis, so it is summed in a buffer.
        self._tally = self._buffer("add", 0, tally_dtype, frame.cut_shape(frame.lengths)) if may_skip else None

    def add(self, slots: Sequence[Slot], value: Tensor) -> None:
        self._cells.put(slots, value)
        self._count(slots)

    @property
    def takes_runs(self) -> bool:
        """Whether `add_run` may be used. A run along the swept axis would not fit in a ring."""
        is_along_sweep = self._frame.sweep == len(self._frame.tracks) - 1
        return (
            isinstance(self._cells, RingBuffer)
            and self._tally is None
            and (self.whole is not None or not is_along_sweep)
        )

    def add_run(self, slots: Sequence[Slot], run: Run, values: Tensor) -> None:
        self._cells.put_run(slots, run, values)

    @abstractmethod
    def values(self, start: int, stop: int, received: Tensor) -> Tensor:
        """The finished rows, in the output's dtype. `received` is each cell's total weight, or None without holes."""

    def received(self, start: int, stop: int) -> Tensor:
        """For each cell of the rows from `start` to `stop`, the total weight of the pieces that covered it."""
        if self._tally is not None:
            return self._tally.take(start, stop)
        frame = self._frame
        for number, track in enumerate(frame.tracks):
            if number == frame.sweep:
                self._counts[number] = track.received(start, stop)
            elif number not in self._counts:
                self._counts[number] = track.received(0, track.length)
        return outer(frame, self._workspace, [self._counts[n] for n in range(len(frame.tracks))], "float32")

    def keep_to(self, columns: Window) -> None:
        """Limit `values`, `received` and `release` to these cells. It works only with ring buffers and a tally."""
        for buffer in self._buffers:
            buffer.columns = columns

    def release(self, start: int, stop: int) -> None:
        for buffer in self._buffers:
            buffer.release(start, stop)

    def _buffer(self, op: str, blank: Any, dtype: str, shape: Shape | None = None) -> Buffer:
        frame, workspace = self._frame, self._workspace
        arguments = (workspace, frame, shape or frame.shape, op, blank, dtype)
        functional = FunctionalBuffer if frame.is_grid else SplicedBuffer
        self._buffers.append(RingBuffer(*arguments, frame.rows) if workspace.in_place else functional(*arguments))
        return self._buffers[-1]

    def _final_buffer(self, op: str, blank: Any, dtype: str, may_be_whole: bool) -> Buffer:
        """A buffer whose cells need no further work. Where possible, it is the output itself."""
        frame = self._frame
        if not may_be_whole or not self._workspace.in_place or self.has_holes or 0 in frame.shape:
            return self._buffer(op, blank, dtype)
        buffer = RingBuffer(self._workspace, frame, frame.shape, op, blank, dtype, frame.lengths[frame.sweep])
        self.whole = buffer.array
        return buffer

    def _count(self, slots: Sequence[Slot], weight: Tensor = None) -> None:
        if self._tally is not None and weight is not None:
            self._tally.put(slots, abs(weight))  # A weight for complex values may itself be complex.
        elif self._tally is not None:
            shape = self._frame.cut_shape([slot.target.stop - slot.target.start for slot in slots])
            self._tally.put(slots, self._backend.full(shape, 1, "float32", self._workspace.device))

    def _divided(self, total: Tensor, received: Tensor) -> Tensor:
        backend = self._backend
        received = backend.where(received > 0, received, backend.xp.ones_like(received))
        return total / backend.cast(received, backend.dtype(total))


class Combine(Rule):
    """A sum ("add"), "max", "min", or "set" for spans that do not overlap."""

    def __init__(self, op: str, frame: Frame, workspace: Workspace, may_skip: bool, may_be_whole: bool) -> None:
        super().__init__(frame, workspace, may_skip)
        dtype = workspace.supported(dtypes.sum_dtype(workspace.dtype)) if op == "add" else workspace.dtype
        blank = dtypes.extremes(dtype)[op == "min"] if op in ("max", "min") else 0
        self._cells = self._final_buffer(op, None if op == "set" and not self.has_holes else blank, dtype, may_be_whole)

    def values(self, start: int, stop: int, received: Tensor) -> Tensor:
        return self._cells.take(start, stop)


class Blend(Rule):
    """A weighted mean, in one multiply-add for each window. `weights` is a taper, or an array over the cut axes."""

    def __init__(self, weights: Any, frame: Frame, workspace: Workspace, may_skip: bool, may_be_whole: bool) -> None:
        is_map = isinstance(weights, np.ndarray)
        self._dtype = workspace.supported(dtypes.mean_dtype(workspace.dtype))
        wide = dtypes.sum_dtype(self._dtype)
        real = "float64" if wide in ("float64", "complex128") else "float32"
        super().__init__(frame, workspace, may_skip or is_map, tally_dtype=real)
        kind: Any = WeightMap if is_map else Weights
        self._weights = kind(frame, workspace, weights, real if workspace.in_place else wide)
        self._cells = self._final_buffer("add", 0, wide, may_be_whole and wide == self._dtype)

    def add(self, slots: Sequence[Slot], value: Tensor) -> None:
        weight = self._weights.of(slots)
        self._cells.put(slots, value, weight)
        self._count(slots, weight)

    def add_run(self, slots: Sequence[Slot], run: Run, values: Tensor) -> None:
        self._cells.put_run(slots, run, values, self._weights.of_run(slots, run.windows))

    def values(self, start: int, stop: int, received: Tensor) -> Tensor:
        total = self._cells.take(start, stop)
        return self._backend.cast(total if self._tally is None else self._divided(total, received), self._dtype)


class BlendWithZeros(Blend):
    """A blend for a user's weights that may be 0. A value with weight 0 adds nothing, even if it is NaN or infinite."""

    def add(self, slots: Sequence[Slot], value: Tensor) -> None:
        zero = self._workspace.scalar(0, self._workspace.dtype)
        super().add(slots, self._backend.where(self._weights.of(slots) != 0, value, zero))


class ExactMean(Rule):
    """The plain mean of integers. Weights of 1/3 would round, so it adds first and divides once."""

    def __init__(self, frame: Frame, workspace: Workspace, may_skip: bool) -> None:
        super().__init__(frame, workspace, may_skip)
        self._float = workspace.supported("float64")
        if dtypes.bits(workspace.dtype) == 64 and workspace.backend is NUMPY:
            self._float = np.dtype(np.longdouble).name  # On most platforms this holds 64-bit sums exactly.
        self._cells = self._buffer("add", 0, self._float)

    def values(self, start: int, stop: int, received: Tensor) -> Tensor:
        counts = self.received(start, stop) if received is None else received
        mean = self._divided(self._cells.take(start, stop), counts)
        return self._backend.cast(mean, self._workspace.supported(dtypes.mean_dtype(self._workspace.dtype)))
