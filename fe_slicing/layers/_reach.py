"""Which cells of its input a layer reads, along one axis, to compute some cells of its output."""

from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

LONGEST_RESAMPLED = 1 << 17  # The tables of `Resampled` grow with an axis's length, and lie outside the budget.


class Reach:
    """Each cell reads the same cell of the input. A subclass must read no fewer cells when it is asked for more."""

    @property
    def step(self) -> Fraction:
        """How many input cells lie between one output cell and the next."""
        return Fraction(1)

    def cells(self, wanted: range) -> range:
        return wanted


SAME = Reach()


@dataclass(frozen=True)
class Window(Reach):
    """A convolution, a crop or constant padding. Output cell i reads `size` cells from `i * stride - before`.

    `length` is the input's, here and in the classes below.
    """

    length: int
    size: int = 1
    stride: int = 1
    before: int = 0

    @property
    def step(self) -> Fraction:
        return Fraction(self.stride)

    def span(self, wanted: range) -> range:
        """The cells that are read, with those of the padding."""
        return range(wanted.start * self.stride - self.before, wanted[-1] * self.stride - self.before + self.size)

    def cells(self, wanted: range) -> range:
        """Never empty, even if only padding is wanted, so that there is always an array to pad."""
        span = self.span(wanted)
        start = min(max(span.start, 0), self.length - 1)
        return range(start, max(min(span.stop, self.length), start + 1))


@dataclass(frozen=True)
class Aligned(Reach):
    """A layer that makes `up` cells of every `down`, and is run unchanged on a part of its input.

    The part starts on a multiple of `down`, and has the input's length modulo `down`. So the layer pads and rounds it
    as it would the whole input, and the cells that the part's own ends spoil lie outside those wanted.

    Attributes:
        before: How many more input cells are needed before those that lie under the wanted ones; `after`, likewise.
        least: The shortest input that the layer takes.
    """

    length: int
    down: int = 1
    up: int = 1
    before: int = 0
    after: int = 0
    least: int = 1

    @property
    def step(self) -> Fraction:
        return Fraction(self.down, self.up)

    def cells(self, wanted: range) -> range:
        start = max(0, min(wanted.start // self.up * self.down - self.before, self.length - self.least))
        stop = min(self.length, max(-(-wanted.stop // self.up) * self.down + self.after, self.least))
        return range(start - start % self.down, stop + (self.length - stop) % self.down)

    def within(self, wanted: range) -> range:
        """Where the wanted cells lie in the layer's result for `cells(wanted)`."""
        first = self.cells(wanted).start // self.down * self.up
        return range(wanted.start - first, wanted.stop - first)


@dataclass(frozen=True)
class Mirrored(Reach):
    """Padding with the input's own cells. `mode` is NumPy's "edge", "reflect" or "symmetric"."""

    length: int
    before: int
    mode: str

    def indices(self, wanted: range | list[int]) -> np.ndarray:
        at, last = np.asarray(wanted) - self.before, self.length - 1
        if self.mode == "edge":
            return at.clip(0, last)
        repeats = self.mode == "symmetric"
        return np.where(at < 0, -at - repeats, np.where(at > last, 2 * last - at + repeats, at))

    def cells(self, wanted: range) -> range:
        turns = [at for at in (self.before, self.before + self.length - 1) if at in wanted]
        read = self.indices([wanted.start, wanted[-1], *turns])
        return range(int(read.min()), int(read.max()) + 1)


@dataclass(frozen=True)
class Wrapped(Reach):
    """Circular padding. Its cells run past the input's ends, so that -1 stands for the last cell."""

    before: int

    def cells(self, wanted: range) -> range:
        return range(wanted.start - self.before, wanted.stop - self.before)


class Resampled(Reach):
    """Resizing at any ratio. Output cell i is the sum of `weights[:, i]` times the input cells `indices[:, i]`.

    The weights are measured from the framework's own function, and so follow all its conventions. It is given combs:
    rows of zeros with a one in every few cells, so far apart that no output cell reads two ones of the same comb.

    Args:
        length: The input's; and `new_length`, the output's.
        radius: The furthest that an output cell reads from its centre, in input cells.
        resize: Resizes each row of an array.
    """

    def __init__(self, length: int, new_length: int, radius: float, resize: Callable[[np.ndarray], np.ndarray]) -> None:
        self._step = Fraction(length, new_length)
        half = int(radius + self._step) + 3  # Conventions differ on where a centre lies, by less than a step.
        count = 2 * half + 1
        combs = np.arange(count, dtype="int32")[:, None]
        weights = resize(np.arange(length) % count == combs)
        # Each output cell reads within `count` cells from `lowest`, and each comb has exactly one of its ones there.
        lowest = ((np.arange(new_length) + 0.5) * float(self._step)).astype("int32") - half
        indices = lowest + (combs - lowest) % count
        # Keep the taps that have weight. A cell with fewer than the others repeats its first, with a weight of 0.
        order = np.argsort(weights == 0, axis=0, kind="stable")[: np.count_nonzero(weights, axis=0).max()]
        self.weights, indices = np.take_along_axis(weights, order, 0), np.take_along_axis(indices, order, 0)
        self.indices = np.where(self.weights == 0, indices[:1], indices)
        self._starts = np.minimum.accumulate(self.indices.min(0)[::-1])[::-1]
        self._stops = np.maximum.accumulate(self.indices.max(0)) + 1

    @property
    def step(self) -> Fraction:
        return self._step

    def cells(self, wanted: range) -> range:
        return range(int(self._starts[wanted.start]), int(self._stops[wanted[-1]]))
