"""`Sliced.lazy`."""

import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import dask.array
import numpy as np
import pytest
import torch
import xarray as xr
import zarr
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices

import fe_slicing as fs
from tests.slicer.public_windows import Listed
from tests.store.test_cluster import client  # noqa: F401
from tests.support import Halves, Recorder, close, every_backend, identity, in_numpy, noise, same

WINDOWS = fs.SlidingSlicer((-1, 8, 6), overlap=0.5, unslice_mode="gaussian")


class Shuffled(fs.SlidingSlicer):
    def _plan(self, context):
        boxes = [[(0, 3), (y, y + 9), (x, x + 7)] for y in range(0, 21, 5) for x in range(0, 19, 6)]
        return Listed(boxes[::-1] if self.mode else boxes)


def uneven(x):
    return x.cumsum(-1) + x.sum((-2, -1), keepdims=True)


class Counter:
    def __init__(self, fn=uneven):
        self.fn, self.calls = fn, 0

    def __call__(self, x):
        self.calls += 1
        return self.fn(x)


SLICERS = [
    WINDOWS,
    fs.SlidingSlicer((-1, 8, 6), 5, "mirror", finish=lambda scores: scores.argmax(0, keepdims=True)),
    fs.SlidingSlicer((-1, 4, 4), 6, "drop", fill=-1),
    fs.SlidingSlicer((-1, 8, 6), 5, skip=lambda piece: bool(piece[0, 0, 0] > 0), fill=7),
    fs.MaskedSlicer(WINDOWS, np.eye(7)),
    fs.HaloSlicer((-1, 8, 8), 2),
    fs.AxisSlicer(1),
    fs.ConcatSlicer(1),
    fs.ConcatSlicer(50, axis=2),
    fs.NestedSlicer(fs.ConcatSlicer(2), WINDOWS),
    fs.NestedSlicer(WINDOWS, fs.FlipSlicer(-1)),
    Shuffled((-1, 9, 7)),
    Shuffled((-1, 9, 7), mode="infer"),
]


@pytest.mark.parametrize("slicer", SLICERS)
@given(
    st.lists(basic_indices((3, 29, 25), allow_newaxis=True), min_size=1, max_size=6),
    st.sampled_from([{}, {"memory": "70kB"}, {"slices_per_call": 3, "join": "concat", "workers": 2}]),
)
def test_any_reads_in_any_order_equal_the_plain_call(slicer, indices, options):
    x, options = noise(3, 29, 25), {} if "join" in options and isinstance(slicer, fs.AxisSlicer) else options
    lazy, expected = fs.sliced(uneven, slicer, **options).lazy(x), fs.sliced(uneven, slicer)(x)
    assert (lazy.shape, lazy.dtype, lazy.ndim, len(lazy)) == (expected.shape, expected.dtype, 3, len(expected))
    for index in indices if expected.shape == x.shape else [np.s_[0, 9:], np.s_[:, 2:20:3, ::-1], ...]:
        assert type(lazy[index]) is type(expected[index])
        close(lazy[index], expected[index])


@pytest.mark.parametrize("slicer", SLICERS[:6] + SLICERS[10:12])
@pytest.mark.parametrize("rows", [1, 5, 11, 29])
def test_read_in_order_it_runs_each_piece_once(slicer, rows):
    x, plain, model = noise(3, 29, 25), Recorder(uneven), Recorder(uneven)
    lazy, expected = fs.sliced(model, slicer).lazy(x), fs.sliced(plain, slicer)(x)
    assert len(model.calls) == 1
    for start in range(0, 29, rows):
        close(lazy[:, max(0, start - 1) : start + rows], expected[:, max(0, start - 1) : start + rows])
    same(np.stack(model.calls), np.stack(plain.calls))


def test_it_computes_only_what_is_asked_for():
    lazy = fs.sliced(model := Counter(), fs.SlidingSlicer((32, 32), overlap=0.5)).lazy(noise(2000, 2000))
    lazy[1000:1005, 1500:1502]
    assert model.calls == 1 + 2 * 2
    lazy[1001, 1500], lazy[:0], lazy[5:5, ::3]
    assert model.calls == 1 + 2 * 2
    lazy[100::1000, 100::1000]
    assert model.calls == 1 + 2 * 2 + 4 * 2 * 2


def test_indices_of_numpy():
    lazy, expected = (tiled := fs.sliced(uneven, WINDOWS)).lazy(x := noise(3, 29, 25)), tiled(x)
    for index in [np.s_[[2, 0], ..., [3, -1]], np.s_[:, expected[0] > 1], np.s_[1, [], 2], np.s_[np.int64(1), True]]:
        close(lazy[index], expected[index])
    close(np.asarray(lazy, "float64"), expected.astype("float64"))
    for wrong in (np.s_[3], np.s_[0, 0, 0, 0], np.s_[0.5], np.s_[:, [29]]):
        with pytest.raises(IndexError):
            lazy[wrong]


@every_backend
def test_several_outputs_share_their_calls(backend):
    model = Counter(in_numpy(lambda x: {"half": x[:, ::2, ::2], "both": (x, -x), "unused": x}, backend))
    slicers = [fs.SlidingSlicer((-1, 8, 8), 4, scale={"half": 0.5}), fs.DropUnslicer("unused")]
    lazy = fs.sliced(model, slicers).lazy(fs.to_tensor(x := noise(2, 28, 24), backend))
    assert list(lazy) == ["half", "both"]
    for row in range(0, 28, 4):
        close(lazy["half"][:, row // 2 : row // 2 + 2], x[:, row : row + 4 : 2, ::2])
        close(lazy["both"][1][:, row : row + 4], -x[:, row : row + 4])
    assert model.calls == 6 * 5
    assert type(lazy["both"][0][0]) is np.ndarray


class Ramp:
    """A long input that takes no memory."""

    def __init__(self, shape):
        self.shape, self.dtype = shape, np.dtype("float32")

    def __getitem__(self, index):
        rows, columns = (
            np.arange(*part.indices(length), dtype="float32") for part, length in zip(index, self.shape, strict=True)
        )
        return np.sin(rows[:, None] + 3 * columns)


@pytest.mark.parametrize("way", ["mean", "store", "lazy"])
def test_a_second_stage_runs_each_piece_once_in_flat_memory(way, tmp_path):
    def two_stages(length):
        one, two = Counter(np.square), Counter(np.negative)
        first = fs.sliced(one, fs.SlidingSlicer((256, 256), overlap=0.5, unslice_mode="gaussian"))
        tiles = [fs.HaloSlicer((200, 200), 8)] if way != "mean" else [fs.ConcatSlicer(100), fs.MeanUnslicer()]
        second, x = (
            fs.sliced(two if way != "mean" else lambda x: two(x).mean(), tiles),
            Ramp((length, 512)),
        )
        tracemalloc.start()
        try:
            lazy = first.lazy(x)
            if way == "lazy":
                result = second.lazy(lazy)
                for start in range(0, length, 150):
                    close(result[start : start + 150], -(x[start : start + 150, :] ** 2))
            else:
                result = second(lazy) if way == "mean" else second.store(tmp_path / f"{length}.zarr", lazy)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        assert one.calls <= (1.1 if way == "lazy" else 1) * len(first.plan(x))
        assert two.calls == len(second.plan(x))
        close(
            result if way == "mean" else result[-300:],
            (lambda y: y.mean() if way == "mean" else y[-300:])(-(x[:, :] ** 2)),
        )
        return peak

    two_stages(200)  # It imports what is needed.
    assert two_stages(250_000 if way == "store" else 100_000) < 1.25 * two_stages(25_000 if way == "store" else 10_000)


def test_dask_and_threads(client, tmp_path):  # noqa: F811
    lazy, expected = (
        (tiled := fs.sliced(np.square, fs.SlidingSlicer((32, 32), 24))).lazy(x := noise(700, 300)),
        tiled(x),
    )
    close(dask.array.from_array(lazy).compute(scheduler="threads"), expected)
    close(dask.array.from_array(lazy, chunks=(100, 70)).compute(scheduler="threads"), expected)
    with ThreadPoolExecutor(8) as pool:
        starts = np.random.default_rng(0).integers(0, 600, 40).tolist()
        for start, part in zip(starts, pool.map(lambda start: lazy[start : start + 90, 17:], starts), strict=True):
            close(part, expected[start : start + 90, 17:])
    close(pickle.loads(pickle.dumps(lazy))[5:60], expected[5:60])
    close(
        fs.sliced(np.negative, fs.HaloSlicer((99, 99), 1)).store(tmp_path / "a.zarr", lazy, client=client)[:], -expected
    )


def test_a_failed_read_can_be_made_again():
    model = Counter(lambda x: 1 / 0 if model.calls == 12 else uneven(x))
    lazy = fs.sliced(model, WINDOWS).lazy(x := noise(3, 29, 25))
    with pytest.raises(ZeroDivisionError):
        lazy[:]
    close(lazy[:], fs.sliced(uneven, WINDOWS)(x))


def test_what_is_read_is_the_readers_own():
    lazy = fs.sliced(identity, fs.ConcatSlicer(4)).lazy(x := np.arange(9.0))
    lazy[:4][:] = -1
    same(lazy[:4], x[:4])


def test_the_modes_of_its_making_hold_in_any_thread():
    net = torch.nn.Linear(4, 4).eval()
    with torch.autocast("cpu", torch.bfloat16):
        lazy, expected = fs.sliced(net, fs.ConcatSlicer(2)).lazy(x := torch.rand(8, 4)), net(x).detach()
    with ThreadPoolExecutor(1) as pool:
        same(pool.submit(np.asarray, lazy).result(), expected.float().numpy())


def test_windows_by_name():
    raster = xr.DataArray(noise(30, 20), dims=("y", "x"))
    same(fs.sliced(identity, fs.HaloSlicer({"x": 8, "y": 8}, 1)).lazy(raster)[3:20], raster.values[3:20])


def test_store_does_not_write_over_the_input_of_an_earlier_stage(tmp_path):
    tiled, x = fs.sliced(np.negative, fs.HaloSlicer((4,), 1)), zarr.create_array(tmp_path / "x.zarr", data=noise(20))
    with pytest.raises(fs.SlicingError, match="over the input"):
        tiled.store(tmp_path / "x.zarr", tiled.lazy(x), overwrite=True)


@pytest.mark.parametrize(
    ("slicers", "message"),
    [
        (Halves(), "lazy cannot use Halves"),
        ([fs.ConcatSlicer(2), fs.MeanUnslicer()], "lazy cannot use MeanUnslicer.*a plain call"),
        ([fs.HaloSlicer((4,), 1), fs.InstanceUnslicer()], "no id is final.*store"),
    ],
)
def test_what_cannot_be_lazy_is_refused(slicers, message):
    with pytest.raises(fs.SlicingError, match=message):
        fs.sliced(identity, slicers).lazy(np.arange(12))


def test_a_thin_read_keeps_to_the_budget_and_runs_only_what_it_needs():
    x, gains = noise(1, 40_000, 16), np.arange(24, dtype="float32").reshape(-1, 1, 1)
    lazy = fs.sliced(model := Counter(lambda x: x * gains), fs.SlidingSlicer((-1, 200, 16)), memory="4MB").lazy(x)
    close(lazy[3, [0, -1], 5], 3 * x[0, [0, -1], 5])
    assert model.calls == 2
    tracemalloc.start()
    try:
        close(lazy[3, :, 5], 3 * x[0, :, 5])
        assert tracemalloc.get_traced_memory()[1] < 4e6
    finally:
        tracemalloc.stop()
    with pytest.raises(TypeError, match="Index it first"):
        lazy == 1  # noqa: B015


def test_auto_joins_pieces():
    x, model = noise(64, 8), Counter(np.negative)
    close(fs.sliced(model, fs.ConcatSlicer(1), slices_per_call="auto", join="concat").lazy(x)[...], -x)
    assert model.calls == 2


def test_columns_that_were_let_go_are_computed_again():
    tiled = fs.sliced(model := Counter(uneven), fs.SlidingSlicer((-1, 16, 16), 8), memory="100kB")
    expected, lazy = tiled(x := noise(1, 64, 3000)), tiled.lazy(x)
    close(lazy[:, :16], expected[:, :16])
    model.calls = 0
    close(lazy[:, :16, :64], expected[:, :16, :64])
    assert model.calls > 0
    close(lazy[:, 16:], expected[:, 16:])
