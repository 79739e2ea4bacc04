"""A job for tests to kill: scene_job.py SCENE OUT. It prints a line for each piece, and "last" for the last one."""

import sys
import time

import rasterio

import fe_slicing as fs

SLICER = fs.SlidingSlicer((-1, 50, 140), overlap=0.5)


def model(piece):
    return piece.cumsum(1)


def slowly(piece, origin):
    print("last" if origin.tolist() == [[0, 250, 140]] else "", flush=True)
    time.sleep(0.002)
    return model(piece)


if __name__ == "__main__":
    with rasterio.open(sys.argv[1]) as scene:
        fs.sliced(slowly, SLICER, origin="origin").store(sys.argv[2], scene, resume=True, job="scene")
