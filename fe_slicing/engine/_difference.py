"""Comparing a sliced result with the whole one."""

import math
from typing import Any

import numpy as np

from fe_slicing import nest
from fe_slicing.backend._functions import to_number
from fe_slicing.config._arguments import Key
from fe_slicing.errors import SlicingError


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
