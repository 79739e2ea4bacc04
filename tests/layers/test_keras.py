"""Keras models, against the whole call."""

import os
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers as L
from keras import ops

import fe_slicing as fs
from tests.layers.support import passes_in, plan_of
from tests.support import close, noise


@pytest.fixture
def float64():
    policy, floatx = keras.config.dtype_policy(), keras.config.floatx()
    keras.config.set_floatx("float64")
    keras.config.set_dtype_policy("float64")
    yield
    keras.config.set_floatx(floatx)
    keras.config.set_dtype_policy(policy)


def with_random_weights(model):
    rng = np.random.default_rng(0)
    for weight in model.weights:
        weight.assign(
            rng.uniform(0.5, 1.5, weight.shape) if len(weight.shape) == 1 else rng.normal(0, 0.3, weight.shape)
        )
    return model


def unet(side=None, rank=2):
    def block(x, width):
        for _ in range(2):
            x = L.Activation("relu")(L.GroupNormalization(2)(getattr(L, f"Conv{rank}D")(width, 3, padding="same")(x)))
        return x

    x = given = keras.Input((*[side] * rank, 1))
    skips = []
    for width in (4, 8):
        skips.append(x := block(x, width))
        x = getattr(L, f"MaxPooling{rank}D")(2)(x)
    x = block(x, 8)
    x = block(L.Concatenate()([getattr(L, f"Conv{rank}DTranspose")(8, 2, 2)(x), skips.pop()]), 8)
    x = block(L.Concatenate()([getattr(L, f"UpSampling{rank}D")(2)(x), skips.pop()]), 4)
    return with_random_weights(keras.Model(given, getattr(L, f"Conv{rank}D")(3, 1, activation="softmax")(x)))


@pytest.mark.parametrize("memory", ["2GB", "600kB", "120kB"])
def test_a_unet_with_group_norm_at_an_odd_size(float64, memory):
    model, x = unet(), noise(1, 61, 46, 1, dtype="float64")
    expected = model(np.pad(x, [(0, 0), (0, 3), (0, 2), (0, 0)]))[:, :61, :46]
    result = fs.layerwise(model, memory=memory)(x)
    assert isinstance(result, np.ndarray)
    close(result, expected, 1e-9)


@pytest.mark.parametrize("shape", [(2, 900, 1), (1, 24, 16, 20, 1)])
def test_other_ranks(shape):
    model, x = unet(rank=len(shape) - 2), tf.constant(noise(*shape))
    result = fs.layerwise(model, memory=8 * x.numpy().nbytes)(x)
    assert isinstance(result, tf.Tensor)
    close(result, model(x), 1e-4)


def test_a_model_built_for_patches_takes_any_size():
    x = noise(1, 48, 80, 1)
    close(fs.layerwise(unet(side=16))(x), unet()(x), 1e-4)


def excited(x):
    return L.Multiply()([x, L.Dense(4, activation="sigmoid")(L.GlobalAveragePooling2D()(x))])


KNOWN = {
    "strided": lambda x: L.Conv2D(3, (4, 3), (2, 3), "same", activation="gelu")(x),
    "dilated": lambda x: L.Conv2D(4, 3, dilation_rate=3, groups=2)(x),
    "depthwise": lambda x: L.SeparableConv2D(3, 5, 2, "same")(L.DepthwiseConv2D(2, padding="same")(x)),
    "transposed": lambda x: L.Conv2DTranspose(2, (3, 6), (2, 3), "same", activation="relu")(x),
    "transposed, valid": lambda x: L.Conv2DTranspose(2, (5, 1), 2)(x),
    "max pooling": lambda x: L.MaxPooling2D((3, 4), (2, 3), "same")(x),
    "mean pooling": lambda x: L.AveragePooling2D(2)(L.AveragePooling2D(5, 2, "same")(x)),
    **{mode: (lambda x, mode=mode: L.UpSampling2D((2, 3), interpolation=mode)(x)) for mode in ("bilinear", "bicubic")},
    "resizing": lambda x: L.Resizing(83, 29)(x),
    "resizing, antialiased": lambda x: ops.image.resize(x, (20, 70), "lanczos3", antialias=True),
    "padding and cropping": lambda x: L.Cropping2D(((3, 1), (0, 5)))(L.ZeroPadding2D(((7, 2), (1, 0)))(x)),
    "mirroring": lambda x: ops.pad(
        ops.pad(x, [(0, 0), (4, 5), (2, 0), (0, 0)], "symmetric"), [(0, 0), (3, 3), (0, 6), (0, 0)], "reflect"
    ),
    "slices": lambda x: x[:, 3::2, :-4][..., 1:],
    "picking": lambda x: x[..., -1, None] * ops.stack([x[..., 0], x[..., 1]], -1),
    "splitting": lambda x: L.Multiply()(ops.split(ops.log1p(ops.abs(ops.erf(x))), 2, -1)),
    "pixel shuffle": lambda x: ops.space_to_depth(ops.depth_to_space(x, 2), 2),
    "a layer as an activation": lambda x: L.Conv2D(2, 1, activation=L.LeakyReLU(0.2))(L.RandomFlip()(x)),
    "merging": lambda x: L.Average()([x, L.Maximum()([x, L.Subtract()([L.ReLU(1.0)(x), L.ELU()(x)])])]),
    "operators": lambda x: ops.tanh(2 * x - 1) / (ops.square(x) + np.arange(1, 5, dtype="float32")),
    "over channels": lambda x: L.Softmax()(L.Dense(5)(L.LayerNormalization()(L.BatchNormalization()(x)))),
    "activations": lambda x: L.PReLU(shared_axes=[1, 2])(
        L.LeakyReLU()(L.Rescaling([1, 2, 3, 4], 1)(L.Dropout(0.5)(x)))
    ),
    "moved axes": lambda x: L.Reshape((47, 61, 2, 2))(L.Permute((2, 1, 3))(x)),
    "a model inside": lambda x: keras.Sequential([L.Conv2D(3, 3), L.BatchNormalization()])(x),
    "instance norm": lambda x: L.GroupNormalization(-1, center=False)(x),
    "squeeze and excitation": excited,
    "global pooling": lambda x: L.GlobalMaxPooling2D()(x),
    "reductions": lambda x: (x - ops.mean(x, (1, 2), True)) / ops.std(x, (1, 2), True) + ops.max(x, -1, True),
}


def after_a_convolution(fn):
    given = keras.Input((61, 47, 2))
    return with_random_weights(keras.Model(given, fn(L.Conv2D(4, 3, padding="same")(given))))


@pytest.mark.parametrize("name", KNOWN)
def test_a_known_layer_equals_the_whole_call_without_running_whole(name):
    model, x = after_a_convolution(KNOWN[name]), noise(2, 61, 47, 2)
    for memory in ("80kB", "30kB"):
        close(fs.layerwise(model, memory=memory)(x), model(x, training=False), 1e-4)


def test_causal_convolutions():
    steps = [L.Conv1D(4, 3, padding="causal", dilation_rate=rate, activation="tanh") for rate in (1, 4, 16)]
    model, x = keras.Sequential([keras.Input((None, 1)), *steps]), noise(1, 3000, 1)
    close(fs.layerwise(model, memory="20kB")(x), model(x))


class Shifted(L.Conv2D):
    def call(self, x):
        return ops.roll(super().call(x), 5, 1)


UNKNOWN = {
    "Shifted": lambda x: Shifted(4, 3, name="odd")(x),
    "RandomInvert": lambda x: L.RandomInvert(name="odd")(x),
    "Lambda": lambda x: L.Lambda(lambda x: x[:, ::-1], name="odd")(x),
    "Conv2D": lambda x: L.Conv2D(4, 1, activation=lambda x: x - ops.mean(x), name="odd")(x),
    "LayerNormalization": lambda x: L.LayerNormalization((1, 2), name="odd")(x),
}


@pytest.mark.parametrize("name", UNKNOWN)
def test_any_other_layer_runs_whole_or_is_refused_by_name(name):
    model, x = after_a_convolution(lambda x: L.Conv2D(2, 1)(L.Conv2D(64, 3)(UNKNOWN[name](x)))), noise(1, 61, 47, 2)
    with pytest.raises(fs.SlicingError, match=rf"odd \({name}\) is not known"):
        fs.layerwise(model, memory="60kB")(x)
    assert passes_in(plan_of(model, x, memory="400kB"))
    close(fs.layerwise(model, memory="400kB")(x), model(x, training=False), 1e-4)


@pytest.mark.parametrize("memory", ["2GB", "400kB"])
def test_a_layer_that_declares_a_wrong_shape_is_refused(memory):
    wrong = L.Lambda(lambda x: x, output_shape=(50, 40, 4))
    model = after_a_convolution(lambda x: L.Conv2D(2, 1)(L.Conv2D(64, 3)(wrong(x))))
    with pytest.raises(fs.SlicingError, match="declares an output of shape"):
        fs.layerwise(model, memory=memory)(noise(1, 61, 47, 2))


@pytest.mark.parametrize("memory", ["2GB", "40kB"])
def test_inputs_and_outputs_by_name(memory):
    picture, prior = keras.Input((None, None, 2), name="picture"), keras.Input((None, None, 1), name="prior")
    features = L.Conv2D(4, 3, padding="same")(picture) * prior
    outputs = {"map": L.Conv2D(1, 3)(features), "level": L.GlobalAveragePooling2D()(features)}
    model = keras.Model({"prior": prior, "picture": picture}, outputs)
    data, nodes = {"picture": noise(1, 60, 50, 2), "prior": noise(1, 60, 50, 1)}, model.get_config()
    result, expected = fs.layerwise(model, memory=memory)(data, training=False), model(data)
    assert result.keys() == expected.keys()
    for key in expected:
        close(result[key], expected[key])
    assert model.get_config() == nodes


@pytest.mark.filterwarnings("ignore:Layer .* was passed an input with a mask")
def test_a_mask_reaches_a_layer_that_runs_whole():
    given = keras.Input((None, 2))
    model = keras.Model(given, L.Conv1D(2, 1)(L.Conv1D(64, 3)(L.GRU(2, return_sequences=True)(L.Masking()(given)) + 0)))
    x = noise(1, 400, 2) * (np.arange(400) % 3 > 0)[:, None].astype("float32")
    assert passes_in(plan_of(model, x, memory="60kB"))
    close(fs.layerwise(model, memory="60kB")(x), model(x))


def test_what_has_no_graph_is_refused():
    class Own(keras.Model):
        def call(self, x):
            return x

    with pytest.raises(fs.SlicingError, match="Pass the Keras model itself"):
        fs.layerwise(unet().predict)(noise(1, 8, 8, 1))
    with pytest.raises(fs.SlicingError, match="Own is not a functional model.*SlidingSlicer"):
        fs.layerwise(Own())(noise(1, 8, 8, 1))
    with pytest.raises(fs.SlicingError, match=r"has shape \(None, None, None, 1\), but it got \(8, 8\)"):
        fs.layerwise(unet())(noise(8, 8))
    with pytest.raises(fs.SlicingError, match=r"but it got \(1, 32, 32, 3\)"):
        fs.layerwise(unet(), memory="50kB")(noise(1, 32, 32, 3))


def test_a_network_evaluates_it():
    model, x = unet(), noise(1, 32, 24, 1)
    ops = [fs.ModelOp(model, "x", "whole"), fs.ModelOp(fs.layerwise(model, memory="60kB"), "x", "banded")]
    network = fs.Network(ops)
    for _ in range(2):
        result = network.transform({"x": x}, "eval")
        close(result["banded"], result["whole"], 1e-4)


ON_ANOTHER_BACKEND = """
import keras, numpy as np, fe_slicing as fs
L, x = keras.layers, np.random.rand(1, 61, 47, 2).astype("float32")
steps = [L.Conv2D(8, 4, 2, "same"), L.GroupNormalization(2), L.AveragePooling2D(3, 2, "same")]
model = keras.Sequential([keras.Input((None, None, 2)), *steps, L.Conv2DTranspose(2, 3, 2, "same"), L.UpSampling2D()])
try:
    print(np.allclose(fs.layerwise(model, memory="20kB")(x), keras.ops.convert_to_numpy(model(x)), atol=1e-4))
except fs.SlicingError as error:
    print(error)
"""


@pytest.mark.parametrize(("backend", "said"), [("torch", "True"), ("jax", "runs on jax. JAX, ONNX and NumPy models")])
def test_other_backends(backend, said):
    environment = {**os.environ, "KERAS_BACKEND": backend}
    assert said in subprocess.check_output([sys.executable, "-c", ON_ANOTHER_BACKEND], env=environment, text=True)
