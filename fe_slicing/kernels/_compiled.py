"""The compiled loops, whose source is in `c/`. They are optional: every caller has a slower fallback."""

import importlib
import os
from functools import cache
from typing import Any, NamedTuple

import numpy as np

try:
    loops: Any = importlib.import_module("fe_slicing.kernels._loops")
except ImportError:
    loops = None

FLOATS = ("float32", "float64")
_MOST_NEW_THREADS = 4
_is_forked = False


class Team(NamedTuple):
    """The threads that a loop may use: at most `size`, and one for every `least_cells` cells, to repay starting it."""

    size: int
    least_cells: int
    openmp: object = None

    def threads_for(self, cells: int) -> int:
        return min(self.size, -(-cells // self.least_cells))


@cache
def new_threads() -> Team:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return Team(max(1, min(_MOST_NEW_THREADS, cores, int(asked) if asked.isdigit() else cores)), 1 << 21)


@cache
def openmp_team(library: str, size: int) -> Team:
    """Use a library's own OpenMP threads. They busy-wait between its operations, and would slow down new threads."""
    openmp = None if loops is None or _is_forked else loops.openmp_of(os.fsencode(library))
    return Team(size, 1 << 15, openmp) if openmp else new_threads()._replace(size=min(size, _MOST_NEW_THREADS))


def _forget_openmp() -> None:
    """A forked child would wait for ever for its parent's OpenMP threads."""
    global _is_forked
    _is_forked = True
    openmp_team.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_openmp)


def can_copy(target: np.ndarray, x: np.ndarray) -> bool:
    """Whether copying the bytes copies the values."""
    return target.dtype == x.dtype and not x.dtype.hasobject and x.itemsize > 0


def copy_into(target: np.ndarray, x: np.ndarray, team: Team) -> None:
    """Assign `x` to a separate array of its shape."""
    if loops is None or not can_copy(target, x):
        target[...] = x
    else:
        loops.copy(target, np.asarray(x), team.threads_for(x.size), team.openmp)


def gather(pieces: np.ndarray, whole: np.ndarray, corners: np.ndarray, team: Team) -> None:
    """Fill `pieces`, along its first axis, with the windows of `whole` that start at `corners`."""
    loops.gather(pieces, whole, corners, team.threads_for(pieces.size), team.openmp)


def blend(
    whole: np.ndarray, pieces: np.ndarray, corners: np.ndarray, first: np.ndarray, second: np.ndarray, team: Team
) -> None:
    """Add `pieces * (first * second)` to the windows of `whole` that start at `corners`.

    It is fastest if `first` is constant along a row.
    """
    # Arrays from files may have a dtype that spells out the native byte order. It compares equal to the plain dtype,
    # but has another format in the buffer protocol, so view it as the plain one.
    is_readable = pieces.dtype == whole.dtype and pieces.flags.aligned
    pieces = pieces.view(whole.dtype) if is_readable else pieces.astype(whole.dtype)
    loops.blend(whole, pieces, corners, first, second, team.threads_for(pieces.size), team.openmp)
