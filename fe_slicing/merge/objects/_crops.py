"""A mask for each box: cropping it to its box, comparing crops, and uniting them.

A crop's axes are in the input's order, whatever the boxes' format. Its start counts cells of the whole input.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fe_slicing.errors import SlicingError
from fe_slicing.merge.objects._found import Part
from fe_slicing.merge.objects._records import title
from fe_slicing.merge.objects._shapes import Bounds, Shapes, share

# The cells that two masks share are a separate part if the masks hold at most this share of the cells around them.
_MOST_AROUND = 0.1
Cells = Sequence[int]


@dataclass(slots=True)
class Crop:
    """Part of a mask, and where it starts. `is_stray` says that the mask had cells, but none in its box."""

    values: np.ndarray
    start: Cells
    is_stray: bool = False

    @property
    def stop(self) -> Cells:
        return [at + length for at, length in zip(self.start, self.values.shape, strict=True)]

    def common(self, start: Cells, stop: Cells) -> tuple[Cells, Cells]:
        """The part of a box that the crop covers. It may be empty, but never ends before it starts."""
        start = list(map(max, start, self.start))
        return start, list(map(max, start, map(min, stop, self.stop)))

    def view(self, start: Cells, stop: Cells) -> np.ndarray:
        """The values in a box that `common` gave."""
        return self.values[tuple([slice(a - at, b - at) for a, b, at in zip(start, stop, self.start, strict=True)])]

    def spanning(self, start: Cells, stop: Cells, fill: Any = 0) -> np.ndarray:
        """The values in any box, with `fill` beyond the crop."""
        canvas = Crop(np.full([b - a for a, b in zip(start, stop, strict=True)], fill, self.values.dtype), start)
        if (values := self.view(*(box := self.common(start, stop)))).size:
            canvas.view(*box)[...] = values
        return canvas.values


def _spans(boxes: Bounds, axes: Sequence[int]) -> Iterator[tuple[Cells, Cells]]:
    """The cells that each box reaches into. `axes` has the input's axis for each column."""
    starts, stops = (own[:, np.argsort(axes)].astype(np.int64) for own in (np.floor(boxes.low), np.ceil(boxes.high)))
    return zip(starts.tolist(), np.maximum(starts, stops).tolist(), strict=True)


def cropped(name: Any, masks: np.ndarray, boxes: Bounds, part: Part, axes: Sequence[int]) -> np.ndarray:
    """A Crop for each of a piece's masks, flipped back and without padding. `boxes` count cells of the piece."""
    piece, ordered = part.piece, sorted(axes)
    lengths, origin = [part.shape[at] for at in ordered], [piece.origin[at] for at in ordered]
    window = [piece.window[at].start for at in ordered], [piece.window[at].stop for at in ordered]
    flipped = tuple(n for n, at in enumerate(origin) if at > window[0][n])
    crops = np.empty(len(masks), object)
    for row, (mask, (start, stop)) in enumerate(zip(masks, _spans(boxes, axes), strict=True)):
        given = _placed(name, np.asarray(mask), lengths, start, stop)
        start, stop = given.common(start, stop)
        corner = [at + 1 - stop[n] if n in flipped else at + start[n] for n, at in enumerate(origin)]
        crop = Crop(np.flip(given.view(start, stop), flipped) if flipped else given.view(start, stop), corner)
        is_stray = crop.values.max(initial=0) <= 0.5 < given.values.max(initial=0)
        start, stop = crop.common(*window)
        crops[row] = Crop(crop.view(start, stop).copy(), start, is_stray)
    return crops


def _placed(name: Any, mask: np.ndarray, lengths: Cells, start: Cells, stop: Cells) -> Crop:
    """A mask spans its piece, or else its box, as the results of BoxUnslicer do. Axes of length 1 do not count."""
    own, span = [n for n in mask.shape if n != 1], [b - a for a, b in zip(start, stop, strict=True)]
    for shape, corner in ((lengths, [0] * len(lengths)), (span, start)):
        if mask.ndim and mask.dtype.kind not in "OSUc" and own == [n for n in shape if n != 1]:
            return Crop(mask.reshape(shape), corner)
    raise SlicingError(
        f"{title(name)} has a {mask.dtype} mask of shape {mask.shape}, for a piece of shape {tuple(lengths)}. "
        "Give each box a mask of numbers or bools in the piece's shape: resize it in the model, or paste it in. If the "
        "entry is to follow its object unchanged, pass masks=None."
    )


class Masks(Shapes):
    """Takes an object to be the cells of its mask, or its box if the mask has none.

    Args:
        boxes: The objects' boxes.
        axes: The input's axis for each column of the boxes.
        name: The entry that had the masks, for errors.
        crops: A Crop for each object.
    """

    are_boxes, have_parts = False, True

    def __init__(self, boxes: Bounds, axes: Sequence[int], name: Any, crops: np.ndarray) -> None:
        super().__init__(boxes)
        self._axes, self._crops = axes, crops
        lowest = np.array([crop.values.min(initial=0) for crop in crops], float)
        if np.isnan(lowest).any():
            raise SlicingError(f"{title(name)} has NaN, which is neither inside nor outside. Replace it in the model.")
        self._outside = lowest.min(initial=0)
        level = 0 if self._outside < -0.5 else 0.5  # Logits turn at 0, and probabilities at a half.
        self._cells = [crop if crop.values.dtype == bool else Crop(crop.values > level, crop.start) for crop in crops]
        for row, crop in enumerate(self._cells):
            if not crop.values.any():
                self._cells[row] = Crop(np.ones_like(crop.values), crop.start)

    def _pairs(self, a: np.ndarray, b: np.ndarray, regions: Bounds) -> Iterator[tuple[Crop, Crop, Cells, Cells]]:
        for x, y, (start, stop) in zip(a.tolist(), b.tolist(), _spans(regions, self._axes), strict=True):
            yield self._cells[x], self._cells[y], start, stop

    def sizes(self, a: np.ndarray, b: np.ndarray, regions: Bounds) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        found = np.zeros((len(a), 3))
        for row, (one, other, start, stop) in enumerate(self._pairs(a, b, regions)):
            own, theirs = one.common(start, stop), other.common(start, stop)
            both = other.common(*own)
            shared = np.count_nonzero(one.view(*both) & other.view(*both)) if _has_cells(*both) else 0
            found[row] = np.count_nonzero(one.view(*own)), np.count_nonzero(other.view(*theirs)), shared
        return found[:, 0], found[:, 1], found[:, 2]

    def held(self, a: np.ndarray, b: np.ndarray, regions: Bounds, reach: np.ndarray) -> np.ndarray:
        found = np.zeros((len(a), 2))
        for row, (one, other, start, stop) in enumerate(self._pairs(a, b, regions)):
            cells, by = one.view(*(own := one.common(start, stop))), math.ceil(reach[row].max())
            start, stop = [at - by for at in own[0]], [at + by for at in own[1]]
            if cells.size and other.view(*other.common(start, stop)).any():
                grown = _grown_inward(other.spanning(start, stop), by)
                found[row] = np.count_nonzero(cells & grown), np.count_nonzero(cells)
        return share(*found.T)

    def fit_as_fragments(self, a: np.ndarray, b: np.ndarray, regions: Bounds) -> np.ndarray:
        """Whether both have one and the same separate part in the region, whatever else they have there."""
        found = np.zeros(len(a), bool)
        for row, (one, other, start, stop) in enumerate(self._pairs(a, b, regions)):
            low, high = other.common(*one.common(start, stop))
            box = [max(at - 1, end) for at, end in zip(low, start, strict=True)], list(map(min, np.add(high, 1), stop))
            own, theirs = one.spanning(*box), other.spanning(*box)
            around = _with_neighbours(shared := own & theirs) & ~shared
            found[row] = np.count_nonzero(around & (own | theirs)) <= _MOST_AROUND * np.count_nonzero(around)
        return found

    def touch(self, a: int, b: int) -> bool:
        one, other = self._cells[a], self._cells[b]
        start, stop = other.common([at - 1 for at in one.start], [at + 1 for at in one.stop])
        box = [at - 1 for at in start], [at + 1 for at in stop]
        return _has_cells(start, stop) and bool((_with_neighbours(one.spanning(*box)) & other.spanning(*box)).any())

    def united(self, members: Sequence[Sequence[int]], boxes: Bounds) -> np.ndarray:
        """For each object, an array that spans its box, with the highest value that its members give each cell."""
        masks = np.empty(len(members), object)
        for row, (own, (start, stop)) in enumerate(zip(members, _spans(boxes, self._axes), strict=True)):
            first, *others = self._crops[own]
            if not others and first.start == start and first.stop == stop:
                masks[row] = first.values
                continue
            mask = Crop(first.spanning(start, stop, self._outside), start)
            for other in others:
                if (values := other.view(*(box := other.common(start, stop)))).size:
                    mask.view(*box)[...] = np.maximum(mask.view(*box), values)
            masks[row] = mask.values
        return masks


def _has_cells(start: Cells, stop: Cells) -> bool:
    return all(a < b for a, b in zip(start, stop, strict=True))


def _grown_inward(cells: np.ndarray, by: int) -> np.ndarray:
    """For each cell that lies at least `by` from the array's edges, whether any cell within `by` of it is set."""
    for _ in range(cells.ndim):
        covered = 1  # Each cell now stands for this many, from itself on.
        while step := min(covered, 2 * by + 1 - covered):
            cells, covered = cells[:-step] | cells[step:], covered + step
        cells = np.moveaxis(cells, 0, -1)
    return cells


def _with_neighbours(cells: np.ndarray) -> np.ndarray:
    """The cells, and those that share a face with one."""
    grown = cells.copy()
    for axis in range(cells.ndim):
        own, into = cells.swapaxes(0, axis), grown.swapaxes(0, axis)
        into[1:] |= own[:-1]
        into[:-1] |= own[1:]
    return grown
