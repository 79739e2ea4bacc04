"""Run by torchrun. Only rank 0 has several pieces, so only that rank can see why the batch must be refused."""

import datetime
import os
from pathlib import Path

import torch
from torch import distributed, nn

import fe_slicing as fs


def outcome(module, loss, **update):
    model = fs.build(lambda: nn.parallel.DistributedDataParallel(module), "sgd")
    ops = [fs.ModelOp(model, "x", "p"), fs.LambdaOp(loss, ("p", "y"), "e"), fs.UpdateOp(model, "e", **update)]
    network = fs.Network(ops, slicers=[fs.ConcatSlicer(2, slice=("x", "y"), unslice=None), fs.MeanUnslicer("e")])
    rows = 2 if distributed.get_rank() else 4
    try:
        network.transform({"x": torch.randn(rows, 2), "y": torch.tensor([0, 0, 0, 1])[:rows]}, "train")
    except fs.SlicingError as error:
        return str(error)
    return "trained"


if __name__ == "__main__":
    distributed.init_process_group("gloo", timeout=datetime.timedelta(seconds=120))
    weighted = nn.CrossEntropyLoss(torch.tensor([1.0, 9.0]))
    lines = [
        outcome(nn.BatchNorm1d(2), nn.CrossEntropyLoss()),
        outcome(nn.Linear(2, 2), weighted),
        outcome(nn.Linear(2, 2), weighted, merge_grad=2),
        outcome(nn.Linear(2, 2), nn.CrossEntropyLoss()),
    ]
    Path(f"{distributed.get_rank()}.txt").write_text("\n".join(lines))
    distributed.destroy_process_group()
    os._exit(0)  # gloo's threads outlive the group, and may abort an interpreter that is shutting down.
