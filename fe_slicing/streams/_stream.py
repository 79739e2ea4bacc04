"""The loop of `Sliced.stream`: take a chunk, run the pieces that it completes, and yield what has become final."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from fe_slicing import nest
from fe_slicing.backend import _dtypes as dtypes
from fe_slicing.backend._gradients import differentiable
from fe_slicing.backend._places import dtype_of, is_array, shape_of
from fe_slicing.engine._auto import Halving
from fe_slicing.engine._call import apply
from fe_slicing.engine._function import Function
from fe_slicing.engine._job import Job
from fe_slicing.engine._sweep import progress_bar
from fe_slicing.errors import SlicingError
from fe_slicing.store._budget import in_words
from fe_slicing.streams._cells import Cells
from fe_slicing.streams._feed import Feed, parse_chunks
from fe_slicing.streams._remainder import check_remainder
from fe_slicing.streams._results import Results
from fe_slicing.streams._rows import Rows
from fe_slicing.streams._segments import Route, Segment, check_slicers, route_of

# A long chunk is worked through in rounds, since the results of a round's pieces are all held at once.
_ROUND_BYTES, _MOST_STEPS = 1 << 24, 256
_COPIES = 3  # A cell is held as the model gave it, merged, and as it is yielded.


def stream(function: Function, call: Callable[..., Any], chunks: Any, axis: int) -> Iterator[Any]:
    """Check the arguments now, and return a generator that does all the work. `call` is the plain call."""
    check_slicers(function.slicers)
    feed = Feed(axis, list(dict.fromkeys(key for own in function.slicers for key in own.cuts)))
    return _results(function, call, parse_chunks(chunks), feed, axis)


def _results(
    function: Function, call: Callable[..., Any], chunks: Iterator[Any], feed: Feed, axis: int
) -> Iterator[Any]:
    with contextlib.ExitStack() as stack:
        show, run = stack.enter_context(progress_bar(None, "cell", function.progress)), None
        for _ in filter(None, map(feed.add, chunks)):
            run = run or _Run(function, feed, route_of(function, feed.as_arguments(feed.arrays(0, 1)), axis), stack)
            while run.advance():
                yield from run.take()
            yield from run.take()
            show(feed.seen)
        if run is not None and run.done:
            run.end()
            yield from run.take(has_ended=True)
        elif run is not None:  # The stream was shorter than one piece.
            yield apply(call, feed.as_arguments(feed.arrays(0, feed.seen)))


class _Run:
    """One stream's progress. No method yields, so no mode that it sets stays on in the caller's code.

    `stack` gets the worker threads, which last as long as the stream does.

    Attributes:
        done: How many steps have run.
    """

    def __init__(self, function: Function, feed: Feed, route: Route, stack: contextlib.ExitStack) -> None:
        self._function, self._feed, self._route, self._pace = function, feed, route, route.pace
        self._job: Job | None = None
        if function.carry is not None:  # Pieces that would overlap at the end are refused now.
            self._segment(0, route.pace.length_for(1) + 1)
        self._stack, self.done, size = stack, 0, function.slices_per_call
        self._most = (size if isinstance(size, int) else 1) * function.thread_count  # The steps in a round.
        self._cells: Cells | None = None
        self._rows: Rows | None = None

    def _segment(self, first: int, length: int) -> Segment:
        segment = Segment(self._function, self._feed, self._route, first, length, self._job)
        self._job = segment.job
        return segment

    @property
    def _first_open(self) -> int:
        """The first step whose cells must be merged again, if the stream ends now."""
        return self._cells.first_open if self._cells else self.done

    @property
    def _first_kept(self) -> int:
        return max(0, min(self.done - 1, self._first_open) - self._pace.lead)

    def advance(self) -> bool:
        """Run one round of the steps that are ready. Returns False if none is."""
        steps = range(self.done, min(self._pace.ready(self._feed.seen), self.done + self._most))
        if steps:
            first = self._first_kept
            segment = self._segment(first, self._pace.length_for(steps.stop - first))
            self._round(segment, steps, steps)
        return bool(steps)

    def end(self) -> None:
        """Run the last pieces, whose places depend on the stream's length."""
        first, feed = self._first_kept, self._feed
        segment = self._segment(first, feed.seen - first * self._pace.step)
        if self._cells is not None:
            check_remainder(self._function, feed, self._pace, self._cells)
        steps = range(min(self._first_open, segment.steps[-1]), segment.steps.stop)
        due = [step for step in steps if step >= self.done or (self._cells and not self._results.has(segment, step))]
        self._round(segment, steps, due)

    def _round(self, segment: Segment, steps: range, due: Sequence[int]) -> None:
        """Run the steps that are `due`, and merge the cells of `steps`."""
        with differentiable(False):
            if not self.done:
                model = replace(self._function.model_for(segment.job), halving=Halving({}))
                self._results = Results(model, self._stack.enter_context(self._function.threads(segment.job)))
            if due:
                self._results.run(segment, due, self._feed.seen)
            if not self.done:
                self._learn(segment)
            if self._cells is not None:
                self._cells.merge(segment, steps)
            if self._rows is not None:
                self._rows.add(segment, list(self._results.of(range(self.done, steps.stop))))
        self.done = max(self.done, steps.stop)

    def _learn(self, segment: Segment) -> None:
        """Sort the outputs by kind, and size the rounds, now that the first result shows what the outputs are."""
        results, pace, memory = self._results, self._pace, self._function.memory
        owners = results.model.owners
        maps = {key: own for key, own in owners.items() if own.can_cut and not own.takes_records}
        if maps:
            self._cells = Cells(segment, results, maps)
        if others := {key: own for key, own in owners.items() if key not in maps}:
            self._rows = Rows(segment, results.sample, others)
        inputs = _bytes_in(self._feed.arrays(0, 1)) * pace.step
        step_bytes = _COPIES * (inputs + _bytes_in(results.sample.values) * len(segment.indices(0)))
        if memory is not None and (need := (pace.lead + 1 + self._most) * step_bytes) > memory:
            raise SlicingError(
                f"memory={in_words(memory)!r} is too small for this stream, which holds a few rows of pieces. Give at "
                f"least memory={in_words(need + 1)!r}, or use smaller pieces."
            )
        room = _ROUND_BYTES if memory is None else min(_ROUND_BYTES, memory - (pace.lead + 1) * step_bytes)
        self._most *= max(1, min(_MOST_STEPS, room // step_bytes) // self._most)

    def take(self, has_ended: bool = False) -> list[Any]:
        """What has become final, in the structure that the model gives, as a list of one; or an empty list."""
        if not self.done:
            return []
        seen, found, is_new = self._feed.seen, dict[Any, Any](), False
        frontier = self._pace.frontier(self.done, seen)
        if self._cells is not None:
            found, is_new = self._cells.take(None if has_ended else min(seen, frontier) if self._pace.blends else seen)
        if self._rows is not None:
            rows, has_rows = self._rows.take(None if has_ended else frontier)
            found, is_new = found | rows, is_new or has_rows
        self._results.drop_before(self._first_kept)
        self._feed.drop_before(self._first_kept * self._pace.step)
        return [self._results.model.call.keys.rebuilt(found)] if is_new else []


def _bytes_in(value: Any) -> int:
    arrays = filter(is_array, nest.leaves(value))
    return sum(math.prod(shape_of(x)) * max(4, dtypes.bits(dtype_of(x)) // 8) for x in arrays)
