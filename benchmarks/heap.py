"""The U-Net job with each contender in a process of its own, where none gains from what another did to malloc."""

import os
import resource
import subprocess
import sys
from dataclasses import replace
from functools import partial

import torch

from benchmarks.cases import CASES
from benchmarks.measure import header, row, seconds
from fe_slicing.kernels import _pages

TUNED = {"MALLOC_TRIM_THRESHOLD_": "4000000000", "MALLOC_MMAP_MAX_": "0"}
CONTENDERS = {
    "MONAI": ("monai", {}),
    "ours, with no reserve": ("untouched", {}),
    "ours": ("ours", {}),
    "ours, with the variables": ("ours", TUNED),
}


def alone(contender, case, rounds=5):
    if contender == "untouched":
        _pages._CALLS_WATCHED = 0
    x, model = torch.from_numpy(case.data()), case.model()
    job = partial(case.monai, model, x) if contender == "monai" else partial(case.sliced(model), x)
    job()
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    time = seconds({contender: job}, rounds, warm_up=False)[contender]
    faults = (resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before) / rounds
    return f"{time:.2f} s, {faults / 1000:.0f}k faults"


def in_new_process(contender, variables, per_call):
    command = [sys.executable, "-m", "benchmarks.heap", contender, str(per_call)]
    return subprocess.check_output(command, env=os.environ | variables, text=True).strip()


if __name__ == "__main__":
    if sys.argv[1:]:
        with torch.no_grad():
            print(alone(sys.argv[1], replace(CASES[-1], per_call=int(sys.argv[2]))))
    else:
        header("per call", *CONTENDERS)
        for per_call in (4, 16):
            row(per_call, *(in_new_process(*contender, per_call) for contender in CONTENDERS.values()))
