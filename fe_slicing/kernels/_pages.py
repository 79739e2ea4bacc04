"""Two workarounds for glibc's malloc.

`Reserve` keeps the pages that a model frees, for its next call. `Trimmer` returns unused pages to the kernel. Neither
changes a setting of malloc, and neither has any effect after the sweep.
"""

import ctypes
import math
import platform
from collections.abc import Callable
from pathlib import Path
from typing import Any

_LEAST_ROOM, _MOST_ROOM = 1 << 26, 1 << 28
_SMALL_BLOCK = 120_000  # malloc takes a block of this size from its heap, and maps a larger one on its own.
_MANY_FAULTS, _CALLS_WATCHED = 1024, 16

_glibc: Any = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
if _glibc is not None:
    import resource

    _glibc.malloc.restype, _glibc.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]


def _far_block(room: int) -> int:
    """Allocate a block with about `room` bytes of free heap before it, and return its address.

    It allocates many small blocks, and frees all but the highest. Only one page of each is ever touched.
    """
    *others, last = sorted(_glibc.malloc(_SMALL_BLOCK) or 0 for _ in range(room // _SMALL_BLOCK))
    for block in others:
        _glibc.free(block)
    return last


class Reserve:
    """Room in the heap for a model's activations. Close it after the sweep.

    glibc gives the free end of its heap back to the kernel, so each call of a model would take a page fault for every
    page of its activations. Holding one block at a higher address prevents that: the free room below the block stays in
    the heap, and is reused.

    Args:
        memo: Remembers, from one sweep to the next, how much room the model needs.
        memory: The sweep's budget. The room takes at most a quarter of it, as huge pages can make all of it resident.
    """

    def __init__(self, memo: dict[Any, Any], memory: float = math.inf) -> None:
        self._most_room = min(_MOST_ROOM, memory / 4)
        self._memo, self._calls_left = memo, _CALLS_WATCHED if _glibc else 0
        self._block = _far_block(memo["room"]) if memo.get("room", math.inf) <= self._most_room else None
        self._has_faulted = False

    def watched(self, call: Callable[[Any], Any], group: Any) -> Any:
        """Call the model, and double the room if two calls in a row take many page faults.

        One such call is not enough, since it may just be touching new room for the first time.
        """
        if not self._calls_left:
            return call(group)
        self._calls_left, before = self._calls_left - 1, resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        outputs, room = call(group), max(_LEAST_ROOM, 2 * self._memo.get("room", 0))
        has_faulted = resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before >= _MANY_FAULTS
        if has_faulted and self._has_faulted and room <= self._most_room:
            self.close()
            self._block, self._memo["room"], has_faulted = _far_block(room), room, False
        self._has_faulted = has_faulted
        return outputs

    def close(self) -> None:
        block, self._block = self._block, None  # An interrupt must not lead to a second free.
        if block is not None:
            _glibc.free(block)


def resident_bytes() -> int:
    """The memory that this process holds. Without glibc it is 0, as there is then no heap for us to trim."""
    return int(Path("/proc/self/statm").read_bytes().split()[1]) * resource.getpagesize() if _glibc else 0


class Trimmer:
    """Gives the heap's free pages back to the kernel whenever the process has grown by more than `room` bytes.

    torch asks for aligned blocks, and glibc often cannot put one where the last was freed. New arrays then land at
    new addresses, while the pages of the old arrays stay resident, which would break a memory budget.

    Args:
        room: The growth allowed, in bytes, since the trimmer was made or was unpickled in another process.
        period: Memory is measured on one in this many calls of `check`.
        slack: The least growth, in bytes, between one trim and the next.
    """

    def __init__(self, room: float = math.inf, period: int = 1, slack: float = 0) -> None:
        self.room, self.period, self._slack = room, period, slack
        self._start, self._after_trim, self._checks = resident_bytes(), 0, 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Trimmer, (self.room, self.period, self._slack)

    def check(self) -> None:
        self._checks += 1
        if self._checks % self.period or not _glibc:
            return
        if resident_bytes() > max(self._start + self.room, self._after_trim + self._slack):
            _glibc.malloc_trim(0)
            self._after_trim = resident_bytes() if self._slack else 0
