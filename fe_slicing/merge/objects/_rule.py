"""The rule that says whether two boxes of different pieces can be one object."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

MOSTLY = 0.7  # A fragment matches a box that holds this share of it.
_THINNEST = 1e-3  # A box without extent would agree with nothing, not even with itself.


class Sightings(NamedTuple):
    """Every box, in the whole input's coordinates, in the order of the pieces.

    Attributes:
        low, high: Its corners.
        starts, stops: The corners of its piece's window.
        pieces: A rising number for that piece and the box's sample.
        samples: Its sample.
        kinds: A number for its sample and class.
        scores: Its score.
    """

    low: np.ndarray
    high: np.ndarray
    starts: np.ndarray
    stops: np.ndarray
    pieces: np.ndarray
    samples: np.ndarray
    kinds: np.ndarray
    scores: np.ndarray


class Rule:
    """Judges boxes, which are given by their rows in `seen`.

    Args:
        seen: All boxes.
        margins: For each box and axis, how far off a detector's sides may be.
        is_cut: Whether a box lies at an inner edge of its piece, and so is a fragment.
        is_clear: Whether it lies so far from those edges that it is surely whole.
        threshold: The IoU from which two boxes match.

    Attributes:
        slack: The margins of the fragments, and 0 for other boxes.
        wide_low, wide_high: The corners, moved outward by the slack.
    """

    def __init__(
        self, seen: Sightings, margins: np.ndarray, is_cut: np.ndarray, is_clear: np.ndarray, threshold: float
    ) -> None:
        self.seen, self.is_cut, self.is_clear, self.threshold = seen, is_cut, is_clear, threshold
        self.low, self.high = seen.low, np.maximum(seen.high, seen.low + _THINNEST)
        self.slack = margins * is_cut[:, None]
        self.wide_low, self.wide_high = self.low - self.slack, self.high + self.slack
        self._pieces, self._cut, self._clear = seen.pieces.tolist(), is_cut.tolist(), is_clear.tolist()

    def matches(self, a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each pair of boxes, whether they match, and their IoU in the region that both pieces see."""
        seen, low, high, slack = self.seen, self.low, self.high, self.slack
        starts, stops = np.maximum(seen.starts[a], seen.starts[b]), np.minimum(seen.stops[a], seen.stops[b])
        (a_low, a_high), (b_low, b_high) = ((np.maximum(low[n], starts), np.minimum(high[n], stops)) for n in (a, b))
        a_size, b_size = _volume(a_low, a_high), _volume(b_low, b_high)
        shared = _volume(np.maximum(a_low, b_low), np.minimum(a_high, b_high))
        ious = shared / np.where(shared > 0, a_size + b_size - shared, 1)
        matches = (shared > 0) & (ious >= self.threshold)
        for one, own_low, own_high, size, other in ((a, a_low, a_high, a_size, b), (b, b_low, b_high, b_size, a)):
            held = np.maximum(own_low, low[other] - slack[one]), np.minimum(own_high, high[other] + slack[one])
            inside = _volume(*held)
            matches |= self.is_cut[one] & (inside > 0) & (inside >= MOSTLY * size)
        return matches, ious

    def are_apart(self, a: Any, b: Any) -> Any:
        return ((self.wide_low[a] >= self.wide_high[b]) | (self.wide_low[b] >= self.wide_high[a])).any(-1)

    def may_join(self, ones: list[int], others: list[int], agree: Callable[[int, int], bool]) -> bool:
        """Whether two sets of boxes, between which there is a match, can be one object.

        `agree` says whether two whole boxes match.
        """
        if len(ones) == len(others) == 1:
            return True
        pieces, cut, clear = self._pieces, self._cut, self._clear
        if not {pieces[x] for x in ones}.isdisjoint([pieces[y] for y in others]):
            return False
        if not all(cut[x] or cut[y] or agree(x, y) for x in ones for y in others):
            return False
        return not any(self.are_apart(x, y) for x in ones for y in others if clear[x] != clear[y])


def _volume(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    return (high - low).clip(0).prod(1)
