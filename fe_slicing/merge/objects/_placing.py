"""Moving boxes into the whole input with their angles and points, and uniting those for each object."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from fe_slicing.merge.objects import _keypoints as keypoints
from fe_slicing.merge.objects import _polygons as polygons
from fe_slicing.merge.objects._found import Found
from fe_slicing.merge.objects._matching import Objects
from fe_slicing.merge.objects._records import Columns
from fe_slicing.merge.objects._shapes import Bounds


@dataclass(frozen=True)
class Placed:
    """The boxes that do not lie in padding, in the whole input's coordinates.

    Attributes:
        rows: Their rows among all that were found. The other attributes have a row for each of these.
        boxes: Their upright boxes, clipped to the input and to where their piece's padding begins.
        unclipped: The same before clipping.
        origins: Where their pieces begin.
        windows: Their pieces' windows, without an end where the input ends.
        rotated: Their "xywhr" rows, if that is the format.
        points: The entries that hold points.
        corner_names: Those of the entries that hold the boxes' corners.
        outlines: Their polygons, if they are rotated or have corners.
    """

    rows: np.ndarray
    boxes: Bounds
    unclipped: Bounds
    origins: np.ndarray
    windows: Bounds
    rotated: np.ndarray | None
    points: dict[Any, np.ndarray]
    corner_names: list[Any]
    outlines: polygons.Polygons | None

    @classmethod
    def of(
        cls,
        found: Found,
        boxes: Bounds,
        rotated: np.ndarray | None,
        points: dict[Any, np.ndarray],
        whole: np.ndarray,
        shapely: Callable[[], Any],
    ) -> "Placed":
        """Place the boxes that were found.

        `boxes` and `rotated` count cells of their pieces, while `points` are shifted already. `whole` has the input's
        lengths. `shapely` imports Shapely, and is called only if there are polygons.
        """
        (low, high), flips, origins = boxes, found.is_flipped, found.origins
        unclipped = Bounds(np.where(flips, 1 - high, low) + origins, np.where(flips, 1 - low, high) + origins)
        (starts, stops), padded = found.windows, found.padded
        # A box is clipped to its window where the piece is padded. Elsewhere it may overhang, as far as the input goes.
        limits = Bounds(np.where(padded[0] < starts, starts, -np.inf), np.where(padded[1] > stops, stops, np.inf))
        bounds = limits.common(Bounds(0 * whole, whole))
        boxes = Bounds(*(corner.clip(*bounds) for corner in unclipped))
        is_kept = ~_are_outside(unclipped, bounds, limits)
        names = [n for n, own in points.items() if not keypoints.are_keypoints(n) and polygons.are_corners(own, boxes)]
        rotated = None if rotated is None else _rotated_in_whole(rotated, flips, origins)
        corners = polygons.corners_of(rotated) if rotated is not None else points[names[0]] if names else None
        if corners is not None:
            is_kept &= ~polygons.lie_beyond(shapely(), corners, limits)
        rows = np.flatnonzero(is_kept)
        windows = Bounds(np.where(starts > 0, starts, -np.inf), np.where(stops < whole, stops, np.inf))
        return cls(
            *(rows, boxes.at(rows), unclipped.at(rows), origins[rows], windows.at(rows)),
            None if rotated is None else rotated[rows],
            {name: own[rows] for name, own in points.items()},
            names,
            None if corners is None else polygons.Polygons(shapely(), boxes.at(rows), corners[rows], limits.at(rows)),
        )

    def united(self, objects: Objects, given: Columns, longest: int) -> tuple[np.ndarray | None, Columns]:
        """The objects' "xywhr" rows, if that is the format; and the entries that go with their points.

        `given` has the model's entries, and `longest` is the input's greatest length.
        """
        rectangles = {} if self.outlines is None else self.outlines.rectangles(objects.members, self.windows)
        rotated, changed = None if self.rotated is None else self.rotated[objects.kept], Columns()
        if self.rotated is not None and rotated is not None and rectangles:
            convention = polygons.convention_of(self.rotated)
            for row, corners in rectangles.items():
                rotated[row] = polygons.row_like(corners, rotated[row, 4], convention)
        for name, points in self.points.items():
            if name in self.corner_names:
                united = points[objects.kept]
                for row, corners in rectangles.items():
                    united[row] = polygons.ordered_like(corners, united[row])
            else:
                united = self._keypoints(name, objects, given, changed)
            changed[name] = keypoints.as_given(united, given[name], longest)
        return rotated, changed

    def _keypoints(self, name: Any, objects: Objects, given: Columns, changed: Columns) -> np.ndarray:
        """Each point from the fragment that saw it best. Any entry with the points' scores is added to `changed`."""
        points, scores = self.points[name], given.get(scores_name := "_".join([str(name), "scores"]))
        scores = scores[self.rows] if scores is not None and scores.shape[1:] == points.shape[1:2] else None
        sources = keypoints.best_sources(points, scores, self.origins, self.windows, objects.members)
        if scores is not None:
            changed[scores_name] = scores[sources, np.arange(points.shape[1])]
        return points[sources, np.arange(points.shape[1])]


def _rotated_in_whole(rows: np.ndarray, flips: np.ndarray, origins: np.ndarray) -> np.ndarray:
    centres, is_mirrored = np.where(flips, 1 - rows[:, :2], rows[:, :2]) + origins, flips[:, :1] != flips[:, 1:]
    return np.hstack([centres, rows[:, 2:4], np.where(is_mirrored, -rows[:, 4:], rows[:, 4:])])


def _are_outside(boxes: Bounds, bounds: Bounds, limits: Bounds) -> np.ndarray:
    """Which boxes lie beyond `bounds`; or lie mostly in the padding past `limits`, with less than a cell inside."""
    (low, high), (start, stop) = boxes, bounds
    is_sliver = np.minimum(high, stop) - np.maximum(low, start) < np.minimum(1, (high - low) / 2)
    is_in_padding = (low < limits.low) | (high > limits.high)
    return np.any((low >= stop) | ((high <= start) & (low < start)) | (is_in_padding & is_sliver), 1)
