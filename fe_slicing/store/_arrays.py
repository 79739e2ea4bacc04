"""Writing to an array of the caller's, and checking that the array keeps what is written."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fe_slicing.backend import _dtypes as dtypes
from fe_slicing.backend._agreement import differing
from fe_slicing.backend._functions import to_number
from fe_slicing.backend._places import Place, dtype_of, shape_of
from fe_slicing.backend._registry import find
from fe_slicing.errors import SlicingError
from fe_slicing.sources._chunks import in_whole_chunks, largest_chunk, written_chunks
from fe_slicing.sources._locations import is_from, is_zarr
from fe_slicing.store._geotiff import OpenRaster
from fe_slicing.store._targets import Name, Target

_MOST_ROUNDING = 0.05  # As a share of the result's range.
_MOST_ENCODED_BYTES = 1 << 22
# To write any part of a chunk or shard, Zarr holds it as read, decoded, changed, and encoded.
_COPIES_OF_A_CHUNK = 4


class Rounding(NamedTuple):
    """What a narrower float dtype does to one block: its least and greatest value, and the largest error."""

    dtype: str
    low: float
    high: float
    error: float


class ArrayWriter:
    """Writes the blocks of one output to the caller's array. An array that does not suit the output is refused."""

    def __init__(self, name: Name, target: Target, array: Any, labels: Any = None, workers: int = 1) -> None:
        self._name, self._target, self._array = name, target, array
        if isinstance(array, OpenRaster):
            array.fit(name, target)
        self.is_mapped = isinstance(array, np.memmap)
        self._dtype = dtype_of(array) if hasattr(array, "dtype") else target.dtype
        dims = getattr(array, "dims", None)
        if labels is not None and isinstance(dims, tuple) and dims != labels.dims and set(dims) == set(labels.dims):
            raise SlicingError(
                f"The output {name!r} has the dimensions {labels.dims}, but its array has {dims}. Transpose that."
            )
        if hasattr(array, "shape") and shape_of(array) != target.shape:
            raise SlicingError(
                f"The output {name!r} has shape {target.shape}, but its array has {shape_of(array)}. Give one that "
                "matches."
            )
        if dtypes.kind(self._dtype) not in {"f": "fc", "c": "c"}.get(dtypes.kind(target.dtype), "biufc"):
            raise SlicingError(
                f"The output {name!r} has dtype {target.dtype}, which its {self._dtype} array cannot hold. Cast it "
                "with `finish`."
            )
        self._chunks = written_chunks(array) if is_zarr(array) else [1] * len(target.shape)
        self._chunk_bytes = largest_chunk(self._chunks) * array.dtype.itemsize if is_zarr(array) else 0
        # How many bytes Zarr is given at a time. It encodes their chunks in parallel.
        self._encoded_bytes = max(_MOST_ENCODED_BYTES, workers * self._chunk_bytes)

    def write(self, index: tuple[slice, ...], values: np.ndarray) -> Rounding | None:
        values, rounding = _converted(self._name, values, self._dtype)
        if is_zarr(self._array):
            box = [range(part.start, part.stop) for part in index]
            for inside, strip in in_whole_chunks(box, self._chunks, self._array.dtype.itemsize, self._encoded_bytes):
                self._array[tuple(slice(cells.start, cells.stop) for cells in strip)] = values[inside]
        else:
            self._array[index] = Place.of(self._array).put(values)
            if not _is_sure_to_keep(self._array):
                _check_kept(self._name, self._array, index, values)
        return rounding

    def working_bytes(self) -> int:
        """The bytes that any write needs, even for the smallest block."""
        if not is_zarr(self._array):
            return 0
        at_once = min(10, self._encoded_bytes // self._chunk_bytes)
        return _COPIES_OF_A_CHUNK * min(at_once * self._chunk_bytes, max(self._chunk_bytes, self._array.nbytes))

    def units(self) -> list[int]:
        """For each split, the fewest pieces whose cells make whole chunks, so that no two workers share a chunk."""
        periods = [_period(lengths) for lengths in self._chunks]
        return [periods[axis] // math.gcd(periods[axis], step) for axis, _, step, _ in self._target.tracks]


def _period(lengths: int | Sequence[int]) -> int:
    """A block length that never splits a chunk: the chunk length if chunks are regular, or else the whole axis."""
    if not isinstance(lengths, Sequence):
        return lengths
    return lengths[0] if len(set(lengths[:-1])) == 1 and lengths[-1] <= lengths[0] else max(1, sum(lengths))


def _is_sure_to_keep(out: Any) -> bool:
    if isinstance(out, np.ndarray):
        return type(out) in (np.ndarray, np.memmap)
    return find(out) is not None or (is_from(out, "h5py", "Dataset") and not out.is_virtual)


def _check_kept(name: Name, out: Any, index: tuple[slice, ...], values: np.ndarray) -> None:
    """Read back what was just written. A write-only output, such as a network stream, is trusted."""
    try:
        found = out[index] if hasattr(out, "__getitem__") else values
    except NotImplementedError:
        return
    found = np.asarray(found if find(found) is None or isinstance(found, np.ndarray) else to_number(found))
    if found.size != values.size or found.dtype.kind == "O" or differing(values, found.reshape(values.shape)).any():
        raise SlicingError(
            f"The output {name!r}, a {type(out).__name__}, does not keep what is assigned to it: it reads back other "
            "values. Give the array that holds the data, in a dtype that is wide enough, or a path."
        )


def _converted(name: Name, values: np.ndarray, dtype: str) -> tuple[np.ndarray, Rounding | None]:
    """The values cast to `dtype`, and the rounding if it is a narrower float. Values that do not fit are refused."""
    if dtype == values.dtype.name:
        return values, None
    with np.errstate(all="ignore"):
        cast = _as_bfloat16(values) if dtype == "bfloat16" else values.astype(dtype)
        if is_exact := dtypes.is_exact(values.dtype.name):
            fits = (cast.astype(values.dtype) == values) & ((cast < 0) == (values < 0))
        else:
            fits = np.isfinite(cast) == (is_finite := np.isfinite(values))
        if not fits.all():
            raise SlicingError(
                f"The output {name!r} has the value {values[~fits][0]}, which its {dtype} array cannot hold. Give a "
                "wider one."
            )
        if is_exact or values.dtype.kind == "c" or (dtype != "bfloat16" and np.can_cast(values.dtype, dtype)):
            return cast, None
        low, high = values.min(where=is_finite, initial=np.inf), values.max(where=is_finite, initial=-np.inf)
        errors = cast - values
        error = np.abs(errors, out=errors).max(where=is_finite, initial=0)
        return cast, Rounding(dtype, float(low), float(high), float(error))


def _as_bfloat16(values: np.ndarray) -> np.ndarray:
    """Rounded to the nearest, and held in float32, since NumPy has no such dtype."""
    bits = values.astype("float32").view("uint32")
    rounded = ((bits + 0x7FFF + ((bits >> 16) & 1)) & 0xFFFF0000).view("float32")
    return np.where(np.isnan(values), np.float32("nan"), rounded)


def check_rounding(name: Name, blocks: Sequence[Rounding]) -> None:
    """Refuse a narrow float dtype whose rounding error is large compared with the output's range.

    The range is taken over all blocks, since a single block may be nearly constant.
    """
    low, high = min(own.low for own in blocks), max(own.high for own in blocks)
    size, error = max(abs(low), abs(high)), max(own.error for own in blocks)
    spread = high - low if high - low > 1e-5 * size else size  # For a constant output, use its magnitude.
    if error > _MOST_ROUNDING * spread:
        raise SlicingError(
            f"The output {name!r} runs from {low:.6g} to {high:.6g}, and its {blocks[0].dtype} array has rounded it by "
            f"up to {error:.2g}. The limit is {_MOST_ROUNDING:.0%} of that range. Give a wider array, or cast with "
            "`finish`."
        )
