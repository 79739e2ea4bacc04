"""Small models with the same starting weights every time."""

import keras
import numpy as np
import torch

import fe_slicing as fs
from tests.support import noise


def sgd(backend, rate=0.1):
    return (
        (lambda weights: torch.optim.SGD(weights, rate)) if backend == "torch" else (lambda: keras.optimizers.SGD(rate))
    )


def linear(backend, optimizer=None, inputs=3, outputs=2, **options):
    kernel, bias = noise(inputs, outputs, seed=5), noise(outputs, seed=6)
    if backend == "torch":
        model = torch.nn.Linear(inputs, outputs)
        model.load_state_dict({"weight": torch.tensor(kernel.T), "bias": torch.tensor(bias)})
    else:
        model = keras.Sequential([keras.Input((inputs,)), keras.layers.Dense(outputs)])
        model.set_weights([kernel, bias])
    return fs.build(lambda: model, optimizer or sgd(backend), **options)


def weights_of(model):
    weights = model.get_weights() if isinstance(model, keras.Model) else model.state_dict().values()
    return np.concatenate([fs.to_number(weight).ravel() for weight in weights])
