"""Bringing values to the host while the device goes on working."""

from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from fe_slicing.backend._base import Backend, Download, Tensor

_MOST_BYTES = 1 << 28


class _Pending(NamedTuple):
    downloads: list[Download]
    use: Callable[..., Any]
    size: int


class Downloads:
    """A queue of copies to the host, each with a callback. Call `flush` at the end.

    The host waits only if more than `most_bytes` are in flight, and never for the latest download. So the device always
    has work queued.
    """

    def __init__(self, backend: Backend, most_bytes: float = _MOST_BYTES) -> None:
        self._backend, self._most_bytes = backend, min(most_bytes, _MOST_BYTES)
        self._pending: deque[_Pending] = deque()
        self._bytes = 0

    def then(self, use: Callable[..., Any], *tensors: Tensor) -> None:
        """Call `use(*tensors)` once they can be read without waiting.

        Callbacks run in the order in which they were queued. `use` must not keep the tensors.
        """
        downloads: list[Any] = list(map(self._backend._download, tensors))
        if None in downloads:
            self.flush()
            use(*tensors)
            return
        self._pending.append(_Pending(downloads, use, size := sum(x.nbytes for x in tensors)))
        self._bytes += size
        while len(self._pending) > 1 and (
            self._bytes > self._most_bytes or all(own.is_due() for own in self._pending[0].downloads)
        ):
            self._land()

    def _land(self) -> None:
        downloads, use, size = self._pending.popleft()
        self._bytes -= size
        use(*(own.result() for own in downloads))

    def flush(self) -> None:
        while self._pending:
            self._land()
