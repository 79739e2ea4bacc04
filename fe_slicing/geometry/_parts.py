"""Parts of axes and tracks, with which one block of an output is computed on its own.

A block owns a range of piece indices on an axis, and with it the output cells from `start * step` to
`stop * step`. It runs those pieces, and every neighbour that reaches into those cells.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from fe_slicing.geometry._tracks import Span, Track, owned_cells


class Part(NamedTuple):
    owned: range
    needed: range


@dataclass(frozen=True)
class Block:
    """One block of `store`, for one level of a nesting.

    Attributes:
        level: The level's depth.
        owned: By the number of a cut axis, the pieces along it that the block owns. Other axes are whole.
        overlaps: Whether neighbouring pieces may count for its cells.
    """

    level: int
    owned: Mapping[int, range]
    overlaps: bool

    def part(self, number: int, axis: Any) -> Part | None:
        owned = self.owned.get(number)
        return None if owned is None else Part(owned, axis.needed(owned) if self.overlaps else owned)

    def cells(self, number: int, axis: Any) -> tuple[int, int]:
        return owned_cells(self.owned.get(number, range(axis.count)), axis.count, axis.step, axis.length)


@dataclass(frozen=True)
class AxisPart:
    """The pieces of an input axis that a block needs, numbered from 0."""

    whole: Any
    needed: range

    @property
    def count(self) -> int:
        return len(self.needed)

    @property
    def length(self) -> int:
        return self.whole.length

    @property
    def step(self) -> int:
        return self.whole.step

    def start(self, index: int) -> int:
        return self.whole.start(self.needed[index])

    def size(self, index: int) -> int:
        return self.whole.size(self.needed[index])

    def core(self, index: int) -> tuple[int, int]:
        return self.whole.core(self.needed[index])

    def counted(self, index: int) -> tuple[int, int]:
        return self.whole.counted(self.needed[index])


class TrackPart(Track):
    """A block's pieces on an output axis, in its own cells. They keep the weights that they have in the whole."""

    def __init__(self, whole: Track, part: Part) -> None:
        self.whole, self.first = whole, part.needed.start
        self._start, self._stop = owned_cells(part.owned, whole.count, whole.step, whole.length)
        self.count, self.length, self.step = len(part.needed), self._stop - self._start, whole.step

    def size(self, index: int) -> int:
        return self.whole.size(self.first + index)

    def span(self, index: int) -> Span:
        start, stop, offset = self.whole.span(self.first + index)
        low, high = (min(max(edge, self._start), self._stop) for edge in (start, stop))
        return Span(low - self._start, high - self._start, offset + max(0, low - start))

    @property
    def windows(self) -> Any:
        return self.whole.windows

    @property
    def has_gaps(self) -> bool:
        return self.whole.has_gaps

    @property
    def depth(self) -> int:
        return self.whole.depth


class Placement(NamedTuple):
    """What a merger found out about one level of a block's output.

    Attributes:
        level: The level's depth in its nesting.
        tracks: For each of the level's cut axes, the output axis, and the count, step and length there.
        inserted: The output axes that this level added to its pieces' results.
    """

    level: int
    tracks: tuple[tuple[int, int, int, int], ...]
    inserted: tuple[int, ...]
