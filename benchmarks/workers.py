"""A model that uses one core, on one thread and on two, beside dask.array.map_overlap on two."""

from functools import partial

import dask.array
import numpy as np
from scipy import ndimage

import fe_slicing as fs
from benchmarks.measure import header, row, seconds


def compare(shape, tile, size):
    x, model = np.random.default_rng(0).random(shape, "float32"), partial(ndimage.median_filter, size=size)
    tiles = fs.HaloSlicer((tile,) * len(shape), halo=size // 2)

    def theirs():
        lazy = dask.array.from_array(x, chunks=tile, name=False)
        return lazy.map_overlap(model, depth=size // 2, boundary="none", dtype=x.dtype).compute(num_workers=2)

    contenders = {workers: partial(fs.sliced(model, tiles, workers=workers), x) for workers in (1, 2)}
    np.testing.assert_array_equal(contenders[2](), theirs())
    time = seconds({**contenders, "dask": theirs}, rounds=7)
    job = f"{'x'.join(map(str, shape))}, tile {tile}, median of {size}"
    row(job, *time.values(), time.ratio(1, 2), time.ratio("dask", 2))


if __name__ == "__main__":
    header("job", "one worker, s", "two, s", "map_overlap, s", "one / two", "map_overlap / two")
    compare((2048, 2048), 256, 5)
    compare((192, 192, 192), 64, 3)
