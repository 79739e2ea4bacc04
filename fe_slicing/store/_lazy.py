"""`Sliced.lazy`: an array that is computed as it is read."""

import math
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
from fe_slicing.store._views import LazyArray

_CHUNK_BYTES = 1 << 18  # The target size of a chunk. Readers plan chunk by chunk, so tiny chunks are slow.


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


class LazyResult(LazyArray, Computed):
    """One output of `lazy`. Index it as you would a NumPy array. `read` computes some cells into an array."""

    def __init__(
        self, target: Target, chunks: tuple[int, ...], inputs: Data, read: Callable[[list[range], np.ndarray], None]
    ) -> None:
        super().__init__(target.shape, target.dtype, chunks)
        self.inputs, self._compute, self.space, self.nodata = inputs, read, target.space, target.nodata

    def _read(self, cells: list[range], into: np.ndarray) -> None:
        self._compute(cells, into)
