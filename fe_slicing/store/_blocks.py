"""Computing one block of the outputs from the pieces that touch it."""

import contextlib
import itertools
import math
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fe_slicing import nest
from fe_slicing.backend import _dtypes as dtypes
from fe_slicing.backend._base import InPlaceBackend
from fe_slicing.backend._numpy._arrays import NUMPY
from fe_slicing.backend._places import Place, address_of, dtype_of, is_array, is_lazy, shape_of
from fe_slicing.backend._registry import backend_of, find
from fe_slicing.config._arguments import Key
from fe_slicing.engine._auto import Halving
from fe_slicing.engine._function import Call, Function
from fe_slicing.engine._gradients import differentiable
from fe_slicing.engine._group import BatchReader, Group
from fe_slicing.engine._outputs import Outputs
from fe_slicing.engine._run import RunOptions, run
from fe_slicing.engine._workers import Workers
from fe_slicing.errors import SlicingError
from fe_slicing.geometry._boxes import tiling_of
from fe_slicing.geometry._parts import Block, Placement
from fe_slicing.geometry._plan import has_foreign_cut, input_shape, kept_of, levels_of, plans_by_level
from fe_slicing.geometry._reader import Data, ReadOptions
from fe_slicing.geometry._tracks import owned_cells
from fe_slicing.merge._base import MergeContext, Merger, in_run
from fe_slicing.merge._keyed import block_needs, leaf_merger
from fe_slicing.merge.objects._ids import Table
from fe_slicing.slicer._keys import KeyedSlicer, skippers_among
from fe_slicing.slicer._plain import make_merger
from fe_slicing.sources._slabs import Slabs
from fe_slicing.store._checksums import Bounds, disjoint
from fe_slicing.store._inputs import Read, named_leaves, start_noting
from fe_slicing.store._splits import caller, levels_and_splits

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

    def shape_in(self, owned: Owned) -> tuple[int, ...]:
        return tuple(part.stop - part.start for part in self.region(owned))


def _around(boxes: np.ndarray) -> np.ndarray:
    return np.stack([boxes[..., 0].min(0), boxes[..., 1].max(0)], -1)[None]


class Results(NamedTuple):
    """One block of each output, the tables of those that are still to be renumbered, and what it read of the inputs."""

    values: dict[Key, Any]
    tables: dict[Key, Table]
    read: Read


class Blocks:
    """A call of a `Sliced`, ready to be computed block by block. It can be sent to a worker.

    It is planned once, so that all blocks go by one plan even if that is random.

    Args:
        outputs: The keys that are to be stored; or None for a plain call, whose probe finds them out.

    Attributes:
        home: Where the blocks' values go.
        levels: The first slicer's levels of nesting.
        plans: One for each slicer that cuts.
        count: The pieces of the first.
        kept: For each of those, whether the masks keep it; or None if there is no mask.
        boxed_keys: The cut keys of which it is known what each piece reads. A plugin's own `cut` may read anything.
        notes_reads: Whether each block's results come with checksums of what it read, for a journal.
        targets: The outputs, once `probe` has run.
        owners: The slicer that merges each, likewise.
        model_dtypes: The dtype of each as the model returned it, likewise.
        keys: How they got their keys, likewise.
        probed_copies: The most buffers that a merger held for each unfinished cell, likewise.
        renumbered: The slicer of each one whose ids count within a block, likewise.
        piece_cells: The cells in the model's results for one piece, and the widest of their dtypes in bytes.
        trimmer: Keeps the heap within the budget, once there is one.
        most_per_call: How many pieces the budget lets "auto" begin with, likewise.
        sources: The data, with Slabs for the lazy arrays that are cut. All reads of the calling process go through it.
        probing_bytes: How large their slabs may be before the blocks are chosen.
        directory: Where relative paths start from, if any array of the job was opened by one.
    """

    def __init__(
        self,
        function: Function,
        slicers: Sequence[KeyedSlicer],
        data: Data,
        outputs: Sequence[Key] | None,
        directory: str | None,
        memory: int = 0,
    ) -> None:
        self.function, self.slicers, self.data, self.directory = function, slicers, dict(data), directory
        batch = BatchReader(slicers, self.data, ReadOptions(gradients=False, directory=directory))
        self.plans, self.cut_keys = batch.plans, list(batch.cut_by)
        self.count, self.kept = len(self.plans[0]), kept_of(self.plans[0])
        self.boxed_keys = [
            key
            for key, reader in batch.cut_by.items()
            if not any(has_foreign_cut(plan) for level in plans_by_level(reader.plan) for plan in level)
        ]
        self.is_stored, self.notes_reads = outputs is not None, False
        self.home = Place(NUMPY) if self.is_stored else batch.place
        named = [key for slicer in slicers if not slicer.drops for key in slicer.merges]
        self.levels, self.splits = levels_and_splits(slicers, batch, outputs or named or [0], self.is_stored)
        self.sources, self.probing_bytes = self._with_slabs(), memory // 4
        self.cut_leaves = [leaf for key in self.cut_keys for leaf in nest.leaves(self.sources[key]) if leaf is not None]
        if not all(map(is_array, self.cut_leaves)):
            raise TypeError(
                f"{caller(self.is_stored)} cuts dense arrays only. Convert sparse, ragged and list inputs first."
            )
        self.targets: dict[Key, Target] = {}
        self.owners: Mapping[Key, KeyedSlicer] = {}
        self.renumbered: dict[Key, KeyedSlicer] = {}
        self.model_dtypes: dict[Key, str] = {}
        self.keys: Any = None
        self.probed_copies = 0
        self.trimmer: Any = None
        self.most_per_call: int | None = None
        self.piece_cells = (0, 1)
        self._fitted: dict[int, int] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "cut_leaves": [], "directory": None, "sources": {}, "keys": None}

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

    def boxes_read(self, owned: Owned) -> dict[str, list[Bounds]]:
        """By the name of each cut array, the boxes that a block reads of it."""
        batch, found = self._reader(owned, self.data, skips=False), {}
        for name, key, leaf in named_leaves(self.data, self.boxed_keys):
            if leaf is not None:
                boxes = self._boxes(batch, key, leaf)
                found[name] = [] if boxes is None else disjoint(boxes, shape_of(leaf))
        return found

    def _boxes(self, batch: BatchReader, key: Key, array: Any) -> np.ndarray | None:
        """One box around all the pieces; or under a mask, one for each piece that it keeps."""
        pages = (boxes for _, boxes in batch.reads(key, array) if len(boxes))
        if not (found := list(pages if self.kept is not None else map(_around, pages))):
            return None
        return np.concatenate(found) if self.kept is not None else _around(np.concatenate(found))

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
                if (boxes := self._boxes(batch, key, slabs)) is not None:
                    own.append((np.full(len(boxes), turn), boxes))
        cells = [math.prod(map(int, slabs.shape)) for _, slabs in lazy]
        with contextlib.ExitStack() as stack:
            for own, (_, slabs), count in zip(pages, lazy, cells, strict=True):
                slabs.follow(own.__iter__, slab_bytes * count // max(1, sum(cells)), self.function)
                stack.callback(slabs.close)
            for turn in range(len(blocks)):
                for _, slabs in lazy:
                    slabs.hold(turn, turn)
                yield data

    def compute(self, owned: Owned, data: Data) -> Results:
        found: list[Results] = []
        with differentiable(False), self.function.threads(self.data) as workers:
            self._start(owned, data, workers, found.append)
        return found[0]

    def compute_each(
        self, blocks: Sequence[tuple[int, Owned]], slab_bytes: int, then: Callable[[int, Results], None]
    ) -> None:
        """Hand on each numbered block's results, in order. Workers go on to the next block while one is finished."""
        reads = self.read_in_turn([owned for _, owned in blocks], slab_bytes, self.sources)
        with contextlib.closing(reads), differentiable(False), self.function.threads(self.data) as workers:
            for number, owned in blocks:
                self._start(owned, next(reads), workers, partial(then, number))

    def _start(self, owned: Owned, data: Data, workers: Workers | None, then: Callable[[Results], None]) -> None:
        mergers: dict[Key, Merger] = {}
        arrays = {name: leaf for name, _, leaf in named_leaves(data, self.boxed_keys)}
        read = start_noting(arrays, self.boxes_read(owned) if self.notes_reads else {})

        def finish(values: dict[Key, Any]) -> None:
            is_whole = all(len(part) == split.axis.count for split, part in zip(self.splits, owned, strict=True))
            has_run = bool(values)
            tabled = self.renumbered if has_run and not is_whole else ()
            tables: dict[Key, Table] = {key: leaf_merger(mergers[key]).table() for key in tabled}
            mergers.clear()
            values = values or {key: self._filled(target, owned) for key, target in self.targets.items()}
            then(Results(values, tables, read()))
            if self.trimmer is not None and has_run:  # The next block's band need not fit where this one's lay.
                self.trimmer.trim()

        call, options = self._prepared(owned, data, workers, mergers)
        options = replace(options, needs_shapes=False, watch=self.trimmer and self._note_places)
        run(self.slicers, data, call, call.owners, options, self.plans, finish)
        read()  # Only then may the block's slabs go.

    def _prepared(
        self, owned: Owned, data: Data, workers: Workers | None, mergers: dict[Key, Merger]
    ) -> tuple[Call, RunOptions]:
        """What `run` needs for one block. It will fill `mergers` in."""
        call, options = self.function.prepared(self.slicers, data, False, workers)
        options = replace(options, reading=self._reading(owned, options.reading), progress=False, home=self.home)
        return call, replace(
            options, halving=Halving(self._fitted, most=self.most_per_call), opened=mergers.__setitem__
        )

    def _filled(self, target: Target, owned: Owned) -> Any:
        fill, backend = dtypes.representable(target.fill, target.dtype, "fill"), self.home.backend
        if isinstance(backend, InPlaceBackend):
            return backend.buffer(target.shape_in(owned), fill, target.dtype, self.home.device)
        return self.home.put(NUMPY.buffer(target.shape_in(owned), fill, target.dtype), ours=True)

    def taken(self, key: Key, owned: Owned, results: Results) -> Any:
        """One output of a block, which `results` then no longer holds. It must be what the probe led to expect."""
        target, values = self.targets[key], results.values.pop(key, None)
        came = "nothing" if values is None else f"{shape_of(values)} and {dtype_of(values)}"
        dtypes_allowed = (target.dtype, "bfloat16") if self.is_stored else (target.dtype,)
        if values is None or shape_of(values) != target.shape_in(owned) or dtype_of(values) not in dtypes_allowed:
            raise SlicingError(
                f"The output {key!r} should have shape {target.shape_in(owned)} and dtype {target.dtype} in this "
                f"block, going by the first, but has {came}. Return the same channels and dtype for every piece."
            )
        return values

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

    def _note_places(self, group: Group, outputs: Outputs) -> None:
        for leaf in outputs.leaves:
            if (address := address_of(leaf)) and backend_of(leaf).is_on_host(leaf):
                self.trimmer.saw(address, leaf.nbytes)

    def _note_size(self, group: Group, outputs: Outputs) -> None:
        for key, value in {**outputs.joined, **{key: own[0] for key, own in outputs.apart.items()}}.items():
            self.model_dtypes[key] = dtype_of(value) if is_array(value) else type(value).__name__
        arrays = list(filter(is_array, outputs.leaves))
        widths = (8 if dtypes.is_exact(dtype_of(x)) else max(4, dtypes.bits(dtype_of(x)) // 8) for x in arrays)
        cells = sum(math.prod(shape_of(x)) for x in arrays) // len(group)
        # This piece may be smaller than others.
        growth = math.prod(self.levels[-1].tiling.largest_shape) / max(1, math.prod(group.shape(self.cut_keys[0])))
        self.piece_cells = max(self.piece_cells, (int(cells * max(1, growth)), max(widths, default=4)))

    def probe(self) -> tuple[Owned, dict[Key, np.ndarray]]:
        """Learn the outputs' shapes and dtypes from the smallest block that has a piece to run, and return it."""
        placements: dict[tuple[Key, int], Placement] = {}
        mergers: dict[Key, Merger] = {}

        def note(key: Key, placement: Placement) -> None:
            placements[key, placement.level] = placement

        [data] = self.read_in_turn([owned := self._first_live_block()], self.probing_bytes, self.sources)
        with differentiable(False):
            call, options = self._prepared(owned, data, None, mergers)
            options = replace(options, note=note, watch=self._note_size)
            results = run(self.slicers, data, call, call.owners, options, self.plans)
        self.owners = owners = call.owners
        if not self.is_stored:
            batch, splits = self._reader(None, self.data, skips=False), self.splits
            self.levels, self.splits = levels_and_splits(self.slicers, batch, list(results), False)
            if self.splits != splits:  # The keys were not known, and may be merged in other ways.
                return self.probe()
        self.keys = call.keys
        self.probed_copies = max((own.copies for own in map(block_needs, mergers.values()) if own), default=0)
        for key, result in results.items():
            if find(result) is None or dtype_of(result) in ("object", "str", "bytes", "string"):
                raise SlicingError(
                    f"{caller(self.is_stored)} needs arrays of numbers, but the output {key!r} is not one. Return a "
                    "flat dict or tuple of them, or discard it with DropUnslicer."
                )
            merger, fill = leaf_merger(mergers[key]), owners[key].fill(key, skippers_among(self.slicers))
            if merger.renumbers:
                self.renumbered[key], fill = owners[key], 0
            self.targets[key] = target = self._target(key, result, placements, fill, merger.out_axes or {})
            if shape_of(result) != (expected := target.shape_in(owned)):
                raise SlicingError(
                    f"{owners[key].name}, key {key!r}: its merger sets fills_block, so its result should have shape "
                    f"{expected} in this block, but has {shape_of(result)}. Cover just context.block."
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
        result: Any,
        placements: Mapping[tuple[Key, int], Placement],
        fill: Any,
        out_axes: Mapping[int, int],
    ) -> Target:
        shape, tracks = list(map(int, shape_of(result))), []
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
            axis = out_axes.get(axis, axis)
            if axis >= len(shape):
                raise SlicingError(
                    f"The output {key!r} has shape {shape_of(result)}, which lacks the cut axis {axis}. A merger that "
                    "sets fills_block must keep the input's axes, or set out_axes."
                )
            shape[axis] = int(length)  # Some readers give NumPy integers, which JSON and Zarr do not take.
            tracks.append((axis, int(count), int(step), int(length)))
        dtype = dtype_of(result)
        return Target(tuple(shape), "float32" if dtype == "bfloat16" and self.is_stored else dtype, tuple(tracks), fill)
