"""`pad_calls`: models with a fixed batch."""

import jax
import numpy as np
import onnxruntime
import pytest
import skimage.data
from scipy import ndimage

import fe_slicing as fs
from tests.support import Recorder, close, every_backend, identity, noise, onnx_model, run, same


def test_an_onnx_session_with_a_fixed_batch_runs_over_a_photograph():
    kernel, photograph = noise(2, 3, 3, 3), skimage.data.astronaut()[:300, :450].astype("float32") / 255
    session = onnxruntime.InferenceSession(onnx_model(kernel, (4, 68, 68)).SerializeToString())
    tiles = fs.HaloSlicer((66, 66, -1), 1)
    expected = [ndimage.correlate(photograph, own.transpose(1, 2, 0), mode="constant")[..., 1] for own in kernel]

    def model(batch):
        return session.run(None, {"image": batch})[0]

    assert len(fs.sliced(model, tiles).plan(photograph)) % 4
    close(fs.sliced(model, tiles, slices_per_call=4, join="stack", pad_calls=True)(photograph), np.stack(expected, -1))
    with pytest.raises(Exception, match="had 3 pieces, not 4.*pad_calls=True"):
        fs.sliced(model, tiles, slices_per_call=4, join="stack")(photograph)


@every_backend
@pytest.mark.parametrize(("join", "shape"), [("stack", (4, 2, 1, 4)), ("concat", (8, 1, 4)), (None, (8, 1, 4))])
@pytest.mark.parametrize("length", [4, 16, 22])
def test_every_call_is_full(backend, join, shape, length):
    x, model = noise(2, 1, length), Recorder(np.square)
    close(run(model, fs.SlidingSlicer((..., 4)), x, backend, slices_per_call=4, join=join, pad_calls=True), x * x)
    assert model.shapes == [shape] * (-(-length // 16) + 3 * (join is None))  # The check of joining makes three.


def test_the_filler_counts_in_no_result():
    def model(x, gain, at):
        assert (len(x), len(gain), len(at)) == (4, 4, 4)
        boxes = [np.array([[1.0, 2]]) for _ in x]
        return {"map": x * gain, "sum": x.sum(1), "at": at[:, 1], "none": None, "boxes": boxes}

    windows = fs.MaskedSlicer(fs.SlidingSlicer((-1, 4), slice=0, unslice=("map", "none")), np.arange(7) != 2)
    unslicers = [fs.SumUnslicer("sum"), fs.ConcatUnslicer("at"), fs.BoxUnslicer("boxes", format="ijij", threshold=None)]
    tiled = fs.sliced(
        model, [windows, *unslicers], slices_per_call=4, per_sample=1, origin="at", join="concat", pad_calls=True
    )
    result = tiled(np.ones((1, 28)), np.full((1, 1), 3))
    assert (result["map"].sum(), result["sum"], result["at"].tolist()) == (72, 24, [0, 4, 12, 16, 20, 24])
    assert (len(result["boxes"][0]), result["none"]) == (6, None)


def test_rows_for_a_fixed_batch():
    def model(x):
        assert len(x) == 4
        return -x

    x = noise(10, 3)
    for slicer in (fs.ConcatSlicer(1), fs.AxisSlicer(0)):
        tiled = fs.sliced(model, slicer, slices_per_call=4, pad_calls=True)
        same(tiled(x), -x)
        same(tiled.store(np.empty_like(x), x, memory=400), -x)
    with pytest.raises(AssertionError, match=r"use ConcatSlicer\(1\)"):
        fs.sliced(model, fs.ConcatSlicer(4), pad_calls=True)(x)


def test_one_compilation_and_true_gradients():
    traced = []
    model = jax.jit(lambda x: traced.append(x.shape) or x * x)
    tiled = fs.sliced(
        model, fs.SlidingSlicer((4,), overlap=0.5), slices_per_call=4, join="stack", pad_calls=True, gradients=True
    )
    close(jax.grad(lambda x: tiled(x).sum())(x := jax.numpy.arange(12.0)), 2 * x)
    assert traced == [(4, 4)]


def test_verify_fills_the_whole_call_too():
    model = Recorder()
    assert (
        fs.sliced(model, fs.SlidingSlicer((4,)), slices_per_call=3, join="stack", pad_calls=True).verify(noise(8)) == 0
    )
    assert model.shapes == [(3, 4), (3, 8)]


def test_joining_is_still_checked_with_full_calls():
    def tiled(model):
        return fs.sliced(model, fs.SlidingSlicer((4,)), slices_per_call=3, pad_calls=True)

    same(tiled(model := Recorder())(x := noise(16)), x)
    assert set(model.shapes) == {(12,)}
    with pytest.raises(fs.SlicingError, match="slices_per_call changes the output"):
        tiled(lambda x: x - x.mean())(x)
    same(tiled(identity)(x[:4]), x[:4])
    for length in (4, 4000):
        with pytest.raises(fs.SlicingError, match="slices_per_call changes the output"):
            tiled(lambda x: x / x.sum())(np.ones(length))


def test_auto_is_refused():
    with pytest.raises(fs.SlicingError, match="Give slices_per_call a number"):
        fs.sliced(identity, fs.ConcatSlicer(1), slices_per_call="auto", pad_calls=True)
