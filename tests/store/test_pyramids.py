"""`store` to OME-Zarr, read back by ngff-zarr; and a scan's affine in Zarr."""

import shutil
from pathlib import Path

import ngff_zarr
import numpy as np
import pytest
import torch
import xarray as xr
import zarr
from monai.data import MetaTensor

import fe_slicing as fs
from tests.support import Recorder, close, identity, noise, same

AFFINE = torch.tensor([[0, -0.8, 0, 9], [0, 0, 0.7, -4], [2.5, 0, 0, 1], [0, 0, 0, 1]], dtype=torch.float64)
SCAN = MetaTensor(torch.from_numpy(noise(1, 20, 301, 270)), AFFINE)


def scores(x):
    return torch.cat([x, -x, x * x])


def labels(x):
    return (x.argmax(0, keepdim=True) * 100).byte()


def levels_of(path):
    return ngff_zarr.from_ngff_zarr(str(path), validate=False).images


@pytest.mark.parametrize("finish", [None, labels])
def test_a_scans_pyramid_has_its_spacing(finish, tmp_path):
    tiled = fs.sliced(scores, fs.SlidingSlicer((-1, 8, 64, 64), finish=finish))
    stored, expected = tiled.store(tmp_path / "out.ome.zarr", SCAN, memory="8MB"), tiled(SCAN).numpy()
    finest, half, quarter = levels_of(tmp_path / "out.ome.zarr")
    assert tuple(finest.dims) == ("c", "z", "y", "x")
    assert [finest.axes_units[name] for name in "zyx"] == ["millimeter"] * 3
    for level, spacing in ((finest, (2.5, 0.8, 0.7)), (half, (2.5, 1.6, 1.4)), (quarter, (5, 3.2, 2.8))):
        assert [level.scale[name] for name in "zyx"] == pytest.approx(spacing)
    same(np.asarray(finest.data), expected)
    same(stored[...], expected)
    same(np.array(stored.attrs["affine"]), AFFINE)
    if finish:
        same(np.asarray(quarter.data), expected[:, ::2, ::4, ::4])
    else:
        close(np.asarray(half.data), torch.nn.functional.avg_pool2d(torch.from_numpy(expected), 2, ceil_mode=True))
        assert half.translation["x"] - finest.translation["x"] == pytest.approx(0.35)
    same(tiled.store(tmp_path / "out.ome.zarr", SCAN, resume=True)[...], expected)


def test_a_stored_metatensor_keeps_its_affine_through_stages(tmp_path):
    halving = fs.sliced(
        torch.nn.AvgPool3d((1, 2, 2)), fs.SlidingSlicer((..., 8, 64, 64), 8, "edge", scale=(1, 0.5, 0.5))
    )
    first = halving.store(tmp_path / "first.zarr", scan := SCAN[..., :64, :80])
    close(np.array(first.attrs["affine"]), halving(scan).affine)
    second = halving.store(tmp_path / "second.zarr", zarr.open_array(tmp_path / "first.zarr", mode="r"))
    close(np.array(second.attrs["affine"]), halving(halving(scan)).affine)


@pytest.mark.parametrize("version", ["0.4", "0.5"])
@pytest.mark.parametrize("through_group", [False, True])
def test_a_level_of_anothers_pyramid_gives_its_spacing(version, through_group, tmp_path):
    image = ngff_zarr.to_ngff_image(
        noise(40, 30), ("y", "x"), {"y": 0.5, "x": 0.25}, {"y": 7, "x": 0}, "image", dict.fromkeys("yx", "micrometer")
    )
    pyramid = ngff_zarr.to_multiscales(image, [])
    ngff_zarr.to_ngff_zarr(str(tmp_path / "in.ome.zarr"), pyramid, version=version)
    name = pyramid.metadata.datasets[0].path
    level = (
        zarr.open_group(tmp_path / "in.ome.zarr", mode="r")[name]
        if through_group
        else zarr.open_array(tmp_path / "in.ome.zarr" / name, mode="r")
    )
    fs.sliced(lambda x: x[::2, ::2], fs.SlidingSlicer((10, 10), scale=0.5)).store(tmp_path / "out.ome.zarr", level)
    [result] = levels_of(tmp_path / "out.ome.zarr")
    assert (result.scale, result.translation) == ({"y": 1, "x": 0.5}, {"y": 7.25, "x": 0.125})
    assert result.axes_units["x"] == "micrometer"


@pytest.mark.parametrize(
    ("shape", "window", "dims", "order"),
    [
        ((150, 20), (8, 8), "yx", (0, 1)),
        ((150, 20, 3), (8, 8, -1), "cyx", (2, 0, 1)),
        ((3, 150, 20), (-1, 8, 8), "cyx", (0, 1, 2)),
        ((9, 150, 20), (4, 50, 8), "zyx", (0, 1, 2)),
        ((2, 150, 20, 3), (-1, 8, 8, -1), "tcyx", (0, 3, 1, 2)),
        ((1, 2, 9, 150, 20), (..., 4, 50, 8), "tczyx", (0, 1, 2, 3, 4)),
    ],
)
def test_a_bare_array_has_its_cut_axes_for_space(shape, window, dims, order, tmp_path):
    x, calls = noise(*shape), iter(range(9))
    with pytest.raises(StopIteration):
        fs.sliced(lambda p: p + 0 * next(calls), fs.SlidingSlicer(window)).store(tmp_path / "out.ome.zarr", x)
    stored = fs.sliced(identity, fs.SlidingSlicer(window)).store(tmp_path / "out.ome.zarr", x, resume=True)
    finest, _ = levels_of(tmp_path / "out.ome.zarr")
    assert "".join(finest.dims) == dims
    close(np.asarray(finest.data), x.transpose(order))
    close(stored[1:, ::2], x[1:, ::2])


def test_a_dataarray_gives_its_names_and_no_data_stays_out_of_the_means(tmp_path):
    values = np.full((2, 130, 6), 3, "float32")
    values[:, :3] = -9999
    coords = {"x": ("x", np.arange(130) * 2.0, {"units": "um"}), "y": np.arange(6) + 5}
    x = xr.DataArray(values, coords, ("time", "x", "y"), attrs={"nodata": -9999})
    fs.sliced(identity, fs.SlidingSlicer({"x": 32, "y": 4})).store(tmp_path / "out.ome.zarr", x)
    finest, *_, last = levels_of(tmp_path / "out.ome.zarr")
    assert ("".join(finest.dims), finest.scale["x"], finest.translation["y"]) == ("tyx", 2, 5)
    assert np.asarray(last.data)[0, 0, :3].tolist() == [-9999, 3, 3]


def test_a_result_that_is_no_image_is_refused(tmp_path):
    with pytest.raises(fs.SlicingError, match="plain .zarr"):
        fs.sliced(identity, fs.ConcatSlicer(2)).store(tmp_path / "out.ome.zarr", noise(8))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["whole.ome.zarr", "half.ome.zarr"])
def test_a_plain_array_from_an_earlier_release_still_opens_and_resumes(name, tmp_path):
    """Its windows are spread, and one axis is short, which that release padded at its end."""
    shutil.copytree(Path(__file__).parents[1] / "data" / "store_v2_ome", tmp_path, dirs_exist_ok=True)
    x, model = np.arange(40.0).reshape(20, 2), Recorder(lambda piece: piece[:, ::-1].cumsum(1)[:, ::-1] + np.arange(4))
    with pytest.raises(fs.SlicingError, match="pad_mode='spread_end'"):
        fs.sliced(model, fs.SlidingSlicer((2, 4), pad_mode="spread")).store(tmp_path / name, x, resume=True)
    tiled = fs.sliced(model, windows := fs.SlidingSlicer((2, 4), pad_mode="spread_end"))
    with pytest.raises(fs.SlicingError, match="took cells with no data for data"):
        fs.sliced(model, windows, nodata=1).store(tmp_path / name, x, resume=True)
    result = fs.sliced(model, windows, nodata=-1).store(tmp_path / name, x, resume=True)
    same(result[...], tiled(x))
    same(zarr.open_array(tmp_path / name, mode="r")[...], tiled(x))
    tiled.store(tmp_path / name, x, overwrite=True)
    same(np.asarray(levels_of(tmp_path / name)[0].data), tiled(x))


def test_parts_of_a_mirrored_scan_line_up(tmp_path):
    places = []
    for number, origin in enumerate((90, 86)):
        affine = torch.tensor([[-2.0, 0, 0, origin], [0, 1, 0, 5], [0, 0, 3, 0], [0, 0, 0, 1]])
        tiled = fs.sliced(identity, fs.SlidingSlicer((-1, 4, 4, 4)))
        tiled.store(tmp_path / f"{number}.ome.zarr", MetaTensor(torch.ones(1, 4, 4, 4), affine))
        places.append([levels_of(tmp_path / f"{number}.ome.zarr")[0].translation[name] for name in "zy"])
    assert places == [[-90, 5], [-86, 5]]
