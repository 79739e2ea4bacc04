"""`resampled`, against torch's `interpolate`."""

import itertools
import pickle
import tracemalloc

import dask.array as da
import numpy as np
import pytest
import torch
import xarray as xr
import zarr
from hypothesis import given
from hypothesis import strategies as st
from monai.data import MetaTensor

import fe_slicing as fs
from fe_slicing.store import _resampled
from tests.support import Lazy, Recorder, close, every_backend, noise, same


def by_torch(x, lengths, modes):
    """One axis at a time, so that each may have its own mode. `x` has channels first."""
    x = torch.from_numpy(x)
    for axis, (length, mode) in enumerate(zip(lengths, modes, strict=True), 1):
        rows = x.movedim(axis, -1)
        flat = torch.nn.functional.interpolate(
            rows.reshape(1, -1, rows.shape[-1]), length, mode="nearest-exact" if mode == "nearest" else "linear"
        )
        x = flat.reshape(*rows.shape[:-1], length).movedim(-1, axis)
    return x.numpy()


def labels(scores):
    return scores.argmax(0, keepdims=True).astype("uint8")


@pytest.fixture(params=[1 << 18, 50])
def _tiles(request, monkeypatch):
    monkeypatch.setattr(_resampled, "_TILE_VALUES", request.param)


@pytest.mark.usefixtures("_tiles")
@pytest.mark.parametrize("mode", ["linear", "nearest"])
@pytest.mark.parametrize("lengths", [(31,), (4, 23), (20, 3, 11), (7, 9, 5)])
def test_it_equals_torch_in_one_call(lengths, mode):
    x = noise(3, *(7, 9, 6)[: len(lengths)])
    name = "nearest-exact" if mode == "nearest" else ("linear", "bilinear", "trilinear")[len(lengths) - 1]
    expected = torch.nn.functional.interpolate(torch.from_numpy(x)[None], lengths, mode=name)[0]
    close(np.asarray(fs.resampled(x, (-1, *lengths), mode=mode)), expected)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_nearest_at_every_ratio(dtype):
    """Where a centre lies just between two cells, torch's own choice differs a little from processor to processor."""
    alike = []
    for old, new in itertools.product(range(1, 49), range(1, 100)):
        x = np.arange(old, dtype=dtype)[None]
        differs = (fs.resampled(x, (-1, new), mode="nearest")[...] != by_torch(x, [new], ["nearest"]))[0]
        assert not ((2 * np.flatnonzero(differs) + 1) * old % (2 * new)).any()
        alike.append(not differs.any())
    assert np.mean(alike) > 0.995


@given(st.lists(st.tuples(st.integers(1, 12), st.integers(1, 30), st.booleans()), min_size=1, max_size=3), st.data())
def test_any_index_of_any_modes(axes, data):
    x, lengths = noise(2, *(old for old, *_ in axes)), [new for _, new, _ in axes]
    modes = ["linear" if is_linear else "nearest" for *_, is_linear in axes]
    lazy, expected = fs.resampled(x, (..., *lengths), mode=modes), by_torch(x, lengths, modes)
    for _ in range(3):
        index = tuple(data.draw(st.slices(n) | st.integers(0, n - 1)) for n in expected.shape)
        close(lazy[index], expected[index])


@pytest.mark.usefixtures("_tiles")
def test_channels_may_come_last_and_finish_may_change_them():
    x = noise(9, 7, 4)
    lazy = fs.resampled(x, (20, 15, -1), finish=lambda s: s[..., 1:] * s[..., :1])
    whole = np.moveaxis(by_torch(np.moveaxis(x, -1, 0), (20, 15), ["linear"] * 2), 0, -1)
    assert (lazy.shape, lazy.dtype) == ((20, 15, 3), "float32")
    close(lazy[3:, ::2, 1:], (whole[..., 1:] * whole[..., :1])[3:, ::2, 1:])


@every_backend
def test_finish_gets_the_sources_kind(backend):
    x, kinds = noise(2, 5, 6), set()
    source = fs.to_tensor(x, backend)
    lazy = fs.resampled(source, (-1, 9, 4), finish=lambda s: kinds.add(type(s)) or s * 2)
    close(lazy[...], 2 * by_torch(x, (9, 4), ["linear"] * 2))
    assert kinds == {type(source)}


@pytest.mark.parametrize(
    ("dtype", "mode", "expected"),
    [
        ("int16", "linear", "float32"),
        ("uint8", "nearest", "uint8"),
        ("float16", "linear", "float16"),
        ("bool", "nearest", "bool"),
    ],
)
def test_dtypes(dtype, mode, expected):
    x = noise(1, 6, 5, dtype=dtype)
    result = fs.resampled(x, (-1, 9, 9), mode=mode)[...]
    assert result.dtype == expected
    close(result.astype("float32"), by_torch(x.astype("float32"), (9, 9), [mode] * 2), 2e-3)


def test_over_a_lazy_result_each_piece_runs_once_and_only_a_band_of_scores_exists():
    gains, peaks = noise(16, 1, 1, 1), []
    for length in (40, 400):
        x, model = noise(1, length, 16, 16), Recorder(lambda piece: np.sin(piece * gains * 3))
        tiled = fs.sliced(model, fs.SlidingSlicer((-1, 8, 16, 16), overlap=0.5), memory="2MB")
        result = np.asarray(fs.resampled(tiled.lazy(x), (-1, 2 * length + 3, 21, 19), finish=labels))
        assert len(model.calls) == len(tiled.plan(x))
        expected = labels(by_torch(tiled(x), result.shape[1:], ["linear"] * 3))
        assert (result == expected).mean() > 0.9999
        lazy = fs.resampled(fs.sliced(model.fn, tiled._slicers).lazy(x), (-1, *result.shape[1:]), finish=labels)
        tracemalloc.start()
        np.asarray(lazy)
        peaks.append(tracemalloc.get_traced_memory()[1] - result.nbytes)
        tracemalloc.stop()
    assert peaks[1] < 1.5 * peaks[0]


@pytest.mark.usefixtures("_tiles")
def test_a_lazy_source_is_read_once():
    source = Lazy(noise(2, 30, 8))
    lazy = fs.resampled(source, (-1, 70, 11))
    source.reads.clear()
    np.asarray(lazy)
    assert sum(source.reads) == 2 * 30 * 8


def test_it_is_an_input_to_dask_to_sliced_and_to_pickle(tmp_path):
    x = noise(1, 20, 12)
    lazy = fs.resampled(zarr.create_array(tmp_path / "x.zarr", data=x, chunks=(1, 6, 5)), (-1, 33, 9))
    expected = by_torch(x, (33, 9), ["linear"] * 2)
    close(da.from_array(lazy, chunks=(1, 10, 4)).compute(), expected)
    close(fs.sliced(abs, fs.SlidingSlicer((-1, 8, 8)))(lazy), abs(expected))
    close(pickle.loads(pickle.dumps(lazy))[...], expected)


def test_store_resumes_and_keeps_a_scans_place(tmp_path):
    affine = torch.tensor([[0, -2, 0, 9], [1.5, 0, 0, -4], [0, 0, 5, 1], [0, 0, 0, 1.0]])
    lazy = fs.resampled(MetaTensor(torch.from_numpy(noise(1, 10, 8, 6)), affine), (-1, 20, 8, 2))
    for _ in range(2):
        result = lazy.store(tmp_path / "out.zarr", resume=True, job="one")
    same(result[...], lazy[...])
    close(
        np.array(result.attrs["affine"]),
        affine @ torch.tensor([[0.5, 0, 0, -0.25], [0, 1, 0, 0], [0, 0, 3, 1], [0, 0, 0, 1]]),
    )


@pytest.mark.parametrize("kind", ["masked", "declared"])
def test_no_data_does_not_leak(kind):
    holes = np.zeros((1, 6, 6), bool)
    holes[:, :2] = holes[:, 4, 3] = True
    x = np.where(holes, -9999, 5).astype("float32")
    source = np.ma.MaskedArray(x, holes) if kind == "masked" else xr.DataArray(x, attrs={"nodata": -9999})
    lazy = fs.resampled(source, (-1, 12, 18))
    close(lazy[...], np.where(holes.repeat(2, 1).repeat(3, 2), lazy.nodata, 5))
    same(fs.sliced(abs, fs.ConcatSlicer(5, axis=1))(lazy).mask, holes.repeat(2, 1).repeat(3, 2))


def test_a_shape_by_name():
    x = xr.DataArray(noise(2, 5, 6), dims=("band", "y", "x"))
    same(fs.resampled(x, {"x": 9, "y": 3})[...], fs.resampled(x.values, (-1, 3, 9))[...])


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((noise(2, 4), (8,)), {}, "one for each axis"),
        ((noise(2, 4), (-1, -1)), {}, "at least one axis"),
        ((noise(2, 4), (-1, 0)), {}, "at least 1"),
        ((noise(2, 4), (10**7, 10**7)), {}, "limit"),
        ((noise(2, 4), {"x": 3}), {}, "by position"),
        ((noise(2, 4), (-1, 8)), {"mode": "trilinear"}, "linear"),
        ((noise(2, 4), (-1, 8)), {"finish": lambda s: s.argmax(0)}, "keepdims"),
        (("scan.nii", (-1, 8)), {}, "array of numbers"),
    ],
)
def test_refusals(arguments, options, message):
    with pytest.raises((fs.SlicingError, TypeError), match=message):
        fs.resampled(*arguments, **options)


def test_a_finish_that_hides_nan_or_filters_is_refused():
    x = noise(3, 40, 30)
    with pytest.raises(fs.SlicingError, match="cell by cell"):
        fs.resampled(x, (-1, 600, 500), finish=lambda s: s / abs(s).max() if s.any() else s)[...]
    x[1, 20, 5] = np.nan
    with pytest.raises(fs.SlicingError, match=r"NaN at cell \[39, 9\]"):
        fs.resampled(x, (-1, 80, 60), finish=labels)[...]


def test_fill_marks_the_holes_where_no_value_is_spare():
    white = np.ma.MaskedArray(np.full(2, 255, "uint8"), [False, True])
    with pytest.raises(fs.SlicingError, match="`fill`"):
        fs.resampled(white, (4,), mode="nearest")[:]
    assert fs.resampled(white, (4,), mode="nearest", fill=0)[:].tolist() == [255, 255, 0, 0]
    assert fs.resampled(white > 0, (4,), mode="nearest", fill=0)[:].tolist() == [True, True, False, False]
    assert fs.resampled(white[:1], (2,), mode="nearest")[:].tolist() == [255, 255]
