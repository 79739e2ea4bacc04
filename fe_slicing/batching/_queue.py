"""BatchQueue."""

import random
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from fe_slicing.batching import _checks as checks
from fe_slicing.batching._collate import Collator, Row
from fe_slicing.batching._streams import Rows
from fe_slicing.config._arguments import integer
from fe_slicing.errors import QueueClosed, SlicingError


class BatchQueue:
    """A bounded queue that takes elements in and gives batches out. Any number of threads may share it.

    Calls block until they can be served. They raise TimeoutError after `timeout` seconds, and QueueClosed if closing
    the queue has made that impossible. A dequeue that fails removes no elements.

    Args:
        capacity: The most elements that it holds. While a dequeue waits for more than that, the queue grows to fit.
        shuffle: Give elements out in random order, instead of first in, first out.
        min_after_dequeue: How many elements a dequeue must leave behind, until the queue is closed.
        seed: Makes the order repeatable, if the calls come in the same order.
        shapes: The shape that an element must have, or a nest of shapes like an element. None stands for any length.
            By default the first element sets the shapes.

    Example:
        >>> queue = fs.BatchQueue(capacity=4)
        >>> queue.enqueue_many(np.arange(3))
        >>> queue.close()
        >>> queue.dequeue_many(2), queue.dequeue_up_to(2)
        (array([0, 1]), array([2]))
    """

    def __init__(
        self,
        capacity: int,
        *,
        shuffle: bool = False,
        min_after_dequeue: int = 0,
        seed: int | None = None,
        shapes: Any = None,
    ) -> None:
        self._capacity = checks.count(capacity, "capacity")
        self._reserve = checks.count(min_after_dequeue, "min_after_dequeue", 0)
        if self._capacity <= self._reserve:
            raise SlicingError(f"capacity={capacity} must exceed min_after_dequeue={min_after_dequeue}. Raise it.")
        self._random = random.Random(None if seed is None else integer(seed, "seed")) if shuffle else None
        self._shapes = checks.parsed_shapes(shapes)
        self._rows: Any = [] if shuffle else deque()
        lock = threading.Lock()
        self._has_room, self._has_rows = threading.Condition(lock), threading.Condition(lock)
        self._collator: Collator | None = None
        self._is_closed = False
        # How many elements each waiting dequeue needs. Producers wake them only once the smallest need is met.
        self._wanted: list[int] = []

    def size(self) -> int:
        """How many elements it holds."""
        with self._has_room:
            held = len(self._rows)
            return min(held, self._capacity) if held <= self._room() else held

    def _room(self) -> int:
        """The most elements it may hold now: the capacity, or more while a dequeue waits for a larger batch."""
        return max(self._capacity, *self._wanted) if self._wanted else self._capacity

    @property
    def fraction_full(self) -> float:
        """How much of the room above `min_after_dequeue` is in use."""
        return min(1.0, max(0, self.size() - self._reserve) / (self._capacity - self._reserve))

    def close(self) -> None:
        """Refuse further elements. Those that are in the queue can all still be dequeued."""
        with self._has_room:
            self._is_closed = True
            self._has_room.notify_all()
            self._has_rows.notify_all()

    def enqueue(self, x: Any, timeout: float | None = None) -> None:
        """Add a copy of one element, which must have the structure, dtypes and shapes of the first."""
        timeout = checks.seconds(timeout)
        checks.check_shapes(x, self._shapes)
        with self._has_room:
            collator = self._collator = self._collator or Collator(x)
        row = collator.row(x)
        with self._has_room:
            collator.check(row)
            self._wait(self._has_room, lambda: len(self._rows) < self._room(), timeout)
            if self._is_closed:
                raise QueueClosed("The queue is closed, and takes no more elements.")
            self._rows.append(row)
            if self._wanted and len(self._rows) >= min(self._wanted):
                self._has_rows.notify_all()

    def enqueue_many(self, batch: Any, timeout: float | None = None) -> None:
        """Add the elements of a batch, in order, as room appears. An error gets a note of how many were added."""
        deadline = None if (timeout := checks.seconds(timeout)) is None else time.monotonic() + timeout
        for count, element in enumerate(Rows(batch).elements()):
            try:
                self.enqueue(element, None if deadline is None else max(0, deadline - time.monotonic()))
            except Exception as error:
                error.add_note(f"fe_slicing: the batch's first {count} elements were enqueued.")
                raise

    def dequeue_many(self, n: int = 1, timeout: float | None = None) -> Any:
        """A batch of exactly `n` elements. It may be larger than the capacity, if other threads go on enqueuing."""
        n = checks.count(n, "n")
        return self._dequeue(n, n, n + self._reserve, checks.seconds(timeout))

    def dequeue_up_to(self, n: int = 1, timeout: float | None = None) -> Any:
        """A batch of `n` elements; fewer only if the queue is closed, or is full and has no more to give."""
        n = checks.count(n, "n")
        return self._dequeue(n, 1, min(n + self._reserve, self._capacity), checks.seconds(timeout))

    def _dequeue(self, most: int, fewest: int, wait_for: int, timeout: float | None) -> Any:
        with self._has_rows:
            self._wanted.append(wait_for)
            if wait_for > self._capacity:
                self._has_room.notify_all()
            try:
                self._wait(self._has_rows, lambda: len(self._rows) >= wait_for, timeout)
            finally:
                self._wanted.remove(wait_for)
            count = min(most, len(self._rows) - (0 if self._is_closed else self._reserve))
            if count < fewest or self._collator is None:
                raise QueueClosed(f"The queue is closed with {count} elements left, and {most} were asked for.")
            rows = [self._pop() for _ in range(count)]
            self._has_room.notify(count)
        return self._collator.stack(rows)

    def _pop(self) -> Row:
        rows = self._rows
        if self._random is None:
            return rows.popleft()
        chosen = self._random.randrange(len(rows))
        rows[chosen], rows[-1] = rows[-1], rows[chosen]
        return rows.pop()

    def _wait(self, condition: threading.Condition, is_ready: Callable[[], bool], timeout: float | None) -> None:
        if not condition.wait_for(lambda: self._is_closed or is_ready(), timeout):
            raise TimeoutError(
                f"Gave up after {timeout:g} s, with {len(self._rows)} elements in a queue of capacity {self._capacity}."
            )
