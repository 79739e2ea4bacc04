"""What a piece sees around its own cells, through any nesting: halos, and the other end of an axis that wraps."""

from collections.abc import Collection

from fe_slicing.errors import SlicingError
from fe_slicing.geometry._grid import grid_of
from fe_slicing.geometry._halos import HaloAxis
from fe_slicing.geometry._nested import cutting_levels
from fe_slicing.geometry._plan import Plan, input_shape, levels_of, padded_shape


def halos_of(plan: Plan) -> dict[int, int]:
    """For each axis of the input that is cut into tiles with halos, the smallest halo of any level."""
    halos: dict[int, int] = {}
    for level, _, input_axes in cutting_levels(plan, 0):
        for at, axis in grid.axes.items() if (grid := grid_of(level)) is not None else ():
            if isinstance(axis, HaloAxis):
                halos[input_axes[at]] = min(axis.halo, halos.get(input_axes[at], axis.halo))
    return halos


def wrapped_cells(plan: Plan, index: int, axes: Collection[int]) -> dict[int, range]:
    """See `MergeContext.wrapped`."""
    if not any(grid.wraps for level, _ in levels_of(plan, index) if (grid := grid_of(level)) is not None):
        return {}
    shape, wrapping = input_shape(plan), set()
    held, origins = [range(length) for length in shape], [0] * len(shape)
    for level, piece, input_axes in cutting_levels(plan, index):
        grid = grid_of(level)
        for at in (at for at in piece.axes if input_axes[at] in axes):
            axis = input_axes[at]
            start, stop = (origins[axis] + edge for edge in (piece.window[at].start, piece.window[at].stop))
            cells = range(max(start, held[axis].start), min(stop, held[axis].stop))
            origins[axis] += piece.origin[at]
            if grid is not None and grid.padding.modes[at] == "wrap":
                length = padded_shape(level, piece.index)[at]
                if held[axis] == range(shape[axis]) == range(grid.shape[at]):
                    cells = range(origins[axis], origins[axis] + length)
                    wrapping.add(axis)
                elif length > stop - start:
                    raise SlicingError(
                        f"an inner slicer has pad_mode='wrap' on axis {axis}, so it joins the two ends of an outer "
                        "piece, and would fuse objects that are far apart. Give the inner slicer another pad_mode. If "
                        "the input itself wraps around, give pad_mode='wrap' to the outermost slicer that cuts it."
                    )
            held[axis] = cells
    return {axis: held[axis] for axis in sorted(wrapping)}
