"""Matching arrays that belong together by the names and labels of their axes, or refusing them.

Pieces are paired by position, so this happens first, while the arrays still have their labels.
"""

import itertools
import re
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from fe_slicing.backend._places import shape_of
from fe_slicing.config._arguments import Key
from fe_slicing.errors import SlicingError
from fe_slicing.geometry._reader import Data
from fe_slicing.slicer._keys import KeyedSlicer
from fe_slicing.wrappers import _labels as labels
from fe_slicing.wrappers._labels import axes_of, labels_of, ordered, transposed
from fe_slicing.wrappers._registry import parts_of, wrapper_of

# Names of axes whose numbers may count time. "index" is a Series' axis.
_TIME_NAMES = re.compile(r"t|index|\w*(time|step|frame|date|hour|day|week|month|year)s?", re.IGNORECASE)


class MatchedMask(NamedTuple):
    """A bare mask whose axes are in the input's order.

    Attributes:
        cells: The mask.
        is_labelled: Whether its labels have shown that it spans the input, so that its shape needs no check.
    """

    cells: Any
    is_labelled: bool


class Labelled(NamedTuple):
    """An array with named axes, with the key that holds it and the names of the axes that its slicer cuts."""

    key: Key
    array: Any
    cut: list[Hashable]


def labelled_in(slicer: KeyedSlicer, data: Data) -> list[Labelled]:
    """The arrays with named axes that a slicer cuts. Its windows must go by position already."""
    parts = ((key, part) for key in slicer.cuts if key in data for part in parts_of(data[key]))
    return [Labelled(key, part, _cut_names(slicer, key, part)) for key, part in parts if axes_of(part)]


def _cut_names(slicer: KeyedSlicer, key: Key, part: Any) -> list[Hashable]:
    """The names of the cut axes, outermost first. An axis that one window spans is left out, as are a plugin's."""
    names, cut = list(axes_of(part) or ()), list[Hashable]()
    lengths = dict(zip(names, shape_of(part), strict=False))
    for level in (level for level in slicer.leading if key in level.cuts):
        windows = level.declared.cut_sizes()
        places = {at % len(names): size for at, size in windows.items() if -len(names) <= at < len(names)}
        cut += [names[at] for at in sorted(places) if lengths.get(names[at]) not in (1, places[at])]
        names = list(level.declared.piece_dims(names))
    return list(dict.fromkeys(cut))


def _mismatches(pairs: Iterable[tuple[Labelled, Labelled]]) -> Iterator[tuple[Labelled, Labelled, Hashable, Any, Any]]:
    """For each axis that both arrays of a pair cut and label differently: the arrays, its name and both labels."""
    for one, other in pairs:
        _refuse_crossed(one, other)
        for name in (name for name in one.cut if name in other.cut):
            ours, theirs = labels_of(one.array, name), labels_of(other.array, name)
            if ours is not None and theirs is not None and not labels.agree(ours, theirs):
                yield one, other, name, ours, theirs


def refuse_other_cells(arrays: Sequence[Labelled]) -> None:
    """Refuse arrays that one slicer cuts if, even after reordering, their labels differ on a cut axis."""
    for one, other, name, ours, theirs in _mismatches(itertools.combinations(arrays, 2)):
        if len(ours) == len(theirs) and not (_is_unlabelled_series(one.array) or _is_unlabelled_series(other.array)):
            raise _other_labels(one, other, name)


def refuse_other_places(first: Sequence[Labelled], second: Sequence[Labelled]) -> None:
    """Refuse the arrays of two slicers side by side if they show different places. Resolution or margin may differ."""
    for one, other, name, ours, theirs in _mismatches(itertools.product(first, second)):
        if (places := labels.on_one_line(ours, theirs)) is None:
            is_apart = len(ours) == len(theirs) and labels.positions_of(ours, theirs) is not None
        else:  # A later stretch of time may well be the target for an earlier one.
            is_map = ours.dtype.kind in "iuf" and not _TIME_NAMES.fullmatch(str(name))
            is_apart = labels.run_opposite_ways(*places) or (is_map and _lie_apart(*places))
        if is_apart:
            raise _other_labels(one, other, name)


def _lie_apart(ours: np.ndarray, theirs: np.ndarray) -> bool:
    """Whether one is a shifted copy of the other, or the two have no place in common."""
    if len(ours) == len(theirs) and np.isclose(np.ptp(ours), np.ptp(theirs)):
        return True
    return bool(ours.min() > theirs.max() or theirs.min() > ours.max())


def _refuse_crossed(one: Labelled, other: Labelled) -> None:
    """Axes with different names may be the same axis, unless one of the names is also used for another."""
    ours, theirs = axes_of(one.array) or (), axes_of(other.array) or ()
    for a, b in zip(one.cut, other.cut, strict=True) if len(one.cut) == len(other.cut) else ():
        if a != b and ((a in theirs and not _is_made_up(a)) or (b in ours and not _is_made_up(b))):
            raise SlicingError(
                f"key {one.key!r} is cut along {one.cut} of its dimensions {ours}, and key {other.key!r} along "
                f"{other.cut} of {theirs}, so their pieces would show different places. Transpose one, so that the "
                "same dimensions are cut in the same order. To pair them by position, pass their .values."
            )


def _other_labels(one: Labelled, other: Labelled, name: Hashable) -> SlicingError:
    ours, theirs = labels_of(one.array, name), labels_of(other.array, name)
    return SlicingError(
        f"keys {one.key!r} and {other.key!r} are cut together, but their labels along {name!r} differ: they run from "
        f"{ours[0]} to {ours[-1]} and from {theirs[0]} to {theirs[-1]}. Reindex one like the other. To pair them by "
        "position, drop the labels of one, or pass its .values."
    )


def _is_made_up(name: Hashable) -> bool:
    """Whether it is a name that xarray gives to an axis that has none."""
    return re.fullmatch(r"dim_\d+", str(name)) is not None


def _is_unlabelled_series(part: Any) -> bool:
    """A Series that was given no labels has 0, 1, 2 and so on."""
    return labels.is_series(part) and np.array_equal(part.index, np.arange(len(part)))


def with_matched_masks(slicer: KeyedSlicer, data: Data, first: Labelled, by_name: bool) -> KeyedSlicer:
    """The slicer, with each mask that has named axes matched to the array `first`."""
    if not any(level.masks for level in slicer.parts):
        return slicer
    mask = slicer.mask
    if slicer.masks and mask is None and (slicer.mask_key is None or slicer.mask_key in data):
        needed = [name for name in slicer.leading[-1].declared.layout if isinstance(name, str) and name in first.cut]
        mask = _matched_mask(slicer.mask_in(data), first, needed, by_name)
    return slicer.within(lambda inner: with_matched_masks(inner, data, first, by_name), mask=mask)


def _matched_mask(mask: Any, first: Labelled, needed: Sequence[Hashable], by_name: bool) -> MatchedMask | None:
    """None for a mask without names. `needed` are the dimensions that it must have."""
    own, dims = axes_of(mask), axes_of(first.array) or ()
    if own is None:
        return None
    is_named_alike = set(own) <= set(dims) and not any(map(_is_made_up, own))
    is_uncut = is_named_alike and len(own) < len(dims) and first.cut and not set(own) & set(first.cut)
    if is_uncut or (by_name and not set(needed) <= set(own) <= set(dims)):
        raise SlicingError(
            f"the mask has the dimensions {own}, and the input {dims}. Give it {list(needed or first.cut)}, or all of "
            "the input's; or pass its .values."
        )
    mask, is_labelled = transposed(mask, ordered(own, dims)), True
    lengths, sizes = (dict(zip(axes_of(x) or (), shape_of(x), strict=False)) for x in (first.array, mask))
    for name in own:
        ours, theirs = labels_of(mask, name), labels_of(first.array, name)
        if sizes.get(name) == 1:  # It serves the whole axis.
            continue
        if ours is None or theirs is None or (labels.is_series(mask) and _has_no_labels(mask, first.array)):
            is_labelled = is_labelled and name in lengths and lengths[name] == sizes.get(name)
        elif (order := _mask_order(name, ours, theirs)) is not None:
            mask = labels.taken(mask, name, order)
    wrapper = wrapper_of(mask)
    return MatchedMask(mask if wrapper is None else wrapper.unwrap(mask), is_labelled)


def _has_no_labels(mask: Any, series: Any) -> bool:
    """Whether either Series has only the default labels, and the other's labels are not a shuffle of them."""
    is_shuffled = len(mask) == len(series) and labels.positions_of(series.index, mask.index) is not None
    return not is_shuffled and (_is_unlabelled_series(mask) or _is_unlabelled_series(series))


def _mask_order(name: Hashable, ours: Any, theirs: Any) -> np.ndarray | None:
    """The positions to take from a mask so that it spans the input along one axis, or None if it does already."""
    if labels.agree(ours, theirs):
        return None
    places = labels.on_one_line(ours, theirs)
    if places is not None:
        is_reversed = labels.run_opposite_ways(*places)
        if labels.span_one_extent(places[0][:: -1 if is_reversed else 1], places[1]):
            return np.arange(len(ours))[::-1] if is_reversed else None
    if (order := labels.positions_of(theirs, ours)) is not None:
        return order
    raise SlicingError(
        f"the mask's labels along {name!r} run from {ours[0]} to {ours[-1]}, and the input's from {theirs[0]} to "
        f"{theirs[-1]}, so they do not span one extent. Reindex the mask to the input's extent. To stretch it over the "
        "input, drop its labels."
    )
