"""Joining ids across the two ends of an axis that wraps around.

The pieces at the two ends may lie in different blocks of `store`, so they are tied by cells, in two columns of a
block's table. Both have pairs of a row of the table and a flat index into the whole result:

- "exits" has the cells just beyond an end that a piece, going by its wrapped padding, counts to one of its ids.
- "ends" has the first and the last cells of the axis, with the id that the piece which owns them gave them.
"""

from collections.abc import Iterable, Sequence

import numpy as np


def cells_at(
    ids: np.ndarray, held: Sequence[range], shape: Sequence[int], places: Iterable[tuple[int, int]]
) -> tuple[np.ndarray, np.ndarray]:
    """The ids other than 0 in some planes, and the flat indices of their cells in the whole result.

    Args:
        ids: An array of ids.
        held: For each axis, the cells that `ids` stands for. They may lie beyond the ends.
        shape: The shape of the whole result.
        places: For each plane, an axis and a cell on it. Planes that `ids` lacks are left out.
    """
    values, cells = [np.zeros(0, ids.dtype)], [np.zeros(0, np.int64)]
    for axis, place in places:
        if place in held[axis]:
            found = np.nonzero(plane := ids.take([place - held[axis].start], axis))
            corner = [place if at == axis else own.start for at, own in enumerate(held)]
            values.append(plane[found])
            cells.append(
                np.ravel_multi_index([at + start for at, start in zip(found, corner, strict=True)], shape, "wrap")
            )
    return np.concatenate(values), np.concatenate(cells)


def matches_across(exits: np.ndarray, ends: np.ndarray, threshold: float) -> tuple[np.ndarray, np.ndarray]:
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
