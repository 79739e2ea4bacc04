"""Where a piece's result lies, for a model that scales or crops."""

import math
from collections.abc import Mapping
from dataclasses import replace
from fractions import Fraction
from typing import NamedTuple

from fe_slicing.geometry._piece import Piece, flipped_axes
from fe_slicing.geometry._plan import Shape


class Resizing(NamedTuple):
    """One axis: its `scale`, and the input cells that are `cropped` at each end of a piece and `lost` of the whole."""

    scale: Fraction
    cropped: int
    lost: int

    def cell(self, at: int) -> int:
        """The output cell that begins where this input cell does."""
        return math.ceil((at - self.lost) * self.scale)

    def size(self, length: int) -> int:
        """The length of the result for a piece of this length."""
        return math.ceil((length - 2 * self.cropped) * self.scale)


def resized_piece(piece: Piece, lengths: Shape, whole: Shape, resizing: Mapping[int, Resizing]) -> Piece:
    """The piece in the cells of an output of shape `whole`. `lengths` are the piece's, with its padding."""
    window, origin, core = list(piece.window), list(piece.origin), list(piece.core)
    for at, own in resizing.items():
        is_flipped, size = at in flipped_axes(piece), own.size(lengths[at])
        start = own.cell(origin[at] - (lengths[at] - 1) * is_flipped + own.cropped)
        origin[at], window[at] = start + (size - 1) * is_flipped, slice(max(0, start), min(start + size, whole[at]))
        core[at] = slice(own.cell(core[at].start), own.cell(core[at].stop))
    return replace(piece, window=tuple(window), origin=tuple(origin), core=tuple(core))
