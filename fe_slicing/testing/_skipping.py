"""The rule of `check_slicer` for a merger that gets only some of the pieces, as under `skip` or a mask."""

from functools import partial
from typing import Any

import numpy as np

from fe_slicing.backend._functions import to_number
from fe_slicing.errors import SlicingError
from fe_slicing.merge._base import Merger
from fe_slicing.merge._keyed import leaf_merger
from fe_slicing.slicer._keys import for_one_key
from fe_slicing.testing._plans import coverage
from fe_slicing.testing._rules import Broken, abridged, case, compare
from fe_slicing.testing._trial import Cut, Trial, in_groups

_FILL, _OTHER_FILL = 1, 0  # Every dtype holds these.


def knows_all_skipped(merger: Merger) -> bool:
    return type(leaf_merger(merger)).all_skipped is not Merger.all_skipped


def check_skipping(trial: Trial, round_trip: bool) -> None:
    if not trial.streams or trial.has_levels or trial.example.dtype.kind in "OSU":
        return
    whole = trial.cut()
    try:
        expects_skips = knows_all_skipped(trial.merger(whole, may_skip=True))
    except Exception:  # A slicer may refuse to run where pieces are skipped.
        return
    subsets = (slice(1, None), slice(None, None, 2), slice(-1))  # Skip the first piece, every other one, or the last.
    for subset in subsets if len(whole.indices) > 1 else ():
        cut = whole._replace(indices=(kept := whole.indices[subset]), pieces=whole.pieces[subset])
        try:
            result = trial.round_trip(cut, may_skip=True, fill=_FILL)
        except Exception as error:
            if expects_skips and not isinstance(error, SlicingError):
                raise Broken(f"with only the pieces {abridged(kept)}, it raised {error!r}") from error
            continue  # Refusing is allowed. Only a wrong result breaks the rule.
        with case(f"with only the pieces {abridged(kept)}"):
            _check_groups(trial, cut)
            if round_trip and result.shape == trial.example.shape:
                _check_cells(trial, whole, cut, result, expects_skips)
    if expects_skips:
        with case("with every piece skipped"):
            _check_all_skipped(trial, whole, round_trip)


def _check_groups(trial: Trial, cut: Cut) -> None:
    """Results added in groups must merge as they do singly, although skipping leaves gaps in a group's indices."""
    outcome = partial(trial.outcome, cut, may_skip=True, fill=_FILL)
    singly, together = outcome()[-1], outcome(feed=partial(in_groups, size=3, stacks=True))[-1]
    covered = None if cut.plan is None else coverage(cut.plan, cut.indices)
    compare(together, singly, covered if covered is not None and covered.shape == singly.shape else None)


def _fill_of(trial: Trial, cut: Cut, dtype: np.dtype[Any]) -> np.ndarray:
    """The fill, in the example's shape. A subclass of a built-in slicer may have a fill of its own."""
    fill = for_one_key(cut.slicer, trial.key).declared.resolve_fill(trial.key, _FILL)
    return np.full(trial.example.shape, fill).astype(dtype)


def _check_cells(trial: Trial, whole: Cut, cut: Cut, result: np.ndarray, expects_skips: bool) -> None:
    if cut.plan is None or (covered := coverage(cut.plan, cut.indices)) is None:
        return
    missed = coverage(cut.plan, sorted(set(whole.indices) - set(cut.indices)))
    compare(result, trial.example, None if missed is None else ~missed)
    if covered.all():
        return
    with_other = trial.round_trip(cut, may_skip=True, fill=_OTHER_FILL)
    follows_fill = (result == _FILL) & (with_other == _OTHER_FILL)
    if expects_skips or follows_fill[~covered].any():
        with case("in the cells that should get context.fill"):
            compare(result, _fill_of(trial, cut, result.dtype), ~covered)


def _check_all_skipped(trial: Trial, cut: Cut, round_trip: bool) -> None:
    try:
        merger = trial.merger(cut, may_skip=True, fill=_FILL)
        merger.all_skipped(cut.indices[0], trial.results(cut)[0])
        result = merger.result()
    except SlicingError:  # A merger may refuse to give a result without pieces.
        return
    if round_trip:
        compare(result := to_number(result), _fill_of(trial, cut, result.dtype))
