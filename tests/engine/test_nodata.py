"""Cells with no data: masked arrays, rasters and `nodata`."""

import cloudpickle
import dask.array as da
import numpy as np
import pytest
import torch
import xarray as xr
from scipy import ndimage

import fe_slicing as fs
from tests.support import Lazy, Recorder, close, every_backend, in_numpy, noise, same

X = noise(2, 40, 36)
HOLES = np.zeros(X.shape[1:], bool)
HOLES[:17, :19] = HOLES[30, 7] = HOLES[:, -1] = True
ALL = np.broadcast_to(HOLES, X.shape)
WINDOW = (-1, 8, 8)
SLICERS = {
    "gaussian": fs.SlidingSlicer(WINDOW, overlap=0.5, unslice_mode="gaussian"),
    "padded": fs.SlidingSlicer(WINDOW, 7, "constant"),
    "mirrored halos": fs.HaloSlicer(WINDOW, 1, pad_mode="mirror"),
    "chunks": fs.ConcatSlicer(8, axis=1),
    "flips inside": fs.NestedSlicer(fs.SlidingSlicer(WINDOW, 6), fs.FlipSlicer((1, 2), turns=True)),
    "flips outside": fs.NestedSlicer(fs.FlipSlicer(1), fs.SlidingSlicer(WINDOW, 6)),
    "windows in windows": fs.NestedSlicer(fs.SlidingSlicer((-1, 24, 24), 12), fs.SlidingSlicer(WINDOW, 6)),
}


def blur(x):
    """It mixes neighbours and bands, so that any nodata value would spread."""
    return ndimage.uniform_filter(x, (2, 3, 3))[:1].repeat(3, 0) + np.float32(1)


def with_value(value):
    return np.where(HOLES, np.float32(value), X)


def expected_for(slicer, value):
    return np.where(HOLES, np.float32(value), fs.sliced(blur, slicer)(with_value(0)))


@pytest.mark.parametrize("name", SLICERS)
def test_a_masked_array_comes_back_masked_and_no_other_cell_is_touched(name):
    x, model = np.ma.MaskedArray(with_value(1e30), ALL), Recorder(blur)
    result = fs.sliced(model, SLICERS[name])(x)
    same(result.mask, np.broadcast_to(HOLES, (3, 40, 36)))
    close(result.filled(-1), expected_for(SLICERS[name], -1))
    assert all(type(call) is np.ndarray and call.dtype == "float32" and call.any() for call in model.calls)
    assert len(model.calls) < len(fs.sliced(blur, SLICERS[name]).plan(X)) or name == "chunks"
    same(x.data, with_value(1e30))


@every_backend
@pytest.mark.parametrize("value", [np.nan, -9999.0])
def test_a_named_value_comes_back_as_fill(backend, value):
    slicer = fs.SlidingSlicer(WINDOW, overlap=0.5, fill=-5)
    x = fs.to_tensor(with_value(value), backend)
    result = fs.sliced(in_numpy(blur, backend), slicer, nodata=value)(x)
    assert type(result) is type(x)
    close(result, expected_for(slicer, -5))


@pytest.mark.parametrize("options", [{"slices_per_call": 3, "join": "stack"}, {"workers": 2}, {"memory": "40kB"}])
def test_with_other_options(options):
    model = (lambda x: np.stack(list(map(blur, x)))) if "join" in options else blur
    result = fs.sliced(model, SLICERS["gaussian"], **options)(np.ma.MaskedArray(X, ALL))
    close(result.filled(-1), expected_for(SLICERS["gaussian"], -1))


@pytest.mark.parametrize("kind", ["masked", "dask", "lazy"])
def test_store_and_lazy_mark_each_block_and_the_next_stage_knows(kind, tmp_path):
    masked = np.ma.MaskedArray(X, ALL)
    x = {"masked": masked, "dask": da.from_array(masked, (2, 9, 9)), "lazy": Lazy(with_value(7))}[kind]
    tiled = fs.sliced(blur, SLICERS["gaussian"], memory="60kB", **{"nodata": 7} if kind == "lazy" else {})
    expected = expected_for(SLICERS["gaussian"], 0 if kind == "lazy" else np.nan)
    for _ in range(2):
        close((stored := tiled.store(tmp_path / "out.zarr", x, resume=True))[...], expected)
    close(tiled.lazy(x)[:, 11:], expected[:, 11:])
    for result in () if kind == "lazy" else (stored, tiled.lazy(x)):
        same(fs.sliced(abs, fs.ConcatSlicer(9, axis=1))(result).mask[0], HOLES)


def test_a_lazy_first_stage_runs_each_piece_once():
    first, x = Recorder(blur), np.ma.MaskedArray(X, ALL)
    tiled = fs.sliced(first, SLICERS["gaussian"])
    tiled(x)
    count = len(first.calls)
    fs.sliced(blur, SLICERS["mirrored halos"])(tiled.lazy(x))
    assert len(first.calls) == 2 * count


def test_the_model_gets_pad_val_in_the_inputs_dtype():
    x, model = np.ma.MaskedArray(np.array([2**62 + 1, 7, 3, 4]), [0, 1, 1, 1]), Recorder()
    result = fs.sliced(model, fs.SlidingSlicer((2,), pad_val=-3))(x)
    same(np.array(model.calls), np.array([[2**62 + 1, -3]]))
    assert result.tolist() == [2**62 + 1, None, None, None]


def test_each_sample_has_its_own_holes_and_a_row_with_a_hole_has_no_answer():
    table = np.ma.MaskedArray(noise(7, 3), np.eye(7, 3, -2, bool))
    same(fs.sliced(lambda rows: rows.sum(1), fs.ConcatSlicer(2))(table).mask, table.mask.any(1))
    batch = np.ma.MaskedArray(noise(2, 3, 8, 8), False)
    batch[1, 0, 2, 3] = np.ma.masked
    result = fs.sliced(lambda x: x[:, :1], fs.SlidingSlicer((..., 4, 4)))(batch)
    assert np.argwhere(result.mask).tolist() == [[1, 0, 2, 3]]


def test_a_second_array_of_another_rank_has_holes_too():
    result = fs.sliced(np.add, fs.SlidingSlicer((..., 8, 8)))(X, np.ma.MaskedArray(X[0], HOLES))
    close(result.filled(0), np.where(HOLES, 0, X + X[0]))
    result = fs.sliced(np.add, fs.SlidingSlicer((..., 8, 8)), nodata={1: 7})(X * 0 + 7, with_value(7)[0])
    close(result, np.where(HOLES, 0, 7 + X[[0, 0]]))


@pytest.mark.parametrize(
    ("slicer", "model", "pick"),
    [
        (
            fs.SlidingSlicer(WINDOW, 4, scale=2),
            lambda x: x.repeat(2, 1).repeat(2, 2),
            lambda h: h.repeat(2, 0).repeat(2, 1),
        ),
        (fs.SlidingSlicer(WINDOW, 4, scale=0.5), lambda x: x[:, 1::2, 1::2], lambda h: h[1::2, 1::2]),
        (fs.HaloSlicer(WINDOW, 2, valid=True), lambda x: x[:, 2:-2, 2:-2], lambda h: h[2:-2, 2:-2]),
        (fs.SlidingSlicer(WINDOW, 4, out_axes=(1, 0)), lambda x: x.T, lambda h: h.T),
    ],
)
def test_holes_follow_a_result_of_another_shape(slicer, model, pick, tmp_path):
    x, tiled = np.ma.MaskedArray(X, ALL), fs.sliced(model, slicer)
    result = tiled(x)
    same(result.mask.any(int(np.argmin(result.shape))), pick(HOLES))
    same(tiled.store(tmp_path / "out.npy", x, memory="100kB")[...], result.filled(np.nan))


def test_everything_or_nothing_may_be_missing():
    tiled = fs.sliced(blur, SLICERS["gaussian"])
    assert tiled(np.ma.MaskedArray(X, True)).mask.all()
    result = tiled(np.ma.MaskedArray(X))
    assert not result.mask.any()
    close(result.data, tiled(X))
    assert fs.sliced(np.abs, SLICERS["gaussian"]).verify(np.ma.MaskedArray(X, ALL)) < 1e-6


def test_gradients_pass_the_real_cells_only():
    x = torch.tensor(with_value(np.nan), requires_grad=True)
    fs.sliced(lambda piece: 3 * piece, SLICERS["gaussian"], nodata=np.nan, gradients=True)(x).sum().backward()
    close(x.grad, 3.0 * ~ALL)


def test_ids_are_0_and_boxes_are_found_as_usual(tmp_path):
    picture = np.zeros((40, 36), "float32")
    picture[20:28, 5:15] = picture[3:9, 22:30] = 1
    x = np.ma.MaskedArray(np.where(HOLES, 1, picture), HOLES)
    tiled = fs.sliced(lambda p: ndimage.label(p)[0], [fs.HaloSlicer((8, 8), 2, unslice=None), fs.InstanceUnslicer()])
    result = tiled(x)
    assert result.max() == 2
    same(tiled.store(tmp_path / "ids.npy", x, memory="100kB")[...], result.filled(0))


def raster(values, nodata):
    return xr.DataArray(values, dims=("band", "y", "x"), attrs={"_FillValue": nodata})


BY_NAME = {"y": 8, "x": 8}


@pytest.mark.parametrize(
    ("dtype", "nodata", "model", "options", "declared"),
    [
        ("float32", -9999, blur, {}, -9999),
        ("uint16", 0, lambda x: x / 2, {}, np.nan),
        ("uint16", 0, lambda x: x + 1, {}, 0),
        ("uint16", 0, lambda x: (x[:1] > 50).astype("uint8"), {}, 255),
        ("int16", -1, lambda x: (x[:1] > 50).astype("int8"), {}, -1),
        ("float32", -9999, lambda x: (x[:1] > 50).astype("uint8"), {"fill": 9}, 9),
    ],
)
def test_a_rasters_result_declares_a_value_that_no_real_cell_has(dtype, nodata, model, options, declared):
    values = np.where(HOLES, nodata, noise(2, 40, 36, dtype="int16") + 1).astype(dtype)
    result = fs.sliced(model, fs.SlidingSlicer(BY_NAME, **options))(raster(values, nodata))
    np.testing.assert_equal(result.attrs["nodata"], declared)
    expected = fs.sliced(model, fs.SlidingSlicer(WINDOW))(np.where(HOLES, 0, values).astype(dtype))
    close(result.values, np.where(HOLES, declared, expected))


def test_in_a_picture_a_pixel_has_no_data_only_if_every_band_says_so():
    values = np.where(HOLES, 255, noise(3, 40, 36, dtype="uint8")).astype("uint8")
    values[0, 25, 25] = 255
    result = fs.sliced(lambda x: x[:1] / 1, fs.SlidingSlicer(BY_NAME))(raster(values, 255))
    close(result.values[0], np.where(HOLES, np.nan, values[0]))


def test_nan_in_an_ordinary_variable_from_a_file_is_left_to_the_model():
    x = raster(with_value(np.nan), np.nan)
    same(fs.sliced(lambda p: np.nan_to_num(p, nan=4), fs.SlidingSlicer(BY_NAME))(x).values, with_value(4))


class Centred(fs.Plan):
    def __len__(self):
        return 1

    def window(self, index):
        return (slice(0, 2), slice(0, 40), slice(0, 36))

    def cut(self, array, index):
        return array[self.window(index)] * 1


class Centring(fs.Slicer):
    def _plan(self, context):
        return Centred()

    _merger = fs.ConcatSlicer(1)._merger


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (lambda x: fs.sliced(np.mean, [fs.ConcatSlicer(1, unslice=()), fs.MeanUnslicer(0)])(x), "cannot leave out"),
        (lambda x: fs.sliced(abs, Centring())(x), "no telling where"),
        (lambda x: fs.sliced(lambda p: p > 0, fs.SlidingSlicer(BY_NAME))(raster(x.filled(9), 9)), "no value to spare"),
        (
            lambda x: fs.sliced(lambda p: p * 0 + 9, fs.SlidingSlicer(BY_NAME))(raster(x.filled(9), 9)),
            "real cells with",
        ),
        (lambda x: fs.sliced(abs, fs.ConcatSlicer(1), nodata={"y": 0})(X), "nodata has an entry"),
        (lambda x: fs.sliced(abs, fs.ConcatSlicer(1), nodata=0)({"a": X}), "needs one array"),
        (lambda x: fs.layerwise(torch.nn.Conv2d(2, 1, 1))(raster(x.filled(9), 9)), "`sliced` leaves such cells out"),
    ],
)
def test_refusals(run, message):
    with pytest.raises(fs.SlicingError, match=message):
        run(np.ma.MaskedArray(X, ALL))


@pytest.mark.parametrize("nested", [False, True])
def test_skip_sees_what_the_model_would(nested):
    windows = fs.SlidingSlicer((4,), skip=lambda piece: not (piece & 7).max() > 0)
    slicer = fs.NestedSlicer(fs.ConcatSlicer(8), windows) if nested else windows
    result = fs.sliced(lambda piece: piece + 1, slicer)(np.ma.masked_less(np.arange(8), 1))
    assert result.tolist() == [None, 2, 3, 4, 5, 6, 7, 8]
    tiled = fs.sliced(lambda piece: piece + 1, slicer, nodata=-8)
    for _ in range(2):
        assert tiled(np.array([-8, 1, 2, 3, -8, 0, 0, 0])).tolist() == [0, 2, 3, 4, 0, 0, 0, 0]
    sent = cloudpickle.loads(cloudpickle.dumps(tiled.lazy(np.ma.masked_less(np.arange(16), 9))))
    assert sent[9:].tolist() == list(range(10, 17))


def test_a_stack_of_pieces_cannot_show_them():
    with pytest.raises(fs.SlicingError, match="StackUnslicer cannot leave out"):
        fs.sliced(np.abs, [fs.ConcatSlicer(4), fs.StackUnslicer()])(np.ma.masked_less(np.arange(12.0), 5))


class LeftAndRight(fs.Slicer):
    def _slice_batch(self, batch):
        return [batch[..., :4], batch[..., 4:]]

    def _unslice_batch(self, slices, key):
        return np.concatenate(slices, -1)


@pytest.mark.parametrize("fill", [-9999, np.nan])
@pytest.mark.parametrize("is_stored", [False, True])
@pytest.mark.parametrize("caller", ["layerwise", "Network", "plain hooks", "nest"])
def test_a_result_with_holes_is_refused_where_they_cannot_be_left_out(caller, is_stored, fill, tmp_path):
    x, windows = np.arange(64, dtype="float32").reshape(1, 1, 8, 8), {"window_size": (..., 4, 4)}
    first, model = fs.sliced(np.abs, fs.SlidingSlicer(**windows, fill=fill)), torch.nn.ReLU()
    network = fs.Network([fs.ModelOp(model, "x", "y")], slicers=fs.SlidingSlicer(**windows, slice="x", unslice="y"))
    second = {
        "layerwise": fs.layerwise(model),
        "Network": lambda own: network.transform({"x": own}, "infer")["y"],
        "plain hooks": fs.sliced(np.abs, LeftAndRight()),
        "nest": lambda own: fs.sliced(lambda parts: parts["a"], fs.SlidingSlicer(**windows))({"a": own}),
    }[caller]
    inputs = np.ma.MaskedArray(x), np.ma.masked_equal(x, 61)
    whole, holed = (
        first.store(tmp_path / f"{n}.zarr", own) if is_stored else first.lazy(own) for n, own in enumerate(inputs)
    )
    same(np.asarray(second(whole)), x)
    with pytest.raises(fs.SlicingError, match="cells with its nodata value"):
        second(holed)
