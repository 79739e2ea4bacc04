"""The outputs that have a row for each piece or for each object."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from fe_slicing import nest
from fe_slicing.config._arguments import Key
from fe_slicing.engine._mergers import Mergers
from fe_slicing.errors import SlicingError, blaming
from fe_slicing.geometry._plan import Plan
from fe_slicing.merge._base import Merger, StreamView
from fe_slicing.merge._keyed import leaf_merger
from fe_slicing.slicer._keys import KeyedSlicer
from fe_slicing.streams._results import Result
from fe_slicing.streams._segments import Segment


class Rows:
    """Gives the rows of the outputs in `owners` as they become final. `sample` is a result that shows their forms."""

    def __init__(self, segment: Segment, sample: Result, owners: Mapping[Key, KeyedSlicer]) -> None:
        self._segment, self._owners = segment, owners
        self._joining = {key: owner for key, owner in owners.items() if not owner.takes_records}
        self._per_step = len(segment.indices(0))
        if self._joining and segment.indices(0)[-1] >= self._per_step:
            raise SlicingError(
                f"{next(iter(self._joining.values())).name} keeps the order of the pieces, but a stream runs them in "
                "another order than a call does, since an axis before the stream's is cut too. Leave that axis whole."
            )
        self._mergers = Mergers(segment.job, owners)
        self._mergers.add(*sample.as_group(segment, is_skipped=True))
        self._empty = self._mergers.results()
        self._view = StreamView(*self._seen_from(segment), self._local)
        self._records = {key: self._mergers.open(key, view=self._view) for key in owners if key not in self._joining}
        for key, merger in self._records.items():
            if type(leaf_merger(merger)).take_final is Merger.take_final:
                raise SlicingError(
                    f"stream cannot use {owners[key].name}, whose merger does not say which objects are final. "
                    "Implement Merger.take_final."
                )
        self._started = False
        self._new: dict[Key, Any] = {}

    def _seen_from(self, segment: Segment) -> tuple[Plan, tuple[int, int], range]:
        first = segment.steps.start and segment.steps.start + segment.route.pace.displaced
        indices = range(first * self._per_step, segment.steps.stop * self._per_step)
        return segment.job.plans[0], segment.job.offset, indices

    def _local(self, index: int) -> int:
        """A piece's index in the segment. Earlier pieces count as in its first step, and -1 as in its last."""
        (step, rank), steps = divmod(index, self._per_step), self._segment.steps
        return self._segment.indices(steps[-1] if step < 0 else max(step, steps.start))[rank]

    def add(self, segment: Segment, results: Sequence[Result]) -> None:
        self._segment, joining = segment, Mergers(segment.job, self._joining)
        self._view.plan, self._view.offset, self._view.indices = self._seen_from(segment)
        for result in results:
            self._started = True
            if self._joining:
                joining.add(*result.as_group(segment))
            for key, merger in self._records.items():
                merger.add(result.step * self._per_step + result.rank, result.values[key])
        self._new = joining.results()

    def take(self, stop: int | None) -> tuple[dict[Key, Any], bool]:
        """The rows that no piece from the input's cell `stop` on can change, or all; and whether there are any."""
        found, self._new = self._new, {}
        for key, merger in self._records.items() if self._started else ():
            with blaming(f"{self._owners[key].name}, key {key!r}"):
                final = leaf_merger(merger).take_final(self._segment.route.axis, stop)
            if final is not None:
                found[key] = nest.map_leaves(self._mergers.entry_at_home, final)
        rows = {key: found[key] if key in found else copy.deepcopy(self._empty[key]) for key in self._owners}
        return rows, bool(found)
