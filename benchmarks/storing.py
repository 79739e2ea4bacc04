"""Zarr to Zarr: memory, time beside dask.array.map_overlap, and a second worker. It needs 12 GB of disk."""

import shutil
import tempfile
from functools import partial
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
    source = volume(folder / "in.zarr")

    def empty(name, level):
        codec = zarr.codecs.ZstdCodec(level=level)
        return zarr.create_array(folder / name, shape=SHAPE, chunks=source.chunks, dtype="float32", compressors=codec)

    def ours(out, workers=2, **options):
        fs.sliced(smooth, fs.HaloSlicer((CHUNK,) * 3, halo=1), workers=workers).store(out, source, **options)

    def theirs(level):
        lazy = dask.array.from_zarr(source).map_overlap(smooth, depth=1, boundary="none", dtype="float32")
        lazy.to_zarr(empty("theirs.zarr", level))

    header("4 GB of float32, halo 1", "zstd level", "s", "extra MB")
    for (name, level), fn in {
        ("map_overlap", 3): partial(theirs, 3),
        ("store to your own array, two workers", 3): lambda: ours(empty("ours.zarr", 3)),
        ("map_overlap", 1): partial(theirs, 1),
        ("store to a path, two workers", 1): partial(ours, folder / "ours.zarr"),
        ("one worker", 1): partial(ours, folder / "ours.zarr", 1),
        ('one worker, memory="256MB"', 1): partial(ours, folder / "ours.zarr", 1, memory="256MB"),
    }.items():
        shutil.rmtree(folder / ("theirs.zarr" if name == "map_overlap" else "ours.zarr"), ignore_errors=True)
        memory = []
        time = seconds({name: lambda fn=fn, memory=memory: memory.append(extra_megabytes(fn))}, rounds=1, warm_up=False)
        row(name, level, time[name], round(memory[0]))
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
