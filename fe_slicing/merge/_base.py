"""The merger interface."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from fe_slicing.backend._base import Tensor
from fe_slicing.backend._functions import zeros_like
from fe_slicing.backend._places import Place
from fe_slicing.config._arguments import Key
from fe_slicing.geometry._parts import Block, Placement
from fe_slicing.geometry._plan import Plan
from fe_slicing.geometry._tracks import Track


def equal_weight(index: int) -> float:
    return 1.0


@dataclass(frozen=True, kw_only=True)
class MergeContext:
    """What `Slicer._merger` is told. Later versions may add attributes.

    Attributes:
        key: The key being merged.
        count: The number of pieces.
        plan: What this slicer's `_plan` returned, or None if this slicer cut nothing.
        may_skip: Whether some pieces may never be added, because a `skip` leaves them out.
        weight: Gives the weight in a mean of the piece being added, from its index.

    Example:
        >>> fs.MergeContext(key="loss", count=3).weight(0)
        1.0
    """

    key: Key
    count: int
    plan: Plan | None = None
    may_skip: bool = False
    weight: Callable[[int], Any] = equal_weight
    _gradients: bool = True
    _home: Place | None = None
    _fill: Any = 0  # For pieces that another slicer skipped.
    _averaged_by: str | None = None  # The outer slicer of a nesting, if it takes means of what this one merges.
    _note: Callable[[tuple[Key, Placement]], None] | None = None  # Told where a block lies in the whole output.

    def _placed(self, block: Block, tracks: Iterable[tuple[int, Track]], inserted: Iterable[int]) -> None:
        if self._note is not None:
            self._note((self.key, Placement(block.level, tuple(tracks), tuple(inserted))))


class Merger(ABC):
    """Puts one output together. A new one is made for every batch, key, and tensor within a key.

    Example:
        >>> class Last(fs.Merger):
        ...     def add(self, index, value): self.value = value
        ...     def result(self): return self.value
        >>> class LastUnslicer(fs.Slicer):
        ...     def _merger(self, context): return Last()
        >>> fs.sliced(np.sum, [fs.ConcatSlicer(2), LastUnslicer()])(np.arange(6))
        array(9)
    """

    # The built-ins copy what they keep and work in any framework, so they get the model's own tensors.
    _borrows = False

    @abstractmethod
    def add(self, index: int, value: Tensor) -> None:
        """Take the result of piece `index`, which is yours to keep. Indices only ever increase."""

    @abstractmethod
    def result(self) -> Tensor:
        """The merged output. It is called once, after the last piece."""

    def _add_group(self, indices: Sequence[int], values: Tensor, rows: int | None) -> None:
        """Take the results of several pieces: `rows` rows of the first axis each, or stacked on it for None."""
        for position, index in enumerate(indices):
            self.add(index, values[position if rows is None else slice(position * rows, (position + 1) * rows)])

    def _learn(self, index: int, value: Tensor) -> None:
        """Every piece was skipped. Take the shape and dtype of this result, but none of its values."""
        self.add(index, zeros_like(value))
