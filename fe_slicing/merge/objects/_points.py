"""The merger of points."""

from dataclasses import replace
from typing import Any

import numpy as np

from fe_slicing.errors import SlicingError
from fe_slicing.merge._base import MergeContext
from fe_slicing.merge.objects import _mistakes as mistakes
from fe_slicing.merge.objects._collecting import RecordMerger
from fe_slicing.merge.objects._flips import SAME_POINT, agreed_points, flipped_in
from fe_slicing.merge.objects._found import Found
from fe_slicing.merge.objects._graphs import connected, largest_in_sets, meeting, rejoined, repeated
from fe_slicing.merge.objects._keypoints import as_given, shifted_points
from fe_slicing.merge.objects._records import Columns
from fe_slicing.merge.objects._seams import axis_with_bare_cores, bare_ends, refuse_chain, wrapping_axes
from fe_slicing.merge.objects._shapes import Bounds

_FEWEST_TO_JUDGE = 8
_ERROR = 1  # In cells, on each axis: a piece may place a point less than this far from where it is.
_BAND = 4 * _ERROR  # Points this near a core's border are matched. That takes in the twin of each one in doubt.


class PointMerger(RecordMerger):
    sample_span = "core"

    def __init__(self, context: MergeContext, format: str, name: Any, check: bool) -> None:
        super().__init__(context, format, "points", name, 1, check)

    def check_plan(self) -> None:
        refuse_chain(self.context, "points")
        halos = self.context.halos
        axes = [axis for axis in sorted(self.axes) if halos.get(axis) != 0]  # halo=0 says that no context is needed.
        if (axis := axis_with_bare_cores(self.context, axes)) is not None:
            raise SlicingError(
                f"the pieces do not overlap on axis {axis}, so an object on a border would give a point in each of "
                "them. Give the slicer an overlap or a halo. If the model needs no context, as for single cells, say "
                "so with a HaloSlicer and halo=0."
            )
        self.wrapping = wrapping_axes(self.context, axes, needs_both_ends=True)

    def refuse_mistakes(self, found: Found, coordinates: np.ndarray) -> None:
        mistakes.refuse_normalised_points(found, coordinates)
        mistakes.refuse_resized(found, coordinates, coordinates, self.format)
        mistakes.refuse_boxes_beside_points(found, self.name_in(found.columns))

    def reaches(self, found: Found, coordinates: np.ndarray, column: int) -> np.ndarray:
        """Points that may be matched wait for each other: those near a core's border, and under flips any."""
        points, (low, high) = _in_whole(found, coordinates), found.bounds("core")
        is_near = np.abs(np.minimum(points - low, high - points).min(1)) <= _BAND + _ERROR
        has_flips = any(flipped_in(self.context.piece(index)) for index in self.context.indices)
        rows, near = np.flatnonzero(is_near | has_flips), SAME_POINT if has_flips else 2 * _ERROR
        a, b = (rows[own] for own in meeting(points[rows], points[rows] + near, found.samples[rows]))
        differ = found.part_numbers[a] != found.part_numbers[b]
        return largest_in_sets(points[:, column] + near + _BAND, connected(len(points), a[differ], b[differ]))

    def merged(self, found: Found, coordinates: np.ndarray) -> tuple[np.ndarray, np.ndarray, Columns]:
        points, whole = _in_whole(found, coordinates), self.whole
        views = list(dict.fromkeys(flipped_in(self.context.piece(index)) for index in self.context.indices))
        numbers = found.each([views.index(flipped_in(part.piece)) for part in found.parts])
        rows = self._once_each(found, points, self._real(found, points), numbers)
        wraps = np.isin(self.axes, self.wrapping)
        points = np.where(wraps, points % whole, points)
        rows = self._agreed(found, points, rows, numbers, len(views))
        is_index = found.columns[name := self.name_in(found.columns)].dtype.kind in "iu"
        others = shifted_points(found, (), [name]).items()
        changed = {other: as_given(own[rows], found.columns[other], whole.max()) for other, own in others}
        return rows, points[rows].clip(0, whole - is_index), changed

    def _real(self, found: Found, points: np.ndarray) -> np.ndarray:
        """The rows that do not lie in padding, unless that wraps around."""
        (starts, stops), padded = found.windows, found.padded
        is_padding = ((points <= starts - 0.5) & (padded[0] < starts)) | ((points >= stops) & (padded[1] > stops))
        # A flip of an axis of length 1 repeats another view. Only the first piece at each place counts.
        firsts: dict[str, int] = {}
        pieces = [part.piece for part in found.parts]
        is_first = [firsts.setdefault(repr(replace(piece, index=0)), piece.index) == piece.index for piece in pieces]
        return np.flatnonzero(found.each(is_first) & ~(is_padding & ~np.isin(self.axes, self.wrapping)).any(1))

    def _once_each(self, found: Found, points: np.ndarray, rows: np.ndarray, views: np.ndarray) -> np.ndarray:
        """Of these rows, one for each point and view: that of the piece whose core holds the point.

        Near a core's border, two pieces may each put a point on their own side, or each on the other's. So points
        there are matched first.
        """
        wraps = np.isin(self.axes, self.wrapping)
        windows = Bounds(*np.where(wraps, found.padded, found.windows))
        # A point beyond its window belongs to the nearest cell, since no other piece need have seen it.
        cells, cores = points.clip(windows.low, windows.high - 0.5), Bounds(*found.bounds("core"))
        is_owned = np.all((cores.low <= cells) & (cells < cores.high), 1)
        depths = np.minimum(cells - cores.low, cores.high - 0.5 - cells).min(1)
        is_near = (np.abs(depths) <= _BAND)[rows]
        near, kinds = rows[is_near], found.samples * (views.max() + 1) + views
        roots, a, b = _same_points(found, near, points, windows, kinds, self.whole * wraps)
        order = np.lexsort((-depths[near], ~is_owned[near], roots))
        best = order[np.diff(roots[order], prepend=-1) != 0]
        # A point that no piece claims is real if the piece whose core holds it saw it too, or could not have seen it.
        is_real = np.zeros(len(near), bool)
        for one, other in ((a, b), (b, a)):
            own, (low, high) = np.where(wraps, cells[near[one]] % self.whole, cells[near[one]]), cores.at(near[other])
            is_real[roots[one[(roots[one] == roots[other]) & np.all((low <= own) & (own < high), 1)]]] = True
        low, high = self._with_unseen_cells(cores.at(near[best]))
        is_kept = is_real[roots[best]] | np.all((low <= cells[near[best]]) & (cells[near[best]] < high), 1)
        return np.sort(np.concatenate([rows[~is_near & is_owned[rows]], near[best[is_kept]]]))

    def _with_unseen_cells(self, cores: Bounds) -> Bounds:
        """The cores, made wider by the model's error wherever the neighbour does not see across the border.

        A core's first cell is at its start, so a point may lie just under the error before that. Its last cell is at
        least half a cell before its stop.
        """
        starts, stops = bare_ends(self.context)
        low, high = (
            np.transpose([np.isin(own[:, n], ends[at]) for n, at in enumerate(self.axes)])
            for own, ends in ((cores.low, stops), (cores.high, starts))
        )
        return Bounds(cores.low - 0.999 * _ERROR * low, cores.high + (_ERROR - 0.5) * high)

    def _agreed(self, found: Found, points: np.ndarray, rows: np.ndarray, views: np.ndarray, count: int) -> np.ndarray:
        """Under flips, keep one row for each point that at least half of the `count` views found."""
        if count == 1 or not len(rows):
            return rows
        kept, share = agreed_points(points[rows], views[rows], found.samples[rows], count)
        if self.check and share < 0.5 and len(rows) >= _FEWEST_TO_JUDGE:
            raise SlicingError(
                f"most points are not found within {SAME_POINT} cells of the same place when the piece is flipped, so "
                "they would be lost. Check `format`, or leave out the flips. To keep only the points that the flips "
                "agree on, pass check=False."
            )
        return rows[kept]


def _in_whole(found: Found, coordinates: np.ndarray) -> np.ndarray:
    return found.origins + np.where(found.is_flipped, -coordinates, coordinates)


def _same_points(
    found: Found, rows: np.ndarray, points: np.ndarray, windows: Bounds, kinds: np.ndarray, periods: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each of `rows`, the position of one row that stands for its point; and the pairs of positions that are near.

    The nearest points match first. `periods` has the length of each axis that wraps around, and 0 for the others.
    """
    # On an axis that wraps, the points near its end are moved to just before its start.
    turns = periods * (points[rows] > periods - _BAND - 1)
    points, windows = points[rows] - turns, Bounds(*(corner[rows] - turns for corner in windows))
    pieces = found.part_numbers[rows] * 2 ** len(periods) + (turns > 0) @ 2 ** np.arange(len(periods))
    a, b = meeting(points - _ERROR, points + _ERROR, kinds[rows])
    low, high = windows.at(a).common(windows.at(b))  # Both pieces must be able to have seen both points.
    is_shared = (
        (low < high)
        & (low - _ERROR < np.minimum(points[a], points[b]))
        & (np.maximum(points[a], points[b]) < high + _ERROR - 0.5)
    )
    a, b = np.array([a, b])[:, is_shared.all(1) & (pieces[a] != pieces[b])]
    # Two objects of different classes may lie at one place, so rows that have the same classes go first.
    classes = (own[rows] for own in found.columns.values() if own.ndim == 1 and own.dtype.kind in "biuSU")
    strengths = 100 * sum(own[a] == own[b] for own in classes) - np.square(points[a] - points[b]).sum(1)
    roots, listed = connected(len(rows), a, b), pieces.tolist()

    def may_join(ones: list[int], others: list[int], match: tuple[int, int]) -> bool:
        return {listed[x] for x in ones}.isdisjoint([listed[y] for y in others])

    return rejoined(roots, repeated(roots, pieces), a, b, strengths, may_join), a, b
