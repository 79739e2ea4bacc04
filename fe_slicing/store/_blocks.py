"""Computing one block of the outputs from the pieces that touch it."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fe_slicing import nest
from fe_slicing._files import back_in
from fe_slicing.backend import _dtypes as dtypes
from fe_slicing.backend._numpy._arrays import NUMPY
from fe_slicing.backend._places import Place, dtype_of, is_array, is_lazy, shape_of
from fe_slicing.config._arguments import Key
from fe_slicing.engine._auto import Halving
from fe_slicing.engine._bundles import Joined
from fe_slicing.engine._call import Call
from fe_slicing.engine._feed import Group
from fe_slicing.engine._gradients import differentiable
from fe_slicing.engine._merging import Merging
from fe_slicing.errors import SlicingError
from fe_slicing.geometry._parts import Block, Part, Placement, owned_cells
from fe_slicing.slicer import _hooks as hooks
from fe_slicing.slicer._chunking import ChunkingSlicer
from fe_slicing.slicer._cuttings import Knife
from fe_slicing.slicer._job import Job
from fe_slicing.slicer._plans import GridPlan
from fe_slicing.slicer._roles import Role
from fe_slicing.slicer._tiling import TilingSlicer
from fe_slicing.store._sources import Footprint, Slab

Owned = tuple[range, ...]


def check_storable(roles: Sequence[Role]) -> None:
    for role in (level for top in roles for level in top.flattened()):
        slicer = role.slicer
        is_ours = all(getattr(type(slicer), hook).__module__.startswith("fe_slicing.") for hook in ("_plan", "_merger"))
        streams = hooks.cut_level(slicer) == hooks.merge_level(slicer) == hooks.STREAMING
        if not (
            is_ours and streams and role.cuts and (role.levels or isinstance(slicer, ChunkingSlicer | TilingSlicer))
        ):
            raise SlicingError(
                f"store cannot use {role.name}: it computes each block of the output on its own, which works for "
                "SlidingSlicer, HaloSlicer, AxisSlicer, ConcatSlicer and nestings of them, with their own hooks and "
                "an input to cut. Put any other slicer in an inner sliced(...), as the model."
            )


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
        return Part.of(self.axis, owned, self.overlaps).needed

    def extent(self, owned: range) -> int:
        """How many input cells those pieces span."""
        needed = self.needed(owned)
        return self.axis.start(needed[-1]) + self.axis.size(needed[-1]) - self.axis.start(needed[0])


def first_plans(plan: Any) -> list[GridPlan]:
    """The plan of each level, for the first piece of the level above."""
    return [plan] if isinstance(plan, GridPlan) else [*first_plans(plan.outer), *first_plans(plan.inner[0])]


def _splits_of(role: Role, plan: Any) -> Iterator[Split]:
    """Inside chunks, every piece is planned alike on the other axes, so those can be divided too."""
    plans = first_plans(plan)
    is_free = [True] * len(plans[0].shape)
    for depth, (level, own) in enumerate(zip(role.cutters(), plans, strict=True)):
        if level.cuts != role.cuts and depth:
            return
        for number, (at, axis) in enumerate(own.axes.items()):
            if is_free[at] and axis.count > 1:
                yield Split(depth, number, axis, level.slicer._fe_overlaps)
        if not isinstance(level.slicer, ChunkingSlicer) or level.cuts != role.cuts:
            return
        is_free = [free and at not in own.axes for at, free in enumerate(is_free) if at not in own.dropped]


@dataclass(frozen=True)
class Target:
    """One whole output. For each split, `tracks` has its output axis, and the count, step and length there."""

    shape: tuple[int, ...]
    dtype: str
    tracks: tuple[tuple[int, int, int, int], ...]
    fill: Any

    def region(self, owned: Owned) -> tuple[slice, ...]:
        index = [slice(0, length) for length in self.shape]
        for (axis, *track), part in zip(self.tracks, owned, strict=True):
            index[axis] = slice(*owned_cells(part, *track))
        return tuple(index)


class _AllSkipped(Exception):
    pass


class Blocks:
    """A call of a `Sliced`, ready to be computed block by block. It can be sent to a worker.

    Attributes:
        targets: The outputs, once `probe` has run.
        piece_cells: The cells in the model's results for one piece, and the widest of their dtypes in bytes.
        directory: Where relative paths start from, if any array of the job was opened by one.
    """

    def __init__(self, sliced: Any, roles: Sequence[Role], data: Mapping[Key, Any], directory: str | None) -> None:
        self.sliced, self.roles, self.data, self.directory = sliced, roles, dict(data), directory
        job = self.job(None, judges=False)
        found = [list(_splits_of(cutting.role, cutting.plan)) for cutting in job.cuttings]
        grids = {
            (*(plan.counts for plan in first_plans(cutting.plan)), *((s.level, s.number) for s in splits))
            for cutting, splits in zip(job.cuttings, found, strict=True)
        }
        if len(grids) > 1:
            raise SlicingError(
                "store needs slicers that run side by side to cut the same grid of pieces. Use one slicer for all keys."
            )
        if (
            len(found) > 1
            and len({tuple(split.needed(owned) for split in splits for owned in split.blocks(1)) for splits in found})
            > 1
        ):
            raise SlicingError(
                "store needs slicers that run side by side to overlap alike. Use one slicer for all keys."
            )
        self.splits, self.count, self.plans = found[0], job.count, first_plans(job.cuttings[0].plan)
        self.cut_leaves = [leaf for key in job.cut_by for leaf in nest.leaves(self.data[key]) if leaf is not None]
        self.cut_keys = list(job.cut_by)
        if not all(map(is_array, self.cut_leaves)):
            raise TypeError("store cuts dense arrays only. Convert sparse, ragged and list inputs first.")
        self.targets: dict[Key, Target] = {}
        self.piece_cells = (0, 1)
        self._fitted: dict[int, int] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "cut_leaves": [], "directory": None}

    def job(self, owned: Owned | None, data: Mapping[Key, Any] | None = None, judges: bool = True) -> Job:
        roles = (
            self.roles if owned is None else [self._restricted(role, owned, itertools.count()) for role in self.roles]
        )
        return Job(
            roles, self.data if data is None else data, Knife(gradients=False, judges=judges, directory=self.directory)
        )

    def _restricted(self, role: Role, owned: Owned, depths: Iterator[int]) -> Role:
        if role.levels:
            return replace(role, levels=tuple(self._restricted(level, owned, depths) for level in role.levels))
        depth = next(depths)
        own = {split.number: part for split, part in zip(self.splits, owned, strict=True) if split.level == depth}
        return replace(
            role, block=Block(depth, tuple(own.get(number) for number in range(len(self.plans[depth].axes))))
        )

    def read(self, owned: Owned) -> dict[Key, Any]:
        """The data, with the part of each lazy array that this block needs in memory."""
        if not any(is_lazy(leaf) for key in self.cut_keys for leaf in nest.leaves(self.data[key])):
            return self.data
        noted = {
            key: nest.map_leaves(lambda x: Footprint(x) if is_lazy(x) else x, self.data[key]) for key in self.cut_keys
        }
        for _ in self.job(owned, {**self.data, **noted}, judges=False).pieces():
            pass
        with back_in(self.directory):
            slabs = {
                key: nest.map_leaves(lambda x: Slab(x.array, x.box) if isinstance(x, Footprint) else x, value)
                for key, value in noted.items()
            }
        return {**self.data, **slabs}

    def compute(self, owned: Owned, data: Mapping[Key, Any]) -> dict[Key, np.ndarray]:
        try:
            return self._run(self.job(owned, data), None)[1]
        except _AllSkipped:
            return {key: _filled(target, owned) for key, target in self.targets.items()}

    def _run(self, job: Job, notes: list[tuple[Key, Placement]] | None) -> tuple[Call, dict[Key, Any]]:
        call = self.sliced._call(job, False)

        def watched(group: Group) -> Any:
            if group.is_probe and notes is None:
                raise _AllSkipped
            outputs = call(group)
            if notes is not None:
                self._note_size(outputs, len(group.numbers))
            return outputs

        merging = Merging(job, call.owners.get, Place(NUMPY), False, None if notes is None else notes.append)
        with differentiable(False):
            self.sliced._loop(job, watched, merging, halving=Halving(self._fitted))
            return call, merging.results()

    def _note_size(self, outputs: Mapping[Key, Any], pieces: int) -> None:
        leaves = [
            leaf
            for bundle in outputs.values()
            for leaf in nest.leaves(bundle.value if isinstance(bundle, Joined) else bundle[0])
        ]
        arrays = [leaf for leaf in leaves if is_array(leaf)]
        widths = (8 if dtypes.is_exact(dtype_of(x)) else max(4, dtypes.bits(dtype_of(x)) // 8) for x in arrays)
        cells = sum(int(np.prod(shape_of(x))) for x in arrays) // pieces
        self.piece_cells = max(self.piece_cells, (cells, max(widths, default=4)))

    def probe(self) -> tuple[Owned, dict[Key, np.ndarray]]:
        """Learn the outputs' shapes and dtypes from the smallest block that has a piece to run, and return it."""
        notes: list[tuple[Key, Placement]] = []
        job = self.job(owned := self._first_live_block())
        call, results = self._run(job, notes)
        for key, result in results.items():
            if not isinstance(result, np.ndarray) or result.dtype.kind in "OSU":
                raise SlicingError(
                    f"store writes arrays of numbers, but the output {key!r} is not one. Return a flat dict or "
                    "tuple of them."
                )
            placements = {note.level: note for noted, note in notes if noted == key}
            fill = call.owners[key].cutters()[-1].slicer._fill_among_others(key, job.fill_for(key))
            self.targets[key] = self._target(result, placements, fill)
        return owned, results

    def divided(self, sizes: Sequence[int]) -> list[Owned]:
        """Every block in order, if each owns that many pieces along each split."""
        return list(itertools.product(*(split.blocks(size) for split, size in zip(self.splits, sizes, strict=True))))

    def smallest_around(self, numbers: Iterable[int]) -> Owned:
        """The smallest block that owns the piece with these numbers along the splits."""
        return tuple(
            next(part for part in split.blocks(1) if n in part) for split, n in zip(self.splits, numbers, strict=True)
        )

    def _first_live_block(self) -> Owned:
        job = self.job(None)
        piece = next((piece for piece in job.pieces() if not piece.is_skipped), None) if job.skippers else None
        tickets = _flat_tickets(piece.tickets[0]) if piece else [0] * len(self.plans)
        numbers = [
            np.unravel_index(tickets[s.level] % len(self.plans[s.level]), self.plans[s.level].counts)[s.number]
            for s in self.splits
        ]
        return self.smallest_around(map(int, numbers))

    def _target(self, result: np.ndarray, placements: Mapping[int, Placement], fill: Any) -> Target:
        shape, tracks = list(result.shape), []
        for split in self.splits:
            axis, track = placements[split.level].tracks[split.number]
            for outer in range(split.level - 1, -1, -1):
                axis += any(added <= axis for added in placements[outer].inserted)  # Chunks add one axis at most.
            shape[axis] = track.length
            tracks.append((axis, track.count, track.step, track.length))
        dtype = NUMPY.dtype(result)
        return Target(tuple(shape), "float32" if dtype == "bfloat16" else dtype, tuple(tracks), fill)


def _flat_tickets(ticket: Any) -> list[int]:
    return [ticket] if isinstance(ticket, int) else [*_flat_tickets(ticket.outer), *_flat_tickets(ticket.inner)]


def _filled(target: Target, owned: Owned) -> np.ndarray:
    shape = [part.stop - part.start for part in target.region(owned)]
    return np.full(shape, dtypes.representable(target.fill, target.dtype, "fill"), target.dtype)
