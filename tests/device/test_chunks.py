"""`stream`, `carry` and SourceUnslicer on a device."""

import numpy as np
import pytest
import torch
from torch import nn

import fe_slicing as fs
from tests.device.support import DEVICE

X = torch.tensor(np.random.default_rng(0).normal(size=(1, 2, 203)))
WAYS = {
    "layerwise": fs.layerwise,
    "halos": lambda model: fs.sliced(model, fs.HaloSlicer((-1, -1, 16), (0, 0, (8, 0)))),
    "several devices": lambda model: fs.sliced(model, fs.HaloSlicer((-1, -1, 16), 8), device=[DEVICE, DEVICE]),
}


def streamed(function, home):
    parts = list(function.stream(chunk.to(home) for chunk in X.split(27, -1)))
    assert {part.device for part in parts} == {torch.device(home)}
    return torch.cat([part.cpu() for part in parts], -1)


@pytest.mark.parametrize("home", ["cpu", DEVICE])
@pytest.mark.parametrize("way", WAYS)
def test_parts_come_back_where_the_chunks_are(way, home):
    model = nn.Sequential(nn.ZeroPad1d((8, 0)), nn.Conv1d(2, 3, 3, dilation=4)).double().eval()
    expected = model(X).detach()
    np.testing.assert_allclose(streamed(WAYS[way](model.to(DEVICE)), home), expected, atol=1e-9)


def test_the_first_state_goes_to_the_device():
    def running_sum(x, total):
        sums = x.cumsum(-1) + total
        return sums, sums[..., -1:]

    function = fs.sliced(running_sum, fs.ConcatSlicer(16, axis=-1), device=DEVICE, carry=torch.ones(1, 2, 1))
    np.testing.assert_allclose(streamed(function, "cpu"), X.cumsum(-1) + 1, atol=1e-9)


def test_sources_are_reordered_on_the_device():
    turns = iter(range(99))
    slicers = [fs.SlidingSlicer((-1, -1, 32), overlap=0.5), fs.SourceUnslicer(axis=1)]
    function = fs.sliced(lambda x: x.roll(next(turns), 1), slicers, device=DEVICE)
    np.testing.assert_allclose(streamed(function, "cpu"), X, atol=1e-9)
