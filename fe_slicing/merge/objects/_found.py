"""The objects that the pieces found, as one table."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from fe_slicing.errors import SlicingError
from fe_slicing.geometry._piece import Piece
from fe_slicing.merge.objects._records import Columns

FLOAT32_REACH = 1 << 21  # Beyond this, float32 is coarser than a quarter of a cell.


class Part(NamedTuple):
    """The objects that one piece found in one sample. `shape` is the piece's, with its padding."""

    piece: Piece
    shape: tuple[int, ...]
    sample: int
    objects: int


@dataclass(frozen=True)
class Found:
    """Every object of every piece. Arrays have a row for each object, and a column for each of `axes`.

    `width` is the number of coordinates with which a row begins.
    """

    columns: Columns
    parts: Sequence[Part]
    axes: Sequence[int]
    width: int

    def each(self, values: Sequence[Any]) -> np.ndarray:
        """Repeat each part's value for each of its objects."""
        return np.repeat(np.array(values), [part.objects for part in self.parts], 0)

    def only(self, is_kept: np.ndarray) -> "Found":
        counts = np.bincount(self.part_numbers[is_kept], minlength=len(self.parts)).tolist()
        parts = [part._replace(objects=count) for part, count in zip(self.parts, counts, strict=True) if count]
        return Found({name: column[is_kept] for name, column in self.columns.items()}, parts, self.axes, self.width)

    def columns_by_part(self) -> list[Columns]:
        edges = itertools.pairwise(itertools.accumulate((part.objects for part in self.parts), initial=0))
        return [{name: column[start:stop] for name, column in self.columns.items()} for start, stop in edges]

    @property
    def part_numbers(self) -> np.ndarray:
        return self.each(range(len(self.parts)))

    @cached_property
    def origins(self) -> np.ndarray:
        return self.each([[part.piece.origin[at] for at in self.axes] for part in self.parts])

    @cached_property
    def lengths(self) -> np.ndarray:
        return self.each([[part.shape[at] for at in self.axes] for part in self.parts])

    @property
    def samples(self) -> np.ndarray:
        return self.each([part.sample for part in self.parts])

    def bounds(self, field: str) -> tuple[np.ndarray, np.ndarray]:
        """The starts and stops of the pieces' windows or cores."""
        spans = [[getattr(part.piece, field)[at] for at in self.axes] for part in self.parts]
        starts, stops = ([[getattr(one, end) for one in own] for own in spans] for end in ("start", "stop"))
        return self.each(starts), self.each(stops)

    @cached_property
    def windows(self) -> tuple[np.ndarray, np.ndarray]:
        return self.bounds("window")

    @property
    def is_flipped(self) -> np.ndarray:
        return self.origins > self.windows[0]

    @property
    def padded(self) -> tuple[np.ndarray, np.ndarray]:
        """The starts and stops of the pieces with their padding, whether or not they are flipped."""
        starts = self.origins - self.is_flipped * (self.lengths - 1)
        return starts, starts + self.lengths

    def refuse_nan(self, what: str, values: np.ndarray) -> None:
        if len(rows := np.flatnonzero(~np.isfinite(values).reshape(len(values), -1).all(1))):
            index = self.parts[self.part_numbers[rows[0]]].piece.index
            raise SlicingError(
                f"{what} has NaN or infinity for piece {index}: {values[rows[0]]}. Drop such rows in the model."
            )


def widened(dtype: np.dtype[Any], coordinates: np.ndarray, longest: int) -> Any:
    """The model's dtype, or a wider one if that cannot hold coordinates on an axis of length `longest`."""
    if dtype.kind in "iu" and not (coordinates % 1).any():
        return dtype if np.iinfo(dtype).max >= 2 * longest and coordinates.min(initial=0) >= 0 else np.int64
    return np.float64 if dtype.itemsize > 4 or longest > FLOAT32_REACH else np.float32
