"""What the slicers share whose pieces have a size on each cut axis, given by position or by name."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

from fe_slicing.errors import SlicingError, settled
from fe_slicing.geometry._plan import PlanContext, cut_lengths
from fe_slicing.slicer._base import Slicer
from fe_slicing.slicer._names import Layout, by_position
from fe_slicing.slicer._options import numbered
from fe_slicing.slicer._plain import memory_of


class SizedSlicer(Slicer):
    """A subclass's constructor calls `_fe_take`, and its `_fe_parse` sets the size and the cut axes."""

    _fe_size_name: str
    _fe_size: Sequence[Any]
    _fe_cut: tuple[int, ...]
    _fe_rank: int | None = None  # That of the arrays for which its names were placed.

    def _fe_take(self, size: Any, **arguments: Any) -> None:
        """Arguments by name are checked as if those were the last axes."""
        if isinstance(size, Mapping):
            self._fe_names, self._fe_layout, self._fe_named = list(size), (..., *size), (dict(size), arguments)
            size, arguments = by_position(size, arguments, self._fe_layout)
        self._fe_parse(size, **arguments)

    def _fe_parse(self, size: Sequence[Any], **arguments: Any) -> None:
        raise NotImplementedError

    def _fe_by_position(self, layout: Layout, rank: int) -> Self:
        """A copy for inputs whose names lie so. It shares what this one remembers."""
        own = object.__new__(type(self))
        remembered = {"_fe_settled": settled(self), "_fe_memory": memory_of(self)}
        vars(own).update(vars(self), **remembered, _fe_names=(), _fe_layout=layout, _fe_rank=rank)
        size, arguments = by_position(*self._fe_named, layout)
        own._fe_parse(size, **arguments)
        return own

    def _fe_fits(self, rank: int) -> bool:
        return rank >= len(self._fe_size) - 1 if ... in self._fe_size else rank == len(self._fe_size)

    def _fe_lengths(self, context: PlanContext) -> dict[int, int]:
        if self._fe_names:
            raise SlicingError(
                f"its windows go by the names {list(self._fe_names)}, which only a DataArray in `sliced`, a Network or "
                "forward_slicers has. Use one of those, or give the windows by position."
            )
        if self._fe_rank not in (None, len(context.shape)):
            raise SlicingError(
                f"its windows go by name, but the level around it has changed the rank from {self._fe_rank} to "
                f"{len(context.shape)}, so the names are lost. Give the windows by position."
            )
        for label, shape in context.shapes.items():
            if not self._fe_fits(len(shape)):
                raise SlicingError(
                    f"key {label} has shape {shape}, but {self._fe_size_name} has {len(numbered(self._fe_size))} "
                    "entries. Give one entry for each axis, batch and channels too, with -1 for an axis that is not "
                    "cut, or `...` for any number of those."
                )
        return dict(zip(self._fe_cut, cut_lengths(context.shapes, self._fe_cut), strict=True))
