"""A Zarr slide with 5% tissue, with and without a mask."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
import zarr

import fe_slicing as fs
from benchmarks.measure import header, row, seconds
from benchmarks.tiles import unet

SIDE, CHUNK, WINDOW, THUMBNAIL = 16_384, 512, 256, 512


def tissue():
    """Three sections, on a thumbnail."""
    rows, columns = (np.mgrid[:THUMBNAIL, :THUMBNAIL] + 0.5) / THUMBNAIL
    sections = ((0.23, 0.3, 0.06, 0.1), (0.55, 0.68, 0.09, 0.07), (0.8, 0.27, 0.05, 0.073))
    return np.any([((rows - y) / high) ** 2 + ((columns - x) / wide) ** 2 < 1 for y, x, high, wide in sections], 0)


def slide(path):
    """Noise everywhere, so that glass costs as much to decode as tissue."""
    array = zarr.create_array(path, shape=(1, 3, SIDE, SIDE), chunks=(1, 3, CHUNK, CHUNK), dtype="uint8")
    for start in range(0, SIDE, CHUNK):
        array[:, :, start : start + CHUNK] = np.random.default_rng(start).integers(0, 64, (1, 3, CHUNK, SIDE), "uint8")
    return array


def compare(name, net, source, folder, rounds):
    def model(piece):
        return net(torch.from_numpy(piece).float())

    windows = fs.SlidingSlicer((..., WINDOW, WINDOW), finish=lambda scores: scores.argmax(1, keepdim=True).byte())
    runs = {
        "all": fs.sliced(model, windows, slices_per_call=4),
        "masked": fs.sliced(model, fs.MaskedSlicer(windows, tissue()), slices_per_call=4),
    }
    plan = runs["masked"].plan(source)
    for where, jobs in {
        "in memory": {key: partial(own, source) for key, own in runs.items()},
        "store": {key: partial(own.store, folder / f"{key}.zarr", source, overwrite=True) for key, own in runs.items()},
    }.items():
        times = seconds(jobs, rounds, warm_up=False)
        row(name, where, len(plan.kept) / len(plan), times["all"], times["masked"], times["masked"] / times["all"])
    results = [zarr.open_array(folder / f"{key}.zarr") for key in runs]
    for index in plan.kept[::10]:
        one, other = (own[(..., *plan.window(index)[2:])] for own in results)
        np.testing.assert_array_less(np.mean(one != other), 1e-3)  # Rounding may tip an argmax.


if __name__ == "__main__":
    print(f"Tissue is {tissue().mean():.1%} of {SIDE}x{SIDE}.\n")
    header("model", "result", "windows kept", "no mask, s", "mask, s", "ratio")
    with tempfile.TemporaryDirectory() as temporary:
        source = slide(Path(temporary) / "slide.zarr")
        compare("pointwise", torch.nn.Conv2d(3, 4, 1), source, Path(temporary), rounds=3)
        compare("U-Net", unet(), source, Path(temporary), rounds=1)
