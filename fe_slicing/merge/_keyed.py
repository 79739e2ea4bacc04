"""The merger of one key, whose values may be nests."""

from collections.abc import Callable, Sequence
from typing import Any

from fe_slicing import nest
from fe_slicing.backend._base import Tensor
from fe_slicing.backend._places import Place, refuse_mask
from fe_slicing.backend._registry import find
from fe_slicing.errors import SlicingError, blame
from fe_slicing.merge._base import MergeContext, Merger


class _Nothing(Merger):
    _borrows = True

    def add(self, index: int, value: Tensor) -> None:
        if value is not None:
            raise SlicingError("expected None, like the first piece, but got a value. Return one or the other.")

    def _add_group(self, indices: Sequence[int], values: Tensor, rows: int | None) -> None:
        self.add(0, values)

    _learn = add

    def result(self) -> None:
        return None


class KeyMerger(Merger):
    """Keeps one merger for each leaf, and names the slicer and the key in their errors."""

    _borrows = True

    def __init__(self, owner: str, make: Callable[[], Merger], context: MergeContext) -> None:
        self._owner, self._make, self._context = owner, make, context
        self._structure: nest.Structure | None = None
        self._mergers: list[Merger] = []

    def add(self, index: int, value: Any) -> None:
        self._hand_on("add", index, value)

    def _add_group(self, indices: Sequence[int], values: Any, rows: int | None) -> None:
        self._hand_on("_add_group", indices, values, rows)

    def _learn(self, index: int, value: Any) -> None:
        self._hand_on("_learn", index, value)

    def _hand_on(self, method: str, index: Any, value: Any, *more: Any) -> None:
        position = None
        try:
            if self._structure is None:
                self._structure = nest.Structure(value)
                self._mergers = [_Nothing() if leaf is None else self._make() for leaf in nest.leaves(value)]
            for position, leaf in enumerate(self._structure.leaves(value)):
                merger = self._mergers[position]
                if leaf is None and not isinstance(merger, _Nothing):
                    raise SlicingError("expected a value, like the first piece, but got None. Return one or the other.")
                refuse_mask(leaf)
                getattr(merger, method)(index, leaf if merger._borrows else self._given(leaf), *more)
        except (SlicingError, TypeError) as error:
            self._blame(error, position)
            raise

    def _given(self, leaf: Any) -> Any:
        """A plugin gets a copy, in the framework that its slicer cut, unless that would cut off gradients."""
        backend, context = find(leaf), self._context
        if backend is None:
            return Place().put(leaf, private=True)
        if backend.is_live(leaf, context._gradients) or context._home is None:
            return backend.copy(leaf)
        return context._home.put(backend.detached(leaf), private=True)

    def result(self) -> Any:
        structure: Any = self._structure
        results = []
        try:
            for merger in self._mergers:
                results.append(merger.result())
        except (SlicingError, TypeError) as error:
            self._blame(error, len(results))
            raise
        return structure.build(results)

    def _blame(self, error: Exception, position: int | None) -> None:
        path = self._structure.paths()[position] if self._structure and position is not None else ""
        blame(error, f"{self._owner}, key {self._context.key!r}{path}")
