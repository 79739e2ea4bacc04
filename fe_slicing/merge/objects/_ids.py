"""The tables that say which instance ids are one object.

Each block has a table, with a row for each id of each piece. These columns describe the rows:

- "pieces" and "samples" say where the id was found. For "signs", see `_masks.py`.
- "cells" has the id's first cell in its piece, and "firsts" its first cell in the block, if any.

The other entries have lengths of their own:

- "matches" and "contacts" hold pairs of rows, and "strengths" says how sure each match is.
- "ran" has the index of each piece, and a digest of what it found.
- "exits" and "ends" join ids across the ends of an axis that wraps, which may lie in different blocks. Both pair a row
  with a flat index into the whole result. "exits" has the cells just beyond an end that a piece, going by its wrapped
  padding, counts to one of its ids. "ends" has the first and last cells of the axis, with the ids of their owners.

The tables of a stack of planes have further entries, which `_planes.py` describes.
"""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from fe_slicing.merge.objects._graphs import connected, rejoined
from fe_slicing.merge.objects._planes import FIRST, LAST, STACKED, matches_in_stack
from fe_slicing.merge.objects._runs import run_starts, strength

NOWHERE = np.iinfo(np.int64).max
Table = Mapping[str, np.ndarray]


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
    """The pairs of ids that share `threshold` of the smaller's cells there, and each pair's strength.

    `exits` and `ends` have an id and a cell in each row.
    """
    exits, ends = np.unique(exits, axis=0), ends[np.unique(ends[:, 1], return_index=True)[1]]
    is_shared = np.isin(exits[:, 1], ends[:, 1])
    owners = ends[np.searchsorted(ends[:, 1], exits[is_shared, 1]), 0]
    pairs, shared = np.unique([exits[is_shared, 0], owners], axis=1, return_counts=True)
    sizes = np.bincount(exits[:, 0])[pairs[0]], np.bincount(ends[:, 0])[pairs[1]]
    is_match = shared / np.minimum(*sizes) >= threshold
    return pairs[:, is_match], strength(shared, *sizes)[is_match]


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
    roots = _joined(count, matches, strengths, touching := pairs("contacts"))
    if STACKED in tables[0]:
        roots = _joined(count, *_through_stack(shifted, roots[nodes], count, threshold), roots[touching])[roots]
    roots = roots[nodes]
    firsts, samples = np.full(count, NOWHERE), np.zeros(count, column("samples").dtype)
    np.minimum.at(firsts, roots, column("firsts"))
    samples[roots] = column("samples")
    order = np.lexsort((firsts, samples))
    order = order[firsts[order] != NOWHERE]
    ids, samples = np.zeros(count, np.int64), samples[order]
    ids[order] = np.arange(1, len(order) + 1) - np.searchsorted(samples, samples)
    ran = np.unique(column("ran"), axis=0)[:, 0]
    return [np.append(0, ids[part]) for part in np.split(roots, offsets[1:-1])], len(ran) == len(np.unique(ran))


def _through_stack(
    tables: Sequence[tuple[Table, int]], objects: np.ndarray, count: int, threshold: float
) -> tuple[np.ndarray, np.ndarray]:
    """The matches between planes. Each table comes with its first row in `objects`, which are those within planes."""

    def entry(name: str, rows: int) -> np.ndarray:
        return np.concatenate(
            [np.hstack([objects[own[name][:, :rows] + at], own[name][:, rows:]]) for own, at in tables]
        )

    areas = sum(np.bincount(objects[at : at + len(own["areas"])], own["areas"], count) for own, at in tables)
    return matches_in_stack(np.asarray(areas), entry(STACKED, 2), entry(FIRST, 1), entry(LAST, 1), threshold)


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

    def may_join(ones: list[int], others: list[int], match: tuple[int, int]) -> bool:
        smaller, larger = sorted((ones, others), key=len)
        return not any(rival in larger for one in smaller for rival in rivals.get(one, ()))

    return rejoined(roots, fused[0], matches[0], matches[1], strengths, may_join)
