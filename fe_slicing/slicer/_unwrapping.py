"""The entry for wrapped arrays: bare arrays to cut, and slicers that go by position."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from fe_slicing.config._arguments import Key
from fe_slicing.errors import SlicingError, blame, warn
from fe_slicing.geometry._reader import Data
from fe_slicing.slicer._keys import KeyedSlicer
from fe_slicing.slicer._names import layout_for
from fe_slicing.wrappers._base import Wrapper, applies
from fe_slicing.wrappers._registry import map_wrapped, parts_of, wrapper_of

Dims = tuple[Hashable, ...]


def unwrapped(slicers: Sequence[KeyedSlicer], data: Data) -> tuple[list[KeyedSlicer], Data]:
    """Both as they are, if nothing is wrapped or named. What comes back may be passed in again."""
    found = []
    for slicer in slicers:
        keys = [key for key in slicer.cuts if key in data]
        try:
            if keys and slicer.axis_names:
                slicer, matched = _by_name(slicer, {key: data[key] for key in keys}, data)
                data = {**data, **{key: map_wrapped(_bare, value) for key, value in matched.items()}}
            elif wrapped := [key for key in keys if any(map(wrapper_of, parts_of(data[key])))]:
                data = {**data, **{key: map_wrapped(_bare_by_position, data[key]) for key in wrapped}}
        except (SlicingError, TypeError) as error:
            blame(error, slicer.name)
            raise
        found.append(slicer)
    return found, data


def first_part(value: Any) -> Any:
    return next((part for part in parts_of(value) if part is not None), None)


def dims_of(part: Any) -> Dims | None:
    names = None if (wrapper := wrapper_of(part)) is None else wrapper.axis_names(part)
    return None if names is None else tuple(names)


def _bare(wrapper: Wrapper, x: Any) -> Any:
    return wrapper.unwrap(x)


def _bare_by_position(wrapper: Wrapper, x: Any) -> Any:
    wrapper.axis_names(x)  # It refuses what is no array.
    return wrapper.unwrap(x) if applies(wrapper, by_name=False) else x


def _by_name(slicer: KeyedSlicer, values: Mapping[Key, Any], data: Data) -> tuple[KeyedSlicer, dict[Key, Any]]:
    """The slicer by position, and its keys with their axes in the order of the first."""
    key, first = next((key, first_part(value)) for key, value in values.items())
    dims, names = _required_dims(key, first, slicer.axis_names), slicer.axis_names
    others = [own for value in values.values() for part in parts_of(value) if (own := dims_of(part)) is not None]
    is_leading = dims[0] in names and dims[-1] not in names
    fits = [
        from_end
        for from_end in (not is_leading, is_leading)
        if all(_placed(_ordered(own, dims), dims, names, from_end) == _ordered(own, dims) for own in others)
    ]
    from_end = fits[0] if fits else not is_leading

    def matched(key: Key, wrapper: Wrapper, x: Any) -> Any:
        if (own := dims_of(x)) is None or x is first:
            return x
        levels = [level for level in slicer.cutters() if key in level.cuts]
        needed = [name for level in levels for name in level.axis_names]
        if (order := _placed(_ordered(_required_dims(key, x, needed), dims), dims, needed, from_end)) is None:
            raise SlicingError(
                f"key {key!r} has the dimensions {own}, which cannot be lined up with {dims} of the first key. Give it "
                "the missing ones with expand_dims or broadcast_like."
            )
        _warn_of_labels(slicer, key, x, first)
        return x if order == own else wrapper.transpose(x, order)

    values = {key: map_wrapped(partial(matched, key), value) for key, value in values.items()}
    by_key = {key: dims_of(first_part(value)) for key, value in values.items()}
    return _bound(slicer, by_key, from_end, partial(_matched_mask, data=data, first=first)), values


def _required_dims(key: Key, part: Any, names: Sequence[Hashable]) -> Dims:
    if (dims := dims_of(part)) is None:
        raise SlicingError(
            f"its windows go by the names {list(names)}, but key {key!r} holds a {type(part).__name__}, which has "
            "none. Pass an xarray DataArray, or give the windows by position."
        )
    if missing := [name for name in names if name not in dims]:
        raise SlicingError(
            f"key {key!r} has an array with the dimensions {dims}, which lacks {missing[0]!r}. Correct the name, or "
            "leave that array out of what is cut."
        )
    return dims


def _ordered(own: Dims, dims: Dims) -> Dims:
    """With those that are among `dims` in that order, and the others where they are."""
    shared = (name for name in dims if name in own)
    return tuple(next(shared) if name in dims else name for name in own)


def _placed(own: Dims, dims: Dims, names: Sequence[Hashable], from_end: bool) -> Dims | None:
    """With the `names` as far from one end as they are in `dims`, or None if there are too few axes for that."""
    places = {at - len(dims) * from_end: name for at, name in enumerate(dims) if name in names and name in own}
    slots = range(-len(own), 0) if from_end else range(len(own))
    rest = (name for name in own if name not in places.values())
    return tuple(places[at] if at in places else next(rest) for at in slots) if set(slots) >= places.keys() else None


def _bound(slicer: KeyedSlicer, dims: dict[Key, Dims | None], from_end: bool, mask_for: Any) -> KeyedSlicer:
    """`dims` are those of each key's pieces so far. Each level takes out of them what it drops."""
    if slicer.levels:
        mask = mask_for(slicer) if slicer.masks else None
        return replace(slicer, levels=tuple(_bound(own, dims, from_end, mask_for) for own in slicer.levels), mask=mask)
    keys = [key for key in slicer.cuts if key in dims]
    if keys and slicer.axis_names:
        if (own := dims[keys[0]]) is None or not set(own) >= set(slicer.axis_names):
            raise SlicingError(
                f"{slicer.name} cuts {list(slicer.axis_names)}, but the pieces of key {keys[0]!r} that it gets have "
                f"the dimensions {own}. Cut each name at one level."
            )
        slicer = slicer.by_position(layout_for(slicer.axis_names, own, from_end), len(own))
    for key in keys:
        if own := dims[key]:
            dims[key] = tuple(name for at, name in enumerate(own) if not {at, at - len(own)} & {*slicer.dropped_axes})
    return slicer


def _matched_mask(masked: KeyedSlicer, data: Data, first: Any) -> Any:
    """A mask that has names, in the order of the input's; else None."""
    mask, dims = masked.mask_in(data), dims_of(first) or ()
    if (own := dims_of(mask)) is None or (wrapper := wrapper_of(mask)) is None:
        return None
    cut = masked.cutters()[-1].axis_names
    if not set(cut) <= set(own) <= set(dims):
        raise SlicingError(
            f"the mask has the dimensions {own}, and the input {dims}. Give it {list(cut)}, or all of the input's; or "
            "pass its .values."
        )
    for name, ours, theirs in _shared_labels(mask, first):
        if len(ours) > 1 and len(theirs) > 1 and (ours[0] < ours[-1]) != (theirs[0] < theirs[-1]):
            raise SlicingError(f"the mask runs along {name!r} in the other direction than the input. Reverse it there.")
        if _span_apart(ours, theirs):
            warn(
                masked.slicer,
                ("extent", name),
                f"{masked.name}: the mask's labels along {name!r} run from {ours[0]} to {ours[-1]}, and the input's "
                f"from {theirs[0]} to {theirs[-1]}, but it is stretched over all of the input. Reindex it to that "
                "extent, or drop its labels if that is meant.",
            )
    return wrapper.unwrap(mask if (order := _ordered(own, dims)) == own else wrapper.transpose(mask, order))


def _span_apart(ours: np.ndarray, theirs: np.ndarray) -> bool:
    """By more than the larger of their cells, at either end."""
    kinds = {ours.dtype.kind, theirs.dtype.kind}
    if not (kinds <= set("iuf") or kinds in ({"M"}, {"m"})) or min(len(ours), len(theirs)) < 2:
        return False
    ours, theirs = (own.astype(float) if own.dtype.kind in "iuf" else own for own in (ours, theirs))
    cell = max(np.abs(np.diff(own)).max() for own in (ours, theirs))
    return bool(np.abs(ours[[0, -1]] - theirs[[0, -1]]).max() > cell)


def _shared_labels(one: Any, other: Any) -> list[tuple[Hashable, np.ndarray, np.ndarray]]:
    ours, theirs = (getattr(x, "indexes", {}) for x in (one, other))
    return (
        [
            (name, np.asarray(ours[name]), np.asarray(theirs[name]))
            for name in one.dims
            if name in ours and name in theirs
        ]
        if ours and theirs
        else []
    )


def _warn_of_labels(slicer: KeyedSlicer, key: Key, x: Any, first: Any) -> None:
    for name, ours, theirs in _shared_labels(x, first):
        if name not in slicer.axis_names and set(ours) != set(theirs):
            continue  # Other bands or classes.
        if len(ours) != len(theirs) or np.array_equal(ours, theirs):
            continue
        is_numeric = len(ours) > 1 and {ours.dtype.kind, theirs.dtype.kind} <= set("if")
        if not is_numeric or np.abs(ours - theirs).max() > np.abs(np.diff(theirs)).min() / 100:
            warn(
                slicer.slicer,
                ("labels", key, name),
                f"{slicer.name} pairs the cells of key {key!r} with those of the first key in order, but their labels "
                f"along {name!r} differ. Reindex one like the other, or drop those labels if that is meant.",
            )
