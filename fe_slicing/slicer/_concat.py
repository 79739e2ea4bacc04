"""ConcatSlicer and AxisSlicer, which cut one axis into chunks."""

import copy
from dataclasses import dataclass, replace

from fe_slicing.config._arguments import KeyPath, integer
from fe_slicing.config._filters import Filter
from fe_slicing.geometry._grid import ChunkPlan, grid_of
from fe_slicing.geometry._pace import Pace
from fe_slicing.geometry._plan import Plan, PlanContext, Shape
from fe_slicing.merge._base import MergeContext, Merger
from fe_slicing.merge._joins import ChunkMerger, JoinMerger
from fe_slicing.slicer._base import Keys, Slicer
from fe_slicing.slicer._declaration import Declaration
from fe_slicing.wrappers._base import ResultAxis


class Join(Declaration):
    """Results are joined along `axis`. They have a place in the input if that restores an axis cut into chunks."""

    def result_axes(self, plan: Plan, path: KeyPath, shape: Shape) -> dict[int, ResultAxis] | None:
        if (grid := grid_of(plan)) is None or grid.chunks is None or not -len(shape) <= self.axis < len(shape):
            return None
        [source], at = grid.axes, self.axis % len(shape)
        return {at: ResultAxis(shape[at], source, 0.0, 1.0)} if shape[at] == grid.chunks.length else None


@dataclass(frozen=True, kw_only=True)
class Chunks(Join):
    """Chunks of `size` cells along `axis`. If that axis is among `dropped_axes`, they are single cells without it."""

    size: int
    needs_plan: bool = False
    plans_by_shape: bool = True

    def cut_sizes(self) -> dict[int, int]:
        return {self.axis: 1}

    def pace(self, axis: int, sees_all: bool) -> Pace:
        return Pace(self.size, self.size, self.size)

    def result_axes(self, plan: Plan, path: KeyPath, shape: Shape) -> dict[int, ResultAxis] | None:
        return super().result_axes(plan, path, shape) or {}


class ChunkingSlicer(Slicer):
    _fe_declared: Chunks

    def _plan(self, context: PlanContext) -> Plan:
        chunks = self._fe_declared
        return ChunkPlan(context, chunks.axis, chunks.size, bool(chunks.dropped_axes))

    def _merger(self, context: MergeContext) -> Merger:
        grid, axis, stacks = grid_of(context.plan), self._fe_declared.axis, bool(self._fe_declared.dropped_axes)
        if grid is None or grid.chunks is None:
            return JoinMerger(axis, stacks, context)
        if grid.has_ragged_input and stacks and not context.may_skip:
            return JoinMerger(axis, True, context, may_be_ragged=True)
        return ChunkMerger(grid.chunks, axis, stacks, context)


class ConcatSlicer(ChunkingSlicer):
    """Cuts an axis into chunks, of which the last may be short, and joins the results along it again.

    Each result must be as long as its chunk. ConcatUnslicer joins results of any length.

    Args:
        size: The length of a chunk.
        axis: The axis to cut. If negative, it counts from the end of each input and each output.
        slice: The keys to cut.
        unslice: The keys to merge.
        mode: The modes in which it is on.
        ds_id: The datasets for which it is on.

    Example:
        >>> fs.sliced(np.cumsum, fs.ConcatSlicer(2))(np.ones(5, int))
        array([1, 2, 1, 2, 1])
    """

    def __init__(
        self,
        size: int,
        axis: int = 0,
        slice: Keys = None,
        unslice: Keys = (),
        mode: Filter = None,
        ds_id: Filter = None,
    ) -> None:
        super().__init__(slice, unslice, mode, ds_id)
        self._fe_declared = Chunks(axis=integer(axis, "axis"), size=integer(size, "size", 1))


def with_size(slicer: ConcatSlicer, size: int) -> ConcatSlicer:
    own = copy.copy(slicer)
    own._fe_declared = replace(slicer._fe_declared, size=size)
    return own


class AxisSlicer(ChunkingSlicer):
    """Takes one index of an axis at a time, dropping that axis, and stacks the results on it again.

    Args:
        axis: The axis to take apart. If negative, it counts from the end of each input and each output.
        slice: The keys to cut.
        unslice: The keys to merge.
        mode: The modes in which it is on.
        ds_id: The datasets for which it is on.

    Example:
        >>> volume = np.zeros((1, 3, 40, 64, 64))
        >>> fs.sliced(lambda image: image[:, :1], fs.AxisSlicer(axis=2))(volume).shape
        (1, 1, 40, 64, 64)
    """

    def __init__(
        self, axis: int, slice: Keys = None, unslice: Keys = (), mode: Filter = None, ds_id: Filter = None
    ) -> None:
        super().__init__(slice, unslice, mode, ds_id)
        self._fe_declared = Chunks(axis=(axis := integer(axis, "axis")), size=1, dropped_axes=(axis,))
