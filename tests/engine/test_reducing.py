"""Overlap and padding that nobody asked for never enter a reduction."""

import json

import numpy as np
import pytest

import fe_slicing as fs
from tests.support import close, every_backend, identity, noise, run, same

X = noise(10, 7) + 5
REDUCTIONS = [(np.sum, fs.SumUnslicer), (np.mean, fs.MeanUnslicer), (np.min, fs.MinUnslicer), (np.max, fs.MaxUnslicer)]


def blur(x):
    return np.convolve(x, np.ones(3), mode="same")


@every_backend
@pytest.mark.parametrize(
    "slicer",
    [
        fs.SlidingSlicer((4, -1)),
        fs.SlidingSlicer((4, 4), overlap=(0.5, 0)),
        fs.SlidingSlicer((..., 4), strides=4),
        fs.NestedSlicer(fs.ConcatSlicer(6), fs.SlidingSlicer((4, -1))),
        fs.NestedSlicer(fs.SlidingSlicer((4, -1)), fs.AxisSlicer(1)),
        fs.MaskedSlicer(fs.SlidingSlicer((4, 7)), np.ones((1, 1))),
        fs.from_config(json.loads(json.dumps(fs.SlidingSlicer((4, -1)).get_config()))),
    ],
)
def test_a_sum_over_windows_that_were_moved_back_is_refused(backend, slicer):
    with pytest.raises(fs.SlicingError, match="SumUnslicer, key 0: .* count those twice.*pad_mode='partial'"):
        run(np.sum, [slicer, fs.SumUnslicer()], X, backend)


@pytest.mark.parametrize(("fn", "unslicer"), REDUCTIONS)
@pytest.mark.parametrize(
    "slicer",
    [
        fs.SlidingSlicer((5, 8)),
        fs.SlidingSlicer((5, 8), overlap=0.5),
        fs.NestedSlicer(fs.ConcatSlicer(8), fs.SlidingSlicer((4, -1))),  # Only the last chunk is short.
    ],
)
def test_every_reduction_is_refused_beside_default_padding(fn, unslicer, slicer):
    with pytest.raises(fs.SlicingError, match="made-up cells.*pad_mode='partial'"):
        fs.sliced(fn, [slicer, unslicer()])(X)


@every_backend
@pytest.mark.parametrize(("fn", "unslicer"), REDUCTIONS)
@pytest.mark.parametrize("slicer", [fs.SlidingSlicer((4, 8), pad_mode="partial"), fs.SlidingSlicer((5, 7))])
def test_the_remedy_is_exact_as_are_windows_that_fit(backend, fn, unslicer, slicer):
    close(run(fn, [slicer, unslicer()], X, backend), fn(X))


def test_overlap_and_padding_that_were_named_count():
    def total(slicer, length=6):
        return fs.sliced(np.sum, [slicer, fs.SumUnslicer()])(np.ones(length))

    assert total(fs.SlidingSlicer((4,), pad_mode="cover")) == total(fs.SlidingSlicer((4,), overlap=0.5)) == 8
    assert total(fs.SlidingSlicer((4,), strides=3)) == 8
    assert total(fs.SlidingSlicer((8,), pad_val=2)) == 10
    assert total(fs.SlidingSlicer((8,), pad_mode="edge")) == 8
    assert total(fs.HaloSlicer((3,), 1, pad_mode="edge")) == 10


def test_means_and_extremes_take_windows_that_overlap():
    windows, x = fs.SlidingSlicer((4,)), np.arange(6.0)
    assert fs.sliced(np.max, [windows, fs.MaxUnslicer()])(x) == 5
    weighted = fs.sliced(lambda p: {"m": p.mean(), "n": p[0] + 1}, [windows, fs.MeanUnslicer("m", weight="n")])(x)
    assert (weighted["m"], weighted["n"]) == ((1.5 + 3 * 3.5) / 4, 4)


def test_halo_tiles_that_move_inward_or_are_padded_to_a_multiple():
    x = np.ones(10)
    for tiles in (fs.HaloSlicer((4,), 0), fs.HaloSlicer((2,), 1), fs.HaloSlicer.for_model(blur, noise(40), (5,))):
        with pytest.raises(fs.SlicingError, match="HaloSlicer moves tiles inward.*pad_mode='partial'"):
            fs.sliced(np.sum, [tiles, fs.SumUnslicer()])(x)
    with pytest.raises(fs.SlicingError, match="to a multiple with 2 made-up cells"):
        fs.sliced(np.min, [fs.HaloSlicer((4,), 0, multiple=4), fs.MinUnslicer()])(x)
    assert fs.sliced(lambda p: p[1:-1].sum(), [fs.HaloSlicer((4,), 1, valid=True), fs.SumUnslicer()])(x) == 8


def test_a_map_of_sums_is_refused_likewise():
    with pytest.raises(fs.SlicingError, match="count those twice"):
        fs.sliced(identity, fs.SlidingSlicer((4,), unslice_mode="sum"))(np.ones(6))
    same(fs.sliced(identity, fs.SlidingSlicer((8,), unslice_mode="sum"))(np.ones(6)), np.ones(6))


@pytest.mark.parametrize("options", [{}, {"slices_per_call": 2, "join": "concat"}])
@pytest.mark.parametrize(
    ("fn", "window", "axis"), [(identity, (4, -1), 0), (identity, (-1, 4), 1), (lambda p: p[:, ::2], (-1, 8), -1)]
)
def test_rows_for_cells_are_refused(fn, window, axis, options):
    with pytest.raises(fs.SlicingError, match="ConcatUnslicer, key 0: .*rows.*pad_mode='partial'"):
        fs.sliced(fn, [fs.SlidingSlicer(window), fs.ConcatUnslicer(axis=axis)], **options)(X)


@pytest.mark.parametrize("slices_per_call", [1, 2])
def test_a_row_for_each_window_or_sample_is_not(slices_per_call):
    slicers = [fs.SlidingSlicer((-1, 4)), fs.ConcatUnslicer()]
    rows = fs.sliced(lambda p: p.max(1), slicers, slices_per_call=slices_per_call)(X)
    same(rows, np.concatenate([X[:, :4].max(1), X[:, 3:].max(1)]))
    rows = fs.sliced(lambda p: p.max(0)[None], [fs.SlidingSlicer((4, -1)), fs.ConcatUnslicer()])(X)
    same(rows, np.stack([X[:4].max(0), X[4:8].max(0), X[6:].max(0)]))


@pytest.mark.parametrize(("fn", "unslicer"), [(np.sum, fs.SumUnslicer), (np.ravel, fs.ConcatUnslicer)])
def test_a_network_and_merging_by_hand_refuse_too(fn, unslicer):
    slicers = [fs.SlidingSlicer((4, -1), slice="x", unslice=None), unslicer("y")]
    with pytest.raises(fs.SlicingError, match="pad_mode='partial'"):
        fs.Network([fs.LambdaOp(fn, "x", "y")], slicers=slicers).transform({"x": X}, "infer")
    pieces = [{"y": fn(piece["x"])} for piece in fs.forward_slicers(slicers, {"x": X})]
    for original in ({"x": X}, None):
        with pytest.raises(fs.SlicingError, match="pad_mode='partial'"):
            fs.reverse_slicers(slicers, pieces, original)
