"""Where the input's axes lie in an array of instance ids, which often has no channels."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fe_slicing.errors import SlicingError


class Layout(NamedTuple):
    """The axes of the merged ids.

    Attributes:
        shape: The shape of the merged ids.
        cut: For each cut axis of the input, the matching axis of the ids.
        batch: The axes of independent samples.
    """

    shape: tuple[int, ...]
    cut: dict[int, int]
    batch: tuple[int, ...]

    def piece_shape(self, lengths: Sequence[int]) -> tuple[int, ...]:
        """The shape of the ids of a piece that has these lengths on the input's axes."""
        own = {at: lengths[axis] for axis, at in self.cut.items()}
        return tuple(own.get(at, length) for at, length in enumerate(self.shape))


def _placings(returned: Sequence[int], lengths: Sequence[int], axes: Sequence[int]) -> Iterator[dict[int, int]]:
    """Each way to assign the `returned` lengths to the input's axes that matches the piece on the cut `axes`."""
    for kept in itertools.combinations(range(len(lengths)), len(returned)):
        own = dict(zip(kept, returned, strict=True))
        if all(own.get(axis, 1) == lengths[axis] for axis in axes):
            yield own


def fits(returned: Sequence[int], lengths: Sequence[int], axes: Sequence[int]) -> bool:
    return any(_placings(returned, lengths, axes))


def layout_of(
    returned: tuple[int, ...],
    lengths: Sequence[int],
    axes: Sequence[int],
    whole: Sequence[int],
    batch_axes: Sequence[int] | None,
) -> Layout:
    """For ids of shape `returned`, from a piece with these `lengths`, of an input that is cut on `axes`."""
    options: dict[tuple[int, int], dict[tuple[int, ...], Layout]] = {}
    for own in _placings(returned, lengths, axes):
        merged = sorted({*own, *axes})
        shape = tuple(whole[axis] if axis in axes else own[axis] for axis in merged)
        doubts = len(merged), sum(own[axis] != lengths[axis] for axis in own)
        cut = {axis: merged.index(axis) for axis in axes}
        options.setdefault(doubts, {})[tuple(cut.values())] = Layout(shape, cut, ())
    if not options or len(best := options[min(options)]) > 1:
        raise SlicingError(
            f"the model returned ids of shape {returned} for a piece of shape {tuple(lengths)}, "
            + ("and there is no telling which axes those are. " if options else "which do not line up with it. ")
            + f"Return an id for each cell, with the piece's lengths on the cut axes {list(axes)}; an axis of channels "
            "may have length 1 or be left out. Give such an axis a window of -1. If the model resizes or crops, give "
            "the slicer scale or valid."
        )
    [layout] = best.values()
    return layout._replace(batch=_batch_axes(layout, batch_axes))


def _batch_axes(layout: Layout, batch_axes: Sequence[int] | None) -> tuple[int, ...]:
    rank = len(layout.shape)
    if batch_axes is None:
        if uncut := [at for at, length in enumerate(layout.shape) if length > 1 and at not in layout.cut.values()]:
            raise SlicingError(
                f"the ids have shape {layout.shape}, and the axes {uncut} are not cut. Pass batch_axes={tuple(uncut)} "
                "if they hold independent samples, or batch_axes=() if an object may reach along them."
            )
        return ()
    if len({at % rank for at in batch_axes if -rank <= at < rank}) != len(batch_axes):
        raise SlicingError(
            f"batch_axes={tuple(batch_axes)} does not fit ids of shape {layout.shape}. Name distinct axes of theirs."
        )
    return tuple(sorted(at % rank for at in batch_axes))
