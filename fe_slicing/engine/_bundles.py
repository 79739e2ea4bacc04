"""Bundles: one key's values for the pieces of one call, held apart or joined, as each user needs them."""

from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple

from fe_slicing import nest
from fe_slicing.backend._places import shape_of
from fe_slicing.backend._rows import join, reader
from fe_slicing.errors import SlicingError


class Joint(NamedTuple):
    """How `pieces` pieces lie along axis 0: `rows` rows each, or stacked on a new axis for None."""

    pieces: int
    rows: int | None

    def scaled(self, scale: Fraction | int) -> "Joint":
        return self if self.rows is None or scale == 1 else Joint(self.pieces, int(self.rows * scale))

    def join(self, values: Sequence[Any]) -> Any:
        return nest.map_columns(lambda leaves: join(leaves, 0, self.rows is None), values)

    def check(self, value: Any, name: str) -> None:
        expected = self.pieces * (1 if self.rows is None else self.rows)
        for leaf in nest.leaves(value):
            if leaf is not None and shape_of(leaf)[:1] != (expected,):
                raise SlicingError(
                    f"{name} cannot be split by piece: {self.pieces} pieces were joined for one call, so its first "
                    f"axis should have length {expected}, but its shape is {shape_of(leaf)}. Keep the batch axis in "
                    "every output, or use slices_per_call=1."
                )

    def split(self, value: Any) -> list[Any]:
        rows = self.rows
        indices = [i if rows is None else slice(i * rows, (i + 1) * rows) for i in range(self.pieces)]
        structure = nest.Structure(value)
        readers = [None if leaf is None else reader(leaf, 0) for leaf in nest.leaves(value)]
        return [structure.build([read and read(index) for read in readers]) for index in indices]


class Joined(NamedTuple):
    """The values of several pieces, as the model returned them."""

    value: Any
    joint: Joint


# A list holds one value for each piece.
Bundle = list[Any] | Joined


def apart(bundle: Bundle) -> list[Any]:
    return bundle.joint.split(bundle.value) if isinstance(bundle, Joined) else bundle
