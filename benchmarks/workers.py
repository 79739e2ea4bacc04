"""A model that uses one core, on one thread and on two, beside dask.array.map_overlap on two."""

import tempfile
from functools import partial

import dask.array
import numpy as np
import zarr
from scipy import ndimage

import fe_slicing as fs
from benchmarks.measure import header, row, seconds


def compare(shape, tile, size):
    x, model = np.random.default_rng(0).random(shape, "float32"), partial(ndimage.median_filter, size=size)
    tiles = fs.HaloSlicer((tile,) * len(shape), halo=size // 2)

    def filtered(lazy):
        return lazy.map_overlap(model, depth=size // 2, boundary="none", dtype=x.dtype)

    def theirs():
        return filtered(dask.array.from_array(x, chunks=tile, name=False)).compute()

    contenders = {workers: partial(fs.sliced(model, tiles, workers=workers), x) for workers in (1, 2)}
    np.testing.assert_array_equal(contenders[2](), theirs())
    time = seconds({**contenders, "dask": theirs}, rounds=7)
    job = f"{'x'.join(map(str, shape))}, tile {tile}, median of {size}"
    row(job, *time.values(), time.ratio(1, 2), time.ratio("dask", 2))
    with tempfile.TemporaryDirectory() as folder:
        source, out = zarr.create_array(f"{folder}/in.zarr", data=x, chunks=(tile,) * x.ndim), f"{folder}/out.zarr"
        contenders = {n: partial(fs.sliced(model, tiles, workers=n).store, out, source, overwrite=True) for n in (1, 2)}
        contenders["dask"] = lambda: filtered(dask.array.from_zarr(source)).to_zarr(f"{folder}/dask.zarr", mode="w")
        time = seconds(contenders, rounds=5)
    row("the same, Zarr to Zarr", *time.values(), time.ratio(1, 2), time.ratio("dask", 2))


if __name__ == "__main__":
    dask.config.set(num_workers=2)
    header("job", "one worker, s", "two, s", "map_overlap, s", "one / two", "map_overlap / two")
    compare((2048, 2048), 256, 5)
    compare((192, 192, 192), 64, 3)
