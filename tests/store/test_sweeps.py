"""Each piece runs once and in order, in `store` and with `memory`."""

import numpy as np
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st

import fe_slicing as fs
from tests.merge.scenes import blobs, label
from tests.store.test_bounded import in_smallest_blocks, least_memory
from tests.store.test_lazy import SLICERS, WINDOWS, Counter, uneven
from tests.store.test_results import smallest_budget
from tests.store.test_resume import both_formats
from tests.support import Lazy, Recorder, close, every_backend, in_numpy, noise, same


@both_formats
@pytest.mark.parametrize("slicer", SLICERS)
@pytest.mark.parametrize("slices_per_call", [1, 3])
def test_store_makes_the_calls_of_a_plain_call(tmp_path, name, slicer, slices_per_call):
    x, stored, plain = noise(3, 29, 25), Recorder(uneven), Recorder(uneven)
    result = fs.sliced(stored, slicer, slices_per_call=slices_per_call, join="concat").store(tmp_path / name, Lazy(x))
    close(np.array(result[...]), fs.sliced(plain, slicer, slices_per_call=slices_per_call, join="concat")(x))
    assert [call.tobytes() for call in stored.calls] == [call.tobytes() for call in plain.calls]


@pytest.mark.parametrize("shape", [(128, 128, 75), (75, 128, 128)])
def test_a_volume_that_is_larger_than_the_budget_takes_one_call_for_each_window(tmp_path, shape):
    tiled = fs.sliced(model := Counter(np.negative), fs.SlidingSlicer((24, 24, 24), overlap=0.5))
    close(np.array(tiled.store(tmp_path / "out.npy", x := noise(*shape), memory="3.2MB")), -x)
    assert model.calls == 600


@pytest.mark.parametrize("slicer", [fs.HaloSlicer((8, 8, 8), 1), fs.SlidingSlicer((10, 10, 10), 8)])
def test_ids_take_one_call_for_each_tile(tmp_path, slicer):
    tiled = fs.sliced(model := Counter(label), [slicer, fs.InstanceUnslicer(threshold=0)])
    same(np.array(tiled.store(tmp_path / "out.npy", mask := blobs((24, 40, 40)))), label(mask))
    assert model.calls == 75


@pytest.mark.parametrize("way", ["store", "memory", "lazy"])
def test_a_model_may_keep_state(tmp_path, way):
    def running_sum(x):
        total[0] = (result := total[0] + x.cumsum(1))[:, -1:]
        return result

    total, x = [0], noise(1, 400, dtype="float64")
    tiled = fs.sliced(running_sum, fs.ConcatSlicer(50, axis=1), memory="4kB")
    close(
        np.array(
            tiled.store(tmp_path / "y.npy", x) if way == "store" else tiled(x) if way == "memory" else tiled.lazy(x)
        ),
        x.cumsum(1),
    )


def test_a_budget_below_one_band_repeats_only_the_borders_of_columns():
    tiled = fs.sliced(model := Counter(), fs.SlidingSlicer((16, 16), overlap=0.5))
    expected, pieces, model.calls = tiled(x := noise(400, 4000)), model.calls, 0
    close(tiled.store(np.empty_like(x), x, memory="100kB"), expected)
    assert pieces < model.calls < 1.03 * pieces


class Order(fs.Slicer):
    """A plugin that shows which results it got, and when."""

    def _unslice_batch(self, slices, key):
        return np.stack(slices)


every_unslicer = pytest.mark.parametrize(
    "unslicer",
    [
        fs.MeanUnslicer("other"),
        fs.MeanUnslicer("other", weight="weight"),
        fs.SumUnslicer("other"),
        fs.MaxUnslicer("other"),
        fs.MinUnslicer("other"),
        fs.StackUnslicer("other"),
        fs.ConcatUnslicer("other"),
        Order(unslice="other"),
    ],
)


@every_unslicer
@pytest.mark.parametrize("options", [{}, {"slices_per_call": 3, "join": "concat", "workers": 2}])
def test_an_unslicer_counts_each_piece_once_and_in_order_though_columns_repeat_some(unslicer, options):
    model = Counter(lambda x: {"map": uneven(x), "other": x.sum((1, 2)), "weight": abs(x[:, 0, 0])})
    slicers = [fs.SlidingSlicer((-1, 16, 16), 8, "constant", finish=abs), unslicer, fs.DropUnslicer("weight")]
    expected = fs.sliced(model, slicers, **options)(x := noise(1, 40, 1500, dtype="float64"))
    once, model.calls = model.calls, 0
    result = fs.sliced(model, slicers, memory="150kB", **options)(x)
    assert model.calls > once + 1
    for key, value in expected.items():
        close(result[key], value)


def test_slicers_side_by_side_are_stored_in_the_same_blocks():
    def tiled(coarse):
        slicers = [fs.SlidingSlicer((8, 8), 4, "constant", slice=0), fs.SlidingSlicer(*coarse, "constant", slice=1)]
        return fs.sliced(lambda a, b: (a + b.sum(), b * a.sum()), slicers)

    x, y, halved = noise(40, 48, dtype="float64"), noise(20, 24, dtype="float64"), tiled([(4, 4), 2])
    out = np.empty_like(x), np.empty_like(y)
    halved.store(out, x, y, memory=smallest_budget(halved, out, x, y))
    for stored, expected in zip(out, halved(x, y), strict=True):
        close(stored, expected)
    with pytest.raises(fs.SlicingError, match="overlap alike"):
        tiled([(1, 1), 1]).store((out[0], np.empty((9, 11))), x, y[:9, :11])


@every_unslicer
@given(st.sampled_from([1, 3]), st.sampled_from([1, 2]), st.integers(1, 3))
def test_memory_with_every_unslicer(unslicer, slices_per_call, workers, times):
    def model(x):
        return {"map": uneven(x), "other": x.sum((1, 2)), "weight": abs(x[:, 0, 0])}

    slicers = [fs.SlidingSlicer((-1, 8, 6), 4, "constant"), unslicer, fs.DropUnslicer("weight")]
    x, options = noise(1, 28, 42), {"slices_per_call": slices_per_call, "workers": workers}
    memory = times * int(least_memory(model, slicers, x, **options).replace("kB", "000").replace("B", ""))
    result, expected = fs.sliced(model, slicers, memory=memory, **options)(x), fs.sliced(model, slicers)(x)
    assert list(result) == ["map", "other"]
    for key, value in expected.items():
        close(result[key], value)


@pytest.mark.parametrize("has_map", [False, True])
def test_memory_with_boxes_and_points(has_map):
    def model(x):
        points = np.argwhere(x > 2)
        return {"points": points, "boxes": np.c_[points, points + 1], **({"map": -x} if has_map else {})}

    unslicers = [fs.PointUnslicer("points", format="ij"), fs.BoxUnslicer("boxes", format="ijij")]
    slicers, x = [fs.SlidingSlicer((16, 16), 8), *unslicers], noise(60, 70)
    result, expected = in_smallest_blocks(model, slicers, x), fs.sliced(model, slicers)(x)
    assert len(expected["points"]) == len(expected["boxes"]) == (x > 2).sum()
    for key, value in expected.items():
        same(result[key], value)


def test_memory_with_pieces_that_are_all_skipped_or_give_text():
    slicers = [fs.SlidingSlicer((4,), skip=lambda piece: True, fill=3), fs.SumUnslicer(1)]
    result = in_smallest_blocks(lambda x: (x, x.sum()), slicers, np.ones(12))
    assert (result[0].tolist(), result[1]) == ([3] * 12, 0)
    result = in_smallest_blocks(lambda x: (-x, list(map(str, x))), fs.ConcatSlicer(2), np.arange(5))
    assert (result[0].tolist(), result[1]) == ([0, -1, -2, -3, -4], list("01234"))


@every_backend
def test_nested_outputs(backend, tmp_path):
    model = in_numpy(lambda x: {"a": (uneven(x), {"peak": x.max((1, 2)), "none": None}), "b": -x}, backend)
    slicer = fs.SlidingSlicer((-1, 8, 6), overlap=0.5, unslice_mode={("a", 1, "peak"): "grid"})
    expected = fs.sliced(model, slicer)(x := fs.to_tensor(noise(3, 29, 25), backend))
    out = {"a": (tmp_path / "a.zarr", {"peak": tmp_path / "peak.npy"}), "b": np.empty(x.shape, "float32")}
    bounded, stored = in_smallest_blocks(model, slicer, x), fs.sliced(model, slicer).store(out, x)
    assert (bounded["a"][1]["none"], type(bounded["a"][0])) == (None, type(x))
    for result in (bounded, stored):
        close(result["a"][0][...], expected["a"][0])
        close(result["a"][1]["peak"], expected["a"][1]["peak"])
        close(result["b"], expected["b"])


def test_a_model_that_reuses_its_output_buffer(tmp_path):
    buffer, x = np.empty((3, 8, 6), "float32"), noise(3, 29, 25)
    close(fs.sliced(lambda piece: np.negative(piece, buffer), WINDOWS).store(tmp_path / "out.zarr", x)[...], -x)


@pytest.mark.parametrize("kind", [np.asarray, Lazy, lambda table: zarr.array(table, chunks=(16, 16))])
def test_a_resume_compares_every_cell_of_an_uncut_array(tmp_path, kind):
    tiled, table = fs.sliced(lambda x, table: -x, fs.ConcatSlicer(2)), noise(100, 100)
    options = {"memory": "64kB", "resume": True}
    for equal in (table, table.copy()):
        same(tiled.store(tmp_path / "y.npy", np.arange(6), kwargs={"table": kind(equal)}, **options), -np.arange(6))
    table[77, 31] += 1
    with pytest.raises(fs.SlicingError, match="the input 'table' was"):
        tiled.store(tmp_path / "y.npy", np.arange(6), kwargs={"table": kind(table)}, **options)
