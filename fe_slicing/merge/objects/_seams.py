"""Whether neighbouring pieces overlap. If they do not, no piece sees an object on their border as one."""

from collections.abc import Collection, Iterable, Sequence

import numpy as np

from fe_slicing.errors import SlicingError
from fe_slicing.geometry._piece import Piece
from fe_slicing.merge._base import MergeContext


def _bounds_of(windows: Iterable[Sequence[slice]]) -> np.ndarray:
    """The starts and the stops of the windows, with a column for each input axis."""
    bounds = [[(part.start, part.stop) for part in window] for window in windows]
    return np.array(bounds, float).transpose(2, 0, 1)  # A length that is not known becomes NaN.


def windows_of(context: MergeContext) -> np.ndarray:
    """The starts and the stops of the pieces in `context.indices`."""
    return _bounds_of(context.piece(index).window for index in context.indices)


def windows_by_pass(context: MergeContext) -> list[np.ndarray]:
    """`windows_of`, apart for each slicer of a chain."""
    windows, passes = windows_of(context), dict[tuple[int, ...], list[int]]()
    for position, index in enumerate(context.indices):
        passes.setdefault(context.links(index), []).append(position)
    return [windows[:, positions] for positions in passes.values()]


def refuse_chain(context: MergeContext, what: str) -> None:
    if context.links(0):
        raise SlicingError(
            f"each slicer of a ChainSlicer gives its own {what} for the whole input, and there is no telling "
            "which are right. Use one slicer; or give each object a box or a mask, and use BoxUnslicer."
        )


def is_empty(piece: Piece) -> bool:
    """Whether the piece holds no real cell. An inner piece may lie wholly in the padding of an outer one."""
    return any(piece.window[axis].start == piece.window[axis].stop for axis in piece.axes)


def _have_cells(bounds: np.ndarray) -> np.ndarray:
    return np.logical_not((bounds[0] == bounds[1]).any(1))


def axis_without_overlap(context: MergeContext, windows: np.ndarray, axes: Iterable[int]) -> int | None:
    """An axis on which two pieces meet with no third across the border, or on which no two overlap."""
    for axis in axes:
        starts, stops = np.unique(windows[:, _have_cells(windows), axis], axis=1)
        block, length, reach = context.block[axis], context.shape[axis], np.maximum.accumulate(stops)
        if (starts[1:] == reach[:-1]).any() or reach[-1] == block.stop < length:
            return axis
        if block == slice(0, length) and len(starts) > 1 and (starts[1:] > reach[:-1]).all():
            return axis
    return None


def bare_ends(context: MergeContext) -> list[list[np.ndarray]]:
    """For each axis, the starts of the cores whose pieces see no cell before them; and likewise the stops."""
    pieces = [context.piece(index) for index in context.indices]
    windows, cores = _bounds_of(piece.window for piece in pieces), _bounds_of(piece.core for piece in pieces)
    is_bare = (windows == cores) & _have_cells(cores)[:, None]
    return [[cores[end, is_bare[end, :, axis], axis] for axis in range(cores.shape[2])] for end in (0, 1)]


def axis_with_bare_cores(context: MergeContext, axes: Iterable[int]) -> int | None:
    """An axis on which two cores meet, and neither piece sees a cell beyond that border."""
    starts, stops = bare_ends(context)
    return next((axis for axis in axes if len(np.intersect1d(starts[axis], stops[axis]))), None)


def wrapping_axes(context: MergeContext, axes: Collection[int], needs_both_ends: bool = False) -> list[int]:
    """Which of `axes` wrap around. The two ends of such an axis meet at a border, which some piece must see across."""
    first, last = context.wrapped(0, axes), context.wrapped(-1, axes)
    for axis in first.keys() & last.keys():
        if not (all if needs_both_ends else any)([first[axis].start < 0, last[axis].stop > context.shape[axis]]):
            raise SlicingError(
                f"with pad_mode='wrap', the two ends of axis {axis} are neighbours, but the pieces at its start do not "
                "see its end, so an object across the ends would come back in parts. Use a HaloSlicer with a halo and "
                "pad_mode='wrap'. If the input does not wrap around, use another pad_mode."
            )
    for index in context.indices:
        context.wrapped(index, axes)  # It refuses an inner level that wraps.
    return list(first)
