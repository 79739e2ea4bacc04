"""A Network's `workers`, `memory` and `pad_calls`."""

import threading
import tracemalloc

import keras
import numpy as np
import pytest
import torch

import fe_slicing as fs
from tests.support import Recorder, close, every_trainer, noise, same

OPTIONS = [{"workers": 3}, {"memory": "60kB"}, {"pad_calls": True}, {"workers": 2, "memory": "1MB", "pad_calls": True}]


def built(backend):
    torch.manual_seed(0)
    if backend == "torch":
        return fs.build(lambda: torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.Dropout(0.5)), "sgd")
    return fs.build(lambda: keras.Sequential([keras.Input((4,)), keras.layers.Dense(3)]), "sgd")


def classifier(model, **options):
    loss = fs.CrossEntropy(("p", "y"), "loss", from_logits=True, ignore_index=-1)
    ops = [fs.ModelOp(model, "x", "p"), loss, fs.UpdateOp(model, "loss")]
    slicers = [fs.ConcatSlicer(2, slice=("x", "y"), unslice="p"), fs.MeanUnslicer("loss")]
    return fs.Network(ops, slicers=slicers, slices_per_call=4, **options)


BATCH = {"x": noise(23, 4), "y": noise(23, dtype="int64") % 4 - 1}


@every_trainer
@pytest.mark.parametrize("options", OPTIONS)
def test_evaluation_gives_the_same_outputs_and_weighted_loss(backend, options):
    model = built(backend)
    result, expected = (classifier(model, **own).transform(BATCH, "eval") for own in (options, {}))
    assert list(result) == list(expected)
    for key in ("p", "loss"):
        assert type(result[key]) is type(expected[key])
        close(result[key], expected[key], 1e-6)


def test_training_does_without_them():
    results = []
    for options in ({}, {"workers": 2, "memory": "1kB", "pad_calls": True}):
        model = built("torch")
        classifier(model, **options).transform(BATCH, "train")
        results.append(model[0].weight)
    same(*results)


def test_workers_run_the_ops_side_by_side():
    meeting, calls = threading.Barrier(2, timeout=60), []

    def model(x):
        calls.append(None)
        if len(calls) > 1:  # The first call runs alone.
            meeting.wait()
        return -x

    network = fs.Network([fs.ModelOp(model, "x", "y")], slicers=fs.ConcatSlicer(1, slice="x", unslice="y"), workers=2)
    same(network.transform({"x": np.arange(5)}, "infer")["y"], -np.arange(5))


def test_pad_calls_gives_the_model_one_shape():
    model, x = Recorder(), noise(7, 3)
    slicer = fs.ConcatSlicer(1, slice="x", unslice="y")
    network = fs.Network([fs.ModelOp(model, "x", "y")], slicers=slicer, slices_per_call=4, pad_calls=True)
    same(network.predict_on_batch(x), x)
    assert set(model.shapes) == {(4, 3)}


def test_memory_bounds_a_wide_band():
    gains, x = np.linspace(-1, 2, 24, dtype="float32").reshape(-1, 1, 1), noise(1, 24, 6000)
    slicer = fs.SlidingSlicer(
        (-1, 16, 16), overlap=0.5, slice="x", unslice="y", finish=lambda s: s.argmax(0, keepdims=True).astype("uint8")
    )
    peaks, results = [], []
    for options in ({}, {"memory": "2MB"}):
        network = fs.Network([fs.ModelOp(lambda x: x * gains, "x", "y")], slicers=slicer, **options)
        tracemalloc.start()
        results.append(network.transform({"x": x}, "eval")["y"])
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    same(*results)
    assert peaks[1] < 2.2e6 < peaks[0] / 3


def test_a_keras_mask_reaches_a_loss_in_pops():
    layers = [keras.Input((5,), dtype="int32"), keras.layers.Embedding(4, 3, mask_zero=True)]
    model, batch = keras.Sequential(layers), {"x": noise(9, 5, dtype="int32") % 4, "y": noise(9, 5, dtype="int32") % 3}
    found = []
    for options in ({}, *OPTIONS):
        loss, slicer = fs.CrossEntropy(("p", "y"), "loss", from_logits=True), fs.ConcatSlicer(2, slice="x", unslice="p")
        network = fs.Network([fs.ModelOp(model, "x", "p")], [loss], slicer, slices_per_call=3, **options)
        found.append(network.transform(batch, "eval")["loss"])
    close(np.array(found), np.full(len(found), found[0]), 1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"workers": 2, "slicers": None}, "nothing is cut"),
        ({"workers": 0}, "workers"),
        ({"memory": "much"}, "memory"),
        ({"pad_calls": True, "slices_per_call": "auto"}, "one size"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(fs.SlicingError, match=message):
        fs.Network([fs.ModelOp(abs, "x", "y")], **{"slicers": fs.ConcatSlicer(1, slice="x", unslice="y"), **options})


def test_one_workers_change_to_an_uncut_tensor_reaches_no_other():
    op = fs.LambdaOp(lambda x, table: x + table.add_(1)[0], ("x", "table"), "y")
    network = fs.Network([op], slicers=fs.ConcatSlicer(1, slice="x", unslice="y"), workers=2)
    same(network.transform({"x": torch.zeros(12), "table": torch.zeros(1 << 19)}, "eval")["y"], torch.ones(12))
