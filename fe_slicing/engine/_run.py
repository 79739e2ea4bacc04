"""The loop: read a group, call the model, merge the result, let it go."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from fe_slicing import nest
from fe_slicing.backend._places import Place
from fe_slicing.backend._registry import find, is_out_of_memory
from fe_slicing.config._arguments import Key
from fe_slicing.engine._auto import Halving
from fe_slicing.engine._blenders import Blenders
from fe_slicing.engine._group import BatchReader, Group
from fe_slicing.engine._outputs import Outputs, rows_each
from fe_slicing.engine._reducing import CheckedMerger, check_reduction, cuts_of
from fe_slicing.engine._workers import Workers
from fe_slicing.engine._wrapping import wrapped
from fe_slicing.errors import MissingKeyError, SlicingError
from fe_slicing.geometry._parts import Placement
from fe_slicing.geometry._plan import Plan
from fe_slicing.geometry._reader import Data, ReadOptions
from fe_slicing.kernels._heap import keep_freed_memory
from fe_slicing.merge._base import MergeContext, Merger, in_run
from fe_slicing.merge._nested import blended
from fe_slicing.slicer._keys import KeyedSlicer, skipped_fill
from fe_slicing.slicer._loose_rows import LooseRows
from fe_slicing.slicer._plain import make_merger


@dataclass(frozen=True)
class RunOptions:
    """How one batch is run.

    Attributes:
        reading: How its pieces are read.
        slices_per_call: As in `sliced`; and likewise `join`, `origin` and `progress`.
        home: Where results go, if not where the first cut input is.
        period: No group reaches across a multiple of this many pieces, if it is above 0.
        halving: Finds the size of groups for "auto", if that is to outlast this batch.
        check_join: Sees each group before its call, until it returns True.
        note: In a block of `store`, mergers call it to say how the whole output is laid out.
        opened: Is shown each output's merger.
        watch: Is shown each group with its outputs, before they are merged.
        needs_shapes: If every piece is skipped, one still runs to show what the outputs are. Else there are none.
        workers: The threads that call the model, if not this one. The call must then have `Call.in_steps`.
        blenders: If this run is the model of another, names the slicers there that mix an output, and that average it.
    """

    reading: ReadOptions
    slices_per_call: int | str = 1
    join: str | None = None
    origin: str | None = None
    progress: bool = False
    home: Place | None = None
    period: int = 0
    halving: Halving | None = None
    check_join: Callable[[Group], bool] | None = None
    note: Callable[[Key, Placement], Any] | None = None
    opened: Callable[[Key, Merger], Any] | None = None
    watch: Callable[[Group, Outputs], Any] | None = None
    needs_shapes: bool = True
    workers: Workers | None = None
    blenders: Blenders | None = None


def parse_origin(value: Any) -> str | None:
    if value is not None and not (isinstance(value, str) and value):
        raise TypeError(f"origin must be the name under which the model gets it, such as 'origin', but got {value!r}.")
    return value


def run(
    slicers: Sequence[KeyedSlicer],
    data: Data,
    call: Callable[[Group], Outputs],
    owners: Mapping[Key, KeyedSlicer],
    options: RunOptions,
    plans: Sequence[Plan] | None = None,
    then: Callable[[dict[Key, Any]], Any] | None = None,
) -> Any:
    """Run `call` on every group of a batch, and return the merged outputs.

    `owners` says which of `slicers` merges each output, by the time that the first call returns. `plans` are given
    when the batch has been planned already. With `then`, the outputs go to that instead. It may be called later, so
    that the workers can go on to the next batch meanwhile.
    """
    batch = BatchReader(slicers, data, options.reading, options.join, options.origin, plans)
    mergers, workers = _Mergers(batch, owners, options), options.workers
    if batch.count:  # Else no piece touches this block of `store`.
        keep_freed_memory()
        with contextlib.closing(batch), progress_bar(batch.count, "piece", options.progress) as show:
            _Loop(batch, call, mergers, options, show).through_all()
            if workers is not None and then is None:
                workers.finish()
            show(batch.count)
    if then is None:
        return mergers.results()
    return then(mergers.results()) if workers is None else workers.after(lambda: then(mergers.results()))


class _Loop:
    """Takes a batch's groups from its reader, through the model, to its mergers."""

    def __init__(
        self,
        batch: BatchReader,
        call: Callable[[Group], Outputs],
        mergers: "_Mergers",
        options: RunOptions,
        show: Callable[[int], Any],
    ) -> None:
        if options.slices_per_call != 1 and options.join != "stack":
            for slicer, reader in zip(batch.cutters, batch.readers, strict=True):
                slicer.check_joinable(reader.plan)
        self._batch, self._call, self._mergers, self._options, self._show = batch, call, mergers, options, show
        self._halving = (options.halving or Halving({})) if isinstance(options.slices_per_call, str) else None
        batch.follow_sources()
        self._size: Any = options.slices_per_call if self._halving is None else self._halving.start(batch)

    def through_all(self) -> None:
        batch, options, ran = self._batch, self._options, 0
        check_join, period = options.check_join if options.join is None else None, options.period
        while (group := batch.peek(min(self._size, period - ran % period) if period else self._size)) is not None:
            if group.is_skipped and not options.needs_shapes:
                return
            if check_join is not None and check_join(group):
                check_join = None
            if options.workers is not None:
                self._submit(options.workers, group)
            elif not self._merged(self._call, group):
                continue
            batch.advance(group)
            if period:
                ran += len(group)

    def _merged(self, call: Callable[[Group], Outputs], group: Group) -> bool:
        """False if the call ran out of memory, and its pieces are to be run in smaller groups."""
        halving = self._halving
        try:
            outputs = call(group) if halving is None else halving.attempt(call, group)
        except (Exception, KeyboardInterrupt) as error:
            _annotate(error, group, halving is not None and halving.has_trained_partly)
            raise
        if outputs is None:
            self._size = min(self._size, len(group) // 2)
            return False
        if self._options.watch is not None:
            self._options.watch(group, outputs)
        self._mergers.add(group, outputs)
        if self._options.progress:
            self._show(group.positions[-1] + 1)
        return True

    def _submit(self, workers: Workers, group: Group) -> None:
        call, outputs_of = self._in_steps(group)
        workers.submit(call, partial(self._follow_up, workers, group, outputs_of))
        if self._batch.must_merge_after(group):
            workers.finish()

    def _follow_up(
        self,
        workers: Workers,
        group: Group,
        outputs_of: Callable[[Callable[[], Any]], Outputs],
        output: Callable[[], Any],
    ) -> None:
        """Later groups have been read by now, so one that ran out of memory is divided where it is."""
        if not self._merged(lambda _: outputs_of(output), group):
            for half in group.halves():
                call, outputs_of_half = self._in_steps(half)
                self._follow_up(workers, half, outputs_of_half, partial(workers.alone, call))

    def _in_steps(self, group: Group) -> tuple[Callable[[], Any], Callable[[Callable[[], Any]], Outputs]]:
        try:
            return self._call.in_steps(group)  # type: ignore[attr-defined]
        except (Exception, KeyboardInterrupt) as error:
            _annotate(error, group, False)
            raise


class _Mergers:
    """The merger of each output, made when the first call has shown what the outputs are."""

    def __init__(self, batch: BatchReader, owners: Mapping[Key, KeyedSlicer], options: RunOptions) -> None:
        self._batch, self._owners, self._options = batch, owners, options
        self._home = options.home or batch.place
        self._mergers: dict[Key, tuple[Merger, int]] | None = None
        self._loose = LooseRows({})
        self._in_hand: list[Any] = []  # The group being merged, and its outputs.

    def _opened(self, key: Key, owner: KeyedSlicer) -> tuple[Merger, int]:
        """The merger, and the number of the reader whose indices it goes by."""
        batch, reading, first = self._batch, self._options.reading, self._batch.readers[0].plan
        number = batch.number_of(owner)
        context = MergeContext(
            key=key,
            count=len(first),
            may_skip=bool(batch.skippers),
            weight=partial(_weight, self._in_hand, owner.weight_key, key, number or 0),
            fill=skipped_fill(batch.skippers, key),
            gradients=reading.gradients,
        )
        context = in_run(context, first, self._home, reading.blocks, self._options.note)
        if self._options.blenders is not None:
            context = blended(context, *self._options.blenders(key))
        if number is not None:
            return make_merger(batch.cutters[number], batch.readers[number].plan, context), number
        merger = make_merger(owner, None, context)
        check = check_reduction(owner, key, cuts_of(batch), self._owners.values())
        return merger if check is None else CheckedMerger(merger, check), 0

    def add(self, group: Group, outputs: Outputs) -> None:
        if self._mergers is None:
            self._mergers = {key: self._opened(key, self._owners[key]) for key in outputs.keys if key in self._owners}
            self._loose = LooseRows({key: self._owners[key] for key in self._mergers})
        self._in_hand[:] = group, outputs
        for key, (merger, number) in self._mergers.items():
            indices = group.indices(number)
            if group.is_skipped:
                merger.all_skipped(indices[0], group.apart(outputs, key)[0])
            elif len(indices) == 1 and key in outputs.apart:
                merger.add(indices[0], outputs.apart[key][0])
            elif key in outputs.joined and all(map(find, nest.leaves(value := outputs.joined[key]))):
                merger.add_group(indices, value, rows_each(value, len(indices), group.stacks))
            else:
                for index, value in zip(indices, group.apart(outputs, key), strict=True):
                    merger.add(index, value)
        self._in_hand.clear()
        if self._loose.pairs and not group.is_skipped:
            self._loose.note(partial(group.apart, outputs))

    def results(self) -> dict[Key, Any]:
        mergers = self._mergers or {}
        if self._options.opened is not None:
            for key, (merger, _) in mergers.items():
                self._options.opened(key, merger)
        results = {key: nest.map_leaves(self._at_home, merger.result()) for key, (merger, _) in mergers.items()}
        self._loose.check(results)
        return {key: wrapped(self._batch, self._owners[key], key, result) for key, result in results.items()}

    def _at_home(self, leaf: Any) -> Any:
        backend, home = find(leaf), self._home
        if (
            backend is not None
            and backend is not home.backend
            and backend.is_live(leaf, self._options.reading.gradients)
        ):
            return leaf  # Another framework could not carry its gradient.
        return home.put(leaf, ours=True)


def _weight(in_hand: Sequence[Any], named: Key | None, key: Key, number: int, index: int) -> Any:
    """How much a piece of the group in hand counts in the mean of `key`. `named` is the key that says so, if any."""
    if not in_hand or index not in (indices := in_hand[0].indices(number)):
        return 1.0
    (group, outputs), member = in_hand, indices.index(index)
    if named is None:
        return outputs.weights[key][member] if key in outputs.weights else group.weight(member)
    if named in outputs.keys:
        return group.apart(outputs, named)[member]
    if named not in group.batch.data:
        raise MissingKeyError(
            f"weight={named!r} is neither an output nor an input; the keys are {[*outputs.keys, *group.batch.data]}. "
            "Correct it."
        )
    return group.view(named, member) if named in group.batch.cut_by else group.batch.data[named]


def _annotate(error: BaseException, group: Group, has_trained_partly: bool) -> None:
    first, last, reader = group.indices()[0], group.indices()[-1], group.batch.readers[0]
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
