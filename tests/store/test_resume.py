import contextlib
import errno
import itertools
import json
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
from fe_slicing.store._file_sink import FileWriter
from tests.store import job
from tests.store.job import SLICER, X, model
from tests.store.test_results import on_disk
from tests.support import Recorder, close, identity, noise, same

both_formats = pytest.mark.parametrize("name", ["out.zarr", "out.npy"])
CHECK_CALLS = 5 * 4  # A resume of X computes up to five parts again, and four windows touch each.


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


@pytest.mark.parametrize("calls", [20, 111, 200, 250])
def test_a_failure_costs_at_most_two_rows_of_windows(tmp_path, calls):
    unbroken, resumed = Recorder(model), Recorder(model)
    fs.sliced(unbroken, SLICER).store(tmp_path / "a.npy", X)
    interrupted(tmp_path / "b.npy", calls)
    fs.sliced(resumed, SLICER).store(tmp_path / "b.npy", X, resume=True)
    assert len(unbroken.calls) == 16 * 16
    rows = 2 + (calls > 15 * 16)  # The last row of windows is moved back, and shares a block with the one before.
    assert calls + len(resumed.calls) <= len(unbroken.calls) + rows * 16 + CHECK_CALLS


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
    assert (len(again.calls) <= 1 + CHECK_CALLS) == is_finished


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
    shutil.copytree(Path(__file__).parents[1] / "data" / "store_v1", tmp_path, dirs_exist_ok=True)
    with pytest.raises(fs.SlicingError, match="come out differently"):
        fs.sliced(identity, fs.SlidingSlicer((2,))).store(tmp_path / "out.npy", np.arange(20.0), resume=True)
    negate = Recorder(np.negative)  # The fixture has its first four blocks.
    result = fs.sliced(negate, fs.SlidingSlicer((2,))).store(tmp_path / "out.npy", np.arange(20.0), resume=True)
    same(np.array(result), -np.arange(20.0))
    assert [call[0] for call in negate.calls] == [0, 8, 10, 12, 14, 16, 18]
    shutil.copytree(Path(__file__).parents[1] / "data" / "store_v1", tmp_path, dirs_exist_ok=True)
    journal = tmp_path / "out.npy.partial" / "journal"
    journal.write_text(journal.read_text().replace('"version": 1', '"version": 4'))
    with pytest.raises(fs.SlicingError, match="version 4.*Upgrade"):
        fs.sliced(identity, fs.SlidingSlicer((2,))).store(tmp_path / "out.npy", np.arange(20.0), resume=True)


def test_the_second_journal_format_still_resumes(tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "data" / "store_v2", tmp_path, dirs_exist_ok=True)
    negate = Recorder(np.negative)  # The fixture has its first four blocks.
    result = fs.sliced(negate, fs.SlidingSlicer((2,))).store(tmp_path / "out.npy", np.arange(20.0), resume=True)
    same(np.array(result), -np.arange(20.0))
    assert [call[0] for call in negate.calls] == [0, 8, 10, 12, 14, 16, 18]


@both_formats
@pytest.mark.parametrize("is_finished", [False, True])
def test_an_overwrite_that_dies_in_its_first_call_is_still_meant(tmp_path, name, is_finished):
    out = tmp_path / name
    fs.sliced(identity, SLICER).store(out, X) if is_finished else interrupted(out)
    with subprocess.Popen([sys.executable, job.__file__, out, "60", "overwrite"], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.kill()
    close(fs.sliced(np.negative, SLICER).store(out, X, resume=True)[...], -X)
    assert os.listdir(tmp_path) == [name]


def rewrite_header(folder, change):
    header, rest = (folder / "journal").read_text().split("\n", 1)
    change(record := json.loads(header))
    (folder / "journal").write_text(f"{json.dumps(record)}\n{rest}")


def first_chunk(folder):
    return next(folder.glob("data*/c/0/0"))


def zero_some_bytes(folder):
    with next(folder.glob("data*")).open("r+b") as file:
        file.seek(200)
        file.write(bytes(400))


def remove_data(folder):
    data = next(folder.glob("data*"))
    shutil.rmtree(data) if data.is_dir() else data.unlink()


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("out.zarr", lambda folder: first_chunk(folder).unlink()),
        ("out.zarr", lambda folder: os.truncate(first_chunk(folder), 30)),
        ("out.zarr", lambda folder: os.truncate(first_chunk(folder), 0)),
        ("out.zarr", remove_data),
        ("out.npy", remove_data),
        ("out.npy", zero_some_bytes),
        ("out.npy", lambda folder: (folder / "journal").unlink()),
        ("out.npy", lambda folder: (folder / "journal").write_text((folder / "journal").read_text() + "\0\0\n9 0\n")),
    ],
)
def test_damaged_blocks_are_done_again(tmp_path, name, damage):
    out, tiled = tmp_path / name, fs.sliced(model, SLICER)
    fs.sliced(identity, SLICER).store(out, X)
    interrupted(out, overwrite=True)
    damage(tmp_path / f"{name}.partial")
    close(tiled.store(out, X, resume=True)[...], tiled(X))


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("out.npy", lambda folder: os.truncate(next(folder.glob("data*")), 5000)),
        ("out.zarr", lambda folder: next(folder.glob("data*/zarr.json")).unlink()),
        ("out.zarr", lambda folder: rewrite_header(folder, lambda record: record.update(block=[8, 8]))),
        ("out.npy", lambda folder: rewrite_header(folder, lambda record: record.pop("plan"))),
        ("out.npy", lambda folder: os.truncate(folder / "journal", 40)),
    ],
)
def test_a_job_that_cannot_be_trusted_is_refused(tmp_path, name, damage):
    out, tiled = tmp_path / name, fs.sliced(model, SLICER)
    interrupted(out)
    damage(tmp_path / f"{name}.partial")
    with pytest.raises(fs.SlicingError, match="is damaged.*overwrite=True"):
        tiled.store(out, X, resume=True)
    close(tiled.store(out, X, overwrite=True)[...], tiled(X))


def test_a_damaged_job_of_the_first_format_is_refused(tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "data" / "store_v1", tmp_path, dirs_exist_ok=True)
    rewrite_header(tmp_path / "out.npy.partial", lambda record: record.update(block=[2]))
    with pytest.raises(fs.SlicingError, match="is damaged"):
        fs.sliced(np.negative, fs.SlidingSlicer((2,))).store(tmp_path / "out.npy", np.arange(20.0), resume=True)


def test_a_damaged_chunk_that_two_blocks_share_is_done_again(tmp_path, monkeypatch):
    monkeypatch.setattr("fe_slicing.store._zarr._CHUNK_BYTES", 256)
    x, slicer = noise(3 * 1009), fs.ConcatSlicer(1009)
    with pytest.raises(ZeroDivisionError):
        fs.sliced(failing_after(2), slicer).store(tmp_path / "out.zarr", x)
    os.truncate(next(tmp_path.glob("*/data*/c/15")), 9)  # Cells 960 to 1024.
    close(fs.sliced(model, slicer).store(tmp_path / "out.zarr", x, resume=True)[...], fs.sliced(model, slicer)(x))


def test_every_chunk_is_on_the_disk_before_the_result_gets_its_name(tmp_path, monkeypatch):
    out, synced = tmp_path / "out.zarr", set()
    monkeypatch.setattr(os, "fsync", lambda file: out.exists() or synced.add(os.fstat(file).st_ino))
    fs.sliced(model, SLICER).store(out, X)
    assert {file.stat().st_ino for file in out.rglob("*") if file.is_file()} <= synced


@both_formats
@pytest.mark.parametrize("is_finished", [False, True])
def test_another_model_or_other_data_is_refused(tmp_path, name, is_finished):
    out, x = tmp_path / name, np.pad(X[10:, 10:], (10, 0))  # In the blank corner, all these models agree.
    calls = itertools.count() if is_finished else iter(range(200))
    with contextlib.suppress(ZeroDivisionError):
        fs.sliced(lambda p: 2 * p if next(calls, None) is not None else 1 / 0, SLICER).store(out, x)
    for factor, data, cause in [(3, x, "another model"), (2, np.pad(X[:-10, :-10], (10, 0)), "input 0 holds other")]:
        with pytest.raises(fs.SlicingError, match=f"{cause}.*overwrite=True"):
            fs.sliced(lambda p, factor=factor: factor * p, SLICER).store(out, data, resume=True)
    rounded = fs.sliced(lambda p: 2 * p.astype("float16").astype("float32"), SLICER)
    close(rounded.store(out, x.copy(), resume=True)[...], 2 * x, 2e-3)


@both_formats
def test_a_writer_of_an_earlier_job_cannot_reach_a_later_one(tmp_path, monkeypatch, name):
    out, writers, real = tmp_path / name, [], FileWriter.write
    with monkeypatch.context() as patch:
        patch.setattr(FileWriter, "write", lambda self, *args: writers.append((self, *args)) or real(self, *args))
        interrupted(out)

    def negate(piece):
        with contextlib.suppress(FileNotFoundError):
            real(*writers[0])
        return -piece

    close(fs.sliced(negate, SLICER).store(out, X, overwrite=True)[...], -X)


@pytest.mark.parametrize("calls", [30, 45, 60])
def test_another_threshold_or_offset_is_seen_in_a_scan_with_a_blank_margin(tmp_path, calls):
    x, left = np.pad(noise(32, 32, 32) * 30 + 40, 8, constant_values=-1000), iter(range(calls))

    def store(model, level, data):
        slicer = fs.SlidingSlicer((16, 16, 16), overlap=0.25, finish=lambda scores: scores > level)
        return fs.sliced(model, slicer).store(tmp_path / "out.npy", data, resume=True)

    with pytest.raises(ZeroDivisionError):
        store(lambda piece: piece if next(left, None) is not None else 1 / 0, 40, x)
    for level, data, cause in [(30, x, "come out differently"), (40, x + 5, "holds other values")]:
        with pytest.raises(fs.SlicingError, match=cause):
            store(identity, level, data)


def test_a_journal_and_a_config_from_before_a_slicer_gained_arguments(tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "data" / "store_v2_halo", tmp_path, dirs_exist_ok=True)
    x, double = np.arange(48.0).reshape(6, 8), Recorder(lambda piece: 2 * piece)
    with pytest.raises(fs.SlicingError, match="multiple was absent and is 2"):
        fs.sliced(np.abs, fs.HaloSlicer((2, 4), 1, pad_mode="edge", multiple=2)).store(
            tmp_path / "out.npy", x, resume=True
        )
    slicer = fs.from_config(json.loads((tmp_path / "config.json").read_text()))
    assert slicer == fs.HaloSlicer((2, 4), 1, pad_mode="edge")
    assert np.array_equal(fs.sliced(double, slicer).store(tmp_path / "out.npy", x, resume=True), 2 * x)
    assert len(double.calls) == 1 + 3  # The fixture has three of the six blocks.
