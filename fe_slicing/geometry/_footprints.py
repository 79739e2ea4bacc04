"""Which cells of an array the pieces of a plan will read, worked out for many pieces at once."""

from collections.abc import Callable, Sequence

import numpy as np

from fe_slicing.geometry._chain import ChainPlan
from fe_slicing.geometry._grid import Axis, GridPlan, grid_of
from fe_slicing.geometry._nested import NestedPlan
from fe_slicing.geometry._piece import as_slice
from fe_slicing.geometry._plan import Plan, Shape, geometry_of, levels_of

# An inner level of a nesting: its plan for each outer piece, and each wanted piece's outer and inner index.
_Level = tuple[Sequence[Plan], np.ndarray, np.ndarray]


def footprints(
    plan: Plan, indices: np.ndarray, shape: Shape, cuts: Sequence[bool], inner: Sequence[_Level] = ()
) -> np.ndarray:
    """For each piece and axis, the start and stop of the cells read. Only with wrap padding can they be out of bounds.

    Args:
        plan: Any plan whose windows are slices.
        indices: The pieces.
        shape: The shape of the array that is read.
        cuts: For each level of a nesting, whether it cuts this array.
        inner: The levels that cut these pieces again, outermost first.
    """
    if isinstance(plan, NestedPlan):
        outers, inners = plan.split_all(indices)
        return footprints(plan.outer, outers, shape, cuts, [(plan.inner, outers, inners), *inner])
    if isinstance(plan, ChainPlan):
        return _chain_footprints(plan, indices, shape, cuts, inner)
    if not cuts[0] and inner:
        return _inner_footprints(inner, np.arange(len(indices)), shape, cuts[1:])
    if cuts[0] and (grid := grid_of(plan)) is not None:
        return _grid_footprints(grid.for_shape(shape), indices, cuts[1:], inner)
    boxes = np.zeros((len(indices), len(shape), 2), np.int64)
    boxes[..., 1] = shape
    if cuts[0]:  # A piece that is not from a grid is read whole, even if it is to be cut again.
        distinct, choice = np.unique(indices, return_inverse=True)
        windows = [list(map(as_slice, geometry_of(plan).cells(index))) for index in distinct.tolist()]
        for at in (at for at in geometry_of(plan).cut_axes if at < len(shape)):
            boxes[:, at] = np.array([window[at].indices(shape[at])[:2] for window in windows])[choice]
    return boxes


def _chain_footprints(
    plan: ChainPlan, indices: np.ndarray, shape: Shape, cuts: Sequence[bool], inner: Sequence[_Level]
) -> np.ndarray:
    numbers, boxes = np.searchsorted(plan.starts, indices, "right") - 1, np.empty((len(indices), len(shape), 2), int)
    for rows in _alike(numbers):
        link, start = plan.links[numbers[rows[0]]], plan.starts[numbers[rows[0]]]
        rest = [(plans, outers[rows], inners[rows]) for plans, outers, inners in inner]
        boxes[rows] = footprints(
            link, indices[rows] - start, shape, [cuts[0]] * len(levels_of(link)) + [*cuts[1:]], rest
        )
    return boxes


def _inner_footprints(levels: Sequence[_Level], rows: np.ndarray, shape: Shape, cuts: Sequence[bool]) -> np.ndarray:
    """The footprints of inner pieces within their outer pieces, which all have `shape`.

    `rows` says which of the requested pieces to compute them for.
    """
    (plans, outers, inners), *deeper = levels
    distinct, choice = np.unique(outers[rows], return_inverse=True)
    boxes = np.empty((len(rows), len(shape), 2), np.int64)
    for alike in _alike(np.array([id(plans[outer]) for outer in distinct.tolist()])[choice]):
        some = rows[alike]
        rest = [(level[0], level[1][some], level[2][some]) for level in deeper]
        boxes[alike] = footprints(plans[outers[some[0]]], inners[some], shape, cuts, rest)
    return boxes


def _alike(rows: np.ndarray) -> list[np.ndarray]:
    """For each distinct row, the positions at which it occurs."""
    _, choice, counts = np.unique(rows, return_inverse=True, return_counts=True, axis=0)
    return np.split(np.argsort(choice.ravel(), kind="stable"), counts.cumsum()[:-1])


def grid_boxes(
    grid: GridPlan, indices: np.ndarray, columns: int, bounds: Callable[[Axis, int], tuple[int, ...]]
) -> np.ndarray:
    """An array of shape (pieces, axes, columns), filled on each cut axis by `bounds(axis, position)`.

    An uncut axis gets 0, the axis's length, and then zeros.
    """
    boxes = np.zeros((len(indices), len(grid.shape), columns), np.int64)
    boxes[..., 1] = grid.shape
    for (at, axis), numbers in zip(grid.axes.items(), np.unravel_index(indices, grid.counts), strict=True):
        if (high := numbers.max()) - (low := numbers.min()) < len(numbers):  # A narrow range needs no sort.
            distinct, choice = np.arange(low, high + 1), numbers - low
        else:
            distinct, choice = np.unique(numbers, return_inverse=True)
        boxes[:, at] = np.array([bounds(axis, number) for number in distinct.tolist()]).take(choice, 0)
    return boxes


def _grid_footprints(grid: GridPlan, indices: np.ndarray, cuts: Sequence[bool], inner: Sequence[_Level]) -> np.ndarray:
    boxes = grid_boxes(grid, indices, 2, lambda axis, n: (start := axis.start(n), start + axis.size(n)))
    if inner:
        sizes = (boxes[..., 1] - boxes[..., 0])[:, grid.piece_axes]
        for alike in _alike(sizes):
            place = np.ix_(alike, np.array(grid.piece_axes, int))
            own = _inner_footprints(inner, alike, tuple(sizes[alike[0]].tolist()), cuts)
            # An inner level that wraps reads both ends of the piece.
            whole = np.stack([0 * sizes[alike], sizes[alike]], -1)
            wraps = (own[..., :1] < 0) | (own[..., 1:] > whole[..., 1:])
            boxes[place] = boxes[place][..., :1] + np.where(wraps, whole, own)
    for at, mode in grid.padding.modes.items():
        firsts, lasts, end = boxes[:, at, 0], boxes[:, at, 1] - 1, grid.shape[at] - 1
        if mode == "mirror":  # The mirrored cells may lie outside the window's real ones.
            firsts, lasts = np.minimum(firsts, 2 * end - lasts), np.maximum(lasts, -firsts)
        if mode != "wrap":
            boxes[:, at] = np.stack([firsts.clip(0, end), lasts.clip(0, end) + 1], -1)
    return boxes
