import errno
import os
import random
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import zarr

import fe_slicing as fs
from fe_slicing.engine._store._writers import FileWriter
from tests.engine.store import job
from tests.engine.store.job import SLICER, X, model
from tests.engine.store.test_results import on_disk
from tests.support import Recorder, close, identity, noise, same

both_formats = pytest.mark.parametrize("name", ["out.zarr", "out.npy"])


def contents(path):
    files = sorted(file for file in path.rglob("*") if file.is_file()) if path.is_dir() else [path]
    return {file.relative_to(path): file.read_bytes() for file in files}


def failing_after(calls):
    left = iter(range(calls))
    return lambda piece: model(piece) if next(left, None) is not None else 1 / 0


def interrupted(out, calls=150, **options):
    with pytest.raises(ZeroDivisionError):
        fs.sliced(failing_after(calls), SLICER).store(out, X, **options)


@both_formats
def test_twenty_kills_at_random_moments(tmp_path, name):
    unbroken, rng, out = Recorder(model), random.Random(0), tmp_path / "killed" / name
    fs.sliced(unbroken, SLICER).store(tmp_path / name, X)
    for _ in range(20):
        with subprocess.Popen([sys.executable, job.__file__, out, "0.001"], stdout=subprocess.PIPE) as process:
            for _ in range(rng.randrange(1, 45)):
                process.stdout.readline()
            time.sleep(rng.random() / 100)
            process.kill()
        assert not out.exists() or contents(out) == contents(tmp_path / name)
    resumed = Recorder(model)
    fs.sliced(resumed, SLICER).store(out, X, resume=True)
    assert contents(out) == contents(tmp_path / name)
    assert len(resumed.calls) < len(unbroken.calls)
    assert os.listdir(out.parent) == [name]


@pytest.mark.parametrize("calls", [20, 111, 200, 290])
def test_a_failure_costs_at_most_a_tenth_of_the_job(tmp_path, calls):
    unbroken, resumed = Recorder(model), Recorder(model)
    fs.sliced(unbroken, SLICER).store(tmp_path / "a.npy", X)
    interrupted(tmp_path / "b.npy", calls)
    fs.sliced(resumed, SLICER).store(tmp_path / "b.npy", X, resume=True)
    assert calls + len(resumed.calls) <= 1.1 * len(unbroken.calls)


@both_formats
@pytest.mark.parametrize("step", range(4))
def test_dying_while_the_result_moves_into_place(tmp_path, monkeypatch, name, step):
    out, steps = tmp_path / name, iter(range(step))
    fs.sliced(identity, SLICER).store(out, X)
    interrupted(out, overwrite=True)
    with monkeypatch.context() as patch:
        for method in ("rename", "replace", "unlink"):
            real = getattr(Path, method)
            patch.setattr(
                Path, method, lambda *a, real=real, **k: real(*a, **k) if next(steps, None) is not None else 1 / 0
            )
        with pytest.raises(ZeroDivisionError):
            fs.sliced(model, SLICER).store(out, X, resume=True)
    close(fs.sliced(model, SLICER).store(out, X, resume=True)[...], fs.sliced(model, SLICER)(X))
    assert os.listdir(tmp_path) == [name]


@both_formats
def test_a_full_disk_leaves_the_job_resumable(tmp_path, monkeypatch, name):
    real, room = FileWriter.write, iter(range(5))

    def write(self, index, values):
        if next(room, None) is None:
            real(self, index, values * 0 + 123)  # What a torn write leaves must not survive.
            with (self.data.parent / "journal").open("a") as journal:
                journal.write("1")
            raise OSError(errno.ENOSPC, "No space left on device")
        real(self, index, values)

    tiled = fs.sliced(model, SLICER)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(FileWriter, "write", write)
        tiled.store(tmp_path / name, X)
    assert not (tmp_path / name).exists()
    close(tiled.store(tmp_path / name, X, resume=True)[...], tiled(X))


@both_formats
@pytest.mark.parametrize("is_finished", [False, True])
def test_another_plan_is_refused_by_name(tmp_path, name, is_finished):
    out = tmp_path / name
    fs.sliced(model, SLICER).store(out, X) if is_finished else interrupted(out)
    for tiled, x, message in [
        (fs.sliced(model, fs.SlidingSlicer((8, 8), 4, unslice_mode="gaussian")), X, "strides was 6 and is 4"),
        (fs.sliced(model, SLICER), X[1:], r"input 0 was float32 of shape \(96, 96\)"),
        (fs.sliced(np.float64, SLICER), X, "output 0 was float32.*is float64"),
    ]:
        with pytest.raises(fs.SlicingError, match=message):
            tiled.store(out, x, resume=True)
    again = Recorder(model)
    fs.sliced(again, fs.SlidingSlicer([8, 8], 6, unslice_mode="gaussian")).store(out, X, resume=True, memory="5GB")
    assert (len(again.calls) == 1) == is_finished


@both_formats
def test_overwrite_keeps_the_old_result_until_the_new_is_whole(tmp_path, name):
    out, tiled = tmp_path / name, fs.sliced(np.negative, SLICER)
    fs.sliced(identity, SLICER).store(out, X)
    old = contents(out)
    with pytest.raises(fs.SlicingError, match="overwrite=True"):
        tiled.store(out, X)
    assert os.listdir(tmp_path) == [name]
    interrupted(out, overwrite=True)
    assert contents(out) == old
    with pytest.raises(fs.SlicingError, match="unfinished job"):
        tiled.store(out, X)
    close(tiled.store(out, X, overwrite=True)[...], -X)


def test_nothing_but_an_array_is_ever_replaced(tmp_path):
    zarr.open_group(tmp_path / "group.zarr").create_array("inner", data=X)
    zarr.create_array(tmp_path / "with notes.zarr", data=X)
    (tmp_path / "with notes.zarr" / "notes.txt").write_text("mine")
    (tmp_path / "text.npy").write_text("mine")
    (tmp_path / "busy.npy.partial").mkdir()
    (tmp_path / "busy.npy.partial" / "notes.txt").write_text("mine")
    np.save(tmp_path / "theirs.npy", X)
    before = contents(tmp_path)
    for name in ("group.zarr", "with notes.zarr", "text.npy", "busy.npy", "out.tiff"):
        with pytest.raises(fs.SlicingError, match=name):
            fs.sliced(identity, SLICER).store(tmp_path / name, X, overwrite=True)
    with pytest.raises(fs.SlicingError, match="not the result of a store"):
        fs.sliced(identity, SLICER).store(tmp_path / "theirs.npy", X, resume=True)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(("kind", "name"), [("zarr", "in.zarr"), ("dask", "in.zarr"), ("memmap", "in.npy")])
def test_the_input_is_refused_as_the_output(tmp_path, kind, name):
    source = on_disk(kind, tmp_path, noise(9, 9, 9))
    with pytest.raises(fs.SlicingError, match="over the input"):
        fs.sliced(identity, fs.AxisSlicer(0)).store(tmp_path / "." / name, source, overwrite=True)


def test_a_second_job_on_one_path_is_refused(tmp_path):
    out = tmp_path / "out.npy"
    with subprocess.Popen([sys.executable, job.__file__, out, "60"], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        try:
            with pytest.raises(fs.SlicingError, match="Another job"):
                fs.sliced(model, SLICER).store(out, X, resume=True)
        finally:
            process.kill()
    with pytest.raises(fs.SlicingError, match="Another job"):
        fs.sliced(lambda piece: fs.sliced(model, SLICER).store(out, X, overwrite=True), SLICER).store(out, X)


def test_the_first_journal_format_still_resumes(tmp_path):
    shutil.copytree(Path(__file__).parents[2] / "data" / "store_v1", tmp_path, dirs_exist_ok=True)
    # The fixture has its first four blocks, of a model that negates.
    result = fs.sliced(identity, fs.SlidingSlicer((2,))).store(tmp_path / "out.npy", np.arange(20.0), resume=True)
    same(np.array(result), np.arange(20.0) * np.repeat([-1, 1], [8, 12]))
    shutil.copytree(Path(__file__).parents[2] / "data" / "store_v1", tmp_path, dirs_exist_ok=True)
    journal = tmp_path / "out.npy.partial" / "journal"
    journal.write_text(journal.read_text().replace('"version": 1', '"version": 2'))
    with pytest.raises(fs.SlicingError, match="version 2"):
        fs.sliced(identity, fs.SlidingSlicer((2,))).store(tmp_path / "out.npy", np.arange(20.0), resume=True)
