"""The merger of boxes."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fe_slicing.errors import SlicingError
from fe_slicing.merge._base import MergeContext
from fe_slicing.merge.objects import _keypoints as keypoints
from fe_slicing.merge.objects import _mistakes as mistakes
from fe_slicing.merge.objects import _polygons as polygons
from fe_slicing.merge.objects._collecting import RecordMerger
from fe_slicing.merge.objects._crops import Masks, cropped
from fe_slicing.merge.objects._entries import entry_of, kinds_of, scores_of, texts_of
from fe_slicing.merge.objects._found import Found, Part, widened
from fe_slicing.merge.objects._graphs import meeting
from fe_slicing.merge.objects._matching import Objects, objects_among, reaches_of
from fe_slicing.merge.objects._placing import Placed
from fe_slicing.merge.objects._records import Columns
from fe_slicing.merge.objects._rule import Sightings
from fe_slicing.merge.objects._seams import axis_without_overlap, windows_by_pass, wrapping_axes
from fe_slicing.merge.objects._shapes import Bounds, Shapes

FORMATS = ("xyxy", "xywh", "cxcywh", "xywhr", "ijij")


class BoxOptions(NamedTuple):
    """The arguments of BoxUnslicer, which explains them."""

    format: str
    boxes: Any
    scores: Any
    labels: Any
    masks: Any
    points: Sequence[Any]
    threshold: float | None
    check: bool


class BoxMerger(RecordMerger):
    """Merges boxes with their masks and points. `shapely` is a function that imports Shapely, which is optional."""

    def __init__(self, context: MergeContext, options: BoxOptions, shapely: Callable[[], Any]) -> None:
        super().__init__(context, options.format, "boxes", options.boxes, 2, options.check)
        self._options, self._is_rotated = options, options.format == "xywhr"
        self._taken = [options.boxes, options.scores, options.labels, options.masks, *options.points]
        self.masks, self._shapely = options.masks, shapely
        if self._is_rotated:  # If Shapely is missing, say so now, and not after the last piece.
            shapely()

    @property
    def width(self) -> int:
        return super().width + self._is_rotated

    def check_plan(self) -> None:
        if self._options.threshold is None:
            return
        for windows in windows_by_pass(self.context):
            if (axis := axis_without_overlap(self.context, windows, self.axes)) is not None:
                raise SlicingError(
                    f"the pieces do not overlap on axis {axis}, so an object on a border would come back in parts. "
                    "Give the slicer an overlap or a halo; or pass threshold=None, which only shifts the boxes."
                )
        self.wrapping = wrapping_axes(self.context, self.axes)

    def kept_of(self, columns: Columns, part: Part) -> Columns:
        """Masks are cropped as they come, so that memory follows the objects and not the pieces."""
        if self.masks not in columns or None in columns:
            return columns
        coordinates = np.nan_to_num(columns[self._options.boxes].astype(float), posinf=0, neginf=0)  # Refused later.
        crops = cropped(self.masks, columns[self.masks], self._upright(coordinates), part, self.axes)
        return {**columns, self.masks: crops}

    def _placed(self, found: Found, coordinates: np.ndarray) -> tuple[Placed, Masks | None]:
        boxes, points = self._upright(coordinates), keypoints.shifted_points(found, self._options.points, self._taken)
        placed = Placed.of(found, boxes, coordinates if self._is_rotated else None, points, self.whole, self._shapely)
        if self.masks is None or (self.masks == "masks" and self.masks not in found.columns):
            return placed, None
        return placed, Masks(placed.boxes, self.axes, self.masks, entry_of(found, "masks", self.masks)[placed.rows])

    def reaches(self, found: Found, coordinates: np.ndarray, column: int) -> np.ndarray:
        (placed, masks), reaches = self._placed(found, coordinates), np.full(len(coordinates), -np.inf)
        if self._options.threshold is None:  # Only the stream's end could change a box, by clipping it.
            overhangs = placed.unclipped.high[:, column] > found.windows[1][placed.rows, column]
            reaches[placed.rows[overhangs]] = placed.unclipped.high[overhangs, column]
        elif len(placed.rows):
            seen, shapes = self._sightings(found, placed), masks or placed.outlines or Shapes(placed.boxes)
            reaches[placed.rows] = reaches_of(seen, shapes, self.whole, self._options.threshold, column)
        return reaches

    def merged(self, found: Found, coordinates: np.ndarray) -> tuple[np.ndarray, np.ndarray, Columns]:
        placed, masks = self._placed(found, coordinates)
        objects = self._objects(found, placed, masks or placed.outlines or Shapes(placed.boxes))
        rotated, changed = placed.united(objects, found.columns, self.whole.max())
        coordinates = self._formatted(objects.boxes) if rotated is None else rotated
        if masks is not None:  # A crop spans its box as the caller gets it, which may be rounded to float32.
            given = coordinates.astype(widened(found.columns[self._options.boxes].dtype, coordinates, self.whole.max()))
            spans = Bounds(*(corner.clip(0, self.whole) for corner in self._upright(given.astype(float))))
            changed[self.masks] = masks.united(objects.members, spans)
        return placed.rows[objects.kept], coordinates, changed

    def refuse_mistakes(self, found: Found, coordinates: np.ndarray) -> None:
        boxes = self._upright(coordinates)
        mistakes.refuse_normalised_boxes(found, *boxes)
        if self._options.threshold is not None:
            mistakes.refuse_seconds(found, boxes.high)
        if self.masks in found.columns and self.masks is not None:
            mistakes.refuse_stray_masks(self.masks, np.array([crop.is_stray for crop in found.columns[self.masks]]))
        if self._is_rotated:  # Its corners may lie far outside a piece that cuts it.
            mistakes.refuse_degrees(coordinates[:, 4])
            boxes = Bounds(coordinates[:, :2], coordinates[:, :2])
        mistakes.refuse_resized(found, *boxes, self.format)

    def _objects(self, found: Found, placed: Placed, shapes: Shapes) -> Objects:
        options, rows = self._options, placed.rows
        if options.threshold is None or not len(rows):
            return Objects(np.arange(len(rows)), placed.boxes, np.arange(len(rows)))
        return objects_among(self._sightings(found, placed), shapes, self.whole, options.threshold)

    def _sightings(self, found: Found, placed: Placed) -> Sightings:
        options, rows = self._options, placed.rows
        kinds, scores = kinds_of(found, options.labels, self._taken), scores_of(found, options.scores, self._taken)
        for axis in self.wrapping:
            _refuse_crossing(*placed.unclipped, kinds[rows], axis, self.axes.index(axis), self.whole)
        texts = texts_of(found, options.labels, self._taken)
        columns = (*found.windows, found.part_numbers, found.samples, kinds, texts, scores, *self._passes(found))
        return Sightings(*placed.boxes, *(column[rows] for column in columns))

    def _passes(self, found: Found) -> tuple[np.ndarray, np.ndarray]:
        """For each box, the rank by size of the slicer that cut its piece; and that size, relative to the smallest."""
        links, longest = [self.context.links(part.piece.index) for part in found.parts], dict[Any, int]()
        for link, part in zip(links, found.parts, strict=True):
            longest[link] = max(longest.get(link, 0), *(part.shape[at] for at in self.axes))
        order = sorted(longest, key=longest.__getitem__)
        return found.each(list(map(order.index, links))), found.each([longest[n] / longest[order[0]] for n in links])

    def _upright(self, coordinates: np.ndarray) -> Bounds:
        """The boxes of rows in this format. For a rotated box, that is the upright one around it."""
        first, second = np.hsplit(coordinates[:, : 2 * len(self.axes)], 2)
        low = first - second / 2 if self.format == "cxcywh" else first
        high = low + second if "wh" in self.format else second
        if len(rows := np.flatnonzero((high < low).any(1))):
            raise SlicingError(
                f"the box {coordinates[rows[0]].tolist()} ends before it starts, if it has format={self.format!r}. "
                f"Give the model's format, of {list(FORMATS)}."
            )
        return polygons.upright_around(polygons.corners_of(coordinates)) if self._is_rotated else Bounds(low, high)

    def _formatted(self, boxes: Bounds) -> np.ndarray:
        first = (boxes.low + boxes.high) / 2 if self.format == "cxcywh" else boxes.low
        return np.hstack([first, boxes.high - boxes.low if self.format.endswith("wh") else boxes.high])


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
