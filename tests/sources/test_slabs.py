"""Chunked and compressed inputs: what is decoded, when, and in how much memory."""

import functools
import gzip
import itertools
import os
import threading
import tracemalloc
from collections import Counter

import dask.array
import h5py
import nibabel
import numpy as np
import pytest
import torch
import xarray
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

import fe_slicing as fs
from fe_slicing.geometry._reader import ReadOptions
from fe_slicing.kernels import _compiled
from tests.support import Halves, close, identity, noise, same


class Chunked:
    """Counts how often each chunk would be decoded."""

    def __init__(self, array, chunks):
        self.array, self.shape, self.dtype, self.chunks = array, array.shape, array.dtype, chunks
        self.decoded, self.largest, self.threads = Counter(), 0, set()

    def __getitem__(self, index):
        numbers = np.ravel_multi_index(
            [axis // size for axis, size in zip(np.indices(self.shape, sparse=True), self.chunks, strict=True)],
            self.shape,
        )
        self.decoded.update(np.unique(numbers[index]).tolist())
        self.largest = max(self.largest, self.array[index].size)
        self.threads.add(threading.current_thread())
        return self.array[index].copy()


class CountingStore(zarr.storage.WrapperStore):
    def __init__(self, store, decoded=None):
        super().__init__(store)
        self.decoded = Counter() if decoded is None else decoded

    def with_read_only(self, read_only=False):
        return CountingStore(self._store.with_read_only(read_only), self.decoded)

    async def get(self, key, prototype, byte_range=None):
        self.decoded.update([key] if "c/" in key else [])
        return await super().get(key, prototype, byte_range)


def counted(kind, x, chunks, folder):
    """A real library's array, and its decodings by chunk."""
    if kind == "dask":
        decoded = Counter()

        def decode(block, block_id=None):
            decoded[block_id] += 1
            return block

        return dask.array.from_array(x, chunks).map_blocks(decode, meta=x[:0, :0]), decoded
    xarray.DataArray(x, name="a").to_zarr(folder / "in.zarr", encoding={"a": {"chunks": chunks}}, consolidated=False)
    store = CountingStore(zarr.storage.LocalStore(folder / "in.zarr", read_only=True))
    if kind == "zarr":
        return zarr.open_array(store, path="a", mode="r"), store.decoded
    return xarray.open_zarr(store, consolidated=False, chunks={} if kind == "xarray on dask" else None).a, store.decoded


@pytest.fixture
def slab_bytes(monkeypatch):
    def limit(size):
        monkeypatch.setattr("fe_slicing.engine._function.ReadOptions", functools.partial(ReadOptions, slab_bytes=size))

    return limit


def centred(x):
    return x - x.mean()


every_source = pytest.mark.parametrize("kind", ["zarr", "dask", "xarray", "xarray on dask"])


@every_source
@pytest.mark.parametrize("per_call", [1, 5, "auto"])
def test_a_plain_call_decodes_each_chunk_once(kind, per_call, tmp_path):
    lazy, decoded = counted(kind, x := noise(50, 37, 41), (16, 16, 16), tmp_path)
    same(
        fs.sliced(np.abs, fs.SlidingSlicer((8, 8, 8), overlap=0.5, unslice_mode="max"), slices_per_call=per_call)(lazy),
        np.abs(x),
    )
    assert (len(decoded), set(decoded.values())) == (4 * 3 * 3, {1})


@every_source
def test_store_decodes_each_chunk_at_most_twice(kind, tmp_path):
    lazy, decoded = counted(kind, x := noise(50, 37, 41), (16, 16, 16), tmp_path)
    close(fs.sliced(np.abs, fs.SlidingSlicer((8, 8, 8), overlap=0.5)).store(tmp_path / "out.npy", lazy), np.abs(x))
    assert max(decoded.values()) <= 2
    assert sum(decoded.values()) <= len(decoded) + 8  # A few are sampled first, for a resume to check.


def test_a_network_and_cutting_by_hand_decode_each_chunk_once():
    windows, x = fs.SlidingSlicer((8, 8), overlap=0.5, slice="x", unslice="y"), noise(40, 30)
    close(
        fs.Network([fs.ModelOp(np.abs, "x", "y")], slicers=windows).transform(
            {"x": (a := Chunked(x, (10, 10)))}, "infer"
        )["y"],
        abs(x),
    )
    same(fs.forward_slicers([windows], {"x": (b := Chunked(x, (10, 10)))})[-1]["x"], x[-8:, -8:])
    assert set(a.decoded.values()) == set(b.decoded.values()) == {1}


class Boxes(fs.Plan):
    def __init__(self, windows):
        self.boxes = windows

    def __len__(self):
        return len(self.boxes)

    def window(self, index):
        return self.boxes[index]


class Doubled(Boxes):
    def cut(self, array, index):
        piece = array[self.window(index)]
        piece *= 2
        return piece


class Backwards(fs.SlidingSlicer):
    plan = Boxes

    def _plan(self, context):
        return self.plan(list(super()._plan(context).windows)[::-1])


@st.composite
def levels(draw, rank=3):
    size = (*(draw(st.sampled_from([-1, 3, 4, 9])) for _ in range(rank - 1)), draw(st.integers(2, 7)))
    padding = draw(st.sampled_from(["constant", "mirror", "edge", "wrap"]))
    return draw(
        st.sampled_from(
            [
                fs.SlidingSlicer(
                    size, overlap=0.5, pad_mode=draw(st.sampled_from(["cover", "spread", "partial", padding]))
                ),
                fs.SlidingSlicer(size, strides=draw(st.integers(3, 11)), pad_mode=padding),
                fs.HaloSlicer(size, draw(st.integers(0, 5)), pad_mode=draw(st.sampled_from([None, padding]))),
                fs.ConcatSlicer(draw(st.integers(1, 5)), draw(st.integers(-rank, rank - 1))),
            ]
        )
    )


slicers = st.one_of(
    levels(),
    levels(),
    st.builds(fs.NestedSlicer, st.builds(fs.AxisSlicer, st.integers(0, 2)), levels(2)),
    st.builds(fs.NestedSlicer, st.builds(fs.ConcatSlicer, st.integers(2, 5), st.integers(0, 2)), levels()),
    st.builds(fs.NestedSlicer, st.just(fs.HaloSlicer((4, 6, 5), 2, pad_mode="mirror")), levels()),
    st.builds(fs.NestedSlicer, levels(), st.just(fs.FlipSlicer(1))),
    st.just(
        fs.NestedSlicer(fs.NestedSlicer(fs.ConcatSlicer(3), fs.AxisSlicer(1)), fs.SlidingSlicer((2, 4), overlap=0.5))
    ),
    st.just(Backwards((4, 5, 6), overlap=0.5, pad_mode="partial")),
)


@settings(max_examples=150)
@given(
    slicers,
    st.tuples(*[st.integers(1, 8)] * 3),
    st.sampled_from([1, 7]),
    st.sampled_from([None, 40, 900, 3000]),
    st.booleans(),
)
def test_any_plan_gives_what_it_would_from_memory(slicer, chunks, per_call, limit, is_masked):
    x, mask = noise(7, 13, 11), noise(7, 13, 11, seed=1) > 2.3
    tiled = fs.sliced(
        centred, fs.MaskedSlicer(slicer, mask) if is_masked else slicer, slices_per_call=per_call, join="stack"
    )
    with pytest.MonkeyPatch.context() as patch:
        if limit:
            patch.setattr("fe_slicing.engine._function.ReadOptions", functools.partial(ReadOptions, slab_bytes=limit))
        same(tiled(lazy := Chunked(x, chunks)), tiled(x))
    wraps = "wrap" in repr(slicer)
    assert limit or max(lazy.decoded.values()) <= (3 if wraps else 1)


@settings(max_examples=40)
@given(levels(), st.tuples(*[st.integers(1, 8)] * 3), st.sampled_from(["25kB", "1MB"]), st.booleans())
def test_any_plan_stores_what_it_would_from_memory(slicer, chunks, memory, is_masked):
    x, mask = noise(17, 13, 11), noise(17, 13, 11, seed=1) > 2.5
    tiled = fs.sliced(centred, fs.MaskedSlicer(slicer, mask) if is_masked else slicer)
    try:
        stored = tiled.store(np.empty_like(x), Chunked(x, chunks), memory=memory)
    except fs.SlicingError as error:
        assert "too small" in str(error)
    else:
        close(stored, tiled(x))


def test_a_periodic_axis_costs_its_ends_one_more_decoding():
    lazy = Chunked(x := noise(60, 40), (10, 10))
    same(fs.sliced(identity, fs.HaloSlicer((5, 5), 2, pad_mode="wrap"))(lazy), x)
    assert sorted(Counter(lazy.decoded.values()).items()) == [(1, 16), (2, 8)]


def test_without_the_compiled_loops_too(monkeypatch):
    monkeypatch.setattr(_compiled, "loops", None)
    lazy = Chunked(x := noise(1000), (64,))
    close(fs.sliced(np.abs, fs.SlidingSlicer((8,), overlap=0.5), slices_per_call=24)(lazy), abs(x))
    assert set(lazy.decoded.values()) == {1}


def test_keys_of_other_ranks_and_levels_are_followed_too():
    a, b, c = (
        Chunked(noise(4, 20, 18), (2, 8, 8)),
        Chunked(noise(4, 3, 20, 18), (1, 2, 5, 6)),
        Chunked(noise(4, 1, 1), (2, 1, 1)),
    )
    both = fs.NestedSlicer(
        fs.AxisSlicer(0, slice=(0, 1, 2), unslice=0),
        fs.SlidingSlicer((..., 6, 6), overlap=0.5, slice=(0, 1), unslice=0),
    )
    close(fs.sliced(lambda a, b, c: a + b.sum(0) + c, both)(a, b, c), a.array + b.array.sum(1) + c.array)
    assert {count for lazy in (a, b, c) for count in lazy.decoded.values()} == {1}


def test_a_mask_keeps_other_chunks_unread():
    lazy, mask = Chunked(noise(40, 40), (10, 10)), np.eye(4)
    fs.sliced(identity, fs.MaskedSlicer(fs.SlidingSlicer((5, 5)), mask))(lazy)
    assert lazy.decoded == {n * 40 + n: 1 for n in range(4)}


def test_it_reads_one_slab_ahead_in_a_thread_that_ends_with_the_call():
    lazy, seen = Chunked(noise(200, 20), (20, 10)), []

    def model(x):
        seen.append(len(lazy.decoded))
        if len(seen) == 30:
            raise ZeroDivisionError
        return x

    before = set(threading.enumerate())
    with pytest.raises(ZeroDivisionError):
        fs.sliced(model, fs.SlidingSlicer((10, 10)))(lazy)
    assert all(count <= 2 * (call // 4 + 2) for call, count in enumerate(seen))
    assert (lazy.largest, len(lazy.threads)) == (400, 2)
    assert not any(thread.name.startswith("fe_slicing") for thread in set(threading.enumerate()) - before)


def test_an_error_in_reading_ahead_reaches_the_caller():
    def decode(block, block_id=None):
        if block_id[0] == 3:
            raise OSError("bad sector")
        return block

    lazy = dask.array.ones((50, 4), chunks=(10, 4)).map_blocks(decode, meta=np.ones((0, 0)))
    with pytest.raises(OSError, match="bad sector"):
        fs.sliced(identity, fs.ConcatSlicer(5))(lazy)


def peak_of(tiled, lazy):
    tracemalloc.start()
    try:
        tiled(lazy)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


class Ones:
    def __init__(self, shape, chunks):
        self.shape, self.chunks, self.dtype = shape, chunks, np.dtype("float32")

    def __getitem__(self, index):
        return np.broadcast_to(np.float32(1), self.shape)[index].copy()


@pytest.mark.parametrize("skips", [False, True])
def test_memory_is_a_few_rows_of_chunks_at_any_length(skips):
    calls = itertools.count()
    windows = fs.SlidingSlicer((128, 128), overlap=0.5, skip=(lambda piece: next(calls) % 100 > 0) if skips else None)
    tiled, row = (
        fs.sliced(lambda x: x.mean((1, 2)), [windows, fs.MeanUnslicer()], slices_per_call=16, join="stack"),
        256 * 1024 * 4,
    )
    assert all(peak_of(tiled, Ones((length, 1024), (256, 256))) < 10 * row for length in (4096, 32768))


def test_a_row_that_does_not_fit_is_read_in_parts(slab_bytes):
    slab_bytes(1 << 20)
    tiled = fs.sliced(np.mean, [fs.SlidingSlicer((128, 128), overlap=0.5), fs.MeanUnslicer()])
    assert peak_of(tiled, Ones((512, 16384), (128, 128))) < 4 << 20


def test_a_halo_costs_two_decodings_where_only_one_row_of_chunks_fits(slab_bytes):
    x = noise(64, 64, 64)
    slab_bytes(10 * x[0].nbytes)
    lazy = Chunked(x, (8, 8, 8))
    same(fs.sliced(identity, fs.HaloSlicer((8, 8, 8), halo=1))(lazy), x)
    assert max(lazy.decoded.values()) == 2


def test_chunks_that_do_not_fit_are_warned_of(slab_bytes):
    slab_bytes(1 << 24)
    tiled, lazy = fs.sliced(np.mean, [fs.ConcatSlicer(512), fs.MeanUnslicer()]), Ones((4096, 4096), (4096, 4096))
    with pytest.warns(fs.SlicingWarning, match="chunks of 67.1 MB.*smaller chunks"):
        assert peak_of(tiled, lazy) < 3 << 24


@pytest.mark.parametrize("kind", ["zarr", "dask"])
def test_a_model_may_change_directory_under_a_relative_path(kind, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "away").mkdir()
    lazy = zarr.create_array("in.zarr", data=(x := noise(60, 8)), chunks=(6, 8))

    def model(piece):
        os.chdir(tmp_path / "away")
        return piece

    same(fs.sliced(model, fs.ConcatSlicer(4))(dask.array.from_zarr(lazy) if kind == "dask" else lazy), x)


def test_a_torch_module_on_big_endian_hdf5(tmp_path):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        lazy = file.create_dataset(
            "x", data=(x := noise(1, 1, 30, 30)).astype(">f4"), chunks=(1, 1, 8, 8), compression="gzip"
        )
        for per_call in (1, 4):
            tiled = fs.sliced(torch.nn.Tanh(), fs.SlidingSlicer((..., 8, 8), 5, "constant"), slices_per_call=per_call)
            close(tiled(lazy), np.tanh(x))


def test_a_plugins_cut_may_change_what_it_reads():
    class Own(Backwards):
        plan = Doubled

    close(fs.sliced(identity, Own((4, 4), overlap=0.5))(lazy := Chunked(x := noise(12, 12), (5, 5))), 2 * x)
    assert set(lazy.decoded.values()) == {1}


def test_plugins_still_get_dask_arrays():
    kinds = set()

    class Noting(Boxes):
        def cut(self, array, index):
            kinds.add(type(array[self.window(index)]))
            return array[self.window(index)]

    class Own(Backwards):
        plan = Noting

    class Plain(Halves):
        def _slice_batch(self, batch):
            return super()._slice_batch(batch.rechunk(3))

    lazy = dask.array.from_array(x := noise(12, 12), 5)
    for slicer in (Own((4, 4)), Plain()):
        same(fs.sliced(identity, slicer)(lazy), x)
    assert dask.array.Array in kinds


def test_windows_that_are_no_boxes_are_read_one_by_one():
    class Rows(fs.Slicer):
        def _plan(self, context):
            return Boxes([([0, 2],), ([1, 3],)])

    same(fs.sliced(identity, [Rows(), fs.ConcatUnslicer()])(Chunked(x := noise(4, 3), (2, 2))), x[[0, 2, 1, 3]])


@pytest.fixture
def compressed(tmp_path, monkeypatch):
    """A proxy, its values, and how many times over it has been decompressed."""
    image = nibabel.Nifti1Image(noise(40, 36, 30), np.eye(4))
    image.set_data_dtype("int16")
    image.to_filename(path := tmp_path / "scan.nii.gz")
    proxy, sizes, read = nibabel.load(path).dataobj, [], gzip._GzipReader.read
    values = np.asanyarray(proxy)
    monkeypatch.setattr(gzip._GzipReader, "read", lambda *args: sizes.append(len(data := read(*args))) or data)
    return proxy, values, lambda: round(sum(sizes) / (2 * values.size), 1)


@pytest.mark.parametrize("stores", [False, True])
def test_a_nii_gz_is_read_through_once(compressed, stores, tmp_path):
    proxy, values, passes = compressed
    tiled = fs.sliced(np.abs, fs.SlidingSlicer((16, 16, 16), overlap=0.5), slices_per_call=3, join="stack")
    close(tiled.store(tmp_path / "out.npy", proxy) if stores else tiled(proxy), np.abs(values))
    assert passes() == 1


@pytest.mark.parametrize("stores", [False, True])
def test_a_nii_gz_that_does_not_fit_is_warned_of(compressed, stores, slab_bytes):
    proxy, values, _ = compressed
    slab_bytes(100_000)
    tiled = fs.sliced(np.abs, fs.SlidingSlicer((8, 8, 8), overlap=0.5))
    with pytest.warns(
        fs.SlicingWarning, match=r"scan.nii.gz can only be decompressed from its start.*np.asanyarray.*Zarr"
    ):
        close(tiled.store(np.empty_like(values), proxy, memory="300kB") if stores else tiled(proxy), np.abs(values))
