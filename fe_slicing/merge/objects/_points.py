"""The merger of points."""

from typing import Any

import numpy as np

from fe_slicing.errors import SlicingError
from fe_slicing.geometry._piece import Piece
from fe_slicing.merge._base import MergeContext
from fe_slicing.merge.objects import _mistakes as mistakes
from fe_slicing.merge.objects._collecting import RecordMerger
from fe_slicing.merge.objects._entries import shifted_points
from fe_slicing.merge.objects._found import Found
from fe_slicing.merge.objects._records import Columns
from fe_slicing.merge.objects._seams import axis_with_bare_cores, wrapping_axes


class PointMerger(RecordMerger):
    def __init__(self, context: MergeContext, format: str, name: Any, check: bool) -> None:
        super().__init__(context, format, "points", name, 1, check)
        self._wrapping: list[int] = []

    def check_plan(self) -> None:
        halos = self.context.halos
        axes = [
            axis for axis in sorted(self.axes) if halos.get(axis) != 0
        ]  # With halo=0, the caller asks for no context.
        if (axis := axis_with_bare_cores(self.context, axes)) is not None:
            raise SlicingError(
                f"the pieces do not overlap on axis {axis}, so an object on a border would give a point in each of "
                "them. Give the slicer an overlap or a halo. If the model needs no context, as for single cells, say "
                "so with a HaloSlicer and halo=0."
            )
        self._wrapping = wrapping_axes(self.context, axes, needs_both_ends=True)

    def keeps(self, piece: Piece, sample: int) -> bool:
        return bool(piece.core[0].start <= sample < piece.core[0].stop)

    def merged(self, found: Found, coordinates: np.ndarray) -> tuple[np.ndarray, np.ndarray, Columns]:
        found.refuse_flips("points")
        if self.check:
            mistakes.refuse_normalised_points(found, coordinates)
            mistakes.refuse_resized(found, coordinates, coordinates, self.format)
            mistakes.refuse_boxes_beside_points(found, self.name_in(found.columns))
        origins, whole = found.origins, np.array([self.context.shape[at] for at in self.axes])
        points, (starts, stops) = coordinates + origins, found.bounds("core")
        # A point beyond the input is its last cell's, unless the piece has padding there: then it is the padding's.
        is_padding = ((points <= -0.5) & (origins < 0)) | ((points >= whole) & (origins + found.lengths > whole))
        for column in map(self.axes.index, self._wrapping):
            is_padding[:, column] |= points[:, column] < 0  # The piece at the other end has it.
        cells = points.clip(0, whole - 1)
        rows = np.flatnonzero(((starts <= cells) & (cells < stops) & ~is_padding).all(1))
        is_index = found.columns[name := self.name_in(found.columns)].dtype.kind in "iu"
        return rows, points[rows].clip(0, whole - is_index), shifted_points(found, (), [name], rows, whole.max())
