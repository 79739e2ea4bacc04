"""Which boxes of different pieces are one object."""

from typing import Any, NamedTuple

import numpy as np

from fe_slicing.merge.objects._graphs import connected, meeting, rejoined

_MOSTLY = 0.7
_A_LITTLE = 1 / 32  # Of a window.
_THINNEST = 1e-3  # A box without extent would agree with nothing, not even with itself.


class Sightings(NamedTuple):
    """Every box, in the whole input's coordinates.

    Attributes:
        low, high: Its corners.
        starts, stops: Those of its piece's window.
        pieces: That piece's index.
        kinds: A number for its sample and class.
        scores: Its score.
    """

    low: np.ndarray
    high: np.ndarray
    starts: np.ndarray
    stops: np.ndarray
    pieces: np.ndarray
    kinds: np.ndarray
    scores: np.ndarray


def objects_among(seen: Sightings, shape: np.ndarray, threshold: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each object, by falling score: the box whose row it keeps, and its corners."""
    lengths = seen.stops - seen.starts
    margins = np.minimum(lengths / 16, np.maximum(2, lengths / 100))  # How far off a detector's sides may be.
    at_start, at_stop = _at_edges(seen, shape, margins)
    near_start, near_stop = _at_edges(seen, shape, np.maximum(margins, lengths * _A_LITTLE))
    is_cut = (at_start | at_stop).any(1)
    roots = _joined(seen, margins, is_cut, ~(near_start | near_stop).any(1), threshold)
    low, high = seen.low.copy(), seen.high.copy()
    np.minimum.at(low, roots, seen.low)
    np.maximum.at(high, roots, seen.high)
    low, high = low[roots], high[roots]
    # A real detector's box for part of an object may stop a little short of the edge, and its matches then show that
    # there is more. One that stops well short is believed, since a fragment's box may also be far too long.
    is_cut |= ((near_start & (low < seen.starts - margins)) | (near_stop & (high > seen.stops + margins))).any(1)
    order = np.lexsort((-(seen.high - seen.low).prod(1) * is_cut, -seen.scores, is_cut, roots))
    chosen = np.sort(order[np.diff(roots[order], prepend=-1) != 0])
    chosen = chosen[np.argsort(-seen.scores[chosen], kind="stable")]
    unites = is_cut[chosen, None]
    return chosen, np.where(unites, low[chosen], seen.low[chosen]), np.where(unites, high[chosen], seen.high[chosen])


def _at_edges(seen: Sightings, shape: np.ndarray, reach: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """On each axis, whether a box is within reach of its window's start, and of its stop, where the input goes on."""
    at_start = (seen.low <= seen.starts + reach) & (seen.starts > 0)
    return at_start, (seen.high >= seen.stops - reach) & (seen.stops < shape)


def _volume(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    return (high - low).clip(0).prod(1)


def _joined(
    seen: Sightings, margins: np.ndarray, is_cut: np.ndarray, is_clear: np.ndarray, threshold: float
) -> np.ndarray:
    """For each box, one box that stands for its object. One that `is_clear` of the edges is surely whole."""
    low, high = seen.low, np.maximum(seen.high, seen.low + _THINNEST)
    slack = margins * is_cut[:, None]
    a, b = meeting(wide_low := low - slack, wide_high := high + slack, seen.kinds)
    a, b = a[differ := seen.pieces[a] != seen.pieces[b]], b[differ]
    starts, stops = np.maximum(seen.starts[a], seen.starts[b]), np.minimum(seen.stops[a], seen.stops[b])
    (a_low, a_high), (b_low, b_high) = ((np.maximum(low[n], starts), np.minimum(high[n], stops)) for n in (a, b))
    a_size, b_size = _volume(a_low, a_high), _volume(b_low, b_high)
    shared = _volume(np.maximum(a_low, b_low), np.minimum(a_high, b_high))
    ious = shared / np.where(shared > 0, a_size + b_size - shared, 1)
    matches = (shared > 0) & (ious >= threshold)
    for one, own_low, own_high, size, other in ((a, a_low, a_high, a_size, b), (b, b_low, b_high, b_size, a)):
        inside = _volume(np.maximum(own_low, low[other] - slack[one]), np.minimum(own_high, high[other] + slack[one]))
        matches |= is_cut[one] & (inside > 0) & (inside >= _MOSTLY * size)
    a, b, strengths = a[matches], b[matches], ious[matches]
    roots = connected(len(low), a, b)
    doubtful = _in_conflict(roots, seen.pieces, is_cut, a[is_whole := ~is_cut[a] & ~is_cut[b]])

    def are_apart(x: Any, y: Any) -> Any:
        return ((wide_low[x] >= wide_high[y]) | (wide_low[y] >= wide_high[x])).any(-1)

    # A fragment that is far too long can lead from one object to the next, which would then be lost.
    clear_one = np.full(len(roots), -1)
    clear_one[roots[is_clear]] = np.flatnonzero(is_clear)
    strays = np.flatnonzero((clear_one[roots] >= 0) & are_apart(slice(None), clear_one[roots]))
    doubtful = np.concatenate([doubtful, strays])
    is_asked = is_whole & np.isin(roots[a], roots[doubtful])
    agreeing = {*zip(a[is_asked].tolist(), b[is_asked].tolist(), strict=True)}
    pieces, cut, clear = seen.pieces.tolist(), is_cut.tolist(), is_clear.tolist()

    def may_join(ones: list[int], others: list[int]) -> bool:
        for x in ones:
            for y in others:
                if pieces[x] == pieces[y] or not (cut[x] or cut[y] or (x, y) in agreeing or (y, x) in agreeing):
                    return False
        if len(ones) == len(others) == 1:  # They have matched, so they meet.
            return True
        return not any(are_apart(x, y) for x in ones for y in others if clear[x] != clear[y])

    return rejoined(roots, doubtful, a, b, strengths, may_join)


def _in_conflict(roots: np.ndarray, pieces: np.ndarray, is_cut: np.ndarray, agreeing: np.ndarray) -> np.ndarray:
    """A box of each set that holds two boxes of one piece, or two whole ones that do not match.

    `agreeing` has one box of each pair of whole ones that do.
    """
    order = np.lexsort((pieces, roots))
    twice = order[1:][(np.diff(roots[order]) == 0) & (np.diff(pieces[order]) == 0)]
    wholes, pairs = (np.bincount(own, minlength=len(roots)) for own in (roots[~is_cut], roots[agreeing]))
    return np.concatenate([twice, np.flatnonzero(wholes * (wholes - 1) // 2 != pairs)])
