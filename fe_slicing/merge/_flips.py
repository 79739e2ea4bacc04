"""The merger that flips results back and averages them."""

from dataclasses import replace

import numpy as np

from fe_slicing.backend import _dtypes as dtypes
from fe_slicing.backend._agreement import snapshot
from fe_slicing.backend._base import Tensor
from fe_slicing.backend._places import as_tensor, dtype_of, shape_of
from fe_slicing.backend._registry import backend_of, is_traced
from fe_slicing.errors import SlicingError, settled, warn
from fe_slicing.geometry._piece import as_range, flipped_axes
from fe_slicing.geometry._plan import Plan, has_own_cut, has_own_piece, input_shape
from fe_slicing.merge._base import MergeContext, equal_weight
from fe_slicing.merge._reductions import MeanMerger


class UnflipMerger(MeanMerger):
    """`owner` is the slicer, for which the warning comes once."""

    def __init__(self, owner: object, plan: Plan, context: MergeContext) -> None:
        if has_own_cut(plan) and not has_own_piece(plan):
            raise SlicingError(
                f"{type(plan).__name__} has its own cut, but does not say which pieces are flipped. Override its "
                "`piece` too, or give the slicer a _merger."
            )
        super().__init__(replace(context, weight=equal_weight))
        self._owner, self._plan = owner, plan
        self._labels: np.ndarray | None = None

    def add(self, index: int, value: Tensor) -> None:
        piece, whole, shape = self._plan.piece(index), input_shape(self._plan), shape_of(value)
        if any(len(as_range(piece.window[axis])) != whole[axis] for axis in piece.axes):
            raise SlicingError(f"piece {index} is not the whole input, but {piece.window}. Use NestedSlicer for that.")
        if len(shape) != len(whole) or any(shape[axis] != whole[axis] for axis in piece.axes):
            raise SlicingError(
                f"a result of shape {shape} cannot be flipped back on axes {piece.axes} of an input of shape "
                f"{whole}. If it does not move with the input, as class logits do not, merge it with MeanUnslicer. "
                "If it is a resized map, average the flips in the model."
            )
        value = as_tensor(value)
        if axes := flipped_axes(piece):
            value = backend_of(value).flip(value, axes)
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
