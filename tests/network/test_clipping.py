"""`clip_norm`, beside the frameworks' own loops."""

import keras
import numpy as np
import pytest
import torch

import fe_slicing as fs
from tests.support import close, every_trainer, noise


@every_trainer
@pytest.mark.parametrize(
    ("merge_grad", "clip_norm", "weight"), [("batch", 1, -1), ("batch", 5, -3), (2, 1, -1), (1, 5, -1)]
)
def test_the_merged_gradient_is_clipped_once(backend, merge_grad, clip_norm, weight):
    """The two pieces have the gradients 10 and -4."""
    if backend == "torch":
        model = fs.build(lambda: torch.nn.Linear(1, 1, bias=False), lambda weights: torch.optim.SGD(weights, 1))
        torch.nn.init.zeros_(model.weight)
    else:
        layers = [keras.Input((1,)), keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")]
        model = fs.build(lambda: keras.Sequential(layers), lambda: keras.optimizers.SGD(1.0))
    ops = [fs.ModelOp(model, "x", "loss"), fs.UpdateOp(model, "loss", merge_grad=merge_grad, clip_norm=clip_norm)]
    fs.Network(ops, slicers=fs.ConcatSlicer(1, slice="x", unslice="loss")).transform(
        {"x": np.array([[10.0], [-4]])}, "train"
    )
    close(model.weight if backend == "torch" else model.weights[0].value, [[weight]], 1e-6)


def trained(model, batches):
    ops = [
        fs.ModelOp(model, "x", "p"),
        fs.MeanSquaredError(("p", "y"), "mse"),
        fs.UpdateOp(model, "mse", clip_norm=0.5),
    ]
    fs.Network(ops).transform([{"x": x, "y": y} for x, y in batches], "train")
    return model


def batches():
    """The third overflows, and a loss scaler skips it."""
    return [(noise(8, 4, seed=n), noise(8, 2, seed=n + 9) * size) for n, size in enumerate([1, 0.1, 1e37, 1])]


@pytest.mark.parametrize("is_mixed", [False, True])
def test_it_equals_torchs_own(is_mixed):
    def make():
        torch.manual_seed(0)
        return torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.Tanh(), torch.nn.Linear(6, 2))

    theirs, scaler, data = (
        make(),
        torch.amp.GradScaler("cpu", enabled=is_mixed),
        batches() if is_mixed else batches()[:2],
    )
    optimizer, norms = torch.optim.SGD(theirs.parameters(), 0.5), []
    for x, y in fs.to_tensor(data, "torch"):
        with torch.autocast("cpu", enabled=is_mixed):
            prediction = theirs(x)
        optimizer.zero_grad()
        scaler.scale(torch.nn.functional.mse_loss(prediction.float(), y)).backward()
        scaler.unscale_(optimizer)
        norms.append(float(torch.nn.utils.clip_grad_norm_(theirs.parameters(), 0.5)))
        scaler.step(optimizer)
        scaler.update()
    ours = trained(fs.build(make, lambda weights: torch.optim.SGD(weights, 0.5), mixed_precision=is_mixed), data)
    assert norms[0] > 0.5 and (not is_mixed or not np.isfinite(norms[2]))
    for one, other in zip(ours.parameters(), theirs.parameters(), strict=True):
        close(one, other, 1e-6)


@pytest.mark.parametrize("is_mixed", [False, True])
def test_it_equals_keras_own(is_mixed):
    def make(dtype=None):
        keras.utils.set_random_seed(0)
        layers = [keras.layers.Dense(6, "tanh", dtype=dtype), keras.layers.Dense(2, dtype=dtype)]
        return keras.Sequential([keras.Input((4,)), *layers])

    theirs, optimizer = make("mixed_float16" if is_mixed else None), keras.optimizers.SGD(0.5, global_clipnorm=0.5)
    theirs.compile(keras.optimizers.LossScaleOptimizer(optimizer) if is_mixed else optimizer, "mse", jit_compile=False)
    data = batches() if is_mixed else batches()[:2]
    for x, y in data:
        theirs.train_on_batch(x, y)
    ours = trained(fs.build(make, lambda: keras.optimizers.SGD(0.5), mixed_precision=is_mixed), data)
    for one, other, first in zip(ours.get_weights(), theirs.get_weights(), make().get_weights(), strict=True):
        close(one, other, 1e-6)
        assert np.abs(one - first).max() > 0.01


@every_trainer
def test_the_gradient_of_an_embedding_counts_each_row_once(backend):
    if backend == "torch":
        model = fs.build(lambda: torch.nn.Embedding.from_pretrained(torch.zeros(3, 1), False, sparse=True), "sgd")
    else:
        model = fs.build(lambda: keras.layers.Embedding(3, 1, "zeros"), "sgd")
    ops = [fs.ModelOp(model, "x", "loss"), fs.UpdateOp(model, "loss", clip_norm=0.1)]
    fs.Network(ops).transform({"x": np.array([0, 0, 0, 1, 1, 1, 1])}, "train")
    close(100 * fs.to_number(model.weight if backend == "torch" else model.weights[0].value), [[-0.06], [-0.08], [0]])


@pytest.mark.parametrize("value", [0, -1, float("nan")])
def test_a_norm_must_be_positive(value):
    with pytest.raises(fs.SlicingError, match="clip_norm must be above 0"):
        fs.UpdateOp(fs.build(lambda: torch.nn.Linear(1, 1), "sgd"), "loss", clip_norm=value)
