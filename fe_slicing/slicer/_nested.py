"""NestedSlicer."""

from collections.abc import Iterable

from fe_slicing.config._arguments import Key
from fe_slicing.errors import SlicingError
from fe_slicing.geometry._plan import Plan, PlanContext
from fe_slicing.merge._base import MergeContext, Merger
from fe_slicing.slicer import _hooks as hooks
from fe_slicing.slicer._base import Slicer


class NestedSlicer(Slicer):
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
            if hooks.cut_level(level) is None:
                raise SlicingError(
                    f"{type(level).__name__} does not cut, so it cannot be a level. List it beside the NestedSlicer."
                )
        named = [level for level in (outer, inner) if not level._fe_claims_rest]
        if len(named) == 2 and (odd := set(outer.unslice_inputs) ^ set(inner.unslice_inputs)):
            raise SlicingError(
                f"only one level merges {sorted(odd, key=str)}: outer unslices {outer.unslice_inputs} and inner "
                f"{inner.unslice_inputs}. Give both the same `unslice`, or list an unslicer beside the NestedSlicer."
            )
        cuts = list(dict.fromkeys(outer.slice_inputs + inner.slice_inputs))
        super().__init__(cuts or None, list(named[0].unslice_inputs) if named else ())
        self._fe_levels = (outer, inner)
        self.mode = outer.mode | inner.mode if outer.mode and inner.mode else set()

    # The levels do the work. These two only mark the class as one that streams in both directions.

    def _plan(self, context: PlanContext) -> Plan:
        raise SlicingError("neither level cuts the keys that are present. Check their `slice` keys.")

    def _merger(self, context: MergeContext) -> Merger:
        raise SlicingError(
            "there is nothing to merge into, because this slicer has cut nothing. Cut first, or pass original_data."
        )

    def _check_keys(self, cut: Iterable[Key], merged: Iterable[Key]) -> None:
        cut, merged = list(cut), list(merged)
        for level in self._fe_levels:
            level._check_keys(cut, merged)
