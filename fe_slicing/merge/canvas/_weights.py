"""The blending weights of whole windows."""

import math
from collections.abc import Sequence
from functools import reduce

import numpy as np

from fe_slicing.backend._base import Tensor
from fe_slicing.backend._places import Workspace
from fe_slicing.errors import SlicingError
from fe_slicing.geometry._tapers import Taper
from fe_slicing.merge.canvas._frame import Frame, Slot

_MOST_CACHED_CELLS = 1 << 24
_Key = tuple[tuple[int, int, int], ...]


def outer(frame: Frame, workspace: Workspace, vectors: Sequence[np.ndarray], dtype: str) -> Tensor:
    """The outer product of one vector for each track, shaped to broadcast against the output."""
    factors = [workspace.constant(frame.along_track(number, vector), dtype) for number, vector in enumerate(vectors)]
    return reduce(lambda a, b: a * b, factors)


class WeightMap:
    """A user's array of weights. It need not factor by axis, so each cell's total weight is summed in a buffer."""

    def __init__(self, frame: Frame, workspace: Workspace, weights: np.ndarray, dtype: str) -> None:
        self._frame, sizes = frame, [track.windows.size(0) for track in frame.tracks]
        if [n for n in weights.shape if n != 1] != [n for n in sizes if n != 1]:
            raise SlicingError(
                f"unslice_mode has weights of shape {weights.shape}, but a window's result has the lengths "
                f"{tuple(sizes)} on the cut axes. Give weights of that shape."
            )
        if not frame.is_grid and any(len(set(map(track.size, range(track.count)))) > 1 for track in frame.tracks):
            raise SlicingError("an array of weights needs windows of one size. Give a function of a window's length.")
        weights = weights.reshape(sizes).transpose(np.argsort(frame.axes)).reshape(frame.cut_shape(sizes))
        self._weights = workspace.constant(np.ascontiguousarray(weights), dtype)

    def of(self, slots: Sequence[Slot]) -> Tensor:
        return self._weights[self._frame.index([slot.source for slot in slots])]


class Weights:
    """The weights of whole windows, cached. Windows away from the edges all have the same weights, so few are made."""

    def __init__(self, frame: Frame, workspace: Workspace, taper: Taper, dtype: str) -> None:
        self._frame, self._workspace, self._shares, self._dtype = frame, workspace, frame.weights(taper), dtype
        self._cache: dict[_Key, Tensor] = {}
        self._row: tuple[_Key, Tensor] | None = None
        self._cells = 0
        self._swept: tuple[int, int, int] | None = None

    def of(self, slots: Sequence[Slot]) -> Tensor:
        key = self._key(slots)
        weight = self._cache.get(key)
        if weight is None:
            # Clear the cache when the weights on the swept axis change, since the sweep does not go back.
            if key[self._frame.sweep] != self._swept or self._cells > _MOST_CACHED_CELLS:
                self._cache, self._cells, self._swept = {}, 0, key[self._frame.sweep]
            vectors = self._vectors(slots)
            weight = self._cache[key] = outer(self._frame, self._workspace, vectors, self._dtype)
            self._cells += math.prod(map(len, vectors))
        return weight

    def of_run(self, slots: Sequence[Slot], windows: int) -> Tensor:
        """The weights of consecutive windows on a new first axis, which has length 1 if they are all the same."""
        first, along_row = slots[-1].number, self._shares[-1]
        if along_row.variant(first) == along_row.variant(first + windows - 1):
            return self.of(slots)[None]
        key = self._key(slots)[:-1]
        if self._row is None or self._row[0] != key:
            self._row = key, self._row_table(slots)
        return self._row[1][first : first + windows]

    def _row_table(self, slots: Sequence[Slot]) -> Tensor:
        frame, size = self._frame, slots[-1].size
        rows = (self._shares[-1].of(number) for number in range(frame.tracks[-1].count))
        # Only the last window can be short, and it is never part of a run.
        table = np.stack([row for row in rows if len(row) == size])
        table = table.reshape(len(table), *frame.cut_shape([1] * (len(slots) - 1) + [size]))
        others = outer(frame, self._workspace, [*self._vectors(slots)[:-1], np.ones(1)], self._dtype)
        return others * self._workspace.constant(table, self._dtype)

    def _key(self, slots: Sequence[Slot]) -> _Key:
        pairs = zip(self._shares, slots, strict=True)
        return tuple([(shares.variant(slot.number), slot.source.start, slot.source.stop) for shares, slot in pairs])

    def _vectors(self, slots: Sequence[Slot]) -> list[np.ndarray]:
        return [shares.of(slot.number)[slot.source] for shares, slot in zip(self._shares, slots, strict=True)]
