"""Readers and mergers for a slicer, whichever hooks it has, and the adapter for plain hooks.

The plain hooks, `_slice_batch` and `_unslice_batch`, handle all pieces at once. This module makes them look to the
engine like a plan, a reader and a merger. The two hooks share no argument, so a record of the last cut is kept in
between, for each slicer and thread. `Slicer` uses the same record to build plain hooks out of streaming ones.
"""

import contextlib
import copy
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from fe_slicing import nest
from fe_slicing.backend._base import Tensor
from fe_slicing.backend._functions import zeros_like
from fe_slicing.backend._places import in_memory, is_lazy, shape_of
from fe_slicing.config._arguments import Key
from fe_slicing.errors import SlicingError, blaming
from fe_slicing.geometry._chain import ChainReader
from fe_slicing.geometry._derived import UnplacedPlan
from fe_slicing.geometry._grid import grid_of
from fe_slicing.geometry._grid_reader import reader_for
from fe_slicing.geometry._nested import NestedReader
from fe_slicing.geometry._plan import Plan, PlanContext, Shape, geometry_of, levels_of
from fe_slicing.geometry._reader import Data, Reader, ReadOptions, first_leaf, labelled_leaves, make_plan
from fe_slicing.merge._base import Blending, MergeContext, Merger, lent
from fe_slicing.merge._chain import ChainMerger
from fe_slicing.merge._keyed import KeyMerger
from fe_slicing.merge._nested import NestedMerger
from fe_slicing.slicer._hooks import BATCHES, PLAIN, STREAMING, has_hook, is_overridden
from fe_slicing.slicer._keys import KeyedSlicer
from fe_slicing.slicer._overrides import NestingPlanContext, note_built_in, subclass_merger

NOTHING_CUT = "there is nothing to merge into, because this slicer has cut nothing. Cut first, or pass original_data."


def open_reader(keyed: KeyedSlicer, batch: Data, options: ReadOptions, plan: Plan | None = None) -> Reader:
    """The slicer's reader, through whichever hooks it has. `plan` is one that was made earlier for this batch."""
    if keyed.cut_style in (PLAIN, BATCHES):
        return PlainReader(keyed, batch, options, keyed.cut_style)
    return streaming_reader(keyed, batch, options, plan)


def streaming_reader(keyed: KeyedSlicer, batch: Data, options: ReadOptions, plan: Plan | None = None) -> Reader:
    """The reader for `_plan`, or for a `plan` that it made earlier."""
    data = {key: batch[key] for key in keyed.cuts if key in batch}
    if not keyed.levels and not keyed.links:
        plan = make_plan(keyed.slicer._plan, keyed.name, data, batch, options) if plan is None else plan
        return reader_for(keyed.name, plan, data, options, keyed.is_skipped if keyed.skips else None)
    if keyed.links:
        plans = [None] * len(keyed.links) if plan is None else geometry_of(plan).links
        readers = [open_reader(link, batch, options, own) for link, own in zip(keyed.links, plans, strict=True)]
        with blaming(keyed.name):
            reader: Reader = ChainReader(keyed.name, readers, plan)  # type: ignore[arg-type]
    elif len(keyed.levels) == 1:
        reader = open_reader(keyed.levels[0], batch, options, plan)
    else:
        outer, inner = (partial(open_reader, level) for level in keyed.levels)
        is_planned, skips = keyed.levels[1].cuts_by_plan, any(level.skips for level in keyed.parts)
        reading = replace(options, bound_for=None) if skips else options  # `skip` looks at pieces on the host.
        reader = NestedReader(keyed.name, outer, inner, data, batch, reading, plan, is_planned)
    if plan is not None or not is_overridden(keyed.slicer, "_plan"):
        return reader

    def hook(context: PlanContext) -> Plan:
        return keyed.slicer._plan(NestingPlanContext(**vars(context), _fe_plan=reader.plan))

    if (plan := make_plan(hook, keyed.name, reader.data, batch, options)) is reader.plan:
        return reader
    if len(levels_of(reader.plan)) > 1 or geometry_of(reader.plan).links:
        raise SlicingError(
            f"{keyed.name}: _plan must return what super()._plan gives, since each level cuts by a plan of its "
            "own. To change where pieces lie, override _plan in a level."
        )
    return streaming_reader(keyed, batch, options, plan)


def make_merger(keyed: KeyedSlicer, plan: Plan | None, context: MergeContext) -> Merger:
    """The slicer's merger for one key, through whichever hooks it has. `plan` is its reader's plan, if it cut."""
    context = replace(context, plan=plan, count=context.count if plan is None else len(plan))
    if plan is not None and keyed.cut_style != STREAMING:
        return collecting(keyed, plan.record, context)  # type: ignore[attr-defined]
    if keyed.merge_style == PLAIN:
        return collecting(keyed, Record(keyed, plan, context.count, range(context.count)), context)
    return _streaming_merger(keyed, context)


def _streaming_merger(keyed: KeyedSlicer, context: MergeContext) -> Merger:
    """The merger of one key, through `_merger`."""
    context = replace(context, fill=keyed.declared.resolve_fill(context.key, context.fill))
    hook = keyed.slicer._merger
    if keyed.reorderers and not keyed.levels:
        hook = _reordering(keyed, context.key) or hook
    if keyed.has_own_merger:
        return subclass_merger(keyed, hook, context)
    note_built_in(context)
    if keyed.levels or keyed.links:
        return merger_of_levels(keyed, context)
    return KeyMerger(keyed.slicer, hook, context, keyed.declared.check_paths)


def _reordering(keyed: KeyedSlicer, key: Key) -> Callable[[MergeContext], Merger] | None:
    """The `_merger` of the SourceUnslicer that has this key, if one has, with the slicer's own merger lent to it."""
    owners = [own for own in keyed.reorderers if key in own.merges] or [o for o in keyed.reorderers if not o.merges]
    blending = Blending(keyed.slicer._merger, keyed.declared.locate)  # type: ignore[attr-defined]
    return (lambda context: owners[0].slicer._merger(lent(context, blending))) if owners else None


def merger_of_levels(keyed: KeyedSlicer, context: MergeContext) -> Merger:
    plan: Any = context.plan
    if len(keyed.levels) == 1 and (plan is not None or keyed.masks):
        return make_merger(keyed.levels[0], plan, context)
    if plan is None:
        raise SlicingError(NOTHING_CUT)
    if keyed.links:
        return ChainMerger(keyed.slicer, plan, [partial(make_merger, link) for link in keyed.links], context)
    outer, inner = (partial(make_merger, level) for level in keyed.levels)
    blenders = keyed.levels[0].blenders(plan.outer, context.key, with_plugins=True)
    has_canvas = any(level.declared.is_tiling for level in keyed.levels[0].flattened)
    return NestedMerger(plan, outer, inner, context, *blenders, keyed.axes_to_unflip, has_canvas)


def collecting(keyed: KeyedSlicer, record: "Record | None", context: MergeContext) -> Merger:
    return subclass_merger(keyed, partial(_Collector, keyed, record), context)


@dataclass(frozen=True)
class Record:
    """How the streaming hooks cut a batch. It holds no data.

    Attributes:
        keyed: The slicer.
        plan: Its plan, if it cut.
        count: The number of pieces.
        indices: The pieces that were not skipped.
        context: The engine's settings, if it is the engine that calls the plain hook.
        all_skipped: Every piece was skipped. `indices` then has one piece, whose result only shows the shape.
    """

    keyed: KeyedSlicer
    plan: Plan | None
    count: int
    indices: Sequence[int]
    context: MergeContext | None = None
    all_skipped: bool = False

    def only(self, kept: Sequence[int], count: int) -> "Record":
        """Keep only the `kept` pieces of `count`. Do nothing if a plain hook has changed the number of pieces."""
        return replace(self, indices=[self.indices[i] for i in kept]) if len(self.indices) == count else self

    def merger(self, context: MergeContext) -> Merger:
        return _streaming_merger(self.keyed, replace(context, plan=self.plan, count=self.count))


class _Memory(threading.local):
    """What one slicer remembers between calls of its plain hooks, in one thread."""

    record: Record | None = None
    seed: Callable[[], tuple[int, ...]] | None = None  # The seed of the last batch that `forward_slicers` cut.
    # Set while the engine calls a plain hook, since the hook's `super()` call needs more than its arguments.
    keyed: KeyedSlicer | None = None
    key: Key | None = None
    batch: Data | None = None
    options: ReadOptions | None = None
    made: list[Any] | None = None  # The pieces that `super()` returned, which show if the hook reordered them.

    @contextlib.contextmanager
    def holding(self, **values: Any) -> Iterator[None]:
        """Set some attributes for a while. Then restore all, since the user may be between a cut and a merge."""
        saved = dict(vars(self))
        vars(self).update(values)
        try:
            yield
        finally:
            vars(self).clear()
            vars(self).update(saved)


def memory_of(slicer: Any) -> _Memory:
    return vars(slicer).get("_fe_memory") or vars(slicer).setdefault("_fe_memory", _Memory())


# Plain hooks, as the engine sees them.


class _PlainPlan(UnplacedPlan):
    """What a plain hook cut. `record` is what its `super()` call left, if it made one."""

    def __init__(
        self, keyed: KeyedSlicer, shape: Shape, pieces: Sequence[Any], record: Record | None, is_reordered: bool
    ) -> None:
        like = record.plan if record and record.plan is not None and _fits(record.plan, shape, pieces) else None
        super().__init__(keyed.name, shape, like, is_reordered, list(map(_cells_in, pieces)))
        self._keyed, self.record = keyed, record

    def cut(self, array: Any, index: int) -> Any:
        key = self._keyed.cuts[0]
        return open_reader(self._keyed, {key: array}, ReadOptions(skips=False)).read(key, index)


class PlainReader(Reader):
    plan: _PlainPlan

    def __init__(self, keyed: KeyedSlicer, batch: Data, options: ReadOptions, style: str) -> None:
        self._keyed, self._style = keyed, style
        data = {key: nest.map_leaves(options.for_plugin, batch[key]) for key in keyed.cuts if key in batch}
        memory = memory_of(keyed.slicer)
        with memory.holding(record=None, keyed=keyed, key=None, batch=batch, options=options, made=None):
            self._columns = _by_batches(keyed, data) if style == BATCHES else _by_leaves(keyed, data)
            record, made = memory.record, memory.made  # Left by the built-in hook, if the override called it.
        record, pieces = record or _record_from_shapes(keyed, data, batch, options), next(iter(self._columns.values()))
        shape = next((shape_of(leaf) for _, _, leaf in labelled_leaves(data)), ())
        plan = _PlainPlan(keyed, shape, pieces, record, _is_reordered(made or [], list(self._columns.values())[-1]))
        super().__init__(keyed.name, plan, data, options, keyed.is_skipped if keyed.skips else None)

    def key_cutter(self, key: Key, value: Any) -> Callable[[int], Any]:
        column = self._columns[key]
        return lambda position: nest.map_leaves(in_memory, column[position])

    def loses_first_axis(self, key: Key) -> bool:
        grid = grid_of(self.plan)
        return super().loses_first_axis(key) if grid is None else 0 in grid.dropped

    def keeps_first_axis(self, key: Key) -> bool:
        """Have a copy of the slicer cut the batch without its last row. A piece that keeps axis 0 is then shorter."""

        def shorter(leaf: Any) -> Any:
            return leaf if leaf is None else (np.broadcast_to(0.0, leaf.shape) if is_lazy(leaf) else leaf)[:-1]

        try:
            keyed = replace(self._keyed, slicer=copy.deepcopy(self._keyed.slicer))
            other = PlainReader(keyed, nest.map_leaves(shorter, dict(self.data)), self.options, self._style)
            return shape_of(first_leaf(other.read(key, 0))) != shape_of(first_leaf(self.read(key, 0)))
        except Exception:  # The hook needs exactly this many rows, so it probably takes them one by one.
            return False


def _by_leaves(keyed: KeyedSlicer, data: Data) -> dict[Key, list[Any]]:
    pieces: dict[str, list[Any]] = {}
    for key, label, leaf in labelled_leaves(data):
        memory_of(keyed.slicer).key = key
        pieces[label] = _listed(keyed, "_slice_batch", label, keyed.slicer._slice_batch(leaf))
    counts = {label: len(found) for label, found in pieces.items()}
    if len(set(counts.values())) != 1:
        raise SlicingError(
            f"{keyed.name}: its keys must give equal numbers of pieces, but gave {counts}. Make their lengths agree on "
            "the cut axes."
        )
    count, columns = next(iter(counts.values())), {}
    for key, value in data.items():
        structure = nest.Structure(value)
        per_leaf = [pieces.get(label, [None] * count) for label in structure.paths(repr(key))]
        columns[key] = [structure.build(leaves) for leaves in zip(*per_leaf, strict=True)]
    return columns


def _by_batches(keyed: KeyedSlicer, data: Data) -> dict[Key, list[Any]]:
    rows = _listed(keyed, "slice_batches", str(list(data)), keyed.slicer.slice_batches(tuple(data.values())))
    if any(not isinstance(row, tuple | list) or len(row) != len(data) for row in rows):
        raise TypeError(f"{keyed.name}: slice_batches must return, for each piece, a tuple with one entry per key.")
    return {key: [row[position] for row in rows] for position, key in enumerate(data)}


def _listed(keyed: KeyedSlicer, hook: str, label: str, pieces: Any) -> list[Any]:
    if not isinstance(pieces, Sequence | Iterator):
        raise TypeError(f"{keyed.name}, key {label}: {hook} must return a list, but returned {type(pieces).__name__}.")
    if not (found := list(pieces)):
        raise SlicingError(f"{keyed.name}, key {label}: {hook} returned no pieces. Leave out empty batches.")
    return found


def _record_from_shapes(keyed: KeyedSlicer, data: Data, batch: Data, options: ReadOptions) -> Record | None:
    """For a plain hook that never called `super()`: how the inherited `_plan` would have cut."""
    if not has_hook(keyed.slicer, "_plan") or keyed.parts[1:]:
        return None
    try:
        plan = make_plan(keyed.slicer._plan, keyed.name, data, batch, options)
    except SlicingError:  # The override takes inputs that the class under it would not.
        return None
    return Record(keyed, plan, len(plan), range(len(plan)))


def _cells_in(piece: Any) -> int:
    """The number of cells in a piece's first array, or 0 if a length is not known."""
    shape = next((shape_of(leaf) for leaf in nest.leaves(piece) if leaf is not None), ())
    return math.prod(length or 0 for length in shape)


def _fits(plan: Plan, shape: Shape, pieces: Sequence[Any]) -> bool:
    """Whether a plain hook's pieces have the number and the shapes that `plan` gives them."""
    if len(plan) != len(pieces) or (grid := grid_of(plan)) is None:
        return len(plan) == len(pieces)
    return all(shape_of(nest.leaves(piece)[0]) == grid.piece_shape(shape, i) for i, piece in enumerate(pieces))


def _is_reordered(made: Sequence[Any], returned: Sequence[Any]) -> bool:
    positions = {id(piece): position for position, piece in enumerate(made)}
    return any(positions.get(id(piece), position) != position for position, piece in enumerate(returned))


class _Collector(Merger):
    """Keeps every result for `_unslice_batch`. If that hook calls `super()`, `record` says where the pieces lie."""

    def __init__(self, keyed: KeyedSlicer, record: Record | None, context: MergeContext) -> None:
        self._keyed, self._record, self._context = keyed, record, context
        self._values: dict[int, Tensor] = {}
        self._weights: dict[int, Any] = {}
        self._all_skipped = False

    def add(self, index: int, value: Tensor) -> None:
        self._values[index], self._weights[index] = value, self._context.weight(index)

    def all_skipped(self, index: int, sample: Tensor) -> None:
        if not has_hook(self._keyed.slicer, "_merger"):
            return super().all_skipped(index, sample)
        self._all_skipped = True  # The streaming merger is told, and the hook needs a value to hand on to it.
        return self.add(index, zeros_like(sample))

    def result(self) -> Tensor:
        slicer, count, weights = self._keyed.slicer, self._context.count, self._weights
        if self._record is None and len(self._values) < count:
            raise SlicingError(
                "another slicer skipped pieces, and _unslice_batch cannot be told which. Drop the skip, or "
                "give this slicer the streaming hooks."
            )
        record = (self._record or Record(self._keyed, None, count, range(count))).only(list(self._values), count)
        context = replace(self._context, weight=lambda index: weights.get(index, 1.0))
        with memory_of(slicer).holding(record=replace(record, context=context, all_skipped=self._all_skipped)):
            return slicer._unslice_batch(list(self._values.values()), self._context.key)


def replayed(
    record: Record, make: Callable[[MergeContext], Merger], values: Sequence[Any], context: MergeContext
) -> Tensor:
    """Merge by hand: feed `values`, one for each of the record's indices, to the merger that `make` returns."""
    start = f"{record.keyed.name}, key {context.key!r}:"
    if len(values) == 0:
        raise SlicingError(f"{start} there are no pieces to merge. Pass at least one.")
    if len(values) != len(record.indices):
        raise SlicingError(
            f"{start} expected {len(record.indices)} pieces, as the batch was cut, but got {len(values)}. Pass one "
            "result for every piece, in order."
        )
    merger = make(replace(context, may_skip=record.all_skipped or len(values) < record.count))
    for index, value in zip(record.indices, values, strict=True):
        (merger.all_skipped if record.all_skipped else merger.add)(index, value)
    return merger.result()
