"""Having a batch's lazy arrays read in slabs, in the order in which its pieces will need them."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from fe_slicing import nest
from fe_slicing.backend._places import is_lazy, shape_of
from fe_slicing.config._arguments import Key
from fe_slicing.errors import SlicingError
from fe_slicing.geometry._footprints import footprints
from fe_slicing.geometry._plan import has_foreign_cut, plans_by_level
from fe_slicing.geometry._reader import Data, Reader, ReadOptions
from fe_slicing.slicer._keys import KeyedSlicer
from fe_slicing.sources._chunks import chunk_edges, slices_lazily
from fe_slicing.sources._slabs import Slabs

_PAGE = 4096


def reads_of(
    slicer: KeyedSlicer, reader: Reader, wanted: np.ndarray | None, key: Key, array: Any
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Page by page, the turns of the pieces that are `wanted`, and the box that each reads of one array."""
    cuts = [key in level.cuts for level, _ in slicer.with_plans(reader.plan)]
    every, turn = reader.indices(range(reader.count)), 0
    for start in range(0, len(every), _PAGE):
        indices = np.array(every[start : start + _PAGE])
        if len(indices := indices if wanted is None else indices[wanted[indices]]):
            try:
                boxes = footprints(reader.plan, indices, shape_of(array), cuts)
            except SlicingError:  # A plugin's windows need not be boxes. They are then read one by one.
                return
            is_real = (boxes[..., 1] > boxes[..., 0]).all(1)
            yield turn + np.flatnonzero(is_real), boxes[is_real]
            turn += len(indices)


def followed(
    slicers: Sequence[KeyedSlicer], readers: Sequence[Reader], wanted: np.ndarray | None, options: ReadOptions
) -> tuple[Data, list[Slabs]]:
    """The keys that have chunked arrays, with Slabs in their place; and those Slabs."""
    data, jobs = {}, []
    for slicer, reader in zip(slicers, readers, strict=True):
        for key, value in reader.data.items():
            if any(map(is_lazy, leaves := nest.leaves(value))) and slicer.cuts_by_plan:
                is_foreign = any(has_foreign_cut(plan) for level in plans_by_level(reader.plan) for plan in level)
                leaves = [_stand_in(leaf, is_foreign, options) for leaf in leaves]
                for slabs in (leaf for leaf in leaves if isinstance(leaf, Slabs)):
                    slabs.copies = is_foreign or any(
                        level.skips or level.masks for own in slicers for level in own.flattened()
                    )
                    jobs.append((slabs, partial(reads_of, slicer, reader, wanted, key, slabs), slicer.slicer))
                    data[key] = nest.Structure(value).build(leaves)
    for slabs, pages, owner in jobs:
        slabs.follow(pages, options.slab_bytes // len(jobs), owner)
    return data, [slabs for slabs, _, _ in jobs]


def _stand_in(leaf: Any, is_foreign: bool, options: ReadOptions) -> Any:
    """A plugin's own `cut` may count on getting a Dask array or a DataArray when it indexes one."""
    if not is_lazy(leaf) or isinstance(leaf, Slabs) or chunk_edges(leaf) is None:
        return leaf
    return leaf if is_foreign and slices_lazily(leaf) else Slabs(leaf, options.directory)
