"""Computing one block of the outputs from the pieces that touch it."""

import contextlib
import itertools
import math
from collections.abc import Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from fe_slicing import nest
from fe_slicing.backend import _dtypes as dtypes
from fe_slicing.backend._numpy._arrays import NUMPY
from fe_slicing.backend._places import Place, dtype_of, is_array, is_lazy, shape_of
from fe_slicing.config._arguments import Key
from fe_slicing.engine._auto import Halving
from fe_slicing.engine._function import Function
from fe_slicing.engine._gradients import differentiable
from fe_slicing.engine._group import BatchReader, Group, Outputs
from fe_slicing.engine._run import run
from fe_slicing.errors import SlicingError
from fe_slicing.geometry._boxes import tiling_of
from fe_slicing.geometry._parts import Block, Placement
from fe_slicing.geometry._plan import input_shape, kept_of, levels_of
from fe_slicing.geometry._reader import Data, ReadOptions
from fe_slicing.geometry._tracks import owned_cells
from fe_slicing.merge._base import MergeContext, Merger, in_run
from fe_slicing.merge._keyed import leaf_merger
from fe_slicing.merge.objects._ids import Table
from fe_slicing.slicer._keys import KeyedSlicer, skippers_among
from fe_slicing.slicer._plain import make_merger
from fe_slicing.sources._slabs import Slabs
from fe_slicing.store._splits import levels_for, splits_of, unslicers_needs

Owned = tuple[range, ...]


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


class Results(NamedTuple):
    """One block of each output, and the tables of those that are still to be renumbered."""

    values: dict[Key, np.ndarray]
    tables: dict[Key, Table]


class _AllSkipped(Exception):
    pass


class Blocks:
    """A call of a `Sliced`, ready to be computed block by block. It can be sent to a worker.

    It is planned once, so that all blocks go by one plan even if that is random.

    Attributes:
        levels: The first slicer's levels of nesting.
        plans: One for each slicer that cuts.
        count: The pieces of the first.
        kept: For each of those, whether the masks keep it; or None if there is no mask.
        targets: The outputs, once `probe` has run.
        owners: The slicer that merges each, likewise.
        renumbered: The slicer of each one whose ids count within a block, likewise.
        piece_cells: The cells in the model's results for one piece, and the widest of their dtypes in bytes.
        sources: The data, with Slabs for the lazy arrays that are cut. All reads of the calling process go through it.
        probing_bytes: How large their slabs may be before the blocks are chosen.
        directory: Where relative paths start from, if any array of the job was opened by one.
    """

    def __init__(
        self,
        function: Function,
        slicers: Sequence[KeyedSlicer],
        data: Data,
        outputs: Sequence[Key],
        directory: str | None,
        memory: int = 0,
    ) -> None:
        self.function, self.slicers, self.data, self.directory = function, slicers, dict(data), directory
        batch = BatchReader(slicers, self.data, ReadOptions(gradients=False, directory=directory))
        self.plans, self.cut_keys = batch.plans, list(batch.cut_by)
        self.count, self.kept = len(self.plans[0]), kept_of(self.plans[0])
        pairs = zip(batch.cutters, self.plans, strict=True)
        unslicers = unslicers_needs(slicers, batch, outputs)
        levels = [levels_for(slicer, plan, bool(batch.skippers), outputs, unslicers) for slicer, plan in pairs]
        self.levels, self.splits = levels[0], splits_of(batch, levels)
        self.sources, self.probing_bytes = self._with_slabs(), memory // 4
        self.cut_leaves = [leaf for key in self.cut_keys for leaf in nest.leaves(self.sources[key]) if leaf is not None]
        if not all(map(is_array, self.cut_leaves)):
            raise TypeError("store cuts dense arrays only. Convert sparse, ragged and list inputs first.")
        self.targets: dict[Key, Target] = {}
        self.owners: Mapping[Key, KeyedSlicer] = {}
        self.renumbered: dict[Key, KeyedSlicer] = {}
        self.piece_cells = (0, 1)
        self._fitted: dict[int, int] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "cut_leaves": [], "directory": None, "sources": {}}

    def _with_slabs(self) -> dict[Key, Any]:
        def stand_in(leaf: Any) -> Any:
            return Slabs(leaf, self.directory) if is_lazy(leaf) else leaf

        return {**self.data, **{key: nest.map_leaves(stand_in, self.data[key]) for key in self.cut_keys}}

    def _reading(self, owned: Owned | None, options: ReadOptions) -> ReadOptions:
        blocks = []
        for depth, level in enumerate(self.levels if owned is not None else ()):
            pairs = zip(self.splits, owned or (), strict=True)
            blocks.append(Block(depth, {s.number: part for s, part in pairs if s.level == depth}, level.overlaps))
        return replace(options, directory=self.directory, blocks=tuple(blocks), slab_bytes=0)

    def _reader(self, owned: Owned | None, data: Data, skips: bool) -> BatchReader:
        options = self._reading(owned, ReadOptions(gradients=False, skips=skips))
        return BatchReader(self.slicers, data, options, plans=self.plans)

    def cell_in(self, array: Any, place: float) -> list[int]:
        """A cell that far through a cut array, from 0 to 1; under a mask, in the kept piece that far through those."""
        shape = shape_of(array)
        if self.kept is None or not self.kept.any() or len(shape) != len(whole := input_shape(self.plans[0])):
            return [int(place * length) for length in shape]
        indices = np.flatnonzero(self.kept)
        window = self.plans[0].piece(int(indices[int(place * len(indices))])).window
        return [part.start * length // of for part, length, of in zip(window, shape, whole, strict=True)]

    def read(self, owned: Owned) -> dict[Key, Any]:
        """The data, with the part of each lazy array that one block needs in memory. Threads may call it at once."""
        [data] = self.read_in_turn([owned], 0, self._with_slabs())
        return data

    def read_in_turn(
        self, blocks: Sequence[Owned], slab_bytes: int, data: dict[Key, Any]
    ) -> Generator[dict[Key, Any], None, None]:
        """Likewise for one block after another, through the Slabs in `data`. A slab may serve several blocks."""
        lazy = [(key, leaf) for key in self.cut_keys for leaf in nest.leaves(data[key]) if isinstance(leaf, Slabs)]
        pages: list[list[Any]] = [[] for _ in lazy]
        for turn, owned in enumerate(blocks if lazy else ()):
            batch = self._reader(owned, self.data, skips=False)
            for own, (key, slabs) in zip(pages, lazy, strict=True):
                if found := [boxes for _, boxes in batch.reads(key, slabs) if len(boxes)]:
                    boxes = np.concatenate(found)
                    if self.kept is None:
                        boxes = np.stack([boxes[..., 0].min(0), boxes[..., 1].max(0)], -1)[None]
                    own.append((np.full(len(boxes), turn), boxes))
        total = sum(math.prod(slabs.shape) for _, slabs in lazy)
        with contextlib.ExitStack() as stack:
            for own, (_, slabs) in zip(pages, lazy, strict=True):
                slabs.follow(own.__iter__, slab_bytes * math.prod(slabs.shape) // max(1, total), self.function)
                stack.callback(slabs.close)
            for turn in range(len(blocks)):
                for _, slabs in lazy:
                    slabs.hold(turn, turn)
                yield data

    def compute(self, owned: Owned, data: Data) -> Results:
        mergers: dict[Key, Merger] = {}
        results = {}
        with contextlib.suppress(_AllSkipped):
            results = self._run(owned, data, None, mergers)[1]
        if not results:
            return Results({key: _filled(target, owned) for key, target in self.targets.items()}, {})
        is_whole = all(len(part) == split.axis.count for split, part in zip(self.splits, owned, strict=True))
        return Results(results, {key: leaf_merger(mergers[key]).table() for key in self.renumbered if not is_whole})

    def lookups(self, key: Key, tables: Sequence[Table]) -> list[np.ndarray]:
        """For each block's table, the final ids of its own."""
        owner, target = self.renumbered[key], self.targets[key]
        number = self._reader(None, self.data, skips=False).number_of(owner)
        context = in_run(MergeContext(key=key, count=self.count), self.plans[0])
        merger = leaf_merger(make_merger(owner, None if number is None else self.plans[number], context))
        found = iter(merger.renumber(filled) if (filled := list(filter(None, tables))) else ())
        lookups = [np.asarray(next(found) if table else [0]) for table in tables]
        if (largest := max(lookup.max() for lookup in lookups)) > np.iinfo(target.dtype).max:
            raise SlicingError(
                f"{owner.name}, key {key!r}: the ids run up to {largest}, which {target.dtype} cannot hold. Have the "
                "model return a wider dtype."
            )
        return [lookup.astype(target.dtype) for lookup in lookups]

    def _run(
        self,
        owned: Owned,
        data: Data,
        placements: dict[tuple[Key, int], Placement] | None,
        mergers: dict[Key, Merger],
    ) -> tuple[Mapping[Key, KeyedSlicer], dict[Key, Any]]:
        """The owners and the results, of which there are none if no piece touches the block.

        `mergers` is filled in, and so are the `placements` that the probe passes.
        """

        def watched(group: Group) -> Outputs:
            if group.is_skipped and placements is None:
                raise _AllSkipped
            outputs = call(group)
            if placements is not None:
                self._note_size(group, outputs)
            return outputs

        def note(key: Key, placement: Placement) -> None:
            if placements is not None:
                placements[key, placement.level] = placement

        with differentiable(False):
            call, options = self.function.prepared(self.slicers, data, gradients=False)
            reading, halving = self._reading(owned, options.reading), Halving(self._fitted)
            options = replace(options, reading=reading, progress=False, home=Place(NUMPY), halving=halving)
            options = replace(options, note=note, opened=mergers.__setitem__)
            return call.owners, run(self.slicers, data, watched, call.owners, options, self.plans)

    def _note_size(self, group: Group, outputs: Outputs) -> None:
        arrays = list(filter(is_array, nest.leaves((dict(outputs.apart), dict(outputs.joined)))))
        widths = (8 if dtypes.is_exact(dtype_of(x)) else max(4, dtypes.bits(dtype_of(x)) // 8) for x in arrays)
        cells = sum(math.prod(shape_of(x)) for x in arrays) // len(group)
        # This piece may be smaller than others.
        growth = math.prod(self.levels[-1].tiling.largest_shape) / max(1, math.prod(group.shape(self.cut_keys[0])))
        self.piece_cells = max(self.piece_cells, (int(cells * max(1, growth)), max(widths, default=4)))

    def probe(self) -> tuple[Owned, dict[Key, np.ndarray]]:
        """Learn the outputs' shapes and dtypes from the smallest block that has a piece to run, and return it."""
        placements: dict[tuple[Key, int], Placement] = {}
        mergers: dict[Key, Merger] = {}
        [data] = self.read_in_turn([owned := self._first_live_block()], self.probing_bytes, self.sources)
        owners, results = self._run(owned, data, placements, mergers)
        self.owners = owners
        for key, result in results.items():
            if not isinstance(result, np.ndarray) or result.dtype.kind in "OSU":
                raise SlicingError(
                    f"store writes arrays of numbers, but the output {key!r} is not one. Return a flat dict or "
                    "tuple of them."
                )
            merger, fill = leaf_merger(mergers[key]), owners[key].fill(key, skippers_among(self.slicers))
            if merger.renumbers:
                self.renumbered[key], fill = owners[key], 0
            self.targets[key] = target = self._target(key, result, placements, fill, merger.result_axes or {})
            if result.shape != (expected := tuple(part.stop - part.start for part in target.region(owned))):
                raise SlicingError(
                    f"{owners[key].name}, key {key!r}: its merger sets fills_block, so its result should have shape "
                    f"{expected} in this block, but has {result.shape}. Cover just context.block."
                )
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
        options = ReadOptions(gradients=False, directory=self.directory, slab_bytes=self.probing_bytes)
        with contextlib.closing(BatchReader(self.slicers, self.data, options, plans=self.plans)) as batch:
            first = 0 if self.kept is None else int(self.kept.argmax())
            if any(level.skips for level in batch.skippers):
                batch.follow_sources()
                first = next((indices[0] for _, indices, _, is_skipped in batch.pieces() if not is_skipped), first)
        levels = levels_of(self.plans[0], first)
        return self.smallest_around(
            tiling_of(levels[s.level][0]).numbers_of(levels[s.level][1])[s.number] for s in self.splits
        )

    def _target(
        self,
        key: Key,
        result: np.ndarray,
        placements: Mapping[tuple[Key, int], Placement],
        fill: Any,
        result_axes: Mapping[int, int],
    ) -> Target:
        shape, tracks = list(result.shape), []
        for split in self.splits:
            if (key, split.level) in placements:
                axis, count, step, length = placements[key, split.level].tracks[split.number]
            else:  # A plugin's merger lays its result out like the input.
                axis = list(self.levels[split.level].tiling.axes)[split.number]
                count, step, length = split.axis.count, split.axis.step, split.axis.length
            for outer in range(split.level - 1, -1, -1):  # Chunks add or drop one axis at most.
                added = (
                    placements[key, outer].inserted if (key, outer) in placements else self.levels[outer].tiling.dropped
                )
                axis += any(at <= axis for at in added)
            axis = result_axes.get(axis, axis)
            if axis >= len(shape):
                raise SlicingError(
                    f"The output {key!r} has shape {result.shape}, which lacks the cut axis {axis}. A merger that sets "
                    "fills_block must keep the input's axes, or set result_axes."
                )
            shape[axis] = length
            tracks.append((axis, count, step, length))
        dtype = NUMPY.dtype(result)
        return Target(tuple(shape), "float32" if dtype == "bfloat16" else dtype, tuple(tracks), fill)


def _filled(target: Target, owned: Owned) -> np.ndarray:
    shape = [part.stop - part.start for part in target.region(owned)]
    return NUMPY.buffer(tuple(shape), dtypes.representable(target.fill, target.dtype, "fill"), target.dtype)
