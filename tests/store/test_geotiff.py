"""rasterio's datasets as inputs and outputs, and `store` to a GeoTIFF."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import rasterio
import rioxarray
import torch
from distributed import Client
from scipy import ndimage

import fe_slicing as fs
from fe_slicing.store._geotiff import GeoTiff
from tests.store.rasters import CRS, TRANSFORM, holes_in, write_scene
from tests.support import Recorder, close, same

HOLES = holes_in((300, 280))
TILES = fs.HaloSlicer((-1, 64, 64), 1)


def blur(x):
    return ndimage.uniform_filter(x.astype("float32"), (1, 3, 3))[:2]


def classes(x):
    return x.argmax(0, keepdims=True).astype("uint8")


@pytest.fixture
def scene(tmp_path):
    values = write_scene(tmp_path / "in.tif")
    with rasterio.open(tmp_path / "in.tif") as dataset:
        yield dataset, values


def read(path):
    with rasterio.open(path) as dataset:
        return dataset.read(masked=True), dataset.profile, dataset.overviews(1)


@pytest.mark.parametrize("kind", ["rasterio", "rioxarray", "by name", "masked"])
def test_a_scene_keeps_its_place_and_its_nodata(scene, kind, tmp_path):
    dataset, values = scene
    x = dataset if kind == "rasterio" else rioxarray.open_rasterio(dataset.name, masked=kind == "masked")
    slicer = fs.HaloSlicer({"y": 64, "x": 64}, 1) if kind == "by name" else TILES
    stored = fs.sliced(model := Recorder(blur), slicer).store(tmp_path / "out.tif", x, memory="2MB")
    result, profile, overviews = read(tmp_path / "out.tif")
    assert (profile["crs"], profile["transform"], profile["tiled"], overviews) == (CRS, TRANSFORM, True, [2])
    assert profile["compress"] == "deflate"
    np.testing.assert_equal(profile["nodata"], np.nan if kind == "masked" else -9999)
    same(result.mask, np.broadcast_to(HOLES, result.shape))
    close(result.filled(0), blur(values) * ~HOLES)
    same(stored[:, 5:200:3, -7], result.data[:, 5:200:3, -7])
    assert all(call.min() >= 0 for call in model.calls)
    assert sorted(os.listdir(tmp_path)) == ["in.tif", "out.tif"]
    x.close()


def test_a_plain_call_on_a_dataset_gives_a_masked_array(scene):
    close(fs.sliced(blur, TILES)(scene[0]).filled(-1), np.where(HOLES, -1, blur(scene[1])))


def test_labels_of_a_picture_whose_nodata_is_0(tmp_path):
    values = write_scene(tmp_path / "in.tif", dtype="uint8", nodata=0)
    with rasterio.open(tmp_path / "in.tif", "r+") as dataset:
        values[1, 100, 200] = 0
        dataset.write(values)
    with rasterio.open(tmp_path / "in.tif") as dataset:
        fs.sliced(classes, TILES).store(tmp_path / "out.tif", dataset)
    result, profile, _ = read(tmp_path / "out.tif")
    assert profile["nodata"] == 255
    same(result.data, np.where(HOLES, 255, classes(values)).astype("uint8"))
    with rasterio.open(tmp_path / "out.tif", overview_level=0) as overview:
        assert set(np.unique(overview.read())) == {0, 1, 2, 255}


def test_a_datasets_own_mask_counts(tmp_path):
    values = write_scene(tmp_path / "in.tif", dtype="uint8", nodata=None)
    with rasterio.open(tmp_path / "in.tif", "r+") as dataset:
        dataset.write_mask(~HOLES)
    with rasterio.open(tmp_path / "in.tif") as dataset:
        same(fs.sliced(classes, TILES)(dataset).filled(9), np.where(HOLES, 9, classes(values)).astype("uint8"))


@pytest.mark.parametrize(
    ("slicer", "model", "change"),
    [
        (fs.SlidingSlicer((-1, 20, 20), scale=0.5), lambda x: x[:, ::2, ::2], rasterio.Affine.scale(2)),
        (fs.HaloSlicer((-1, 64, 64), 3, valid=True), lambda x: x[:, 3:-3, 3:-3], rasterio.Affine.translation(3, 3)),
        (fs.SlidingSlicer((-1, 20, 20), out_axes=(0, 1)), lambda x: np.moveaxis(x, 0, -1), rasterio.Affine.identity()),
        (fs.SlidingSlicer((..., 20, 20)), lambda x: x[0] > 50, rasterio.Affine.identity()),
    ],
)
def test_the_transform_follows_the_result(slicer, model, change, tmp_path):
    rotated = TRANSFORM @ rasterio.Affine.rotation(20)
    values = write_scene(tmp_path / "in.tif", nodata=None, transform=rotated)
    with rasterio.open(tmp_path / "in.tif") as dataset:
        stored = fs.sliced(model, slicer).store(tmp_path / "out.tif", dataset)
    result, profile, _ = read(tmp_path / "out.tif")
    assert profile["transform"].almost_equals(rotated @ change, 1e-8)
    assert profile["nodata"] is None
    same(stored[...], model(values))
    assert result.shape[1:] == tuple(n for n in stored.shape if n > 3)


def test_a_cropped_and_flipped_raster_goes_by_its_coordinates(scene, tmp_path):
    with rioxarray.open_rasterio(scene[0].name) as whole:
        fs.sliced(blur, TILES).store(tmp_path / "out.tif", part := whole[:, 100:20:-1, 30:])
        assert read(tmp_path / "out.tif")[1]["transform"].almost_equals(part.rio.transform(recalc=True), 1e-6)


def test_stages_hand_on_the_place_and_the_nodata(scene, tmp_path):
    coarse = fs.resampled(fs.sliced(blur, TILES).lazy(scene[0]), (-1, 150, 70), finish=classes)
    stored = coarse.store(tmp_path / "coarse.tif")
    fs.sliced(abs, TILES).store(tmp_path / "again.tif", stored)
    for name in ("coarse.tif", "again.tif"):
        result, profile, _ = read(tmp_path / name)
        assert profile["transform"].almost_equals(TRANSFORM @ rasterio.Affine.scale(4, 2), 1e-8)
        same(result.mask[0], HOLES[1::2, 2::4])


def test_layerwise_writes_a_geotiff(tmp_path):
    values, model = write_scene(tmp_path / "in.tif", nodata=None), torch.nn.Conv2d(3, 2, 3, padding=1)
    with rasterio.open(tmp_path / "in.tif") as dataset:
        for _ in range(2):
            fs.layerwise(model, memory="1MB").store(tmp_path / "out.tif", dataset, resume=True)
    result, profile, _ = read(tmp_path / "out.tif")
    assert (profile["crs"], profile["transform"]) == (CRS, TRANSFORM)
    close(result.data, model(torch.from_numpy(values)), 1e-4)


def test_an_open_dataset_takes_the_result(scene, tmp_path):
    dataset, values = scene
    profile = {**dataset.profile, "count": 1, "dtype": "uint8", "nodata": None}
    with rasterio.open(tmp_path / "out.tif", "w", **profile) as out:
        assert fs.sliced(classes, TILES).store(out, dataset, memory="1MB") is out
    same(read(tmp_path / "out.tif")[0].filled(9), np.where(HOLES, 9, classes(values)).astype("uint8"))
    for change, message in (({"nodata": 0}, "give the slicer fill=0"), ({"count": 2}, "Open one that matches")):
        with (
            rasterio.open(tmp_path / "bad.tif", "w", **{**profile, **change}) as out,
            pytest.raises(fs.SlicingError, match=message),
        ):
            fs.sliced(classes, TILES).store(out, dataset)


def test_on_a_cluster(scene, tmp_path):
    with Client(processes=False, n_workers=2, threads_per_worker=1, dashboard_address=None) as client:
        fs.sliced(blur, TILES).store(tmp_path / "out.tif", scene[0], client=client)
    close(read(tmp_path / "out.tif")[0].filled(0), blur(scene[1]) * ~HOLES)


def test_existing_files(scene, tmp_path):
    out, dataset = tmp_path / "out.tif", scene[0]
    write_scene(out)
    stale, tiled = tmp_path / "out.tif.aux.xml", fs.sliced(blur, TILES)
    stale.write_text("<PAMDataset/>")
    for options, message in (({}, "exists"), ({"resume": True}, "not the result of a store")):
        with pytest.raises(fs.SlicingError, match=message):
            tiled.store(out, dataset, **options)
    first = tiled.store(out, dataset, overwrite=True)[...]
    assert not stale.exists()
    same(tiled.store(out, dataset, resume=True)[...], first)
    with pytest.raises(fs.SlicingError, match="come out differently"):
        fs.sliced(lambda x: blur(x) + 1, TILES).store(out, dataset, resume=True)
    with rioxarray.open_rasterio(dataset.name) as raster:
        for x in (dataset, raster):
            with pytest.raises(fs.SlicingError, match="written over the input"):
                tiled.store(dataset.name, x, overwrite=True)
    (tmp_path / "notes.tif").write_text("mine")
    with pytest.raises(fs.SlicingError, match="never replaced"):
        tiled.store(tmp_path / "notes.tif", dataset, overwrite=True)


@pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
def test_what_lies_on_no_map_is_refused_before_the_model_runs(tmp_path):
    values = write_scene(tmp_path / "in.tif", crs=None, transform=None)
    with rasterio.open(tmp_path / "in.tif") as dataset, rioxarray.open_rasterio(tmp_path / "in.tif") as raster:
        for x in (values, dataset, raster):
            with pytest.raises(fs.SlicingError, match="the input has no transform"):
                fs.sliced(model := Recorder(blur), TILES).store(tmp_path / "out.tif", x)
            assert not model.calls
    assert os.listdir(tmp_path) == ["in.tif"]
    with pytest.raises(fs.SlicingError, match="is closed"):
        fs.sliced(blur, TILES)(dataset)


MEASURING = """
import re, threading, time
import rasterio, fe_slicing as fs
from tests.store.rasters import write_scene
from scipy import ndimage

def resident():
    # The work file's mapped pages are the kernel's cache, and do not count.
    return 1024 * int(re.search(r"RssAnon:\\s+(\\d+)", open("/proc/self/status").read())[1])

def watch():
    while not time.sleep(0.001):
        seen[-1] = max(seen[-1], resident())

def run(name):
    tiled = fs.sliced(lambda x: ndimage.uniform_filter(x, (1, 3, 3)), fs.HaloSlicer((-1, 256, 256), 1))
    with rasterio.open(name) as dataset:
        tiled.store("out-" + name, dataset, memory="30MB")

write_scene("small.tif", tiled=True)
run("small.tif")
seen = [resident()] * 2
threading.Thread(target=watch, daemon=True).start()
run("large.tif")
print(seen[1] - seen[0])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_scene_of_twenty_times_the_budget(tmp_path):
    shape = 12_288, 4_096
    holes, row = holes_in(shape), np.linspace(1, 99, shape[1], dtype="float32")
    place = {"crs": CRS, "transform": TRANSFORM, "nodata": -9999, "tiled": True, "compress": "deflate", "zlevel": 1}
    with rasterio.open(tmp_path / "large.tif", "w", "GTiff", *shape[::-1], 3, dtype="float32", **place) as dataset:
        dataset.write(np.broadcast_to(np.where(holes, np.float32(-9999), row), (3, *shape)))
    assert 3 * 4 * holes.size > 20 * 30e6
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    done = subprocess.run([sys.executable, "-c", MEASURING], cwd=tmp_path, env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    assert int(done.stdout) < 1.5 * 30e6
    with rasterio.open(tmp_path / "out-large.tif") as dataset:
        assert (dataset.crs, dataset.transform, dataset.nodata) == (CRS, TRANSFORM, -9999)
        result = dataset.read(2, masked=True)
    same(result.mask, holes)
    assert np.abs(result - ndimage.uniform_filter(row * ~holes, 3)).max() < 1e-3


@pytest.mark.parametrize("dtype", ["int64", "uint64"])
def test_labels_of_64_bits_keep_their_nodata(dtype, tmp_path):
    write_scene(tmp_path / "in.tif", dtype="uint16", nodata=0)
    with rasterio.open(tmp_path / "in.tif") as dataset:
        fs.sliced(lambda x: classes(x).astype(dtype), TILES).store(tmp_path / "out.tif", dataset)
        with pytest.raises(fs.SlicingError, match="smaller `fill`"):
            fs.sliced(lambda x: x.astype(dtype), fs.HaloSlicer((-1, 64, 64), 1, fill=2**62)).store(
                tmp_path / "b.tif", dataset
            )
    same(read(tmp_path / "out.tif")[0].mask[0], HOLES)


@pytest.mark.parametrize("opened", [rasterio.open, rioxarray.open_rasterio])
def test_a_nodata_that_is_given_counts_as_a_declared_one(opened, tmp_path):
    write_scene(tmp_path / "in.tif", dtype="uint8", nodata=None)
    with rasterio.open(tmp_path / "in.tif", "r+") as dataset:
        dataset.write(np.uint8([0, 0, 9])[:, None, None] * ~HOLES)
    with opened(tmp_path / "in.tif") as blue:
        fs.sliced(classes, TILES, nodata=0).store(tmp_path / "out.tif", blue)
    same(read(tmp_path / "out.tif")[0].filled(7)[0], np.where(HOLES, 7, 2).astype("uint8"))


def test_a_part_of_a_rotated_raster(tmp_path):
    write_scene(tmp_path / "in.tif", transform=(rotated := TRANSFORM @ rasterio.Affine.rotation(20)))
    with rioxarray.open_rasterio(tmp_path / "in.tif") as whole:
        fs.sliced(blur, TILES).store(tmp_path / "out.tif", whole[:, 99:9:-1, 20:])
    expected = rotated @ rasterio.Affine(1, 0, 20, 0, -1, 100)
    assert read(tmp_path / "out.tif")[1]["transform"].almost_equals(expected, 1e-6)


def test_a_resume_is_refused_if_the_scene_has_moved(tmp_path):
    write_scene(tmp_path / "a.tif", nodata=None)
    write_scene(tmp_path / "b.tif", nodata=None, transform=TRANSFORM @ rasterio.Affine.translation(1, 0))
    for number, job in enumerate([fs.sliced(blur, TILES), fs.layerwise(torch.nn.Conv2d(3, 1, 1))]):
        with rasterio.open(tmp_path / "a.tif") as first, rasterio.open(tmp_path / "b.tif") as moved:
            job.store(tmp_path / f"{number}.tif", first)
            with pytest.raises(fs.SlicingError, match="another affine, spacing, transform or CRS"):
                job.store(tmp_path / f"{number}.tif", moved, resume=True)


@pytest.mark.parametrize("share", [0.3, 0.7, 0.9, 0.999])
@pytest.mark.parametrize("shape", [(200, 200), (600, 500)])
def test_a_file_that_a_full_disk_cuts_short_is_not_published(shape, share, tmp_path, monkeypatch):
    resource, tiled, assembled = pytest.importorskip("resource"), fs.sliced(blur, TILES), GeoTiff.assembled

    def with_little_room(*arguments):
        usual = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (int(share * (tmp_path / "whole.tif").stat().st_size), usual[1]))
        try:
            return assembled(*arguments)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, usual)

    write_scene(tmp_path / "in.tif", shape)
    with rasterio.open(tmp_path / "in.tif") as dataset:
        expected = tiled.store(tmp_path / "whole.tif", dataset)[...]
        with monkeypatch.context() as patch:
            patch.setattr(GeoTiff, "assembled", with_little_room)
            with pytest.raises(OSError, match="Make room on the disk"):
                tiled.store(tmp_path / "out.tif", dataset)
        assert not (tmp_path / "out.tif").exists()
        same(tiled.store(tmp_path / "out.tif", dataset, resume=True)[...], expected)
