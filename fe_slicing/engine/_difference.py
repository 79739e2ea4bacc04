"""Comparing a sliced result with the whole one."""

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from fe_slicing import nest
from fe_slicing.backend._agreement import unequal
from fe_slicing.backend._functions import to_number
from fe_slicing.backend._gradients import differentiable
from fe_slicing.backend._places import in_memory, shape_of
from fe_slicing.config._arguments import Key
from fe_slicing.engine._call import Call, apply
from fe_slicing.engine._carry import Carried
from fe_slicing.engine._function import Function
from fe_slicing.engine._job import Job
from fe_slicing.engine._outputs import joined, split, split_records
from fe_slicing.engine._pieces import Pieces
from fe_slicing.errors import SlicingError
from fe_slicing.geometry._grid import grid_of
from fe_slicing.geometry._masks import counted
from fe_slicing.geometry._plan import input_shape, levels_of
from fe_slicing.geometry._reader import first_leaf
from fe_slicing.merge.objects._records import per_sample, rows_of
from fe_slicing.slicer._keys import KeyedSlicer, mask_keys


def run_whole(function: Function, job: Job, call: Call, in_pieces: Mapping[Key, Any]) -> dict[Key, Any]:
    """The outputs of one call on everything. With join="stack", an input that is no batch becomes a batch of one."""
    place, rank = function.place(), len(shape_of(first_leaf(job.data[job.first_key])))
    own = partial(place.put, private=True)
    padded, masks = _padded(job), mask_keys(job.cutters)
    given = {key: value for key, value in {**job.data, **padded}.items() if key not in masks}
    data = {key: nest.map_leaves(own, nest.map_leaves(in_memory, value)) for key, value in given.items()}
    if function.origin is not None:
        data[function.origin] = place.put(job.place.put(np.zeros((1, rank), np.int64)))
    with contextlib.closing(Pieces(job)) as pieces:
        group = pieces.peek(1) if function.join == "stack" else None
        stacks = group is not None and len(group.shape(job.first_key)) >= rank
    copies: Any = function.slices_per_call if function.pad_calls and stacks else 1
    with differentiable(False):
        if stacks:
            data.update({key: joined([data[key]] * copies, True) for key in (*job.cut_by, *function.per_sample)})
            data.update({key: joined([data[key]] * copies, False) for key in data.keys() & {function.origin}})
        run = partial(apply, call.fn)
        whole = call.keys.of(Carried(function.carry, place).run(run, data) if job.carries else run(data))
        for key, owner in call.owners.items():
            if stacks and owner.takes_records:
                whole[key] = split_records(whole[key], copies, None, None, f"{owner.name}: the output {key!r}")[0]
            elif stacks:
                whole[key] = split(whole[key], copies, True)[0]
            structure = nest.Structure(whole[key])
            pairs = zip(structure.steps(), structure.leaves(whole[key]), strict=True)
            whole[key] = structure.build(_finished(leaf, owner.finishes((key, *steps))) for steps, leaf in pairs)
            if padded and owner.cuts and not owner.takes_records:
                whole[key] = nest.map_columns(_cropped, [whole[key], in_pieces[key]])
    return whole


def _padded(job: Job) -> dict[Key, Any]:
    """The keys that a HaloSlicer pads to its `multiple`."""
    found = {}
    for reader in job.readers:
        levels = [grid_of(plan) for plan, _ in levels_of(reader.plan)]
        if not (tiled := [n for n, grid in enumerate(levels) if grid and grid.has_halos and any(grid.extras)]):
            continue
        grid, axes = levels[tiled[0]], counted(reader.plan, tiled[0] + 1).cut[-1]
        for key in reader.data:
            pad = partial(grid.padded_whole, key, axes, len(input_shape(reader.plan)))  # type: ignore[union-attr]
            found[key] = nest.map_leaves(pad, job.data[key])
    return found


def _cropped(pair: Sequence[Any]) -> Any:
    whole, like = pair
    if like is None or len(shape_of(whole)) != len(shape_of(like)):
        return whole
    return whole[tuple(map(slice, shape_of(like)))]


def _finished(leaf: Any, finishes: Sequence[Callable[[Any], Any]]) -> Any:
    for finish in () if leaf is None else finishes:
        leaf = finish(leaf)
    return leaf


def difference(owner: KeyedSlicer, key: Key, whole: Any, in_pieces: Any) -> float:
    if owner.takes_records:
        return _record_difference(key, whole, in_pieces)
    return _largest_difference(key, whole, in_pieces, owner.declared.count_differences)


def _largest_difference(key: Key, whole: Any, in_pieces: Any, count: Callable[..., int | None] | None = None) -> float:
    largest = 0.0
    for a, b in zip(nest.leaves(to_number(whole)), nest.leaves(to_number(in_pieces)), strict=True):
        if np.shape(a) != np.shape(b):
            raise SlicingError(
                f"The output {key!r} has shape {np.shape(a)} when run whole, but {np.shape(b)} when sliced, so they "
                "cannot be compared. Check scale and align, and verify without finish or 'grid'."
            )
        if count is not None and (differences := count(a, b)) is not None:
            largest = max(largest, float(differences))
            continue
        a, b = np.ravel(a), np.ravel(b)
        differs = unequal(a, b)
        if differs.any() and a.dtype.kind in "OSU":
            largest = math.inf
        elif differs.any():
            gaps = np.abs(a[differs].astype(np.clongdouble) - b[differs].astype(np.clongdouble))
            largest = max(largest, float(np.nan_to_num(gaps, nan=math.inf, posinf=math.inf).max()))
    return largest


def _record_difference(key: Key, whole: Any, in_pieces: Any) -> float:
    """How far the numbers of any object lie from those of the nearest object on the other side."""
    merged, given = (per_sample(value) or [value] for value in (in_pieces, whole))
    if len(merged) != len(given):
        return math.inf
    ours, theirs = (list(map(rows_of, records, merged)) for records in (merged, given))
    if list(map(len, ours)) != list(map(len, theirs)):
        return math.inf
    pairs = ((a, b) for a, b in zip([*ours, *theirs], [*theirs, *ours], strict=True) if len(a))
    return max((_largest_difference(key, _nearest(row, b), row) for a, b in pairs for row in a), default=0.0)


def _nearest(row: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return rows[np.nan_to_num(np.abs(rows - row)).max(1).argmin()] if len(row) == rows.shape[1] else rows[0]
