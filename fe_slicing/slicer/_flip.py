"""FlipSlicer."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fe_slicing.backend import _dtypes as dtypes
from fe_slicing.backend._agreement import snapshot
from fe_slicing.backend._base import Tensor
from fe_slicing.backend._places import as_tensor, dtype_of, shape_of
from fe_slicing.backend._registry import backend_of, is_traced
from fe_slicing.config._arguments import Key, integer, listed
from fe_slicing.config._filters import Filter
from fe_slicing.errors import SlicingError, settled, warn
from fe_slicing.geometry._grid import cut_lengths
from fe_slicing.geometry._plan import Plan, PlanContext, Window
from fe_slicing.merge._base import MergeContext, Merger, equal_weight
from fe_slicing.merge._reductions import MeanMerger
from fe_slicing.slicer._base import Keys, Slicer


class FlipSlicer(Slicer):
    """Runs every combination of flips, flips each result back, and averages them.

    Only an output with the input's rank, and its lengths on the flipped axes, can be flipped back. Merge
    any other, such as class logits, with MeanUnslicer. The components of a vector field are not negated.

    Args:
        axes: The axes to flip. There are two pieces for one axis, four for two, and so on.
        slice: The keys to flip.
        unslice: The keys to flip back and average.
        mode: The modes in which it is on.
        ds_id: The datasets for which it is on.

    Example:
        >>> fs.sliced(np.cumsum, fs.FlipSlicer(axes=0))(np.array([1.0, 2.0, 3.0]))
        array([3.5, 4. , 4.5])
    """

    def __init__(
        self,
        axes: int | Sequence[int],
        slice: Keys = None,
        unslice: Keys = (),
        mode: Filter = None,
        ds_id: Filter = None,
    ) -> None:
        super().__init__(slice, unslice, mode, ds_id)
        self._fe_axes = tuple(integer(axis, "Each of axes") for axis in listed(axes))
        if not self._fe_axes or len(set(self._fe_axes)) != len(self._fe_axes):
            raise SlicingError(f"axes={axes!r} must name at least one axis, and none twice.")

    def _plan(self, context: PlanContext) -> Plan:
        return FlipPlan(context, self._fe_axes)

    def _merger(self, context: MergeContext) -> Merger:
        if not isinstance(context.plan, FlipPlan):
            raise SlicingError(
                "there are no flips to undo, because this slicer has cut nothing. Give it a `slice` key."
            )
        return _UnflipMerger(self, context.plan, context)

    def _blends(self, plan: Any) -> bool:
        return True

    def _averages(self, plan: Any, key: Key) -> bool:
        return True

    def _may_lack_batch(self, rank: int) -> bool:
        return any(axis % rank == 0 for axis in self._fe_axes) or len(self._fe_axes) == rank - 1


class FlipPlan(Plan):
    def __init__(self, context: PlanContext, axes: tuple[int, ...]) -> None:
        self.shape, self.axes, self.lengths = context.shape, axes, cut_lengths(context.shapes, axes)
        for label, shape in context.shapes.items():
            if len({axis % len(shape) for axis in axes}) != len(axes):
                raise SlicingError(f"axes={axes} names an axis of key {label}, of shape {shape}, twice. Name it once.")

    def __len__(self) -> int:
        return 1 << len(self.axes)

    def flipped(self, index: int) -> list[int]:
        return [axis for bit, axis in enumerate(reversed(self.axes)) if index >> bit & 1]

    def window(self, index: int) -> Window:
        return tuple(slice(0, length) for length in self.shape)

    def _locate(self, index: int, inner: Window) -> Window:
        located = list(super()._locate(index, inner))
        for axis in self.flipped(index):
            located[axis] = slice(self.shape[axis] - located[axis].stop, self.shape[axis] - located[axis].start)
        return tuple(located)

    def weight(self, index: int) -> float:
        return 1.0

    def cut(self, array: Any, index: int) -> Tensor:
        array = as_tensor(array)
        return backend_of(array).flip(array, self.flipped(index)) if index else array


class _UnflipMerger(MeanMerger):
    def __init__(self, owner: Slicer, plan: FlipPlan, context: MergeContext) -> None:
        super().__init__(replace(context, weight=equal_weight))
        self._owner, self._plan = owner, plan
        self._labels: np.ndarray | None = None

    def add(self, index: int, value: Tensor) -> None:
        plan, shape = self._plan, shape_of(value)
        if len(shape) != len(plan.shape) or [shape[axis] for axis in plan.axes] != plan.lengths:
            raise SlicingError(
                f"a result of shape {shape} cannot be flipped back on axes {plan.axes} of an input of shape "
                f"{plan.shape}. If it does not move with the input, as class logits do not, merge it with MeanUnslicer."
            )
        value = plan.cut(value, index)
        if dtypes.is_exact(dtype_of(value)) and not is_traced(value) and "labels" not in settled(self._owner):
            self._warn_of_labels(snapshot(value))
        super().add(index, value)

    def _warn_of_labels(self, labels: np.ndarray) -> None:
        self._labels = labels if self._labels is None else self._labels
        if not np.array_equal(labels, self._labels):
            warn(
                self._owner,
                "labels",
                f"{type(self._owner).__name__}, key {self._context.key!r}: the flips give different values of dtype "
                f"{labels.dtype}, and their mean is no label. Average the scores, and take the labels afterwards. If "
                "the mean is meant, return floats.",
            )
