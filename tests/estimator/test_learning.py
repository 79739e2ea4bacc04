import keras
import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits

import fe_slicing as fs
from tests.support import every_trainer


class TorchUNet(torch.nn.Module):
    def __init__(self):
        super().__init__()
        nn = torch.nn
        self.first = nn.Sequential(nn.Conv2d(1, 6, 3, padding=1), nn.ReLU())
        self.below = nn.Sequential(
            nn.MaxPool2d(2), nn.Conv2d(6, 6, 3, padding=1), nn.ReLU(), nn.Upsample(scale_factor=2)
        )
        self.last = nn.Sequential(nn.Conv2d(12, 1, 1), nn.Sigmoid())

    def forward(self, x):
        x = self.first(x)
        return self.last(torch.cat([x, self.below(x)], 1))


def keras_unet():
    layers, image = keras.layers, keras.Input((None, None, 1))
    x = layers.Conv2D(6, 3, padding="same", activation="relu")(image)
    below = layers.UpSampling2D()(layers.Conv2D(6, 3, padding="same", activation="relu")(layers.MaxPool2D()(x)))
    return keras.Model(image, layers.Conv2D(1, 1, activation="sigmoid")(layers.Concatenate()([x, below])))


def adam(backend):
    return (
        (lambda weights: torch.optim.Adam(weights, 0.01))
        if backend == "torch"
        else (lambda: keras.optimizers.Adam(0.01))
    )


def balls(count, channel_axis, seed):
    rng, grid = np.random.default_rng(seed), np.indices((6, 16, 16))
    masks = np.stack(
        [((grid - rng.uniform(2, (4, 13, 13))[:, None, None, None]) ** 2).sum(0) < 16 for _ in range(count)]
    )
    masks = np.expand_dims(masks, channel_axis).astype("float32")
    return fs.NumpyDataset({"x": masks + rng.normal(0, 0.7, masks.shape), "y": masks})


@every_trainer
@pytest.mark.parametrize("kind", ["axis", "sliding"])
def test_a_2d_unet_learns_on_volumes(backend, kind):
    keras.utils.set_random_seed(0)
    torch.manual_seed(0)
    is_torch, keys = backend == "torch", {"slice": ("x", "y"), "unslice": "p"}
    model = fs.build(TorchUNet if is_torch else keras_unet, adam(backend))
    window = (-1, -1, 1, 12, 12) if is_torch else (-1, 1, 12, 12, -1)
    slicer = (
        fs.AxisSlicer(1 + is_torch, **keys) if kind == "axis" else fs.SlidingSlicer(window, squeeze_window=True, **keys)
    )
    ops = [fs.ModelOp(model, "x", "p"), fs.CrossEntropy(("p", "y"), "ce"), fs.UpdateOp(model, "ce", merge_grad="batch")]
    pipeline = fs.Pipeline(*(balls(8, 1 if is_torch else -1, seed) for seed in (0, 1)), batch_size=1)
    estimator = fs.Estimator(
        pipeline, fs.Network(ops, slicers=[slicer, fs.MeanUnslicer("ce")]), 8, traces=fs.Dice("y", "p")
    )
    scores = list(estimator.fit("run").history["eval"]["Dice"].values())
    assert scores[-1] > max(0.7, scores[0] + 0.2)
    assert estimator.system.global_step == 64


@every_trainer
def test_digits_in_micro_batches(backend):
    keras.utils.set_random_seed(0)
    torch.manual_seed(0)
    x, y = load_digits(return_X_y=True)
    train, test = (
        fs.NumpyDataset({"x": x[rows] / 16, "y": y[rows]}) for rows in np.split(np.random.permutation(len(y)), [1400])
    )
    make = {
        "torch": lambda: torch.nn.Sequential(torch.nn.Linear(64, 32), torch.nn.ReLU(), torch.nn.Linear(32, 10)),
        "tf": lambda: keras.Sequential([keras.layers.Dense(32, "relu"), keras.layers.Dense(10)]),
    }
    model = fs.build(make[backend], adam(backend))
    network = fs.Network(
        [
            fs.ModelOp(model, "x", "p"),
            fs.CrossEntropy(("p", "y"), "ce", from_logits=True),
            fs.UpdateOp(model, "ce", merge_grad="batch"),
        ],
        slicers=[fs.ConcatSlicer(24, slice=("x", "y"), unslice="p"), fs.MeanUnslicer("ce")],
    )
    estimator = fs.Estimator(
        fs.Pipeline(train, test_data=test, batch_size=64), network, 6, traces=fs.Accuracy("y", "p")
    )
    assert estimator.fit() is None
    assert estimator.test("digits").history["test"]["accuracy"][132] > 0.9
