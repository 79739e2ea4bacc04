import os
import platform
import subprocess
import sys

import numpy as np
import pytest

import fe_slicing as fs
from fe_slicing.kernels import _pages

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc's malloc")

# It runs in a new process, since malloc adapts to the largest array that a process has freed.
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
during = sorted(faults)[len(faults) // 2]
for _ in range(3):
    model(x)
print(during / faults[0], faults[-1] / faults[0])
"""


@pytest.mark.parametrize("way", ["sliced", "network"])
def test_a_call_reuses_the_pages_of_the_one_before_and_malloc_is_then_as_it_was(way):
    clean = {name: value for name, value in os.environ.items() if not name.startswith(("MALLOC_", "GLIBC_TUNABLES"))}
    during, after = map(float, subprocess.check_output([sys.executable, "-c", PROGRAM, way], env=clean).split())
    assert during < 0.05
    assert after > 0.9


@pytest.mark.parametrize(("memory", "most"), [("120MB", 0), ("600MB", 1 << 27), (None, 1 << 28)])
def test_the_room_in_the_heap_keeps_to_a_quarter_of_a_budget(memory, most, monkeypatch):
    rooms = [0]
    monkeypatch.setattr(_pages, "_MANY_FAULTS", 0)
    monkeypatch.setattr(_pages, "_far_block", rooms.append)
    fs.sliced(abs, fs.ConcatSlicer(1), memory=memory)(np.ones(20))
    assert max(rooms) == most
