"""The plan of flips."""

from typing import Any

from fe_slicing.backend._base import Tensor
from fe_slicing.backend._places import as_tensor
from fe_slicing.backend._registry import backend_of
from fe_slicing.errors import SlicingError
from fe_slicing.geometry._piece import Piece, Window
from fe_slicing.geometry._plan import BuiltInPlan, PlanContext, check_count, cut_lengths


class FlipPlan(BuiltInPlan):
    """The whole input, under every combination of flips of `axes`."""

    cuts_any_framework = True

    def __init__(self, context: PlanContext, axes: tuple[int, ...]) -> None:
        cut_lengths(context.shapes, axes)
        for label, shape in context.shapes.items():
            if len({axis % len(shape) for axis in axes}) != len(axes):
                raise SlicingError(f"axes={axes} names an axis of key {label}, of shape {shape}, twice. Name it once.")
        self.shape = context.shape
        self.axes = axes
        check_count(1 << len(axes))

    def __len__(self) -> int:
        return 1 << len(self.axes)

    def _flipped(self, index: int) -> list[int]:
        return [axis for bit, axis in enumerate(reversed(self.axes)) if index >> bit & 1]

    def window(self, index: int) -> Window:
        return tuple(slice(0, length) for length in self.shape)

    def cut(self, array: Any, index: int) -> Tensor:
        array = as_tensor(array)
        return backend_of(array).flip(array, self._flipped(index)) if index else array

    def piece(self, index: int) -> Piece:
        index, window, origin = range(len(self))[index], self.window(index), [0] * len(self.shape)
        for axis in self._flipped(index):
            origin[axis] = self.shape[axis] - 1
        return Piece(index, tuple(sorted(axis % len(origin) for axis in self.axes)), window, tuple(origin), window)

    def weight(self, index: int) -> float:
        return 1.0
