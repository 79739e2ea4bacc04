"""Frames: how the results of a plan's pieces fit into one output."""

import itertools
from collections.abc import Sequence
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from fe_slicing.errors import SlicingError
from fe_slicing.geometry._boxes import Boxes, BoxTrack
from fe_slicing.geometry._grid import unravel
from fe_slicing.geometry._piece import Window
from fe_slicing.geometry._plan import Shape
from fe_slicing.geometry._tapers import AxisWeights, Taper, taper
from fe_slicing.geometry._tracks import Track

_IF_RESIZED = (
    "If the model resizes, give scale. If it has no padding, as a speech encoder has none, it also loses a few cells "
    "of each piece: use HaloSlicer with that scale, the model's total stride as align, and a halo as long as the "
    "context that it needs. For a stride of 1, HaloSlicer.for_model finds how much it crops. If it moves the cut axes, "
    "give out_axes. For a detector, add a BoxUnslicer."
)


class Slot(NamedTuple):
    """One piece on one track."""

    number: int
    target: slice
    source: slice
    size: int
    is_cropped: bool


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

    def __init__(
        self, tracks: Sequence[Track], axes: Sequence[int], shape: Shape, inserted: Sequence[int] = ()
    ) -> None:
        self.tracks, self.axes, self.inserted = tuple(tracks), tuple(axes), tuple(sorted(inserted))
        self.counts = [track.count for track in tracks]
        lengths = list(with_axes(shape, inserted))
        for axis, track in zip(axes, tracks, strict=True):
            lengths[axis] = track.length
        self.shape = tuple(lengths)
        # The first track along which pieces advance. What lies behind the current piece on it is finished.
        self.sweep = next((number for number, count in enumerate(self.counts) if count > 1), 0)
        self._slots = [lru_cache(maxsize=4096)(partial(_slot, track)) for track in tracks]
        self._whole = [slice(None)] * len(lengths)
        self._unsqueeze = tuple(None if axis in self.inserted else slice(None) for axis in range(len(lengths)))

    @property
    def rows(self) -> int:
        """The most rows of the swept axis that are unfinished at any time."""
        swept = self.tracks[self.sweep]
        return max(1, min(swept.size(0), swept.length))

    def finished_before(self, index: int, slots: Sequence[Slot]) -> int:
        """The first row of the swept axis that this piece, or any later one, touches."""
        return slots[self.sweep].target.start

    @property
    def layers(self) -> list[Any]:
        """Pieces of one layer never overlap."""
        return list(itertools.product(*(range(track.depth) for track in self.tracks)))

    def layer(self, slots: Sequence[Slot]) -> Any:
        return tuple(slot.number % track.depth for slot, track in zip(slots, self.tracks, strict=True))

    def core(self, slots: Sequence[Slot]) -> np.ndarray | None:
        """Which of a piece's cells it is to have whatever their distance, if its plan says so."""
        return None

    def weights(self, mode: Taper) -> list[Any]:
        return [AxisWeights(track.windows, mode) for track in self.tracks]

    def locate(self, index: int) -> list[Slot]:
        return [slot(number) for slot, number in zip(self._slots, unravel(index, self.counts), strict=True)]

    def index(self, parts: Sequence[slice]) -> Window:
        """One slice for each track, as an index into the output."""
        index = self._whole.copy()
        for axis, part in zip(self.axes, parts, strict=True):
            index[axis] = part
        return tuple(index)

    def unsqueeze(self) -> tuple[slice | None, ...]:
        """The index that gives a piece's result the output's rank."""
        return self._unsqueeze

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
    """The layout for boxes that lie anywhere and come in any order. What each cell receives must be counted."""

    is_grid = False
    tracks: tuple[BoxTrack, ...]

    def __init__(
        self, boxes: Boxes, tracks: Sequence[BoxTrack], axes: Sequence[int], shape: Shape, inserted: Sequence[int]
    ) -> None:
        super().__init__(tracks, axes, shape, inserted)
        self._boxes = boxes
        firsts = [np.minimum.accumulate(track.starts[::-1])[::-1] for track in tracks]
        rows = [int((np.maximum.accumulate(t.stops) - first).max()) for t, first in zip(tracks, firsts, strict=True)]
        self.sweep = min(range(len(tracks)), key=lambda number: rows[number] / max(1, tracks[number].length))
        self._firsts, self._rows = firsts[self.sweep], rows[self.sweep]

    @property
    def rows(self) -> int:
        return max(1, self._rows)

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
    """Like AxisWeights, but not divided ahead of time."""

    track: Track
    mode: Taper

    def variant(self, index: int) -> int:
        return self.track.size(index)

    def of(self, index: int) -> np.ndarray:
        return taper(self.mode, self.track.size(index))


def with_axes(shape: Shape, inserted: Sequence[int]) -> Shape:
    lengths = list(shape)
    for axis in sorted(inserted):
        lengths.insert(axis, 1)
    return tuple(lengths)
