"""How cost grows with the data, and the overhead of one piece."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch

import fe_slicing as fs
from benchmarks.cases import Case
from benchmarks.measure import extra_megabytes, header, row, seconds


def growth(small):
    cases = small, replace(small, size=(10 * small.size[0], *small.size[1:]))
    jobs = {case: partial(case.sliced(case.model()), torch.from_numpy(case.data())) for case in cases}
    time = seconds(jobs, rounds=7)
    working = [round(extra_megabytes(job) - job().nbytes / 1e6) for job in jobs.values()]
    row(small, *time.values(), time.ratio(cases[1], small), *working)


def overhead(slicer, framework, pieces=20_000):
    x = fs.to_tensor(np.ones((pieces, 8), "float32"), framework)
    time = seconds({"ours": partial(fs.sliced(lambda piece: piece, slicer), x)})
    row(type(slicer).__name__, framework, time["ours"] / pieces * 1e6)


if __name__ == "__main__":
    header("job", "s", "10x the data, s", "ratio", "working MB", "10x the data, MB")
    growth(Case((2048, 2048), 64, 2, 16))
    growth(Case((480, 96, 96), 48, 24, 1, labels=True))
    print()
    header("slicer", "framework", "microseconds a piece")
    for slicer in (fs.AxisSlicer(0), fs.ConcatSlicer(1)):
        for framework in ("np", "torch"):
            overhead(slicer, framework)
