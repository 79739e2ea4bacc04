"""Convolving a band as fast as torch can."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from fe_slicing.backend._base import Tensor

_FEW_TAPS = 1 << 16  # The most input values that a convolution may copy out, to run as a matrix product.


def _channels_last(x: Tensor) -> Tensor:
    """oneDNN's fastest layout. Unlike `memory_format`, this marks an input with one channel too, and so its result."""
    x = x.movedim(1, -1).contiguous()
    return x.view(-1).view(x.shape).movedim(-1, 1)


def pad(x: Tensor, widths: Sequence[tuple[int, int]], value: Any = 0) -> Tensor:
    return torch.constant_pad_nd(x, [width for pair in reversed(widths) for width in pair], value)


def uses_onednn(like: Tensor, weight: Tensor) -> bool:
    """`like` stands for a convolution's output."""
    is_plain = like.device.type == "cpu" and like.dtype == weight.dtype == torch.float32 and like.ndim == weight.ndim
    return is_plain and torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled


def scratch(like: Tensor, weight: Tensor, inputs_per_output: float) -> float:
    """A convolution's working memory over its output's. Without oneDNN, the CPU copies the input for every tap."""
    is_unfolded = like.device.type == "cpu" and not uses_onednn(like, weight)
    return inputs_per_output + (math.prod(weight.shape[1:]) / weight.shape[0] if is_unfolded else 1)


def convolve(
    x: Tensor,
    widths: Sequence[tuple[int, int]],
    weight: Tensor,
    bias: Tensor | None,
    strides: Sequence[int],
    dilations: Sequence[int],
    groups: int,
    with_onednn: bool,
) -> Tensor:
    """`widths` has the zeros to put around each axis of `x`. As much of that as can be is left to the convolution."""
    rank, pairs = len(strides), widths[-len(strides) :]
    # Zeros at the end that no stride reaches do no harm.
    own = [low if 0 <= low - high < n else min(low, high) for (low, high), n in zip(pairs, strides, strict=True)]
    own = [0 if 0 in x.shape else width for width in own]
    rest = [(low - width, max(0, high - width)) for (low, high), width in zip(pairs, own, strict=True)]
    if any(map(any, rest)):
        x = pad(x, rest)
    if not with_onednn:
        return getattr(torch, f"conv{rank}d")(x, weight, bias, strides, own, dilations, groups)
    if rank == groups == 1 and not own[0]:
        rows = (x.shape[-1] - (weight.shape[-1] - 1) * dilations[0] - 1) // strides[0] + 1
        if len(x) * rows * weight.shape[1] * weight.shape[2] <= _FEW_TAPS:
            return _by_matrices(x, weight, bias, rows, strides[0], dilations[0])
    # torch itself takes a path that is ten times slower for a thin input, as a band is.
    return torch.mkldnn_convolution(
        _channels_last(x) if rank > 1 else x.contiguous(), weight, bias, own, strides, dilations, groups
    )


def _by_matrices(x: Tensor, weight: Tensor, bias: Tensor | None, rows: int, stride: int, dilation: int) -> Tensor:
    """A 1-D convolution as one matrix product. For a stream's short chunks, oneDNN takes longer just to start."""
    (samples, channels, _), (*outer, step) = x.shape, x.stride()
    taps = x.as_strided((samples, channels, weight.shape[-1], rows), (*outer, step * dilation, step * stride))
    taps, matrix = taps.reshape(samples, -1, rows), weight.reshape(1, len(weight), -1).expand(samples, -1, -1)
    return torch.bmm(matrix, taps) if bias is None else torch.baddbmm(bias.unsqueeze(1), matrix, taps)


def transposed(x: Tensor, weight: Tensor, bias: Tensor | None, *options: Sequence[int]) -> Tensor:
    """A transposed convolution by oneDNN. `options` are its padding, output padding, strides and dilations."""
    return torch.ops.mkldnn._convolution_transpose_pointwise(
        _channels_last(x), weight, bias, *options, 1, "none", [], ""
    )
