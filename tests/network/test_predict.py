import keras
import numpy as np
import pytest
import tensorflow as tf
import torch

import fe_slicing as fs
from tests.batching.support import DENSE, STRUCTURED
from tests.network.models import linear
from tests.support import Lazy, close, every_trainer, noise

A, B = noise(5, 3), noise(5, 2, seed=1)


@pytest.mark.parametrize("slicers", [None, fs.ConcatSlicer(2, slice=("a", "b", "label"), unslice=("d", "e"))])
@pytest.mark.parametrize(
    "form",
    [
        lambda: [A, B],
        lambda: (tf.constant(A), torch.tensor(B)),
        lambda: {"b": B.tolist(), "a": A},
        lambda: [A.tolist(), B.tolist()],
        lambda: tf.data.Dataset.from_tensor_slices(((A, B), A)).repeat().batch(5),
        lambda: tf.data.Dataset.from_tensors({"a": A, "b": B}),
        lambda: torch.utils.data.DataLoader(list(zip(A, B, strict=True)), batch_size=5),
    ],
)
def test_equals_keras_on_two_inputs_and_two_outputs(slicers, form):
    a, b = keras.Input((3,)), keras.Input((2,))
    both = keras.layers.Dropout(0.5)(keras.layers.Concatenate()([a, b]))
    model = keras.Model([a, b], [keras.layers.Dense(4)(both), keras.layers.Dense(1)(both)])
    ops = [fs.ModelOp(model, ("a", "b"), ("d", "e")), fs.MeanSquaredError(("d", "label"), "loss")]
    ours = fs.Network(ops, slicers=slicers).predict_on_batch(form())
    assert [type(output) for output in ours] == [np.ndarray] * 2
    for output, expected in zip(ours, model.predict_on_batch([A, B]), strict=True):
        close(output, expected, 1e-6)


@every_trainer
def test_one_input(backend):
    model = linear(backend)
    ops = [fs.ModelOp(model, "x", "h"), fs.LambdaOp(lambda h: h * 2, "h", "y")]
    network = fs.Network(ops, slicers=fs.ConcatSlicer(2, slice="x", unslice="y"))
    loader = torch.utils.data.DataLoader(list(zip(A, B, strict=True)), batch_size=5)
    for x in (A, [A], A.tolist(), Lazy(A), fs.to_tensor(A, "jax"), {"x": A}, loader):
        close(network.predict_on_batch(x), 2 * model(fs.to_tensor(A, backend)))
    with pytest.raises(ValueError, match=r"needs 1 input.*\['x'\].*got 2"):
        network.predict_on_batch([A, A])


@every_trainer
def test_a_sparse_input(backend):
    model = linear(backend)
    network = fs.Network([fs.ModelOp(model, "x", "y")], slicers=fs.ConcatSlicer(2, slice="x", unslice="y"))
    close(network.predict_on_batch(STRUCTURED[f"{backend} sparse"]()), model(fs.to_tensor(DENSE, backend)))
