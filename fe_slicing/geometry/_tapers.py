"""Blending weights along one axis, normalised in advance by the total weight that each cell receives.

A window's weight is a product over axes, and so is a cell's total. Dividing on each axis separately
therefore normalises the blend, with no weight map and no final pass.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from fe_slicing.backend._functions import to_number
from fe_slicing.errors import SlicingError
from fe_slicing.geometry._windows import WindowAxis

OWN_WEIGHTS = "weights"
TAPERS = ("avg", "gaussian", "hann")
BLENDS = (*TAPERS, OWN_WEIGHTS)
Taper = str | Callable[[int], Any]
# The floor for positive weights, as a fraction of the largest. A product over three axes then still fits in float32.
_LEAST_WEIGHT = 1e-10


def checked_weights(given: Any) -> np.ndarray:
    """A user's weights, scaled to a largest of 1."""
    weights = np.asarray(to_number(given))
    if weights.dtype.kind not in "biuf" or not weights.ndim:
        raise TypeError(f"unslice_mode's weights must be an array of real numbers, but got {given!r}.")
    if not (np.isfinite(weights).all() and (weights >= 0).all() and weights.any()):
        raise SlicingError("unslice_mode's weights must be finite and not negative, and some must be above 0.")
    weights = weights.astype("float64")
    return np.where(weights > 0, np.maximum(weights / weights.max(), _LEAST_WEIGHT ** min(3, weights.ndim)), 0)


def taper(mode: Taper, size: int) -> np.ndarray:
    """A window's weights. Built-in tapers are sampled at cell centres, which keeps them above zero at both ends."""
    if callable(mode):
        if (weights := checked_weights(mode(size))).shape != (size,):
            raise SlicingError(
                f"unslice_mode was given a window's length, {size}, and returned weights of shape {weights.shape}. "
                "Return one for each cell."
            )
        return weights
    position = (np.arange(size) + 0.5) / size - 0.5
    if mode == "gaussian":
        return np.exp(-0.5 * (8 * position) ** 2)
    return np.cos(np.pi * position) ** 2 if mode == "hann" else np.ones(size)


class AxisWeights:
    """Each window's normalised weights along one axis. At every covered cell, the windows' weights sum to 1."""

    def __init__(self, axis: WindowAxis, mode: Taper) -> None:
        self._axis, self._taper, self._interior = axis, taper(mode, axis.window), axis.interior

    def variant(self, index: int) -> int:
        """The first window that has the same normalised weights as this one."""
        return self._interior.start if index in self._interior else index

    def of(self, index: int) -> np.ndarray:
        index = self.variant(index)
        start, stop, offset = self._axis.span(index)
        if self._interior:
            origin, totals = self._head if index <= self._interior.start else self._tail
        else:
            origin, totals = start, self._axis.received(start, stop, self._taper)
        totals = totals[start - origin : stop - origin]
        shares = self._taper[offset : offset + stop - start] / np.where(totals > 0, totals, 1)
        return np.pad(shares, (offset, 0)) if offset else shares

    @cached_property
    def _head(self) -> tuple[int, np.ndarray]:
        last = min(self._interior.start, self._axis.count - 1)
        return 0, self._axis.received(0, self._axis.span(last).stop, self._taper)

    @cached_property
    def _tail(self) -> tuple[int, np.ndarray]:
        axis = self._axis
        origin = axis.start(self._interior.stop)
        return origin, axis.received(origin, axis.span(axis.count - 1).stop, self._taper)
