"""The lazy arrays that we give out. They take any NumPy index, and give NumPy."""

import math
import uuid
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fe_slicing.sources._described import Described


class LazyArray(Described):
    """A subclass implements `_read`, which puts some cells into an array."""

    _title = "Lazy result"

    def __init__(self, shape: Sequence[int], dtype: Any, chunks: Sequence[int]) -> None:
        self.shape, self.dtype, self.ndim, self.chunks = tuple(shape), np.dtype(dtype), len(shape), tuple(chunks)
        self.size, self._token = math.prod(shape), uuid.uuid4().hex
        self.nbytes = self.size * self.dtype.itemsize

    def _read(self, cells: list[range], into: np.ndarray) -> None:
        raise NotImplementedError

    def __getitem__(self, index: Any) -> Any:
        cells, rest = _bounded(index, self.shape)
        values = np.empty(list(map(len, cells)), self.dtype)
        if values.size:
            self._read(cells, values)
        return values[rest]

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        if copy is False:
            raise ValueError("A lazy result has no values until they are computed, so it cannot be viewed as an array.")
        return np.asarray(self[...], dtype)

    def __eq__(self, other: object) -> Any:
        if isinstance(other, int | float | np.number):  # Python's default would answer False.
            raise TypeError("A lazy result has no operators. Index it first, or pass it to dask.array.from_array.")
        return NotImplemented

    __hash__ = object.__hash__

    def __len__(self) -> int:
        return self.shape[0]

    def __dask_tokenize__(self) -> str:
        return self._token

    def __repr__(self) -> str:
        return f"<{self._title}: {self.dtype} of shape {self.shape}, in chunks of {self.chunks}>"


class StoredView(LazyArray):
    """A stored result whose file lays out the axes differently. `read` reads a box, and `source` is the file."""

    _title = "Stored result"

    def __init__(
        self, shape: Sequence[int], dtype: Any, chunks: Sequence[int], read: Callable[..., np.ndarray], source: Any
    ) -> None:
        super().__init__(shape, dtype, chunks)
        self._read_box, self._source = read, source

    def _read(self, cells: list[range], into: np.ndarray) -> None:
        into[...] = self._read_box(tuple(slice(own.start, own.stop, own.step) for own in cells))


def _bounded(index: Any, shape: tuple[int, ...]) -> tuple[list[range], tuple[Any, ...]]:
    """Split any NumPy index into an ascending range to compute on each axis, and an index into those cells."""
    parts: list[Any] = []
    for given in index if isinstance(index, tuple) else (index,):
        part: Any = given if given is None or given is ... or isinstance(given, slice) else np.asarray(given)
        is_mask = isinstance(part, np.ndarray) and part.dtype == bool and part.ndim
        parts += np.nonzero(part) if is_mask else [part]
    np.broadcast_to(False, shape)[index]  # Let NumPy raise its usual error for an invalid index.
    cells, rest, axis = list(map(range, shape)), [], 0
    takes_axis = [part is not None and part is not ... and getattr(part, "dtype", None) != np.bool_ for part in parts]
    for part, is_axis in zip(parts, takes_axis, strict=True):
        if isinstance(part, slice):
            direction = 1 if (chosen := cells[axis][part]).step > 0 else -1
            cells[axis], part = chosen[::direction], slice(None, None, direction)
        elif is_axis:
            places = part.astype(np.intp) % max(1, shape[axis])
            step = max(1, np.gcd.reduce(np.diff(places.ravel())))
            cells[axis] = range(places.min(), places.max() + 1, step) if places.size else range(0)
            part = (places - cells[axis].start) // step
        rest.append(part)
        axis += len(shape) - sum(takes_axis) if part is ... else is_axis
    return cells, tuple(rest)
