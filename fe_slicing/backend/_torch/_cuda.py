"""Transfers between the host and a CUDA device that run beside the computation.

The host queues work far ahead of the device. So a copy through pinned memory on a stream of its own
overlaps with the kernels queued before it, as long as nothing here waits for the main stream.
"""

from collections import deque
from functools import cache
from typing import Any

import torch

from fe_slicing.backend._base import Backend, Tensor
from fe_slicing.backend._places import Place, along, index_within, read, shape_of

_MOST_BYTES_IN_FLIGHT = 1 << 28
_SMALL_BYTES = 1 << 20


@cache
def _side_stream(device: Any, direction: str) -> Any:
    """Each direction has its own, or an upload would queue behind a download that waits for the model."""
    return torch.cuda.Stream(device)


def _pinned_like(x: Tensor) -> Tensor:
    return torch.empty(x.shape, dtype=x.dtype, device="cpu", pin_memory=True)


def sent(x: Tensor, device: Any) -> Tensor:
    """A host tensor on a CUDA device. A plain `to` waits for all queued work, which weights and indices must not."""
    if x.nbytes > _SMALL_BYTES:
        return x.to(device)
    return _pinned_like(x).copy_(x).to(device, non_blocking=True)


class SlabUploader:
    """A host array whose slices come back on the device. As a sweep moves along `axis`, each row goes up once.

    Only the part of a row that lies in `box` goes up, and nothing outside it may be asked for.
    """

    def __init__(self, backend: Backend, array: Any, axis: int, device: Any, box: tuple[slice, ...]) -> None:
        self._on_host, self._array, self._axis, self._device, self._box = Place(backend), array, axis, device, box
        self.shape, self.dtype = shape_of(array), array.dtype
        self._start = self._stop = 0
        self._slab: Tensor = None

    def __getitem__(self, index: tuple[Any, ...]) -> Tensor:
        rows = range(self.shape[self._axis])[index[self._axis]]
        start, stop = (rows, rows + 1) if isinstance(rows, int) else (rows.start, rows.stop)
        if start < self._start or stop > self._stop:
            self._slide(start, stop)
        firsts = [self._start if axis == self._axis else part.start for axis, part in enumerate(self._box)]
        return self._slab[index_within(index, self.shape, firsts)]

    def _slide(self, start: int, stop: int) -> None:
        if self._start <= start < self._stop:
            kept = self._slab[along(self._axis, slice(start - self._start, None))]
            self._slab = torch.cat([kept, self._upload(self._stop, stop)], self._axis)
        else:
            self._slab = self._upload(start, stop)
        self._start, self._stop = start, stop

    def _upload(self, start: int, stop: int) -> Tensor:
        index = (*self._box[: self._axis], slice(start, stop), *self._box[self._axis + 1 :])
        rows = self._on_host.put(read(self._array, index))
        pinned = _pinned_like(rows).copy_(rows)
        main, side = torch.cuda.current_stream(self._device), _side_stream(self._device, "up")
        with torch.cuda.stream(side):
            uploaded = pinned.to(self._device, non_blocking=True)
        main.wait_stream(side)
        uploaded.record_stream(main)
        return uploaded


class Downloader:
    """Writes device tensors into a host tensor, without waiting for each."""

    def __init__(self, target: Tensor) -> None:
        self._target = target
        self._pending: deque[tuple[Any, Tensor, Any]] = deque()
        self._bytes = 0

    def __setitem__(self, index: Any, x: Tensor) -> None:
        x = x.clone(memory_format=torch.contiguous_format)  # Its owner may overwrite it before the copy runs.
        pinned = _pinned_like(x)
        side = _side_stream(x.device, "down")
        side.wait_stream(torch.cuda.current_stream(x.device))
        with torch.cuda.stream(side):
            pinned.copy_(x, non_blocking=True)
        x.record_stream(side)
        self._pending.append((index, pinned, side.record_event()))
        self._bytes += pinned.nbytes
        while self._pending and (self._bytes > _MOST_BYTES_IN_FLIGHT or self._pending[0][2].query()):
            self._land()

    def _land(self) -> None:
        index, pinned, done = self._pending.popleft()
        done.synchronize()
        self._target[index] = pinned
        self._bytes -= pinned.nbytes

    def flush(self) -> None:
        while self._pending:
            self._land()
