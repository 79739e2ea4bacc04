"""Where a layer's whole output waits for later steps: as it is, in host memory, or in a temporary file."""

import itertools
import math
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from fe_slicing.backend._base import Tensor
from fe_slicing.backend._memory import in_gigabytes
from fe_slicing.errors import SlicingError
from fe_slicing.layers._graph import Box, Layer, Reader, cropped, host_bytes, host_dtype, index_of


def check_disk(size: int) -> None:
    if size and size > (free := shutil.disk_usage(folder := tempfile.gettempdir()).free):
        raise SlicingError(
            f"the rows that wait between layers need {in_gigabytes(size)} of temporary files, and {folder} has "
            f"{in_gigabytes(free)} free. Set TMPDIR to a folder with more room, or give more memory."
        )


class AsItIs:
    """A constant, or what a whole layer gave."""

    def __init__(self, layer: Layer, value: Any) -> None:
        self._box, self._value = layer.box, value

    def read(self, box: Box) -> Tensor:
        return cropped(self._value, self._box, box)

    def close(self) -> None:
        self._value = None


class InMemory:
    """An array on the host.

    Args:
        order: The layer's axes, from the outermost in memory to the innermost.
        space: The `space` of an array of the same size that is no longer needed. New pages would each take a fault.
    """

    def __init__(self, layer: Layer, order: Sequence[int], reader: Reader, space: Any = None) -> None:
        self._dtype, self._reader = layer.dtype, reader
        self.space = np.empty(host_bytes(layer), np.uint8) if space is None else space
        array = self.space.view(host_dtype(layer.dtype)).reshape([layer.shape[axis] for axis in order])
        self._array: Any = array.transpose(np.argsort(order))

    def write(self, box: Box, values: Tensor) -> None:
        self._reader.assign(self._array[(*index_of(box), ...)], values)

    def read(self, box: Box) -> Tensor:
        return self._reader.tensor(self._array[(*index_of(box), ...)], self._dtype)

    def close(self) -> None:
        del self._array, self.space


class InFile:
    """Like InMemory, in a file that has no name. The system removes it even if the process is killed.

    The file is not mapped, since mapped pages count as the process's memory, and a full disk would then kill it.
    """

    def __init__(self, layer: Layer, order: Sequence[int], reader: Reader, space: Any = None) -> None:
        self._layer, self._order, self._reader = layer, order, reader
        self._shape, self._dtype = [layer.shape[axis] for axis in order], np.dtype(host_dtype(layer.dtype))
        self.space = tempfile.TemporaryFile() if space is None else space  # noqa: SIM115 - `close` closes it.

    def _runs(self, box: Box, values: np.ndarray) -> Iterator[Any]:
        """Go to each unbroken run of the box in the file, and give the bytes of `values` that belong there."""
        cells = [box[axis] for axis in self._order]
        outer = max((at for at, own in enumerate(cells) if len(own) < self._shape[at]), default=0)
        strides = [math.prod(self._shape[at + 1 :]) * self._dtype.itemsize for at in range(len(cells))]
        runs = values.reshape(math.prod(map(len, cells[:outer])), -1).view(np.uint8)
        for corner, run in zip(itertools.product(*cells[:outer]), runs, strict=True):
            starts = (*corner, *(own.start for own in cells[outer:]))
            self.space.seek(sum(start * stride for start, stride in zip(starts, strides, strict=True)))
            yield run

    def write(self, box: Box, values: Tensor) -> None:
        try:
            for run in self._runs(box, np.ascontiguousarray(self._reader.array(values).transpose(self._order))):
                self.space.write(run)
            self.space.flush()
        except OSError as error:
            error.add_note(
                f"fe_slicing: raised while rows were put aside in {tempfile.gettempdir()}. Give layerwise more memory, "
                "or set TMPDIR to a folder with more room."
            )
            raise

    def read(self, box: Box) -> Tensor:
        values = np.empty([len(box[axis]) for axis in self._order], self._dtype)
        for run in self._runs(box, values):
            self.space.readinto(run)
        return self._reader.tensor(values.transpose(np.argsort(self._order)), self._layer.dtype)

    def close(self) -> None:
        self.space.close()
