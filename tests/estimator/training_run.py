"""A run with every source of state, for tests to kill: training_run.py BACKEND FOLDER EPOCHS SEED [KILL AT]."""

import os
import signal
import sys
import zipfile
from pathlib import Path

import numpy as np

import fe_slicing as fs


class Drifting(fs.ConcatSlicer):
    """Its pieces depend on how many batches it has cut."""

    def __init__(self):
        super().__init__(3, slice=("x", "y"), unslice=None)
        self.cuts = 0

    def _slice_batch(self, batch):
        self.cuts += 1
        return super()._slice_batch(batch + self.cuts / 100)


def make_model(backend, seed):
    if backend == "torch":
        import torch

        torch.manual_seed(seed)
        return torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Dropout(), torch.nn.Linear(4, 1))
    import keras

    keras.utils.set_random_seed(seed)
    return keras.Sequential([keras.layers.Dense(4), keras.layers.Dropout(0.5), keras.layers.Dense(1)])


def make_estimator(backend, folder, epochs, seed, traces=()):
    rng = np.random.default_rng(0)
    data = fs.NumpyDataset({"x": rng.normal(size=(12, 3)), "y": rng.normal(size=(12, 1))})
    model = fs.build(lambda: make_model(backend, seed), fs.EpochScheduler({1: "adam", 4: "rmsprop"}))
    np.random.seed(seed)
    jitter = fs.LambdaOp(lambda x: x + np.random.normal(0, 0.1, 3), "x", "x", mode="train")
    ops = [
        fs.ModelOp(model, "x", "p"),
        fs.MeanSquaredError(("p", "y"), "mse"),
        fs.UpdateOp(model, "mse", merge_grad="batch"),
    ]
    traces = [
        fs.RestoreWizard(Path(folder, "state")),
        fs.CSVLogger(Path(folder, "log.csv")),
        fs.BestModelSaver(model, folder),
        *traces,
    ]
    network = fs.Network(ops, slicers=[Drifting(), fs.MeanUnslicer("mse")])
    return fs.Estimator(
        fs.Pipeline(data, data, batch_size=5, ops=jitter), network, epochs, traces=traces, log_steps=None
    )


def kill_on_call(owner, name, count):
    original, calls = getattr(owner, name), iter(range(count - 1, -1, -1))

    def counted(*args, **kwargs):
        if not next(calls):
            os.kill(os.getpid(), signal.SIGKILL)
        return original(*args, **kwargs)

    setattr(owner, name, counted)


if __name__ == "__main__":
    backend, folder, epochs, seed, *kill = sys.argv[1:]
    estimator = make_estimator(backend, folder, int(epochs), int(seed))
    targets = {"piece": (Drifting, "_slice_batch"), "write": (zipfile.ZipFile, "writestr"), "rename": (os, "replace")}
    kill_on_call(*targets[kill[0]], int(kill[1]))
    estimator.fit()
