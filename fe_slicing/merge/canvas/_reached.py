"""Where pieces were placed, so that the work on finished rows follows the share of pieces that ran."""

import itertools
import math
from collections.abc import Iterator, Sequence

from fe_slicing.backend._places import along
from fe_slicing.geometry._piece import Window
from fe_slicing.merge.canvas._frame import Frame, Slot

_SMALLEST_GAP = 1 << 14  # In cells. Passing over fewer would cost more than it saves.


class Reached:
    """Divides rows along one other track, whose cells are here called columns."""

    def __init__(self, frame: Frame) -> None:
        self._frame = frame
        others = [number for number in range(len(frame.tracks)) if number != frame.sweep]
        self._across = max(others, key=lambda number: frame.counts[number], default=None)
        self._placed: list[tuple[slice, slice]] = []

    def note(self, slots: Sequence[Slot]) -> None:
        columns = slice(0, 1) if self._across is None else slots[self._across].target
        self._placed.append((slots[self._frame.sweep].target, columns))

    def divided(self, start: int, stop: int) -> Iterator[tuple[Window, bool]]:
        """The next finished rows in parts: the index of each, and whether any piece reached it."""
        frame = self._frame
        spans = sorted(
            (columns.start, columns.stop) for rows, columns in self._placed if rows.start < stop and rows.stop > start
        )
        self._placed = [pair for pair in self._placed if pair[0].stop > stop]
        if self._across is None or not spans:
            yield (), bool(spans)
            return
        axis, length = frame.axes[self._across], frame.tracks[self._across].length
        cells = math.prod(frame.shape) * (stop - start) // (frame.shape[frame.axes[frame.sweep]] * length)
        edges = [0]  # Parts that were reached, and parts that were not, take turns.
        reached = 0
        for low, high in [*spans, (length, length)]:
            if (low - reached) * cells >= _SMALLEST_GAP:
                edges += [reached, low]
            reached = max(reached, high)
        for number, (low, high) in enumerate(itertools.pairwise([*edges, length])):
            if low < high:
                yield along(axis, slice(low, high)), number % 2 == 0
