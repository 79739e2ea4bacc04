"""Timing and memory."""

import ctypes
import gc
import random
import re
import statistics
import time
from pathlib import Path


class Times(dict):
    """Each contender's median time."""

    def __init__(self, rounds):
        super().__init__({name: statistics.median(found) for name, found in rounds.items()})
        self._rounds = rounds

    def ratio(self, one, other):
        """The median of the ratios within each round, where the machine's drift cancels, and their middle half."""
        ratios = [a / b for a, b in zip(self._rounds[one], self._rounds[other], strict=True)]
        low, middle, high = statistics.quantiles(ratios, method="inclusive")
        return f"{middle:.2f} ({low:.2f}-{high:.2f})"


def seconds(contenders, rounds=5, warm_up=True):
    """Time functions. They take turns, so that drift hits all alike, after one warm-up each.

    The order is shuffled, since a function is faster if the one before it has just freed the memory that it needs.
    """
    times, shuffle = {name: [] for name in contenders}, random.Random(0).sample
    for _ in range(rounds + warm_up):
        for name, fn in shuffle(list(contenders.items()), len(contenders)):
            start = time.perf_counter()
            result = fn()
            times[name].append(time.perf_counter() - start)
            del result
    return Times({name: found[warm_up:] for name, found in times.items()})


def _status(field):
    return int(re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())[1]) * 1024


def extra_megabytes(fn):
    """How far resident memory rises above its level just before the call. The result counts."""
    gc.collect()
    ctypes.CDLL("libc.so.6").malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
    before = _status("VmRSS")
    fn()
    return (_status("VmHWM") - before) / 1e6


def header(*names):
    row(*names)
    row(*["---"] * len(names))


def row(*cells):
    print(
        "| " + " | ".join(f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in cells) + " |", flush=True
    )
