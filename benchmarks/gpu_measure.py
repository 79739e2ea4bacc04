"""One row of the GPU benchmark: time, peak device memory and agreement."""

import gc
import random
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

MOST_ROUNDS = 7
EQUAL_LABELS = 0.995  # Rounding flips near-ties, above all in float16.
ERROR = 5e-3  # Of the largest value. Another batch means other kernels, which may compute in TF32.


@dataclass
class Job:
    size: str
    model: Callable
    peer_name: str
    peer: Callable
    ours: Callable
    compared: Callable = lambda ours, theirs: (ours, theirs)  # From the first calls' results to what must agree.
    foreign_peak: Callable | None = None  # The most bytes that an allocator other than torch's has ever given out.


def synchronize(device):
    if device == "cuda":
        torch.cuda.synchronize()


def release(device):
    """Raises if an earlier error has spoiled the CUDA context."""
    gc.collect()
    synchronize(device)
    torch.cuda.empty_cache()


def timed(fn, device):
    synchronize(device)
    start = time.perf_counter()
    result = fn()
    synchronize(device)
    return time.perf_counter() - start, result


def first_call(fn, device, foreign_peak):
    """Its time, its result, and the GiB that tensors took, with what the allocator held for them."""
    release(device)
    if device != "cuda":
        return *timed(fn, device), "-"
    torch.cuda.reset_peak_memory_stats()
    allocated, reserved = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
    seconds, result = timed(fn, device)
    allocated, reserved = torch.cuda.max_memory_allocated() - allocated, torch.cuda.max_memory_reserved() - reserved
    if foreign_peak:
        return seconds, result, f"at most {(allocated + foreign_peak()) / 2**30:.2f}"
    return seconds, result, f"{allocated / 2**30:.2f} ({reserved / 2**30:.2f} reserved)"


def as_tensor(x, device):
    return (x if torch.is_tensor(x) else torch.from_numpy(np.array(x[...]))).to(device)


def agreement(ours, theirs, device):
    """Whether they agree, and how well."""
    ours, theirs = as_tensor(ours, device), as_tensor(theirs, device)
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        return False, f"{ours.dtype} {tuple(ours.shape)} against {theirs.dtype} {tuple(theirs.shape)}"
    if ours.is_floating_point():
        error = ((ours - theirs).abs_().max() / theirs.abs().max()).item()
        return error <= ERROR, f"error {error:.1e}"
    if theirs.min() == theirs.max():
        return False, "one label everywhere, which shows nothing"
    share = (ours == theirs).count_nonzero().item() / ours.numel()
    return share >= EQUAL_LABELS, f"{share:.3%} of labels"


def take_turns(contenders, device, cost, end, most):
    """Each contender's times, from as many rounds as fit. `cost` is a guess at the seconds of one."""
    times, shuffle = {name: [] for name in contenders}, random.Random(0).sample
    left = end - time.monotonic()
    for number in range(most):
        # The process is killed at `end`, so keep well clear of it, but risk more for the first warm round.
        if time.monotonic() + cost > end - left * (0.5 if number else 0.15):
            break
        for name in shuffle(list(contenders), len(contenders)):
            times[name].append(timed(contenders[name], device)[0])
        cost = sum(found[-1] for found in times.values())
    return times


def measure(job, device, end, most_rounds=MOST_ROUNDS):
    """The row's cells, and whether it passed. First calls warm up, and give the memory and the results to compare."""
    contenders, first = {"model": job.model, "ours": job.ours}, {}
    try:
        first["peer"], theirs, peer_memory = first_call(job.peer, device, job.foreign_peak)
        contenders["peer"] = job.peer
    except torch.OutOfMemoryError:
        theirs, peer_memory = None, "out of memory"
    first["ours"], ours, our_memory = first_call(job.ours, device, job.foreign_peak)
    passed, how = agreement(*job.compared(ours, theirs), device) if "peer" in first else (True, "not checked")
    del ours, theirs

    times = take_turns(contenders, device, sum(first.values()) + min(first.values()), end, most_rounds)
    if rounds := len(times["ours"]):
        median = {name: statistics.median(found) for name, found in times.items()}
    else:
        median = first | {"model": timed(job.model, device)[0]}
    return [
        median["model"],
        job.peer_name,
        median.get("peer", "-"),
        median["ours"],
        median["ours"] / median["peer"] if "peer" in median else "-",
        median["ours"] / median["model"],
        peer_memory,
        our_memory,
        how if passed else f"FAILED: {how}",
        rounds,
        job.size,
    ], passed
