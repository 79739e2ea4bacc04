"""Checks on what is assumed about axis 0: that it is a batch, and that a list does not stand in for it."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from fe_slicing import nest
from fe_slicing.backend import _registry as registry
from fe_slicing.backend._agreement import differing, disagree, snapshot
from fe_slicing.backend._places import is_array, shape_of
from fe_slicing.backend._random import random_states, set_random_states
from fe_slicing.config._arguments import choice
from fe_slicing.engine._group import Group
from fe_slicing.engine._outputs import Outputs
from fe_slicing.errors import SlicingError, settled, warn

Values = dict[str, np.ndarray]  # One piece's results, by their paths.
_DIFFER_AT_SEAM = 2  # The highest `_contrast`: such a pair can expose any mixing.
_REMEDY = (
    "Pass join='stack' if the model takes a batch of such pieces on a new first axis, join='concat' if they are "
    "meant to be joined on their own first axis, or slices_per_call=1 to run each alone."
)


def parse_join(value: Any) -> str | None:
    return None if value is None else choice(value, "join", ("concat", "stack"))


def _doubt(group: Group) -> str | None:
    """Why axis 0 may not be a batch."""
    for slicer, reader in zip(group.batch.cutters, group.batch.readers, strict=True):
        for key in reader.data:
            if group.batch.stacks[key]:
                return f"{slicer.name} stacks the pieces of key {key!r} on a new first axis"
            for level in slicer.cutters():
                if level.may_lack_batch(len(group.shape(key))):
                    return f"{level.name} joins the pieces of key {key!r} along axis 0, which may not be a batch"
    return None


class JoinCheck:
    """Runs two pieces of a group joined and alone, and refuses if a repeatable model then disagrees with itself.

    Equal pieces, as in a blank margin, cannot show mixing. So it runs again on the first pair that differs, and on the
    first that differs in the rows that meet.

    Args:
        owner: Remembers which shapes have passed.
        run: Calls the model on a group, joined or not, and changes nothing.
        pads: Whether `run` fills every call up with copies, so that a piece is never really alone.
    """

    def __init__(self, owner: object, run: Callable[[Group, bool], Outputs], pads: bool = False) -> None:
        self._owner, self._run, self._pads = owner, run, pads

    def __call__(self, group: Group) -> bool:
        """Returns True if no later group of this batch needs checking."""
        if len(group) == 1 and not (self._pads and group.batch.count == 1 and not group.stacks):
            return False
        if (doubt := _doubt(group)) is None or registry.is_under_tracing(dict(group.batch.data)):
            return True
        known, topic = settled(self._owner), (doubt, group.shape(group.batch.first_key))
        if (topic, _DIFFER_AT_SEAM) in known:
            return True
        if len(group) == 1:
            cause = f"pad_calls adds copies of the only piece, and there is no other to check that with: {doubt}."
            warn(self._owner, (doubt, "one piece"), f"{cause} {_REMEDY}")
            return True
        pair = group.picked([0, len(group) - 1])
        try:
            contrast = _contrast(pair)
            fault = None if (topic, contrast) in known else self._fault(pair)
        except Exception as error:  # A model that takes no bare piece wants batches. Other errors come again.
            if registry.is_out_of_memory(error):
                return True
            contrast, fault = _DIFFER_AT_SEAM, None
        if fault is not None:
            path, alone, joined = fault
            start = f"slices_per_call changes the output {path}: {doubt}, and a piece then comes out"
            if alone.shape == joined.shape:
                raise SlicingError(f"{start} with other values than when it runs alone. {_REMEDY}")
            warn(self._owner, doubt, f"{start} with shape {joined.shape}, but alone with {alone.shape}. {_REMEDY}")
        known.add((topic, contrast))
        return contrast == _DIFFER_AT_SEAM

    def _values(self, group: Group, joins: bool) -> list[Values]:
        pieces: list[Values] = [{} for _ in group.positions]
        for key in (outputs := self._run(group, joins)).keys:
            for values, value in zip(pieces, group.apart(outputs, key), strict=True):
                leaves = zip(nest.Structure(value).paths(repr(key)), nest.leaves(value), strict=True)
                values.update({path: snapshot(leaf) for path, leaf in leaves if is_array(leaf)})
        return pieces

    def _fault(self, pair: Group) -> tuple[str, np.ndarray, np.ndarray] | None:
        """An output that differs, with its value alone and joined."""
        rewind = _random_state()
        for position, joined in enumerate(self._values(pair, True)):
            [alone] = self._values(pair.picked([position]), False)
            for path in (path for path in joined if disagree(alone[path], joined[path])):
                [again] = self._values(pair.picked([position]), False)
                if not _is_repeat(alone[path], again[path], joined[path]):
                    rewind()  # A seeded run is to draw what it would without this check.
                    return None
                # Another batch size means other kernels. Beside a copy of itself, a piece meets the same ones.
                if not _is_slight(alone[path], joined[path]) or disagree(
                    self._values(pair.picked([position, position]), True)[position][path], joined[path]
                ):
                    return path, alone[path], joined[path]
        return None


def _contrast(pair: Group) -> int:
    """0 for equal pieces, 1 if they differ, and 2 if they do in the rows that meet."""

    def of(a: Any, b: Any) -> int:
        if not is_array(a):
            return _DIFFER_AT_SEAM
        a, b = np.atleast_1d(snapshot(a), snapshot(b))
        return _DIFFER_AT_SEAM if disagree(a[-1:], b[:1]) else int(disagree(a, b))

    columns = (zip(*map(nest.leaves, pair.views(key)), strict=True) for key in pair.batch.cut_by)
    return max(of(a, b) for leaves in columns for a, b in leaves if a is not None)


def _is_repeat(alone: np.ndarray, again: np.ndarray, joined: np.ndarray) -> bool:
    if disagree(alone, again):
        return False
    is_comparable = alone.shape == joined.shape and alone.dtype.kind in "fc"
    return not is_comparable or not np.abs(alone - again).max() > np.abs(alone - joined).max() / 10


def _is_slight(a: np.ndarray, b: np.ndarray) -> bool:
    """Whether rounding could do it: to a few cells near a threshold, or to all of them in 16 bits."""
    if a.shape != b.shape:
        return False
    is_near = a.dtype.kind in "fc" and np.abs(a - b).max() <= 0.05 * np.abs(a).max()
    return bool(is_near or differing(a, b).mean() <= 0.05)


def _random_state() -> Callable[[], None]:
    """A function that puts the global generators of NumPy and the frameworks back where they are now."""
    own, others = np.random.get_state(), random_states()

    def rewind() -> None:
        np.random.set_state(own)
        set_random_states(others)

    return rewind


def warn_of_records(owner: object, group: Group, joins: bool, name: str, output: Any) -> None:
    """A list is merged entry by entry, which mixes samples up if it has an entry for each of them."""
    if not (lists := list(_lists(output))):
        return
    key = group.batch.first_key
    whole = next(shape_of(leaf) for leaf in nest.leaves(group.batch.data[key]) if leaf is not None)
    piece, pieces = group.shape(key), len(group)
    if joins and group.batch.stacks[key]:
        rows = pieces
    elif len(piece) == len(whole) and piece[:1] != whole[:1]:
        rows = piece[0] * (pieces if joins else 1)
    else:
        return  # Every piece holds the same samples.
    if any(len(items) == rows and _are_records(items) for items in lists):
        warn(
            owner,
            ("records", name),
            f"{name} has a list with as many entries as the call had samples ({rows}). Each entry is merged with the "
            "same entry of the other calls, which mixes samples up if each belongs to one. In that case return "
            "np.array(records, dtype=object), which is joined in order. If they are separate outputs, return a tuple.",
        )


def _lists(value: Any) -> Iterator[list[Any]]:
    if nest.is_nest(value):
        if isinstance(value, list):
            yield value
        for child in nest.children(value).values():
            yield from _lists(child)


def _are_records(items: Sequence[Any]) -> bool:
    """Feature maps all have a row for each sample."""
    if all(nest.is_nest(item) and not isinstance(item, list | tuple) for item in items):
        return True
    lengths = {shape_of(leaf)[:1] for item in items for leaf in nest.leaves(item)}
    return bool(lengths - {(), (len(items),)})
