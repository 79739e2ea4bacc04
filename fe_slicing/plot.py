"""Pictures of plans."""

from typing import Any, NamedTuple

import numpy as np

from fe_slicing.backend._functions import to_number
from fe_slicing.backend._places import is_array, shape_of
from fe_slicing.errors import SlicingError, require
from fe_slicing.geometry._grid import grid_of
from fe_slicing.geometry._masks import stretch
from fe_slicing.geometry._plan import Plan, geometry_of, summary_of

_MOST_DRAWN = 1_000_000
_MOST_PIXELS = 2000
_PIECE, _CORE, _PADDING, _LEFT_OUT = "#1f6feb", "#f0883e", "#cf222e", "#8250df"


class _Layout(NamedTuple):
    """A plan on the one or two axes that are shown. `plane` has the position shown on each other cut axis.

    `pieces` and `cores` have a start and a stop for each piece and axis. `is_kept` says which pieces a mask lets run.
    """

    shape: tuple[int, ...]
    axes: list[int]
    plane: dict[int, int]
    pieces: np.ndarray
    cores: np.ndarray
    is_kept: np.ndarray

    @property
    def lengths(self) -> list[int]:
        return [self.shape[axis] for axis in self.axes]


def plot_plan(plan: Plan, image: Any = None) -> Any:
    """Draw a plan in two panels.

    One panel shows the pieces, their halos and padding, and what a mask leaves out. The other shows how many pieces
    count for each cell. With three or more cut axes, the last two are shown, at the middle of the others.

    Args:
        plan: What `Sliced.plan` returned.
        image: An array to draw behind the pieces. It has either the input's shape, or just the two shown axes and an
            optional last axis of colours. In the second form it may be a thumbnail.

    Returns:
        A Matplotlib figure.

    Example:
        >>> plan = fs.sliced(np.abs, fs.HaloSlicer((32, 32), halo=4)).plan(np.zeros((80, 100)))
        >>> fs.plot_plan(plan).get_suptitle()
        '12 pieces (3 x 4) of shape (40, 40) from (80, 100)'
    """
    if not isinstance(plan, Plan):
        raise TypeError(f"plot_plan takes what sliced(...).plan(x) returns, but got a {type(plan).__name__}.")
    require("matplotlib", "plot")
    from matplotlib.figure import Figure

    layout = _layout(plan)
    is_line = len(layout.axes) == 1
    figure = Figure(figsize=(11, 5.4), layout="constrained")
    left, right = figure.subplots(*((2, 1) if is_line else (1, 2)), sharex=True, sharey=not is_line)
    (_draw_line if is_line else _draw_plane)(left, right, layout, None if image is None else _backdrop(image, layout))
    left.set_title("Pieces" + "".join(f", at {cell} on axis {axis}" for axis, cell in layout.plane.items()))
    right.set_title("Pieces that count for each cell")
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    figure.suptitle(summary_of(plan), wrap=True)
    return figure


def _layout(plan: Plan) -> _Layout:
    if len(plan) > _MOST_DRAWN:
        raise SlicingError(f"{len(plan):,} pieces are too many to draw. Plot the plan of a smaller input.")
    if (grid := grid_of(plan)) is not None:
        shape, cut = grid.shape, list(grid.axes)
        windows, cores = ([of(index) for index in range(len(plan))] for of in (grid.extents, grid.counted))
    else:
        pieces = map(plan.piece, range(len(plan)))
        windows = [{a: (s.start, s.stop) for a, s in enumerate(own.window) if s.stop is not None} for own in pieces]
        shape = tuple(
            max(window.get(axis, (0, 1))[1] for window in windows) for axis in range(max(map(max, windows)) + 1)
        )
        cut = [a for a in range(len(shape)) if len({window.get(a) for window in windows}) > 1] or [len(shape) - 1]
        cores = windows
    axes, plane = cut[-2:], {axis: shape[axis] // 2 for axis in cut[:-2]}
    kept = np.ones(len(plan), bool) if (flags := geometry_of(plan).kept_flags) is None else flags
    shown = [n for n, core in enumerate(cores) if all(core[at][0] <= c < core[at][1] for at, c in plane.items())]
    extents, counted = (np.array([[box[axis] for axis in axes] for box in own])[shown] for own in (windows, cores))
    return _Layout(shape, axes, plane, extents, counted, kept[shown])


def _coverage(layout: _Layout) -> tuple[list[np.ndarray], np.ndarray]:
    """The edges of the pieces' cores on each axis, and the number of cores that cover each box between those edges.

    Counting by box, not by cell, keeps the cost independent of the input's size.
    """
    cores = layout.cores[layout.is_kept]
    edges = [np.union1d([0, length], cores[:, n]) for n, length in enumerate(layout.lengths)]
    counts = np.zeros([len(found) - 1 for found in edges], int)
    for core in cores:
        counts[tuple(slice(*np.searchsorted(found, span)) for found, span in zip(edges, core, strict=True))] += 1
    return edges, counts


def _backdrop(image: Any, layout: _Layout) -> np.ndarray:
    """The image as floats from 0 to 1, subsampled to fit a screen, with the shown axes first and any colours last."""
    image = image if is_array(image) else np.asarray(image)
    shape, axes, plane = shape_of(image), layout.axes, layout.plane
    if shape[: len(layout.shape)] != layout.shape:
        axes, plane = list(range(len(axes))), {}
        if (
            len(shape) < len(axes)
            or min(shape[: len(axes)]) < min(2, *layout.lengths)
            or stretch(shape[: len(axes)], tuple(layout.lengths)) > 1.01
        ):
            raise SlicingError(
                f"image has shape {shape}. Give one of the input's shape {layout.shape}, or of "
                f"{tuple(layout.lengths)} at any scale."
            )
    others = [axis for axis in range(len(shape)) if axis not in axes and axis not in plane]
    colours = [axis for axis in others if shape[axis] == 3 and len(axes) == 2][-1:]
    index = [
        slice(None, None, -(-n // _MOST_PIXELS)) if a in axes + colours else plane.get(a, 0)
        for a, n in enumerate(shape)
    ]
    kept = sorted(axes + colours)
    cells = np.transpose(to_number(image[tuple(index)]), [kept.index(axis) for axis in axes + colours]).astype(float)
    return (cells - np.nanmin(cells)) / (np.nanmax(cells) - np.nanmin(cells) or 1)


def _add_boxes(axes: Any, boxes: np.ndarray, label: str, facecolor: str = "none", **style: Any) -> None:
    from matplotlib.collections import PolyCollection

    corners = [[(left, top), (right, top), (right, bottom), (left, bottom)] for (top, bottom), (left, right) in boxes]
    if corners:
        axes.add_collection(PolyCollection(corners, label=label, facecolor=facecolor, **style))


def _overhangs(boxes: np.ndarray, limits: np.ndarray) -> np.ndarray:
    """The parts of the boxes that lie outside `limits`."""
    found = []
    for axis, (start, stop) in enumerate(limits):
        before, after = boxes[boxes[:, axis, 0] < start], boxes[boxes[:, axis, 1] > stop]
        before[:, axis, 1], after[:, axis, 0] = start, stop
        found += [before, after]
    return np.concatenate(found)


def _draw_boxes(axes: Any, layout: _Layout, limits: np.ndarray) -> None:
    """`limits` has the input's start and stop on both axes of the picture. What lies beyond them is padding."""
    pieces, cores, left_out = layout.pieces[layout.is_kept], layout.cores[layout.is_kept], layout.cores[~layout.is_kept]
    has_halos = (pieces.clip(limits[:, :1], limits[:, 1:]) != cores).any()
    middle = len(pieces) // 2
    _add_boxes(axes, left_out, "left out by the mask", edgecolor=_LEFT_OUT, linewidth=0.7, linestyle=":")
    _add_boxes(axes, pieces, "piece with its halo" if has_halos else "piece", edgecolor=_PIECE, linewidth=0.9)
    _add_boxes(axes, pieces[middle : middle + 1], "_one", facecolor=_PIECE, alpha=0.4)
    if has_halos:
        _add_boxes(axes, cores, "core", edgecolor=_CORE, linewidth=1.6)
    _add_boxes(axes, _overhangs(pieces, limits), "padding", edgecolor=_PADDING, hatch="////", linewidth=0)
    axes.autoscale_view()


def _draw_plane(left: Any, right: Any, layout: _Layout, backdrop: np.ndarray | None) -> None:
    from matplotlib import colormaps
    from matplotlib.colors import ListedColormap

    (rows, columns), counts = _coverage(layout)
    palette = colormaps["viridis"].resampled(counts.max() + 1)
    mesh = right.pcolormesh(columns, rows, counts, cmap=palette, vmin=-0.5, vmax=counts.max() + 0.5)
    right.figure.colorbar(mesh, ticks=np.unique([0, *counts.flat]), shrink=0.7)
    if backdrop is not None:
        left.imshow(backdrop, cmap="gray", extent=(0, layout.lengths[1], layout.lengths[0], 0))
    if not layout.is_kept.all():
        left.pcolormesh(columns, rows, np.where(counts, np.nan, 0), cmap=ListedColormap([_LEFT_OUT]), alpha=0.25)
    limits = np.array([(0, length) for length in layout.lengths])
    _draw_boxes(left, layout, limits)
    spans = np.array([*layout.pieces[layout.is_kept], limits])
    left.set(
        xlim=(spans[:, 1].min(), spans[:, 1].max()),
        ylim=(spans[:, 0].max(), spans[:, 0].min()),
        ylabel=f"axis {layout.axes[0]}",
    )
    for panel in (left, right):
        panel.set(
            xlabel=f"axis {layout.axes[1]}", aspect="equal" if max(layout.lengths) < 8 * min(layout.lengths) else "auto"
        )


def _draw_line(top: Any, bottom: Any, layout: _Layout, backdrop: np.ndarray | None) -> None:
    count, [length] = len(layout.pieces), layout.lengths
    bars = np.arange(count)[:, None, None] + [-0.35, 0.35]  # Each piece is drawn as a bar on a row of its own.
    on_rows = layout._replace(pieces=np.hstack([bars, layout.pieces]), cores=np.hstack([bars, layout.cores]))
    _draw_boxes(top, on_rows, np.array([(-1, count), (0, length)]))
    top.set(ylabel="piece", ylim=(count - 0.5, -0.5))
    if backdrop is not None:
        heights = (1 - backdrop) * (count - 1)
        top.plot(np.linspace(0, length, len(backdrop)), heights, color="grey", linewidth=0.6, zorder=0)
    [edges], counts = _coverage(layout)
    bottom.stairs(counts, edges, fill=True, color=_PIECE)
    bottom.set(xlabel=f"axis {layout.axes[0]}")
    for panel in (top, bottom):
        panel.yaxis.get_major_locator().set_params(integer=True)
