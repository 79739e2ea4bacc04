"""A batch as groups of pieces, one group for each call of the model."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from fe_slicing import nest
from fe_slicing.backend._places import Place, is_tensor_like, shape_of
from fe_slicing.config._arguments import Key
from fe_slicing.engine._following import followed, reads_of
from fe_slicing.engine._masking import kept_pieces
from fe_slicing.engine._outputs import Outputs, joined, split
from fe_slicing.engine._pairing import refuse_drift
from fe_slicing.errors import SlicingError
from fe_slicing.geometry._plan import Plan, kept_of, with_kept
from fe_slicing.geometry._reader import Data, ReadOptions, first_leaf
from fe_slicing.slicer._keys import KeyedSlicer, skippers_among
from fe_slicing.slicer._plain import open_reader
from fe_slicing.slicer._unwrapping import unwrapped
from fe_slicing.sources._slabs import Slabs


class Read(NamedTuple):
    """One piece that has been read. `indices` has its index in each slicer's plan, and `position` is its turn."""

    position: int
    indices: tuple[int, ...]
    data: Data
    is_skipped: bool


def cut_keys(slicers: Sequence[KeyedSlicer], data: Data) -> list[Key]:
    return [key for slicer in slicers for key in slicer.cuts if key in data]


class BatchReader:
    """The readers of slicers that run side by side. At least one of them must have a key to cut in `data`.

    Args:
        slicers: All that are on, unslicers too.
        data: The batch.
        options: How to read it.
        join: "concat", "stack", or None to stack just the pieces that have lost axis 0.
        origin: The key under which a group gives its pieces' origins.
        plans: For each slicer that cuts, a plan that was made earlier for this batch.

    Attributes:
        given: The batch as it came; and `data`, with its cut arrays unwrapped.
        cutters: The slicers that cut, by position, and without any level that has nothing to cut.
        readers: One for each of those.
        cut_by: The reader of each cut key.
        count: How many pieces are to be read: those that the masks keep.
        position: How many pieces have been run or skipped.
    """

    def __init__(
        self,
        slicers: Sequence[KeyedSlicer],
        data: Data,
        options: ReadOptions,
        join: str | None = None,
        origin: str | None = None,
        plans: Sequence[Plan] | None = None,
    ) -> None:
        self.given, self._join, self.origin, self.position = data, join, origin, 0
        self._given = [slicer for slicer in slicers if slicer.cuts_any(data)]
        self.cutters, data = unwrapped([slicer.among(data) for slicer in self._given], data)
        self.data = data
        self.skippers = skippers_among(self.cutters)
        is_masked = any(level.masks for level in self.skippers)
        if is_masked:  # What is sent ahead would hold the pieces that are left out.
            options = replace(options, bound_for=None)
        self.readers: list[Any] = [
            open_reader(slicer, data, options, plans[n] if plans else None) for n, slicer in enumerate(self.cutters)
        ]
        self.count = self.readers[0].count
        self.cut_by = {key: reader for reader in self.readers for key in reader.data}
        self.first_key = next(iter(self.cut_by))
        if plans is None:
            self._check()
        self._kept = kept_of(plans[0]) if plans else None
        if is_masked and options.masks and not plans:
            self._kept = kept_pieces(self.cutters, [reader.plan for reader in self.readers], data, options.directory)
        self._is_empty = self._kept is not None and not self._kept.any()
        if (wanted := self._wanted) is not None:
            self.count = int(self.readers[0].among(wanted).sum())
        for slicer in () if plans else self._given:
            slicer.slicer.minibatch_size = self.count
        self._knows_shapes = not self.skippers and all(reader.knows_shapes for reader in self.readers)
        self._alike_until, self._rows = 0, dict[Key, int]()
        self._waiting: list[Read] = []
        self._options, self._slabs = options, list[Slabs]()

    def follow_sources(self) -> None:
        """From now on, read chunked arrays in slabs. The pieces must then be taken in order, and `close` called."""
        if self._options.slab_bytes:
            data, self._slabs = followed(self.cutters, self.readers, self._wanted, self._options)
            if data:
                pairs, data = zip(self.cutters, self.readers, strict=True), {**self.data, **data}
                self.readers = [
                    open_reader(slicer, data, self._options, reader.plan) if slicer.cuts_by_plan else reader
                    for slicer, reader in pairs
                ]
                self.cut_by = {key: reader for reader in self.readers for key in reader.data}

    def reads(self, key: Key, array: Any) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """What the pieces will read of one of a key's arrays, as `Slabs.follow` takes it."""
        reader = self.cut_by[key]
        return reads_of(self.cutters[self.readers.index(reader)], reader, self._wanted, key, array)

    def _check(self) -> None:
        if len({reader.count for reader in self.readers}) > 1:
            made = ", ".join(f"{reader.name} cuts {list(reader.data)} into {reader.count}" for reader in self.readers)
            raise SlicingError(
                f"Slicers in one list run side by side and must make equal numbers of pieces, but {made}. "
                "Adjust their sizes, or use NestedSlicer to run one inside the other."
            )
        planned = [(slicer, reader.plan) for slicer, reader in zip(self.cutters, self.readers, strict=True)]
        for one, other in itertools.combinations(planned, 2):
            refuse_drift(*one, *other)
        for slicer, plan in planned:
            _check_skippers(slicer.with_plans(plan), [level for level in self.skippers if level.skips])

    @property
    def _wanted(self) -> np.ndarray | None:
        """If the masks keep nothing, the first piece runs, only to show the outputs' shapes."""
        if not self._is_empty:
            return self._kept
        first = np.zeros(len(self.readers[0].plan), bool)
        first[0] = True
        return first

    @property
    def plans(self) -> list[Plan]:
        """Each reader's, knowing what the masks keep."""
        return [with_kept(reader.plan, self._kept) for reader in self.readers]

    def number_of(self, slicer: KeyedSlicer) -> int | None:
        """A slicer's place among `cutters`, if it cuts."""
        return next((number for number, given in enumerate(self._given) if given is slicer), None)

    @cached_property
    def place(self) -> Place:
        """Where the first cut input is."""
        return Place.of(next(filter(is_tensor_like, nest.leaves(self.data[self.first_key])), None))

    @cached_property
    def stacks(self) -> dict[Key, bool]:
        """For each cut key, whether its pieces are joined on a new axis."""
        if self._join is not None:
            return dict.fromkeys(self.cut_by, self._join == "stack")
        return {key: reader.loses_first_axis(key) for key, reader in self.cut_by.items()}

    def pieces(self) -> Iterator[Read]:
        pieces = self._pieces()
        for position in range(self.count if self._slabs else 0):
            for slabs in self._slabs:
                slabs.hold(position, position)
            yield next(pieces)
        yield from pieces

    def _pieces(self) -> Iterator[Read]:
        if len(self.readers) == 1:
            for position, (index, data, is_skipped) in enumerate(self.readers[0].pieces(self._wanted)):
                yield Read(position, (index,), data, is_skipped or self._is_empty)
            return
        for position, each in enumerate(zip(*(reader.pieces(self._wanted) for reader in self.readers), strict=True)):
            indices, parts, skips = zip(*each, strict=True)
            data = {key: value for part in parts for key, value in part.items()}
            yield Read(position, indices, data, any(skips) or self._is_empty)

    @cached_property
    def _unskipped(self) -> Iterator[Read]:
        return _unskipped(self.pieces())

    def peek(self, size: int) -> "Group | None":
        """Up to `size` pieces of equal shape, or None at the end. Until `advance`, they can be asked for again."""
        if not self._knows_shapes:
            return self._read_ahead(size)
        if (start := self.position) == self.count:
            return None
        if start >= self._alike_until:
            self._alike_until, self._rows = min(reader.alike_until(start) for reader in self.readers), {}
        stop = start + size if start + size < self._alike_until else self._alike_until
        for slabs in self._slabs:
            slabs.hold(start, stop - 1)
        return Group(self, range(start, stop), None, self._rows)

    def _read_ahead(self, size: int) -> "Group | None":
        waiting, count = self._waiting, 0
        while count < size:
            if count == len(waiting):
                if (count and self._must_merge_after(waiting[-1])) or (piece := next(self._unskipped, None)) is None:
                    break
                waiting.append(piece)
            if count and _shapes(waiting[count]) != _shapes(waiting[0]):
                break
            count += 1
        return Group(self, [piece.position for piece in waiting[:count]], waiting[:count], {}) if count else None

    def _must_merge_after(self, piece: Read) -> bool:
        return any(reader.must_merge_after(index) for reader, index in zip(self.readers, piece.indices, strict=True))

    def must_merge_after(self, group: "Group") -> bool:
        """Whether the group, which is still to be advanced past, must be merged before another is read."""
        return not self._knows_shapes and self._must_merge_after(self._waiting[len(group) - 1])

    def advance(self, group: "Group") -> None:
        self.position = self.count if group.is_skipped else group.positions[-1] + 1
        if self._waiting:
            del self._waiting[: len(group.positions)]

    def close(self) -> None:
        """Let go of the pieces in hand now. The generator that holds them holds this reader too."""
        vars(self).pop("_unskipped", None)
        for slabs in self._slabs:
            slabs.close()


def _unskipped(pieces: Iterator[Read]) -> Iterator[Read]:
    """The pieces to run. If there are none, a skipped one."""
    spare, any_ran = None, False
    for piece in pieces:
        if not piece.is_skipped:
            spare, any_ran = None, True
            yield piece
        elif not any_ran:
            spare = piece
    if spare is not None:
        yield spare


def _shapes(piece: Read) -> list[tuple[int, ...]]:
    return [shape_of(leaf) for leaf in nest.leaves(piece.data)]


def _check_skippers(levels: Sequence[tuple[KeyedSlicer, Plan]], skippers: Sequence[KeyedSlicer]) -> None:
    for level, plan in levels[:-1]:
        skippers = [other for other in skippers if all(other.slicer is not part.slicer for part in level.flattened())]
        if skippers and level.blends(plan):
            raise SlicingError(
                f"NestedSlicer: {skippers[0].name} skips inner pieces, and the outer {level.name} would blend their "
                "fill into cells that were computed. Give skip to the outer level, or swap the levels."
            )
        if skippers and level.may_blend(plan):
            raise SlicingError(
                f"NestedSlicer: {skippers[0].name} skips inner pieces, and the outer {level.name} has pieces that "
                "overlap, so its merger would get their fill beside cells that were computed. Give skip to the outer "
                "level, or swap the levels. If that merger tells the fill apart, put the inner slicer in a `sliced` of "
                "its own."
            )


class Group:
    """The pieces of one call. It joins them for the model, and splits what the model gives.

    A *member* is a piece's number within the group.

    Args:
        batch: Where they come from.
        positions: Their turns in the batch.
        read: The pieces themselves; or None for a range of a grid, of which nothing is read until it is asked for.
        rows: By key, the length of a piece's axis 0, as far as that is known. Groups of equal shapes share it.

    Attributes:
        is_skipped: Every piece of the batch was skipped, and this one runs only to show the outputs' shapes.
    """

    def __init__(self, batch: BatchReader, positions: Any, read: Sequence[Read] | None, rows: dict[Key, int]) -> None:
        self.batch, self.positions, self._read, self._rows = batch, positions, read, rows
        self.is_skipped = read is not None and read[0].is_skipped

    def __len__(self) -> int:
        return len(self.positions)

    @property
    def stacks(self) -> bool:
        """Outputs are split as the first key was joined."""
        return self.batch.stacks[self.batch.first_key]

    def indices(self, number: int = 0) -> Sequence[int]:
        """The pieces' indices in the plan of one of the slicers that cut."""
        if self._read is None:
            return self.batch.readers[number].indices(self.positions)
        return [piece.indices[number] for piece in self._read]

    def weight(self, member: int) -> float:
        return self.batch.readers[0].plan.weight(self.indices()[member])

    def picked(self, members: Sequence[int]) -> "Group":
        """Some of these pieces, as a group of their own."""
        batch, read = self.batch, []
        for member in members:
            indices = tuple(self.indices(number)[member] for number in range(len(batch.readers)))
            data = {key: self.view(key, member) for key in batch.cut_by}
            read.append(Read(self.positions[member], indices, data, False))
        return Group(batch, [piece.position for piece in read], read, self._rows)

    def halves(self) -> list["Group"]:
        parts = slice(len(self) // 2), slice(len(self) // 2, None)
        return [Group(self.batch, self.positions[own], self._read and self._read[own], self._rows) for own in parts]

    def view(self, key: Key, member: int) -> Any:
        """One piece of one key. It may be the caller's memory, and so must never reach the model."""
        if key == self.batch.origin:
            return self._origins([self.indices()[member]])
        if self._read is None:
            return self.batch.cut_by[key].read(key, self.positions[member])
        return self._read[member].data[key]

    def views(self, key: Key) -> list[Any]:
        return [self.view(key, member) for member in range(len(self.positions))]

    def copier(self, key: Key, place: Place) -> Callable[[Any], Any]:
        """A function that puts this batch's views of a key in `place`, in memory of their own."""
        return place.copier(self.batch.data.get(key) if self._read is None else None)

    def copies(self, key: Key, place: Place) -> list[Any]:
        return list(map(self.copier(key, place), self.views(key)))

    def joined(self, key: Key, place: Place) -> Any:
        """One key's pieces along axis 0, in memory of their own."""
        if key == self.batch.origin:
            return place.put(self._origins(self.indices()), ours=True)
        stacks = self.rows(key) is None
        value = self.batch.cut_by[key].joined(key, self.positions, stacks, place) if self._read is None else None
        if value is None:
            return nest.map_leaves(partial(place.put, ours=True), joined(self.views(key), stacks))
        return value

    def _origins(self, indices: Sequence[int]) -> Any:
        plan = self.batch.readers[0].plan
        return self.batch.place.put(np.array([plan.piece(index).origin for index in indices], np.int64), ours=True)

    def shape(self, key: Key) -> tuple[int, ...]:
        """The shape of a piece's first array."""
        if self._read is None:
            return self.batch.cut_by[key].piece_shape(key, self.positions[0])
        return shape_of(first_leaf(self._read[0].data[key]))

    def rows(self, key: Key) -> int | None:
        """How many rows each piece has when they are joined; None if they are stacked."""
        if self.batch.stacks[key]:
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
