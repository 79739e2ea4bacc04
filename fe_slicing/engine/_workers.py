"""Threads that call the model, while the caller's own thread reads and merges."""

import contextvars
import itertools
import math
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from typing import Any, Self

from fe_slicing import nest
from fe_slicing.backend._agreement import snapshot, unequal
from fe_slicing.backend._gradients import wants_gradients
from fe_slicing.backend._places import Place, address_of
from fe_slicing.backend._registry import is_out_of_memory
from fe_slicing.backend._threads import handed_over, thread_modes
from fe_slicing.config._arguments import integer
from fe_slicing.engine._devices import sending
from fe_slicing.engine._group import Prepared
from fe_slicing.errors import SlicingError, settled

_MOST_WORKERS = 1024
_CALLS_FOR_EACH = 2  # One runs and one waits, so that no thread is idle while a result is merged.


def parse_workers(value: Any) -> int:
    try:
        if (count := integer(value, "workers", 1)) > _MOST_WORKERS:
            raise SlicingError(f"workers={count:,} is above the limit of {_MOST_WORKERS:,} threads.")
        return count
    except (SlicingError, TypeError) as error:
        error.add_note("For one on each core, pass os.cpu_count().")
        raise


def results_held(count: int) -> int:
    """The most results that exist at once: the calls in flight, one for each thread, and the first with its copy."""
    return (_CALLS_FOR_EACH + 1) * count + 2


def note_first_call(owner: object) -> None:
    """Record that the owner's model has been called, so that workers need not make their first call alone."""
    settled(owner).add(("called", 0))


class Workers:
    """Makes calls in threads. Their results are handled in the caller's thread, in order.

    The threads get the modes, such as autocast, that are on when this is made. The end of the `with` block finishes
    the work; after an error, it waits only for the calls that have begun.

    Args:
        count: How many threads there are for each device.
        owner: Remembers whether its model has been called. The first call on a device runs alone, as a model may
            compile then.
        devices: If there are several, each is a *lane* with threads of its own. Results come back on the first.
    """

    def __init__(self, count: int, owner: object, devices: Sequence[Place] = (Place(),)) -> None:
        self._most, self._known, self._modes = _CALLS_FOR_EACH * count * len(devices), settled(owner), thread_modes()
        self._pools = [ThreadPoolExecutor(count, thread_name_prefix="fe_slicing-worker") for _ in devices]
        self._devices, self._scopes = devices, [place.working_here() for place in devices]
        self._calls: deque[tuple[Future[Any], Any]] = deque()  # Each with what handles its result.
        self._turns, self._failed = itertools.count(), math.inf
        self._first: dict[str, Any] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, *error: object) -> None:
        try:
            if kind is None:
                self.finish()
        finally:
            self.abandon()
            for pool in self._pools:
                pool.shutdown()
            self._first.clear()

    def submit(self, prepared: Prepared, then: Callable[[Callable[[], Any]], Any]) -> None:
        """Start a call. Later `then` gets a function, which it must call, that returns the result or raises."""
        self._calls.append((self._started(prepared, next(self._turns)), then))
        if (first_call := ("called", prepared.lane)) not in self._known:
            self.finish()
            self._known.add(first_call)
        # On a GPU, "done" means only queued. Merging that early would make the first device wait for each other one.
        is_eager = len(self._devices) == 1
        while self._calls and (len(self._calls) >= self._most or (is_eager and self._calls[0][0].done())):
            self._handle_first()

    def alone(self, prepared: Prepared) -> Any:
        """Make a call out of turn, when the threads have nothing else to do."""
        wait([future for future, _ in self._calls])
        return self._started(prepared, -1).result()()

    def finish(self) -> None:
        while self._calls:
            self._handle_first()

    def abandon(self) -> None:
        """Drop every call whose result has not been handled, once those that have begun are over."""
        wait([future for future, _ in self._calls if not future.cancel()])
        self._calls.clear()
        self._failed = math.inf

    def _handle_first(self) -> None:
        """The call leaves the queue when its result is fetched, so that the handler alone holds the result."""
        self._calls[0][1](lambda: self._calls.popleft()[0].result()())

    def _started(self, prepared: Prepared, turn: int) -> Future[Any]:
        run = contextvars.copy_context().run
        return self._pools[prepared.lane].submit(run, self._in_thread, prepared.call, prepared.lane, turn)

    def _in_thread(self, call: Callable[[], Any], lane: int, turn: int) -> Callable[[], Any] | None:
        """Returns a function that gives the result to the caller's thread."""
        if turn > self._failed:  # The caller stops at that failure, and never asks for this.
            return None
        try:
            with self._modes(), self._scopes[lane]():
                result = self._copied(call())
                return sending(result, self._devices[0]) if lane else lambda: result
        except BaseException as error:
            if not is_out_of_memory(error):  # "auto" goes on after that.
                self._failed = min(self._failed, turn)
            raise

    def _copied(self, output: Any) -> Any:
        """A model may reuse its output buffer, and this thread calls it again before the result is merged."""
        copy = nest.map_leaves(partial(handed_over, gradients=wants_gradients.get()), output)
        # The earliest result is kept alive, so only shared memory can have its address. setdefault needs no lock.
        thread, first, first_copy = self._first.setdefault("result", (threading.get_ident(), nest.leaves(output), copy))
        if thread == threading.get_ident():
            return copy
        for array, then, now in zip(first, nest.leaves(first_copy), nest.leaves(output), strict=False):
            if 0 != address_of(array) == address_of(now) and unequal(snapshot(array), snapshot(then)).any():
                raise SlicingError(
                    "The model writes its results into one buffer for all threads, so with workers its calls would "
                    "overwrite each other. Have it return a new array, or keep a buffer for each thread, or use "
                    "workers=1."
                )
        return copy
