"""Cutting and merging step by step, for callers that run the pieces themselves."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from fe_slicing import nest
from fe_slicing.backend._base import Tensor
from fe_slicing.backend._places import Place
from fe_slicing.config._arguments import Key, listed
from fe_slicing.errors import MissingKeyError, SlicingError
from fe_slicing.merge._base import MergeContext
from fe_slicing.slicer import _hooks as hooks
from fe_slicing.slicer._cuttings import Cutting, Data, Knife
from fe_slicing.slicer._job import Job, layout_without_cutting, require_keys
from fe_slicing.slicer._layouts import HookLayout, Layout, PlannedLayout
from fe_slicing.slicer._memory import Record, memory_of
from fe_slicing.slicer._nesting import streaming_cutting
from fe_slicing.slicer._plain import PlainCutting
from fe_slicing.slicer._roles import Role, check_roles, role_of

if TYPE_CHECKING:
    from fe_slicing.slicer._base import Slicer

_copied = partial(nest.map_leaves, partial(Place().put, private=True))


def _role_for(slicer: "Slicer", keys: Sequence[Key]) -> Role:
    """The slicer's role with `keys` to cut. Levels that name other keys only are left out."""
    role = memory_of(slicer).role or role_of(slicer)
    return replace(role.cutting(keys), cuts=tuple(keys))


def _cut_all(slicer: "Slicer", cutting: Cutting) -> list[dict[Key, Any]]:
    cuts = list(cutting.cuts())
    memory_of(slicer).record = Record(cutting.layout, [cut.ticket for cut in cuts])
    return [{key: _copied(value) for key, value in cut.data.items()} for cut in cuts]


def cut_one(slicer: "Slicer", batch: Any) -> list[Any]:
    key = memory_of(slicer).key
    key = next(iter(slicer.slice_inputs), 0) if key is None else key
    data = {key: batch}
    return [
        piece[key] for piece in _cut_all(slicer, streaming_cutting(_role_for(slicer, [key]), data, Knife(judges=False)))
    ]


def cut_several(slicer: "Slicer", batches: Sequence[Any]) -> list[tuple[Any, ...]]:
    if not isinstance(batches, tuple | list) or not batches:
        raise TypeError(f"slice_batches takes a tuple with one batch for each key, but got {type(batches).__name__}.")
    keys = slicer.slice_inputs if len(slicer.slice_inputs) == len(batches) else list(range(len(batches)))
    role, data, knife = _role_for(slicer, keys), dict(zip(keys, batches, strict=True)), Knife(judges=False)
    if hooks.cut_level(slicer, batches=False) == hooks.PLAIN:
        cutting = PlainCutting(role, data, knife, hooks.PLAIN)
        pieces = [cut.data for cut in cutting.cuts()]
        memory_of(slicer).record = cutting.record
    else:
        pieces = _cut_all(slicer, streaming_cutting(role, data, knife))
    slicer.minibatch_size = len(pieces)
    return [tuple(piece[key] for key in keys) for piece in pieces]


def merge_one(slicer: "Slicer", slices: Sequence[Any], key: Key) -> Tensor:
    record = memory_of(slicer).record
    if (
        record is not None
        and len(slices) == record.layout.count != len(record.tickets)
        and isinstance(record.layout, PlannedLayout)
    ):
        record = Record(record.layout, range(len(slices)), record.context)
    if record is None or (not slicer._fe_needs_plan and (record.context is None or len(slices) != len(record.tickets))):
        record = Record(PlannedLayout(slicer, None, len(slices)), range(len(slices)))
    return _replay(
        slicer,
        record,
        slices,
        replace(record.context, key=key) if record.context else MergeContext(key=key, count=len(slices)),
    )


def _replay(slicer: "Slicer", record: Record, values: Sequence[Any], context: MergeContext) -> Tensor:
    name = type(slicer).__name__
    if len(values) == 0:
        raise SlicingError(f"{name}, key {context.key!r}: there are no pieces to merge. Pass at least one.")
    if len(values) != len(record.tickets):
        raise SlicingError(
            f"{name}, key {context.key!r}: expected {len(record.tickets)} pieces, as the batch was cut, but got "
            f"{len(values)}. Pass one result for every piece, in order."
        )
    may_skip = record.is_probe or len(values) < record.layout.count
    merger = record.layout.merger(replace(context, may_skip=may_skip))
    for ticket, value in zip(record.tickets, values, strict=True):
        (merger._learn if record.is_probe else merger.add)(ticket, value)
    return merger.result()


def _roles(slicers: Any) -> list[Role]:
    roles = [role_of(slicer) for slicer in listed(slicers)]
    for role in roles:
        if not role.cuts and not role.merges:
            raise SlicingError(f"{role.name} has no keys. Outside `sliced`, give it `slice` or `unslice`.")
    return [role.cutting(()) for role in roles]


def sanity_assert_slicers(slicers: Sequence["Slicer"]) -> None:
    """Check that slicers can run side by side.

    Raises:
        SlicingError: If a key is sliced twice, is unsliced twice, or is unsliced while nothing is sliced.

    Example:
        >>> fs.sanity_assert_slicers([fs.MeanUnslicer("loss")])
        Traceback (most recent call last):
        fe_slicing.errors.SlicingError: MeanUnslicer unslices ['loss'], but nothing is sliced. ...
    """
    check_roles([role_of(slicer) for slicer in listed(slicers)])


def _surveyed(job: Job, keep_data: bool) -> tuple[list[Data], dict[int, Record]]:
    """The pieces that are to run, and a record for each role that cut, by the role's id."""
    kept, first = [], None
    for piece in job.pieces():
        first = first or piece
        if not piece.is_skipped:
            kept.append(piece if keep_data else piece._replace(data={}))
    is_probe = not kept
    kept = kept or [first]  # type: ignore[list-item]
    records = {
        id(cutting.role): Record(cutting.layout, [piece.tickets[position] for piece in kept], None, is_probe)
        for position, cutting in enumerate(job.cuttings)
    }
    return [piece.data for piece in kept], records


def forward_slicers(slicers: Sequence["Slicer"], data: Mapping[str, Any]) -> list[dict[Any, Any]]:
    """Cut a batch with slicers side by side, giving one dict for each piece that is not skipped.

    A key that no slicer cuts is the same object in every dict.

    Example:
        >>> fs.forward_slicers([fs.ConcatSlicer(2, slice="x")], {"x": np.arange(3), "id": 7})
        [{'x': array([0, 1]), 'id': 7}, {'x': array([2]), 'id': 7}]
    """
    roles, batch = _roles(slicers), dict[Any, Any](data)
    check_roles([replace(role, merges=()) for role in roles])
    for role in roles:
        require_keys(role, role.cuts, batch)
    if not any(role.cuts for role in roles):
        return [batch]
    job = Job(roles, batch, Knife())
    pieces, records = _surveyed(job, keep_data=True)
    for cutting in job.cuttings:
        memory_of(cutting.role.slicer).record = _under_hooks(records[id(cutting.role)])
    return [batch | {key: _copied(value) for key, value in piece.items()} for piece in pieces]


def _under_hooks(record: Record) -> Record | None:
    """The record that the built-in `_unslice_batch` goes by."""
    under, tickets = record.layout.beneath(record.tickets)
    return None if under is None else replace(record, layout=under, tickets=tickets)


def reverse_slicers(
    slicers: Sequence["Slicer"],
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
    roles, original = _roles(slicers), dict[Any, Any](original_data or {})
    pieces: Sequence[Mapping[Any, Any]] = data
    # Only a slicer that can plan is asked to cut again: a plugin's own hook may keep state.
    replanned = [role for role in roles if hooks.can_plan(role.slicer) and any(key in original for key in role.cuts)]
    job = Job(replanned, original, Knife()) if replanned else None
    records = _surveyed(job, keep_data=False)[1] if job else {}
    result: dict[Any, Any] = {
        **original,
        **{key: original.get(key, value) for key, value in pieces[0].items()},
    }
    for role in roles:
        for key in (key for key in role.merges if any(key in piece for piece in pieces)):
            values = _column(role, pieces, key)
            context = MergeContext(key=key, count=len(values), _fill=job.fill_for(key) if job else 0)
            if (weight := role.slicer._fe_weight_key) is not None:
                context = replace(context, weight=_column(role, pieces, weight).__getitem__)
            result[key] = _replay(role.slicer, records.get(id(role)) or _remembered(role, len(values)), values, context)
    return result


def _remembered(role: Role, count: int) -> Record:
    record = memory_of(role.slicer).record if role.cuts else None
    if record is None or (hooks.merge_level(role.slicer) == hooks.PLAIN and not hooks.can_plan(role.slicer)):
        return Record(layout_without_cutting(role, count), range(count))
    layout: Layout = record.layout
    if hooks.merge_level(role.slicer) == hooks.PLAIN:
        return Record(HookLayout(role.slicer, count, layout, record.tickets), range(count))
    return record


def _column(role: Role, pieces: Sequence[Data], key: Key) -> list[Any]:
    for index, piece in enumerate(pieces):
        if key not in piece:
            raise MissingKeyError(
                f"{role.name}: piece {index} lacks the key {key!r}, and has {list(piece)}. Every piece needs it."
            )
    return [piece[key] for piece in pieces]
