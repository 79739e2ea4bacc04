"""`store` to an object store, which is a local S3 server with made-up keys; and jobs that are killed."""

import contextlib
import logging
import os
import random
import subprocess
import sys
import time
import uuid

import boto3
import numpy as np
import pytest
import rasterio
import xarray as xr
import zarr
from distributed import Client
from moto.server import ThreadedMotoServer
from obstore.store import from_url
from scipy import ndimage

import fe_slicing as fs
from fe_slicing.store._urls import Url
from tests.store import scene_job
from tests.store.job import SLICER, X, model
from tests.store.rasters import write_scene
from tests.store.test_resume import failing_after, interrupted
from tests.support import Recorder, close, identity, noise, same


@pytest.fixture(scope="module")
def endpoint():
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    server.stop()


@pytest.fixture
def bucket(endpoint, monkeypatch):
    for name in [name for name in os.environ if name.upper().startswith("AWS_") or name.upper().endswith("_PROXY")]:
        monkeypatch.delenv(name)
    keys = {"ACCESS_KEY_ID": "made-up", "SECRET_ACCESS_KEY": "made-up", "REGION": "us-east-1", "ENDPOINT_URL": endpoint}
    for name, value in keys.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    client = boto3.client("s3", region_name="us-east-1")
    client.create_bucket(Bucket=(name := uuid.uuid4().hex))
    yield f"s3://{name}"
    client.close()


def store_at(url):
    return zarr.storage.ObjectStore(from_url(url, client_options={"allow_http": True}), read_only=True)


def keys_in(bucket):
    return [entry["path"] for page in store_at(bucket).store.list() for entry in page]


def values_at(out):
    """What a reader finds there, or None."""
    if str(out).endswith(".tif"):
        if not out.exists():
            return None
        with rasterio.open(out) as dataset:
            return dataset.read()
    try:
        found = zarr.open(store_at(out) if isinstance(out, str) else out, mode="r")
    except (FileNotFoundError, ValueError):
        return None
    if isinstance(found, zarr.Array):
        return found[...]
    assert all(found[level["path"]][...].any() for level in found.attrs["ome"]["multiscales"][0]["datasets"])
    return found["0"][...]


EXPECTED = fs.sliced(model, SLICER)(X)


def test_an_unfinished_job_is_no_array_and_resumes(bucket):
    interrupted(out := f"{bucket}/a/out.zarr")
    assert values_at(out) is None
    with pytest.raises(fs.SlicingError, match="unfinished job"):
        fs.sliced(model, SLICER).store(out, X)
    with pytest.raises(fs.SlicingError, match="other values"):
        fs.sliced(model, SLICER).store(out, X + 1, resume=True)
    result = fs.sliced(resumed := Recorder(model), SLICER).store(out, X, resume=True)
    same(result[...], EXPECTED)
    same(values_at(out), EXPECTED)
    assert len(resumed.calls) < 160
    assert all(key.startswith("a/out.zarr/") for key in keys_in(bucket))


def test_an_earlier_result_stays_until_the_new_one_is_whole(bucket):
    fs.sliced(identity, fs.ConcatSlicer(1)).store(out := f"{bucket}/out.zarr", old := noise(300, 2))
    with pytest.raises(fs.SlicingError, match="exists"):
        fs.sliced(model, SLICER).store(out, X)
    interrupted(out, overwrite=True)
    same(values_at(out), old)
    same(fs.sliced(model, SLICER).store(out, X, resume=True)[...], EXPECTED)


@pytest.mark.parametrize("name", ["out.zarr", "out.ome.zarr"])
def test_a_stop_at_any_request_of_the_last_steps(bucket, name, monkeypatch):
    """It replaces an earlier result. A reader finds that one, the new one, or nothing."""
    x, tiled = noise(4, 4), fs.sliced(np.negative, fs.SlidingSlicer((2, 4)))
    left, found = [-1], set()

    def counted(method):
        def call(*args, **kwargs):
            left[0] -= 1
            if not left[0]:
                raise KeyboardInterrupt
            return method(*args, **kwargs)

        return call

    for method in ("write_bytes", "delete", "copy_to"):
        monkeypatch.setattr(Url, method, counted(getattr(Url, method)))
    for stop in range(1, 100):
        left[0], out = -1, f"{bucket}/{stop}/{name}"
        fs.sliced(identity, fs.SlidingSlicer((4, 2))).store(out, x)
        left[0] = stop
        try:
            tiled.store(out, x, overwrite=True)
            break
        except KeyboardInterrupt:
            values = values_at(out)
        found.add(
            "none" if values is None else "old" if (values == x).all() else "new" if (values == -x).all() else "?"
        )
        same(tiled.store(out, x, resume=True, overwrite=stop <= 3)[...], -x)
        assert all(key.startswith(name) for key in keys_in(f"{bucket}/{stop}"))
    assert found == {"old", "none", "new"}


@pytest.mark.parametrize("name", ["s3:out.zarr", "s3:out.ome.zarr", "out.ome.zarr", "out.tif"])
def test_kills_at_random_moments(name, bucket, tmp_path):
    write_scene(tmp_path / "in.tif")
    out, rng = f"{bucket}/{name[3:]}" if name.startswith("s3:") else tmp_path / name, random.Random(0)
    with rasterio.open(tmp_path / "in.tif") as scene:
        expected = fs.sliced(scene_job.model, scene_job.SLICER).store(tmp_path / "whole.npy", scene)
        for attempt in range(8):
            command = [sys.executable, scene_job.__file__, scene.name, out]
            with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
                # The first are killed among the pieces. The later ones do all that are left, and are killed soon after.
                for _ in range(rng.randrange(1, 12) if attempt < 4 else 1000):
                    if process.stdout.readline() in (b"", b"last\n"):
                        break
                time.sleep(rng.random() * (0.01 if attempt < 4 else 0.1 * (attempt - 3)))
                process.kill()
            if (values := values_at(out)) is not None:
                same(values, expected)
        fs.sliced(scene_job.model, scene_job.SLICER).store(out, scene, resume=True, job="scene")
    same(values_at(out), expected)


def test_ids_labels_and_pyramids_go_there_too(bucket):
    picture = np.kron(noise(9, 9) > 0.8, np.ones((5, 5)))
    counting = fs.sliced(lambda p: ndimage.label(p)[0], [fs.HaloSlicer((8, 8), 2, unslice=None), fs.InstanceUnslicer()])
    same(counting.store(f"{bucket}/ids.zarr", picture)[...], counting(picture))
    field = xr.DataArray(picture, {"y": np.arange(45) * 2.0}, ("y", "x"), name="field")
    tiled = fs.sliced(np.negative, fs.SlidingSlicer({"y": 16, "x": 16}))
    xr.testing.assert_equal(tiled.store(f"{bucket}/field.zarr", field), -field)
    xr.testing.assert_equal(xr.open_zarr(store_at(f"{bucket}/field.zarr"))["field"], -field)
    tiled.store(f"{bucket}/field.ome.zarr", field)
    assert zarr.open_group(store_at(f"{bucket}/field.ome.zarr"), mode="r")["0"][...].min() == -1
    assert not [key for key in keys_in(bucket) if ".partial" in key]


def test_workers_write_there(bucket):
    with Client(processes=False, n_workers=2, threads_per_worker=1, dashboard_address=None) as client:
        close(fs.sliced(model, SLICER).store(f"{bucket}/out.zarr", X, client=client)[...], EXPECTED)


def test_a_later_job_takes_the_path_over(bucket):
    out, calls = f"{bucket}/out.zarr", []

    def overtaken(piece):
        calls.append(None)
        if len(calls) == 100:
            fs.sliced(model, SLICER).store(out, X, resume=True)
        return model(piece)

    with pytest.raises(fs.SlicingError, match="taken .* over"):
        fs.sliced(overtaken, SLICER).store(out, X)
    same(values_at(out), EXPECTED)


def test_what_is_not_ours_is_never_replaced(bucket):
    source = fs.sliced(identity, SLICER).store(f"{bucket}/in.zarr", X)
    with pytest.raises(fs.SlicingError, match="written over the input"):
        fs.sliced(model, SLICER).store(f"{bucket}/in.zarr", source, overwrite=True)
    store_at(bucket).store.put("mine.zarr/notes.txt", b"keep")
    with pytest.raises(fs.SlicingError, match="never replaced"):
        fs.sliced(model, SLICER).store(f"{bucket}/mine.zarr", X, overwrite=True)
    assert "mine.zarr/notes.txt" in keys_in(bucket)


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("s3://no-such-bucket/out.zarr", "Check that the bucket exists"),
        ("s3:///out.zarr", "must name a bucket"),
        ("{bucket}/out.tif", "end in .zarr"),
        ("{bucket}", "end in .zarr"),
        ("{bucket}/out.zarr?signature=secret", "no query"),
        ("s3://key:secret/2@bucket/out.zarr", "no query or password"),
        ("{bucket}/a%20b.zarr", "Choose another name"),
        ("s4://bucket/out.zarr", "cannot write to"),
    ],
)
def test_a_bad_url_is_refused_before_the_model_runs(bucket, url, message):
    with pytest.raises(fs.SlicingError, match=message) as caught:
        fs.sliced(failing_after(0), SLICER).store(url.format(bucket=bucket), X)
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize(
    ("module", "out", "extra"),
    [
        ("obstore", "{bucket}/out.zarr", "cloud"),
        ("ome_zarr_models", "out.ome.zarr", "ome"),
        ("rasterio", "out.tif", "geotiff"),
    ],
)
def test_a_missing_extra_is_named_before_the_model_runs(module, out, extra, bucket, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ModuleNotFoundError, match=rf"\.\[{extra}\]"):
        fs.sliced(failing_after(0), SLICER).store(out.format(bucket=bucket), X)


def test_a_named_job_resumes_without_running_finished_pieces(tmp_path):
    interrupted(out := tmp_path / "out.zarr", job="model 3 on scan 7")
    with pytest.raises(fs.SlicingError, match="begun with job='model 3 on scan 7'"):
        fs.sliced(model, SLICER).store(out, X, resume=True, job="model 4 on scan 7")
    with pytest.raises(fs.SlicingError, match="other values"):
        fs.sliced(model, SLICER).store(out, X + 1, resume=True, job="model 3 on scan 7")
    for most in (140, 1):
        same(
            fs.sliced(own := Recorder(model), SLICER).store(out, X, resume=True, job="model 3 on scan 7")[...], EXPECTED
        )
        assert len(own.calls) <= most
    for given, place in ((3, out), ("a name", np.empty_like(X))):
        with pytest.raises((TypeError, fs.SlicingError), match="job "):
            fs.sliced(model, SLICER).store(place, X, job=given)


def test_a_name_with_every_sign_that_is_allowed(bucket):
    out = f"{bucket}/a b=1/!_.'()+,@:&$;-.zarr"
    same(fs.sliced(identity, fs.ConcatSlicer(2)).store(out, x := noise(4))[...], x)
    assert all(f"{bucket}/{key}".startswith(out + "/") for key in keys_in(bucket))


@pytest.mark.parametrize("options", [{}, {"resume": True}, {"overwrite": True}])
def test_a_second_job_during_the_copy_into_place(bucket, options, monkeypatch):
    out, x, tiled, copy_to = f"{bucket}/out.zarr", noise(4), fs.sliced(np.negative, fs.ConcatSlicer(2)), Url.copy_to

    def then_another(*arguments):
        monkeypatch.setattr(Url, "copy_to", copy_to)
        copy_to(*arguments)
        with contextlib.nullcontext() if options else pytest.raises(fs.SlicingError, match="unfinished job"):
            tiled.store(out, x, **options)

    monkeypatch.setattr(Url, "copy_to", then_another)
    with pytest.raises(fs.SlicingError, match="taken .* over") if options else contextlib.nullcontext():
        tiled.store(out, x)
    same(values_at(out), -x)


def test_a_named_job_still_checks_inputs_that_cost_no_model(tmp_path):
    x, first, adding = noise(8), Recorder(np.negative), fs.sliced(np.add, fs.ConcatSlicer(2))
    stage = fs.sliced(first, fs.ConcatSlicer(2)).lazy(x)
    adding.store(tmp_path / "sum.zarr", stage, x, job="a")
    fs.resampled(x, (16,)).store(tmp_path / "fine.zarr", job="a")
    with pytest.raises(fs.SlicingError, match="other values"):
        adding.store(tmp_path / "sum.zarr", stage, x + 1, job="a", resume=True)
    with pytest.raises(fs.SlicingError, match="other values"):
        fs.resampled(x + 1, (16,)).store(tmp_path / "fine.zarr", job="a", resume=True)
