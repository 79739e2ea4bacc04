"""TensorFlow."""

import contextlib
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import tensorflow as tf

from fe_slicing.backend import _dtypes as dtypes
from fe_slicing.backend._base import Backend, Shape, Tensor
from fe_slicing.backend._numpy._arrays import is_adoptable, native
from fe_slicing.errors import SlicingError


def _on(device: Any) -> contextlib.AbstractContextManager[Any]:
    return tf.device(device) if device else contextlib.nullcontext()


def _apply(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return fn(*args, **kwargs)


@cache
def _apply_with_autograph() -> Callable[..., Any]:
    return tf.autograph.to_graph(_apply)


@cache
def _has_accelerator() -> bool:
    return any(device.device_type != "CPU" for device in tf.config.get_visible_devices())


class TensorFlowBackend(Backend):
    name = "tf"
    xp = tf
    mutable = False

    def owns(self, x: Any) -> bool:
        return isinstance(x, tf.Tensor | tf.Variable)

    def to_numpy(self, x: Tensor) -> np.ndarray:
        if isinstance(x, tf.Variable) or x.dtype == tf.string:
            return np.asarray(x.numpy(), object if x.dtype == tf.string else None)
        return np.asarray(x)  # Unlike .numpy(), this does not copy.

    def from_numpy(self, array: np.ndarray, device: Any = None) -> Tensor:
        with _on(device):
            # Copied first, because TensorFlow may share an aligned buffer that the caller can still change.
            return tf.convert_to_tensor(native(array).copy(), tf.string if array.dtype.kind in "OSU" else None)

    def shape(self, x: Tensor) -> Shape:
        if x.shape.rank is None:
            raise SlicingError("a tensor of unknown rank cannot be cut or merged. Use tf.ensure_shape on it.")
        return tuple(x.shape.as_list())

    def device(self, x: Tensor) -> Any:
        return x.device if _has_accelerator() and not self.is_traced(x) else None

    def move(self, x: Tensor, device: Any) -> Tensor:
        if not device:
            return x
        with _on(device):
            return tf.identity(x)

    def cast(self, x: Tensor, dtype: str) -> Tensor:
        return x if x.dtype.name == dtype else tf.cast(x, dtype)

    def copy(self, x: Tensor) -> Tensor:
        return tf.identity(x) if isinstance(x, tf.Variable) else x

    def full(self, shape: Shape, value: Any, dtype: str, device: Any = None) -> Tensor:
        with _on(device):
            return tf.fill(shape, tf.constant(np.asarray(value, tf.as_dtype(dtype).as_numpy_dtype)))

    def reshape(self, x: Tensor, shape: Shape) -> Tensor:
        return tf.reshape(x, [-1 if length is None else length for length in shape])

    def concat(self, xs: Sequence[Tensor], axis: int) -> Tensor:
        return tf.concat(list(xs), axis)

    def flip(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        return tf.reverse(x, list(axes))

    def swap_axes(self, x: Tensor, one: int, other: int) -> Tensor:
        order = list(range(x.shape.rank))
        order[one], order[other] = order[other], order[one]
        return tf.transpose(x, order)

    def take(self, x: Tensor, indices: np.ndarray, axis: int) -> Tensor:
        return tf.gather(x, indices, axis=axis)

    def maximum(self, a: Tensor, b: Tensor) -> Tensor:
        return a | b if a.dtype == tf.bool else tf.maximum(a, b)

    def minimum(self, a: Tensor, b: Tensor) -> Tensor:
        return a & b if a.dtype == tf.bool else tf.minimum(a, b)

    def sum(self, x: Tensor, axes: Sequence[int], keepdims: bool = False) -> Tensor:
        return tf.reduce_sum(x, list(axes), keepdims=keepdims)

    def is_on_host(self, x: Tensor) -> bool:
        return not _has_accelerator() or "CPU" in x.device

    def is_traced(self, x: Tensor) -> bool:
        return tf.is_symbolic_tensor(x) or tf.inside_function()

    def is_tracing(self) -> bool:
        return tf.inside_function()

    def is_live(self, x: Tensor, gradients: bool) -> bool:
        return self.is_traced(x) or (gradients and dtypes.kind(x.dtype.name) in "fc")

    def stop_gradient(self, x: Tensor) -> Tensor:
        return tf.stop_gradient(x) if x.dtype.is_floating else x

    def _adopt(self, array: np.ndarray, device: Any = None) -> Tensor:
        # DLPack aborts the whole process on a buffer that is not aligned.
        if array.dtype.kind in "fiu" and array.dtype.isnative and is_adoptable(array) and not self.is_tracing():
            return self.move(tf.experimental.dlpack.from_dlpack(array.__dlpack__()), device)
        return self.from_numpy(array, device)

    def _holds(self, array: np.ndarray) -> bool:
        if array.dtype == object:  # Text becomes a tensor, but records and cropped masks cannot.
            return not array.size or isinstance(array.flat[0], str | bytes)
        return array.dtype.kind in "SU" or super()._holds(array)

    def largest(self, x: Tensor) -> float:
        return float(tf.reduce_max(x))

    def smallest(self, x: Tensor) -> float:
        return float(tf.reduce_min(x))

    def sort_first_axis(self, x: Tensor) -> Tensor:
        wide = x if x.dtype.size >= 4 else tf.cast(x, tf.float32)  # tf.sort lacks some narrow types.
        return tf.cast(tf.sort(wide, axis=0), x.dtype)

    def require_all(self, condition: Tensor, message: str) -> None:
        if self.is_traced(condition):
            tf.debugging.Assert(tf.reduce_all(condition), [f"<fe_slicing>{message}</fe_slicing>"])
        elif not tf.reduce_all(condition):
            raise SlicingError(message)

    def is_out_of_memory(self, error: BaseException) -> bool:
        return isinstance(error, tf.errors.ResourceExhaustedError)

    def _working_on(self, device: Any) -> Callable[[], contextlib.AbstractContextManager[Any]]:
        return partial(_on, device)

    def user_code(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        return partial(_apply_with_autograph(), fn) if tf.inside_function() else fn

    def thread_modes(self) -> Callable[[], contextlib.AbstractContextManager[Any]]:
        device = tf.identity(0.0).device  # No public API gives the active device scope, so run an op to find it.
        return lambda: _on(device if device != tf.identity(0.0).device else None)

    def recomputed(self, fn: Callable[[list[Any]], Any], leaves: Sequence[Any]) -> Any:
        from fe_slicing.backend._tensorflow._recompute import recomputed

        return recomputed(self, fn, leaves)


BACKEND = TensorFlowBackend()
