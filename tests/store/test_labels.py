"""A stored DataArray keeps its coordinates and attributes, for the caller and for xarray's own reader."""

import datetime
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray
import zarr

import fe_slicing as fs
from fe_slicing.store import _labelled
from tests.support import identity, noise, same

TILED = fs.sliced(identity, fs.SlidingSlicer({"t": 2}))
DAYS = pd.date_range("2020-03-28", periods=4)


@pytest.fixture(params=[2, 3])
def path(request, tmp_path):
    zarr.create_group(tmp_path / "group.zarr", zarr_format=request.param)
    return tmp_path / "group.zarr" / "out"


def series(index, dtype="float32"):
    coords = xarray.Coordinates.from_pandas_multiindex(index, "t") if isinstance(index, pd.MultiIndex) else {"t": index}
    return xarray.DataArray(noise(4, 2, dtype=dtype), coords, ("t", "v"), "level")


@pytest.mark.parametrize(
    ("index", "on_disk", "attrs"),
    [
        (pd.to_timedelta([0, 6, 12, 18], "h"), None, {}),
        (DAYS + pd.to_timedelta([1, 2, 3, None], "ns"), None, {}),
        (list("abcé"), None, {}),
        (pd.Index(["one", "two", "", "four"]), None, {}),
        (np.array([b"a", b"bb", b"c", b"d"]), None, {}),
        (np.arange(4, dtype=">i4"), None, {}),
        (
            DAYS.tz_localize("Europe/Paris"),
            {"t": DAYS - pd.to_timedelta([1, 1, 2, 2], "h")},
            {"time_zone": "Europe/Paris", "stored_time_zone": "UTC"},
        ),
        (pd.CategoricalIndex(list("baab"), list("abc"), True), {"t": list("baab")}, {}),
        (pd.CategoricalIndex([5, 7, 7, 5]), {"t": [5, 7, 7, 5]}, {}),
        (DAYS.to_period("D"), {"t": DAYS}, {"period": "D"}),
        (pd.interval_range(0, 4), {"t_left": [0, 1, 2, 3], "t_right": [1, 2, 3, 4]}, {"closed": "right"}),
        (pd.MultiIndex.from_product([["a", "b"], DAYS[:2]], names=["site", "day"]), {"site": list("aabb")}, None),
    ],
    ids=lambda value: str(getattr(value, "dtype", "")),
)
def test_every_kind_of_coordinate(path, index, on_disk, attrs):
    x = series(index)
    for _ in range(2):
        result = TILED.store(path, x, resume=True)
        assert not result._in_memory
        xarray.testing.assert_identical(result.load(), x)
        assert result.t.dtype == x.t.dtype
    opened = xarray.open_zarr(path).level
    for name, values in (on_disk or {"t": index}).items():
        np.testing.assert_array_equal(opened[name].values, np.asarray(values))
    assert attrs is None or opened.t.attrs == attrs
    with pytest.raises(fs.SlicingError, match="labels of output 0"):
        TILED.store(path, series(index[[1, 0, 2, 3]] if hasattr(index, "dtype") else index[::-1]), resume=True)


@pytest.mark.parametrize("values", [[1, "a", 2.5, None], ["a", None, "b", "c"], [Path("a")] * 4])
def test_a_coordinate_that_zarr_would_change_is_refused_by_name(tmp_path, values):
    x = series(DAYS).assign_coords(odd=("t", np.array(values, object)))
    with pytest.raises(fs.SlicingError, match=r"coordinate 'odd'.*drop_vars\('odd'\)"):
        TILED.store(tmp_path / "out.zarr", x)
    assert not list(tmp_path.iterdir())
    same(np.array(TILED.store(tmp_path / "out.npy", x)), x.values)


def with_attributes(monkeypatch, attrs):
    """Whichever attributes a plain call would keep, these are the ones that reach the store."""
    real = _labelled.wrapped
    monkeypatch.setattr(_labelled, "wrapped", lambda *args: real(*args).assign_attrs(attrs))


def test_attributes_of_any_type(path, monkeypatch):
    attrs = {
        "made": np.datetime64("2020-01-01T00:00:00.000000001"),
        "day": datetime.date(2020, 1, 2),
        "bands": ("r", "g"),
        "gains": np.float32([0.5, 2]),
        "raw": b"text",
        "nested": {1: np.int8(3)},
        "units": "days since planting",
    }
    with_attributes(monkeypatch, attrs)
    x = series(np.arange(4))
    x.t.attrs = dict(attrs)
    xarray.testing.assert_identical(TILED.store(path, x).load(), x.assign_attrs(attrs))
    opened = xarray.open_zarr(path, decode_times=False).level
    plain = {"made": "2020-01-01T00:00:00.000000001", "day": "2020-01-02", "bands": ["r", "g"], "gains": [0.5, 2]}
    assert opened.attrs == opened.t.attrs == {**attrs, **plain, "raw": "text", "nested": {"1": 3}}


@pytest.mark.parametrize(("dtype", "missing"), [("float32", -9999), ("float64", np.nan), ("uint8", np.uint8(255))])
def test_a_fill_value_marks_the_same_cells_for_every_reader(path, monkeypatch, dtype, missing):
    with_attributes(monkeypatch, {"_FillValue": missing, "nodata": missing})
    x = series(np.arange(4), dtype)
    x[:2], x[2] = missing, 0
    tiled = fs.sliced(identity, fs.SlidingSlicer({"t": 1}, unslice_mode="crop"))
    result = tiled.store(path, x)
    same(result.values, x.values)
    np.testing.assert_equal(result.attrs, {"_FillValue": missing, "nodata": missing})
    np.testing.assert_array_equal(xarray.open_zarr(path).level.values, x.where(x.t > 1).values)
