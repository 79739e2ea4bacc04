"""FlipSlicer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fe_slicing.config._arguments import Key, KeyPath, choice, integer, listed
from fe_slicing.config._filters import Filter
from fe_slicing.errors import SlicingError
from fe_slicing.geometry._flips import FlipPlan
from fe_slicing.geometry._plan import Plan, PlanContext
from fe_slicing.merge._base import MergeContext, Merger
from fe_slicing.merge._flips import UnflipMerger
from fe_slicing.slicer._base import Keys, Slicer
from fe_slicing.slicer._declaration import Declaration
from fe_slicing.slicer._options import ByKey


@dataclass(frozen=True, kw_only=True)
class _Flips(Declaration):
    axes: tuple[int, ...]
    rule: ByKey

    def blends(self, plan: Plan) -> bool:
        return True

    def averages(self, plan: Plan, key: Key) -> bool:
        return "avg" in self.rule.within(key)

    def check_keys(self, cut: Sequence[Key], merged: Sequence[Key], ids: Sequence[Key] = ()) -> None:
        self.rule.check_keys(merged)

    def check_paths(self, paths: Sequence[KeyPath]) -> None:
        self.rule.check_paths(paths)


class FlipSlicer(Slicer):
    """Runs every combination of flips, flips each result back, and averages them.

    An output is flipped back if it has the input's rank and lengths, or if windows nested with the flips declare its
    shape. Merge any other, such as class logits, with MeanUnslicer. The components of a vector field are not negated.

    Args:
        axes: The axes to flip. There are two pieces for one axis, four for two, and so on.
        slice: The keys to flip.
        unslice: The keys to flip back and average.
        mode: The modes in which it is on.
        ds_id: The datasets for which it is on.
        unslice_mode: "avg" takes the mean. "vote" takes the commonest value, and on a tie that of the earliest flip,
            of which the first is no flip. By default floats are averaged, and integers and bools vote. It also takes
            a dict by key.
        turns: Also take the quarter turns in the plane of the last two `axes`, which doubles the pieces. Two axes so
            give eight views. The two axes' cells should be of one size.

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
        *,
        unslice_mode: str | Mapping[Any, str] | None = None,
        turns: bool = False,
    ) -> None:
        super().__init__(slice, unslice, mode, ds_id)
        own = tuple(integer(axis, "Each of axes") for axis in listed(axes))
        rule = ByKey.parse(unslice_mode, "unslice_mode", _rule, None)
        self._fe_declared: _Flips = _Flips(axes=own, rule=rule, turns=bool(turns))
        if turns and len(own) == 1:
            raise SlicingError(f"turns need a plane, but axes={axes!r} names one axis. Name two.")
        if not own or len(set(own)) != len(own):
            raise SlicingError(f"axes={axes!r} must name at least one axis, and none twice.")

    def _plan(self, context: PlanContext) -> Plan:
        return FlipPlan(context, self._fe_declared.axes, self._fe_declared.turns)

    def _merger(self, context: MergeContext) -> Merger:
        if context.plan is None:
            raise SlicingError(
                "there are no flips to undo, because this slicer has cut nothing. Give it a `slice` key."
            )
        return UnflipMerger(self._fe_declared.rule[(context.key, *context.path)], context.plan, context)


def _rule(mode: Any) -> str | None:
    return None if mode is None else choice(mode, "unslice_mode", ("avg", "vote"))
