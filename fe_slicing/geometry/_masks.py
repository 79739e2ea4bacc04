"""Which pieces of a plan a mask keeps."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fe_slicing.backend._functions import to_number
from fe_slicing.backend._places import along, read, shape_of
from fe_slicing.errors import SlicingError
from fe_slicing.geometry._boxes import boxes_of
from fe_slicing.geometry._grid import grid_of
from fe_slicing.geometry._nested import NestedPlan
from fe_slicing.geometry._plan import Plan, Shape, input_shape, levels_of

_SLAB_CELLS = 1 << 24


class Counted(NamedTuple):
    """The cells for which each piece of a plan counts.

    Attributes:
        boxes: For each piece and input axis, the start, the stop, and where the piece's array begins.
        axes: The input axes that those arrays have.
        cut: For each level, the input axes that it cuts.
        misfit: Why no further level can be placed inside these pieces, if so.
    """

    boxes: np.ndarray
    axes: list[int]
    cut: list[list[int]]
    misfit: str | None


def counted(plan: Plan, depth: int) -> Counted:
    """Only the first `depth` levels of a nesting are looked at: a deeper piece counts as its outer one does."""
    if not isinstance(plan, NestedPlan):
        return _of_one_level(plan)
    outer, left = counted(plan.outer, depth), depth - len(levels_of(plan.outer))
    boxes = np.repeat(outer.boxes, list(map(len, plan.inner)), axis=0)
    if left <= 0:
        return outer._replace(boxes=boxes)
    if outer.misfit is not None or not plan.cuts_twice:
        cause = outer.misfit or "the levels cut different keys"
        raise SlicingError(f"there is no telling where inner pieces lie on the mask: {cause}. Mask the outer level.")
    distinct = {id(own): own for own in plan.inner}
    inner = {name: counted(own, left) for name, own in distinct.items()}
    around = boxes[:, outer.axes]
    moved = np.concatenate([inner[id(own)].boxes for own in plan.inner]) + around[..., 2:]
    moved[..., :2] = moved[..., :2].clip(around[..., :1], around[..., 1:2])
    boxes[:, outer.axes], first = moved, inner[id(plan.inner[0])]
    cut = [[outer.axes[at] for at in level] for level in first.cut]
    misfit = next((own.misfit for own in inner.values() if own.misfit), None)
    return Counted(boxes, [outer.axes[at] for at in first.axes], outer.cut + cut, misfit)


def _of_one_level(plan: Plan) -> Counted:
    shape = input_shape(plan)
    if (grid := grid_of(plan)) is None:
        own = boxes_of(plan)
        axes = plan._fe_kept_axes(plan.piece(0), len(shape) if own.rank is None else own.rank)
        return Counted(np.stack([own.starts, own.stops, own.origins], -1), axes, [list(own.axes)], own.misfit)
    boxes = np.zeros((*grid.counts, len(shape), 3), np.int64)
    boxes[..., 1] = shape
    for number, (at, axis) in enumerate(grid.axes.items()):
        spans = np.array([(*axis.counted(index), axis.start(index)) for index in range(axis.count)])
        boxes[..., at, :] = spans.reshape(-1, *[1] * (len(grid.axes) - number - 1), 3)
    axes = [at for at in range(len(shape)) if at not in grid.dropped]
    return Counted(boxes.reshape(len(plan), -1, 3), axes, [list(grid.axes)], None)


def mask_axes(mask: Shape, shape: Shape, choices: Sequence[Sequence[int]]) -> list[int]:
    """The input axis that each axis of the mask spans. `choices` are sets of cut axes."""
    for axes in (range(len(shape)), *choices):
        if len(axes) == len(mask):
            return sorted(axes)
    raise SlicingError(
        f"the mask has shape {mask}, and the input {shape}. Give the mask the input's rank, or one axis for each of "
        f"the cut axes {sorted(choices[0])}."
    )


def stretch(sizes: Shape, lengths: Shape) -> float:
    """How unevenly the axes are scaled, beyond what rounding explains: 1 for a copy to scale."""
    pairs = [pair for pair in zip(sizes, lengths, strict=True) if pair[0] > 1]
    low = max(((size - 1) / length for size, length in pairs), default=1)
    return max(1, low / min(((size + 1) / length for size, length in pairs), default=1))


def looks_transposed(mask: Shape, lengths: Shape) -> bool:
    """Whether the mask is near to scale only when its axes are reversed."""
    pairs = [pair for pair in zip(mask, lengths, strict=True) if pair[0] > 1]
    sizes, of = tuple(size for size, _ in pairs), tuple(length for _, length in pairs)
    return stretch(sizes[::-1], of) < 1.05 and stretch(sizes, of) > 1.15


def kept_by(mask: Any, boxes: np.ndarray, lengths: Shape, min_share: float) -> np.ndarray:
    """Which boxes the mask touches, in that share of their cells. Both span `lengths`, each at its own resolution."""
    edges, ends, spans = [], [], list(zip(shape_of(mask), lengths, strict=True))
    for at, (size, length) in enumerate(spans):  # An end lies `distinct / length` cells into the mask.
        distinct, choice = np.unique(boxes[:, at, :2] * size, return_inverse=True)
        edges.append(np.unique(np.r_[0, distinct // length, -(-distinct // length), size]))
        ends.append((distinct, choice.reshape(-1, 2)))
    table, touched = _summed(mask, edges), []
    for own, (distinct, choice), (_, length) in zip(edges, ends, spans, strict=True):
        low, high = np.searchsorted(own, [distinct // length, -(-distinct // length)])
        touched.append((low[choice[:, 0]], high[choice[:, 1]]))
    sizes = boxes[..., 1] - boxes[..., 0]
    kept = (_within(table, touched) > 0) & (sizes > 0).all(1)
    if not min_share:
        return kept
    # Within one cell of the mask, the sums grow in proportion.
    for at, (own, (distinct, _), (_, length)) in enumerate(zip(edges, ends, spans, strict=True)):
        low, high = (table.take(np.searchsorted(own, n), at) for n in (distinct // length, -(-distinct // length)))
        table = low + (high - low) * (distinct % length / length).reshape(-1, *[1] * (len(spans) - at - 1))
    area = sizes.prod(1, float) * math.prod(size / length for size, length in spans)
    rounding = 2 ** len(spans) * np.finfo(float).eps * (table.max() + area)
    return kept & (_within(table, [choice.T for _, choice in ends]) >= min_share * area - rounding)


def _summed(mask: Any, edges: Sequence[np.ndarray]) -> np.ndarray:
    """For each corner of the edges, how many cells before it are inside. The mask is read slab by slab."""
    shape = shape_of(mask)
    table, swept = np.zeros([len(own) for own in edges], np.int64), int(np.argmax(shape))
    step = max(1, _SLAB_CELLS * shape[swept] // math.prod(shape))
    for start in range(0, shape[swept], step):
        stop = min(start + step, shape[swept])
        cells = to_number(read(mask, along(swept, slice(start, stop))))
        if cells.dtype.kind == "f" and np.isnan(cells).any():
            raise SlicingError("the mask holds NaN, which is neither inside nor outside. Pass a comparison: mask > 0.")
        cells, place = cells.astype(bool, copy=False), [slice(1, None)] * len(shape)
        first, last = np.searchsorted(edges[swept], [start, stop - 1], side="right")
        place[swept] = slice(first, last + 1)
        for at in reversed(range(len(shape))):
            starts = np.r_[0, edges[at][first:last] - start] if at == swept else edges[at][:-1]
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
