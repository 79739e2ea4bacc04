"""The merger of slicers that run one after the other."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from fe_slicing.backend._base import Tensor
from fe_slicing.backend._places import shape_of
from fe_slicing.errors import SlicingError
from fe_slicing.geometry._chain import ChainPlan
from fe_slicing.merge._base import MergeContext, Merger, equal_weight
from fe_slicing.merge._keyed import KeyMerger
from fe_slicing.merge._nested import MakeMerger, blended
from fe_slicing.merge._reductions import mean_or_vote


class ChainMerger(Merger):
    """Each slicer of the chain merges its own pieces. The results are then averaged, or put to a vote if integers.

    Args:
        slicer: The chain, for errors.
        plan: Its plan.
        makers: For each link, a function that makes its merger.
        context: The key's context.
    """

    borrows = True

    def __init__(self, slicer: Any, plan: ChainPlan, makers: Sequence[MakeMerger], context: MergeContext) -> None:
        self._plan, self._makers, self._name = plan, makers, type(slicer).__name__
        self._context = replace(blended(context, self._name, None), _memo=None)
        self._results = KeyMerger(slicer, _Agreement, replace(context, weight=equal_weight), lambda paths: None)
        self._link: Merger | None = None
        self._number = self._added = 0

    def _opened(self, number: int) -> Merger:
        if self._link is None or number != self._number:
            self._close()
            plan, start, weight = self._plan.links[number], self._plan.starts[number], self._context.weight
            context = replace(self._context, weight=lambda index: weight(start + index))
            self._link, self._number = self._makers[number](plan, context), number
        return self._link

    def _close(self) -> None:
        if self._link is not None:
            link, self._link = self._link, None
            self._results.add(self._number, link.result())

    def _refuse_gap(self, expected: int) -> None:
        if self._added != expected and (self._context._has_skippers or not self._context._has_nodata):
            raise SlicingError(
                f"{self._name}, key {self._context.key!r}: a skip or a mask left out piece {self._added}, so its fill "
                "would be averaged with what the other slicers computed there. Cut larger tiles first, and give "
                "them the skip or the mask, as in NestedSlicer(MaskedSlicer(tiles, mask), chain)."
            )

    def add(self, index: int, value: Any) -> None:
        self._refuse_gap(index)
        number, own = self._plan.split(index)
        self._opened(number).add(own, value)
        self._added += 1

    def all_skipped(self, index: int, sample: Any) -> None:
        number, own = self._plan.split(index)
        self._opened(number).all_skipped(own, sample)

    def result(self) -> Any:
        if self._added:
            self._refuse_gap(len(self._plan))
        self._close()
        return self._results.result()


class _Agreement(Merger):
    """The mean or the vote of the links' results for one tensor."""

    borrows = True

    def __init__(self, context: MergeContext) -> None:
        self._context = context
        self._reduction: Merger | None = None

    def add(self, index: int, value: Tensor) -> None:
        if self._reduction is None:
            self._reduction, self._shape = mean_or_vote(value, self._context), shape_of(value)
        if shape_of(value) != self._shape:
            raise SlicingError(
                f"its slicers' results have the shapes {self._shape} and {shape_of(value)}, and cannot be averaged. "
                "Give each slicer the same scale. For a detector, add a BoxUnslicer."
            )
        self._reduction.add(index, value)

    def result(self) -> Tensor:
        return self._reduction and self._reduction.result()
