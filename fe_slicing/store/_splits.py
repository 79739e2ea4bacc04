"""Whether slicers can fill an output block by block, and along which axes it can be divided."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fe_slicing.config._arguments import KeyPath
from fe_slicing.engine._job import Job
from fe_slicing.errors import SlicingError
from fe_slicing.geometry._boxes import Boxes, tiling_of
from fe_slicing.geometry._grid import grid_of
from fe_slicing.geometry._plan import Plan, plans_by_level
from fe_slicing.merge._base import BlockNeeds, MergeContext, Merger, in_run
from fe_slicing.merge._keyed import block_needs, leaf_merger
from fe_slicing.slicer._hooks import STREAMING
from fe_slicing.slicer._keys import KeyedSlicer
from fe_slicing.slicer._plain import make_merger

BOUNDED = "A call with memory"  # The `caller` in errors, beside "store" and "lazy".


class Unfit(SlicingError):
    """The slicers cannot fill an output block by block."""


def refusal(slicer: KeyedSlicer, caller: str) -> Unfit:
    if slicer.takes_records:
        return Unfit(f"{caller} cannot use {slicer.name}, whose result is no map; a plain call with `memory` gives it.")
    remedy = "Put it in an inner sliced(...), as the model." + " Or leave memory out." * (caller == BOUNDED)
    if not slicer.can_cut:
        remedy += " Or discard that output with DropUnslicer; a plain call with `memory` gives it, from any input."
    return Unfit(
        f"{caller} cannot use {slicer.name}: it hands the output on block by block, which works for SlidingSlicer, "
        "HaloSlicer, AxisSlicer, ConcatSlicer, FlipSlicer, any slicer with a _plan whose merger sets fills_block, and "
        f"nestings of them, each with an input to cut; and beside those for InstanceUnslicer. {remedy}"
    )


def check_streaming(slicers: Sequence[KeyedSlicer], caller: str) -> None:
    """Before cutting any data, refuse slicers that cannot work in blocks. Plain hooks need the whole input at once."""
    for level in (level for slicer in slicers for level in slicer.flattened):
        if level.can_cut:
            merges = level.merge_style == STREAMING or (level.merge_style is None and caller == BOUNDED)
            works = bool(level.cuts) and level.cut_style == STREAMING and merges
        else:
            works = caller == BOUNDED or level.declared.drops or (level.needs_places and not level.takes_records)
        if not works:
            raise refusal(level, caller)


def new_merger(job: Job, slicer: KeyedSlicer, plan: Plan | None, path: KeyPath) -> Merger:
    """A merger for one output array, made to query its settings or call `renumber`. For an unslicer, `plan` is None."""
    context = MergeContext(key=path[0], path=path[1:], count=len(job.plans[0]), may_skip=job.may_skip)
    return leaf_merger(make_merger(slicer, plan, in_run(context, job.plans[0])))


@dataclass(frozen=True)
class Level:
    """One level of a slicer's nesting.

    Attributes:
        plans: Its distinct plans, of which the first is for the first outer piece.
        needs: For each output, what its merger needs.
    """

    slicer: KeyedSlicer
    plans: Sequence[Plan]
    needs: Sequence[BlockNeeds]

    @property
    def tiling(self) -> Any:
        return tiling_of(self.plans[0])

    @property
    def overlaps(self) -> bool:
        return any(needs.overlaps for needs in self.needs)


@dataclass(frozen=True)
class Split:
    """A cut axis along which the output can be divided: axis `number` of the level at depth `level`.

    Attributes:
        overlaps: Whether a block also needs pieces that its neighbours own.
        is_ordered: Whether pieces come in ascending order along this axis, for a fixed position on the earlier splits.
    """

    level: int
    number: int
    axis: Any
    overlaps: bool
    is_ordered: bool

    def blocks(self, pieces: int, first: int = 0) -> Iterator[range]:
        """The ranges that blocks of this many pieces own. A last window that owns no cells joins the block before."""
        owners = self.owners
        for start in range(first, owners, pieces):
            yield range(start, start + pieces if start + pieces < owners else self.axis.count)

    @property
    def owners(self) -> int:
        """How many pieces own cells. A last window that was moved far back owns none."""
        return int(min(self.axis.count, -(-self.axis.length // self.axis.step)))

    def needed(self, owned: range) -> range:
        return self.axis.needed(owned) if self.overlaps else owned


def levels_and_splits(
    job: Job, owners: Mapping[KeyPath, KeyedSlicer], width: int, caller: str
) -> tuple[list[Level], list[Split]]:
    """The first slicer's levels, and the splits that all slicers share. `owners` has the outputs that go in blocks."""
    beside = [new_merger(job, owner, None, path) for path, owner in owners.items() if owner not in job.numbers]
    levels = [_levels(job, number, owners, beside, width, caller) for number in range(len(job.cutters))]
    found = [list(_splits(cutter, own)) if owners else [] for cutter, own in zip(job.cutters, levels, strict=True)]
    if len(found) == 1 or not owners:
        return levels[0], found[0]
    grids = [[grid_of(plan) for level in own for plan in level.plans] for own in levels]
    counts = {
        (*(level.tiling.counts for level in own), *((split.level, split.number) for split in splits))
        for own, splits in zip(levels, found, strict=True)
        if all(map(all, grids))
    }
    if len(counts) != 1:
        raise Unfit(
            f"{caller} needs slicers that run side by side to cut the same grid of pieces. Use one slicer for all keys."
        )
    if len({tuple(split.needed(owned) for split in splits for owned in split.blocks(1)) for splits in found}) > 1:
        raise Unfit(f"{caller} needs slicers that run side by side to overlap alike. Use one slicer for all keys.")
    return levels[0], found[0]


def _levels(
    job: Job, number: int, owners: Mapping[KeyPath, KeyedSlicer], unslicers: Sequence[Merger], width: int, caller: str
) -> list[Level]:
    levels, cutters = [], job.cutters[number].cutters
    paths = [path for path, owner in owners.items() if owner in job.numbers]
    for own, plans in zip(cutters, plans_by_level(job.plans[number]), strict=True):
        mergers = [new_merger(job, own, plans[0], path) for path in paths if own.merge_style]
        if not all(merger.fills_block for merger in mergers):
            raise refusal(own, caller)
        if len(cutters) > 1 and any(merger.renumbers for merger in mergers):
            raise Unfit(
                f"{caller} cannot renumber the ids of {own.name} inside a NestedSlicer. Merge them with an unslicer "
                "beside the nesting."
            )
        needs = [block_needs(merger, width) for merger in mergers]
        needs += [block_needs(own, width)._replace(overlaps=tiling_of(plans[0]).chunks is None) for own in unslicers]
        levels.append(Level(own, plans, needs))
    return levels


def _splits(slicer: KeyedSlicer, levels: Sequence[Level]) -> Iterator[Split]:
    """The axes along which the output can be divided.

    An inner level's axis qualifies if the outer levels cut chunks, and all chunks have the same windows on that axis.
    """
    is_free, is_ordered = [True] * len(levels[0].tiling.shape), True
    for depth, level in enumerate(levels):
        tiling, grids = level.tiling, [grid_of(plan) for plan in level.plans]
        if depth and (level.slicer.cuts != slicer.cuts or (len(grids) > 1 and not all(grids))):
            return
        for number, (at, axis) in enumerate(tiling.axes.items()):
            is_alike = all(list(grid.axes.items())[number : number + 1] == [(at, axis)] for grid in grids if grid)
            if not (is_free[at] and axis.count > 1 and is_alike):
                is_ordered = is_ordered and axis.count == 1 and is_alike
                continue
            if isinstance(tiling, Boxes):  # A plugin's windows may come in any order.
                is_ordered = is_ordered and bool((np.diff(tiling.starts[:, at] // axis.step) >= 0).all())
            yield Split(depth, number, axis, level.overlaps, is_ordered)
        if tiling.chunks is None or level.overlaps or level.slicer.cuts != slicer.cuts:
            return
        is_free = [free and at not in tiling.axes for at, free in enumerate(is_free) if at not in tiling.dropped]
