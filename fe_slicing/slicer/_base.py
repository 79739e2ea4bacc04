"""The Slicer base class."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any

import numpy as np

from fe_slicing.backend._base import Tensor
from fe_slicing.config._arguments import Key, KeyPath, keys
from fe_slicing.config._filters import Filter, parse_ds_ids, parse_modes
from fe_slicing.config._traceable import traceable, with_state
from fe_slicing.errors import SlicingError
from fe_slicing.geometry._boxes import is_known_to_overlap
from fe_slicing.geometry._grid_reader import reader_for
from fe_slicing.geometry._plan import Plan, PlanContext, Shape
from fe_slicing.geometry._reader import Data, Reader, ReadOptions, make_plan
from fe_slicing.merge._base import MergeContext, Merger
from fe_slicing.merge._keyed import key_merger
from fe_slicing.slicer import _plain as plain
from fe_slicing.slicer._keys import KeyedSlicer, is_overridden
from fe_slicing.slicer._overrides import note_built_in, subclass_merger
from fe_slicing.slicer._surplus import Surplus
from fe_slicing.wrappers._base import ResultAxis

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
    _fe_levels: tuple["Slicer", ...] = ()
    _fe_skip: Callable[[Any], Any] | None = None
    _fe_mask: Any = None  # An array or a key, which chooses among the pieces of its levels.
    _fe_drops = False  # Whether its outputs are discarded.
    _fe_weight_key: Key | None = None  # The key that holds each piece's weight in a mean.
    _fe_reduction: str | None = None  # For an unslicer: "sum", "mean", "maximum", "minimum" or "concat".
    _fe_needs_plan = True  # Whether merging needs to know what was cut.
    _fe_count_differences: Callable[[Any, Any], int] | None = None  # For `verify`, if values cannot be subtracted.
    _fe_tiles = False  # Whether its pieces are windows or tiles in space.
    _fe_names: Sequence[
        str
    ] = ()  # The dimensions that it has windows for, until a copy of it is made for their places.
    _fe_layout: Sequence[Any] = ()  # Where it takes those to lie.

    def __init__(self, slice: Keys = None, unslice: Keys = (), mode: Filter = None, ds_id: Filter = None) -> None:
        self.slice_inputs = keys(slice, "slice")
        if slice is not None and not self.slice_inputs:
            raise SlicingError(f"slice={slice!r} names no key. Name the keys to cut, or leave it as None.")
        follows_slice = isinstance(unslice, tuple) and not unslice
        self.unslice_inputs = list(self.slice_inputs) if follows_slice else keys(unslice, "unslice")
        self.mode = parse_modes(mode)
        self.ds_id = parse_ds_ids(ds_id)
        self.minibatch_size = 0
        can_cut, can_merge = plain.cut_style(self) is not None, plain.merge_style(self) is not None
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
        return plain.cut_several(self, batches)

    def _slice_batch(self, batch: Tensor) -> list[Tensor]:
        """Cut one tensor into a list of pieces, leaving it unchanged."""
        if not plain.can_plan(self):
            raise NotImplementedError(f"{type(self).__name__} does not cut.")
        return plain.cut_one(self, batch)

    def _unslice_batch(self, slices: Sequence[Tensor], key: Key) -> Tensor:
        """Merge the results of the pieces, in order, into one tensor."""
        return plain.merge_one(self, slices, key)

    def _plan(self, context: PlanContext) -> Plan:
        """Say where the pieces lie. Keep nothing about the batch on the slicer."""
        raise NotImplementedError(f"{type(self).__name__} has no _plan.")

    def _merger(self, context: MergeContext) -> Merger:
        """Make a merger for one output."""
        raise NotImplementedError(f"{type(self).__name__} does not merge.")

    # The rest is the library's own. The prefix keeps it clear of a subclass's names.

    def _fe_plan(self, keyed: KeyedSlicer, batch: Data, options: ReadOptions) -> Plan:
        return make_plan(
            self._plan, keyed.name, {key: batch[key] for key in keyed.cuts if key in batch}, batch, options
        )

    def _fe_reader(self, keyed: KeyedSlicer, batch: Data, options: ReadOptions, plan: Plan | None) -> Reader:
        """The reader of the streaming hook, even if a subclass has overridden the plain one."""
        data = {key: batch[key] for key in keyed.cuts if key in batch}
        plan = self._fe_plan(keyed, batch, options) if plan is None else plan
        return reader_for(keyed.name, plan, data, options, keyed.is_skipped if keyed.skips else None)

    def _fe_merger(self, keyed: KeyedSlicer, context: MergeContext) -> Merger:
        """The merger of the streaming hook for one key, even if a subclass has overridden the plain one."""
        context = replace(context, fill=self._fe_resolve_fill(context.key, context.fill))
        if is_overridden(self, "_merger"):
            return subclass_merger(keyed, self._merger, context)
        note_built_in(context)
        return key_merger(self, self._merger, context, self._fe_check_paths)

    def _fe_can_cut(self) -> bool:
        return plain.cut_style(self) is not None

    def _fe_cuts_by_plan(self) -> bool:
        return plain.cut_style(self) == plain.STREAMING

    def _fe_streams(self) -> bool:
        return self._fe_cuts_by_plan() and plain.merge_style(self) == plain.STREAMING

    def _fe_fill_for(self, key: Key) -> Any:
        """The value for the cells of pieces that it skips."""
        return 0

    def _fe_resolve_fill(self, key: Key, skippers_fill: Any) -> Any:
        """The fill for one key, given the fill of the slicer that skips."""
        return skippers_fill

    def _fe_blends(self, plan: Plan) -> bool:
        """Whether, under this plan, the results of several pieces are mixed in one cell."""
        return False

    def _fe_may_blend(self, plan: Plan) -> bool:
        """Whether it might, for a slicer that does not say."""
        return type(self)._fe_blends is Slicer._fe_blends and is_known_to_overlap(plan)

    def _fe_averages(self, plan: Plan, key: Key) -> bool:
        """Whether, under this plan, a cell of this output is a mean of several results even if those are integers."""
        return False

    def _fe_finish_of(self, path: KeyPath) -> Callable[[Tensor], Tensor] | None:
        return None

    def _fe_surpluses(self, plan: Plan) -> Iterable[Surplus]:
        """The cells that this plan's pieces repeat or add, where the caller has not asked for that by name."""
        return ()

    def _fe_row_scale(self, key: Key, rank: int | None) -> Fraction:
        """The declared rows of an output for each row of a piece, on axis 0. `rank` is the piece's, if known."""
        return Fraction(1)

    def _fe_dropped_axes(self) -> Sequence[int]:
        """The input's axes that its pieces lack."""
        return ()

    def _fe_result_axes(self, plan: Plan, path: KeyPath, shape: Shape) -> dict[int, ResultAxis] | None:
        """Where it has put the cut axes in a result of this shape; or None if that lies nowhere in the input.

        The axes that it does not speak of are told by their lengths.
        """
        return {} if self._fe_needs_plan or self._fe_can_cut() else None

    def _fe_makes_grid(self, path: KeyPath) -> bool:
        """Whether the result has a cell for each piece."""
        return False

    def _fe_check_keys(self, cut: Iterable[Key], merged: Iterable[Key]) -> None:
        """Refuse any argument that is given by key and names none of these."""

    def _fe_check_paths(self, paths: Sequence[KeyPath]) -> None:
        """Refuse any argument that is given by a path into one key, and leads to none of that key's tensors."""

    def _fe_check_joinable(self, rank: int) -> None:
        """Refuse if the pieces of an input of this rank may not be joined along axis 0 for one call."""

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_fe_memory", "_fe_settled")}

    def __eq__(self, other: object) -> bool:
        if type(other) is not type(self) or not isinstance(other, Slicer):
            return NotImplemented
        ours, theirs = ({**one.__getstate__(), **dict.fromkeys(_NOT_COMPARED)} for one in (self, other))
        return _same(ours, theirs)

    def __hash__(self) -> int:
        return hash(type(self))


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
