"""Settings that are never right are refused, those that may be wrong are warned of, and the rest are left in peace."""

import pickle
import warnings

import numpy as np
import pytest
import scipy.ndimage
import scipy.special
import torch
import xarray

import fe_slicing as fs
from tests.support import close, every_backend, identity, in_numpy, noise, run, same

SCORES = noise(1, 5, 16, 12)


def labels(scores):
    return scores.argmax(1)[:, None]


def test_a_warning_comes_once_for_each_object_and_points_at_the_caller():
    slicer = fs.SlidingSlicer((2,), skip=np.sum)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for one in (slicer, slicer, fs.SlidingSlicer((2,), skip=np.sum)):
            fs.sliced(identity, one)(np.arange(6.0))
    assert [(warning.category, warning.filename) for warning in caught] == [(fs.SlicingWarning, __file__)] * 2
    assert slicer == fs.SlidingSlicer((2,), skip=np.sum) == pickle.loads(pickle.dumps(slicer))


@every_backend
@pytest.mark.parametrize(
    "finish", [lambda s: s / s.max(), lambda s: s > s.mean(), lambda s: scipy.ndimage.median_filter(s, 3)]
)
@pytest.mark.parametrize("x", [noise(24, 20), np.pad(abs(noise(8, 20)), ((16, 0), (0, 0))) + 1])
def test_a_finish_that_needs_other_cells_is_refused(backend, finish, x):
    with pytest.raises(fs.SlicingError, match="SlidingSlicer, key 0: finish .* must work cell by cell"):
        run(identity, fs.SlidingSlicer((8, 8), overlap=0.5, finish=in_numpy(finish, backend)), x, backend)


def test_it_is_refused_where_each_region_is_one_cell_and_in_store(tmp_path):
    with pytest.raises(fs.SlicingError, match="cell by cell"):
        fs.sliced(identity, fs.SlidingSlicer((1,), finish=lambda s: s / s.max()))(np.arange(1.0, 9.0))
    tiled = fs.sliced(identity, fs.SlidingSlicer((8, 8), finish=lambda s: s / s.max()))
    with pytest.raises(fs.SlicingError, match="cell by cell"):
        tiled.store(np.empty((24, 20)), noise(24, 20))
    tiled = fs.sliced(identity, fs.SlidingSlicer((16, 16), overlap=0.5, finish=lambda s: s / (s.max() + 1e-6)))
    with pytest.raises(fs.SlicingError, match="cell by cell"):
        tiled.store(tmp_path / "out.npy", np.pad(abs(noise(60, 60)), (46, 22)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "finish",
    [
        labels,
        torch.sigmoid_,
        lambda s: s.softmax(1),
        lambda s: (s.sigmoid() * 255).byte(),
        lambda s: s / s.sum(1, True),
    ],
)
def test_a_finish_that_works_cell_by_cell_passes(finish, dtype):
    x = torch.from_numpy(SCORES).to(dtype)
    result = fs.sliced(identity, fs.SlidingSlicer((-1, -1, 4, 4), finish=finish))(x)
    close(result.float(), finish(x.clone()).float(), 1e-2 if dtype == torch.bfloat16 else 1e-5)


def test_a_finish_that_is_random_or_sees_the_whole_output_passes():
    sampled = fs.SlidingSlicer((8, 8), finish=torch.bernoulli)
    assert set(fs.sliced(torch.sigmoid, sampled)(torch.randn(24, 20)).unique().tolist()) == {0, 1}
    x = noise(8, 8)
    close(fs.sliced(identity, fs.SlidingSlicer((8, 8), finish=lambda s: s / s.max()))(x), x / x.max())


@pytest.mark.parametrize("finish", [scipy.special.expit, labels])
def test_verify_applies_finish_to_the_whole_result_too(finish):
    slicer = fs.SlidingSlicer((-1, -1, 8, 8), overlap=0.5, finish={"a": finish})
    assert fs.sliced(lambda x: {"a": 4 * x, "b": x}, slicer).verify(SCORES) < 1e-6
    assert fs.sliced(lambda x: {"a": x.cumsum(-1)}, slicer).verify(SCORES) > 0.1


def test_verify_on_one_piece_is_warned_of():
    with pytest.warns(fs.SlicingWarning, match="single piece"):
        assert fs.sliced(lambda x: x - x.mean(), fs.HaloSlicer((8,), 2)).verify(noise(10)) == 0


@pytest.mark.parametrize("outer", [fs.FlipSlicer((2, 3)), fs.SlidingSlicer((-1, -1, 8, 8), 4, unslice_mode="gaussian")])
def test_labels_are_not_averaged_by_an_outer_level(outer):
    def nested(finish):
        return fs.sliced(identity, fs.NestedSlicer(outer, fs.SlidingSlicer((-1, -1, 4, 4), finish=finish)))

    with pytest.raises(fs.SlicingError, match=r"NestedSlicer\(SlidingSlicer\(..., finish=...\), \w+\(...\)\)"):
        nested(labels)(SCORES)
    with pytest.raises(fs.SlicingWarning, match="nonsense of labels"):
        nested(lambda s: labels(s).astype("float32"))(SCORES)
    close(nested(lambda s: scipy.special.expit(s[:, :1]))(SCORES), scipy.special.expit(SCORES[:, :1]))


def test_nestings_that_keep_labels_whole():
    windows = fs.SlidingSlicer((-1, -1, 4, 4), finish=labels)
    for slicer in (fs.NestedSlicer(windows, fs.FlipSlicer(3)), fs.NestedSlicer(fs.ConcatSlicer(8, 2), windows)):
        same(fs.sliced(identity, slicer)(SCORES), labels(SCORES))


@every_backend
@pytest.mark.parametrize("slices_per_call", [1, 3])
def test_labels_that_disagree_under_the_default_mode_are_warned_of(backend, slices_per_call):
    def model(piece):
        return np.broadcast_to((piece[..., :1] > 0) * np.int32(4), piece.shape).copy()  # The mean of 0 and 4 is whole.

    def merged(model, **options):
        slicer = fs.SlidingSlicer((-1, -1, 4), overlap=0.5, **options)
        return run(model, slicer, noise(1, 2, 12), backend, slices_per_call=slices_per_call)

    for options in ({}, {"unslice_mode": {}}):
        with pytest.warns(fs.SlicingWarning, match="unslice_mode='vote'"):
            result = merged(model, **options)
    same(merged(model, unslice_mode="avg"), result)
    assert set(merged(lambda piece: (piece > 0) * np.int32(4)).ravel()) == {0, 4}


def test_labels_that_disagree_between_flips_are_warned_of():
    inner = fs.sliced(lambda x: x.cumsum(-1), fs.SlidingSlicer((-1, -1, 4, 4), finish=labels))
    with pytest.raises(fs.SlicingWarning, match="their mean is no label"):
        fs.sliced(inner, fs.FlipSlicer(3))(SCORES)


@pytest.mark.parametrize("kind", [fs.SlidingSlicer, lambda size, **options: fs.HaloSlicer(size, 0, **options)])
def test_a_pad_val_that_would_fill_skipped_cells_is_warned_of(kind):
    def result(**options):
        return fs.sliced(lambda x: {"y": x > 0}, kind((2,), skip=lambda p: not p.any(), **options))(
            np.array([0, 0, 5, 5])
        )

    with pytest.raises(fs.SlicingWarning, match="pad_val=-1024.*with fill"):
        result(pad_val=-1024)
    for options in ({"pad_val": -1024, "fill": 0}, {"pad_val": {0: -1024}}, {}):
        assert result(**options)["y"].tolist() == [0, 0, 1, 1]


@every_backend
def test_a_skip_that_returns_no_bool_is_warned_of(backend):
    x = fs.to_tensor(np.arange(1.0, 5.0), backend)
    with pytest.raises(fs.SlicingWarning, match="not a bool"):
        fs.sliced(identity, fs.SlidingSlicer((2,), skip=lambda piece: piece[0]))(x)
    close(fs.sliced(identity, fs.SlidingSlicer((2,), skip=lambda piece: piece[0] > 2))(x), np.array([1, 2, 0, 0]))


def side_by_side(first, second):
    (shape, window, options), (other_shape, other_window, other_options) = first, second
    slicers = [
        fs.SlidingSlicer(window, slice=0, **options),
        fs.SlidingSlicer(other_window, slice=1, unslice=None, **other_options),
    ]
    return fs.sliced(lambda a, b: a, slicers)(np.ones(shape), np.ones(other_shape))


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (((1024,), (256,), {"overlap": 0.1}), ((256,), (64,), {"overlap": 0.1}), "strides of 230 and 57.*drift"),
        (((2048,), (256,), {"overlap": 0.1}), ((512,), (64,), {"overlap": 0.1}), "drift"),
        (((8, 12), (4, 4), {}), ((12, 8), (4, 4), {}), "grids of 2 x 3 and 3 x 2"),
    ],
)
def test_windows_side_by_side_that_show_other_places_are_warned_of(first, second, message):
    with pytest.raises(fs.SlicingWarning, match=message):
        side_by_side(first, second)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (((1024,), (256,), {"strides": 228}), ((256,), (64,), {"strides": 57})),
        (((1001,), (256,), {"overlap": 0.5}), ((250,), (64,), {"overlap": 0.5})),
        (((40,), (8,), {}), ((52,), (20,), {"strides": 8})),
        (((40,), (8,), {}), ((26,), (10,), {"strides": 4})),
        (((8, 12), (4, 4), {}), ((6, 7), (1, -1), {})),
    ],
    ids=["pyramid", "rounded pyramid", "context", "coarse context", "a row for each window"],
)
def test_windows_side_by_side_that_keep_step(first, second):
    close(side_by_side(first, second), np.ones(first[0]))


def test_labelled_arrays_that_would_be_paired_wrongly_are_warned_of():
    a = xarray.DataArray(noise(8, 8), dims=("y", "x"), coords={"y": np.arange(8)})
    for other, message in [(a.T, r"\('y', 'x'\) and \('x', 'y'\)"), (a[::-1], "along 'y' in different orders")]:
        with pytest.raises(fs.SlicingWarning, match=message):
            fs.sliced(np.subtract, fs.SlidingSlicer((4, 4)))(a, other)
    for other in (a, a.rename(y="row", x="column"), a.assign_coords(y=np.arange(8) + 0.5)):
        assert not fs.sliced(np.subtract, fs.SlidingSlicer((4, 4)))(a, other).any()
