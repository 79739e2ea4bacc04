"""Lazy arrays that give masked pieces, or have no dtype."""

from pathlib import Path

import dask.array
import nibabel
import numpy as np
import pytest
import scipy.io

import fe_slicing as fs
from tests.support import close, identity, noise, same

X = noise(12, 10)
SLICERS = [
    fs.ConcatSlicer(5),
    fs.AxisSlicer(1),
    fs.SlidingSlicer((5, 4), pad_mode="constant", pad_val=1),
    fs.NestedSlicer(fs.AxisSlicer(0), fs.HaloSlicer((4,), 1)),
    fs.FlipSlicer(0),
]


class LikeNetcdf4:
    """Every read gives a masked array, whether or not anything in it is masked."""

    def __init__(self, cells):
        self._cells, self.shape, self.dtype = cells, cells.shape, cells.dtype

    def __getitem__(self, index):
        return np.ma.masked_equal(self._cells[index], -9999)

    def __array__(self, dtype=None, copy=None):
        return self[...]


class InChunks(LikeNetcdf4):
    chunks = (4, 4)


def in_dask(cells):
    return dask.array.ma.masked_equal(dask.array.from_array(cells, 4), -9999)


@pytest.mark.parametrize("slicer", SLICERS, ids=lambda slicer: type(slicer).__name__)
@pytest.mark.parametrize("make", [LikeNetcdf4, InChunks])
def test_masked_pieces_are_refused_only_if_something_is_masked(make, slicer):
    tiled, holed = fs.sliced(np.negative, slicer), X.copy()
    holed[9, 7] = -9999
    stores = [] if isinstance(slicer, fs.FlipSlicer) else [lambda x: tiled.store(np.empty_like(X), x)]
    for call in (tiled, *stores):
        same(call(make(X)), -X)
        with pytest.raises(TypeError, match="masked cells"):
            call(make(holed))


@pytest.mark.parametrize("slicer", SLICERS, ids=lambda slicer: type(slicer).__name__)
def test_a_masked_dask_array_keeps_its_mask(slicer):
    holed = X.copy()
    holed[9, 7] = -9999
    same(fs.sliced(np.negative, slicer)(in_dask(holed)).filled(9999), -holed)


@pytest.fixture
def netcdf(tmp_path):
    with scipy.io.netcdf_file(path := tmp_path / "in.nc", "w") as file:
        file.createDimension("y", 12)
        file.createDimension("x", 10)
        file.createVariable("plain", "f", ("y", "x"))[:] = X
        file.createVariable("mask", "b", ("y", "x"))[:] = np.arange(12)[:, None] < 5
        packed = file.createVariable("packed", "h", ("y", "x"))
        packed[:], packed.scale_factor, packed._FillValue = np.arange(120).reshape(12, 10), 0.5, np.int16(-1)
        holed = file.createVariable("holed", "h", ("y", "x"))
        holed[:], holed._FillValue = np.arange(120).reshape(12, 10), np.int16(0)
    with scipy.io.netcdf_file(path, maskandscale=True) as file:
        yield file


@pytest.mark.parametrize("slicer", SLICERS, ids=lambda slicer: type(slicer).__name__)
def test_scipys_netcdf_variables(netcdf, slicer, tmp_path):
    tiled = fs.sliced(np.negative, slicer)
    same(tiled(netcdf.variables["plain"]), -X)
    close(tiled(netcdf.variables["packed"]), np.arange(120).reshape(12, 10) / -2)
    with pytest.raises(TypeError, match="masked cells"):
        tiled(netcdf.variables["holed"])
    if not isinstance(slicer, fs.FlipSlicer):
        same(tiled.store(tmp_path / "out.zarr", netcdf.variables["plain"])[:], -X)


def test_an_array_without_a_dtype_serves_everywhere(netcdf):
    x, windows = netcdf.variables["plain"], fs.SlidingSlicer((5, 5), slice="x", unslice="y")
    same(fs.Network([fs.ModelOp(np.abs, "x", "y")], slicers=windows).transform({"x": x}, "infer")["y"], abs(X))
    tiled = fs.sliced(np.abs, fs.HaloSlicer.for_model(np.abs, x, (5, 5)), memory="1MB")
    same(tiled(x), abs(X))
    assert tiled.verify(x) == 0
    masked = fs.sliced(identity, fs.MaskedSlicer(fs.ConcatSlicer(5), netcdf.variables["mask"]))
    close(masked(X), X * (np.arange(12)[:, None] < 5))


@pytest.mark.parametrize("name", ["tiny.mnc", "small.mnc", "minc1_4d.mnc", "tinypet.v"])
def test_nibabels_minc_and_ecat_proxies(name, tmp_path):
    path = Path(nibabel.__file__).parent / "tests" / "data" / name
    image = nibabel.ecat.load(path) if name.endswith(".v") else nibabel.load(path)
    for slicer in (fs.SlidingSlicer((2, 7, ...), pad_mode="edge"), fs.AxisSlicer(1), fs.AxisSlicer(-1)):
        tiled = fs.sliced(np.negative, slicer)
        close(tiled(image.dataobj), -image.get_fdata())
        close(tiled.store(tmp_path / "out.zarr", image.dataobj, overwrite=True)[:], -image.get_fdata())
    with pytest.raises(fs.SlicingError, match="image.dataobj"):
        tiled(image)
    if name.endswith(".v"):
        image.dataobj._subheader.fileobj.close()
