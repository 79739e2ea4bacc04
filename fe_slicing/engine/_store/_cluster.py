"""Running blocks on a Dask cluster."""

import pickle
import threading
import uuid
from collections.abc import Callable, Iterable
from itertools import islice
from typing import Any

from fe_slicing.engine._store._blocks import Owned
from fe_slicing.engine._store._writers import Work
from fe_slicing.errors import require

distributed = require("distributed", "dask")


class _Delivery(distributed.WorkerPlugin):  # type: ignore[name-defined]
    """Carries the model to each worker once. Unlike scattered data, it also reaches a worker that restarts."""

    def __init__(self, work: Work) -> None:
        self._pickled = require("cloudpickle", "dask").dumps(work)
        self._work: Work | None = None

    def setup(self, worker: Any) -> None:
        self._lock = threading.Lock()

    def work(self) -> Work:
        with self._lock:  # Unpickled in a task, so that a failure reaches the caller.
            self._work = self._work or pickle.loads(self._pickled)
            return self._work


def _run_block(name: str, owned: Owned) -> None:
    work = distributed.get_worker().plugins[name].work()
    work(owned)


def check_client(client: Any) -> None:
    if not isinstance(client, distributed.Client):
        raise TypeError(f"client must be a dask.distributed.Client, but got a {type(client).__name__}.")


def run_on_cluster(
    client: Any, work: Work, blocks: Iterable[tuple[int, Owned]], on_done: Callable[[int], None]
) -> None:
    """Keep two blocks for each thread in flight. After an error, those are seen through, so none is lost."""
    name, waiting = f"fe_slicing-{uuid.uuid4().hex}", iter(blocks)
    client.register_plugin(_Delivery(work), name=name)
    running: dict[Any, int] = {}
    failure: BaseException | None = None
    try:
        while True:
            room = 0 if failure else max(0, 2 * max(1, sum(client.nthreads().values())) - len(running))
            for number, owned in islice(waiting, room):
                running[client.submit(_run_block, name, owned, key=f"{name}-{number}")] = number
            if not running:
                break
            for future in distributed.wait(list(running), return_when="FIRST_COMPLETED").done:
                number = running.pop(future)
                try:
                    future.result()
                except Exception as error:
                    failure = failure or error
                else:
                    on_done(number)
    finally:
        if client.status == "running":
            client.cancel(list(running))
            client.unregister_worker_plugin(name)
    if failure is not None:
        raise failure
