"""Keras set-ups, and a comparison with `train_on_batch`. Run as a script, it checks Keras's torch backend."""

import warnings

import keras
import numpy as np
import pytest

import fe_slicing as fs

X, Y = (np.random.default_rng(seed).normal(size=(6, 3)).astype("float32") for seed in range(2))
TOKENS = np.array([[0], [3], [3], [1], [4], [0]])


class Penalty(keras.layers.Layer):
    def call(self, x):
        self.add_loss(0.3 * keras.ops.mean(x * x))
        return x


def dense(*middle, **options):
    return keras.Sequential(
        [keras.Input((3,)), keras.layers.Dense(4, "tanh", **options), *middle, keras.layers.Dense(3)]
    )


def shared():
    layer, inputs = keras.layers.Dense(3, kernel_regularizer="l2", activity_regularizer="l1"), keras.Input((3,))
    return keras.Model(inputs, layer(layer(inputs)))


def embedding():
    layer = keras.layers.Embedding(5, 3, embeddings_regularizer=keras.regularizers.L2(0.2))
    return keras.Sequential([keras.Input((1,), dtype="int32"), layer, keras.layers.Flatten()])


def plain_embedding():
    return keras.Sequential([keras.Input((1,), dtype="int32"), keras.layers.Embedding(5, 3), keras.layers.Flatten()])


MODELS = {
    "regularizers": lambda: dense(kernel_regularizer=keras.regularizers.L1L2(0.1, 0.3), bias_regularizer="l2"),
    "activity": lambda: dense(activity_regularizer=keras.regularizers.L2(0.2)),
    "add_loss": lambda: dense(Penalty()),
    "shared": shared,
    "frozen": lambda: dense(trainable=False, kernel_regularizer="l2"),
    "constraints": lambda: dense(kernel_constraint=keras.constraints.MaxNorm(0.5), bias_constraint="non_neg"),
    "regularized embedding": embedding,
    "embedding": plain_embedding,
}
WHOLE_BATCH_MODELS = {
    "batch norm": lambda: dense(keras.layers.BatchNormalization()),
    "dropout": lambda: dense(keras.layers.Dropout(0.5, seed=1)),
}


def network_for(model, size=None, *middle, **options):
    ops = [fs.ModelOp(model, "x", "p"), fs.MeanSquaredError(("p", "y"), "loss"), *middle]
    slicers = [fs.ConcatSlicer(size, slice=("x", "y"), unslice=None), fs.MeanUnslicer("loss")] if size else None
    return fs.Network([*ops, fs.UpdateOp(model, "loss", merge_grad="batch" if size else 1)], slicers=slicers, **options)


def compare(make, theirs, ours, size=None, middle=lambda model: (), **options):
    plain, model = make(), fs.build(make, ours)
    model.set_weights(start := plain.get_weights())
    plain.compile(theirs(), "mse")
    network = network_for(model, size, *middle(model), **options)
    x = TOKENS if plain.input_shape == (None, 1) else X
    for _ in range(4):
        plain.train_on_batch(x, Y)
        network.transform({"x": x, "y": Y}, "train")
        network.transform({"x": x, "y": Y}, "eval")
    for actual, expected in zip(model.get_weights(), plain.get_weights(), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)
    assert abs(model.get_weights()[-1] - start[-1]).max() > 1e-3


def by_hand(model):
    return [fs.LambdaOp(lambda loss: loss + sum(model.losses), "loss", "loss")]


def check_a_penalty_by_hand(*optimizers):
    def penalty(model):
        layer = model.layers[0]
        return [fs.LambdaOp(lambda loss: loss + layer.kernel_regularizer(layer.kernel), "loss", "loss")]

    with pytest.warns(fs.SlicingWarning, match="kernel.*not added again") as caught:
        compare(MODELS["regularizers"], *optimizers, 4, penalty)
    assert [warning.category for warning in caught].count(fs.SlicingWarning) == 1


if __name__ == "__main__":
    import torch

    warnings.simplefilter("error", fs.SlicingWarning)
    optimizers = (lambda: keras.optimizers.SGD(0.1), lambda weights: torch.optim.SGD(weights, 0.1))
    for name, make in {**MODELS, **WHOLE_BATCH_MODELS}.items():
        for size in (None, 4) if name in MODELS else (None,):
            compare(make, *optimizers, size)
        print(keras.backend.backend(), name)
    compare(shared, *optimizers, 4, by_hand)
    check_a_penalty_by_hand(*optimizers)
    ops = [fs.ModelOp(keras.layers.Conv1D(3, 1), "x", "p"), fs.CrossEntropy(("p", "y"), "e", from_logits=True)]
    with pytest.raises(fs.SlicingWarning, match="Give channel_axis"):
        fs.Network(ops).transform({"x": X[None], "y": np.zeros((1, 6, 3))}, "eval")
    a, b = keras.Input((3,)), keras.Input((3,))
    network = fs.Network([fs.ModelOp(keras.Model([a, b], a - b), ("a", "b"), "c")])
    np.testing.assert_allclose(network.predict_on_batch([X, Y]), X - Y)
