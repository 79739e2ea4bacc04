"""What depends most on a framework's version. `make test-bounds` runs this at the oldest that the package admits."""

import copy

import jax
import jax.experimental
import jax.numpy as jnp
import keras
import numpy as np
import pytest
import tensorflow as tf
import torch
from torch import nn

import fe_slicing as fs
from tests.support import close, every_backend, every_trainer, naive_sliding, noise, run, same

BATCH = {"x": noise(8, 4), "y": np.arange(8) % 3}


@every_backend
@pytest.mark.parametrize("pad_mode", ["cover", "constant", "mirror"])
@pytest.mark.parametrize("rule", ["avg", "gaussian", "max", "crop"])
def test_sliding_windows(backend, pad_mode, rule):
    x, slicer = noise(11, 9), fs.SlidingSlicer((4, 5), (3, 2), pad_mode, unslice_mode=rule)
    close(run(np.sort, slicer, x, backend), naive_sliding(np.sort, x, (4, 5), (3, 2), pad_mode, rule))


@pytest.mark.parametrize("dtype", ["uint16", "uint32", "uint64"])
@pytest.mark.parametrize("pad_mode", ["constant", "mirror", "edge"])
def test_torch_pads_and_flips_wide_unsigned_integers(dtype, pad_mode):
    x, seen = noise(10, 10, dtype=dtype) + 60_000, []

    def model(piece):
        seen.append(piece.numpy().copy())
        return piece.double()

    windows = fs.SlidingSlicer((8, 8), 7, pad_mode, pad_val=65_535)
    close(fs.sliced(model, fs.NestedSlicer(windows, fs.FlipSlicer(0)))(torch.from_numpy(x)), x)
    how = {"constant": {"constant_values": 65_535}, "mirror": {"mode": "reflect"}, "edge": {"mode": "edge"}}
    same(seen[-2], np.pad(x, (0, 5), **how[pad_mode])[7:, 7:])


def test_measured_tiles_equal_the_whole():
    in_torch = nn.Sequential(nn.Conv1d(2, 2, 3, padding=1), nn.MaxPool1d(2), nn.Conv1d(2, 1, 5, padding=2))
    in_keras = keras.Sequential([keras.Input((None, 2)), keras.layers.Conv1D(1, 5, 2, "same")])
    for model, x, size in ((in_torch, noise(1, 2, 101), (..., 16)), (in_keras, noise(1, 101, 2), (-1, 16, -1))):
        assert fs.sliced(model, fs.HaloSlicer.for_model(model, x, size)).verify(x) < 1e-5


@pytest.mark.parametrize("recompute", [False, True])
def test_gradients(recompute):
    x, slicer, options = noise(7, 5), fs.SlidingSlicer((4, 3), overlap=0.5), {"gradients": True, "recompute": recompute}
    tensor = torch.tensor(x, requires_grad=True)
    fs.sliced(torch.sin, slicer, **options)(tensor).sum().backward()
    with tf.GradientTape() as tape:
        tape.watch(constant := tf.constant(x))
        result = fs.sliced(tf.sin, slicer, **options)(constant)
    in_jax = jax.grad(lambda array: fs.sliced(jnp.sin, slicer, **options)(array).sum())(x)
    for gradient in (tensor.grad, tape.gradient(result, constant), in_jax):
        close(gradient, np.cos(x))


def gradients_under_autocast(model, call):
    model.zero_grad()
    with torch.autocast("cpu", torch.bfloat16):
        result = call()
    (result.float() ** 3).sum().backward()
    assert [name for name, weight in model.named_parameters() if weight.grad is None] == []
    return torch.cat([weight.grad.flatten() for weight in model.parameters()])


@pytest.mark.parametrize("options", [{}, {"recompute": True}, {"workers": 2}], ids=str)
def test_the_check_of_joining_costs_no_gradient_under_autocast(options):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4)), torch.tensor(noise(6, 4))
    tiled = fs.sliced(model, fs.AxisSlicer(0), slices_per_call=3, gradients=True, **options)
    found, expected = (gradients_under_autocast(model, call) for call in (lambda: tiled(x), lambda: model(x)))
    close(found / expected.abs().max(), expected / expected.abs().max(), 0.02)


@pytest.mark.parametrize(
    "before",
    [
        lambda model, x: fs.sliced(model, fs.ConcatSlicer(2))(x),
        lambda model, x: fs.HaloSlicer.for_model(model, x, (2, -1)),
    ],
    ids=["sliced", "for_model"],
)
def test_a_call_without_gradients_leaves_the_next_one_its_own_under_autocast(before):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4)), torch.tensor(noise(6, 4))

    def call():
        before(model, x)
        return model(x)

    same(gradients_under_autocast(model, call), gradients_under_autocast(model, lambda: model(x)))


@pytest.mark.parametrize("is_on", [False, True])
def test_workers_get_the_modes_of_jax(is_on):
    enable_x64 = jax.enable_x64 if hasattr(jax, "enable_x64") else jax.experimental.enable_x64
    seen = set()

    def model(piece):
        seen.add((jnp.ones(1).dtype.name, jax.config.jax_default_matmul_precision))
        return piece

    with enable_x64(is_on), jax.default_matmul_precision("highest"):
        fs.sliced(model, fs.ConcatSlicer(2), workers=2)(np.ones(8))
    assert seen == {("float64" if is_on else "float32", "highest")}


def dense(backend, optimizer="sgd"):
    if backend == "torch":
        torch.manual_seed(0)
        return fs.build(lambda: nn.Linear(4, 3), optimizer)
    keras.utils.set_random_seed(0)
    return fs.build(lambda: keras.Sequential([keras.Input((4,)), keras.layers.Dense(3)]), optimizer)


def weights(model):
    own = model.parameters() if isinstance(model, nn.Module) else model.get_weights()
    return np.concatenate([fs.to_number(weight).ravel() for weight in own])


def network(model, merge_grad=1, **options):
    loss = fs.CrossEntropy(("p", "y"), "loss", from_logits=True)
    return fs.Network([fs.ModelOp(model, "x", "p"), loss, fs.UpdateOp(model, "loss", merge_grad=merge_grad)], **options)


def micro_batches():
    return [fs.ConcatSlicer(3, slice=["x", "y"], unslice="p"), fs.MeanUnslicer("loss")]


def fit(model, epochs=2, traces=()):
    data = fs.Pipeline(fs.NumpyDataset(BATCH), batch_size=8, num_process=0)
    fs.Estimator(data, network(model), epochs=epochs, traces=list(traces), log_steps=None).fit()


@every_trainer
def test_micro_batches_make_the_update_of_the_whole_batch(backend):
    whole, in_parts = dense(backend), dense(backend)
    start = weights(whole)
    network(whole).transform(copy.deepcopy(BATCH), "train")
    network(in_parts, "batch", slicers=micro_batches()).transform(copy.deepcopy(BATCH), "train")
    close(weights(in_parts), weights(whole))
    assert np.abs(weights(whole) - start).max() > 1e-4


def test_regularizers_count_as_in_the_loop_of_keras():
    def made():
        keras.utils.set_random_seed(0)
        layer = keras.layers.Dense(3, kernel_regularizer="l2", activity_regularizer=keras.regularizers.L2(0.2))
        return keras.Sequential([keras.Input((4,)), layer])

    theirs, ours = made(), fs.build(made, lambda: keras.optimizers.SGD(0.1))
    theirs.compile(keras.optimizers.SGD(0.1), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    theirs.train_on_batch(BATCH["x"], BATCH["y"])
    network(ours, "batch", slicers=micro_batches()).transform(copy.deepcopy(BATCH), "train")
    close(weights(ours), weights(theirs))


@every_trainer
def test_a_scheduler_sets_the_rate(backend):
    moved = []
    for rate in (0.25, 0.5):
        start = weights(model := dense(backend))
        fit(model, 1, [fs.LRScheduler(model, lambda step, rate=rate: rate)])
        moved.append(weights(model) - start)
    close(moved[1], 2 * moved[0])
    assert np.abs(moved[0]).max() > 1e-3


@every_trainer
def test_a_saved_model_and_optimizer_train_on_alike(backend, tmp_path):
    fit(first := dense(backend, "adam"))
    path = fs.save_model(first, tmp_path, save_optimizer=True)
    fs.load_model(second := dense(backend, "adam"), path, load_optimizer=True)
    for model in (first, second):
        fit(model)
    close(weights(second), weights(first), 1e-6)


@every_trainer
def test_a_run_goes_on_from_its_checkpoint(backend, tmp_path):
    begun = []

    class StopOnce(fs.Trace):
        def on_epoch_begin(self, data):
            begun.append(self.system.epoch_idx)
            if len(begun) == 3:
                raise InterruptedError

    fit(unbroken := dense(backend, "adam"), 4)
    with pytest.raises(InterruptedError):
        fit(dense(backend, "adam"), 4, [StopOnce(), fs.RestoreWizard(tmp_path)])
    fit(resumed := dense(backend, "adam"), 4, [StopOnce(), fs.RestoreWizard(tmp_path)])
    assert begun == [1, 2, 3, 3, 4]
    close(weights(resumed), weights(unbroken), 1e-6)


def test_layerwise_reads_torch_and_keras_networks():
    convolutions = nn.Conv2d(1, 8, 3, 2, 1), nn.ConvTranspose2d(8, 8, 2, 2)
    norms = nn.InstanceNorm2d(8), nn.BatchNorm2d(8), nn.GroupNorm(2, 8)
    model, x = nn.Sequential(*convolutions, *norms, nn.ReLU(True), nn.Upsample(None, 2)).eval(), noise(1, 1, 60, 50)
    close(fs.layerwise(model, memory="60kB")(x), model(torch.from_numpy(x)), 1e-4)
    layers = keras.layers.Conv2D(8, 3, 2, "same"), keras.layers.GroupNormalization(2), keras.layers.UpSampling2D()
    model, x = keras.Sequential([keras.Input((None, None, 1)), *layers]), noise(1, 60, 50, 1)
    close(fs.layerwise(model, memory="30kB")(x), model(x), 1e-4)
