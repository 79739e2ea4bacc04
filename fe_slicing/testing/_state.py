"""The rules of `check_slicer` about what a slicer changes, and what it keeps from one batch or output to the next."""

import copy
from typing import Any

import numpy as np

from fe_slicing.backend._agreement import unequal
from fe_slicing.backend._functions import to_number
from fe_slicing.slicer import _hooks as hooks
from fe_slicing.slicer._base import Slicer
from fe_slicing.slicer._plain import memory_of
from fe_slicing.testing._rules import Broken, as_array, case, compare, compare_all
from fe_slicing.testing._trial import READING, Cut, Trial


def check_unchanged(trial: Trial) -> None:
    cut = trial.cut()
    if trial.merges:
        trial.merged(cut, values := trial.results(cut))
        if not all(map(_same, values, trial.results(cut))):
            raise Broken("its merger sets `borrows`, and changed the model's results in place")
    if not _same(cut.batch, trial.tensor(trial.example)):
        raise Broken("it changed the batch in place")
    # The engine passes copies to a plain hook, but a direct caller may not, so call the hook directly too.
    if hooks.merge_style(cut.slicer) == hooks.PLAIN:
        slicer, values = copy.deepcopy(cut.slicer), trial.results(cut)
        with memory_of(slicer).holding(batch=trial.batch_of(cut.batch), options=READING):
            if trial.cuts:
                slicer.slice_batches((cut.batch,))
            slicer._unslice_batch(list(values), trial.key)
        if not all(map(_same, values, trial.results(cut))):
            raise Broken("it changed the pieces in place")


def _same(a: Any, b: Any) -> bool:
    return not unequal(to_number(a), to_number(b)).any()


def _other_values(array: np.ndarray) -> np.ndarray:
    return np.flip(array).copy()


def check_reuse(trial: Trial, used: Slicer, expected: list[np.ndarray]) -> None:
    """A used slicer must give the same results as a fresh one, and must not change the results it returned earlier."""
    first = trial.cut(used)
    earlier = trial.merged(first, trial.results(first)) if trial.merges else None
    longer = [np.concatenate([trial.example] * 2, axis) for axis in range(trial.example.ndim)]
    for other in (_other_values(trial.example), *longer):
        try:
            from_fresh = trial.outcome(trial.cut(array=other))
        except Exception:  # A fresh slicer refuses this batch, so there is nothing to compare with.
            continue
        compare_all(trial.outcome(trial.cut(used, other)), from_fresh)
        if earlier is not None:
            with case("in an earlier result, after another batch"):
                compare(as_array(earlier), expected[-1])
        if trial.streams:
            with case("when another batch is cut before this one is merged"):
                waiting = trial.cut(used)
                trial.cut(used, other)
                compare_all(trial.outcome(waiting), expected)
    compare_all(trial.outcome(trial.cut(used)), expected)


def check_cutting_again(trial: Trial) -> None:
    """A plan must not keep state between cuts: it cuts every key, and `store` cuts pieces twice and out of order."""
    cut, other = trial.cut(), _other_values(trial.example)
    if cut.plan is None or trial.has_levels or hooks.cut_style(trial.slicer) != hooks.STREAMING:
        return
    unused = trial.reader(trial.fresh(), cut.batch).plan
    array = trial.tensor(other)
    expected = [to_number(unused.cut(array, index)).copy() for index in cut.indices]
    with case("when its plan cuts a second array, from the last piece to the first"):
        for index, piece in zip(cut.indices[::-1], expected[::-1], strict=True):
            compare(to_number(cut.plan.cut(array, index)), piece)


def check_several_outputs(trial: Trial) -> None:
    """Two mergers that are fed alternately must not affect each other, since each output of a model has its own."""

    def outputs(cut: Cut) -> list[list[Any]]:
        return [trial.results(cut), trial.results(cut._replace(pieces=list(map(_other_values, cut.pieces))))]

    expected = []
    for number in range(2):
        cut = trial.cut()
        try:
            expected.append(as_array(trial.merged(cut, outputs(cut)[number])))
        except Exception:  # The merger may take only results that look like its pieces.
            return
    cut = trial.cut()
    mergers = [trial.merger(cut), trial.merger(cut)]
    for index, *values in zip(cut.indices, *outputs(cut), strict=True):
        for merger, value in zip(mergers, values, strict=True):
            merger.add(index, value)
    compare_all(list(map(as_array, [merger.result() for merger in mergers])), expected)


def check_hooks(trial: Trial, expected: list[np.ndarray]) -> None:
    """The plain hooks, which direct calls use, must agree with the streaming hooks, which the engine prefers."""
    slicer = trial.fresh()
    if hooks.merge_style(slicer) == hooks.PLAIN or hooks.cut_style(slicer) not in (None, hooks.STREAMING):
        return  # Then the engine itself goes through the plain hooks.
    if not trial.cuts and type(slicer)._unslice_batch is Slicer._unslice_batch:
        return  # It has only `_merger`, which may need the pieces' positions. A plain hook is not given those.
    cut = trial.cut()
    with memory_of(slicer).holding(batch=trial.batch_of(cut.batch), options=READING):
        found = list(map(to_number, slicer._slice_batch(cut.batch))) if trial.cuts else cut.pieces
        compare_all(found, cut.pieces)
        if trial.merges:
            compare(as_array(slicer._unslice_batch(trial.results(cut), trial.key)), expected[-1])
