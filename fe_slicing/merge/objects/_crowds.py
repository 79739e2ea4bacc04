"""Matching boxes that lie so densely that the pairs which overlap are too many to list.

The best matches go first, and a box that has joined one of some piece can join no other of that piece. So each round
finds only the best few pairs among the boxes that are still free, and most pairs are never looked at.
"""

from collections import deque
from itertools import islice
from typing import NamedTuple

import numpy as np

from fe_slicing.merge.objects._graphs import counted_out, meeting, pairs_to_compare
from fe_slicing.merge.objects._rule import Rule
from fe_slicing.merge.objects._runs import run_starts
from fe_slicing.merge.objects._trees import Forest, Pairs

_FEW_BOXES = 256  # In one piece.
_FEW_PAIRS = 32  # For each box.
_FEW_TWINS = 16
_MOST_PAIRS = 16  # In one round, for each view.


def is_crowded(rule: Rule) -> bool:
    """Whether the boxes within the pieces overlap many others of their own piece."""
    seen = rule.seen
    if np.diff(run_starts(seen.pieces), append=len(seen.pieces)).max() <= _FEW_BOXES:
        return False
    groups = np.unique(seen.pieces * (seen.kinds.max() + 1) + seen.kinds, return_inverse=True)[1]
    return pairs_to_compare(rule.wide_low, rule.wide_high, groups) > _FEW_PAIRS * len(groups)


class _Views(NamedTuple):
    """A view is a box as far as it lies in the region that its piece shares with one other piece.

    Attributes:
        boxes: The box.
        others: The other piece. Here pieces are numbered from 0, among those that have boxes.
        groups: A number for the two pieces and the box's kind. It is even in the earlier piece, and one more in the
            later one.
        corners: The low and then the high corner, within the region.
    """

    boxes: np.ndarray
    others: np.ndarray
    groups: np.ndarray
    corners: np.ndarray

    def at(self, rows: np.ndarray) -> "_Views":
        return _Views(*(column[rows] for column in self))


class Crowd:
    """Joins the boxes of `rule` into objects."""

    def __init__(self, rule: Rule) -> None:
        self._rule, seen = rule, rule.seen
        self._firsts = firsts = run_starts(seen.pieces)
        self._counts = np.diff(firsts, append=len(seen.pieces))
        self._pieces: list[int] = counted_out(self._counts)[0].tolist()
        self._links = np.array(meeting(seen.starts[firsts], seen.stops[firsts], seen.samples[firsts]))
        self._bits: list[dict[int, int]] = [{piece: 1} for piece in range(len(firsts))]
        for piece, neighbour in np.hstack([self._links, self._links[::-1]]).T.tolist():
            if len(bits := self._bits[piece]) < 63:
                bits[neighbour] = 1 << len(bits)
        # For each box, its object so far: a dict from a piece to the object's box there.
        self._objects = [{piece: box} for box, piece in enumerate(self._pieces)]

    def roots(self) -> np.ndarray:
        """For each box, one box that stands for its object."""
        views, last = self._views(), (np.inf, -1)
        count, most = len(views.boxes), _MOST_PAIRS * len(views.boxes)
        while len((views := self._still_free(views)).boxes):
            pairs, bundles = self._best_pairs(views, count, last)
            for one, other in zip(pairs.first.tolist(), pairs.second.tolist(), strict=True):
                self._join_bundles(bundles[one], bundles[other])
            if len(pairs.ious) < count:
                break
            last, count = (pairs.ious[-1], pairs.order[-1]), min(count + count // 2, most)
        return np.array([next(iter(boxes.values())) for boxes in self._objects])

    def _views(self) -> _Views:
        rule, seen, own, other = self._rule, self._rule.seen, self._links.T.ravel(), self._links[::-1].T.ravel()
        sides, steps = counted_out(self._counts[own])
        boxes, theirs = self._firsts[own[sides]] + steps, self._firsts[other[sides]]
        low = np.maximum(rule.low[boxes], np.maximum(seen.starts[boxes], seen.starts[theirs]))
        high = np.minimum(rule.high[boxes], np.minimum(seen.stops[boxes], seen.stops[theirs]))
        groups = (sides // 2 * (seen.kinds.max() + 1) + seen.kinds[boxes]) * 2 + sides % 2
        is_near = (low <= high + rule.slack.max(0) + 2 * rule.blur.max()).all(1)  # A match may lie just outside.
        return _Views(boxes, other[sides], groups, np.hstack([low, high])).at(is_near)

    def _still_free(self, views: _Views) -> _Views:
        """The views whose object has no box of the other piece yet, and that face such a view."""
        pairs = zip(views.boxes.tolist(), views.others.tolist(), strict=True)
        views = views.at(np.array([other not in self._objects[box] for box, other in pairs], bool))
        return views.at(np.isin(views.groups ^ 1, views.groups))

    def _marks(self, views: _Views) -> np.ndarray:
        """For each view, a bit for each piece near the region in which its object has a box."""
        marks = []
        for box, other in zip(views.boxes.tolist(), views.others.tolist(), strict=True):
            bits = self._bits[min(self._pieces[box], other)]
            marks.append(sum(bits.get(piece, 0) for piece in self._objects[box]))
        return np.array(marks, np.int64)

    def _best_pairs(self, views: _Views, count: int, last: tuple[float, int]) -> tuple[Pairs, list[list[int]]]:
        """The best matches that rank after `last`, as pairs of bundles; and the boxes of each bundle.

        A bundle is one view, or very many that are alike and so would all match equally well.
        """
        rule, marks = self._rule, self._marks(views)
        keys = (*views.corners.T, rule.is_cut[views.boxes], rule.seen.texts[views.boxes], marks, views.groups)
        order = np.lexsort(keys)
        twins = np.diff(run_starts(*(key[order] for key in keys)), append=len(order))
        runs, steps = counted_out(twins)
        starts = np.flatnonzero((steps == 0) | (twins[runs] <= _FEW_TWINS))
        members, ends = views.boxes[order].tolist(), [*starts[1:].tolist(), len(order)]
        bundles = [members[start:end] for start, end in zip(starts.tolist(), ends, strict=True)]
        boxes, _, groups, corners = views.at(order[starts])

        def judged(first: np.ndarray, second: np.ndarray) -> Pairs:
            matches, ious = rule.matches(boxes[first], boxes[second])
            ranks = boxes[first] * len(self._objects) + boxes[second]
            matches &= (ious < last[0]) | ((ious == last[0]) & (ranks > last[1]))
            return Pairs(first[matches], second[matches], ious[matches], ranks[matches])

        sizes = np.diff(run_starts(groups), append=len(groups))
        forest = Forest(corners, rule.slack[boxes], rule.blur[boxes], marks[order[starts]], sizes)
        return forest.best_pairs(np.arange(len(sizes)).reshape(-1, 2).T, rule.threshold, count, judged), bundles

    def _join_bundles(self, ones: list[int], others: list[int]) -> None:
        """Pair off their boxes. In a large bundle, each box tries only the next few that are free."""
        objects, own_piece, other_piece = self._objects, self._pieces[ones[0]], self._pieces[others[0]]
        if len(ones) == len(others) == 1:
            self._join(ones[0], others[0])
            return
        free = deque(other for other in others if own_piece not in objects[other])
        for one in ones:
            if not free:
                return
            if other_piece not in objects[one]:
                partner = next((other for other in islice(free, _FEW_TWINS) if self._join(one, other)), None)
                if partner is not None:
                    free.remove(partner)

    def _join(self, one: int, other: int) -> bool:
        """Join the objects of two boxes that match, if the rule allows it."""
        ours, theirs = self._objects[one], self._objects[other]

        def agree(x: int, y: int) -> bool:
            return (x, y) == (one, other) or bool(self._rule.matches(np.array([x]), np.array([y]))[0][0])

        sets = [*ours.values()], [*theirs.values()]
        if not ours.keys().isdisjoint(theirs) or not self._rule.may_join(*sets, (one, other), agree):
            return False
        larger, smaller = (ours, theirs) if len(ours) >= len(theirs) else (theirs, ours)
        larger.update(smaller)
        for box in smaller.values():
            self._objects[box] = larger
        return True
