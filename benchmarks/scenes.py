"""Seeded crowds of objects, a detector that reports what a window shows of them, and a score."""

import math

import numpy as np
import shapely
from scipy import ndimage
from scipy.optimize import linear_sum_assignment
from shapely import affinity
from skimage.segmentation import expand_labels

SHAPE = (1200, 1600)


def crowd(seed):
    """253 boxes of one class, as "xyxy": 200 of 12 to 90 cells, one inside each of 50 of those, and 3 of 300 to 600."""
    rng = np.random.default_rng(seed)
    sizes = np.concatenate(
        [rng.integers(40, 91, (50, 2)), rng.integers(12, 91, (150, 2)), rng.integers(300, 601, (3, 2))]
    )
    low = rng.integers(0, np.array(SHAPE[::-1]) - sizes + 1)
    inner_sizes = (sizes[:50] * rng.uniform(0.3, 0.6, (50, 2))).astype(int)
    inner = low[:50] + rng.integers(0, sizes[:50] - inner_sizes + 1)
    return np.vstack([np.hstack([low, low + sizes]), np.hstack([inner, inner + inner_sizes])]).astype(float)


def seen_in(window, boxes, rng, are_ellipses=False, noise=0.0):
    """The boxes of the objects' parts in an "xyxy" window, in its coordinates, with a random score and class 0.

    Each side is up to `noise` off. A part that is under a cell thick is not seen.
    """
    start, stop = np.hsplit(np.array(window, float), 2)
    low, high = np.maximum(boxes[:, :2], start), np.minimum(boxes[:, 2:], stop)
    if are_ellipses:  # On one axis, a cap is widest where it is nearest to the centre on the other.
        centres, radii = (boxes[:, :2] + boxes[:, 2:]) / 2, (boxes[:, 2:] - boxes[:, :2]) / 2
        off_centre = ((centres.clip(start, stop) - centres) / radii)[:, ::-1]
        reach = radii * np.sqrt((1 - off_centre**2).clip(0))
        low, high = np.maximum(low, centres - reach), np.minimum(high, centres + reach)
    found = np.hstack([low - start, high - start])[(high - low >= 1).all(1)]
    found = (found + rng.uniform(-noise, noise, found.shape)).clip(0, np.tile(stop - start, 2))
    found = found[(found[:, 2:] > found[:, :2]).all(1)]
    return np.hstack([found, rng.uniform(0.5, 1, (len(found), 1)), np.zeros((len(found), 1))])


def f1(found, truth, least_iou=0.5):
    """Each true box is matched with one found box at most."""
    a, b = found[:, None, :4], truth[None]
    shared = (np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2])).clip(0).prod(-1)
    areas = sum((own[..., 2:] - own[..., :2]).prod(-1) for own in (a, b))
    return _f1_of(shared / (areas - shared) >= least_iou)


class Ships:
    """Long objects at any angle, and a detector that reports what a window shows of them.

    There are 240 of 30 to 150 cells, with up to 30% of that across, which may cross; 8 rows of 6 moored side by side, 2
    cells apart; and 6 of 300 to 600. An object's mask has the cells whose centres lie in its rectangle.
    """

    def __init__(self, seed):
        rng = np.random.default_rng(seed)
        lengths = np.r_[rng.uniform(30, 150, 240), rng.uniform(300, 600, 6), rng.uniform(40, 120, 8)]
        widths = (lengths * rng.uniform(0.1, 0.3, len(lengths))).clip(8, 40)
        room = lengths[:, None] / 2 + np.where(np.arange(len(lengths)) < 246, 1, 6)[:, None] * (widths[:, None] + 2)
        centres, angles = rng.uniform(room, np.array(SHAPE[::-1]) - room), rng.uniform(-1, 1, len(lengths)) * np.pi / 2
        rows = np.column_stack([centres, lengths, widths, angles])
        steps = np.column_stack([-np.sin(angles), np.cos(angles), *np.zeros((3, len(rows)))]) * (widths[:, None] + 2)
        self.rows = np.vstack([rows, *(rows[246:] + n * steps[246:] for n in range(1, 6))])
        self.polygons = polygons_of(self.rows)

    def seen_in(self, window, rng, noise=0.0):
        """The polygons of the objects' parts in an "xyxy" window, in its coordinates.

        Each is moved by up to `noise` on each axis, and grown or shrunk by up to half of that. With any noise, a part
        of under 20 cells is not seen.
        """
        frame = shapely.box(*window)
        near = self.polygons[shapely.intersects(self.polygons, frame)]
        if noise:
            near = shapely.buffer(near, rng.uniform(-noise, noise, len(near)) / 2, join_style="mitre")
            near = np.array([affinity.translate(one, *rng.uniform(-noise, noise, 2)) for one in near], object)
        parts = shapely.transform(shapely.intersection(near, frame), lambda points: points - window[:2])
        return parts[shapely.area(parts) > (20 if noise else 0)]


def polygons_of(rows):
    """From "xywhr" rows."""
    upright = (shapely.box(x - w / 2, y - h / 2, x + w / 2, y + h / 2) for x, y, w, h in rows[:, :4])
    return np.array(
        [affinity.rotate(one, turn, use_radians=True) for one, turn in zip(upright, rows[:, 4], strict=True)]
    )


def rotated_rows(polygons):
    """The smallest rectangle around each polygon, as "xywhr" with the longer side first."""
    corners = shapely.get_coordinates(shapely.oriented_envelope(polygons)).reshape(-1, 5, 2)[:, :4]
    sides = np.diff(corners[:, :3], axis=1)
    sides = np.take_along_axis(sides, np.argsort(-np.linalg.norm(sides, axis=2))[..., None], 1)
    angles = (np.arctan2(sides[:, 0, 1], sides[:, 0, 0]) + np.pi / 2) % np.pi - np.pi / 2
    return np.column_stack([corners.mean(1), np.linalg.norm(sides, axis=2), angles])


def crop_of(polygon):
    """The tight "xyxy" box of the cells whose centres lie in a polygon, and their mask; or None if there are none."""
    left, top, right, bottom = np.floor(polygon.bounds).astype(int)
    y, x = np.mgrid[top : bottom + 1, left : right + 1]
    if not (inside := shapely.contains_xy(polygon, x + 0.5, y + 0.5)).any():
        return None
    [cells] = ndimage.find_objects(inside.astype(int))
    return [x[inside].min(), y[inside].min(), x[inside].max() + 1, y[inside].max() + 1], inside[cells]


def masked_record(polygons, shape):
    """As Mask R-CNN gives it: a box for each object, and a mask in the window's shape."""
    crops = list(filter(None, map(crop_of, polygons)))
    masks = np.zeros((len(crops), *shape), bool)
    for mask, ((left, top, right, bottom), crop) in zip(masks, crops, strict=True):
        mask[top:bottom, left:right] = crop
    return {"boxes": np.reshape([box for box, _ in crops], (-1, 4)), "masks": masks}


def outlines_of(boxes, crops):
    """The cells of each cropped mask, as a polygon."""

    def outline(box, crop):
        y, x = np.nonzero(np.diff(crop, prepend=False, append=False))
        return shapely.union_all(shapely.box(x[::2] + box[0], y[::2] + box[1], x[1::2] + box[0], y[::2] + box[1] + 1))

    return np.array([outline(box, crop) for box, crop in zip(boxes, crops, strict=True)])


def shape_f1(found, truth, least_iou=0.5):
    """Like `f1`, for polygons."""
    a, b = shapely.STRtree(truth).query(found, "intersects")
    shared, fits = shapely.area(shapely.intersection(found[a], truth[b])), np.zeros((len(found), len(truth)), bool)
    fits[a, b] = shared / (shapely.area(found[a]) + shapely.area(truth[b]) - shared) >= least_iou
    return _f1_of(fits)


def _f1_of(fits):
    return 2 * fits[linear_sum_assignment(fits, maximize=True)].sum() / sum(fits.shape)


def all_sizes(seed):
    """300 boxes of one class, as "xyxy", with sides from 8 cells to three windows of 256. They may overlap and nest."""
    rng = np.random.default_rng(seed)
    sides = np.r_[8, 768, 8 * 8 ** rng.random(250), 64 * 12 ** rng.random(48)]
    sizes = (sides[:, None] * np.c_[np.ones(300), rng.uniform(0.6, 1, 300)]).clip(8).astype(int)
    sizes = rng.permuted(sizes, axis=1)
    low = rng.integers(0, np.array(SHAPE[::-1]) - sizes + 1)
    return np.hstack([low, low + sizes]).astype(float)


def seen_shrunk(window, boxes, rng, least_share=1.0):
    """Like `seen_in`, for a detector that shrinks any window to 256 cells.

    It finds an object that is at least 4 of its own cells wide, if it sees `least_share` of it. Each side is up to
    half of such a cell off.
    """
    cell = max(window[2] - window[0], window[3] - window[1]) / 256
    sizes, seen = (
        boxes[:, 2:] - boxes[:, :2],
        np.minimum(boxes[:, 2:], window[2:]) - np.maximum(boxes[:, :2], window[:2]),
    )
    is_found = (sizes.min(1) >= 4 * cell) & (seen.clip(0).prod(1) >= least_share * sizes.prod(1))
    return seen_in(window, boxes[is_found], rng, noise=cell / 2)


def nuclei(count, rank, seed=0):
    """A mask of seeds about 8 cells apart, and a model that grows them until they touch.

    The model moves its borders by up to a cell on each axis, differently in each piece.
    """
    rng, side = np.random.default_rng(seed), math.ceil(count ** (1 / rank) - 1e-9)
    places = (8 * np.indices([side] * rank).reshape(rank, -1) + 4)[:, :count] + rng.integers(-2, 3, (rank, count))
    seeds = np.zeros([8 * side] * rank, bool)
    seeds[tuple(places)] = True

    def model(piece):
        ids = expand_labels(np.cumsum(piece).reshape(piece.shape) * piece, 5)
        return ndimage.shift(ids, rng.integers(-1, 2, rank), order=0, mode="nearest")

    return seeds, model
