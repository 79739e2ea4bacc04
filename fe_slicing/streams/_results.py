"""Running a stream's pieces, and keeping their results until no more cells need them."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from fe_slicing.backend._places import private_copy
from fe_slicing.config._arguments import Key
from fe_slicing.engine._group import Group, Read
from fe_slicing.engine._nodata import Holes
from fe_slicing.engine._outputs import Outputs
from fe_slicing.engine._pieces import Pieces
from fe_slicing.engine._sinks import InMemory
from fe_slicing.engine._sweep import Model, Sweep
from fe_slicing.engine._workers import Workers
from fe_slicing.streams._segments import Segment


class Result(NamedTuple):
    """What the model gave for one piece. `rank` is the piece's place among those of its step."""

    step: int
    rank: int
    values: dict[Key, Any]
    holes: Holes | None

    def as_group(self, segment: Segment, is_skipped: bool = False) -> tuple[Group, Outputs]:
        """The result in the form that mergers take, as that of a piece of this segment."""
        index, holes = segment.indices(self.step)[self.rank], self.holes
        holes = holes and holes._replace(window=segment.job.plans[0].piece(index).window)
        group = Group(segment.job, [index], [Read(index, {}, is_skipped, holes)], {})
        return group, Outputs({key: [value] for key, value in self.values.items()}, {}, {})


class Results:
    """The results of the latest steps.

    Attributes:
        sample: The first result, which shows the outputs' forms. If every piece was skipped, one runs to give it.
    """

    def __init__(self, model: Model, workers: Workers | None) -> None:
        self.model, self._workers = model, workers
        self._by_step: dict[int, list[Result]] = {}
        self._extents: dict[int, range | None] = {}  # None if a step has run on cells that had not come yet.
        self.sample: Any = None

    def run(self, segment: Segment, steps: Iterable[int], seen: int) -> None:
        """Run the pieces of these steps. `seen` is the number of the stream's cells that are real."""
        places = {index: (step, rank) for step in steps for rank, index in enumerate(segment.indices(step))}
        for step, _ in places.values():
            self._by_step[step], extent = [], segment.extent(step)
            self._extents[step] = extent if extent.stop <= seen else None

        def keep(group: Group, outputs: Outputs) -> None:
            columns = {key: group.apart(outputs, key) for key in outputs.keys}
            for member, index in enumerate(group.indices):
                values = {key: private_copy(column[member]) for key, column in columns.items()}
                result = Result(*places[index], values, group.holes(member))
                self.sample = self.sample or result
                if not group.is_skipped:
                    self._by_step[result.step].append(result)

        indices: Any = sorted(places)
        indices = range(indices[0], indices[-1] + 1) if indices[-1] - indices[0] < len(indices) else indices
        try:
            with contextlib.closing(Pieces(segment.job, indices, needs_shapes=self.sample is None)) as pieces:
                Sweep(pieces, self.model, [], InMemory(), keep).run(self._workers)
        except Exception as error:
            if offset := segment.job.offset[1]:
                error.add_note(f"fe_slicing: Pieces and cells are counted from cell {offset:,} of the stream.")
            raise

    def has(self, segment: Segment, step: int) -> bool:
        """Whether a step has run on the cells that it has in this segment. The stream's end may have changed those."""
        return self._extents.get(step) == segment.extent(step)

    def of(self, steps: Iterable[int]) -> Iterator[Result]:
        return (result for step in steps for result in self._by_step.get(step, ()))

    def drop_before(self, first: int) -> None:
        for step in [step for step in self._by_step if step < first]:
            del self._by_step[step], self._extents[step]

    def stand_in(self, segment: Segment, step: int) -> tuple[Group, Outputs]:
        """A skipped piece of this step, with a result that shows the shapes."""
        if len(segment.extent(step)) != segment.route.pace.window:  # The last pieces may have a length of their own.
            self.sample = None
            self.run(segment, [step], 0)
        return self.sample._replace(step=step).as_group(segment, is_skipped=True)
