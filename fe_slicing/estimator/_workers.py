"""Making batches ahead of time, in order, in worker processes."""

import multiprocessing
import os
import sys
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from itertools import islice
from typing import Any

import numpy as np

from fe_slicing.backend._random import start_task_in_worker
from fe_slicing.errors import SlicingError
from fe_slicing.estimator._generators import reseeder

_work: Any = None
_reseed: Any = None


def _start_worker(work: Callable[[Any], Any], generators: Sequence[Any], parent: int) -> None:
    global _work, _reseed
    _work, _reseed = work, reseeder(generators)

    def end_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(1)
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()


def _run(task: Any, seed: int) -> Any:
    # Forked workers all inherit one random state. A seed for each task also makes a run repeatable.
    start_task_in_worker()
    _reseed(seed)
    return _work(task)


def prefetched(
    work: Callable[[Any], Any], tasks: Iterable[Any], workers: int, seed: Iterable[int], generators: Sequence[Any]
) -> Iterator[Any]:
    """Like `map(work, tasks)`, but workers run ahead, by two tasks each.

    `generators` are the random generators that `work` uses. A forked worker reseeds them for each task.

    Workers are forked, so that datasets and lambdas need not be pickled. Where forking is unsafe, which is
    everywhere but Linux, they are threads.
    """
    forks, seeds, tasks = sys.platform == "linux", np.random.default_rng(list(seed)), iter(tasks)
    pool: Executor
    if forks:
        pool = ProcessPoolExecutor(
            workers, multiprocessing.get_context("fork"), _start_worker, (work, generators, os.getpid())
        )
    else:
        pool = ThreadPoolExecutor(workers)

    def submit(task: Any) -> Future[Any]:
        return pool.submit(_run, task, int(seeds.integers(2**32))) if forks else pool.submit(work, task)

    try:
        with warnings.catch_warnings():
            # Python and JAX warn of any fork in a process with threads. Workers run only datasets and NumpyOps.
            warnings.filterwarnings("ignore", message=r".*fork\(\)")
            pending = deque(map(submit, islice(tasks, 2 * workers)))
        while pending:
            pending.extend(map(submit, islice(tasks, 1)))
            yield pending.popleft().result()
    except BrokenExecutor as error:
        raise SlicingError(
            "A worker of the Pipeline died, as it does when the system runs out of memory or a library crashes. Lower "
            "num_process or batch_size, or pass num_process=0 to see the cause in this process."
        ) from error
    finally:
        pool.shutdown(cancel_futures=True)
