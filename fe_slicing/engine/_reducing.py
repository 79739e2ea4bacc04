"""Refusing a sum, a mean or an extreme into which overlap or padding would enter that nobody asked for."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

from fe_slicing import nest
from fe_slicing.backend._places import shape_of
from fe_slicing.config._arguments import Key
from fe_slicing.engine._group import BatchReader
from fe_slicing.errors import SlicingError
from fe_slicing.geometry._plan import Plan, padded_shape, plans_by_level
from fe_slicing.merge._base import Merger
from fe_slicing.slicer._keys import KeyedSlicer
from fe_slicing.slicer._surplus import Surplus

Cut = tuple[KeyedSlicer, Plan]
ValueCheck = Callable[[int, Any], None]  # Takes a piece's index and its result.


def cuts_of(batch: BatchReader) -> list[Cut]:
    return [(slicer, reader.plan) for slicer, reader in zip(batch.cutters, batch.readers, strict=True)]


def check_reduction(
    owner: KeyedSlicer, key: Key, cuts: Sequence[Cut], slicers: Iterable[KeyedSlicer]
) -> ValueCheck | None:
    """Refuse an unslicer that would not give the whole input's result from the pieces that `cuts` make.

    For ConcatUnslicer that depends on the results, so it returns a check for each of those.
    """
    # The weights of a mean are added up over the same pieces as the mean, whatever those hold.
    if owner.reduction is None or any(other.weight_key == key for other in slicers):
        return None
    for level, surplus in _surpluses(cuts):
        start = f"{owner.name}, key {key!r}: {level.name} {surplus.cause}, and"
        if owner.reduction == "concat":
            effect = "the result would have rows for those" if surplus.is_padding else "their rows would come twice"
            plan = None if any(0 in own.axes for _, own in _surpluses(cuts)) else cuts[0][1]
            return partial(_refuse_rows_of_cells, owner.join_axis, plan, f"{start} {effect}. {surplus.remedy}")
        if surplus.is_padding:
            raise SlicingError(f"{start} those would enter the {owner.reduction}. {surplus.remedy}")
        if owner.reduction == "sum":
            raise SlicingError(f"{start} the sum would count those twice. {surplus.remedy}")
    return None


def _surpluses(cuts: Sequence[Cut]) -> Iterator[tuple[KeyedSlicer, Surplus]]:
    for slicer, plan in cuts:
        for (level, _), plans in zip(slicer.with_plans(plan), plans_by_level(plan), strict=True):
            yield from ((level, surplus) for own in plans for surplus in level.surpluses(own))


def _refuse_rows_of_cells(axis: int, plan: Plan | None, message: str, index: int, value: Any) -> None:
    """One row is the piece's own. So is one for each sample, which `plan` counts unless its axis 0 holds cells."""
    for shape in map(shape_of, nest.leaves(value)):
        if -len(shape) <= axis < len(shape) and shape[axis] not in (1, None):
            has_samples = plan is not None and axis % len(shape) == 0
            if not has_samples or shape[axis] != padded_shape(plan, index)[0]:  # type: ignore[arg-type]
                raise SlicingError(message)


class CheckedMerger(Merger):
    """Shows each result to a check before another merger gets it."""

    borrows = True

    def __init__(self, merger: Merger, check: ValueCheck) -> None:
        self._merger, self._check = merger, check

    def add(self, index: int, value: Any) -> None:
        self._check(index, value)
        self._merger.add(index, value)

    def add_group(self, indices: Sequence[int], values: Any, rows: int | None) -> None:
        first = 0 if rows is None else slice(rows)
        self._check(indices[0], nest.map_leaves(lambda leaf: leaf[first], values))
        self._merger.add_group(indices, values, rows)

    def all_skipped(self, index: int, sample: Any) -> None:
        self._merger.all_skipped(index, sample)

    def result(self) -> Any:
        return self._merger.result()
