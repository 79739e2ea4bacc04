"""Helpers for the tests, and a naive sliding window to compare with."""

import itertools
from collections import Counter

import jax
import numpy as np
import pytest
import tensorflow as tf
import torch

import fe_slicing as fs

KINDS = {"np": (np.ndarray, np.generic), "torch": torch.Tensor, "tf": tf.Tensor, "jax": jax.Array}
BACKENDS = list(KINDS)
every_backend = pytest.mark.parametrize("backend", BACKENDS)
every_trainer = pytest.mark.parametrize("backend", ["torch", "tf"])


def noise(*shape, dtype="float32", seed=0):
    rng = np.random.default_rng(seed)
    if np.dtype(dtype).kind in "biu":
        return rng.integers(0, 2 if dtype == "bool" else 100, shape).astype(dtype)
    return rng.normal(size=shape).astype(dtype)


def identity(x):
    return x


def in_numpy(fn, backend):
    """A model for any backend, written in NumPy."""
    return lambda *args, **kwargs: fs.to_tensor(fn(*fs.to_number(args), **fs.to_number(kwargs)), backend)


def run(fn, slicers, x, backend, **options):
    result = fs.sliced(in_numpy(fn, backend), slicers, **options)(fs.to_tensor(x, backend))
    if not isinstance(result, dict | tuple):
        assert isinstance(result, KINDS[backend])
    return fs.to_number(result)


def same(actual, expected):
    np.testing.assert_array_equal(fs.to_number(actual), fs.to_number(expected), strict=True)


def close(actual, expected, tolerance=1e-5):
    actual, expected = fs.to_number(actual), fs.to_number(expected)
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


def stored_as(dtype, backend):
    return jax.dtypes.canonicalize_dtype(dtype) if backend == "jax" else np.dtype(dtype)


class Recorder:
    """A model that notes what it is called with."""

    __slots__ = ("__dict__", "__weakref__", "calls")  # In a slot, the notes are not taken for the model's state.

    def __init__(self, fn=identity):
        self.fn, self.calls = fn, []

    def __call__(self, x, *args, **kwargs):
        self.calls.append(fs.to_number(x).copy())
        return self.fn(x, *args, **kwargs)

    @property
    def shapes(self):
        return [call.shape for call in self.calls]


class Lazy:
    """An array-like that notes the size of each read."""

    def __init__(self, array):
        self._array, self.shape, self.dtype, self.reads = array, array.shape, array.dtype, []

    def __getitem__(self, index):
        self.reads.append(self._array[index].size)
        return self._array[index].copy()


class Halves(fs.Slicer):
    """A plugin with only the plain hooks."""

    def _slice_batch(self, batch):
        half = (batch.shape[0] + 1) // 2
        return [batch[:half], batch[half:]]

    def _unslice_batch(self, slices, key):
        return fs.concat(slices)


def naive_spans(length, window, stride, pad_mode):
    spans = []
    for start in range(0, length, stride):
        if start + window > length and pad_mode in ("cover", "nopad"):
            start = max(0, length - window)
        if start + window <= length or pad_mode != "drop":
            spans.append((start, min(start + window, length) if pad_mode == "partial" else start + window))
        if start + window >= length:
            break
    if pad_mode == "cover" and spans[-1][1] < length:
        spans.append((length - window, length))
    return spans


def naive_sliding(fn, x, window, strides, pad_mode="cover", rule="avg", pad_val=0, skip=None, fill=0):
    """Every axis is cut. Each cell lists what it received, and is then worked out on its own."""
    pads = [(0, size) for size in window]
    how = {"mirror": {"mode": "reflect"}, "edge": {"mode": "edge"}}.get(pad_mode, {"constant_values": pad_val})
    padded, cells = np.pad(x, pads, **how), {}
    for box in itertools.product(*map(naive_spans, x.shape, window, strides, [pad_mode] * x.ndim)):
        piece = padded[tuple(slice(*span) for span in box)]
        if skip and skip(piece):
            continue
        result = fn(piece.copy())
        for inner in np.ndindex(*piece.shape):
            cell = tuple(span[0] + i for span, i in zip(box, inner, strict=True))
            off_centre = np.array(inner) - (np.array(window) - 1) / 2
            weight = {
                "gaussian": np.exp(-0.5 * (off_centre / (np.array(window) / 8)) ** 2).prod(),
                "hann": (np.sin(np.pi * (np.array(inner) + 0.5) / np.array(window)) ** 2).prod(),
            }.get(rule, 1.0)
            distance = ((np.array(inner) - (np.array(piece.shape) - 1) / 2) ** 2).sum()
            cells.setdefault(cell, []).append((float(result[inner]), weight, distance))
    merged = np.full(x.shape, float(fill))
    for cell in set(np.ndindex(*x.shape)) & set(cells):
        values, weights, distances = zip(*cells[cell], strict=True)
        if rule == "vote":
            merged[cell] = min(Counter(values).items(), key=lambda item: (-item[1], item[0]))[0]
        elif rule == "crop":
            merged[cell] = values[np.argmin(distances)]
        else:
            merged[cell] = {"sum": sum, "max": max, "min": min}.get(
                rule, lambda v, w=weights: np.average(v, weights=w)
            )(values)
    return merged


def onnx_model(kernel, shape):
    """A convolution on NHWC pictures, whose batch, height and width are fixed."""
    from onnx import TensorProto, helper, numpy_helper

    nodes = [
        helper.make_node("Transpose", ["image"], ["first"], perm=[0, 3, 1, 2]),
        helper.make_node("Conv", ["first", "kernel"], ["mixed"], pads=[1] * 4),
        helper.make_node("Transpose", ["mixed"], ["scores"], perm=[0, 2, 3, 1]),
    ]
    image = helper.make_tensor_value_info("image", TensorProto.FLOAT, [*shape, kernel.shape[1]])
    scores = helper.make_tensor_value_info("scores", TensorProto.FLOAT, [*shape, len(kernel)])
    graph = helper.make_graph(nodes, "convolution", [image], [scores], [numpy_helper.from_array(kernel, "kernel")])
    return helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 17)])
