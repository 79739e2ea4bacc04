"""Computing a few finished parts of a result again, to see whether the model still gives the same."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from fe_slicing.backend._agreement import differing, unequal
from fe_slicing.backend._random import keeping_random_state

Part = TypeVar("Part")
# Rounding on another device moves a few cells across a threshold or an argmax.
_FLIPPED_SHARE, _FLIPPED_CELLS = 0.05, 3
_MOST_DRAWS = 8
_TYPICAL_SAMPLE = 1000


def typical(values: np.ndarray) -> Any:
    """The median of a sample, which for labels is nearly always the commonest."""
    sample = values.flat[np.linspace(0, values.size - 1, min(values.size, _TYPICAL_SAMPLE)).astype(int)]
    sample = np.sort(sample[np.isfinite(sample)])
    return sample[len(sample) // 2] if len(sample) else values.dtype.type(0)


def variation(values: np.ndarray, level: Any = None) -> float:
    """How far the values are from `level`, by default from their own typical value, summed over the cells."""
    level = typical(values) if level is None else level
    if values.dtype.kind in "biu":
        return float(np.count_nonzero(values != level))
    with np.errstate(all="ignore"):
        distances = np.abs(values - level)
        return float(distances.sum(dtype="float64", where=np.isfinite(distances)))


def first_changed(
    parts: Sequence[Part], stored: Callable[[Part], np.ndarray], compute: Callable[[Part], np.ndarray]
) -> Part | None:
    """The first part that comes out differently now, by more than rounding or the model's own randomness explains."""
    with keeping_random_state():
        then, now = list(map(stored, parts)), list(map(compute, parts))
        # A blank part has no scale of its own, so rounding is judged over all the parts together.
        differs = differing(*(np.concatenate([values.ravel() for values in side]) for side in (then, now)))
        flips = _FLIPPED_SHARE * max(map(_foreground, [*then, *now]))
        stops = np.cumsum([values.size for values in then])
        for part, old, new, own in zip(parts, then, now, np.split(differs, stops[:-1]), strict=True):
            is_rounding = own.sum() <= max(min(flips, own.size / 4), min(_FLIPPED_CELLS, own.size // 32))
            draws = itertools.chain([new], map(compute, itertools.repeat(part, _MOST_DRAWS - 1)))
            if not is_rounding and not _could_be_drawn(old, draws):
                return part
    return None


def _foreground(values: np.ndarray) -> int:
    """How many cells differ from the typical value by more than rounding."""
    return int(differing(values, np.full_like(values, typical(values))).sum())


def _could_be_drawn(stored: np.ndarray, draws: Iterator[np.ndarray]) -> bool:
    """Whether the stored values are about as close to a new result as the new results are to each other."""
    first = next(draws)
    nearest, spread = _distance(stored, first), 0.0
    for draw in draws:
        nearest, spread = min(nearest, _distance(stored, draw)), max(spread, _distance(first, draw))
        if nearest <= 3 * spread and math.isfinite(nearest):
            return True
    return math.isinf(spread)


def _distance(a: np.ndarray, b: np.ndarray) -> float:
    differs = unequal(a, b)
    if a.dtype.kind in "biu":
        return float(differs.sum())
    with np.errstate(all="ignore"):
        total = float(np.abs(a[differs] - b[differs]).sum(dtype="float64"))
    return math.inf if math.isnan(total) else total
