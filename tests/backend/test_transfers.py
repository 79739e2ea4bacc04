"""The bookkeeping of the CUDA transfers, with streams that do nothing. tests/engine/test_cuda.py has the real ones."""

from unittest import mock

import pytest
import torch

import fe_slicing as fs
from fe_slicing.backend import _cuda
from fe_slicing.backend._torch import TorchBackend
from tests.support import Lazy, close, noise


@pytest.fixture(autouse=True)
def _host_as_device(monkeypatch):
    stand_in = mock.MagicMock(cat=torch.cat, contiguous_format=torch.contiguous_format)
    stand_in.empty = lambda shape, dtype, pin_memory: torch.empty(shape, dtype=dtype)
    side = mock.MagicMock()
    side.record_event().query.return_value = False  # No download lands until it must.
    monkeypatch.setattr(_cuda, "torch", stand_in)
    monkeypatch.setattr(_cuda, "_side_stream", lambda device: side)
    monkeypatch.setattr(_cuda, "_MOST_BYTES_IN_FLIGHT", 500)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda *args: None)
    monkeypatch.setattr(TorchBackend, "_uploader", lambda *args: _cuda.SlabUploader(*args))
    monkeypatch.setattr(TorchBackend, "_downloader", lambda self, target, device: _cuda.Downloader(target))


@pytest.mark.parametrize("slices_per_call", [1, 4])
@pytest.mark.parametrize(
    "slicer",
    [
        fs.SlidingSlicer((-1, 6, 5), overlap=0.5, finish=torch.positive),
        fs.SlidingSlicer((2, 6, 5), (0, 4, 4), "constant", finish=torch.positive),
        fs.HaloSlicer((-1, 4, 4), 2),
        fs.AxisSlicer(1),
        fs.NestedSlicer(fs.AxisSlicer(0), fs.ConcatSlicer(4)),
    ],
)
def test_each_row_goes_up_once_and_every_result_comes_down(slicer, slices_per_call):
    x = noise(2, 23, 11)
    lazy = Lazy(x)
    close(
        fs.sliced(torch.nn.Tanh(), slicer, slices_per_call=slices_per_call, device="cpu")(lazy), torch.tensor(x).tanh()
    )
    assert sum(lazy.reads) == x.size
