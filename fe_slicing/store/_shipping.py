"""Pickling a job for workers, so that they open the same storage afresh, and harm none."""

import importlib
import io
import mmap
import os
import socket
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fe_slicing.config._arguments import Key
from fe_slicing.errors import SlicingError, require
from fe_slicing.sources._locations import address_of, is_from, is_zarr

cloudpickle = require("cloudpickle", "dask")


def _process() -> tuple[str, int]:
    return socket.gethostname(), os.getpid()


def shares_our_process(client: Any) -> bool:
    return {tuple(found) for found in client.run(_process).values()} == {_process()}


def shares_our_machine(client: Any) -> bool:
    return {host for host, _ in client.run(_process).values()} == {_process()[0]}


def _is_whole_memmap(x: Any) -> bool:
    return isinstance(x, np.memmap) and isinstance(x.base, mmap.mmap) and x.mode != "c" and bool(x.filename)


def check_shared(key: Key, array: Any) -> None:
    is_stored_zarr = is_zarr(array) and address_of(array.store)[0] is not None
    if not is_stored_zarr and not _is_whole_memmap(array):
        raise SlicingError(
            f"With a client, the workers write the output {key!r} themselves, and would write to their own copy of a "
            f"{type(array).__name__}. Give a path, a stored Zarr array, or a whole memmap."
        )


def check_readable(array: Any) -> None:
    if is_from(array, "dask.array", "Array") and sys.modules["distributed"].futures_of(array):
        raise SlicingError(
            "With a client, each worker reads its own part of the input, which it cannot do from a Dask array that is "
            "persisted on the cluster. Pass it as it was before persist(), or write it to Zarr first."
        )


def _open_hdf5(filename: str, name: str) -> Any:
    return importlib.import_module("h5py").File(filename, "r")[name]


def _found(root: Path) -> Path:
    """Zarr would read a missing folder as empty chunks, and would make it anew to write."""
    if not root.exists():
        raise SlicingError(
            f"The worker on {socket.gethostname()} cannot find {root}. Put the array where every worker reaches it by "
            "that path."
        )
    return root


class _Root(NamedTuple):
    """The folder of a store, which a worker looks for as it unpickles it."""

    path: Path

    def __reduce__(self) -> Any:
        return _found, (self.path,)


class _Pickler(cloudpickle.Pickler):  # type: ignore[name-defined]
    """It meets every store, however deep it lies in a wrapper, a Dask graph or the model."""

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
        """A worker may have another working directory."""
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
            return object.__new__, (type(store),), {**vars(store), "root": _Root(store.root.absolute())}
        return NotImplemented


def pickled(value: Any, inputs: Iterable[Any], outputs: Iterable[Any], is_local: bool) -> bytes:
    """`inputs` and `outputs` are the job's arrays. If `is_local`, the workers are threads of this process."""
    modes = {**dict.fromkeys(map(id, inputs), "r"), **dict.fromkeys(map(id, outputs), "r+")}
    _Pickler(file := io.BytesIO(), modes, is_local).dump(value)
    return file.getvalue()
