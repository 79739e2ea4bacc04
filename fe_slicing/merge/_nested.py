"""The merger of one slicer inside another."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import Any

from fe_slicing import nest
from fe_slicing.geometry._nested import NestedPlan
from fe_slicing.geometry._plan import Plan, levels_of
from fe_slicing.merge._base import MergeContext, Merger, inside

_MANY_PIECES = 16
MakeMerger = Callable[[Plan, MergeContext], Merger]


def blended(context: MergeContext, blended_by: str | None, averaged_by: str | None) -> MergeContext:
    """A copy that names the outer slicers that will mix the merger's result with others, or average it."""
    return replace(
        context, _blended_by=blended_by or context._blended_by, _averaged_by=averaged_by or context._averaged_by
    )


class NestedMerger(Merger):
    """Holds one inner merger at a time. An outer piece whose pieces were all skipped counts as skipped.

    `blended_by` names an outer slicer that mixes the inner results, and `averaged_by` one that takes their mean.
    `axes_to_unflip` tells a FlipSlicer at any level where its axes lie in a result, if another level declares that.
    `has_canvas` says that an outer level merges windows or tiles, so inner results should stay on the model's device.
    """

    borrows = True

    def __init__(
        self,
        plan: NestedPlan,
        make_outer: MakeMerger,
        make_inner: MakeMerger,
        context: MergeContext,
        blended_by: str | None,
        averaged_by: str | None,
        axes_to_unflip: Callable[..., Sequence[int] | None],
        has_canvas: bool,
    ) -> None:
        context = replace(context, _axes_to_unflip=context._axes_to_unflip or axes_to_unflip)
        depth = len(levels_of(plan.outer))
        self._plan, self._make_inner = plan, make_inner
        self._outer = make_outer(
            plan.outer, replace(context, weight=plan.outer.weight, _region=context._region[:depth])
        )
        # Move large inner results off the device as they are merged. Small ones stay, or the host would wait for each.
        is_large = len(plan) >= len(plan.outer) * min(len(plan.outer), _MANY_PIECES)
        resting = context._destination if is_large and not has_canvas else None
        inner = blended(context, blended_by, averaged_by)
        self._context = replace(inner, _home=None, _resting=resting, _region=context._region[depth:])
        self._inner: Merger | None = None
        self._number, self._indices = 0, range(0)  # The current outer piece, and the indices of its inner pieces.

    def _opened(self, index: int) -> Merger:
        if self._inner is None or index not in self._indices:
            self._close()
            self._number = self._plan.split(index)[0]
            self._indices, plan = self._plan.indices_in(self._number), self._plan.inner[self._number]
            context = inside(replace(self._context, weight=plan.weight), partial(self._plan.in_whole, self._number))
            self._inner = self._make_inner(plan, context)
        return self._inner

    def _close(self) -> None:
        if self._inner is not None:
            inner, self._inner = self._inner, None
            self._outer.add(self._number, inner.result())

    def add(self, index: int, value: Any) -> None:
        self._opened(index).add(index - self._indices.start, value)
        if index == self._indices[-1]:
            self._close()

    def add_group(self, indices: Sequence[int], values: Any, rows: int | None) -> None:
        start, unit = 0, 1 if rows is None else rows
        while start < len(indices):
            inner = self._opened(indices[start])
            stop = bisect_left(indices, self._indices.stop)
            own = [index - self._indices.start for index in indices[start:stop]]
            is_run = own[-1] - own[0] == len(own) - 1
            part = nest.map_leaves(itemgetter(slice(start * unit, stop * unit)), values)
            inner.add_group(range(own[0], own[-1] + 1) if is_run else own, part, rows)
            if indices[stop - 1] == self._indices[-1]:
                self._close()
            start = stop

    def all_skipped(self, index: int, sample: Any) -> None:
        inner = self._opened(index)
        inner.all_skipped(index - self._indices.start, sample)
        self._inner = None
        self._outer.all_skipped(self._number, inner.result())

    def result(self) -> Any:
        self._close()
        return self._outer.result()
