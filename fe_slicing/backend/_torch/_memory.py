"""Viewing a torch tensor's memory as a NumPy array, in the cases where it is safe to bypass torch."""

from functools import cache

import numpy as np
import torch
from torch.autograd import forward_ad

from fe_slicing.backend._base import Tensor

count_dispatch_modes = getattr(torch._C, "_len_torch_dispatch_stack", lambda: 0)  # It has no public name.


def is_watched(x: Tensor = None) -> bool:
    """Whether a tracer, a mode or a subclass expects to see every operation."""
    is_tracing = torch.compiler.is_compiling() or torch.jit.is_tracing()
    return is_tracing or torch.overrides.has_torch_function((x,)) or count_dispatch_modes() > 0


def is_transformed() -> bool:
    """Whether a tracer or a transform of torch.func is at work, so that a tensor's values may be out of reach."""
    is_tracing = torch.compiler.is_compiling() or torch.jit.is_tracing()
    return is_tracing or count_dispatch_modes() > 0 or torch._C._are_functorch_transforms_active()


@cache
def _numpy_code(dtype: torch.dtype) -> str | None:
    name = str(dtype).removeprefix("torch.")
    return np.dtype(name).str if name in np.sctypeDict and np.dtype(name).kind in "biufc" else None


class _Exposed:
    """Exposes a tensor's memory to NumPy.

    `Tensor.numpy` does so too, but the tensor can never be resized afterwards, and it may be the caller's.
    """

    def __init__(self, x: Tensor, code: str, address: int) -> None:
        size = x.itemsize
        self._owner = x
        self.__array_interface__ = {
            "version": 3,
            "typestr": code,
            "data": (address, False),
            "shape": x.shape,
            "strides": tuple([size * stride for stride in x.stride()]),
        }


def memory_of(x: Tensor) -> np.ndarray | None:
    """A NumPy view of `x`. Drop the view before any user code can reach `x`, as that code might resize `x`.

    None unless `x` is a plain CPU tensor that nothing tracks, and whose memory holds exactly its values.
    """
    if is_watched(x) or type(x) is not torch.Tensor or not x.is_cpu or (code := _numpy_code(x.dtype)) is None:
        return None
    if x.requires_grad or x.is_neg() or x.is_conj() or forward_ad.unpack_dual(x).tangent is not None:
        return None
    try:
        address = x.data_ptr()
    except RuntimeError:  # A transform of torch.func has wrapped it.
        return None
    return np.asarray(_Exposed(x, code, address)) if address else None
