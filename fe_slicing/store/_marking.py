"""Finding out by experiment whether an output and an input that hides its data are the same bytes."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from fe_slicing.backend._agreement import unequal
from fe_slicing.backend._functions import to_number
from fe_slicing.backend._places import Place, shape_of
from fe_slicing.sources._chunks import read_box

_MOST_CORNERS = 32


def corner_values(array: Any) -> np.ndarray:
    """The cells at an array's corners. A flipped or transposed view has the same ones."""
    ends = [sorted({0, int(length) - 1}) for length in shape_of(array)]
    corners = list(itertools.product(*ends))
    corners = corners if len(corners) <= _MOST_CORNERS else [*corners[: _MOST_CORNERS - 1], corners[-1]]
    return np.array([_cell(array, corner).reshape(()) for corner in corners])


def _cell(array: Any, cell: Sequence[int]) -> np.ndarray:
    return np.array(to_number(read_box(array, [range(at, at + 1) for at in cell])))


def shows_through(out: Any, source: Any) -> bool:
    """Whether a change to the first or the last cell of `out` shows in `source`. Both cells are put back."""
    before = corner_values(source)
    cells = {tuple(0 for _ in shape_of(out)), tuple(int(length) - 1 for length in shape_of(out))}
    originals = {cell: _cell(out, cell) for cell in cells}
    try:
        for cell, value in originals.items():
            _assign(out, cell, (value == 0).astype(value.dtype))
        marked = corner_values(source)
    finally:
        for cell, value in originals.items():
            _assign(out, cell, value)
    # A source that differs at every read, as a noisy one does, has shown nothing.
    return bool(unequal(before, marked).any() and not unequal(before, corner_values(source)).any())


def _assign(out: Any, cell: Sequence[int], value: np.ndarray) -> None:
    out[tuple(slice(at, at + 1) for at in cell)] = Place.of(out).put(value)
