"""The loop: cut a group, call the model, merge the result, let it go."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from fe_slicing.backend._registry import is_out_of_memory
from fe_slicing.engine._auto import Halving
from fe_slicing.engine._feed import Group, feed_for
from fe_slicing.engine._merging import Merging, Outputs
from fe_slicing.kernels._heap import keep_freed_memory
from fe_slicing.slicer._job import Job


def run(
    job: Job,
    call: Callable[[Group], Outputs],
    merging: Merging,
    slices_per_call: int | str,
    progress: bool = False,
    period: int = 0,
    halving: Halving | None = None,
    join: str | None = None,
    check_join: Callable[[Group], bool] | None = None,
) -> None:
    """With a `period`, no group reaches across a multiple of that many pieces run. `halving` serves "auto".

    Without a `join`, `check_join` sees each group of several pieces before its call, until it returns True.
    """
    if slices_per_call != 1 and join != "stack":
        for cutting in job.cuttings:
            for role in cutting.role.flattened():
                role.slicer._check_joinable()
    feed = feed_for(job, join)
    check_join = check_join if join is None else None
    auto = halving or Halving({})
    attempt: Callable[[Group], Outputs | None]
    if isinstance(slices_per_call, str):
        auto.start(feed)
        attempt, size = partial(auto.attempt, call), auto.size
    else:
        attempt, size = call, slices_per_call
    ran = 0
    keep_freed_memory()
    with progress_bar(job.count, "piece", progress) as show:
        while (group := feed.peek(min(size, period - ran % period) if period else size)) is not None:
            if check_join is not None and len(group.numbers) > 1 and check_join(group):
                check_join = None
            try:
                outputs = attempt(group)
            except Exception as error:
                _annotate(error, group, auto.is_spoiled)
                raise
            if outputs is None:
                size = auto.size
                continue
            merging.add(group, outputs)
            feed.advance(group)
            ran += len(group.numbers)
            del outputs  # Or it would stay in memory throughout the next call.
            show(feed.position)
        show(job.count)


def _annotate(error: Exception, group: Group, is_spoiled: bool) -> None:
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
    if is_spoiled:
        error.add_note(
            "fe_slicing: Part of this call had already trained, so it cannot be made again with fewer pieces. Give "
            "slices_per_call a number, or every UpdateOp merge_grad='batch'."
        )
    elif is_out_of_memory(error) and first == last:
        error.add_note("fe_slicing: One piece does not fit in memory: use smaller pieces.")
    elif is_out_of_memory(error):
        error.add_note("fe_slicing: Lower slices_per_call, or set it to 'auto'.")


@contextlib.contextmanager
def progress_bar(total: int | None, unit: str, on: bool, **options: Any) -> Iterator[Callable[[int], Any]]:
    """Yields a function that takes how many are done."""
    if not on:
        yield lambda done: None
        return
    from tqdm import tqdm

    with tqdm(total=total, unit=unit, **options) as bar:
        yield lambda done: bar.update(done - bar.n)
