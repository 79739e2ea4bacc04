"""Refusing to run pieces out of order, or twice, for a model that carries state from one call to the next."""

import contextlib
import math
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fe_slicing.backend import _dtypes as dtypes
from fe_slicing.backend._agreement import disagree, snapshot
from fe_slicing.backend._gradients import differentiable
from fe_slicing.backend._places import dtype_of, is_array, shape_of
from fe_slicing.backend._random import keeping_random_state
from fe_slicing.backend._reachable import reachable
from fe_slicing.backend._registry import find
from fe_slicing.engine._group import Group
from fe_slicing.engine._job import Job
from fe_slicing.engine._outputs import Outputs
from fe_slicing.engine._pieces import Pieces
from fe_slicing.errors import SlicingError

_ROUNDING = 1e-5  # Of the largest value.
_MOST_CELLS = 1 << 16  # Larger arrays are weights or data, and are not worth summing.


def _holds_floats(x: Any) -> bool:
    """Integers are left out: counters and the seeds of random models change too."""
    return isinstance(x, float) or (find(x) is not None and dtypes.kind(dtype_of(x)) in "fc")


def _summed(x: Any) -> int:
    try:
        return zlib.crc32(snapshot(x).tobytes()) if math.prod(shape_of(x)) <= _MOST_CELLS else 0
    except (RuntimeError, TypeError, ValueError):  # A weight may have no value yet, or none that NumPy can hold.
        return 0


class ModelState:
    """The floats that a model holds in its attributes, closure and globals, as they are now."""

    def __init__(self, fn: Any) -> None:
        self._fn, self._floats = fn, reachable(fn, _holds_floats)  # They are kept alive, so that no id is reused.
        self._sums = [(id(x), _summed(x)) for x in self._floats]

    @property
    def has_changed(self) -> bool:
        return ModelState(self._fn)._sums != self._sums


def _arrays_of(outputs: Outputs) -> list[np.ndarray]:
    return [snapshot(leaf) for leaf in outputs.leaves if is_array(leaf)]


def _differs(one: np.ndarray, other: np.ndarray) -> bool:
    """The same call is made twice, so only the order of a GPU's sums can explain a difference."""
    if disagree(one, other) or one.dtype.kind != "f" or one.itemsize < 4:
        return disagree(one, other)
    is_finite = np.isfinite(one) & np.isfinite(other)
    return not np.allclose(one[is_finite], other[is_finite], 0, _ROUNDING * np.abs(one[is_finite]).max(initial=0))


def is_repeatable(call: Callable[[Group], Outputs], group: Group) -> bool:
    """Whether two calls in a row give the same, wherever the model may hold its state."""
    results = []
    for _ in range(2):
        with keeping_random_state():
            results.append(_arrays_of(call(group)))
    return not any(map(_differs, *results))


def refuse_state(
    fn: Any,
    job: Job,
    pieces_of: Callable[[Sequence[int]], Pieces],
    call: Callable[[Group], Outputs],
    cause: str,
    remedy: str,
) -> None:
    """Refuse a model whose floats change in a call, and that then gives another result for the same piece."""
    indices = job.unmasked(range(len(job.plans[0])))

    def run(share: float) -> list[Any]:
        """The arrays that the piece this far through the job gives."""
        with differentiable(False), contextlib.closing(pieces_of(indices[int(share * len(indices)) :])) as pieces:
            return _arrays_of(call(group)) if (group := pieces.peek(1)) else []

    with keeping_random_state():
        run(0)  # So the first piece is seen once after itself, and once after another.
    with keeping_random_state():
        before, state = run(0), ModelState(fn)
        run(0.5)
    with keeping_random_state():
        if state.has_changed and any(map(_differs, before, run(0))):
            raise SlicingError(
                f"The model keeps state from one call to the next, so it must get each piece once and in order, but "
                f"{cause}. {remedy} Reset the model's state first: this check has called it."
            )
