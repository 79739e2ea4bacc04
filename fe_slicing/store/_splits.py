"""Whether slicers can fill an output block by block, and along which axes it can be divided."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from fe_slicing.config._arguments import Key
from fe_slicing.engine._group import BatchReader
from fe_slicing.errors import SlicingError
from fe_slicing.geometry._boxes import tiling_of
from fe_slicing.geometry._grid import grid_of
from fe_slicing.geometry._plan import Plan, plans_by_level
from fe_slicing.merge._base import MergeContext, in_run
from fe_slicing.merge._keyed import BlockNeeds, block_needs
from fe_slicing.slicer._keys import KeyedSlicer
from fe_slicing.slicer._plain import make_merger


def caller(is_stored: bool) -> str:
    """Who needs the blocks, for errors."""
    return "store" if is_stored else "A call with memory"


def _refusal(slicer: KeyedSlicer, is_stored: bool) -> SlicingError:
    remedy = "Put any other slicer in an inner sliced(...), as the model."
    if not is_stored:
        remedy = f"{remedy} Or leave memory out." if slicer.cuts else "For any other unslicer, leave memory out."
    elif slicer.takes_records:
        remedy += " Boxes and points need no store: a plain call takes a lazy input too."
    return SlicingError(
        f"{caller(is_stored)} cannot use {slicer.name}: it computes each block of the output on its own, which works "
        "for SlidingSlicer, HaloSlicer, AxisSlicer, ConcatSlicer, any slicer with a _plan whose merger sets "
        "fills_block, and nestings of them, each with an input to cut; and beside those for InstanceUnslicer. "
        f"{remedy}"
    )


def check_streaming(slicers: Sequence[KeyedSlicer], is_stored: bool) -> None:
    """The plain hooks would need the whole input at once."""
    for level in (
        level for slicer in slicers if not (slicer.needs_places or slicer.drops) for level in slicer.flattened()
    ):
        if not level.cuts or not level.streams:
            raise _refusal(level, is_stored)


def _unslicers_needs(
    slicers: Sequence[KeyedSlicer], batch: BatchReader, outputs: Sequence[Key], is_stored: bool
) -> list[BlockNeeds]:
    """What the slicers that only merge need of a block."""
    found, plan = [], batch.readers[0].plan
    for slicer in (slicer for slicer in slicers if slicer.needs_places and not slicer.cuts):
        for key in slicer.merges or outputs:
            context = in_run(MergeContext(key=key, count=len(plan), may_skip=bool(batch.skippers)), plan)
            if slicer.takes_records or (needs := block_needs(make_merger(slicer, None, context))) is None:
                raise _refusal(slicer, is_stored)
            found.append(needs)
    return found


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


def _levels_for(
    slicer: KeyedSlicer,
    plan: Plan,
    may_skip: bool,
    outputs: Sequence[Key],
    unslicers: Sequence[BlockNeeds],
    is_stored: bool,
) -> list[Level]:
    levels = []
    for own, plans in zip(slicer.cutters(), plans_by_level(plan), strict=True):
        contexts = (MergeContext(key=key, count=len(plans[0]), may_skip=may_skip) for key in outputs)
        found = [block_needs(make_merger(own, plans[0], context)) for context in contexts]
        if None in found or own.takes_records:
            raise _refusal(own, is_stored)
        needs = list(filter(None, found))
        if len(slicer.cutters()) > 1 and any(one.renumbers for one in needs):
            raise SlicingError(
                f"{caller(is_stored)} cannot renumber the ids of {own.name} inside a NestedSlicer. Merge them with an "
                "unslicer beside the nesting."
            )
        are_chunks = tiling_of(plans[0]).chunks is not None
        needs += [one._replace(overlaps=not are_chunks) for one in unslicers]
        levels.append(Level(own, plans, needs))
    return levels


@dataclass(frozen=True)
class Split:
    """A cut axis along which the output can be divided: axis `number` of the level at depth `level`."""

    level: int
    number: int
    axis: Any
    overlaps: bool

    def blocks(self, pieces: int) -> list[range]:
        """The owned ranges. A last window that was moved far back owns no cells, and joins the block before."""
        axis = self.axis
        starts = [start for start in range(0, axis.count, pieces) if start * axis.step < axis.length]
        return list(map(range, starts, [*starts[1:], axis.count]))

    def needed(self, owned: range) -> range:
        return self.axis.needed(owned) if self.overlaps else owned

    def extent(self, owned: range) -> int:
        """How many input cells those pieces span."""
        needed = self.needed(owned)
        return self.axis.start(needed[-1]) + self.axis.size(needed[-1]) - self.axis.start(needed[0])


def levels_and_splits(
    slicers: Sequence[KeyedSlicer], batch: BatchReader, outputs: Sequence[Key], is_stored: bool
) -> tuple[list[Level], list[Split]]:
    """The first slicer's levels, and the splits of the batch."""
    unslicers, may_skip = _unslicers_needs(slicers, batch, outputs, is_stored), bool(batch.skippers)
    pairs = zip(batch.cutters, batch.plans, strict=True)
    levels = [_levels_for(slicer, plan, may_skip, outputs, unslicers, is_stored) for slicer, plan in pairs]
    return levels[0], _splits_of(batch, levels, caller(is_stored))


def _splits_of(batch: BatchReader, levels: Sequence[Sequence[Level]], name: str) -> list[Split]:
    """The splits that all the slicers of a batch share. `levels` has each slicer's."""
    found = [list(_own_splits(slicer, own)) for slicer, own in zip(batch.cutters, levels, strict=True)]
    if len(found) == 1:
        return found[0]
    grids = [[grid_of(plan) for level in own for plan in level.plans] for own in levels]
    counts = {
        (*(level.tiling.counts for level in own), *((split.level, split.number) for split in splits))
        for own, splits in zip(levels, found, strict=True)
        if all(map(all, grids))
    }
    if len(counts) != 1:
        raise SlicingError(
            f"{name} needs slicers that run side by side to cut the same grid of pieces. Use one slicer for all keys."
        )
    if len({tuple(split.needed(owned) for split in splits for owned in split.blocks(1)) for splits in found}) > 1:
        raise SlicingError(f"{name} needs slicers that run side by side to overlap alike. Use one slicer for all keys.")
    return found[0]


def _own_splits(slicer: KeyedSlicer, levels: Sequence[Level]) -> Iterator[Split]:
    """Inside chunks, an axis can be divided too, if every chunk is planned alike on it."""
    is_free = [True] * len(levels[0].tiling.shape)
    for depth, level in enumerate(levels):
        tiling, grids = level.tiling, [grid_of(plan) for plan in level.plans]
        if depth and (level.slicer.cuts != slicer.cuts or (len(grids) > 1 and not all(grids))):
            return
        for number, (at, axis) in enumerate(tiling.axes.items()):
            is_alike = all(list(grid.axes.items())[number : number + 1] == [(at, axis)] for grid in grids if grid)
            if is_free[at] and axis.count > 1 and is_alike:
                yield Split(depth, number, axis, level.overlaps)
        if tiling.chunks is None or level.overlaps or level.slicer.cuts != slicer.cuts:
            return
        is_free = [free and at not in tiling.axes for at, free in enumerate(is_free) if at not in tiling.dropped]
