import os
import shutil
import signal
import threading
import time
import uuid

import dask.array
import h5py
import numpy as np
import pytest
import torch
import zarr
from distributed import Client, LocalCluster

import fe_slicing as fs
from fe_slicing.store._file_sink import FileWriter
from tests.store.test_results import KINDS, on_disk
from tests.support import Recorder, close, identity, noise

X = noise(24, 20, 18)
SLICER = fs.SlidingSlicer((6, 6, 6), 4, unslice_mode="hann")


@pytest.fixture(scope="module")
def client():
    options = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, processes=True, **options) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.mark.parametrize("kind", KINDS)
def test_workers_read_and_write_storage_themselves(client, kind, tmp_path):
    tiled = fs.sliced(lambda x: x.cumsum(0), SLICER)
    close(tiled.store(tmp_path / "out.zarr", on_disk(kind, tmp_path, X), client=client)[...], tiled(X))


def test_each_task_may_have_threads_of_its_own(client, tmp_path):
    def model(x):
        return x.cumsum(0) + threading.current_thread().name.startswith("fe_slicing-worker")

    result = fs.sliced(model, SLICER, workers=2, memory="1MB").store(tmp_path / "out.zarr", X, client=client)
    close(result[...], fs.sliced(model, SLICER)(X) + 1)


def test_the_callers_arrays(client, tmp_path):
    tiled = fs.sliced(lambda x: x.cumsum(0), SLICER)
    awkward = zarr.create_array(tmp_path / "out.zarr", shape=X.shape, dtype="float32", chunks=(3, 8, 5))
    mapped = np.lib.format.open_memmap(tmp_path / "out.npy", "w+", "float32", X.shape)
    for out in (awkward, mapped):
        close(tiled.store(out, X, client=client)[...], tiled(X))
    for out in (np.empty_like(X), zarr.zeros(X.shape)):
        with pytest.raises(fs.SlicingError, match="their own copy"):
            tiled.store(out, X, client=client)


def test_the_model_arrives_once_and_a_killed_worker_loses_nothing(client, tmp_path):
    caller = os.getpid()

    class Model:
        def __init__(self):
            self.calls = 0

        def __setstate__(self, state):
            self.calls = 0
            with (tmp_path / "arrivals").open("a") as file:
                file.write(f"{os.getpid()}\n")

        def __call__(self, x):
            self.calls += 1
            if self.calls == 30 and os.getpid() != caller:
                try:
                    (tmp_path / "killed").touch(exist_ok=False)
                    os.kill(os.getpid(), signal.SIGKILL)
                except FileExistsError:
                    pass
            return x.cumsum(0)

    tiled = fs.sliced(Model(), SLICER)
    close(tiled.store(tmp_path / "out.npy", X, client=client), tiled(X))
    arrivals = (tmp_path / "arrivals").read_text().split()
    assert (tmp_path / "killed").exists()
    assert len(arrivals) == len(set(arrivals)) >= 2
    client.wait_for_workers(2)


def test_a_models_error_comes_through_and_the_job_resumes_anywhere(client, tmp_path):
    x = np.arange(400.0)
    with pytest.raises(ZeroDivisionError):
        fs.sliced(lambda p: p * (1 / bool(p[0] < 300)), fs.ConcatSlicer(4)).store(
            tmp_path / "out.npy", x, client=client
        )
    with pytest.raises(fs.SlicingError, match="another model"):
        fs.sliced(np.negative, fs.ConcatSlicer(4)).store(tmp_path / "out.npy", x, resume=True)
    tiled = fs.sliced(model := Recorder(), fs.ConcatSlicer(4))
    with pytest.raises(fs.SlicingError, match="holds other values"):
        tiled.store(tmp_path / "out.npy", np.where(x == 150, 0, x), resume=True, client=client)
    close(tiled.store(tmp_path / "out.npy", x, resume=True), x)
    assert len(model.calls) < 40


def test_workers_note_what_they_read_of_a_lazy_input(client, tmp_path):
    source, tiled = zarr.create_array(tmp_path / "in.zarr", data=X, chunks=(8, 8, 8)), fs.sliced(np.negative, SLICER)
    tiled.store(tmp_path / "out.zarr", source, client=client)
    close(tiled.store(tmp_path / "out.zarr", X, resume=True)[...], -X)
    source[23, 0, 9] = 0
    with pytest.raises(fs.SlicingError, match="holds other values"):
        tiled.store(tmp_path / "out.zarr", source, client=client, resume=True)


def test_workers_on_other_machines_leave_a_mapped_file_to_the_caller(client, tmp_path, monkeypatch):
    monkeypatch.setattr("fe_slicing.store._cluster._shares_our_machine", lambda client: False)
    written, real = [], FileWriter.write
    monkeypatch.setattr(FileWriter, "write", lambda self, *args: written.append(args[1].size) or real(self, *args))
    mapped = np.lib.format.open_memmap(tmp_path / "own.npy", "w+", "float32", X.shape)
    tiled = fs.sliced(lambda x: (-x, x + 1, x * 2), SLICER)
    results = tiled.store((tmp_path / "a.npy", tmp_path / "b.zarr", mapped), X, client=client)
    for result, expected in zip(results, (-X, X + 1, X * 2), strict=True):
        close(result[...], expected)
    assert sum(written) == X.size


def test_a_worker_that_cannot_find_the_input_refuses(client, tmp_path):
    source = zarr.create_array(tmp_path / "in.zarr", data=X)

    def model(piece):  # It is first called here, before any worker has started.
        shutil.rmtree(tmp_path / "in.zarr", ignore_errors=True)
        return piece

    with pytest.raises(fs.SlicingError, match="cannot find .*in.zarr"):
        fs.sliced(model, SLICER).store(tmp_path / "out.zarr", source, client=client)


@pytest.mark.parametrize("kind", ["path", "array"])
def test_a_task_that_outlives_ctrl_c_writes_nothing(client, tmp_path, monkeypatch, kind):
    caller, x = os.getpid(), np.arange(1.0, 5.0)
    out = tmp_path / "out.npy" if kind == "path" else np.lib.format.open_memmap(tmp_path / "out.npy", "w+", float, (4,))

    def wait_for(name):
        deadline = time.monotonic() + 100
        while not (tmp_path / name).exists() and time.monotonic() < deadline:
            time.sleep(0.01)

    def old(piece):
        if os.getpid() != caller:
            (tmp_path / "began").touch()
            wait_for("go on")
        return piece * 100

    def new(piece):
        if piece[0] == 4:  # The other blocks are written by now.
            (tmp_path / "go on").touch()
            client.gather([client.submit(id, 0, workers=[name], pure=False) for name in client.nthreads()])
        return -piece

    def interrupt(*args, **kwargs):
        wait_for("began")
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("distributed.wait", interrupt)
        fs.sliced(old, fs.ConcatSlicer(1)).store(out, x, client=client)
    close(fs.sliced(new, fs.ConcatSlicer(1)).store(out, x, overwrite=True, memory=72), -x)


@pytest.mark.parametrize("wrap", [identity, lambda x: dask.array.from_array(x, name=False) + 0])
def test_what_workers_would_harm_or_miss_is_refused_first(client, tmp_path, wrap):
    model = Recorder()
    tiled, out = fs.sliced(model, SLICER), tmp_path / "out.npy"
    in_memory = zarr.create_array(f"memory://{uuid.uuid4().hex}/a.zarr", data=X)
    with zarr.storage.ZipStore(tmp_path / "in.zip", mode="w") as zipped, h5py.File(tmp_path / "in.h5", "w") as file:
        for place, x, message in [
            (out, wrap(zarr.create_array(zipped, data=X)), "ZipStore .* is open for writing"),
            (out, file.create_dataset("x", data=X), "open for writing"),
            (out, wrap(in_memory), "this process alone"),
            (in_memory, X, "this process alone"),
        ]:
            with pytest.raises(fs.SlicingError, match=message):
                tiled.store(place, x, client=client)
    assert model.calls == []
    with zarr.storage.ZipStore(tmp_path / "in.zip", mode="r") as zipped:
        close(fs.sliced(np.negative, SLICER).store(out, wrap(zarr.open_array(zipped, mode="r")), client=client), -X)


def test_arrays_keep_their_settings_and_their_directory(client, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    zarr.create_array("in.zarr", data=X)
    out = zarr.create_array("o.zarr", shape=X.shape, dtype="f4", chunks=(8, 8, 8), config={"write_empty_chunks": True})
    fs.sliced(np.zeros_like, SLICER).store(out, X, client=client)
    assert out.nchunks_initialized == out.nchunks
    close(fs.sliced(np.negative, SLICER).store(out, dask.array.from_zarr("in.zarr"), client=client)[...], -X)


def test_workers_take_turns_at_a_chunk_that_they_share(client, tmp_path, monkeypatch):
    monkeypatch.setattr("fe_slicing.store._zarr._CHUNK_BYTES", 80)
    x = noise(40 * 101)
    result = fs.sliced(np.negative, fs.ConcatSlicer(101)).store(tmp_path / "out.zarr", x, client=client)
    assert result.chunks == (13,)
    close(result[...], -x)


def test_a_persisted_input_is_refused(client, tmp_path):
    with pytest.raises(fs.SlicingError, match="before persist"):
        fs.sliced(identity, SLICER).store(tmp_path / "out.npy", client.persist(dask.array.ones(X.shape)), client=client)


def test_a_workers_warning_reaches_the_caller(client, tmp_path):
    caller = os.getpid()

    def model(piece):
        if os.getpid() != caller:
            fs.Pipeline(torch.utils.data.DataLoader([{"x": 1}]), num_process=2)
        return piece

    with pytest.warns(fs.SlicingWarning, match="num_process has no effect") as caught:
        fs.sliced(model, fs.ConcatSlicer(4)).store(tmp_path / "out.npy", np.arange(40.0), client=client)
    assert len(caught) == 1
