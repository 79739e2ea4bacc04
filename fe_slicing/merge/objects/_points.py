"""The merger of points."""

from typing import Any

import numpy as np

from fe_slicing.errors import SlicingError
from fe_slicing.geometry._piece import Piece
from fe_slicing.merge._base import MergeContext
from fe_slicing.merge.objects._collecting import Found, RecordMerger
from fe_slicing.merge.objects._records import Columns


def refuse_flips(found: Found, what: str) -> None:
    if (found.origins > found.bounds("window")[0]).any():
        raise SlicingError(
            f"{what} cannot be flipped back: there is no telling whether they count cells or their edges, nor which "
            "of them would change sides. Leave out the flips, or merge them in the model."
        )


class PointMerger(RecordMerger):
    def __init__(self, owner: object, context: MergeContext, format: str, name: Any) -> None:
        super().__init__(owner, context, format, "points", name, 1)

    def keeps(self, piece: Piece, sample: int) -> bool:
        return bool(piece.core[0].start <= sample < piece.core[0].stop)

    def merged(self, found: Found, coordinates: np.ndarray) -> tuple[np.ndarray, np.ndarray, Columns]:
        refuse_flips(found, "points")
        self.warn_of_strays(found, coordinates, coordinates)
        origins, whole = found.origins, np.array([self.context.shape[at] for at in self.axes])
        points, (starts, stops) = coordinates + origins, found.bounds("core")
        # A point beyond the input is its last cell's, unless the piece has padding there: then it is the padding's.
        is_padding = ((points <= -0.5) & (origins < 0)) | ((points >= whole) & (origins + found.lengths > whole))
        cells = points.clip(0, whole - 1)
        rows = np.flatnonzero(((starts <= cells) & (cells < stops) & ~is_padding).all(1))
        is_index = found.columns[self.name_in(found.columns)].dtype.kind in "iu"
        return rows, points[rows].clip(0, whole - is_index), {}
