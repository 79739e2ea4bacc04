"""A job for tests to kill: job.py OUT SECONDS-FOR-EACH-PIECE [FLAG]. It prints a line for each piece."""

import sys
import time

import numpy as np

import fe_slicing as fs

X = np.random.default_rng(0).normal(size=(96, 96)).astype("float32")
SLICER = fs.SlidingSlicer((8, 8), 6, unslice_mode="gaussian")


def model(piece):
    return piece.cumsum(0)


def slowly(piece):
    print(flush=True)
    time.sleep(float(sys.argv[2]))
    return model(piece)


if __name__ == "__main__":
    fs.sliced(slowly, SLICER).store(sys.argv[1], X, **{[*sys.argv, "resume"][3]: True})
