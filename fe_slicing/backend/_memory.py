"""Refusing an array larger than memory plus swap. The system might allocate it, and kill the process later."""

import contextlib
import math
import os
import re
import shutil
import tempfile
from pathlib import Path

from fe_slicing.errors import SlicingError


def in_gigabytes(size: float) -> str:
    return f"{size / 1e9:,.1f} GB"


def _memory_and_swap() -> float:
    """Infinite on Windows, which refuses an allocation that it cannot back."""
    with contextlib.suppress(OSError):
        sizes = re.findall(r"^(?:Mem|Swap)Total:\s*(\d+) kB", Path("/proc/meminfo").read_text(), re.MULTILINE)
        return 1024 * sum(map(int, sizes)) or math.inf
    if not hasattr(os, "sysconf"):
        return math.inf
    swap = shutil.disk_usage(tempfile.gettempdir()).free  # macOS adds swap files while the disk has room.
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") + swap


def check_fits_memory(size: int) -> None:
    if size > (limit := _memory_and_swap()):
        raise SlicingError(
            f"One array would take {in_gigabytes(size)}, and the limit is this machine's {in_gigabytes(limit)} of "
            "memory and swap. If that is the result, which `memory` does not bound, write it to disk with store, or "
            "make it smaller with finish. Otherwise use smaller pieces, or fewer in a call."
        )
