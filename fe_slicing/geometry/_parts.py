"""Regions of an output, and the parts of its tracks that lie in one.

Along a cut axis, a region *owns* a range of pieces, and with it the output cells from `start * step` to `stop * step`.
It *needs* those pieces, and every neighbour that reaches into those cells.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from fe_slicing.geometry._tracks import Span, Track, owned_cells


class Part(NamedTuple):
    owned: range
    needed: range


@dataclass(frozen=True)
class LevelRegion:
    """A region, as one level of a nesting sees it.

    Attributes:
        level: The level's depth.
        owned: The range of pieces that the region owns along each cut axis, keyed by the axis's position among the cut
            axes. On an axis with no entry, the region owns every piece.
        overlaps: Whether pieces of neighbouring regions may contribute to this region's cells.
    """

    level: int
    owned: Mapping[int, range]
    overlaps: bool

    def part(self, number: int, axis: Any) -> Part | None:
        owned = self.owned.get(number)
        return None if owned is None else Part(owned, axis.needed(owned) if self.overlaps else owned)

    def cells(self, number: int, axis: Any) -> tuple[int, int]:
        return owned_cells(self.owned.get(number, range(axis.count)), axis.count, axis.step, axis.length)


Region = tuple[LevelRegion, ...]  # A box of output cells, with an entry for each level. () is the whole output.


class TrackPart(Track):
    """The part of a track that a region needs, counted from the region's start. Weights are the whole track's."""

    def __init__(self, whole: Track, part: Part) -> None:
        self.whole, self.first = whole, part.needed.start
        self._start, self._stop = owned_cells(part.owned, whole.count, whole.step, whole.length)
        self.count, self.length, self.step = len(part.needed), self._stop - self._start, whole.step
        self.has_gaps, self.depth = whole.has_gaps, whole.depth

    def size(self, index: int) -> int:
        return self.whole.size(self.first + index)

    def span(self, index: int) -> Span:
        start, stop, offset = self.whole.span(self.first + index)
        low, high = (min(max(edge, self._start), self._stop) for edge in (start, stop))
        return Span(low - self._start, high - self._start, offset + max(0, low - start))

    @property
    def windows(self) -> Any:
        return self.whole.windows


class Placement(NamedTuple):
    """What a merger found out about one level of the output.

    Attributes:
        level: The level's depth in its nesting.
        tracks: For each of the level's cut axes, the output axis, and the count, step and length there.
        inserted: The output axes that this level added to its pieces' results.
    """

    level: int
    tracks: tuple[tuple[int, int, int, int], ...]
    inserted: tuple[int, ...]
