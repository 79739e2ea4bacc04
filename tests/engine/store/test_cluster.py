import os
import signal

import numpy as np
import pytest
import zarr
from distributed import Client, LocalCluster

import fe_slicing as fs
from tests.engine.store.test_results import KINDS, on_disk
from tests.support import close, noise

X = noise(24, 20, 18)
SLICER = fs.SlidingSlicer((6, 6, 6), 4, unslice_mode="hann")


@pytest.fixture(scope="module")
def client():
    options = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, processes=True, **options) as cluster,
        Client(cluster) as client,
    ):
        yield client


@pytest.mark.parametrize("kind", KINDS)
def test_workers_read_and_write_storage_themselves(client, kind, tmp_path):
    tiled = fs.sliced(lambda x: x.cumsum(0), SLICER)
    close(tiled.store(tmp_path / "out.zarr", on_disk(kind, tmp_path, X), client=client)[...], tiled(X))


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
    result = fs.sliced(np.negative, fs.ConcatSlicer(4)).store(tmp_path / "out.npy", x, resume=True)
    assert (result[:280] == x[:280]).all()
    assert (result[300:] == -x[300:]).all()
