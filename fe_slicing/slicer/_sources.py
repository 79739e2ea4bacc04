"""SourceUnslicer."""

from fe_slicing.config._arguments import integer
from fe_slicing.config._filters import Filter
from fe_slicing.merge._base import MergeContext, Merger
from fe_slicing.merge._sources import SourceMerger
from fe_slicing.slicer._base import Keys, Slicer
from fe_slicing.slicer._declaration import Declaration


class SourceUnslicer(Slicer):
    """Keeps separated sources, such as voices, in one order, though the model may swap them in each window.

    It puts each window's sources in the order that agrees best with the window before, where the two overlap. The
    slicer beside it then merges them as it would any output, with its own `unslice_mode`, `scale` and `finish`.

    Args:
        unslice: The keys to merge. By default, every output that the slicer beside it would merge.
        mode: The modes in which it is on.
        ds_id: The datasets for which it is on.
        axis: The axis of the sources in a piece's result. Earlier axes hold samples, each with its own order.

    Example:
        >>> def separate(x): return np.stack([x, -x] if x[0] % 4 == 1 else [-x, x])
        >>> fs.sliced(separate, [fs.SlidingSlicer((..., 4), strides=2), fs.SourceUnslicer()])(np.arange(1.0, 9))[0]
        array([1., 2., 3., 4., 5., 6., 7., 8.])
    """

    def __init__(self, unslice: Keys = None, mode: Filter = None, ds_id: Filter = None, *, axis: int = 0) -> None:
        super().__init__(None, unslice, mode, ds_id)
        self._fe_declared = Declaration(reorders=True, axis=integer(axis, "axis"))

    def _merger(self, context: MergeContext) -> Merger:
        return SourceMerger(context, self._fe_declared.axis)
