"""The rule of `check_slicer` for a merger that gets only some of the pieces, as under `skip` or a mask."""

from collections.abc import Iterator

import numpy as np

from fe_slicing.backend._functions import to_number
from fe_slicing.errors import SlicingError
from fe_slicing.merge._base import Merger
from fe_slicing.merge._keyed import leaf_merger
from fe_slicing.slicer._keys import for_one_key
from fe_slicing.testing._feeds import all_skipped, in_groups
from fe_slicing.testing._plans import coverage
from fe_slicing.testing._rules import Broken, agreement, case, compare
from fe_slicing.testing._trial import Cut, Trial

_FILL, _OTHER_FILL = 1, 0  # Every dtype holds these.


def knows_all_skipped(merger: Merger) -> bool:
    return type(leaf_merger(merger)).all_skipped is not Merger.all_skipped


def check_skipping(trial: Trial, round_trip: bool) -> None:
    if not trial.streams or trial.has_levels or trial.example.dtype.kind in "OSU":
        return
    whole = trial.cut()
    try:
        expects_skips = knows_all_skipped(trial.merger(whole, may_skip=True))
    except Exception:  # It may refuse to run where pieces are skipped.
        return
    for kept in _subsets(whole.indices):
        cut = whole.only(kept)
        try:
            result = trial.round_trip(cut, may_skip=True, fill=_FILL)
        except Exception as error:
            if expects_skips and not isinstance(error, SlicingError):
                raise Broken(f"with only the pieces {_some(kept)}, it raised {error!r}") from error
            continue  # An error is no wrong result.
        with case(f"with only the pieces {_some(kept)}"):
            _check_groups(trial, cut)
            if round_trip and result.shape == trial.example.shape:
                _check_cells(trial, whole, cut, result, expects_skips)
    if expects_skips:
        with case("with every piece skipped"):
            _check_all_skipped(trial, whole, round_trip)


def _subsets(indices: list[int]) -> Iterator[list[int]]:
    """Without the first piece, without every other one, and without the last."""
    if len(indices) > 1:
        yield from (indices[1:], indices[::2], indices[:-1])


def _some(indices: list[int]) -> str:
    return np.array2string(np.array(indices), threshold=6, separator=", ")


def _check_groups(trial: Trial, cut: Cut) -> None:
    """The indices of a group then have gaps."""
    singly, together = (
        trial.outcome(cut, may_skip=True, fill=_FILL, **options)[-1] for options in ({}, {"feed": in_groups(3, True)})
    )
    covered = None if cut.plan is None else coverage(cut.plan, cut.indices)
    compare(together, singly, covered if covered is not None and covered.shape == singly.shape else None)


def _fill_of(trial: Trial, cut: Cut, like: np.ndarray) -> np.ndarray:
    """A subclass of a built-in slicer may have a fill of its own."""
    return np.full(like.shape, for_one_key(cut.slicer, trial.key).own_fill(trial.key, _FILL)).astype(like.dtype)


def _check_cells(trial: Trial, whole: Cut, cut: Cut, result: np.ndarray, expects_skips: bool) -> None:
    if cut.plan is None or (covered := coverage(cut.plan, cut.indices)) is None:
        return
    missed = coverage(cut.plan, sorted(set(whole.indices) - set(cut.indices)))
    compare(result, trial.example, None if missed is None else ~missed)
    if covered.all():
        return
    fill = _fill_of(trial, cut, result)
    with_other = trial.round_trip(cut, may_skip=True, fill=_OTHER_FILL)
    follows_fill = (result == _FILL) & (with_other == _OTHER_FILL)
    if (expects_skips or follows_fill[~covered].any()) and not agreement(result, fill)[~covered].all():
        with case("in the cells that should get context.fill"):
            compare(result, fill, ~covered)


def _check_all_skipped(trial: Trial, cut: Cut, round_trip: bool) -> None:
    try:
        result = trial.merged(cut, trial.results(cut), all_skipped, may_skip=True, fill=_FILL)
    except SlicingError:  # It may say that there is no answer.
        return
    if round_trip:
        if (result := to_number(result)).shape != trial.example.shape:
            raise Broken(f"expected shape {trial.example.shape}, but got {result.shape}")
        compare(result, _fill_of(trial, cut, result))
