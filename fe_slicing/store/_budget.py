"""Dividing a job into blocks and sweeps that fit a memory budget, and that run as few pieces twice as they can."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

from fe_slicing.backend import _dtypes as dtypes
from fe_slicing.backend._places import dtype_when_read, is_lazy, shape_of
from fe_slicing.engine._auto import AUTO, auto_size, logger
from fe_slicing.engine._workers import results_held
from fe_slicing.errors import SlicingError
from fe_slicing.geometry._tracks import owned_cells
from fe_slicing.store._blocks import Blocks
from fe_slicing.store._inputs import cell_in
from fe_slicing.store._splits import BOUNDED, Split

Sizes = tuple[int, ...]  # For each split, how many pieces a block owns.
_MOST_BLOCKS = 1_000_000
_NEGLIGIBLE = 1 << 18  # In bytes, like the sizes below. Python's own objects take about this much.
_OPEN_BLOCK = 1 << 14  # The objects of one open block's mergers.
_BAND_BYTES = 1 << 22  # Larger bands are not any faster to write.
_WORTH_A_TRIM = 1 << 22  # Fewer bytes than this are not worth the time that trimming the heap takes.
_ENCODING = 80 << 20  # The most that Zarr holds while it encodes ten of our chunks side by side.
_FINISHED_CELLS = 3 << 20  # The cells in one slab of finished rows, plus the result of `finish` on that slab.
_HELD_BYTES = 2  # Per cell of a piece whose instance ids are held until its neighbours have run.
_PADDING_BYTES = 24  # For each cell of a padded axis: its position, its source, and a temporary.


class Division(NamedTuple):
    """The size of the blocks, and `depth`: the number of leading splits that a single sweep runs along.

    If `depth` is the number of splits, the whole job is one sweep. If it is smaller, each column of blocks is a sweep.
    If it is 0, each block is a sweep. A piece runs once in each sweep that needs it.
    """

    sizes: Sizes
    depth: int


def in_words(size: float) -> str:
    """A size in bytes as text, such as "12MB". It is rounded up, so that passing it as `memory` is enough."""
    unit, name = next(((unit, name) for unit, name in ((1e6, "MB"), (1e3, "kB")) if size >= 10 * unit), (1, "B"))
    return f"{math.ceil(size / unit)}{name}"


def _cells_in(array: Any) -> int:
    return math.prod(map(int, shape_of(array)))


class Budget:
    """Estimates the memory of a sweep. `writing` is the bytes needed for any write to an array of the caller's."""

    def __init__(self, blocks: Blocks, memory: int, writing: int = 0) -> None:
        self._blocks, self._splits, self._memory = blocks, blocks.splits, memory
        self._aim = memory - min(_NEGLIGIBLE, memory / 5)  # Leave room for Python's own objects.
        self._survey, self._whole = cache(_Survey), tuple(int(split.axis.count) for split in self._splits)
        # A column is swept along the first split on which pieces overlap, and along no later one.
        self._column_depth = next((n + 1 for n, split in enumerate(self._splits) if split.overlaps), len(self._splits))
        inputs = [
            (is_lazy(x), _cells_in(x) * dtypes.bits(dtype_when_read(x, cell_in(blocks.job, x, 0))) // 8)
            for x in blocks.cut_leaves
        ]
        self._lazy_bytes = sum(size for is_read, size in inputs if is_read)
        self._output_bytes = sum(target.nbytes for target in blocks.targets.values())
        cells, piece = _cells_in(blocks.cut_leaves[0]), math.prod(blocks.levels[-1].tiling.largest_shape)
        # `density` is the bytes of model output per input cell. `_scores` is the total for the whole input.
        density = blocks.piece_cells * blocks.width / max(1, min(piece, blocks.cells_read))
        self._scores = density * cells
        piece_bytes = piece * (density + sum(size for _, size in inputs) / max(1, cells))
        self._calls_held = 2 if (threads := blocks.function.thread_count) == 1 else results_held(threads)
        per_call: Any = blocks.function.slices_per_call
        if per_call == AUTO:  # The calls get up to half of the budget.
            fitting = int(memory / 2 // max(1, self._calls_held * piece_bytes))
            per_call = blocks.most_per_call = max(1, min(auto_size(piece), fitting))
        self._call_bytes = per_call * piece_bytes
        self._least_slabs = 2 * piece * self._lazy_bytes / max(1, cells)  # The next slab is read ahead.
        self._held = _HELD_BYTES * piece * len(blocks.job.plans[0]) * sum(t.renumbers for t in blocks.targets.values())
        self._count_levels(density, writing)

    def _count_levels(self, density: float, writing: int) -> None:
        """Add up the buffers of a nesting's levels.

        Outer levels that cut chunks, and the first level inside them, buffer rows of a block. Each deeper level buffers
        one outer piece.
        """
        levels = self._blocks.levels
        outer = next((n for n, level in enumerate(levels) if level.tiling.chunks is None), len(levels)) + 1
        needs = [own for level in levels[:outer] for own in level.needs]
        self._copies = max((own.copies for own in needs), default=0) if levels[1:] else self._blocks.copies
        self._sweeps = all(own.sweeps for own in needs)
        pieces = [(own.copies + 1) * density * math.prod(n.tiling.shape) for n in levels[outer:] for own in n.needs[:1]]
        padded = [level.tiling for level in levels if level.tiling.overhangs]
        along_axes = _PADDING_BYTES * len(self._blocks.targets) * sum(a.size(0) for t in padded for a in t.whole_axes)
        along_axes += sum(own.fixed_bytes for level in levels for own in level.needs)
        self._fixed = sum(pieces) + sum(size for size in (along_axes, writing) if size > _NEGLIGIBLE)

    def need(self, division: Division) -> float:
        """The bytes of the open blocks with their unfinished rows, of the calls in flight, and of writing a block."""
        block = opened = rows = needed = count = 1.0  # All but `count` are shares of the whole job.
        is_held = False  # Whether a block stays open while the sweep goes through all the later splits.
        for n, (split, size) in enumerate(zip(self._splits, division.sizes, strict=True)):
            axis, found = split.axis, self._survey(split, size)
            is_held = is_held or not split.is_ordered
            many = 1 if n >= division.depth else found.count if is_held else found.most_open
            depth = found.widest if is_held or not self._sweeps else min(found.widest, axis.size(0))
            block *= found.widest / axis.length
            opened *= min(1, many * found.widest / axis.length)
            rows *= min(1, many * depth / axis.length)
            needed *= many * found.most_needed / axis.count
            count, is_held = count * many, is_held or found.most_needed > 1
        scores, finishing = rows * self._scores * self._copies, 0.0
        if self._blocks.caller == BOUNDED:
            # A single block is the returned result, which does not count against the budget.
            output = opened * self._output_bytes * (division.sizes != self._whole)
            finishing = min(1.5 * scores / count, _FINISHED_CELLS * self._blocks.width)
        else:
            output = opened * self._output_bytes + min(block * self._output_bytes, _ENCODING)
        calls = (self._calls_held - 1) * self._call_bytes + max(self._call_bytes, finishing)
        objects = max(0, count - 8) * _OPEN_BLOCK
        return output + scores + calls + self._least_slabs + needed * self._held + objects + self._fixed

    def _repeated(self, division: Division) -> float:
        """How many times a piece runs on average, over all sweeps."""
        pairs = list(zip(self._splits, division.sizes, strict=True))[division.depth :]
        return math.prod(self._survey(split, size).all_needed / split.axis.count for split, size in pairs)

    def _reread(self, sizes: Sizes) -> float:
        pairs = zip(self._splits, sizes, strict=True)
        return round(math.prod(self._survey(split, size).all_read / split.axis.length for split, size in pairs), 6)

    def _count(self, sizes: Sizes) -> int:
        return math.prod(-(-whole // size) for whole, size in zip(self._whole, sizes, strict=True))

    def _share(self, sizes: Sizes) -> float:
        return math.prod(size / whole for whole, size in zip(self._whole, sizes, strict=True))

    def choose(self, largest_share: float = 1, units: Sequence[int] | None = None) -> Division:
        """One sweep if that fits, and otherwise the columns or single blocks that repeat the fewest pieces.

        Args:
            largest_share: The largest fraction of the job that one block should be.
            units: For a cluster, whose workers run single blocks: along each split, a block's size is a multiple of
                this.
        """
        depths = dict.fromkeys([len(self._splits), self._column_depth, 0] if units is None else [0])
        found = []
        for depth in depths:
            found.append(self._narrowed(depth, largest_share, units or [1] * len(self._splits)))
            if self.need(found[-1]) <= self._aim and self._repeated(found[-1]) == 1:
                return found[-1]
        if fitting := [division for division in found if self.need(division) <= self._aim]:
            return min(fitting, key=self._repeated)
        if (need := self.need(least := min(found, key=self.need))) <= self._memory:
            return least
        cause = f"the smallest block needs {in_words(need)}"
        if 2 * self._count(least.sizes) > _MOST_BLOCKS:
            cause = f"the job would have more than {_MOST_BLOCKS:,} blocks, which is the limit"
        raise SlicingError(
            f"memory={in_words(self._memory)!r} is too small: {cause}. Give at least memory={in_words(need)!r}, or use "
            f"smaller pieces.{self.other_remedies}"
        )

    def _narrowed(self, depth: int, largest_share: float, units: Sequence[int]) -> Division:
        """Halve the columns until one column's sweep fits, each time along the split that repeats the fewest pieces."""
        column = self._whole
        while self.need(best := self._bands(column, depth, largest_share)) > self._aim or (
            not depth and self._share(column) > largest_share
        ):
            halves = ((n, -(-column[n] // (2 * units[n])) * units[n]) for n in range(depth, len(column)))
            options = [(*column[:n], half, *column[n + 1 :]) for n, half in halves if half < column[n]]
            if not (options := [option for option in options if self._count(option) <= _MOST_BLOCKS]):
                return best
            column = min(options, key=lambda sizes: (self._repeated(Division(sizes, depth)), self._reread(sizes)))
        # Halving may leave half of the budget unused. Wider columns have fewer borders, where pieces run twice.
        for n in range(depth, len(column)) if self._repeated(best) > 1 and (depth or largest_share == 1) else ():
            sizes = range(column[n], min(2 * column[n], self._whole[n] + 1), units[n])
            wider = [(*column[:n], size, *column[n + 1 :]) for size in sizes]
            fitting = bisect_right(wider, self._aim, 1, key=lambda own: self.need(self._bands(own, depth, 1)))
            column = wider[fitting - 1]
        return self._bands(column, depth, largest_share)

    def _bands(self, column: Sizes, depth: int, largest_share: float) -> Division:
        """Cut a column into blocks (bands): the thickest that are within `largest_share` and leave room for slabs.

        If there are none, choose bands that need at most 20% more memory than the minimum.
        """
        room, tried = min(3 * self._lazy_bytes, 0.75 * self._aim), []
        for division in (Division(sizes, depth) for sizes in self._thinner(column, depth)):
            if self.need(division) <= self._aim - room and self._is_thin(division.sizes, largest_share):
                return division
            tried.append(division)
        least = min(map(self.need, tried))
        good = [division for division in tried if self.need(division) <= max(least, min(self._aim, 1.2 * least))]
        return next((division for division in good if self._is_thin(division.sizes, largest_share)), good[-1])

    def _is_thin(self, sizes: Sizes, largest_share: float) -> bool:
        """Whether a band is within `largest_share`, and also within `_BAND_BYTES` or just one piece thick.

        With a share of 1, every band passes.
        """
        leading = sizes[: self._column_depth if any(split.overlaps for split in self._splits) else 1]
        is_small = self._share(sizes) * self._output_bytes <= _BAND_BYTES or max(leading, default=1) == 1
        return largest_share == 1 or (is_small and self._share(sizes) <= largest_share)

    def _thinner(self, sizes: Sizes, depth: int) -> Iterator[Sizes]:
        """Yield `sizes`, and then ever smaller sizes, by halving each of the first `depth` splits in turn down to 1."""
        yield sizes
        for n in range(depth):
            while sizes[n] > 1:
                if self._count(sizes := (*sizes[:n], -(-sizes[n] // 2), *sizes[n + 1 :])) > _MOST_BLOCKS:
                    return
                yield sizes

    def with_sizes(self, sizes: Sizes) -> Division:
        """The longest sweeps that fit, for blocks that an earlier run chose."""
        for depth in (len(sizes), self._column_depth, 0):
            if (need := self.need(division := Division(sizes, depth))) <= self._memory:
                return division
        raise SlicingError(
            f"The job keeps the blocks that it was begun with, which need {in_words(need)}. Resume it with at least "
            f"memory={in_words(need)!r}, or start again with overwrite=True and no resume.{self.other_remedies}"
        )

    @property
    def other_remedies(self) -> str:
        function, (outer, *inner) = self._blocks.function, self._blocks.levels
        given = {"slices_per_call": function.slices_per_call, "workers": function.workers}
        names = [f"{name}={value}" for name, value in given.items() if value not in (1, AUTO)]
        remedy = f" The calls in flight count too, so it also helps to lower {' or '.join(names)}." if names else ""
        if inner and not self._splits:
            remedy += f" The outer {outer.slicer.name} takes the input whole, so it also helps to swap the levels."
        return remedy

    def adopt(self, division: Division) -> None:
        """Give the rest of the budget to slabs, of which up to three exist at once, and log the choice."""
        need = self.need(division)
        if division.sizes[division.depth :] != self._whole[division.depth :]:
            self._blocks.check_any_order("this budget needs several columns of blocks", "Give it more memory.")
        self._blocks.slab_bytes = int(max(0, self._aim - need) / 3 + self._least_slabs / 2)
        # Leave room for the next call's results. Check the heap each time that calls have used 1/8 of the budget.
        trimmer, kept = self._blocks.trimmer, self._output_bytes * (self._blocks.caller == BOUNDED)
        trimmer.room = self._memory + kept - self._call_bytes
        trimmer.period = math.ceil(max(self._memory / 8, _WORTH_A_TRIM) / max(1, self._call_bytes))
        extra, pieces = 100 * (self._repeated(division) - 1), len(self._blocks.job.plans[0])
        logger.info("Sweeps of up to %s. Their borders add %.0f%% to %d pieces.", in_words(need), extra, pieces)


class _Survey:
    """The blocks of one size along one split.

    Attributes:
        count: How many there are.
        most_open: The most that are open at once, as a sweep goes along the split.
        most_needed, all_needed: The most pieces that one block needs, and the sum over all blocks.
        widest: The length in cells of the longest block.
        all_read: The length of input that each block reads, summed over all blocks.
    """

    def __init__(self, split: Split, size: int) -> None:
        axis, owned = split.axis, list(split.blocks(size))
        needed = list(map(split.needed, owned))
        firsts = [part.start for part in needed]
        self.count, self.most_needed, self.all_needed = len(owned), max(map(len, needed)), sum(map(len, needed))
        self.most_open = max(bisect_left(firsts, part.stop) - number for number, part in enumerate(needed))
        self.widest = max(len(range(*owned_cells(part, axis.count, axis.step, axis.length))) for part in owned)
        self.all_read = sum(axis.start(part[-1]) + axis.size(part[-1]) - axis.start(part[0]) for part in needed)
