"""The merger interface."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np

from fe_slicing.backend._base import Tensor
from fe_slicing.backend._places import Place
from fe_slicing.config._arguments import Key
from fe_slicing.errors import SlicingError
from fe_slicing.geometry._boxes import shares_cores
from fe_slicing.geometry._nested import block_window, indices_in
from fe_slicing.geometry._parts import Block, Placement
from fe_slicing.geometry._piece import Piece, Window
from fe_slicing.geometry._plan import Plan, Shape, input_shape, padded_shape
from fe_slicing.geometry._surroundings import halos_of, wrapped_cells


def equal_weight(index: int) -> float:
    return 1.0


class _SharingPiece(Piece):
    """A piece whose core overlaps others. That is right for a merger that never reads it, so only a read is refused."""

    def __getattribute__(self, name: str) -> Any:
        if name == "core":
            raise SlicingError(
                "the merger reads a piece's core, but the plan's windows overlap and form no grid. So their cores "
                "overlap too, and whatever is kept by its core would come more than once. Give each cell to one core "
                "in `Plan.piece`. A merger that wants all of a piece's cells can read its `window`."
            )
        return super().__getattribute__(name)

    def __reduce__(self) -> Any:
        return Piece, tuple(vars(self)[own.name] for own in fields(Piece))

    def __eq__(self, other: object) -> bool:
        return copy.copy(self) == other

    def __repr__(self) -> str:
        return repr(copy.copy(self))


@dataclass(frozen=True, kw_only=True)
class MergeContext:
    """What `Slicer._merger` is told. Later versions may add attributes.

    Attributes:
        key: The key being merged.
        path: If that key holds a nest, the names and positions that lead to this merger's tensor in it.
        count: The number of pieces.
        plan: What this slicer's `_plan` returned, or None if this slicer cut nothing.
        may_skip: Whether some pieces may never be added, because a `skip` or a mask leaves them out.
        weight: Gives the weight in a mean of the piece being added, from its index.
        fill: The value for cells that no piece covers.
        gradients: Whether the result must stay differentiable.
        block: The cells of the plan's input that the result stands for: all of them, or one block of `store`.
        shape: The shape of that input.
        indices: The pieces that may be added: all of them, or those that a block needs.
        halos: For each axis of that input which a HaloSlicer cuts, its halo. In a nesting, the smallest.

    Example:
        >>> fs.MergeContext(key="loss", count=3).weight(0)
        1.0
    """

    key: Key
    count: int
    plan: Plan | None = None
    may_skip: bool = False
    weight: Callable[[int], Any] = equal_weight
    fill: Any = 0
    gradients: bool = True
    path: tuple[Any, ...] = ()
    _home: Place | None = field(default=None, repr=False)  # Where the result ends up.
    _first_plan: Plan | None = field(default=None, repr=False)  # That of the first slicer that cuts.
    _to_whole: Callable[[Piece], Piece] | None = field(default=None, repr=False)  # Out of an outer piece.
    _averaged_by: str | None = field(default=None, repr=False)  # An outer slicer that takes means of the result.
    _blended_by: str | None = field(default=None, repr=False)  # One that mixes it with others in any way.
    _blocks: tuple[Block, ...] = field(default=(), repr=False)  # For this level, and those inside it.
    _note: Callable[[Key, Placement], Any] | None = field(default=None, repr=False)

    def piece(self, index: int) -> Piece:
        """Where a piece lies in the whole input, through any nesting. An unslicer gets those of the first slicer.

        Inside a nesting, a merger's result stands for one outer piece. `plan.piece` says where a piece lies in that.
        """
        piece = (plan := self._known_plan()).piece(index)
        piece = piece if self._to_whole is None else self._to_whole(piece)
        return _SharingPiece(**vars(piece)) if shares_cores(plan, index) else piece

    @property
    def block(self) -> Window:
        return block_window(self._known_plan(), self._blocks)

    @property
    def shape(self) -> Shape:
        return input_shape(self._known_plan())

    @property
    def indices(self) -> Sequence[int]:
        return indices_in(self._known_plan(), self._blocks)

    def piece_shape(self, index: int) -> Shape:
        """How long a piece is on each axis of the plan's input, with its padding. An axis that it lacks counts as 1."""
        return padded_shape(self._known_plan(), index)

    @property
    def halos(self) -> dict[int, int]:
        return halos_of(self._known_plan())

    def wrapped(self, index: int, axes: Collection[int]) -> dict[int, range]:
        """For those `axes` that have pad_mode="wrap", the cells that a piece holds, counted on past both ends.

        So -1 stands for the last cell. Flips are not followed. An inner level that wraps an outer piece is refused,
        since the ends of that piece are no neighbours.
        """
        return wrapped_cells(self._known_plan(), index, axes)

    def _known_plan(self) -> Plan:
        if (plan := self._first_plan if self.plan is None else self.plan) is None:
            raise SlicingError(
                "there is no telling where the pieces lie, since nothing has been cut. By hand, cut with "
                "forward_slicers first, or pass original_data."
            )
        return plan

    @property
    def _block(self) -> Block | None:
        return self._blocks[0] if self._blocks else None

    def _placed(self, tracks: Sequence[tuple[int, int, int, int]], inserted: Sequence[int]) -> None:
        """Tell `store` how the whole output is laid out."""
        if self._note is not None:
            self._note(self.key, Placement(self._blocks[0].level, tuple(tracks), tuple(inserted)))


def in_run(
    context: MergeContext,
    first_plan: Plan | None,
    home: Place | None = None,
    blocks: tuple[Block, ...] = (),
    note: Callable[[Key, Placement], Any] | None = None,
) -> MergeContext:
    """The context with what only the engine knows."""
    return replace(context, _first_plan=first_plan, _home=home, _blocks=blocks, _note=note)


def inside(context: MergeContext, to_whole: Callable[[Piece], Piece]) -> MergeContext:
    """The context of a merger within an outer piece. `to_whole` moves a piece to the coordinates of `context`."""
    further = context._to_whole
    return replace(context, _to_whole=to_whole if further is None else lambda piece: further(to_whole(piece)))


class Merger(ABC):
    """Puts one output together. A new one is made for every batch, key, and tensor within a key.

    Implement `add` and `result`. The rest have defaults.

    Attributes:
        borrows: Set it to get the model's own tensors, in the model's framework, in place of copies. They are then
            valid only during the call, and must not be changed.
        fills_block: Set it if the result has the input's rank, and on the cut axes covers just `context.block`.
            `store` then adds only the pieces that may reach into the block. Place them by `context.plan.piece`.
        out_axes: If such a result has another rank, set this before `result` returns. It maps each cut axis of the
            input to an axis of the result.
        renumbers: Set it, beside `fills_block`, if the result holds ids that count within the block only, with 0 for
            none. `store` then keeps each block aside with its `table`, and writes them all after `renumber`.
            If the block is the whole input, the ids must be final, and neither is called.

    Example:
        >>> class Last(fs.Merger):
        ...     def add(self, index, value): self.value = value
        ...     def result(self): return self.value
        >>> class LastUnslicer(fs.Slicer):
        ...     def _merger(self, context): return Last()
        >>> fs.sliced(np.sum, [fs.ConcatSlicer(2), LastUnslicer()])(np.arange(6))
        array(9)
    """

    borrows = False
    fills_block = False
    out_axes: Mapping[int, int] | None = None
    renumbers = False

    @abstractmethod
    def add(self, index: int, value: Tensor) -> None:
        """Take the result of piece `index`, which is yours to keep unless `borrows`. Indices only ever increase."""

    @abstractmethod
    def result(self) -> Tensor:
        """The merged output. It is called once, after the last piece."""

    def add_group(self, indices: Sequence[int], values: Tensor, rows: int | None) -> None:
        """Take the results of one call's pieces: `rows` rows of the first axis each, or stacked on it for None."""
        for position, index in enumerate(indices):
            self.add(index, values[position if rows is None else slice(position * rows, (position + 1) * rows)])

    def all_skipped(self, index: int, sample: Tensor) -> None:
        """Every piece was skipped, so nothing is added. `sample`, of piece `index`, shows the shape and dtype."""
        vars(self)["_fe_got_nothing"] = True

    def table(self) -> dict[str, np.ndarray]:
        """With `renumbers`, what ties this block's ids to other blocks', as arrays of numbers. It follows `result`."""
        raise NotImplementedError(f"{type(self).__name__} sets renumbers, but has no table. Implement it.")

    def renumber(self, tables: Sequence[Mapping[str, np.ndarray]]) -> Sequence[np.ndarray]:
        """For each block's table, an array that its ids index to give the final ones. A new merger is asked."""
        raise NotImplementedError(f"{type(self).__name__} sets renumbers, but has no renumber. Implement it.")

    # The rest tells `store` what a block takes. The defaults are safe for any merger.

    _fe_overlaps = True  # Whether a cell may need pieces other than the one that owns it.
    _fe_sweeps = False  # Whether it holds only one row of pieces at a time.

    def _fe_copies(self) -> int:
        """How many buffers it holds for each unfinished cell."""
        return 2

    def _fe_fixed_bytes(self, width: int) -> int:
        """What its weights take, for values of `width` bytes. For one long axis, that outweighs a piece."""
        return 0
