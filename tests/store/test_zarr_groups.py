"""An output inside a Zarr group."""

import shutil
from pathlib import Path

import dask.array
import numpy as np
import pytest
import xarray
import zarr

import fe_slicing as fs
from fe_slicing.store._groups import without_format_warnings
from tests.support import Recorder, noise, same

X = noise(24, 20)
TILES = fs.HaloSlicer((6, 5), 1)
both_formats = pytest.mark.parametrize("version", [2, 3])


def pyramid(folder, version):
    group = zarr.create_group(folder / "scan.zarr", zarr_format=version, attributes={"multiscales": [{"name": "scan"}]})
    group.create_array("0", data=X, chunks=(8, 8))
    return group


def files_in(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def failing_after(calls):
    def model(x):
        if len(recorder.calls) == calls:
            raise ZeroDivisionError
        return -x

    return (recorder := Recorder(model))


@both_formats
@pytest.mark.parametrize("read", [lambda array: array, dask.array.from_zarr], ids=["zarr", "dask"])
def test_it_writes_and_resumes_and_leaves_the_rest_alone(tmp_path, version, read):
    group, root = pyramid(tmp_path, version), tmp_path / "scan.zarr"
    before, path, model = files_in(root), root / "labels/cells/0", failing_after(10)
    with pytest.raises(ZeroDivisionError):
        fs.sliced(model, TILES).store(path, read(group["0"]))
    assert (files_in(root), sorted(group)) == (before, ["0"])
    same(fs.sliced(model, TILES).store(str(path), read(group["0"]), resume=True)[:], -X)
    assert len(model.calls) < 10 + 16
    same(group["labels"]["cells"]["0"][:], -X)
    assert group["labels/cells/0"].metadata.zarr_format == version
    assert {name: data for name, data in files_in(root).items() if name.parts[0] != "labels"} == before
    assert list(tmp_path.iterdir()) == [root]
    same(fs.sliced(np.abs, TILES).store(path, group["0"], overwrite=True)[:], np.abs(X))


@both_formats
def test_nothing_else_in_it_is_written_over(tmp_path, version):
    group, root, tiled = pyramid(tmp_path, version), tmp_path / "scan.zarr", fs.sliced(np.abs, TILES)
    group.create_array("labels/0", data=X)
    before = files_in(root)
    for name, message in {
        "0": "written over the input",
        "0/inside": "written over the input",
        "labels": "never replaced",
        "labels/0/inside": "Cannot tell which format",
        ".zmetadata": "Cannot tell which format",
        "../other.zarr/0": "Zarr group that exists",
    }.items():
        with pytest.raises(fs.SlicingError, match=message):
            tiled.store(root / name, group["0"], overwrite=True)
    with pytest.raises(fs.SlicingError, match="exists. Pass overwrite=True"):
        tiled.store(root / "labels/0", group["0"])
    assert (files_in(root), list(tmp_path.iterdir())) == (before, [root])


@both_formats
def test_consolidated_metadata_stays_true(tmp_path, version):
    pyramid(tmp_path, version)
    with without_format_warnings():
        zarr.consolidate_metadata(root := tmp_path / "scan.zarr")
    for x in (X, (X[:12] * 9).astype("int8")):
        fs.sliced(np.abs, TILES).store(root / "labels/0", x, overwrite=True)
        group = zarr.open_consolidated(root)
        same(group["labels/0"][:], np.abs(x))
        assert group.attrs["multiscales"] == [{"name": "scan"}]


@both_formats
def test_a_labelled_result_is_a_group_of_its_own(tmp_path, version):
    dataset = xarray.Dataset({"light": (("y", "x"), X)}, {"y": np.arange(24), "x": np.arange(20)})
    with without_format_warnings():
        dataset.to_zarr(root := tmp_path / "scene.zarr", zarr_format=version)
    tiled = fs.sliced(
        lambda x: (x[::2, ::2] > 1).astype("uint8"), fs.HaloSlicer({"y": 2, "x": 2}, 0, align=2, scale=0.5)
    )
    tiled.store(root / "labels", xarray.open_zarr(root).light)
    xarray.testing.assert_identical(xarray.open_zarr(root).load(), dataset)
    for opened in (xarray.open_zarr(root, group="labels"), xarray.open_zarr(root / "labels")):
        xarray.testing.assert_identical(opened.light.load(), tiled(dataset.light))
        assert opened.light.dtype == "uint8"


def test_work_that_lies_beside_the_array_is_taken_up(tmp_path):
    """Where a job is begun before its folder is a group, or the hierarchy is a file system of its own."""
    path, model = tmp_path / "out.zarr", failing_after(10)
    with pytest.raises(ZeroDivisionError):
        fs.sliced(model, TILES).store(path, X)
    zarr.create_group(tmp_path)
    same(fs.sliced(model, TILES).store(path, X, resume=True)[:], -X)
    assert len(model.calls) < 10 + 16


def test_an_unfinished_labelled_job_in_a_group_still_resumes(tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "data" / "store_v2_labelled", tmp_path, dirs_exist_ok=True)
    x = xarray.DataArray(np.arange(1.0, 25), {"t": np.arange(24) / 2}, "t", "level")
    tiled = fs.sliced(model := Recorder(np.negative), fs.SlidingSlicer({"t": 6}))
    xarray.testing.assert_identical(tiled.store(tmp_path / "scan.zarr/a/b", x, resume=True).load(), -x)
    assert [call[0] for call in model.calls] == [1, 13, 19]
