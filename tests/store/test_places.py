"""Where `store` reads and writes: never over an input, and never into thin air."""

import errno
import fcntl
import os
import tracemalloc
import uuid

import dask
import dask.array
import h5py
import nibabel
import numpy as np
import pytest
import torch
import xarray
import zarr

import fe_slicing as fs
from tests.store.test_results import smallest_budget
from tests.support import Lazy, close, identity, noise, same

X = noise(12, 10)
NEGATE = fs.sliced(np.negative, fs.SlidingSlicer((4, 4), 2))


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def group():
    xarray.Dataset({"p": (("y", "x"), X), "q": (("y", "x"), X * 0 + 1)}).to_zarr("g.zarr", consolidated=False)
    return zarr.open_group("g.zarr")


def opened(**options):
    return xarray.open_zarr("g.zarr", consolidated=False, **options)


def through_a_link():
    os.symlink("g.zarr", "link.zarr")
    return zarr.open_array("link.zarr/p")


def loaded_by_a_function():
    return dask.array.zeros(X.shape, dtype=X.dtype).map_blocks(lambda _: zarr.open_array("g.zarr/p")[...], meta=X)


WRAPPERS = {
    "reopened": lambda: zarr.open_array("g.zarr/./p", mode="r"),
    "link": through_a_link,
    "file URL": lambda: zarr.open_array(zarr.storage.FsspecStore.from_url(f"file://{os.getcwd()}/g.zarr"), path="p"),
    "wrapped store": lambda: zarr.open_array(zarr.storage.WrapperStore(zarr.storage.LocalStore("g.zarr")), path="p"),
    "dask by name": lambda: dask.array.from_zarr("g.zarr/p"),
    "dask inlined": lambda: dask.array.from_array(zarr.open_array("g.zarr/p"), chunks=5, inline_array=True),
    "dask expression": lambda: dask.array.ones(X.shape) + dask.array.from_zarr("g.zarr", "p")[::-1].rechunk(3),
    "dask function": loaded_by_a_function,
    "xarray on dask": lambda: opened().p,
    "xarray": lambda: opened(chunks=None).p,
    "xarray view": lambda: opened(chunks=None).p.isel(y=slice(None, None, -1)).variable,
    "own wrapper": lambda: Lazy(zarr.open_array("g.zarr/p")),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_zarr_input_is_known_under_any_wrapper(group, wrapper):
    x = WRAPPERS[wrapper]()
    with pytest.raises(fs.SlicingError, match="over the input 0"):
        NEGATE.store(group["p"], x)
    with pytest.raises(fs.SlicingError, match="over the input 0"):
        NEGATE.store("g.zarr", x, overwrite=True)
    same(group["p"][...], X)
    close(NEGATE.store(group["q"], x)[...], -np.asarray(x[:, :]))  # Its neighbour in the group is another matter.


@pytest.mark.parametrize(
    "wrap",
    [
        np.asarray,
        torch.from_numpy,
        xarray.DataArray,
        lambda mapped: np.load("hard link.npy", mmap_mode="r")[::-1],
        lambda mapped: dask.array.from_delayed(dask.delayed(np.load)("in.npy"), X.shape, X.dtype),
    ],
)
def test_a_mapped_file_is_known_under_any_view(wrap):
    np.save("in.npy", X)
    os.link("in.npy", "hard link.npy")
    x = wrap(np.load("in.npy", mmap_mode="r+"))
    for out in ("in.npy", np.load("in.npy", mmap_mode="r+")):
        with pytest.raises(fs.SlicingError, match="over the input 0"):
            NEGATE.store(out, x, overwrite=True)
    same(np.load("in.npy"), X)


def test_separate_parts_of_one_file_or_array_are_apart():
    np.save("both.npy", both := np.stack([X, X * 0]))
    one, other = (np.asarray(np.load("both.npy", mmap_mode="r+")) for _ in range(2))
    for out, x in [(one[1], one[0]), (other[1], one[0]), (both[1], Lazy(both[0].copy()))]:
        out[...] = 0
        close(NEGATE.store(out, x), -X)


def test_arrays_in_memory_are_known_under_any_wrapper():
    x, url = X.copy(), f"memory://{uuid.uuid4().hex}/in.zarr"
    stored = zarr.create_array(url, data=X)
    for out, source in [(x, xarray.DataArray(x)), (xarray.DataArray(x), Lazy(x)), (stored, dask.array.from_zarr(url))]:
        with pytest.raises(fs.SlicingError, match="over the input 0"):
            NEGATE.store(out, source)


def test_an_hdf5_dataset_is_known_by_any_name():
    with h5py.File("in.h5", "w") as file:
        file["x"], file["y"] = X, X * 0
        file["hard"], file["soft"] = file["x"], h5py.SoftLink("/x")
        layout = h5py.VirtualLayout(X.shape, X.dtype)
        layout[...] = h5py.VirtualSource(file["x"])
        file.create_virtual_dataset("virtual", layout)
        for source in (file["hard"], file["soft"], file["virtual"], dask.array.from_array(file["x"]) + 1):
            with pytest.raises(fs.SlicingError, match="over the input 0"):
                NEGATE.store(file["x"], source)
        close(NEGATE.store(file["y"], file["virtual"])[...], -X)


class Opaque:
    """It works out its file's name, so that nothing in it shows where it reads."""

    shape, dtype = X.shape, X.dtype

    def __getitem__(self, index):
        return np.load(".".join(["in", "npy"]))[index]


def test_an_input_that_cannot_be_placed_is_refused_only_where_it_is_the_output():
    np.save("in.npy", X)
    tiled = fs.sliced(np.negative, fs.ConcatSlicer(4))
    for out in ("new.npy", np.empty_like(X), zarr.create_array("new.zarr", shape=X.shape, dtype=X.dtype)):
        close(tiled.store(out, Opaque(), overwrite=True)[...], -X)
    close(tiled.store("new.npy", dask.array.ones(X.shape) * 2, overwrite=True), X * 0 - 2)
    for out in ("in.npy", np.load("in.npy", mmap_mode="r+")):
        with pytest.raises(fs.SlicingError, match="The output 0 would be written over the input 0"):
            tiled.store(out, Opaque(), overwrite=True)
    same(np.load("in.npy"), X)
    for out in ("copy.npy", "other.npy", zarr.create_array("copy.zarr", data=X)):
        np.save("copy.npy", X)
        np.save("other.npy", X + 1)
        close(tiled.store(out, Opaque(), overwrite=True)[...], -X)


def test_an_input_that_hides_and_changes_its_data_is_found_out():
    class Turned(Opaque):
        shape = X.shape[::-1]

        def __getitem__(self, index):
            return 2 * np.load(".".join(["in", "npy"])).T[::-1][index]

    np.save("in.npy", X)
    with pytest.raises(fs.SlicingError, match="over the input 0"):
        fs.sliced(np.negative, fs.ConcatSlicer(4)).store(np.load("in.npy", mmap_mode="r+").T, Turned())
    same(np.load("in.npy"), X)


@pytest.mark.parametrize("wrapper", ["xarray", "xarray on dask", "dask by name"])
def test_an_output_that_keeps_what_it_is_given_in_memory_is_refused(group, wrapper):
    with pytest.raises(fs.SlicingError, match="nothing would be written"):
        NEGATE.store(WRAPPERS[wrapper](), X)
    close(NEGATE.store(opened().p.load(), X).values, -X)


@pytest.mark.parametrize("url", ["memory://b/out.zarr", "ftp://b/out.zarr", "simplecache::s3://b/out.npy"])
def test_a_url_is_refused(url, tmp_path):
    with pytest.raises(fs.SlicingError, match="is a URL.*zarr.create_array"):
        NEGATE.store(url, X)
    for make in (fs.RestoreWizard, fs.CSVLogger, fs.Traceability):
        with pytest.raises(fs.SlicingError, match="is a URL"):
            make(url)
    assert os.listdir(tmp_path) == []


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    NEGATE.store("~/out.npy", X)
    pipeline = fs.Pipeline(fs.NumpyDataset({"x": X}), batch_size=6)
    fs.Estimator(pipeline, fs.Network([]), 1, traces=[fs.RestoreWizard("~/run"), fs.CSVLogger("~/log.csv")]).fit()
    assert os.listdir(tmp_path) == ["home"]
    assert sorted(os.listdir("home")) == ["log.csv", "out.npy", "run"]


@pytest.mark.parametrize("kind", ["zarr", "dask", "nibabel"])
@pytest.mark.parametrize("returns", [False, True])
def test_a_model_may_change_directory(kind, returns, tmp_path):
    def model(piece):
        os.chdir(tmp_path / "elsewhere")
        piece = -piece
        os.chdir(tmp_path) if returns else None
        return piece

    os.mkdir("elsewhere")
    x = zarr.create_array("in.zarr", data=X, chunks=(4, 4))
    nibabel.Nifti1Image(X, np.eye(4)).to_filename("in.nii")
    x = {"zarr": x, "dask": dask.array.from_zarr("in.zarr"), "nibabel": nibabel.load("in.nii").dataobj}[kind]
    out = zarr.create_array("mine.zarr", shape=X.shape, dtype=X.dtype)
    tiled = fs.sliced(model, fs.NestedSlicer(fs.ConcatSlicer(6), fs.SlidingSlicer((2, 2))))
    for run in (lambda: tiled.store("out.npy", x), lambda: tiled.store(out, x), lambda: tiled(x)):
        result = run()
        os.chdir(tmp_path)
        close(result[...], -X)
    assert os.listdir("elsewhere") == []


def test_zarr_is_told_the_fill():
    tiled = fs.sliced(identity, fs.SlidingSlicer((4, 4), skip=lambda piece: piece[0, 0] > 0, fill=np.nan))
    result = tiled.store("out.zarr", X)
    assert np.isnan(result.fill_value)
    same(result[...], tiled(X))


@pytest.mark.parametrize("can_emulate", [True, False])
def test_a_file_system_without_fallocate(monkeypatch, can_emulate):
    def fallocate(file, offset, size):
        if not can_emulate:
            raise OSError(errno.EOPNOTSUPP, "Operation not supported")
        if fcntl.fcntl(file, fcntl.F_GETFL) & (os.O_APPEND | os.O_ACCMODE) != os.O_RDWR:  # As glibc's stand-in does.
            raise OSError(errno.EBADF, "Bad file descriptor")

    monkeypatch.setattr(os, "posix_fallocate", fallocate)
    close(NEGATE.store("out.npy", X), -X)


@pytest.mark.parametrize(
    ("shape", "window", "strides"),
    [((4_000_000,), (2**20,), 734_003), ((5_000_000,), (2_000_003,), 2_000_003), ((2300, 2300), (1103, 1103), 1103)],
)
def test_chunks_are_of_an_ordinary_size_for_any_stride(shape, window, strides):
    x = noise(*shape, dtype="float64")
    result = fs.sliced(identity, fs.SlidingSlicer(window, strides, unslice_mode="max")).store("out.zarr", x)
    assert 1 << 17 <= 8 * np.prod(result.chunks) <= 1 << 23
    same(result[...], x)


@pytest.mark.parametrize(
    ("shape", "slicer", "layout"),
    [
        ((3_000_001,), fs.SlidingSlicer((2**20,), overlap=0.5), None),
        ((1_000_001,), fs.SlidingSlicer((2**18,), pad_mode="mirror", overlap=0.9, unslice_mode="hann"), None),
        ((1500, 1501), fs.SlidingSlicer((512, 512), overlap=0.5, unslice_mode="vote"), None),
        ((128, 128, 200), fs.SlidingSlicer((64, 64, 64)), {"chunks": (32, 32, 32), "shards": (128, 128, 128)}),
        ((128, 128, 200), fs.SlidingSlicer((50, 50, 50)), {"chunks": (64, 64, 64)}),
    ],
)
def test_the_budget_that_is_asked_for_is_kept(shape, slicer, layout):
    x, tiled = noise(*shape), fs.sliced(identity, slicer)
    out = np.empty_like(x) if layout is None else zarr.create_array("o.zarr", shape=shape, dtype=x.dtype, **layout)
    memory = smallest_budget(tiled, out, x)
    tracemalloc.start()
    tiled.store(out, x, memory=memory)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < float(memory.replace("MB", "e6").replace("kB", "e3"))
    close(out[...], x)


def test_a_wrapper_that_only_remembers_the_outputs_name_is_not_refused():
    x = Lazy(zarr.create_array("in.zarr", data=X))
    x.destination = "out.zarr"
    for _ in range(2):
        close(NEGATE.store(x.destination, x, resume=True)[...], -X)
    close(NEGATE.store(x.destination, x, overwrite=True)[...], -X)


def test_a_folder_of_the_users_in_the_way_is_left_alone():
    os.makedirs("out.zarr.partial/data/notes")
    with pytest.raises(fs.SlicingError, match="holds something else"):
        NEGATE.store("out.zarr", X)
