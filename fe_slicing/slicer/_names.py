"""Windows by name: turning a slicer's arguments into those for one order of axes, and back.

A *layout* is written like a window. It has the names that are given a size, None for another axis, and one `...`.
"""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from fe_slicing.config._arguments import is_many, listed
from fe_slicing.errors import SlicingError

Layout = tuple[Any, ...]
_BY_AXIS = {"overlap": 0, "scale": 1, "align": 1, "multiple": 1, "pad_mode": None}  # With the value of a name left out.
_BY_KEY = ("scale", "out_axes", "unslice_mode")


def layout_for(names: Sequence[Hashable], dims: Sequence[Hashable], from_end: bool) -> Layout:
    """For an array with `dims`. Its `...` lets other keys and the results have other ranks."""
    entries = [name if name in names else None for name in dims]
    places = [at for at, name in enumerate(dims) if name in names]
    return (..., *entries[places[0] :]) if from_end else (*entries[: places[-1] + 1], ...)


def by_position(
    sizes: Mapping[Any, Any], arguments: Mapping[str, Any], layout: Layout
) -> tuple[Layout, dict[str, Any]]:
    """The window or tile, and the other arguments."""
    if not sizes or not all(isinstance(name, str) for name in sizes):
        raise TypeError(
            f"Windows by name take the names of dimensions, such as {{'y': 256, 'x': 256}}, but got {sizes!r}."
        )
    strides = _by_name(arguments.get("strides"), "strides", list(sizes), None) or {}
    cut = [name for name, size in sizes.items() if size != -1 and strides.get(name) != 0]
    order = [cut.index(name) for name in layout if name in cut]

    def converted(argument: str, value: Any, may_have_keys: bool = True) -> Any:
        is_by_key = argument in _BY_KEY and isinstance(value, Mapping) and may_have_keys
        if is_by_key and argument != "unslice_mode" and 0 < len(value.keys() & sizes.keys()) < len(value):
            raise SlicingError(
                f"{argument} has the entries {list(value)}. Give it dimensions of {list(sizes)}, or keys."
            )
        if is_by_key and (argument == "unslice_mode" or not value or not sizes.keys() >= value.keys()):
            return {key: converted(argument, own, False) for key, own in value.items()}
        if argument == "unslice_mode":
            return np.transpose(value, order) if is_many(value) and np.ndim(value) == len(order) else value
        if argument == "out_axes":
            axes = _by_name(value, argument, cut, cut)
            return value if axes is None else tuple(axes[cut[number]] for number in order)
        if argument not in (*_BY_AXIS, "strides", "halo"):
            return value
        sized = [name for name, size in sizes.items() if size != -1]
        entries = _by_name(value, argument, list(sizes), None if argument in _BY_AXIS else sized)
        missing = _BY_AXIS.get(argument, 0)
        return (
            value if entries is None else tuple(name if name is ... else entries.get(name, missing) for name in layout)
        )

    size = tuple(name if name is ... else sizes.get(name, -1) for name in layout)
    return size, {argument: converted(argument, value) for argument, value in arguments.items()}


def _by_name(value: Any, argument: str, names: list[Any], needed: Sequence[Any] | None) -> dict[Any, Any] | None:
    """None for one value that serves all axes."""
    if isinstance(value, Mapping):
        if not set(needed or ()) <= value.keys() <= set(names):
            raise SlicingError(
                f"{argument} has the names {list(value)}. Give it {list(needed or names)}, like the window."
            )
        return dict(value)
    if not is_many(value) or not listed(value):
        return None
    if len(entries := list(value)) != len(names):
        raise SlicingError(f"{argument}={value!r} must be one value, a dict by name, or an entry for each of {names}.")
    return dict(zip(names, entries, strict=True))


def with_names(value: Any, layout: Sequence[Any]) -> Any:
    """The way back, for entries like the layout's, or a dict of them by key."""
    if isinstance(value, Mapping):
        return {key: with_names(own, layout) for key, own in value.items()}
    if not isinstance(value, tuple):
        return value
    return {name: entry for name, entry in zip(layout, value, strict=True) if isinstance(name, str)}
