"""Refusing a stream whose earlier cells turn out to depend on its length.

A strided layer with "same" padding, as in Keras and JAX, pads its start by an amount that depends on the input's length
modulo its stride. A stream runs as if that remainder were 0, and only its end shows whether it was.
"""

from typing import Any

import numpy as np

from fe_slicing.backend._agreement import disagree, snapshot
from fe_slicing.backend._gradients import differentiable
from fe_slicing.backend._random import keeping_random_state
from fe_slicing.engine._function import Function
from fe_slicing.engine._sweep import sweep_into_memory
from fe_slicing.errors import SlicingError, settled
from fe_slicing.geometry._pace import Pace
from fe_slicing.store._targets import by_name, path_of
from fe_slicing.streams._cells import Cells
from fe_slicing.streams._feed import Feed

_PASSED = "the first cells do not depend on the length"
_SHIFTED = 0.1  # The change that counts as a shift, as a share of the spread of the values.


def check_remainder(function: Function, feed: Feed, pace: Pace, cells: Cells) -> None:
    """Call it when the stream has ended. It runs the model on noise, at a few lengths of about one piece."""
    if not (remainder := (feed.seen - pace.unit) % pace.align) or _PASSED in settled(function):
        return
    noise = feed.noise(pace.unit + remainder)

    def first_cells(extra: int) -> list[np.ndarray]:
        job = function.resolve(feed.as_arguments(feed.cut(noise, 0, pace.unit + extra)), bound_for=None, skips=False)
        with keeping_random_state(), differentiable(False):
            found = by_name(sweep_into_memory(job, function.model_for(job)))
        pairs = ((cells.arrays.get(path_of(name)), values) for name, values in found.items())
        return [snapshot(array.rows(values, 0, array.step)) for array, values in pairs if array is not None]

    # One more cell changes such padding the most. It barely changes a model that only sees further than its halo.
    usual = first_cells(0)
    if not _is_shifted(usual, first_cells(1)):
        settled(function).add(_PASSED)
    elif _is_shifted(usual, first_cells(remainder)) and not _is_shifted(usual, first_cells(0)):
        raise SlicingError(
            f"The stream has ended after {feed.seen:,} cells, and the model places its outputs by the input's length "
            f"modulo {pace.align}, as strided layers with 'same' padding do. So the cells given so far are those of a "
            f"longer input, and not of this one. Give HaloSlicer multiple={pace.align}: a stream and a call then both "
            "give the model's result for the input padded at its end."
        )


def _is_shifted(usual: list[np.ndarray], other: list[np.ndarray]) -> bool:
    def differs(one: Any, two: Any) -> bool:
        if one.shape != two.shape or one.dtype.kind not in "fc":
            return one.shape != two.shape or (one != two).mean() > _SHIFTED
        return disagree(one, two) and np.abs(one - two).mean() > _SHIFTED * np.abs(one - one.mean()).mean()

    return any(map(differs, usual, other))
