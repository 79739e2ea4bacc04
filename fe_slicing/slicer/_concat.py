"""ConcatSlicer."""

import copy
from collections.abc import Sequence

from fe_slicing.config._arguments import integer
from fe_slicing.config._filters import Filter
from fe_slicing.slicer._base import Keys
from fe_slicing.slicer._chunking import ChunkingSlicer


class ConcatSlicer(ChunkingSlicer):
    """Cuts an axis into chunks, of which the last may be short, and joins the results along it again.

    Each result must be as long as its chunk. ConcatUnslicer joins results of any length.

    Args:
        size: The length of a chunk.
        axis: The axis to cut. If negative, it counts from the end of each input and each output.
        slice: The keys to cut.
        unslice: The keys to merge.
        mode: The modes in which it is on.
        ds_id: The datasets for which it is on.

    Example:
        >>> fs.sliced(np.cumsum, fs.ConcatSlicer(2))(np.ones(5, int))
        array([1, 2, 1, 2, 1])
    """

    def __init__(
        self,
        size: int,
        axis: int = 0,
        slice: Keys = None,
        unslice: Keys = (),
        mode: Filter = None,
        ds_id: Filter = None,
    ) -> None:
        super().__init__(slice, unslice, mode, ds_id)
        self._fe_axis, self._fe_size, self._fe_drops_axis = integer(axis, "axis"), integer(size, "size", 1), False


def longest_chunk(slicer: ConcatSlicer, shape: Sequence[int]) -> int:
    return min(slicer._fe_size, shape[slicer._fe_axis])


def with_size(slicer: ConcatSlicer, size: int) -> ConcatSlicer:
    own = copy.copy(slicer)
    own._fe_size = size
    return own
