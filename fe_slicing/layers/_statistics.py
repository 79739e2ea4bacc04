"""Gathering a reduction over a whole array, one band at a time."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from fe_slicing.backend import _dtypes as dtypes
from fe_slicing.backend._base import Tensor
from fe_slicing.backend._downloads import Downloads
from fe_slicing.layers._graph import Box, Reader, Reduction, index_of


class Statistics:
    """The totals so far of one reduction, in float64, over an array of this shape.

    Each band's variance is taken around the band's own mean. So a mean that is far larger than the spread costs no
    precision, as it would in a sum of squares.
    """

    def __init__(self, reduction: Reduction, shape: Sequence[int], reader: Reader) -> None:
        self._reduction, self._reader = reduction, reader
        kept = [1 if axis in reduction.axes else length for axis, length in enumerate(shape)]
        self._counts, self._squares = np.zeros(kept), np.zeros(kept)
        self._values = np.full(kept, {"max": -np.inf, "min": np.inf}.get(reduction.kind, 0.0))

    def add(self, box: Box, x: Tensor, downloads: Downloads) -> None:
        """The band is reduced where it lies. Its totals count once `downloads` has brought them to the host."""
        (axes, kind, _), reader = self._reduction, self._reader
        index = tuple(slice(None) if axis in axes else part for axis, part in enumerate(index_of(box)))
        if kind in ("max", "min"):
            downloads.then(partial(self._add_extreme, index), reader.extreme(kind, x, axes))
            return
        count = math.prod(len(box[axis]) for axis in axes)
        x = reader.backend.cast(x, dtypes.sum_dtype(reader.backend.dtype(x)))
        totals = [reader.total(x, axes) / count]
        if kind == "moments":
            x = x - totals[0]
            x *= x
            totals.append(reader.total(x, axes))
        downloads.then(partial(self._add_moments, index, count), *totals)

    def _add_extreme(self, index: tuple[slice, ...], extreme: Tensor) -> None:
        pick, values = np.maximum if self._reduction.kind == "max" else np.minimum, self._values[index]
        pick(values, self._reader.array(extreme), out=values)

    def _add_moments(self, index: tuple[slice, ...], count: int, mean: Tensor, spread: Tensor = None) -> None:
        values, counts, squares = self._values[index], self._counts[index], self._squares[index]
        band_mean = self._reader.array(mean).astype("float64")
        with np.errstate(all="ignore"):  # NaN and infinity spread, as in the whole call.
            if spread is not None:
                gap = band_mean - values / np.maximum(counts, 1)
                squares += self._reader.array(spread) + gap**2 * counts * count / (counts + count)
            values += band_mean * count
        counts += count

    def result(self) -> np.ndarray:
        _, kind, finish = self._reduction
        with np.errstate(all="ignore"):
            if kind == "moments":
                return finish(self._values / self._counts, self._squares / self._counts)
            return finish(self._values / self._counts if kind == "mean" else self._values)
