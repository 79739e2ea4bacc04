"""The ways in which the engine hands results to a merger."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fe_slicing.backend import _registry as registry
from fe_slicing.backend._base import InPlaceBackend
from fe_slicing.backend._places import shape_of
from fe_slicing.backend._rows import join
from fe_slicing.merge._base import Merger

Feed = Callable[[Merger, Sequence[int], Sequence[Any]], None]


def one_by_one(overwrites: bool = False) -> Feed:
    """With `overwrites`, each value is then wiped, as by a model that reuses its output buffer."""

    def feed(merger: Merger, indices: Sequence[int], values: Sequence[Any]) -> None:
        for index, value in zip(indices, values, strict=True):
            merger.add(index, value)
            if overwrites:
                _wipe(value)

    return feed


def in_groups(size: int, stacks: bool, overwrites: bool = False) -> Feed:
    """Up to `size` results of one shape at a time, stacked or concatenated."""

    def feed(merger: Merger, indices: Sequence[int], values: Sequence[Any]) -> None:
        runs = itertools.groupby(range(len(values)), lambda position: (position // size, shape_of(values[position])))
        for (_, shape), run in runs:
            own, alike = zip(*((indices[position], values[position]) for position in run), strict=True)
            if registry.find(alike[0]) is None:
                one_by_one(overwrites)(merger, own, alike)
                continue
            rows = None if stacks or not shape else shape[0]
            merger.add_group(own, joined := join(alike, 0, rows is None), rows)
            if overwrites:
                _wipe(joined)

    return feed


def all_skipped(merger: Merger, indices: Sequence[int], values: Sequence[Any]) -> None:
    merger.all_skipped(indices[0], values[0])


def _wipe(value: Any) -> None:
    if isinstance(value, np.ndarray):
        value[...] = np.zeros((), value.dtype)
    elif isinstance(registry.find(value), InPlaceBackend) and shape_of(value):
        value[...] = 0
