"""Preparing wrapped arrays for a call: take off their metadata, and turn windows by name into windows by position."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from fe_slicing.config._arguments import Key
from fe_slicing.errors import SlicingError, blaming
from fe_slicing.geometry._reader import Data
from fe_slicing.slicer import _matching as matching
from fe_slicing.slicer._keys import KeyedSlicer
from fe_slicing.slicer._matching import Labelled
from fe_slicing.slicer._sized import on_axes
from fe_slicing.wrappers._labels import Dims, axes_of, dims_of, in_order_of, is_series, ordered, transposed
from fe_slicing.wrappers._registry import bare, map_parts, parts_of, wrapper_of


def unwrapped(slicers: Sequence[KeyedSlicer], data: Data) -> tuple[list[KeyedSlicer], Data]:
    """The slicers by position, and the data with bare arrays. If nothing is wrapped or named, neither changes."""
    found, earlier = [], list[list[Labelled]]()
    for slicer in slicers:
        values = {key: data[key] for key in slicer.cuts if key in data}
        parts = (part for value in values.values() for part in parts_of(value))
        if values and (slicer.axis_names or any(wrapper_of(part) or is_series(part) for part in parts)):
            by_name = bool(slicer.axis_names)
            with blaming(slicer.name):
                slicer, values = _by_name(slicer, values) if by_name else (slicer, _by_position(values))
                if arrays := matching.labelled_in(slicer, values):
                    matching.refuse_other_cells(arrays)
                    for others in earlier:
                        matching.refuse_other_places(others, arrays)
                    earlier.append(arrays)
                    slicer = matching.with_matched_masks(slicer, {**data, **values}, arrays[0], by_name)
                data = {**data, **{key: map_parts(partial(bare, by_name), value) for key, value in values.items()}}
        found.append(slicer)
    return found, data


def first_part(value: Any) -> Any:
    return next((part for part in parts_of(value) if part is not None), None)


def _by_position(values: Mapping[Key, Any]) -> dict[Key, Any]:
    """The values, with their axes and labels in the order of the first array that has named axes."""
    first = next(filter(axes_of, parts_of(values)), None)

    def matched(x: Any) -> Any:
        return x if x is first else in_order_of(transposed(x, ordered(axes_of(x) or (), axes_of(first) or ())), first)

    return {key: map_parts(matched, value, axes_of) for key, value in values.items()}


def _by_name(slicer: KeyedSlicer, values: Mapping[Key, Any]) -> tuple[KeyedSlicer, dict[Key, Any]]:
    """The slicer by position, and the values with their axes and labels in the order of the first array."""
    key, first = next((key, first_part(value)) for key, value in values.items())
    dims, names = _required_dims(key, first, slicer.axis_names), slicer.axis_names
    others = [ordered(own, dims) for own in map(dims_of, parts_of(values)) if own is not None]
    is_leading = dims[0] in names and dims[-1] not in names
    # Count axes from the end at which all the arrays line up. If both ends or neither do, from the one with the names.
    fits = (end for end in (not is_leading, is_leading) if all(_placed(own, dims, names, end) == own for own in others))
    from_end = next(fits, not is_leading)

    def matched(key: Key, x: Any) -> Any:
        if (own := dims_of(x)) is None or x is first:
            return x
        levels = [level for level in slicer.cutters if key in level.cuts]
        needed = [name for level in levels for name in level.axis_names]
        if (order := _placed(ordered(_required_dims(key, x, needed), dims), dims, needed, from_end)) is None:
            raise SlicingError(
                f"key {key!r} has the dimensions {own}, which cannot be lined up with {dims} of the first key. Give it "
                "the missing ones with expand_dims or broadcast_like."
            )
        return in_order_of(transposed(x, order), first)

    values = {key: map_parts(partial(matched, key), value) for key, value in values.items()}
    by_key = {key: dims_of(first_part(value)) for key, value in values.items()}
    return _with_names_placed(slicer, by_key, from_end), values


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


def _placed(own: Dims, dims: Dims, names: Sequence[Hashable], from_end: bool) -> Dims | None:
    """Reorder `own` so that the `names` are as far from one end as in `dims`. None if it has too few axes."""
    places = {at - len(dims) * from_end: name for at, name in enumerate(dims) if name in names and name in own}
    slots = range(-len(own), 0) if from_end else range(len(own))
    rest = (name for name in own if name not in places.values())
    return tuple(places[at] if at in places else next(rest) for at in slots) if set(slots) >= places.keys() else None


def _with_names_placed(slicer: KeyedSlicer, dims: dict[Key, Dims | None], from_end: bool) -> KeyedSlicer:
    """Place each level's names on axes. `dims` has each key's dimensions, and loses those that a level drops."""
    if slicer.levels:
        return replace(slicer, levels=tuple(_with_names_placed(own, dims, from_end) for own in slicer.levels))
    if slicer.links:  # Each link gets the whole input, and the first decides what later levels get.
        copies = [dims, *(dict(dims) for _ in slicer.links[1:])]
        links = (_with_names_placed(link, own, from_end) for link, own in zip(slicer.links, copies, strict=True))
        return replace(slicer, links=tuple(links))
    keys = [key for key in slicer.cuts if key in dims]
    if keys and slicer.axis_names:
        if (own := dims[keys[0]]) is None or not set(own) >= set(slicer.axis_names):
            raise SlicingError(
                f"{slicer.name} cuts {list(slicer.axis_names)}, but the pieces of key {keys[0]!r} that it gets have "
                f"the dimensions {own}. Cut each name at one level."
            )
        slicer = replace(slicer, slicer=on_axes(slicer.slicer, own, from_end))
    for key in keys:
        if own := dims[key]:
            dims[key] = slicer.declared.piece_dims(own)
    return slicer
