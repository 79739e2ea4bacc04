"""Blending weights along one axis, divided ahead of time by what each cell receives in total.

A window's weight is a product over axes, and so is a cell's total. Dividing on each axis separately
therefore normalises the blend, with no weight map and no final pass.
"""

from functools import cached_property

import numpy as np

from fe_slicing.geometry._windows import WindowAxis

BLENDS = ("avg", "gaussian", "hann")


def taper(mode: str, size: int) -> np.ndarray:
    """Sampled at cell centres, which keeps it above zero at both ends."""
    position = (np.arange(size) + 0.5) / size - 0.5
    if mode == "gaussian":
        return np.exp(-0.5 * (8 * position) ** 2)
    return np.cos(np.pi * position) ** 2 if mode == "hann" else np.ones(size)


class AxisWeights:
    """Each window's share of the cells that it covers."""

    def __init__(self, axis: WindowAxis, mode: str) -> None:
        self._axis, self._taper, self._interior = axis, taper(mode, axis.window), axis.interior

    def variant(self, index: int) -> int:
        """The first window that has the same shares as this one."""
        return self._interior.start if index in self._interior else index

    def of(self, index: int) -> np.ndarray:
        index = self.variant(index)
        start, stop, _ = self._axis.span(index)
        origin, totals = self._head if index <= self._interior.start else self._tail
        return self._taper[: stop - start] / totals[start - origin : stop - origin]

    @cached_property
    def _head(self) -> tuple[int, np.ndarray]:
        last = min(self._interior.start, self._axis.count - 1)
        return 0, self._axis.received(0, self._axis.span(last).stop, self._taper)

    @cached_property
    def _tail(self) -> tuple[int, np.ndarray]:
        axis = self._axis
        origin = axis.start(self._interior.stop)
        return origin, axis.received(origin, axis.span(axis.count - 1).stop, self._taper)
