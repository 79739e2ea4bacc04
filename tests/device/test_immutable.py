"""JAX and TensorFlow, each with a second CPU device that plays an accelerator."""

import weakref

import jax
import numpy as np
import pytest
import tensorflow as tf

import fe_slicing as fs
from fe_slicing.backend._jax._arrays import JaxBackend
from fe_slicing.backend._tensorflow import _arrays as tensorflow_backend

jax.config.update("jax_num_cpu_devices", 3)
[_cpu] = tf.config.list_physical_devices("CPU")
tf.config.set_logical_device_configuration(_cpu, [tf.config.LogicalDeviceConfiguration()] * 3)
X = np.random.default_rng(0).normal(size=(640, 16)).astype("float32")
WINDOWS = fs.SlidingSlicer((16, 16), overlap=0.5)
DEVICES = {"jax": ["cpu:1", "cpu:2"], "tf": ["/CPU:1", "/CPU:2"]}


@pytest.fixture(autouse=True)
def _only_the_first_device_is_the_host(monkeypatch):
    monkeypatch.setattr(JaxBackend, "is_on_host", lambda self, x: x.devices() == {jax.devices("cpu")[0]})
    monkeypatch.setattr(tensorflow_backend, "_has_accelerator", lambda: True)
    monkeypatch.setattr(tensorflow_backend.TensorFlowBackend, "is_on_host", lambda self, x: x.device.endswith("CPU:0"))
    with jax.default_device(jax.devices("cpu")[0]), tf.device("/CPU:0"):
        yield


def on_accelerator(framework, piece):
    if framework == "jax":
        return jax.device_put(piece, jax.devices("cpu")[1]) + 1
    with tf.device("/CPU:1"):
        return tf.identity(piece) + 1


@pytest.mark.parametrize("from_tensor", [False, True])
@pytest.mark.parametrize("options", [{}, {"memory": "60kB"}])
@pytest.mark.parametrize(
    "slicers",
    [
        WINDOWS,
        fs.ConcatSlicer(16),
        [fs.ConcatSlicer(16, unslice=()), fs.ConcatUnslicer(0)],
        fs.NestedSlicer(fs.ConcatSlicer(320), WINDOWS),
    ],
)
def test_jax_results_leave_the_accelerator_as_they_are_made(slicers, options, from_tensor):
    accelerator, held = jax.devices("cpu")[1], []

    def model(piece):
        held.append(sum(own.nbytes for own in jax.live_arrays("cpu") if own.devices() == {accelerator}))
        return on_accelerator("jax", piece)

    x = fs.to_tensor(X, "jax") if from_tensor else X
    result = fs.sliced(model, slicers, **options)(x)
    assert max(held) - held[0] < X.nbytes / 5
    assert (type(result), result.device) == (type(x), x.device)
    np.testing.assert_allclose(result, X + 1, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("slicers", [fs.ConcatSlicer(16), [fs.ConcatSlicer(16, unslice=()), fs.ConcatUnslicer(0)]])
def test_tensorflow_results_leave_the_accelerator_as_they_are_made(slicers):
    made, held = [], []

    def model(piece):
        made.append(weakref.ref(result := on_accelerator("tf", piece)))
        held.append(sum(own() is not None for own in made))
        return result

    np.testing.assert_array_equal(fs.sliced(model, slicers)(X), X + 1, strict=True)
    assert max(held) <= 2


def test_a_jax_input_on_the_accelerator_has_its_result_there():
    x = jax.device_put(X[:64], jax.devices("cpu")[1])
    assert fs.sliced(abs, WINDOWS)(x).device == x.device


@pytest.mark.parametrize("framework", ["jax", "tf"])
def test_a_function_on_two_devices(framework):
    seen = []

    def model(piece):
        seen.append(str((result := piece * piece).device))
        return result

    x = fs.to_tensor(X[:168], framework)
    result = fs.sliced(model, WINDOWS, device=DEVICES[framework])(x)
    assert sorted(map(seen.count, set(seen))) == [10, 10]
    np.testing.assert_array_equal(result, fs.sliced(model, WINDOWS, device=DEVICES[framework][0])(x))


def test_a_keras_model_on_two_devices():
    model = tf.keras.Sequential([tf.keras.Input((16,)), tf.keras.layers.Dense(3)])
    result = fs.sliced(model, fs.ConcatSlicer(64), device=DEVICES["tf"])(X)
    np.testing.assert_array_equal(result, fs.sliced(model, fs.ConcatSlicer(64))(X))
