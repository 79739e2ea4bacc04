"""Planning a stream one segment at a time.

A *segment* is the latest stretch of the stream, from a multiple of the pieces' step. Apart from its first few, its
pieces lie just where the whole input's would. So it can be resolved and merged like any other input.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple, NoReturn

from fe_slicing import nest
from fe_slicing.backend._places import shape_of
from fe_slicing.engine._function import Function
from fe_slicing.engine._job import Job
from fe_slicing.engine._keys import with_arguments
from fe_slicing.errors import SlicingError, blaming
from fe_slicing.geometry._boxes import tiling_of
from fe_slicing.geometry._nested import touching
from fe_slicing.geometry._pace import Pace
from fe_slicing.geometry._parts import LevelRegion, Region
from fe_slicing.geometry._plan import levels_of
from fe_slicing.geometry._reader import Data
from fe_slicing.slicer._hooks import STREAMING
from fe_slicing.slicer._keys import KeyedSlicer
from fe_slicing.streams._feed import Feed

_INNER = "Put it in an inner sliced(...), as the model."


class Route(NamedTuple):
    """How the slicers cut the stream's axis.

    Attributes:
        axis: That axis in the first array.
        level: The depth of the level that cuts it.
        number: Its place among the axes which that level cuts.
    """

    axis: int
    level: int
    number: int
    pace: Pace


def check_slicers(slicers: Sequence[KeyedSlicer]) -> None:
    """Refuse what is known not to work before any chunk has come."""
    for part in (part for slicer in slicers for part in slicer.parts):
        if part.masks:
            raise SlicingError(
                f"stream cannot use {part.name}, whose mask spans a whole input. Give the slicer a skip."
            )
        if part.links or (part.can_cut and not part.levels and not part.cuts_by_plan):
            raise SlicingError(f"stream cannot use {part.name}, which needs the whole input at once. {_INNER}")
        if part.declared.names:
            raise SlicingError("stream takes bare arrays, whose axes have no names. Give the windows by position.")
        if not (part.can_cut or part.declared.drops or part.takes_records or gives_rows(part)):
            raise SlicingError(
                f"stream cannot use {part.name}, whose result is not final until the last piece has run. Keep each "
                "piece's value with StackUnslicer, or discard that output with DropUnslicer."
            )


def gives_rows(slicer: KeyedSlicer) -> bool:
    """Whether it is an unslicer that only joins the pieces' results, so that each is final at once."""
    is_built_in = slicer.merge_style == STREAMING and not slicer.has_own_merger
    return is_built_in and (slicer.declared.stacks or slicer.declared.reduction == "concat")


def route_of(function: Function, data: Data, axis: int) -> Route:
    slicers = with_arguments(function.slicers, data)
    cutters = [own for own in slicers if own.cuts]
    if uncut := [key for key in data if not any(key in own.cuts for own in cutters)]:
        raise SlicingError(f"The chunks have the key {uncut[0]!r}, which no slicer cuts. Add it to `slice`.")
    # Only a tile's core is kept. But `skip` and an unslicer see all of a piece, so then all of it must be real.
    sees_all = any(value is not None for value in function.nodata.values()) or any(
        part.skips or part.reorderers or not (part.can_cut or part.declared.drops)
        for own in slicers
        for part in own.parts
    )
    ranks = (len(shape_of(nest.leaves(data[own.cuts[0]])[0])) for own in cutters)
    routes = [_route(own, axis % rank, rank, sees_all) for own, rank in zip(cutters, ranks, strict=True)]
    if len({route[1:] for route in routes}) > 1:
        raise SlicingError("stream needs slicers that run side by side to cut its axis alike. Use one for all keys.")
    return routes[0]


def _route(cutter: KeyedSlicer, axis: int, rank: int, sees_all: bool) -> Route:
    axes = list(range(rank))  # Those of the input that the pieces of the levels so far have.
    for depth, level in enumerate(cutter.cutters):
        cut = {axes[at]: at for at in level.declared.cut_sizes() if -len(axes) <= at < len(axes)}
        if not level.plans_by_shape or not cut or level.cuts != cutter.cuts:
            raise SlicingError(
                f"stream cannot tell where {level.name} will cut before the input has ended. Cut the stream's axis "
                "with SlidingSlicer, HaloSlicer, ConcatSlicer or AxisSlicer, and nest any other slicer inside that."
            )
        if axis in cut:
            with blaming(level.name):
                return Route(axis, depth, list(cut).index(axis), level.declared.pace(cut[axis], sees_all))
        if level.declared.is_tiling:
            break
        axes = [own for own in axes if cut.get(own) not in level.declared.dropped_axes]
    raise SlicingError(
        f"The stream runs along axis {axis} of {rank} (from 0), which {level.name} does not cut. Have it cut that "
        "axis, by its window or its own `axis`; or pass the stream's axis, as in stream(chunks, axis=0)."
    )


class Segment:
    """The job for a stretch of the stream. Steps are numbered from the start of the whole stream.

    It starts with the step `first`, and has `length` cells. `like` is the job of the segment before, if there is one.

    Attributes:
        steps: Those that it has.
        axis: Its pieces along the stream's axis, numbered from 0.
    """

    def __init__(self, function: Function, feed: Feed, route: Route, first: int, length: int, like: Job | None) -> None:
        self.route, offset = route, first * route.pace.step
        data = feed.as_arguments(feed.arrays(offset, offset + length))
        job = function.resolve(data, bound_for=None, seed=_refuse_plan, on_read=_refuse_plan)
        like = like or job  # The model knows its outputs' slicers by identity, so all segments must share those.
        self.job: Job = replace(job, slicers=like.slicers, numbers=like.numbers, offset=(route.axis, offset))
        self._levels = levels_of(job.plans[0])
        self.axis: Any = tiling_of(self._levels[route.level][0]).whole_axes[route.number]
        self.steps = range(first, first + self.axis.count)
        self._indices: dict[int, Sequence[int]] = {}

    def local(self, steps: range) -> range:
        return range(steps.start - self.steps.start, steps.stop - self.steps.start)

    def region(self, steps: range, overlaps: Sequence[bool] = ()) -> Region:
        """The cells that these steps own. `overlaps` says for each level whether neighbours count for those too."""
        owned, flags = {self.route.number: self.local(steps)}, overlaps or [False] * len(self._levels)
        return tuple(LevelRegion(at, owned if at == self.route.level else {}, own) for at, own in enumerate(flags))

    def indices(self, step: int) -> Sequence[int]:
        """The pieces of one step. There are several if other axes are cut too."""
        if step not in self._indices:
            self._indices[step] = touching(self.job.plans[0], self.region(range(step, step + 1)))
        return self._indices[step]

    def extent(self, step: int) -> range:
        """The cells of the stream that the pieces of a step hold, with any padding."""
        start = self.job.offset[1] + self.axis.start(number := step - self.steps.start)
        return range(start, start + self.axis.size(number))


def _refuse_plan() -> NoReturn:
    raise SlicingError(f"stream plans its pieces more than once, so a plan must not be random or read data. {_INNER}")
