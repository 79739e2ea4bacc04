import copy
import pickle

import keras
import numpy as np
import pytest
import tensorflow as tf
import torch

import fe_slicing as fs
from tests.network.models import linear, sgd, weights_of
from tests.support import close, every_trainer, noise

LABELS = np.array([9, 9, 9, 9, 0, 9, 2, 1, 1, 2])


def pieces(size, keys=("x", "y")):
    return [fs.ConcatSlicer(size, slice=keys, unslice=None), fs.MeanUnslicer("loss")]


def classify(backend, slicers, labels, merge_grad, per_call=1, optimizer=None, mixed=False, **loss):
    model = linear(backend, optimizer, outputs=3, mixed_precision=mixed)
    ops = [
        fs.ModelOp(model, "x", "p"),
        fs.CrossEntropy(("p", "y"), "loss", from_logits=True, **loss),
        fs.UpdateOp(model, "loss", merge_grad=merge_grad),
    ]
    network = fs.Network(ops, slicers=slicers, slices_per_call=per_call)
    losses = [network.transform({"x": noise(10, 3, seed=seed), "y": labels}, "train")["loss"] for seed in (0, 1)]
    return weights_of(model), np.array(fs.to_number(losses))


@every_trainer
@pytest.mark.parametrize("per_call", [1, 2])
@pytest.mark.parametrize(
    ("labels", "loss"),
    [(LABELS % 3, {}), (LABELS, {"ignore_index": 9}), (LABELS, {"ignore_index": 9, "class_weights": {1: 4.0, 2: 0.5}})],
)
def test_pieces_of_4_4_and_2_step_as_the_whole_batch_does(backend, labels, loss, per_call):
    for ours, whole in zip(
        classify(backend, pieces(4), labels, "batch", per_call, **loss),
        classify(backend, None, labels, 1, **loss),
        strict=True,
    ):
        close(ours, whole, 1e-6)


@every_trainer
def test_mixed_precision_scales_the_loss_and_gives_the_same_step(backend):
    exact = classify(backend, None, LABELS % 3, 1)[0]
    for slicers, merge_grad in ((None, 1), (pieces(4), "batch")):
        mixed = classify(backend, slicers, LABELS % 3, merge_grad, mixed=True)[0]
        assert 0 < np.abs(mixed - exact).max() < 5e-3


def test_loss_scaling_saves_gradients_that_float16_would_flush():
    model = linear("tf", sgd("tf", 1e6), mixed_precision=True)
    ops = [
        fs.ModelOp(model, "x", "p"),
        fs.LambdaOp(lambda p: 1e-8 * tf.reduce_mean(p), "p", "loss"),
        fs.UpdateOp(model, "loss"),
    ]
    before = weights_of(model)
    fs.Network(ops).transform({"x": np.ones((4, 3))}, "train")
    close(before - weights_of(model), np.full(8, 5e-3), 1e-4)


def gain(backend):
    """p * x with p = 0 at first, and a learning rate of 1, so that p is minus the sum of the updates."""
    if backend == "torch":
        model = torch.nn.Linear(1, 1, bias=False)
        torch.nn.init.zeros_(model.weight)
    else:
        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")])
    return fs.build(lambda: model, sgd(backend, 1.0))


def mean_network(model, slicers, before=(), per_call=1, **update):
    ops = [
        *before,
        fs.ModelOp(model, "x", "p"),
        fs.LambdaOp(fs.mean, "p", "loss"),
        fs.UpdateOp(model, "loss", **update),
    ]
    return fs.Network(ops, slicers=slicers, slices_per_call=per_call)


@every_trainer
def test_pieces_weigh_by_size_or_by_a_key(backend):
    model = gain(backend)
    mean_network(model, pieces(100, "x"), merge_grad="batch").transform(
        {"x": np.repeat([[2.0], [1]], [100, 10], 0)}, "train"
    )
    close(weights_of(model), [-21 / 11], 1e-6)
    model, batch = gain(backend), {"x": np.array([[1.0], [2], [np.nan]]), "n": np.array([10, 100, 0])}
    mean_network(model, pieces(1, ("x", "n")), merge_grad="batch", weight="n").transform(batch, "train")
    close(weights_of(model), [-21 / 11], 1e-6)


@every_trainer
@pytest.mark.parametrize("per_call", [1, 3])
def test_what_is_left_of_an_integer_merge_gets_a_full_step(backend, per_call):
    model = gain(backend)
    mean_network(model, pieces(1, "x"), per_call=per_call, merge_grad=2).transform({"x": np.ones((5, 1))}, "train")
    close(weights_of(model), [-3], 1e-6)


@every_trainer
def test_without_slicers_an_integer_merges_batches(backend):
    model = gain(backend)
    network, seen = mean_network(model, None, merge_grad=2), []
    for value in (1.0, 3.0, 5.0, 7.0):
        network.transform({"x": np.full((2, 1), value)}, "train")
        seen.append(weights_of(model)[0])
    assert seen == [0, -2, -2, -8]


@every_trainer
def test_a_piece_with_only_ignored_labels(backend):
    model = linear(backend, inputs=1, outputs=4)
    ops = [
        fs.ModelOp(model, "x", "h"),
        fs.LambdaOp(lambda h: h - h * 1, "h", "p"),
        fs.CrossEntropy(("p", "y"), "loss", from_logits=True, ignore_index=-1),
    ]
    network = fs.Network([*ops, fs.UpdateOp(model, "loss", merge_grad="batch")], slicers=pieces(2))
    close(network.transform({"x": np.ones((4, 1)), "y": np.array([-1, -1, 0, 1])}, "train")["loss"], np.log(4), 1e-6)
    assert np.isfinite(weights_of(model)).all()


@every_trainer
def test_out_of_memory_halves_the_piece_and_redoes_the_batch(backend, caplog):
    def limited(x):
        if x.shape[0] > 3:
            raise (
                torch.OutOfMemoryError("CUDA out of memory")
                if backend == "torch"
                else tf.errors.ResourceExhaustedError(None, None, "OOM")
            )
        return x

    model, slicers = gain(backend), pieces(64, "x")
    network = mean_network(model, slicers, [fs.LambdaOp(limited, "x", "x")], merge_grad="batch")
    for steps in (1, 2):
        network.transform({"x": np.arange(1.0, 11)[:, None]}, "train")
        close(weights_of(model), [-5.5 * steps], 1e-6)
    assert [record.args for record in caplog.records if record.name == "fe_slicing"] == [(10, 5), (5, 2)]
    assert slicers[0] == pieces(64, "x")[0]


def test_a_failure_midway_leaves_no_gradient_behind():
    failures = [MemoryError(), ZeroDivisionError()]

    def flaky(x):
        if x[0, 0] == 5 and failures:
            raise failures.pop()
        return x

    model = gain("torch")
    network, batch = (
        mean_network(model, pieces(4, "x"), [fs.LambdaOp(flaky, "x", "x")], merge_grad="batch"),
        {"x": np.arange(1.0, 11)[:, None]},
    )
    with pytest.raises(ZeroDivisionError):
        network.transform(batch, "train")
    network.transform(batch, "train")
    close(weights_of(model), [-5.5], 1e-6)


@every_trainer
def test_deferred_updates_share_one_forward_pass(backend):
    first, second = gain(backend), linear(backend, inputs=1, outputs=1)
    kernel = weights_of(second)[0]
    ops = [
        fs.ModelOp(first, "x", "h"),
        fs.ModelOp(second, "h", "p"),
        fs.LambdaOp(lambda p, h: fs.mean(p * (h + 1)), ("p", "h"), "loss"),
    ]
    bias = weights_of(second)[1]
    fs.Network([*ops, fs.UpdateOp(second, "loss", defer=True), fs.UpdateOp(first, "loss")]).transform(
        {"x": np.ones((2, 1))}, "train"
    )
    close(weights_of(first), [-(kernel + bias)], 1e-6)
    close(weights_of(second), [kernel, bias - 0.1], 1e-6)


@every_trainer
def test_ready_made_gradients(backend):
    model = gain(backend)
    ops = [fs.LambdaOp(lambda x: [x * 3], "x", "g"), fs.UpdateOp(model, "unused", gradients="g")]
    fs.Network(ops).transform({"x": np.ones((1, 1), "float32")}, "train")
    assert weights_of(model) == -3


@every_trainer
def test_per_sample_losses_with_ignored_labels(backend):
    options = {"ignore_index": 9, "average_loss": False}
    slicer = fs.ConcatSlicer(4, slice=("x", "y"), unslice="loss")
    close(
        classify(backend, slicer, LABELS, "batch", **options)[0], classify(backend, None, LABELS, 1, **options)[0], 1e-6
    )


@every_trainer
def test_a_batch_that_is_all_skipped_trains_nothing(backend):
    model, skipper = gain(backend), fs.SlidingSlicer((2, -1), slice="x", unslice=None, skip=lambda piece: True)
    mean_network(model, [skipper, fs.MeanUnslicer("loss")]).transform({"x": np.ones((4, 1))}, "train")
    assert weights_of(model) == 0


@every_trainer
def test_a_bad_label_is_the_same_error_in_both_frameworks(backend):
    with pytest.raises(fs.SlicingError, match="not one of the classes"):
        classify(backend, pieces(4), LABELS, "batch")


@every_trainer
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda network: pickle.loads(pickle.dumps(network))])
def test_a_copy_of_a_network_trains_on_as_the_original_does(backend, duplicate):
    network = mean_network(linear(backend, "adam"), pieces(2, "x"), merge_grad="batch")
    network.transform({"x": noise(5, 3)}, "train")
    twin = duplicate(network)
    for one in (network, twin):
        one.transform({"x": noise(5, 3, seed=1)}, "train")
    assert twin.models[0] is not network.models[0]
    close(weights_of(twin.models[0]), weights_of(network.models[0]), 1e-7)
