"""The context for an unslicer whose results are scaled or cropped. Its positions count output cells."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field, replace

from fe_slicing.errors import SlicingError
from fe_slicing.geometry._piece import Piece, Window, flipped_axes
from fe_slicing.geometry._plan import Shape
from fe_slicing.geometry._resizing import Resizing
from fe_slicing.merge._base import MergeContext


@dataclass(frozen=True, kw_only=True)
class ResizedContext(MergeContext):
    resizing: dict[int, Resizing] = field(repr=False)

    @property
    def shape(self) -> Shape:
        pairs = ((self.resizing.get(at), length) for at, length in enumerate(super().shape))
        return tuple(length if own is None else own.whole(length) for own, length in pairs)

    @property
    def block(self) -> Window:
        block = list(super().block)
        for at, own in self.resizing.items():
            edges = block[at].start, block[at].stop
            block[at] = slice(*(min(math.ceil(edge * own.scale), self.shape[at]) for edge in edges))
        return tuple(block)

    def piece(self, index: int) -> Piece:
        piece, lengths, whole = super().piece(index), super().piece_shape(index), self.shape
        window, origin, core = list(piece.window), list(piece.origin), list(piece.core)
        for at, own in self.resizing.items():
            is_flipped, size = at in flipped_axes(piece), own.size(lengths[at])
            start = own.cell(origin[at] - (lengths[at] - 1) * is_flipped + own.cropped[is_flipped])
            origin[at], window[at] = start + (size - 1) * is_flipped, slice(max(0, start), min(start + size, whole[at]))
            core[at] = slice(own.cell(core[at].start), own.cell(core[at].stop))
        return replace(piece, window=tuple(window), origin=tuple(origin), core=tuple(core))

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
    """The context in output cells; or None if the slicer that cuts has neither `scale` nor `valid` for this output."""
    found = context._resizing and context._resizing((context.key, *context.path))
    return ResizedContext(**vars(context), resizing=found) if found else None
