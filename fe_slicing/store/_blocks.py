"""A job whose outputs are divided into blocks, and sweeps over any of those blocks."""

import contextlib
import copy
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fe_slicing import nest
from fe_slicing.backend import _dtypes as dtypes
from fe_slicing.backend._base import InPlaceBackend
from fe_slicing.backend._gradients import differentiable
from fe_slicing.backend._numpy._arrays import NUMPY
from fe_slicing.backend._places import Place, dtype_of, is_array, is_lazy, private_copy, shape_of
from fe_slicing.backend._registry import find, refuse_under_tracing
from fe_slicing.config._arguments import Key
from fe_slicing.engine import _marking as marking
from fe_slicing.engine._auto import Halving
from fe_slicing.engine._group import Group, Read
from fe_slicing.engine._keys import with_arguments
from fe_slicing.engine._mergers import Mergers
from fe_slicing.engine._outputs import Outputs
from fe_slicing.engine._pieces import Pieces
from fe_slicing.engine._runner import Runner
from fe_slicing.engine._sinks import Block, InMemory, Sink
from fe_slicing.engine._state import ModelState, refuse_state
from fe_slicing.engine._sweep import Sweep
from fe_slicing.engine._workers import note_first_call
from fe_slicing.engine._wrapping import axes_in_input, input_space
from fe_slicing.errors import SlicingError, blaming
from fe_slicing.geometry._boxes import tiling_of
from fe_slicing.geometry._nested import touching
from fe_slicing.geometry._parts import LevelRegion, Region
from fe_slicing.geometry._plan import draw_seed, levels_of
from fe_slicing.geometry._reader import Data, ReadOptions
from fe_slicing.kernels._pages import Trimmer
from fe_slicing.merge._keyed import block_needs, leaf_mergers
from fe_slicing.merge.objects._ids import Table
from fe_slicing.slicer._options import as_written
from fe_slicing.sources._locations import Computed
from fe_slicing.sources._slabs import Slabs
from fe_slicing.store._splits import BOUNDED, check_streaming, levels_and_splits, new_merger, refusal
from fe_slicing.store._targets import Name, Owned, Target, TrialMerge, by_name, path_of
from fe_slicing.wrappers._base import ResultAxis
from fe_slicing.wrappers._space import Space

Watch = Callable[[Group, Outputs], Any]


class Results(NamedTuple):
    """One block of each output. `tables` has the merger's table for each output whose ids still need renumbering."""

    values: dict[Name, Any]
    tables: dict[Name, Table]


class Blocks:
    """A job divided into blocks. Call `learn` first; then it can be pickled for a worker, which calls `compute`.

    Args:
        function: The sliced function, or a batch of a Network.
        data: Its arguments.
        caller: Who needs the blocks, for errors: "store", "lazy" or BOUNDED.

    Attributes:
        job: The job, resolved once so that all blocks use the same plan, even a random one.
        on_read: If set, it is called with the index and the data of each piece that is read.
        slab_bytes: How much of the lazy inputs a sweep reads at once.
        most_per_call: The limit that the memory budget puts on slices_per_call="auto".
        trimmer: Keeps the heap within the budget.
        first: The first call's group of pieces and a copy of its outputs. A sweep reuses them to save that call.
        levels, splits: The levels of the first slicer that cuts, and the axes along which blocks are divided.
        targets: The output arrays that come in blocks.
        unblocked: The outputs that cannot come in blocks, each with its slicer. Only a call with `memory` allows them.
    """

    def __init__(self, function: Runner, data: Data, caller: str) -> None:
        refuse_under_tracing("memory" if caller == BOUNDED else caller, dict(data))
        check_streaming(with_arguments(function.slicers, data), caller)
        self.function, self.caller = function, caller
        self.job = job = function.resolve(data, bound_for=None)
        self.cut_keys, self._sources = list(job.cut_by), self.with_slabs()
        self.cut_leaves = [leaf for key in job.cut_by for leaf in nest.leaves(self._sources[key]) if leaf is not None]
        if not all(map(is_array, self.cut_leaves)):
            raise TypeError(f"{caller} cuts dense arrays only. Convert sparse, ragged and list inputs first.")
        self.on_read: Callable[[int, Data], Any] | None = None
        self.slab_bytes, self.most_per_call = 0, 1
        self.first: Any = None
        self.trimmer = Trimmer()
        self._fitted: dict[int, int] = {}

    def __getstate__(self) -> dict[str, Any]:
        reading = ReadOptions(False, seed=draw_seed, for_skip=self.job.reading.for_skip)
        job = replace(self.job, given=self.job.data, readers=(), memo=None, reading=reading)
        unsent = dict.fromkeys(["first", "model", "cut_leaves", "_sources", "_structures", "_state"])
        return {**vars(self), **unsent, "job": job}

    def with_slabs(self) -> Data:
        """The data with each lazy array wrapped in a new Slabs. A Slabs can serve only one sweep at a time."""
        job, stand_in = self.job, lambda leaf: Slabs(leaf) if is_lazy(leaf) else leaf
        return {**job.data, **{key: nest.map_leaves(stand_in, job.data[key]) for key in job.lazy_keys}}

    def pieces(
        self, indices: Sequence[int] | None, sources: Data | None = None, needs_shapes: bool = False, start: int = 0
    ) -> Pieces:
        """A cursor over some pieces. Sweeps that may run at the same time must each bring their own `sources`."""
        is_to_the_end = isinstance(indices, range) and indices.stop == len(self.job.plans[0])
        sends_all = self.job.kept is None and self.job.nodata is None
        # Whole rows are sent ahead to a device, so only a sweep that needs whole rows may do that.
        place = self.function.place() if is_to_the_end and sends_all and sources is None else None
        reading = replace(self.job.reading, slab_bytes=self.slab_bytes, bound_for=place, reads_ahead=sources is None)
        return Pieces(self.job.reopened(sources or self._sources, reading), indices, self.on_read, needs_shapes, start)

    # The first call.

    def learn(self, memory: int) -> None:
        """Make the job's first call, and work out from it what the outputs are and how they can be divided."""
        job, size = self.job, self.function.slices_per_call
        self._memory, self.slab_bytes = memory, memory // 4
        # Read only the first call's pieces, except in two cases. With `skip`, any piece may be the first to run. And an
        # input that is an earlier stage's lazy result must be read in whole rows, or its pieces would run twice.
        first, has_stage = None, self.caller != "lazy" and any(isinstance(x, Computed) for x in nest.leaves(job.data))
        if not has_stage and not job.skips_by_value:
            first = job.unmasked(range(len(job.plans[0])))[: size if isinstance(size, int) else 1]
        self.model = replace(self.function.model_for(job), halving=Halving(self._fitted, most=1))
        self.home = (self.model.home or job.place) if self.caller == BOUNDED else Place(NUMPY)
        self._state: ModelState | None = ModelState(self.model.holder)
        with differentiable(False), contextlib.closing(self.pieces(first, needs_shapes=True)) as pieces:
            sweep = Sweep(pieces, self.model, [], InMemory(), self._keep_first)
            while self.first is None and sweep.step(self.model.call):
                pass
            self.owners = {key: own for key, own in self.model.owners.items() if key in self.first[1].keys}
            self._find_targets(*self.first)
        note_first_call(self.function)

    def _keep_first(self, group: Group, outputs: Outputs) -> None:
        self.first = held(group, outputs, range(len(group)))
        # Keep a range as a range: it is then merged in one step, and rounds exactly as in a plain call.
        self.first[0].indices = group.indices
        arrays = list(filter(is_array, outputs.leaves))
        self.piece_cells = sum(math.prod(shape_of(x)) for x in arrays) / len(group)  # Output cells per piece.
        self.cells_read = math.prod(group.shape(self.cut_keys[0]))  # Input cells per piece.
        widths = (8 if dtypes.is_exact(dtype_of(x)) else max(4, dtypes.bits(dtype_of(x)) // 8) for x in arrays)
        self.width = max(widths, default=4)  # The bytes per cell in the widest merge buffer.

    def _find_targets(self, group: Group, outputs: Outputs, others: Collection[Key] = ()) -> None:
        """Sort the outputs into `targets` and `unblocked`. `others` are already known not to be arrays of numbers."""
        job, samples = self.job, {key: group.apart(outputs, key)[0] for key in self.owners}
        self.unblocked = {
            key: own for key, own in self.owners.items() if key in others or not self._fills(key, samples)
        }
        samples = {key: sample for key, sample in samples.items() if key not in self.unblocked}
        self.model_dtypes = {name: dtype_of(x) for name, x in by_name(samples).items() if is_array(x)}
        paths = {path_of(name): self.owners[path_of(name)[0]] for name in by_name(samples)}
        self.levels, self.splits = levels_and_splits(job, paths, self.width, self.caller)
        self.targets: dict[Name, Target] = {}
        self.copies = 0  # The most buffers per unfinished cell that any merger needs. Used only without nesting.
        self._markers: dict[Name, tuple[Sequence[ResultAxis], marking.Marker]] = {}
        self._structures: dict[Key, nest.Structure] = {}
        for key, sample in samples.items():
            if not self._add_targets(group, key, sample):
                return self._find_targets(group, outputs, [*others, key])
        return None

    def _add_targets(self, group: Group, key: Key, sample: Any) -> bool:
        """Make a trial merge of one output. Returns False if that gives anything but arrays of numbers."""
        block = self.block(self.around(group.indices[0]))
        trial = TrialMerge(Mergers(self.job, self.owners, block.region, self.home), key, group, sample, block.indices)
        self._structures[key], owner = nest.Structure(trial.values), self.owners[key]
        for name, leaf in by_name({key: trial.values}).items():
            if find(leaf) is None or dtypes.kind(dtype_of(leaf)) == "O":
                if self.caller == BOUNDED:
                    return False
                raise SlicingError(
                    f"{self.caller} needs arrays of numbers, but the output {name!r} is not one. Return such an "
                    "array, or discard it with DropUnslicer."
                )
            target = trial.target(name, leaf, self.levels, self.splits, owner.fill(name, self.job.skippers))
            is_widened = target.dtype == "bfloat16" and self.caller != BOUNDED  # Files and NumPy have no such dtype.
            target = replace(target, dtype="float32") if is_widened else target
            self.targets[name] = target if self.caller == BOUNDED else self._described(name, target)
            if shape_of(leaf) != target.shape_in(block.name):
                raise SlicingError(
                    f"{owner.name}, key {key!r}: its merger sets fills_block, so its result should have shape "
                    f"{target.shape_in(block.name)} in this block, but has {shape_of(leaf)}. Cover just context.block."
                )
        self.copies = max([self.copies, *(block_needs(own, self.width).copies for own in trial.leaf_mergers.values())])
        return True

    def _described(self, name: Name, target: Target) -> Target:
        """The target with its world coordinates and nodata value. A result in memory gets them from `wrapped`."""
        job, path = self.job, path_of(name)
        owner = self.owners[path[0]]
        if (axes := axes_in_input(job, owner, path, target.shape)) is None:
            return replace(target, space=Space.unknown(len(target.shape)))
        target = replace(target, space=input_space(job, job.numbers.get(owner, 0)).followed(axes))
        if job.nodata is None:
            return target
        with blaming(f"{owner.name}, key {name!r}"):
            marker = marking.marker_for(job, owner, path, target.dtype, target.shape)
        self._markers[name] = axes, marker
        return replace(target, nodata=marker.declared, fill=marker.value or 0)

    def _fills(self, key: Key, samples: Mapping[Key, Any]) -> bool:
        """Whether an output can be merged block by block. Mergers of slicers that cut are checked in `_splits.py`."""
        if (owner := self.owners[key]) in self.job.numbers and not owner.takes_records:
            return True
        names = by_name({key: samples[key]}) if owner.needs_places and not owner.takes_records else ()
        if names and all(new_merger(self.job, owner, None, path_of(name)).fills_block for name in names):
            return True
        if self.caller != BOUNDED:
            raise refusal(owner, self.caller)
        return False

    def rebuilt(self, arrays: Mapping[Name, Any]) -> dict[Key, Any]:
        """Put `arrays`, one for each target, back into the nested structure of each output."""
        return {
            key: structure.build(arrays.get(as_written((key, *steps))) for steps in structure.steps())
            for key, structure in self._structures.items()
        }

    def check_any_order(self, cause: str, remedy: str) -> None:
        """Refuse to run pieces out of order if a slicer needs them in order, or the model keeps state between calls.

        The test for state makes extra model calls, so it is left out if the model is known not to have changed since
        `learn` began.
        """
        if name := self.job.ordered_by:
            raise SlicingError(
                f"With {name}, the pieces must run once and in order from the first, but {cause}. {remedy}"
            )
        if self._state is None or self._state.has_changed:
            job = self.job.reopened(self.job.data, self.job.reading)  # An unpickled job has no readers.
            model = self.function.model_for(job)
            refuse_state(model.holder, job, self._fresh_pieces, model.call, cause, remedy)

    def _fresh_pieces(self, indices: Sequence[int]) -> Pieces:
        return self.pieces(indices, self.with_slabs())

    # Blocks.

    def divided(self, sizes: Sequence[int]) -> list[Owned]:
        """All blocks in order. `sizes` is the number of pieces that a block owns along each split."""
        return list(itertools.product(*(split.blocks(size) for split, size in zip(self.splits, sizes, strict=True))))

    def smallest_around(self, numbers: Iterable[int]) -> Owned:
        """The smallest block that owns the piece with these numbers along the splits."""
        pairs = zip(self.splits, numbers, strict=True)
        return tuple(next(split.blocks(1, min(number, split.owners - 1))) for split, number in pairs)

    def around(self, index: int) -> Owned:
        levels = [(tiling_of(plan), number) for plan, number in levels_of(self.job.plans[0], index)]
        return self.smallest_around(levels[s.level][0].numbers_of(levels[s.level][1])[s.number] for s in self.splits)

    def region(self, owned: Owned) -> Region:
        pairs = list(zip(self.splits, owned, strict=True))
        return tuple(
            LevelRegion(depth, {split.number: part for split, part in pairs if split.level == depth}, level.overlaps)
            for depth, level in enumerate(self.levels)
        )

    def block(self, owned: Owned) -> Block:
        return Block(owned, region := self.region(owned), touching(self.job.plans[0], region))

    # Sweeps.

    def sweep(self, wanted: Sequence[Owned], depth: int, sink: Sink, watch: Watch | None = None) -> None:
        """Give these blocks to a sink. Those that differ only along the first `depth` splits share one sweep."""
        regions: dict[Owned, list[Owned]] = {}
        for owned in wanted:
            regions.setdefault(owned[depth:], []).append(owned)
        with differentiable(False), self.function.threads(self.job) as workers:
            for own in regions.values():
                indices = self.needed_by(own)
                own.sort(key=lambda owned: list(self.block(owned).indices[:1]))
                pieces, sweep = self.start(map(self.block, own), indices, sink, watch=watch)
                self.first = None
                with contextlib.closing(pieces):
                    sweep.run(workers)

    def drop_slabs(self) -> None:
        """Let go of what has been read of the inputs, and give that memory back to the system."""
        for leaf in self.cut_leaves:
            if isinstance(leaf, Slabs):
                leaf.drop()
        Trimmer(room=-math.inf).check()

    def needed_by(self, blocks: Sequence[Owned]) -> Sequence[int]:
        """The pieces that any of these blocks needs."""
        columns = zip(*blocks, strict=True)
        box = tuple(range(min(part.start for part in own), max(part.stop for part in own)) for own in columns)
        if sum(math.prod(map(len, owned)) for owned in blocks) == math.prod(map(len, box)):
            return self.block(box).indices
        return np.unique(np.concatenate([np.array(self.block(owned).indices, int) for owned in blocks])).tolist()

    def start(
        self,
        blocks: Iterable[Block],
        indices: Sequence[int],
        sink: Sink,
        sources: Data | None = None,
        watch: Watch | None = None,
    ) -> tuple[Pieces, Sweep]:
        """The cursor over the pieces, which the caller must close, and a sweep that is ready to run.

        If the outputs of the first call are still kept, the sweep has already merged them.
        """
        # Start after the first call. Every earlier piece was either in that call or skipped.
        pieces = self.pieces(indices, sources, start=0 if self.first is None else self.first[0].indices[-1] + 1)
        owners = {key: owner for key, owner in self.owners.items() if key not in self.unblocked}
        halving = Halving(self._fitted, most=self.most_per_call)
        model = self.model or self.function.model_for(pieces.job)
        model = replace(model, owners=owners, home=self.home, halving=halving, memory=self._memory)
        sweep = Sweep(pieces, model, blocks, sink, partial(self._watch, watch))
        if self.first is not None:
            sweep.merge(*self.first)
        return pieces, sweep

    def _watch(self, watch: Watch | None, group: Group, outputs: Outputs) -> None:
        if watch is not None:
            watch(group, outputs)
        self.trimmer.check()

    def compute(self, owned: Owned, is_afresh: bool = False) -> Results:
        """Compute one block by itself. It is thread-safe on a worker. `is_afresh` avoids reusing the first call."""
        if self.job.ordered_by:
            self.check_any_order("a resume computes some parts again", "Start again with overwrite=True.")
        # Copying goes through `__getstate__`, which drops the first call.
        own, block, sink = copy.copy(self) if is_afresh else self, self.block(owned), InMemory()
        with differentiable(False), self.function.threads(self.job) as workers:
            pieces, sweep = own.start([block], block.indices, sink, self.with_slabs())
            with contextlib.closing(pieces):
                sweep.run(workers)
        return self.results(block, sink.values, sink.mergers)

    def results(self, block: Block, values: Mapping[Key, Any], mergers: Mergers) -> Results:
        """A merged block's arrays by output name. It raises if a shape or a dtype differs from the target's."""
        owned, found = block.name, by_name(values)
        if not values:
            found = {name: self._filled(target, owned) for name, target in self.targets.items()}
            return Results(self._marked(owned, found, mergers), {})
        is_whole = all(len(part) == split.axis.count for split, part in zip(self.splits, owned, strict=True))
        tables: dict[Name, Table] = {}
        for name, target in self.targets.items():
            leaf, (key, *steps) = found.get(name), path_of(name)
            came = "nothing" if leaf is None else f"{shape_of(leaf)} and {dtype_of(leaf)}"
            if self.caller != BOUNDED and leaf is not None and dtype_of(leaf) == "bfloat16":
                leaf = found[name] = leaf.astype("float32")
            if leaf is None or shape_of(leaf) != target.shape_in(owned) or dtype_of(leaf) != target.dtype:
                raise SlicingError(
                    f"The output {name!r} should have shape {target.shape_in(owned)} and dtype {target.dtype} in this "
                    f"block, going by the first, but has {came}. Return the same channels and dtype for every piece."
                )
            if target.renumbers and not is_whole:
                tables[name] = leaf_mergers(mergers.by_key[key])[tuple(steps)].table()
        return Results(self._marked(owned, found, mergers), tables)

    def _marked(self, owned: Owned, values: dict[Name, Any], mergers: Mergers) -> dict[Name, Any]:
        for name, (axes, marker) in self._markers.items():
            holes = marking.holes_at(self.job, mergers.holes.values(), axes, self.targets[name].region(owned))
            with blaming(f"The output {name!r}"):
                values[name] = marking.marked(values[name], holes, marker)
        return values

    def _filled(self, target: Target, owned: Owned) -> Any:
        fill, backend = dtypes.representable(target.fill, target.dtype, "fill"), self.home.backend
        if isinstance(backend, InPlaceBackend):
            return backend.buffer(target.shape_in(owned), fill, target.dtype, self.home.device)
        return self.home.put(NUMPY.buffer(target.shape_in(owned), fill, target.dtype), ours=True)

    def lookups(self, name: Name, tables: Sequence[Table]) -> list[np.ndarray]:
        """For each block's table, an array from that block's ids to the final ones."""
        job, path, dtype = self.job, path_of(name), self.targets[name].dtype
        owner = self.owners[path[0]]
        merger = new_merger(job, owner, job.plans[job.numbers[owner]] if owner in job.numbers else None, path)
        found = iter(merger.renumber(filled) if (filled := list(filter(None, tables))) else ())
        lookups = [np.asarray(next(found) if table else [0]) for table in tables]
        if (largest := max(lookup.max() for lookup in lookups)) > np.iinfo(dtype).max:
            raise SlicingError(
                f"{owner.name}, key {name!r}: the ids run up to {largest}, which {dtype} cannot hold. Have the model "
                "return a wider dtype."
            )
        return [lookup.astype(dtype) for lookup in lookups]


def held(group: Group, outputs: Outputs, members: Sequence[int]) -> tuple[Group, Outputs]:
    """Copy the outputs of these group members, to merge later. Of their inputs, keep only the weights for a mean."""
    keys = [key for key in group.job.cut_by if any(own.declared.weight_key == key for own in group.job.slicers)]
    data = ({key: private_copy(group.view(key, member)) for key in keys} for member in members)
    pairs = zip(members, data, strict=True)
    pieces = [Read(group.indices[member], own, group.is_skipped, group.holes(member)) for member, own in pairs]
    apart = {key: list(map(private_copy, values)) for key, values in outputs.apart.items()}
    together = {key: private_copy(value) for key, value in outputs.joined.items()}
    return group.of(pieces), Outputs(apart, together, outputs.weights)
