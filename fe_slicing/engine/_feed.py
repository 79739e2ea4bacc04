"""Feeding a job's pieces to the model in groups."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import Any

from fe_slicing import nest
from fe_slicing.backend._places import Place, shape_of
from fe_slicing.config._arguments import Key
from fe_slicing.engine._bundles import Joint
from fe_slicing.errors import SlicingError
from fe_slicing.geometry._grid import Grid
from fe_slicing.slicer._job import Job, Piece
from fe_slicing.slicer._planned import PlannedCutting


class Group(ABC):
    """The pieces of one call.

    Attributes:
        numbers: Their numbers in the job.
        is_probe: Every piece was skipped, and this one runs only to show the outputs' shapes.
    """

    numbers: Sequence[int]
    is_probe = False

    def __init__(self, feed: "Feed") -> None:
        self.feed, self.job = feed, feed.job

    @abstractmethod
    def tickets(self, position: int) -> Sequence[Any]:
        """What the job's cutting at `position` knows them by."""

    @abstractmethod
    def views(self, key: Key) -> list[Any]:
        """One key's pieces. They may be the caller's memory, and so must never reach the model."""

    def weight(self, position: int) -> float:
        return self.job.cuttings[0].weight(self.tickets(0)[position])

    def copies(self, key: Key, place: Place) -> list[Any]:
        return [nest.map_leaves(partial(place.put, private=True), view) for view in self.views(key)]

    def joined(self, key: Key, place: Place) -> Any:
        return nest.map_leaves(partial(place.put, ours=True), self.joint(key).join(self.views(key)))

    def joint(self, key: Key | None = None) -> Joint:
        """How a key is joined. Outputs are split as the first key was joined."""
        key = self.feed.first_key if key is None else key
        return Joint(len(self.numbers), None if self.feed.stacks[key] else self._rows(key))

    @abstractmethod
    def picked(self, positions: Sequence[int]) -> "Group":
        """Some of these pieces, as a group of their own."""

    def first_shape(self, key: Key) -> tuple[int, ...]:
        return next(shape_of(leaf) for leaf in nest.leaves(self.views(key)[0]) if leaf is not None)

    def _rows(self, key: Key) -> int:
        shape = self.first_shape(key)
        if not shape or shape[0] is None:
            raise SlicingError(
                f"The pieces of key {key!r} have shape {shape}, and cannot be joined without a known length on "
                "axis 0. Give them one, or use slices_per_call=1."
            )
        return shape[0]


class _Listed(Group):
    def __init__(self, feed: "Feed", pieces: Sequence[Piece], is_probe: bool = False) -> None:
        self.feed, self.job, self._pieces, self.is_probe = feed, feed.job, pieces, is_probe
        self.numbers = [piece.number for piece in pieces]

    def tickets(self, position: int) -> Sequence[Any]:
        return [piece.tickets[position] for piece in self._pieces]

    def views(self, key: Key) -> list[Any]:
        return [piece.data[key] for piece in self._pieces]

    def picked(self, positions: Sequence[int]) -> Group:
        return _Listed(self.feed, [self._pieces[position] for position in positions])


class _Ranged(Group):
    """Consecutive pieces of grids. Nothing is done for each piece unless somebody asks for it."""

    numbers: range

    def __init__(self, feed: "Feed", numbers: range, known_rows: dict[Key, int]) -> None:
        super().__init__(feed)
        self.numbers, self._known_rows = numbers, known_rows

    def tickets(self, position: int) -> Sequence[Any]:
        return self.numbers

    def _cutting(self, key: Key) -> Any:
        return self.job.cut_by[key]

    def views(self, key: Key) -> list[Any]:
        return [self._cutting(key).read(key, number) for number in self.numbers]

    def picked(self, positions: Sequence[int]) -> Group:
        def piece(number: int) -> Piece:
            data = {key: self._cutting(key).read(key, number) for key in self.job.cut_by}
            return Piece(number, (number,) * len(self.job.cuttings), data, False)

        return _Listed(self.feed, [piece(self.numbers[position]) for position in positions])

    def joined(self, key: Key, place: Place) -> Any:
        cutters, joint = self._cutting(key).cutters[key], self.joint(key)
        if nest.is_nest(self.job.data[key]) or not getattr(cutters[0], "cuts_groups", False):
            return super().joined(key, place)
        return cutters[0].group(self.numbers, joint.rows is None, place)

    def _rows(self, key: Key) -> int:
        if key not in self._known_rows:
            self._known_rows[key] = super()._rows(key)
        return self._known_rows[key]

    def first_shape(self, key: Key) -> tuple[int, ...]:
        cutter = next(cutter for cutter in self._cutting(key).cutters[key] if hasattr(cutter, "plan"))
        return cutter.plan.piece_shape(shape_of(cutter.array), self.numbers[0])


class Feed(ABC):
    """A group that the model could not take can be asked for again, smaller, until `advance` is called."""

    def __init__(self, job: Job, join: str | None) -> None:
        self.job, self._join = job, join
        self.first_key = next(iter(job.cut_by))
        self.position = 0  # The pieces that have been run or skipped.

    @cached_property
    def stacks(self) -> dict[Key, bool]:
        if self._join is not None:
            return dict.fromkeys(self.job.cut_by, self._join == "stack")
        return {key: cutting.loses_first_axis(key) for key, cutting in self.job.cut_by.items()}

    @abstractmethod
    def peek(self, size: int) -> Group | None:
        """Up to `size` pieces of equal shape, or None at the end."""

    def advance(self, group: Group) -> None:
        self.position = self.job.count if group.is_probe else group.numbers[-1] + 1


class _RangeFeed(Feed):
    def __init__(self, job: Job, join: str | None, plans: Sequence[Grid]) -> None:
        super().__init__(job, join)
        self._plans = plans
        self._alike_until = 0
        self._known_rows: dict[Key, int] = {}

    def peek(self, size: int) -> Group | None:
        start = self.position
        if start == self.job.count:
            return None
        if start >= self._alike_until:
            self._alike_until = min(plan.alike_until(start) for plan in self._plans)
            self._known_rows = {}
        return _Ranged(self, range(start, min(start + size, self._alike_until)), self._known_rows)


class _PieceFeed(Feed):
    def __init__(self, job: Job, join: str | None) -> None:
        super().__init__(job, join)
        self._source = self._unskipped(job)
        self._waiting: list[Piece] = []
        # A plugin may keep the shape of what it last cut, and needs it until those pieces are merged.
        self._stops_at_outer_pieces = any(cutting.has_plain_inner for cutting in job.cuttings)

    @staticmethod
    def _unskipped(job: Job) -> Iterator[Piece]:
        """The pieces to run. If there are none, a skipped one."""
        spare, any_ran = None, False
        for piece in job.pieces():
            if not piece.is_skipped:
                spare, any_ran = None, True
                yield piece
            elif not any_ran:
                spare = piece
        if spare is not None:
            yield spare

    def peek(self, size: int) -> Group | None:
        waiting, count = self._waiting, 0
        while count < size:
            if count == len(waiting):
                if (count and self._ends_outer_piece(waiting[-1])) or (piece := next(self._source, None)) is None:
                    break
                waiting.append(piece)
            if count and _shapes(waiting[count]) != _shapes(waiting[0]):
                break
            count += 1
        return _Listed(self, waiting[:count], waiting[0].is_skipped) if count else None

    def _ends_outer_piece(self, piece: Piece) -> bool:
        def ends(ticket: Any) -> bool:
            return not isinstance(ticket, int) and (ticket.is_last or ends(ticket.inner) or ends(ticket.outer))

        return self._stops_at_outer_pieces and any(map(ends, piece.tickets))

    def advance(self, group: Group) -> None:
        super().advance(group)
        del self._waiting[: len(group.numbers)]


def _shapes(piece: Piece) -> list[tuple[int, ...]]:
    return [shape_of(leaf) for leaf in nest.leaves(piece.data)]


def feed_for(job: Job, join: str | None) -> Feed:
    plans = [c.plan for c in job.cuttings if isinstance(c, PlannedCutting) and isinstance(c.plan, Grid)]
    return (
        _RangeFeed(job, join, plans) if len(plans) == len(job.cuttings) and not job.skippers else _PieceFeed(job, join)
    )
