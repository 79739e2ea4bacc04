"""Refusing a path or an array that cannot keep an output, or that shares its storage with an input."""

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
from fe_slicing.backend._functions import to_number
from fe_slicing.backend._places import Place, dtype_of, is_array, shape_of
from fe_slicing.errors import SlicingError
from fe_slicing.geometry._reader import Data
from fe_slicing.sources._chunks import read_box
from fe_slicing.sources._locations import (
    Location,
    Storage,
    address_of,
    is_from,
    is_xarray,
    is_zarr,
    on_disk,
    storage_of,
)
from fe_slicing.store._choosing import format_for
from fe_slicing.store._groups import folder_for
from fe_slicing.store._targets import Name
from fe_slicing.store._urls import Url
from fe_slicing.store._views import StoredView

_LONGEST_NAME = 255  # In bytes, on the usual file systems.
_MOST_CORNERS = 32


class _Mapped(NamedTuple):
    """A view of a mapped file. `shift` is a byte's address minus its offset in the file, or None if unknown."""

    view: np.ndarray
    file: Location
    shift: int | None


class _Side:
    """An input or an output. `locations` is the storage that it may use, and `sure` the storage it certainly uses."""

    def __init__(self, name: str, value: Any) -> None:
        self.name, self.value = name, value
        if isinstance(value, Url):
            protocol, address = address_of(value.for_zarr("r"))
            self.storage = Storage([Location((protocol,)).inside(*address.split("/"))])
        elif isinstance(value, Path):
            self.storage = Storage([on_disk(value), on_disk(folder_for(value.resolve()))])
        else:
            self.storage = storage_of(value)
        self.mapped = list(_mappings(self.storage.views))
        self.locations = {*self.storage.locations, *(mapped.file for mapped in self.mapped)}
        self.sure = self.storage.locations
        # A wrapper object may hold a file name without reading that file. Trust the name only if it has no other data.
        shape = getattr(value, "shape", None)
        has_more = len(self.locations) > 1 or any(view.shape == shape for view in self.storage.views)
        if has_more and not is_from(value, "dask.array", "Array") and not hasattr(value, "filename"):
            self.sure = [location for location in self.sure if location.is_array]


def check_path(path: Path) -> None:
    """Refuse a path at which nothing can be made."""
    if "\0" in str(path):
        raise SlicingError(f"The path {str(path)!r} has a null character, which no file name can. Choose another.")
    if max(len(os.fsencode(name)) for name in (*path.parts, f"{path.name}.partial")) > _LONGEST_NAME:
        raise SlicingError(
            f"The path {path} has too long a name. The limit is {_LONGEST_NAME} bytes, and the work in progress adds "
            "'.partial'. Choose a shorter one."
        )
    if (nearest := next(filter(os.path.exists, path.parents), None)) is not None and not nearest.is_dir():
        raise SlicingError(f"{path} cannot be made, since {nearest} is a file and not a folder. Choose another path.")


def check_outputs(outs: Mapping[Name, Any], data: Data, overwrite: bool, resume: bool) -> None:
    taken = [
        _Side(f"the input {key!r}", leaf)
        for key, value in data.items()
        for leaf in nest.leaves(value)
        if is_array(leaf)
    ]
    for key, out in outs.items():
        side = _Side(f"the output {key!r}", out)
        if not isinstance(out, Path | Url):
            _check_array(key, side, resume)
        same = next((other for other in taken if _overlap(side, other)), None)
        same = same or next((other for other in taken if _hidden_overlap(side, other, overwrite)), None)
        if same is not None:
            raise SlicingError(f"The output {key!r} would be written over {same.name}. Give it a place of its own.")
        taken.append(side)


def _check_array(key: Name, side: _Side, resume: bool) -> None:
    out, kind = side.value, type(side.value).__name__
    backend = registry.find(out)
    if not hasattr(out, "__setitem__") or (backend is not None and not backend.mutable):
        raise TypeError(f"store writes to a path, or to an array that can be assigned to, but got a {kind}.")
    if resume:
        raise SlicingError("resume needs a journal, which only a path has. Give a .zarr or .npy path.")
    inner = getattr(out, "variable", out)._data if is_xarray(out) else out
    is_in_memory = isinstance(inner, np.ndarray)
    if (is_xarray(out) or is_from(out, "dask.array", "Array")) and not is_in_memory and side.locations:
        raise SlicingError(
            f"The output {key!r} is a {kind} over stored data. Assigning to it changes a copy in memory, so nothing "
            "would be written. Give the stored array itself, such as zarr.open_array(path, mode='r+'), or a path."
        )
    if (fault := _fault(inner if is_in_memory else out)) is not None:
        raise SlicingError(f"The output {key!r} cannot keep the result, since it {fault}")


def _fault(out: Any) -> str | None:
    """Why the array would lose what is written to it, if that is known beforehand."""
    if (is_zarr(out) and out.read_only) or (is_from(out, "h5py", "Dataset") and out.file.mode == "r"):
        return "is open for reading only. Open it with mode 'r+'."
    if is_from(out, "torch", "Tensor") and out.is_meta:
        return "is on the meta device, and has no memory. Give a tensor on another device."
    if is_from(out, "torch", "Tensor"):
        is_folded = _has_shared_cells(out.shape, out.stride(), 1)
    else:
        is_folded = isinstance(out, np.ndarray) and _has_shared_cells(out.shape, out.strides, out.itemsize)
    if is_folded:
        return "is a broadcast or overlapping view, whose cells share memory. Give a copy of it."
    if not isinstance(out, np.ndarray):
        return None
    if not out.flags.writeable:
        return "is read-only. Give a copy of it, or open its file with mode 'r+'."
    while isinstance(out, np.ndarray):
        if isinstance(out, np.memmap) and out.mode == "c":
            return f"is mapped with mode 'c', so {out.filename} is never written. Open it with mode 'r+'."
        out = out.base
    return None


def _has_shared_cells(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> bool:
    extent = itemsize
    for stride, length in sorted((abs(stride), length) for stride, length in zip(strides, shape, strict=True)):
        if length > 1 and stride < extent:
            return 0 not in shape
        extent += (length - 1) * stride
    return False


def _overlap(a: _Side, b: _Side) -> bool:
    views = itertools.product(a.storage.views, b.storage.views)
    if a.value is b.value or any(np.shares_memory(*pair) for pair in views):
        return True
    if any(_share_file_bytes(*pair) for pair in itertools.product(a.mapped, b.mapped)):
        return True
    files = [[mapped.file for mapped in side.mapped] for side in (a, b)]
    pairs = [*itertools.product(a.sure, [*b.sure, *files[1]]), *itertools.product(files[0], b.sure)]
    return any((x.holds(y) and (x.is_array or y.holds(x))) or (y.holds(x) and y.is_array) for x, y in pairs)


def _hidden_overlap(side: _Side, other: _Side, overwrite: bool) -> bool:
    """Test for an overlap by writing to the output and reading the other side.

    This is done only if inspecting the two sides leaves doubt, and the output already holds data that could be lost.
    """
    # The other side may hold the name of the output, or of the group or file that the output lies in.
    has_name = any(x.holds(y) for x, y in itertools.product(other.storage.locations, side.locations))
    if other.storage.is_known:
        is_hidden = not side.storage.is_known and bool(other.locations)
    else:
        is_hidden = bool(side.locations) or not side.storage.is_known
    out, source = side.value, other.value
    if isinstance(out, Url):
        return False
    if not (has_name or is_hidden) or not _has_cells(source) or not _has_contents(out, overwrite):
        return False
    if not isinstance(out, Path):
        with contextlib.suppress(NotImplementedError):  # The output is write-only.
            return _has_cells(out) and _shows_through(out, source)
        return False
    if not (kind := format_for(out)).holds_array(out) or not _has_cells(kind.open(out)):
        return False
    if isinstance(kind.open(out), StoredView):  # The view is read-only, so go by the file's name.
        return has_name
    # An earlier result should stay untouched until the new one is whole, so test it only if it looks like the input.
    if not has_name:
        corners, source_corners = np.sort(_corner_values(kind.open(out))), np.sort(_corner_values(source))
        if corners.shape != source_corners.shape or unequal(corners, source_corners).any():
            return False
    return os.access(out, os.W_OK) and _shows_through(kind.open(out, "r+"), source)


def _has_cells(array: Any) -> bool:
    return is_array(array) and 0 not in shape_of(array) and dtypes.kind(dtype_of(array)) != "O"


def _corner_values(array: Any) -> np.ndarray:
    """The cells at an array's corners. A flipped or transposed view has the same ones."""
    ends = [sorted({0, int(length) - 1}) for length in shape_of(array)]
    corners = list(itertools.product(*ends))
    corners = corners if len(corners) <= _MOST_CORNERS else [*corners[: _MOST_CORNERS - 1], corners[-1]]
    return np.array([_cell(array, corner).reshape(()) for corner in corners])


def _cell(array: Any, cell: Sequence[int]) -> np.ndarray:
    return np.array(to_number(read_box(array, [range(at, at + 1) for at in cell])))


def _shows_through(out: Any, source: Any) -> bool:
    """Whether a change to the first or the last cell of `out` shows in `source`. Both cells are restored."""
    before = _corner_values(source)
    cells = {tuple(0 for _ in shape_of(out)), tuple(int(length) - 1 for length in shape_of(out))}
    originals = [(tuple(slice(at, at + 1) for at in cell), _cell(out, cell)) for cell in cells]
    try:
        for index, value in originals:
            out[index] = Place.of(out).put((value == 0).astype(value.dtype))
        marked = _corner_values(source)
    finally:
        for index, value in originals:
            out[index] = Place.of(out).put(value)
    # Read once more: a source that changes at every read, such as random noise, would give a false alarm.
    return bool(unequal(before, marked).any() and not unequal(before, _corner_values(source)).any())


def _has_contents(out: Any, overwrite: bool) -> bool:
    if isinstance(out, Path):
        return overwrite and out.exists()
    if is_zarr(out):
        return out.nchunks_initialized > 0
    return not is_from(out, "h5py", "Dataset") or out.is_virtual or out.id.get_storage_size() > 0


def _mappings(views: Sequence[np.ndarray]) -> Iterator[_Mapped]:
    """The views that are mapped from files. Linux lists every mapping. Elsewhere only a memmap is recognised."""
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
    if a.shift == b.shift:  # Within one mapping, np.shares_memory has already given the answer.
        return False
    (a_start, a_stop), (b_start, b_stop) = _offsets(a.view, a.shift), _offsets(b.view, b.shift)
    return a_start < b_stop and b_start < a_stop


def _offsets(view: np.ndarray, shift: int) -> tuple[int, int]:
    first = view.__array_interface__["data"][0] - shift
    reach = [(length - 1) * stride for length, stride in zip(view.shape, view.strides, strict=True)]
    return first + sum(n for n in reach if n < 0), first + sum(n for n in reach if n > 0) + view.itemsize
