"""The plan interface."""

import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

from fe_slicing.errors import SlicingError

Shape = tuple[int, ...]
Window = tuple[slice, ...]
MOST_PIECES = 100_000_000


def check_count(count: int) -> None:
    if count > MOST_PIECES:
        raise SlicingError(
            f"this would make {count:,} pieces, and the limit is {MOST_PIECES:,}. Use larger pieces or strides."
        )


@dataclass(frozen=True)
class PlanContext:
    """What `Slicer._plan` is told. Later versions may add attributes.

    Attributes:
        shapes: The shape of every array to cut, under a label that names its key.
        shape: The first of those.

    Example:
        >>> fs.PlanContext({"'image'": (3, 8, 8), "'mask'": (1, 8, 8)}).shape
        (3, 8, 8)
    """

    shapes: Mapping[str, Shape]

    @property
    def shape(self) -> Shape:
        return next(iter(self.shapes.values()))


class Plan(ABC):
    """Where the pieces of one batch lie. A plan never changes, and holds no data.

    Implement `__len__` and `window`. Override `cut` if a piece is more than `array[window]`.

    Example:
        >>> class Halves(fs.Plan):
        ...     def __init__(self, length): self.edges = (0, length // 2, length)
        ...     def __len__(self): return 2
        ...     def window(self, index): return (slice(*self.edges[index : index + 2]),)
        >>> list(Halves(5).windows)
        [(slice(0, 2, None),), (slice(2, 5, None),)]
    """

    @abstractmethod
    def __len__(self) -> int:
        """The number of pieces."""

    @abstractmethod
    def window(self, index: int) -> Window:
        """The part of the input that piece `index` comes from, without any padding."""

    def cut(self, array: Any, index: int) -> Any:
        """Piece `index` of `array`. It may be a view."""
        return array[self.window(index)]

    def weight(self, index: int) -> float:
        """How much piece `index` counts in a mean: by default, the cells in its window's bounded slices."""
        bounded = (part for part in self.window(index) if part.stop is not None)
        return math.prod(len(range(part.start or 0, part.stop, part.step or 1)) for part in bounded)

    @property
    def windows(self) -> Sequence[Window]:
        """Every window in order, each made when it is asked for."""
        return _Windows(len(self), self.window)

    def _locate(self, index: int, inner: Window) -> Window:
        """Where in the input a window of piece `index` lies."""
        located = []
        for outer, part in zip_longest(self.window(index), inner, fillvalue=slice(None)):
            cells = range(sys.maxsize)[outer][part]
            located.append(slice(cells.start, cells.stop, None if cells.step == 1 else cells.step))
        return tuple(located)

    def __repr__(self) -> str:
        return f"<Plan: {self._summary()}>"

    def _summary(self) -> str:
        return f"{len(self):,} piece{'s' * (len(self) != 1)}"


class _Windows(Sequence[Window]):
    def __init__(self, count: int, window: Callable[[int], Window]) -> None:
        self._indices, self._window = range(count), window

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: Any) -> Any:
        chosen = self._indices[index]
        return [self._window(i) for i in chosen] if isinstance(chosen, range) else self._window(chosen)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and len(other) == len(self) and list(other) == list(self)

    def __repr__(self) -> str:
        return repr(self[:]) if len(self) <= 6 else f"[{self[0]}, {self[1]}, ..., {self[-1]}]"
