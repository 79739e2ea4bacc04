"""What NestedSlicer and MaskedSlicer share: other slicers within them do the cutting and merging."""

from collections.abc import Iterable

from fe_slicing.config._arguments import Key
from fe_slicing.errors import SlicingError
from fe_slicing.geometry._plan import Plan, PlanContext, levels_of
from fe_slicing.geometry._reader import Data, Reader, ReadOptions, make_plan
from fe_slicing.merge._base import MergeContext, Merger
from fe_slicing.slicer._base import Slicer
from fe_slicing.slicer._keys import KeyedSlicer, is_overridden
from fe_slicing.slicer._overrides import NestingPlanContext, SubclassContext, note_built_in, with_plan
from fe_slicing.slicer._plain import make_merger, open_reader


class NestingSlicer(Slicer):
    """Its streaming hooks give what its levels make, so that a subclass can override them and call `super()`."""

    def _plan(self, context: PlanContext) -> Plan:
        if not isinstance(context, NestingPlanContext):
            raise SlicingError("no level of it cuts the keys that are present. Check their `slice` keys.")
        return context._fe_plan

    def _merger(self, context: MergeContext) -> Merger:
        if not isinstance(context, SubclassContext) or not context._fe_keyed.levels:
            raise SlicingError(
                "there is nothing to merge into, because this slicer has cut nothing. Cut first, or pass original_data."
            )
        note_built_in(context)
        return self._fe_levels_merger(context._fe_keyed, context)

    def _fe_reader(self, keyed: KeyedSlicer, batch: Data, options: ReadOptions, plan: Plan | None) -> Reader:
        if not keyed.levels:
            return super()._fe_reader(keyed, batch, options, plan)
        reader = self._fe_levels_reader(keyed, batch, options, plan)
        if plan is not None or not is_overridden(self, "_plan"):
            return reader

        def hook(context: PlanContext) -> Plan:
            return self._plan(with_plan(context, reader.plan))

        if (plan := make_plan(hook, keyed.name, reader.data, batch, options)) is reader.plan:
            return reader
        if len(levels_of(reader.plan)) > 1:
            raise SlicingError(
                f"{keyed.name}: _plan must return what super()._plan gives, since each level cuts by a plan of its "
                "own. To change where pieces lie, override _plan in a level."
            )
        return self._fe_levels_reader(keyed, batch, options, plan)

    def _fe_merger(self, keyed: KeyedSlicer, context: MergeContext) -> Merger:
        if not keyed.levels or is_overridden(self, "_merger"):
            return super()._fe_merger(keyed, context)
        note_built_in(context)
        return self._fe_levels_merger(keyed, context)

    def _fe_levels_reader(self, keyed: KeyedSlicer, batch: Data, options: ReadOptions, plan: Plan | None) -> Reader:
        return open_reader(keyed.levels[0], batch, options, plan)

    def _fe_levels_merger(self, keyed: KeyedSlicer, context: MergeContext) -> Merger:
        return make_merger(keyed.levels[0], context.plan, context)

    def _fe_check_keys(self, cut: Iterable[Key], merged: Iterable[Key]) -> None:
        cut, merged = list(cut), list(merged)
        for level in self._fe_levels:
            level._fe_check_keys(cut, merged)
