"""Whether neighbouring pieces overlap, without which an object on their border cannot be matched."""

from collections.abc import Iterable

import numpy as np

from fe_slicing.merge._base import MergeContext


def windows_of(context: MergeContext) -> np.ndarray:
    """The starts and the stops of the pieces in `context.indices`, with a column for each input axis."""
    bounds = [[(part.start, part.stop) for part in context.piece(index).window] for index in context.indices]
    return np.array(bounds, float).transpose(2, 0, 1)  # A length that is not known becomes NaN.


def axis_without_overlap(context: MergeContext, windows: np.ndarray, axes: Iterable[int]) -> int | None:
    """An axis on which two pieces meet with no third across the border, or on which no two overlap."""
    for axis in axes:
        starts, stops = np.unique(windows[:, :, axis], axis=1)
        block, length, reach = context.block[axis], context.shape[axis], np.maximum.accumulate(stops)
        if (starts[1:] == reach[:-1]).any() or reach[-1] == block.stop < length:
            return axis
        if block == slice(0, length) and len(starts) > 1 and (starts[1:] > reach[:-1]).all():
            return axis
    return None
