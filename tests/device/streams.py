"""What a CUDA device promises about order and memory, without any tensors.

Every operation runs at once, so no real race can happen. Instead each stream has a *clock*: for every stream, how many
of its operations are known to be over. An operation that is not ordered after the work that it depends on is a race.
The device is as slow as it may be, so nothing is over for the host until the host has waited for it.
"""

import contextlib
import threading
import traceback
from collections import Counter
from dataclasses import dataclass, field

import torch

KIND, COUNT = "sim", 2


@dataclass
class Ledger:
    """What has happened since `reset`. The counters go by the device's index, and count bytes.

    Attributes:
        stalls: Where the host waited for all that it had queued, which leaves a real device idle.
        races: Each use of memory that no wait protects.
        limit: How much memory each device has.
    """

    held: Counter = field(default_factory=Counter)
    peak: Counter = field(default_factory=Counter)
    up: Counter = field(default_factory=Counter)
    down: Counter = field(default_factory=Counter)
    stalls: list = field(default_factory=list)
    races: list = field(default_factory=list)
    limit: int = 1 << 30
    forbids_blocking: bool = False

    def reset(self):
        self.peak, self.up, self.down, self.stalls = self.held.copy(), Counter(), Counter(), []


ledger, lock = Ledger(), threading.RLock()
_host_clock, _on_their_way = Counter(), []


def caller():
    """The innermost lines of the package on the stack."""
    frames = ((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(None))
    return " < ".join([f"{name.rpartition('/')[2]}:{line}" for name, line in frames if "/fe_slicing/" in name][:4])


def index_of(device):
    index = device if isinstance(device, int | None) else torch.device(device).index
    if index is not None and index >= COUNT:
        raise RuntimeError("CUDA error: invalid device ordinal")
    return _thread.index if index is None else index


class Event:
    def __init__(self, clock):
        self.clock = clock.copy()

    def query(self):
        with lock:
            return self.clock <= _host_clock

    def synchronize(self):
        with lock:
            newest = [stream for stream in self.clock if self.clock[stream] == stream.clock[stream]]
            if any(self.clock[own] > _host_clock[own] and own is current_stream(own.index) for own in newest):
                ledger.stalls.append(caller())
            _host_clock.update(self.clock - _host_clock)
            for download in [own for own in _on_their_way if own[0].query()]:
                _on_their_way.remove(download)
                download[1]()


class Stream:
    def __init__(self, device=None):
        self.index, self.clock = index_of(device), Counter()

    @property
    def device(self):
        return torch.device(KIND, self.index)

    def wait_event(self, event):
        with lock:
            self.clock |= event.clock

    def wait_stream(self, other):
        with lock:
            self.clock |= other.clock

    def record_event(self):
        with lock:
            return Event(self.clock)

    def synchronize(self):
        self.record_event().synchronize()

    def is_after(self, other, turn):
        return max(self.clock[other], _host_clock[other]) >= turn

    def run(self, name, reads, writes):
        """Note an operation on these Blocks."""
        for block in (*reads, *writes):
            earlier = block.uses if block in writes else block.written
            if not all(self.is_after(*own) for own in earlier.items()):
                ledger.races.append(f"{name} does not wait for another stream, at {caller()}")
        self.clock[self] += 1
        for block in (*reads, *writes):
            block.uses[self] = self.clock[self]
        for block in writes:
            block.written = {self: self.clock[self]}

    def block_host(self):
        """The wait that a plain copy or `item` makes."""
        if ledger.forbids_blocking:
            raise RuntimeError("called a synchronizing CUDA operation")
        self.synchronize()

    def after_waiting(self, land):
        """Call `land` once the host has waited for what is queued now."""
        _on_their_way.append((self.record_event(), land))


class Block:
    """An allocation. Once it is freed, the stream that made it may reuse it at once, unless others were `recorded`."""

    def __init__(self, index, size):
        if ledger.held[index] + size > ledger.limit:
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes on {KIND}:{index}.")
        self.index, self.size, self.owner = index, size, current_stream(index)
        self.written, self.uses, self.recorded = {}, {}, set()
        ledger.held[index] += size
        ledger.peak[index] = max(ledger.peak[index], ledger.held[index])

    def free(self):
        with lock:
            ledger.held[self.index] -= self.size
            if not all(own in self.recorded or self.owner.is_after(own, turn) for own, turn in self.uses.items()):
                ledger.races.append(f"memory is freed while another stream uses it, at {caller()}")


_DEFAULT_STREAMS = {}


class _Current(threading.local):
    index, streams = 0, _DEFAULT_STREAMS


_thread = _Current()
_DEFAULT_STREAMS.update({index: Stream(index) for index in range(COUNT)})


def current_stream(device=None):
    return _thread.streams[index_of(device)]


@contextlib.contextmanager
def stream(chosen):
    """As in torch, the stream's device becomes the current one too."""
    before = _thread.index, _thread.streams
    _thread.index, _thread.streams = chosen.index, {**_thread.streams, chosen.index: chosen}
    try:
        yield
    finally:
        _thread.index, _thread.streams = before
