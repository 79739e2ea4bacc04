"""Which ids of two neighbouring pieces are one object."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fe_slicing.merge.objects._runs import counted_pairs, strength

Box = tuple[slice, ...]
_THICK = 3  # In cells, on each axis. A thinner id would match almost anything if it could be a cell off.


class Seen(NamedTuple):
    """One piece's ids in one sample, as 1 to n.

    Attributes:
        ids: The ids of the window's cells.
        window, core: The piece's, in the cells of the result.
        first_row: Where the table's rows for these ids begin.
        in_core: For 0 and each id, whether it has a cell in the core.
    """

    ids: np.ndarray
    window: Box
    core: Box
    first_row: int
    in_core: np.ndarray

    def within(self, box: Box) -> np.ndarray:
        return self.ids[counted_from(box, [part.start for part in self.window])]


def counted_from(box: Box, corner: Sequence[int]) -> Box:
    return tuple(slice(part.start - at, part.stop - at) for part, at in zip(box, corner, strict=True))


def common(one: Box, other: Box) -> Box | None:
    box = tuple(slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(one, other, strict=True))
    return box if all(part.start < part.stop for part in box) else None


def matches(one: Seen, other: Seen, both: Box, threshold: float) -> tuple[np.ndarray, np.ndarray]:
    """The pairs of table rows that are one object, going by the cells that `both` pieces see; and their strengths."""
    ours, theirs = one.within(both), other.within(both)
    a, b, shared = counted_pairs(ours, theirs)
    a_size, b_size = np.bincount(a, shared)[a], np.bincount(b, shared)[b]
    is_match, strengths = (a > 0) & (b > 0), strength(shared, a_size, b_size)
    if threshold:
        smaller = np.minimum(a_size, b_size)
        is_partner = _partners(a, b, strengths * is_match)
        # An id with no cell in its core is not in the result. It could only chain others together.
        is_match &= one.in_core[a] & other.in_core[b]
        is_enough = shared / smaller >= threshold
        at = np.flatnonzero(is_match & is_partner & ~is_enough & (smaller >= _THICK ** sum(n > 1 for n in ours.shape)))
        is_enough[at] = _nearly_shared(ours, theirs, a[at], b[at], a_size[at] <= b_size[at]) >= threshold * smaller[at]
        is_match &= is_enough
        # A small id may lie within a larger one, as each arm of a U does. But so may a sliver of its neighbour. Only
        # the arm reaches the border between the cores.
        at = np.flatnonzero(is_match & ~is_partner)
        is_match[at] = _meet_at_border(one, other, both, a[at], b[at])
    rows = np.stack([a + one.first_row, b + other.first_row], 1)[is_match] - 1
    return rows, strengths[is_match]


def _partners(a: np.ndarray, b: np.ndarray, strengths: np.ndarray) -> np.ndarray:
    """Which pairs are chosen if each id gets one partner, and the strongest pairs go first."""
    chosen, free = np.zeros(len(a), bool), np.argsort(-strengths, kind="stable")[: np.count_nonzero(strengths)]
    while len(free):
        for_a, for_b = (np.unique(ids[free], return_index=True)[1] for ids in (a, b))
        best = free[np.intersect1d(for_a, for_b)]
        chosen[best] = True
        free = free[~np.isin(a[free], a[best]) & ~np.isin(b[free], b[best])]
    return chosen


def _nearly_shared(ours: np.ndarray, theirs: np.ndarray, a: np.ndarray, b: np.ndarray, is_a: np.ndarray) -> np.ndarray:
    """For each pair, how many cells of the smaller id lie within a cell of the other. `is_a` says which is smaller."""
    counts = np.zeros(len(a))
    for chosen, small, large, own, partners in ((is_a, ours, theirs, a, b), (~is_a, theirs, ours, b, a)):
        if chosen.any():
            partner = np.zeros(int(small.max()) + 1, large.dtype)
            partner[own[chosen]] = partners[chosen]
            cells = np.nonzero(wanted := partner[small])
            padded, is_near = np.pad(large, 1), np.zeros(len(cells[0]), bool)
            for steps in itertools.product(*(range(3) if length > 1 else [1] for length in large.shape)):
                is_near |= padded[tuple(map(np.add, cells, steps))] == wanted[cells]
            counts[chosen] = np.bincount(small[cells], is_near, len(partner))[own[chosen]]
    return counts


def _meet_at_border(one: Seen, other: Seen, both: Box, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """For each pair, whether it shares a cell next to the border between the two cores."""
    ours, theirs = (tuple(slice(part.start - 1, part.stop + 1) for part in own.core) for own in (one, other))
    if not len(a) or (border := common(ours, theirs)) is None or (border := common(border, both)) is None:
        return np.zeros(len(a), bool)
    first, second, _ = counted_pairs(one.within(border), other.within(border))
    return np.isin(a << 32 | b, first << 32 | second)
