"""Checksums of arrays. They depend on the values only, not on the framework or the layout."""

import contextlib
import itertools
import math
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from fe_slicing.backend._functions import to_number
from fe_slicing.backend._places import shape_of
from fe_slicing.config._traceable import describe
from fe_slicing.sources._chunks import Box, chunk_edges, read_box
from fe_slicing.sources._slabs import Slabs

_COPIED_CELLS = 1 << 15  # Few enough that a copy of them stays in the processor's cache.
_WIDEST_CELL = 16


def checksum(values: np.ndarray, running: int = 0) -> int:
    """The CRC-32 of the values in row-major order. `running` is the checksum of any values that come before."""
    if values.dtype.hasobject:
        return zlib.crc32("".join(map(_object_text, values.flat)).encode(errors="backslashreplace"), running)
    dtype = _canonical(values.dtype)
    if values.flags.c_contiguous and dtype == values.dtype:
        parts: Any = [values]
    else:
        strips = _strips(values.shape, _COPIED_CELLS)
        parts = (values[tuple(slice(cells.start, cells.stop) for cells in strip)] for strip in strips)
    for part in parts:
        running = zlib.crc32(np.ascontiguousarray(part, dtype).reshape(-1).view(np.uint8).data, running)
    return running


def _object_text(item: Any) -> str:
    if isinstance(item, np.ndarray):
        return f"{item.shape} {checksum(item)},"
    return f"{item!r}," if isinstance(item, str | bytes) else f"{describe(item)},"


def _canonical(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The dtype to hash in. Long doubles have padding bytes with arbitrary values, and bfloat16 may come as float32."""
    if dtype.name == "bfloat16":
        return np.dtype("float32")
    if dtype.char in "gG":
        return np.dtype("float64" if dtype.char == "g" else "complex128")
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def _strips(shape: Sequence[int], most_cells: int) -> Iterator[Box]:
    """Boxes of up to `most_cells` that cover an array of this shape in row-major order."""
    box = list(map(range, shape))
    if (cells := math.prod(shape)) <= most_cells:
        yield from [box] if cells else []
        return
    axis = next(axis for axis in range(len(box)) if math.prod(shape[axis + 1 :]) <= most_cells)
    step = most_cells // math.prod(shape[axis + 1 :])
    for corner in itertools.product(*box[:axis]):
        for start in range(0, len(box[axis]), step):
            yield [*(range(at, at + 1) for at in corner), box[axis][start : start + step], *box[axis + 1 :]]


def array_checksum(array: Any, memory: int, owner: object) -> int:
    """The checksum of a whole array of any kind, of which no more than `memory` is held at a time."""
    shape = tuple(map(int, shape_of(array)))
    strips = list(_strips(shape, max(1, memory // 4 // _WIDEST_CELL)))
    running = 0
    with contextlib.closing(slabs := Slabs(array)):
        if shape and chunk_edges(array) is not None:
            bounds = np.array([[(cells.start, cells.stop) for cells in strip] for strip in strips])
            slabs.follow([(np.arange(len(strips)), bounds)].__iter__, memory // 3, owner)
        for turn, strip in enumerate(strips):
            slabs.hold(turn, turn)
            running = checksum(np.asarray(to_number(read_box(slabs, strip))), running)
    return running
