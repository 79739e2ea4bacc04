"""What AxisSlicer and ConcatSlicer share."""

from collections.abc import Sequence

from fe_slicing.config._arguments import KeyPath
from fe_slicing.geometry._grid import ChunkPlan, grid_of
from fe_slicing.geometry._plan import Plan, PlanContext, Shape
from fe_slicing.merge._base import MergeContext, Merger
from fe_slicing.merge._joins import ChunkMerger, JoinMerger
from fe_slicing.slicer._base import Slicer
from fe_slicing.wrappers._base import ResultAxis


def joined_axis(plan: Plan, axis: int, shape: Shape) -> dict[int, ResultAxis] | None:
    """For results that were joined on `axis`, if that has brought back the axis that a plan cut into chunks."""
    if (grid := grid_of(plan)) is None or grid.chunks is None or not -len(shape) <= axis < len(shape):
        return None
    [source] = grid.axes
    return {axis % len(shape): ResultAxis(shape[axis], source, 0.0, 1.0)} if shape[axis] == grid.chunks.length else None


class ChunkingSlicer(Slicer):
    _fe_needs_plan = False
    _fe_axis: int
    _fe_size: int
    _fe_drops_axis: bool

    def _plan(self, context: PlanContext) -> Plan:
        return ChunkPlan(context, self._fe_axis, self._fe_size, self._fe_drops_axis)

    def _fe_dropped_axes(self) -> Sequence[int]:
        return [self._fe_axis] * self._fe_drops_axis

    def _fe_result_axes(self, plan: Plan, path: KeyPath, shape: Shape) -> dict[int, ResultAxis] | None:
        return joined_axis(plan, self._fe_axis, shape) or {}

    def _merger(self, context: MergeContext) -> Merger:
        grid, axis, stacks = grid_of(context.plan), self._fe_axis, self._fe_drops_axis
        if grid is None or grid.chunks is None:
            return JoinMerger(axis, stacks, context)
        if grid.has_ragged_input and stacks and not context.may_skip:
            return JoinMerger(axis, True, context, may_be_ragged=True)
        return ChunkMerger(grid.chunks, axis, stacks, context)
