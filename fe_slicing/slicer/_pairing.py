"""Warnings for arrays that are cut together or side by side, and whose pieces may not show the same place."""

import itertools
from collections.abc import Hashable, Iterable, Sequence
from fractions import Fraction
from typing import Any

from fe_slicing.errors import warn
from fe_slicing.geometry._grid import Grid
from fe_slicing.geometry._halos import HaloAxis
from fe_slicing.geometry._plan import Plan
from fe_slicing.slicer._roles import Role

Level = tuple[Role, Plan | None]


def warn_of_drift(first: Sequence[Level], second: Sequence[Level]) -> None:
    """For the levels of two slicers that run side by side."""
    for (role, plan), (other, theirs) in zip(first, second, strict=False):
        are_tilings = role.slicer._fe_tiles and other.slicer._fe_tiles
        if not (are_tilings and isinstance(plan, Grid) and isinstance(theirs, Grid)):
            continue
        axes = [[axis for axis in grid.whole_axes if axis.count > 1] for grid in (plan, theirs)]
        counts = [" x ".join(str(axis.count) for axis in own) for own in axes]
        start = f"{role.name} of {list(role.cuts)} and {other.name} of {list(other.cuts)} run side by side, but"
        if len(axes[0]) != len(axes[1]):
            continue
        if counts[0] != counts[1]:
            warn(
                other.slicer,
                "grids",
                f"{start} cut grids of {counts[0]} and {counts[1]}, so piece i lies at another place in each. Give "
                "them the same number of windows on each axis.",
            )
        elif drifting := [(a, b) for a, b in zip(*axes, strict=True) if _drifts(a, b)]:
            a, b = drifting[0]
            warn(
                other.slicer,
                "drift",
                f"{start} their strides of {a.step} and {b.step} are not in the proportion of their lengths, "
                f"{a.length} and {b.length}, so their windows drift apart. Give strides that are, in place of overlap.",
            )


def _drifts(a: Any, b: Any) -> bool:
    size_a, size_b = (axis.step if isinstance(axis, HaloAxis) else axis.window for axis in (a, b))
    ratio = Fraction(size_a, size_b)
    if abs(a.length - b.length * ratio) < max(ratio, 1):  # Two levels of a pyramid, whose lengths were rounded.
        stepped = max(0, a.count - 1 - any(getattr(axis, "is_moved", False) for axis in (a, b)))
        return stepped > 0 and a.step != b.step * ratio
    # One window may bring context, from an array that has a margin for it, or has none.
    ratio = Fraction(a.step, b.step)
    spans = [(a.length, b.length), (a.length - size_a, b.length - size_b)]
    return a.step != b.step and all(abs(one - other * ratio) >= max(ratio, 1) for one, other in spans)


def warn_of_labels(role: Role, plan: Plan, leaves: Iterable[tuple[str, Any]]) -> None:
    """xarray and pandas would align their arrays by name and label. Pieces are paired by position."""
    labelled = [(label, axes) for label, leaf in leaves if (axes := _labelled_axes(leaf))]
    cut = list(plan.axes) if isinstance(plan, Grid) else []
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
            role.slicer,
            ("labels", label, other),
            f"{role.name} pairs the cells of keys {label} and {other} by position, but they have {cause}, or pass "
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
