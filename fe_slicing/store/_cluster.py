"""Running blocks on a Dask cluster."""

import asyncio
import pickle
import threading
import uuid
from collections.abc import Callable, Iterable
from itertools import islice
from typing import Any

from fe_slicing.errors import SlicingError, collecting_warnings, require, warn
from fe_slicing.store._blocks import Owned
from fe_slicing.store._writers import Work, Written

distributed = require("distributed", "dask")


class _Delivery(distributed.WorkerPlugin):  # type: ignore[name-defined]
    """Carries the model to each worker once. Unlike scattered data, it also reaches a worker that restarts."""

    def __init__(self, pickled: bytes) -> None:
        self._pickled = pickled
        self._work: Work | None = None

    def setup(self, worker: Any) -> None:
        self._lock, self._idle = threading.Lock(), threading.Condition()
        self._writers, self._is_over = 0, False

    async def teardown(self, worker: Any) -> None:
        """Cancelling does not stop a task that has begun. Once this returns, none of them can write."""

        def end() -> None:
            with self._idle:
                self._is_over = True
                self._idle.wait_for(lambda: not self._writers)

        await asyncio.to_thread(end)

    def run(self, owned: Owned) -> Written:
        with self._lock:  # Unpickled in a task, so that a failure reaches the caller.
            work = self._work = self._work or pickle.loads(self._pickled)
        results = work.blocks.compute(owned, work.blocks.read(owned))
        with self._idle:
            if self._is_over or _is_cancelled():
                raise SlicingError("The job was abandoned, so this block is not written.")
            self._writers += 1
        try:
            return work.write(owned, results)
        finally:
            with self._idle:
                self._writers -= 1
                self._idle.notify_all()


def _is_cancelled() -> bool:
    """A caller that was killed takes no plugin down, but the scheduler cancels its tasks."""
    worker = distributed.get_worker()
    task = worker.state.tasks.get(worker.get_current_task())
    return task is None or task.state == "cancelled"


def _run_block(name: str, owned: Owned) -> tuple[Written, list[str]]:
    with collecting_warnings() as messages:
        return distributed.get_worker().plugins[name].run(owned), messages


def check_client(client: Any) -> None:
    if not isinstance(client, distributed.Client):
        raise TypeError(f"client must be a dask.distributed.Client, but got a {type(client).__name__}.")


def run_on_cluster(
    client: Any,
    pickled: bytes,
    blocks: Iterable[tuple[int, Owned]],
    on_done: Callable[[int, Written], None],
    owner: object,
) -> None:
    """Keep two blocks for each thread in flight. After an error, those are seen through, so none is lost.

    The workers' warnings are issued here, once for `owner`.
    """
    name, waiting = f"fe_slicing-{uuid.uuid4().hex}", iter(blocks)
    client.register_plugin(_Delivery(pickled), name=name)
    running: dict[Any, int] = {}
    failure: BaseException | None = None
    try:
        while True:
            room = 0 if failure else max(0, 2 * max(1, sum(client.nthreads().values())) - len(running))
            for number, owned in islice(waiting, room):
                running[client.submit(_run_block, name, owned, key=f"{name}-{number}")] = number
            if not running:
                break
            with client.as_current():  # `wait` looks for the default client, which this one need not be.
                ended = distributed.wait(list(running), return_when="FIRST_COMPLETED").done
            for future in ended:
                number = running.pop(future)
                try:
                    written, messages = future.result()
                    for message in messages:
                        warn(owner, message, message)
                except Exception as error:
                    failure = failure or error
                else:
                    on_done(number, written)
    finally:
        if client.status == "running":
            client.cancel(list(running))
            client.unregister_worker_plugin(name)
    if failure is not None:
        raise failure
