"""An output that is written in order along one axis."""

from fe_slicing.backend import _dtypes as dtypes
from fe_slicing.backend._base import Shape, Tensor
from fe_slicing.backend._numpy import NUMPY
from fe_slicing.backend._places import Bench, Place, along


def resting_device(bench: Bench, home: Place | None) -> object:
    """Where finished parts should go: straight to the host, if that is where the result ends up."""
    if home is None or home.backend is None or bench.backend is NUMPY:
        return bench.device
    if home.backend is not bench.backend:
        return bench.backend._host
    return bench.device if home.device is None else bench.backend._resolved(home.device)


class Output:
    """Allocated once and written in place where that is possible; otherwise joined once, at the end."""

    def __init__(self, bench: Bench, shape: Shape, axis: int, home: Place | None) -> None:
        self._bench, self._axis = bench, axis
        self._parts: list[Tensor] = []
        self._array: Tensor = None
        self._downloader = None
        if bench.in_place and dtypes.kind(bench.dtype) != "O":
            self._array = bench.backend._buffer(shape, None, bench.dtype, resting_device(bench, home))
            self._downloader = bench.backend._downloader(self._array, bench.device)

    def write(self, start: int, stop: int, x: Tensor) -> None:
        if self._array is None:
            self._parts.append(self._bench.backend.copy(x))
        else:
            target = self._array if self._downloader is None else self._downloader
            target[along(self._axis, slice(start, stop))] = x

    def result(self) -> Tensor:
        if self._downloader is not None:
            self._downloader.flush()
        if self._array is not None:
            return self._bench.give(self._array)
        return self._bench.give(self._bench.backend.concat(self._parts, self._axis))
