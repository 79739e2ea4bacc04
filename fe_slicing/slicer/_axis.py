"""AxisSlicer."""

from fe_slicing.config._arguments import integer
from fe_slicing.config._filters import Filter
from fe_slicing.slicer._base import Keys
from fe_slicing.slicer._chunking import ChunkingSlicer


class AxisSlicer(ChunkingSlicer):
    """Takes one index of an axis at a time, dropping that axis, and stacks the results on it again.

    Args:
        axis: The axis to take apart. If negative, it counts from the end of each input and each output.
        slice: The keys to cut.
        unslice: The keys to merge.
        mode: The modes in which it is on.
        ds_id: The datasets for which it is on.

    Example:
        >>> volume = np.zeros((1, 3, 40, 64, 64))
        >>> fs.sliced(lambda image: image[:, :1], fs.AxisSlicer(axis=2))(volume).shape
        (1, 1, 40, 64, 64)
    """

    def __init__(
        self, axis: int, slice: Keys = None, unslice: Keys = (), mode: Filter = None, ds_id: Filter = None
    ) -> None:
        super().__init__(slice, unslice, mode, ds_id)
        self._fe_axis, self._fe_size, self._fe_drops_axis = integer(axis, "axis"), 1, True
