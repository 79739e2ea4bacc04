"""Seeded crowds of objects, a detector that reports what a window shows of them, and a score."""

import numpy as np
from scipy.optimize import linear_sum_assignment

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
    fits = shared / (areas - shared) >= least_iou
    return 2 * fits[linear_sum_assignment(fits, maximize=True)].sum() / (len(found) + len(truth))
