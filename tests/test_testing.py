import threading

import numpy as np
import pytest

import fe_slicing as fs
from tests.slicer.test_plugins import Alternate, Shifted
from tests.support import Halves, noise

X = noise(5, 7)
WINDOW = {"window_size": (3, 4), "overlap": 0.5}


@pytest.mark.parametrize(
    "slicer",
    [
        fs.AxisSlicer(1),
        fs.ConcatSlicer(2, slice="x", unslice="y"),
        *(fs.SlidingSlicer(**WINDOW, unslice_mode=rule) for rule in ("avg", "gaussian", "max", "vote", "crop")),
        fs.HaloSlicer((2, 2), 1, pad_mode="mirror"),
        fs.FlipSlicer((0, 1)),
        fs.NestedSlicer(fs.ConcatSlicer(2), fs.FlipSlicer(1)),
        *(cls() for cls in (fs.MeanUnslicer, fs.SumUnslicer, fs.MaxUnslicer, fs.MinUnslicer)),
        fs.ConcatUnslicer("y"),
        fs.StackUnslicer("y", axis=1),
        Halves(),
    ],
    ids=lambda slicer: type(slicer).__name__,
)
def test_every_built_in_passes(slicer):
    assert fs.check_slicer(slicer, X) is None


class Swapped(Halves):
    def _unslice_batch(self, slices, key):
        return fs.concat(slices[::-1])


class ChangesTheBatch(Halves):
    def _slice_batch(self, batch):
        batch *= 2
        return super()._slice_batch(batch / 2)


class ChangesThePieces(Halves):
    def _unslice_batch(self, slices, key):
        merged = fs.concat(slices)
        slices[0] *= 0
        return merged


class RemembersALength(Halves):
    half = None

    def _slice_batch(self, batch):
        self.half = self.half or len(batch) // 2
        return [batch[: self.half], batch[self.half :]]


class Disagrees(Alternate):
    _plan, _merger = Alternate._plan, Alternate._merger
    _slice_batch, _unslice_batch = Halves._slice_batch, Halves._unslice_batch


class HoldsALock(Halves):
    def __init__(self):
        super().__init__()
        self.lock = threading.Lock()


class HoldsALambda(Halves):
    def __init__(self):
        super().__init__()
        self.join = lambda slices: slices


class NumpyOnly(Halves):
    def _unslice_batch(self, slices, key):
        return np.concatenate(fs.to_number(slices))


class CutsByFramework(Halves):
    def _slice_batch(self, batch):
        at = 1 if isinstance(batch, np.ndarray) else 2
        return [batch[:at], batch[at:]]


@pytest.mark.parametrize(
    ("cls", "rule"),
    [
        (Swapped, "round trip"),
        (ChangesTheBatch, "unchanged inputs"),
        (ChangesThePieces, "unchanged inputs"),
        (RemembersALength, "reuse"),
        (Disagrees, "hooks agree"),
        (HoldsALock, "pickling"),
        (HoldsALambda, "pickling"),
        (NumpyOnly, "backends agree"),
        (CutsByFramework, "backends agree"),
    ],
)
def test_each_rule_catches_a_broken_slicer(cls, rule):
    with pytest.raises(AssertionError, match=f'{cls.__name__} breaks the rule "{rule}"'):
        fs.check_slicer(cls(), X)


def test_a_plugin_can_limit_the_backends_or_opt_out_of_the_round_trip():
    assert fs.check_slicer(NumpyOnly(), X, backends=["np"]) is None
    assert fs.check_slicer(Alternate(), X, backends="np") is None
    assert fs.check_slicer(Shifted((3, 4)), X, round_trip=False) is None
    with pytest.raises(fs.SlicingError, match="Unknown framework"):
        fs.check_slicer(Halves(), X, backends="numpy")
