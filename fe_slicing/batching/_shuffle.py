"""`shuffle_batch`: threads that fill a BatchQueue, behind a plain iterator."""

import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from fe_slicing import nest
from fe_slicing.batching._collate import private
from fe_slicing.batching._queue import BatchQueue
from fe_slicing.batching._streams import iterate, unbatch
from fe_slicing.config._arguments import integer
from fe_slicing.errors import QueueClosed, SlicingError

_END = object()


def shuffle_batch(
    elements: Iterable[Any],
    batch_size: int,
    capacity: int,
    min_after_dequeue: int,
    *,
    keep_input: Callable[[Any], Any] | None = None,
    enqueue_many: bool = False,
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
        capacity: The most elements held. It must be at least `batch_size + min_after_dequeue`.
        min_after_dequeue: How many elements stay behind to be mixed with later ones.
        keep_input: Says whether to keep an element.
        enqueue_many: The iterable yields batches, to be split into elements.
        allow_smaller_final_batch: Give out the last elements too, instead of dropping them.
        num_threads: How many threads feed the queue.
        seed: With one thread, makes the batches repeatable.
        shuffle: If False, keep the order.

    Example:
        >>> batches = fs.shuffle_batch(range(6), 4, 8, 2, allow_smaller_final_batch=True, seed=0)
        >>> sorted(np.concatenate(list(batches)).tolist())
        [0, 1, 2, 3, 4, 5]
    """
    queue = BatchQueue(capacity, shuffle=shuffle, min_after_dequeue=min_after_dequeue, seed=seed)
    size = integer(batch_size, "batch_size", 1)
    if size + min_after_dequeue > capacity:
        raise SlicingError(
            f"A batch of {size} can never be ready with capacity={capacity} and min_after_dequeue="
            f"{min_after_dequeue}. Raise the capacity to at least {size + min_after_dequeue}."
        )
    if keep_input is not None and not callable(keep_input):
        raise TypeError(f"keep_input must be a function of an element, but got {keep_input!r}.")
    source = unbatch(elements) if enqueue_many else iterate(elements, "elements")
    producers = _Producers(source, queue, keep_input, integer(num_threads, "num_threads", 1), not shuffle)
    # Drawing only from a full queue makes the draws independent of how the threads are timed.
    wait_for = capacity if shuffle and seed is not None else size + min_after_dequeue
    return producers.batches(size, 1 if allow_smaller_final_batch else size, wait_for)


class _Producers:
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
            while (found := self._next(size, fewest, wait_for)) is not _END:
                yield found
        finally:
            self._queue.close()
            for thread in threads:
                if thread.is_alive() and thread is not threading.current_thread():
                    thread.join(1)  # One that is blocked inside the source ends when that returns.

    def _next(self, size: int, fewest: int, wait_for: int) -> Any:
        try:
            return self._queue._dequeue(size, fewest, wait_for, None)
        except QueueClosed:
            if self._error is None:
                return _END
        raise self._error

    def _pass_one(self) -> bool:
        """Move an element to the queue, or return False at the end of the source."""
        with self._lock:
            # Copied before the next thread can make the source reuse its buffer.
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
            self._fail(error)  # Before the turn passes, or a later element could get in after the gap.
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
