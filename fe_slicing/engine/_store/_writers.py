"""Where a block's values go: to a file that `store` manages, or to an array of the caller's."""

import math
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fe_slicing.backend import _dtypes as dtypes
from fe_slicing.backend._places import Place, dtype_of, shape_of
from fe_slicing.config._arguments import Key
from fe_slicing.engine._store._blocks import Blocks, Owned, Target
from fe_slicing.engine._store._formats import format_for
from fe_slicing.engine._store._sources import by_reference, is_whole_memmap, is_zarr
from fe_slicing.errors import SlicingError


@dataclass(frozen=True)
class FileWriter:
    final: Path
    data: Path

    def write(self, index: tuple[slice, ...], values: np.ndarray) -> None:
        format_for(self.final).write(self.data, index, values)


class ArrayWriter:
    def __init__(self, key: Key, array: Any, target: Target) -> None:
        self._key, self._array = key, array
        self._dtype = dtype_of(array) if hasattr(array, "dtype") else target.dtype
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

    def write(self, index: tuple[slice, ...], values: np.ndarray) -> None:
        if self._dtype not in (values.dtype.name, "bfloat16"):
            with np.errstate(all="ignore"):
                cast = values.astype(self._dtype)
                is_exact = dtypes.is_exact(values.dtype.name)
                fits = (
                    (cast.astype(values.dtype) == values) & ((cast < 0) == (values < 0))
                    if is_exact
                    else np.isfinite(cast) == np.isfinite(values)
                )
            if not fits.all():
                raise SlicingError(
                    f"The output {self._key!r} has the value {values[~fits][0]}, which its {self._dtype} array "
                    "cannot hold. Give a wider one."
                )
            values = cast
        self._array[index] = Place.of(self._array).put(values)

    def units(self, target: Target) -> list[int]:
        """For each split, the fewest pieces whose cells make whole chunks, so that writers share none."""
        chunks = (self._array.shards or self._array.chunks) if is_zarr(self._array) else [1] * len(target.shape)
        return [chunks[axis] // math.gcd(chunks[axis], step) for axis, _, step, _ in target.tracks]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_array": by_reference(self._array, "r+")}


def check_shared(key: Key, array: Any) -> None:
    is_stored_zarr = is_zarr(array) and type(array.store).__name__ in ("LocalStore", "FsspecStore", "ObjectStore")
    if not is_stored_zarr and not is_whole_memmap(array):
        raise SlicingError(
            f"With a client, the workers write the output {key!r} themselves, and would write to their own copy of a "
            f"{type(array).__name__}. Give a path, a stored Zarr array, or a whole memmap."
        )


@dataclass(frozen=True)
class Work:
    """All that is needed to compute and write any block."""

    blocks: Blocks
    writers: Mapping[Key, Any]

    def __call__(self, owned: Owned) -> None:
        self._write(owned, self.blocks.compute(owned, self.blocks.read(owned)))

    def run_here(self, blocks: Sequence[tuple[int, Owned]], on_done: Callable[[int], None]) -> None:
        """One block after another. The next one's slab is read meanwhile."""
        with ThreadPoolExecutor(1, thread_name_prefix="fe_slicing-reader") as reader:
            reads = (reader.submit(self.blocks.read, owned) for _, owned in blocks)
            ahead: Any = next(reads, None)
            for number, owned in blocks:
                data, ahead = ahead.result(), next(reads, None)
                results = self.blocks.compute(owned, data)
                del data
                self._write(owned, results)
                on_done(number)

    def _write(self, owned: Owned, results: dict[Key, np.ndarray]) -> None:
        for key, target in self.blocks.targets.items():
            index, values = target.region(owned), results.pop(key, None)
            shape = tuple(part.stop - part.start for part in index)
            if values is None or values.shape != shape or values.dtype.name not in (target.dtype, "bfloat16"):
                came = "nothing" if values is None else f"{values.shape} and {values.dtype}"
                raise SlicingError(
                    f"The output {key!r} should have shape {shape} and dtype {target.dtype} in this block, going by "
                    f"the first, but has {came}. Return the same channels and dtype for every piece."
                )
            if values.size and key in self.writers:
                self.writers[key].write(index, values.astype(target.dtype, copy=False))
