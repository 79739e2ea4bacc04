"""How pieces follow one another along an axis whose end is not known yet."""

from dataclasses import dataclass

from fe_slicing.geometry._windows import ceil_div


@dataclass(frozen=True)
class Pace:
    """Piece `i` starts at `first + i * step`, unless it lies near an end. A *step* is all pieces with one such start.

    Attributes:
        step: The distance between pieces; and `window`, their length.
        unit: The shortest regular length of input. Any number of steps can be added, and the pieces keep their length.
        first: Below 0 if a halo reaches back from the core.
        least: How many cells must have come before the first piece can run.
        spare: How many cells beyond a piece must have come before it can run.
        moves_back: Whether the last pieces are moved back, so that they end where the input does.
        blends: Whether such a piece also changes the cells of earlier pieces.
        align: The model's stride, if the pieces of an input of length n are longer by `(n - unit) % align`; or else 1.
    """

    step: int
    window: int
    unit: int
    first: int = 0
    least: int = 0
    spare: int = 0
    moves_back: bool = False
    blends: bool = False
    align: int = 1

    def ready(self, seen: int) -> int:
        """How many steps can run once this many cells have come, whatever follows."""
        return 0 if seen < self.least else max(0, (seen - self.spare - self.first - self.window) // self.step + 1)

    def length_for(self, steps: int) -> int:
        """A length at which the first `steps` steps lie as on an endless axis, and are not the last."""
        return self.unit + steps * self.step

    @property
    def lead(self) -> int:
        """How many steps a part of the input needs before a cell, for that cell to be merged as in the whole."""
        return ceil_div(self.window, self.step) + 1

    @property
    def displaced(self) -> int:
        """How many steps at the start of such a part differ from the whole input's, in their place or their core."""
        return max(1, ceil_div(-self.first, self.step))

    def frontier(self, done: int, seen: int) -> int:
        """The first cell that a later piece may hold, once `done` steps have run and `seen` cells have come."""
        start = self.first + done * self.step
        if not self.moves_back:
            return start
        # A moved piece ends with the input. If a piece ends at `seen` already, another needs at least one more cell.
        is_flush = (seen - self.first - self.window) % self.step == 0
        return min(start, seen + is_flush - self.window)
