"""What one call gives, and joining and splitting pieces along axis 0."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from fe_slicing import nest
from fe_slicing.backend._places import shape_of
from fe_slicing.backend._rows import join
from fe_slicing.backend._rows import reader as row_reader
from fe_slicing.config._arguments import Key
from fe_slicing.errors import SlicingError
from fe_slicing.merge.objects._records import per_sample


class SplitError(SlicingError):
    """What a call on several pieces gave cannot be divided among them."""


class Outputs(NamedTuple):
    """What one call gave.

    Attributes:
        apart: For each key, a list with a value for each piece.
        joined: Values that hold all the pieces along axis 0.
        weights: For a key, how much each piece counts in its mean. Only a Network's ops give these.
    """

    apart: Mapping[Any, list[Any]]
    joined: Mapping[Any, Any]
    weights: Mapping[Any, list[Any]]

    @property
    def keys(self) -> list[Key]:
        return [*self.apart, *self.joined]

    @property
    def leaves(self) -> list[Any]:
        values = itertools.chain(self.joined.values(), *self.apart.values())
        return [leaf for value in values for leaf in nest.leaves(value)]


def joined(values: Sequence[Any], stacks: bool) -> Any:
    """The values of several pieces along axis 0, which is a new one if `stacks`."""
    return nest.map_columns(lambda leaves: join(leaves, 0, stacks), values)


def rows_each(value: Any, pieces: int, stacks: bool) -> int | None:
    """How many rows of a joined value belong to each piece; None if they are stacked."""
    if stacks:
        return None
    shape = next((shape_of(leaf) for leaf in nest.leaves(value) if leaf is not None), (0,))
    if not shape:
        raise SlicingError("A model's input is a scalar, so pieces cannot be joined for it. Use slices_per_call=1.")
    return shape[0] // pieces


def split(value: Any, pieces: int, stacks: bool) -> list[Any]:
    rows, structure = rows_each(value, pieces, stacks), nest.Structure(value)
    indices = [i if rows is None else slice(i * rows, (i + 1) * rows) for i in range(pieces)]
    readers = [None if leaf is None else row_reader(leaf, 0) for leaf in nest.leaves(value)]
    return [structure.build([read and read(index) for read in readers]) for index in indices]


def first_pieces(outputs: Outputs, kept: int, pieces: int) -> Outputs:
    """What the first `kept` of a call's pieces gave."""

    def shortened(leaf: Any) -> Any:
        return leaf if leaf is None else row_reader(leaf, 0)(slice(0, shape_of(leaf)[0] // pieces * kept))

    apart, weights = ({key: own[:kept] for key, own in form.items()} for form in (outputs.apart, outputs.weights))
    return Outputs(apart, {key: nest.map_leaves(shortened, value) for key, value in outputs.joined.items()}, weights)


def check_rows(value: Any, pieces: int, rows: int | None, scale: Any, name: str) -> None:
    """Refuse an output that cannot be split, if each piece had `rows` rows and the model scales those."""
    expected = pieces * (1 if rows is None else rows if scale == 1 else int(rows * scale))
    for leaf in nest.leaves(value):
        if leaf is not None and shape_of(leaf)[:1] != (expected,):
            raise SplitError(
                f"{name} cannot be split by piece: {pieces} pieces were joined for one call, so its first axis "
                f"should have length {expected}, but its shape is {shape_of(leaf)}. Keep the batch axis in every "
                "output, or use slices_per_call=1."
            )


def split_records(value: Any, pieces: int, given: Any, rows: int | None, name: str) -> list[Any]:
    """Divide one call's records among its pieces. `given` is its input. `rows` is None if pieces were stacked."""
    if isinstance(given, list) and nest.is_nest(given):
        raise SlicingError(
            f"{name} cannot be split by piece: the input is a list, and if that has an image for each sample, joining "
            "pieces runs them together. Stack the images into one array and make the list in the model, or use "
            "slices_per_call=1. Pass separate inputs as a tuple."
        )
    samples, expected = per_sample(value), pieces * (rows or 1)
    if pieces == 1 and (samples is None or rows is not None):
        return [value]
    if samples is None or len(samples) != expected:
        came = "one record" if samples is None else f"a list of {len(samples)}"
        advice = "" if rows is None else " If the pieces have no batch axis, pass join='stack'."
        raise SlicingError(
            f"{name} cannot be split by piece: the call had {expected} samples, so it should be a list with as many "
            f"records, but is {came}. Return such a list, or use slices_per_call=1.{advice}"
        )
    return samples if rows is None else [value[start : start + rows] for start in range(0, expected, rows)]
