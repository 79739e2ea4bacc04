"""What `store` reports as written is there to be read, and what could never be written is refused at once."""

import contextlib
import os
import shutil
import sys
from pathlib import Path

import h5py
import nibabel
import numpy as np
import pytest
import torch
import zarr

import fe_slicing as fs
from tests.store.job import SLICER, model
from tests.store.job import X as LARGER
from tests.store.test_resume import both_formats, interrupted
from tests.support import Recorder, close, identity, noise, same

X, ROWS = noise(12, 10), fs.ConcatSlicer(4)
NEGATE = fs.sliced(np.negative, ROWS)


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("make", "fault"),
    [
        (lambda: np.load("out.npy", mmap_mode="c"), "out.npy is never written"),
        (lambda: np.asarray(np.load("out.npy", mmap_mode="c"))[::-1], "out.npy is never written"),
        (lambda: np.load("out.npy", mmap_mode="r"), "read-only"),
        (lambda: zarr.open_array("out.zarr", mode="r"), "reading only"),
        (lambda: np.broadcast_to(X[0] * 0, X.shape), "share memory"),
        (lambda: np.lib.stride_tricks.sliding_window_view(np.zeros(21), 10, writeable=True), "share memory"),
        (lambda: torch.zeros(10).expand(12, 10), "share memory"),
        (lambda: torch.zeros(12, 10, device="meta"), "no memory"),
    ],
)
def test_an_array_that_cannot_keep_the_result_is_refused_before_any_work(make, fault):
    np.save("out.npy", X)
    zarr.create_array("out.zarr", data=X)
    with pytest.raises(fs.SlicingError, match=f"cannot keep the result.*{fault}"):
        fs.sliced(calls := Recorder(), ROWS).store(make(), X)
    assert not calls.calls


def test_ordinary_views_and_copies_are_taken():
    np.save("out.npy", X)
    for out in (np.zeros((25, 31))[-2::-2, 1::3], np.zeros((10, 12)).T, np.load("out.npy", mmap_mode="c").copy()):
        close(NEGATE.store(out, X), -X)
    close(NEGATE.store(torch.zeros(10, 12).T, X), -X)
    close(NEGATE.store(np.zeros(10)[None], X[:1]), -X[:1])


class Rows:
    """An array of the user's own. `keep` stands between what it is given and what it holds."""

    shape = X.shape

    def __init__(self, keep=identity):
        self.cells, self._keep = np.zeros(X.shape), keep

    def __getitem__(self, index):
        return self.cells[index]

    def __setitem__(self, index, values):
        self.cells[index] = self._keep(values)


class Copies(Rows):
    def __setitem__(self, index, values):
        self.cells[list(range(12))][index] = values


@pytest.mark.parametrize("out", [Rows(np.zeros_like), Rows(np.trunc), Copies()])
def test_an_object_that_loses_what_it_is_given_is_refused(out):
    with pytest.raises(fs.SlicingError, match="does not keep what is assigned"):
        NEGATE.store(out, np.pad(X[8:], ((8, 0), (0, 0))), memory=1500)


def test_an_object_that_keeps_or_passes_on_what_it_is_given_is_taken():
    class Sink:
        def __setitem__(self, index, values):
            received[index] = values

    close(NEGATE.store(Rows(np.float16), X).cells, -X, 1e-3)
    received = np.zeros_like(X)
    NEGATE.store(Sink(), X)
    same(received, -X)


def test_a_virtual_dataset_with_nothing_behind_it_is_refused():
    with h5py.File("out.h5", "w") as file:
        file["real"], layout = X[:6] * 0, h5py.VirtualLayout(X.shape, X.dtype)
        layout[:6] = h5py.VirtualSource(file["real"])
        with pytest.raises((fs.SlicingError, OSError)):
            NEGATE.store(file.create_virtual_dataset("virtual", layout), X)


@pytest.mark.parametrize(
    ("out", "x", "message"),
    [
        (np.zeros(X.shape, "float16"), X * 1e-9, "has rounded it"),
        (np.zeros(X.shape, "float16"), X + 3000, "has rounded it"),
        (torch.zeros(X.shape, dtype=torch.bfloat16), X + 300, "has rounded it"),
        (torch.zeros(X.shape, dtype=torch.bfloat16), np.full(X.shape, 257), "the value -257"),
    ],
)
def test_a_dtype_that_flattens_the_result_is_refused(out, x, message):
    with pytest.raises(fs.SlicingError, match=message):
        NEGATE.store(out, x)


@pytest.mark.parametrize("x", [X, X * 0 + 0.1, np.where(np.arange(12)[:, None] < 8, 1e-12, X), X * np.nan])
def test_a_narrower_float_may_round(x):
    close(NEGATE.store(np.zeros(X.shape, "float16"), x, memory=2000), -x, 1e-3)
    close(NEGATE.store(torch.zeros(X.shape, dtype=torch.bfloat16), x).float(), -x, 1e-2)


def test_a_result_with_no_room_is_refused_after_one_piece():
    huge, calls = np.broadcast_to(np.float32(1), (4_000_000, 4_000_000)), Recorder()
    tiles = fs.SlidingSlicer((2000, 2000))
    with pytest.raises(fs.SlicingError, match="64,000.0 GB, and the limit is this machine's .* GB.*store"):
        fs.sliced(calls, tiles, memory="1GB")(huge)
    with pytest.raises(fs.SlicingError, match="64,000.0 GB, and the limit is this machine's .* GB.*store"):
        fs.sliced(calls, tiles)(huge)
    with pytest.raises(fs.SlicingError, match="64,000.0 GB, and the limit is the .* GB that are free.*zarr"):
        fs.sliced(calls, tiles).store("out.npy", huge)
    assert (len(calls.calls), os.listdir()) == (3, [])


def test_too_many_blocks_are_refused_with_the_memory_that_will_do(monkeypatch):
    monkeypatch.setattr("fe_slicing.store._budget._MOST_BLOCKS", 20)
    tiled, x = fs.sliced(np.negative, fs.ConcatSlicer(1)), noise(1000)
    with pytest.raises(fs.SlicingError, match="more than 20 blocks, which is the limit") as caught:
        tiled.store("out.npy", x, memory=100)
    same(np.array(tiled.store("out.npy", x, memory=str(caught.value).split("'")[-2])), -x)


@pytest.mark.parametrize(
    ("path", "message"), [("a" * 250 + ".npy", "255 bytes"), ("a\0.npy", "null"), ("file/b/out.zarr", "is a file")]
)
def test_a_path_that_cannot_be_made_is_refused(path, message):
    Path("file").touch()
    with pytest.raises(fs.SlicingError, match=message):
        NEGATE.store(path, X)


@both_formats
@pytest.mark.parametrize("slicer", [fs.SlidingSlicer((4, 4, 4), 3), fs.HaloSlicer((4, 4, 4), 1), fs.AxisSlicer(1)])
def test_big_endian_values_with_numpy_integers_for_a_shape(name, slicer):
    nibabel.save(nibabel.MGHImage(x := noise(9, 8, 7), np.eye(4)), "scan.mgz")
    for source in (nibabel.load("scan.mgz").dataobj, x):
        close(fs.sliced(identity, slicer).store(name, source, resume=True)[...], x)


def litter(folder):
    for inner in [folder, *filter(Path.is_dir, folder.rglob("*"))]:
        for name in (".DS_Store", "Thumbs.db", "desktop.ini", "._zarr.json", "._journal"):
            (inner / name).write_bytes(b"\0\5\26\7")


@pytest.mark.parametrize("name", ["out.npy", "out.zarr", "group.zarr/labels/out"])
def test_a_file_managers_files_stop_nothing(tmp_path, name):
    zarr.create_group("group.zarr", zarr_format=2)
    zarr.consolidate_metadata("group.zarr")
    tiled = fs.sliced(model, SLICER)
    interrupted(name)
    for flag in ("resume", "resume", "overwrite"):
        litter(tmp_path)
        close(tiled.store(name, LARGER, **{flag: True})[...], tiled(LARGER))
    assert not list(tmp_path.glob("*.partial"))


@both_formats
def test_the_new_name_is_on_the_disk_before_the_journal_goes(tmp_path, monkeypatch, name):
    out, synced = tmp_path / "results" / name, set()

    def fsync(file):
        if out.exists() and Path(f"{out}.partial/journal").exists():
            synced.add(os.fstat(file).st_ino)

    monkeypatch.setattr(os, "fsync", fsync)
    NEGATE.store(out, X)
    assert out.parent.stat().st_ino in synced


@pytest.mark.skipif(sys.platform != "linux", reason="It reads the process's maps.")
def test_no_map_is_open_when_a_file_is_renamed_or_removed(tmp_path, monkeypatch):
    """Windows would refuse."""
    mapped = []

    def watching(real):
        def call(path, *args, **kwargs):
            mapped.append(str(tmp_path) in Path("/proc/self/maps").read_text())
            return real(path, *args, **kwargs)

        return call

    interrupted("out.npy")
    for owner, name in [(Path, "replace"), (Path, "unlink"), (shutil, "rmtree")]:
        monkeypatch.setattr(owner, name, watching(getattr(owner, name)))
    with contextlib.suppress(fs.SlicingError):
        fs.sliced(identity, SLICER).store("out.npy", LARGER, resume=True)
    for flag in ("resume", "resume", "overwrite"):
        fs.sliced(model, SLICER).store("out.npy", LARGER, **{flag: True})
    assert set(mapped) == {False}
