"""The devices of these tests: the real GPUs if there are any, and otherwise two simulated ones."""

import contextlib
import gc
from types import SimpleNamespace

import pytest
import torch

from tests.device import simulated
from tests.device.streams import ledger

IS_REAL = torch.cuda.is_available()
DEVICES = [f"cuda:{index}" for index in range(torch.cuda.device_count())][:2] if IS_REAL else simulated.install()
DEVICE = DEVICES[0]
simulated_only = pytest.mark.skipif(IS_REAL, reason="only the simulation counts this; set CUDA_VISIBLE_DEVICES=''")
needs_two = pytest.mark.skipif(len(DEVICES) < 2, reason="needs two GPUs, or none")


@contextlib.contextmanager
def measuring():
    """Afterwards, `peak` is how far the first device's memory rose. Only a simulation fills in `up` and `stalls`."""
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    found, before = SimpleNamespace(), torch.cuda.memory_allocated()
    yield found
    found.peak, found.up, found.stalls = torch.cuda.max_memory_allocated() - before, ledger.up.total(), ledger.stalls[:]


@contextlib.contextmanager
def room_for(size):
    """Leave each simulated device only this many bytes."""
    gc.collect()
    usual, ledger.limit = ledger.limit, ledger.held[0] + size
    try:
        yield
    finally:
        ledger.limit = usual


def convolution(channels=2, classes=3):
    torch.manual_seed(0)
    return torch.nn.Conv2d(channels, classes, 3, padding=1).double()
