"""Comparing a sliced result with the whole one."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from fe_slicing import nest
from fe_slicing.backend._functions import to_number
from fe_slicing.backend._places import in_memory, shape_of
from fe_slicing.config._arguments import Key
from fe_slicing.engine._function import Function, apply, entries
from fe_slicing.engine._gradients import differentiable
from fe_slicing.engine._group import BatchReader, joined, split
from fe_slicing.errors import SlicingError
from fe_slicing.geometry._reader import first_leaf
from fe_slicing.slicer._keys import KeyedSlicer


def run_whole(function: Function, batch: BatchReader, owners: Mapping[Key, KeyedSlicer]) -> dict[Key, Any]:
    """The outputs of one call on everything. With join="stack" that is a batch of one, unless it is a batch."""
    place, rank = function.place(), len(shape_of(first_leaf(batch.data[batch.first_key])))
    own = partial(place.put, private=True)
    data = {key: nest.map_leaves(own, nest.map_leaves(in_memory, value)) for key, value in batch.data.items()}
    if function.origin is not None:
        data[function.origin] = place.put(batch.place.put(np.zeros((1, rank), np.int64)))
    group = batch.peek(1) if function.join == "stack" else None
    stacks = group is not None and len(group.shape(batch.first_key)) >= rank
    with differentiable(False):
        if stacks:
            data.update({key: joined([data[key]], True) for key in (*batch.cut_by, *function.per_sample)})
        whole = {
            k: split(value, 1, True)[0] if stacks else value for k, value in entries(apply(function.fn, data)).items()
        }
        for key, owner in owners.items():
            for finish in owner.finishes(key):
                whole[key] = nest.map_leaves(partial(_unless_none, finish), whole[key])
    return whole


def _unless_none(finish: Any, leaf: Any) -> Any:
    return None if leaf is None else finish(leaf)


def largest_difference(key: Key, whole: Any, in_pieces: Any) -> float:
    largest = 0.0
    for a, b in zip(nest.leaves(to_number(whole)), nest.leaves(to_number(in_pieces)), strict=True):
        if np.shape(a) != np.shape(b):
            raise SlicingError(
                f"The output {key!r} has shape {np.shape(a)} when run whole, but {np.shape(b)} when sliced, so they "
                "cannot be compared. Check scale and align, and verify without finish or 'grid'."
            )
        a, b = np.ravel(a), np.ravel(b)
        differs = (a != b) & ((a == a) | (b == b))
        if differs.any():
            gaps = (
                np.abs(a[differs].astype(np.clongdouble) - b[differs].astype(np.clongdouble))
                if a.dtype.kind not in "OSU"
                else np.inf
            )
            largest = max(largest, float(np.nan_to_num(gaps, nan=math.inf, posinf=math.inf).max()))
    return largest
