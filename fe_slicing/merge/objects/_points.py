"""The merger of points."""

from dataclasses import replace
from typing import Any

import numpy as np

from fe_slicing.errors import SlicingError
from fe_slicing.merge._base import MergeContext
from fe_slicing.merge.objects import _mistakes as mistakes
from fe_slicing.merge.objects._collecting import RecordMerger
from fe_slicing.merge.objects._entries import shifted_points
from fe_slicing.merge.objects._flips import SAME_POINT, agreed_points, flipped_in
from fe_slicing.merge.objects._found import Found
from fe_slicing.merge.objects._records import Columns
from fe_slicing.merge.objects._seams import axis_with_bare_cores, wrapping_axes

_FEWEST_TO_JUDGE = 8


class PointMerger(RecordMerger):
    sample_span = "core"

    def __init__(self, context: MergeContext, format: str, name: Any, check: bool) -> None:
        super().__init__(context, format, "points", name, 1, check)

    def check_plan(self) -> None:
        halos = self.context.halos
        axes = [axis for axis in sorted(self.axes) if halos.get(axis) != 0]  # halo=0 says that no context is needed.
        if (axis := axis_with_bare_cores(self.context, axes)) is not None:
            raise SlicingError(
                f"the pieces do not overlap on axis {axis}, so an object on a border would give a point in each of "
                "them. Give the slicer an overlap or a halo. If the model needs no context, as for single cells, say "
                "so with a HaloSlicer and halo=0."
            )
        self.wrapping = wrapping_axes(self.context, axes, needs_both_ends=True)

    def merged(self, found: Found, coordinates: np.ndarray) -> tuple[np.ndarray, np.ndarray, Columns]:
        if self.check:
            mistakes.refuse_normalised_points(found, coordinates)
            mistakes.refuse_resized(found, coordinates, coordinates, self.format)
            mistakes.refuse_boxes_beside_points(found, self.name_in(found.columns))
        points, whole = found.origins + np.where(found.is_flipped, -coordinates, coordinates), self.whole
        (starts, stops), (padded_starts, padded_stops) = found.bounds("core"), found.padded
        # A point beyond the input belongs to the nearest cell, unless it lies in the piece's padding.
        is_padding = ((points <= -0.5) & (padded_starts < 0)) | ((points >= whole) & (padded_stops > whole))
        for column in map(self.axes.index, self.wrapping):
            is_padding[:, column] |= points[:, column] < 0  # The piece at the other end has it.
        cells = points.clip(0, whole - 1)
        rows = np.flatnonzero(((starts <= cells) & (cells < stops) & ~is_padding).all(1))
        rows = self._agreed(found, points, rows)
        is_index = found.columns[name := self.name_in(found.columns)].dtype.kind in "iu"
        return rows, points[rows].clip(0, whole - is_index), shifted_points(found, (), [name], rows, whole.max())

    def _agreed(self, found: Found, points: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Under flips, keep one row for each point that at least half of the views found."""
        views = list(dict.fromkeys(flipped_in(self.context.piece(index)) for index in self.context.indices))
        # A flip of an axis of length 1 repeats another view. Only the first piece at each place counts.
        firsts: dict[str, int] = {}
        pieces = [part.piece for part in found.parts]
        is_first = [firsts.setdefault(repr(replace(piece, index=0)), piece.index) == piece.index for piece in pieces]
        rows = rows[found.each(is_first)[rows].astype(bool)]
        if len(views) == 1 or not len(rows):
            return rows
        numbers = found.each([views.index(flipped_in(part.piece)) for part in found.parts])
        kept, share = agreed_points(points[rows], numbers[rows], found.samples[rows], len(views))
        if self.check and share < 0.5 and len(rows) >= _FEWEST_TO_JUDGE:
            raise SlicingError(
                f"most points are not found within {SAME_POINT} cells of the same place when the piece is flipped, so "
                "they would be lost. Check `format`, or leave out the flips. To keep only the points that the flips "
                "agree on, pass check=False."
            )
        return rows[kept]
