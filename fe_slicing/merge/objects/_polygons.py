"""Rotated boxes, given by an angle or by four corners: comparing them, and fitting one around several."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fe_slicing.merge.objects._shapes import MOSTLY, THINNEST, Bounds, Shapes, share

_UNIT_CORNERS = np.array([[-0.5, -0.5], [0.5, -0.5], [0.5, 0.5], [-0.5, 0.5]])
_SAME_ANGLE = np.radians([2, 12])  # How far a precise detector's angles differ, and a rough one's.


def corners_of(rows: np.ndarray) -> np.ndarray:
    """The corners of "xywhr" rows, with the shape (boxes, 4, 2). With y pointing down, an angle turns clockwise."""
    cos, sin = np.cos(rows[:, 4:]), np.sin(rows[:, 4:])
    along, across = np.moveaxis(_UNIT_CORNERS * rows[:, None, 2:4], -1, 0)
    # Rounded, so that a quarter turn leaves whole numbers whole.
    return rows[:, None, :2] + np.stack([along * cos - across * sin, along * sin + across * cos], -1).round(9)


def upright_around(corners: np.ndarray) -> Bounds:
    return Bounds(corners.min(1), corners.max(1))


def are_corners(points: np.ndarray, boxes: Bounds) -> bool:
    """Whether points are their objects' corners: nearly always four that go round a convex shape, and span the box.

    Keypoints lie inside their box. Corners may reach beyond it, if the box was clipped to its piece.
    """
    if points.shape[1:] != (4, 2) or not np.isfinite(points).all():
        return False
    edges = np.roll(points, -1, 1) - points
    turns = edges[..., 0] * np.roll(edges[..., 1], -1, 1) - edges[..., 1] * np.roll(edges[..., 0], -1, 1)
    is_convex = (turns >= 0).all(1) | (turns <= 0).all(1)
    spanned = upright_around(points).widened(2 + (boxes.high - boxes.low) / 20)
    fits = is_convex & ((spanned.low <= boxes.low) & (spanned.high >= boxes.high)).all(1)
    return bool(fits.mean() >= 0.9 and turns.any())


def lie_beyond(shapely: Any, corners: np.ndarray, limits: Bounds) -> np.ndarray:
    """Which polygons reach beyond their limits, and have less than half a cell inside."""
    spans, found = upright_around(corners), np.zeros(len(corners), bool)
    at = np.flatnonzero(((spans.low < limits.low) | (spans.high > limits.high)).any(1))
    found[at] = Polygons(shapely, spans.at(at), corners[at], limits.at(at)).areas < 0.5
    return found


class Polygons(Shapes):
    """Takes an object to be the polygon between its corners.

    Args:
        shapely: The Shapely module.
        boxes: The objects' upright boxes.
        corners: Their corners, with the shape (objects, 4, 2).
        limits: For each object, the bounds beyond which its piece has only padding.
    """

    are_boxes = False

    def __init__(self, shapely: Any, boxes: Bounds, corners: np.ndarray, limits: Bounds) -> None:
        super().__init__(boxes)
        self._shapely = shapely
        self._corners, self._polygons = corners, shapely.convex_hull(shapely.linestrings(corners))
        is_flat = shapely.area(self._polygons) == 0
        self._polygons[is_flat] = shapely.buffer(self._polygons[is_flat], THINNEST, cap_style="square")
        self._spans = upright_around(corners).thickened()
        self._is_clipped = self._reach_beyond(slice(None), limits)
        self._polygons = self._within(np.arange(len(corners)), limits)
        self._spans = self._spans.common(limits)

    @property
    def areas(self) -> np.ndarray:
        return self._shapely.area(self._polygons)

    def _reach_beyond(self, rows: Any, regions: Bounds) -> np.ndarray:
        return ((self._spans.low[rows] < regions.low) | (self._spans.high[rows] > regions.high)).any(1)

    def _within(self, rows: np.ndarray, regions: Bounds) -> np.ndarray:
        polygons, at = self._polygons[rows], np.flatnonzero(self._reach_beyond(rows, regions))
        low, high = self._spans.at(rows[at]).widened(np.ones(1)).common(regions.at(at))  # A region may be endless.
        polygons[at] = self._shapely.intersection(polygons[at], self._shapely.box(*low.T, *np.maximum(low, high).T))
        return polygons

    def sizes(self, a: np.ndarray, b: np.ndarray, regions: Bounds) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        shapely, one, other = self._shapely, self._within(a, regions), self._within(b, regions)
        return shapely.area(one), shapely.area(other), shapely.area(shapely.intersection(one, other))

    def held(self, a: np.ndarray, b: np.ndarray, regions: Bounds, reach: np.ndarray) -> np.ndarray:
        shapely, found, reach = self._shapely, np.zeros(len(a)), reach.max(1)
        at = np.flatnonzero(shapely.dwithin(self._polygons[a], self._polygons[b], reach))
        own, grown = self._within(a[at], regions.at(at)), shapely.buffer(self._polygons[b[at]], reach[at], quad_segs=1)
        found[at] = share(shapely.area(shapely.intersection(own, grown)), shapely.area(own))
        return found

    def fit_as_fragments(self, a: np.ndarray, b: np.ndarray, regions: Bounds) -> np.ndarray:
        """Whether one lies in the other, and spans it. A piece may cut off a triangle, which fills half its box."""
        a_size, b_size, shared = self.sizes(a, b, regions)
        one, other = (Bounds(*np.hsplit(self._shapely.bounds(self._within(own, regions)), 2)) for own in (a, b))
        reaches = 2 * one.common(other).volumes() >= np.maximum(one.volumes(), other.volumes())
        return reaches & (shared >= MOSTLY * np.minimum(a_size, b_size))

    def rectangles(self, members: Sequence[Sequence[int]], windows: Bounds) -> dict[int, np.ndarray]:
        """By position in `members`, the corners of each object that is united, or has lost a part in padding."""
        changed = (row for row, own in enumerate(members) if len(own) > 1 or self._is_clipped[own[0]])
        found = ((row, self._around(np.array(members[row]), windows.at(np.array(members[row])))) for row in changed)
        return {row: corners for row, corners in found if corners is not None}

    def _around(self, rows: np.ndarray, windows: Bounds) -> np.ndarray | None:
        """The corners of the rectangle that best agrees with some fragments, each inside its piece's window.

        The box of a fragment may have another angle than its object, and then sticks out of it. So beside the smallest
        rectangle around all fragments, rectangles at the angles of the largest ones are tried.
        """
        shapely = self._shapely
        parts = self._within(rows, windows) if len(rows) > 1 else self._polygons[rows]
        if not (smallest := shapely.oriented_envelope(shapely.geometrycollections(parts))).area:
            return None
        points, owners = shapely.get_coordinates(parts, return_index=True)
        tried, corners = [shapely.get_coordinates(smallest)[:4]], self._corners[rows]
        for largest in np.argsort(-shapely.area(parts), kind="stable")[:6] if len(rows) > 1 else ():
            tried += [_along(corners[largest], corners, points, owners, most) for most in _SAME_ANGLE]
        low, high = windows.common(Bounds(points.min(0) - np.ptp(points), points.max(0) + np.ptp(points)))
        seen = shapely.intersection(shapely.polygons(np.array(tried))[:, None], shapely.box(*low.T, *high.T))
        errors = (shapely.area(seen) - 2 * shapely.area(shapely.intersection(seen, parts))).sum(1)
        return tried[int(errors.argmin())]


def _along(leader: np.ndarray, corners: np.ndarray, points: np.ndarray, owners: np.ndarray, most: float) -> np.ndarray:
    """The corners of a rectangle that is parallel to the box `leader`, and spans some fragments.

    A fragment whose box is turned by at most `most` against it counts with all its points. Of any other it is only
    known that the object touches each side of its box somewhere, so the rectangle must just reach each side.

    `corners` has the fragments' boxes. `points` are the vertices of their parts inside their windows, and `owners` has
    the fragment of each vertex.
    """
    sides = np.vstack([leader[1] - leader[0], corners[:, 1] - corners[:, 0]])
    angle, *angles = np.arctan2(sides[:, 1], sides[:, 0])
    is_parallel = np.abs((np.array(angles) - angle + np.pi / 4) % (np.pi / 2) - np.pi / 4) <= most
    axes = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    own, turned = points[is_parallel[owners]] @ axes.T, corners[~is_parallel] @ axes.T
    following = np.roll(turned, 1, 1)
    low = np.vstack([own, *np.maximum(turned, following)]).min(0)
    high = np.vstack([own, *np.minimum(turned, following)]).max(0)
    return ((low + high) / 2 + _UNIT_CORNERS * (high - low)) @ axes


def row_like(corners: np.ndarray, angle: float, given: np.ndarray) -> np.ndarray:
    """The "xywhr" row of a rectangle, with the angle nearest to `angle` that follows the model's convention.

    A quarter turn with the sides swapped is the same rectangle. `given` has the least and the greatest angle that the
    model gave, and then whether its widths are never below its heights, and never above them.
    """
    side, other = corners[1] - corners[0], corners[2] - corners[1]
    own = np.arctan2(side[1], side[0])
    turns = round((angle - own) / (np.pi / 2)) + np.arange(-2, 3)
    angles, sizes = own + turns * np.pi / 2, np.hypot(*np.transpose([side, other]))
    widths, heights = sizes[turns % 2], sizes[1 - turns % 2]
    least, most, is_wide, is_tall = given
    breaks_order = (is_wide > is_tall) & (widths < heights) | (is_tall > is_wide) & (widths > heights)
    best = np.lexsort((np.abs(angles - angle), np.maximum(least - angles, angles - most).clip(0), breaks_order))[0]
    return np.array([*corners.mean(0), widths[best], heights[best], angles[best]])


def convention_of(rows: np.ndarray) -> np.ndarray:
    """What `row_like` needs to know of all the model's "xywhr" rows."""
    widths, heights, angles = rows[:, 2:].T
    return np.array([angles.min(), angles.max(), (widths >= heights).all(), (widths <= heights).all()])


def ordered_like(corners: np.ndarray, like: np.ndarray) -> np.ndarray:
    """A rectangle's corners, starting at the same side and going round the same way as the corners `like`."""

    def directions(points: np.ndarray) -> np.ndarray:
        edges = np.roll(points, -1, 0) - points
        return edges / np.hypot(*edges.T).clip(THINNEST)[:, None]

    orders = [np.roll(own, step, 0) for own in (corners, corners[::-1]) for step in range(4)]
    return max(orders, key=lambda own: (directions(own) * directions(like)).sum())
