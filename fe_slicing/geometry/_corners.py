"""The start positions of a grid's pieces as arrays, so that many small pieces are handled without a Python loop.

They are computed one *page* of consecutive pieces at a time. A *regular* piece can go through the compiled loops. An
*irregular* piece, such as one that needs padding, is handled separately.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

IRREGULAR = -1
_LARGEST_PAGE = 4096


class Column(NamedTuple):
    """A page's pieces on one axis of the grid: its distinct positions, and which position each piece has."""

    positions: tuple[int, ...]
    choice: np.ndarray


class Page(NamedTuple):
    """Consecutive pieces. `corners` has a row for each, with its start on every axis of the array."""

    indices: range
    columns: list[Column]
    corners: np.ndarray
    is_regular: np.ndarray
    stops: np.ndarray


class Stretch(NamedTuple):
    """Consecutive regular pieces, and their rows on a page."""

    indices: range
    page: Page
    rows: slice


class Corners:
    """Computes the pieces' start positions one page at a time, and keeps the latest page.

    Args:
        rank: The array's rank.
        counts: The number of pieces along each axis of the grid.
        starts: For each cut axis of the array, in the grid's order, a function that takes a position on the grid and
            returns that piece's start, or `IRREGULAR`.
        fixed_axes: All pieces of a stretch have the same position on this many leading axes of the grid.
        page: The most pieces to a page, unless more are asked for at once.
    """

    def __init__(
        self,
        rank: int,
        counts: Sequence[int],
        starts: Mapping[int, Callable[[int], int]],
        fixed_axes: int = 0,
        page: int = _LARGEST_PAGE,
    ) -> None:
        self._rank, self._counts, self._page_size = rank, counts, min(page, _LARGEST_PAGE)
        self._starts = {axis: lru_cache(maxsize=1)(partial(_table, start)) for axis, start in starts.items()}
        self._period = math.prod(counts[fixed_axes:])
        self._page: Page | None = None

    def split(self, indices: range) -> Iterator[tuple[range, Stretch | None]]:
        """Divide consecutive pieces into regular parts, each with its Stretch, and irregular parts, with None."""
        index = indices.start
        while index < indices.stop:
            page = self._page
            if page is None or index not in page.indices:
                size = max(1, self._page_size // len(indices)) * len(indices)
                page = self._page = self._built_page(range(index, min(index + size, math.prod(self._counts))))
            first = index - page.indices.start
            own = range(index, min(int(page.stops[first]), indices.stop))
            yield own, Stretch(own, page, slice(first, first + len(own))) if page.is_regular[first] else None
            index = own.stop

    def _built_page(self, indices: range) -> Page:
        numbers = np.arange(indices.start, indices.stop, dtype=np.int64)
        corners, columns = np.zeros((len(indices), self._rank), np.int64), []
        is_regular = np.ones(len(indices), bool)
        for number, (axis, starts) in enumerate(self._starts.items()):
            column = _column(numbers // math.prod(self._counts[number + 1 :]), self._counts[number])
            corners[:, axis] = starts(column.positions)[column.choice]
            columns.append(column)
            is_regular &= corners[:, axis] != IRREGULAR
        is_last = np.append(is_regular[1:] != is_regular[:-1], True) | ((numbers + 1) % self._period == 0)
        stops = np.minimum.accumulate(np.where(is_last, numbers + 1, indices.stop)[::-1])[::-1]
        return Page(indices, columns, corners, is_regular, stops)


def _column(turns: np.ndarray, count: int) -> Column:
    """`turns` counts the steps taken along an axis, without wrapping."""
    first, last = int(turns[0]), int(turns[-1])
    if last - first >= count - 1:
        return Column(tuple(range(count)), turns % count)
    return Column(tuple(turn % count for turn in range(first, last + 1)), turns - first)


def _table(start: Callable[[int], int], positions: Sequence[int]) -> np.ndarray:
    return np.array([start(position) for position in positions], np.int64)
