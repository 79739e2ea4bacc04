"""The cells that a slicer's pieces repeat or add at the input's ends, where the caller has not asked for that."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

_PARTIAL = "Pass pad_mode='partial', which shortens the last window and is exact; or 'cover', if this is meant."


class Surplus(NamedTuple):
    """Cells that are repeated or made up. A merged map drops them, but a reduction over whole pieces counts them.

    Attributes:
        is_padding: Whether the cells are made up. If not, they are real cells that lie in two pieces.
        axes: The axes on which that happens.
        cause: What the slicer does, as a phrase that follows its name.
        remedy: The arguments that settle it.
    """

    is_padding: bool
    axes: list[int]
    cause: str
    remedy: str


def window_surpluses(axes: Mapping[int, Any], is_padding_named: bool) -> Iterator[Surplus]:
    """For SlidingSlicer's default pad_mode. An axis whose stride is shorter than its window overlaps by request."""
    padded = [at for at, axis in axes.items() if axis.window > axis.length]
    if padded and not is_padding_named:
        axis = axes[padded[0]]
        cause = f"pads axis {padded[0]} from {axis.length} cells to its window of {axis.window} with made-up cells"
        yield Surplus(True, padded, cause, _PARTIAL)
    moved = [
        at
        for at, axis in axes.items()
        if axis.count > 1 and axis.step >= axis.window and axis.last_start < axis.start(axis.count - 2) + axis.window
    ]
    if moved:
        cause = f"moves its last window back to end at the edge of axis {moved[0]}, so some cells lie in two windows"
        yield Surplus(False, moved, cause, _PARTIAL)


def tile_surpluses(axes: Mapping[int, Any], padded_axes: Collection[int]) -> Iterator[Surplus]:
    """For HaloSlicer. A model can crop a halo that is equal on every tile, but a tile moved inward has more."""
    extended = [at for at, axis in axes.items() if axis.extra and at not in padded_axes]
    if extended:
        cause = f"pads axis {extended[0]} to a multiple with {axes[extended[0]].extra} made-up cells"
        remedy = "Reduce the merged result instead. If the padding is meant, pass pad_mode='constant'."
        yield Surplus(True, extended, cause, remedy)
    moved = [at for at, axis in axes.items() if axis.count > 1 and not _has_even_halos(axis)]
    if moved:
        cause = f"moves tiles inward at the ends of axis {moved[0]}, so some cells lie in two pieces"
        remedy = (
            "Reduce the merged result instead, or use SlidingSlicer with pad_mode='partial', which is exact. If the "
            "overlap is meant, give SlidingSlicer that as `overlap` or `strides`."
        )
        yield Surplus(False, moved, cause, remedy)


def _has_even_halos(axis: Any) -> bool:
    ends = (0, axis.count - 1)
    return all(axis.start(n) == axis.ideal_start(n) for n in ends) and axis.window == axis.step + sum(axis.halo)
