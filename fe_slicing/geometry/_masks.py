"""Which pieces of a plan a mask keeps."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fe_slicing.backend._functions import to_number
from fe_slicing.backend._places import read, shape_of
from fe_slicing.errors import SlicingError
from fe_slicing.geometry._boxes import boxes_of
from fe_slicing.geometry._footprints import grid_boxes
from fe_slicing.geometry._grid import grid_of
from fe_slicing.geometry._nested import NestedPlan
from fe_slicing.geometry._plan import Plan, Shape, geometry_of, input_shape, levels_of

_SLAB_CELLS = 1 << 24
_PAGE = 1 << 15  # How many pieces are tested at once. Each needs about 200 bytes of temporaries.


class Counted(NamedTuple):
    """The input cells that some pieces of a plan contribute to.

    Attributes:
        boxes: For each piece and input axis, the start, the stop, and where the piece's array begins.
        axes: The input axes that the pieces' arrays have.
        cut: For each level, the input axes that it cuts.
        misfit: Why the positions of inner pieces within these pieces cannot be worked out, or None if they can.
    """

    boxes: np.ndarray
    axes: list[int]
    cut: list[list[int]]
    misfit: str | None


def counted(plan: Plan, depth: int, pieces: range = range(1)) -> Counted:
    """The input cells that some consecutive pieces contribute to. By default, only the first piece.

    Only the first `depth` levels of a nesting are used. A piece at a deeper level gets the box of its outer piece.
    """
    if not isinstance(plan, NestedPlan):
        return _counted_in_one_level(plan, pieces)
    outers = range(plan.split(pieces[0])[0], plan.split(pieces[-1])[0] + 1)
    parts = [  # For each outer piece, the inner pieces that are asked for.
        range(max(pieces.start, own.start) - own.start, min(pieces.stop, own.stop) - own.start)
        for own in map(plan.indices_in, outers)
    ]
    outer, left = counted(plan.outer, depth, outers), depth - len(levels_of(plan.outer))
    boxes = np.repeat(outer.boxes, list(map(len, parts)), axis=0)
    if left <= 0:
        return outer._replace(boxes=boxes)
    if outer.misfit is not None or not plan.cuts_twice:
        cause = outer.misfit or "the levels cut different keys"
        raise SlicingError(f"there is no telling where inner pieces lie on the mask: {cause}. Mask the outer level.")
    plans = plan.inner[outers.start : outers.stop]
    distinct = {(id(own), part): own for own, part in zip(plans, parts, strict=True)}
    inner = {name: counted(own, left, name[1]) for name, own in distinct.items()}
    around, first = boxes[:, outer.axes], next(iter(inner.values()))
    moved = np.concatenate([inner[name].boxes for name in zip(map(id, plans), parts, strict=True)]) + around[..., 2:]
    moved[..., :2] = moved[..., :2].clip(around[..., :1], around[..., 1:2])
    boxes[:, outer.axes] = moved
    cut = [[outer.axes[at] for at in level] for level in first.cut]
    misfit = next((own.misfit for own in inner.values() if own.misfit), None)
    return Counted(boxes, [outer.axes[at] for at in first.axes], outer.cut + cut, misfit)


def _counted_in_one_level(plan: Plan, pieces: range) -> Counted:
    if (grid := grid_of(plan)) is not None:
        indices = np.arange(pieces.start, pieces.stop)
        boxes = grid_boxes(grid, indices, 3, lambda axis, n: (*axis.counted(n), axis.start(n)))
        return Counted(boxes, grid.piece_axes, [list(grid.axes)], None)
    own = boxes_of(plan)
    axes = geometry_of(plan).kept_axes(plan.piece(0), len(own.shape) if own.rank is None else own.rank)
    columns = [table[pieces.start : pieces.stop] for table in (own.starts, own.stops, own.origins)]
    return Counted(np.stack(columns, -1), axes, [list(own.axes)], own.misfit)


def mask_axes(mask: Shape, shape: Shape, choices: Sequence[Sequence[int]]) -> list[int]:
    """The input axis for each axis of the mask: all axes, or the first of `choices` that has the mask's rank."""
    for axes in (range(len(shape)), *choices):
        if len(axes) == len(mask):
            return sorted(axes)
    raise SlicingError(
        f"the mask has shape {mask}, and the input {shape}. Give the mask the input's rank, or one axis for each of "
        f"the cut axes {sorted(choices[0])}."
    )


def stretch(sizes: Shape, lengths: Shape) -> float:
    """The ratio of the largest to the smallest scale among the axes, allowing for rounding. 1 means equal scales."""
    pairs = [pair for pair in zip(sizes, lengths, strict=True) if pair[0] > 1]
    low = max(((size - 1) / length for size, length in pairs), default=1)
    return max(1, low / min(((size + 1) / length for size, length in pairs), default=1))


def kept_by(mask: Any, plan: Plan, depth: int, axes: Sequence[int], min_share: float) -> np.ndarray:
    """For each piece, whether the mask touches it and covers `min_share` of it. The mask spans the input's `axes`."""
    kept, lengths = np.empty(len(plan), bool), tuple(input_shape(plan)[at] for at in axes)
    for start in range(0, len(plan), _PAGE):
        boxes = counted(plan, depth, range(len(plan))[start : start + _PAGE]).boxes
        kept[start : start + _PAGE] = _touched(mask, boxes[:, axes], lengths, min_share)
    return kept


def _touched(mask: Any, boxes: np.ndarray, lengths: Shape, min_share: float) -> np.ndarray:
    """`kept_by` for boxes in an input of `lengths`. The mask spans the same input, at its own resolution."""
    sizes = boxes[..., 1] - boxes[..., 0]
    if not (is_real := (sizes > 0).all(1)).any():
        return is_real
    edges, ends, choices, spans = [], [], [], list(zip(shape_of(mask), lengths, strict=True))
    for at, (size, length) in enumerate(spans):
        # A box's end lies `distinct / length` cells into the mask, between the edges numbered `below` and `above`.
        distinct, choice = np.unique(boxes[:, at, :2] * size, return_inverse=True)
        own, numbers = np.unique(np.r_[distinct // length, -(-distinct // length)], return_inverse=True)
        edges.append(own)
        ends.append((*numbers.reshape(2, -1), distinct % length / length))
        choices.append(choice.reshape(-1, 2).T)
    table = _summed(mask, edges)
    touched = [(below[starts], above[stops]) for (below, above, _), (starts, stops) in zip(ends, choices, strict=True)]
    kept = (_within(table, touched) > 0) & is_real
    if not min_share:
        return kept
    for at, (below, above, fraction) in enumerate(ends):  # Within one cell of the mask, the sums grow linearly.
        low, high = table.take(below, at), table.take(above, at)
        table = low + (high - low) * fraction.reshape(-1, *[1] * (len(spans) - at - 1))
    area = sizes.prod(1, float) * math.prod(size / length for size, length in spans)
    rounding = 2 ** len(spans) * np.finfo(float).eps * (table.max() + area)
    return kept & (_within(table, choices) >= min_share * area - rounding)


def _summed(mask: Any, edges: Sequence[np.ndarray]) -> np.ndarray:
    """A summed-area table of the mask's true cells, with entries only at `edges`, counted from the first edges.

    Only the part of the mask that the edges enclose is read, slab by slab.
    """
    box = [slice(int(own[0]), int(own[-1])) for own in edges]
    shape = [part.stop - part.start for part in box]
    table, swept = np.zeros([len(own) for own in edges], np.int64), int(np.argmax(shape))
    step = max(1, _SLAB_CELLS * shape[swept] // math.prod(shape))
    for start in range(box[swept].start, box[swept].stop, step):
        stop = min(start + step, box[swept].stop)
        cells = to_number(read(mask, (*box[:swept], slice(start, stop), *box[swept + 1 :])))
        if cells.dtype.kind == "f" and np.isnan(cells).any():
            raise SlicingError("the mask holds NaN, which is neither inside nor outside. Pass a comparison: mask > 0.")
        cells, place = cells.astype(bool, copy=False), [slice(1, None)] * len(shape)
        first, last = np.searchsorted(edges[swept], [start, stop - 1], side="right")
        place[swept] = slice(first, last + 1)
        for at in reversed(range(len(shape))):
            starts = np.r_[0, edges[at][first:last] - start] if at == swept else edges[at][:-1] - box[at].start
            cells = np.add.reduceat(cells, starts, at, np.int64)
        table[tuple(place)] += cells
    for at in range(len(shape)):
        table.cumsum(at, out=table)
    return table


def _within(table: np.ndarray, bounds: Sequence[Any]) -> np.ndarray:
    """The sum within each box, from the table's values at its corners."""
    corners = itertools.product((0, 1), repeat=len(bounds))
    return sum(  # type: ignore[return-value]
        (-1) ** corner.count(0) * table[tuple(pair[end] for pair, end in zip(bounds, corner, strict=True))]
        for corner in corners
    )
