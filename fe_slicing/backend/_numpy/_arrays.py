"""NumPy, which is also where the eager results of immutable frameworks are merged."""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from fe_slicing.backend._base import Backend, InPlaceBackend, Shape, Tensor
from fe_slicing.backend._memory import check_fits_memory
from fe_slicing.errors import SlicingError
from fe_slicing.kernels import _compiled as compiled
from fe_slicing.kernels._multiply_add import multiply_add

ALIGNMENT = 64
CHEAP_TO_COPY = 1 << 20
_ALWAYS_FITS = 1 << 30


def aligned(shape: Shape, dtype: Any, zeroed: bool = False) -> np.ndarray:
    """A new array that TensorFlow and JAX can take over without a copy."""
    dtype = np.dtype(dtype)
    size = math.prod(shape) * dtype.itemsize
    if dtype.hasobject or size < 1 << 14:
        return np.zeros(shape, dtype) if zeroed else np.empty(shape, dtype)
    if size > _ALWAYS_FITS:
        check_fits_memory(size)
    raw = (np.zeros if zeroed else np.empty)(size + ALIGNMENT, np.uint8)
    offset = -raw.ctypes.data % ALIGNMENT
    return raw[offset : offset + size].view(dtype).reshape(shape)


def is_adoptable(array: np.ndarray) -> bool:
    flags = array.flags
    return flags.c_contiguous and flags.writeable and array.size > 0 and array.ctypes.data % ALIGNMENT == 0


def native(array: np.ndarray) -> np.ndarray:
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def copied(array: np.ndarray, user: Backend) -> np.ndarray:
    """A copy in C order and native byte order. It is made on the threads that suit the backend `user`."""
    if array.nbytes < 1 << 14 and array.dtype.isnative:
        return np.array(array, order="C")
    result = aligned(array.shape, array.dtype if array.dtype.isnative else array.dtype.newbyteorder("="))
    compiled.copy_into(result, array, user._team())
    return result


@cache
def _name(dtype: np.dtype[Any]) -> str:
    return {"U": "str", "T": "str", "S": "bytes"}.get(dtype.kind, dtype.name)


class NumpyBackend(InPlaceBackend):
    name = "np"
    xp = np

    def owns(self, x: Any) -> bool:
        return isinstance(x, np.ndarray | np.generic)

    def to_numpy(self, x: Tensor) -> np.ndarray:
        return np.asarray(x)

    def from_numpy(self, array: np.ndarray, device: Any = None) -> Tensor:
        return self.move(array, device)

    def shape(self, x: Tensor) -> Shape:
        return x.shape

    def dtype(self, x: Tensor) -> str:
        return _name(x.dtype)

    def copy(self, x: Tensor) -> Tensor:
        return copied(x, self)

    def thread_modes(self) -> Callable[[], np.errstate]:
        # Before NumPy 2, the error settings belong to the thread, so copying the context does not carry them.
        modes: dict[str, Any] = {"call": np.geterrcall(), **np.geterr()}
        return partial(np.errstate, **modes)

    def _address(self, x: Tensor) -> int:
        return x.ctypes.data if isinstance(x, np.ndarray) and not x.dtype.hasobject else 0

    def _holds(self, array: np.ndarray) -> bool:
        return True

    def _lender(self, x: Tensor) -> Callable[[], Tensor]:
        if x.nbytes <= CHEAP_TO_COPY:
            return x.copy
        locked = x.view()
        locked.flags.writeable = False
        return lambda: locked

    def buffer(self, shape: Shape, value: Any, dtype: str, device: Any = None) -> Tensor:
        result = aligned(shape, dtype, zeroed=value == 0)
        if value is not None and value != 0:
            result[...] = value
        return result

    def combine_into(self, op: str, target: Tensor, x: Tensor, weight: Tensor = None) -> None:
        if op == "set":
            target[...] = x
        elif op != "add":
            (np.maximum if op == "max" else np.minimum)(target, x, out=target)
        elif weight is not None:
            multiply_add(target, x, weight)
        elif target.dtype.kind in "iu" and x.dtype.itemsize == 8:
            _add_without_wrapping(target, x)
        else:
            np.add(target, x, out=target, dtype=target.dtype, casting="unsafe")

    def host_view(self, x: Tensor) -> np.ndarray | None:
        return None if compiled.loops is None else np.asarray(x)

    def window_view(self, x: Tensor, axis: int, size: int, step: int) -> Tensor:
        shape = ((x.shape[axis] - size) // step + 1, *x.shape[:axis], size, *x.shape[axis + 1 :])
        return as_strided(x, shape, (x.strides[axis] * step, *x.strides))


def _add_without_wrapping(target: np.ndarray, x: np.ndarray) -> None:
    total = np.add(target, x)
    if np.any((total < target) != (x < 0)):
        raise SlicingError(f"the sum overflows {target.dtype}. Have the model return float64.")
    target[...] = total


NUMPY = NumpyBackend()
