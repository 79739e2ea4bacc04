"""Whether two runs of a user's function gave the same values, give or take rounding."""

from typing import Any

import numpy as np

from fe_slicing.backend import _dtypes as dtypes
from fe_slicing.backend._numpy._arrays import NUMPY
from fe_slicing.backend._places import as_tensor
from fe_slicing.backend._registry import backend_of

# Relative tolerances: the first of the values' range, the second of their largest magnitude. They are loose because
# another batch size or device may pick kernels that use TF32 or 16 bits.
_TOLERANCE = 5e-3
_TOLERANCE_IN_16_BITS = 5e-2


def snapshot(x: Any) -> np.ndarray:
    """A copy on the host, in a dtype that NumPy has. float32 holds every bfloat16 exactly."""
    backend = backend_of(x := as_tensor(x))
    # Copy first: a torch tensor whose memory NumPy has shared can never be resized.
    array = backend.to_numpy(backend.copy(x))
    return array.astype("float32") if NUMPY.dtype(array) == "bfloat16" else array


def unequal(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Where two arrays differ at all. NaN agrees with NaN."""
    return np.asarray((a != b) & ((a == a) | (b == b)))


def differing(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Where two arrays of one shape differ by more than rounding explains. NaN agrees with NaN."""
    differs = unequal(a, b)
    inexact = [name for x in (a, b) if dtypes.kind(name := NUMPY.dtype(x)) in "fc"]
    if not inexact or not differs.any():
        return differs
    is_narrow = min(map(dtypes.bits, inexact)) <= 16
    wide = "complex128" if np.iscomplexobj(a) or np.iscomplexobj(b) else "float64"
    a, b = a.astype(wide), b.astype(wide)
    if not (finite := a[np.isfinite(a)]).size:
        return differs
    with np.errstate(all="ignore"):
        spread, size = 2 * np.abs(finite - finite.mean()).max(), np.abs(finite).max()
        spread = spread if spread > 1e-5 * size else size  # Nearly constant values have no useful range.
        slack = _TOLERANCE_IN_16_BITS * size if is_narrow else _TOLERANCE * spread + 1e-5 * size
        return differs & ~(np.abs(a - b) <= slack)


def disagree(a: Any, b: Any) -> bool:
    """Whether the shapes differ, or any cell does by more than rounding explains."""
    a, b = np.asarray(a), np.asarray(b)
    return a.shape != b.shape or bool(differing(a, b).any())
