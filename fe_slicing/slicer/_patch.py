"""PatchSlicer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fe_slicing.backend._random import process_rank
from fe_slicing.config._arguments import Key, integer, key, listed
from fe_slicing.config._filters import Filter
from fe_slicing.config._traceable import with_state
from fe_slicing.errors import SlicingError
from fe_slicing.geometry._patches import PatchPlan, random_starts
from fe_slicing.geometry._plan import Plan, PlanContext, check_padding, note_own_draws
from fe_slicing.slicer._base import Keys, Slicer
from fe_slicing.slicer._options import fraction
from fe_slicing.slicer._sized import Sized

_MOST_PATCHES = 1_000_000


@dataclass(frozen=True, kw_only=True)
class _Patches(Sized):
    size_name = "size"
    count: int
    foreground: Key | None
    share: float
    seed: int | None
    ignore_index: int | None
    classes: tuple[int, ...] | None

    def marked(self, context: PlanContext, name: Key) -> list[np.ndarray]:
        """For each class, or else for all the foreground: its places in the key `name`, flat over the cut axes."""
        cells = context.read(name)
        if not isinstance(cells, np.ndarray) or cells.dtype.kind not in "biuf":
            raise TypeError(f"foreground={name!r} must hold an array of numbers, but holds a {type(cells).__name__}.")
        self.lengths(PlanContext({**context.shapes, repr(name): cells.shape}))
        uncut = tuple(at for at in range(cells.ndim) if not {at, at - cells.ndim} & {*self.cut})
        if self.classes is not None:
            return [np.flatnonzero((cells == label).any(uncut)) for label in self.classes]
        is_inside = (cells > 0) | (cells < 0)  # NaN is neither.
        if self.ignore_index is not None:
            is_inside &= cells != self.ignore_index
        return [np.flatnonzero(is_inside.any(uncut))]


@with_state("minibatch_size", "_plans_drawn")
class PatchSlicer(Slicer):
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
        seed: Gives the slicer its own random stream. By default they follow `np.random.seed`.
        ignore_index: A label that is never foreground. It also pads the `foreground` key, so give the loss the same.
        classes: The labels to draw those windows for. Each that the batch has gets an equal share, however few its
            cells are.

    Example:
        >>> patches = fs.PatchSlicer((2,), 3, slice="x", foreground="x", share=1)
        >>> [int(piece["x"].sum()) for piece in fs.forward_slicers([patches], {"x": np.eye(100, dtype=int)[40]})]
        [1, 1, 1]
    """

    _fe_declared: _Patches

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
        ignore_index: int | None = None,
        classes: Sequence[int] | None = None,
    ) -> None:
        super().__init__(slice, None, mode, ds_id)
        self._fe_declared = _Patches.of(
            size,
            count=integer(count, "count", 1),
            share=float(fraction(share, "share")),
            foreground=None if foreground is None else key(foreground, "foreground"),
            seed=None if seed is None else integer(seed, "seed", 0),
            ignore_index=None if ignore_index is None else integer(ignore_index, "ignore_index"),
            classes=None if classes is None else tuple(integer(own, "Each of classes") for own in listed(classes)),
        )
        if foreground is None and (ignore_index is not None or classes is not None):
            raise SlicingError("ignore_index and classes are labels of `foreground`. Name the key that holds them.")
        if (labels := self._fe_declared.classes) is not None and len({*labels} - {ignore_index}) < max(1, len(labels)):
            raise SlicingError(f"classes={classes!r} must list at least one label, none twice, and not ignore_index.")
        self._plans_drawn = [0]  # A checkpoint keeps it, and the copy that `on_axes` makes shares it.
        if count > _MOST_PATCHES:
            raise SlicingError(f"count={count:,} is above the limit of {_MOST_PATCHES:,} patches from each batch.")
        if not 0 <= share <= 1:
            raise SlicingError(f"share must be from 0 to 1, but got {share!r}. For a third, give 1 / 3.")
        if foreground is None and share not in (0, 0.5):
            raise SlicingError("share has no effect without foreground. Name the key that marks it.")
        if self._fe_declared.names and foreground is not None and foreground not in self.slice_inputs:
            raise SlicingError(
                f"with a size by name, foreground={foreground!r} must be matched too. Add it to `slice`."
            )

    def _plan(self, context: PlanContext) -> Plan:
        own = self._fe_declared
        lengths, patch = tuple(own.lengths(context).values()), tuple(own.cut_sizes().values())
        classes = [] if own.foreground is None else own.marked(context, own.foreground)
        if own.seed is None:
            rng = context.rng.spawn(rank)[-1] if (rank := process_rank()) else context.rng
        else:
            note_own_draws(context)
            rng = np.random.default_rng([own.seed, process_rank() or 0, self._plans_drawn[0]])
            self._plans_drawn[0] += 1
        check_padding(patch, lengths)
        starts = random_starts(rng, lengths, patch, own.count, classes, own.share)
        return PatchPlan(context.shape, own.cut_sizes(), starts, {own.foreground: own.ignore_index or 0})
