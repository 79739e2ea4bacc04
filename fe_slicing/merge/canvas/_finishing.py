"""Applying `finish` to an output region by region, and skipping the cells that no piece reached."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from fe_slicing.backend import _dtypes as dtypes
from fe_slicing.backend._base import Tensor
from fe_slicing.backend._places import Workspace, along, as_tensor, shape_of
from fe_slicing.backend._registry import backend_of, hides_values
from fe_slicing.errors import SlicingError, settled
from fe_slicing.geometry._piece import Window
from fe_slicing.merge._base import MergeContext
from fe_slicing.merge.canvas._finish_checks import CellByCellCheck, Cells, NanCheck
from fe_slicing.merge.canvas._frame import Frame, Slot

_SMALLEST_GAP = 1 << 14  # In cells. Skipping a smaller gap would cost more than it saves.


class Finisher:
    """One output's `finish`, with the checks that it can be applied region by region. Call `flush` at the end.

    Args:
        finish: The user's function.
        owner: The slicer that has this `finish`. It remembers the checks that have passed.
        workspace: The framework, device and dtype of the merged scores.
        lengths: The length of the whole output on each of its cut axes.
        context: The context of the output's merger.
    """

    def __init__(
        self,
        finish: Callable[[Tensor], Tensor],
        owner: object,
        workspace: Workspace,
        lengths: dict[int, int],
        context: MergeContext,
    ) -> None:
        self._finish, self._owner, self._workspace, self._context = finish, owner, workspace, context
        self._lengths, self._axes = lengths, list(lengths)
        self._cells = Cells(finish, workspace, lengths)
        self._laid_out = workspace.backend.channels_innermost(self._axes) if workspace.in_place else None
        self._topic = ("cell by cell", context.key, *context.path)
        self._check = None if self._topic in settled(owner) else CellByCellCheck(self._cells)
        self._nan = NanCheck(self._cells)
        self._may_give_labels = context._blended_by is not None

    def __call__(self, slab: Tensor, place_of: Callable[[Sequence[int]], str]) -> Tensor:
        """`place_of` says in words where a cell of the slab lies, from its position on the cut axes."""
        before = shape_of(slab)
        has_values = not hides_values(slab) and 0 not in before
        is_whole = all(before[axis] == length for axis, length in self._lengths.items())
        check = self._check if has_values and not is_whole else None
        if has_values:
            self._nan.watch(slab, place_of)
        if check is not None:
            check.before(slab)
        result = self._applied(slab)
        after = shape_of(result)
        if len(after) != len(before) or any(after[axis] != before[axis] for axis in self._axes):
            raise SlicingError(
                f"finish must keep the rank and the cut axes {self._axes}, but turned shape {before} "
                f"into {after}. Reduce over the axis of the channels, with keepdims=True."
            )
        if self._may_give_labels:
            self._refuse_averaged_labels(result, before)
        if check is not None and not hides_values(result):
            result = backend_of(result).copy(result)  # `finish` may reuse its buffer when the check calls it.
            if check.after(result):
                settled(self._owner).add(self._topic)
                self._check = None
        return result

    def flush(self) -> None:
        """Complete the check for NaN. On a device it runs asynchronously, so some results may still be pending."""
        self._nan.flush()

    def _applied(self, slab: Tensor) -> Tensor:
        workspace = self._workspace
        if self._laid_out is not None:
            slab = self._laid_out(slab)
            # Copy, since the ring buffer is about to be reused, and a tracer or autograd may keep the input of
            # `finish`.
            if not workspace.origin.mutable or self._context.gradients:
                slab = workspace.backend.copy(slab)
        return as_tensor(workspace.origin.user_code(self._finish)(workspace.give(slab)))

    def _refuse_averaged_labels(self, result: Tensor, before: Sequence[int]) -> None:
        """Refuse a `finish` that returns labels if an outer slicer would average them.

        A result counts as labels if it has an integer dtype, or if it has whole floats and fewer channels than before.
        """
        context = self._context
        if dtypes.is_exact(backend_of(result).dtype(result)):
            self._may_give_labels = context._averaged_by is not None
        elif hides_values(result) or 0 in before:
            return
        elif math.prod(shape_of(result)) >= math.prod(before):
            self._may_give_labels = False
        else:
            values = self._cells.sample(result)
            self._may_give_labels = bool((values == np.round(values)).all())
            if (values == values.flat[0]).all():  # A constant region proves nothing, so wait for a later one.
                return
        if self._may_give_labels:
            inner, outer = type(self._owner).__name__, context._averaged_by or context._blended_by
            raise SlicingError(
                f"finish turns the scores into whole numbers, and the outer {outer} then averages those, which makes "
                f"nonsense of labels. Put the slicer with finish outermost, as in NestedSlicer({inner}(..., "
                f"finish=...), {outer}(...)), or give finish to the outer level."
            )


class Reached:
    """Records where pieces were placed, so that the parts of finished rows that no piece reached can be skipped.

    Rows are divided along one track other than the swept one. Positions on that track are called columns here.
    """

    def __init__(self, frame: Frame) -> None:
        self._frame = frame
        others = [number for number in range(len(frame.tracks)) if number != frame.sweep]
        self._across = max(others, key=lambda number: frame.counts[number], default=None)
        self._placed: list[tuple[slice, slice]] = []

    def note(self, slots: Sequence[Slot]) -> None:
        columns = slice(0, 1) if self._across is None else slots[self._across].target
        self._placed.append((slots[self._frame.sweep].target, columns))

    def divided(self, start: int, stop: int) -> Iterator[tuple[Window, bool]]:
        """The next finished rows in parts: the index of each, and whether any piece reached it."""
        frame = self._frame
        spans = sorted(
            (columns.start, columns.stop) for rows, columns in self._placed if rows.start < stop and rows.stop > start
        )
        self._placed = [pair for pair in self._placed if pair[0].stop > stop]
        if self._across is None or not spans:
            yield (), bool(spans)
            return
        axis, length = frame.axes[self._across], frame.lengths[self._across]
        cells = math.prod(frame.shape) * (stop - start) // (frame.lengths[frame.sweep] * length)
        edges = [0]  # The parts between these edges alternate: reached, not reached, reached, and so on.
        reached = 0
        for low, high in [*spans, (length, length)]:
            if (low - reached) * cells >= _SMALLEST_GAP:
                edges += [reached, low]
            reached = max(reached, high)
        for number, (low, high) in enumerate(itertools.pairwise([*edges, length])):
            if low < high:
                yield along(axis, slice(low, high)), number % 2 == 0
