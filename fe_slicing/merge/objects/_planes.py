"""Joining the ids of a stack's planes, which a model has numbered one plane at a time.

An object's overlap with the next plane may lie in several tiles, and in several blocks of `store`. So a block only
counts cells, and the counts are judged once the ids within each plane have been joined. Its table gets these entries:

- "areas": for each row, its cells in the block.
- "stacked": a row, a row of the next plane, and how many cells they share.
- "first plane" and "last plane": the ids of the block's first and last plane, in runs. Each has a row, and the
  run's start and stop as flat indices into the whole result with the stack's axis first. A run of the last plane has
  the indices of the plane after it, so that it meets the first plane of the next block.
"""

import itertools
from collections.abc import Sequence

import numpy as np

from fe_slicing.merge.objects._graphs import counted_out
from fe_slicing.merge.objects._runs import counted_pairs, run_starts, strength, strips

STACKED, FIRST, LAST = "stacked", "first plane", "last plane"


def counts_of(ids: np.ndarray, block: Sequence[slice], shape: Sequence[int], axis: int) -> dict[str, np.ndarray]:
    """The entries for a block whose `ids` are its table's rows plus one. `shape` is the whole result's."""
    areas = np.zeros(int(ids.max(initial=0)) + 1, np.int64)
    for _, strip in strips(ids):
        starts = run_starts(strip)
        np.add.at(areas, strip[starts], np.diff(starts, append=len(strip)))
    planes, stacked = np.moveaxis(ids, axis, 0), [np.zeros((0, 3), np.int64)]
    for plane, following in itertools.pairwise(planes):
        a, b, shared = counted_pairs(plane, following)
        stacked.append(np.stack([a - 1, b - 1, shared.astype(np.int64)], 1)[(a > 0) & (b > 0)])
    corner, lengths = ([own[axis], *own[:axis], *own[axis + 1 :]] for own in ([part.start for part in block], shape))
    first = _runs(planes[:1] if corner[0] else planes[:0], corner, lengths)
    corner[0] = block[axis].stop
    last = _runs(planes[-1:] if corner[0] < lengths[0] else planes[:0], corner, lengths)
    return {"areas": areas[1:], STACKED: np.concatenate(stacked), FIRST: first, LAST: last}


def _runs(ids: np.ndarray, corner: Sequence[int], shape: Sequence[int]) -> np.ndarray:
    """The runs of ids along the last axis, for an array that begins at `corner` of one with this shape."""
    flat = ids.ravel()
    starts = run_starts(flat, np.arange(len(flat)) // ids.shape[-1])
    cells = np.ravel_multi_index(tuple(map(np.add, np.unravel_index(starts, ids.shape), corner)), shape)
    runs = np.stack([flat[starts].astype(np.int64) - 1, cells, cells + np.diff(starts, append=len(flat))], 1)
    return runs[runs[:, 0] >= 0]


def matches_in_stack(
    areas: np.ndarray, stacked: np.ndarray, first: np.ndarray, last: np.ndarray, threshold: float
) -> tuple[np.ndarray, np.ndarray]:
    """The pairs of objects in neighbouring planes whose IoU is at least `threshold`, and their strengths.

    The arguments are the entries of all tables, with an object within its plane in place of each row.
    """
    first = first[np.argsort(first[:, 1])]
    starts = np.searchsorted(first[:, 2], last[:, 1], "right")
    before, steps = counted_out(np.searchsorted(first[:, 1], last[:, 2]) - starts)
    a, b = last[before], first[starts[before] + steps]
    across = np.stack([a[:, 0], b[:, 0], np.minimum(a[:, 2], b[:, 2]) - np.maximum(a[:, 1], b[:, 1])], 1)
    stacked = np.concatenate([stacked, across])
    codes, inverse = np.unique(stacked[:, 0] << 32 | stacked[:, 1], return_inverse=True)
    pairs, shared = np.stack([codes >> 32, codes & 0xFFFFFFFF]), np.bincount(inverse, stacked[:, 2])
    is_match = shared / (areas[pairs].sum(0) - shared) >= threshold
    return pairs[:, is_match], strength(shared, *areas[pairs])[is_match]
