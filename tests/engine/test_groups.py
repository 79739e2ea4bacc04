"""The fast paths for groups of pieces, and finding a group size."""

import logging

import jax
import numpy as np
import pytest
import tensorflow as tf
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fe_slicing as fs
from fe_slicing.kernels._multiply_add import multiply_add
from tests.merge.test_canvas import RULES, geometries
from tests.support import BACKENDS, close, naive_sliding, noise, run, same


@settings(max_examples=5 * settings().max_examples)
@given(geometries(most=20), st.sampled_from(BACKENDS), st.sampled_from(RULES), st.integers(2, 40), st.booleans())
def test_strided_runs_match_the_naive_loop(geometry, backend, rule, slices_per_call, finishes):
    shape, window, strides, pad_mode = geometry
    x = noise(*shape, dtype="int32").astype("float32")
    finish = (lambda scores: scores * 1) if finishes else None
    slicer = fs.SlidingSlicer([-1, *window], [0, *strides], pad_mode, 5, unslice_mode=rule, fill=-2, finish=finish)
    result = run(lambda p: p.cumsum(-1) % 4, slicer, np.stack([x, x + 1]), backend, slices_per_call=slices_per_call)
    close(result[0], naive_sliding(lambda p: p.cumsum(-1) % 4, x, window, strides, pad_mode, rule, 5, fill=-2))


@pytest.mark.parametrize("shape", [(300_001,), (1, 3, 301, 299), (7, 70_001), (2, 2, 33, 45, 47)])
def test_the_blocked_multiply_add_matches_the_plain_one(shape):
    whole, x, weight = noise(*shape[:-1], shape[-1] + 5), noise(*shape, seed=1), noise(shape[-1], seed=2)
    expected = whole.copy()
    expected[..., 2:-3] += x * weight
    multiply_add(whole[..., 2:-3], x, weight)
    same(whole, expected)


@given(st.permutations(range(4)))
def test_the_layout_that_finish_sees_changes_no_value(order):
    x = torch.from_numpy(noise(2, 3, 9, 11))
    slicer = fs.SlidingSlicer((-1, -1, 4, 4), 3, out_axes=(order.index(2), order.index(3)), finish=lambda s: s + 1)
    close(fs.sliced(lambda piece: piece.permute(order), slicer)(x), x.permute(order) + 1)


OUT_OF_MEMORY = {
    "np": MemoryError,
    "torch": lambda: torch.OutOfMemoryError("CUDA out of memory"),
    "tf": lambda: tf.errors.ResourceExhaustedError(None, None, "OOM"),
    "jax": lambda: jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory"),
}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("slicer", [fs.ConcatSlicer(1), fs.SlidingSlicer((1,), skip=lambda piece: False)])
def test_auto_halves_and_neither_loses_nor_repeats_a_piece(backend, slicer, caplog):
    done = []

    def model(x):
        x += 100  # A failed call has spoiled its pieces, which must be cut again.
        if len(x) > (5 if len(done) < 10 else 2):
            raise OUT_OF_MEMORY[backend]()
        done.extend(fs.to_number(x).tolist())
        return x

    with caplog.at_level(logging.WARNING, "fe_slicing"):
        result = fs.sliced(model, slicer, slices_per_call="auto", join="concat")(fs.to_tensor(np.arange(21.0), backend))
    assert done == fs.to_number(result).tolist() == list(range(100, 121))
    assert [record.args for record in caplog.records] == [(21, 10), (10, 5), (5, 2)]


def test_auto_lets_other_errors_and_the_last_one_through():
    calls = []

    def model(x, error):
        calls.append(len(x))
        raise error

    tiled = fs.sliced(model, fs.ConcatSlicer(1), slices_per_call="auto", join="concat")
    with pytest.raises(torch.OutOfMemoryError) as caught:
        tiled(np.ones(4), torch.OutOfMemoryError("CUDA out of memory"))
    assert "use smaller pieces" in caught.value.__notes__[-1]
    with pytest.raises(RuntimeError):
        tiled(np.ones(4), RuntimeError("something else"))
    assert calls == [4, 2, 1, 4]


def test_auto_sees_an_error_that_jax_raises_in_the_background(monkeypatch):
    waited = []

    def wait(x):
        waited.append(len(x))
        if len(x) > 2:
            raise OUT_OF_MEMORY["jax"]()

    x = jax.numpy.arange(8.0)
    monkeypatch.setattr(type(x), "block_until_ready", wait)
    close(fs.sliced(jax.numpy.negative, fs.ConcatSlicer(1), slices_per_call="auto")(x), -np.arange(8.0))
    assert waited == [8, 4, 2, 2, 2, 2]


def test_store_keeps_the_size_that_fitted_from_block_to_block(caplog):
    def model(x):
        if len(x) > 2:
            raise MemoryError
        return -x

    x = noise(2048, 1024)
    result = fs.sliced(model, fs.ConcatSlicer(1), slices_per_call="auto").store(np.zeros_like(x), x, memory="8MB")
    close(result, -x)
    tried = [record.args[0] for record in caplog.records]
    assert tried == sorted(set(tried), reverse=True) != []


@pytest.mark.parametrize("slices_per_call", [1, 3])
@pytest.mark.parametrize("committed", [False, True])
def test_jax_pieces_are_bound_to_a_device_only_if_the_input_is(slices_per_call, committed):
    x, kept = noise(1, 64, 512), []
    whole = jax.device_put(x, jax.devices()[0] if committed else None)
    slicer = fs.SlidingSlicer((-1, -1, 128))
    options = {"slices_per_call": slices_per_call, "join": "concat"}
    result = fs.sliced(lambda piece: kept.append(piece) or piece, slicer, **options)(whole)
    assert {piece.committed for piece in (*kept, result)} == {committed}
    assert np.array_equal(np.concatenate([row for piece in kept for row in np.asarray(piece)], -1), x[0])


@pytest.mark.parametrize("backend", ["tf", "jax"])
def test_an_immutable_array_that_finish_keeps_does_not_change(backend):
    x, kept = noise(40000), []
    slicer = fs.SlidingSlicer((16000,), overlap=0.5, finish=lambda slab: kept.append(slab) or slab)
    for _ in range(2):  # The first call also tries it on small parts.
        kept.clear()
        fs.sliced(lambda piece: piece, slicer)(fs.to_tensor(x, backend))
    close(fs.concat(kept), x)


@pytest.mark.parametrize("backend", ["torch", "jax"])
def test_a_parameter_of_finish_gets_its_gradient(backend):
    x = abs(noise(40000))

    def mean(gain):
        slicer = fs.SlidingSlicer((16000,), overlap=0.5, finish=lambda slab: slab * gain)
        return fs.sliced(abs, slicer, gradients=True)(fs.to_tensor(x, backend)).mean()

    gain = torch.tensor(2.0, requires_grad=True)
    close(jax.grad(mean)(2.0) if backend == "jax" else torch.autograd.grad(mean(gain), gain)[0], x.mean())


@pytest.mark.parametrize("value", [1e300, 1e300j])
def test_jax_does_not_turn_a_wide_value_into_infinity(value):
    with pytest.raises(fs.SlicingError, match="infinity"):
        fs.sliced(lambda piece: np.full(2, value), fs.ConcatSlicer(2))(jax.numpy.ones(4))
