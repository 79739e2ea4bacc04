import subprocess
import sys

import numpy as np
import pytest
import torch

import fe_slicing as fs
from tests.support import BACKENDS, KINDS, close, every_backend, noise, same


@every_backend
def test_functions_match_numpy_and_stay_in_their_framework(backend):
    x = noise(2, 1, 3)
    t = fs.to_tensor(x, backend)
    for result, expected in [
        (fs.zeros_like(t), np.zeros_like(x)),
        (fs.zeros_like(t, "int32"), np.zeros(x.shape, "int32")),
        (fs.concat([t, t], axis=-1), np.concatenate([x, x], -1)),
        (fs.mean(t), x.mean()),
        (fs.reduce_mean(t, axis=(0, -1), keepdims=True), x.mean((0, -1), keepdims=True)),
        (fs.expand_dims(t), x[:, None]),
        (fs.expand_dims(t, -1), x[..., None]),
        (fs.squeeze(t), x[:, 0]),
        (fs.squeeze(t, 1), x[:, 0]),
    ]:
        assert isinstance(result, KINDS[backend])
        assert fs.to_number(result).dtype == expected.dtype
        close(result, np.asarray(expected))
    assert fs.get_shape(t) == (2, 1, 3)


@every_backend
def test_means_do_not_overflow(backend):
    same(fs.mean(fs.to_tensor(np.full(4, 40000, "float16"), backend)), np.float16(40000))
    same(fs.mean(fs.to_tensor(np.full(4, 200, "uint8"), backend)), np.float32(200))


@every_backend
@pytest.mark.parametrize("target", BACKENDS)
@pytest.mark.parametrize("dtype", ["bool", "uint8", "int32", "float16", "bfloat16", "float32", "complex64"])
def test_conversion_between_any_two_frameworks(backend, target, dtype):
    x = noise(3, 5, dtype="uint8").astype(dtype)[::-1]
    converted = fs.to_tensor({"x": fs.to_tensor(x, backend), "none": None}, target)
    assert isinstance(converted["x"], KINDS[target])
    assert converted["none"] is None
    same(converted["x"], x)


@pytest.mark.parametrize("backend", ["tf", "jax"])
def test_immutable_tensors_do_not_follow_later_changes_to_their_source(backend):
    for size in (3, 1 << 16):
        x = np.ones(size, "float32")
        tensor = fs.to_tensor(x, backend)
        x[:] = 2
        assert fs.to_number(tensor).max() == 1


def test_jax_refuses_integers_that_it_would_truncate():
    with pytest.raises(fs.SlicingError, match="x64"):
        fs.to_tensor(np.array([2**40]), "jax")
    with pytest.raises(fs.SlicingError, match="x64"):
        fs.to_tensor(np.array([1e300]), "jax")


def test_bad_input():
    with pytest.raises(TypeError, match="mix frameworks.*np and torch"):
        fs.concat([np.ones(1), torch.ones(1)])
    with pytest.raises(fs.SlicingError, match="Unknown framework"):
        fs.to_tensor([1], "mxnet")
    with pytest.raises(fs.SlicingError, match="only a length of 1"):
        fs.squeeze(torch.ones(2, 3), 0)
    with pytest.raises(TypeError, match="register_backend"):
        fs.zeros_like(object())


def test_a_registered_backend_can_be_tiled():
    class Boxed:
        def __init__(self, array):
            self.array, self.shape, self.dtype = array, array.shape, array.dtype

    class BoxedBackend(fs.Backend):
        name, xp, mutable = "boxed", np, False

        def owns(self, x):
            return isinstance(x, Boxed)

        def to_numpy(self, x):
            return x.array

        def from_numpy(self, array, device=None):
            return Boxed(array.copy())

    fs.register_backend(BoxedBackend())
    x = noise(9, 7)
    result = fs.sliced(lambda b: Boxed(b.array * 2), fs.SlidingSlicer((4, 4), overlap=0.5))(Boxed(x))
    assert isinstance(result, Boxed)
    close(result.array, 2 * x)


def test_importing_and_running_on_numpy_loads_no_framework():
    code = """if True:
        import sys, numpy as np, fe_slicing as fs
        fs.sliced(np.abs, fs.SlidingSlicer((4,)))(np.ones(9))
        heavy = {'torch', 'tensorflow', 'keras', 'jax', 'scipy', 'zarr', 'dask', 'matplotlib'}
        print(sorted(heavy & set(sys.modules)))
    """
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "[]\n"


@every_backend
def test_concat_does_not_turn_integers_into_floats(backend):
    with pytest.raises(fs.SlicingError, match="could round integers"):
        fs.concat(fs.to_tensor([np.int32([2**24 + 1]), np.float32([1.5])], backend))


@pytest.mark.parametrize("dtypes", [("uint8", "int32"), ("bool", "int64"), ("uint8", "float32")])
def test_concat_joins_dtypes_of_which_one_holds_the_other(dtypes):
    same(fs.concat([np.ones(1, dtype) for dtype in dtypes]), np.ones(2, dtypes[1]))


def test_jax_results_follow_the_input_and_meet_weights_on_another_device():
    program = """
import jax, fe_slicing as fs
jax.config.update("jax_num_cpu_devices", 2)
second = jax.devices()[1]
with jax.default_device(second):
    elsewhere = jax.numpy.arange(6.0)
weight = jax.device_put(2.0, second)
print(fs.sliced(abs, fs.ConcatSlicer(4))(elsewhere).device == second)
print(fs.sliced(lambda x: x * weight, fs.ConcatSlicer(4))(jax.numpy.arange(6.0)).sum())
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == ["True", "30.0"]
