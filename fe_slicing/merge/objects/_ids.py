"""Arrays of instance ids, and the tables that say which of them are one object."""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from fe_slicing.errors import SlicingError
from fe_slicing.merge.objects._ends import matches_across
from fe_slicing.merge.objects._graphs import connected, rejoined

NOWHERE = np.iinfo(np.int64).max
Table = Mapping[str, np.ndarray]
_STRIP = 1 << 18


def run_starts(*rows: np.ndarray) -> np.ndarray:
    """Where a stretch begins in which none of these flat arrays changes. Ids have few, and so are quick to go by."""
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
    if len(odd := values[~((values >= 0) & (values == np.floor(values.astype(float))))]) and ids.dtype.kind in "fV":
        raise _no_id(odd[0])
    if values[0] < 0:
        raise _no_id(values[0])
    order = np.flatnonzero(values)[np.argsort(firsts[values != 0])]
    numbers = np.zeros(len(values), np.min_scalar_type(len(order)))
    numbers[order] = np.arange(1, len(order) + 1)
    return np.repeat(numbers[inverse], np.diff(starts, append=len(flat))).reshape(ids.shape), starts[firsts[order]]


def renamed(ids: np.ndarray, before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """The ids, changed as those of `before` were to give `after`. One that `before` lacks becomes 0."""
    starts = run_starts(before := before.ravel())
    values, firsts = np.unique(before[starts], return_index=True)
    places = np.searchsorted(values, ids).clip(max=len(values) - 1)
    return np.where(values[places] == ids, after.ravel()[starts[firsts]][places], 0)


def _no_id(value: object) -> SlicingError:
    return SlicingError(
        f"the model returned the value {value}, which is no id. Return whole numbers, with 0 for the background."
    )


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


def pruned(table: Table) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """The table without the rows that neither show in its block nor are paired, and an array from old ids to new."""
    is_kept = table["firsts"] != NOWHERE
    is_kept[table["matches"]] = is_kept[table["contacts"]] = is_kept[table["exits"][:, 0]] = True
    rows = np.cumsum(is_kept) - 1
    changed = {name: table[name][is_kept] for name in ("pieces", "cells", "samples", "firsts", "signs")}
    changed |= {name: np.stack([rows[table[name][:, 0]], table[name][:, 1]], 1) for name in ("exits", "ends")}
    changed |= {
        name: changed[name].astype(np.min_scalar_type(changed[name].max(initial=0))) for name in ("pieces", "samples")
    }
    return {**table, **changed, **{name: rows[table[name]] for name in ("matches", "contacts")}}, np.append(0, rows + 1)


def final_ids(tables: Sequence[Table], threshold: float) -> tuple[list[np.ndarray], bool]:
    """For each table, an array from its block's ids to the final ones; and whether the blocks saw shared pieces alike.

    A table has a row for each id of each piece, in "pieces", "cells" (its first there), "samples" and "firsts" (its
    first in the block, if any). "matches" and "contacts" are pairs of rows, and "strengths" goes with the first.
    "ran" has the index of each piece, and a digest of what it found. For "exits" and "ends", see `_ends.py`.
    """
    offsets = np.cumsum([0, *(len(table["pieces"]) for table in tables)])

    def column(name: str) -> np.ndarray:
        return np.concatenate([table[name] for table in tables])

    def pairs(name: str) -> np.ndarray:
        return nodes[np.concatenate([table[name] + at for table, at in zip(tables, offsets, strict=False)])].T

    def with_cells(name: str) -> np.ndarray:
        none = np.zeros((0, 2), np.int64)  # A draft of an earlier release lacks these columns.
        own = np.concatenate(
            [table.get(name, none) + np.array([at, 0]) for table, at in zip(tables, offsets, strict=False)]
        )
        return np.stack([nodes[own[:, 0]], own[:, 1]], 1)

    nodes = _numbered(column("pieces"), column("cells"))
    count = int(nodes.max(initial=-1)) + 1
    matches, strengths = pairs("matches"), column("strengths")
    if len(exits := with_cells("exits")):
        across, their_strengths = matches_across(exits, with_cells("ends"), threshold)
        matches, strengths = np.hstack([matches, across]), np.append(strengths, their_strengths)
    roots = _joined(count, matches, strengths, pairs("contacts"))[nodes]
    firsts, samples = np.full(count, NOWHERE), np.zeros(count, column("samples").dtype)
    np.minimum.at(firsts, roots, column("firsts"))
    samples[roots] = column("samples")
    order = np.lexsort((firsts, samples))
    order = order[firsts[order] != NOWHERE]
    ids, samples = np.zeros(count, np.int64), samples[order]
    ids[order] = np.arange(1, len(order) + 1) - np.searchsorted(samples, samples)
    ran = np.unique(column("ran"), axis=0)[:, 0]
    return [np.append(0, ids[part]) for part in np.split(roots, offsets[1:-1])], len(ran) == len(np.unique(ran))


def _numbered(pieces: np.ndarray, cells: np.ndarray) -> np.ndarray:
    """A number for each row, the same in all blocks that have it.

    Ids are known by their cells, not by the model's numbers, which may depend on what else was in the call.
    """
    order, numbers = np.lexsort((cells, pieces)), np.zeros(len(cells), np.int64)
    numbers[run_starts(pieces[order], cells[order])[1:]] = 1
    numbers[order] = np.cumsum(numbers)
    return numbers


def _joined(count: int, matches: np.ndarray, strengths: np.ndarray, touching: np.ndarray) -> np.ndarray:
    """For each id, one that stands for its object. Ids that touch in their piece's core are told apart on purpose."""
    roots = connected(count, *matches)
    rivals: dict[int, list[int]] = {}
    for one, other in (fused := touching[:, roots[touching[0]] == roots[touching[1]]]).T.tolist():
        rivals.setdefault(one, []).append(other)
        rivals.setdefault(other, []).append(one)

    def may_join(ones: list[int], others: list[int]) -> bool:
        smaller, larger = sorted((ones, others), key=len)
        return not any(rival in larger for one in smaller for rival in rivals.get(one, ()))

    return rejoined(roots, fused[0], matches[0], matches[1], strengths, may_join)


def differing_objects(one: np.ndarray, other: np.ndarray) -> int:
    """How many objects of one array lack a twin in the other, with the same cells under any id. The larger count."""
    a, b, _ = counted_pairs(compacted(one)[0], compacted(other)[0])
    twins = (a > 0) & (b > 0) & (np.bincount(a)[a] == 1) & (np.bincount(b)[b] == 1)
    return int(max(a.max(initial=0), b.max(initial=0)) - twins.sum())
