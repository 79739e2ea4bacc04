"""fe_slicing beside MONAI's sliding_window_inference, with torch on the CPU."""

import argparse

import torch

import fe_slicing as fs
from benchmarks.cases import CASES
from benchmarks.measure import extra_megabytes, header, row, seconds
from fe_slicing.kernels import _compiled


def compare(case):
    x, model = torch.from_numpy(case.data()), case.model()
    tiled = case.sliced(model)
    network = fs.Network(
        [fs.ModelOp(model, "x", "y")], slicers=case.slicer(slice="x", unslice="y"), slices_per_call=case.per_call
    )
    contenders = {
        "floor": case.floor(model, torch.from_numpy, x),
        "monai": lambda: case.monai(model, x),
        "ours": lambda: tiled(x),
        "network": lambda: network.transform({"x": x}, "infer")["y"],
    }
    theirs = case.monai(model, x, our_weights=True)
    for name in ("ours", "network"):
        torch.testing.assert_close(contenders[name](), theirs, rtol=1e-4, atol=1e-5)
    del theirs
    memory = [round(extra_megabytes(contenders[name])) for name in ("monai", "ours")]
    time = seconds(contenders, rounds=5 if case.labels else 21)
    ratios = time.ratio("monai", "ours"), time.ratio("ours", "floor"), time.ratio("network", "ours")
    row(case, time["floor"], time["monai"], time["ours"], *ratios, *memory)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", type=int, help="which jobs to run, from 1")
    parser.add_argument("--uncompiled", action="store_true", help="do without the compiled loops")
    arguments = parser.parse_args()
    if arguments.uncompiled:
        _compiled.loops = None
    print("With" if _compiled.loops else "Without", "the compiled loops.\n")
    header(
        "job", "floor, s", "MONAI, s", "ours, s", "speed-up", "ours / floor", "Network / ours", "MONAI, MB", "ours, MB"
    )
    with torch.no_grad():
        for case in [CASES[number - 1] for number in arguments.jobs] or CASES:
            compare(case)
            compare(case.uneven())
