"""How one key is to be merged on the canvas, and the frame that follows from it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

from fe_slicing.backend._base import Shape, Tensor
from fe_slicing.errors import SlicingError
from fe_slicing.geometry._boxes import Boxes
from fe_slicing.geometry._grid import GridPlan
from fe_slicing.geometry._halos import HaloTrack
from fe_slicing.geometry._parts import LevelRegion, TrackPart
from fe_slicing.geometry._tapers import TAPERS
from fe_slicing.geometry._tracks import Track
from fe_slicing.geometry._windows import CropTrack, FirstTrack, WindowAxis, ceil_div
from fe_slicing.merge.canvas._frame import BoxFrame, Frame, with_axes

MODES = (*TAPERS, "sum", "max", "min", "vote", "crop", "first", "grid")
BY_DTYPE = "by dtype"  # The default: "avg" for floats, and "crop" for integers and bools, which may be labels.
OWNERS = {"crop": CropTrack, "first": FirstTrack}  # The modes that give each cell to one window.
# An axis of the whole output, the count and step of the pieces on it, and the axis's length.
Extent = tuple[int, int, int, int]


@dataclass(frozen=True)
class CanvasOptions:
    """How one key is merged.

    Attributes:
        owner: The slicer, which remembers the checks that have passed.
        mode: One of `MODES`, `BY_DTYPE` or `OWN_WEIGHTS`.
        fill: The value of cells that no piece covers.
        scales: Output cells for each input cell, by input axis.
        output_axes: Takes the input's cut axes and a result's shape. Returns where those axes lie in the output, and
            which of the output's axes the result lacks.
        margins: By input axis, the cells to leave out at the inner edges of a plugin's boxes.
        finish: Applied to each finished region.
        shape: The shape that the output must have.
        weights: The user's weights: a function of a window's length, or an array over the cut axes.
    """

    owner: object
    mode: str
    fill: Any
    scales: Mapping[int, Fraction]
    output_axes: Callable[[Sequence[int], Shape], tuple[Sequence[int], Sequence[int]]]
    margins: Mapping[int, tuple[int, int]] = field(default_factory=dict)
    finish: Callable[[Tensor], Tensor] | None = None
    shape: Shape | None = None
    weights: Any = None


def grid_frame(options: CanvasOptions, mode: str, grid: GridPlan, shape: Shape) -> tuple[Frame, list[Extent]]:
    """The frame for results of `shape`, and the extents of the whole output. `grid` may be limited to one block."""
    tracks: list[Track]
    if mode == "grid":
        tracks = [WindowAxis.place(axis.count, 1, 1, "partial") for axis in grid.whole_axes]
        axes = inserted = list(range(len(shape), len(shape) + len(tracks)))
    else:
        axes, inserted = map(list, options.output_axes(list(grid.axes), shape))
        lengths, tracks = with_axes(shape, inserted), []
        for at, axis, out in zip(grid.axes, grid.whole_axes, axes, strict=True):
            scale = options.scales.get(at, Fraction(1))
            track = HaloTrack(axis, scale, lengths[out]) if grid.has_halos else axis.scaled(scale)
            tracks.append(OWNERS[mode](track) if mode in OWNERS and not grid.has_halos else track)  # type: ignore[arg-type]
    own = [track if part is None else TrackPart(track, part) for track, part in zip(tracks, grid.parts, strict=True)]
    extents = [(axis, track.count, track.step, track.length) for axis, track in zip(axes, tracks, strict=True)]
    return Frame(own, axes, shape, inserted), extents


def box_frame(
    options: CanvasOptions, mode: str, boxes: Boxes, shape: Shape, block: LevelRegion | None
) -> tuple[Frame, list[Extent]]:
    if mode == "grid":
        raise SlicingError(
            "unslice_mode='grid' needs the built-in grid of windows, but this slicer has a plan of its own. Keep one "
            "value for each piece with StackUnslicer."
        )
    if boxes.misfit is not None:
        raise SlicingError(f"only boxes can be merged here, but {boxes.misfit}.")
    cut = list(boxes.axes or options.scales)  # A single window cuts nothing.
    axes, inserted = options.output_axes(cut, shape)
    tracks, extents = [], []
    for number, (at, axis) in enumerate(zip(cut, axes, strict=True)):
        scale, steps = options.scales.get(at, Fraction(1)), boxes.axes.get(at)
        cells = block.cells(number, steps) if block and steps else None
        tracks.append(boxes.track(at, scale, options.margins.get(at, (0, 0)), cells))
        length = ceil_div(boxes.shape[at] * scale.numerator, scale.denominator)
        extents.append((axis, steps.count if steps else 1, tracks[-1].step, length))
    return BoxFrame(boxes, tracks, axes, shape, inserted), extents
