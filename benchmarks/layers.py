"""layerwise beside the whole call and MONAI's blended windows, on two of MONAI's 3-D networks with random weights."""

import argparse
from functools import partial

import torch
from monai.inferers import sliding_window_inference
from monai.networks import nets

import fe_slicing as fs
from benchmarks.measure import extra_megabytes, header, row, seconds

NETWORKS = {
    "DynUNet": lambda: nets.DynUNet(3, 1, 2, [3] * 4, [1, 2, 2, 2], [2, 2, 2], filters=[16, 32, 64, 128]),
    "UNet": lambda: nets.UNet(3, 1, 2, (16, 32, 64, 128), (2, 2, 2), num_res_units=2, norm="batch"),
}


def compare(title, ways, x, small, peer, unit=1):
    """`ways` are functions of the input, and the first is the whole call. Each is warmed up on the `small` input."""
    results, megabytes = {}, {}
    for name, way in ways.items():
        way(small)
        megabytes[name] = round(extra_megabytes(lambda name=name, way=way: results.update({name: way(x)})))
    whole = next(iter(results.values()))
    errors = {name: unit * float((result - whole).abs().max()) for name, result in results.items()}
    print(f"\n{title}: the whole result runs from {unit * whole.min():.3g} to {unit * whole.max():.3g}.\n")
    results.clear()
    del whole
    times = seconds({name: partial(way, x) for name, way in ways.items()}, rounds=3, warm_up=False)
    header("way", "s", "MB", "largest error", f"speed-up over {peer}", "of the whole call's time")
    for name in ways:
        row(name, times[name], megabytes[name], errors[name], times.ratio(peer, name), times.ratio(name, "whole"))


def segment(name):
    torch.manual_seed(0)
    model, x = NETWORKS[name]().eval(), torch.randn(1, 1, 320, 192, 192)
    ways = {
        "whole": model,
        "MONAI": lambda x: sliding_window_inference(x, 96, 1, model, 0.5, "gaussian"),
        "layerwise": fs.layerwise(model),
        "layerwise, 300MB": fs.layerwise(model, memory="300MB"),
    }
    compare(f"{name} on 320x192x192", ways, x, x[..., :96, :96, :96], "MONAI")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("networks", nargs="*", help=f"any of {list(NETWORKS)}")
    with torch.no_grad():
        for name in parser.parse_args().networks or NETWORKS:
            segment(name)
