"""The loop: cut a group, call the model, merge the result, let it go."""

import contextlib
import logging
import math
from collections.abc import Callable, Iterator
from typing import Any

from fe_slicing import nest
from fe_slicing.backend._heap import keep_freed_memory
from fe_slicing.backend._places import shape_of
from fe_slicing.backend._registry import is_out_of_memory, refuse_under_tracing
from fe_slicing.config._arguments import integer
from fe_slicing.engine._feed import Feed, Group, feed_for
from fe_slicing.engine._merging import Merging, Outputs
from fe_slicing.errors import SlicingError
from fe_slicing.slicer._job import Job

logger = logging.getLogger("fe_slicing")

AUTO = "auto"
# "auto" starts from this much input in a call. More no longer speeds a GPU up, and a host that runs out
# of memory tends to kill the process instead of raising.
_AUTO_CELLS = 1 << 22
_AUTO_MOST_PIECES = 256


def parse_slices_per_call(value: Any) -> int | str:
    if isinstance(value, str):
        if value != AUTO:
            raise SlicingError(f"slices_per_call must be a number or 'auto', but got {value!r}.")
        return value
    return integer(value, "slices_per_call", 1)


def run(
    job: Job,
    call: Callable[[Group], Outputs],
    merging: Merging,
    slices_per_call: int | str,
    progress: bool = False,
    period: int = 0,
) -> None:
    """With a `period`, no group reaches across a multiple of that many pieces run."""
    if slices_per_call != 1:
        for cutting in job.cuttings:
            for role in cutting.role.flattened():
                role.slicer._check_joinable()
    feed = feed_for(job)
    size = _first_size(feed) if isinstance(slices_per_call, str) else slices_per_call
    ran = 0
    keep_freed_memory()
    with progress_bar(job.count, "piece", progress) as show:
        while (group := feed.peek(min(size, period - ran % period) if period else size)) is not None:
            try:
                outputs = call(group)
            except Exception as error:
                if slices_per_call != AUTO or len(group.numbers) == 1 or not is_out_of_memory(error):
                    _annotate(error, group)
                    raise
                size = len(group.numbers) // 2
                logger.warning("Out of memory with %d pieces in a call. Going on with %d.", len(group.numbers), size)
                continue
            merging.add(group, outputs)
            feed.advance(group)
            ran += len(group.numbers)
            del outputs  # Or it would stay in memory throughout the next call.
            show(feed.position)
        show(job.count)


def _first_size(feed: Feed) -> int:
    refuse_under_tracing("slices_per_call='auto'", dict(feed.job.data))
    group: Any = feed.peek(1)
    leaves = [leaf for key in feed.job.cut_by for leaf in nest.leaves(group.views(key)[0])]
    cells = sum(math.prod(length or 1 for length in shape_of(leaf)) for leaf in leaves)
    return auto_size(cells)


def auto_size(cells: int) -> int:
    return max(1, min(_AUTO_MOST_PIECES, _AUTO_CELLS // max(1, cells)))


def _annotate(error: Exception, group: Group) -> None:
    first, last, job = group.numbers[0], group.numbers[-1], group.job
    which = f"piece {first}" if first == last else f"pieces {first} to {last}"
    cutting = job.cuttings[0]
    where = ""
    if cutting.plan is not None:
        bounds = (
            f"{part.start}:{part.stop}".replace("None", "") if isinstance(part, slice) else str(part)
            for part in cutting.plan.window(first)
        )
        where = f", {'at' if first == last else 'from'} [{', '.join(bounds)}]"
    error.add_note(f"fe_slicing: raised on {which} of {job.count} (from 0), cut by {cutting.role.name}{where}.")
    if is_out_of_memory(error):
        advice = (
            "One piece does not fit in memory: use smaller pieces."
            if first == last
            else "Lower slices_per_call, or set it to 'auto'."
        )
        error.add_note(f"fe_slicing: {advice}")


@contextlib.contextmanager
def progress_bar(total: int | None, unit: str, on: bool, **options: Any) -> Iterator[Callable[[int], Any]]:
    """Yields a function that takes how many are done."""
    if not on:
        yield lambda done: None
        return
    from tqdm import tqdm

    with tqdm(total=total, unit=unit, **options) as bar:
        yield lambda done: bar.update(done - bar.n)
