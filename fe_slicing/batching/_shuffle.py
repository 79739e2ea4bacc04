"""`shuffle_batch`: threads that fill a BatchQueue, behind a plain iterator."""

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import compress
from typing import Any

import numpy as np

from fe_slicing import nest
from fe_slicing.backend import _registry as registry
from fe_slicing.backend import to_number
from fe_slicing.batching import _checks as checks
from fe_slicing.batching._collate import private
from fe_slicing.batching._queue import BatchQueue
from fe_slicing.batching._streams import Rows, iterate, unbatch
from fe_slicing.errors import QueueClosed, SlicingError

_END = object()


def shuffle_batch(
    elements: Iterable[Any],
    batch_size: int,
    capacity: int,
    min_after_dequeue: int,
    *,
    keep_input: Callable[[Any], Any] | bool | Sequence[bool] | None = None,
    enqueue_many: bool = False,
    shapes: Any = None,
    allow_smaller_final_batch: bool = False,
    num_threads: int = 1,
    seed: int | None = None,
    shuffle: bool = True,
) -> Iterator[Any]:
    """Shuffled batches from a stream, which background threads read ahead.

    An exception in the stream reaches the consumer. Closing or dropping the iterator stops the threads.

    Args:
        elements: Any iterable.
        batch_size: The elements in a batch.
        capacity: The most elements that the queue holds, unless a batch and `min_after_dequeue` together need more. It
            must exceed `min_after_dequeue`.
        min_after_dequeue: How many elements stay behind to be mixed with later ones.
        keep_input: A function that says whether to keep an element, or one bool for all elements. With `enqueue_many`
            it may also be a vector, with a bool for each row of a batch.
        enqueue_many: The iterable yields batches, to be split into elements.
        shapes: The shape that an element must have, or a nest of shapes like an element. None stands for any length.
        allow_smaller_final_batch: Give out the last elements too, instead of dropping them.
        num_threads: How many threads feed the queue.
        seed: Makes the batches repeatable.
        shuffle: If False, keep the order.

    Example:
        >>> batches = fs.shuffle_batch(range(6), 4, 8, 2, allow_smaller_final_batch=True, seed=0)
        >>> sorted(np.concatenate(list(batches)).tolist())
        [0, 1, 2, 3, 4, 5]
    """
    queue = BatchQueue(capacity, shuffle=shuffle, min_after_dequeue=min_after_dequeue, seed=seed, shapes=shapes)
    size = checks.count(batch_size, "batch_size")
    threads = checks.count(num_threads, "num_threads", 1, checks.MOST_THREADS)
    keep, flags = (keep_input, True) if keep_input is None or callable(keep_input) else (None, keep_input)
    source = _source(elements, enqueue_many, flags)
    # With a seed, the queue is filled in order and drawn from only when it is full, so that the batches do not depend
    # on the threads' timing.
    is_repeatable = shuffle and seed is not None
    wait_for = max(size + min_after_dequeue, capacity if is_repeatable else 0)
    producers = _Producers(source, queue, keep, threads, in_order=is_repeatable or not shuffle)
    return producers.batches(size, 1 if allow_smaller_final_batch else size, wait_for)


def _source(elements: Iterable[Any], enqueue_many: bool, keep_input: Any) -> Iterator[Any]:
    """The single elements that `keep_input`, a bool or a vector of them, lets through."""
    flags = np.asarray(keep_input if registry.find(keep_input) is None else to_number(keep_input))
    if flags.dtype != bool:
        raise TypeError(f"keep_input must be a function of an element, or a bool, but got {keep_input!r}.")
    if flags.ndim > bool(enqueue_many):
        raise SlicingError(
            f"keep_input has shape {flags.shape}. Give one bool; or, with enqueue_many=True, one for each row."
        )
    if flags.ndim and flags.any():
        return _kept_rows(iterate(elements, "elements"), flags.tolist())
    source = unbatch(elements) if enqueue_many else iterate(elements, "elements")
    # If nothing is kept, do not read the source, since an endless source would be read for ever.
    return source if flags.any() else iter(())


def _kept_rows(batches: Iterator[Any], flags: list[bool]) -> Iterator[Any]:
    for rows in map(Rows, batches):
        if rows.left != len(flags):
            raise SlicingError(
                f"keep_input has {len(flags)} bools, but a batch has {rows.left} rows. For batches of several lengths, "
                "give a function of an element."
            )
        yield from compress(rows.elements(), flags)


class _Producers:
    """`count` threads that move elements from `source` to `queue`. With `in_order`, they enqueue in turns."""

    def __init__(
        self, source: Iterator[Any], queue: BatchQueue, keep: Callable[[Any], Any] | None, count: int, in_order: bool
    ) -> None:
        self._source, self._queue, self._keep, self._running = source, queue, keep, count
        self._takes_turns = in_order and count > 1
        self._latest_turn: threading.Event | None = None
        self._lock = threading.Lock()
        self._error: BaseException | None = None

    def batches(self, size: int, fewest: int, wait_for: int) -> Iterator[Any]:
        threads = [
            threading.Thread(target=self._produce, name="fe_slicing-producer", daemon=True)
            for _ in range(self._running)
        ]
        try:
            for thread in threads:
                thread.start()
            with contextlib.suppress(QueueClosed):
                while True:
                    yield self._queue._dequeue(size, fewest, wait_for, None)
            if self._error is not None:
                raise self._error
        finally:
            self._queue.close()
            for thread in threads:
                if thread.is_alive() and thread is not threading.current_thread():
                    thread.join(1)  # A thread that is blocked in the source ends when the source returns.

    def _pass_one(self) -> bool:
        """Move an element to the queue, or return False at the end of the source."""
        with self._lock:
            # Copy while holding the lock, since the source may reuse its buffer when the next thread reads.
            element = nest.map_leaves(private, next(self._source, _END))
            if element is _END:
                return False
            earlier, turn = self._latest_turn, threading.Event() if self._takes_turns else None
            self._latest_turn = turn
        try:
            try:
                is_kept = self._keep is None or self._keep(element)
            finally:
                if earlier is not None:
                    earlier.wait()
            if is_kept:
                self._queue.enqueue(element)
        except BaseException as error:
            # Close the queue before the next thread's turn, or later elements could follow the failed one.
            self._fail(error)
        if turn is not None:
            turn.set()
        return True

    def _fail(self, error: BaseException) -> None:
        if not self._queue._is_closed:
            self._error = error
            self._queue.close()

    def _produce(self) -> None:
        try:
            while not self._queue._is_closed and self._pass_one():
                pass
        except BaseException as error:
            self._fail(error)
        with self._lock:
            self._running -= 1
            if not self._running:
                self._queue.close()
