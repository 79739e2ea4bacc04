"""Applying the masks of a job's slicers to their plans, and refusing a mask whose shape does not fit its input."""

import itertools
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from fe_slicing.backend._places import shape_of
from fe_slicing.backend._registry import is_traced
from fe_slicing.errors import SlicingError, blaming
from fe_slicing.geometry._flips import FlipPlan
from fe_slicing.geometry._masks import counted, kept_by, mask_axes
from fe_slicing.geometry._plan import Plan, Shape, geometry_of, input_shape
from fe_slicing.geometry._reader import Data
from fe_slicing.slicer._keys import KeyedSlicer
from fe_slicing.slicer._matching import MatchedMask

_Pair = tuple[int, int]  # The length of one axis in the mask, and in the input.
_MOST_SAMPLES = 32  # A longer first axis may as well be the planes of a volume.
_FEWEST_PLANES = 4  # Fewer rows than this are too likely to be in proportion by chance.


def kept_pieces(slicers: Sequence[KeyedSlicer], plans: Sequence[Plan], data: Data) -> np.ndarray:
    """For each piece, whether every mask keeps it."""
    kept = np.ones(len(plans[0]), bool)
    for slicer, plan in zip(slicers, plans, strict=True):
        for masked in (level for level in slicer.flattened if level.masks):
            with blaming(masked.name):
                kept &= _kept_by(masked, slicer, plan, data)
        for chain in (level for level in slicer.cutters if any(part.masks for part in level.parts)):
            if not (links := geometry_of(plan).links):
                raise SlicingError(
                    f"{chain.name}: a slicer in it has a mask, which cannot be placed from inside a nesting or a plain "
                    "hook. Put the MaskedSlicer around the outermost slicer."
                )
            kept &= np.concatenate(
                [kept_pieces([own], [its], data) for own, its in zip(chain.links, links, strict=True)]
            )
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
    return kept_by(mask, plan, depths.stop, axes, masked.declared.min_share)


def _depths(masked: KeyedSlicer, whole: KeyedSlicer, plan: Plan) -> range:
    """The levels whose pieces the mask chooses among. They end at the first level that blends its pieces."""
    levels = whole.with_plans(plan)
    own = [depth for depth, (level, _) in enumerate(levels) if any(level is one for one in masked.cutters)]
    if not own:
        raise SlicingError(
            "it is cut through a plain hook, which reads every piece. Override a hook of the slicer inside it instead."
        )
    for depth, (level, its_plan) in enumerate(levels[: own[-1]]):
        if level.declared.blends(its_plan) or level.declared.may_blend(its_plan):
            if depth < own[0] or isinstance(its_plan, FlipPlan):
                raise SlicingError(
                    f"the outer {level.name} would blend the fill of inner pieces into cells that were computed. Swap "
                    "the levels, so that the masked slicer is the outer one."
                )
            return range(own[0], depth + 1)
    return range(own[0], own[-1] + 1)


def refuse_other_shape(mask: Shape, lengths: Shape) -> None:
    """Refuse a mask that looks transposed, cropped or padded. `lengths` are the input's, on the axes that it spans."""
    pairs = _spanning(mask, lengths)
    if (fit := _fit(pairs)) == 0:
        return
    sizes, spanned = zip(*pairs, strict=True)
    if any(_fit(list(zip(order, spanned, strict=True))) < fit for order in itertools.permutations(sizes)):
        raise SlicingError(
            f"the mask has shape {mask}, and spans lengths of {lengths}, which it would fit with its axes in another "
            "order. Transpose it. If it is meant to be stretched unevenly, resize it to the input's proportions first."
        )
    # A volume's planes are often resampled by another factor than its rows and columns are.
    resized = [pair for pair in pairs if pair[0] != pair[1]]
    is_volume = len(pairs) > 2 and any(map(_are_to_scale, itertools.combinations(resized, 2)))
    if not is_volume and any(map(_is_nearly_whole, pairs)):
        raise SlicingError(
            f"the mask has shape {mask}, and spans lengths of {lengths}. It is neither in their proportions nor on "
            "coarser cells, so it looks cropped, padded, or made for another input. Give a mask of the whole input. If "
            "this is one, resize it to the input's proportions first."
        )


def refuse_other_batch(mask: Shape, shape: Shape, axes: Sequence[int], cut: Sequence[int], rows: int) -> None:
    """Refuse a mask that would be stretched over the samples of a batch.

    Args:
        mask: The mask's shape.
        shape: The input's shape.
        axes: The input axis that each axis of the mask spans.
        cut: The input axes that the slicer cuts.
        rows: How long a piece is on axis 0.
    """
    if axes[0] != 0 or len(shape) < 2 or mask[0] in (1, shape[0]):
        return
    first, pairs = (mask[0], shape[0]), _spanning(mask, [shape[at] for at in axes])
    is_thumbnail = len(pairs) > 1 and _are_to_scale(pairs) and all(size != length for size, length in pairs)
    if rows > 1 and len(pairs) == 1 and 0 in cut:  # Chunks of samples, with an entry for every few samples.
        fits = not _is_nearly_whole(first)
    elif rows > 1 and 1 in cut and (0 in cut or len(shape) == 2):  # Windows reach along axis 0, so it lies in space.
        fits = True
    elif shape[0] > _MOST_SAMPLES:
        fits = is_thumbnail or _is_whole_factor(*first)
    else:
        fits = is_thumbnail and mask[0] >= _FEWEST_PLANES and mask[1] > 1
    if not fits:
        raise SlicingError(
            f"axis 0 has length {mask[0]} in the mask and {shape[0]} in the input. If that axis is a batch, samples "
            "would get each other's masks: give one mask for each sample, or one for all. If it lies in space, resize "
            f"the mask to {shape[0]} on that axis."
        )


def _spanning(mask: Shape, lengths: Sequence[int]) -> list[_Pair]:
    """The pairs of lengths to compare. An axis on which the mask has one cell fits any length, and is left out."""
    return [pair for pair in zip(mask, lengths, strict=True) if pair[0] > 1]


def _fit(pairs: Sequence[_Pair]) -> int:
    """0 if all axes have one scale, 1 if several do and the others are at full length, and otherwise 2."""
    resized = [pair for pair in pairs if pair[0] != pair[1]]
    return 0 if _are_to_scale(pairs) else 1 if len(resized) > 1 and _are_to_scale(resized) else 2


def _are_to_scale(pairs: Sequence[_Pair]) -> bool:
    """Whether one factor gives all the mask's lengths, each rounded up or down."""
    lows, highs = ([Fraction(size + slack, length) for size, length in pairs] for slack in (-1, 1))
    return not pairs or max(lows) < min(highs)


def _is_nearly_whole(pair: _Pair) -> bool:
    """Whether the mask's length is not the input's, yet more than half of it."""
    size, length = pair
    return size != length and 2 * size > length + 1


def _is_whole_factor(size: int, length: int) -> bool:
    factors = {max(1, length // size), -(-length // size)}
    return any(size in (length // factor, -(-length // factor)) for factor in factors)
