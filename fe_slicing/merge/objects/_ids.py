"""Arrays of instance ids, and the tables that say which of them are one object.

Each block has a table, with a row for each id of each piece. These columns describe the rows:

- "pieces" and "samples" say where the id was found. For "signs", see `_masks.py`.
- "cells" has the id's first cell in its piece, and "firsts" its first cell in the block, if any.

The other entries have lengths of their own:

- "matches" and "contacts" hold pairs of rows, and "strengths" has the IoU of each match.
- "ran" has the index of each piece, and a digest of what it found.
- "exits" and "ends" join ids across the ends of an axis that wraps, which may lie in different blocks. Both pair a row
  with a flat index into the whole result. "exits" has the cells just beyond an end that a piece, going by its wrapped
  padding, counts to one of its ids. "ends" has the first and last cells of the axis, with the ids of their owners.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from fe_slicing.errors import SlicingError
from fe_slicing.merge.objects._graphs import connected, rejoined

NOWHERE = np.iinfo(np.int64).max
Table = Mapping[str, np.ndarray]
_STRIP = 1 << 18


def run_starts(*rows: np.ndarray) -> np.ndarray:
    """The starts of the runs in which all these flat arrays are constant. Ids have long runs, so this saves work."""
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


def ids_at_ends(
    ids: np.ndarray, held: Sequence[range], shape: Sequence[int], axes: Iterable[int], beyond: int
) -> tuple[np.ndarray, np.ndarray]:
    """The ids other than 0 at both ends of some axes, and the flat indices of their cells in the whole result.

    Args:
        ids: An array of ids. It need not reach either end.
        held: For each axis, the cells that `ids` stands for. They may lie beyond the ends.
        shape: The shape of the whole result.
        axes: The axes that wrap around.
        beyond: 0 for the first and the last cells of an axis, or 1 for the cells just outside them.
    """
    values, cells = [np.zeros(0, ids.dtype)], [np.zeros(0, np.int64)]
    for axis, place in ((at, end) for at in axes for end in (-beyond, shape[at] - 1 + beyond)):
        if place in held[axis]:
            found = np.nonzero(plane := ids.take([place - held[axis].start], axis))
            corner = [place if at == axis else own.start for at, own in enumerate(held)]
            values.append(plane[found])
            cells.append(np.ravel_multi_index(tuple(map(np.add, found, corner)), shape, "wrap"))
    return np.concatenate(values), np.concatenate(cells)


def _matches_across(exits: np.ndarray, ends: np.ndarray, threshold: float) -> tuple[np.ndarray, np.ndarray]:
    """The pairs of ids that share `threshold` of the smaller's cells there, and the IoU of each pair.

    `exits` and `ends` have an id and a cell in each row.
    """
    exits, ends = np.unique(exits, axis=0), ends[np.unique(ends[:, 1], return_index=True)[1]]
    is_shared = np.isin(exits[:, 1], ends[:, 1])
    owners = ends[np.searchsorted(ends[:, 1], exits[is_shared, 1]), 0]
    pairs, shared = np.unique([exits[is_shared, 0], owners], axis=1, return_counts=True)
    sizes = np.bincount(exits[:, 0])[pairs[0]], np.bincount(ends[:, 0])[pairs[1]]
    is_match = shared / np.minimum(*sizes) >= threshold
    return pairs[:, is_match], (shared / (sizes[0] + sizes[1] - shared))[is_match]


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
    """For each table, a lookup from its ids to the final ones; and whether the blocks saw shared pieces alike."""
    offsets = np.cumsum([0, *(len(table["pieces"]) for table in tables)])
    shifted = list(zip(tables, offsets, strict=False))  # Each table, and where its rows begin among all rows.

    def column(name: str) -> np.ndarray:
        return np.concatenate([table[name] for table in tables])

    def pairs(name: str) -> np.ndarray:
        return nodes[np.concatenate([table[name] + at for table, at in shifted])].T

    def with_cells(name: str) -> np.ndarray:
        none = np.zeros((0, 2), np.int64)  # A draft of an earlier release lacks these columns.
        rows, cells = np.concatenate([table.get(name, none) + np.array([at, 0]) for table, at in shifted]).T
        return np.stack([nodes[rows], cells], 1)

    nodes = _numbered(column("pieces"), column("cells"))
    count = int(nodes.max(initial=-1)) + 1
    matches, strengths = pairs("matches"), column("strengths")
    if len(exits := with_cells("exits")):
        across, their_strengths = _matches_across(exits, with_cells("ends"), threshold)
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
    """How many objects have no twin with the same cells in the other array, counted in the array that has more."""
    a, b, _ = counted_pairs(compacted(one)[0], compacted(other)[0])
    twins = (a > 0) & (b > 0) & (np.bincount(a)[a] == 1) & (np.bincount(b)[b] == 1)
    return int(max(a.max(initial=0), b.max(initial=0)) - twins.sum())
