"""Refusing a stream whose earlier cells turn out to depend on its length.

A strided layer with "same" padding, as in Keras and JAX, pads its start by an amount that depends on the input's length
modulo its stride. A stream runs as if that remainder were 0, and only its end shows whether it was.
"""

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
from fe_slicing.streams._feed import Feed, joined

_ROUNDING = 1e-5  # Of the largest value.
_GROSS = 0.1  # A change that only a shift explains: this share of the values' spread, or of the labels.


def check_remainder(function: Function, feed: Feed, pace: Pace, cells: Cells) -> None:
    """Call it when the stream has ended. It runs the model on noise, at a few lengths of about one piece."""
    remainder = (feed.seen - pace.unit) % pace.align
    if not remainder or (topic := ("remainder", remainder)) in settled(function):
        return
    noise = feed.noise(pace.unit + 2 * remainder)

    def first_cells(start: int, stop: int) -> list[np.ndarray]:
        """The first tile of each output, for `pace.unit` cells of the noise and some of its further cells."""
        parts = zip(feed.cut(noise, 0, pace.unit), feed.cut(noise, pace.unit + start, pace.unit + stop), strict=True)
        job = function.resolve(feed.as_arguments(list(map(joined, feed.axes, parts))), bound_for=None, skips=False)
        with keeping_random_state(), differentiable(False):
            found = by_name(sweep_into_memory(job, function.model_for(job)))
        pairs = ((cells.arrays.get(path_of(name)), values) for name, values in found.items())
        return [snapshot(array.rows(values, 0, array.step)) for array, values in pairs if array is not None]

    usual, longer = first_cells(0, 0), first_cells(0, remainder)
    if any(map(disagree, usual, longer)):
        trials = usual, longer, first_cells(remainder, 2 * remainder), first_cells(0, 1)
        if any(map(_goes_by_length, *trials)):
            raise SlicingError(
                f"The stream has ended after {feed.seen:,} cells, and the model places its outputs by the input's "
                f"length modulo {pace.align}, as strided layers with 'same' padding do. So the cells given so far are "
                f"those of a longer input, and not of this one. Give HaloSlicer multiple={pace.align}: a stream and a "
                "call then both give the model's result for the input padded at its end."
            )
    settled(function).add(topic)


def _goes_by_length(usual: np.ndarray, longer: np.ndarray, other: np.ndarray, barely_longer: np.ndarray) -> bool:
    """Whether it is the number of the further cells that matters. `longer` and `other` differ only in their values."""
    if usual.dtype.kind not in "fc":
        return _is_gross(usual, longer) and np.array_equal(longer, other)
    if np.allclose(longer, other, 0, _ROUNDING * np.abs(longer).max(initial=0)):
        return disagree(usual, longer)
    # The model sees beyond its halo, or is random, so it changes a little in any case.
    return _is_gross(usual, longer) and _is_gross(usual, barely_longer) and not _is_gross(longer, other)


def _is_gross(one: np.ndarray, other: np.ndarray) -> bool:
    if one.dtype.kind not in "fc":
        return bool((one != other).mean() > _GROSS)
    return bool(np.abs(one - other).mean() > _GROSS * np.abs(one - one.mean()).mean())
