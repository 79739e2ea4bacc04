"""NestedSlicer."""

from functools import partial
from typing import Any

from fe_slicing.errors import SlicingError
from fe_slicing.geometry._nested import NestedReader
from fe_slicing.geometry._plan import Plan
from fe_slicing.geometry._reader import Data, Reader, ReadOptions
from fe_slicing.merge._base import MergeContext, Merger
from fe_slicing.merge._nested import NestedMerger
from fe_slicing.slicer._base import Slicer
from fe_slicing.slicer._keys import KeyedSlicer
from fe_slicing.slicer._nesting import NestingSlicer
from fe_slicing.slicer._plain import make_merger, open_reader


class NestedSlicer(NestingSlicer):
    """Runs `inner` on each piece of `outer`, and merges inner first. Each level streams.

    It cuts the keys of both levels, and both must merge the same keys. A level with no keys takes those of
    the other. A level that is off for a mode or dataset passes the data through.

    Args:
        outer: The slicer that cuts first.
        inner: The slicer that cuts each of its pieces. It may be a NestedSlicer.

    Example:
        >>> both = fs.NestedSlicer(fs.SlidingSlicer((4,), overlap=0.5), fs.FlipSlicer(0))
        >>> len(fs.sliced(np.sqrt, both).plan(np.ones(8)))
        6
    """

    def __init__(self, outer: Slicer, inner: Slicer) -> None:
        for level in (outer, inner):
            if not isinstance(level, Slicer):
                raise TypeError(f"outer and inner must be Slicers, but got {level!r}.")
            if not level._fe_can_cut():
                raise SlicingError(
                    f"{type(level).__name__} does not cut, so it cannot be a level. List it beside the NestedSlicer."
                )
        named = [level for level in (outer, inner) if not level._fe_takes_the_rest]
        if len(named) == 2 and (odd := set(outer.unslice_inputs) ^ set(inner.unslice_inputs)):
            raise SlicingError(
                f"only one level merges {sorted(odd, key=str)}: outer unslices {outer.unslice_inputs} and inner "
                f"{inner.unslice_inputs}. Give both the same `unslice`, or list an unslicer beside the NestedSlicer."
            )
        cuts = list(dict.fromkeys(outer.slice_inputs + inner.slice_inputs))
        super().__init__(cuts or None, list(named[0].unslice_inputs) if named else ())
        self._fe_levels = (outer, inner)
        self.mode = outer.mode | inner.mode if outer.mode and inner.mode else set()

    def _fe_levels_reader(self, keyed: KeyedSlicer, batch: Data, options: ReadOptions, plan: Plan | None) -> Reader:
        if len(keyed.levels) == 1:
            return super()._fe_levels_reader(keyed, batch, options, plan)
        open_outer, open_inner = (partial(open_reader, level) for level in keyed.levels)
        data = {key: batch[key] for key in keyed.cuts if key in batch}
        return NestedReader(
            keyed.name, open_outer, open_inner, data, batch, options, plan, keyed.levels[1].cuts_by_plan
        )

    def _fe_levels_merger(self, keyed: KeyedSlicer, context: MergeContext) -> Merger:
        plan: Any = context.plan
        if plan is None:
            raise SlicingError(
                "there is nothing to merge into, because this slicer has cut nothing. Cut first, or pass original_data."
            )
        if len(keyed.levels) == 1:
            return super()._fe_levels_merger(keyed, context)
        make_outer, make_inner = (partial(make_merger, level) for level in keyed.levels)
        blenders = keyed.levels[0].blenders(plan.outer, context.key, with_plugins=True)
        return NestedMerger(plan, make_outer, make_inner, context, *blenders)
