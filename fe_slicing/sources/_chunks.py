"""The units in which a lazy array is decoded, and reading one box of it."""

import itertools
import math
import sys
from collections.abc import Iterator, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from fe_slicing.backend._places import as_tensor, chunks_of, shape_of, without_mask
from fe_slicing.sources._locations import is_from, is_xarray, is_zarr

Box = Sequence[range]
Edges = list[np.ndarray]  # For each axis, the cells at which its units begin, and then its length.
Chunks = Sequence[int | Sequence[int]]  # For each axis, one length or a length for each chunk.
_MOST_DECODED_BYTES = 1 << 25


def chunk_edges(array: Any) -> Edges | None:
    """The edges of the array's chunks, or None if a box can be read without decoding more than the box."""
    shape = shape_of(array)
    if not isinstance(array.dtype, np.dtype) or not all(isinstance(n, Integral) and n for n in shape):
        return None
    chunks: Any = shape if compressed_file(array) else chunks_of(array)
    if (
        chunks is None
        and is_xarray(array)
        and not array._in_memory
        and (stored := array.encoding.get("preferred_chunks"))
    ):
        chunks = tuple(stored.get(name, length) for name, length in zip(array.dims, shape, strict=True))
    if not isinstance(chunks, tuple) or len(chunks) != len(shape):
        return None
    edges = (
        np.cumsum([0, *sizes]).clip(0, length) if np.ndim(sizes) else np.arange(0, length, sizes)
        for sizes, length in zip(chunks, shape, strict=True)
    )
    return [np.union1d(own, length) for own, length in zip(edges, shape, strict=True)]


def compressed_file(array: Any) -> str | None:
    """The name of the file behind a nibabel proxy, if it can only be decoded from its start."""
    if not is_from(array, "nibabel.arrayproxy", "ArrayProxy"):
        return None
    name = str(getattr(array.file_like, "name", array.file_like))
    return name if name.lower().endswith((".gz", ".mgz", ".bz2", ".zst")) else None


def slices_lazily(array: Any) -> bool:
    return hasattr(array, "__dask_graph__")  # xarray's classes have this attribute too, whatever they hold.


def read_box(array: Any, box: Box) -> np.ndarray:
    part = array[tuple(slice(cells.start, cells.stop) for cells in box)]
    # On a Dask worker, compute in this thread. Otherwise the worker would submit tasks to the cluster and wait.
    is_on_worker = slices_lazily(part) and _is_on_worker()
    return as_tensor(without_mask(part.compute(scheduler="synchronous") if is_on_worker else part))


def strips_of(array: Any, box: Box) -> list[Box]:
    """Split the box into parts, so that reading a part needs little memory beyond the part itself."""
    if most := getattr(array, "most_bytes_per_read", None):
        return [strip for _, strip in in_whole_chunks(box, chunks_of(array), array.dtype.itemsize, most, math.inf)]
    if not is_zarr(array):
        return [box]
    return [strip for _, strip in in_whole_chunks(box, chunks_of(array), array.dtype.itemsize, _MOST_DECODED_BYTES)]


def written_chunks(array: Any) -> Chunks:
    """The units in which a Zarr array is written: its shards, or else its chunks."""
    try:
        return array.shards or array.chunks
    except NotImplementedError:  # The chunks have unequal lengths.
        return array.write_chunk_sizes


def largest_chunk(chunks: Chunks) -> int:
    """The number of cells in the largest chunk."""
    return math.prod(int(np.max(lengths, initial=1)) for lengths in chunks)


def in_whole_chunks(
    box: Sequence[range], chunks: Chunks, itemsize: int, most_bytes: int, at_once: float = 10
) -> Iterator[tuple[tuple[slice, ...], tuple[range, ...]]]:
    """Split the box at chunk edges into parts of up to `most_bytes`, or of one chunk if a chunk is larger.

    Yields each part as slices into the box, and as ranges in the array. A read decodes `at_once` chunks at a time, so
    the box is not split if that many fit in `most_bytes`.
    """
    per_axis, chunk_bytes = [[cells] for cells in box], largest_chunk(chunks) * itemsize
    if at_once * chunk_bytes > most_bytes:
        room = max(1, most_bytes // chunk_bytes)
        for axis in reversed(range(len(box))):
            starts = _chunk_starts(box[axis], chunks[axis])
            per_axis[axis] = list(itertools.starmap(range, itertools.pairwise([*starts[::room], box[axis].stop])))
            room = max(1, room // len(starts))
    for strip in itertools.product(*per_axis):
        pairs = zip(strip, box, strict=True)
        yield tuple(slice(own.start - cells.start, own.stop - cells.start) for own, cells in pairs), strip


def _chunk_starts(cells: range, lengths: int | Sequence[int]) -> list[int]:
    """Where `cells` starts, followed by the start of each later chunk that it touches."""
    if isinstance(lengths, Sequence):
        return [cells.start, *(edge for edge in itertools.accumulate(lengths) if cells.start < edge < cells.stop)]
    return [cells.start, *range(cells.start - cells.start % lengths + lengths, cells.stop, lengths)]


def _is_on_worker() -> bool:
    try:
        return "distributed" in sys.modules and sys.modules["distributed"].get_worker() is not None
    except ValueError:
        return False
