"""Choosing blocks that fit a memory budget and repeat as little work as they can."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from functools import cache
from typing import Any

from fe_slicing._files import back_in
from fe_slicing.backend import _dtypes as dtypes
from fe_slicing.backend._places import dtype_when_read, is_lazy, shape_of
from fe_slicing.engine._auto import AUTO, auto_size, logger
from fe_slicing.engine._workers import results_held
from fe_slicing.errors import SlicingError
from fe_slicing.geometry._tracks import owned_cells
from fe_slicing.kernels._heap import Trimmer
from fe_slicing.store._blocks import Blocks
from fe_slicing.store._splits import Split

Sizes = tuple[int, ...]  # For each split, how many pieces a block owns.
_MOST_BLOCKS = 1_000_000
_NEGLIGIBLE = 1 << 18  # Python's own objects take as much.
_WORTH_A_TRIM = 1 << 20  # Smaller results leave little of the heap behind.
_FINISHED_CELLS = 3 << 20  # A region of the canvas as it is finished, and what `finish` makes of it.
_HELD_BYTES = 2  # For each cell of a piece whose ids wait for its neighbours.
_PADDING_BYTES = 24  # For each cell of a padded axis: its position, its source, and a temporary.


def in_words(size: float) -> str:
    """Rounded up, so that it can be given back as `memory`."""
    unit, name = next(((unit, name) for unit, name in ((1e6, "MB"), (1e3, "kB")) if size >= 10 * unit), (1, "B"))
    return f"{math.ceil(size / unit)}{name}"


def _aim(memory: int) -> float:
    """Where the blocks can be smaller, they leave room for Python's own objects, which a small budget notices."""
    return memory - min(_NEGLIGIBLE, memory / 5)


def _cells_in(array: Any) -> int:
    return math.prod(map(int, shape_of(array)))


class Budget:
    """Estimates a block's memory, and chooses its size. `writing` is the bytes that any write to the outputs takes."""

    def __init__(self, blocks: Blocks, writing: int, memory: int) -> None:
        self._blocks, self._splits = blocks, blocks.splits
        self._survey, self._whole = cache(_Survey), tuple(int(split.axis.count) for split in self._splits)
        self._cells = _cells_in(blocks.cut_leaves[0])
        self._piece = math.prod(blocks.levels[-1].tiling.largest_shape)
        with back_in(blocks.directory):
            inputs = [
                (is_lazy(x), _cells_in(x) * dtypes.bits(dtype_when_read(x, blocks.cell_in(x, 0))) // 8)
                for x in blocks.cut_leaves
            ]
        self._input_bytes = sum(size for _, size in inputs)
        self._slab_bytes = sum(size for is_read, size in inputs if is_read or blocks.is_stored)
        self._output_bytes = sum(math.prod(t.shape) * dtypes.bits(t.dtype) // 8 for t in blocks.targets.values())
        self._piece_bytes = math.prod(blocks.piece_cells) + self._piece * self._input_bytes / self._cells
        self._calls_held = 2 if blocks.function.workers == 1 else results_held(blocks.function.workers)
        self._per_call: Any = blocks.function.slices_per_call
        if self._per_call == AUTO:  # The calls get up to half of the budget.
            fitting = int(memory / 2 // max(1, self._calls_held * self._piece_bytes))
            self._per_call = blocks.most_per_call = max(1, min(auto_size(self._piece), fitting))
        needs = [own for level in blocks.levels for own in level.needs]
        self._copies, self._sweeps = max(own.copies for own in needs), all(own.sweeps for own in needs)
        if not blocks.is_stored and len(blocks.levels) == 1:
            self._copies = blocks.probed_copies  # 0 where windows are blended straight into the result.
        self._held = _HELD_BYTES * self._piece * len(blocks.renumbered)
        padded = [level.tiling for level in blocks.levels if level.tiling.overhangs]
        along_axes = _PADDING_BYTES * len(blocks.targets) * sum(axis.size(0) for t in padded for axis in t.whole_axes)
        along_axes += sum(own.fixed_bytes(blocks.piece_cells[1]) for own in needs)
        self._fixed = sum(size for size in (along_axes, writing) if size > _NEGLIGIBLE)

    def need(self, sizes: Sizes) -> float:
        """The bytes of the largest block: its input slab, its output, the unfinished rows, and one call's pieces."""
        read = kept = rows = needed = 1.0
        is_swept = not self._sweeps
        for split, size in zip(self._splits, sizes, strict=True):
            axis, found = split.axis, self._survey(split, size)
            owned = min(1.0, found.most_owned * axis.step / axis.length)
            read *= found.longest / axis.length
            kept *= owned
            needed *= found.most_needed / axis.count
            rows *= (found.widest if is_swept else min(found.widest, axis.size(0))) / axis.length
            is_swept = is_swept or found.most_needed > 1
        cells, width = self._blocks.piece_cells
        scores = cells * width * self._cells / self._piece
        call_bytes, finishing = self._per_call * self._piece_bytes, 0.0
        if self._blocks.is_stored:
            kept *= 2  # Encoding holds about as much again as the block itself.
        else:
            kept *= sizes != self._whole  # A lone block is the result.
            finishing = min(1.5 * rows * scores * self._copies, _FINISHED_CELLS * width)
        return (
            2 * read * self._slab_bytes  # The next slab is read ahead.
            + kept * self._output_bytes
            + rows * scores * self._copies
            + (self._calls_held - 1) * call_bytes
            + max(call_bytes, finishing)
            + needed * self._blocks.count * self._held
            + self._fixed
        )

    def slab_bytes(self, sizes: Sizes, memory: int) -> int:
        """What the blocks leave over goes to larger slabs. Those are put together from parts, which makes a third."""
        read = math.prod(
            self._survey(s, size).longest / s.axis.length for s, size in zip(self._splits, sizes, strict=True)
        )
        return int((memory - self.need(sizes) + 2 * read * self._slab_bytes) / 3)

    def repeated(self, sizes: Sizes) -> float:
        """The pieces that the blocks run in all, for each piece of the plan."""
        return math.prod(
            self._survey(s, size).all_needed / s.axis.count for s, size in zip(self._splits, sizes, strict=True)
        )

    def _count(self, sizes: Sizes) -> int:
        return math.prod(-(-whole // size) for whole, size in zip(self._whole, sizes, strict=True))

    def _share(self, sizes: Sizes) -> float:
        found = [self._survey(split, size) for split, size in zip(self._splits, sizes, strict=True)]
        return math.prod(one.most_needed / one.all_needed for one in found)

    def _reread(self, sizes: Sizes) -> float:
        return math.prod(
            self._survey(s, size).all_read / s.axis.length for s, size in zip(self._splits, sizes, strict=True)
        )

    def choose(self, memory: int, largest_share: float, units: Sequence[int]) -> Sizes:
        """Halve the block, along the axis where that costs least, until it is small enough.

        Args:
            memory: The budget in bytes.
            largest_share: How much of the whole job one block may be.
            units: For each split, what its size must be a multiple of.
        """
        sizes = self._whole
        while self.need(sizes) > _aim(memory) or self._share(sizes) > largest_share:
            halves = (
                (n, -(-size // (2 * unit)) * unit) for n, (size, unit) in enumerate(zip(sizes, units, strict=True))
            )
            halved = [(*sizes[:n], half, *sizes[n + 1 :]) for n, half in halves if half < sizes[n]]
            smaller = [option for option in halved if self._count(option) <= _MOST_BLOCKS]
            if halved and not smaller and (need := self.need(sizes)) > memory:
                raise SlicingError(
                    f"memory={in_words(memory)!r} is too small: the job would have more than {_MOST_BLOCKS:,} blocks, "
                    f"which is the limit. Give at least memory={in_words(need)!r}."
                )
            if not smaller:
                break
            sizes = min(smaller, key=lambda option: (self.repeated(option), round(self._reread(option), 6)))
        if (need := self.need(sizes)) > memory:
            raise SlicingError(
                f"memory={in_words(memory)!r} is too small: the smallest block needs {in_words(need)}. Give at "
                f"least memory={in_words(need)!r}, or use smaller pieces.{self.other_remedies}"
            )
        return sizes

    @property
    def other_remedies(self) -> str:
        function = self._blocks.function
        given = {"slices_per_call": function.slices_per_call, "workers": function.workers}
        names = [f"{name}={value}" for name, value in given.items() if value not in (1, AUTO)]
        return f" The calls in flight count too, so it also helps to lower {' or '.join(names)}." if names else ""

    def grown(self, sizes: Sizes, memory: int) -> Sizes:
        """Halving may leave half of the budget unused. Larger blocks have fewer borders, where pieces run twice."""
        for n, split in enumerate(self._splits if self.repeated(sizes) > 1 else ()):
            options = [(*sizes[:n], size, *sizes[n + 1 :]) for size in range(sizes[n], 2 * sizes[n])]
            options = options[: split.axis.count + 1 - sizes[n]]
            sizes = options[bisect_right(options, _aim(memory), 1, key=self.need) - 1]
        return sizes

    def adopt(self, sizes: Sizes, memory: int) -> None:
        """Say what was chosen, and keep the heap to it."""
        call_bytes = self._per_call * math.prod(self._blocks.piece_cells)
        if call_bytes >= _WORTH_A_TRIM:
            self._blocks.trimmer = Trimmer(self._calls_held * call_bytes + memory / 8)
        need, extra = in_words(self.need(sizes)), 100 * (self.repeated(sizes) - 1)
        logger.info("Blocks of up to %s. Their borders add %.0f%% to %d pieces.", need, extra, self._blocks.count)


class _Survey:
    """The blocks along one split."""

    def __init__(self, split: Split, size: int) -> None:
        owned = split.blocks(size)
        needed, extents = [len(split.needed(part)) for part in owned], list(map(split.extent, owned))
        self.most_owned, self.most_needed, self.all_needed = max(map(len, owned)), max(needed), sum(needed)
        axis = split.axis
        # The last block runs to the end of the axis, which may be most of a window further.
        self.widest = max(len(range(*owned_cells(part, axis.count, axis.step, axis.length))) for part in owned)
        self.longest, self.all_read = max(extents), sum(extents)
