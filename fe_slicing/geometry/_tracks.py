"""Tracks: where, along one axis of an output, each piece's result goes."""

from abc import ABC, abstractmethod
from bisect import bisect_left, bisect_right
from typing import Any, NamedTuple

import numpy as np


class Span(NamedTuple):
    """A piece supplies the output cells `start` to `stop`, from its own cell `offset` on."""

    start: int
    stop: int
    offset: int = 0


def owned_cells(owned: range, count: int, step: int, length: int) -> tuple[int, int]:
    """The cells of a block that owns those pieces, of `count` that lie `step` apart."""
    return min(owned.start * step, length), length if owned.stop == count else min(owned.stop * step, length)


class Track(ABC):
    """Neither the starts nor the stops of a track's spans ever decrease.

    Attributes:
        count: The number of pieces.
        length: The length of the output.
        step: The usual distance from one span to the next.
    """

    count: int
    length: int
    step: int
    first = 0  # The number that piece 0 has in the whole plan.

    @abstractmethod
    def size(self, index: int) -> int:
        """The length that piece `index` must come back with. The first piece is the longest."""

    @abstractmethod
    def span(self, index: int) -> Span: ...

    @property
    def windows(self) -> Any:
        """The `WindowAxis` that the spans are taken from, for tracks that are blended."""
        return self

    @property
    def has_gaps(self) -> bool:
        return False

    @property
    def depth(self) -> int:
        """Spans whose indices are this far apart, or further, never overlap."""
        return 1

    def touching(self, start: int, stop: int) -> range:
        """The pieces that supply any of the cells from `start` to `stop`."""
        indices = range(self.count)
        first = bisect_right(indices, start, key=lambda index: self.span(index).stop)
        return range(first, bisect_left(indices, stop, key=lambda index: self.span(index).start))

    def received(self, start: int, stop: int, taper: np.ndarray | None = None) -> np.ndarray:
        """For each of those cells, the number of pieces that supply it, or the sum of their tapers."""
        total = np.zeros(stop - start)
        for span in map(self.span, self.touching(start, stop)):
            low, high = max(span.start, start), min(span.stop, stop)
            shift = span.offset - span.start
            total[low - start : high - start] += 1 if taper is None else taper[low + shift : high + shift]
        return total
