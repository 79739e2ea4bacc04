"""Checksums of arrays and of boxes in them. They depend on the values only, not on the framework or the layout."""

import itertools
import math
import zlib
from collections.abc import Generator, Iterator, Sequence
from typing import Any

import numpy as np

from fe_slicing.backend._functions import to_number
from fe_slicing.backend._places import is_lazy, shape_of
from fe_slicing.config._traceable import describe
from fe_slicing.sources._chunks import Box, chunk_edges, read_box
from fe_slicing.sources._slabs import Slabs

Bounds = list[list[int]]  # A box as JSON holds it: a start and a stop for each axis.
_COPIED_CELLS = 1 << 15  # Few enough that a copy of them stays in the processor's cache.
_WIDEST_CELL = 16


def checksum(values: np.ndarray, running: int = 0) -> int:
    """The CRC-32 of the values in row-major order. `running` is that of the values before them."""
    if values.dtype.hasobject:
        return zlib.crc32("".join(map(_object_text, values.flat)).encode(errors="backslashreplace"), running)
    dtype = _canonical(values.dtype)
    if values.flags.c_contiguous and dtype == values.dtype:
        parts: Any = [values]
    else:
        parts = (values[slices(strip)] for strip in strips(list(map(range, values.shape)), _COPIED_CELLS))
    for part in parts:
        running = zlib.crc32(np.ascontiguousarray(part, dtype).reshape(-1).view(np.uint8).data, running)
    return running


def _object_text(item: Any) -> str:
    if isinstance(item, np.ndarray):
        return f"{item.shape} {checksum(item)},"
    return f"{item!r}," if isinstance(item, str | bytes) else f"{describe(item)},"


def _canonical(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Long doubles have unused bytes, which hold anything. bfloat16 is float32 where NumPy has not been taught it."""
    if dtype.name == "bfloat16":
        return np.dtype("float32")
    if dtype.char in "gG":
        return np.dtype("float64" if dtype.char == "g" else "complex128")
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def slices(box: Box) -> tuple[slice, ...]:
    return tuple(slice(cells.start, cells.stop) for cells in box)


def as_box(bounds: Bounds) -> list[range]:
    return [range(*pair) for pair in bounds]


def strips(box: Box, most_cells: int) -> Iterator[Box]:
    """The box in parts of up to `most_cells`, which follow each other in row-major order."""
    if (cells := math.prod(map(len, box))) <= most_cells:
        yield from [box] if cells else []
        return
    axis = next(axis for axis in range(len(box)) if math.prod(map(len, box[axis + 1 :])) <= most_cells)
    step = most_cells // math.prod(map(len, box[axis + 1 :]))
    for corner in itertools.product(*box[:axis]):
        for start in range(0, len(box[axis]), step):
            yield [*(range(at, at + 1) for at in corner), box[axis][start : start + step], *box[axis + 1 :]]


def read_in_strips(
    array: Any, boxes: Sequence[Box], memory: int, directory: str | None, owner: object
) -> Generator[tuple[int, Box, np.ndarray], None, None]:
    """Each box's number with each of its strips, and the strip's values. No more than `memory` is held at a time."""
    most_cells = max(1, memory // 4 // _WIDEST_CELL)
    parts = [(number, strip) for number, box in enumerate(boxes) for strip in strips(box, most_cells)]
    slabs = Slabs(array, directory) if is_lazy(array) else None
    try:
        if slabs is not None and parts and shape_of(array) and chunk_edges(array) is not None:
            bounds = np.array([[(cells.start, cells.stop) for cells in strip] for _, strip in parts])
            slabs.follow([(np.arange(len(parts)), bounds)].__iter__, memory // 3, owner)
        for turn, (number, strip) in enumerate(parts):
            if slabs is not None:
                slabs.hold(turn, turn)
            yield number, strip, np.asarray(to_number(read_box(array if slabs is None else slabs, strip)))
    finally:
        if slabs is not None:
            slabs.close()


def disjoint(boxes: np.ndarray, shape: Sequence[int]) -> list[Bounds]:
    """The cells of some boxes, as a few boxes that do not overlap. A box that leaves an axis wraps around it."""
    for axis, length in enumerate(shape):
        if length and ((boxes[:, axis, 0] < 0) | (boxes[:, axis, 1] > length)).any():
            boxes = boxes.copy()
            boxes[:, axis] -= boxes[:, axis, :1] // length * length
            rest = boxes.copy()
            rest[:, axis] -= length
            boxes = np.concatenate([boxes, rest])
            boxes[:, axis] = boxes[:, axis].clip(0, length)
    boxes = boxes[(boxes[..., 1] > boxes[..., 0]).all(1)]
    return _swept(boxes) if len(boxes) else []


def _swept(boxes: np.ndarray) -> list[Bounds]:
    """Go along the first axis, and join the stretches of it over which the other axes are covered alike."""
    if (boxes == boxes[0]).all():
        return [boxes[0].tolist()]
    if (boxes[:, 1:] == boxes[0, 1:]).all():
        starts, stops = np.sort(boxes[:, 0, 0]), np.sort(boxes[:, 0, 1])
        is_gap = starts[1:] > stops[:-1]
        spans = zip(starts[np.r_[True, is_gap]].tolist(), stops[np.r_[is_gap, True]].tolist(), strict=True)
        return [[list(span), *boxes[0, 1:].tolist()] for span in spans]
    stretches: list[tuple[list[int], list[Bounds]]] = []
    for start, stop in itertools.pairwise(np.unique(boxes[:, 0]).tolist()):
        inside = boxes[(boxes[:, 0, 0] <= start) & (start < boxes[:, 0, 1]), 1:]
        covered = _swept(inside) if len(inside) else []
        if stretches and stretches[-1][1] == covered:
            stretches[-1][0][1] = stop
        else:
            stretches.append(([start, stop], covered))
    return [[span, *rest] for span, covered in stretches for rest in covered]
