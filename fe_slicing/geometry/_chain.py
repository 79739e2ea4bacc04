"""The plan and the reader of slicers that run one after the other on the same input."""

import itertools
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from fe_slicing.config._arguments import Key
from fe_slicing.geometry._piece import Piece, Window
from fe_slicing.geometry._plan import BuiltInPlan, Plan, Shape, check_count, geometry_of, input_shape, levels_of
from fe_slicing.geometry._reader import Data, Reader


class ChainPlan(BuiltInPlan):
    """The pieces of each of `links` in turn. An axis counts as cut in every piece if any link cuts it."""

    def __init__(self, links: Sequence[Plan]) -> None:
        self.links, self.shape = links, input_shape(links[0])
        self.starts = list(itertools.accumulate(map(len, links), initial=0))
        check_count(len(self))

    def __len__(self) -> int:
        return self.starts[-1]

    def split(self, index: int) -> tuple[int, int]:
        """The number of the link that a piece belongs to, and the piece's index in that link."""
        index = range(len(self))[index]
        number = bisect_right(self.starts, index) - 1
        return number, index - self.starts[number]

    def in_link(self, index: int) -> tuple[Plan, int]:
        number, own = self.split(index)
        return self.links[number], own

    @cached_property
    def cut_axes(self) -> tuple[int, ...]:
        return tuple(sorted({axis for link in self.links for axis in link.piece(0).axes}))

    def window(self, index: int) -> Window:
        link, own = self.in_link(index)
        return link.window(own)

    def cut(self, array: Any, index: int) -> Any:
        link, own = self.in_link(index)
        return link.cut(array, own)

    def piece(self, index: int) -> Piece:
        link, own = self.in_link(index)
        return replace(link.piece(own), index=range(len(self))[index], axes=self.cut_axes)

    def weight(self, index: int) -> float:
        """The piece's weight, rescaled so that every link of the chain has the same total."""
        link, own = self.in_link(index)
        return link.weight(own) / (geometry_of(link).whole_weight or 1) * self.whole_weight / len(self.links)

    @cached_property
    def whole_weight(self) -> float:
        return geometry_of(self.links[0]).whole_weight

    def placed(self, index: int, inner: Piece) -> Piece:
        link, own = self.in_link(index)
        piece = geometry_of(link).placed(own, inner)
        return replace(piece, axes=tuple(sorted({*piece.axes, *self.cut_axes})))

    def padded_shape(self, index: int) -> Shape:
        link, own = self.in_link(index)
        return geometry_of(link).padded_shape(own)

    def on_input_axes(self, index: int, shape: Shape) -> Shape:
        link, own = self.in_link(index)
        return geometry_of(link).on_input_axes(own, shape)

    def summary(self) -> str:
        return f"{super().summary()}: " + ", then ".join(geometry_of(link).summary() for link in self.links)


def links_of(plan: Plan, index: int) -> tuple[int, ...]:
    """See `MergeContext.links`."""
    found: tuple[int, ...] = ()
    for level, own in levels_of(geometry_of(plan).placed_as(), index):
        if isinstance(level, ChainPlan):
            found += (level.split(own)[0], *links_of(*level.in_link(own)))
    return found


class ChainReader(Reader):
    """Gives the pieces of each link's reader in turn. Pass `plan` to reuse an earlier plan of this batch."""

    plan: ChainPlan

    def __init__(self, name: str, readers: Sequence[Reader], plan: ChainPlan | None) -> None:
        self.name, self.data, self._readers = name, readers[0].data, readers
        self.plan = ChainPlan([reader.plan for reader in readers]) if plan is None else plan
        self.count = len(self.plan)

    def pieces(self, indices: Sequence[int] | None = None) -> Iterator[tuple[int, Data, bool]]:
        indices = range(self.count) if indices is None else indices
        for reader, (start, stop) in zip(self._readers, itertools.pairwise(self.plan.starts), strict=True):
            own = indices[bisect_left(indices, start) : bisect_left(indices, stop)]
            for index, data, is_skipped in reader.pieces(shifted(own, -start)) if own else ():
                yield start + index, data, is_skipped

    def loses_first_axis(self, key: Key) -> bool:
        return any(reader.loses_first_axis(key) for reader in self._readers)


def shifted(indices: Sequence[int], by: int) -> Sequence[int]:
    return range(indices.start + by, indices.stop + by) if isinstance(indices, range) else [n + by for n in indices]
