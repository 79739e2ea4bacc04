import ctypes
import os
import platform
import subprocess
import sys

import numpy as np
import pytest

import fe_slicing as fs
from fe_slicing.kernels import _heap

needs_glibc = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc's malloc")

# It runs in a new process, since any large array that this one has freed would have the same effect.
PROGRAM = """
import resource, sys
import numpy as np
import fe_slicing as fs

def model(x):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    activations = [np.ones(1 << 20, "uint8") for _ in range(40)]
    faults.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
    return x * activations[0][0]

faults, x = [], np.ones(12)
if sys.argv[1] == "sliced":
    fs.sliced(model, fs.ConcatSlicer(1))(x)
else:
    slicer = fs.ConcatSlicer(1, slice="x", unslice="y")
    fs.Network([fs.LambdaOp(model, "x", "y")], slicers=slicer).transform({"x": x}, "infer")
print(sorted(faults)[len(faults) // 2] / faults[0])
"""


def share_faulted_again(way, **variables):
    clean = {name: value for name, value in os.environ.items() if not name.startswith(("MALLOC_", "GLIBC_TUNABLES"))}
    return float(subprocess.check_output([sys.executable, "-c", PROGRAM, way], env=clean | variables))


@needs_glibc
@pytest.mark.parametrize("way", ["sliced", "network"])
def test_a_call_reuses_the_pages_of_the_one_before(way):
    assert share_faulted_again(way) < 0.05


@needs_glibc
def test_a_threshold_that_the_user_set_still_holds():
    assert share_faulted_again("sliced", MALLOC_TRIM_THRESHOLD_="131072") > 0.9


@pytest.mark.parametrize("error", [ValueError, OSError, AttributeError])
def test_another_c_library_is_left_alone(monkeypatch, error):
    def confstr(name):
        raise error(name)

    monkeypatch.setattr(os, "confstr", confstr, raising=False)
    monkeypatch.setattr(ctypes, "CDLL", lambda name: pytest.fail("a library was loaded"))
    _heap.keep_freed_memory.cache_clear()
    assert fs.sliced(np.negative, fs.ConcatSlicer(1))(np.arange(3)).tolist() == [0, -1, -2]
