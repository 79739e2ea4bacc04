"""Running blocks on a Dask cluster. The job is pickled so that workers reopen its storage, and do not copy it."""

import asyncio
import importlib
import io
import mmap
import os
import pickle
import socket
import threading
import uuid
from collections.abc import Mapping
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from fe_slicing import nest
from fe_slicing.backend._places import is_lazy
from fe_slicing.errors import SlicingError, collecting_warnings, require, warn
from fe_slicing.sources._locations import address_of, is_from, is_zarr
from fe_slicing.store._blocks import Blocks
from fe_slicing.store._file_sink import FileSink, Report, Work
from fe_slicing.store._targets import Name, Owned

distributed = require("distributed", "dask")
cloudpickle = require("cloudpickle", "dask")


class Cluster:
    """Runs blocks on a Dask client's workers. It refuses inputs they cannot read and `arrays` they cannot write."""

    def __init__(self, client: Any, blocks: Blocks, arrays: Mapping[Name, Any]) -> None:
        if not isinstance(client, distributed.Client):
            raise TypeError(f"client must be a dask.distributed.Client, but got a {type(client).__name__}.")
        for name, array in arrays.items():
            if not (is_zarr(array) and address_of(array.store)[0] is not None) and not _is_whole_memmap(array):
                raise SlicingError(
                    f"With a client, the workers write the output {name!r} themselves, and would write to their own "
                    f"copy of a {type(array).__name__}. Give a path, a stored Zarr array, or a whole memmap."
                )
        inputs = nest.leaves(blocks.job.data)
        if any(is_from(leaf, "dask.array", "Array") and distributed.futures_of(leaf) for leaf in inputs):
            raise SlicingError(
                "With a client, each worker reads its own part of the input, which it cannot do from a Dask array that "
                "is persisted on the cluster. Pass it as it was before persist(), or write it to Zarr first."
            )
        self._client = client
        self._is_local = {tuple(found) for found in client.run(_process).values()} == {_process()}
        self._modes = {**dict.fromkeys(map(id, inputs), "r"), **dict.fromkeys(map(id, arrays.values()), "r+")}
        self._pickled([arrays, list(filter(is_lazy, inputs))])  # So that the pickler refuses before any work is done.

    def _pickled(self, value: Any) -> bytes:
        _Pickler(file := io.BytesIO(), self._modes, self._is_local).dump(value)
        return file.getvalue()

    def run(self, sink: FileSink) -> None:
        """Compute the sink's missing blocks, two per thread at a time. After an error, running blocks still finish."""
        client, name, waiting = self._client, f"fe_slicing-{uuid.uuid4().hex}", enumerate(sink.missing)
        work, mapped = sink.work, [output for output, writer in sink.work.writers.items() if writer.is_mapped]
        # Blocks of a mapped file share pages, which a network file system does not keep in step between machines.
        if mapped and not _shares_our_machine(client):
            work = replace(work, writers={**work.writers, **dict.fromkeys(mapped)})
        client.register_plugin(_Delivery(self._pickled(work)), name=name)
        running: dict[Any, Owned] = {}
        failure: BaseException | None = None
        try:
            while True:
                room = 0 if failure else max(0, 2 * max(1, sum(client.nthreads().values())) - len(running))
                for number, owned in islice(waiting, room):
                    running[client.submit(_run_block, name, owned, key=f"{name}-{number}")] = owned
                if not running:
                    break
                with client.as_current():  # `wait` looks for the default client, which this one need not be.
                    ended = distributed.wait(list(running), return_when="FIRST_COMPLETED").done
                for future in ended:
                    owned = running.pop(future)
                    try:
                        report, messages = future.result()
                        for message in messages:
                            warn(work.blocks.function, message, message)
                    except Exception as error:
                        failure = failure or error
                    else:
                        sink.note(owned, report)
        finally:
            if client.status == "running":
                client.cancel(list(running))
                client.unregister_worker_plugin(name)
        if failure is not None:
            raise failure


def _process() -> tuple[str, int]:
    return socket.gethostname(), os.getpid()


def _shares_our_machine(client: Any) -> bool:
    return {host for host, _ in client.run(_process).values()} == {socket.gethostname()}


class _Delivery(distributed.WorkerPlugin):  # type: ignore[name-defined]
    """Carries the model to each worker once. Unlike scattered data, it also reaches a worker that restarts."""

    def __init__(self, pickled: bytes) -> None:
        self._pickled = pickled
        self._work: Work | None = None

    def setup(self, worker: Any) -> None:
        self._lock, self._idle = threading.Lock(), threading.Condition()
        self._writers, self._is_over = 0, False

    async def teardown(self, worker: Any) -> None:
        """Cancelling does not stop a task that has begun. Once this returns, no task can write."""

        def end() -> None:
            with self._idle:
                self._is_over = True
                self._idle.wait_for(lambda: not self._writers)

        await asyncio.to_thread(end)

    def run(self, owned: Owned) -> Report:
        with self._lock:  # Unpickled in a task, so that a failure reaches the caller.
            work = self._work = self._work or pickle.loads(self._pickled)
        results = work.blocks.compute(owned)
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
    """If the caller is killed, its plugin stays on the workers, but the scheduler cancels its tasks."""
    worker = distributed.get_worker()
    task = worker.state.tasks.get(worker.get_current_task())
    return task is None or task.state == "cancelled"


def _run_block(name: str, owned: Owned) -> tuple[Report, list[str]]:
    with collecting_warnings() as messages:
        return distributed.get_worker().plugins[name].run(owned), messages


def _is_whole_memmap(x: Any) -> bool:
    return isinstance(x, np.memmap) and isinstance(x.base, mmap.mmap) and x.mode != "c" and bool(x.filename)


def _open_hdf5(filename: str, name: str) -> Any:
    return importlib.import_module("h5py").File(filename, "r")[name]


def _blank_store(kind: type, root: Path) -> Any:
    """Make the object to unpickle a store into.

    It raises if the folder is missing, since Zarr would silently read empty chunks or create the folder.
    """
    if not root.exists():
        raise SlicingError(
            f"The worker on {socket.gethostname()} cannot find {root}. Put the array where every worker reaches it by "
            "that path."
        )
    return object.__new__(kind)


class _Pickler(cloudpickle.Pickler):  # type: ignore[name-defined]
    """Pickles stored arrays by their location, however deep they lie in a wrapper, a Dask graph or the model.

    `modes` has the mode in which to reopen a memmap, by its id. If `is_local`, the workers are threads of this process.
    """

    def __init__(self, file: io.BytesIO, modes: Mapping[int, str], is_local: bool) -> None:
        super().__init__(file)
        self._modes, self._is_local = modes, is_local

    def reducer_override(self, x: Any) -> Any:
        if id(x) in self._modes and _is_whole_memmap(x):  # Pickle would copy its contents.
            x.flush()
            order = "C" if x.flags.c_contiguous else "F"
            return np.memmap, (x.filename, x.dtype, self._modes[id(x)], x.offset, x.shape, order)
        if is_from(x, "h5py", "Dataset"):
            self._check_hdf5(x.file)
            return _open_hdf5, (os.path.abspath(x.file.filename), x.name)
        if is_from(x, "zarr.abc.store", "Store"):
            return self._reduced_store(x)
        return super().reducer_override(x)

    def _check_hdf5(self, file: Any) -> None:
        if file.driver in ("core", "fileobj") or (file.mode != "r" and not self._is_local):
            raise SlicingError(
                f"Workers cannot open {file.filename}, which this process holds in memory or open for writing. Close "
                "it, and open it by name with mode 'r'."
            )

    def _reduced_store(self, store: Any) -> Any:
        """Pickle a Zarr store with an absolute path, since a worker may have another working directory."""
        if is_from(store, "zarr.storage", "ZipStore"):
            if not store.read_only:
                raise SlicingError(
                    f"The ZipStore {store.path} is open for writing, so each worker would start it afresh. Close it, "
                    "and open it with mode='r'."
                )
            return object.__new__, (type(store),), {**store.__getstate__(), "path": store.path.absolute()}
        protocol, path = address_of(store)
        if protocol == "memory" and not (self._is_local and is_from(store, "zarr.storage", "FsspecStore")):
            raise SlicingError(
                f"memory://{path.lstrip('/')} lies in this process alone, so workers would use their own copy of it, "
                "which is empty. Put the array where they all can reach it."
            )
        if is_from(store, "zarr.storage", "LocalStore"):
            root = store.root.absolute()
            return _blank_store, (type(store), root), {**vars(store), "root": root}
        return NotImplemented
