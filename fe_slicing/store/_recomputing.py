"""Computing a few finished parts of a result again, to see whether the model still gives the same values.

A part is the smallest possible block.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from fe_slicing.backend import _dtypes as dtypes
from fe_slicing.backend._agreement import differing, unequal
from fe_slicing.backend._random import keeping_random_state
from fe_slicing.geometry._nested import cells_in
from fe_slicing.geometry._plan import Plan
from fe_slicing.store._blocks import Blocks
from fe_slicing.store._budget import Sizes
from fe_slicing.store._journal import Journal
from fe_slicing.store._targets import Name, Owned

Cell = tuple[Plan, dict[int, int]]  # A cell of an input: the plan that cuts it, and its position on each cut axis.
Recomputed = dict[Owned, Mapping[Name, np.ndarray]]  # For each part that was computed again, all its outputs.
_MOST_BYTES_SEARCHED = 1 << 31
_PARTS_FOR_EACH_EXTRA, _MOST_EXTRA = 200, 8
# Rounding on another device moves a few cells across a threshold or an argmax.
_FLIPPED_SHARE, _FLIPPED_CELLS = 0.05, 3
_MOST_DRAWS = 8
_TYPICAL_SAMPLE = 1000


class EarlierOutput:
    """What an earlier run wrote of one output. A job's outputs share `recomputed`, so that each part runs once."""

    def __init__(self, blocks: Blocks, name: Name, journal: Journal, sizes: Sizes, recomputed: Recomputed) -> None:
        self._blocks, self._name, self._journal, self._target = blocks, name, journal, blocks.targets[name]
        everything = blocks.divided(sizes)
        self._done = {n: everything[n] for n in journal.usable() if self._cells(everything[n])}
        self._numbers = {owned: number for number, owned in self._done.items()}
        self._array = journal.opened()
        self._recomputed = recomputed

    def changed_part(self, extremes: Sequence[Cell]) -> Owned | None:
        """A part that comes out differently now, by more than rounding or the model's own randomness explains."""
        if not (parts := self._parts_to_check(extremes)):
            return None
        with keeping_random_state():
            then, now = list(map(self._stored, parts)), list(map(self._computed, parts))
            # Judge rounding over all parts together, since a blank part has no magnitude to base a tolerance on.
            before, after = (np.concatenate([values.ravel() for values in side]) for side in (then, now))
            # Leave out filled cells, or a fill such as -9999 would inflate the tolerance.
            differs = (before != self._target.fill) | (after != self._target.fill)
            differs[differs.copy()] = differing(before[differs], after[differs])
            flips = _FLIPPED_SHARE * max(map(_foreground, [*then, *now]))
            stops = np.cumsum([values.size for values in then])
            for part, old, new, own in zip(parts, then, now, np.split(differs, stops[:-1]), strict=True):
                is_rounding = own.sum() <= max(min(flips, own.size / 4), min(_FLIPPED_CELLS, own.size // 32))
                if not is_rounding and not self._is_randomness(part, old, new):
                    return part
        return None

    def _computed(self, part: Owned, is_afresh: bool = False) -> np.ndarray:
        if is_afresh or part not in self._recomputed:
            self._recomputed[part] = self._blocks.compute(part, is_afresh=is_afresh).values
        return self._comparable(self._recomputed[part][self._name])

    def _is_randomness(self, part: Owned, stored: np.ndarray, first: np.ndarray) -> bool:
        """Whether the stored values are about as close to a new result as the new results are to each other."""
        nearest, spread = _distance(stored, first), 0.0
        for _ in range(_MOST_DRAWS - 1):
            draw = self._computed(part, is_afresh=True)
            nearest, spread = min(nearest, _distance(stored, draw)), max(spread, _distance(first, draw))
            if nearest <= 3 * spread and math.isfinite(nearest):
                return True
        return math.isinf(spread)

    def _cells(self, owned: Owned) -> int:
        return math.prod(max(0, length) for length in self._target.shape_in(owned))

    def _comparable(self, values: np.ndarray) -> np.ndarray:
        """The values to compare. Instance ids depend on other blocks, so only their foreground mask is compared."""
        return values != 0 if self._target.renumbers else values.astype(self._target.dtype, copy=False)

    def _stored(self, part: Owned) -> np.ndarray:
        number = self._block_of(part)
        if number is None or number not in self._journal.drafts.done:
            return self._comparable(np.asarray(self._array[self._target.region(part)]))
        return self._comparable(self._journal.drafts.load(number).cells()[self._inside(part, self._done[number])])

    def _block_of(self, part: Owned) -> int | None:
        if part in self._numbers:
            return self._numbers[part]
        holds = (all(own.start in span for own, span in zip(part, owned, strict=True)) for owned in self._done.values())
        return next((number for number, does in zip(self._done, holds, strict=True) if does), None)

    def _inside(self, part: Owned, block: Owned) -> tuple[slice, ...]:
        pairs = zip(self._target.region(part), self._target.region(block), strict=True)
        return tuple(slice(own.start - outer.start, own.stop - outer.start) for own, outer in pairs)

    def _parts_to_check(self, extremes: Sequence[Cell]) -> list[Owned]:
        """The parts that are most likely to reveal a changed model.

        These are where the result varies most, and where the inputs have their `extremes`. The extremes matter if the
        result is all blank: a lower threshold would show there first. A large job gets more parts, evenly spread.
        """
        if not self._done:
            return []
        first = self._blocks.around(self._blocks.first[0].indices[0])  # It holds the first piece that ran.
        parts = [first] if self._block_of(first) is not None else []
        parts += [self._busiest(), *map(self._nearest, extremes)]
        count = sum(math.prod(map(len, owned)) for owned in self._done.values())
        blocks, extra = list(self._done.values()), min(_MOST_EXTRA, count // _PARTS_FOR_EACH_EXTRA)
        for owned in (blocks[(2 * n + 1) * len(blocks) // (2 * extra)] for n in range(extra)):
            parts.append(self._blocks.smallest_around(span[len(span) // 2] for span in owned))
        return [part for part in dict.fromkeys(parts) if self._cells(part)]

    def _busiest(self) -> Owned:
        blocks = list(self._done.values())
        size = sum(map(self._cells, blocks)) * dtypes.bits(self._target.dtype) // 8
        block = max(blocks[:: 1 + size // _MOST_BYTES_SEARCHED], key=lambda owned: _variation(self._stored(owned)))
        level = _typical(values := self._stored(block))

        def score(half: Owned) -> tuple[float, float]:
            own = values[self._inside(half, block)]
            return _variation(own), _variation(own, level)

        return self._narrowed(block, score)

    def _nearest(self, cell: Cell) -> Owned:
        plan, places = cell

        def nearness(owned: Owned) -> int:
            box = cells_in(plan, self._blocks.region(owned))
            return -sum(max(0, box[axis].start - at, at + 1 - box[axis].stop) for axis, at in places.items())

        return self._narrowed(max(self._done.values(), key=nearness), nearness)

    def _narrowed(self, block: Owned, score: Callable[[Owned], Any]) -> Owned:
        """Halve a block down to one part, and keep the half with the higher score each time."""
        while any(len(span) > 1 for span in block):
            at = max(range(len(block)), key=lambda at: len(block[at]))
            middle = len(block[at]) // 2
            halves = [(*block[:at], span, *block[at + 1 :]) for span in (block[at][:middle], block[at][middle:])]
            block = max(filter(self._cells, halves), key=score)
        return self._blocks.smallest_around(span.start for span in block)


def _typical(values: np.ndarray) -> Any:
    """The median of a sample, which for labels is nearly always the commonest."""
    sample = values.flat[np.linspace(0, values.size - 1, min(values.size, _TYPICAL_SAMPLE)).astype(int)]
    sample = np.sort(sample[np.isfinite(sample)])
    return sample[len(sample) // 2] if len(sample) else values.dtype.type(0)


def _variation(values: np.ndarray, level: Any = None) -> float:
    """How far the values are from `level`, by default from their own typical value, summed over the cells."""
    level = _typical(values) if level is None else level
    if values.dtype.kind in "biu":
        return float(np.count_nonzero(values != level))
    with np.errstate(all="ignore"):
        distances = np.abs(values - level)
        return float(distances.sum(dtype="float64", where=np.isfinite(distances)))


def _foreground(values: np.ndarray) -> int:
    """How many cells differ from the typical value by more than rounding."""
    return int(differing(values, np.full_like(values, _typical(values))).sum())


def _distance(a: np.ndarray, b: np.ndarray) -> float:
    differs = unequal(a, b)
    if a.dtype.kind in "biu":
        return float(differs.sum())
    with np.errstate(all="ignore"):
        total = float(np.abs(a[differs] - b[differs]).sum(dtype="float64"))
    return math.inf if math.isnan(total) else total
