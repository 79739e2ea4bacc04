import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fe_slicing as fs
from tests.support import Halves, Recorder, identity, naive_spans, noise, same


def plan_of(slicer, *shape):
    return fs.sliced(identity, slicer).plan(np.broadcast_to(np.uint8(0), shape))


@given(
    st.integers(1, 60),
    st.integers(1, 20),
    st.integers(1, 25),
    st.sampled_from(["cover", "nopad", "drop", "partial", "constant"]),
)
def test_placement_matches_the_naive_loop(length, window, stride, pad_mode):
    slicer = fs.SlidingSlicer((window,), stride, pad_mode)
    if window > length and pad_mode in ("drop", "nopad"):
        with pytest.raises(fs.SlicingError, match="does not fit.*cover"):
            plan_of(slicer, length)
        return
    expected = [(slice(start, min(stop, length)),) for start, stop in naive_spans(length, window, stride, pad_mode)]
    assert plan_of(slicer, length).windows == expected


def test_known_placements():
    assert len(plan_of(fs.SlidingSlicer((4, 4, 1), overlap=0.25), 4, 4, 3)) == 3
    assert len(plan_of(fs.SlidingSlicer((256, 256), 128), 844, 1280)) == 54
    assert [w[0].start for w in plan_of(fs.SlidingSlicer((4,), 3), 10).windows] == [0, 3, 6]
    assert [w[0].start for w in plan_of(fs.SlidingSlicer((4,), 3), 11).windows] == [0, 3, 6, 7]
    assert plan_of(fs.SlidingSlicer((2,), 6, "drop"), 6).windows == [(slice(0, 2),)]


def test_overlap_is_not_bent_by_binary_fractions():
    assert plan_of(fs.SlidingSlicer((20,), overlap=0.9), 30).windows[1] == (slice(2, 22),)


def test_a_plan_is_stored_per_axis():
    plan = plan_of(fs.SlidingSlicer((2,), 1), 90_000_001)
    assert len(plan) == 90_000_000
    assert plan.windows[-1] == (slice(89_999_999, 90_000_001),)
    assert len(pickle.dumps(plan)) < 2000


@pytest.mark.parametrize("slicer", [fs.SlidingSlicer((2, 2), 1), fs.NestedSlicer(fs.AxisSlicer(0), fs.AxisSlicer(0))])
def test_too_many_pieces_are_refused(slicer):
    with pytest.raises(fs.SlicingError, match="Slicer.*100,000,000"):
        plan_of(slicer, 100_000, 100_000)


@pytest.mark.parametrize(
    "slicer",
    [
        fs.AxisSlicer(1),
        fs.HaloSlicer((3, -1, 4), 1),
        fs.NestedSlicer(fs.AxisSlicer(0), fs.SlidingSlicer((3, 4), 2)),
        fs.NestedSlicer(fs.FlipSlicer(2), fs.NestedSlicer(fs.ConcatSlicer(4), fs.ConcatSlicer(4, axis=2))),
    ],
)
def test_windows_say_where_each_piece_came_from(slicer):
    x, model = noise(7, 5, 9), Recorder()
    windows = fs.sliced(model, slicer).plan(x).windows
    assert model.calls == []
    fs.sliced(model, slicer)(x)
    for window, piece in zip(windows, model.calls, strict=True):
        same(np.sort(x[window], axis=None), np.sort(piece, axis=None))


def test_repr():
    assert (
        repr(plan_of(fs.SlidingSlicer((-1, 4, 4)), 3, 8, 12))
        == "<Plan: 6 pieces (2 x 3) of shape (3, 4, 4) from (3, 8, 12)>"
    )
    assert repr(plan_of(Halves(), 4)) == "<Plan: 2 pieces by Halves>"
