"""The one loop: read a group, call the model, merge the result, and hand on the blocks that are final."""

import contextlib
import gc
import itertools
import math
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from fe_slicing.backend._places import Place
from fe_slicing.backend._registry import is_out_of_memory
from fe_slicing.config._arguments import Key, KeyPath
from fe_slicing.engine._auto import Halving
from fe_slicing.engine._group import Group, Prepared
from fe_slicing.engine._job import Job
from fe_slicing.engine._mergers import Blenders, Mergers
from fe_slicing.engine._outputs import Outputs
from fe_slicing.engine._pieces import Pieces
from fe_slicing.engine._sinks import Block, InMemory, Sink
from fe_slicing.engine._state import is_repeatable
from fe_slicing.engine._workers import Workers
from fe_slicing.engine._wrapping import wrapped
from fe_slicing.errors import SlicingError
from fe_slicing.geometry._grid import consecutive
from fe_slicing.geometry._parts import Region
from fe_slicing.kernels._pages import Reserve
from fe_slicing.slicer._keys import KeyedSlicer

_MOST_RETURNS = 3  # How often "auto" goes back over pieces that have run. The last time, it takes them one by one.


@dataclass(frozen=True)
class Model:
    """How a sweep calls the user's function or a Network's ops, and who merges the results.

    Attributes:
        call: Takes a Group and returns its Outputs. With workers, it must also have `prepare`, as `Call` has.
        owners: The slicer that merges each output. It need not be filled in until the first call returns.
        slices_per_call: As in `sliced`.
        home: Where results go, if not where the first cut input is.
        period: No group reaches across a multiple of this many pieces, if it is above 0.
        halving: Finds the size of groups for "auto", if that is to outlast this sweep.
        check_join: If pieces are joined and no `join` was given, sees each group before its call until it returns True.
        blenders: If this job is the model of another, names the slicers there that go on to mix each output.
        memory: The sweep's budget in bytes, which limits the room that is kept for the model in the heap.
        holder: The object from which any state of the model can be reached; or None if calls train it.
        orders: What SourceUnslicers have chosen so far, by output.
    """

    call: Any
    owners: Mapping[Key, KeyedSlicer]
    slices_per_call: int | str = 1
    home: Place | None = None
    period: int = 0
    halving: Halving | None = None
    check_join: Callable[[Group], bool] | None = None
    blenders: Blenders | None = None
    memory: float = math.inf
    holder: Any = None
    orders: dict[KeyPath, Any] = field(default_factory=dict)

    def mergers(self, job: Job, region: Region) -> Mergers:
        return Mergers(job, self.owners, region, self.home, self.blenders, self.orders)


def sweep_into_memory(job: Job, model: Model, workers: Workers | None = None, progress: bool = False) -> dict[Key, Any]:
    """A plain call: every piece into one block. Returns each output, with the input's metadata back on."""
    sink, whole = InMemory(), Block(None, (), range(job.readers[0].count))
    with contextlib.closing(pieces := Pieces(job)), progress_bar(job.count, "piece", progress) as show:
        watch = (lambda group, _: show(bisect_left(pieces.indices, group.indices[-1]) + 1)) if progress else None
        Sweep(pieces, model, [whole], sink, watch).run(workers)
        show(job.count)
    holes = sink.mergers.holes
    return {key: wrapped(job, model.owners[key], key, values, holes) for key, values in sink.values.items()}


class Sweep:
    """Runs each piece once, and merges its result into every block that needs it.

    A block is *open* from its first piece to its last. Then it goes to the sink, and the sweep lets go of it.

    Args:
        pieces: Those that the blocks need.
        model: What is called on them.
        blocks: In the order of their first pieces.
        sink: Gets each block when it is final.
        watch: Is shown each group with its outputs.
    """

    def __init__(
        self,
        pieces: Pieces,
        model: Model,
        blocks: Iterable[Block],
        sink: Sink,
        watch: Callable[[Group, Outputs], Any] | None = None,
    ) -> None:
        job = pieces.job
        if model.slices_per_call != 1 and job.join != "stack":
            for cutter, plan in zip(job.cutters, job.plans, strict=True):
                cutter.check_joinable(plan)
        self._pieces, self._model, self._sink, self._watch = pieces, model, sink, watch
        self._blocks = iter(blocks)
        self._next_block = next(self._blocks, None)
        self._open: deque[tuple[Block, Mergers]] = deque()
        self._check_join = model.check_join if job.join is None and model.slices_per_call != 1 else None
        self._halving = (model.halving or Halving({})) if isinstance(model.slices_per_call, str) else None
        self._size: Any = model.slices_per_call if self._halving is None else self._halving.start(pieces)
        self._ran = self._returns = 0
        self._largest = 0  # The most pieces that one group has had since the sweep began, or last went back.
        self._is_sharing = False  # Whether the sink or `watch` is at work. What those have done cannot be taken back.

    def run(self, workers: Workers | None = None, last: float = math.inf) -> None:
        """Go on to the end; or to the piece with the index `last`, from where it can be run further."""
        while True:
            try:
                return self._run(workers, last)
            except Exception as error:
                if not self._may_go_back(error):
                    if is_out_of_memory(error) and not getattr(error, "__notes__", None):
                        error.add_note(
                            "fe_slicing: Memory ran out outside the model, where pieces are read and merged. Bound "
                            "that with `memory`, or use smaller pieces."
                        )
                    raise
            self._go_back(workers)  # Outside the handler, whose traceback holds the failed group's memory.

    def _may_go_back(self, error: Exception) -> bool:
        """Under "auto", a group may fit in the model and still leave no memory for its merge, or for the next read."""
        if self._halving is None or self._is_sharing or not is_out_of_memory(error):
            return False
        size = min(self._size, self._largest or self._size)
        if self._halving.has_trained_partly or (size == 1 and not self._pieces.holds_several):
            return False
        self._returns += 1
        self._size = 1 if self._returns == _MOST_RETURNS else max(1, size // 2)
        return self._halving.may_start_again(self._largest or size, self._size)

    def _go_back(self, workers: Workers | None) -> None:
        """A merge that has failed half way cannot go on. So the open blocks begin again."""
        if workers is not None:
            workers.abandon()
        blocks = sorted((block for block, _ in self._open), key=lambda block: list(block.indices[:1]))
        self._open.clear()
        self._blocks = itertools.chain(blocks, [] if self._next_block is None else [self._next_block], self._blocks)
        self._next_block = next(self._blocks, None)
        self._pieces.restart(min(self._next_block.indices[:1], default=0) if self._next_block else 0)
        gc.collect()  # A merger that waits for downloads is in a cycle with them.
        self._ran = self._largest = 0
        group = None if self._model.holder is None else self._pieces.peek(1)
        if group is not None and not is_repeatable(self._model.call, group):
            raise SlicingError(
                "Memory ran out while results were merged, so slices_per_call='auto' must run some pieces again. But "
                "the model keeps state from one call to the next. Reset it, and give slices_per_call a number."
            )

    def _run(self, workers: Workers | None, last: float) -> None:
        memo = self._pieces.job.memo
        with contextlib.closing(Reserve({} if memo is None else memo, self._model.memory)) as reserve:
            call = partial(reserve.watched, self._model.call)
            while self.step(call, workers, last):
                pass
        if workers is not None:
            workers.finish()
        self._hand_on(last)

    def step(self, call: Callable[[Group], Outputs], workers: Workers | None = None, last: float = math.inf) -> bool:
        """Read the next group, and give it to `call` or to the workers. Returns False if there is none."""
        period = self._model.period
        group = self._pieces.peek(min(self._size, period - self._ran % period) if period else self._size, last)
        if group is None:
            return False
        self._largest = max(self._largest, len(group.indices))
        if self._check_join is not None and self._check_join(group):
            self._check_join = None
        if workers is not None:
            self._submit(workers, group)
        elif not self._call_and_merge(call, group):
            return True  # The same pieces come again, in a smaller group.
        self._pieces.advance(group)
        self._ran += len(group.indices)
        return True

    def _call_and_merge(self, call: Callable[[Group], Outputs], group: Group) -> bool:
        """Returns False if the call ran out of memory, and its pieces are to be run in smaller groups."""
        halving = self._halving
        try:
            outputs = call(group) if halving is None else halving.attempt(call, group)
        except (Exception, KeyboardInterrupt) as error:
            _annotate(error, group, halving is not None and halving.has_trained_partly)
            raise
        if outputs is None:
            self._size = min(self._size, len(group) // 2)
            return False
        self.merge(group, outputs)
        del outputs  # Finishing a block takes memory too.
        self._hand_on(group.indices[-1])
        return True

    def merge(self, group: Group, outputs: Outputs) -> None:
        """Add a group's results to the blocks that need them."""
        if self._watch is not None:
            self._is_sharing = True
            self._watch(group, outputs)
            self._is_sharing = False
        if self._next_block is not None:
            self._open_blocks(group.indices[-1])
        for block, mergers in self._open:
            if not block.region:
                mergers.add(group, outputs)
                continue
            for members in _members_among(group.indices, block.indices):
                mergers.add(group, outputs, members)

    def _open_blocks(self, index: float) -> None:
        """Open the blocks whose first piece is this one, or an earlier one."""
        while (block := self._next_block) is not None and (not block.indices or block.indices[0] <= index):
            self._open.append((block, self._model.mergers(self._pieces.job, block.region)))
            self._next_block = next(self._blocks, None)

    def _hand_on(self, index: float) -> None:
        """Give the sink the blocks that need no piece after this one."""
        if self._next_block is not None:
            self._open_blocks(index)
        for _ in range(len(self._open)):
            block, mergers = self._open[0]
            if block.indices and block.indices[-1] > index:
                self._open.rotate(-1)
                continue
            values = mergers.results()
            self._open.popleft()
            self._is_sharing = True
            self._sink.write(block, values, mergers)
            self._is_sharing = False
            del values

    def _submit(self, workers: Workers, group: Group) -> None:
        prepared = self._prepared(group)
        workers.submit(prepared, partial(self._follow_up, workers, group, prepared.outputs_of))
        if self._pieces.must_merge_after(group.indices[-1]):
            workers.finish()

    def _follow_up(self, workers: Workers, group: Group, outputs_of: Any, output: Callable[[], Any]) -> None:
        """Merge a worker's result. Later groups have been read by now, so one that ran out of memory is halved here."""
        if not self._call_and_merge(lambda _: outputs_of(output), group):
            for half in group.halves():
                prepared = self._prepared(half)
                self._follow_up(workers, half, prepared.outputs_of, partial(workers.alone, prepared))

    def _prepared(self, group: Group) -> Prepared:
        try:
            return self._model.call.prepare(group)
        except (Exception, KeyboardInterrupt) as error:
            _annotate(error, group, False)
            raise


def _members_among(indices: Sequence[int], needed: Sequence[int]) -> list[slice]:
    """The runs of a group's members whose `indices` are among the `needed` ones. Both ascend."""
    start, stop = bisect_left(needed, indices[0]), bisect_left(needed, indices[-1] + 1)
    if isinstance(indices, range) and isinstance(needed, range):
        return [slice(needed[start] - indices.start, needed[stop - 1] + 1 - indices.start)] if start < stop else []
    near = set(needed[start:stop])
    members = [member for member, index in enumerate(indices) if index in near]
    return [slice(members[run.start], members[run.stop - 1] + 1) for run in consecutive(members)]


def _annotate(error: BaseException, group: Group, has_trained_partly: bool) -> None:
    first, last, reader = group.indices[0], group.indices[-1], group.job.readers[0]
    which = f"piece {first}" if first == last else f"pieces {first} to {last}"
    where = ""
    with contextlib.suppress(SlicingError, TypeError):  # Not every plan says where its pieces lie.
        bounds = (
            f"{part.start}:{part.stop}".replace("None", "") if isinstance(part, slice) else str(part)
            for part in reader.plan.window(first)
        )
        where = f", {'at' if first == last else 'from'} [{', '.join(bounds)}]"
    error.add_note(f"fe_slicing: raised on {which} of {len(reader.plan)} (from 0), cut by {reader.name}{where}.")
    if has_trained_partly:
        error.add_note(
            "fe_slicing: Part of this call had already trained, so it cannot be made again with fewer pieces. Give "
            "slices_per_call a number, or every UpdateOp merge_grad='batch'."
        )
    elif is_out_of_memory(error) and first == last:
        error.add_note("fe_slicing: One piece does not fit in memory: use smaller pieces, or fewer workers or devices.")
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
