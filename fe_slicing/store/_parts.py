"""Choosing the finished parts of a result that a resume computes again. A part is the smallest possible block."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from fe_slicing.backend import _dtypes as dtypes
from fe_slicing.config._arguments import Key
from fe_slicing.store._blocks import Blocks, Owned
from fe_slicing.store._journal import Journal
from fe_slicing.store._repeating import typical, variation

_MOST_BYTES_SEARCHED = 1 << 31
_PARTS_FOR_EACH_EXTRA, _MOST_EXTRA = 200, 8


class Written:
    """What an earlier run wrote of one output.

    Args:
        everything: All the blocks of the job, in order.
    """

    def __init__(self, blocks: Blocks, key: Key, journal: Journal, everything: Sequence[Owned]) -> None:
        self._blocks, self._key, self._journal, self._target = blocks, key, journal, blocks.targets[key]
        self._done = {n: everything[n] for n in journal.usable() if self._cells(everything[n])}
        self._numbers = {owned: number for number, owned in self._done.items()}
        self._array = journal.format.open(journal.path if journal.is_finished else journal.data)

    def _cells(self, owned: Owned) -> int:
        return math.prod(max(0, length) for length in self._target.shape_in(owned))

    def comparable(self, values: np.ndarray) -> np.ndarray:
        """Instance ids depend on the other blocks, but where they are 0 does not."""
        return values != 0 if self._key in self._blocks.renumbered else values.astype(self._target.dtype, copy=False)

    def stored(self, part: Owned) -> np.ndarray:
        number = self._block_of(part)
        if number is None or number not in self._journal.drafts.done:
            return self.comparable(np.asarray(self._array[self._target.region(part)]))
        return self.comparable(self._journal.drafts.load(number).cells()[self._inside(part, self._done[number])])

    def _block_of(self, part: Owned) -> int | None:
        if part in self._numbers:
            return self._numbers[part]
        holds = (all(own.start in span for own, span in zip(part, owned, strict=True)) for owned in self._done.values())
        return next((number for number, does in zip(self._done, holds, strict=True) if does), None)

    def _inside(self, part: Owned, block: Owned) -> tuple[slice, ...]:
        pairs = zip(self._target.region(part), self._target.region(block), strict=True)
        return tuple(slice(own.start - outer.start, own.stop - outer.start) for own, outer in pairs)

    def telling_parts(self, probed: Owned, extremes: Mapping[str, Sequence[tuple[int, ...]]]) -> list[Owned]:
        """The parts in which another model is likeliest to show.

        These are where the result varies most, and where the inputs have their `extremes`: a result that is blank
        throughout would not stay blank there under a lower threshold. A larger job gets more, evenly spread.
        """
        if not self._done:
            return []
        parts = [probed] if self._block_of(probed) is not None else []
        parts += [self._busiest(), *self._at(extremes)]
        count = sum(math.prod(map(len, owned)) for owned in self._done.values())
        blocks, extra = list(self._done.values()), min(_MOST_EXTRA, count // _PARTS_FOR_EACH_EXTRA)
        for owned in (blocks[(2 * n + 1) * len(blocks) // (2 * extra)] for n in range(extra)):
            parts.append(self._blocks.smallest_around(span[len(span) // 2] for span in owned))
        return [part for part in dict.fromkeys(parts) if self._cells(part)]

    def _busiest(self) -> Owned:
        blocks = list(self._done.values())
        size = sum(map(self._cells, blocks)) * dtypes.bits(self._target.dtype) // 8
        block = max(blocks[:: 1 + size // _MOST_BYTES_SEARCHED], key=lambda owned: variation(self.stored(owned)))
        level = typical(values := self.stored(block))

        def score(half: Owned) -> tuple[float, float]:
            own = values[self._inside(half, block)]
            return variation(own), variation(own, level)

        return self._narrowed(block, score)

    def _at(self, extremes: Mapping[str, Sequence[tuple[int, ...]]]) -> Iterator[Owned]:
        boxes_read = functools.cache(self._blocks.boxes_read)

        def depth(name: str, cell: tuple[int, ...], owned: Owned) -> int:
            """How far the cell lies inside what a block reads, or -1 if it lies outside."""
            boxes = np.array(boxes_read(owned)[name], int).reshape(-1, len(cell), 2)
            margins = np.minimum(cell - boxes[..., 0], boxes[..., 1] - 1 - cell)
            return int(margins.sum(1)[(margins >= 0).all(1)].max(initial=-1))

        for name, cells in extremes.items():
            for cell in cells:
                score = functools.partial(depth, name, cell)
                yield self._narrowed(max(self._done.values(), key=score), score)

    def _narrowed(self, block: Owned, score: Callable[[Owned], Any]) -> Owned:
        """Halve a block down to one part, and keep the half with the higher score each time."""
        while any(len(span) > 1 for span in block):
            at = max(range(len(block)), key=lambda at: len(block[at]))
            middle = len(block[at]) // 2
            halves = [(*block[:at], span, *block[at + 1 :]) for span in (block[at][:middle], block[at][middle:])]
            block = max(filter(self._cells, halves), key=score)
        return self._blocks.smallest_around(span.start for span in block)
