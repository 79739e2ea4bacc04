"""The merger of boxes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fe_slicing.errors import SlicingError
from fe_slicing.merge._base import MergeContext
from fe_slicing.merge.objects import _mistakes as mistakes
from fe_slicing.merge.objects._collecting import RecordMerger
from fe_slicing.merge.objects._entries import kinds_of, scores_of, shifted_points
from fe_slicing.merge.objects._found import Found
from fe_slicing.merge.objects._graphs import meeting
from fe_slicing.merge.objects._matching import objects_among
from fe_slicing.merge.objects._records import Columns
from fe_slicing.merge.objects._rule import Sightings
from fe_slicing.merge.objects._seams import axis_without_overlap, windows_of, wrapping_axes

FORMATS = ("xyxy", "xywh", "cxcywh", "ijij")


class BoxOptions(NamedTuple):
    """The arguments of BoxUnslicer, which explains them."""

    format: str
    boxes: Any
    scores: Any
    labels: Any
    points: Sequence[Any]
    threshold: float | None
    check: bool


class BoxMerger(RecordMerger):
    def __init__(self, context: MergeContext, options: BoxOptions) -> None:
        super().__init__(context, options.format, "boxes", options.boxes, 2, options.check)
        self._options = options

    def check_plan(self) -> None:
        if self._options.threshold is None:
            return
        if (axis := axis_without_overlap(self.context, windows_of(self.context), self.axes)) is not None:
            raise SlicingError(
                f"the pieces do not overlap on axis {axis}, so an object on a border would come back in parts. Give "
                "the slicer an overlap or a halo; or pass threshold=None, which only shifts the boxes."
            )
        self.wrapping = wrapping_axes(self.context, self.axes)

    def merged(self, found: Found, coordinates: np.ndarray) -> tuple[np.ndarray, np.ndarray, Columns]:
        options, whole = self._options, self.whole
        low, high = self._corners_of(coordinates)
        if self.check:
            mistakes.refuse_normalised_boxes(found, low, high)
            mistakes.refuse_resized(found, low, high, self.format)
        if (flips := found.is_flipped).any():
            low, high = np.where(flips, 1 - high, low), np.where(flips, 1 - low, high)
        low, high = low + found.origins, high + found.origins
        (starts, stops), padded = found.windows, found.padded
        pads_start, pads_stop = padded[0] < starts, padded[1] > stops
        # A box is clipped to its window where the piece is padded. Elsewhere it may overhang, as far as the input goes.
        bounds = np.where(pads_start, starts, 0), np.where(pads_stop, stops, whole)
        is_in_padding = (pads_start & (low < starts)) | (pads_stop & (high > stops))
        rows, uncut = np.flatnonzero(~_are_outside(low, high, *bounds, is_in_padding)), (low, high)
        low, high = (corner.clip(*bounds)[rows] for corner in uncut)
        taken = [options.boxes, options.scores, options.labels, *options.points]
        if options.threshold is not None and len(rows):
            kinds, scores = kinds_of(found, options.labels, taken), scores_of(found, options.scores, taken)
            for axis in self.wrapping:
                _refuse_crossing(uncut[0][rows], uncut[1][rows], kinds[rows], axis, self.axes.index(axis), whole)
            columns = (column[rows] for column in (starts, stops, found.part_numbers, found.samples, kinds, scores))
            chosen, low, high = objects_among(Sightings(low, high, *columns), whole, options.threshold)
            rows = rows[chosen]
        return rows, self._formatted(low, high), shifted_points(found, options.points, taken, rows, whole.max())

    def _corners_of(self, coordinates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        first, second = np.hsplit(coordinates, 2)
        low = first - second / 2 if self.format == "cxcywh" else first
        high = low + second if self.format.endswith("wh") else second
        if len(rows := np.flatnonzero((high < low).any(1))):
            raise SlicingError(
                f"the box {coordinates[rows[0]].tolist()} ends before it starts, if it has format={self.format!r}. "
                f"Give the model's format, of {list(FORMATS)}."
            )
        return low, high

    def _formatted(self, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        first = (low + high) / 2 if self.format == "cxcywh" else low
        return np.hstack([first, high - low if self.format.endswith("wh") else high])


def _are_outside(
    low: np.ndarray, high: np.ndarray, start: np.ndarray, stop: np.ndarray, is_in_padding: np.ndarray
) -> np.ndarray:
    """Which boxes lie beyond these bounds; or lie mostly in the padding, with less than a cell inside."""
    is_sliver = np.minimum(high, stop) - np.maximum(low, start) < np.minimum(1, (high - low) / 2)
    return np.any((low >= stop) | ((high <= start) & (low < start)) | (is_in_padding & is_sliver), 1)


def _refuse_crossing(
    low: np.ndarray, high: np.ndarray, kinds: np.ndarray, axis: int, column: int, whole: np.ndarray
) -> None:
    """Refuse a box that goes on past the end of an axis that wraps around, into a box at the other end."""
    length = whole[column]
    turn, starts, stops = length * (np.arange(len(whole)) == column), low[:, column], high[:, column]
    for crosses, is_opposite, shift in (
        (starts <= -1, stops > length - 1, turn),
        (stops >= length + 1, starts < 1, -turn),
    ):
        corners = (np.vstack([own[crosses] + shift, own[is_opposite].clip(0, whole)]) for own in (low, high))
        first, second = meeting(next(corners), next(corners), np.append(kinds[crosses], kinds[is_opposite]))
        if ((first < crosses.sum()) & (second >= crosses.sum())).any():
            raise SlicingError(
                f"an object goes across the two ends of axis {axis}, which pad_mode='wrap' makes neighbours, and no "
                "box inside the input can describe it. Pass threshold=None for the parts that each piece saw, or "
                "use InstanceUnslicer. If the input does not wrap around, use another pad_mode."
            )
