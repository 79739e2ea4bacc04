"""A model that carries state gets its pieces once and in order, or is refused."""

import numpy as np
import pytest
import torch
from scipy.signal import lfilter

import fe_slicing as fs
from tests.store.test_results import smallest_budget
from tests.support import close, noise

X, CHUNKS = np.concatenate([np.zeros((100, 4)), noise(1900, 4, dtype="float64")]), fs.ConcatSlicer(100)


def fading():
    state = [np.zeros((1, 4))]

    def step(x):
        y, state[0] = lfilter([1], [1, -0.5], x, 0, state[0])
        return y

    return step


class Total:
    total = 0.0

    def __call__(self, x):
        y = self.total + x.sum(1).cumsum()
        self.total = float(y[-1])
        return y


class Slotted:
    __slots__ = ("total",)
    __call__ = Total.__call__

    def __init__(self):
        self.total = 0.0


class InPlace(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(4, dtype=torch.float64))
        self.eval()

    def forward(self, x):
        y = self.total + x.cumsum(0)
        self.total.copy_(y[-1])
        return y


def in_one_piece(make):
    return fs.sliced(make(), fs.ConcatSlicer(len(X)))(X)


every_model = pytest.mark.parametrize("make", [fading, Total, Slotted, InPlace])


@every_model
def test_in_order_it_is_right(make, tmp_path):
    close(fs.sliced(make(), CHUNKS).store(tmp_path / "a.npy", X), in_one_piece(make))
    lazy = fs.sliced(make(), CHUNKS).lazy(X)
    close(np.concatenate([lazy[start : start + 70] for start in range(0, len(X), 70)]), in_one_piece(make))


@every_model
def test_a_lazy_result_refuses_to_jump(make):
    lazy = fs.sliced(make(), CHUNKS).lazy(X)
    for start in (1000, 100, 1100):
        with pytest.raises(fs.SlicingError, match="keeps state.*out of order"):
            lazy[start : start + 10]


@every_model
def test_a_resume_is_refused(make, tmp_path):
    def stop(piece):
        if np.array_equal(piece, X[1500:1600]) and not resumes:
            raise KeyboardInterrupt
        return False

    resumes, slicer = False, fs.SlidingSlicer((100, -1), skip=stop, out_axes=0)
    with pytest.raises(KeyboardInterrupt):
        fs.sliced(make(), slicer).store(tmp_path / "a.npy", X)
    resumes = True
    with pytest.raises(fs.SlicingError, match="keeps state.*a resume|come out differently"):
        fs.sliced(make(), slicer).store(tmp_path / "a.npy", X, resume=True)


def test_columns_are_refused():
    slicer, x = fs.SlidingSlicer((8, 4), overlap=0.5), noise(64, 400, dtype="float64")
    memory = smallest_budget(fs.sliced(np.negative, slicer), np.zeros(x.shape), x)
    with pytest.raises(fs.SlicingError, match="keeps state.*several columns"):
        fs.sliced(fading(), slicer).store(np.zeros(x.shape), x, memory=memory)


def test_a_random_model_and_one_that_keeps_a_log_may_jump():
    rng, log = np.random.default_rng(0), []
    close(fs.sliced(lambda x: x + rng.random(x.shape), CHUNKS).lazy(X)[1000:1010], X[1000:1010] + 0.5, 0.5)
    close(fs.sliced(lambda x: log.append(x.sum()) or -x, CHUNKS).lazy(X)[1000:1010], -X[1000:1010])


def test_a_mask_is_no_jump():
    slicer = fs.MaskedSlicer(fs.SlidingSlicer((100, -1)), np.arange(20) % 3 > 0)
    close(fs.sliced(fading(), slicer).lazy(X)[...], fs.sliced(fading(), slicer)(X))
