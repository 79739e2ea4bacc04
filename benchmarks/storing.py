"""Zarr to Zarr: memory, time beside dask.array.map_overlap, and a second worker. It needs 12 GB of disk."""

import shutil
import tempfile
from pathlib import Path

import dask.array
import numpy as np
import zarr
from distributed import Client, LocalCluster

import fe_slicing as fs
from benchmarks.measure import extra_megabytes, header, row, seconds

SHAPE, CHUNK = (1000, 1000, 1000), 125


def smooth(x):
    """A mean over the cell and its six neighbours, with zeros beyond the edge."""
    total = x.copy()
    for axis in range(3):
        ahead, behind = ((slice(None),) * axis + (part,) for part in (slice(1, None), slice(None, -1)))
        total[ahead] += x[behind]
        total[behind] += x[ahead]
    total /= 7
    return total


def heavy(x):
    for _ in range(600):
        x = np.sin(x)
    return x


def volume(path):
    array, rng = zarr.create_array(path, shape=SHAPE, chunks=(CHUNK,) * 3, dtype="float32"), np.random.default_rng(0)
    for start in range(0, SHAPE[0], CHUNK):
        array[start : start + CHUNK] = rng.integers(0, 4096, (CHUNK, *SHAPE[1:]), "int16")  # 12 bits, like a scanner.
    return array


def beside_dask(folder):
    source, tiled = volume(folder / "in.zarr"), fs.sliced(smooth, fs.HaloSlicer((CHUNK,) * 3, halo=1))

    def ours(**options):
        shutil.rmtree(folder / "ours.zarr", ignore_errors=True)
        tiled.store(folder / "ours.zarr", source, **options)

    def theirs():
        lazy = dask.array.from_zarr(source).map_overlap(smooth, depth=1, boundary="none", dtype="float32")
        lazy.to_zarr(str(folder / "theirs.zarr"), mode="w")

    header("4 GB of float32, halo 1", "s", "extra MB")
    for name, fn in {
        'store, memory="256MB"': lambda: ours(memory="256MB"),
        "store": ours,
        "map_overlap": theirs,
    }.items():
        memory = []
        time = seconds({name: lambda fn=fn, memory=memory: memory.append(extra_megabytes(fn))}, rounds=1, warm_up=False)
        row(name, time[name], round(memory[0]))
    for corner in (np.s_[:260, :260, :260], np.s_[-260:, -260:, -260:]):
        np.testing.assert_array_equal(
            *(zarr.open_array(folder / f"{name}.zarr")[corner] for name in ("ours", "theirs"))
        )


def on_workers(folder):
    source = zarr.create_array(folder / "small.zarr", data=np.ones((256, 256, 256), "float32"), chunks=(64, 64, 64))
    tiled, time = fs.sliced(heavy, fs.SlidingSlicer((32, 32, 32))), {}
    for workers in (1, 2):
        options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
        with LocalCluster(n_workers=workers, **options) as cluster, Client(cluster) as client:
            time |= seconds(
                {workers: lambda: tiled.store(folder / "w.zarr", source, client=client, overwrite=True)}, rounds=1
            )
    header("a compute-bound model", "one worker, s", "two workers, s", "speed-up")
    row("256x256x256", time[1], time[2], time[1] / time[2])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        beside_dask(Path(temporary))
        print()
        on_workers(Path(temporary))
