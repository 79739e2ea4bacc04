"""Refusing slicers that run side by side if their pieces do not show the same places."""

import contextlib
from collections.abc import Iterable
from fractions import Fraction
from typing import Any

from fe_slicing.errors import SlicingError
from fe_slicing.geometry._grid import GridPlan, grid_of
from fe_slicing.geometry._halos import HaloAxis
from fe_slicing.geometry._plan import Plan, input_shape, levels_of
from fe_slicing.geometry._windows import SpreadAxis
from fe_slicing.slicer._keys import KeyedSlicer

_MOST_COMPARED = 4096


def refuse_drift(one: KeyedSlicer, plan: Plan, other: KeyedSlicer, theirs: Plan) -> None:
    """For two slicers with equal numbers of pieces."""
    if cause := _cause(one, plan, other, theirs):
        raise SlicingError(
            f"{one.name} of {list(one.cuts)} and {other.name} of {list(other.cuts)} run side by side, but {cause}. If "
            "their pieces are not meant to show the same places, cut each with its own call of forward_slicers."
        )


def _cause(one: KeyedSlicer, plan: Plan, other: KeyedSlicer, theirs: Plan) -> str | None:
    levels = [[level for level, _ in keyed.with_plans(own)] for keyed, own in ((one, plan), (other, theirs))]
    for index in (0, len(plan) - 1):  # The last outer piece of a nesting may be shorter, and have a plan of its own.
        plans = [[level for level, _ in levels_of(own, index)] for own in (plan, theirs)]
        for a, b, first, second in zip(*levels, *plans, strict=False):
            grids = grid_of(first), grid_of(second)
            if len(first) != len(second):  # They are nested differently, so only whole pieces can be compared.
                return _places_apart(plan, theirs) if input_shape(plan) == input_shape(theirs) else None
            if grids[0] is not None and grids[1] is not None:
                cause = _grids_apart(grids[0], grids[1])
            else:
                cause = _places_apart(first, second) if a.declared.is_tiling and b.declared.is_tiling else None
            if cause:
                return cause
        if min(map(len, plans)) == 1:
            break
    return None


def _grids_apart(one: GridPlan, other: GridPlan) -> str | None:
    axes = [[axis for axis in grid.whole_axes if axis.count > 1] for grid in (one, other)]
    counts = [" x ".join(str(axis.count) for axis in own) for own in axes]
    if len(axes[0]) != len(axes[1]):
        return None
    if counts[0] != counts[1]:
        return (
            f"they cut grids of {counts[0]} and {counts[1]}, so piece i lies at another place in each. Give them the "
            "same number of windows on each axis"
        )
    has_chunks = one.chunks is not None or other.chunks is not None
    for a, b in zip(*axes, strict=True):
        if (index := _first_out_of_step(a, b, has_chunks)) is None:
            continue
        where = f"on one axis their windows number {index} start at {a.start(index)} of {a.length} and at "
        where += f"{b.start(index)} of {b.length}"
        if index == a.count - 1 or isinstance(a, SpreadAxis) or isinstance(b, SpreadAxis):
            return (
                f"{where}, which are different places. Give both the same pad_mode, one that leaves the last window "
                "in step, such as 'constant' or 'partial'"
            )
        return (
            f"their strides of {a.step} and {b.step} are not in the proportion of their lengths, so their windows "
            f"drift apart: {where}. Give strides that are, in place of overlap"
        )
    return None


def _first_out_of_step(a: Any, b: Any, has_chunks: bool) -> int | None:
    """The number of a window that shows another place on axis `a` than on axis `b`, if there is one."""
    if a.length != b.length and 1 in (a.window, b.window):  # One entry for each window of the other.
        return None
    has_halos = isinstance(a, HaloAxis) or isinstance(b, HaloAxis)
    ratio = Fraction(*(axis.step if isinstance(axis, HaloAxis) else axis.window for axis in (a, b)))
    is_pyramid = abs(a.length - b.length * ratio) < max(ratio, 1)  # The coarser length may have been rounded.
    is_spread = isinstance(a, SpreadAxis) or isinstance(b, SpreadAxis)
    last = a.count - 1
    indices = _sample(a.count) if is_spread else sorted({1, last - 1, last})

    def is_shifted(index: int, ratio: Fraction) -> bool:
        return abs(a.start(index) - b.start(index) * ratio) >= max(ratio, 1)

    def is_outside(index: int, ratio: Fraction) -> bool:
        one, other = ((axis.start(index), axis.start(index) + axis.size(index)) for axis in (a, b))
        return _neither_holds(one, other, ratio)

    if is_pyramid:
        stepped = last - any(getattr(axis, "is_moved", False) for axis in (a, b))
        if stepped and a.step != b.step * ratio and not is_spread and not has_chunks:
            return 1
        return next((index for index in indices if (is_outside if has_halos else is_shifted)(index, ratio)), None)
    if has_chunks and a.length != b.length:  # Chunks may hold any number of entries for each window.
        return None
    if a.length == b.length:  # The longer window brings context, and must hold the shorter.
        return next((index for index in indices if is_outside(index, Fraction(1))), None)
    if has_halos:  # Tiles move inward at the ends, so their starts say nothing of a margin.
        return None
    # One array has a margin for its longer windows, so the offset between the two must stay the same.
    return next((index for index in indices if is_shifted(index, Fraction(a.step, b.step))), None)


def _places_apart(plan: Plan, theirs: Plan) -> str | None:
    """For plans that are not grids. Both inputs are taken to cover the same extent."""
    with contextlib.suppress(SlicingError):  # Not every plan says where its pieces lie.
        shapes = input_shape(plan), input_shape(theirs)
        for index in _sample(len(plan)):
            one, other = plan.piece(index), theirs.piece(index)
            for a, b in zip(one.axes, other.axes, strict=True) if len(one.axes) == len(other.axes) else ():
                spans = [(part.start, part.stop) for part in (one.window[a], other.window[b])]
                is_entry = shapes[0][a] != shapes[1][b] and len(plan) in (shapes[0][a], shapes[1][b])
                if not is_entry and _neither_holds(spans[0], spans[1], Fraction(shapes[0][a], shapes[1][b])):
                    return (
                        f"piece {index} lies at {plan.window(index)} in one and at {theirs.window(index)} in the "
                        "other. Have both plans list the same places in the same order, or use one slicer for all keys"
                    )
    return None


def _neither_holds(one: tuple[int, int], other: tuple[int, int], ratio: Fraction) -> bool:
    """Whether each span sticks out of the other by a cell of the coarser input. `ratio` scales `other` to `one`."""
    before, after = one[0] - other[0] * ratio, one[1] - other[1] * ratio
    return before * after > 0 and min(abs(before), abs(after)) >= max(ratio, Fraction(1))


def _sample(count: int) -> Iterable[int]:
    """All indices, or of very many the first and the last ones."""
    half = _MOST_COMPARED // 2
    return range(count) if count <= _MOST_COMPARED else [*range(half), *range(count - half, count)]
