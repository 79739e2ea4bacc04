"""The interface that a framework implements."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fe_slicing.errors import SlicingError
from fe_slicing.kernels._compiled import Team, new_threads

Tensor = Any
Shape = tuple[int, ...]


class Download(NamedTuple):
    """A copy to the host that has been started.

    `result()` returns the tensor, and waits for the copy if it must. `is_due()` says whether now is a good time to call
    `result`.
    """

    is_due: Callable[[], bool]
    result: Callable[[], Tensor]


class Backend(ABC):
    """The array operations of one framework.

    Set `name` and `xp`, and implement `owns`, `to_numpy` and `from_numpy`. The other methods are written
    against `xp`; override those where the framework departs from NumPy. Dtypes are names, like "float32".

    Attributes:
        name: What `to_tensor` calls this framework.
        xp: A namespace with NumPy's functions.
        mutable: Whether its arrays can be written to. If so, a model gets a copy, so it cannot change the input.

    Example:
        >>> class Tagged(np.ndarray): ...
        >>> class TaggedBackend(fs.Backend):
        ...     name, xp = "tagged", np
        ...     def owns(self, x): return isinstance(x, Tagged)
        ...     def to_numpy(self, x): return np.asarray(x)
        ...     def from_numpy(self, array, device=None): return array.view(Tagged)
        >>> fs.register_backend(TaggedBackend())
        >>> fs.sliced(abs, fs.ConcatSlicer(2))(fs.to_tensor([-1, 2, -3], "tagged"))
        Tagged([1, 2, 3])
    """

    name: str
    xp: Any
    mutable = True

    @abstractmethod
    def owns(self, x: Any) -> bool:
        """Whether `x` is a dense array of this framework. The answer must depend on its type alone."""

    @abstractmethod
    def to_numpy(self, x: Tensor) -> np.ndarray:
        """`x` on the host. It may share memory with `x`."""

    @abstractmethod
    def from_numpy(self, array: np.ndarray, device: Any = None) -> Tensor:
        """`array` in this framework. It may share memory with `array` only if `mutable`."""

    def shape(self, x: Tensor) -> Shape:
        return tuple(x.shape)

    def dtype(self, x: Tensor) -> str:
        return str(x.dtype.name)

    def device(self, x: Tensor) -> Any:
        """Where `x` is, in the form that `from_numpy` and `move` take. None is the default device."""
        return None

    def move(self, x: Tensor, device: Any) -> Tensor:
        if device not in (None, "cpu"):
            raise SlicingError(
                f"{self.name} arrays cannot go to device={device!r}. Pass the data as tensors of the model's "
                "framework, or pass the torch module or Keras model itself."
            )
        return x

    def cast(self, x: Tensor, dtype: str) -> Tensor:
        return x if self.dtype(x) == dtype else x.astype(dtype)

    def copy(self, x: Tensor) -> Tensor:
        return x.copy() if self.mutable else x

    def full(self, shape: Shape, value: Any, dtype: str, device: Any = None) -> Tensor:
        return self.xp.full(shape, value, dtype=dtype)

    def reshape(self, x: Tensor, shape: Shape) -> Tensor:
        return self.xp.reshape(x, shape)

    def concat(self, xs: Sequence[Tensor], axis: int) -> Tensor:
        return self.xp.concatenate(list(xs), axis)

    def stack(self, xs: Sequence[Tensor], axis: int) -> Tensor:
        return self.xp.stack(list(xs), axis)

    def flip(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        return self.xp.flip(x, tuple(axes))

    def swap_axes(self, x: Tensor, one: int, other: int) -> Tensor:
        return self.xp.swapaxes(x, one, other)

    def take(self, x: Tensor, indices: np.ndarray, axis: int) -> Tensor:
        return self.xp.take(x, indices, axis=axis)

    def where(self, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
        return self.xp.where(condition, a, b)

    def maximum(self, a: Tensor, b: Tensor) -> Tensor:
        return self.xp.maximum(a, b)

    def minimum(self, a: Tensor, b: Tensor) -> Tensor:
        return self.xp.minimum(a, b)

    def sum(self, x: Tensor, axes: Sequence[int], keepdims: bool = False) -> Tensor:
        return self.xp.sum(x, axis=tuple(axes), keepdims=keepdims)

    def largest(self, x: Tensor) -> float:
        """The maximum of `x`, or NaN if `x` contains a NaN."""
        return float(self.xp.max(self.detached(x)))

    def smallest(self, x: Tensor) -> float:
        return float(self.xp.min(self.detached(x)))

    def sort_first_axis(self, x: Tensor) -> Tensor:
        return self.xp.sort(x, axis=0)

    def supported_dtype(self, dtype: str, device: Any = None) -> str:
        """The dtype that stands in for `dtype` where the framework lacks it."""
        return dtype

    def resolved_device(self, device: Any) -> Any:
        """A device as the user wrote it, in the form that `device` returns."""
        return device

    def is_on_host(self, x: Tensor) -> bool:
        return True

    def is_traced(self, x: Tensor) -> bool:
        """Whether `x` is a symbolic tensor, as under `tf.function` or `jax.jit`, and so has no values yet."""
        return False

    def is_tracing(self) -> bool:
        return False

    def _hides_values(self, x: Tensor) -> bool:
        """Whether the values of `x` cannot be read, so that checks on them must be skipped."""
        return self.is_traced(x)

    def is_live(self, x: Tensor, gradients: bool) -> bool:
        """Whether `x` is being traced or differentiated, so that operations on it must stay in its framework."""
        return self.is_traced(x)

    def detached(self, x: Tensor) -> Tensor:
        """`x` detached from its autograd graph, in frameworks whose tensors keep that graph alive."""
        return x

    def stop_gradient(self, x: Tensor) -> Tensor:
        return self.detached(x)

    def no_gradients(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def thread_modes(self) -> Callable[[], contextlib.AbstractContextManager[Any]]:
        """Record this thread's modes, such as autocast. The result makes a context that applies them in a worker."""
        return contextlib.nullcontext

    def recomputed(self, fn: Callable[[list[Any]], Any], leaves: Sequence[Any]) -> Any:
        """`fn(leaves)`, keeping no activations: the backward pass calls it again."""
        raise SlicingError(
            f"recompute needs torch, TensorFlow or JAX, but the pieces are {self.name} arrays. Convert the input."
        )

    def user_code(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        """`fn`, converted as the framework's tracer would convert it if it called `fn` directly.

        TensorFlow's AutoGraph does not rewrite our code, and so would not reach a user's function that we call.
        """
        return fn

    def require_all(self, condition: Tensor, message: str) -> None:
        """Raise unless every element of `condition` holds."""
        if not self.is_traced(condition) and not bool(condition.all()):
            raise SlicingError(message)

    def raise_pending_errors(self, x: Tensor) -> None:  # noqa: B027 - most frameworks raise at once.
        """Wait until `x` is computed, so that an asynchronous framework raises any out-of-memory error here."""

    def is_out_of_memory(self, error: BaseException) -> bool:
        return isinstance(error, MemoryError)

    # The rest serves `Place` and `Workspace`, which move values between frameworks and devices.

    _has_layouts = False  # Whether its array type also serves for sparse or ragged data.
    _graph_spans_threads = False  # Whether a gradient reaches what another thread has computed.
    _host: Any = None

    def _rows(self, x: Tensor, before: tuple[slice, ...]) -> Callable[[Any], Tensor]:
        """A function that indexes the axis after `before`."""
        return lambda index: x[(*before, index, ...)]

    def _address(self, x: Tensor) -> int:
        """Where the memory of `x` begins, or 0 if that is unknown or cannot be written to."""
        return 0

    def _is_dense(self, x: Tensor) -> bool:
        return True

    def _adopt(self, array: np.ndarray, device: Any = None) -> Tensor:
        """Like `from_numpy`, but may skip the copy. Nobody may write to `array` afterwards."""
        return self.from_numpy(array, device)

    def _holds(self, array: np.ndarray) -> bool:
        return array.dtype.kind not in "OSUTMm" and array.dtype.names is None

    def _lender(self, x: Tensor) -> Callable[[], Tensor]:
        """A function that returns `x` for each call of a model. No call can change what later calls get."""
        return lambda: self.copy(x)

    def _team(self) -> Team:
        """The threads on which the compiled loops run beside this framework's models."""
        return new_threads()

    def _uploader(self, array: Any, axis: int, device: Any, box: tuple[slice, ...]) -> Any:
        """Wrap a host array so that its slices are read onto `device`. By default it is returned as it is.

        All the slices must lie inside `box`, and they are read in order along `axis`.
        """
        return array

    def _download(self, x: Tensor) -> Download | None:
        """Start an asynchronous copy of `x` to the host. None if `x` is on the host, or the copy would block."""
        return None

    def _sending(self, x: Tensor, device: Any) -> Callable[[], Tensor]:
        """Start to move `x` to another device. Call the result, in the thread that will use the tensor, to get it."""
        moved = self.move(x, device)
        return lambda: moved

    def _working_on(self, device: Any) -> Callable[[], contextlib.AbstractContextManager[Any]]:
        """Makes a context in which another thread works on this device, as the calling thread would."""
        return contextlib.nullcontext

    def _highest_cell(self, x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor] | None:
        """Find the position on `axes` of a NaN, or else of the maximum, without making the host wait.

        Returns the values of `x` at that position and its flat index, or None if the backend cannot do this.
        """
        return None


class InPlaceBackend(Backend):
    """A framework whose arrays can be written in place (NumPy, torch), so gathering and merging need fewer copies."""

    @abstractmethod
    def buffer(self, shape: Shape, value: Any, dtype: str, device: Any = None) -> Tensor:
        """An array to write into. It is filled with `value`, or uninitialised if `value` is None."""

    @abstractmethod
    def combine_into(self, op: str, target: Tensor, x: Tensor, weight: Tensor = None) -> None:
        """Apply "add" (of `x`, or of `x * weight`), "max", "min" or "set" to `target` in place."""

    @abstractmethod
    def host_view(self, x: Tensor) -> np.ndarray | None:
        """A short-lived NumPy view of `x` for the C loops. None if they are not built, or cannot safely use `x`."""

    @abstractmethod
    def window_view(self, x: Tensor, axis: int, size: int, step: int) -> Tensor:
        """A view of the windows along `axis`, numbered by a new first axis."""

    def channels_innermost(self, cut_axes: Sequence[int]) -> Callable[[Tensor], Tensor]:
        """A function that reorders a tensor's memory to speed up a reduction over the uncut axes, such as argmax.

        Each call of that function may overwrite the result of the call before.
        """
        return lambda x: x
