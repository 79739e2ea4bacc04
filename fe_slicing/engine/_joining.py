"""The check that joining pieces for one call changes nothing that they give."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fe_slicing import nest
from fe_slicing.backend import _registry as registry
from fe_slicing.backend._agreement import differing, disagree, snapshot, unequal
from fe_slicing.backend._places import Place, dtype_of, is_array, shape_of
from fe_slicing.backend._random import keeping_random_state
from fe_slicing.config._arguments import choice
from fe_slicing.engine._group import Group, Read
from fe_slicing.engine._outputs import Outputs, SplitError
from fe_slicing.errors import SlicingError, settled

Trial = Callable[[Group, bool], Outputs]  # Calls the model on a group, joined or not, and changes nothing.
Values = dict[str, np.ndarray]  # One piece's results, by their paths.
_DIFFER_AT_SEAM = 2  # The highest `_contrast`. A pair that differs where it is joined can expose any mixing.
_REMEDY = (
    "Pass join='stack' if the model takes a batch of such pieces on a new first axis, join='concat' if they are "
    "meant to be joined on their own first axis, or slices_per_call=1 to run each alone."
)


def parse_join(value: Any) -> str | None:
    return None if value is None else choice(value, "join", ("concat", "stack"))


def parse_origin(value: Any) -> str | None:
    if value is not None and not (isinstance(value, str) and value):
        raise TypeError(f"origin must be the name under which the model gets it, such as 'origin', but got {value!r}.")
    return value


class JoinCheck:
    """Runs two pieces of a group joined and alone, and refuses if a repeatable model then disagrees with itself.

    Equal pieces, as in a blank margin, may hide mixing. So the check is repeated on the first pair that differs at all,
    and on the first pair that differs where the two are joined.

    Args:
        owner: Remembers which shapes have passed.
        run: Calls the model.
        pads: Whether `run` fills every call up with copies, so that even one piece is joined to others.
    """

    def __init__(self, owner: object, run: Trial, pads: bool = False) -> None:
        self._owner, self._run, self._pads = owner, run, pads

    def __call__(self, group: Group) -> bool:
        """Returns True if no later group of this batch needs checking."""
        if len(group) == 1 and not self._pads:
            return False
        known, topic = settled(self._owner), ("join", group.shape(group.job.first_key))
        if (topic, _DIFFER_AT_SEAM) in known or group.is_skipped or not registry.can_be_checked(dict(group.job.data)):
            return True
        pair = _most_unlike(group)
        if (topic, contrast := _contrast(*pair)) not in known:
            try:
                with keeping_random_state(), np.errstate(all="ignore"):
                    self._check(group, pair)
            except Exception as error:
                if not registry.is_out_of_memory(error):
                    raise
                return False  # The real call may fail too, and "auto" then comes back with a smaller group.
            known.add((topic, contrast))
        return contrast == _DIFFER_AT_SEAM

    def _check(self, group: Group, pair: Sequence[Read]) -> None:
        """Try a call of two pieces, then a full one, with altered and then real values, until the model takes one."""
        apart = _set_apart(group, *pair)
        candidates = [pair] if apart is None else [[pair[0], apart], pair]
        for size, own in ((size, own) for size in sorted({2, max(2, len(group))}) for own in candidates):
            try:
                joined = self._values(group, [*own, *[own[-1]] * (size - 2)], True)
            except SplitError:
                self._run(group, True)  # If the real call fails too, its own error says it best.
                raise
            if joined is not None:
                for piece, values in zip(own, joined, strict=False):
                    self._compare(group, piece, values, size)
                return

    def _values(self, group: Group, pieces: Sequence[Read], joins: bool) -> list[Values] | None:
        """What each piece gives in one call, or None if the model does not take that call."""
        call = group.of(pieces)
        try:
            outputs = self._run(call, joins)
            by_key = {key: call.apart(outputs, key) for key in outputs.keys}
        except Exception as error:
            if registry.is_out_of_memory(error) or (isinstance(error, SplitError) and len(pieces) > 1):
                raise
            return None
        found: list[Values] = [{} for _ in pieces]
        for key, column in by_key.items():
            for values, value in zip(found, column, strict=True):
                leaves = zip(nest.Structure(value).paths(repr(key)), nest.leaves(value), strict=True)
                values.update({path: snapshot(leaf) for path, leaf in leaves if is_array(leaf)})
        return found

    def _compare(self, group: Group, piece: Read, joined: Values, size: int) -> None:
        # A model that takes no bare piece gets a batch of one; and one that takes only full calls gets copies.
        for pieces, joins in (([piece], False), ([piece], True), ([piece] * size, True)):
            if (alone := self._values(group, pieces, joins)) is not None:
                break
        else:
            return
        if not (paths := [path for path in joined if path in alone[0] and _differs(alone[0][path], joined[path])]):
            return
        again = self._values(group, pieces, joins)
        for path in paths:
            if again is None or not _is_repeat(alone[0][path], again[0].get(path), joined[path]):
                return  # The model is random, or keeps state.
            # Kernels round differently for each batch size. So compare with a full batch of copies of this piece.
            if _is_slight(alone[0][path], joined[path], group.stacks):
                copied = self._values(group, [piece] * size, True)
                if copied is None or not _differs(copied[0][path], joined[path]):
                    continue
            raise _refusal(group, path, alone[0][path].shape, joined[path].shape)


def _refusal(group: Group, path: str, alone: tuple[int, ...], joined: tuple[int, ...]) -> SlicingError:
    name, key = group.job.cutters[0].name, group.job.first_key
    how = "stacked on a new first axis" if group.stacks else "joined along axis 0"
    effect = "other values than alone" if alone == joined else f"shape {joined}, but alone with {alone}"
    return SlicingError(
        f"slices_per_call changes the output {path}: the pieces that {name} cuts from key {key!r} are {how}, and a "
        f"piece then comes out with {effect}. {_REMEDY}"
    )


def _numbers(piece: Read) -> list[np.ndarray]:
    arrays = (snapshot(leaf) for leaf in nest.leaves(dict(piece.data)) if is_array(leaf))
    return [np.atleast_1d(array) for array in arrays if array.dtype.kind in "biufc"]


def _most_unlike(group: Group) -> list[Read]:
    """The two pieces with the lowest and the highest total, in their order. Constant pieces are a last resort."""
    pieces = [group.piece(member) for member in range(len(group))]
    numbers = list(map(_numbers, pieces))
    members = [at for at, arrays in enumerate(numbers) if any((own != own.flat[:1]).any() for own in arrays)]
    members = members if len(members) > 1 else list(range(len(pieces)))
    with np.errstate(all="ignore"):
        totals = np.nan_to_num([sum(own.real.sum(dtype="float64") for own in numbers[at]) for at in members])
    chosen = sorted({int(totals.argmin()), int(totals.argmax())})
    return [pieces[members[at]] for at in (chosen if len(chosen) == 2 else (0, -1))]


def _contrast(one: Read, other: Read) -> int:
    """0 for equal pieces, 1 if they differ, and 2 if they differ where they are joined or hold no numbers."""
    pairs = list(zip(_numbers(one), _numbers(other), strict=True))
    if all(a.shape == b.shape and not unequal(a, b).any() for a, b in pairs):
        return 0 if pairs else _DIFFER_AT_SEAM
    return _DIFFER_AT_SEAM if any(disagree(a[-1:], b[:1]) for a, b in pairs) else 1


def _set_apart(group: Group, one: Read, other: Read) -> Read | None:
    """The second piece at half strength, if the two are so alike that batch statistics would change neither."""
    key = group.job.first_key
    leaves = nest.leaves(other.data[key])
    if not is_array(leaves[0]) or (values := snapshot(leaves[0])).dtype.kind not in "iuf" or not values.size:
        return None
    first = snapshot(nest.leaves(one.data[key])[0])
    sizes = sorted(float(np.abs(own).mean(dtype="float64")) for own in (first, values))
    if not sizes[0] > 0.75 * sizes[1]:
        return None
    weaker = (values / 2 + min(values.min(), 0) / 2).astype(values.dtype)
    place = replace(Place.of(leaves[0]), floats=dtype_of(leaves[0]) if values.dtype.kind == "f" else None)
    value = nest.Structure(other.data[key]).build([place.put(np.asarray(weaker), ours=True), *leaves[1:]])
    return other._replace(data={**other.data, key: value})


def _differs(alone: np.ndarray, joined: np.ndarray) -> bool:
    """A model may squeeze its result, and so drop the axis of a batch of one."""
    with contextlib.suppress(ValueError, TypeError, RuntimeError):  # Objects that cannot be compared.
        return disagree(alone.squeeze(), joined.squeeze())
    return False


def _is_repeat(alone: np.ndarray, again: Any, joined: np.ndarray) -> bool:
    if again is None or disagree(alone, again):
        return False
    is_comparable = alone.shape == joined.shape and alone.dtype.kind in "fc"
    return not is_comparable or not np.abs(alone - again).max() > np.abs(alone - joined).max() / 10


def _is_slight(a: np.ndarray, b: np.ndarray, is_stacked: bool) -> bool:
    """Whether rounding could explain the difference: a few cells or objects differ, or all differ by under 5%."""
    if a.shape != b.shape:
        are_rows = not is_stacked and a.ndim == b.ndim and shape_of(a)[1:] == shape_of(b)[1:]
        return are_rows and abs(len(a) - len(b)) <= max(1, 0.05 * len(a))
    is_near = a.dtype.kind in "fc" and np.abs(a - b).max() <= 0.05 * np.abs(a).max()
    return bool(is_near or differing(a, b).mean() <= 0.05)
