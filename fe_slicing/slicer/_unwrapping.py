"""The entry for wrapped arrays: bare arrays to cut, and slicers that go by position."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from fe_slicing.config._arguments import Key
from fe_slicing.errors import SlicingError, blame
from fe_slicing.geometry._reader import Data
from fe_slicing.slicer import _matching as matching
from fe_slicing.slicer._keys import KeyedSlicer
from fe_slicing.slicer._matching import Labelled, ordered
from fe_slicing.slicer._names import layout_for
from fe_slicing.wrappers._base import Wrapper, applies, checked
from fe_slicing.wrappers._labels import Dims, axes_of, dims_of, in_order_of, is_series
from fe_slicing.wrappers._registry import map_wrapped, parts_of, wrapper_of


def unwrapped(slicers: Sequence[KeyedSlicer], data: Data) -> tuple[list[KeyedSlicer], Data]:
    """Both as they are, if nothing is wrapped or named. What comes back may be passed in again."""
    found, earlier = [], list[list[Labelled]]()
    for slicer in slicers:
        values = {key: data[key] for key in slicer.cuts if key in data}
        parts = (part for value in values.values() for part in parts_of(value))
        if values and (slicer.axis_names or any(wrapper_of(part) or is_series(part) for part in parts)):
            by_name = bool(slicer.axis_names)
            try:
                slicer, values = _by_name(slicer, values) if by_name else (slicer, _by_position(values))
                if arrays := matching.labelled_in(slicer, values):
                    matching.refuse_other_cells(arrays)
                    for others in earlier:
                        matching.refuse_other_places(others, arrays)
                    earlier.append(arrays)
                    slicer = matching.with_matched_masks(slicer, {**data, **values}, arrays[0], by_name)
                data = {**data, **{key: map_wrapped(partial(_bare, by_name), value) for key, value in values.items()}}
            except (SlicingError, TypeError) as error:
                blame(error, slicer.name)
                raise
        found.append(slicer)
    return found, data


def first_part(value: Any) -> Any:
    return next((part for part in parts_of(value) if part is not None), None)


def _bare(by_name: bool, wrapper: Wrapper, x: Any) -> Any:
    x = checked(wrapper, x)
    return wrapper.unwrap(x) if applies(wrapper, by_name) else x


def _by_position(values: Mapping[Key, Any]) -> dict[Key, Any]:
    """The keys, with their axes and labels in the order of the first array that has any."""
    first = next(filter(axes_of, (part for value in values.values() for part in parts_of(value))), None)
    return {key: value if first is None else matching.matched_to(first, value) for key, value in values.items()}


def _by_name(slicer: KeyedSlicer, values: Mapping[Key, Any]) -> tuple[KeyedSlicer, dict[Key, Any]]:
    """The slicer by position, and its keys with their axes and labels in the order of the first."""
    key, first = next((key, first_part(value)) for key, value in values.items())
    dims, names = _required_dims(key, first, slicer.axis_names), slicer.axis_names
    others = [own for value in values.values() for part in parts_of(value) if (own := dims_of(part)) is not None]
    is_leading = dims[0] in names and dims[-1] not in names
    fits = [
        from_end
        for from_end in (not is_leading, is_leading)
        if all(_placed(ordered(own, dims), dims, names, from_end) == ordered(own, dims) for own in others)
    ]
    from_end = fits[0] if fits else not is_leading

    def matched(key: Key, wrapper: Wrapper, x: Any) -> Any:
        if (own := dims_of(x)) is None or x is first:
            return x
        levels = [level for level in slicer.cutters() if key in level.cuts]
        needed = [name for level in levels for name in level.axis_names]
        if (order := _placed(ordered(_required_dims(key, x, needed), dims), dims, needed, from_end)) is None:
            raise SlicingError(
                f"key {key!r} has the dimensions {own}, which cannot be lined up with {dims} of the first key. Give it "
                "the missing ones with expand_dims or broadcast_like."
            )
        return in_order_of(x if order == own else wrapper.transpose(x, order), first)

    values = {key: map_wrapped(partial(matched, key), value) for key, value in values.items()}
    by_key = {key: dims_of(first_part(value)) for key, value in values.items()}
    return _bound(slicer, by_key, from_end), values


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
    """With the `names` as far from one end as they are in `dims`, or None if there are too few axes for that."""
    places = {at - len(dims) * from_end: name for at, name in enumerate(dims) if name in names and name in own}
    slots = range(-len(own), 0) if from_end else range(len(own))
    rest = (name for name in own if name not in places.values())
    return tuple(places[at] if at in places else next(rest) for at in slots) if set(slots) >= places.keys() else None


def _bound(slicer: KeyedSlicer, dims: dict[Key, Dims | None], from_end: bool) -> KeyedSlicer:
    """`dims` are those of each key's pieces so far. Each level takes out of them what it drops."""
    if slicer.levels:
        return replace(slicer, levels=tuple(_bound(own, dims, from_end) for own in slicer.levels))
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
