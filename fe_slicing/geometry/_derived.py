"""Plans that take their windows from another plan."""

import math
from collections.abc import Sequence
from dataclasses import replace

from fe_slicing.errors import SlicingError
from fe_slicing.geometry._grid import grid_of
from fe_slicing.geometry._piece import Piece, Window
from fe_slicing.geometry._plan import BuiltInPlan, Plan, Shape, geometry_of, input_shape, levels_of


class SubsetPlan(BuiltInPlan):
    """Some pieces of a plan in another order, numbered from 0."""

    def __init__(self, plan: Plan, indices: Sequence[int]) -> None:
        self._whole, self._indices, self.shape = plan, indices, input_shape(plan)

    def __len__(self) -> int:
        return len(self._indices)

    def window(self, index: int) -> Window:
        return self._whole.window(self._indices[index])

    def piece(self, index: int) -> Piece:
        return replace(self._whole.piece(self._indices[index]), index=index)

    def padded_shape(self, index: int) -> Shape:
        return geometry_of(self._whole).padded_shape(self._indices[index])


class UnplacedPlan(BuiltInPlan):
    """The plan of pieces that were cut by the plain hook, `_slice_batch`, which does not say where they lie.

    Args:
        name: The name of the slicer that cut them.
        shape: The input's shape.
        like: A plan with the same number and shapes of pieces, whose positions are used for these pieces; or None.
        is_reordered: Whether the pieces are known to come in another order than the pieces of `like`.
        sizes: How many cells each piece has.
    """

    def __init__(self, name: str, shape: Shape, like: Plan | None, is_reordered: bool, sizes: Sequence[float]) -> None:
        self._name, self._like, self._is_reordered = name, like, is_reordered
        # Pieces that partition the input are weighted by size. Others, such as rescaled copies, get equal weights.
        is_partition = len(set(sizes)) > 1 and None not in shape and sum(sizes) == math.prod(shape)
        self._weights = sizes if is_partition else [1.0] * len(sizes)
        # Use the weights of `like` only if its pieces come in the same order and it is not nested.
        self._weighs_like = like if like is not None and not is_reordered and len(levels_of(like)) == 1 else None
        self.shape, self.grid = shape, grid_of(like)

    def __len__(self) -> int:
        return len(self._weights)

    def _no_places(self) -> SlicingError:
        return SlicingError(
            f"{self._name} cuts through the plain hook, which does not say where pieces lie. Give it a _plan."
        )

    def window(self, index: int) -> Window:
        if self._like is None:
            raise self._no_places()
        return self._like.window(index)

    def piece(self, index: int) -> Piece:
        return self.placed_as().piece(index)

    def padded_shape(self, index: int) -> Shape:
        return geometry_of(self.placed_as()).padded_shape(index)

    def placed_as(self) -> Plan:
        if self._like is None or self._is_reordered or geometry_of(self._like).shape != self.shape:
            raise self._no_places()
        return self._like

    def weight(self, index: int) -> float:
        return self._weights[index] if self._weighs_like is None else self._weighs_like.weight(index)

    @property
    def whole_weight(self) -> float:
        return sum(self._weights) if self._weighs_like is None else geometry_of(self._weighs_like).whole_weight

    def summary(self) -> str:
        return f"{super().summary()} by {self._name}" if self._like is None else geometry_of(self._like).summary()
