"""PyTorch."""

import contextlib
import math
import operator
import threading
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import torch

from fe_slicing.backend._base import Download, InPlaceBackend, Shape, Tensor
from fe_slicing.backend._numpy._arrays import CHEAP_TO_COPY, NUMPY, aligned, native
from fe_slicing.backend._out_of_memory import says_out_of_memory
from fe_slicing.backend._torch import _cuda as cuda
from fe_slicing.backend._torch._autocast import no_gradients, with_own_casts
from fe_slicing.backend._torch._memory import is_transformed, is_watched, memory_of
from fe_slicing.backend._torch._threads import thread_modes
from fe_slicing.kernels import _compiled as compiled

# Buffers of this many bytes or more are allocated by NumPy. It asks the kernel for huge pages, which makes the first
# write several times cheaper. Smaller blocks gain nothing, as malloc recycles them with their pages already mapped.
_HUGE = 1 << 25
_WORTH_A_VIEW = 1 << 15
# torch implements few operations for these dtypes, so they are viewed as signed integers of the same width.
_SIGNED_TWIN = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


@cache
def _name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def _rearranged(x: Tensor, fn: Callable[[Tensor], Tensor]) -> Tensor:
    twin = _SIGNED_TWIN.get(x.dtype)
    return fn(x) if twin is None else fn(x.view(twin)).view(x.dtype)


def _by_order(fn: Callable[..., Tensor], *xs: Tensor) -> Tensor:
    """Apply `fn`, which picks values by their order (a maximum, a sort), to tensors that may be unsigned.

    Unsigned values are viewed as signed with the top bit flipped, which keeps their order.
    """
    if (twin := _SIGNED_TWIN.get(xs[0].dtype)) is None:
        return fn(*xs)
    top = torch.iinfo(twin).min
    return (fn(*(x.view(twin) ^ top for x in xs)) ^ top).view(xs[0].dtype)


def _is_just_values(x: Tensor) -> bool:
    """Whether `x` can safely be copied on a side stream: it is not quantized, and no autograd or tracer follows it."""
    return not x.requires_grad and not x.is_quantized and not is_transformed()


class TorchBackend(InPlaceBackend):
    name = "torch"
    xp = torch
    _has_layouts = _graph_spans_threads = True
    _host = torch.device("cpu")

    def owns(self, x: Any) -> bool:
        return isinstance(x, torch.Tensor)

    def to_numpy(self, x: Tensor) -> np.ndarray:
        if x.dtype != torch.bfloat16:
            return x.numpy(force=True)
        try:
            import ml_dtypes
        except ImportError:  # NumPy has no bfloat16 of its own, and float32 holds every value of it.
            return x.float().numpy(force=True)
        return x.detach().view(torch.int16).numpy(force=True).view(ml_dtypes.bfloat16)

    def from_numpy(self, array: np.ndarray, device: Any = None) -> Tensor:
        array = native(array)
        if not array.flags.writeable or any(s < 0 or s % array.itemsize for s in array.strides):
            array = NUMPY.copy(array)
        if NUMPY.dtype(array) == "bfloat16":
            x = torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
        else:
            x = torch.from_numpy(array)
        return self.move(x, device)

    def dtype(self, x: Tensor) -> str:
        return _name(x.dtype)

    def device(self, x: Tensor) -> Any:
        return x.device

    def move(self, x: Tensor, device: Any) -> Tensor:
        if device is None or x.device == device:
            return x
        if x.is_cpu and cuda.is_cuda(device) and type(x) is torch.Tensor and _is_just_values(x):
            return cuda.uploaded(x, device)
        return self.cast(x, self.supported_dtype(_name(x.dtype), torch.device(device))).to(device)

    def cast(self, x: Tensor, dtype: str) -> Tensor:
        return x if _name(x.dtype) == dtype else x.to(getattr(torch, dtype))

    def copy(self, x: Tensor) -> Tensor:
        if x.numel() >= _WORTH_A_VIEW and not x.is_contiguous() and (source := self.host_view(x)) is not None:
            result = torch.empty_like(x)
            if (target := self.host_view(result)) is not None:
                compiled.copy_into(target, source, self._team())
                return result
        return x.clone()

    def full(self, shape: Shape, value: Any, dtype: str, device: Any = None) -> Tensor:
        return torch.full(shape, value, dtype=getattr(torch, dtype), device=device)

    def concat(self, xs: Sequence[Tensor], axis: int) -> Tensor:
        return torch.cat(list(xs), axis)

    def flip(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        return _rearranged(x, lambda t: t.flip(tuple(axes)))

    def swap_axes(self, x: Tensor, one: int, other: int) -> Tensor:
        # Made contiguous because a model may call `view`, and a later clone would keep the transposed strides.
        return x.transpose(one, other).contiguous()

    def take(self, x: Tensor, indices: np.ndarray, axis: int) -> Tensor:
        return _rearranged(x, lambda t: t.index_select(axis, self.from_numpy(indices, x.device)))

    def where(self, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
        twin = _SIGNED_TWIN.get(getattr(a, "dtype", None))
        if twin is None or getattr(b, "dtype", None) != a.dtype:
            return torch.where(condition, a, b)
        return torch.where(condition, a.view(twin), b.view(twin)).view(a.dtype)

    def sum(self, x: Tensor, axes: Sequence[int], keepdims: bool = False) -> Tensor:
        return x.sum(tuple(axes), keepdim=keepdims) if len(axes) else x  # Given no axes, torch would sum them all.

    def supported_dtype(self, dtype: str, device: Any = None) -> str:
        return "float32" if dtype == "float64" and getattr(device, "type", None) == "mps" else dtype

    def resolved_device(self, device: Any) -> Any:
        return torch.empty(0, device=device).device

    def _is_dense(self, x: Tensor) -> bool:
        return x.layout is torch.strided and not x.is_nested

    def is_on_host(self, x: Tensor) -> bool:
        return x.is_cpu

    def _hides_values(self, x: Tensor) -> bool:
        return is_transformed() or x.is_meta

    def is_live(self, x: Tensor, gradients: bool) -> bool:
        return gradients and x.requires_grad

    def detached(self, x: Tensor) -> Tensor:
        return x.detach() if x.requires_grad else x

    def _lender(self, x: Tensor) -> Callable[[], Tensor]:
        # `lend` reuses one copy until torch's version counter shows a write. The counter misses a write through `.data`
        # or `.numpy()`, so `lend` is used only for tensors that are costly to copy.
        if x.requires_grad or x.nbytes <= CHEAP_TO_COPY or torch.is_inference_mode_enabled():
            return x.clone
        own = threading.local()  # One worker's change must not reach another's call.

        def lend() -> Tensor:
            if not hasattr(own, "lent") or own.lent._version:
                own.lent = x.clone()
            return own.lent

        return lend

    def buffer(self, shape: Shape, value: Any, dtype: str, device: Any = None) -> Tensor:
        kind = getattr(torch, dtype)
        size = math.prod(shape) * kind.itemsize
        if size >= _HUGE and device is not None and device.type == "cpu" and not is_watched():
            result = torch.from_numpy(aligned((size,), np.uint8, zeroed=value == 0)).view(kind).view(shape)
            return result if value is None or value == 0 else result.fill_(value)
        if value is None:
            return torch.empty(shape, dtype=kind, device=device)
        return self.full(shape, value, dtype, device)

    def combine_into(self, op: str, target: Tensor, x: Tensor, weight: Tensor = None) -> None:
        if op == "set":
            target.copy_(x)
        elif (twin := _SIGNED_TWIN.get(target.dtype)) is not None and op == "add":
            target.view(twin).add_(x.view(twin))
        elif twin is not None:
            target.copy_(_by_order(torch.maximum if op == "max" else torch.minimum, target, x))
        elif op != "add":
            (torch.maximum if op == "max" else torch.minimum)(target, x, out=target)
        elif weight is None:
            target.add_(x.to(target.dtype) if x.dtype in _SIGNED_TWIN else x)
        else:
            target.addcmul_(x, weight)

    def host_view(self, x: Tensor) -> np.ndarray | None:
        return None if compiled.loops is None else memory_of(x)

    def _team(self) -> compiled.Team:
        return compiled.openmp_team(torch._C.__file__, torch.get_num_threads())

    def window_view(self, x: Tensor, axis: int, size: int, step: int) -> Tensor:
        shape, strides = x.shape, x.stride()
        counted = ((shape[axis] - size) // step + 1, *shape[:axis], size, *shape[axis + 1 :])
        return x.as_strided(counted, (strides[axis] * step, *strides))

    def largest(self, x: Tensor) -> float:
        return float(x.detach().amax())  # `max` would first copy a strided tensor, outside any memory budget.

    def smallest(self, x: Tensor) -> float:
        return float(x.detach().amin())

    def channels_innermost(self, cut_axes: Sequence[int]) -> Callable[[Tensor], Tensor]:
        """On the CPU, argmax over a few channels is up to 20 times faster this way, which repays the copy."""
        scratch = np.empty(0, np.uint8)  # Reused, as a new buffer for each region would fragment the heap.

        def laid_out(x: Tensor) -> Tensor:
            nonlocal scratch
            uncut = [axis for axis in range(x.ndim) if axis not in cut_axes]
            if not x.is_cpu or not any(1 < x.shape[axis] <= 64 for axis in uncut):
                return x
            x = x.permute(order := [*sorted(cut_axes), *uncut])
            if not x.is_contiguous() and (source := self.host_view(x)) is not None:
                scratch = scratch if scratch.size >= x.nbytes else aligned((x.nbytes,), np.uint8)
                target = scratch[: x.nbytes].view(source.dtype).reshape(source.shape)
                compiled.copy_into(target, source, self._team())
                x = torch.from_numpy(target)
            return x.contiguous().permute([order.index(axis) for axis in range(x.ndim)])

        return laid_out

    def _uploader(self, array: Any, axis: int, device: Any, box: tuple[slice, ...]) -> Any:
        if not cuda.is_cuda(device) or (self.owns(array) and (not array.is_cpu or array.requires_grad)):
            return array
        return cuda.SlabUploader(self, array, axis, self.resolved_device(device), box)

    def _download(self, x: Tensor) -> Download | None:
        return cuda.download(x) if cuda.is_cuda(x.device) and _is_just_values(x) else None

    def _sending(self, x: Tensor, device: Any) -> Callable[[], Tensor]:
        if x.device != device and cuda.is_cuda(x.device) and cuda.is_cuda(device):
            return cuda.sending(x, device)
        return super()._sending(x, device)

    def _working_on(self, device: Any) -> Callable[[], contextlib.AbstractContextManager[Any]]:
        if not cuda.is_cuda(device):
            return contextlib.nullcontext
        # Entering the stream also makes `device` the current device.
        return partial(torch.cuda.stream, torch.cuda.current_stream(device))

    def _highest_cell(self, x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor] | None:
        if not cuda.is_cuda(x.device):
            return None
        x, others = x.detach(), [axis for axis in range(x.ndim) if axis not in axes]
        rest = index = (x.amax(others) if others else x).argmax().view(1)  # NaN counts as the highest.
        for axis in sorted(axes, reverse=True):
            x, rest = x.index_select(axis, rest % x.shape[axis]), rest // x.shape[axis]
        return x, index

    def sort_first_axis(self, x: Tensor) -> Tensor:
        if x.dtype == torch.bool:
            return x.byte().sort(0).values.bool()
        return _by_order(lambda own: own.sort(0).values, x)

    def is_out_of_memory(self, error: BaseException) -> bool:
        is_plain = isinstance(error, RuntimeError) and says_out_of_memory(error)
        return is_plain or isinstance(error, torch.cuda.OutOfMemoryError)

    def no_gradients(self) -> contextlib.AbstractContextManager[Any]:
        return no_gradients()

    def thread_modes(self) -> Callable[[], contextlib.AbstractContextManager[Any]]:
        return with_own_casts(thread_modes())

    def _rows(self, x: Tensor, before: tuple[slice, ...]) -> Callable[[Any], Tensor]:
        return super()._rows(x, before) if before else partial(operator.getitem, x)

    def _address(self, x: Tensor) -> int:
        return x.data_ptr() if type(x) is torch.Tensor else 0  # A subclass need not have memory.

    def recomputed(self, fn: Callable[[list[Any]], Any], leaves: Sequence[Any]) -> Any:
        from fe_slicing.backend._torch._recompute import recomputed

        return recomputed(fn, leaves)


BACKEND = TorchBackend()
