"""Tiles with halos along one axis.

A model with pooling gives the same values on a piece as on the whole input only under two conditions. The piece must
start on a multiple of the model's total stride. And its length must equal the input's modulo that stride, since "same"
padding and rounding depend on the remainder. So all pieces have the same length, and pieces at the borders are moved
inward.
"""

import math
from bisect import bisect_left, bisect_right
from dataclasses import dataclass
from fractions import Fraction

from fe_slicing.errors import SlicingError
from fe_slicing.geometry._tracks import Span, Track, owned_cells
from fe_slicing.geometry._windows import ceil_div

Halo = tuple[int, int]  # The cells before a tile's core, and after it.


def rounded_halo(halo: Halo, align: int) -> Halo:
    return ceil_div(halo[0], align) * align, ceil_div(halo[1], align) * align


def halo_as_written(halo: Halo) -> int | Halo:
    return halo[0] if halo[0] == halo[1] else halo


@dataclass(frozen=True)
class HaloAxis:
    """The tiles along one axis.

    The input is treated as padded by `pad` cells at its two ends. `extra` more cells at the far end bring its length to
    a multiple that the model accepts.
    """

    length: int
    step: int
    halo: Halo
    align: int
    valid: bool
    pad: Halo
    window: int
    count: int
    extra: int

    @classmethod
    def place(
        cls, length: int, tile: int, halo: Halo, align: int, valid: bool, padded: bool, multiple: int
    ) -> "HaloAxis":
        tile = ceil_div(tile, align) * align
        halo = halo if valid else rounded_halo(halo, align)
        pad = halo if padded else (0, 0)
        covered = length - sum(halo) if valid and not padded else length
        if covered < 1:
            raise SlicingError(
                f"a valid model with a halo of {halo_as_written(halo)} leaves nothing of a length of {length}. "
                "Give a pad_mode, or a longer input."
            )
        extra = -(length + sum(pad)) % multiple
        covered, whole = covered + extra, length + extra + sum(pad)
        window = min(tile + sum(halo) + covered % align, whole)
        count = 1 if window == whole else ceil_div(covered - covered % align, tile)
        return cls(length, tile, halo, align, valid, pad, window, count, extra)

    @property
    def lost(self) -> Halo:
        """The cells at the two ends of the input that have no output."""
        return self.halo if self.valid and not any(self.pad) else (0, 0)

    def ideal_start(self, index: int) -> int:
        """Where a piece would start if it were not moved inward."""
        return index * self.step + self.lost[0] - self.halo[0]

    def start(self, index: int) -> int:
        return max(-self.pad[0], min(self.ideal_start(index), self.length + self.extra + self.pad[1] - self.window))

    def size(self, index: int) -> int:
        return self.window

    def core(self, index: int) -> tuple[int, int]:
        start = index * self.step + self.lost[0]
        return start, self.length - self.lost[1] if index == self.count - 1 else start + self.step

    counted = core

    def needed(self, owned: range) -> range:
        """The tiles that a region owns, and the neighbours whose halos reach into the region."""
        (start, stop), tiles = owned_cells(owned, self.count, self.step, self.length), range(self.count)
        first = bisect_right(tiles, start, key=lambda index: self.start(index) + self.window)
        return range(min(first, owned.start), max(bisect_left(tiles, stop, key=self.start), owned.stop))


class HaloTrack(Track):
    """The cores of a `HaloAxis` in an output, given the length that the model returns for a piece."""

    def __init__(self, axis: HaloAxis, scale: Fraction, returned: int) -> None:
        self._axis, self._scale, self._returned = axis, scale, returned
        self.count, self.step = axis.count, int(axis.step * scale)
        overhang = 0 if axis.valid else int(axis.pad[1] * scale)
        self.length = self._origin(axis.count - 1) + returned - overhang
        if axis.extra:
            self.length = min(self.length, math.ceil((axis.length - sum(axis.lost)) * scale))
        expected = (axis.window - sum(axis.halo) * axis.valid) * scale
        if not self._is_rounding_of(expected) or not self._supplies_cores():
            raise SlicingError(
                f"a piece of length {axis.window} should come back with length {float(expected):g}, but came "
                f"back with {returned}. {self._remedy()}"
            )

    def _remedy(self) -> str:
        """Advice for the error. A strided model is not told to use `valid`, which would leave it no context."""
        if self._scale < 1 or 2 * self._returned < self._axis.window - sum(self._axis.halo):
            return (
                "Give the model's scale, and its total stride as align. If it has no padding, as a speech encoder has "
                "none, leave valid and pad_mode out, and give a halo as long as the context that it needs."
            )
        return (
            "If the model resizes, give scale (and align, its total stride). If it keeps the resolution and crops, "
            "give valid=True and a halo of exactly what it takes from each side."
        )

    def _is_rounding_of(self, expected: Fraction) -> bool:
        """A strided model may round a length up or down, but by less than one stride."""
        axis, returned, stride = self._axis, self._returned, self._axis.align * self._scale
        if axis.valid and any(axis.halo) and self._scale >= 1 and returned == axis.window * self._scale:
            return False
        # Here cores are placed by the declared crop. So if the expected length is a multiple of the stride, the
        # returned length must match it exactly.
        if axis.valid or (any(axis.pad) and self._scale == 1):
            return expected // stride <= returned / stride <= -(-expected // stride)
        # Strided layers without padding also lose some cells at the ends, which the halo must be long enough to cover.
        is_unpadded = axis.align > 1 and not any(axis.pad) and 0 < expected - returned <= max(axis.halo) * self._scale
        return is_unpadded or abs(returned - expected) < stride

    def _origin(self, index: int) -> int:
        """The output cell at which the piece's result begins."""
        axis = self._axis
        return int((axis.start(index) + (axis.pad[0] if axis.valid else 0)) * self._scale)

    def _last_unmoved(self) -> int:
        """The last tile that is not moved inward at the far end. It has the fewest spare cells after its core."""
        axis = self._axis
        return max(0, bisect_left(range(self.count), axis.start(self.count - 1), key=axis.start) - 1)

    def _supplies_cores(self) -> bool:
        spans = [self.span(index) for index in {0, max(0, self.count - 2), self.count - 1, self._last_unmoved()}]
        return all(span.start <= span.stop <= span.start + self._returned - span.offset for span in spans)

    def size(self, index: int) -> int:
        return self._returned

    def span(self, index: int) -> Span:
        """The last few spans may be empty, since a model without padding gives a shorter output."""
        start = min(index * self.step, self.length)
        stop = self.length if index == self.count - 1 else min(start + self.step, self.length)
        return Span(start, stop, start - self._origin(index))
