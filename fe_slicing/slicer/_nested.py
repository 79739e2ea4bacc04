"""NestedSlicer, MaskedSlicer and ChainSlicer, in which other slicers do the cutting and merging."""

from dataclasses import dataclass
from typing import Any

from fe_slicing.config._arguments import key
from fe_slicing.errors import SlicingError
from fe_slicing.geometry._plan import Plan, PlanContext
from fe_slicing.merge._base import MergeContext, Merger
from fe_slicing.slicer._base import Slicer
from fe_slicing.slicer._declaration import Declaration
from fe_slicing.slicer._hooks import STREAMING, cut_style
from fe_slicing.slicer._keys import checked_mask, for_one_key
from fe_slicing.slicer._options import fraction
from fe_slicing.slicer._overrides import NestingPlanContext, SubclassContext, note_built_in
from fe_slicing.slicer._plain import NOTHING_CUT, merger_of_levels


class _NestingSlicer(Slicer):
    """The streaming hooks return the levels' plan and merger, so that a subclass's override can call `super()`."""

    def _plan(self, context: PlanContext) -> Plan:
        if not isinstance(context, NestingPlanContext):
            raise SlicingError("no level of it cuts the keys that are present. Check their `slice` keys.")
        return context._fe_plan

    def _merger(self, context: MergeContext) -> Merger:
        if not isinstance(context, SubclassContext) or not context._fe_keyed.parts[1:]:
            raise SlicingError(NOTHING_CUT)
        note_built_in(context)
        return merger_of_levels(context._fe_keyed, context)


class NestedSlicer(_NestingSlicer):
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
            if cut_style(level) is None:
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
        self._fe_declared = Declaration(levels=(outer, inner))
        self.mode = outer.mode | inner.mode if outer.mode and inner.mode else set()


class MaskedSlicer(_NestingSlicer):
    """Runs only those pieces of a slicer that a mask touches. The rest are never read, and their cells get `fill`.

    It has the keys, modes and datasets of its slicer.

    Args:
        slicer: Any slicer with a plan, a NestedSlicer too.
        mask: An array that is not 0 where there is work to do; or the key of one, which then does not reach the
            model. It spans the whole input at any resolution, and has the input's rank or one axis for each cut axis.
        min_share: How much of a window, or of a halo tile's core, must be inside the mask. With 0, any touch will do,
            and cells inside the mask get what they would without it.

    Example:
        >>> windows = fs.MaskedSlicer(fs.SlidingSlicer((2,), fill=-1), np.array([1, 0, 0, 1]))
        >>> fs.sliced(np.square, windows)(np.arange(8.0))
        array([ 0.,  1., -1., -1., -1., -1., 36., 49.])
    """

    def __init__(self, slicer: Slicer, mask: Any, *, min_share: float = 0.0) -> None:
        if not isinstance(slicer, Slicer):
            raise TypeError(f"slicer must be a Slicer, but got {slicer!r}.")
        _require_plans(slicer, "MaskedSlicer")
        super().__init__(slicer.slice_inputs or None, () if slicer._fe_takes_the_rest else list(slicer.unslice_inputs))
        self.mode, self.ds_id = slicer.mode, slicer.ds_id
        mask = key(mask, "mask") if isinstance(mask, str | int) else checked_mask(mask)
        self._fe_declared = Declaration(levels=(slicer,), mask=mask, min_share=float(fraction(min_share, "min_share")))
        if not 0 <= min_share <= 1:
            raise SlicingError(f"min_share must be from 0 to 1, but got {min_share!r}. For a tenth, give 0.1.")


class ChainSlicer(_NestingSlicer):
    """Runs the pieces of each slicer in turn: for example small tiles, and then the whole picture.

    Beside a BoxUnslicer, all pieces go into one merge, and each object comes once. An object that a larger piece saw
    whole replaces its fragments. Without an unslicer, each slicer merges its own pieces, and their results are
    averaged; integers and bools vote.

    Args:
        *slicers: Slicers that cut and merge the same keys. One with no keys takes those of the others, and one that is
            off for a mode or dataset is left out.

    Example:
        >>> tiles, whole = fs.SlidingSlicer((4,), overlap=0.5), fs.SlidingSlicer((8,))
        >>> len(fs.sliced(np.sqrt, fs.ChainSlicer(tiles, whole)).plan(np.ones(8)))
        4
    """

    def __init__(self, *slicers: Slicer) -> None:
        if not slicers:
            raise SlicingError("it needs slicers to run, as in ChainSlicer(tiles, whole).")
        for slicer in slicers:
            if not isinstance(slicer, Slicer):
                raise TypeError(
                    f"each argument must be a Slicer, as in ChainSlicer(a, b), but one is a {type(slicer).__name__}."
                )
            _require_plans(slicer, "ChainSlicer")
        cutting = [slicer.slice_inputs for slicer in slicers if slicer.slice_inputs]
        merging = [slicer.unslice_inputs for slicer in slicers if not slicer._fe_takes_the_rest]
        if any(own != cutting[0] for own in cutting) or any(set(own) != set(merging[0]) for own in merging):
            raise SlicingError(
                f"its slicers cut {cutting} and merge {merging}. Give them the same `slice` and `unslice`, or give "
                "keys to the first one only."
            )
        super().__init__(list(cutting[0]) if cutting else None, list(merging[0]) if merging else ())
        self._fe_declared = _Chain(links=slicers)
        modes = [slicer.mode for slicer in slicers]
        self.mode = set().union(*modes) if all(modes) else set()


@dataclass(frozen=True, kw_only=True)
class _Chain(Declaration):
    def blends(self, plan: Plan) -> bool:
        return True


def _require_plans(slicer: Slicer, outer: str) -> None:
    for level in reversed(for_one_key(slicer, 0).flattened):
        if level.cut_style != STREAMING:
            remedy = "Give it a _plan." if level.can_cut else f"List it beside the {outer}."
            raise SlicingError(f"{level.name} has no plan that says where pieces lie. {remedy}")
