"""What the flipped views of one piece agree on: instance ids, and points."""

from collections.abc import Sequence

import numpy as np

from fe_slicing.geometry._piece import Piece
from fe_slicing.merge.objects._graphs import meeting
from fe_slicing.merge.objects._runs import compacted, counted_pairs
from fe_slicing.merge.objects._seams import is_empty

SAME_POINT = 4  # In cells, on each axis: two views' points that are nearer than this may be one.


def flipped_in(piece: Piece) -> tuple[int, ...]:
    """The flipped axes. A piece in an outer piece's padding has none, though its origin lies past its empty window."""
    return (
        () if is_empty(piece) else tuple(axis for axis in piece.axes if piece.origin[axis] > piece.window[axis].start)
    )


def agreed_ids(views: Sequence[np.ndarray], batch_axes: Sequence[int]) -> np.ndarray:
    """Each cell's commonest object over the views, and on a tie the earliest view's. Each sample is judged apart."""
    agreed = np.zeros(views[0].shape, np.int64)
    result, *moved = (np.moveaxis(ids, batch_axes, range(len(batch_axes))) for ids in (agreed, *views))
    for sample in np.ndindex(result.shape[: len(batch_axes)]):
        votes = _in_shared_ids([ids[sample] for ids in moved])
        counts = np.stack([(votes == own).sum(0, np.uint8) for own in votes])
        winners = np.take_along_axis(votes, counts.argmax(0)[None], 0)[0]
        # An object that was outvoted may keep a few cells, where the other views differ among themselves.
        size = votes.max() + 1
        largest = np.max([np.bincount(own.ravel(), minlength=size) for own in votes], 0)
        result[sample] = winners * (2 * np.bincount(winners.ravel(), minlength=size) >= largest)[winners]
    return agreed


def _in_shared_ids(views: Sequence[np.ndarray]) -> np.ndarray:
    """The views, stacked. An object has the id of an earlier view's if their intersection over union is above half."""
    found, count = list[np.ndarray](), 0
    for ids, firsts in map(compacted, views):
        lookup = np.r_[0, count + 1 : count + 1 + len(firsts)]
        for earlier in reversed(found):
            a, b, shared = counted_pairs(earlier, ids)
            is_same = (a > 0) & (b > 0) & (3 * shared > np.bincount(a, shared)[a] + np.bincount(b, shared)[b])
            lookup[b[is_same]] = a[is_same]
        found.append(lookup[ids])
        count += len(firsts)
    return np.stack(found)


def agreed_points(points: np.ndarray, views: np.ndarray, samples: np.ndarray, count: int) -> tuple[np.ndarray, float]:
    """The rows of the points that at least half of the `count` views found, each from the first view that did.

    Also returns the share of rows whose point a majority found. `views` has the number of the view of each row.
    """
    one, other = meeting(points, points + SAME_POINT, samples)
    groups = [{view: row} for row, view in enumerate(views.tolist())]  # For each row, its point's row in each view.
    for pair in np.argsort(np.square(points[one] - points[other]).sum(1), kind="stable"):
        a, b = groups[one[pair]], groups[other[pair]]
        if a.keys().isdisjoint(b):
            a.update(b)
            for row in b.values():
                groups[row] = a
    kept = [group[min(group)] for group in groups if 2 * len(group) >= count]
    return np.unique(np.array(kept, int)), sum(2 * len(group) > count for group in groups) / max(1, len(groups))
