"""Sliding windows along one axis. An axis is stored as a few integers, however many windows it has."""

import math
from dataclasses import dataclass
from fractions import Fraction

from fe_slicing.errors import SlicingError
from fe_slicing.geometry._piece import border
from fe_slicing.geometry._tracks import Span, Track, owned_cells

PADDINGS = ("constant", "mirror", "edge", "wrap")
PAD_MODES = ("cover", "spread", "spread_end", "nopad", "drop", "partial", *PADDINGS)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


@dataclass(frozen=True)
class WindowAxis(Track):
    """Evenly spaced windows, of which the last may be moved back, shortened or overhanging."""

    length: int
    window: int
    step: int
    count: int
    last_start: int
    last_size: int

    @classmethod
    def place(cls, length: int, window: int, stride: int, pad_mode: str, unit: int = 1) -> "WindowAxis":
        """Lay out the windows. Padding at the start is a multiple of `unit`, so it scales to whole output cells."""
        if window > length and pad_mode in ("drop", "nopad"):
            raise SlicingError(
                f"a window of {window} does not fit a length of {length} with pad_mode={pad_mode!r}. "
                "Use pad_mode='cover', which pads it, or a smaller window."
            )
        to_reach_edge = ceil_div(max(0, length - window), stride) + 1
        if pad_mode == "spread" and (before := (window - length) // 2 // unit * unit) > 0:
            return CentredAxis(length, window, stride, 1, -before, window)
        if pad_mode in ("cover", "spread", "spread_end"):
            is_uneven = pad_mode != "cover" and to_reach_edge > 2 and (length - window) % stride
            kind = SpreadAxis if is_uneven else cls
            return kind(length, window, stride, to_reach_edge, max(0, length - window), window)
        count = min(to_reach_edge, ceil_div(length, stride))
        if pad_mode == "drop" and (count - 1) * stride + window > length:
            count -= 1
        start = (count - 1) * stride
        if pad_mode == "nopad":
            start = min(start, length - window)
        size = min(window, length - start) if pad_mode == "partial" else window
        return cls(length, window, stride, count, start, size)

    def start(self, index: int) -> int:
        return self.last_start if index == self.count - 1 else index * self.step

    def size(self, index: int) -> int:
        return self.last_size if index == self.count - 1 else self.window

    def span(self, index: int) -> Span:
        start = self.start(index)
        return Span(start, min(start + self.size(index), self.length))

    def counted(self, index: int) -> tuple[int, int]:
        return self.span(index)[:2]

    def core(self, index: int) -> tuple[int, int]:
        """The cells nearest to the window's centre. A tie goes to the earlier window."""
        start, stop, _ = self.span(index)
        start = max(start, self._border(index - 1)) if index else start
        return start, min(stop, self._border(index)) if index < self.count - 1 else stop

    def _border(self, index: int) -> int:
        one, following = ((self.start(i), self.start(i) + self.size(i)) for i in (index, index + 1))
        return min(border(one, following), self.length)

    def needed(self, owned: range) -> range:
        """The windows that a region owns, and the neighbours that reach into its cells."""
        touching = self.touching(*owned_cells(owned, self.count, self.step, self.length)) or owned
        return range(min(touching.start, owned.start), max(touching.stop, owned.stop))

    @property
    def has_gaps(self) -> bool:  # type: ignore[override]
        if self.last_start + self.last_size < self.length:
            return True
        return self.count > 1 and self.start(1) > self.window

    @property
    def is_moved(self) -> bool:
        return self.last_start != (self.count - 1) * self.step

    @property
    def depth(self) -> int:  # type: ignore[override]
        return min(self.count, ceil_div(self.window, self.step) + self.is_moved)

    @property
    def regular(self) -> range:
        """The windows that are of full length, and lie a whole number of steps from the first."""
        return range(self.count - (self.is_moved or self.last_size != self.window))

    @property
    def interior(self) -> range:
        """The windows that overlap their neighbours just as they would on an endless axis."""
        first_irregular = self.last_start if self.is_moved else self.count * self.step
        stop = min(self.count - 1, (first_irregular - self.window) // self.step + 1)
        start = ceil_div(self.window, self.step) - 1
        return range(start, max(start, stop))

    def scaled(self, scale: Fraction) -> "WindowAxis":
        """The same windows, counted in the cells of an output that has `scale` cells per input cell."""
        unit = scale.denominator
        if self.last_start % unit or self.last_size % unit:
            check_scale(self.window, self.step, scale)
            raise SlicingError(
                f"with scale={scale}, a length of {self.length} puts the last window between output cells. "
                f"Use pad_mode='constant', 'mirror' or 'edge', or a length that is a multiple of {unit}. For a model "
                "without padding, use HaloSlicer with its total stride as align, and a halo as long as the context "
                "that it needs."
            )
        window, step, start, size = (int(n * scale) for n in (self.window, self.step, self.last_start, self.last_size))
        reaches_edge = self.last_start + self.last_size >= self.length
        length = (math.ceil if reaches_edge else math.floor)(self.length * scale)
        return (CentredAxis if start < 0 else WindowAxis)(length, window, step, self.count, start, size)


@dataclass(frozen=True)
class CentredAxis(WindowAxis):
    """One window that is longer than the axis, and hangs over both its ends."""

    def span(self, index: int) -> Span:
        return Span(0, self.length, -self.last_start)


@dataclass(frozen=True)
class SpreadAxis(WindowAxis):
    """Windows spread evenly from edge to edge. Each starts less than one step earlier than with pad_mode="cover"."""

    # This axis's cells per input cell. Starts are rounded to input cells and then scaled.
    scale: Fraction = Fraction(1)

    def start(self, index: int) -> int:
        cells, unit = self.scale.numerator, self.scale.denominator
        return round(index * (self.last_start * unit // cells) / (self.count - 1)) * cells // unit

    @property
    def _gap(self) -> Fraction:
        """The mean distance between windows, in cells of the input."""
        return self.last_start / self.scale / (self.count - 1)

    @property
    def has_gaps(self) -> bool:  # type: ignore[override]
        return math.ceil(self._gap) * self.scale > self.window

    @property
    def depth(self) -> int:  # type: ignore[override]
        return min(self.count, math.ceil(self.window / (math.floor(self._gap) * self.scale)))

    @property
    def regular(self) -> range:
        return range(0)

    interior = regular

    def scaled(self, scale: Fraction) -> "SpreadAxis":
        if (unit := scale.denominator) > 1 and any(self.start(index) % unit for index in range(self.count)):
            raise SlicingError(
                f"with scale={scale}, pad_mode='spread' puts windows between output cells on a length of "
                f"{self.length}. Use pad_mode='constant', 'mirror' or 'edge', or have the model resize its result."
            )
        return SpreadAxis(**vars(super().scaled(scale)), scale=scale)


def check_scale(window: int, stride: int, scale: Fraction) -> None:
    unit = scale.denominator
    if window % unit or stride % unit:
        better = [max(1, round(n / unit)) * unit for n in (window, stride)]
        raise SlicingError(
            f"with scale={scale}, a window of {window} and a stride of {stride} fall between output cells. "
            f"Both must be multiples of {unit}: try window {better[0]} and stride {better[1]}."
        )


class CropTrack(Track):
    """Each window supplies only its core."""

    def __init__(self, windows: WindowAxis) -> None:
        self._windows, self.has_gaps = windows, windows.has_gaps
        self.count, self.length, self.step = windows.count, windows.length, windows.step

    def size(self, index: int) -> int:
        return self._windows.size(index)

    def span(self, index: int) -> Span:
        start, stop = self._windows.core(index)
        return Span(start, stop, start - self._windows.start(index))


class FirstTrack(CropTrack):
    """Each window supplies only the cells that no earlier window covers."""

    def span(self, index: int) -> Span:
        start, stop, offset = self._windows.span(index)
        first = max(start, self._windows.span(index - 1).stop) if index else start
        return Span(first, stop, offset + first - start)
