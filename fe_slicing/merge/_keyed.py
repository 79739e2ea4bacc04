"""The merger of one key. If the key holds a nest, such as a dict of tensors, each tensor gets a merger of its own."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from numbers import Number
from typing import Any

from fe_slicing import nest
from fe_slicing.backend._base import Tensor
from fe_slicing.backend._places import Place, refuse_mask
from fe_slicing.backend._registry import find
from fe_slicing.config._arguments import KeyPath
from fe_slicing.errors import SlicingError, blame
from fe_slicing.merge._base import BlockNeeds, MergeContext, Merger

Finish = Callable[[KeyPath, Tensor, Place], Tensor]  # Takes a path, its result, and where the model's values were.


class Discard(Merger):
    borrows = True

    def add(self, index: int, value: Tensor) -> None:
        """Nothing is kept."""

    all_skipped = add  # type: ignore[assignment]

    def result(self) -> None:
        return None


_OF_NONE = Discard()  # The merger of a leaf that is None in every piece.


class _OneLeaf(nest.Structure):
    """Treats any value as a single leaf, so that a record reaches its merger whole."""

    def leaves(self, value: Any, root: str = "") -> list[Any]:
        return [value]


def block_needs(merger: Merger, width: int) -> BlockNeeds:
    return merger._fe_needs(width)


def leaf_merger(merger: Merger) -> Merger:
    """The merger that a slicer's `_merger` made for a key's first tensor. If no piece has come yet, it makes one."""
    if not isinstance(merger, KeyMerger):
        return merger
    return merger._mergers[0] if merger._mergers else merger._make(())


def leaf_mergers(merger: Merger) -> dict[KeyPath, Merger]:
    """The merger of each tensor of a key, by the path to that tensor within the key."""
    return dict(zip(merger._steps, merger._mergers, strict=True)) if isinstance(merger, KeyMerger) else {}


class KeyMerger(Merger):
    """Keeps one merger for each leaf, and names the slicer and the key in their errors.

    `hook` makes a leaf's merger. `check_paths` gets the paths of all leaves, once. `finish` gets each leaf's result.
    """

    borrows = True

    def __init__(
        self,
        slicer: Any,
        hook: Callable[[MergeContext], Merger],
        context: MergeContext,
        check_paths: Callable[[Sequence[KeyPath]], None],
        finish: Finish | None = None,
    ) -> None:
        self._check_paths, self._finish = check_paths, finish
        self._slicer, self._hook, self._context = slicer, hook, context
        self._structure: Any = None
        self._mergers: list[Merger] = []
        # Set when the output is a single tensor that needs no copy, so that later ones skip the walk through nests.
        self._bare_type: type | None = None

    def _start(self, value: Any) -> None:
        self._structure = _OneLeaf(None) if self._slicer.takes_records else nest.Structure(value)
        self._steps, leaves = self._structure.steps(), self._structure.leaves(value)
        if not self._context.path:  # A path means that this is one tensor of a key that is already checked.
            self._check_paths([(self._context.key, *steps) for steps in self._steps])
        self._mergers = [_OF_NONE if leaf is None else self._make(self._steps[n]) for n, leaf in enumerate(leaves)]
        self._places = list(map(Place.of, leaves)) if self._finish else []
        if find(value) is not None and self._mergers[0].borrows:
            self._bare_type = type(value)

    def _make(self, steps: KeyPath) -> Merger:
        context = replace(self._context, path=(*self._context.path, *steps)) if steps else self._context
        if not isinstance(merger := self._hook(context), Merger):
            raise TypeError(f"_merger must return a Merger, but returned {type(merger).__name__}.")
        return merger

    def add(self, index: int, value: Any) -> None:
        if type(value) is not self._bare_type:
            return self._pass_to_leaves("add", index, value)
        try:
            return self._mergers[0].add(index, value)
        except (SlicingError, TypeError) as error:
            self._blame(error, 0)
            raise

    def add_group(self, indices: Sequence[int], values: Any, rows: int | None) -> None:
        self._pass_to_leaves("add_group", indices, values, rows)

    def all_skipped(self, index: int, sample: Any) -> None:
        self._pass_to_leaves("all_skipped", index, sample)

    def _pass_to_leaves(self, method: str, index: Any, value: Any, *more: Any) -> None:
        position = None
        try:
            if self._structure is None:
                self._start(value)
            for position, leaf in enumerate(self._structure.leaves(value)):
                merger = self._mergers[position]
                if (leaf is None) != (merger is _OF_NONE):
                    expected, came = ("a value", "None") if leaf is None else ("None", "a value")
                    raise SlicingError(
                        f"expected {expected}, like the first piece, but got {came}. Return one or the other; for no "
                        "objects, return an empty array."
                    )
                if leaf is not None:
                    refuse_mask(leaf)
                    getattr(merger, method)(index, leaf if merger.borrows else self._owned(leaf), *more)
        except (SlicingError, TypeError) as error:
            self._blame(error, position)
            raise

    def _owned(self, leaf: Any) -> Any:
        """A copy of a tensor, or of each array in a record, for a merger that does not borrow."""
        if not self._slicer.takes_records:
            return self._copied(leaf)
        nest.map_leaves(refuse_mask, leaf)
        return nest.map_leaves(lambda part: part if isinstance(part, Number) else self._copied(part), leaf)

    def _copied(self, leaf: Any) -> Any:
        """The copy is in the framework of the slicer's input, unless converting it would cut off gradients."""
        backend, context = find(leaf), self._context
        if backend is None:
            return Place().put(leaf, private=True)
        if backend.is_live(leaf, context.gradients) or context._home is None:
            return backend.copy(leaf)
        return context._home.put(backend.detached(leaf), private=True)

    def result(self) -> Any:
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
        return self._structure.build(results)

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
