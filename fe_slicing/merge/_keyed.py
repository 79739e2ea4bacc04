"""The merger of one key, whose values may be nests."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from numbers import Number
from typing import Any, NamedTuple

from fe_slicing import nest
from fe_slicing.backend._base import Tensor
from fe_slicing.backend._places import Place, refuse_mask
from fe_slicing.backend._registry import find
from fe_slicing.config._arguments import KeyPath
from fe_slicing.errors import SlicingError, blame
from fe_slicing.merge._base import MergeContext, Merger

Hook = Callable[[MergeContext], Merger]
CheckPaths = Callable[[Sequence[KeyPath]], None]
Finish = Callable[[KeyPath, Tensor, Place], Tensor]  # Takes a path, its result, and where the model's values were.
_ONE_OR_THE_OTHER = "Return one or the other; for no objects, return an empty array."


class _Nothing(Merger):
    borrows = True

    def add(self, index: int, value: Tensor) -> None:
        if value is not None:
            raise SlicingError(f"expected None, like the first piece, but got a value. {_ONE_OR_THE_OTHER}")

    def add_group(self, indices: Sequence[int], values: Tensor, rows: int | None) -> None:
        self.add(0, values)

    def all_skipped(self, index: int, sample: Tensor) -> None:
        self.add(index, sample)

    def result(self) -> None:
        return None


class BlockNeeds(NamedTuple):
    """What a merger needs to fill one block of `store`. The fields are explained in `Merger`."""

    overlaps: bool
    sweeps: bool
    copies: int
    fixed_bytes: Callable[[int], int]
    renumbers: bool


def block_needs(merger: Merger) -> BlockNeeds | None:
    """None for a merger that cannot fill a block."""
    own = leaf_merger(merger)
    if not own.fills_block:
        return None
    if own.renumbers:  # It holds ids and pieces, but no scores.
        return BlockNeeds(own._fe_overlaps, True, 0, own._fe_fixed_bytes, True)
    return BlockNeeds(own._fe_overlaps, own._fe_sweeps, own._fe_copies(), own._fe_fixed_bytes, False)


def leaf_merger(merger: Merger) -> Merger:
    """What a slicer's `_merger` made for a key's first tensor, or would make."""
    if not isinstance(merger, KeyMerger):
        return merger
    return merger._mergers[0] if merger._mergers else merger._make()


def key_merger(
    slicer: Any, hook: Hook, context: MergeContext, check_paths: CheckPaths, finish: Finish | None = None
) -> Merger:
    """`check_paths` is shown where the key's tensors lie. `finish` gets each one's result."""
    return (_WholeKeyMerger if slicer.takes_records else KeyMerger)(slicer, hook, context, check_paths, finish)


class KeyMerger(Merger):
    """Keeps one merger for each leaf, and names the slicer and the key in their errors."""

    borrows = True

    def __init__(
        self, slicer: object, hook: Hook, context: MergeContext, check_paths: CheckPaths, finish: Finish | None
    ) -> None:
        self._check_paths, self._finish = check_paths, finish
        self._slicer, self._hook, self._context = slicer, hook, context
        self._structure: nest.Structure | None = None
        self._mergers: list[Merger] = []
        self._bare_type: type | None = None  # That of a lone tensor that is lent. Others like it need no look.

    def _make(self, position: int = 0) -> Merger:
        context = self._context
        if self._structure is not None and not self._structure.is_leaf:
            context = replace(context, path=(*context.path, *self._steps[position]))
        if not isinstance(merger := self._hook(context), Merger):
            raise TypeError(f"_merger must return a Merger, but returned {type(merger).__name__}.")
        return merger

    def add(self, index: int, value: Any) -> None:
        if type(value) is not self._bare_type:
            return self._hand_on("add", index, value)
        try:
            return self._mergers[0].add(index, value)
        except (SlicingError, TypeError) as error:
            self._blame(error, 0)
            raise

    def add_group(self, indices: Sequence[int], values: Any, rows: int | None) -> None:
        self._hand_on("add_group", indices, values, rows)

    def all_skipped(self, index: int, sample: Any) -> None:
        self._hand_on("all_skipped", index, sample)

    def _structure_of(self, value: Any) -> nest.Structure:
        return nest.Structure(value)

    def _hand_on(self, method: str, index: Any, value: Any, *more: Any) -> None:
        position = None
        try:
            if self._structure is None:
                self._structure = self._structure_of(value)
                self._steps, leaves = self._structure.steps(), self._structure.leaves(value)
                if not self._context.path:  # Else a plain hook has handed on one tensor, and its key has been checked.
                    self._check_paths([(self._context.key, *steps) for steps in self._steps])
                self._mergers = [_Nothing() if leaf is None else self._make(n) for n, leaf in enumerate(leaves)]
                self._places = list(map(Place.of, leaves)) if self._finish else []
                if find(value) is not None and self._mergers[0].borrows:
                    self._bare_type = type(value)
            for position, leaf in enumerate(self._structure.leaves(value)):
                merger = self._mergers[position]
                if leaf is None and not isinstance(merger, _Nothing):
                    raise SlicingError(f"expected a value, like the first piece, but got None. {_ONE_OR_THE_OTHER}")
                refuse_mask(leaf)
                getattr(merger, method)(index, leaf if merger.borrows else self._given(leaf), *more)
        except (SlicingError, TypeError) as error:
            self._blame(error, position)
            raise

    def _given(self, leaf: Any) -> Any:
        """A plugin gets a copy, in the framework that its slicer cut, unless that would cut off gradients."""
        backend, context = find(leaf), self._context
        if backend is None:
            return Place().put(leaf, private=True)
        if backend.is_live(leaf, context.gradients) or context._home is None:
            return backend.copy(leaf)
        return context._home.put(backend.detached(leaf), private=True)

    def result(self) -> Any:
        structure: Any = self._structure
        results = []
        try:
            for position, merger in enumerate(self._mergers):
                result = _result_without_pieces(merger) if "_fe_got_nothing" in vars(merger) else merger.result()
                if self._finish is not None:
                    result = self._finish((*self._context.path, *self._steps[position]), result, self._places[position])
                results.append(result)
        except (SlicingError, TypeError) as error:
            self._blame(error, len(results))
            raise
        return structure.build(results)

    def _blame(self, error: Exception, position: int | None) -> None:
        path = self._structure.paths()[position] if self._structure and position is not None else ""
        blame(error, f"{type(self._slicer).__name__}, key {self._context.key!r}{path}")


def _result_without_pieces(merger: Merger) -> Any:
    refusal = SlicingError(
        "every piece was skipped, and its merger has no result without one. Say what the result should be in "
        "Merger.all_skipped, or have _unslice_batch take an empty list."
    )
    try:
        result = merger.result()
    except Exception as error:
        raise refusal from error
    if result is None:
        raise refusal
    return result


class _Whole(nest.Structure):
    """Any value, as one leaf."""

    def leaves(self, value: Any, root: str = "") -> list[Any]:
        return [value]


class _WholeKeyMerger(KeyMerger):
    """For a slicer that takes records: one merger, which gets the key's value as it is."""

    def _structure_of(self, value: Any) -> nest.Structure:
        return _Whole(None)

    def _given(self, leaf: Any) -> Any:
        nest.map_leaves(refuse_mask, leaf)
        copied = super()._given
        return nest.map_leaves(lambda part: part if isinstance(part, Number) else copied(part), leaf)
