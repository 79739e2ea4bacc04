"""How an output's cells relate to the input's, for a model that scales or crops."""

import math
from fractions import Fraction
from typing import NamedTuple


class Resizing(NamedTuple):
    """One axis of an output.

    Attributes:
        scale: Output cells for each input cell.
        cropped: The input cells that the model takes off a piece's start, and off its end.
        lost: The cells at the start and at the end of the whole input that have no output.
    """

    scale: Fraction
    cropped: tuple[int, int] = (0, 0)
    lost: tuple[int, int] = (0, 0)

    def cell(self, at: int) -> int:
        """The output cell that begins where this input cell does."""
        return math.ceil((at - self.lost[0]) * self.scale)

    def size(self, length: int) -> int:
        """The length of the result for a piece of this length."""
        return math.ceil((length - sum(self.cropped)) * self.scale)

    def whole(self, length: int) -> int:
        """The length of the output for an input of this length."""
        return self.cell(length - self.lost[1])
