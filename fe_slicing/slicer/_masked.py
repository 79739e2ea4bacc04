"""MaskedSlicer."""

from collections.abc import Iterator
from typing import Any

from fe_slicing.config._arguments import Key, key
from fe_slicing.errors import SlicingError
from fe_slicing.slicer._base import Slicer
from fe_slicing.slicer._keys import checked_mask
from fe_slicing.slicer._nesting import NestingSlicer
from fe_slicing.slicer._options import fraction


class MaskedSlicer(NestingSlicer):
    """Runs only those pieces of a slicer that a mask touches. The rest are never read, and their cells get `fill`.

    It has the keys, modes and datasets of its slicer.

    Args:
        slicer: Any slicer with a plan, a NestedSlicer too.
        mask: An array that is not 0 where there is work to do; or the key of one, which then does not reach the
            model. It spans the whole input at any resolution, and has the input's rank or one axis for each cut axis.
        min_share: How much of a window, or of a halo tile's core, must be inside the mask. With 0, any touch will do,
            and cells inside the mask get what they would without it.

    Example:
        >>> windows = fs.MaskedSlicer(fs.SlidingSlicer((2,), fill=-1), np.array([1, 0, 0, 1]))
        >>> fs.sliced(np.square, windows)(np.arange(8.0))
        array([ 0.,  1., -1., -1., -1., -1., 36., 49.])
    """

    def __init__(self, slicer: Slicer, mask: Any, *, min_share: float = 0.0) -> None:
        if not isinstance(slicer, Slicer):
            raise TypeError(f"slicer must be a Slicer, but got {slicer!r}.")
        for level in _within(slicer):
            if not level._fe_cuts_by_plan():
                remedy = "Give it a _plan." if level._fe_can_cut() else "List it beside the MaskedSlicer."
                raise SlicingError(f"{type(level).__name__} has no plan that says where pieces lie. {remedy}")
        super().__init__(slicer.slice_inputs or None, () if slicer._fe_takes_the_rest else list(slicer.unslice_inputs))
        self._fe_levels, self.mode, self.ds_id = (slicer,), slicer.mode, slicer.ds_id
        self._fe_mask = key(mask, "mask") if isinstance(mask, str | int) else checked_mask(mask)
        self._fe_min_share = float(fraction(min_share, "min_share"))
        if not 0 <= min_share <= 1:
            raise SlicingError(f"min_share must be from 0 to 1, but got {min_share!r}. For a tenth, give 0.1.")

    def _fe_fill_for(self, key: Key) -> Any:
        fills = (level._fe_fill_for(key) for level in _within(self._fe_levels[0]))
        return next((fill for fill in fills if fill != 0), 0)


def _within(slicer: Slicer) -> Iterator[Slicer]:
    """Its levels, innermost first, and then itself."""
    for level in reversed(slicer._fe_levels):
        yield from _within(level)
    yield slicer
