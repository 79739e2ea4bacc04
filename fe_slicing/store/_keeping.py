"""Whether an array of the caller's keeps what `store` writes to it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fe_slicing.backend import _dtypes as dtypes
from fe_slicing.backend._agreement import differing
from fe_slicing.backend._functions import to_number
from fe_slicing.backend._registry import find
from fe_slicing.config._arguments import Key
from fe_slicing.errors import SlicingError
from fe_slicing.sources._locations import is_from, is_zarr

_MOST_ROUNDING = 0.05  # Of the result's range.


def check_can_keep(key: Key, out: Any) -> None:
    """Refuse an array of which it is known beforehand that it would lose what it is given."""
    if (fault := _fault(out)) is not None:
        raise SlicingError(f"The output {key!r} cannot keep the result, since it {fault}")


def _fault(out: Any) -> str | None:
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


def is_sure_to_keep(out: Any) -> bool:
    if isinstance(out, np.ndarray):
        return type(out) in (np.ndarray, np.memmap)
    return find(out) is not None or (is_from(out, "h5py", "Dataset") and not out.is_virtual)


def check_kept(key: Key, out: Any, index: tuple[slice, ...], values: np.ndarray) -> None:
    """Read back what was just written. An output that can only be written, as to a socket, is taken at its word."""
    try:
        found = out[index] if hasattr(out, "__getitem__") else values
    except NotImplementedError:
        return
    found = np.asarray(found if find(found) is None or isinstance(found, np.ndarray) else to_number(found))
    if found.size != values.size or found.dtype.kind == "O" or differing(values, found.reshape(values.shape)).any():
        raise SlicingError(
            f"The output {key!r}, a {type(out).__name__}, does not keep what is assigned to it: it reads back other "
            "values. Give the array that holds the data, in a dtype that is wide enough, or a path."
        )


class Rounding(NamedTuple):
    """What a narrower float dtype does to one block: its least and greatest value, and the largest error."""

    dtype: str
    low: float
    high: float
    error: float


def converted(key: Key, values: np.ndarray, dtype: str) -> tuple[np.ndarray, Rounding | None]:
    """The values as an array of that dtype holds them. Any that it cannot hold are refused."""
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
                f"The output {key!r} has the value {values[~fits][0]}, which its {dtype} array cannot hold. Give a "
                "wider one."
            )
        if is_exact or values.dtype.kind == "c" or (dtype != "bfloat16" and np.can_cast(values.dtype, dtype)):
            return cast, None
        low, high = values.min(where=is_finite, initial=np.inf), values.max(where=is_finite, initial=-np.inf)
        errors = cast - values
        return cast, Rounding(
            dtype, float(low), float(high), float(np.abs(errors, errors).max(where=is_finite, initial=0))
        )


def _as_bfloat16(values: np.ndarray) -> np.ndarray:
    """Rounded to the nearest, and held in float32, since NumPy has no such dtype."""
    bits = values.astype("float32").view("uint32")
    rounded = ((bits + 0x7FFF + ((bits >> 16) & 1)) & 0xFFFF0000).view("float32")
    return np.where(np.isnan(values), np.float32("nan"), rounded)


def check_rounding(key: Key, blocks: Sequence[Rounding]) -> None:
    """A narrower float may round the result, but not flatten it. One block may be blank, so all are judged at once."""
    low, high = min(own.low for own in blocks), max(own.high for own in blocks)
    size, error = max(abs(low), abs(high)), max(own.error for own in blocks)
    spread = high - low if high - low > 1e-5 * size else size  # Equal values have no range to go by.
    if error > _MOST_ROUNDING * spread:
        raise SlicingError(
            f"The output {key!r} runs from {low:.6g} to {high:.6g}, and its {blocks[0].dtype} array has rounded it by "
            f"up to {error:.2g}. The limit is {_MOST_ROUNDING:.0%} of that range. Give a wider array, or cast with "
            "`finish`."
        )
