"""The kind of each of torch's operations. One that is not listed here, nor tagged as pointwise by torch, runs whole."""

import math
import operator
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import numpy as np
import torch

from fe_slicing.backend import _dtypes as dtypes
from fe_slicing.layers import _kinds as kinds
from fe_slicing.layers._graph import Layer, Operand
from fe_slicing.layers._reach import LONGEST_RESAMPLED, SAME, Aligned, Resampled, Window
from fe_slicing.layers._torch import _convolving as convolving
from fe_slicing.layers._torch._operation import Operation

RULES = kinds.Rules()
_rule = RULES.for_names
_MOST_SHRINKING = 32


# Cell by cell.


@_rule(
    "celu elu fill gelu hardshrink hardsigmoid hardswish hardtanh leaky_relu log_sigmoid masked_fill mish relu6 "
    "rsub selu softplus softshrink threshold where clip absolute negative multiply divide subtract floor_divide square "
    "greater greater_equal less less_equal not_equal __and__ __or__ __xor__ zeros_like ones_like full_like"
)
def cellwise(op: Operation) -> Layer | None:
    in_place = op.in_place_form() if op.layers[0] is op.x else None
    return kinds.cellwise(op.spec, op.layers, op.fn, in_place=in_place, is_fresh=op.is_fresh)


@_rule("alias clone contiguous detach lift_fresh_copy to _to_copy type_as")
def _conversion(op: Operation) -> Layer | None:
    if op.x is None or op.value.device != op.device_of_x:
        return None
    return op.x if op.x.dtype == op.spec.dtype else kinds.cellwise(op.spec, [op.x], lambda x: x.to(op.value.dtype))


@_rule("dropout feature_dropout alpha_dropout feature_alpha_dropout")
def _dropout(op: Operation) -> Layer | None:
    return None if op["train"] and op["p"] else op.x


@_rule("expand expand_as broadcast_to")
def _expand(op: Operation) -> Layer | None:
    return op.x and kinds.broadcast(op.spec, op.x, torch.Tensor.expand)


@_rule("copy")
def _copy(op: Operation) -> Layer | None:
    return kinds.broadcast(op.spec, op.layer("src"), lambda x, shape: x.to(op.value.dtype).expand(shape))


# Along some axes, and cell by cell on the others.


def _across(op: Operation, axes: Collection[int], cost: float = 0) -> Layer | None:
    """The operation's other tensors, such as weights, are read whole."""
    if op.x is None or len(op.x.shape) != len(op.spec.shape) or op.layers.count(op.x) > 1:
        return None
    layer = kinds.cellwise(op.spec, [op.x], op.fn, axes, cost=cost, is_fresh=op.is_fresh)
    layer.operands = [layer.operands[0] if own is op.x else kinds.read_whole(own) for own in op.layers]
    return layer


@_rule("softmax log_softmax _softmax _log_softmax glu cumsum cumprod index_select")
def _along_dim(op: Operation) -> Layer | None:
    return _across(op, [op["dim"]])


@_rule("flip roll")
def _along_dims(op: Operation) -> Layer | None:
    return _across(op, op["dims"]) if op["dims"] else None


@_rule("channel_shuffle")
def _along_channels(op: Operation) -> Layer | None:
    return _across(op, [1])


@_rule("prelu")
def _prelu(op: Operation) -> Layer | None:
    layer = _across(op, [1])
    if layer is not None and isinstance(weight := op["weight"], torch.Tensor) and weight.numel() == 1:
        slope = float(weight)
        layer.in_place = lambda values, _: torch.nn.functional.leaky_relu_(values[0], slope)
    return layer


@_rule("layer_norm rms_norm")
def _layer_norm(op: Operation) -> Layer | None:
    return _across(op, range(-len(op["normalized_shape"]), 0))


@_rule("linear matmul")
def _linear(op: Operation) -> Layer | None:
    is_matrix = len(op.layer("weight" if op.name == "linear" else "other").shape) == 2
    return _across(op, [-1], cost=op.x.shape[-1]) if is_matrix and op.x else None


@_rule("index")
def _pick(op: Operation) -> Layer | None:
    """As in x[:, [2, 1, 0]]."""
    axes = [axis for axis, own in enumerate(op["indices"]) if own is not None]
    return _across(op, axes) if len(axes) == 1 and len(op.layers[1].shape) == 1 else None


@_rule("index_put")
def _put_where(op: Operation) -> Layer | None:
    """As in x[x < 0] = 0."""
    if op.x is None or len(op["indices"]) != 1 or len(op.layers) != 3 or op["accumulate"]:
        return None
    _, mask, value = op.layers
    is_plain = (mask.dtype, mask.shape, value.shape) == ("bool", op.x.shape, ())
    return kinds.cellwise(op.spec, op.layers, op.fn, is_fresh=True) if is_plain else None


@_rule("slice_scatter select_scatter")
def _put_part(op: Operation) -> Layer | None:
    """As in x[:, :2] = y."""
    axis, new = op["dim"] % len(op.spec.shape), op.layer("src")
    layer = kinds.cellwise(op.spec, op.layers, op.fn, [axis], is_fresh=True)
    if op.name == "select_scatter":
        links = {at: (at + (at >= axis), SAME) for at in range(len(new.shape))}
        layer.operands = [layer.operands[0], Operand(op.layers[1], links)]
    return layer


@_rule("einsum")
def _einsum(op: Operation) -> Layer | None:
    """An axis can be cut if its letter is in the output, and at most once in each operand."""
    given, arrow, result = op["equation"].replace(" ", "").partition("->")
    if not arrow or "." in given or any(len(set(term)) < len(term) for term in given.split(",")):
        return None
    operands, summed = [], {}
    for x, term in zip(op.layers, given.split(","), strict=True):
        outs = {at: result.index(letter) for at, letter in enumerate(term) if letter in result}
        operands.append(Operand(x, {at: (out, SAME) for at, out in outs.items() if x.shape[at] == op.spec.shape[out]}))
        summed.update({letter: length for letter, length in zip(term, x.shape, strict=True) if letter not in result})
    free = range(len(result))
    return Layer(*op.spec, operands, lambda values, _: op.fn(*values), free, cost=math.prod(summed.values()), scratch=2)


@_rule("repeat")
def _repeat(op: Operation) -> Layer | None:
    return _across(op, [axis for axis, times in enumerate(op["repeats"]) if times > 1])


@_rule("repeat_interleave")
def _repeat_cells(op: Operation) -> Layer | None:
    if op.x is None or not isinstance(times := op.get("repeats"), int) or op["dim"] is None:
        return None
    axis = op["dim"] % len(op.x.shape)
    repeat = partial(torch.repeat_interleave, repeats=times, dim=axis)
    return kinds.aligned(op.spec, [op.x], {axis: Aligned(op.x.shape[axis], up=times)}, repeat, None, slides=False)


@_rule("cat concat concatenate")
def _join(op: Operation) -> Layer | None:
    is_plain = all(len(own.shape) == len(op.spec.shape) for own in op.layers)
    axis = op["dim"] % len(op.spec.shape)
    return kinds.cellwise(op.spec, op.layers, op.fn, [axis], is_fresh=True, joins=axis) if is_plain else None


@_rule("stack")
def _stack(op: Operation) -> Layer | None:
    shape = list(op.spec.shape)
    shape[op["dim"]] = 1
    parts = [kinds.reshaped(own.spec._replace(shape=tuple(shape)), own, op.reader) for own in op.layers]
    return kinds.cellwise(op.spec, parts, lambda *values: torch.cat(values, op["dim"]), [op["dim"]], is_fresh=True)


# Moving cells.


@_rule("view reshape _unsafe_view flatten unflatten squeeze unsqueeze view_as reshape_as")
def _reshape(op: Operation) -> Layer | None:
    return kinds.reshaped(op.spec, op.x, op.reader) if op.x and op.x.dtype == op.spec.dtype else None


@_rule("permute transpose swapaxes swapdims movedim moveaxis t mT numpy_T")
def _permute(op: Operation) -> Layer | None:
    if op.x is None:
        return None
    order = op.fn(torch.empty(list(range(2, 2 + len(op.x.shape))), device="meta")).shape
    return kinds.moved(op.spec, op.x, {length - 2: out for out, length in enumerate(order)}, op.fn)


@_rule("slice narrow select")
def _slice(op: Operation) -> Layer | None:
    if op.x is None or len(op.layers) > 1:
        return None
    cells = range(op.x.shape[op["dim"]])
    if op.name == "select":
        return part(op, op["dim"], cells[op["index"] :][:1])
    if op.name == "narrow":
        return part(op, op["dim"], cells[op["start"] :][: op["length"]])
    return part(op, op["dim"], cells[op["start"] : op["end"] : op["step"]])


def part(op: Operation, axis: int, cells: range) -> Layer:
    """Some cells of one axis of the operation's input. The axis is dropped if the output lacks it."""
    x: Any = op.x
    layer = kinds.sliced(op.spec.name, x, {axis % len(x.shape): cells})
    if layer.shape == op.spec.shape:
        return x if layer.shape == x.shape else layer
    return kinds.reshaped(op.spec, layer, op.reader)


_PAD_MODES = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


@_rule("pad constant_pad_nd reflection_pad#d replication_pad#d")
def _pad(op: Operation) -> Layer | None:
    flat = op.get("pad") or op.get("padding") or []
    mode = _PAD_MODES[op.get("mode") or {"ref": "reflect", "rep": "replicate"}.get(op.name[:3], "constant")]
    if op.x is None or (mode != "constant" and min(flat, default=0) < 0):
        return None
    widths = [(0, 0)] * (len(op.x.shape) - len(flat) // 2) + list(zip(flat[::2], flat[1::2], strict=True))[::-1]
    return kinds.padded(op.spec.name, op.x, widths, op.reader, mode, op.get("value") or 0)


@_rule("pixel_shuffle pixel_unshuffle")
def _pixel_shuffle(op: Operation) -> Layer | None:
    factors = {"down": op.get("downscale_factor") or 1, "up": op.get("upscale_factor") or 1}
    reaches = {axis: Aligned(length, **factors) for axis, length in op.space(2).items()}
    return kinds.aligned(op.spec, op.layers, reaches, op.fn, min(reaches) - 1)


# Sliding windows.


@_rule("conv#d conv_transpose#d convolution")
def _convolution(op: Operation) -> Layer | None:
    weight, x = op.like("weight"), op.layer("input")
    space = op.space(rank := weight.ndim - 2)
    strides, dilations = op.each("stride", rank), op.each("dilation", rank)
    sizes, channels = kinds.extents(weight.shape[2:], dilations), min(space) - 1
    if isinstance(op["padding"], str):
        befores = [(size - 1) // 2 * (op["padding"] == "same") for size in sizes]
    else:
        befores = op.each("padding", rank)
    if "transpose" in op.name or op.get("transposed"):
        return _transposed(op, sizes, strides, befores, dilations)
    windows = dict(zip(space, map(Window, space.values(), sizes, strides, befores), strict=True))
    options = strides, dilations, op["groups"], convolving.uses_onednn(op.value, weight)

    def convolve(values: Any, widths: Any, kernel: Any, bias: Any = None) -> Any:
        return convolving.convolve(values, widths, kernel, bias, *options)

    cost = math.prod(weight.shape[1:])
    scratch = convolving.scratch(op.value, weight, x.nbytes / (op.value.numel() * op.value.itemsize))
    return kinds.convolution(op.spec, op.layers, windows, channels, convolve, cost=cost, scratch=scratch)


def _transposed(op: Operation, sizes: list[int], strides: list[int], lost: list[int], dilations: list[int]) -> Layer:
    weight, space, added = op.like("weight"), op.space(len(sizes)), op.each("output_padding", len(sizes))
    rows = zip(space.items(), sizes, strides, lost, added, strict=True)
    reaches = {axis: kinds.transposing(length, *others) for (axis, length), *others in rows}
    taps = math.prod(weight.shape[2:]) / math.prod(strides)
    is_plain = len(sizes) > 1 and op["groups"] == 1 and all(map(operator.le, added, lost))
    with_onednn = is_plain and convolving.uses_onednn(op.value, weight)

    def fast(x: Any, kernel: Any, bias: Any = None) -> Any:
        return convolving.transposed(x, kernel, bias, lost, added, strides, dilations)

    more = {"cost": taps * weight.shape[0] / op["groups"], "scratch": 2 + taps * (not with_onednn), "is_fresh": True}
    return kinds.aligned(op.spec, op.layers, reaches, fast if with_onednn else op.fn, min(space) - 1, **more)


@_rule("max_pool#d avg_pool#d max_pool#d_with_indices")
def _pooling(op: Operation) -> Layer | None:
    space = op.space(rank := int(op.name.partition("pool")[2][0]))
    kernel = op.each("kernel_size", rank)
    sizes = kinds.extents(kernel, op.each("dilation", rank) if op.get("dilation") else [1] * rank)
    rows = space.values(), sizes, op.each("stride", rank) if op["stride"] else kernel, op.each("padding", rank)
    if op.item:  # Indices count the cells of the whole input.
        return None
    reaches = dict(zip(space, map(kinds.pooling, *rows), strict=True))
    return kinds.aligned(op.spec, op.layers, reaches, op.fn, min(space) - 1, cost=math.prod(kernel), scratch=3)


_RADII = {"nearest": 0, "linear": 1, "cubic": 2}


@_rule(
    "upsample_nearest#d _upsample_nearest_exact#d upsample_linear1d upsample_bilinear2d upsample_trilinear3d "
    "upsample_bicubic2d _upsample_bilinear2d_aa _upsample_bicubic2d_aa"
)
def _resize(op: Operation) -> Layer | None:
    x, radius = op.layer("input"), next(radius for word, radius in _RADII.items() if word in op.name)
    if "scale_factors" not in op.names or (radius and dtypes.kind(x.dtype) != "f"):
        return None
    space = op.space(len(x.shape) - 2)
    if set(space.values()) == {1}:
        return kinds.broadcast(op.spec, x, torch.Tensor.expand)
    ratios = [op.spec.shape[axis] / length for axis, length in space.items()]
    factors = op["scale_factors"] or ratios

    def is_whole(ratio: float, factor: float) -> bool:
        """Nearest multiplies by 1 / ratio in float32, and slips by a cell here and there if that is rounded down."""
        return ratio == factor and ratio.is_integer() and (radius > 0 or float(np.float32(1 / ratio)) >= 1 / ratio)

    if all(map(is_whole, ratios, factors)) and not op.get("align_corners"):
        reaches = {
            at: Aligned(n, 1, int(up), radius, radius) for (at, n), up in zip(space.items(), ratios, strict=True)
        }
        resize = op.fn_with(output_size=None, scale_factors=ratios)
        return kinds.aligned(op.spec, [x], reaches, resize, None, cost=8 * radius, scratch=1, is_fresh=True)

    def alone(axis: int, combs: Any) -> Any:
        sizes = [op.spec.shape[at] if at == axis else combs.shape[2 + n] for n, at in enumerate(space)]
        own = op["scale_factors"] and [factor if at == axis else 1.0 for at, factor in zip(space, factors, strict=True)]
        return op.fn_with(output_size=None if own else sizes, scale_factors=own)(combs)

    return _measured(op, space, alone, lambda step: radius * (max(1, step) if op.name.endswith("aa") else 1))


def _measured(op: Operation, space: dict[int, int], alone: Any, radius_for: Callable[[float], float]) -> Layer | None:
    """Resizing, by the weights that `alone(axis, x)` shows when it resizes just one axis."""
    x: Any = op.x
    dtype = torch.float64 if x.dtype == "float64" else torch.float32

    def resize(axis: int, combs: np.ndarray) -> np.ndarray:
        rank = len(space)
        values = torch.from_numpy(combs).to(dtype).reshape(1, *combs.shape, *[1] * (rank - 1))
        place = 2 + list(space).index(axis)
        # torch has another kernel, which rounds otherwise, for a picture whose two lengths add up to at most 128.
        others = (op.spec.shape[at] for at in space if at != axis)
        across = [min(length, max(2, 129 - op.spec.shape[axis])) if rank == 2 else 2 for length in others]
        values = values.expand(-1, -1, -1, *across).movedim(2, place).contiguous()
        return alone(axis, values).movedim(place, 2)[(0, slice(None), slice(None), *[0] * (rank - 1))].numpy()

    reaches = {}
    for axis, length in space.items():
        new = op.spec.shape[axis]
        if length / new > _MOST_SHRINKING or max(length, new) > LONGEST_RESAMPLED:
            return None
        reaches[axis] = Resampled(length, new, radius_for(length / new), partial(resize, axis))
    return kinds.resampled(op.spec, x, reaches, op.reader)


@_rule("adaptive_avg_pool#d _adaptive_avg_pool#d adaptive_max_pool#d")
def _adaptive_pooling(op: Operation) -> Layer | None:
    space, is_mean = op.space(int(op.name[-2])), "avg" in op.name
    if op.x is None or op.item:
        return None
    if all(op.spec.shape[axis] in (1, length) for axis, length in space.items()):
        axes = [axis for axis, length in space.items() if op.spec.shape[axis] != length]
        reduce = partial(torch.mean if is_mean else torch.amax, dim=axes, keepdim=True)
        return kinds.reduced(op.spec, op.x, axes, reduce, "mean" if is_mean else "max") if axes else op.x

    def alone(axis: int, combs: Any) -> Any:
        return op.fn_with(
            output_size=[op.spec.shape[at] if at == axis else combs.shape[2 + n] for n, at in enumerate(space)]
        )(combs)

    return _measured(op, space, alone, lambda step: step / 2 + 1) if is_mean else None


# Reductions and norms.


@_rule("mean sum amax amin max min var std var_mean std_mean linalg_vector_norm argmax argmin prod logsumexp any all")
def _reduce(op: Operation) -> Layer | None:
    if len(op.layers) > 1:  # max(a, b)
        return cellwise(op)
    x, given = op.layers[0], op.get("dim")
    if not x.shape:
        return None
    axes = [given] if isinstance(given, int) else given or range(len(x.shape))
    kind, finish = _gathering(op, math.prod(x.shape[axis] for axis in axes))
    last, source = len(x.shape) - 1, op.reshaped_from()
    is_over_last = [axis % len(x.shape) for axis in axes] == [last]
    if kind and is_over_last and source and len(source.shape) > last and source.shape[:last] == x.shape[:last]:
        return _reduced_before_flattening(op, source, last, kind, finish)
    return kinds.reduced(op.spec, x, axes, op.fn, kind, finish)


def _gathering(op: Operation, count: int) -> tuple[str, Callable[..., np.ndarray] | None]:
    """The `kind` and `finish` of a reduction over `count` cells. The kind is empty if it cannot be gathered."""
    if op.name == "sum":
        return "mean", lambda mean: mean * count
    if op.name == "linalg_vector_norm" and op["ord"] == 2:
        return "moments", lambda mean, variance: np.sqrt(count * (variance + mean**2))
    if op.name.startswith(("var", "std")):
        correction = next((own for own in (op.get("correction"), op.get("unbiased")) if own is not None), 1)
        power = 1 if op.name.startswith("var") else 0.5
        spread = "moments", lambda mean, variance: (variance * count / max(0, count - correction)) ** power
        return ("mean", None) if op.item else spread
    is_gathered = op.name in ("mean", "max", "min", "amax", "amin") and not op.item
    return op.name.removeprefix("a") if is_gathered else "", None


def _reduced_before_flattening(op: Operation, source: Layer, first: int, kind: str, finish: Any) -> Layer:
    """As in x.flatten(2).mean(-1). The flat view could only be made whole, so the axes that it joins are reduced."""
    axes = range(first, len(source.shape))

    def fn(x: Any) -> Any:
        return op.fn(x.flatten(first)).reshape(*x.shape[:first], *[1] * len(axes))

    spec = op.spec._replace(shape=(*source.shape[:first], *[1] * len(axes)))
    return kinds.reshaped(op.spec, kinds.reduced(spec, source, axes, fn, kind, finish), op.reader)


@_rule("batch_norm instance_norm group_norm _native_batch_norm_legit_no_training")
def _norm(op: Operation) -> Layer | None:
    tensors = [op.get(name) for name in ("weight", "bias", "running_mean", "running_var")]
    if op.x is None or op.item or any(isinstance(own, Layer) for own in tensors):
        return None
    if op.name == "group_norm" or op.get("training") or op.get("use_input_stats"):
        groups = None if op.get("training") else op.get("num_groups") or op.x.shape[1]
        return kinds.normalised(op.spec, op.x, 1, groups, tensors[:2], op["eps"], op.reader)
    shape = [1, -1] + [1] * (len(op.x.shape) - 2)
    arrays: list[Any] = [own if own is None else op.reader.array(own).reshape(shape) for own in tensors]
    weight, bias, mean, variance = arrays
    terms = kinds.gain_and_shift(mean.astype("float64"), variance.astype("float64"), weight, bias, op["eps"])
    return kinds.scaled(op.spec, op.x, kinds.constant(op.reader.tensor(terms, dtypes.sum_dtype(op.x.dtype))), op.reader)


@_rule("scaled_dot_product_attention")
def _attention(op: Operation) -> Layer | None:
    """It runs whole. Only for plain inputs of rank 4 does torch avoid holding a score for every pair of cells."""
    query, key, value = (op.layer(name).shape for name in ("query", "key", "value"))
    is_fused = len(query) == 4 and op["attn_mask"] is None and query[-1] == value[-1] and query[:2] == key[:2]
    return op.unknown(scratch=3 if is_fused else 3 + 2 * key[-2] / value[-1])
