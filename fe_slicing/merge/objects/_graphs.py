"""Finding the pairs that overlap among very many boxes, and the connected components of a list of matches."""

from collections.abc import Callable

import numpy as np

_CELLS_PER_BOX = 3  # On each axis but the first. Smaller cells list a box more often; larger ones give more idle pairs.


def meeting(low: np.ndarray, high: np.ndarray, kinds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each pair of boxes of one kind that overlap, once, with the earlier box first.

    Every box is listed in the cells of a grid that it reaches, and is compared only with the others there.
    """
    found = [np.zeros((2, 0), np.int64)]
    if len(low) < 2:
        return found[0][0], found[0][1]
    boxes, cells, opens = _listed_in_cells(low, high, kinds)
    low, high = np.ascontiguousarray(low[boxes].T), np.ascontiguousarray(high[boxes].T)
    everywhere, at = (1 << len(low)) - 1, np.arange(len(boxes))
    cells = np.append(cells, -1)
    for distance in range(1, len(boxes)):
        if not len(at := at[cells[at] == cells[at + distance]]):
            break
        # Of the cells that two boxes share, only the first counts. On each axis, one of them begins there.
        a = at[opens[at] | opens[at + distance] == everywhere]
        for starts, stops in zip(low, high, strict=True):
            a = a[(starts[a] < stops[a + distance]) & (starts[a + distance] < stops[a])]
        found.append(np.stack([boxes[a], boxes[a + distance]]))
    first, second = np.concatenate(found, 1)
    return first, second


def pairs_to_compare(low: np.ndarray, high: np.ndarray, kinds: np.ndarray) -> int:
    """How much work `meeting` would have with these boxes."""
    counts = np.unique(_listed_in_cells(low, high, kinds)[1], return_counts=True)[1]
    return int((counts * (counts - 1) // 2).sum())


def counted_out(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For runs of these lengths laid end to end, each item's run and its position in that run."""
    runs = np.repeat(np.arange(len(counts)), counts)
    return runs, np.arange(len(runs)) - (np.cumsum(counts) - counts)[runs]


def _listed_in_cells(low: np.ndarray, high: np.ndarray, kinds: np.ndarray) -> tuple[np.ndarray, ...]:
    """In order of cells: the box, the cell's number, and a bit for each axis on which the box begins in that cell."""
    corner, size = low.min(0), 2 * np.median(high - low, 0).clip(1e-9)
    while True:
        first, last = ((np.floor((bound - corner) / size)) for bound in (low, high))
        has_room = (last.max(0) + 1).prod() * (kinds.max() + 1) < 2**62
        if has_room and (last - first + 1).prod(1).mean() <= _CELLS_PER_BOX ** low.shape[1]:
            break
        size *= 2
    boxes, cells, opens = np.arange(len(low)), kinds.astype(np.int64), np.zeros(len(low), np.int64)
    for starts, stops in zip(first.T.astype(np.int64), last.T.astype(np.int64), strict=True):
        rows, steps = counted_out((stops - starts + 1)[boxes])
        boxes, cells, opens = boxes[rows], cells[rows], opens[rows]
        cells, opens = cells * (stops.max() + 1) + starts[boxes] + steps, opens * 2 + (steps == 0)
    order = np.argsort(cells, kind="stable")
    return boxes[order], cells[order], opens[order]


def connected(count: int, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """For each of `count` things, the lowest one that a chain of these pairs leads to."""
    roots = np.arange(count)
    while (apart := roots[first] != roots[second]).any():
        first, second = roots[first[apart]], roots[second[apart]]
        np.minimum.at(roots, np.maximum(first, second), np.minimum(first, second))
        while ((further := roots[roots]) != roots).any():
            roots = further
    return roots


def largest_in_sets(values: np.ndarray, roots: np.ndarray) -> np.ndarray:
    """For each item, the largest value among the items that have the same root."""
    largest = np.full(len(roots), -np.inf)
    np.maximum.at(largest, roots, values)
    return largest[roots]


def repeated(roots: np.ndarray, values: np.ndarray) -> np.ndarray:
    """At least one thing of each set in which two things have the same value."""
    order = np.lexsort((values, roots))
    return order[1:][(np.diff(roots[order]) == 0) & (np.diff(values[order]) == 0)]


def rejoined(
    roots: np.ndarray,
    doubtful: np.ndarray,
    first: np.ndarray,
    second: np.ndarray,
    strengths: np.ndarray,
    may_join: Callable[[list[int], list[int], tuple[int, int]], bool],
) -> np.ndarray:
    """`roots`, with the sets of the `doubtful` things joined afresh: best matches first, where `may_join` allows.

    `may_join` gets the two sets, and the match between them.
    """
    is_redone = np.isin(roots, roots[doubtful])
    redone, pairs = np.flatnonzero(is_redone), np.flatnonzero(is_redone[first])
    pairs = pairs[np.lexsort((second[pairs], first[pairs], -strengths[pairs], roots[first[pairs]]))]
    sets = {thing: [thing] for thing in redone.tolist()}
    for a, b in zip(first[pairs].tolist(), second[pairs].tolist(), strict=True):
        larger, smaller = sets[a], sets[b]
        if larger is not smaller and may_join(larger, smaller, (a, b)):
            larger, smaller = (larger, smaller) if len(larger) >= len(smaller) else (smaller, larger)
            larger += smaller
            for thing in smaller:
                sets[thing] = larger
    roots = roots.copy()
    roots[redone] = [members[0] for members in sets.values()]
    return roots
