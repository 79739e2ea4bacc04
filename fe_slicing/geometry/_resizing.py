"""How an output's cells relate to the input's, for a model that scales or crops."""

import math
from fractions import Fraction
from typing import NamedTuple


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
