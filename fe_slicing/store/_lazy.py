"""`Sliced.lazy`: an array that is computed as it is read."""

import math
import uuid
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from fe_slicing.engine._function import Function
from fe_slicing.errors import SlicingError
from fe_slicing.geometry._reader import Data
from fe_slicing.sources._locations import Computed
from fe_slicing.store._blocks import Blocks
from fe_slicing.store._budget import Budget
from fe_slicing.store._columns import Columns
from fe_slicing.store._targets import Target

_CHUNK_BYTES = 1 << 18  # Readers plan their reads chunk by chunk, so a chunk is not much smaller than this.


def lazy(function: Function, data: Data, memory: int) -> Any:
    """A LazyResult for each output array, in the structure that the function gives."""
    blocks = Blocks(function, data, "lazy")
    blocks.learn(memory)
    for name in (name for name, target in blocks.targets.items() if target.renumbers):
        raise SlicingError(
            f"lazy cannot give the ids of the output {name!r}: no id is final until every piece has run. Use store, "
            "whose result is a lazy array too."
        )
    budget = Budget(blocks, memory)
    budget.adopt(division := budget.choose())
    columns = Columns(blocks, memory, division.sizes)
    results = {
        name: LazyResult(target, _chunks(target), blocks.job.data, partial(columns.read, name))
        for name, target in blocks.targets.items()
    }
    return blocks.model.call.keys.rebuilt(blocks.rebuilt(results))


def _chunks(target: Target) -> tuple[int, ...]:
    chunks = [max(1, length) for length in target.shape]
    for axis, _, step, _ in target.tracks:
        chunks[axis] = min(step, chunks[axis])
    for axis, *_ in reversed(target.tracks):
        times = max(1, _CHUNK_BYTES // (math.prod(chunks) * np.dtype(target.dtype).itemsize))
        chunks[axis] = min(chunks[axis] * times, max(1, target.shape[axis]))
    return tuple(chunks)


class LazyResult(Computed):
    """One output of `lazy`. Index it as you would a NumPy array. `read` computes some cells into an array."""

    def __init__(
        self, target: Target, chunks: tuple[int, ...], inputs: Data, read: Callable[[list[range], np.ndarray], None]
    ) -> None:
        self.shape, self.dtype, self.ndim = target.shape, np.dtype(target.dtype), len(target.shape)
        self.size, self.nbytes, self.chunks = math.prod(target.shape), target.nbytes, chunks
        self.inputs, self._read, self._token = inputs, read, uuid.uuid4().hex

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
        return f"<Lazy result: {self.dtype} of shape {self.shape}, in chunks of {self.chunks}>"


def _bounded(index: Any, shape: tuple[int, ...]) -> tuple[list[range], tuple[Any, ...]]:
    """Any NumPy index, as ascending cells to compute on each axis, and the index that is then taken of those."""
    parts: list[Any] = []
    for given in index if isinstance(index, tuple) else (index,):
        part: Any = given if given is None or given is ... or isinstance(given, slice) else np.asarray(given)
        is_mask = isinstance(part, np.ndarray) and part.dtype == bool and part.ndim
        parts += np.nonzero(part) if is_mask else [part]
    np.broadcast_to(False, shape)[index]  # NumPy refuses a wrong index in its own words.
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
