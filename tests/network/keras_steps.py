"""Keras set-ups, and a comparison with `train_on_batch`. Run as a script, it checks Keras's torch backend."""

import tempfile
import warnings

import keras
import numpy as np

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

    compare(MODELS["regularizers"], *optimizers, 4, penalty)

    def other_use(model):
        return [fs.LambdaOp(lambda loss: loss + 0 * keras.ops.sum(model.layers[0].kernel), "loss", "loss")]

    compare(MODELS["regularizers"], *optimizers, 4, other_use)


PADDED = np.array([[1, 2, 3, 4], [3, 0, 0, 0], [0, 0, 0, 0], [2, 2, 0, 0], [4, 1, 1, 0]])
TAGS = PADDED % 3
MASKED_LOSSES = {
    "sparse_categorical_crossentropy": (fs.CrossEntropy, "softmax", 3, TAGS),
    "categorical_crossentropy": (fs.CrossEntropy, "softmax", 3, np.eye(3, dtype="float32")[TAGS]),
    "binary_crossentropy": (fs.CrossEntropy, "sigmoid", 1, (TAGS[..., None] > 0).astype("float32")),
    "mse": (fs.MeanSquaredError, None, 3, np.eye(3, dtype="float32")[TAGS]),
}


def tagger(activation="softmax", units=3):
    embedding = keras.layers.Embedding(5, 3, keras.initializers.RandomNormal(0, 1, seed=0), mask_zero=True)
    head = keras.layers.Dense(units, activation, kernel_initializer=keras.initializers.GlorotUniform(seed=1))
    return keras.Sequential([keras.Input((4,), dtype="int32"), embedding, head])


def check_masks(name, theirs, ours, size=None, before=(), **options):
    kind, activation, units, y = MASKED_LOSSES[name]
    plain, model = tagger(activation, units), fs.build(lambda: tagger(activation, units), ours)
    plain.compile(theirs(), name)
    ops = [*before, fs.ModelOp(model, "x", "p"), kind(("p", "y"), "loss"), fs.UpdateOp(model, "loss")]
    slicers = [fs.ConcatSlicer(size, slice=("x", "y"), unslice="p"), fs.MeanUnslicer("loss")] if size else None
    network = fs.Network(ops, kind(("p", "y"), "merged"), slicers, **options)
    for _ in range(3):
        plain.reset_metrics()
        expected, found = plain.train_on_batch(PADDED, y), network.transform({"x": PADDED, "y": y}, "train")
        np.testing.assert_allclose([float(found["loss"]), float(found["merged"])], expected, rtol=1e-4)
    for actual, expected in zip(model.get_weights(), plain.get_weights(), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)


def check_layouts():
    x = np.random.default_rng(0).normal(size=(2, 3, 3, 3)).astype("float32")
    y = (x[::-1] > np.arange(3) - 1).astype("float32")
    for layers, axis in (
        ([keras.layers.Identity()], -1),
        ([keras.layers.Conv2D(3, 1)], -1),
        ([keras.layers.ZeroPadding2D(0, data_format="channels_first"), keras.layers.ReLU()], 1),
        ([keras.layers.ZeroPadding2D(0, data_format="channels_first"), keras.layers.Permute((2, 3, 1))], -1),
    ):
        model = keras.Sequential([keras.Input((3, 3, 3)), *layers])

        def dice(key, axis=None):
            return fs.DiceLoss(("q", "y"), key, channel_axis=axis, from_logits=True)

        ops = [fs.ModelOp(model, "x", "p"), fs.LambdaOp(lambda p: 2 * p, "p", "q")]
        ops += [dice("default"), dice("right", axis), dice("wrong", -axis)]
        found = fs.Network(ops, dice("merged")).transform({"x": x, "y": y}, "eval")
        np.testing.assert_allclose([float(found["default"]), float(found["merged"])], float(found["right"]), rtol=1e-5)
        assert abs(found["right"] - found["wrong"]) > 1e-3


def check_saved_weights():
    saved, fresh = dense(keras.layers.BatchNormalization()), dense(keras.layers.BatchNormalization())
    saved.set_weights([own + number for number, own in enumerate(saved.get_weights())])
    with tempfile.TemporaryDirectory() as folder:
        fs.load_model(fresh, fs.save_model(saved, folder))
    for actual, expected in zip(fresh.get_weights(), saved.get_weights(), strict=True):
        np.testing.assert_array_equal(actual, expected)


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
    for name in MASKED_LOSSES:
        check_masks(name, *optimizers)
        check_masks(name, *optimizers, 2, slices_per_call=2)
    check_layouts()
    check_saved_weights()
    a, b = keras.Input((3,)), keras.Input((3,))
    network = fs.Network([fs.ModelOp(keras.Model([a, b], a - b), ("a", "b"), "c")])
    np.testing.assert_allclose(network.predict_on_batch([X, Y]), X - Y)
