"""The merger that flips results back, and averages them or takes their vote."""

from dataclasses import replace

from fe_slicing.backend._base import Tensor
from fe_slicing.backend._places import as_tensor, shape_of
from fe_slicing.backend._registry import backend_of
from fe_slicing.errors import SlicingError
from fe_slicing.geometry._flips import FlipPlan
from fe_slicing.geometry._piece import as_range, flipped_axes
from fe_slicing.geometry._plan import Plan, geometry_of, has_own_cut, has_own_piece, input_shape
from fe_slicing.merge._base import BlockNeeds, MergeContext, Merger, equal_weight
from fe_slicing.merge._reductions import MeanMerger, VoteMerger, mean_or_vote


class UnflipMerger(Merger):
    """`mode` is "avg", "vote", or None to average floats and take the vote of integers."""

    borrows = fills_block = True  # Each piece is the whole input, so there is only ever one block.

    def __init__(self, mode: str | None, plan: Plan, context: MergeContext) -> None:
        if has_own_cut(plan) and not has_own_piece(plan):
            raise SlicingError(
                f"{type(plan).__name__} has its own cut, but does not say which pieces are flipped. Override its "
                "`piece` too, or give the slicer a _merger."
            )
        self._mode, self._plan, self._context = mode, plan, replace(context, weight=equal_weight)
        self._reduction: Merger | None = None

    def _fe_needs(self, width: int) -> BlockNeeds:
        return BlockNeeds(copies=3)

    def _reduction_for(self, value: Tensor) -> Merger:
        if self._reduction is None:
            named = {"vote": VoteMerger, "avg": MeanMerger}.get(self._mode or "")
            self._reduction = named(self._context) if named else mean_or_vote(value, self._context)
        return self._reduction

    def add(self, index: int, value: Tensor) -> None:
        value = self._unflipped(index, value)
        self._reduction_for(value).add(index, value)

    def all_skipped(self, index: int, sample: Tensor) -> None:
        sample = self._unflipped(index, sample)
        self._reduction_for(sample).all_skipped(index, sample)

    def result(self) -> Tensor:
        return self._reduction and self._reduction.result()

    def _unflipped(self, index: int, value: Tensor) -> Tensor:
        piece, whole, shape = self._plan.piece(index), input_shape(self._plan), shape_of(value)
        if any(len(as_range(piece.window[axis])) != whole[axis] for axis in piece.axes):
            raise SlicingError(f"piece {index} is not the whole input, but {piece.window}. Use NestedSlicer for that.")
        pair = self._plan.swapped(index) if isinstance(self._plan, FlipPlan) else ()
        pair = tuple(axis % len(whole) for axis in pair)
        given = geometry_of(self._plan).padded_shape(index) if pair else whole
        declared, path = self._context._axes_to_unflip, (self._context.key, *self._context.path)
        places = declared and declared(path, len(whole), piece.axes, shape)
        if places is None and (len(shape) != len(whole) or any(shape[axis] != given[axis] for axis in piece.axes)):
            raise SlicingError(
                f"a result of shape {shape} cannot be flipped back on axes {piece.axes} of an input of shape "
                f"{whole}. For a map of another shape or a grid, put the flips inside windows, and give those the "
                "scale, valid, out_axes or unslice_mode='grid' that says so. If the result does not move with the "
                "input, as class logits do not, merge it with MeanUnslicer."
            )
        moved = dict(zip(piece.axes, piece.axes if places is None else places, strict=False))
        value, axes = as_tensor(value), tuple(at for axis, at in moved.items() if axis in flipped_axes(piece))
        if pair and moved:
            value = backend_of(value).swap_axes(value, *(moved[axis] for axis in pair))
        return backend_of(value).flip(value, axes) if axes else value
