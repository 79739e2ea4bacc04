"""The rule that says whether two boxes of different pieces can be one object."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fe_slicing.merge.objects._shapes import MOSTLY, Bounds, Shapes, share

_JITTER = 3  # In cells: how far off a span on one axis may be, at the least.


class Sightings(NamedTuple):
    """Every box, in the whole input's coordinates, in the order of the pieces.

    Attributes:
        low, high: Its corners.
        starts, stops: The corners of its piece's window.
        pieces: A rising number for that piece and the box's sample.
        samples: Its sample.
        kinds: A number for its sample and class.
        texts: A number for its entries that are text.
        scores: Its score.
        passes: A number for the slicer of a chain that cut its piece. Those with larger pieces have higher numbers.
        coarseness: How many times longer that slicer's pieces are than those of pass 0.
    """

    low: np.ndarray
    high: np.ndarray
    starts: np.ndarray
    stops: np.ndarray
    pieces: np.ndarray
    samples: np.ndarray
    kinds: np.ndarray
    texts: np.ndarray
    scores: np.ndarray
    passes: np.ndarray
    coarseness: np.ndarray

    @property
    def boxes(self) -> Bounds:
        return Bounds(self.low, self.high)

    @property
    def windows(self) -> Bounds:
        return Bounds(self.starts, self.stops)


class Rule:
    """Judges boxes, which are given by their rows in `seen`.

    Args:
        seen: All boxes.
        shapes: What the objects are compared by.
        whole: The input's lengths.
        threshold: The IoU from which two boxes match.

    Attributes:
        margins: For each box and axis, how near to its piece's edge a side counts as lying on it.
        is_cut: Whether a box lies at an inner edge of its piece, and so is a fragment.
        near_start, near_stop: On each axis, whether it lies near enough to such an edge that it might be a fragment.
        is_clear: Whether it lies so far from those edges that it is surely whole.
        slack: The margins of the fragments, and 0 for other boxes.
        blur: For each box, by how many cells it may be off as a whole. It is 0 where the IoU is lenient enough.
        wide_low, wide_high: The corners, moved outward by the slack and the blur.
    """

    def __init__(self, seen: Sightings, shapes: Shapes, whole: np.ndarray, threshold: float) -> None:
        self.seen, self.shapes, self.threshold = seen, shapes, threshold
        lengths = seen.stops - seen.starts
        self.margins = np.minimum(lengths / 16, np.maximum(2, lengths / 100))
        self.is_cut = np.logical_or(*_at_edges(seen, whole, self.margins)).any(1)
        self.near_start, self.near_stop = _at_edges(seen, whole, np.maximum(self.margins, lengths / 32))
        self.is_clear = ~(self.near_start | self.near_stop).any(1)
        self.low, self.high = shapes.boxes
        self.slack, self.blur = self.margins * self.is_cut[:, None], self._blur()
        self.wide_low, self.wide_high = shapes.boxes.widened(self.slack + self.blur[:, None])
        self._pieces, self._cut, self._clear = seen.pieces.tolist(), self.is_cut.tolist(), self.is_clear.tolist()

    def _blur(self) -> np.ndarray:
        seen = self.seen
        # A model shrinks a large piece, and may then be off by two of its own cells.
        blur = np.minimum(2 * (seen.coarseness - 1), (seen.high - seen.low).max(1))
        if seen.low.shape[1] == 1:  # Words and events are often shorter than the error in their times.
            lengths = (seen.stops - seen.starts)[:, 0]
            return np.maximum(blur, np.minimum(lengths / 16, np.maximum(_JITTER, lengths / 100)))
        return blur if self.shapes.are_boxes else np.maximum(blur, 0.5)  # Half a cell ruins a thin shape's IoU.

    def with_kinds(self, kinds: np.ndarray) -> "Rule":
        """A copy in which only boxes of one of these kinds are compared."""
        rule = copy.copy(self)
        rule.seen = self.seen._replace(kinds=kinds)
        return rule

    def regions(self, a: Any, b: Any) -> Bounds:
        """What both pieces see."""
        return self.seen.windows.at(a).common(self.seen.windows.at(b))

    def matches(self, a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each pair of boxes, whether they match, and how well. That is at most their IoU in their region."""
        shapes, regions, cut = self.shapes, self.regions(a, b), self.is_cut
        a_size, b_size, shared = shapes.sizes(a, b, regions)
        strengths = share(shared, a_size + b_size - shared)
        matches = (shared > 0) & (strengths >= self.threshold)
        for one, other, size in ((a, b, a_size), (b, a, b_size)):
            at = np.flatnonzero(~matches & cut[one] & (size > 0))
            matches[at] = shapes.held(one[at], other[at], regions.at(at), self.slack[one[at]]) >= MOSTLY
        at = np.flatnonzero(~matches & (shared > 0) & (cut[a] | cut[b]))
        goes_on = self._both_cross if shapes.are_boxes else shapes.fit_as_fragments
        matches[at] = goes_on(a[at], b[at], regions.at(at))
        # A word that a piece cuts off may be misread. So a fragment may match other text, if nothing else suits.
        differ = self.seen.texts[a] != self.seen.texts[b]
        matches &= ~differ | cut[a] | cut[b]
        at = np.flatnonzero(~matches & ~differ & (a_size + b_size > 0) & (self.blur[a] + self.blur[b] > 0))
        reach = (self.blur[a[at]] + self.blur[b[at]])[:, None]
        matches[at] = shapes.are_near(a[at], b[at], regions.at(at), reach, max(MOSTLY, self.threshold))
        at = np.flatnonzero(matches & (shared == 0))  # Among those that share nothing, the nearest goes first.
        gaps = shapes.offsets(a[at], b[at], regions.at(at)).sum((0, 2))
        strengths[at] = -gaps / (1 + gaps)
        return matches, strengths - 2 * differ

    def _both_cross(self, a: np.ndarray, b: np.ndarray, regions: Bounds) -> np.ndarray:
        """Whether both boxes go right through their pieces' overlap, on an axis on which one piece follows the other.

        The fragments of a slanted object do. Their boxes lean to opposite sides, so they have little in common.
        """
        (starts, stops), margins = self.seen.windows, np.maximum(self.margins[a], self.margins[b])
        follows = (starts[a] - starts[b]) * (stops[a] - stops[b]) > 0
        both = self.shapes.boxes.at(a).common(self.shapes.boxes.at(b))
        crosses = follows & (both.low <= regions.low + margins) & (both.high >= regions.high - margins)
        return self.is_cut[a] & self.is_cut[b] & crosses.any(1)

    def are_apart(self, a: Any, b: Any) -> Any:
        return ((self.wide_low[a] >= self.wide_high[b]) | (self.wide_low[b] >= self.wide_high[a])).any(-1)

    def may_join(
        self, ones: list[int], others: list[int], match: tuple[int, int], agree: Callable[[int, int], bool]
    ) -> bool:
        """Whether two sets of boxes, between which there is this match, can be one object.

        `agree` says whether two whole boxes match.
        """
        if len(ones) == len(others) == 1:
            return True
        pieces, cut, clear = self._pieces, self._cut, self._clear
        is_repeated = not {pieces[x] for x in ones}.isdisjoint([pieces[y] for y in others])
        if is_repeated and not (self.shapes.have_parts and self._are_parts(ones, others, match)):
            return False
        if not all(cut[x] or cut[y] or agree(x, y) for x in ones for y in others):
            return False
        if self.shapes.have_parts:  # An object's mask may be in several parts, which need not touch.
            return True
        return not any(self.are_apart(x, y) for x in ones for y in others if clear[x] != clear[y])

    def _are_parts(self, ones: list[int], others: list[int], match: tuple[int, int]) -> bool:
        """Whether two sets' boxes in any one piece are separate fragments, which the match surely connects."""
        pieces, cut, shapes = self._pieces, self._cut, self.shapes
        pairs = ((x, y) for x in ones for y in others if pieces[x] == pieces[y])
        if not all(cut[x] and cut[y] and not shapes.touch(x, y) for x, y in pairs):
            return False
        a, b = np.array(match)[:, None]
        a_size, b_size, shared = shapes.sizes(a, b, region := self.regions(a, b))
        return bool(
            shared[0] and (shared >= MOSTLY * np.minimum(a_size, b_size)) | shapes.fit_as_fragments(a, b, region)
        )


def _at_edges(seen: Sightings, whole: np.ndarray, reach: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """On each axis, whether a box is within reach of its window's start, and of its stop, where the input goes on."""
    at_start = (seen.low <= seen.starts + reach) & (seen.starts > 0)
    return at_start, (seen.high >= seen.stops - reach) & (seen.stops < whole)
