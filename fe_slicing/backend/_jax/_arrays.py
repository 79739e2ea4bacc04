"""JAX."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import jax
import jax.experimental
import jax.numpy as jnp
import numpy as np

from fe_slicing.backend import _dtypes as dtypes
from fe_slicing.backend._base import Backend, Download, Shape, Tensor
from fe_slicing.backend._numpy._arrays import NUMPY, native
from fe_slicing.backend._out_of_memory import says_out_of_memory
from fe_slicing.errors import SlicingError

_ENABLE_X64 = "Call jax.config.update('jax_enable_x64', True) first."
# Older releases of JAX have this only in `jax.experimental`.
_enable_x64 = jax.enable_x64 if hasattr(jax, "enable_x64") else jax.experimental.enable_x64


class JaxBackend(Backend):
    name = "jax"
    xp = jnp
    mutable = False

    def owns(self, x: Any) -> bool:
        return isinstance(x, jax.Array | jax.core.Tracer)

    def to_numpy(self, x: Tensor) -> np.ndarray:
        return np.asarray(x)

    def from_numpy(self, array: np.ndarray, device: Any = None) -> Tensor:
        return self._adopt(NUMPY.copy(array), device)

    def dtype(self, x: Tensor) -> str:
        return NUMPY.dtype(x)

    def device(self, x: Tensor) -> Any:
        if self.is_traced(x) or len(devices := x.devices()) > 1:
            return None
        [device] = devices
        # JAX moves an uncommitted array to whichever device needs it. None keeps its pieces uncommitted too.
        is_free = not x.committed and device == (_resolve(jax.config.jax_default_device) or jax.local_devices()[0])
        return None if is_free else device

    def move(self, x: Tensor, device: Any) -> Tensor:
        device = _resolve(device)
        return x if device is None or self.device(x) == device else jax.device_put(x, device)

    def cast(self, x: Tensor, dtype: str) -> Tensor:
        return super().cast(x, self.supported_dtype(dtype))

    def full(self, shape: Shape, value: Any, dtype: str, device: Any = None) -> Tensor:
        dtype = self.supported_dtype(dtype)
        return self.move(jnp.full(shape, np.asarray(value, dtype), dtype), device)

    def supported_dtype(self, dtype: str, device: Any = None) -> str:
        return str(jax.dtypes.canonicalize_dtype(dtype).name)

    def is_on_host(self, x: Tensor) -> bool:
        return all(device.platform == "cpu" for device in x.devices())

    def is_traced(self, x: Tensor) -> bool:
        return isinstance(x, jax.core.Tracer)

    def stop_gradient(self, x: Tensor) -> Tensor:
        return jax.lax.stop_gradient(x)

    def _adopt(self, array: np.ndarray, device: Any = None) -> Tensor:
        if array.dtype.kind in "iu" and array.itemsize == 8 and array.size:
            narrowed = self.supported_dtype(array.dtype.name)
            lowest, highest = dtypes.extremes(narrowed)
            if not lowest <= int(array.min()) <= int(array.max()) <= highest:
                raise SlicingError(
                    f"JAX would cut these {array.dtype} values down to {narrowed}, which cannot hold them. "
                    f"{_ENABLE_X64}"
                )
        if array.dtype in (np.float64, np.complex128) and self.supported_dtype("float64") != "float64":
            with np.errstate(over="ignore"):
                narrow = array.astype(self.supported_dtype(array.dtype.name))
            if (np.isinf(narrow) != np.isinf(array)).any():
                raise SlicingError(f"JAX would turn some of these {array.dtype} values into infinity. {_ENABLE_X64}")
            array = narrow
        return jax.device_put(native(array), _resolve(device), may_alias=True)

    def raise_pending_errors(self, x: Tensor) -> None:
        if not self.is_traced(x):
            x.block_until_ready()

    def thread_modes(self) -> Callable[[], contextlib.AbstractContextManager[Any]]:
        """JAX's modes, such as `default_matmul_precision`, are found by type: they share `default_device`'s class."""
        values = {mode: mode.value for mode in list(vars(jax).values()) if isinstance(mode, type(jax.default_device))}
        is_eager, is_wide = jax.config.jax_disable_jit, jax.config.jax_enable_x64

        @contextlib.contextmanager
        def entered() -> Iterator[None]:
            with jax.disable_jit(is_eager), _enable_x64(is_wide), contextlib.ExitStack() as stack:
                for mode, value in values.items():
                    if mode.value != value:
                        stack.enter_context(mode(value))
                yield

        return entered

    def recomputed(self, fn: Callable[[list[Any]], Any], leaves: Sequence[Any]) -> Any:
        return jax.checkpoint(lambda: fn(list(leaves)))()

    def is_out_of_memory(self, error: BaseException) -> bool:
        return isinstance(error, jax.errors.JaxRuntimeError | ValueError) and says_out_of_memory(error)

    def resolved_device(self, device: Any) -> Any:
        return _resolve(device)

    def _download(self, x: Tensor) -> Download | None:
        if self.is_on_host(x):
            return None
        x.copy_to_host_async()
        # Always due: `x` holds device memory, so it should leave the queue as soon as another download joins it.
        return Download(lambda: True, lambda: x)

    def _working_on(self, device: Any) -> Callable[[], contextlib.AbstractContextManager[Any]]:
        return partial(jax.default_device, device)


def _resolve(device: Any) -> Any:
    if not isinstance(device, str):
        return device
    platform, _, number = device.partition(":")
    return jax.devices(platform)[int(number or 0)]


BACKEND = JaxBackend()
