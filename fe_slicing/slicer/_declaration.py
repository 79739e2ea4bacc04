"""What a slicer declares about itself, beside its four hooks."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from fe_slicing.config._arguments import Key, KeyPath
from fe_slicing.errors import SlicingError
from fe_slicing.geometry._boxes import is_known_to_overlap
from fe_slicing.geometry._pace import Pace
from fe_slicing.geometry._plan import Plan, Shape
from fe_slicing.geometry._resizing import Resizing
from fe_slicing.slicer._surplus import Surplus
from fe_slicing.wrappers._base import ResultAxis


@dataclass(frozen=True, kw_only=True)
class Declaration:
    """A slicer's parsed arguments, and what follows from them. The defaults are safe for any plugin.

    Attributes:
        levels: The slicers within a NestedSlicer or a MaskedSlicer.
        links: The slicers within a ChainSlicer.
        skip: The user's test for a piece that the model should not see.
        mask: An array, or the key of one, that chooses the pieces to run.
        min_share: How much of a piece must lie inside the mask.
        drops: Whether the slicer discards its outputs.
        reduction: For an unslicer: "sum", "mean", "maximum", "minimum" or "concat".
        stacks: Whether it is an unslicer that stacks whole pieces.
        weight_key: The key that holds each piece's weight in a mean.
        reorders: Whether it is an unslicer that only reorders results, which the slicer beside it then merges.
        axis: The axis along which results are joined, or reordered.
        plans_by_shape: Whether its own `_plan` looks at nothing but shapes.
        needs_plan: Whether its merger needs to know what was cut.
        follows_scale: Whether it is an unslicer to which the `scale` of the slicer beside it applies.
        is_tiling: Whether its pieces are windows or tiles in space.
        turns: Whether some pieces have two axes swapped, which their `Piece` does not show.
        dropped_axes: The input's axes that its pieces lack.
        names: The dimensions that its windows are given by, until they have been placed on an input's axes.
        layout: For windows by name, where the names lie among the axes, such as `(..., "y", "x")`.
    """

    levels: tuple[Any, ...] = ()
    links: tuple[Any, ...] = ()
    skip: Callable[[Any], Any] | None = None
    mask: Any = None
    min_share: float = 0.0
    drops: bool = False
    reduction: str | None = None
    stacks: bool = False
    weight_key: Key | None = None
    reorders: bool = False
    axis: int = 0
    plans_by_shape: bool = False
    needs_plan: bool = True
    follows_scale: bool = False
    is_tiling: bool = False
    turns: bool = False
    dropped_axes: Sequence[int] = ()
    names: Sequence[str] = ()
    layout: Sequence[Any] = ()

    def cut_sizes(self) -> dict[int, int]:
        """A piece's length on each axis that the slicer is known to cut."""
        return {}

    def pace(self, axis: int, sees_all: bool) -> Pace:
        """How pieces follow one another in a stream, along one of the axes in `cut_sizes`.

        `sees_all` says that more than the cells which a piece keeps may affect the result.
        """
        raise SlicingError("it needs the whole input to place its pieces, so it cannot cut a stream.")

    def piece_dims(self, dims: Sequence[Any]) -> tuple[Any, ...]:
        """The names of a piece's axes, given the names of the input's."""
        return tuple(name for at, name in enumerate(dims) if not {at, at - len(dims)} & {*self.dropped_axes})

    def fill_for(self, key: Key | KeyPath) -> Any:
        """The value for the cells of pieces that this slicer leaves out."""
        inner = self.links or reversed(self.levels)
        return next((fill for level in inner if (fill := level._fe_declared.fill_for(key)) != 0), 0)

    def given_fill(self, path: KeyPath) -> Any:
        """The `fill` that the caller gave for an output, or None."""
        return None

    def pad_for(self, key: Key) -> Any:
        """The value that the model gets for a cell that is not there."""
        return 0

    def resolve_fill(self, key: Key | KeyPath, skippers_fill: Any) -> Any:
        """The fill for one output, given the fill of the slicer that leaves pieces out."""
        return skippers_fill

    def blends(self, plan: Plan) -> bool:
        """Whether, under this plan, the results of several pieces are mixed in one cell."""
        return False

    def may_blend(self, plan: Plan) -> bool:
        """Whether a plugin might blend. It cannot declare that, so overlapping pieces count."""
        return type(self).blends is Declaration.blends and is_known_to_overlap(plan)

    def averages(self, plan: Plan, key: Key) -> bool:
        """Whether, under this plan, a cell of this output is a mean of several results even if those are integers."""
        return False

    def finish_for(self, path: KeyPath) -> Callable[[Any], Any] | None:
        return None

    def surpluses(self, plan: Plan) -> Iterable[Surplus]:
        """The cells that this plan's pieces repeat or add, where the caller has not asked for that by name."""
        return ()

    def row_scale(self, key: Key, rank: int | None) -> Fraction:
        """The declared rows of an output for each row of a piece, on axis 0. `rank` is the piece's, if known."""
        return Fraction(1)

    def result_axes(self, plan: Plan, path: KeyPath, shape: Shape) -> dict[int, ResultAxis] | None:
        """Where the cut axes lie in a result of this shape; or None if the result has no place in the input.

        An axis that is not listed is matched to the input by its length.
        """
        return {} if self.needs_plan else None

    def resizing(self, path: KeyPath) -> dict[int, Resizing]:
        """For each cut axis on which this output is declared to have other cells than its piece, how it differs."""
        return {}

    def moved_axes(self, path: KeyPath, rank: int, axes: Sequence[int], shape: Shape) -> Sequence[int] | None:
        """Where these axes of a piece lie in its result, if that is declared to have another shape or layout."""
        return None

    def makes_grid(self, path: KeyPath) -> bool:
        """Whether this output has one cell for each piece."""
        return False

    def count_differences(self, whole: Any, in_pieces: Any) -> int | None:
        """For `verify`, how far two results differ if their values cannot be subtracted; otherwise None."""
        return None

    def check_keys(self, cut: Sequence[Key], merged: Sequence[Key], ids: Sequence[Key] = ()) -> None:
        """Refuse any argument that names a key that is neither cut nor merged. `ids` are an InstanceUnslicer's keys."""
        for level in (*self.levels, *self.links):
            level._fe_declared.check_keys(cut, merged, ids)

    def check_paths(self, paths: Sequence[KeyPath]) -> None:
        """Refuse any argument that is given by a path into one key, and leads to none of that key's tensors."""

    def check_joinable(self, rank: int) -> None:
        """Refuse if the pieces of an input of this rank may not be joined along axis 0 for one call."""
