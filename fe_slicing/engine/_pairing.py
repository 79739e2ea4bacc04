"""Warnings for arrays that are cut together or side by side, and whose pieces may not show the same place."""

import contextlib
import itertools
from collections.abc import Hashable, Sequence
from fractions import Fraction
from typing import Any

from fe_slicing import nest
from fe_slicing.errors import SlicingError, warn
from fe_slicing.geometry._grid import GridPlan, grid_of
from fe_slicing.geometry._plan import Plan, input_shape
from fe_slicing.geometry._reader import Data, labelled_leaves
from fe_slicing.geometry._windows import SpreadAxis
from fe_slicing.slicer._keys import KeyedSlicer

Level = tuple[KeyedSlicer, Plan]


def warn_of_drift(first: Sequence[Level], second: Sequence[Level]) -> None:
    """For the levels of two slicers that run side by side."""
    for (one, plan), (other, theirs) in zip(first, second, strict=False):
        grids = [grid for grid in map(grid_of, (plan, theirs)) if grid is not None]
        if not (one.is_tiling and other.is_tiling):
            continue
        start = f"{one.name} of {list(one.cuts)} and {other.name} of {list(other.cuts)} run side by side, but"
        if len(grids) < 2:
            if (index := _first_apart(plan, theirs)) is not None:
                warn(
                    other.slicer,
                    "order",
                    f"{start} piece {index} lies at {plan.window(index)} in one and at {theirs.window(index)} in the "
                    "other. Have both plans list the same places in the same order, or use one slicer for all keys.",
                )
            continue
        axes = [[axis for axis in grid.whole_axes if axis.count > 1] for grid in grids]
        counts = [" x ".join(str(axis.count) for axis in own) for own in axes]
        if len(axes[0]) != len(axes[1]):
            continue
        if counts[0] != counts[1]:
            warn(
                other.slicer,
                "grids",
                f"{start} cut grids of {counts[0]} and {counts[1]}, so piece i lies at another place in each. Give "
                "them the same number of windows on each axis.",
            )
        elif drifting := [(a, b) for a, b in zip(*axes, strict=True) if _drifts(a, b, grids)]:
            a, b = drifting[0]
            warn(
                other.slicer,
                "drift",
                f"{start} their strides of {a.step} and {b.step} are not in the proportion of their lengths, "
                f"{a.length} and {b.length}, so their windows drift apart. Give strides that are, in place of overlap.",
            )
        elif any(_ends_apart(a, b) for a, b in zip(*axes, strict=True)):
            warn(
                other.slicer,
                "ends",
                f"{start} one moves its last window back and the other does not, so those two show different places. "
                "Give both the same pad_mode.",
            )
        elif any(_is_spread_apart(a, b) for a, b in zip(*axes, strict=True)):
            warn(
                other.slicer,
                "spread",
                f"{start} only one spreads its windows, so they show different places. Give both the same pad_mode.",
            )


def _is_spread_apart(a: Any, b: Any) -> bool:
    ratio, index = Fraction(a.step, b.step), a.count - 2
    is_one_spread = isinstance(a, SpreadAxis) != isinstance(b, SpreadAxis)
    return is_one_spread and abs(a.start(index) - b.start(index) * ratio) >= max(ratio, 1)


def _ends_apart(a: Any, b: Any) -> bool:
    ratio, last = Fraction(a.step, b.step), a.count - 1
    is_one_moved = {getattr(axis, "is_moved", None) for axis in (a, b)} == {True, False}
    return is_one_moved and abs(a.start(last) - b.start(last) * ratio) >= max(ratio, 1)


def _first_apart(*plans: Plan) -> int | None:
    """The first piece whose windows, scaled to one input, are not the same place: neither is inside the other."""
    with contextlib.suppress(SlicingError):
        for index in range(len(plans[0])):
            (one, shape), (other, theirs) = ((plan.piece(index), input_shape(plan)) for plan in plans)
            for a, b in zip(one.axes, other.axes, strict=False):
                ratio, ours, its = shape[a] / theirs[b], one.window[a], other.window[b]
                before, after = ours.start - its.start * ratio, ours.stop - its.stop * ratio
                if before * after > 0 and min(abs(before), abs(after)) >= max(ratio, 1):
                    return index if len(one.axes) == len(other.axes) else None
    return None


def _drifts(a: Any, b: Any, grids: Sequence[GridPlan]) -> bool:
    size_a, size_b = (axis.step if grid.has_halos else axis.window for axis, grid in zip((a, b), grids, strict=True))
    ratio = Fraction(size_a, size_b)
    if abs(a.length - b.length * ratio) < max(ratio, 1):  # Two levels of a pyramid, whose lengths were rounded.
        stepped = max(0, a.count - 1 - any(getattr(axis, "is_moved", False) for axis in (a, b)))
        return stepped > 0 and a.step != b.step * ratio
    # One window may bring context, from an array that has a margin for it, or has none.
    ratio = Fraction(a.step, b.step)
    spans = [(a.length, b.length), (a.length - size_a, b.length - size_b)]
    return a.step != b.step and all(abs(one - other * ratio) >= max(ratio, 1) for one, other in spans)


def warn_of_labels(slicer: KeyedSlicer, plan: Plan, batch: Data) -> None:
    """xarray and pandas would align their arrays by name and label. Pieces are paired by position."""
    data = {key: batch[key] for key in slicer.cuts if key in batch}
    if len(nest.leaves(data)) < 2:
        return
    labelled = [(label, axes) for _, label, leaf in labelled_leaves(data) if (axes := _labelled_axes(leaf))]
    cut = [] if (grid := grid_of(plan)) is None else list(grid.axes)
    for (label, axes), (other, theirs) in itertools.combinations(labelled, 2):
        names, others = list(axes), list(theirs)
        is_reordered = [name for name in names if name in theirs] != [name for name in others if name in axes]
        is_crossed = len(names) == len(others) and any(
            names[at] != others[at] and (names[at] in theirs or others[at] in axes) for at in cut if at < len(names)
        )
        shuffled = [name for name in names if name in theirs and _is_shuffled(axes[name], theirs[name])]
        if is_reordered or is_crossed:
            cause = f"the dimensions {tuple(names)} and {tuple(others)}. Transpose one to the other's order"
        elif shuffled:
            cause = f"their labels along {shuffled[0]!r} in different orders. Reindex one like the other"
        else:
            continue
        warn(
            slicer.slicer,
            ("labels", label, other),
            f"{slicer.name} pairs the cells of keys {label} and {other} by position, but they have {cause}, or pass "
            "their .values if that is meant.",
        )


def _labelled_axes(leaf: Any) -> dict[Hashable, Any]:
    """The name of each axis, with its labels or None."""
    if hasattr(leaf, "iloc"):
        return {"index": leaf.index}
    dims = getattr(leaf, "dims", None)
    return {name: getattr(leaf, "indexes", {}).get(name) for name in dims} if isinstance(dims, tuple) else {}


def _is_shuffled(one: Any, other: Any) -> bool:
    if one is None or other is None or len(one) != len(other):
        return False
    return not one.equals(other) and bool(one.isin(other).all())
