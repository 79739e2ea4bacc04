"""A group: the pieces that go into one call of the model."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fe_slicing import nest
from fe_slicing.backend._places import Place, shape_of
from fe_slicing.config._arguments import Key
from fe_slicing.engine._job import Job
from fe_slicing.engine._nodata import Holes
from fe_slicing.engine._outputs import Outputs, first_pieces, joined, split
from fe_slicing.errors import SlicingError
from fe_slicing.geometry._reader import Data, first_leaf


class Read(NamedTuple):
    """One piece that has been read: its index in the plan, its part of each cut key, and whether it is skipped.

    If the job looks for cells with no data, `holes` says where they are.
    """

    number: int
    data: Data
    is_skipped: bool
    holes: Holes | None = None


class Prepared(NamedTuple):
    """A group that has been read, so that another thread can make its call.

    Attributes:
        call: Calls the model.
        outputs_of: Takes a function that gives what `call` returned, or raises its error.
        lane: The number of the device on which the call is to be made.
    """

    call: Callable[[], Any]
    outputs_of: Callable[[Callable[[], Any]], Outputs]
    lane: int = 0

    def for_first(self, kept: int, pieces: int) -> "Prepared":
        """The same call, with the outputs of just its first pieces."""
        return self._replace(outputs_of=lambda output: first_pieces(self.outputs_of(output), kept, pieces))

    def run(self) -> Outputs:
        return self.outputs_of(self.call)


class Group:
    """It joins its pieces for the model, and splits what the model gives. A *member* is a piece's place in it.

    Args:
        job: Where the pieces come from.
        indices: Their indices in the plan.
        read: The pieces themselves; or None for pieces of a grid, which are not read until they are asked for.
        rows: By key, the length of a piece's axis 0, as far as that is known. Groups of equal shapes share it.

    Attributes:
        is_skipped: Every piece of the job was skipped, and this one runs only to show the outputs' shapes.
    """

    def __init__(self, job: Job, indices: Sequence[int], read: Sequence[Read] | None, rows: dict[Key, int]) -> None:
        self.job, self.indices, self._read, self._rows = job, indices, read, rows
        self.is_skipped = read is not None and read[0].is_skipped

    def __len__(self) -> int:
        return len(self.indices)

    @property
    def stacks(self) -> bool:
        """Outputs are split as the first key was joined."""
        return self.job.stacks[self.job.first_key]

    def weight(self, member: int) -> float:
        return self.job.plans[0].weight(self.indices[member])

    def piece(self, member: int) -> Read:
        return Read(self.indices[member], {key: self.view(key, member) for key in self.job.cut_by}, self.is_skipped)

    def holes(self, member: int) -> Holes | None:
        return None if self._read is None else self._read[member].holes

    def of(self, pieces: Sequence[Read]) -> "Group":
        """Other pieces of the same job, real or made up, as a group."""
        return Group(self.job, [piece.number for piece in pieces], pieces, {})

    def padded(self, size: int) -> "Group":
        """Filled up with copies of the last piece. Zeros could give NaN, or fail a check in the model."""
        return self.of([self.piece(min(at, len(self) - 1)) for at in range(size)])

    def halves(self) -> list["Group"]:
        parts = slice(len(self) // 2), slice(len(self) // 2, None)
        return [Group(self.job, self.indices[own], self._read and self._read[own], self._rows) for own in parts]

    def view(self, key: Key, member: int) -> Any:
        """One piece of one key. It may be the caller's memory, and so must never reach the model."""
        if key == self.job.origin:
            return self._origins([self.indices[member]])
        if self._read is None:
            return self.job.cut_by[key].read(key, self.indices[member])
        return self._read[member].data[key]

    def views(self, key: Key) -> list[Any]:
        return [self.view(key, member) for member in range(len(self.indices))]

    def copier(self, key: Key, place: Place) -> Callable[[Any], Any]:
        """A function that puts this job's views of a key in `place`, in memory of their own."""
        return place.copier(self.job.data.get(key) if self._read is None else None)

    def copies(self, key: Key, place: Place) -> list[Any]:
        return list(map(self.copier(key, place), self.views(key)))

    def joined(self, key: Key, place: Place) -> Any:
        """One key's pieces along axis 0, in memory of their own."""
        if key == self.job.origin:
            return place.put(self._origins(self.indices), ours=True)
        stacks = self.rows(key) is None
        value = self.job.cut_by[key].joined(key, self.indices, stacks, place) if self._read is None else None
        if value is None:
            return nest.map_leaves(partial(place.put, ours=True), joined(self.views(key), stacks))
        return value

    def _origins(self, indices: Sequence[int]) -> Any:
        plan = self.job.plans[0]
        origins, (axis, offset) = np.array([plan.piece(index).origin for index in indices], np.int64), self.job.offset
        origins[:, axis] += offset
        return self.job.place.put(origins, ours=True)

    def shape(self, key: Key) -> tuple[int, ...]:
        """The shape of a piece's first array."""
        if self._read is None:
            return self.job.cut_by[key].piece_shape(key, self.indices[0])
        return shape_of(first_leaf(self._read[0].data[key]))

    def rows(self, key: Key) -> int | None:
        """How many rows each piece has when they are joined; None if they are stacked."""
        if self.job.stacks[key]:
            return None
        if key not in self._rows:
            if not (shape := self.shape(key)) or shape[0] is None:
                raise SlicingError(
                    f"The pieces of key {key!r} have shape {shape}, and cannot be joined without a known length on "
                    "axis 0. Give them one, or use slices_per_call=1."
                )
            self._rows[key] = shape[0]
        return self._rows[key]

    def apart(self, outputs: Outputs, key: Key) -> list[Any]:
        """One output, with a value for each piece."""
        return outputs.apart[key] if key in outputs.apart else split(outputs.joined[key], len(self), self.stacks)
