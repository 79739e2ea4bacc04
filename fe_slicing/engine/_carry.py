"""`carry`: handing a model's state from each piece to the next, and refusing what would break that order."""

import contextlib
import copy
import itertools
from collections.abc import Callable
from typing import Any

from fe_slicing import nest
from fe_slicing.backend._places import Place, is_tensor_like
from fe_slicing.config._arguments import Key
from fe_slicing.engine._job import Job
from fe_slicing.errors import SlicingError
from fe_slicing.geometry._boxes import is_known_to_overlap
from fe_slicing.geometry._grid import grid_of
from fe_slicing.geometry._piece import flipped_axes
from fe_slicing.geometry._plan import Plan, plans_by_level
from fe_slicing.sources._locations import is_from

_IN_ORDER = "Use ConcatSlicer or AxisSlicer, or a SlidingSlicer with no overlap and pad_mode='partial'."


class Carried:
    """The state of one call. It starts as a copy of `first` in the model's place, since a model may change it."""

    def __init__(self, first: Any, place: Place) -> None:
        def copied(leaf: Any) -> Any:
            return place.put(leaf, private=True) if is_tensor_like(leaf) else copy.deepcopy(leaf)

        self._state = nest.map_leaves(copied, first)

    def run(self, call: Callable[[dict[Key, Any]], Any], arguments: dict[Key, Any]) -> Any:
        """Make a call with the state as the last positional argument. Keep the new state, and return the output."""
        position = 1 + max((key for key in arguments if isinstance(key, int)), default=-1)
        result = call({**arguments, position: self._state})
        if not isinstance(result, tuple | list) or len(result) != 2:
            came = f"{len(result)} values" if isinstance(result, tuple | list) else f"a {type(result).__name__}"
            raise SlicingError(
                f"With carry, the model must return a pair (output, state), but it returned {came}. For several "
                "outputs or states, return ((a, b), (h, c))."
            )
        output, self._state = result
        return output


def check_options(fn: Any, slices_per_call: int | str, thread_count: int) -> None:
    if is_from(fn, "torch.nn", "RNNBase") and fn.bidirectional:
        raise SlicingError(
            f"With carry, the state goes forward only, but this {type(fn).__name__} is bidirectional. Leave carry out, "
            "and blend overlapping windows with a SlidingSlicer."
        )
    start = "With carry, each piece needs the state that the piece before it gave, so pieces cannot run"
    if slices_per_call != 1:
        raise SlicingError(f"{start} in one call. Use slices_per_call=1.")
    if thread_count != 1:
        raise SlicingError(f"{start} at the same time. Use workers=1 and one device.")


def check_order(job: Job) -> None:
    """Refuse pieces that do not follow one another along one axis."""
    for cutter, plan in zip(job.cutters, job.plans, strict=True):
        start = f"With carry, the model must see each cell once and in order, but {cutter.name}"
        levels = [own for level in plans_by_level(plan) for own in level]
        if any(map(_repeats_cells, levels)):
            raise SlicingError(f"{start} cuts pieces that overlap. {_IN_ORDER}")
        axes, goes_back = _steps_of(plan)
        if len(axes) > 1:
            raise SlicingError(
                f"{start} cuts the axes {sorted(axes)}, so the state would pass from the end of one row to the start "
                "of the next. Cut one axis here. To cut another, make this function the model of an outer sliced(...)."
            )
        if goes_back:
            raise SlicingError(f"{start} goes back over its input. {_IN_ORDER}")


def _repeats_cells(plan: Plan) -> bool:
    grid = grid_of(plan)
    if grid is None or not grid.has_halos:
        return is_known_to_overlap(plan)
    return any(axis.start(axis.count - 1) < axis.start(0) + (axis.count - 1) * axis.window for axis in grid.whole_axes)


def _steps_of(plan: Plan) -> tuple[set[int], bool]:
    """The axes along which the pieces move, and whether any piece fails to go forward."""
    if (grid := grid_of(plan)) is not None:
        return {at for at, axis in grid.axes.items() if axis.count > 1}, False
    axes, goes_back = set[int](), False
    with contextlib.suppress(SlicingError):  # Not every plan says where its pieces lie.
        for one, other in itertools.pairwise(map(plan.piece, range(len(plan)))):
            moved = [at for at, part in enumerate(one.window) if part != other.window[at]]
            axes.update(moved)
            goes_back |= not any(other.window[at].start >= one.window[at].stop for at in moved)
            goes_back |= not {*flipped_axes(one), *flipped_axes(other)}.isdisjoint(moved)
    return axes, goes_back
