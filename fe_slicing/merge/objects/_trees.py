"""K-d trees of boxes, which find the pairs with the highest IoU without looking at all pairs."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fe_slicing.merge.objects._graphs import counted_out
from fe_slicing.merge.objects._shapes import MOSTLY

_AT_ONCE = 1 << 13  # Pairs of nodes in one step of the search.
_ROUNDING = 1 + 1e-9


class Pairs(NamedTuple):
    """Pairs of boxes. They rank by falling IoU, and then by rising `order`."""

    first: np.ndarray
    second: np.ndarray
    ious: np.ndarray
    order: np.ndarray

    def best(self, count: int) -> "Pairs":
        chosen = np.lexsort((self.order, -self.ious))[:count]
        return Pairs(*(column[chosen] for column in self))


class Forest:
    """One tree for each group of boxes. A box counts as a point, with its low and its high corner as coordinates.

    Args:
        corners: A row for each box: its low corner, and then its high one. A group's boxes are consecutive.
        slack: For each box, by how much others count as widened when it is matched as a fragment. 0 if it is none.
        blur: For each box, how far off its sides may be.
        marks: For each box, some bits. Two boxes that share one are never a pair.
        sizes: The number of boxes in each group. Node n is the root of group n.
    """

    def __init__(
        self, corners: np.ndarray, slack: np.ndarray, blur: np.ndarray, marks: np.ndarray, sizes: np.ndarray
    ) -> None:
        boxes, levels, nodes = np.arange(len(corners)), [], 0
        while len(sizes):
            starts, own, is_split = np.cumsum(sizes) - sizes, corners[boxes], sizes > 1
            least, most = np.minimum.reduceat(own, starts), np.maximum.reduceat(own, starts)
            nodes += len(sizes)
            children = nodes + 2 * (np.cumsum(is_split) - 1)
            widest = (np.maximum.reduceat(own[boxes], starts) for own in (slack, blur))
            shared = *widest, np.bitwise_and.reduceat(marks[boxes], starts)
            levels.append((least, most, *shared, sizes, np.where(is_split, children, boxes[starts])))
            node = np.repeat(np.arange(len(sizes)), sizes)
            along = own[np.arange(len(own)), (most - least).argmax(1)[node]]
            boxes = boxes[np.lexsort((along, node))][is_split[node]]
            sizes = np.stack([sizes // 2, sizes - sizes // 2], 1)[is_split].ravel()
        columns = (np.ascontiguousarray(np.concatenate(column).T) for column in zip(*levels, strict=True))
        # `_below` has the first of a node's two children, or for a leaf its box.
        self._least, self._most, self._slack, self._blur, self._marks, self._sizes, self._below = columns

    def best_pairs(
        self, roots: np.ndarray, threshold: float, count: int, judged: Callable[[np.ndarray, np.ndarray], Pairs]
    ) -> Pairs:
        """The best `count` pairs between the trees that are paired in `roots`, in order.

        `judged` gets the pairs of boxes that may match at `threshold`, and returns those that count.
        """
        found, least_iou, stack = [judged(*roots[:, :0])], 0.0, [roots]
        while stack:
            if (nodes := stack.pop()).shape[1] > _AT_ONCE:
                stack += np.array_split(nodes, 2, 1)
                continue
            nodes = nodes[:, self._may_match(nodes[0], nodes[1], threshold, least_iou)]
            are_leaves = (self._sizes[nodes] == 1).all(0)
            if not are_leaves.all():
                stack.append(self._split(*nodes[:, ~are_leaves]))
            if are_leaves.any():
                found.append(judged(*self._below[nodes[:, are_leaves]]))
            if sum(len(pairs.ious) for pairs in found) > 1.5 * count:
                found = [_together(found).best(count)]
                least_iou = found[0].ious[-1]
        return _together(found).best(count)

    def _split(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """Two pairs for each pair of nodes, with the larger node replaced by its children."""
        splits_a = self._sizes[a] >= self._sizes[b]
        pairs, child = counted_out(np.full(len(a), 2))
        a, b, splits_a = a[pairs], b[pairs], splits_a[pairs]
        return np.where(splits_a, [self._below[a] + child, b], [a, self._below[b] + child])

    def _may_match(self, a: np.ndarray, b: np.ndarray, threshold: float, least_iou: float) -> np.ndarray:
        """Whether some box under node `a` and some box under node `b` might match, with at least `least_iou`."""
        one, other = ((*np.split(self._least.take(n, 1), 2), *np.split(self._most.take(n, 1), 2)) for n in (a, b))
        highest = _ROUNDING / (_least_ratio(one, other, 0) + _least_ratio(other, one, 0) - 1)
        may_match = (highest > 0) & (highest >= threshold)
        if least_iou < threshold or not least_iou:
            for node, fragment, holder in ((a, one, other), (b, other, one)):
                slack = self._slack.take(node, 1)
                may_match |= slack.any(0) & (_least_ratio(fragment, holder, slack) * MOSTLY <= _ROUNDING)
            may_match |= (highest > 0) & self._slack[:, a].any(0) & self._slack[:, b].any(0)  # Two fragments.
            if (reach := self._blur[a] + self._blur[b]).any():
                gaps = np.maximum(self._least[:, a] - self._most[:, b], self._least[:, b] - self._most[:, a])
                may_match |= gaps.max(0) < reach
        return may_match & (highest >= least_iou) & (self._marks[a] & self._marks[b] == 0)


def _least_ratio(one: tuple[np.ndarray, ...], other: tuple[np.ndarray, ...], slack: np.ndarray | float) -> np.ndarray:
    """A lower bound for the volume of a box of `one`, divided by what it shares with a widened box of `other`.

    Each gives the least low corner, the least high corner, the greatest low corner and the greatest high corner.
    """
    (least_low, least_high, most_low, most_high), start, stop = one, other[0] - slack, other[3] + slack
    shared = np.minimum(most_high, stop) - np.maximum(least_low, start)
    outside = np.maximum(start - most_low, 0) + np.maximum(least_high - stop, 0)
    return (1 + np.divide(outside, shared, out=np.full(shared.shape, np.inf), where=shared > 0)).prod(0)


def _together(found: list[Pairs]) -> Pairs:
    return Pairs(*map(np.concatenate, zip(*found, strict=True)))
