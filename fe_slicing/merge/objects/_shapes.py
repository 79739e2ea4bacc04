"""The shapes by which objects are compared. Upright boxes are here; masks and polygons have files of their own."""

from typing import NamedTuple

import numpy as np

MOSTLY = 0.7  # A fragment matches a box that holds this share of it.
THINNEST = 1e-3  # A box without extent would agree with nothing, not even with itself.


class Bounds(NamedTuple):
    """Upright boxes, with a row for each box and a column for each axis."""

    low: np.ndarray
    high: np.ndarray

    def at(self, rows: np.ndarray | slice) -> "Bounds":
        return Bounds(self.low[rows], self.high[rows])

    def common(self, other: "Bounds") -> "Bounds":
        return Bounds(np.maximum(self.low, other.low), np.minimum(self.high, other.high))

    def widened(self, reach: np.ndarray) -> "Bounds":
        return Bounds(self.low - reach, self.high + reach)

    def thickened(self) -> "Bounds":
        return Bounds(np.minimum(self.low, self.high - THINNEST), np.maximum(self.high, self.low + THINNEST))

    def volumes(self) -> np.ndarray:
        return (self.high - self.low).clip(0).prod(1)

    def around_sets(self, roots: np.ndarray) -> "Bounds":
        """For each box, the box around all those with the same root."""
        low, high = self.low.copy(), self.high.copy()
        np.minimum.at(low, roots, self.low)
        np.maximum.at(high, roots, self.high)
        return Bounds(low[roots], high[roots])


class Shapes:
    """Measures pairs of objects, which are given by their rows, inside a region for each pair.

    This class takes an object to be its upright box.

    Attributes:
        are_boxes: Whether the shapes are just those boxes.
        have_parts: Whether a piece may show one object as several, as it does the two arms of a U.
    """

    are_boxes, have_parts = True, False

    def __init__(self, boxes: Bounds) -> None:
        self.boxes = boxes.thickened()

    def sizes(self, a: np.ndarray, b: np.ndarray, regions: Bounds) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The size of `a`, of `b`, and of what they share."""
        one, other = self.boxes.at(a).common(regions), self.boxes.at(b).common(regions)
        return one.volumes(), other.volumes(), one.common(other).volumes()

    def held(self, a: np.ndarray, b: np.ndarray, regions: Bounds, reach: np.ndarray) -> np.ndarray:
        """The share of `a` that lies within `reach` of `b`. It is 0 if `a` has nothing in the region."""
        own = self.boxes.at(a).common(regions)
        return share(own.common(self.boxes.at(b).widened(reach)).volumes(), own.volumes())

    def offsets(self, a: np.ndarray, b: np.ndarray, regions: Bounds) -> np.ndarray:
        """How far the low corners of the boxes lie from each other, and how far the high ones."""
        return np.abs(np.subtract(self.boxes.at(a).common(regions), self.boxes.at(b).common(regions)))

    def are_near(self, a: np.ndarray, b: np.ndarray, regions: Bounds, reach: np.ndarray, least: float) -> np.ndarray:
        """Whether each lies within `reach` of the other: a box with all its sides, another shape with this share."""
        if self.are_boxes:
            return np.all(self.offsets(a, b, regions) < reach, (0, 2))
        are_near = self.held(a, b, regions, reach) >= least
        at = np.flatnonzero(are_near)
        are_near[at] = self.held(b[at], a[at], regions.at(at), reach[at]) >= least
        return are_near

    def fit_as_fragments(self, a: np.ndarray, b: np.ndarray, regions: Bounds) -> np.ndarray:
        """Whether the shapes fit in a way that their sizes do not show, given that a piece has cut one of them."""
        return np.zeros(len(a), bool)

    def touch(self, a: int, b: int) -> bool:
        """Whether two objects of one piece share a cell or a face. It is asked only with `have_parts`."""
        raise NotImplementedError


def share(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    return part / np.where(whole > 0, whole, 1)
