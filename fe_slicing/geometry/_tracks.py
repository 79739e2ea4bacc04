"""Tracks: where, along one axis of an output, each piece's result goes."""

from abc import ABC, abstractmethod
from bisect import bisect_left, bisect_right
from typing import Any, NamedTuple

import numpy as np


class Span(NamedTuple):
    """A piece fills the output cells from `start` to `stop`, with its result's cells from `offset` on."""

    start: int
    stop: int
    offset: int = 0


def owned_cells(owned: range, count: int, step: int, length: int) -> tuple[int, int]:
    """The start and stop cell of a region that owns the pieces `owned`, out of `count` that lie `step` apart."""
    return min(owned.start * step, length), length if owned.stop == count else min(owned.stop * step, length)


class Track(ABC):
    """A span for each piece on one output axis. Neither the starts nor the stops of the spans ever decrease.

    Attributes:
        count: The number of pieces.
        length: The length of the output.
        step: The usual distance from one span to the next.
        has_gaps: Whether some cells of the output lie in no span.
        depth: Spans whose indices are this far apart, or further, never overlap.
    """

    count: int
    length: int
    step: int
    has_gaps = False
    depth = 1
    first = 0  # The index in the whole plan of this track's first piece.

    @abstractmethod
    def size(self, index: int) -> int:
        """The length that piece `index` must come back with. The first piece is the longest."""

    @abstractmethod
    def span(self, index: int) -> Span: ...

    @property
    def windows(self) -> Any:
        """The `WindowAxis` that the spans are taken from, for tracks that are blended."""
        return self

    def touching(self, start: int, stop: int) -> range:
        """The pieces that supply any of the cells from `start` to `stop`."""
        indices = range(self.count)
        first = bisect_right(indices, start, key=lambda index: self.span(index).stop)
        return range(first, bisect_left(indices, stop, key=lambda index: self.span(index).start))

    def received(self, start: int, stop: int, taper: np.ndarray | None = None) -> np.ndarray:
        """For each cell from `start` to `stop`, the number of pieces that supply it, or the sum of their tapers."""
        total = np.zeros(stop - start)
        for span in map(self.span, self.touching(start, stop)):
            low, high = max(span.start, start), min(span.stop, stop)
            shift = span.offset - span.start
            total[low - start : high - start] += 1 if taper is None else taper[low + shift : high + shift]
        return total
