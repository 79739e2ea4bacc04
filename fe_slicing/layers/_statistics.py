"""Gathering a reduction over a whole array, one band at a time."""

import math
from collections.abc import Sequence

import numpy as np

from fe_slicing.backend import _dtypes as dtypes
from fe_slicing.backend._base import Tensor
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

    def add(self, box: Box, x: Tensor) -> None:
        (axes, kind, _), reader = self._reduction, self._reader
        index = tuple(slice(None) if axis in axes else part for axis, part in enumerate(index_of(box)))
        values, counts, squares = self._values[index], self._counts[index], self._squares[index]
        if kind in ("max", "min"):
            pick = np.maximum if kind == "max" else np.minimum
            pick(values, reader.array(reader.extreme(kind, x, axes)), out=values)
            return
        count = math.prod(len(box[axis]) for axis in axes)
        x = reader.backend.cast(x, dtypes.sum_dtype(reader.backend.dtype(x)))
        mean = reader.total(x, axes) / count
        band_mean = reader.array(mean).astype("float64")
        with np.errstate(all="ignore"):  # NaN and infinity spread, as in the whole call.
            if kind == "moments":
                x = x - mean
                x *= x
                gap = band_mean - values / np.maximum(counts, 1)
                squares += reader.array(reader.total(x, axes)) + gap**2 * counts * count / (counts + count)
            values += band_mean * count
        counts += count

    def result(self) -> np.ndarray:
        _, kind, finish = self._reduction
        with np.errstate(all="ignore"):
            if kind == "moments":
                return finish(self._values / self._counts, self._squares / self._counts)
            return finish(self._values / self._counts if kind == "mean" else self._values)
