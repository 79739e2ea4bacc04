"""Configs of version 1 keep their meaning, though defaults have changed.

`config_v1_defaults.json` has configs that version 0.1.0 wrote, each with the result that 0.1.0 gave for its case here.
"""

import json
from pathlib import Path

import numpy as np
import pytest

import fe_slicing as fs

DATA = Path(__file__).parents[1] / "data"
X = np.array([0, 0, 0, 0, 5, 1, 7, 2, 9, 4])


class Tiles(fs.SlidingSlicer):
    def __init__(self, size, **options):
        super().__init__((size,), **options)


class Peaks(fs.PointUnslicer):
    def __init__(self, **options):
        super().__init__(**options)


class Stop(fs.EarlyStopping):
    def __init__(self, **options):
        super().__init__("level", **options)


def ranks(piece):
    return np.arange(len(piece)) + piece


def through(slicer):
    return fs.sliced(ranks, slicer)(X)


def summed(slicer):
    return fs.sliced(np.sum, [slicer, fs.SumUnslicer()])(X)


def masked(slicer):
    return fs.sliced(ranks, fs.MaskedSlicer(slicer, np.arange(10) < 4))(X)


def found(unslicer):
    find = fs.sliced(lambda piece: np.argwhere(piece)[:, ::-1], [fs.HaloSlicer((4, 4), 1), unslicer])
    return find(np.arange(48).reshape(4, 12) == 21)


def last_epoch(trace):
    data = fs.NumpyDataset({"level": np.ones(2)})
    steps = iter(range(99))
    rising = fs.LambdaOp(lambda level: level + next(steps), "level", "level")
    estimator = fs.Estimator(
        fs.Pipeline(data, data, batch_size=2), fs.Network([rising]), 6, traces=trace, log_steps=None
    )
    estimator.fit()
    return estimator.system.epoch_idx


RUNS = {run.__name__: run for run in (through, summed, masked, found, last_epoch)}


def cases(name):
    return json.loads((DATA / name).read_text().replace("<this module>", __name__))


@pytest.mark.parametrize("case", [*cases("config_v1_defaults.json"), *cases("config_v2.json")], ids=lambda c: c["name"])
def test_a_stored_config_gives_the_result_that_it_gave(case):
    rebuilt = fs.from_config(case["config"])
    for one in (rebuilt, fs.from_config(rebuilt.get_config())):
        result = np.asarray(RUNS[case["run"]](one))
        assert result.dtype == case["dtype"]
        np.testing.assert_allclose(result, case["result"], rtol=1e-6)


@pytest.mark.parametrize("takes_keywords", [False, True])
def test_an_old_update_op_steps_on_each_piece(takes_keywords):
    import torch

    class Update(fs.UpdateOp):
        def __init__(self, model, loss_name, **options):
            super().__init__(model, loss_name, **options)

    model = fs.build(lambda: torch.nn.Linear(1, 1), "sgd")
    name = f"{__name__}.{Update.__qualname__}" if takes_keywords else "fe_slicing.UpdateOp"
    arguments = {"model": model, "loss_name": "loss", **({} if takes_keywords else {"merge_grad": 1})}
    assert fs.from_config({"version": 1, "class": name, "arguments": arguments}).merge_grad == 1
    assert Update(model, "loss").merge_grad is None
