"""Finding where an array's data is stored, through any wrapper or view, and however its path is written."""

import contextlib
import copy
import gc
import io
import math
import os
import pickle
import sys
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from fe_slicing.backend._places import is_lazy
from fe_slicing.backend._reachable import bound_values, is_installed
from fe_slicing.backend._registry import find

_MOST_OBJECTS = 2_000_000
# Objects from these packages are not searched. They hold no array data, and refer to everything else in the process.
_DEAD_ENDS = {"asyncio", "concurrent", "distributed", "fsspec", "logging", "threading", "tornado", "weakref"}


def is_from(x: Any, package: str, name: str) -> bool:
    return isinstance(x, getattr(sys.modules.get(package), name, ()))


def is_zarr(x: Any) -> bool:
    return is_from(x, "zarr", "Array")


def is_xarray(x: Any) -> bool:
    return is_from(x, "xarray", "DataArray") or is_from(x, "xarray", "Variable")


class Computed:
    """The base of a lazy array that is computed when it is read. `inputs` is the data that it reads then."""

    inputs: Any
    runs_model = True


class Location(NamedTuple):
    """Where some data is stored.

    `names` identifies each level, from the outermost folder or store down to the data. Equal names mean the same file,
    folder or array. If `is_array`, the whole location is read or written. Otherwise, as for a bare file name, an
    unknown part of it is.
    """

    names: tuple[Hashable, ...]
    is_array: bool = True

    def inside(self, *parts: Hashable) -> "Location":
        names = list(self.names)
        for part in filter(None, parts):
            names.append((names[-1], part))
        return Location(tuple(names), self.is_array)

    def holds(self, other: "Location") -> bool:
        return self.names[-1] in other.names


def on_disk(path: str | os.PathLike[str], is_array: bool = True) -> Location:
    """A path's location. Existing files are named by inode, so links, mounts and letter case make no difference."""
    resolved, location = Path(path).resolve(), Location(("disk",), is_array)
    for part in (*reversed(resolved.parents), resolved):
        try:
            status = part.stat()
            location = Location((*location.names, (status.st_dev, status.st_ino or part)), is_array)
        except OSError:
            location = location.inside(part.name)
    return location


@dataclass
class Storage:
    """All the data that one object can reach.

    Attributes:
        locations: The data in files and stores.
        views: The data in memory, which may be mapped from a file.
        has_relative_path: Whether any path depends on the working directory.
        is_known: False if the object may also reach data that the search could not find.
    """

    locations: list[Location] = field(default_factory=list)
    views: list[np.ndarray] = field(default_factory=list)
    has_relative_path: bool = False
    is_known: bool = True

    def add_path(self, path: Any, *inner: Hashable, is_array: bool = True) -> None:
        self.locations.append(on_disk(path, is_array).inside(*inner))
        self.has_relative_path |= not os.path.isabs(path)


def storage_of(x: Any) -> Storage:
    """The data that `x` can reach. Wrappers and Dask graphs are searched for the arrays and file names in them."""
    storage, waiting, seen, has_foreign_code = Storage(), [x], dict[int, Any](), False
    while waiting and len(seen) < _MOST_OBJECTS:
        item = waiting.pop()
        if id(item) not in seen:
            seen[id(item)] = item  # Keep the object alive, so that its id is not reused.
            if not _note(storage, item):
                waiting += _parts(item)
                has_foreign_code = has_foreign_code or _is_foreign(item)
    # Dask gives NaN for an unknown length.
    cells = math.prod(int(length or 0) for length in getattr(x, "shape", ()) if length == length)
    has_data = storage.locations or sum(view.size for view in storage.views) >= cells
    storage.is_known &= not waiting and bool(has_data or not has_foreign_code)
    return storage


def _note(storage: Storage, item: Any) -> bool:
    """Add `item` to `storage` if it is data or names data. Returns True if it need not be searched further."""
    if isinstance(item, str | Path):
        if os.path.isfile(item) or any(os.path.isfile(f"{item}/{n}") for n in ("zarr.json", ".zarray", ".zgroup")):
            storage.add_path(item, is_array=False)
    elif isinstance(item, np.ndarray):
        storage.views.append(item)
    elif is_zarr(item) or is_from(item, "zarr", "Group"):
        _note_store(storage, item.store, item.path.split("/"), is_zarr(item))
    elif is_from(item, "zarr.abc.store", "Store"):
        _note_store(storage, item, [], False)
    elif is_from(item, "h5py", "Dataset"):
        _note_hdf5(storage, item)
    elif is_from(item, "h5py", "Group"):
        storage.locations += [on_disk(item.file.filename, False)] if item else []
    elif (backend := find(item)) is not None:
        with contextlib.suppress(TypeError):  # JAX's random keys have no form in NumPy.
            storage.views += [backend.to_numpy(item)] if backend.is_on_host(item) else []
    else:
        return False
    return True


def is_users(item: Any) -> bool:
    return isinstance(item, FunctionType) and not is_installed(item.__code__.co_filename)


def is_users_module(name: Any) -> bool:
    """Whether the module of that name is neither Python's, nor an installed library, nor part of fe_slicing."""
    module = sys.modules.get(package := str(name).partition(".")[0])
    files = [getattr(module, "__file__", None) or "", *getattr(module, "__path__", ())]
    return package == "__main__" or not (package in sys.stdlib_module_names or any(map(is_installed, files)))


def is_dead_end(item: Any) -> bool:
    kind = type(item)
    return issubclass(kind, ModuleType | FrameType | type) or str(kind.__module__).partition(".")[0] in _DEAD_ENDS


def _is_foreign(item: Any) -> bool:
    """Whether it is a user's function or an unknown lazy array, which may read data that the search cannot see."""
    kind = type(item)
    is_indexed = hasattr(kind, "__getitem__") and kind.__module__.partition(".")[0] not in ("dask", "xarray", "numpy")
    return is_users(item) or (is_indexed and not isinstance(item, dict | Computed) and is_lazy(item))


def _parts(item: Any) -> list[Any]:
    if is_dead_end(item):
        return []
    if isinstance(item, Computed):
        return [item.inputs]
    if is_xarray(item):
        return [getattr(item, "variable", item)._data]  # `data` would read it whole.
    if isinstance(item, CodeType):
        return list(item.co_consts)
    if isinstance(item, FunctionType):
        named = (item.__globals__.get(name) for name in item.__code__.co_names)
        return [*bound_values(item), item.__code__, *named] if is_users(item) else bound_values(item)
    methods = (getattr(type(item), name, None) for name in ("__getitem__", "__setitem__"))
    return [*gc.get_referents(item), *filter(is_users, methods)]


def unwrapped(store: Any) -> Any:
    while is_from(store, "zarr.storage", "WrapperStore"):
        store = store._store
    return store


def address_of(store: Any) -> tuple[str | None, str]:
    """The protocol and the path of a Zarr store. The protocol is None for other stores, as in memory or a zip."""
    store = unwrapped(store)
    if is_from(store, "zarr.storage", "LocalStore"):
        return "file", str(store.root)
    if is_from(store, "zarr.storage", "FsspecStore"):
        system, path = store.fs, store.path
        while (inner := vars(system).get("sync_fs") or vars(system).get("fs")) is not None:
            system, path = inner, system._join(path) if system.protocol == "dir" and "fs" in vars(system) else path
        return system.protocol if isinstance(system.protocol, str) else system.protocol[0], path
    if is_from(store, "zarr.storage", "ObjectStore"):
        kind, inner = type(store.store).__name__.removesuffix("Store").lower(), store.store
        prefix, bucket = str(getattr(inner, "prefix", None) or ""), getattr(inner, "config", {}).get("bucket", "")
        return ("file", prefix or "/") if kind == "local" else (kind, f"{bucket}/{prefix}")
    return None, ""


def _note_store(storage: Storage, store: Any, inner: Sequence[str], is_array: bool) -> None:
    store = unwrapped(store)
    protocol, path = address_of(store)
    if protocol == "file":
        storage.add_path(Path(path, *inner), is_array=is_array)
    elif protocol is not None:
        storage.locations.append(Location((protocol,), is_array).inside(*path.split("/"), *inner))
    elif is_from(store, "zarr.storage", "ZipStore"):
        storage.add_path(store.path, *inner, is_array=is_array)
    else:
        storage.locations.append(Location((id(getattr(store, "_store_dict", store)),), is_array).inside(*inner))
        storage.is_known &= is_from(store, "zarr.storage", "MemoryStore")


def _note_hdf5(storage: Storage, dataset: Any) -> None:
    """A dataset is named by its address in the file, since links may give it many names."""
    h5py, file = sys.modules["h5py"], Path(dataset.file.filename)
    storage.locations.append(on_disk(file).inside(h5py.h5o.get_info(dataset.id).addr))
    for name, _, _ in dataset.external or ():
        storage.add_path(name)
    sources = dataset.virtual_sources() if dataset.is_virtual else ()
    for name, inner in {(source.file_name, source.dset_name) for source in sources}:
        beside = file if name == "." else file.parent / name
        with contextlib.suppress(OSError, KeyError), h5py.File(beside if beside.exists() else name) as opened:
            _note_hdf5(storage, opened[inner])


def pinned(x: Any) -> Any:
    """A lazy array that reads its files by absolute paths, so that a later change of directory does no harm."""
    if is_zarr(x) and type(x.store) is sys.modules["zarr.storage"].LocalStore and not x.store.root.is_absolute():
        return copy.deepcopy(x, {id(x.store): type(x.store)(x.store.root.absolute(), read_only=x.store.read_only)})
    if is_from(x, "nibabel.arrayproxy", "ArrayProxy") and isinstance(x.file_like, str | os.PathLike):
        x = copy.copy(x)
        x.file_like = os.path.abspath(x.file_like)
    return _with_pinned_parts(x) if hasattr(x, "__dask_graph__") and storage_of(x).has_relative_path else x


def _with_pinned_parts(array: Any) -> Any:
    """Copy a Dask or xarray array, applying `pinned` to every object of another library inside it.

    Only Dask's and xarray's own objects and plain containers are copied, so the data is shared with the original.
    """
    shared: list[Any] = []

    class Pickler(pickle.Pickler):
        def persistent_id(self, item: Any) -> int | None:
            if type(item) in (dict, list, tuple) or type(item).__module__.partition(".")[0] in ("dask", "xarray"):
                return None
            shared.append(item if isinstance(item, type) else pinned(item))
            return len(shared) - 1

    class Unpickler(pickle.Unpickler):
        persistent_load = shared.__getitem__

    Pickler(file := io.BytesIO()).dump(array)
    return Unpickler(io.BytesIO(file.getvalue())).load()
