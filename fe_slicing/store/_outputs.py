"""Refusing a place for an output where it would be lost, or would destroy an input."""

import contextlib
import itertools
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fe_slicing import nest
from fe_slicing.backend import _dtypes as dtypes
from fe_slicing.backend import _registry as registry
from fe_slicing.backend._agreement import unequal
from fe_slicing.backend._places import dtype_of, is_array, shape_of
from fe_slicing.config._arguments import Key
from fe_slicing.errors import SlicingError
from fe_slicing.sources._locations import Location, Storage, is_from, is_zarr, on_disk, storage_of
from fe_slicing.store._formats import format_for
from fe_slicing.store._groups import folder_for
from fe_slicing.store._keeping import check_can_keep
from fe_slicing.store._marking import corner_values, shows_through


class _Mapped(NamedTuple):
    """A view of a file. Its addresses are `shift` above its bytes' offsets, if that is known."""

    view: np.ndarray
    file: Location
    shift: int | None


class _Side:
    """An input or an output."""

    def __init__(self, name: str, value: Any) -> None:
        self.name, self.value = name, value
        is_path = isinstance(value, Path)
        self.storage = Storage([on_disk(value), on_disk(folder_for(value.resolve()))]) if is_path else storage_of(value)
        self.mapped = list(_mappings(self.storage.views))
        self.locations = {*self.storage.locations, *(mapped.file for mapped in self.mapped)}
        self.sure = self.storage.locations
        # A wrapper may keep a file's name for any purpose. It is sure to read that file only if it has no other data.
        has_more = len(set(self.locations)) > 1 or any(
            view.shape == getattr(value, "shape", None) for view in self.storage.views
        )
        if has_more and not is_from(value, "dask.array", "Array") and not hasattr(value, "filename"):
            self.sure = [location for location in self.sure if location.is_array]


def check_outputs(outs: Mapping[Key, Any], data: Mapping[Key, Any], overwrite: bool, resume: bool) -> bool:
    """Returns whether any of the arrays depends on the working directory."""
    taken = [
        _Side(f"the input {key!r}", leaf)
        for key, value in data.items()
        for leaf in nest.leaves(value)
        if is_array(leaf)
    ]
    for key, out in outs.items():
        side = _Side(f"the output {key!r}", out)
        if not isinstance(out, Path):
            _check_array(key, side, resume)
        same = next((other for other in taken if _overlap(side, other)), None)
        same = same or next((other for other in taken if _hidden_overlap(side, other, overwrite)), None)
        if same is not None:
            raise SlicingError(f"The output {key!r} would be written over {same.name}. Give it a place of its own.")
        taken.append(side)
    return any(side.storage.has_relative_path for side in taken)


def _check_array(key: Key, side: _Side, resume: bool) -> None:
    out, kind = side.value, type(side.value).__name__
    backend = registry.find(out)
    if not hasattr(out, "__setitem__") or (backend is not None and not backend.mutable):
        raise TypeError(f"store writes to a path, or to an array that can be assigned to, but got a {kind}.")
    if resume:
        raise SlicingError("resume needs a journal, which only a path has. Give a .zarr or .npy path.")
    is_xarray = is_from(out, "xarray", "DataArray") or is_from(out, "xarray", "Variable")
    is_in_memory = is_xarray and isinstance(getattr(out, "variable", out)._data, np.ndarray)
    if (is_xarray or is_from(out, "dask.array", "Array")) and not is_in_memory and side.locations:
        raise SlicingError(
            f"The output {key!r} is a {kind} over stored data. Assigning to it changes a copy in memory, so nothing "
            "would be written. Give the stored array itself, such as zarr.open_array(path, mode='r+'), or a path."
        )
    check_can_keep(key, getattr(out, "variable", out)._data if is_in_memory else out)


def _overlap(a: _Side, b: _Side) -> bool:
    if a.value is b.value or any(
        np.shares_memory(*pair) for pair in itertools.product(a.storage.views, b.storage.views)
    ):
        return True
    if any(_share_file_bytes(*pair) for pair in itertools.product(a.mapped, b.mapped)):
        return True
    files = [[mapped.file for mapped in side.mapped] for side in (a, b)]
    pairs = [*itertools.product(a.sure, [*b.sure, *files[1]]), *itertools.product(files[0], b.sure)]
    return any((x.holds(y) and (x.is_array or y.holds(x))) or (y.holds(x) and y.is_array) for x, y in pairs)


def _hidden_overlap(side: _Side, other: _Side, overwrite: bool) -> bool:
    """Where one of them does not show where its data lies, and the output has contents to lose, it is tried out."""
    # It may hold the name of the output, or of the group or file that the output lies in.
    has_name = any(x.holds(y) for x, y in itertools.product(other.storage.locations, side.locations))
    if other.storage.is_known:
        is_hidden = not side.storage.is_known and bool(other.locations)
    else:
        is_hidden = bool(side.locations) or not side.storage.is_known
    out, source = side.value, other.value
    if not (has_name or is_hidden) or not _has_cells(source) or not _has_contents(side, overwrite):
        return False
    if not isinstance(out, Path):
        with contextlib.suppress(NotImplementedError):  # It can only be written.
            return _has_cells(out) and shows_through(out, source)
        return False
    if not (kind := format_for(out)).holds_array(out) or not _has_cells(kind.open(out)):
        return False
    # An earlier result is to stay as it is until the new one is whole, so it is marked only if it looks like the input.
    looks_alike = has_name or _are_alike(corner_values(kind.open(out)), corner_values(source))
    return looks_alike and os.access(out, os.W_OK) and shows_through(kind.open(out, "r+"), source)


def _has_cells(array: Any) -> bool:
    return is_array(array) and 0 not in shape_of(array) and dtypes.kind(dtype_of(array)) != "O"


def _are_alike(a: np.ndarray, b: np.ndarray) -> bool:
    return a.shape == b.shape and not unequal(np.sort(a), np.sort(b)).any()


def _has_contents(side: _Side, overwrite: bool) -> bool:
    out = side.value
    if isinstance(out, Path):
        return overwrite and out.exists()
    if is_zarr(out):
        return out.nchunks_initialized > 0
    return not is_from(out, "h5py", "Dataset") or out.is_virtual or out.id.get_storage_size() > 0


def _mappings(views: Sequence[np.ndarray]) -> Iterator[_Mapped]:
    """The views that are mapped from files. Linux can tell that of any tensor; elsewhere only a memmap does."""
    starts = np.array([view.__array_interface__["data"][0] for view in views], np.uint64)
    if sys.platform == "linux" and views:
        with open("/proc/self/maps", errors="surrogateescape") as maps:
            for addresses, _, offset, _, _, name in (line[:-1].split(maxsplit=5) for line in maps if "/" in line):
                low, high = (int(address, 16) for address in addresses.split("-"))
                for position in np.flatnonzero((starts >= low) & (starts < high)).tolist():
                    if os.path.isfile(name):
                        yield _Mapped(views[position], on_disk(name), low - int(offset, 16))
        return
    for view in views:
        base: Any = view
        while base is not None and not getattr(base, "filename", None):
            base = getattr(base, "base", None)
        if base is not None:
            yield _Mapped(view, on_disk(base.filename), None)


def _share_file_bytes(a: _Mapped, b: _Mapped) -> bool:
    if not a.file.holds(b.file) or a.shift is None or b.shift is None:
        return a.file.holds(b.file)
    if a.shift == b.shift:  # One mapping, in which the addresses have already told.
        return False
    (a_start, a_stop), (b_start, b_stop) = _offsets(a.view, a.shift), _offsets(b.view, b.shift)
    return a_start < b_stop and b_start < a_stop


def _offsets(view: np.ndarray, shift: int) -> tuple[int, int]:
    first = view.__array_interface__["data"][0] - shift
    reach = [(length - 1) * stride for length, stride in zip(view.shape, view.strides, strict=True)]
    return first + sum(n for n in reach if n < 0), first + sum(n for n in reach if n > 0) + view.itemsize
