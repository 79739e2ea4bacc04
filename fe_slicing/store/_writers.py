"""Where a block's values go: to a file that `store` manages, or to an array of the caller's."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fe_slicing._files import back_in
from fe_slicing.backend import _dtypes as dtypes
from fe_slicing.backend._places import Place, dtype_of, shape_of
from fe_slicing.config._arguments import Key
from fe_slicing.errors import SlicingError
from fe_slicing.sources._chunks import in_whole_chunks, largest_chunk, written_chunks
from fe_slicing.sources._locations import is_zarr
from fe_slicing.store._blocks import Blocks, Owned, Results, Target
from fe_slicing.store._checksums import checksum
from fe_slicing.store._drafts import Draft
from fe_slicing.store._formats import Format
from fe_slicing.store._inputs import Read
from fe_slicing.store._keeping import Rounding, check_kept, converted, is_sure_to_keep

_MOST_ENCODED_BYTES = 1 << 22
# To write any part of a chunk or shard, Zarr holds it as read, decoded, changed, and encoded.
_COPIES_OF_A_CHUNK = 4


class Written(NamedTuple):
    """What is to be noted of one block.

    Attributes:
        checksums: Of the values that went to files.
        drafts: The outputs whose ids are still to be renumbered.
        unwritten: The outputs that only the calling process may write.
        roundings: What the caller's arrays of narrower floats lost.
        read: What the block read of the inputs.
    """

    checksums: dict[Key, int]
    drafts: dict[Key, Draft]
    unwritten: dict[Key, np.ndarray]
    roundings: dict[Key, Rounding]
    read: Read


@dataclass(frozen=True)
class FileWriter:
    format: Format
    data: Path

    def write(self, index: tuple[slice, ...], values: np.ndarray) -> None:
        self.format.write(self.data, index, values)

    @property
    def is_mapped(self) -> bool:
        return self.format.is_mapped


class ArrayWriter:
    def __init__(self, key: Key, array: Any, target: Target, labels: Any, workers: int) -> None:
        self._key, self._array, self._workers = key, array, workers
        self.is_mapped = isinstance(array, np.memmap)
        self._dtype = dtype_of(array) if hasattr(array, "dtype") else target.dtype
        dims = getattr(array, "dims", None)
        if labels is not None and isinstance(dims, tuple) and dims != labels.dims and set(dims) == set(labels.dims):
            raise SlicingError(
                f"The output {key!r} has the dimensions {labels.dims}, but its array has {dims}. Transpose that."
            )
        if hasattr(array, "shape") and shape_of(array) != target.shape:
            raise SlicingError(
                f"The output {key!r} has shape {target.shape}, but its array has {shape_of(array)}. Give one that "
                "matches."
            )
        if dtypes.kind(self._dtype) not in {"f": "fc", "c": "c"}.get(dtypes.kind(target.dtype), "biufc"):
            raise SlicingError(
                f"The output {key!r} has dtype {target.dtype}, which its {self._dtype} array cannot hold. Cast it "
                "with `finish`."
            )

    def write(self, index: tuple[slice, ...], values: np.ndarray) -> Rounding | None:
        values, rounding = converted(self._key, values, self._dtype)
        if is_zarr(self._array):
            box = [range(part.start, part.stop) for part in index]
            chunks, itemsize = written_chunks(self._array), self._array.dtype.itemsize
            for inside, strip in in_whole_chunks(box, chunks, itemsize, self._encoded_bytes):
                self._array[tuple(slice(cells.start, cells.stop) for cells in strip)] = values[inside]
            return rounding
        self._array[index] = Place.of(self._array).put(values)
        if not is_sure_to_keep(self._array):
            check_kept(self._key, self._array, index, values)
        return rounding

    @property
    def _chunk_bytes(self) -> int:
        return largest_chunk(written_chunks(self._array)) * self._array.dtype.itemsize

    @property
    def _encoded_bytes(self) -> int:
        """How much Zarr is given at a time. It encodes those chunks side by side."""
        return max(_MOST_ENCODED_BYTES, self._workers * self._chunk_bytes)

    def working_bytes(self) -> int:
        """What writing takes, however small the block is."""
        if not is_zarr(self._array):
            return 0
        at_once = min(10, self._encoded_bytes // self._chunk_bytes)
        return _COPIES_OF_A_CHUNK * min(at_once * self._chunk_bytes, max(self._chunk_bytes, self._array.nbytes))

    def units(self, target: Target) -> list[int]:
        """For each split, the fewest pieces whose cells make whole chunks, so that writers share none."""
        chunks = written_chunks(self._array) if is_zarr(self._array) else [1] * len(target.shape)
        periods = [_period(lengths) for lengths in chunks]
        return [periods[axis] // math.gcd(periods[axis], step) for axis, _, step, _ in target.tracks]


def _period(lengths: int | Sequence[int]) -> int:
    """A number of cells whose every multiple is a border between chunks, or the axis's end."""
    if not isinstance(lengths, Sequence):
        return lengths
    return lengths[0] if len(set(lengths[:-1])) == 1 and lengths[-1] <= lengths[0] else max(1, sum(lengths))


@dataclass(frozen=True)
class Work:
    """All that is needed to compute and write any block.

    The outputs in `drafted` are handed back as drafts, and those in `handed_back` as they are.
    """

    blocks: Blocks
    writers: Mapping[Key, Any]
    drafted: Sequence[Key]
    handed_back: Sequence[Key] = ()

    def run_here(
        self, blocks: Sequence[tuple[int, Owned]], slab_bytes: int, on_done: Callable[[int, Written], None]
    ) -> None:
        """One block after another."""
        owned = dict(blocks)

        def write(number: int, results: Results) -> None:
            with back_in(self.blocks.directory):
                on_done(number, self.write(owned[number], results))

        self.blocks.compute_each(blocks, slab_bytes, write)

    def write(self, owned: Owned, results: Results) -> Written:
        written = Written({}, {}, {}, {}, results.read)
        for key, target in self.blocks.targets.items():
            index, values = target.region(owned), self.blocks.taken(key, owned, results)
            values = values.astype(target.dtype, copy=False)
            if key in self.drafted:
                written.drafts[key] = Draft.of(values, results.tables.pop(key, {}))
            elif key in self.handed_back:
                written.unwritten[key] = values
            else:
                self.write_one(key, index, values, written)
        return written

    def write_one(self, key: Key, index: tuple[slice, ...], values: np.ndarray, written: Written) -> None:
        writer = self.writers.get(key)
        if values.size and writer is not None and (rounding := writer.write(index, values)) is not None:
            written.roundings[key] = rounding
        if isinstance(writer, FileWriter):
            written.checksums[key] = checksum(values)
