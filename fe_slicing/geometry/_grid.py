"""Plans whose pieces form a grid over some axes."""

import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

from fe_slicing.errors import SlicingError
from fe_slicing.geometry._halos import HaloAxis
from fe_slicing.geometry._parts import AxisPart, Block, Part
from fe_slicing.geometry._plan import Plan, Shape, Window, check_count
from fe_slicing.geometry._windows import WindowAxis

Axis = WindowAxis | HaloAxis | AxisPart


def unravel(index: int, counts: Sequence[int]) -> list[int]:
    """A piece's position on each axis. Pieces come in row-major order."""
    position = [0] * len(counts)
    for axis in range(len(counts) - 1, -1, -1):
        index, position[axis] = divmod(index, counts[axis])
    return position


def runs(indices: range, counts: Sequence[int], regular: range) -> Iterator[tuple[int, int]]:
    """Split consecutive pieces into (first, how many), joining neighbours within `regular` on the last axis."""
    index, row = indices.start, counts[-1]
    while index < indices.stop:
        column = index % row
        many = min(regular.stop - column, indices.stop - index) if column in regular else 1
        yield index, many
        index += many


def cut_lengths(shapes: Mapping[str, Shape], positions: Sequence[int]) -> list[int]:
    """The lengths of the cut axes, on which all arrays must agree."""
    first_label, first = next(iter(shapes.items()))
    for label, shape in shapes.items():
        for position in positions:
            if not -len(shape) <= position < len(shape):
                raise SlicingError(
                    f"key {label} has shape {shape}, which has no axis {position}. Cut an axis that it has."
                )
            if shape[position] is None:
                raise SlicingError(
                    f"key {label} has an unknown length on cut axis {position}. Under tracing, cut axes must "
                    "be static: give the length in the input signature."
                )
            if shape[position] != shape[position]:
                raise SlicingError(
                    f"key {label} has an unknown length on cut axis {position}. Call its compute_chunk_sizes() first."
                )
            if shape[position] == 0:
                raise SlicingError(
                    f"key {label} has shape {shape}, which is empty on cut axis {position}. Leave out empty batches."
                )
            if shape[position] != first[position]:
                raise SlicingError(
                    f"keys {first_label} and {label} have shapes {first} and {shape}, which differ on cut axis "
                    f"{position}. Give each a slicer of its own, or make their lengths agree."
                )
    return [first[position] for position in positions]


class Grid(Plan):
    """One `Axis` for each cut axis of an input. `dropped` lists the axes that pieces do not have."""

    def __init__(self, shape: Shape, axes: Mapping[int, Axis], dropped: Sequence[int] = ()) -> None:
        self.shape, self.axes, self.dropped = shape, dict(axes), tuple(dropped)
        self.counts = tuple(axis.count for axis in axes.values())
        self._count = math.prod(self.counts)
        check_count(self._count)
        self.whole_axes: list[Any] = list(axes.values())
        self.block: Block | None = None
        self.parts: list[Part | None] = [None] * len(axes)

    def restricted(self, block: Block, overlaps: bool) -> Self:
        """Only the pieces that one block of the output needs."""
        own = copy.copy(self)
        own.block = block
        own.parts = [
            None if owned is None else Part.of(axis, owned, overlaps)
            for axis, owned in zip(self.whole_axes, block.owned, strict=True)
        ]
        own.axes = {
            at: axis if part is None else AxisPart(axis, part.needed)
            for (at, axis), part in zip(self.axes.items(), own.parts, strict=True)
        }
        own.counts = tuple(axis.count for axis in own.axes.values())
        own._count = math.prod(own.counts)
        return own

    def __len__(self) -> int:
        return self._count

    def _located(self, index: int) -> Iterator[tuple[int, Axis, int]]:
        return zip(self.axes, self.axes.values(), unravel(index, self.counts), strict=True)

    def extents(self, index: int) -> dict[int, tuple[int, int]]:
        """The piece's start and stop on each cut axis. Where it is padded, they lie outside the input."""
        return {at: (start := axis.start(i), start + axis.size(i)) for at, axis, i in self._located(index)}

    def cores(self, index: int) -> dict[int, tuple[int, int]]:
        return {at: axis.core(i) for at, axis, i in self._located(index)}

    def window(self, index: int) -> Window:
        window = [slice(0, length) for length in self.shape]
        for at, (start, stop) in self.extents(index).items():
            window[at] = slice(max(start, 0), min(stop, self.shape[at]))
        return tuple(window)

    def _locate(self, index: int, inner: Window) -> Window:
        extents, parts, located = self.extents(index), iter(inner), []
        for at, length in enumerate(self.shape):
            cells = range(*extents.get(at, (0, length)))
            cells = cells if at in self.dropped else cells[next(parts, slice(None))]
            located.append(slice(*(max(0, min(edge, length)) for edge in (cells.start, cells.stop))))
        return tuple(located)

    def weight(self, index: int) -> float:
        return math.prod(stop - start for start, stop in self.cores(index).values())

    def piece_shape(self, shape: Shape, index: int) -> Shape:
        sizes = {at: axis.size(i) for at, axis, i in self._located(index)}
        return tuple(sizes.get(at, length) for at, length in enumerate(shape) if at not in self.dropped)

    def alike_until(self, index: int) -> int:
        """The end of the stretch of pieces, from `index` on, that have its shape."""
        stride = 1
        for _, axis, i in reversed(list(self._located(index))):
            if axis.size(0) != axis.size(axis.count - 1):
                row_start = index - index % (stride * axis.count)
                return row_start + stride * (axis.count if i == axis.count - 1 else axis.count - 1)
            stride *= axis.count
        return self._count

    def _summary(self) -> str:
        grid = f" ({' x '.join(map(str, self.counts))})" if len(self.counts) > 1 else ""
        return f"{super()._summary()}{grid} of shape {self.piece_shape(self.shape, 0)} from {self.shape}"
