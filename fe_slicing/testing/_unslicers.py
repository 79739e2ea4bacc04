"""The rule of `check_slicer` for an unslicer that sets `fills_block`: it is tried beside the built-in slicers.

An unslicer need not work beside every slicer, or on every axis. So each case counts only if a plain call succeeds.
"""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from fe_slicing.engine._function import Function
from fe_slicing.engine._run import run
from fe_slicing.merge._base import Merger
from fe_slicing.merge._keyed import leaf_merger
from fe_slicing.slicer._base import Slicer
from fe_slicing.slicer._concat import ConcatSlicer
from fe_slicing.slicer._halo import HaloSlicer
from fe_slicing.slicer._keys import KeyedSlicer
from fe_slicing.slicer._sliding import SlidingSlicer
from fe_slicing.testing._blocks import Model, check_blocks, for_key, marked, unchanged
from fe_slicing.testing._rules import Broken, agree, agreement, case, compare
from fe_slicing.testing._skipping import knows_all_skipped
from fe_slicing.testing._trial import Trial

_MOST_AXES_AT_ONCE = 3


class _Called(NamedTuple):
    result: np.ndarray
    merger: Merger


def check_unslicer_blocks(trial: Trial) -> None:
    if not trial.streams or not leaf_merger(trial.merger(trial.cut())).fills_block:
        return
    shape = trial.example.shape
    for group in _groups_of_axes(trial):
        unpadded = [_check_beside(trial, cutter) for cutter in _unpadded(shape, group)]
        gives_example = all(called is not None and agree(called.result, trial.example) for called in unpadded)
        for cutter in _padded(shape, group):
            if (called := _check_beside(trial, cutter)) is not None and gives_example:
                with case(f"beside {cutter!r}, whose pieces begin at piece.origin and hold padding"):
                    compare(called.result, trial.example)
        if gives_example and knows_all_skipped(trial.merger(trial.cut())):
            _check_fill(trial, group[0])


def _keyed(trial: Trial, cutter: Slicer) -> list[KeyedSlicer]:
    return [KeyedSlicer(cutter, (trial.key,), ()), KeyedSlicer(trial.fresh(), (), (trial.key,))]


def _plain_call(trial: Trial, cutter: Slicer, array: np.ndarray, model: Model) -> _Called:
    slicers, batch, mergers = _keyed(trial, cutter), {trial.key: array}, dict[object, Merger]()
    call, options = Function(for_key(model, batch, trial.key), slicers).prepared(slicers, batch, False, None)
    results = run(slicers, batch, call, call.owners, replace(options, opened=mergers.__setitem__))
    return _Called(np.array(results[trial.key]), leaf_merger(mergers[trial.key]))


def _attempt(trial: Trial, cutter: Slicer, array: np.ndarray | None = None, model: Model = unchanged) -> _Called | None:
    try:
        return _plain_call(trial, cutter, trial.example if array is None else array, model)
    except Exception:
        return None


def _check_beside(trial: Trial, cutter: Slicer) -> _Called | None:
    if (called := _attempt(trial, cutter)) is None:
        return None
    if not called.merger.renumbers and _attempt(trial, cutter, model=marked) is None:
        return None

    def plain_call(model: Model) -> np.ndarray:
        return _plain_call(trial, cutter, trial.example, model).result

    with case(f"beside {cutter!r}"):
        check_blocks(_keyed(trial, cutter), {trial.key: trial.example}, trial.key, plain_call)
    return called


def _groups_of_axes(trial: Trial) -> list[list[int]]:
    """Each axis alone, and then several together. An unslicer that takes no axis alone may still take the last few."""
    if axes := _axes_to_cut(trial):
        return [[axis] for axis in axes] + ([axes[-_MOST_AXES_AT_ONCE:]] if len(axes) > 1 else [])
    axes = [axis for axis, length in enumerate(trial.example.shape) if length > 1]
    return [axes[-count:] for count in range(2, min(len(axes), _MOST_AXES_AT_ONCE) + 1)]


def _axes_to_cut(trial: Trial) -> list[int]:
    """The axes that its result keeps, less one that it treats as channels, as in a softmax."""
    shape, out_axes, works = trial.example.shape, {}, False
    for axis in (axis for axis, length in enumerate(shape) if length > 1):
        if (called := _attempt(trial, _chunks(shape, axis))) is None:
            continue
        works, declared = True, called.merger.out_axes
        if declared and axis in declared:
            out_axes[axis] = declared[axis]
        elif not declared and called.result.shape[axis : axis + 1] == (shape[axis],):
            out_axes[axis] = axis
    if works and not out_axes:
        raise Broken(
            "its merger sets fills_block, but its result keeps the length of no axis that was cut. Cover "
            "context.block, and set out_axes if the axes move"
        )
    mixed = [axis for axis in out_axes if _mixes(trial, axis, out_axes)]
    return [axis for axis in out_axes if [axis] != mixed or len(out_axes) == 1]


def _mixes(trial: Trial, axis: int, out_axes: Mapping[int, int]) -> bool:
    """Whether the first cells along an axis change the results of the others."""
    example, cutter = trial.example, _chunks(trial.example.shape, axis)
    before = _attempt(trial, cutter)
    if before is None or before.merger.renumbers or not 0 <= out_axes[axis] < before.result.ndim:
        return False
    for value in (example.min(), example.max()):
        changed = example.copy()
        np.moveaxis(changed, axis, 0)[0] = value
        after = _attempt(trial, cutter, changed)
        if after is None or after.result.shape != before.result.shape:
            continue
        if not np.moveaxis(agreement(after.result, before.result), out_axes[axis], 0)[1:].all():
            return True
    return False


def _size(shape: tuple[int, ...], axes: Collection[int], parts: int, least: int) -> tuple[int, ...]:
    return tuple(max(least, -(-length // parts)) if axis in axes else -1 for axis, length in enumerate(shape))


def _chunks(shape: tuple[int, ...], axis: int) -> Slicer:
    return ConcatSlicer(_size(shape, [axis], 3, 1)[axis], unslice=None, axis=axis)


def _unpadded(shape: tuple[int, ...], axes: list[int]) -> Iterator[Slicer]:
    if len(axes) == 1:
        yield _chunks(shape, axes[0])
    yield SlidingSlicer(_size(shape, axes, 2, 2), unslice=None, overlap=0.5, pad_mode="partial")
    yield SlidingSlicer(_size(shape, axes, 2, 2), unslice=None, overlap=0.25, pad_mode="cover")
    yield HaloSlicer(_size(shape, axes, 3, 1), 1, unslice=None)


def _padded(shape: tuple[int, ...], axes: list[int]) -> Iterator[Slicer]:
    yield SlidingSlicer(_size(shape, axes, 2, 2), unslice=None, pad_mode="edge")
    yield HaloSlicer(_size(shape, axes, 3, 1), 1, unslice=None, pad_mode="edge")


def _check_fill(trial: Trial, axis: int) -> None:
    """`store` gives the fill to a block whose pieces are all skipped, so the merger must give it to such cells too."""
    example, size = trial.example, _size(trial.example.shape, [axis], 3, 1)
    first = example[tuple(slice(None if length == -1 else length) for length in size)]
    skip = partial(np.array_equal, first)
    cutter = SlidingSlicer(size, unslice=None, pad_mode="partial", skip=skip, fill=1)
    if (called := _attempt(trial, cutter)) is not None:
        with case("in the cells of a skipped piece, which should get context.fill"):
            compare(called.result[tuple(map(slice, first.shape))], np.ones(first.shape))
