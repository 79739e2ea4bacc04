"""Frames: how the results of a plan's pieces fit into one output."""

import itertools
from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from fe_slicing.errors import SlicingError
from fe_slicing.geometry._boxes import Boxes, BoxTrack
from fe_slicing.geometry._grid import runs, unravel
from fe_slicing.geometry._piece import Window
from fe_slicing.geometry._plan import Shape
from fe_slicing.geometry._tapers import AxisWeights, Taper, taper
from fe_slicing.geometry._tracks import Track
from fe_slicing.geometry._windows import WindowAxis, ceil_div

# Windows with more cells than this are merged one at a time: the overhead of a call is then small beside the
# arithmetic, and a single window suits the CPU cache better than a run.
_SMALL_WINDOW = 1 << 16
_SMALL_ROW = 1 << 21
_IF_RESIZED = (
    "If the model resizes, give scale. If it has no padding, as a speech encoder has none, it also loses a few cells "
    "of each piece: use HaloSlicer with that scale, the model's total stride as align, and a halo as long as the "
    "context that it needs. For a stride of 1, HaloSlicer.for_model finds how much it crops. If it moves the cut axes, "
    "give out_axes. For a detector, add a BoxUnslicer."
)


class Slot(NamedTuple):
    """Where one piece lies on one track: `source` in its result, of length `size`, goes to `target` in the output."""

    number: int
    target: slice
    source: slice
    size: int
    is_cropped: bool


class Run(NamedTuple):
    """Consecutive small windows on the last track, merged by a few strided operations instead of one by one."""

    windows: int
    size: int
    step: int

    @property
    def phases(self) -> list[slice]:
        """Sets of the windows such that no two within a set overlap, so that each can be one operation."""
        apart = ceil_div(self.size, self.step)
        return [slice(first, None, apart) for first in range(min(apart, self.windows))]


def _slot(track: Track, number: int) -> Slot:
    start, stop, offset = track.span(number)
    size = track.size(number)
    return Slot(
        track.first + number, slice(start, stop), slice(offset, offset + stop - start), size, stop - start != size
    )


class Frame:
    """The output's layout, for pieces on a grid.

    Args:
        tracks: One for each cut axis of the input.
        axes: Where each track lies in the output.
        shape: The shape of a piece's result.
        inserted: The output axes that such a result lacks, because they were squeezed away.
    """

    is_grid = True

    def __init__(self, tracks: Sequence[Track], axes: Sequence[int], shape: Shape, inserted: Sequence[int]) -> None:
        self.tracks, self.axes, self.inserted = tuple(tracks), tuple(axes), tuple(sorted(inserted))
        self.counts = [track.count for track in tracks]
        self.lengths = [track.length for track in tracks]
        self.shape = self._replaced(with_axes(shape, inserted), self.lengths)
        # The swept track is the first with more than one piece. On it, all rows before the current piece are finished.
        self.sweep = next((number for number, count in enumerate(self.counts) if count > 1), 0)
        self.swept_axis, swept = axes[self.sweep], tracks[self.sweep]
        self.rows = max(1, min(swept.size(0), swept.length))  # The most rows that are unfinished at any one time.
        self._slots = [lru_cache(maxsize=4096)(partial(_slot, track)) for track in tracks]
        self.memo: dict[Any, Any] = {}  # The weights, and their forms for the compiled loops, once they are made.
        self._whole = [slice(None)] * len(self.shape)
        # The index that gives a piece's result the output's rank.
        self.unsqueeze = tuple(None if axis in self.inserted else slice(None) for axis in range(len(self.shape)))

    @cached_property
    def has_gaps(self) -> bool:
        return any(track.has_gaps for track in self.tracks)

    def finished_before(self, index: int, slots: Sequence[Slot]) -> int:
        """The first row of the swept axis that this piece, or any later one, touches."""
        return slots[self.sweep].target.start

    @property
    def layers(self) -> list[Any]:
        """The ids of the layers. A layer is a set of pieces that do not overlap each other."""
        return list(itertools.product(*(range(track.depth) for track in self.tracks)))

    def layer(self, slots: Sequence[Slot]) -> Any:
        return tuple(slot.number % track.depth for slot, track in zip(slots, self.tracks, strict=True))

    def core(self, slots: Sequence[Slot]) -> np.ndarray | None:
        """A mask of the cells that a piece owns however far they are from its centre, if its plan sets cores."""
        return None

    def weights(self, mode: Taper) -> list[Any]:
        """Each track's weights. A frame serves one mode only, so they are made once."""
        if "weights" not in self.memo:
            self.memo["weights"] = [AxisWeights(track.windows, mode) for track in self.tracks]
        return self.memo["weights"]

    def locate(self, index: int) -> list[Slot]:
        return [slot(number) for slot, number in zip(self._slots, unravel(index, self.counts), strict=True)]

    def find_runs(self, indices: range, cells: int) -> Iterator[tuple[int, Run | None]]:
        """Split pieces into runs and single windows, each with its first index. `cells` is the size of one result."""
        track = self.tracks[-1]
        if cells > _SMALL_WINDOW or not isinstance(track, WindowAxis):
            yield from ((index, None) for index in indices)
            return
        # Windows at the ends of a row have their own weights. Runs include them only if a table of the weights of the
        # whole row is small.
        whole = track.regular[: track.count - (track.last_start + track.window > track.length)]
        regular = whole if track.count * cells <= _SMALL_ROW else track.interior
        for index, many in runs(indices, self.counts, regular):
            yield index, Run(many, track.window, track.step) if many > 1 else None

    def index(self, parts: Sequence[slice]) -> Window:
        """One slice for each track, as an index into the output."""
        index = self._whole.copy()
        for axis, part in zip(self.axes, parts, strict=True):
            index[axis] = part
        return tuple(index)

    def cut_shape(self, lengths: Sequence[int]) -> Shape:
        """A shape with these lengths on the tracks, which broadcasts over the other axes."""
        return self._replaced([1] * len(self.shape), lengths)

    def along_track(self, number: int, vector: np.ndarray) -> np.ndarray:
        """A vector for one track, shaped to broadcast against the output."""
        return vector.reshape(self.cut_shape([-1 if other == number else 1 for other in range(len(self.tracks))]))

    def check(self, slots: Sequence[Slot], shape: Shape) -> None:
        expected = self._replaced(list(self.shape), [slot.size for slot in slots])
        if self.inserted:
            expected = tuple(length for axis, length in enumerate(expected) if axis not in self.inserted)
        if shape == expected:
            return
        whole = with_axes(shape, self.inserted)
        resized = len(shape) == len(expected) and any(whole[a] != s.size for a, s in zip(self.axes, slots, strict=True))
        remedy = _IF_RESIZED if resized else "Return the same rank and the same uncut axes for every piece."
        raise SlicingError(f"expected the piece to come back with shape {expected}, but got {shape}. {remedy}")

    def _replaced(self, shape: list[int], lengths: Sequence[int]) -> Shape:
        for axis, length in zip(self.axes, lengths, strict=True):
            shape[axis] = length
        return tuple(shape)


class BoxFrame(Frame):
    """The layout for boxes that lie anywhere and come in any order. Each cell's total weight is summed as they come."""

    is_grid = False
    tracks: tuple[BoxTrack, ...]

    def __init__(
        self, boxes: Boxes, tracks: Sequence[BoxTrack], axes: Sequence[int], shape: Shape, inserted: Sequence[int]
    ) -> None:
        super().__init__(tracks, axes, shape, inserted)
        self._boxes = boxes
        firsts = [np.minimum.accumulate(track.starts[::-1])[::-1] for track in tracks]
        rows = [int((np.maximum.accumulate(t.stops) - first).max()) for t, first in zip(tracks, firsts, strict=True)]
        self.sweep = min(range(len(tracks)), key=lambda number: rows[number] / max(1, self.lengths[number]))
        self.swept_axis = axes[self.sweep]
        self._firsts, self.rows = firsts[self.sweep], max(1, rows[self.sweep])

    def finished_before(self, index: int, slots: Sequence[Slot]) -> int:
        return int(self._firsts[index])

    def locate(self, index: int) -> list[Slot]:
        return [_slot(track, index) for track in self.tracks]

    @cached_property
    def _layers(self) -> list[int]:
        return self._boxes.layers[self._boxes.indices].tolist()

    @property
    def layers(self) -> list[Any]:
        return sorted(set(self._layers))

    def layer(self, slots: Sequence[Slot]) -> Any:
        return self._layers[slots[0].number]

    def core(self, slots: Sequence[Slot]) -> np.ndarray | None:
        if not self._boxes.has_own_cores:
            return None
        inside = np.ones((), bool)
        for number, (slot, track) in enumerate(zip(slots, self.tracks, strict=True)):
            cells, (start, stop) = np.arange(slot.size)[slot.source], track.cores[slot.number]
            inside = inside & self.along_track(number, (cells >= start) & (cells < stop))
        return inside

    def weights(self, mode: Taper) -> list[Any]:
        return [_BoxWeights(track, mode) for track in self.tracks]


class _BoxWeights(NamedTuple):
    """Like AxisWeights, but not divided by the total weight of each cell, which is only known at the end."""

    track: Track
    mode: Taper

    def variant(self, index: int) -> int:
        return self.track.size(index)

    def of(self, index: int) -> np.ndarray:
        return taper(self.mode, self.track.size(index))


def with_axes(shape: Shape, inserted: Sequence[int]) -> list[int]:
    lengths = list(shape)
    for axis in sorted(inserted):
        lengths.insert(axis, 1)
    return lengths
