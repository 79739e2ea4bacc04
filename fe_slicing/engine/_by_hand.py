"""Cutting and merging step by step, for callers that run the pieces themselves."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from fe_slicing.backend._places import private_copy
from fe_slicing.config._arguments import Key, listed
from fe_slicing.engine._group import Read
from fe_slicing.engine._job import Job, resolve
from fe_slicing.engine._pieces import Pieces
from fe_slicing.engine._reducing import check_reduction
from fe_slicing.engine._wrapping import wrapped
from fe_slicing.errors import MissingKeyError, SlicingError
from fe_slicing.geometry._derived import SubsetPlan
from fe_slicing.geometry._plan import Plan
from fe_slicing.geometry._reader import Data, ReadOptions
from fe_slicing.merge._base import MergeContext, in_run
from fe_slicing.slicer._base import Slicer
from fe_slicing.slicer._hooks import PLAIN, STREAMING, has_hook
from fe_slicing.slicer._keys import KeyedSlicer, check_side_by_side, skipped_fill, with_keys
from fe_slicing.slicer._plain import Record, collecting, make_merger, memory_of, replayed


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


def _unskipped(job: Job, keeps_data: bool) -> list[Read]:
    """The pieces that are to run. If there are none, the first."""
    kept, first = [], None
    with contextlib.closing(Pieces(job)) as pieces:
        for piece in pieces:
            piece = piece if keeps_data else piece._replace(data={})
            first = first or piece
            if not piece.is_skipped:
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
    pieces = _unskipped(job := resolve(found, whole, options), keeps_data=True)
    kept = [piece.number for piece in pieces]
    for keyed, plan in zip(job.cutters, job.plans, strict=True):
        memory, count = memory_of(keyed.slicer), len(plan)  # `reverse_slicers` may need to know how this was cut.
        record = Record(keyed, plan, count, range(count)) if keyed.cut_style == STREAMING else vars(plan)["record"]
        memory.record = record and replace(record.only(kept, count), all_skipped=pieces[0].is_skipped)
        memory.seed = options.seed
    return [whole | {key: private_copy(value) for key, value in piece.data.items()} for piece in pieces]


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
    job = _planned_again(found, original)
    kept = _unskipped(job, keeps_data=False) if job else []
    indices = [piece.number for piece in kept]
    result = original | {key: value for key, value in data[0].items() if key not in original}
    for keyed in found:
        for key in (key for key in keyed.merges if any(key in piece for piece in data)):
            if keyed.declared.drops:
                result = {name: value for name, value in result.items() if name != key or key in original}
                continue
            values = _column(keyed, data, key)
            context = MergeContext(key=key, count=len(values), fill=skipped_fill(job.skippers if job else (), key))
            if keyed.declared.weight_key is not None:
                context = replace(context, weight=_column(keyed, data, keyed.declared.weight_key).__getitem__)
            if job and (number := job.numbers.get(keyed)) is not None:
                cutter, plan = job.cutters[number], job.plans[number]
                record = Record(cutter, plan, len(plan), indices, None, kept[0].is_skipped)
                merged = replayed(record, partial(make_merger, cutter, plan), values, context)
                result[key] = wrapped(job, keyed, key, merged)
            else:
                result[key] = _merged_without_plan(keyed, values, context, found, job, indices)
    return result


def _merged_without_plan(
    keyed: KeyedSlicer,
    values: Sequence[Any],
    context: MergeContext,
    slicers: Sequence[KeyedSlicer],
    job: Job | None,
    indices: Sequence[int],
) -> Any:
    """Merge for an unslicer, or for a slicer that has no plan in `job`. The first cutter's plan places the pieces."""
    first = next((other for other in slicers if other.cuts), None)
    plan: Plan | None = job.plans[0] if job and first in job.numbers else None
    if first and plan is None and first.cut_style == STREAMING and (last := memory_of(first.slicer).record):
        plan, indices = last.plan, last.indices
    cuts = [(first, plan)] if first and plan is not None else []
    cuts = list(zip(job.cutters, job.plans, strict=True)) if job else cuts
    if (check := check_reduction(keyed, context.key, cuts, slicers)) is not None:
        for index, value in zip(indices, values, strict=False):
            check(index, value)
    given = None
    if plan is not None and len(indices) == len(values):
        # An unslicer knows the pieces by their places in the list. Pieces that were skipped come after them.
        given = SubsetPlan(plan, [*indices, *sorted(set(range(len(plan))) - set(indices))])
    resizing = partial(cuts[0][0].resizing, cuts[0][1]) if cuts else None
    return _merged_as_last_cut(keyed, values, in_run(context, given, resizing=resizing))


def _merged_as_last_cut(keyed: KeyedSlicer, values: Sequence[Any], context: MergeContext) -> Any:
    record, is_plain = memory_of(keyed.slicer).record if keyed.cuts else None, keyed.merge_style == PLAIN
    as_given = Record(keyed, None, len(values), range(len(values)))
    if record is None or (is_plain and not has_hook(keyed.slicer, "_plan")):
        return replayed(as_given, partial(make_merger, keyed, None), values, context)
    if is_plain:
        return replayed(as_given, partial(collecting, keyed, record), values, context)
    return replayed(record, record.merger, values, context)


def _planned_again(slicers: Sequence[KeyedSlicer], original: Data) -> Job | None:
    """The job for the slicers that have a `_plan`. A plain hook is not run again, since it may keep state."""
    planners = [keyed for keyed in slicers if has_hook(keyed.slicer, "_plan") and keyed.cuts_any(original)]
    if not planners:
        return None

    def no_seed() -> tuple[int, ...]:
        raise SlicingError("its plan is random, and this thread has cut nothing with it. Call forward_slicers first.")

    return resolve(planners, original, ReadOptions(seed=memory_of(planners[0].slicer).seed or no_seed))


def _column(keyed: KeyedSlicer, pieces: Sequence[Mapping[Any, Any]], key: Key) -> list[Any]:
    for index, piece in enumerate(pieces):
        if key not in piece:
            raise MissingKeyError(
                f"{keyed.name}: piece {index} lacks the key {key!r}, and has {list(piece)}. Every piece needs it."
            )
    return [piece[key] for piece in pieces]
