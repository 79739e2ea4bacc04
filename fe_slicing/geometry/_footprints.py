"""Which cells of an array the pieces of a plan will read, worked out for many pieces at once."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from fe_slicing.geometry._grid import GridPlan, grid_of
from fe_slicing.geometry._nested import NestedPlan
from fe_slicing.geometry._piece import as_slice
from fe_slicing.geometry._plan import Plan, Shape, levels_of

# From the positions of some pieces among those asked for, and their arrays' shape, to what is read of those arrays.
_Inner = Callable[[np.ndarray, Shape], np.ndarray]


def footprints(
    plan: Plan, indices: np.ndarray, shape: Shape, cuts: Sequence[bool], inner: _Inner | None = None
) -> np.ndarray:
    """For each of some pieces and each axis, a start and a stop. They lie outside an axis only if it wraps.

    Args:
        plan: Any plan whose windows are slices.
        indices: The pieces.
        shape: That of the array.
        cuts: For each level of a nesting, whether it cuts this array.
        inner: What a level further in reads of these pieces, if not all.
    """
    if isinstance(plan, NestedPlan):
        return _nested(plan, indices, shape, cuts, inner)
    if not cuts[0] and inner is not None:
        return inner(np.arange(len(indices)), shape)
    boxes = np.zeros((len(indices), len(shape), 2), np.int64)
    boxes[..., 1] = shape
    if cuts[0] and (grid := grid_of(plan)) is not None:
        _place_grid(grid.for_shape(shape), indices, boxes, inner)
    elif cuts[0]:  # Such a piece is read whole, even if it is to be cut again.
        distinct, choice = np.unique(indices, return_inverse=True)
        windows = [list(map(as_slice, plan._fe_cells(index))) for index in distinct.tolist()]
        for at in (at for at in plan._fe_axes if at < len(shape)):
            boxes[:, at] = np.array([window[at].indices(shape[at])[:2] for window in windows])[choice]
    return boxes


def _nested(
    plan: NestedPlan, indices: np.ndarray, shape: Shape, cuts: Sequence[bool], inner: _Inner | None
) -> np.ndarray:
    outer, own = plan.split_all(indices)
    depth, (distinct, choice) = len(levels_of(plan.outer)), np.unique(outer, return_inverse=True)
    names = np.array([id(plan.inner[number]) for number in distinct.tolist()])[choice]

    def within(chosen: np.ndarray, piece_shape: Shape) -> np.ndarray:
        boxes = np.empty((len(chosen), len(piece_shape), 2), np.int64)
        for alike in _alike(names[chosen]):
            some = chosen[alike]
            further = None if inner is None else partial(_among, inner, some)
            boxes[alike] = footprints(plan.inner[outer[some[0]]], own[some], piece_shape, cuts[depth:], further)
        return boxes

    return footprints(plan.outer, outer, shape, cuts[:depth], within)


def _among(inner: _Inner, some: np.ndarray, chosen: np.ndarray, shape: Shape) -> np.ndarray:
    return inner(some[chosen], shape)


def _alike(rows: np.ndarray) -> list[np.ndarray]:
    """For each distinct row, the positions that have it."""
    _, choice, counts = np.unique(rows, return_inverse=True, return_counts=True, axis=0)
    return np.split(np.argsort(choice.ravel(), kind="stable"), counts.cumsum()[:-1])


def _distinct(numbers: np.ndarray) -> tuple[Sequence[int], np.ndarray]:
    """A table with all of them, and the place of each in it. Those that lie close together need no sorting."""
    if len(span := range(numbers.min(), numbers.max() + 1)) <= len(numbers):
        return span, numbers - span.start
    distinct, choice = np.unique(numbers, return_inverse=True)
    return distinct.tolist(), choice


def _place_grid(grid: GridPlan, indices: np.ndarray, boxes: np.ndarray, inner: _Inner | None) -> None:
    for (at, axis), numbers in zip(grid.axes.items(), np.unravel_index(indices, grid.counts), strict=True):
        distinct, choice = _distinct(numbers)
        boxes[:, at] = np.array([(start := axis.start(n), start + axis.size(n)) for n in distinct]).take(choice, 0)
    if inner is not None:
        kept = [at for at in range(len(grid.shape)) if at not in grid.dropped]
        sizes = (boxes[..., 1] - boxes[..., 0])[:, kept]
        for alike in _alike(sizes):
            place = np.ix_(alike, np.array(kept, int))
            # An inner level that wraps reads both ends of the piece.
            own = inner(alike, tuple(sizes[alike[0]].tolist()))
            whole = np.stack([0 * sizes[alike], sizes[alike]], -1)
            wraps = (own[..., :1] < 0) | (own[..., 1:] > whole[..., 1:])
            boxes[place] = boxes[place][..., :1] + np.where(wraps, whole, own)
    for at, mode in grid.padding.modes.items():
        if mode != "wrap":
            boxes[:, at] = _real_cells(boxes[:, at, 0], boxes[:, at, 1] - 1, grid.shape[at] - 1, mode == "mirror")


def _real_cells(firsts: np.ndarray, lasts: np.ndarray, end: int, mirrors: bool) -> np.ndarray:
    """`cells_read`, for many extents. Under a mirror it may be a little more."""
    if mirrors:
        firsts, lasts = np.minimum(firsts, 2 * end - lasts), np.maximum(lasts, -firsts)
    return np.stack([firsts.clip(0, end), lasts.clip(0, end) + 1], -1)
