"""The kind of each of Keras's own layers and operations. Any other runs whole, and so does a subclass of one."""

import itertools
import math
from collections.abc import Callable, Collection, Sequence
from functools import partial
from operator import itemgetter
from typing import Any

import keras
import numpy as np

from fe_slicing.backend._base import Tensor
from fe_slicing.backend._places import cells_of
from fe_slicing.layers import _kinds as kinds
from fe_slicing.layers._graph import Layer, Reader, Spec, WrongShape
from fe_slicing.layers._reach import LONGEST_RESAMPLED, Aligned, Resampled, Window


class Call:
    """One call of a Keras layer or operation, whose arguments have a `Layer` for each tensor.

    Attributes:
        op: The Keras layer or operation.
        layers: The layers among the arguments. `fn` takes their values.
        x: The first of them.
        outputs: The symbolic outputs; and `spec`, that of the first.
    """

    def __init__(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], reader: Reader) -> None:
        self.op, self.args, self.kwargs, self.reader = op, args, kwargs, reader
        self.layers = [own for own in keras.tree.flatten((args, kwargs)) if isinstance(own, Layer)]
        self.x, self.fn = self.layers[0], self.fn_of(op)
        symbolic = [keras.KerasTensor(own.shape, own.dtype) for own in self.layers]
        self.outputs = self.fn_of(getattr(op, "compute_output_spec", op))(*symbolic)
        self.name = f"{op.name} ({type(op).__name__})" if hasattr(op, "name") else op.__name__
        self.specs = [Spec(self.name, tuple(own.shape), own.dtype) for own in keras.tree.flatten(self.outputs)]
        self.spec = self.specs[0]
        if any(length is None or length < 1 for spec in self.specs for length in spec.shape):
            raise ValueError(f"Its output would have shape {self.spec.shape}.")

    def fn_of(self, op: Any) -> Callable[..., Any]:
        def fn(*values: Tensor) -> Any:
            rest = iter(values)
            given = (self.args, self.kwargs)
            args, kwargs = keras.tree.map_structure(lambda own: next(rest) if isinstance(own, Layer) else own, given)
            return op(*args, **kwargs)

        return fn

    def fn_with(self, **changed: Any) -> Callable[..., Any]:
        """The function of a layer that has this one's weights, and some other settings."""
        twin = object.__new__(type(self.op))
        vars(twin).update(vars(self.op), **changed)
        return self.fn_of(twin)

    @property
    def channels(self) -> int:
        return 1 if getattr(self.op, "data_format", None) == "channels_first" else len(self.x.shape) - 1

    @property
    def space(self) -> dict[int, int]:
        """The input's spatial axes, with their lengths."""
        return {axis: length for axis, length in enumerate(self.x.shape) if axis not in (0, self.channels)}


_RULES = kinds.Rules()
_rule = _RULES.for_names


def layers_of(call: Call) -> Any:
    """A layer for each output of the call, in the outputs' structure."""
    name = "Cast" if call.op is keras.ops.cast else type(call.op).__name__
    is_keras = name == "Cast" or type(call.op).__module__.startswith("keras.")
    has_extras = "mask" in call.kwargs or "training" in call.kwargs
    if is_keras and not has_extras and (rule := _RULES.get(name)) and (layer := rule(call)):
        return layer
    # Some layers, such as RandomInvert, take themselves to be training unless they are told otherwise.
    fn = call.fn_of(partial(call.op, training=False)) if isinstance(call.op, keras.Layer) else call.fn
    if isinstance(call.outputs, keras.KerasTensor):
        return kinds.unknown(call.spec, call.layers, fn, _scratch(call))
    size = sum(Layer(*spec).nbytes for spec in call.specs)
    flat = kinds.unknown(Spec(call.name, (size,), "uint8"), call.layers, lambda *x: keras.tree.flatten(fn(*x)))
    flat.is_array = False
    items = [kinds.unknown(spec, [flat], itemgetter(at), 0) for at, spec in enumerate(call.specs)]
    return keras.tree.pack_sequence_as(call.outputs, items)


def _scratch(call: Call) -> float:
    """Attention holds a score for every pair of cells."""
    if "Attention" not in type(call.op).__name__:
        return 2
    heads = getattr(call.op, "num_heads", 1)
    return 6 + 2 * heads * math.prod(call.layers[-1].shape[1:-1]) / call.spec.shape[-1]


_CELLWISE = (
    "abs absolute celu clip cos divide elu equal erf exp exponential gelu greater greater_equal hard_shrink "
    "hard_sigmoid hard_silu hard_tanh leaky_relu less less_equal linear log log1p log_sigmoid mish negative "
    "not_equal power reciprocal relu relu6 round rsqrt selu sigmoid sign silu sin soft_shrink softplus "
    "softsign sparse_plus sqrt square squareplus tanh tanh_shrink true_divide where"
)
_OVER_CHANNELS = ("softmax", "log_softmax", "sparsemax")


def _class_name(function: str) -> str:
    return "".join(map(str.capitalize, function.split("_")))


def _across(call: Call, axes: Collection[int], fn: Any = None, cost: float = 0) -> Layer | None:
    if len(call.x.shape) != len(call.spec.shape) or len(call.layers) > 1:
        return None
    return kinds.cellwise(call.spec, call.layers, fn or call.fn, axes, cost=cost, scratch=2)


def _activated(call: Call, layer: Layer | None) -> Layer | None:
    """A layer followed by its activation. One that is not Keras's own may look at any cells."""
    activation = call.op.activation
    is_own_layer = type(activation) in (keras.layers.ReLU, keras.layers.LeakyReLU, keras.layers.ELU)
    name = getattr(activation, "__name__", "") if getattr(activation, "__module__", "").startswith("keras.") else ""
    if layer is None or activation is None or name == "linear":
        return layer
    if is_own_layer or name in (*_CELLWISE.split(), *_OVER_CHANNELS):
        return kinds.cellwise(call.spec, [layer], activation, [-1] * (name in _OVER_CHANNELS), scratch=1)
    return kinds.unknown(call.spec._replace(name=f"the activation of {call.name}"), [layer], activation)


@_rule("Activation")
def _activation(call: Call) -> Layer | None:
    return _activated(call, call.x) if call.x.dtype == call.spec.dtype else _activated(call, _cast(call))


@_rule("Cast")
def _cast(call: Call) -> Layer | None:
    return kinds.cellwise(call.spec, [call.x], partial(keras.ops.cast, dtype=call.spec.dtype))


@_rule(
    "Identity Dropout SpatialDropout#D GaussianNoise GaussianDropout AlphaDropout ActivityRegularization RandomFlip "
    "RandomRotation RandomZoom RandomTranslation RandomContrast RandomBrightness"
)
def _unchanged(call: Call) -> Layer | None:
    return call.x if call.x.dtype == call.spec.dtype else _cast(call)


@_rule(
    "ReLU LeakyReLU ELU Add Subtract Multiply Average Maximum Minimum " + " ".join(map(_class_name, _CELLWISE.split()))
)
def _cellwise(call: Call) -> Layer | None:
    """A merging layer gives an input of lower rank new axes after the batch. An operation broadcasts as NumPy does."""
    layers, rank, is_layer = [], len(call.spec.shape), isinstance(call.op, keras.Layer)
    others = (own for own in keras.tree.flatten((call.args, call.kwargs)) if not isinstance(own, Layer))
    shapes = [tuple(getattr(own, "shape", ())) for own in others]
    for x in call.layers:
        shape = (*x.shape[:1], *[1] * (rank - len(x.shape)), *x.shape[1:]) if is_layer else x.shape
        layers.append(x if shape == x.shape else kinds.reshaped(x.spec._replace(shape=shape), x, call.reader))
    if not is_layer and any(isinstance(own, list | tuple) for own in call.args):
        return None
    return kinds.cellwise(call.spec, layers, call.fn, _axes_with_weights(shapes), scratch=1)


def _axes_with_weights(shapes: Sequence[Sequence[int]]) -> set[int]:
    """The axes, counted from the end, along which any of these broadcast arrays has more than one value."""
    return {axis for shape in shapes for axis in range(-len(shape), 0) if shape[axis] > 1}


@_rule("PReLU")
def _prelu(call: Call) -> Layer | None:
    return _across(call, _axes_with_weights([call.op.alpha.shape]))


@_rule("Rescaling")
def _rescaling(call: Call) -> Layer | None:
    shapes = [np.shape(call.op.scale), np.shape(call.op.offset)]
    return (
        None
        if any(shapes) and keras.config.image_data_format() != "channels_last"
        else _across(call, _axes_with_weights(shapes))
    )


@_rule("Softmax LogSoftmax BatchNormalization LayerNormalization RMSNormalization UnitNormalization Normalization")
def _along_axis(call: Call) -> Layer | None:
    if (axes := call.op.axis) is None:
        return _across(call, []) if type(call.op).__name__ == "Normalization" else None
    return _across(call, keras.tree.flatten(axes))


@_rule("Dense")
def _dense(call: Call) -> Layer | None:
    return _activated(call, _across(call, [-1], call.fn_with(activation=None), call.x.shape[-1]))


@_rule("Concatenate")
def _join(call: Call) -> Layer | None:
    axis = call.op.axis % len(call.spec.shape)
    if len({(*own.shape[:axis], *own.shape[axis + 1 :]) for own in call.layers}) > 1:  # Keras checks this only once.
        raise WrongShape(f"{call.name} would join the shapes {[own.shape for own in call.layers]}.")
    is_all_layers = all(isinstance(own, Layer) for own in keras.tree.flatten(call.args))
    return kinds.cellwise(call.spec, call.layers, call.fn, [axis], joins=axis) if is_all_layers else None


def _extents(op: Any) -> list[int]:
    return kinds.extents(op.kernel_size, op.dilation_rate)


def _same_padding(length: int, size: int, stride: int) -> int:
    return max(0, size - 1 - (length - 1) % stride) // 2


@_rule("Conv#D DepthwiseConv#D SeparableConv#D")
def _convolution(call: Call) -> Layer | None:
    op, windows = call.op, {}
    for (axis, length), size, stride in zip(call.space.items(), _extents(op), op.strides, strict=True):
        before = {"valid": 0, "causal": size - 1, "same": _same_padding(length, size, stride)}[op.padding]
        windows[axis] = Window(length, size, stride, before)
    unpadded = call.fn_with(padding="valid", activation=None)

    def convolve(x: Tensor, widths: Any) -> Tensor:
        return unpadded(call.reader.pad(x, widths, 0) if any(map(any, widths)) else x)

    cost = sum(math.prod(weight.shape) for weight in op.weights) / call.spec.shape[call.channels]
    scratch = 2 + 2 * call.x.nbytes / Layer(*call.spec).nbytes
    layer = kinds.convolution(call.spec, [call.x], windows, call.channels, convolve, cost=cost, scratch=scratch)
    return _activated(call, layer)


@_rule("Conv#DTranspose")
def _transposed_convolution(call: Call) -> Layer | None:
    op, reaches = call.op, {}
    for (axis, length), size, stride in zip(call.space.items(), _extents(op), op.strides, strict=True):
        # However the backend shares what is dropped between the two ends, a kernel's width is enough on each side.
        lost = max(0, (length - 1) * stride + size - call.spec.shape[axis])
        after = -(-max(lost, length * stride - call.spec.shape[axis]) // stride)
        reaches[axis] = Aligned(length, up=stride, before=(size - 1) // stride, after=after, least=after + 1)
    taps = math.prod(op.kernel_size) / math.prod(op.strides)
    more: dict[str, Any] = {"cost": taps * call.x.shape[call.channels], "scratch": 2 + taps}
    return _activated(
        call, kinds.aligned(call.spec, [call.x], reaches, call.fn_with(activation=None), call.channels, **more)
    )


@_rule("MaxPooling#D AveragePooling#D")
def _pooling(call: Call) -> Layer | None:
    op, reaches = call.op, {}
    for (axis, length), size, stride in zip(call.space.items(), op.pool_size, op.strides, strict=True):
        reaches[axis] = kinds.pooling(
            length, size, stride, _same_padding(length, size, stride) * (op.padding == "same")
        )
    return kinds.aligned(call.spec, [call.x], reaches, call.fn, call.channels, cost=math.prod(op.pool_size), scratch=3)


_RADII = {"nearest": 0, "bilinear": 1, "bicubic": 2, "lanczos3": 3, "lanczos5": 5}


@_rule("UpSampling#D")
def _upsampling(call: Call) -> Layer | None:
    if (radius := _RADII.get(getattr(call.op, "interpolation", "nearest"))) is None:
        return None
    reaches = {axis: Aligned(n, 1, call.spec.shape[axis] // n, radius, radius) for axis, n in call.space.items()}
    return kinds.aligned(call.spec, [call.x], reaches, call.fn, call.channels, cost=8 * radius, scratch=2)


@_rule("Resizing Resize")
def _resizing(call: Call) -> Layer | None:
    op, radius = call.op, _RADII.get(call.op.interpolation)
    if radius is None or op.crop_to_aspect_ratio or op.pad_to_aspect_ratio or call.x.dtype != call.spec.dtype:
        return None
    if len(call.x.shape) != 4 or "float" not in call.x.dtype:
        return None

    def resize(length: int, combs: np.ndarray) -> np.ndarray:
        picture = np.repeat(combs.T[None, :, None], 2, 2).astype(call.x.dtype if "64" in call.x.dtype else "float32")
        resized = keras.ops.image.resize(
            picture, (length, 2), op.interpolation, op.antialias, data_format="channels_last"
        )
        return keras.ops.convert_to_numpy(resized)[0, :, 0].T

    reaches = {}
    for axis, length in call.space.items():
        if max(length, new := call.spec.shape[axis]) > LONGEST_RESAMPLED:
            return None
        reaches[axis] = Resampled(length, new, radius * max(1, length / new), partial(resize, new))
    return kinds.resampled(call.spec, call.x, reaches, call.reader)


@_rule("ZeroPadding#D Cropping#D")
def _zero_padding(call: Call) -> Layer | None:
    sign, given = (1, call.op.padding) if hasattr(call.op, "padding") else (-1, call.op.cropping)
    pairs = dict(zip(call.space, (sign * np.reshape(given, (-1, 2))).tolist(), strict=True))
    widths = [tuple(pairs.get(axis, (0, 0))) for axis in range(len(call.x.shape))]
    return (
        kinds.padded(call.name, _unchanged(call) or call.x, widths, call.reader)
        if call.x.dtype == call.spec.dtype
        else None
    )


@_rule("Pad")
def _pad(call: Call) -> Layer | None:
    widths, value = list(map(tuple, call.op.pad_width)), call.kwargs.get("constant_values", 0)
    if len(widths) != len(call.x.shape) or len(call.args) > 1 or not np.isscalar(value):
        return None
    is_known = call.op.mode in ("constant", "reflect", "symmetric")
    return kinds.padded(call.name, call.x, widths, call.reader, call.op.mode, value) if is_known else None


@_rule("Reshape ExpandDims Squeeze Flatten")
def _reshape(call: Call) -> Layer | None:
    is_plain = call.x.dtype == call.spec.dtype and getattr(call.op, "data_format", None) != "channels_first"
    return kinds.reshaped(call.spec, call.x, call.reader) if is_plain else None


@_rule("Permute Transpose")
def _permute(call: Call) -> Layer | None:
    rank = len(call.x.shape)
    order = (0, *call.op.dims) if hasattr(call.op, "dims") else call.op.axes or range(rank)[::-1]
    return kinds.moved(call.spec, call.x, {axis % rank: out for out, axis in enumerate(order)}, call.fn)


@_rule("GetItem")
def _index(call: Call) -> Layer | None:
    """Integers and new axes change only the shape of what the slices give."""
    key, shape = call.args[1] if isinstance(call.args[1], tuple) else (call.args[1],), call.x.shape
    key = tuple(slice(own, own + 1 or None) if type(own) is int else own for own in key if own is not None)
    if len(call.layers) > 1 or not all(own is ... or (isinstance(own, slice) and (own.step or 1) > 0) for own in key):
        return None
    cells: dict[int, Any] = dict(enumerate(cells_of(key, shape)))
    return kinds.reshaped(call.spec, kinds.sliced(call.name, call.x, cells), call.reader)


@_rule("Split")
def _split(call: Call) -> list[Layer]:
    axis = call.op.axis % len(call.x.shape)
    edges = itertools.accumulate((spec.shape[axis] for spec in call.specs), initial=0)
    return [kinds.sliced(call.name, call.x, {axis: range(*pair)}) for pair in itertools.pairwise(edges)]


@_rule("Stack")
def _stack(call: Call) -> Layer | None:
    if len(keras.tree.flatten(call.args)) != len(call.layers):
        return None
    shape = tuple(1 if at == call.op.axis % len(call.spec.shape) else n for at, n in enumerate(call.spec.shape))
    parts = [kinds.reshaped(x.spec._replace(shape=shape), x, call.reader) for x in call.layers]
    return kinds.cellwise(call.spec, parts, lambda *values: keras.ops.concatenate(values, call.op.axis), [call.op.axis])


@_rule("DepthToSpace SpaceToDepth")
def _pixel_shuffle(call: Call) -> Layer | None:
    factor = {"up" if type(call.op).__name__ == "DepthToSpace" else "down": call.op.block_size}
    reaches = {axis: Aligned(length, **factor) for axis, length in call.space.items()}
    return kinds.aligned(call.spec, [call.x], reaches, call.fn, call.channels, scratch=1)


@_rule("GlobalAveragePooling#D GlobalMaxPooling#D")
def _global_pooling(call: Call) -> Layer | None:
    kind = "max" if "Max" in type(call.op).__name__ else "mean"
    return kinds.reduced(call.spec, call.x, call.space, call.fn, kind)


@_rule("Mean Sum Max Min Amax Amin Var Std Argmax Argmin")
def _reduce(call: Call) -> Layer | None:
    axes = range(len(call.x.shape)) if call.op.axis is None else keras.tree.flatten(call.op.axis)
    count = math.prod(call.x.shape[axis] for axis in axes)
    gathered: dict[str, Any] = {
        "Sum": ("mean", lambda mean: mean * count),
        "Var": ("moments", lambda mean, variance: variance),
        "Std": ("moments", lambda mean, variance: np.sqrt(variance)),
        **{name: (name.lower().removeprefix("a"), None) for name in ("Mean", "Max", "Min", "Amax", "Amin")},
    }
    how = gathered.get(type(call.op).__name__, ()) if getattr(call.op, "initial", None) is None else ()
    return kinds.reduced(call.spec, call.x, axes, call.fn, *how)


@_rule("GroupNormalization")
def _group_norm(call: Call) -> Layer | None:
    op = call.op
    affine = [own if own is None else keras.ops.copy(own) for own in (op.gamma, op.beta)]
    return kinds.normalised(call.spec, call.x, op.axis % len(call.x.shape), op.groups, affine, op.epsilon, call.reader)
