"""The bookkeeping of the CUDA transfers, with streams that only take notes.

tests/engine/test_cuda.py has the real ones.
"""

from unittest import mock

import numpy as np
import pytest
import torch

import fe_slicing as fs
from fe_slicing.backend._torch import _cuda
from fe_slicing.backend._torch._arrays import TorchBackend
from tests.support import Lazy, close, noise


class Stream:
    def __init__(self, name, log):
        self.name, self.log = name, log

    def __enter__(self):
        self.log.append(f"copy on {self.name}")

    def __exit__(self, *error):
        return None

    def wait_stream(self, other):
        self.log.append(f"{self.name} waits for {other.name}")

    def record_event(self):
        # No download lands until it must.
        return mock.Mock(query=lambda: False, synchronize=lambda: self.log.append(f"host waits for {self.name}"))


@pytest.fixture(autouse=True)
def log(monkeypatch):
    """Lets the host stand in for a device, and notes what is asked of its streams."""
    log = []
    stand_in = mock.MagicMock(cat=torch.cat, contiguous_format=torch.contiguous_format)
    stand_in.empty = lambda shape, dtype, device, pin_memory: torch.empty(shape, dtype=dtype, device=device)
    stand_in.cuda.current_stream = lambda device: Stream("main", log)
    stand_in.cuda.stream = lambda stream: stream
    monkeypatch.setattr(_cuda, "torch", stand_in)
    monkeypatch.setattr(_cuda, "_side_stream", lambda device, direction: Stream(direction, log))
    monkeypatch.setattr(_cuda, "_MOST_BYTES_IN_FLIGHT", 500)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda x, stream: log.append(f"kept for {stream.name}"))
    monkeypatch.setattr(TorchBackend, "_uploader", lambda *args: _cuda.SlabUploader(*args))
    monkeypatch.setattr(TorchBackend, "_downloader", lambda self, target, device: _cuda.Downloader(target))
    return log


def test_only_a_download_waits_for_the_model(log):
    x = torch.from_numpy(noise(6, 2))
    close(fs.sliced(lambda piece: log.append("model") or -piece, fs.ConcatSlicer(2), device="cpu")(x), -x)
    up = ["copy on up", "main waits for up", "kept for main"]
    down = ["down waits for main", "copy on down", "kept for down"]
    assert log == [*up, "model", *down] * 3 + ["host waits for down"] * 3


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
    tiled = fs.sliced(torch.nn.Tanh(), slicer, slices_per_call=slices_per_call, device="cpu", join="concat")
    close(tiled(lazy), torch.tensor(x).tanh())
    assert sum(lazy.reads) == x.size


@pytest.mark.parametrize("slicer", [fs.SlidingSlicer((-1, 6, 5), overlap=0.5), fs.HaloSlicer((-1, 4, 4), 2)])
def test_store_sends_its_blocks_up_on_the_side_stream(slicer, log):
    x = noise(2, 90, 40)
    tiled = fs.sliced(torch.nn.Tanh(), slicer, device="cpu")
    close(tiled.store(np.zeros_like(x), Lazy(x), memory="20kB"), np.tanh(x))
    assert log.count("copy on up") == log.count("main waits for up") > 1


@pytest.mark.parametrize(("cells", "options"), [(5, {"non_blocking": True}), (1 << 19, {})])
def test_a_small_constant_goes_up_from_a_copy_without_waiting(monkeypatch, cells, options):
    moves = []
    monkeypatch.setattr(torch.Tensor, "to", lambda x, device, **given: moves.append((device, given)) or x)
    x = torch.from_numpy(noise(cells))
    moved = _cuda.sent(x, "cuda:1")
    assert moves == [("cuda:1", options)]
    assert torch.equal(moved, x)
    assert (moved.data_ptr() != x.data_ptr()) == bool(options)
