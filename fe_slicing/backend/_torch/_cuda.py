"""Transfers to, from and between CUDA devices that run beside the computation.

The host queues work far ahead of the device. So a copy through pinned memory on a stream of its own
overlaps with the kernels queued before it, as long as nothing here waits for the main stream.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from fe_slicing.backend._base import Backend, Download, Tensor
from fe_slicing.backend._places import Place, along, index_within, read, shape_of

KIND = "cuda"
_MOST_PINNED_BYTES = 1 << 30  # torch never gives pinned memory back, so a larger tensor takes a plain copy.


def is_cuda(device: Any) -> bool:
    return device is not None and torch.device(device).type == KIND


@cache
def _side_stream(device: Any, direction: str) -> Any:
    """A stream for each direction, so that an upload never queues behind a download that waits for the model."""
    return torch.cuda.Stream(device)


def _pinned_like(x: Tensor) -> Tensor:
    return torch.empty_like(x, device="cpu", pin_memory=True)


def uploaded(x: Tensor, device: Any) -> Tensor:
    """A host tensor on a CUDA device. A plain `to` would make the host wait for all the work that is queued there."""
    if x.nbytes > _MOST_PINNED_BYTES:
        return x.to(device)
    pinned, main = _pinned_like(x).copy_(x), torch.cuda.current_stream(device)
    with torch.cuda.stream(side := _side_stream(main.device, "up")):
        result = pinned.to(main.device, non_blocking=True)
    main.wait_stream(side)
    result.record_stream(main)
    return result


def download(x: Tensor) -> Download:
    x = x.clone(memory_format=torch.contiguous_format)  # Its owner may overwrite it before the copy runs.
    pinned, side = _pinned_like(x), _side_stream(x.device, "down")
    side.wait_stream(torch.cuda.current_stream(x.device))
    with torch.cuda.stream(side):
        pinned.copy_(x, non_blocking=True)
    x.record_stream(side)
    done = side.record_event()

    def result() -> Tensor:
        done.synchronize()
        return pinned

    return Download(done.query, result)


def sending(x: Tensor, device: Any) -> Callable[[], Tensor]:
    """Start a copy between two CUDA devices on side streams. Call the result to get the tensor.

    A plain `to` would make each device's main stream wait for the other's, so the devices would take turns.
    """
    leaving, arriving = _side_stream(x.device, f"to {device}"), _side_stream(device, f"from {x.device}")
    leaving.wait_stream(torch.cuda.current_stream(x.device))
    with torch.cuda.stream(leaving), torch.cuda.stream(arriving):
        moved = x.to(device, non_blocking=True)
    x.record_stream(leaving)
    done = arriving.record_event()

    def arrived() -> Tensor:
        main = torch.cuda.current_stream(device)
        main.wait_event(done)
        moved.record_stream(main)
        return moved

    return arrived


class SlabUploader:
    """Wraps a host array so that its slices come back on the device.

    It keeps a slab of rows on the device and slides it along `axis`, so each row is uploaded once. Only the part of a
    row inside `box` is uploaded, and every index must lie inside `box`.
    """

    def __init__(self, backend: Backend, array: Any, axis: int, device: Any, box: tuple[slice, ...]) -> None:
        self._on_host, self._array, self._axis, self._device, self._box = Place(backend), array, axis, device, box
        self.shape, self.dtype = shape_of(array), array.dtype
        self._start = self._stop = 0
        self._slab: Tensor = None

    def __getitem__(self, index: tuple[Any, ...]) -> Tensor:
        rows = range(self.shape[self._axis])[index[self._axis]]
        start, stop = (rows, rows + 1) if isinstance(rows, int) else (rows.start, rows.stop)
        if self._slab is None or start < self._start or stop > self._stop:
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
        return uploaded(self._on_host.put(read(self._array, index)), self._device)
