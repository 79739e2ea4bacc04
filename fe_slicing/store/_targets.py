"""What a job's outputs will be like, from a trial merge of the first call's results."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fe_slicing import nest
from fe_slicing.backend import _dtypes as dtypes
from fe_slicing.backend._functions import zeros_like
from fe_slicing.backend._places import dtype_of, shape_of
from fe_slicing.backend._registry import find
from fe_slicing.config._arguments import Key, KeyPath
from fe_slicing.engine._group import Group
from fe_slicing.engine._mergers import Mergers
from fe_slicing.errors import SlicingError
from fe_slicing.geometry._parts import Placement
from fe_slicing.geometry._plan import geometry_of
from fe_slicing.geometry._tracks import owned_cells
from fe_slicing.merge._keyed import leaf_mergers
from fe_slicing.merge._resized import ResizedContext
from fe_slicing.slicer._options import as_written
from fe_slicing.store._splits import Level, Split
from fe_slicing.wrappers._space import Space

Owned = tuple[range, ...]  # A block, as the pieces that it owns along each split.
Name = Any  # An output's key; or, for a tensor within a nested output, its path.


@dataclass(frozen=True)
class Target:
    """One whole output array.

    Attributes:
        tracks: For each split: its axis in this array, the number of pieces, their step, and the axis's length.
        fill: The value of a block in which no piece runs.
        renumbers: Whether it holds ids that are unique only within a block, and are renumbered at the end.
        space: The world coordinates of its cells.
        nodata: The value that it declares for cells with no data, or None.
    """

    shape: tuple[int, ...]
    dtype: str
    tracks: tuple[tuple[int, int, int, int], ...]
    fill: Any
    renumbers: bool
    space: Space | None = None
    nodata: Any = None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * dtypes.bits(self.dtype) // 8

    def region(self, owned: Owned) -> tuple[slice, ...]:
        index = [slice(0, length) for length in self.shape]
        for (axis, *track), part in zip(self.tracks, owned, strict=True):
            index[axis] = slice(*owned_cells(part, *track))
        return tuple(index)

    def shape_in(self, owned: Owned) -> tuple[int, ...]:
        return tuple(part.stop - part.start for part in self.region(owned))


def path_of(name: Name) -> KeyPath:
    return name if isinstance(name, tuple) else (name,)


def by_name(outputs: Mapping[Key, Any]) -> dict[Name, Any]:
    """Every leaf of the outputs that is not None, under its name."""
    pairs = ((key, zip(nest.Structure(own).steps(), nest.leaves(own), strict=True)) for key, own in outputs.items())
    return {as_written((key, *steps)): leaf for key, own in pairs for steps, leaf in own if leaf is not None}


class TrialMerge:
    """Merges one output in a small block without calling the model, to see what the mergers and `finish` make of it.

    `sample` is the result of the first piece. Zeros stand in for the other `needed` pieces that have its shape.
    """

    def __init__(self, mergers: Mergers, key: Key, first: Group, sample: Any, needed: Sequence[int]) -> None:
        placements, index = dict[tuple[KeyPath, int], Placement](), first.indices[0]
        alike, shape_at = [index], geometry_of(first.job.plans[0]).padded_shape
        with contextlib.suppress(SlicingError):  # Not every plan says what shape its pieces have.
            alike = [other for other in needed if shape_at(other) == shape_at(index)]

        def note(path: KeyPath, placement: Placement) -> None:
            placements[path, placement.level] = placement

        merger = mergers.open(key, note, may_skip=len(alike) < len(needed))
        blank = nest.map_leaves(lambda leaf: leaf if find(leaf) is None else zeros_like(leaf), sample)
        with np.errstate(all="ignore"):
            if first.is_skipped:
                merger.all_skipped(index, sample)
            for other in () if first.is_skipped else alike:
                merger.add(other, sample if other == index else blank)
            self.values = nest.map_leaves(mergers.at_home, merger.result())
        self.leaf_mergers, self._placements = leaf_mergers(merger), placements

    def target(self, name: Name, values: Any, levels: Sequence[Level], splits: Sequence[Split], fill: Any) -> Target:
        """The whole array of which `values` is one block."""
        shape, tracks, path = list(map(int, shape_of(values))), [], path_of(name)
        merger, placements = self.leaf_mergers.get(path[1:]), self._placements
        context = getattr(merger, "context", None)
        resizing = context.resizing if isinstance(context, ResizedContext) else {}
        for split in splits:
            if (path, split.level) in placements:
                axis, count, step, length = placements[path, split.level].tracks[split.number]
            else:  # A plugin's merger lays its result out like the input.
                axis = list(levels[split.level].tiling.axes)[split.number]
                count, step, length = split.axis.count, split.axis.step, split.axis.length
            for outer in range(split.level - 1, -1, -1):  # Chunks add or drop one axis at most.
                placement = placements.get((path, outer))
                axis += any(at <= axis for at in (placement.inserted if placement else levels[outer].tiling.dropped))
            if (own := resizing.get(axis)) is not None:
                step, length = int(step * own.scale), own.whole(length)
            axis = ((merger and merger.out_axes) or {}).get(axis, axis)
            if axis >= len(shape):
                raise SlicingError(
                    f"The output {name!r} has shape {shape_of(values)}, which lacks the cut axis {axis}. A merger that "
                    "sets fills_block must keep the input's axes, or set out_axes."
                )
            shape[axis] = int(length)  # Some readers give NumPy integers, which JSON and Zarr do not take.
            tracks.append((axis, int(count), int(step), int(length)))
        renumbers = merger is not None and merger.renumbers
        return Target(tuple(shape), dtype_of(values), tuple(tracks), 0 if renumbers else fill, renumbers)
