"""Exporting a model at the huge length that stands for a stream."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from fe_slicing.config._arguments import listed
from fe_slicing.errors import SlicingError

_ENDLESS = 1 << 36  # A tensor with this many values counts as endless.
_MOST_STEPS = 2000
_RECURRENT = ("gru", "lstm", "rnn_tanh", "rnn_relu")
_STEPPING = (*_RECURRENT, "unbind", "split", "select", "__getitem__")


class NoSteps(TorchFunctionMode):
    """Refuses a model that steps through an endless tensor, whose export would never finish."""

    def __init__(self) -> None:
        super().__init__()
        self._steps = 0.0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in _STEPPING and args and isinstance(args[0], torch.Tensor) and args[0].numel() >= _ENDLESS:
            self._steps += _steps_in(name, *args, **(kwargs or {}))
            if self._steps > _MOST_STEPS:
                raise SlicingError(
                    f"the model steps through its input with {name}, as a recurrent layer does, so it has no graph for "
                    "an endless input. Run just that layer with sliced(..., carry=), which passes its state along. Run "
                    "the convolutions around it with layerwise, and give each stream's parts to the next as chunks."
                )
        return func(*args, **(kwargs or {}))


def _steps_in(name: str, x: Any, /, *args: Any, **kwargs: Any) -> float:
    if name in _RECURRENT:
        return max(x.shape)
    if name == "unbind":
        return x.shape[kwargs.get("dim", args[0] if args else 0)]
    if name == "split" and args and isinstance(args[0], int):
        return x.shape[kwargs.get("dim", args[1] if args[1:] else 0)] / max(1, args[0])
    return 1


class LongPooling(TorchFunctionMode):
    """torch's max_pool1d counts its length in 32 bits. max_pool2d does not, so that takes its place."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_long = getattr(func, "__name__", "") == "max_pool1d" and args and args[0].shape[-1] >= 1 << 31
        return (_max_pool1d if is_long else func)(*args, **(kwargs or {}))


def _max_pool1d(
    x: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    **more: Any,
) -> Any:
    lengths = zip((1, 1, 0, 1), (kernel_size, stride or kernel_size, padding, dilation), strict=True)
    pairs = [(first, *listed(own)) for first, own in lengths]
    return torch.nn.functional.max_pool2d(x.unsqueeze(-2), *pairs, ceil_mode=ceil_mode, **more).squeeze(-2)
