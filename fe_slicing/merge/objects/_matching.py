"""Which boxes of different pieces are one object."""

import numpy as np

from fe_slicing.merge.objects._crowds import Crowd, is_crowded
from fe_slicing.merge.objects._graphs import connected, meeting, rejoined
from fe_slicing.merge.objects._rule import Rule, Sightings

_A_LITTLE = 1 / 32  # Of a window.


def objects_among(seen: Sightings, shape: np.ndarray, threshold: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each object, by falling score: the box whose row it keeps, and its corners."""
    lengths = seen.stops - seen.starts
    margins = np.minimum(lengths / 16, np.maximum(2, lengths / 100))  # How far off a detector's sides may be.
    at_start, at_stop = _at_edges(seen, shape, margins)
    near_start, near_stop = _at_edges(seen, shape, np.maximum(margins, lengths * _A_LITTLE))
    is_cut = (at_start | at_stop).any(1)
    rule = Rule(seen, margins, is_cut, ~(near_start | near_stop).any(1), threshold)
    roots = Crowd(rule).roots() if is_crowded(rule) else _joined(rule)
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


def _joined(rule: Rule) -> np.ndarray:
    """For each box, one box that stands for its object. It lists all pairs of boxes that overlap."""
    seen, is_cut, is_clear = rule.seen, rule.is_cut, rule.is_clear
    a, b = meeting(rule.wide_low, rule.wide_high, seen.kinds)
    a, b = a[differ := seen.pieces[a] != seen.pieces[b]], b[differ]
    matches, ious = rule.matches(a, b)
    a, b, strengths = a[matches], b[matches], ious[matches]
    roots = connected(len(is_cut), a, b)
    doubtful = _in_conflict(roots, seen.pieces, is_cut, a[is_whole := ~is_cut[a] & ~is_cut[b]])
    # A fragment that is far too long can lead from one object to the next, which would then be lost.
    clear_one = np.full(len(roots), -1)
    clear_one[roots[is_clear]] = np.flatnonzero(is_clear)
    strays = np.flatnonzero((clear_one[roots] >= 0) & rule.are_apart(slice(None), clear_one[roots]))
    doubtful = np.concatenate([doubtful, strays])
    is_asked = is_whole & np.isin(roots[a], roots[doubtful])
    agreeing = {*zip(a[is_asked].tolist(), b[is_asked].tolist(), strict=True)}

    def agree(x: int, y: int) -> bool:
        return (x, y) in agreeing or (y, x) in agreeing

    return rejoined(roots, doubtful, a, b, strengths, lambda ones, others: rule.may_join(ones, others, agree))


def _in_conflict(roots: np.ndarray, pieces: np.ndarray, is_cut: np.ndarray, agreeing: np.ndarray) -> np.ndarray:
    """A box of each set that holds two boxes of one piece, or two whole ones that do not match.

    `agreeing` has one box of each pair of whole ones that do.
    """
    order = np.lexsort((pieces, roots))
    twice = order[1:][(np.diff(roots[order]) == 0) & (np.diff(pieces[order]) == 0)]
    wholes, pairs = (np.bincount(own, minlength=len(roots)) for own in (roots[~is_cut], roots[agreeing]))
    return np.concatenate([twice, np.flatnonzero(wholes * (wholes - 1) // 2 != pairs)])
