"""A call's arrays, as the first layers of a graph."""

import math
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from fe_slicing import nest
from fe_slicing.backend import _dtypes as dtypes
from fe_slicing.backend._base import Tensor
from fe_slicing.backend._functions import to_number
from fe_slicing.backend._places import Place, chunks_of, dtype_when_read, is_array, is_lazy, refuse_mask, shape_of
from fe_slicing.errors import SlicingError
from fe_slicing.geometry._reader import Data
from fe_slicing.layers._graph import Box, Layer, Reader, cropped, index_of, with_cells
from fe_slicing.layers._layout import overlap
from fe_slicing.sources._chunks import chunk_edges, in_whole_chunks, read_box
from fe_slicing.sources._locations import is_zarr, pinned
from fe_slicing.sources._missing import refusing_holes
from fe_slicing.wrappers._registry import bare, map_parts, parts_of


class Arguments:
    """The arguments of one call, with the arrays among them taken out.

    Attributes:
        arrays: Without their metadata. They are the graph's inputs, and all else is fixed when the model is read.
        given: The same arrays, with their metadata.
    """

    def __init__(self, given: Data) -> None:
        self.data = {key: map_parts(partial(bare, False), value) for key, value in given.items()}
        self._structure, self._leaves = nest.Structure(self.data), nest.leaves(self.data)
        self._places = [at for at, leaf in enumerate(self._leaves) if is_array(leaf) and not np.isscalar(leaf)]
        self.arrays = [refusing_holes(pinned(self._leaves[at])) for at in self._places]
        if not self.arrays:
            kinds = [type(leaf).__name__ for leaf in self._leaves]
            hint = " store takes its output first, and then the input as an array." if "str" in kinds else ""
            raise TypeError(f"it needs a dense array, but got {kinds}.{hint}")
        self.given = [parts_of(given)[at] for at in self._places]
        for array in self.arrays:
            refuse_mask(array)
            if 0 in shape_of(array):
                raise SlicingError(f"an input has shape {shape_of(array)}, and so no cells. Leave it out of the call.")

    def with_arrays(self, arrays: Sequence[Any]) -> Data:
        new: Mapping[int, Any] = dict(zip(self._places, arrays, strict=True))
        return self._structure.build(new.get(at, leaf) for at, leaf in enumerate(self._leaves))


class Input:
    """One array, and the layer that stands for it.

    An array in memory is a source, of which any box can be read at any time. A lazy array is read by its layer, so that
    the plan sees to it that each cell is read once. So is an array that has to go up to a device, once for each pass.

    Attributes:
        axis: The axis along which a lazy array is swept.
        slab_bytes: How far it may be read ahead, to the end of a chunk, so that the chunk is not decoded again.
    """

    def __init__(self, array: Any, reader: Reader, name: str) -> None:
        self.array, self._reader, self.is_lazy = array, reader, is_lazy(array)
        dtype, floats = dtype_when_read(array), reader.place.floats
        if dtypes.kind(dtype) == "O":
            raise TypeError(f"it takes arrays of numbers, but {name} has dtype {dtype}.")
        dtype = floats if floats and dtypes.kind(dtype) == "f" else dtype
        self.layer = Layer(name, tuple(map(int, shape_of(array))), dtype)
        if self.is_lazy or (Place.of(array).is_on_host and not reader.place.is_on_host):
            self.layer.run, self.layer.free = lambda _, box: self.read(box), range(len(self.layer.shape))
        self.axis, self.slab_bytes = 0, 0.0
        self._edges = chunk_edges(array) if self.is_lazy else None
        self._slab: tuple[Box, np.ndarray] | None = None

    def read(self, box: Box) -> Tensor:
        if not self.is_lazy:
            return self._reader.place.put(cropped(self.array, self.layer.box, box))
        if self._edges is None or not box:
            return self._reader.place.put(read_box(self.array, box), private=True)
        rows, parts = box[self.axis], []
        while rows:
            if self._slab is None or overlap(self._slab[0], first := with_cells(box, self.axis, rows[:1])) != first:
                self._slab = None
                self._slab = self._read_slab(with_cells(box, self.axis, rows), self._edges[self.axis])
            part = overlap(self._slab[0], with_cells(box, self.axis, rows))
            parts.append(cropped(self._slab[1], self._slab[0], part).copy())
            rows = rows[len(part[self.axis]) :]
        return self._reader.place.put(parts[0] if len(parts) == 1 else np.concatenate(parts, self.axis), ours=True)

    def _read_slab(self, box: Box, edges: Any) -> tuple[Box, np.ndarray]:
        rows, itemsize = box[self.axis], self.array.dtype.itemsize
        most = int(self.slab_bytes * len(rows) / (math.prod(map(len, box)) * itemsize))
        stop = max(rows.stop, min(int(edges[bisect_left(edges, rows.stop)]), rows.start + most))
        box = with_cells(box, self.axis, range(rows.start, stop))
        if not is_zarr(self.array):
            return box, to_number(read_box(self.array, box))
        values = np.empty(list(map(len, box)), self.array.dtype)
        for _, strip in in_whole_chunks(box, chunks_of(self.array), itemsize, int(self.slab_bytes / 2)):
            values[index_of(strip, box)] = read_box(self.array, strip)
        return box, values
