"""The Slicer base class."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fe_slicing.backend._base import Tensor
from fe_slicing.backend._places import private_copy
from fe_slicing.config._arguments import Key, keys
from fe_slicing.config._filters import Filter, parse_ds_ids, parse_modes
from fe_slicing.config._traceable import traceable, with_state
from fe_slicing.errors import SlicingError
from fe_slicing.geometry._plan import Plan, PlanContext
from fe_slicing.geometry._reader import Data, ReadOptions
from fe_slicing.merge._base import MergeContext, Merger
from fe_slicing.slicer._declaration import Declaration
from fe_slicing.slicer._hooks import PLAIN, cut_style, has_hook, merge_style
from fe_slicing.slicer._keys import KeyedSlicer, with_keys
from fe_slicing.slicer._plain import PlainReader, Record, memory_of, replayed, streaming_reader

Keys = Key | Iterable[Key] | None
_NOT_COMPARED = ("minibatch_size", "_plans_drawn", "_fe_call")


@traceable()
@with_state("minibatch_size")
class Slicer:
    """Cuts some keys of a batch into pieces, and merges some keys of the results.

    A subclass implements cutting, merging or both, at either of two levels. The plain hooks,
    `_slice_batch` and `_unslice_batch`, handle all pieces at once. The streaming hooks, `_plan` and
    `_merger`, handle one piece at a time, and give the plain hooks for free.

    Args:
        slice: The keys to cut. None, for `sliced` only, means every positional array.
        unslice: The keys to merge. The default means the `slice` keys; None or `[]` means none.
        mode: The modes in which it is on, such as "eval" or "!train". None means all.
        ds_id: The datasets for which it is on, written likewise.

    Attributes:
        slice_inputs: The keys to cut, as a list.
        unslice_inputs: The keys to merge, as a list.
        minibatch_size: The number of pieces last cut.
        takes_records: Set it on a class whose outputs have a row for each object. A merger then gets a piece's whole
            value, not tensor by tensor, and a call on several pieces must return a list with one for each sample.

    Example:
        >>> class Halves(fs.Slicer):
        ...     def _slice_batch(self, batch):
        ...         return [batch[: len(batch) // 2], batch[len(batch) // 2 :]]
        ...     def _unslice_batch(self, slices, key):
        ...         return fs.concat(slices)
        >>> fs.sliced(np.cumsum, Halves())(np.ones(4, int))
        array([1, 2, 1, 2])
    """

    takes_records = False

    _fe_defines_defaults = True  # The search for overridden hooks stops at this class.
    _fe_declared = Declaration()  # A built-in sets its own. The prefix keeps clear of a subclass's names.

    def __init__(self, slice: Keys = None, unslice: Keys = (), mode: Filter = None, ds_id: Filter = None) -> None:
        self.slice_inputs = keys(slice, "slice")
        if slice is not None and not self.slice_inputs:
            raise SlicingError(f"slice={slice!r} names no key. Name the keys to cut, or leave it as None.")
        follows_slice = isinstance(unslice, tuple) and not unslice
        self.unslice_inputs = list(self.slice_inputs) if follows_slice else keys(unslice, "unslice")
        self.mode = parse_modes(mode)
        self.ds_id = parse_ds_ids(ds_id)
        self.minibatch_size = 0
        can_cut, can_merge = cut_style(self) is not None, merge_style(self) is not None
        name = type(self).__name__
        if self.slice_inputs and not can_cut:
            raise NotImplementedError(f"{name} has keys to slice, but no _slice_batch or _plan. Implement one.")
        if self.unslice_inputs and not can_merge:
            raise NotImplementedError(
                f"{name} has keys to unslice, but no _unslice_batch or _merger. Implement one, or pass unslice=None."
            )
        if not can_cut and not can_merge:
            raise TypeError("this class is abstract. Subclass it, and implement _slice_batch, _unslice_batch or both.")
        # Whether, in `sliced`, it merges the outputs that no slicer names.
        self._fe_takes_the_rest = can_merge and slice is None and (follows_slice or (unslice is None and not can_cut))

    def slice_batches(self, batches: Sequence[Any]) -> list[tuple[Any, ...]]:
        """Cut one batch for each slice key, giving one tuple for each piece."""
        if not isinstance(batches, tuple | list) or not batches:
            raise TypeError(
                f"slice_batches takes a tuple with one batch for each key, but got {type(batches).__name__}."
            )
        names = self.slice_inputs if len(self.slice_inputs) == len(batches) else range(len(batches))
        pieces = _cut_all(self, dict(zip(names, batches, strict=True)), cut_style(self, batches=False) == PLAIN)
        self.minibatch_size = len(pieces)
        return [tuple(piece[key] for key in names) for piece in pieces]

    def _slice_batch(self, batch: Tensor) -> list[Tensor]:
        """Cut one tensor into a list of pieces, leaving it unchanged."""
        if not has_hook(self, "_plan"):
            raise NotImplementedError(f"{type(self).__name__} does not cut.")
        if (key := memory_of(self).key) is None:
            key = next(iter(self.slice_inputs), 0)
        return [piece[key] for piece in _cut_all(self, {key: batch}, is_plain=False)]

    def _unslice_batch(self, slices: Sequence[Tensor], key: Key) -> Tensor:
        """Merge the results of the pieces, in order, into one tensor."""
        record, count = memory_of(self).record, len(slices)
        if record is not None and count == record.count != len(record.indices):  # Skipped pieces have results too.
            record = replace(record, indices=range(count), all_skipped=False)
        if record is None or (
            not self._fe_declared.needs_plan and (record.context is None or count != len(record.indices))
        ):
            record = Record(KeyedSlicer(self, (), (key,)), None, count, range(count))
        context = replace(record.context, key=key) if record.context else MergeContext(key=key, count=count)
        return replayed(record, record.merger, slices, context)

    def _plan(self, context: PlanContext) -> Plan:
        """Say where the pieces lie. Keep nothing about the batch on the slicer."""
        raise NotImplementedError(f"{type(self).__name__} has no _plan.")

    def _merger(self, context: MergeContext) -> Merger:
        """Make a merger for one output."""
        raise NotImplementedError(f"{type(self).__name__} does not merge.")

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_fe_memory", "_fe_settled")}

    def __eq__(self, other: object) -> bool:
        if type(other) is not type(self) or not isinstance(other, Slicer):
            return NotImplemented
        ours, theirs = ({**one.__getstate__(), **dict.fromkeys(_NOT_COMPARED)} for one in (self, other))
        return _same(ours, theirs)

    def __hash__(self) -> int:
        return hash(type(self))


def _cut_all(slicer: Slicer, data: Data, is_plain: bool) -> Sequence[Data]:
    """Cut through `_slice_batch` if `is_plain`, or else through `_plan`, and leave a record for `_unslice_batch`."""
    memory = memory_of(slicer)
    keyed = (memory.keyed or with_keys([slicer])[0]).cutting(data).among(data)
    keyed, batch = replace(keyed, cuts=tuple(data)), {**(memory.batch or {}), **data}
    options = ReadOptions(skips=False, seed=(memory.options or ReadOptions()).seed)
    if is_plain:
        plain = PlainReader(keyed, batch, options, PLAIN)
        memory.record = plain.plan.record
        return [piece for _, piece, _ in plain.pieces()]
    reader = streaming_reader(keyed, batch, options)
    pieces = [{key: private_copy(value) for key, value in piece.items()} for _, piece, _ in reader.pieces()]
    memory.record = Record(keyed, reader.plan, reader.count, range(reader.count))
    if memory.keyed is not None:
        memory.made = [piece[list(data)[-1]] for piece in pieces]
    return pieces


def _same(a: Any, b: Any) -> bool:
    if a is b:
        return True
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(_same(a[name], b[name]) for name in a)
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(_same, a, b))
    if hasattr(a, "__dataclass_fields__") and type(a) is type(b):
        return _same(vars(a), vars(b))
    if hasattr(a, "shape") or hasattr(b, "shape"):
        return np.array_equal(a, b)
    return bool(a == b or (a != a and b != b))
