"""Runs: neighbouring small windows of one row, merged with a few strided operations instead of one each."""

from collections.abc import Iterator
from typing import NamedTuple

from fe_slicing.geometry._grid import runs
from fe_slicing.geometry._windows import WindowAxis, ceil_div
from fe_slicing.merge.canvas._frame import Frame

# Above this many cells a window's arithmetic outweighs its overhead, and one at a time suits the cache.
_SMALL_WINDOW = 1 << 16
_SMALL_ROW = 1 << 21


class Run(NamedTuple):
    """`windows` windows of length `size`, each `step` further along the last track."""

    windows: int
    size: int
    step: int

    @property
    def phases(self) -> list[slice]:
        """Sets of the windows such that no two within a set overlap, so that each can be one operation."""
        apart = ceil_div(self.size, self.step)
        return [slice(first, None, apart) for first in range(min(apart, self.windows))]


def find_runs(frame: Frame, indices: range, cells: int) -> Iterator[tuple[int, Run | None]]:
    """Split pieces into runs and single windows, each with its first index."""
    track = frame.tracks[-1]
    if cells > _SMALL_WINDOW or not isinstance(track, WindowAxis):
        yield from ((index, None) for index in indices)
        return
    # Windows at a row's ends have weights of their own. They join in if a table of the row's weights is small.
    whole = track.regular[: track.count - (track.last_start + track.window > track.length)]
    regular = whole if track.count * cells <= _SMALL_ROW else track.interior
    for index, many in runs(indices, frame.counts, regular):
        yield index, Run(many, track.window, track.step) if many > 1 else None
