"""Inputs that belong together are cut at the same places, or refused."""

import numpy as np
import pandas as pd
import pytest
import xarray

import fe_slicing as fs
from tests.support import close, identity, noise, same

A, B = {"slice": 0}, {"slice": 1, "unslice": None}


def windows(*size, **options):
    return lambda **keys: fs.SlidingSlicer(size, **options, **keys)


def tiles(size, halo, **options):
    return lambda **keys: fs.HaloSlicer((size,), halo, **options, **keys)


def chunks(size):
    return lambda **keys: fs.ConcatSlicer(size, **keys)


def nested(outer, inner):
    return lambda **keys: fs.NestedSlicer(outer(**keys), inner(**keys))


def side_by_side(shape, first, other_shape, second):
    return fs.sliced(lambda a, b: a, [first(**A), second(**B)])(np.ones(shape), np.ones(other_shape))


@pytest.mark.parametrize(
    ("pair", "message"),
    [
        ((1024, windows(256, overlap=0.1), 256, windows(64, overlap=0.1)), "strides of 230 and 57.*drift"),
        ((2048, windows(256, overlap=0.1), 512, windows(64, overlap=0.1)), "drift"),
        (((8, 12), windows(4, 4), (12, 8), windows(4, 4)), "grids of 2 x 3 and 3 x 2"),
        ((10, windows(4), 10, windows(4, pad_mode="constant")), "same pad_mode"),
        ((10, windows(4), 10, windows(4, pad_mode="spread")), "same pad_mode"),
        ((20, windows(8), 10, windows(4, pad_mode="edge")), "same pad_mode"),
        ((42, windows(8), 54, windows(20, strides=8, pad_mode="edge")), "same pad_mode"),
        ((10, windows(4), 11, windows(4)), "start at 6 of 10 and at 7 of 11"),
        ((10, windows(4), 10, chunks(4)), "start at 6 of 10 and at 8 of 10"),
        ((20, chunks(5), 20, chunks(6)), "drift|different places"),
        ((42, windows(8, pad_mode="edge"), 42, tiles(8, 2)), "different places"),
        (((8, 8), nested(windows(4, 4), windows(2, 2)), (8, 8), windows(2, 2)), "piece 2 lies at"),
        (
            (14, nested(chunks(8), windows(4)), 14, nested(chunks(8), windows(4, pad_mode="constant"))),
            "same pad_mode",
        ),
    ],
)
def test_windows_side_by_side_that_show_other_places_are_refused(pair, message):
    with pytest.raises(fs.SlicingError, match=message):
        side_by_side(*pair)


IN_STEP = {
    "pyramid": (1024, windows(256, strides=228), 256, windows(64, strides=57)),
    "pyramid rounded down": (1001, windows(256, overlap=0.5), 250, windows(64, overlap=0.5)),
    "pyramid rounded up": (1001, windows(256, overlap=0.5), 251, windows(64, overlap=0.5)),
    "spread pyramid": (1000, windows(256, pad_mode="spread"), 250, windows(64, pad_mode="spread")),
    "pyramid of tiles": (101, tiles(16, 4), 51, tiles(8, 3)),
    "pyramid of chunks": (10, chunks(4), 5, chunks(2)),
    "context": (40, windows(8), 52, windows(20, strides=8)),
    "context, both moved back": (42, windows(8), 54, windows(20, strides=8)),
    "context without a margin": (44, windows(8), 44, windows(10, strides=8)),
    "coarse context": (40, windows(8), 26, windows(10, strides=4)),
    "a halo": (42, windows(8), 42, tiles(8, 2)),
    "a padded halo": (42, windows(8), 42, tiles(8, 2, pad_mode="mirror")),
    "a valid halo": (40, windows(8), 44, tiles(8, 2, valid=True)),
    "cells and their edges": (10, windows(4), 11, windows(5, strides=4)),
    "a row for each window": ((8, 12), windows(4, 4), (6, 7), windows(1, -1)),
    "an entry for each overlapping window": (20, windows(8, strides=6), 3, windows(1)),
    "rows for each window": (42, windows(8, strides=4), 30, chunks(3)),
    "two windows with other strides": (100, windows(64), 100, windows(64, strides=40)),
    "partial windows and chunks": (10, windows(4, pad_mode="partial"), 10, chunks(4)),
    "a nesting in the same order": (16, nested(windows(8), windows(4)), 16, windows(4)),
}


@pytest.mark.parametrize("name", IN_STEP)
def test_windows_side_by_side_that_keep_step(name):
    close(side_by_side(*IN_STEP[name]), np.ones(IN_STEP[name][0]))


def field():
    coords = {"band": list("rgb"), "y": 80.0 - 10 * np.arange(8), "x": np.arange(8) / 10}
    return xarray.DataArray(noise(3, 8, 8), coords, ("band", "y", "x"))


every_window = pytest.mark.parametrize("window", [(..., 4, 4), {"band": -1, "y": 4, "x": 4}], ids=["position", "name"])
REARRANGED = {
    "transposed": lambda x: x.transpose("band", "x", "y"),
    "bands last": lambda x: x.transpose("y", "x", "band"),
    "reversed": lambda x: x.sortby("y"),
    "reversed and rounded": lambda x: x.assign_coords(x=x.x.astype("float32")).isel(x=slice(None, None, -1)),
    "shuffled": lambda x: x.isel(x=[3, 1, 0, 2, 7, 6, 4, 5]),
    "other order of bands": lambda x: x.sortby("band"),
    "all, and lazy": lambda x: x.sortby(["band", "y"]).roll(x=3, roll_coords=True).T.chunk(3),
}


@every_window
@pytest.mark.parametrize("name", REARRANGED)
def test_arrays_are_matched_by_name_and_label(name, window):
    a, slicer = field(), fs.SlidingSlicer(window)
    b = REARRANGED[name](3 * a)
    before, tiled = b.copy(), fs.sliced(np.add, slicer)
    for result in (
        tiled(a, b),
        tiled.store(np.empty(a.shape, "float32"), a, b),
        fs.sliced(lambda both: both["a"] + both["b"], slicer, memory="1MB")({"a": a, "b": b}),
    ):
        close(np.asarray(result), 4 * a.values)
    xarray.testing.assert_identical(b, before)


def test_a_reordered_key_comes_back_with_true_labels():
    a = field()
    slicer = fs.SlidingSlicer({"y": 4, "x": 4}, slice=("a", "b"))
    result = fs.sliced(lambda a, b: {"a": a, "b": b}, slicer)(a=a, b=a.sortby("y"))
    xarray.testing.assert_equal(result["b"], a)


@every_window
def test_other_labels_on_a_cut_axis_are_refused(window):
    a, tiled = field(), fs.sliced(np.subtract, fs.SlidingSlicer(window))
    for labels in (a.y + 10, a.y * 2, list("abcdefgh")):
        with pytest.raises(fs.SlicingError, match="labels along 'y' differ"):
            tiled(a, a.assign_coords(y=labels))
        with pytest.raises(fs.SlicingError, match="labels along 'y' differ"):
            tiled.store(np.empty(a.shape), a, a.assign_coords(y=labels))


@every_window
def test_what_differs_elsewhere_is_paired_as_it_is(window):
    a, tiled = field(), fs.sliced(np.subtract, fs.SlidingSlicer(window))
    others = [a, a.values, a.drop_vars("y"), a.assign_coords(band=list("xyz"), time=np.datetime64("2020"))]
    others += [a.assign_coords(x=a.x + 1e-6), a.assign_coords(y=a.y + 5)]
    others += [a.rename(y="row", x="column")] * isinstance(window, tuple)
    for other in others:
        assert not np.asarray(tiled(a, other)).any()


def test_axes_without_names_go_by_position():
    x = noise(8, 8, 8)
    tiled = fs.sliced(np.subtract, fs.SlidingSlicer((..., 4, 4)))
    close(tiled(xarray.DataArray(x), xarray.DataArray(x[0])), x - x[0])


def test_a_dimension_that_is_cut_in_one_array_only_is_refused():
    a = field()
    with pytest.raises(fs.SlicingError, match=r"cut along \['y', 'x'\].*\['x', 'class'\]"):
        fs.sliced(np.add, fs.SlidingSlicer((..., 4, 4)))(a, a[0].expand_dims({"class": 8}, -1))


@pytest.mark.parametrize("window", [(4, 4), {"y": 4, "x": 4}], ids=["position", "name"])
def test_labelled_arrays_side_by_side(window):
    a, slicers = field()[0], [fs.SlidingSlicer(window, **keys) for keys in (A, B)]
    tiled = fs.sliced(np.subtract, slicers)
    assert not np.asarray(tiled(a, a)).any()
    for other, words in ((a.T, "Transpose"), (a.sortby("y"), "labels"), (a.assign_coords(y=a.y + 20), "labels")):
        with pytest.raises(fs.SlicingError, match=words):
            tiled(a, other)


def test_labelled_levels_margins_and_later_times_side_by_side():
    def first(a, b, one, other, **options):
        slicers = [fs.SlidingSlicer(one, **A), fs.SlidingSlicer(other, **options, **B)]
        same(np.asarray(fs.sliced(lambda a, b: a, slicers)(a, b)), a.values)

    a = field()[0]
    first(a, a.coarsen(y=2, x=2).mean(), {"y": 4, "x": 4}, {"y": 2, "x": 2})
    first(a[2:-2], a, {"y": 2}, {"y": 6}, strides=2)
    first(a, a.T, (1, -1), (-1, 1))
    for times in (pd.date_range("2020", periods=12, tz="UTC"), np.arange(12)):
        series = xarray.DataArray(noise(12), {"time": times})
        first(series[:-4], series[4:], {"time": 4}, {"time": 4})


@pytest.mark.parametrize(
    "index",
    [
        pd.date_range("2020", periods=6, tz="Asia/Tokyo"),
        pd.to_timedelta(range(6), "h"),
        pd.period_range("2020", periods=6, freq="M"),
        pd.CategoricalIndex(list("abcdef")),
        pd.MultiIndex.from_product([list("ab"), range(3)]),
        pd.Index([0, 0, 1, 1, 2, 2]),
    ],
    ids=lambda index: type(index).__name__,
)
def test_labels_of_any_type(index):
    series, tiled = pd.Series(noise(6), index), fs.sliced(np.subtract, fs.ConcatSlicer(2))
    assert not tiled(series, series[::-1] if index.is_unique else series.copy()).any()
    with pytest.raises(fs.SlicingError, match="labels along 'index' differ"):
        tiled(series[1:], series[:-1])
    if not index.is_unique:
        with pytest.raises(fs.SlicingError, match="labels along 'index' differ"):
            tiled(series, series[::-1])


@every_window
def test_verify_a_network_and_cutting_by_hand_match_too(window):
    a, slicer = field(), fs.SlidingSlicer(window, slice=("a", "b"), unslice="y")
    batch = {"a": a, "b": a.sortby("y").T}
    assert fs.sliced(np.add, fs.SlidingSlicer(window)).verify(*batch.values()) == 0
    network = fs.Network([fs.LambdaOp(np.subtract, ("a", "b"), "y")], slicers=slicer)
    assert not np.asarray(network.transform(batch, "infer")["y"]).any()
    for piece in fs.forward_slicers([slicer], batch):
        same(piece["a"], piece["b"])


def test_series_are_matched_by_their_index():
    series, tiled = pd.Series(noise(6), list("abcdef")), fs.sliced(np.subtract, fs.ConcatSlicer(4))
    plain = series.reset_index(drop=True)
    for one, other in ((series, series[::-1]), (plain, plain.sample(frac=1, random_state=0)), (series, plain)):
        assert not tiled(one, other).any()
    with pytest.raises(fs.SlicingError, match="labels along 'index' differ"):
        tiled(series, series.set_axis(list("bcdefg")))
    for mask in ((series > 0)[::-1], (series > 0).reset_index(drop=True)):
        close(fs.sliced(identity, fs.MaskedSlicer(fs.AxisSlicer(0), mask))(series), series.clip(0).to_numpy())


@every_window
@pytest.mark.parametrize("is_key", [False, True])
def test_a_mask_is_matched_by_name_and_label(window, is_key):
    a = field()
    mask = xarray.zeros_like(a[0], bool)
    mask[:4, 4:] = True
    expected = (a * mask).values + 0

    def masked(mask, x=a, stores=False):
        tiled = fs.sliced(identity, fs.MaskedSlicer(fs.SlidingSlicer(window), "mask" if is_key else mask))
        kwargs = {"mask": mask} if is_key else {}
        return tiled.store(np.empty(x.shape), x, kwargs=kwargs) if stores else np.asarray(tiled(x, **kwargs))

    coarse = mask.coarsen(y=4, x=2).max()
    larger = mask.reindex(y=100.0 - 10 * np.arange(14), fill_value=True)
    for own in (mask.T, mask.sortby("y"), coarse, coarse.sortby("y").T, larger, mask.roll(x=3, roll_coords=True)):
        close(masked(own), expected)
        close(masked(own, stores=True), expected)
    for own in (mask[:6], mask.assign_coords(y=mask.y + 10), coarse[:, 1:]):
        with pytest.raises(fs.SlicingError, match="do not span one extent"):
            masked(own)
    with pytest.raises(fs.SlicingError, match="cropped"):
        masked(mask[:6].drop_vars("y"))
