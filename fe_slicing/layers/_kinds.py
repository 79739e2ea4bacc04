"""What each kind of layer needs of its input. A framework's reader sorts its operations into these kinds.

Each function takes the `Spec` of the layer to make, the layers that are its inputs, and the framework's function.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from fe_slicing.backend import _dtypes as dtypes
from fe_slicing.backend._base import Tensor
from fe_slicing.backend._downloads import Downloads
from fe_slicing.backend._places import along, dtype_of, shape_of
from fe_slicing.layers._graph import Box, Layer, Operand, Reader, Reduction, Spec, cropped, index_of, whole_box
from fe_slicing.layers._reach import SAME, Aligned, Mirrored, Reach, Resampled, Window, Wrapped
from fe_slicing.layers._statistics import Statistics

Fn = Callable[..., Tensor]
Widths = list[tuple[int, int]]


class Rules(dict[str, Callable[..., Any]]):
    """A reader's table: for an operation's name, a function that makes its layer, or gives None if it cannot."""

    def for_names(self, names: str) -> Callable[[Fn], Fn]:
        """A decorator. A name with "#" stands for three, with 1, 2 and 3."""

        def register(rule: Fn) -> Fn:
            self.update({name.replace("#", rank): rule for name in names.split() for rank in "123"})
            return rule

        return register


def extents(kernel: Sequence[int], dilations: Sequence[int]) -> list[int]:
    """How many cells a dilated kernel spans on each axis."""
    return [(size - 1) * dilation + 1 for size, dilation in zip(kernel, dilations, strict=True)]


def constant(value: Tensor) -> Layer:
    return Layer("a constant", shape_of(value), dtype_of(value), value=value)


def read_whole(x: Layer) -> Operand:
    return Operand(x, {})


def unknown(spec: Spec, inputs: Sequence[Layer], fn: Fn, scratch: float = 1) -> Layer:
    """A layer that can only run whole."""
    return Layer(*spec, list(map(read_whole, inputs)), lambda values, _: fn(*values), scratch=scratch)


def cellwise(
    spec: Spec, inputs: Sequence[Layer], fn: Fn, across: Collection[int] = (), in_place: Fn | None = None, **more: Any
) -> Layer:
    """A layer whose inputs broadcast against its output, as in NumPy. It reads the output's axes `across` whole."""
    rank = len(spec.shape)
    free = set(range(rank)) - {axis % rank for axis in across}

    def linked(x: Layer) -> Operand:
        pairs = zip(range(len(x.shape) - 1, -1, -1), range(rank - 1, -1, -1), strict=False)
        return Operand(x, {at: (out, SAME) for at, out in pairs if out in free and x.shape[at] == spec.shape[out]})

    layer = Layer(*spec, list(map(linked, inputs)), lambda values, _: fn(*values), free, **more)
    if in_place is not None and inputs[0].spec[1:] == spec[1:]:
        layer.in_place = lambda values, _: in_place(*values)
    return layer


def identity(x: Layer) -> Layer:
    return cellwise(x.spec, [x], lambda values: values)


def broadcast(spec: Spec, x: Layer, expand: Callable[[Tensor, list[int]], Tensor]) -> Layer:
    return replace(cellwise(spec, [x], expand), run=lambda values, box: expand(values[0], list(map(len, box))))


def moved(spec: Spec, x: Layer, axes: Mapping[int, int], fn: Fn) -> Layer:
    """A layer that moves each axis in `axes` to another place, and reads the others whole."""
    links = {axis: (out, SAME) for axis, out in axes.items()}
    return Layer(*spec, [Operand(x, links)], lambda values, _: fn(values[0]), set(axes.values()))


def reduced(spec: Spec, x: Layer, axes: Collection[int], fn: Fn, kind: str = "", finish: Any = None) -> Layer:
    """A reduction over `axes`. Over space, it needs the `kind` and `finish` of a Reduction, or else it runs whole."""
    axes = sorted({axis % len(x.shape) for axis in axes})
    others = [axis for axis in range(len(x.shape)) if axis not in axes]
    outs = others if len(spec.shape) == len(x.shape) else range(len(others))
    layer = moved(spec, x, dict(zip(others, outs, strict=True)), fn)
    if kind and dtypes.kind(x.dtype) == "f":
        finish = finish or np.asarray
        layer.reduction = Reduction(tuple(axes), kind, lambda *found: finish(*found).reshape(spec.shape))
    return layer


def _operand(x: Layer, reaches: Mapping[int, Reach], whole: Collection[int] = ()) -> Operand:
    """An input whose axes stay in their places."""
    return Operand(x, {axis: (axis, reaches.get(axis, SAME)) for axis in range(len(x.shape)) if axis not in whole})


def _in_windows(x: Tensor, windows: Mapping[int, Window], box: Box) -> tuple[Tensor, Widths]:
    """The cells of `x` that the windows read for this box, and the padding that must go around them."""
    widths = [(0, 0)] * len(box)
    for axis, window in windows.items():
        span = window.span(box[axis])
        widths[axis] = (max(0, min(0, span.stop) - span.start), max(0, span.stop - max(window.length, span.start)))
        if sum(widths[axis]) == len(span):
            x = x[along(axis, slice(0, 0))]
    return x, widths


def convolution(
    spec: Spec, inputs: Sequence[Layer], windows: Mapping[int, Window], channels: int, fn: Fn, **more: Any
) -> Layer:
    """`fn(x, widths, *weights)` pads `x` with zeros by the `widths` of all its axes, and convolves it."""

    def run(values: Sequence[Tensor], box: Box) -> Tensor:
        return fn(*_in_windows(values[0], windows, box), *values[1:])

    first = _operand(inputs[0], windows, [channels])
    layer = Layer(*spec, [first, *map(read_whole, inputs[1:])], run, set(first.links), **more)
    return _with_layout(replace(layer, is_fresh=True), windows, channels)


def _with_layout(layer: Layer, space: Collection[int], channels: int | None) -> Layer:
    layer.space, layer.channels = tuple(space), () if channels is None else (channels,)
    layer.batch = () if channels is None else set(range(len(layer.shape))) - {*space, channels}
    return layer


def aligned(
    spec: Spec,
    inputs: Sequence[Layer],
    reaches: Mapping[int, Aligned],
    fn: Fn,
    channels: int | None,
    slides: bool = True,
    **more: Any,
) -> Layer:
    """Pooling, a transposed convolution, or resizing by whole numbers. `fn` is the layer as it is.

    Without `slides`, the layer is no sign that its axes are spatial.
    """

    def run(values: Sequence[Tensor], box: Box) -> Tensor:
        return _within(fn(*values), reaches, box)

    first = _operand(inputs[0], reaches, () if channels is None else [channels])
    layer = Layer(*spec, [first, *map(read_whole, inputs[1:])], run, set(first.links), **more)
    return _with_layout(layer, reaches if slides else (), channels)


def _within(y: Tensor, reaches: Mapping[int, Aligned], box: Box) -> Tensor:
    has = whole_box(y.shape)
    return cropped(y, has, tuple(reaches[at].within(box[at]) if at in reaches else own for at, own in enumerate(has)))


def pooling(length: int, size: int, stride: int, before: int) -> Aligned:
    """The reach of windows of `size` cells, the first of which starts `before` cells outside the input."""
    return Aligned(length, down=stride, before=before, after=max(0, size - stride), least=size)


def transposing(length: int, size: int, stride: int, padding: int, output_padding: int) -> Aligned:
    """The reach of a transposed convolution, in which input cell j adds to `size` cells from `j * stride - padding`."""
    before = max(0, (size - 1 - padding) // stride)
    # Later cells add to the wanted ones; and the part's result, which loses `padding` at its end too, must reach them.
    adding, lost = -(-padding // stride), -(-(stride + 2 * padding - output_padding - size) // stride)
    return Aligned(length, up=stride, before=before, after=max(adding, lost), least=max(adding, lost) + 1)


def reshaped(spec: Spec, x: Layer, reader: Reader) -> Layer:
    """An axis follows one of the input if as many cells come before each, and one length divides the other."""
    starts = {math.prod(x.shape[:axis]): axis for axis, length in enumerate(x.shape) if length > 1}
    links: dict[int, tuple[int, Aligned]] = {}
    for out, new in enumerate(spec.shape):
        if new > 1 and (axis := starts.get(math.prod(spec.shape[:out]))) is not None:
            old = x.shape[axis]
            if old % new == 0 or new % old == 0:
                links[axis] = out, Aligned(old, down=max(1, old // new), up=max(1, new // old))

    def run(values: Sequence[Tensor], box: Box) -> Tensor:
        shape = list(spec.shape)
        for axis, (out, reach) in links.items():
            shape[out] = values[0].shape[axis] // reach.down * reach.up
        return _within(reader.backend.reshape(values[0], tuple(shape)), dict(links.values()), box)

    return Layer(*spec, [Operand(x, links)], run, {out for out, _ in links.values()})


def sliced(name: str, x: Layer, cells: Mapping[int, range]) -> Layer:
    """Some cells of each axis in `cells`, in ascending order."""
    if crops := {axis: range(own.stop) for axis, own in cells.items() if own.step > 1 and own.stop < x.shape[axis]}:
        x = sliced(name, x, crops)  # A stream must see this crop, which the step would hide at some lengths.
    windows = {axis: Window(x.shape[axis], 1, own.step, -own.start) for axis, own in cells.items()}
    index = tuple(slice(None, None, cells[axis].step if axis in cells else None) for axis in range(len(x.shape)))
    shape = tuple(len(cells[axis]) if axis in cells else length for axis, length in enumerate(x.shape))
    return Layer(name, shape, x.dtype, [_operand(x, windows)], lambda values, _: values[0][index], range(len(x.shape)))


def padded(name: str, x: Layer, widths: Widths, reader: Reader, mode: str = "constant", value: Any = 0) -> Layer:
    """`widths` has a pair for every axis, and `mode` is one of NumPy's. Negative widths of constant padding crop."""
    if not (befores := {axis: pair[0] for axis, pair in enumerate(widths) if any(pair)}):
        return x
    reaches: dict[int, Any] = {}
    for axis, before in befores.items():
        length = x.shape[axis]
        other = Wrapped(before) if mode == "wrap" else Mirrored(length, before, mode)
        reaches[axis] = Window(length, before=before) if mode == "constant" else other

    def run(values: Sequence[Tensor], box: Box) -> Tensor:
        [y] = values
        if mode == "constant":
            y, missing = _in_windows(y, reaches, box)
            return reader.pad(y, missing, value) if any(map(any, missing)) else y
        for axis, reach in reaches.items() if mode != "wrap" else ():  # Wrapped cells arrive in their order.
            if box[axis].start < reach.before or box[axis].stop > reach.before + reach.length:
                y = reader.backend.take(y, reach.indices(box[axis]) - reach.cells(box[axis]).start, axis)
        return y

    shape = tuple(length + sum(pair) for length, pair in zip(x.shape, widths, strict=True))
    return Layer(name, shape, x.dtype, [_operand(x, reaches)], run, range(len(shape)), scratch=mode != "constant")


def resampled(spec: Spec, x: Layer, reaches: Mapping[int, Resampled], reader: Reader) -> Layer:
    """Resizing at any ratio, one axis after another."""
    backend, wide = reader.backend, dtypes.sum_dtype(spec.dtype)

    def along_axis(y: Tensor, axis: int, wanted: range) -> Tensor:
        reach, (part,) = reaches[axis], index_of((wanted,))
        indices, weights = reach.indices[:, part] - reach.cells(wanted).start, reach.weights[:, part]
        if len(weights) == 1 and (weights == 1).all():
            return backend.take(y, indices[0], axis)
        y, total = backend.cast(y, wide), None
        for own, weight in zip(indices, weights, strict=True):
            term, gain = backend.take(y, own, axis), reader.tensor(weight.reshape(_line(spec, axis)), wide)
            total = term * gain if total is None else reader.multiply_add(term, gain, total, in_place=True)
        return total

    def run(values: Sequence[Tensor], box: Box) -> Tensor:
        [y] = values
        for axis in sorted(
            reaches, key=lambda axis: -reaches[axis].step
        ):  # Shrink first, so that later steps are small.
            y = along_axis(y, axis, box[axis])
        return backend.cast(y, spec.dtype)

    layer = Layer(*spec, [_operand(x, reaches)], run, range(len(x.shape)), is_fresh=True, cost=8, scratch=3)
    return _with_layout(layer, reaches, None)


def _line(spec: Spec, axis: int) -> list[int]:
    """The shape of a vector that broadcasts along one axis."""
    return [-1 if at == axis else 1 for at in range(len(spec.shape))]


def scaled(spec: Spec, x: Layer, terms: Layer, reader: Reader) -> Layer:
    """`x * gain + shift`. `terms` has the gain and the shift on a new first axis, in float32 or wider."""

    def fn(values: Tensor, both: Tensor, in_place: bool = False) -> Tensor:
        values = reader.backend.cast(values, terms.dtype)
        return reader.backend.cast(reader.multiply_add(values, both[0], both[1], in_place), spec.dtype)

    return cellwise(spec, [x, terms], fn, in_place=partial(fn, in_place=True), is_fresh=True)


def gain_and_shift(mean: np.ndarray, variance: np.ndarray, weight: Any, bias: Any, epsilon: float) -> np.ndarray:
    gain = (1 if weight is None else weight) / np.sqrt(variance + epsilon)
    return np.stack([gain, (0 if bias is None else bias) - mean * gain])


def normalised(
    spec: Spec,
    x: Layer,
    channels: int,
    groups: int | None,
    affine: Sequence[Tensor | None],
    epsilon: float,
    reader: Reader,
) -> Layer:
    """A norm by the input's own statistics, as two layers: the first gathers them, and the second applies them.

    Args:
        channels: The axis of the channels.
        groups: How many groups of channels each sample has. With None, a channel's statistics span the batch.
        affine: The weight and the bias for each channel.
    """
    axes = tuple(axis for axis in range(groups is not None, len(x.shape)) if axis != channels)
    weight, bias = (None if own is None else reader.array(own).reshape(_line(spec, channels)) for own in affine)

    def finish(mean: np.ndarray, variance: np.ndarray) -> np.ndarray:
        if groups is not None:
            shape = mean.shape
            means, variances = (own.reshape(shape[0], groups, -1) for own in (mean, variance))
            joined = means.mean(2, keepdims=True), variances.mean(2, keepdims=True) + means.var(2, keepdims=True)
            mean, variance = (np.broadcast_to(own, means.shape).reshape(shape) for own in joined)
        return gain_and_shift(mean, variance, weight, bias, epsilon)

    def gathered(values: Tensor) -> Tensor:
        statistics = Statistics(reduction, x.shape, reader)
        statistics.add(x.box, values, downloads := Downloads(reader.backend))
        downloads.flush()
        return reader.tensor(statistics.result(), dtype)

    reduction, dtype = Reduction(axes, "moments", finish), dtypes.sum_dtype(x.dtype)
    shape = (2, *(1 if axis in axes else length for axis, length in enumerate(x.shape)))
    terms = replace(unknown(Spec(spec.name, shape, dtype), [x], gathered), reduction=reduction)
    return scaled(spec, x, terms, reader)
