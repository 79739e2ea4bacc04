"""The adapter between the plain hooks, which handle all pieces at once, and plans and mergers.

It works in both directions. The engine sees a class with plain hooks as a plan, a reader and a merger. And a class
with streaming hooks gets plain ones, for callers by hand and for a subclass that calls `super()`. Those two calls
share no argument, so what was cut is remembered in between, for each slicer and thread.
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
from fe_slicing.backend._places import Place, in_memory, is_lazy, shape_of
from fe_slicing.config._arguments import Key
from fe_slicing.errors import SlicingError
from fe_slicing.geometry._derived import UnplacedPlan
from fe_slicing.geometry._grid import grid_of
from fe_slicing.geometry._plan import Plan, Shape
from fe_slicing.geometry._reader import Data, Reader, ReadOptions, first_leaf, labelled_leaves
from fe_slicing.merge._base import MergeContext, Merger
from fe_slicing.slicer._keys import KeyedSlicer, with_keys
from fe_slicing.slicer._overrides import subclass_merger

PLAIN, STREAMING, BATCHES = "plain", "streaming", "batches"
_copied = partial(nest.map_leaves, partial(Place().put, private=True))


def _style(slicer: Any, hooks: dict[str, str]) -> str | None:
    """Which style of hook is in force. The most derived definition decides, so that no override is bypassed."""
    for owner in (slicer, *type(slicer).__mro__):
        names = vars(owner)
        if "_fe_defines_defaults" in names:
            break
        for hook, style in hooks.items():
            if hook in names:
                return style
    return None


def cut_style(slicer: Any, batches: bool = True) -> str | None:
    """How the slicer cuts, if it does. Without `batches`, an override of `slice_batches` is passed over."""
    if batches and _style(slicer, {"slice_batches": BATCHES}):
        return BATCHES
    return _style(slicer, {"_plan": STREAMING, "_slice_batch": PLAIN})


def merge_style(slicer: Any) -> str | None:
    return _style(slicer, {"_merger": STREAMING, "_unslice_batch": PLAIN})


def can_plan(slicer: Any) -> bool:
    return _style(slicer, {"_plan": STREAMING}) is not None


def open_reader(keyed: KeyedSlicer, batch: Data, options: ReadOptions, plan: Plan | None = None) -> Reader:
    """The slicer's reader, through whichever hooks it has. `plan` is one that was made earlier for this batch."""
    style = cut_style(keyed.slicer)
    if style in (PLAIN, BATCHES):
        return _PlainReader(keyed, batch, options, style)
    return keyed.slicer._fe_reader(keyed, batch, options, plan)


def make_merger(keyed: KeyedSlicer, plan: Plan | None, context: MergeContext) -> Merger:
    """The slicer's merger for one key, through whichever hooks it has. `plan` is that of its reader, if it cut."""
    slicer, count = keyed.slicer, context.count if plan is None else len(plan)
    cuts_plainly = plan is not None and cut_style(slicer) != STREAMING
    if not cuts_plainly and merge_style(slicer) != PLAIN:
        return slicer._fe_merger(keyed, replace(context, plan=plan, count=count))
    record = plan.record if cuts_plainly else _Record(keyed, plan, count, range(count))  # type: ignore[union-attr]
    return _collecting(keyed, record, replace(context, plan=plan, count=count))


def _collecting(keyed: KeyedSlicer, record: "_Record | None", context: MergeContext) -> Merger:
    return subclass_merger(keyed, partial(_Collector, keyed, record), context)


@dataclass(frozen=True)
class _Record:
    """How the streaming hooks cut a batch. It holds no data.

    Attributes:
        keyed: The slicer.
        plan: Its plan, if it cut.
        count: The pieces in all.
        indices: Those that were not skipped.
        context: The settings of the run, if the hooks are being called for one.
        all_skipped: The one index is of a skipped piece, whose result only shows the shape.
    """

    keyed: KeyedSlicer
    plan: Plan | None
    count: int
    indices: Sequence[int]
    context: MergeContext | None = None
    all_skipped: bool = False

    def only(self, kept: Sequence[int], count: int) -> "_Record":
        """With only the `kept` of a plain hook's `count` pieces. If it changed their number, they cannot be mapped."""
        return replace(self, indices=[self.indices[i] for i in kept]) if len(self.indices) == count else self

    def merger(self, context: MergeContext) -> Merger:
        return self.keyed.slicer._fe_merger(self.keyed, replace(context, plan=self.plan, count=self.count))


class _Memory(threading.local):
    record: _Record | None = None
    seed: Callable[[], tuple[int, ...]] | None = None  # That of the last batch that `forward_slicers` cut.
    # While a plain hook cuts for the engine: what it is not told, and what `super()` gave it.
    keyed: KeyedSlicer | None = None
    key: Key | None = None
    batch: Data | None = None
    options: ReadOptions | None = None
    made: list[Any] | None = None

    @contextlib.contextmanager
    def holding(self, **values: Any) -> Iterator[None]:
        """Set some attributes for a while, leaving the caller's own work by hand undisturbed."""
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
        self, keyed: KeyedSlicer, shape: Shape, pieces: Sequence[Any], record: _Record | None, is_reordered: bool
    ) -> None:
        like = record.plan if record and record.plan is not None and _fits(record.plan, shape, pieces) else None
        super().__init__(keyed.name, shape, like, is_reordered, list(map(_cells_in, pieces)))
        self._keyed, self.record = keyed, record

    def cut(self, array: Any, index: int) -> Any:
        key = self._keyed.cuts[0]
        return open_reader(self._keyed, {key: array}, ReadOptions(skips=False)).read(key, index)


class _PlainReader(Reader):
    plan: _PlainPlan

    def __init__(self, keyed: KeyedSlicer, batch: Data, options: ReadOptions, style: str) -> None:
        self._keyed, self._style = keyed, style
        data = {key: nest.map_leaves(options.for_plugin, batch[key]) for key in keyed.cuts if key in batch}
        memory = memory_of(keyed.slicer)
        with memory.holding(record=None, keyed=keyed, key=None, batch=batch, options=options, made=None):
            self._columns = _by_batches(keyed, data) if style == BATCHES else _by_leaves(keyed, data)
            record, made = memory.record, memory.made  # Left by the built-in hook, if the override called it.
        record, pieces = record or _record_from_shapes(keyed, batch, options), next(iter(self._columns.values()))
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
        """A copy of the slicer cuts the batch less one row. A piece that keeps axis 0 is then shorter."""

        def shorter(leaf: Any) -> Any:
            return leaf if leaf is None else (np.broadcast_to(0.0, leaf.shape) if is_lazy(leaf) else leaf)[:-1]

        try:
            keyed = replace(self._keyed, slicer=copy.deepcopy(self._keyed.slicer))
            other = _PlainReader(keyed, nest.map_leaves(shorter, dict(self.data)), self.options, self._style)
            return shape_of(first_leaf(other.read(key, 0))) != shape_of(first_leaf(self.read(key, 0)))
        except Exception:  # It needs just this many rows, as one does that takes them one by one.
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


def _record_from_shapes(keyed: KeyedSlicer, batch: Data, options: ReadOptions) -> _Record | None:
    if not can_plan(keyed.slicer) or keyed.levels:
        return None
    try:
        plan = keyed.slicer._fe_plan(keyed, batch, options)
    except SlicingError:  # The override takes inputs that the class under it would not.
        return None
    return _Record(keyed, plan, len(plan), range(len(plan)))


def _cells_in(piece: Any) -> int:
    """Those of its first array. 0 if a length is not known."""
    shape = next((shape_of(leaf) for leaf in nest.leaves(piece) if leaf is not None), ())
    return math.prod(length or 0 for length in shape)


def _fits(plan: Plan, shape: Shape, pieces: Sequence[Any]) -> bool:
    if len(plan) != len(pieces) or (grid := grid_of(plan)) is None:
        return len(plan) == len(pieces)
    return all(shape_of(nest.leaves(piece)[0]) == grid.piece_shape(shape, i) for i, piece in enumerate(pieces))


def _is_reordered(made: Sequence[Any], returned: Sequence[Any]) -> bool:
    positions = {id(piece): position for position, piece in enumerate(made)}
    return any(positions.get(id(piece), position) != position for position, piece in enumerate(returned))


class _Collector(Merger):
    """Keeps every result for `_unslice_batch`. `record` is what that hook's `super()` then goes by."""

    def __init__(self, keyed: KeyedSlicer, record: _Record | None, context: MergeContext) -> None:
        self._keyed, self._record, self._context = keyed, record, context
        self._values: dict[int, Tensor] = {}
        self._weights: dict[int, Any] = {}
        self._all_skipped = False

    def add(self, index: int, value: Tensor) -> None:
        self._values[index], self._weights[index] = value, self._context.weight(index)

    def all_skipped(self, index: int, sample: Tensor) -> None:
        if _style(self._keyed.slicer, {"_merger": STREAMING}) is None:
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
        record = (self._record or _Record(self._keyed, None, count, range(count))).only(list(self._values), count)
        context = replace(self._context, weight=lambda index: weights.get(index, 1.0))
        with memory_of(slicer).holding(record=replace(record, context=context, all_skipped=self._all_skipped)):
            return slicer._unslice_batch(list(self._values.values()), self._context.key)


# Streaming hooks, as plain ones.


def _cut_all(slicer: Any, data: Data) -> list[dict[Key, Any]]:
    memory = memory_of(slicer)
    keyed = _keyed_for(slicer, list(data))
    options = ReadOptions(skips=False)
    if memory.options is not None:
        options = replace(options, seed=memory.options.seed, on_read=memory.options.on_read)
    reader = slicer._fe_reader(keyed, {**(memory.batch or {}), **data}, options, None)
    pieces = [{key: _copied(value) for key, value in piece.items()} for _, piece, _ in reader.pieces()]
    memory.record = _Record(keyed, reader.plan, reader.count, range(reader.count))
    if memory.keyed is not None:
        memory.made = [piece[list(data)[-1]] for piece in pieces]
    return pieces


def _keyed_for(slicer: Any, keys: Sequence[Key]) -> KeyedSlicer:
    """With just `keys` to cut. A level that names other keys only is left out."""

    def only(keyed: KeyedSlicer) -> KeyedSlicer:
        return replace(
            keyed, cuts=tuple(key for key in keyed.cuts if key in keys), levels=tuple(map(only, keyed.levels))
        )

    keyed = only((memory_of(slicer).keyed or with_keys([slicer])[0]).cutting(keys))
    return replace(keyed.among(keys), cuts=tuple(keys))


def cut_one(slicer: Any, batch: Any) -> list[Any]:
    key = memory_of(slicer).key
    key = next(iter(slicer.slice_inputs), 0) if key is None else key
    return [piece[key] for piece in _cut_all(slicer, {key: batch})]


def cut_several(slicer: Any, batches: Sequence[Any]) -> list[tuple[Any, ...]]:
    if not isinstance(batches, tuple | list) or not batches:
        raise TypeError(f"slice_batches takes a tuple with one batch for each key, but got {type(batches).__name__}.")
    keys = slicer.slice_inputs if len(slicer.slice_inputs) == len(batches) else list(range(len(batches)))
    data, memory = dict(zip(keys, batches, strict=True)), memory_of(slicer)
    pieces: Sequence[Data]
    if cut_style(slicer, batches=False) == PLAIN:
        options = (
            ReadOptions(skips=False) if memory.options is None else ReadOptions(skips=False, seed=memory.options.seed)
        )
        reader = _PlainReader(_keyed_for(slicer, keys), {**(memory.batch or {}), **data}, options, PLAIN)
        pieces, memory.record = [piece for _, piece, _ in reader.pieces()], reader.plan.record
    else:
        pieces = _cut_all(slicer, data)
    slicer.minibatch_size = len(pieces)
    return [tuple(piece[key] for key in keys) for piece in pieces]


def merge_one(slicer: Any, slices: Sequence[Any], key: Key) -> Tensor:
    record, count = memory_of(slicer).record, len(slices)
    if record is not None and count == record.count != len(record.indices):
        record = replace(record, indices=range(count), all_skipped=False)
    if record is None or (not slicer._fe_needs_plan and (record.context is None or count != len(record.indices))):
        record = _Record(KeyedSlicer(slicer, (), (key,)), None, count, range(count))
    context = replace(record.context, key=key) if record.context else MergeContext(key=key, count=count)
    return _replayed(record, record.merger, slices, context)


def _replayed(
    record: _Record, make: Callable[[MergeContext], Merger], values: Sequence[Any], context: MergeContext
) -> Tensor:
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


# For `forward_slicers`, `reverse_slicers` and `check_slicer`.


def remember(keyed: KeyedSlicer, plan: Any, kept: Sequence[int], all_skipped: bool, options: ReadOptions) -> None:
    """Note how a batch was cut, for a merge by hand in this thread."""
    memory, count = memory_of(keyed.slicer), len(plan)
    record = _Record(keyed, plan, count, range(count)) if cut_style(keyed.slicer) == STREAMING else plan.record
    memory.record, memory.seed = record and replace(record.only(kept, count), all_skipped=all_skipped), options.seed


def remembered_seed(keyed: KeyedSlicer) -> Callable[[], tuple[int, ...]] | None:
    return memory_of(keyed.slicer).seed


def remembered_cut(keyed: KeyedSlicer) -> tuple[Plan | None, list[int]]:
    """The plan of the last cut by the streaming hooks, and the pieces of it that were not skipped."""
    record = memory_of(keyed.slicer).record
    return (record.plan, list(record.indices)) if record and cut_style(keyed.slicer) == STREAMING else (None, [])


def merge_as_cut(
    keyed: KeyedSlicer, plan: Plan, kept: Sequence[int], all_skipped: bool, values: Sequence[Any], context: MergeContext
) -> Any:
    record = _Record(keyed, plan, len(plan), kept, None, all_skipped)
    return _replayed(record, partial(make_merger, keyed, plan), values, context)


def merge_as_remembered(keyed: KeyedSlicer, values: Sequence[Any], context: MergeContext) -> Any:
    record, is_plain = memory_of(keyed.slicer).record if keyed.cuts else None, merge_style(keyed.slicer) == PLAIN
    as_given = _Record(keyed, None, len(values), range(len(values)))
    if record is None or (is_plain and not can_plan(keyed.slicer)):
        return _replayed(as_given, partial(make_merger, keyed, None), values, context)
    if is_plain:
        return _replayed(as_given, partial(_collecting, keyed, record), values, context)
    return _replayed(record, record.merger, values, context)


def cutting_from(slicer: Any, batch: Data, options: ReadOptions) -> contextlib.AbstractContextManager[None]:
    """Have the plans of cuts by hand read this batch, and draw from the seed of these options."""
    return memory_of(slicer).holding(batch=batch, options=options)
