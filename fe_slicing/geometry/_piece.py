"""Piece, and the arithmetic of slices behind it."""

import sys
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass

Window = tuple[slice, ...]
UNKNOWN = sys.maxsize  # Stands in for a length that is not known, as under tracing.


@dataclass(frozen=True)
class Piece:
    """Where one piece lies. It holds no data.

    `window`, `origin` and `core` have one entry for each axis of the input.

    Attributes:
        index: The piece's index in its plan.
        axes: The axes that are cut.
        window: The input cells that the piece holds, without padding, as ascending slices.
        origin: The input position of the piece's first cell. It lies before the window if the piece starts with
            padding, and at the window's last cell if the piece is flipped.
        core: The cells that the piece owns: a tile without its halo, or the cells nearest to a window's centre.

    Example:
        >>> piece = fs.sliced(np.abs, fs.HaloSlicer((4,), halo=1, pad_mode="edge")).plan(np.ones(8)).piece(0)
        >>> piece.window, piece.origin, piece.core
        ((slice(0, 5, None),), (-1,), (slice(0, 4, None),))
    """

    index: int
    axes: tuple[int, ...]
    window: Window
    origin: tuple[int, ...]
    core: Window


def as_range(part: slice) -> range:
    return range(part.start or 0, UNKNOWN if part.stop is None else part.stop, part.step or 1)


def as_slice(cells: range) -> slice:
    """The same cells, in ascending order."""
    cells = cells if cells.step > 0 else cells[::-1]
    stop = cells[-1] + 1 if cells else cells.start
    return slice(cells.start, None if stop > UNKNOWN // 2 else stop, None if cells.step == 1 else cells.step)


def flipped_axes(piece: Piece) -> list[int]:
    return [axis for axis in piece.axes if piece.origin[axis] > piece.window[axis].start]


def border(one: tuple[int, int], following: tuple[int, int]) -> int:
    """The first cell that is nearer to the centre of `following` than of `one`. Each is a window's start and stop."""
    middle = (sum(one) + sum(following) + 2) // 4
    return min(max(middle, following[0]), one[1])


def placed(outer: Piece, kept: Sequence[int], inner: Piece) -> Piece:
    """A piece that was cut from `outer`, in the coordinates of the input of `outer`.

    `kept` gives, for each axis of the array that `inner` was cut from, the matching axis of the input.
    """
    window, origin, core = list(outer.window), list(outer.origin), list(outer.core)
    for axis in inner.axes:
        at = kept[axis]
        step = (window[at].step or 1) * (-1 if at in flipped_axes(outer) else 1)
        window[at] = _moved(inner.window[axis], origin[at], step, window[at])
        core[at] = _moved(inner.core[axis], origin[at], step, core[at])
        origin[at] += inner.origin[axis] * step
    axes = tuple(sorted({*outer.axes, *(kept[axis] for axis in inner.axes)}))
    return Piece(inner.index, axes, tuple(window), tuple(origin), tuple(core))


def _moved(part: slice, origin: int, step: int, bounds: slice) -> slice:
    """The cells `origin + step * part`, clipped to `bounds`."""
    cells, limits = as_range(part), as_range(bounds)
    cells = range(origin + cells.start * step, origin + cells.stop * step, cells.step * step)[:: 1 if step > 0 else -1]
    if inside := cells[bisect_left(cells, limits.start) : bisect_left(cells, limits.stop)]:
        return as_slice(inside)
    edge = min(max(cells.start, limits.start), limits.stop)
    return slice(edge, edge)
