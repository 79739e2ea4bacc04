"""The light jobs with input and model in each framework."""

from functools import partial

import jax
import numpy as np
import tensorflow as tf
import torch

import fe_slicing as fs
from benchmarks.cases import CASES
from benchmarks.measure import header, row, seconds

FRAMEWORKS = ("torch", "np", "tf", "jax")


def light(framework, gains):
    def model(x):
        return x[:, :1] * gains

    gains = fs.to_tensor(gains, framework)
    if framework == "jax":
        compiled = jax.jit(model)
        return lambda x: compiled(x).block_until_ready()
    return tf.function(model, jit_compile=True) if framework == "tf" else model


def compare(case):
    data, ours, floors = case.data(), {}, {}
    for framework in FRAMEWORKS:
        x, model = fs.to_tensor(data, framework), light(framework, case.gains())
        ours[framework] = partial(case.sliced(model), x)
        floors[f"{framework} floor"] = case.floor(model, lambda piece, to=framework: fs.to_tensor(piece, to), x)
        np.testing.assert_allclose(fs.to_number(ours[framework]()), data[:, :1] * case.gains(), rtol=1e-4, atol=1e-5)
    time = seconds(ours | floors, rounds=21)
    for name in FRAMEWORKS:
        row(case, name, time[f"{name} floor"], time[name], time.ratio(name, "torch"))


if __name__ == "__main__":
    tf.config.set_visible_devices([], "GPU")
    header("job", "framework", "floor, s", "ours, s", "of torch's time")
    with torch.no_grad():
        for case in CASES[:3]:
            compare(case)
