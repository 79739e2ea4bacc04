"""`check_slicer`: its arguments, and the order of its rules."""

import contextlib
import math
import pickle
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from fe_slicing.backend import _registry as registry
from fe_slicing.backend._functions import to_number
from fe_slicing.backend._places import is_array, shape_of
from fe_slicing.backend._random import keeping_random_state
from fe_slicing.config._arguments import Key, listed
from fe_slicing.config._traceable import describe
from fe_slicing.errors import SlicingError, collecting_warnings
from fe_slicing.slicer import _hooks as hooks
from fe_slicing.slicer._base import Slicer
from fe_slicing.slicer._keys import for_one_key
from fe_slicing.testing._blocks import check_blocks
from fe_slicing.testing._plans import MOST_CELLS, check_pieces, check_weights
from fe_slicing.testing._round_trips import check_nesting, check_other_lengths, check_results
from fe_slicing.testing._rules import Broken, as_array, compare, compare_all, rule
from fe_slicing.testing._skipping import check_skipping
from fe_slicing.testing._state import (
    check_cutting_again,
    check_hooks,
    check_reuse,
    check_several_outputs,
    check_unchanged,
)
from fe_slicing.testing._trial import Trial, in_groups, one_by_one

_MOST_PIECES = 10_000
_MOST_CELLS_IN_PIECES = 100_000_000


def check_slicer(
    slicer: Slicer,
    example: Any,
    *,
    backends: str | Sequence[str] | None = None,
    round_trip: bool = True,
    weights_by_size: bool = True,
    batch: Mapping[Key, Any] | None = None,
) -> None:
    """Check that a slicer keeps the rules that the engine relies on.

    The slicer must leave its inputs unchanged, merge its pieces back into the example (the round trip), and keep no
    state from one batch or output to the next. Its merger must be right however it gets the results: in groups, in
    buffers that are then overwritten, with pieces skipped, inside a NestedSlicer, and in the blocks of `store` and
    `memory`. docs/plugins.md lists every rule.

    A slicer that only merges has no round trip, and gets three variants of the example as its pieces. If its merger
    sets `fills_block`, it is also run beside the built-in slicers, whole and in blocks.

    Args:
        slicer: The slicer. It is checked on copies of itself.
        example: One array of up to 4 million cells that the slicer can cut into several pieces. Give it lengths that
            the pieces do not divide evenly, and distinct values over the whole range that the slicer should handle.
        backends: The frameworks that it supports, of "np", "torch", "tf" and "jax"; by default all installed.
        round_trip: Pass False for a slicer that loses or changes values on purpose.
        weights_by_size: If a plan's windows do not overlap, their weights must be proportional to their sizes. Pass
            False for a plan that weights them differently on purpose.
        batch: Any other keys that its plan reads.

    Raises:
        AssertionError: Naming the rule that is broken.
        SlicingError: If the example is empty or too large, or the slicer takes records.

    Example:
        >>> class Lossy(fs.Slicer):
        ...     def _slice_batch(self, batch): return [batch[:2], batch[3:]]
        ...     def _unslice_batch(self, slices, key): return fs.concat(slices)
        >>> fs.check_slicer(Lossy(), np.arange(5.0), backends="np")
        Traceback (most recent call last):
        AssertionError: Lossy breaks the rule "round trip" with np: expected shape (5,), but got (4,).
    """
    if not isinstance(slicer, Slicer):
        raise TypeError(f"check_slicer takes a Slicer instance, but got {describe(slicer)}.")
    if slicer.takes_records:
        raise SlicingError(
            f"check_slicer cannot make up the records that {type(slicer).__name__} takes. Compare it with a model's "
            "result on a whole sample, by Sliced.verify."
        )
    names = registry.installed() if backends is None else [registry.named(name).name for name in listed(backends)]
    if not names:
        raise SlicingError(
            "check_slicer needs at least one backend. Leave `backends` out to try all that are installed."
        )
    if batch is not None and not isinstance(batch, Mapping):
        raise TypeError(f"batch must be a dict of the other keys that the plan reads, but got {describe(batch)}.")
    example = _checked_example(example)
    trials = [Trial(slicer, example, batch or {}, name) for name in names]
    # The generated test cases must not issue warnings to the caller, or change the caller's random state.
    with collecting_warnings(), np.errstate(all="ignore"), keeping_random_state():
        with rule(slicer, "pickling", names[0]):
            trials[0].fresh()
        if hooks.cut_style(slicer) == hooks.STREAMING:
            _check_plan(trials[0], weights_by_size)
        round_trip = round_trip and trials[0].cuts and trials[0].merges
        outcomes = [_check_in_one_framework(trial, round_trip) for trial in trials]
        for name, outcome in zip(names[1:], outcomes[1:], strict=True):
            with rule(slicer, "backends agree", f"{names[0]} and {name}"):
                compare_all(outcome, outcomes[0])
        _check_other_cases(trials[names.index("np") if "np" in names else 0], round_trip)


def _checked_example(example: Any) -> np.ndarray:
    """The example as a NumPy array. Its size is checked first, since converting a lazy array would load it."""
    array = example if is_array(example) or isinstance(example, str | bytes) else to_number(example)
    if not is_array(array) or not 0 < math.prod(shape_of(array)) <= MOST_CELLS:
        came = f"shape {shape_of(array)}" if is_array(array) else f"a {type(example).__name__}"
        raise SlicingError(f"check_slicer needs one array of 1 to {MOST_CELLS:,} cells as its example, but got {came}.")
    return np.asarray(to_number(array))


def _first_rule(trial: Trial) -> contextlib.AbstractContextManager[None]:
    """The rule to blame if the slicer cannot cut and merge at all."""
    return rule(trial.slicer, "round trip" if trial.backend == "np" else "backends agree", trial.backend)


def _check_plan(trial: Trial, weights_by_size: bool) -> None:
    slicer = trial.fresh()
    with _first_rule(trial):
        plan = trial.reader(slicer, batch := trial.tensor(trial.example)).plan
        count = len(plan)
        cells = count * math.prod(shape_of(plan.cut(batch, 0))) if count else 0
    if count > _MOST_PIECES or cells > _MOST_CELLS_IN_PIECES:
        raise SlicingError(
            f"check_slicer holds all pieces at once, up to {_MOST_PIECES:,} with {_MOST_CELLS_IN_PIECES:,} cells in "
            f"all, but this example gives {count:,} with about {cells:,}. Give a smaller example."
        )
    plan = trial.reader(slicer, batch).plan
    for level, its_plan in for_one_key(slicer, trial.key).with_plans(plan):
        if hooks.cut_style(level.slicer) == hooks.STREAMING:
            with rule(level.slicer, "pieces", trial.backend):
                check_pieces(its_plan, trial.backend)
            with rule(level.slicer, "weights", trial.backend):
                check_weights(its_plan, weights_by_size)


def _check_in_one_framework(trial: Trial, round_trip: bool) -> list[np.ndarray]:
    """Returns the pieces and the merged result, for the frameworks to be compared."""
    named, used = partial(rule, trial.slicer, backend=trial.backend), trial.fresh()
    with _first_rule(trial):
        outcome = list((cut := trial.cut(used)).pieces)
        if trial.merges:
            merged = trial.merged(cut, trial.results(cut))
            if registry.find(merged) not in (None, registry.named(trial.backend)):
                raise Broken(f"it returned a {type(merged).__name__}")
            outcome.append(as_array(merged))
    with named("unchanged inputs"):
        check_unchanged(trial)
    if round_trip:
        with named("round trip"):
            compare(trial.round_trip(trial.cut()), trial.example)
        with named("nesting"):
            check_nesting(trial)
    with named("reuse"):
        check_reuse(trial, used, outcome)
    if trial.merges:
        with named("groups"):
            for stacks in (False, True):
                compare_all(trial.outcome(trial.cut(), feed=partial(in_groups, size=3, stacks=stacks)), outcome)
        with named("borrowing"):
            for feed in (one_by_one, partial(in_groups, size=2, stacks=True)):
                compare_all(trial.outcome(trial.cut(), feed=partial(feed, overwrites=True)), outcome)
    with named("hooks agree"):
        check_hooks(trial, outcome)
    with named("pickling"):
        compare_all(trial.outcome(trial.cut(pickle.loads(pickle.dumps(used)))), outcome)
    return outcome


def _check_other_cases(trial: Trial, round_trip: bool) -> None:
    """These rules do not depend on the framework, so one is enough."""
    named = partial(rule, trial.slicer, backend=trial.backend)
    with named("reuse"):
        check_cutting_again(trial)
    if not trial.merges:
        return
    with named("several outputs"):
        check_several_outputs(trial)
    if round_trip:
        with named("round trip"):
            check_other_lengths(trial)
            check_results(trial)
    with named("skipping"):
        check_skipping(trial, round_trip)
    with named("blocks"):
        check_blocks(trial)
