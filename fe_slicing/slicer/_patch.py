"""PatchSlicer."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fe_slicing.backend._random import process_rank
from fe_slicing.config._arguments import Key, integer, key
from fe_slicing.config._filters import Filter
from fe_slicing.config._traceable import with_state
from fe_slicing.errors import SlicingError
from fe_slicing.geometry._patches import PatchPlan, random_starts
from fe_slicing.geometry._plan import Plan, PlanContext, check_padding, note_own_draws
from fe_slicing.slicer._base import Keys
from fe_slicing.slicer._options import fraction, numbered, sizes
from fe_slicing.slicer._sized import SizedSlicer

_MOST_PATCHES = 1_000_000


@with_state("minibatch_size", "_plans_drawn")
class PatchSlicer(SizedSlicer):
    """Cuts windows at random places, new ones for each batch. It merges nothing, so give a loss a MeanUnslicer.

    Args:
        size: Like a SlidingSlicer's window. So `(-1, -1, 64, 64)` takes each patch from all samples, and
            `(1, -1, 64, 64)` draws the sample too. An axis that is shorter is padded with zeros at its end.
        count: How many windows to cut from each batch.
        slice: The keys to cut. They all get the same windows.
        mode: The modes in which it is on.
        ds_id: The datasets for which it is on.
        foreground: A key with the input's lengths on the cut axes, such as that of the class numbers.
        share: How many of the windows are sure to hold a cell of `foreground` that is not 0, if it has one. The others
            lie anywhere.
        seed: Makes the draws its own. By default they follow `np.random.seed`.

    Example:
        >>> patches = fs.PatchSlicer((2,), 3, slice="x", foreground="x", share=1)
        >>> [int(piece["x"].sum()) for piece in fs.forward_slicers([patches], {"x": np.eye(100, dtype=int)[40]})]
        [1, 1, 1]
    """

    _fe_size_name = "size"

    def __init__(
        self,
        size: Sequence[Any] | Mapping[str, int],
        count: int,
        slice: Keys = None,
        mode: Filter = None,
        ds_id: Filter = None,
        *,
        foreground: Key | None = None,
        share: float = 0.5,
        seed: int | None = None,
    ) -> None:
        super().__init__(slice, None, mode, ds_id)
        self._fe_count, self._fe_share = integer(count, "count", 1), float(fraction(share, "share"))
        self._fe_foreground = None if foreground is None else key(foreground, "foreground")
        self._fe_seed = None if seed is None else integer(seed, "seed", 0)
        self._plans_drawn = [0]  # A checkpoint keeps it, and a copy that goes by position shares it.
        if self._fe_count > _MOST_PATCHES:
            raise SlicingError(f"count={count:,} is above the limit of {_MOST_PATCHES:,} patches from each batch.")
        if not 0 <= share <= 1:
            raise SlicingError(f"share must be from 0 to 1, but got {share!r}. For a third, give 1 / 3.")
        if foreground is None and share not in (0, 0.5):
            raise SlicingError("share has no effect without foreground. Name the key that marks it.")
        self._fe_take(size)
        if self._fe_names and foreground is not None and foreground not in self.slice_inputs:
            raise SlicingError(
                f"with a size by name, foreground={foreground!r} must be matched too. Add it to `slice`."
            )

    def _fe_parse(self, size: Sequence[Any], **arguments: Any) -> None:
        self._fe_size = sizes(size, "size")
        self._fe_patch = {axis: length for axis, length in numbered(self._fe_size).items() if length != -1}
        self._fe_cut = tuple(self._fe_patch)
        if not self._fe_cut:
            raise SlicingError("size cuts no axis. Give a size for at least one.")

    def _plan(self, context: PlanContext) -> Plan:
        lengths = tuple(self._fe_lengths(context).values())
        foreground = None if self._fe_foreground is None else self._fe_marked(context, self._fe_foreground)
        if self._fe_seed is None:
            rng = context.rng.spawn(rank)[-1] if (rank := process_rank()) else context.rng
        else:
            note_own_draws(context)
            rng = np.random.default_rng([self._fe_seed, process_rank() or 0, self._plans_drawn[0]])
            self._plans_drawn[0] += 1
        patch = tuple(self._fe_patch.values())
        check_padding(patch, lengths)
        starts = random_starts(rng, lengths, patch, self._fe_count, foreground, self._fe_share)
        return PatchPlan(context.shape, self._fe_patch, starts)

    def _fe_marked(self, context: PlanContext, name: Key) -> np.ndarray:
        """Over the cut axes, where any cell of that key is not 0."""
        cells = context.read(name)
        if not isinstance(cells, np.ndarray) or cells.dtype.kind not in "biuf":
            raise TypeError(f"foreground={name!r} must hold an array of numbers, but holds a {type(cells).__name__}.")
        self._fe_lengths(PlanContext({**context.shapes, repr(name): cells.shape}))
        uncut = tuple(at for at in range(cells.ndim) if not {at, at - cells.ndim} & {*self._fe_cut})
        return np.asarray(((cells > 0) | (cells < 0)).any(uncut))  # NaN is neither.
