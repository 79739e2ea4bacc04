"""The blending weights of whole windows."""

import math
from collections.abc import Sequence
from functools import reduce

import numpy as np

from fe_slicing.backend._base import Tensor
from fe_slicing.backend._places import Bench
from fe_slicing.geometry._frame import Frame, Slot
from fe_slicing.geometry._tapers import Shares

_MOST_CACHED_CELLS = 1 << 24


def outer(frame: Frame, bench: Bench, vectors: Sequence[np.ndarray], dtype: str) -> Tensor:
    """The product of one vector for each track, shaped to broadcast against the output."""
    factors = []
    for number, vector in enumerate(vectors):
        lengths = [len(vector) if other == number else 1 for other in range(len(vectors))]
        factors.append(bench.constant(vector.reshape(frame.cut_shape(lengths)), dtype))
    return reduce(lambda a, b: a * b, factors)


class Weights:
    """All windows away from the edges have the same weights, so only a few are ever made."""

    def __init__(self, frame: Frame, bench: Bench, shares: Sequence[Shares], dtype: str) -> None:
        self._frame, self._bench, self._shares, self._dtype = frame, bench, shares, dtype
        self._cache: dict[tuple[tuple[int, int, int], ...], Tensor] = {}
        self._cells = 0
        self._swept: tuple[int, int, int] | None = None

    def of(self, slots: Sequence[Slot]) -> Tensor:
        key = tuple(
            [
                (shares.variant(slot.number), slot.source.start, slot.source.stop)
                for shares, slot in zip(self._shares, slots, strict=True)
            ]
        )
        weight = self._cache.get(key)
        if weight is None:
            # The sweep never returns to a variant that it has left.
            if key[self._frame.sweep] != self._swept or self._cells > _MOST_CACHED_CELLS:
                self._cache, self._cells, self._swept = {}, 0, key[self._frame.sweep]
            vectors = [shares.of(slot.number)[slot.source] for shares, slot in zip(self._shares, slots, strict=True)]
            weight = self._cache[key] = outer(self._frame, self._bench, vectors, self._dtype)
            self._cells += math.prod(map(len, vectors))
        return weight
