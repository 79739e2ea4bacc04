"""A plain call on compressed Zarr, beside reading the array whole and then running; and its memory by length."""

import tempfile
from pathlib import Path

import dask.array
import numpy as np
import zarr

import fe_slicing as fs
from benchmarks.measure import extra_megabytes, header, row, seconds

# The shape, the chunks, the window and the pieces in a call.
JOBS = {
    "384³, chunks 64³, window 96³": ((384, 384, 384), (64, 64, 64), (96, 96, 96), 1),
    "3x4096², chunks 512², window 256²": ((3, 4096, 4096), (3, 512, 512), (-1, 256, 256), 8),
    "4096², chunks 256², window 32²": ((4096, 4096), (256, 256), (32, 32), 256),
}


def compressed(path, shape, chunks):
    values = np.random.default_rng(0).integers(0, 4096, shape, "int16").astype("float32")  # 12 bits, like a scanner.
    return zarr.create_array(path, data=values, chunks=chunks, overwrite=True)


def times(folder):
    header("overlap 0.5, the model is `2 * x`", "source", "read whole, then run, s", "plain call, s", "ratio")
    for name, (shape, chunks, window, per_call) in JOBS.items():
        array = compressed(folder / "in.zarr", shape, chunks)
        tiled = fs.sliced(
            lambda x: 2 * x, fs.SlidingSlicer(window, overlap=0.5), slices_per_call=per_call, join="stack"
        )
        for kind, lazy in {"Zarr": array, "Dask": dask.array.from_zarr(array)}.items():
            np.testing.assert_array_equal(tiled(lazy), tiled(array[...]))
            contenders = {"whole": lambda f=tiled, x=lazy: f(np.asarray(x)), "lazy": lambda f=tiled, x=lazy: f(x)}
            time = seconds(contenders, rounds=7)
            row(name, kind, time["whole"], time["lazy"], time.ratio("lazy", "whole"))


def memory(folder):
    header("length x 256², chunks 64³, window 64³, to one mean", "input, MB", "extra MB")
    tiled = fs.sliced(np.mean, [fs.SlidingSlicer((64, 64, 64), overlap=0.5), fs.MeanUnslicer()])
    for length in (512, 2048, 8192):
        array = compressed(folder / "in.zarr", (length, 256, 256), (64, 64, 64))
        row(length, round(array.nbytes / 1e6), round(extra_megabytes(lambda x=array: tiled(x))))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        times(Path(temporary))
        print()
        memory(Path(temporary))
