"""Windows at random places."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fe_slicing.backend import _dtypes as dtypes
from fe_slicing.backend._base import Tensor
from fe_slicing.backend._places import dtype_of, is_array, shape_of
from fe_slicing.geometry._grid import key_being_cut
from fe_slicing.geometry._padding import Padding, read_box
from fe_slicing.geometry._piece import Piece, Window
from fe_slicing.geometry._plan import BuiltInPlan, Shape


def random_starts(
    rng: np.random.Generator, lengths: Shape, sizes: Shape, count: int, classes: Sequence[np.ndarray], share: float
) -> np.ndarray:
    """The starts of `count` random windows, one row each.

    A fraction `share` of the windows each contain a random cell of a class, and are divided evenly among the `classes`.
    A class is given as the flat indices of its cells. Empty classes are ignored.
    """
    lows, highs = np.zeros((count, len(sizes)), np.int64), np.tile(np.subtract(lengths, sizes).clip(0), (count, 1))
    if classes := [cells for cells in classes if len(cells)]:
        # Round at random, so that the fractions hold on average over batches, even with one window per batch.
        chosen = rng.permutation(count)[: math.floor(round(count * share, 9) + rng.random())]
        order = rng.permutation(len(classes)) if len(classes) > 1 else [0]
        for turn, number in enumerate(order):
            own = chosen[turn :: len(classes)]
            held = np.stack(np.unravel_index(rng.choice(classes[number], len(own)), lengths), 1)
            lows[own], highs[own] = (held - sizes + 1).clip(0), np.minimum(held, highs[own])
    return rng.integers(lows, highs, endpoint=True)


class PatchPlan(BuiltInPlan):
    """Windows of one size, padded where an axis is shorter. A negative axis counts from each array's end.

    `pad_vals` gives the padding value by key. A key with no entry is padded with zeros.
    """

    cuts_any_framework = True

    def __init__(self, shape: Shape, sizes: Mapping[int, int], starts: np.ndarray, pad_vals: Mapping[Any, int]) -> None:
        self.shape, self._sizes, self._starts, self._pad_vals = shape, sizes, starts.tolist(), pad_vals

    def __len__(self) -> int:
        return len(self._starts)

    def _extents(self, index: int, rank: int) -> dict[int, tuple[int, int]]:
        pairs = zip(self._sizes.items(), self._starts[index], strict=True)
        return {at % rank: (start, start + size) for (at, size), start in pairs}

    def window(self, index: int) -> Window:
        window = [slice(0, length) for length in self.shape]
        for at, (start, stop) in self._extents(index, len(window)).items():
            window[at] = slice(start, min(stop, self.shape[at]))
        return tuple(window)

    def cut(self, array: Any, index: int) -> Tensor:
        if not is_array(array):
            raise TypeError(f"windows are cut from dense arrays, but got {type(array).__name__}. Convert it to one.")
        extents = self._extents(index, len(shape := shape_of(array)))
        is_padded = any(stop > shape[at] for at, (_, stop) in extents.items())
        value = self._pad_vals.get(key_being_cut.get(), 0) if is_padded else 0
        value = value and dtypes.representable(value, dtype_of(array), "ignore_index")
        return read_box(array, shape, extents, Padding(dict.fromkeys(extents, "constant"), value))

    def piece(self, index: int) -> Piece:
        index, window = range(len(self))[index], self.window(index)
        axes = tuple(self._extents(index, len(window)))
        return Piece(index, axes, window, tuple(part.start for part in window), window)

    def weight(self, index: int) -> float:
        return 1.0

    def padded_shape(self, index: int) -> Shape:
        sizes = {at % len(self.shape): size for at, size in self._sizes.items()}
        return tuple(sizes.get(at, length) for at, length in enumerate(self.shape))

    def summary(self) -> str:
        return f"{super().summary()} of shape {self.padded_shape(0)} at random in {self.shape}"
