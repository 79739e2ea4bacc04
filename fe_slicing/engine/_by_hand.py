"""Cutting and merging step by step, for callers that run the pieces themselves."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from fe_slicing import nest
from fe_slicing.backend._places import Place
from fe_slicing.config._arguments import Key, listed
from fe_slicing.engine._group import BatchReader, Read
from fe_slicing.engine._reducing import check_reduction, cuts_of
from fe_slicing.engine._wrapping import wrapped
from fe_slicing.errors import MissingKeyError, SlicingError
from fe_slicing.geometry._derived import SubsetPlan
from fe_slicing.geometry._plan import Plan
from fe_slicing.geometry._reader import Data, ReadOptions
from fe_slicing.merge._base import MergeContext, in_run
from fe_slicing.slicer import _plain as plain
from fe_slicing.slicer._base import Slicer
from fe_slicing.slicer._keys import KeyedSlicer, check_side_by_side, skipped_fill, with_keys


def _keyed(slicers: Any) -> list[KeyedSlicer]:
    found = with_keys(listed(slicers))
    for keyed in found:
        if not keyed.cuts and not keyed.merges:
            raise SlicingError(f"{keyed.name} has no keys. Outside `sliced`, give it `slice` or `unslice`.")
    return [keyed.cutting(()) for keyed in found]


def sanity_assert_slicers(slicers: Sequence[Slicer]) -> None:
    """Check that slicers can run side by side.

    Raises:
        SlicingError: If a key is sliced twice, is unsliced twice, or is unsliced while nothing is sliced.

    Example:
        >>> fs.sanity_assert_slicers([fs.MeanUnslicer("loss")])
        Traceback (most recent call last):
        fe_slicing.errors.SlicingError: MeanUnslicer unslices ['loss'], but nothing is sliced. ...
    """
    check_side_by_side(with_keys(listed(slicers)))


def _unskipped(batch: BatchReader, keeps_data: bool) -> list[Read]:
    """The pieces that are to run. If there are none, the first."""
    kept, first = [], None
    for position, indices, data, is_skipped in batch.pieces():
        piece = Read(position, indices, data if keeps_data else {}, is_skipped)
        first = first or piece
        if not is_skipped:
            kept.append(piece)
    return kept or [first]  # type: ignore[list-item]


def forward_slicers(slicers: Sequence[Slicer], data: Mapping[str, Any]) -> list[dict[Any, Any]]:
    """Cut a batch with slicers side by side, giving one dict for each piece that is not skipped.

    A key that no slicer cuts is the same object in every dict.

    Example:
        >>> fs.forward_slicers([fs.ConcatSlicer(2, slice="x")], {"x": np.arange(3), "id": 7})
        [{'x': array([0, 1]), 'id': 7}, {'x': array([2]), 'id': 7}]
    """
    found, whole, options = _keyed(slicers), dict[Any, Any](data), ReadOptions()
    check_side_by_side([replace(keyed, merges=()) for keyed in found])
    for keyed in found:
        keyed.require(keyed.cuts, whole)
    if not any(keyed.cuts for keyed in found):
        return [whole]
    with contextlib.closing(BatchReader(found, whole, options)) as batch:
        batch.follow_sources()
        pieces = _unskipped(batch, keeps_data=True)
    for number, (keyed, reader) in enumerate(zip(batch.cutters, batch.readers, strict=True)):
        plain.remember(keyed, reader.plan, [piece.indices[number] for piece in pieces], pieces[0].is_skipped, options)
    copied = partial(nest.map_leaves, partial(Place().put, private=True))
    return [whole | {key: copied(value) for key, value in piece.data.items()} for piece in pieces]


def reverse_slicers(
    slicers: Sequence[Slicer],
    data: Sequence[Mapping[str, Any]],
    original_data: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Merge the results of the pieces that `forward_slicers` made.

    Args:
        slicers: The same slicers.
        data: One dict for each piece. An unslice key that is absent is passed over.
        original_data: The batch before it was cut. It gives the shapes, and the value of any key that
            nobody unslices. What it lacks comes from this thread's last cut, or from the first piece.

    Example:
        >>> slicers, batch = [fs.ConcatSlicer(2, slice="x", unslice="y")], {"x": np.arange(3)}
        >>> pieces = [{**piece, "y": piece["x"] * 2} for piece in fs.forward_slicers(slicers, batch)]
        >>> fs.reverse_slicers(slicers, pieces, batch)
        {'x': array([0, 1, 2]), 'y': array([0, 2, 4])}
    """
    if len(data) == 0:
        raise SlicingError("reverse_slicers got no pieces. Pass one dict for each piece.")
    found, original = _keyed(slicers), dict[Any, Any](original_data or {})
    pieces: Sequence[Mapping[Any, Any]] = data
    batch = _planned_again(found, original)
    kept = _unskipped(batch, keeps_data=False) if batch else []
    first = next((keyed for keyed in found if keyed.cuts), None)
    if batch and first and batch.number_of(first) == 0:
        plan, indices = batch.readers[0].plan, [piece.indices[0] for piece in kept]
    else:
        plan, indices = plain.remembered_cut(first) if first else (None, [])
    result: dict[Any, Any] = {**original, **{key: original.get(key, value) for key, value in pieces[0].items()}}
    for keyed in found:
        for key in (key for key in keyed.merges if any(key in piece for piece in pieces)):
            if keyed.drops:
                result = {name: value for name, value in result.items() if name != key or key in original}
                continue
            values = _column(keyed, pieces, key)
            context = MergeContext(key=key, count=len(values), fill=skipped_fill(batch.skippers if batch else (), key))
            if keyed.weight_key is not None:
                context = replace(context, weight=_column(keyed, pieces, keyed.weight_key).__getitem__)
            if batch and (number := batch.number_of(keyed)) is not None:
                cut = batch.readers[number].plan, [piece.indices[number] for piece in kept], kept[0].is_skipped
                merged = plain.merge_as_cut(batch.cutters[number], *cut, values, context)
                result[key] = wrapped(batch, keyed, key, merged)
            else:
                given = _as_listed(plan, indices) if plan is not None and len(indices) == len(values) else None
                cuts = cuts_of(batch) if batch else [(first, plan)] if first and plan is not None else []
                if (check := check_reduction(keyed, key, cuts, found)) is not None:
                    for index, value in zip(indices, values, strict=False):
                        check(index, value)
                result[key] = plain.merge_as_remembered(keyed, values, in_run(context, given))
    return result


def _as_listed(plan: Plan, indices: Sequence[int]) -> Plan:
    """An unslicer knows the pieces by their places in the list. Those that were skipped come after them."""
    return SubsetPlan(plan, [*indices, *sorted(set(range(len(plan))) - set(indices))])


def _planned_again(slicers: Sequence[KeyedSlicer], original: Data) -> BatchReader | None:
    """Only a slicer that can plan is asked to cut again: a plugin's own hook may keep state."""
    planners = [keyed for keyed in slicers if plain.can_plan(keyed.slicer) and keyed.cuts_any(original)]
    if not planners:
        return None

    def no_seed() -> tuple[int, ...]:
        raise SlicingError("its plan is random, and this thread has cut nothing with it. Call forward_slicers first.")

    return BatchReader(planners, original, ReadOptions(seed=plain.remembered_seed(planners[0]) or no_seed))


def _column(keyed: KeyedSlicer, pieces: Sequence[Data], key: Key) -> list[Any]:
    for index, piece in enumerate(pieces):
        if key not in piece:
            raise MissingKeyError(
                f"{keyed.name}: piece {index} lacks the key {key!r}, and has {list(piece)}. Every piece needs it."
            )
    return [piece[key] for piece in pieces]
