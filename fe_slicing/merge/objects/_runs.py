"""Counting in arrays of instance ids. Ids have long runs of equal cells, so the work goes run by run."""

import math
from collections.abc import Iterator

import numpy as np

from fe_slicing.errors import SlicingError

_STRIP = 1 << 18


def run_starts(*rows: np.ndarray) -> np.ndarray:
    """The starts of the runs in which all these flat arrays are constant."""
    changes = np.empty(len(rows[0]), bool)
    changes[:1] = True
    np.not_equal(rows[0][1:], rows[0][:-1], out=changes[1:])
    for row in rows[1:]:
        changes[1:] |= row[1:] != row[:-1]
    return np.flatnonzero(changes)


def compacted(ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The ids as 1 to n in row-major order of their first cells, and the flat indices of those cells."""
    starts = run_starts(flat := ids.ravel())
    values, firsts, inverse = np.unique(flat[starts], return_index=True, return_inverse=True)
    is_id = values >= 0
    if ids.dtype.kind in "fV":
        is_id &= values == np.floor(values.astype(float))
    if not is_id.all():
        raise SlicingError(
            f"the model returned the value {values[~is_id][0]}, which is no id. Return whole numbers, with 0 for the "
            "background."
        )
    order = np.flatnonzero(values)[np.argsort(firsts[values != 0])]
    numbers = np.zeros(len(values), np.min_scalar_type(len(order)))
    numbers[order] = np.arange(1, len(order) + 1)
    return np.repeat(numbers[inverse], np.diff(starts, append=len(flat))).reshape(ids.shape), starts[firsts[order]]


def renamed(ids: np.ndarray, before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """Apply to `ids` the renumbering that turned `before` into `after`. An id that `before` lacks becomes 0."""
    starts = run_starts(before := before.ravel())
    values, firsts = np.unique(before[starts], return_index=True)
    places = np.searchsorted(values, ids).clip(max=len(values) - 1)
    return np.where(values[places] == ids, after.ravel()[starts[firsts]][places], 0)


def counted_pairs(one: np.ndarray, other: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each pair of ids that some cell has in two arrays of one shape, 0 included, and how many cells have it."""
    starts = run_starts(one := one.ravel(), other := other.ravel())
    codes, inverse = np.unique(one[starts].astype(np.int64) << 32 | other[starts], return_inverse=True)
    return codes >> 32, codes & 0xFFFFFFFF, np.bincount(inverse, np.diff(starts, append=len(one)))


def contacts(ids: np.ndarray) -> np.ndarray:
    """The pairs of different ids whose cells share a face."""
    codes = [np.zeros(0, np.int64)]
    for axis in range(ids.ndim):
        one, other = (ids[(slice(None),) * axis + (part,)] for part in (slice(1, None), slice(-1)))
        touch = (one != other) & (np.minimum(one, other) > 0)
        if touch.any():
            codes.append(one[touch].astype(np.int64) << 32 | other[touch])
    pairs = np.unique(np.concatenate(codes))
    return np.stack([pairs >> 32, pairs & 0xFFFFFFFF], 1)


def strips(array: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Flat views of a contiguous array, each with the index of its first cell."""
    return ((start, array.reshape(-1)[start : start + _STRIP]) for start in range(0, math.prod(array.shape), _STRIP))


def strength(shared: np.ndarray, a_size: np.ndarray, b_size: np.ndarray) -> np.ndarray:
    """How surely two ids are one object: their IoU, times the cells they share. Slivers may agree by chance."""
    return (shared * shared / (a_size + b_size - shared)).astype(np.float32)


def differing_objects(one: np.ndarray, other: np.ndarray) -> int:
    """How many objects have no twin with the same cells in the other array, counted in the array that has more."""
    a, b, _ = counted_pairs(compacted(one)[0], compacted(other)[0])
    twins = (a > 0) & (b > 0) & (np.bincount(a)[a] == 1) & (np.bincount(b)[b] == 1)
    return int(max(a.max(initial=0), b.max(initial=0)) - twins.sum())
