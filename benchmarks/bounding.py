"""`memory` on a plain call: scores to labels, for a volume that is long on its first or on its last axis."""

from functools import partial

import numpy as np

import fe_slicing as fs
from benchmarks.cases import Case
from benchmarks.measure import extra_megabytes, header, row, seconds


def job(case, framework, memory=None):
    x, gains = fs.to_tensor(case.data(), framework), fs.to_tensor(case.gains(), framework)

    def to_labels(scores):
        return fs.to_tensor(np.asarray(scores.argmax(1, keepdims=True)).astype("uint8"), framework)

    slicer = fs.SlidingSlicer((-1, -1, *[case.window] * 3), overlap=0.5, unslice_mode="gaussian", finish=to_labels)
    return partial(fs.sliced(lambda piece: piece * gains, slicer, memory=memory), x)


def compare(window, framework):
    tall, wide = (Case(size, window, 24, 1) for size in ((1000, 80, 80), (80, 80, 1000)))
    jobs = {"tall": job(tall, framework), "wide": job(wide, framework), "bounded": job(wide, framework, "120MB")}
    np.testing.assert_array_equal(jobs["bounded"](), expected := jobs["wide"]())
    time = seconds(jobs, rounds=9)
    working = [round(max(extra_megabytes(fn) for _ in range(3)) - expected.nbytes / 1e6) for fn in jobs.values()]
    row(framework, window, *working, time.ratio("bounded", "wide"))


if __name__ == "__main__":
    header("framework", "window", "1000x80x80, MB", "80x80x1000, MB", 'with memory="120MB", MB', "of the time without")
    for framework in ("np", "torch"):
        for window in (32, 64):
            compare(window, framework)
