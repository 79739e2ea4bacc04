"""Data-parallel training on single-threaded processes: one rank, two ranks, and a hand-written loop on two.

The contenders take turns in the same two processes. While one rank trains alone, the other waits, idle.
"""

import contextlib
import os
import subprocess
import sys

import numpy as np
import torch
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

import fe_slicing as fs
from benchmarks.measure import header, row, seconds
from benchmarks.training import BATCH, PIECE, make_model

STEPS = 4


def estimator(data, make):
    model = fs.build(make, "sgd")
    ops = [
        fs.ModelOp(model, "x", "p"),
        fs.MeanSquaredError(("p", "y"), "loss"),
        fs.UpdateOp(model, "loss", merge_grad="batch"),
    ]
    slicers = [fs.ConcatSlicer(PIECE, slice=("x", "y"), unslice=None), fs.MeanUnslicer("loss")]
    return fs.Estimator(fs.Pipeline(data, batch_size=BATCH), fs.Network(ops, slicers=slicers), 1, log_steps=None)


def by_hand(data):
    model, rows = DistributedDataParallel(make_model()), BATCH // distributed.get_world_size()
    optimizer, loader = (
        torch.optim.SGD(model.parameters(), 0.01),
        DataLoader(data, rows, sampler=DistributedSampler(data)),
    )

    def epoch():
        for batch in loader:
            for start in range(0, rows, PIECE):
                with model.no_sync() if start + PIECE < rows else contextlib.nullcontext():
                    x, y = (batch[key][start : start + PIECE] for key in "xy")
                    (nn.functional.mse_loss(model(x), y) * PIECE / rows).backward()
            optimizer.step()
            optimizer.zero_grad()

    return epoch


def main():
    torch.set_num_threads(1)
    rng = np.random.default_rng(0)
    data = fs.NumpyDataset({key: rng.random((STEPS * BATCH, n, 64, 64), "float32") for key, n in (("x", 3), ("y", 1))})
    distributed.init_process_group("gloo")
    is_first, groups = distributed.get_rank() == 0, [distributed.new_group([rank]) for rank in (0, 1)]
    alone = estimator(data, lambda: DistributedDataParallel(make_model(), process_group=groups[distributed.get_rank()]))
    epochs = {
        "one rank": alone.fit if is_first else lambda: None,
        "two ranks": estimator(data, lambda: DistributedDataParallel(make_model())).fit,
        "two ranks, hand-written": by_hand(data),
    }
    time = seconds({name: lambda fn=fn: (fn(), distributed.barrier()) for name, fn in epochs.items()}, rounds=9)
    if is_first:
        header(f"{STEPS} steps on {BATCH} images, in pieces of {PIECE}", "s", "its time over that of two ranks")
        for name in epochs:
            row(name, time[name], time.ratio(name, "two ranks"))
    distributed.destroy_process_group()


if __name__ == "__main__":
    if "RANK" in os.environ:
        main()
    else:
        launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
        variables = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
        subprocess.run([*launcher, "-m", "benchmarks.ranks"], env=variables, check=True)
