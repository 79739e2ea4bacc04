"""Exact tiles from `for_model` beside MONAI's blended windows, on a 2-D U-Net of MONAI's."""

import time
from functools import partial

import torch
from monai.inferers import sliding_window_inference
from monai.networks.nets import UNet

import fe_slicing as fs
from benchmarks.measure import header, row, seconds


def unet():
    torch.manual_seed(0)
    return UNet(2, 3, 4, (16, 32, 64, 128), (2, 2, 2), num_res_units=2, norm="batch").eval()


def compare(model, x):
    contenders = {}
    for tile in (512, 1024):
        start = time.perf_counter()
        slicer = fs.HaloSlicer.for_model(model, x, (-1, -1, tile, tile))
        print(f"for_model, tile {tile}: halo {slicer.halo}, align {slicer.align}, {time.perf_counter() - start:.1f} s")
        contenders[f"for_model, tile {tile}"] = partial(fs.sliced(model, slicer), x)
    ours = list(contenders)
    for window, per_call in ((256, 4), (512, 1)):
        for overlap in (0.5, 0.25):
            blended = partial(sliding_window_inference, x, window, per_call, model, overlap, "gaussian")
            contenders[f"MONAI, window {window}, overlap {overlap}"] = blended
    whole = model(x)
    errors = {name: float((fn() - whole).abs().max()) for name, fn in contenders.items()}
    print(f"The whole result runs from {whole.min():.2f} to {whole.max():.2f}.\n")
    times = seconds(contenders, rounds=9, warm_up=False)
    header("3x2048x2048", "s", "largest error", *(f"of the time of {name}" for name in ours))
    for name in contenders:
        row(name, times[name], errors[name], *(times.ratio(name, own) for own in ours))


if __name__ == "__main__":
    with torch.no_grad():
        compare(unet(), torch.randn(1, 3, 2048, 2048))
