"""The names and labels of axes, as xarray, pandas and plugins' wrappers have them, and how two sets of labels relate.

Labels are a pandas Index. pandas is never imported here: it is loaded already wherever there is an Index.
"""

from collections.abc import Hashable
from typing import Any

import numpy as np

from fe_slicing.wrappers._registry import wrapper_of

Dims = tuple[Hashable, ...]
_ROWS = "index"  # The name of a Series' one axis.


def dims_of(part: Any) -> Dims | None:
    """The names of a wrapped array's axes, if it has any."""
    names = None if (wrapper := wrapper_of(part)) is None else wrapper.axis_names(part)
    return None if names is None else tuple(names)


def is_series(part: Any) -> bool:
    return hasattr(type(part), "iloc") and getattr(part, "ndim", None) == 1


def axes_of(part: Any) -> Dims | None:
    """As `dims_of`, and also for a pandas Series."""
    return (_ROWS,) if is_series(part) else dims_of(part)


def labels_of(part: Any, name: Hashable) -> Any:
    """The labels along one axis, or None."""
    if is_series(part):
        return part.index if name == _ROWS else None
    return part.indexes.get(name) if hasattr(type(part), "isel") and name in part.dims else None


def taken(part: Any, name: Hashable, order: np.ndarray) -> Any:
    """The cells at these positions along one axis. A lazy array stays unread."""
    index: Any = order
    if len(steps := np.unique(np.diff(order))) == 1 and abs(step := int(steps[0])) == 1:  # A slice makes no copy.
        stop = int(order[-1]) + step
        index = slice(int(order[0]), None if stop < 0 else stop, step)
    return part.iloc[index] if is_series(part) else part.isel({name: index})


def ordered(own: Dims, dims: Dims) -> Dims:
    """Reorder the names that `own` shares with `dims` to follow `dims`. The other names keep their places."""
    shared = (name for name in dims if name in own)
    return tuple(next(shared) if name in dims else name for name in own)


def transposed(part: Any, order: Dims) -> Any:
    wrapper = wrapper_of(part)
    return part if wrapper is None or order == axes_of(part) else wrapper.transpose(part, order)


def in_order_of(part: Any, first: Any) -> Any:
    """`part`, reordered to match `first` along each axis on which they have the same labels in a different order."""
    for name in axes_of(part) or ():
        ours, theirs = labels_of(part, name), labels_of(first, name)
        if ours is None or theirs is None or len(ours) != len(theirs) or agree(ours, theirs):
            continue
        if (order := positions_of(theirs, ours)) is not None:
            part = taken(part, name, order)
        elif ours.is_unique and agree(ours[::-1], theirs):
            part = taken(part, name, np.arange(len(ours))[::-1])
    return part


def positions_of(wanted: Any, among: Any) -> np.ndarray | None:
    """The position in `among` of each wanted label; or None if a label is missing or repeated."""
    if not among.is_unique or not wanted.is_unique or among.nlevels != wanted.nlevels:
        return None
    order = among.get_indexer(wanted)
    return order if (order >= 0).all() else None


def agree(ours: Any, theirs: Any) -> bool:
    """Whether two sets of labels name the same cells in the same order.

    Numbers may be up to half a cell apart, as they are after rounding, or if one set marks the corners of cells and the
    other their centres.
    """
    if ours.equals(theirs):
        return True
    if len(ours) != len(theirs) or (places := on_one_line(ours, theirs)) is None:
        return False
    return bool(np.abs(places[0] - places[1]).max() <= np.abs(np.diff(places[1])).min() * 0.501)


def on_one_line(ours: Any, theirs: Any) -> tuple[np.ndarray, np.ndarray] | None:
    """Both sets of labels as floats in one unit. None unless both are monotonic, and both numbers or both times."""
    kinds = {ours.dtype.kind, theirs.dtype.kind}
    if not (kinds <= set("iuf") or kinds in ({"M"}, {"m"})) or min(len(ours), len(theirs)) < 2:
        return None
    if not all(own.is_monotonic_increasing or own.is_monotonic_decreasing for own in (ours, theirs)):
        return None
    if kinds <= set("iuf"):
        return np.asarray(ours, float), np.asarray(theirs, float)
    if (getattr(ours, "tz", None) is None) != (getattr(theirs, "tz", None) is None):
        return None
    return np.asarray((ours - theirs[0]).total_seconds()), np.asarray((theirs - theirs[0]).total_seconds())


def run_opposite_ways(ours: np.ndarray, theirs: np.ndarray) -> bool:
    return bool((ours[-1] - ours[0]) * (theirs[-1] - theirs[0]) < 0)


def span_one_extent(ours: np.ndarray, theirs: np.ndarray) -> bool:
    """Whether labels at two resolutions cover the same extent, to within one coarse cell at each end."""
    edges = [own[[0, -1]] + (own[[0, -1]] - own[[1, -2]]) / 2 for own in (ours, theirs)]
    fine, coarse = sorted(np.abs(np.diff(own)).max() for own in (ours, theirs))
    return bool(np.abs(edges[0] - edges[1]).max() <= coarse - fine * 0.499)
