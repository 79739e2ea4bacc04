"""The flow of keys through ops and slicers, worked out before anything runs."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

from fe_slicing.errors import MissingKeyError, SlicingError
from fe_slicing.network._ops import Delete, Op
from fe_slicing.slicer._keys import KeyedSlicer


def needed_inputs(ops: Iterable[Op]) -> list[str]:
    """The keys that the ops read before any of them writes them, in order of first use."""
    needed: dict[str, None] = {}
    written: set[str] = set()
    for op in ops:
        needed.update(dict.fromkeys(key for key in op.inputs if key not in written))
        written.update(op.outputs)
    return list(needed)


def unread_outputs(ops: Iterable[Op]) -> list[str]:
    """The keys that no op reads after they are last written, in op order."""
    unread: list[str] = []
    for op in ops:
        unread = [key for key in unread if key not in op.inputs and key not in op.outputs] + op.outputs
    return unread


def writer_of(ops: Sequence[Op], position: int, key: str) -> int:
    """The position of the op that last wrote `key` before `position`, or -1 if the value comes from the batch."""
    return max((at for at in range(position) if key in ops[at].outputs), default=-1)


def upstream(ops: Sequence[Op], starts: Iterable[int], stops: Collection[int] = ()) -> set[int]:
    """The positions of the ops at `starts` and of every op that they depend on. The search does not enter `stops`."""
    found, waiting = set(), list(starts)
    while waiting:
        if (at := waiting.pop()) >= 0 and at not in found and at not in stops:
            found.add(at)
            waiting += [writer_of(ops, at, key) for key in ops[at].inputs]
    return found


def not_merged(key: str, reason: str) -> str:
    return (
        f"The key {key!r} is made piece by piece and {reason}, but no slicer unslices it. Add it to a slicer's "
        f"`unslice`, or add an unslicer: MeanUnslicer({key!r}) for a loss, ConcatUnslicer({key!r}) for rows, "
        f"BoxUnslicer({key!r}) for a record that holds boxes with their scores."
    )


@dataclass(frozen=True)
class Flow:
    """What happens to the keys of one kind of batch.

    Attributes:
        is_sliced: Whether any slicer cuts.
        reads: The batch's keys that the ops read.
        outputs: The keys that a step returns.
        owners: For each merged key, the slicer that merges it. This includes keys of the batch that no op writes.
        intermediates: Keys that exist only piece by piece.
        deleted: The batch's keys that a Delete removes.
        available: Every key of the result.
        origin: The key under which ops are told where their piece lies.
    """

    is_sliced: bool
    reads: tuple[str, ...]
    outputs: tuple[str, ...]
    owners: dict[Any, KeyedSlicer]
    intermediates: frozenset[str]
    deleted: frozenset[str]
    available: tuple[str, ...]
    origin: str | None


def _keys_after(ops: Sequence[Op], present: Iterable[str]) -> tuple[list[str], list[str]]:
    """All the keys that exist after the ops have run, and the subset that the ops wrote."""
    there = dict.fromkeys(present, False)
    for op in ops:
        for key in op.inputs:
            if key not in there and not isinstance(op, Delete):
                raise op._missing(key, there)
        if isinstance(op, Delete):
            there = {key: is_written for key, is_written in there.items() if key not in op.inputs}
        there.update(dict.fromkeys(op.outputs, True))
    return list(there), [key for key, is_written in there.items() if is_written]


def trace_flow(
    ops: Sequence[Op],
    pops: Sequence[Op],
    slicers: Sequence[KeyedSlicer],
    present: Collection[str],
    desired: Collection[str] | None,
    origin: str | None,
    loss_weights: Collection[str],
) -> Flow:
    """Work out the flow for a batch with the keys `present`, and raise if a key is missing or cannot be merged.

    `loss_weights` are the UpdateOps' `weight` keys. They need no unslicer, as they only weight the reported losses.
    """
    if origin is not None and (origin in present or any(origin in op.outputs for op in ops)):
        raise SlicingError(f"origin={origin!r} names a key that the batch or an op also gives. Choose another name.")
    reads = needed_inputs([op for op in ops if not isinstance(op, Delete)])
    for slicer in slicers:
        slicer.require([key for key in slicer.cuts if key in reads], present)
    there, written = _keys_after(ops, [*present, origin] if origin else present)
    cut = {key for slicer in slicers for key in slicer.cuts if key in present}
    popped = needed_inputs([op for op in pops if not isinstance(op, Delete)])
    asked = {*popped, *(desired or ())}
    wanted = [key for key in there if desired is None or key in asked]
    owners: dict[Any, KeyedSlicer] = {
        key: slicer
        for slicer in slicers
        for key in slicer.merges
        if cut and key in wanted and not slicer.declared.drops
    }
    discarded = {key for slicer in slicers if slicer.declared.drops for key in slicer.merges}
    weights = [key for slicer in owners.values() for key in written if key == slicer.declared.weight_key]
    unmerged = [key for key in written if cut and key not in owners and (key not in cut or key in popped)]
    dropped = discarded | {key for op in pops if isinstance(op, Delete) for key in op.inputs}
    for key in unmerged:
        if key in asked and key in discarded:
            raise MissingKeyError(f"The key {key!r} is needed whole, but a DropUnslicer discards it. Merge it instead.")
        if key in asked:
            raise MissingKeyError(not_merged(key, "is needed whole"))
        if desired is None and key in unread_outputs(ops) and key not in (*weights, *loss_weights, *dropped):
            raise SlicingError(not_merged(key, "no later op reads it"))
    outputs = [key for key in written if (key in owners or key in weights if cut else key in wanted)]
    kept = [key for key in there if key in present or key in owners or (not cut and key in wanted and key != origin)]
    available, _ = _keys_after(pops, kept)
    for key in desired or ():
        if key not in available:
            raise MissingKeyError(
                f"The key {key!r} is asked for, but the keys there will be are {available}. Correct it."
            )
    deleted = frozenset(present) - set(there)
    return Flow(
        bool(cut),
        tuple(reads),
        tuple(outputs),
        owners,
        frozenset(unmerged) - set(kept) - discarded,
        deleted,
        tuple(available),
        origin,
    )


class Results(dict[str, Any]):
    """What a Network returns: a dict that explains why an intermediate key is not in it."""

    intermediates: frozenset[str] = frozenset()
    means_of_nothing: frozenset[str] = frozenset()  # Means that hold only the fill: every piece was skipped.
    masses: Mapping[str, float] = MappingProxyType({})  # With several ranks: each loss's total weight on this rank.

    def __missing__(self, key: str) -> Any:
        if key in self.intermediates:
            raise MissingKeyError(not_merged(key, "is read by a later op"))
        raise KeyError(key)
