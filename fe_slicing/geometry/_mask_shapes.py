"""Whether a mask's shape can be that of its input on other cells, where no labels say so."""

import itertools
from collections.abc import Sequence
from fractions import Fraction

from fe_slicing.errors import SlicingError
from fe_slicing.geometry._plan import Shape

_Pair = tuple[int, int]  # The length of one axis in the mask, and in the input.
_MOST_SAMPLES = 32  # A longer first axis may as well be the planes of a volume.
_FEWEST_PLANES = 4  # Fewer rows than this are too likely to be in proportion by chance.


def refuse_other_shape(mask: Shape, lengths: Shape) -> None:
    """Refuse a mask that looks transposed, cropped or padded. `lengths` are those of the input axes that it spans."""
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
    """An axis on which the mask has one cell fits any length."""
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
