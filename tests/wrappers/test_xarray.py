"""Windows by name, on DataArrays and georeferenced rasters."""

import json
import pickle

import dask.array
import numpy as np
import pandas as pd
import pytest
import rasterio
import rioxarray
import torch
import xarray
import zarr

import fe_slicing as fs
from tests.support import BACKENDS, Recorder, close, identity, noise, same

NAMED = {"y": 8, "x": 6}


def scene(bands=3, rows=20, columns=24):
    y, x = 500 - 10.0 * np.arange(rows), 30 + 5.0 * np.arange(columns)
    coords = {"band": list("rgb")[:bands], "y": ("y", y, {"units": "m"}), "x": x, "day": np.datetime64("2020-02-02")}
    coords["lon"] = (("y", "x"), y[:, None] / 100 + x / 10)
    return xarray.DataArray(noise(bands, rows, columns), coords, ("band", "y", "x"), "light", {"sensor": ["a", "b"]})


def halved(x):
    return (x[..., ::2, ::2] + x[..., 1::2, ::2] + x[..., ::2, 1::2] + x[..., 1::2, 1::2]) / 4


@pytest.mark.parametrize("order", [("band", "y", "x"), ("y", "x", "band"), ("x", "band", "y")])
@pytest.mark.parametrize("is_lazy", [False, True])
@pytest.mark.parametrize(
    "slicer",
    [
        fs.SlidingSlicer(NAMED, overlap={"x": 0.5}, unslice_mode="max"),
        fs.SlidingSlicer({"band": 1, **NAMED}, squeeze_window=True, pad_mode="mirror"),
        fs.HaloSlicer(NAMED, {"x": 1, "y": 2}, pad_mode={"x": "wrap"}),
        fs.NestedSlicer(fs.AxisSlicer(0), fs.SlidingSlicer({"z": 2})),
        fs.NestedSlicer(
            fs.SlidingSlicer({"band": 1}, squeeze_window=True),
            fs.NestedSlicer(fs.HaloSlicer(NAMED, 1), fs.FlipSlicer(-1)),
        ),
        fs.MaskedSlicer(fs.SlidingSlicer(NAMED), np.ones((1, 1))),
    ],
    ids=lambda slicer: type(slicer).__name__,
)
def test_the_result_is_the_inputs_kind(slicer, is_lazy, order):
    x = scene().transpose(*order).expand_dims(z=[1, 2, 3], axis=-1)
    y = fs.sliced(np.abs, slicer, slices_per_call=3, join="stack")(x.chunk(7) if is_lazy else x)
    assert isinstance(y.data, np.ndarray)
    xarray.testing.assert_identical(y, x.copy(data=np.abs(x.values)))


def test_the_model_gets_numpy_in_the_inputs_order_and_options_follow_their_names():
    weights = noise(8, 6) ** 2 + 0.1
    named = fs.SlidingSlicer(NAMED, {"x": 2, "y": 5}, unslice_mode=weights)
    listed = fs.SlidingSlicer(NAMED, (5, 2), unslice_mode={0: weights})
    placed = fs.SlidingSlicer((6, -1, 8), (2, 0, 5), unslice_mode=weights.T)
    x = scene().transpose("x", "band", "y")
    for slicer in (named, listed):
        same(
            fs.sliced(model := Recorder(lambda piece: piece - piece.mean()), slicer)(x), fs.sliced(model.fn, placed)(x)
        )
        assert (set(model.shapes), slicer.minibatch_size) == ({(6, 3, 8)}, 40)


def test_windows_by_position_give_numpy():
    assert type(fs.sliced(identity, fs.SlidingSlicer((-1, 8, 6)))(scene())) is np.ndarray


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_model_of_any_framework(backend):
    y = fs.sliced(lambda x: fs.to_tensor(x, backend) * 2, fs.SlidingSlicer(NAMED))(x := scene())
    xarray.testing.assert_allclose(y, 2 * x)


@pytest.mark.parametrize(
    ("first", "second", "seen"),
    [
        (("y", "x"), ("x", "y"), (8, 6)),
        (("band", "y", "x"), ("x", "y"), (8, 6)),
        (("band", "y", "x"), ("x", "y", "band"), (3, 8, 6)),
        (("y", "x", "band"), ("x", "y"), (8, 6)),
        (("y", "x"), ("x", "y", "band"), (8, 6, 3)),
        (("band", "y", "x"), ("y", "x", "class"), (3, 8, 6)),
    ],
)
def test_keys_are_matched_by_name(first, second, seen):
    def arranged(dims):
        x = scene().rename(band="class") if "class" in dims else scene()
        return (x if len(dims) == 3 else x[0]).transpose(*dims)

    def model(a, b):
        assert b.shape == seen
        a, b = (x if x.ndim == 2 else x.take(0, x.shape.index(3)) for x in (a, b))
        return a - b

    y = fs.sliced(model, fs.SlidingSlicer(NAMED))(arranged(first), arranged(second).chunk(5))
    assert (y.dims, abs(y).max()) == (("y", "x"), 0)


@pytest.mark.parametrize("is_key", [False, True])
def test_a_mask_is_matched_by_name(is_key):
    x = scene(rows=24)
    mask = (x[0].coarsen(x=6, y=8).mean() > 0).transpose("x", "y")

    def masked(mask):
        windows = fs.MaskedSlicer(fs.SlidingSlicer(NAMED), "mask" if is_key else mask)
        return fs.sliced(identity, windows)(x, **({"mask": mask} if is_key else {}))

    same(masked(mask).values, x.values * np.kron(mask.values.T, np.ones((8, 6), bool)) + 0)
    masked(x[0, ::8, ::6] > 0)
    for other in (mask[2:], mask.assign_coords(x=mask.x - 60)):
        with pytest.raises(fs.SlicingError, match="mask's labels along 'x' run from"):
            masked(other)
    same(masked(mask.sortby("y")), masked(mask))
    with pytest.raises(fs.SlicingError, match=r"mask has the dimensions \('lon2', 'y'\)"):
        masked(mask.rename(x="lon2"))


@pytest.mark.parametrize(
    ("model", "slicer", "expected"),
    [
        (halved, fs.SlidingSlicer(NAMED, scale=0.5), lambda x: x.coarsen(x=2, y=2).mean()),
        (
            lambda x: (x[..., ::2] + x[..., 1::2]) / 2,
            fs.SlidingSlicer(NAMED, scale={"x": 0.5}),
            lambda x: x.coarsen(x=2).mean(),
        ),
        (lambda x: x[:, 2:-2, 1:-1], fs.HaloSlicer(NAMED, (2, 1), valid=True), lambda x: x[:, 2:-2, 1:-1]),
        (
            lambda x: x[:, 2:-2, 1:-1],
            fs.HaloSlicer(NAMED, (2, 1), valid=True, pad_mode={"y": "edge"}),
            lambda x: x[..., 1:-1],
        ),
        (
            lambda x: x.mean((1, 2)),
            fs.SlidingSlicer({"y": 4, "x": 3}, unslice_mode="grid"),
            lambda x: x.coarsen(x=3, y=4).mean(),
        ),
        (lambda x: x.transpose(2, 1, 0), fs.SlidingSlicer(NAMED, out_axes={"x": 0, "y": 1}), lambda x: x.T),
        (lambda x: x.sum(0), fs.SlidingSlicer(NAMED), lambda x: x.sum("band")),
        (lambda x: x[:2], fs.SlidingSlicer(NAMED), lambda x: x[:2].drop_vars("band")),
        (lambda x: x[None], fs.SlidingSlicer(NAMED), lambda x: x.expand_dims("dim_0")),
    ],
)
def test_coordinates_follow_the_cells(model, slicer, expected):
    y = fs.sliced(model, slicer)(x := scene())
    xarray.testing.assert_allclose(y, expected(x), atol=1e-6)
    assert (y.name, y.attrs, y.y.attrs) == ("light", {"sensor": ["a", "b"]}, {"units": "m"})


def test_an_upscaler_and_an_uneven_grid():
    x = scene()
    large = fs.sliced(lambda x: x.repeat(2, 1).repeat(2, 2), fs.SlidingSlicer(NAMED, scale=2))(x)
    xarray.testing.assert_allclose(large.coarsen(x=2, y=2).mean(), x)
    same(fs.sliced(np.mean, fs.SlidingSlicer(NAMED, unslice_mode="grid"))(x).y, np.array([465.0, 385, 345]))


def test_only_coordinates_that_have_values_in_between_are_interpolated():
    days = pd.date_range("2020-01-01", periods=8, unit="s")
    coords = {"name": list("abcdefgh"), "lon": (np.arange(8) + 357) % 360 - 180.0, "kind": [1, 5, 2, 9, 0, 3, 3, 1]}
    coords = {name: ("t", values) for name, values in {**coords, "t": days, "arc": (np.arange(8) - 3.0) ** 2}.items()}
    y = fs.sliced(lambda x: x[::2], fs.SlidingSlicer({"t": 4}, scale=0.5))(xarray.DataArray(noise(8), coords, "t"))
    assert set(y.coords) == {"t", "arc"}
    assert list(y.indexes["t"]) == list(days[::2] + pd.Timedelta(hours=12))


def test_a_length_that_no_option_explains_has_no_coordinates():
    def valid_and_strided(x):
        return x[: len(x) - 3 : 2]

    x = xarray.DataArray(noise(40), {"t": np.arange(40)}, "t")
    y = fs.sliced(valid_and_strided, fs.HaloSlicer({"t": 8}, 4, align=2, scale=0.5))(x)
    assert (y.dims, y.shape, list(y.coords)) == (("t",), (19,), [])


def test_a_multi_index_is_kept(tmp_path):
    x = scene().stack(cell=("y", "x"))
    tiled = fs.sliced(identity, fs.SlidingSlicer({"cell": 100}))
    xarray.testing.assert_identical(tiled(x), x)
    same(tiled.store(tmp_path / "out.zarr", x).y.values, x.y.values)


def test_other_outputs_stay_as_they_are():
    def model(x):
        return {"map": x, "level": x.mean(), "ids": (x[0] > 9).astype(int), "boxes": np.zeros((0, 4))}

    unslicers = [fs.MeanUnslicer("level"), fs.InstanceUnslicer("ids"), fs.BoxUnslicer("boxes")]
    y = fs.sliced(model, [fs.SlidingSlicer(NAMED, overlap=0.5), *unslicers])(x := scene())
    assert [isinstance(value, xarray.DataArray) for value in y.values()] == [True, False, True, False]
    xarray.testing.assert_equal(y["ids"], xarray.zeros_like(x[0], int).drop_vars("band"))


def test_a_dask_array_stays_unread_until_its_pieces_are_needed():
    read = []
    lazy = dask.array.ones((64, 8), chunks=(8, 8)).map_blocks(lambda x: read.append(1) or x, meta=np.ones((0, 0)))
    x, seen = xarray.DataArray(lazy, dims=("y", "x")), []
    tiled = fs.sliced(lambda piece: seen.append(len(read)) or piece, fs.SlidingSlicer({"y": 8}))
    assert (len(tiled.plan(x)), read) == (8, [])
    tiled(x)
    assert all(count <= call + 2 for call, count in enumerate(seen))
    assert len(read) == 8


def test_everywhere_else():
    x, model = scene().transpose("y", "x", "band"), torch.nn.Linear(3, 2)
    windows = fs.SlidingSlicer(NAMED, overlap=0.5, slice="x", unslice="y")
    for other in (fs.from_config(json.loads(json.dumps(windows.get_config()))), pickle.loads(pickle.dumps(windows))):
        assert other == windows != fs.SlidingSlicer({"x": 8, "y": 6}, overlap=0.5, slice="x", unslice="y")
    y = fs.Network([fs.ModelOp(model, "x", "y")], slicers=windows).transform({"x": x}, "eval")["y"]
    close(y.values, model(torch.tensor(x.values)))
    pieces = [{"y": piece["x"]} for piece in fs.forward_slicers([windows], {"x": x})]
    xarray.testing.assert_allclose(fs.reverse_slicers([windows], pieces, {"x": x})["y"], x)
    assert fs.sliced(model, fs.SlidingSlicer(NAMED)).verify(x) < 1e-6


def test_a_scale_on_axis_0_may_be_joined_there():
    x = scene()[0]
    for windows in (fs.SlidingSlicer(NAMED, scale=0.5), fs.SlidingSlicer((..., 8, 6), scale=0.5)):
        close(fs.sliced(halved, windows, slices_per_call=4)(x), halved(x.values))


def test_for_model_answers_by_name():
    model = torch.nn.Conv2d(3, 2, (5, 3), stride=(1, 2), padding=(2, 1))
    tiles = fs.HaloSlicer.for_model(model, x := scene(), {"x": 12, "y": 10})
    assert (tiles.halo, tiles.align, tiles.scale) == (2, {"x": 2, "y": 1}, {"x": 0.5, "y": 1})
    close(fs.sliced(model, tiles)(x).values, model(torch.tensor(x.values)))


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (
            lambda: fs.sliced(identity, fs.SlidingSlicer(NAMED))(noise(8, 6)),
            fs.SlicingError,
            "holds a ndarray, which has none",
        ),
        (lambda: fs.sliced(identity, fs.SlidingSlicer({"lat": 4}))(scene()), fs.SlicingError, "lacks 'lat'"),
        (
            lambda: fs.sliced(np.add, fs.SlidingSlicer(NAMED))(scene(), scene()[:, 0]),
            fs.SlicingError,
            "key 1 .* lacks 'y'",
        ),
        (
            lambda: fs.sliced(np.add, fs.SlidingSlicer({"y": 4}))(scene(), scene()[0, :, 0]),
            fs.SlicingError,
            "expand_dims",
        ),
        (lambda: fs.sliced(identity, fs.SlidingSlicer(NAMED))(scene().to_dataset()), TypeError, r"ds\['name'\]"),
        (lambda: fs.sliced(identity, fs.ConcatSlicer(2))(scene().to_dataset()), TypeError, r"ds\['name'\]"),
        (
            lambda: fs.sliced(identity, fs.NestedSlicer(fs.AxisSlicer(1), fs.SlidingSlicer(NAMED)))(scene()),
            fs.SlicingError,
            "at one level",
        ),
        (lambda: fs.SlidingSlicer(NAMED).slice_batches((scene(),)), fs.SlicingError, "forward_slicers"),
        (lambda: fs.SlidingSlicer(NAMED, overlap={"lat": 0.5}), fs.SlicingError, r"overlap has the names \['lat'\]"),
        (lambda: fs.HaloSlicer(NAMED, {"x": 1}), fs.SlicingError, r"Give it \['y', 'x'\]"),
        (lambda: fs.HaloSlicer(NAMED, (0, 1, 1)), fs.SlicingError, "an entry for each of"),
        (lambda: fs.SlidingSlicer(NAMED, scale={"y": 0.5, "lng": 0.5}), fs.SlicingError, "Give it dimensions of"),
        (lambda: fs.SlidingSlicer(NAMED, mode="gaussian"), fs.SlicingError, "give unslice_mode"),
        (lambda: fs.SlidingSlicer({0: 4}), TypeError, "names of dimensions"),
        (lambda: fs.SlidingSlicer({"y": 0}), fs.SlicingError, "at least 1"),
    ],
)
def test_refusals(make, error, message):
    with pytest.raises(error, match=message):
        make()


def geotiff(path, transform=None, cells=None):
    transform = transform or rasterio.Affine(10, 0, 399_960, 0, -10, 5_300_040)
    with rasterio.open(
        path, "w", "GTiff", 96, 64, 3, "EPSG:32633", transform, "uint16", 0, tiled=True, blockxsize=16, blockysize=16
    ) as file:
        file.write(noise(3, 64, 96, dtype="uint16") + 1 if cells is None else cells)
        file.descriptions, file.scales = ("red", "green", "blue"), (0.01,) * 3
        file.update_tags(AUTHORITY="a survey")
    return path


def dark(x):
    return (halved(x.astype("float32")).mean(0, keepdims=True) < 50).astype("uint8")


HALVING = fs.SlidingSlicer({"y": 32, "x": 32}, overlap=0.5, scale=0.5, unslice_mode="crop")


@pytest.mark.parametrize("chunks", [None, {"y": 16, "x": 16}])
@pytest.mark.parametrize("stores", [False, True])
def test_a_geotiff_comes_back_at_half_resolution_with_its_bounds_and_crs(tmp_path, chunks, stores):
    with rioxarray.open_rasterio(geotiff(tmp_path / "in.tif"), chunks=chunks) as x:
        tiled, before = fs.sliced(dark, HALVING), dict(x.spatial_ref.attrs)
        y = tiled.store(tmp_path / "out.zarr", x) if stores else tiled(x)
        assert not x._in_memory
        assert x.spatial_ref.attrs == before
    assert y.rio.bounds() == y.rio.bounds(recalc=True) == x.rio.bounds()
    y.rio.to_raster(tmp_path / "out.tif")
    with rasterio.open(tmp_path / "in.tif") as source, rasterio.open(tmp_path / "out.tif") as result:
        assert (result.bounds, result.crs, result.res) == (source.bounds, source.crs, (20, 20))
        assert (result.nodata, result.scales, result.tags()["AUTHORITY"]) == (255, (1,), "a survey")
        same(result.read(), dark(source.read()))


def test_a_rotated_raster_keeps_its_corners_under_valid(tmp_path):
    transform = rasterio.Affine(8, 6, 1000, 6, -8, 2000)
    with rioxarray.open_rasterio(geotiff(tmp_path / "in.tif", transform)) as x:
        y = fs.sliced(lambda x: x[:, 3:-3, 5:-5], fs.HaloSlicer({"y": 16, "x": 16}, (3, 5), valid=True))(x)
    assert y.rio.transform() == rasterio.Affine(8, 6, 1058, 6, -8, 2006)
    assert y.attrs["long_name"] == ("red", "green", "blue")


def test_a_transform_that_cannot_follow_is_left_out(tmp_path):
    with rioxarray.open_rasterio(geotiff(tmp_path / "in.tif")) as x:
        uneven = fs.sliced(np.mean, fs.SlidingSlicer({"y": 24, "x": 32}, unslice_mode="grid"))
        with pytest.raises(fs.SlicingError, match="no transform describes this grid"):
            uneven(x)
        assert uneven(x.drop_vars("spatial_ref")).shape == (3, 3)
        resized = fs.sliced(halved, fs.SlidingSlicer({"band": 1}))(x)
    assert resized.rio.crs == x.rio.crs
    assert "GeoTransform" not in resized.spatial_ref.attrs


def with_a_hole(path):
    cells = noise(3, 64, 96, dtype="uint16") + 1
    cells[1, 50, 70] = cells[:, 60, 3] = 0  # Where nodata is 0, only the second has no data.
    return geotiff(path, cells=cells)


@pytest.mark.parametrize("how", ["file", "dask", "loaded"])
@pytest.mark.parametrize("window", [{"y": 32, "x": 32}, (-1, 32, 32)])
def test_nodata_cells_do_not_reach_the_model(tmp_path, how, window):
    tiled = fs.sliced(np.float32, fs.HaloSlicer(window, 0, pad_val=7, fill=-1))
    bounded = fs.sliced(np.float32, fs.HaloSlicer(window, 0, fill=-1), memory="1MB")
    with rioxarray.open_rasterio(with_a_hole(tmp_path / "in.tif"), chunks=16 if how == "dask" else None) as x:
        expected = x.copy().values.astype("float32")
        expected[:, 60, 3] = -1
        x = x.load() if how == "loaded" else x
        for call in (tiled, bounded, lambda x: tiled.store(tmp_path / "out.zarr", x)):
            same(np.asarray(call(x)), expected)
        assert x.rio.nodata == 0
        same(np.asarray(tiled(x.drop_attrs(deep=False))), x.values.astype("float32"))


@pytest.mark.parametrize("name", ["_FillValue", "missing_value", "nodata"])
def test_nodata_in_any_key_counts(name):
    x = scene()
    other = x.where(x.y > 400, -3.4e38).assign_attrs({name: -3.4e38})
    y = fs.sliced(np.add, fs.SlidingSlicer(NAMED))(x, other)
    close(y.values, (2 * x).where(x.y > 400, y.attrs["nodata"]).values)


def test_nodata_as_nan_comes_back_as_nodata(tmp_path):
    windows = fs.HaloSlicer({"y": 32, "x": 32}, 0)
    with rioxarray.open_rasterio(with_a_hole(tmp_path / "in.tif"), masked=True) as x:
        for y in (fs.sliced(np.sqrt, windows)(x), fs.sliced(np.sqrt, windows).store(tmp_path / "out.zarr", x)):
            assert np.isnan(y.rio.nodata)
            assert np.argwhere(y.isnull().values).tolist() == [[n, *at] for n in range(3) for at in ((50, 70), (60, 3))]
        labelled = fs.sliced(lambda piece: piece > 50, windows)
        with pytest.raises(fs.SlicingError, match="dtype bool has no value to spare"):
            labelled(x)
        for whole in (x[:, :48], x.fillna(0)):
            same(labelled(whole).values, whole.values > 50)


def clouded():
    """A raster with a patch of NaN, which it does not declare as nodata."""
    x = scene().drop_vars("lon").rio.write_crs(32633)
    x[:, 4:8, 6:10] = np.nan
    return x


@pytest.mark.parametrize(
    "model",
    [
        lambda x: x.argmax(0),
        lambda x: np.where(x[0] < 0.5, 0, 255),
        lambda x: np.where(x[0] > 0.5, 1, -1),
        lambda x: np.where(np.isnan(x[0]), [254, 255] * 3, x.argmax(0)),
    ],
)
def test_an_ordinary_label_for_a_cell_with_no_data_is_refused(tmp_path, model):
    x, tiled = clouded(), fs.sliced(lambda _, x: model(x), fs.SlidingSlicer(NAMED))
    for call in (tiled, lambda *inputs: tiled.store(tmp_path / "out.zarr", *inputs)):
        for first in (x, x.fillna(0)):
            with pytest.raises(fs.SlicingError, match="would give them ordinary values"):
                call(first, x)


@pytest.mark.parametrize(("label", "reach", "scale"), [(9, 0, 1), (255, 1, 1), (-1, 0, 0.5)])
def test_a_label_for_cells_with_no_data_becomes_the_nodata(label, reach, scale):
    def model(x):
        x = x if scale == 1 else halved(x)
        is_missing = np.isnan(x[0])
        return np.where(is_missing | np.roll(is_missing, reach, 0), label, x.argmax(0))

    x = clouded()
    y = fs.sliced(model, fs.SlidingSlicer({"y": 10, "x": 12}, scale=scale))(x)
    same(y.values, model(x.values))
    assert y.rio.nodata == label


def test_nodata_in_one_band_counts_for_labels_of_all_bands(tmp_path):
    windows = fs.HaloSlicer({"y": 32, "x": 32}, 0)
    with rioxarray.open_rasterio(with_a_hole(tmp_path / "in.tif"), masked=True) as x:
        y = fs.sliced(lambda x: x.argmax(0), windows)(x)
        assert np.argwhere(y.values == y.rio.nodata).tolist() == [[50, 70], [60, 3]]
        x = x[:, :60]
        y = fs.sliced(lambda x: np.nanargmax(x, 0), windows)(x.drop_attrs(deep=False).drop_encoding())
        same(y.values, np.nanargmax(x.values, 0))
        assert y.rio.crs == x.rio.crs


def test_a_gap_in_one_layer_of_a_stack_is_left_to_the_model():
    x = clouded()
    x[2] = 0.5
    y = fs.sliced(lambda x: np.nanmean(x, 0) > 0.4, fs.SlidingSlicer(NAMED))(x)
    same(y.values, np.nanmean(x.values, 0) > 0.4)


@pytest.mark.parametrize("model", [lambda x: x > 273, lambda x: x - 273.15])
def test_what_was_measured_is_not_said_of_the_result(model):
    x = scene().assign_attrs(units="K", standard_name="air_temperature", long_name="Air", GRIB_units="K")
    y = fs.sliced(model, fs.SlidingSlicer(NAMED))(x)
    assert (y.attrs, y.y.attrs, x.units) == ({"sensor": ["a", "b"]}, {"units": "m"}, "K")


TIMES = {
    "dates": pd.date_range("2020-03-28", periods=8, freq="12h"),
    "zoned": pd.date_range("2020-03-28", periods=8, freq="12h", tz="Europe/Paris"),
    "durations": pd.to_timedelta(np.arange(8) * 12, "h"),
    "periods": pd.period_range("2020-01", periods=8, freq="M"),
}


@pytest.mark.parametrize("name", TIMES)
def test_coordinates_keep_their_type_of_time(name):
    times = TIMES[name]
    x = xarray.DataArray(noise(8), {"t": times}, "t")
    whole = fs.sliced(identity, fs.SlidingSlicer({"t": 3}))(x)
    inner = fs.sliced(lambda x: x[1:-1], fs.HaloSlicer({"t": 2}, 1, valid=True))(x)
    assert (list(whole.indexes["t"]), list(inner.indexes["t"])) == (list(times), list(times[1:-1]))
    assert whole.t.dtype == inner.t.dtype == x.t.dtype
    half = fs.sliced(lambda x: x[::2], fs.SlidingSlicer({"t": 4}, scale=0.5))(x)
    if name == "periods":
        assert not half.coords
    else:
        assert list(half.indexes["t"]) == list(times[::2] + pd.Timedelta(hours=6))
        assert half.t.dtype == x.t.dtype


@pytest.mark.parametrize("name", ["dates", "durations"])
@pytest.mark.parametrize("is_lazy", [False, True])
def test_values_keep_their_type_of_time(name, is_lazy):
    x = xarray.DataArray(TIMES[name].values, dims="t")
    tiled = fs.sliced(lambda piece: (piece - x.values[0]) / np.timedelta64(12, "h"), fs.HaloSlicer({"t": 3}, 1))
    same(tiled(x.chunk(3) if is_lazy else x).values, np.arange(8.0))
    same(fs.sliced(identity, fs.ConcatSlicer(3))(pd.Series(TIMES[name])), x.values)


def test_values_keep_their_time_zone():
    times, chunks = TIMES["zoned"], fs.SlidingSlicer({"t": 4}, unslice_mode="crop")
    hours = fs.sliced(lambda piece: np.array([time.hour for time in piece]), chunks)(xarray.DataArray(times, dims="t"))
    assert hours.values.tolist() == times.hour.tolist()
    assert list(fs.sliced(identity, fs.ConcatSlicer(3))(pd.Series(times))) == list(times)


def test_a_multi_index_follows_a_valid_model():
    x = scene().stack(cell=("y", "x"))
    y = fs.sliced(lambda x: x[:, 1:-1], fs.HaloSlicer({"cell": 100}, 1, valid=True))(x)
    same(y.y.values, x.y.values[1:-1])


def test_xarray_opens_what_store_wrote(tmp_path):
    def model(x):
        return {"half": halved(x), "is_lit": x[0] > 0, "plain": x}

    x = scene().assign_attrs(gain=np.float32(2), made=np.datetime64("2020-01-01"))
    x.x.attrs["bounds"] = "x_bnds"
    tiled = fs.sliced(model, fs.SlidingSlicer(NAMED, scale={"half": 0.5}))
    paths = {"half": tmp_path / "half.zarr", "is_lit": tmp_path / "lit.zarr", "plain": tmp_path / "plain.npy"}
    stored, expected = tiled.store(paths, x.chunk(5), memory="12kB"), tiled(x)
    for name in ("half", "is_lit"):
        opened = xarray.open_zarr(paths[name])
        assert list(opened.data_vars) == [name]
        for result in (opened[name], stored[name]):
            xarray.testing.assert_equal(result, expected[name])
            assert result.dtype == expected[name].dtype
        assert opened[name].attrs == {"sensor": ["a", "b"], "gain": 2, "made": "2020-01-01"}
        assert stored[name].attrs == expected[name].attrs
    same(np.array(stored["plain"]), x.values)


def test_a_labelled_result_resumes_and_is_replaced(tmp_path):
    def failing(x):
        if len(model.calls) == 7:
            raise ZeroDivisionError
        return x

    x, path, model = scene(), tmp_path / "out.zarr", Recorder(failing)
    tiled = fs.sliced(model, fs.HaloSlicer(NAMED, 0))
    with pytest.raises(ZeroDivisionError):
        tiled.store(path, x)
    assert not path.exists()
    xarray.testing.assert_identical(tiled.store(path, x, resume=True).load(), x)
    assert len(model.calls) < 7 + 12
    xarray.testing.assert_identical(tiled.store(path, x, resume=True).load(), x)
    for other in (x.rename(band="depth"), x.assign_coords(x=x.x + 1), x.rio.write_crs(32634)):
        with pytest.raises(fs.SlicingError, match="labels of output 0"):
            tiled.store(path, other, resume=True)
    xarray.testing.assert_allclose(tiled.store(path, -x, overwrite=True), -x)
    zarr.create_array(path / "mine", data=np.ones(2))
    with pytest.raises(fs.SlicingError, match="never replaced"):
        tiled.store(path, x, overwrite=True)


def test_an_array_with_its_dimensions_in_another_order_is_refused():
    x = scene(rows=24)
    with pytest.raises(fs.SlicingError, match="Transpose that"):
        fs.sliced(identity, fs.SlidingSlicer(NAMED)).store(xarray.zeros_like(x).transpose("band", "x", "y"), x)
