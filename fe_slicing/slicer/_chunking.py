"""What AxisSlicer and ConcatSlicer share."""

from fe_slicing.geometry._plan import Plan, PlanContext
from fe_slicing.merge._base import MergeContext, Merger
from fe_slicing.merge._joins import ChunkMerger, JoinMerger
from fe_slicing.slicer._base import Slicer
from fe_slicing.slicer._plans import ChunkPlan


class ChunkingSlicer(Slicer):
    _fe_needs_plan = False
    _fe_axis: int
    _fe_size: int
    _fe_drops_axis: bool

    def _plan(self, context: PlanContext) -> Plan:
        return ChunkPlan(context, self._fe_axis, self._fe_size, self._fe_drops_axis)

    def _may_lack_batch(self, rank: int) -> bool:
        """A bare plane of a volume, or a strip of a picture."""
        return rank <= 2 and self._fe_axis % (rank + self._fe_drops_axis) != 0

    def _merger(self, context: MergeContext) -> Merger:
        if isinstance(context.plan, ChunkPlan):
            if context.plan.cuts_ragged and self._fe_drops_axis and not context.may_skip:
                return JoinMerger(self._fe_axis, True, context, may_be_ragged=True)
            return ChunkMerger(context.plan.track, self._fe_axis, self._fe_drops_axis, context)
        return JoinMerger(self._fe_axis, self._fe_drops_axis, context)
