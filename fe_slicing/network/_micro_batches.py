"""Redoing a training batch in smaller pieces, or smaller calls, when memory runs out."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from fe_slicing import nest
from fe_slicing.backend._places import shape_of
from fe_slicing.backend._registry import is_out_of_memory
from fe_slicing.engine._auto import Halving, logger
from fe_slicing.network._update_op import BATCH, Periods
from fe_slicing.slicer._concat import ConcatSlicer, with_size
from fe_slicing.slicer._keys import KeyedSlicer


def shrinking(
    attempt: Callable[[Sequence[KeyedSlicer]], Any],
    slicers: Sequence[KeyedSlicer],
    periods: Periods,
    batch: Mapping[str, Any],
    sizes: dict[int, int],
) -> Any:
    """Run `attempt`, halving the ConcatSlicers' pieces until they fit in memory. The gradient is the same at any size.

    `sizes` remembers the reduced size of each slicer, by its id, for later batches.
    """
    cutters = [keyed for keyed in slicers if keyed.cuts_any(batch)]
    are_chunks = all(isinstance(keyed.slicer, ConcatSlicer) for keyed in cutters)
    if not are_chunks or set(periods.values()) != {BATCH}:
        return attempt(slicers)
    while True:
        try:
            return attempt([_resized(keyed, sizes) for keyed in slicers])
        except Exception as error:
            tried = {_piece_size(keyed, batch, sizes) for keyed in cutters} if is_out_of_memory(error) else set()
            # Halving slicers of different sizes could leave them with different numbers of pieces.
            if len(tried) != 1 or (size := tried.pop()) == 1:
                raise
        logger.warning("Out of memory with pieces of %d. Redoing the batch with pieces of %d.", size, size // 2)
        sizes.update({id(keyed.slicer): size // 2 for keyed in cutters})
        for op in periods:
            op._discard()


def redoing(attempt: Callable[[Halving], Any], periods: Periods, fitted: dict[int, int]) -> Any:
    """Run `attempt` again if slices_per_call="auto" ran out of memory in a call that had already added gradients.

    The batch's gradients are dropped first. That is possible only if every optimizer steps once a batch.
    """
    while True:
        halving = Halving(fitted, lambda: [op._changes() for op in periods])
        try:
            return attempt(halving)
        except Exception:
            if not halving.has_trained_partly or any(period != BATCH for period in periods.values()):
                raise
        for op in periods:
            op._discard()


def _piece_size(keyed: KeyedSlicer, batch: Mapping[Any, Any], sizes: Mapping[int, int]) -> int:
    leaf = next(leaf for key in keyed.cuts if key in batch for leaf in nest.leaves(batch[key]) if leaf is not None)
    chunks: Any = _resized(keyed, sizes).declared
    return min(chunks.size, (shape_of(leaf) or (1,))[chunks.axis])


def _resized(keyed: KeyedSlicer, sizes: Mapping[int, int]) -> KeyedSlicer:
    size = sizes.get(id(keyed.slicer))
    return keyed if size is None else replace(keyed, slicer=with_size(keyed.slicer, size))
