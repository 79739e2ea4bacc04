"""The context for an unslicer whose results are scaled or cropped. Its positions count output cells."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field

from fe_slicing.errors import SlicingError
from fe_slicing.geometry._piece import Piece, Window
from fe_slicing.geometry._plan import Shape
from fe_slicing.geometry._resizing import Resizing, resized_piece
from fe_slicing.merge._base import MergeContext


@dataclass(frozen=True, kw_only=True)
class ResizedContext(MergeContext):
    resizing: dict[int, Resizing] = field(repr=False)

    @property
    def shape(self) -> Shape:
        pairs = ((self.resizing.get(at), length) for at, length in enumerate(super().shape))
        return tuple(length if own is None else own.cell(length - own.lost) for own, length in pairs)

    @property
    def block(self) -> Window:
        block = list(super().block)
        for at, own in self.resizing.items():
            edges = block[at].start, block[at].stop
            block[at] = slice(*(min(math.ceil(edge * own.scale), self.shape[at]) for edge in edges))
        return tuple(block)

    def piece(self, index: int) -> Piece:
        return resized_piece(super().piece(index), super().piece_shape(index), self.shape, self.resizing)

    def piece_shape(self, index: int) -> Shape:
        lengths = enumerate(super().piece_shape(index))
        return tuple(self.resizing[at].size(length) if at in self.resizing else length for at, length in lengths)

    def wrapped(self, index: int, axes: Collection[int]) -> dict[int, range]:
        if super().wrapped(index, axes):
            raise SlicingError(
                "ids that are scaled or cropped cannot be joined across the ends of an axis that wraps. Use another "
                "pad_mode, or have the model return an id for each cell of its piece."
            )
        return {}


def resized(context: MergeContext) -> ResizedContext | None:
    """None if the slicer beside this unslicer declares neither `scale` nor `valid` for the output."""
    found = context._resizing and context._resizing((context.key, *context.path))
    return ResizedContext(**vars(context), resizing=found) if found else None
