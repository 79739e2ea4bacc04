"""Plans that take their windows from another plan."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from fe_slicing.errors import SlicingError
from fe_slicing.geometry._piece import Piece, Window
from fe_slicing.geometry._plan import Plan, Shape


class SubsetPlan(Plan):
    """Some pieces of a plan in another order, numbered from 0."""

    def __init__(self, plan: Plan, indices: Sequence[int]) -> None:
        self._whole, self._indices, self._fe_shape = plan, indices, plan._fe_shape

    def __len__(self) -> int:
        return len(self._indices)

    def window(self, index: int) -> Window:
        return self._whole.window(self._indices[index])

    def piece(self, index: int) -> Piece:
        return replace(self._whole.piece(self._indices[index]), index=index)

    def _fe_padded_shape(self, index: int) -> Shape:
        return self._whole._fe_padded_shape(self._indices[index])


class UnplacedPlan(Plan):
    """Pieces that were cut with no word of where they lie.

    Args:
        name: That of the slicer that cut them.
        shape: The input's.
        like: A plan with the same number and shapes of pieces, from which they take their places.
        is_reordered: Whether they are known to come in another order than those of `like`.
        sizes: How many cells each has.
    """

    def __init__(self, name: str, shape: Shape, like: Plan | None, is_reordered: bool, sizes: Sequence[float]) -> None:
        self._name, self._count, self._like, self._is_reordered = name, len(sizes), like, is_reordered
        # Pieces that make up the input weigh as their sizes. Others, such as rescaled copies of it, weigh the same.
        is_partition = len(set(sizes)) > 1 and None not in shape and sum(sizes) == math.prod(shape)
        self._weights = sizes if is_partition else [1.0] * len(sizes)
        self._fe_shape, self._fe_grid = shape, None if like is None else like._fe_grid

    def __len__(self) -> int:
        return self._count

    def _no_places(self) -> SlicingError:
        return SlicingError(
            f"{self._name} cuts through the plain hook, which does not say where pieces lie. Give it a _plan."
        )

    def window(self, index: int) -> Window:
        if self._like is None:
            raise self._no_places()
        return self._like.window(index)

    def piece(self, index: int) -> Piece:
        return self._fe_placed_as().piece(index)

    def _fe_padded_shape(self, index: int) -> Shape:
        return self._fe_placed_as()._fe_padded_shape(index)

    def _fe_placed_as(self) -> Plan:
        if self._like is None or self._is_reordered or self._like._fe_shape != self._fe_shape:
            raise self._no_places()
        return self._like

    @cached_property
    def _weighs_like(self) -> Plan | None:
        """The plan whose weights hold, if each piece is known to be one slicer's piece of that index."""
        is_known = self._like is not None and not self._is_reordered and len(self._like._fe_levels(0)) == 1
        return self._like if is_known else None

    def weight(self, index: int) -> float:
        return self._weights[index] if self._weighs_like is None else self._weighs_like.weight(index)

    @property
    def _fe_whole_weight(self) -> float:
        return sum(self._weights) if self._weighs_like is None else self._weighs_like._fe_whole_weight

    def _fe_summary(self) -> str:
        return f"{super()._fe_summary()} by {self._name}" if self._like is None else self._like._fe_summary()
