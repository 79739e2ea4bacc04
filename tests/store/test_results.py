import tracemalloc

import dask.array
import h5py
import nibabel
import numpy as np
import pytest
import torch
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

import fe_slicing as fs
from tests.merge.test_canvas import RULES, geometries, uneven
from tests.support import Halves, Lazy, Recorder, close, every_backend, identity, in_numpy, noise, same


def smallest_budget(tiled, out, *args):
    with pytest.raises(fs.SlicingError, match="too small") as caught:
        tiled.store(out, *args, memory=1)
    return str(caught.value).split("at least memory='")[1].split("'")[0]


def check_stored(tiled, x):
    """In the smallest blocks, and in the largest."""
    expected = tiled(x)
    out = np.full_like(expected, 77)
    for memory in (smallest_budget(tiled, out, Lazy(x)), "1GB"):
        out[...] = 77
        assert tiled.store(out, Lazy(x), memory=memory) is out
        close(out, expected, 1e-6)


@settings(max_examples=3 * settings().max_examples)
@given(
    geometries(),
    st.sampled_from([*RULES, "grid"]),
    st.sampled_from([1, 2]),
    st.booleans(),
    st.booleans(),
    st.sampled_from(["int32", "float32"]),
)
def test_stored_equals_in_memory(geometry, rule, scale, skips, finishes, dtype):
    shape, window, strides, pad_mode = geometry

    def model(piece):
        return piece.ravel()[[0, -1]] if rule == "grid" else uneven(piece).repeat(scale, -1)

    options = {} if rule == "grid" else {"scale": [1] * (len(shape) - 1) + [scale]}
    options.update(skip=(lambda p: p.sum() % 2 == 0) if skips else None, finish=(lambda s: s * 2) if finishes else None)
    slicer = fs.SlidingSlicer(window, strides, pad_mode, 5, unslice_mode=rule, fill=-2, **options)
    check_stored(fs.sliced(model, slicer), noise(*shape, dtype="int32").astype(dtype))


WINDOWS = fs.SlidingSlicer((-1, 4, 5), overlap=0.5, unslice_mode="gaussian")


@pytest.mark.parametrize("slices_per_call", [1, 3])
@pytest.mark.parametrize(
    ("slicer", "model"),
    [
        (fs.AxisSlicer(-2), np.square),
        (fs.ConcatSlicer(4, axis=2), np.square),
        (fs.HaloSlicer((-1, 4, 4), 1, valid=True, pad_mode="mirror"), lambda x: x[:, 2:, 1:-1] - x[:, :-2, 1:-1]),
        (fs.HaloSlicer((-1, 4, 4), 2, align=2, scale=0.5, skip=lambda p: p[0, 0, 0] > 0), lambda x: x[:, ::2, ::2]),
        (fs.SlidingSlicer((-1, 1, 4), 1, squeeze_window=True, out_axes=(2, 0)), np.transpose),
        (fs.NestedSlicer(fs.ConcatSlicer(2), WINDOWS), lambda x: x.cumsum(-1)),
        (
            fs.NestedSlicer(fs.AxisSlicer(1), fs.SlidingSlicer((-1, 4), 3, skip=lambda p: p[0, 0] > 0, fill=9)),
            lambda x: x.cumsum(-1),
        ),
        (
            fs.NestedSlicer(fs.ConcatSlicer(7, axis=1), fs.NestedSlicer(fs.ConcatSlicer(1), WINDOWS)),
            lambda x: x.cumsum(-1),
        ),
        (fs.NestedSlicer(fs.SlidingSlicer((-1, 6, 6), 4, "mirror"), fs.AxisSlicer(0)), lambda x: x.cumsum(-1)),
    ],
)
def test_every_slicer_and_nesting(slicer, model, slices_per_call):
    check_stored(
        fs.sliced(model, slicer, slices_per_call=1 if model is np.transpose else slices_per_call), noise(3, 13, 11)
    )


def test_a_nesting_inside_chunks_needs_no_whole_chunk_in_memory():
    x = Lazy(noise(1, 200, 200))
    fs.sliced(identity, fs.NestedSlicer(fs.AxisSlicer(0), fs.SlidingSlicer((20, 20)))).store(
        np.empty(x.shape), x, memory="20kB"
    )
    assert max(x.reads) <= 2000


@every_backend
def test_several_outputs_and_inputs(backend, tmp_path):
    def model(x, *, mask):
        return {"a": x + mask, "b": x.reshape(1, 1, 2, 2, 2, 2).mean((3, 5))}

    x, mask = fs.to_tensor((noise(1, 1, 8, 8), noise(1, 1, 8, 8, seed=1)), backend)
    tiled = fs.sliced(
        in_numpy(model, backend),
        fs.SlidingSlicer((-1, -1, 4, 4), 2, slice=(0, "mask"), unslice=("a", "b"), scale={"b": 0.5}),
    )
    stored = tiled.store({"a": tmp_path / "a.zarr", "b": str(tmp_path / "b.npy")}, x, kwargs={"mask": mask})
    assert (type(stored["a"]), type(stored["b"])) == (zarr.Array, np.memmap)
    close(stored["a"][...], x + mask)
    close(np.load(tmp_path / "b.npy"), fs.to_number(x).reshape(1, 1, 4, 2, 4, 2).mean((3, 5)))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.zarr", "b.npy"]


def on_disk(kind, folder, x):
    """A read-only array of each kind. Most are big-endian."""
    big = x.astype(">f4")
    if kind in ("zarr", "dask"):
        zarr.create_array(folder / "in.zarr", data=big, chunks=(8, 8, 8), zarr_format=2)
        array = zarr.open_array(folder / "in.zarr", mode="r")
        return dask.array.from_zarr(array) if kind == "dask" else array
    if kind == "memmap":
        np.save(folder / "in.npy", big)
        return np.load(folder / "in.npy", mmap_mode="r")
    if kind == "h5py":
        with h5py.File(folder / "in.h5", "w") as file:
            file.create_dataset("x", data=big, chunks=(8, 8, 8), compression="gzip")
        return h5py.File(folder / "in.h5")["x"]
    nibabel.Nifti1Image(big, np.eye(4), nibabel.Nifti1Header(endianness=">")).to_filename(folder / "in.nii.gz")
    return nibabel.load(folder / "in.nii.gz").dataobj


KINDS = ["zarr", "memmap", "h5py", "nibabel", "dask"]


@pytest.mark.parametrize("kind", KINDS)
def test_real_lazy_arrays(kind, tmp_path):
    x = noise(13, 17, 11)
    tiled = fs.sliced(torch.nn.Tanh(), fs.SlidingSlicer((8, 8, 8), 6, "mirror"))
    source = on_disk(kind, tmp_path, x)
    close(tiled.store(tmp_path / "out.zarr", source)[...], np.tanh(x))
    close(tiled(source), np.tanh(x))


def test_input_is_read_in_slabs_and_memory_stays_within_the_budget():
    x, out = Lazy(noise(600, 600)), np.empty((600, 600), "float32")
    tiled = fs.sliced(identity, fs.SlidingSlicer((20, 20), overlap=0.5))
    tiled.store(out[:20], noise(20, 600))  # The first call imports what it needs.
    tracemalloc.start()
    tiled.store(out, x, memory="500kB")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 500_000
    assert len(x.reads) < 40 < len(tiled.plan(x)) / 50


def test_the_model_never_sees_a_skipped_piece():
    x, model = np.float32([0] * 30 + [1] * 10), Recorder()
    tiled = fs.sliced(model, fs.SlidingSlicer((2,), skip=lambda p: not p.any(), fill=-1))
    assert tiled.store(np.empty(40), x, memory=200).tolist() == [-1] * 30 + [1] * 10
    assert all(call.all() for call in model.calls)


def test_the_callers_array_is_checked():
    tiled, x = fs.sliced(identity, fs.ConcatSlicer(2)), np.arange(254, 258)
    same(tiled.store(torch.empty(4, dtype=torch.int16), x), x.astype("int16"))
    for out, data, message in [
        (np.empty(4, "uint8"), x, "the value 256"),
        (np.empty(4, int), x / 2, "cannot hold"),
        (np.empty((2, 4)), x, r"shape \(4,\)"),
        (x[::-1], x, "over the input 0"),
        ({"a": np.empty(4)}, x, r"outputs are \[0\]"),
    ]:
        with pytest.raises(fs.SlicingError, match=message):
            tiled.store(out, data)


@pytest.mark.parametrize("slicers", [Halves(), [fs.ConcatSlicer(2), fs.MeanUnslicer()]])
def test_other_slicers_are_refused(slicers):
    with pytest.raises(fs.SlicingError, match="store cannot use (Halves|MeanUnslicer).*inner sliced"):
        fs.sliced(identity, slicers).store(np.empty(4), noise(4))


def test_a_scaled_nibabel_proxy_is_padded_as_the_floats_that_it_gives(tmp_path):
    image = nibabel.Nifti1Image(noise(5, 5, 3), np.eye(4))
    image.set_data_dtype("uint8")
    image.to_filename(tmp_path / "scan.nii")
    proxy = nibabel.load(tmp_path / "scan.nii").dataobj
    tiled = fs.sliced(lambda p: p * 0 + p.min(), fs.SlidingSlicer((4, 4, -1), pad_mode="constant", pad_val=-1000))
    assert tiled(proxy)[-1, -1, 0] == tiled.store(tmp_path / "out.npy", proxy)[-1, -1, 0] == -1000


@pytest.mark.parametrize("limit", [100, 5000, 15_000])
def test_large_chunks_are_read_a_few_at_a_time(limit, tmp_path, monkeypatch):
    monkeypatch.setattr("fe_slicing.sources._chunks._MOST_DECODED_BYTES", limit)
    x = noise(21, 27, 30)
    tiled = fs.sliced(identity, fs.HaloSlicer((11, 14, 30), 1))
    same(tiled.store(np.empty_like(x), on_disk("zarr", tmp_path, x), memory="210kB"), x)


@pytest.mark.parametrize(("dtype", "level"), [("float32", 1), ("uint8", 0)])
@pytest.mark.parametrize("version", [2, 3])
def test_floats_get_the_fast_level_of_compression(tmp_path, version, dtype, level):
    zarr.create_group(tmp_path / "group.zarr", zarr_format=version)
    result = fs.sliced(identity, fs.ConcatSlicer(4)).store(tmp_path / "group.zarr" / "a", x := noise(9, 5, dtype=dtype))
    assert [codec.level for codec in result.compressors] == [level]
    same(result[:], x)
