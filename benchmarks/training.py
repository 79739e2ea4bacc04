"""Micro-batches in torch: activation memory, and time beside a hand-written accumulation loop."""

import torch
from torch import nn

import fe_slicing as fs
from benchmarks.measure import extra_megabytes, header, row, seconds

BATCH, PIECE = 64, 8


def make_model():
    hidden = [layer for _ in range(6) for layer in (nn.Conv2d(32, 32, 3, padding=1), nn.Tanh())]
    return nn.Sequential(nn.Conv2d(3, 32, 1), *hidden, nn.Conv2d(32, 1, 1))


if __name__ == "__main__":
    x, y = torch.randn(BATCH, 3, 64, 64), torch.randn(BATCH, 1, 64, 64)
    model = fs.build(make_model, "sgd")
    network = fs.Network(
        [
            fs.ModelOp(model, "x", "p"),
            fs.MeanSquaredError(("p", "y"), "loss"),
            fs.UpdateOp(model, "loss", merge_grad="batch"),
        ],
        slicers=[fs.ConcatSlicer(PIECE, slice=("x", "y"), unslice=None), fs.MeanUnslicer("loss")],
    )

    def step(forward, size):
        for inputs, truth in zip(x.split(size), y.split(size), strict=True):
            (nn.functional.mse_loss(forward(inputs), truth) * len(inputs) / BATCH).backward()
        model.optimizer.step()
        model.optimizer.zero_grad()

    contenders = {
        "unsliced": lambda: step(model, BATCH),
        "hand-written accumulation": lambda: step(model, PIECE),
        'merge_grad="batch"': lambda: network.transform({"x": x, "y": y}, "train"),
        "recompute=True": lambda: step(fs.sliced(model, fs.ConcatSlicer(PIECE), recompute=True), BATCH),
    }
    time = seconds(contenders)
    memory = {name: extra_megabytes(fn) for name, fn in contenders.items()}
    header(f"a step on {BATCH} images, in pieces of {PIECE}", "s", "extra MB", "of unsliced")
    for name in contenders:
        row(name, time[name], round(memory[name]), memory[name] / memory["unsliced"])
