"""Reading a box that may hang over an array's edges, as if the whole array had been padded."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from fe_slicing.backend._base import Shape, Tensor
from fe_slicing.backend._places import is_lazy, read, shape_of
from fe_slicing.backend._registry import backend_of

Extents = Mapping[int, tuple[int, int]]


@dataclass(frozen=True)
class Padding:
    """The mode of each cut axis, and the value for "constant"."""

    modes: Mapping[int, str]
    value: Any = 0


def read_box(array: Any, shape: Shape, extents: Extents, padding: Padding) -> Tensor:
    """The cells within `extents`, padded where they lie outside the array. Without padding the result may be a view."""
    index = [slice(None)] * len(shape)
    sources: dict[int, np.ndarray] = {}
    for axis, (start, stop) in extents.items():
        if start < 0 or stop > shape[axis]:
            if padding.modes.get(axis) == "wrap":
                return _wrapped(array, shape, extents, padding, axis)
            cells = _sources(np.arange(start, stop), shape[axis], padding.modes[axis])
            start, stop = int(cells.min()), int(cells.max()) + 1
            sources[axis] = cells - start
        index[axis] = slice(start, stop)
    box = read(array, tuple(index))
    for axis, cells in sources.items():
        box = backend_of(box).take(box, cells, axis)
        if padding.modes[axis] == "constant":
            box = _blanked(box, axis, np.arange(*extents[axis]), shape[axis], padding.value)
    return box


def _wrapped(array: Any, shape: Shape, extents: Extents, padding: Padding, axis: int) -> Tensor:
    """Read a box that wraps around in parts, so that the cells between the two ends are not read."""
    (start, stop), length = extents[axis], shape[axis]
    edges = [start, *range(start - start % length + length, stop, length), stop]
    spans = ((low % length, low % length + high - low) for low, high in itertools.pairwise(edges))
    parts = [read_box(array, shape, {**extents, axis: span}, padding) for span in spans]
    return backend_of(parts[0]).concat(parts, axis)


def _sources(cells: np.ndarray, length: int, mode: str) -> np.ndarray:
    """For each cell of a padded axis, the real cell that it is copied from."""
    if mode != "mirror" or length == 1:
        return cells.clip(0, length - 1)
    folded = cells % (2 * length - 2)
    return np.minimum(folded, 2 * length - 2 - folded)


def _blanked(box: Tensor, axis: int, cells: np.ndarray, length: int, value: Any) -> Tensor:
    backend = backend_of(box)
    device = backend.device(box)
    is_real = ((cells >= 0) & (cells < length)).reshape([-1] + [1] * (len(shape_of(box)) - axis - 1))
    return backend.where(backend.from_numpy(is_real, device), box, backend.full((), value, backend.dtype(box), device))


class LazyBox:
    """A piece that is not read until it is indexed, so that an inner slicer reads only what it cuts."""

    def __init__(self, array: Any, extents: Extents, dropped: tuple[int, ...], padding: Padding) -> None:
        self._array, self._padding, self._whole = array, padding, shape_of(array)
        self._extents = {axis: extents.get(axis, (0, length)) for axis, length in enumerate(self._whole)}
        self._kept = [axis for axis in self._extents if axis not in dropped]
        self.shape = tuple(self._extents[axis][1] - self._extents[axis][0] for axis in self._kept)
        self.dtype = array.dtype

    def __getitem__(self, index: Any) -> Tensor:
        parts = [part for part in (index if isinstance(index, tuple) else (index,)) if part is not ...]
        if not all(isinstance(part, int) or (isinstance(part, slice) and part.step is None) for part in parts):
            return self[()][index]
        extents, after = dict(self._extents), dict.fromkeys(self._extents, 0)
        after.update(dict.fromkeys(self._kept, slice(None)))  # type: ignore[arg-type]
        for axis, part in zip(self._kept, parts, strict=False):
            chosen = range(*extents[axis])[part]
            if isinstance(chosen, int):
                chosen, after[axis] = range(chosen, chosen + 1), 0
            extents[axis] = chosen.start, chosen.stop
        return read_box(self._array, self._whole, extents, self._padding)[(*after.values(), ...)]

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self[()], dtype)

    @property
    def is_in_memory(self) -> bool:
        return self._array.is_in_memory if isinstance(self._array, LazyBox) else not is_lazy(self._array)


def unboxed(array: Any) -> Any:
    """Turn a LazyBox over an array in memory into a real tensor, for code that may do more than index it."""
    return array[()] if isinstance(array, LazyBox) and array.is_in_memory else array
