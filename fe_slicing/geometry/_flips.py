"""The plan of flips."""

from typing import Any

from fe_slicing.backend._base import Tensor
from fe_slicing.backend._places import as_tensor
from fe_slicing.backend._registry import backend_of
from fe_slicing.errors import SlicingError
from fe_slicing.geometry._piece import Piece, Window
from fe_slicing.geometry._plan import BuiltInPlan, PlanContext, Shape, check_count, cut_lengths


class FlipPlan(BuiltInPlan):
    """The whole input, under every combination of flips of `axes`.

    With `turns`, the same pieces then come again with the last two of those axes swapped, which gives the quarter
    turns. A Piece has no field for swapped axes, so the method `swapped` reports them.
    """

    cuts_any_framework = True

    def __init__(self, context: PlanContext, axes: tuple[int, ...], turns: bool = False) -> None:
        cut_lengths(context.shapes, axes)
        for label, shape in context.shapes.items():
            if len({axis % len(shape) for axis in axes}) != len(axes):
                raise SlicingError(f"axes={axes} names an axis of key {label}, of shape {shape}, twice. Name it once.")
        self.shape = context.shape
        self.axes, self.turns = axes, turns
        check_count(1 << len(axes) + turns)

    def __len__(self) -> int:
        return 1 << len(self.axes) + self.turns

    def swapped(self, index: int) -> tuple[int, ...]:
        """The two axes that have changed places in a piece, or none."""
        return self.axes[-2:] if range(len(self))[index] >> len(self.axes) else ()

    def padded_shape(self, index: int) -> Shape:
        shape, pair = list(self.shape), self.swapped(index)
        for axis, other in zip(pair, reversed(pair), strict=True):
            shape[axis] = self.shape[other]
        return tuple(shape)

    def _flipped(self, index: int) -> list[int]:
        return [axis for bit, axis in enumerate(reversed(self.axes)) if index >> bit & 1]

    def window(self, index: int) -> Window:
        return tuple(slice(0, length) for length in self.shape)

    def cut(self, array: Any, index: int) -> Tensor:
        array = as_tensor(array)
        backend = backend_of(array)
        array = backend.flip(array, axes) if (axes := self._flipped(index)) else array
        return backend.swap_axes(array, *pair) if (pair := self.swapped(index)) else array

    def piece(self, index: int) -> Piece:
        index, window, origin = range(len(self))[index], self.window(index), [0] * len(self.shape)
        for axis in self._flipped(index):
            origin[axis] = self.shape[axis] - 1
        return Piece(index, tuple(sorted(axis % len(origin) for axis in self.axes)), window, tuple(origin), window)

    def weight(self, index: int) -> float:
        return 1.0
