"""Refusing a reduction that would take in padding, count overlapping cells twice, or part objects from their scores."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from fe_slicing import nest
from fe_slicing.backend._places import is_array, shape_of
from fe_slicing.config._arguments import Key
from fe_slicing.errors import SlicingError
from fe_slicing.geometry._plan import Plan, geometry_of, plans_by_level
from fe_slicing.merge.objects._records import columns_of, per_sample
from fe_slicing.slicer._keys import KeyedSlicer
from fe_slicing.slicer._objects import BoxUnslicer
from fe_slicing.slicer._surplus import Surplus

Cut = tuple[KeyedSlicer, Plan]
ValueCheck = Callable[[int, Any], None]  # Takes a piece's index and its result.
_USUAL_NAMES = re.compile("score|conf|label|class", re.IGNORECASE)


def check_reduction(
    owner: KeyedSlicer, key: Key, cuts: Sequence[Cut], slicers: Iterable[KeyedSlicer]
) -> ValueCheck | None:
    """Refuse an unslicer that would not give the whole input's result from the pieces that `cuts` make.

    For ConcatUnslicer that depends on the results, so it returns a check for each of those.
    """
    # A mean's weights must be summed over the very pieces that the mean takes, padding and all.
    if owner.declared.reduction is None or any(other.declared.weight_key == key for other in slicers):
        return None
    for level, surplus in surpluses_of(cuts):
        start = f"{owner.name}, key {key!r}: {level.name} {surplus.cause}, and"
        if owner.declared.reduction == "concat":
            effect = "the result would have rows for those" if surplus.is_padding else "their rows would come twice"
            plan = None if any(0 in own.axes for _, own in surpluses_of(cuts)) else cuts[0][1]
            return partial(_refuse_rows_of_cells, owner.declared.axis, plan, f"{start} {effect}. {surplus.remedy}")
        if surplus.is_padding:
            raise SlicingError(f"{start} those would enter the {owner.declared.reduction}. {surplus.remedy}")
        if owner.declared.reduction == "sum":
            raise SlicingError(f"{start} the sum would count those twice. {surplus.remedy}")
    return None


def surpluses_of(cuts: Sequence[Cut]) -> Iterator[tuple[KeyedSlicer, Surplus]]:
    for slicer, plan in cuts:
        for (level, _), plans in zip(slicer.with_plans(plan), plans_by_level(plan), strict=True):
            for own in plans:
                yield from ((level, surplus) for surplus in level.declared.surpluses(own))
                yield from surpluses_of(list(zip(level.links, geometry_of(own).links, strict=False)))


def _refuse_rows_of_cells(axis: int, plan: Plan | None, message: str, index: int, value: Any) -> None:
    """Accept one row for the whole piece, or one for each sample. `plan` is None if axis 0 does not hold samples."""
    for shape in map(shape_of, nest.leaves(value)):
        if -len(shape) <= axis < len(shape) and shape[axis] not in (1, None):
            has_samples = plan is not None and axis % len(shape) == 0
            if not has_samples or shape[axis] != geometry_of(plan).padded_shape(index)[0]:  # type: ignore[arg-type]
                raise SlicingError(message)


class LooseRows:
    """Watches for a concatenated key that has a row for each object of a key of records, in every piece.

    Attributes:
        pairs: Maps a key of records and a concatenated key to the number of objects in each piece. A pair is
            removed at the first piece in which the numbers of objects and of rows differ.
    """

    def __init__(self, owners: Mapping[Key, KeyedSlicer]) -> None:
        self._owners = owners
        joined = [key for key, owner in owners.items() if owner.declared.reduction == "concat"]
        takers = [key for key, owner in owners.items() if owner.takes_records]
        self.pairs: dict[tuple[Key, Key], list[int]] = {(taker, key): [] for taker in takers for key in joined}

    def note(self, pieces_of: Callable[[Key], list[Any]]) -> None:
        """`pieces_of` gives a key's value for each piece of one call."""
        for taker, key in list(self.pairs):
            counts = list(map(_objects_in, pieces_of(taker)))
            if counts == list(map(_rows_in, pieces_of(key))):
                self.pairs[taker, key] += counts
            else:
                del self.pairs[taker, key]

    def check(self, results: Mapping[Key, Any]) -> None:
        for (taker, key), counts in self.pairs.items():
            if set(counts) <= {1} and not _USUAL_NAMES.search(str(key)):
                continue  # One row for each piece may describe the piece.
            owner, total = self._owners[taker], sum(counts)
            is_sorted = isinstance(owner.slicer, BoxUnslicer) and owner.slicer._fe_options.threshold is not None
            if _objects_in(results[taker]) != total or (is_sorted and total > 1):
                raise SlicingError(
                    f"Key {key!r} has a row for each object of {taker!r}, but {owner.name} drops and reorders objects, "
                    f"while {self._owners[key].name} keeps every row. Put both into one record, such as a dict with "
                    f"'boxes' and 'scores', and give {owner.name} the key of that. If the model returns just that "
                    "dict, give it no key."
                )


def _objects_in(value: Any) -> int:
    samples = per_sample(value)
    return sum(max(map(len, columns_of(own).values()), default=0) for own in ([value] if samples is None else samples))


def _rows_in(value: Any) -> int | None:
    shapes = [shape_of(leaf) for leaf in nest.leaves(value) if is_array(leaf)]
    if not shapes or not all(shapes):
        return None
    return sum(shape[0] for shape in shapes) if isinstance(value, list) else shapes[0][0]
