"""Applying the masks of a batch's slicers to their plans."""

from collections.abc import Sequence

import numpy as np

from fe_slicing._files import back_in
from fe_slicing.backend._places import shape_of
from fe_slicing.backend._registry import is_traced
from fe_slicing.errors import SlicingError, blame
from fe_slicing.geometry._flips import FlipPlan
from fe_slicing.geometry._mask_shapes import refuse_other_batch, refuse_other_shape
from fe_slicing.geometry._masks import counted, kept_by, mask_axes
from fe_slicing.geometry._plan import Plan, input_shape
from fe_slicing.geometry._reader import Data
from fe_slicing.slicer._keys import KeyedSlicer
from fe_slicing.slicer._matching import MatchedMask


def kept_pieces(
    slicers: Sequence[KeyedSlicer], plans: Sequence[Plan], data: Data, directory: str | None
) -> np.ndarray | None:
    """For each piece, whether every mask keeps it; or None if there is no mask."""
    kept = None
    for slicer, plan in zip(slicers, plans, strict=True):
        for masked in (level for level in slicer.flattened() if level.masks):
            try:
                with back_in(directory):
                    own = _kept_by(masked, slicer, plan, data)
            except (SlicingError, TypeError) as error:
                blame(error, masked.name)
                raise
            kept = own if kept is None else kept & own
    return kept


def _kept_by(masked: KeyedSlicer, whole: KeyedSlicer, plan: Plan, data: Data) -> np.ndarray:
    mask, shape, depths = masked.mask_in(data), input_shape(plan), _depths(masked, whole, plan)
    mask, is_labelled = mask if isinstance(mask, MatchedMask) else (mask, False)
    if is_traced(mask):
        raise SlicingError("a traced mask has no values to choose pieces by. Give a NumPy array, or call it eagerly.")
    if None in shape:
        raise SlicingError(f"the input has shape {shape}. Under tracing, give every length in the input signature.")
    found = counted(plan, depths.stop)
    choices = [sorted({at for level in levels for at in level}) for levels in (found.cut[depths.start :], found.cut)]
    axes = mask_axes(shape_of(mask), shape, [*choices, found.cut[-1]])
    if not is_labelled:
        rows = int(found.boxes[0, 0, 1] - found.boxes[0, 0, 0])
        refuse_other_shape(shape_of(mask), tuple(shape[at] for at in axes))
        refuse_other_batch(shape_of(mask), shape, axes, choices[1], rows)
    return kept_by(mask, plan, depths.stop, axes, masked.min_share)


def _depths(masked: KeyedSlicer, whole: KeyedSlicer, plan: Plan) -> range:
    """The levels whose pieces the mask chooses among. Inside one that blends, a piece must be run entire."""
    levels = whole.with_plans(plan)
    own = [depth for depth, (level, _) in enumerate(levels) if any(level is one for one in masked.cutters())]
    if not own:
        raise SlicingError(
            "it is cut through a plain hook, which reads every piece. Override a hook of the slicer inside it instead."
        )
    for depth, (level, its_plan) in enumerate(levels[: own[-1]]):
        if level.blends(its_plan) or level.may_blend(its_plan):
            if depth < own[0] or isinstance(its_plan, FlipPlan):
                raise SlicingError(
                    f"the outer {level.name} would blend the fill of inner pieces into cells that were computed. Swap "
                    "the levels, so that the masked slicer is the outer one."
                )
            return range(own[0], depth + 1)
    return range(own[0], own[-1] + 1)
