"""The merger interface."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from fe_slicing.backend._base import Tensor
from fe_slicing.backend._places import Place
from fe_slicing.config._arguments import Key, KeyPath
from fe_slicing.errors import SlicingError
from fe_slicing.geometry._boxes import shares_cores
from fe_slicing.geometry._chain import links_of
from fe_slicing.geometry._nested import cells_in, halos_of, touching, wrapped_cells
from fe_slicing.geometry._parts import LevelRegion, Placement, Region
from fe_slicing.geometry._piece import Piece, Window
from fe_slicing.geometry._plan import Plan, Shape, geometry_of, input_shape
from fe_slicing.geometry._resizing import Resizing


def equal_weight(index: int) -> float:
    return 1.0


class _SharingPiece(Piece):
    """A piece whose core overlaps other cores. Reading `core` raises, since only mergers that use it would go wrong."""

    def __getattribute__(self, name: str) -> Any:
        if name == "core":
            raise SlicingError(
                "the merger reads a piece's core, but the plan's windows overlap and form no grid, as in a chain. So "
                "their cores overlap too, and whatever is kept by its core would come more than once. Give each cell "
                "to one core in `Plan.piece`. A merger that wants all of a piece's cells can read its `window`."
            )
        return super().__getattribute__(name)

    def __reduce__(self) -> Any:
        return Piece, tuple(vars(self)[own.name] for own in fields(Piece))

    def __eq__(self, other: object) -> bool:
        return copy.copy(self) == other

    def __repr__(self) -> str:
        return repr(copy.copy(self))


class Blending(NamedTuple):
    """What a SourceUnslicer needs from the slicer that cuts its input.

    Attributes:
        merger: Makes the merger that the slicer would use for the output.
        locate: For a cut axis of the input and a result's shape, gives the result's axis and its scale there.
    """

    merger: Callable[["MergeContext"], "Merger"]
    locate: Callable[["MergeContext", int, Shape], tuple[int, Fraction]]


@dataclass
class StreamView:
    """What a merger that lasts through a whole stream can see of it. It changes as the stream goes on.

    Attributes:
        plan: The plan of the latest stretch of the stream.
        offset: The stream's axis, and the number of cells that came before that stretch.
        indices: The pieces in that stretch, numbered from the start of the stream.
        local: Converts a piece's number in the stream to its index in `plan`.
    """

    plan: Plan
    offset: tuple[int, int]
    indices: range
    local: Callable[[int], int]

    def piece(self, index: int) -> Piece:
        piece, (axis, offset) = self.plan.piece(self.local(index)), self.offset
        window, origin, core = list(piece.window), list(piece.origin), list(piece.core)
        for parts in (window, core):
            parts[axis] = slice(parts[axis].start + offset, parts[axis].stop + offset, parts[axis].step)
        origin[axis] += offset
        return Piece(index, piece.axes, tuple(window), tuple(origin), tuple(core))

    @property
    def shape(self) -> Shape:
        axis, offset = self.offset
        return tuple(length + offset * (at == axis) for at, length in enumerate(input_shape(self.plan)))


@dataclass(frozen=True, kw_only=True)
class MergeContext:
    """The argument of `Slicer._merger`. Later versions may add attributes.

    Attributes:
        key: The key being merged.
        path: If that key holds a nest, the names and positions that lead to this merger's tensor in it.
        count: The number of pieces.
        plan: What this slicer's `_plan` returned, or None if this slicer cut nothing.
        may_skip: Whether some pieces may never be added, because a `skip` or a mask leaves them out.
        weight: Gives the weight in a mean of the piece being added, from its index.
        fill: The value for cells that no piece covers.
        gradients: Whether the result must stay differentiable.
        block: The input cells that the result must cover: all of them, or one block of `store`.
        shape: The shape of the plan's input.
        indices: The pieces that may be added: all of them, or those that a block needs.
        halos: The halo on each input axis that a HaloSlicer cuts. If a halo's two sides differ, it is the longer side.
            If several nested levels cut the axis, it is the smallest of their halos.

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
    _home: Place | None = field(default=None, repr=False)  # The framework and device where the result ends up.
    _resting: Place | None = field(default=None, repr=False)  # Where an outer level wants finished parts kept.
    _first_plan: Plan | None = field(default=None, repr=False)  # The plan of the first slicer that cuts.
    _to_whole: Callable[[Piece], Piece] | None = field(default=None, repr=False)  # Maps to the whole input.
    _averaged_by: str | None = field(default=None, repr=False)  # An outer slicer that averages the result.
    _blended_by: str | None = field(default=None, repr=False)  # An outer slicer that combines it with others.
    _axes_to_unflip: Callable[..., Sequence[int] | None] | None = field(default=None, repr=False)  # See NestedMerger.
    _resizing: Callable[[KeyPath], dict[int, Resizing]] | None = field(default=None, repr=False)  # See `resized`.
    _has_nodata: bool = field(default=False, repr=False)  # If set, nodata later overwrites skipped cells.
    _has_skippers: bool = field(default=False, repr=False)  # Whether a `skip` or a mask may leave pieces out.
    _memo: dict[Any, Any] | None = field(default=None, repr=False)  # Kept for later calls with the same plan.
    _region: Region = field(default=(), repr=False)  # The block to merge, at this level and each level inside it.
    _blending: Blending | None = field(default=None, repr=False)  # Set for a SourceUnslicer.
    # The order of sources that a SourceUnslicer chose for each piece, shared by all blocks.
    _orders: dict[KeyPath, Any] | None = field(default=None, repr=False)
    _offset: int = field(default=0, repr=False)  # In a stream, the cells that came before the plan's input.
    _view: StreamView | None = field(default=None, repr=False)  # If set, it stands in for the plan.
    # Set only in a trial merge, which learns how the whole output is laid out.
    _note: Callable[[KeyPath, Placement], Any] | None = field(default=None, repr=False)

    def piece(self, index: int) -> Piece:
        """Where a piece lies in the whole input, through any nesting. An unslicer gets the first slicer's pieces.

        Inside a nesting, a merger's result covers one outer piece. `plan.piece` gives positions within that piece.
        """
        if self._view is not None:
            return self._view.piece(index)
        piece = (plan := self._known_plan()).piece(index)
        piece = piece if self._to_whole is None else self._to_whole(piece)
        return _SharingPiece(**vars(piece)) if shares_cores(plan, index) else piece

    @property
    def block(self) -> Window:
        if self._view is not None:
            return tuple(slice(0, length) for length in self.shape)
        return cells_in(self._known_plan(), self._region)

    @property
    def shape(self) -> Shape:
        return input_shape(self._known_plan()) if self._view is None else self._view.shape

    @property
    def indices(self) -> Sequence[int]:
        return touching(self._known_plan(), self._region) if self._view is None else self._view.indices

    def piece_shape(self, index: int) -> Shape:
        """A piece's length on each axis of the plan's input, padding included. A dropped axis has length 1."""
        return geometry_of(self._known_plan()).padded_shape(self._local(index))

    @property
    def halos(self) -> dict[int, int]:
        return halos_of(self._known_plan())

    def links(self, index: int) -> tuple[int, ...]:
        """For each ChainSlicer that a piece comes from, which of its slicers cut the piece, counted from 0."""
        return links_of(self._known_plan(), self._local(index))

    def wrapped(self, index: int, axes: Collection[int]) -> dict[int, range]:
        """The cells that a piece holds on each of `axes` that has pad_mode="wrap". The range may run past both ends.

        For example, -1 stands for the last cell. Flips are ignored. It raises if an inner level wraps around an outer
        piece, since the two ends of that piece are not neighbours in the input.
        """
        return wrapped_cells(self._known_plan(), self._local(index), axes)

    def _local(self, index: int) -> int:
        return index if self._view is None else self._view.local(index)

    def _known_plan(self) -> Plan:
        if self._view is not None:
            return self._view.plan
        if (plan := self._first_plan if self.plan is None else self.plan) is None:
            raise SlicingError(
                "there is no telling where the pieces lie, since nothing has been cut. By hand, cut with "
                "forward_slicers first, or pass original_data."
            )
        return plan

    @property
    def _destination(self) -> Place | None:
        return self._home or self._resting

    @property
    def _level_region(self) -> LevelRegion | None:
        return self._region[0] if self._region else None

    def _placed(self, tracks: Sequence[tuple[int, int, int, int]], inserted: Sequence[int]) -> None:
        """In a trial merge, say how the whole output is laid out."""
        if self._note is not None:
            self._note((self.key, *self.path), Placement(self._region[0].level, tuple(tracks), tuple(inserted)))


def in_run(context: MergeContext, first_plan: Plan | None, **known: Any) -> MergeContext:
    """A copy with the private fields that only the engine can fill in. `known` names them without the underscore."""
    return replace(context, _first_plan=first_plan, **{"_" + name: value for name, value in known.items()})


def lent(context: MergeContext, blending: Blending) -> MergeContext:
    return replace(context, _blending=blending)


def inside(context: MergeContext, to_whole: Callable[[Piece], Piece]) -> MergeContext:
    """The context of a merger within an outer piece. `to_whole` moves a piece to the coordinates of `context`."""
    further = context._to_whole
    return replace(context, _to_whole=to_whole if further is None else lambda piece: further(to_whole(piece)))


class BlockNeeds(NamedTuple):
    """What a merger needs to fill a block.

    Attributes:
        overlaps: Whether a cell may need pieces other than the one that owns it.
        sweeps: Whether it holds only one row of pieces at a time.
        copies: How many buffers it holds for each unfinished cell.
        fixed_bytes: The memory of its blending weights. On a single long axis, they take more than a piece does.
    """

    overlaps: bool = True
    sweeps: bool = False
    copies: int = 2
    fixed_bytes: int = 0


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
        renumbers: Set it, with `fills_block`, if the result holds ids that are unique only within the block, with 0 for
            background. `store` then holds back each block with its `table`, and writes them all after `renumber`. If
            the block is the whole input, the ids must be final: `table` and `renumber` are not called.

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
        """Take the results of one model call. Each piece has `rows` rows of axis 0; with None, pieces are stacked."""
        for position, index in enumerate(indices):
            self.add(index, values[position if rows is None else slice(position * rows, (position + 1) * rows)])

    def all_skipped(self, index: int, sample: Tensor) -> None:
        """Called in place of `add` if every piece was skipped. `sample` has the shape and dtype of result `index`."""
        vars(self)["_fe_got_nothing"] = True

    def take_final(self, axis: int, stop: int | None) -> Any:
        """For a slicer that `takes_records`, in a stream: give the objects that are final, and forget them.

        It is called in place of `result`. No later piece starts before cell `stop` on the input's `axis`. If `stop` is
        None, the stream has ended. Return None if there is no object to give. The context changes as the stream goes
        on: its `shape` grows, and `piece` knows only the latest pieces, which `indices` lists.
        """
        raise NotImplementedError(f"{type(self).__name__} has no take_final, so it cannot be used in a stream.")

    def table(self) -> dict[str, np.ndarray]:
        """With `renumbers`, arrays of numbers that link this block's ids to other blocks'. Called after `result`."""
        raise NotImplementedError(f"{type(self).__name__} sets renumbers, but has no table. Implement it.")

    def renumber(self, tables: Sequence[Mapping[str, np.ndarray]]) -> Sequence[np.ndarray]:
        """For each block's table, a lookup array from the block's ids to the final ids. Called on a new merger."""
        raise NotImplementedError(f"{type(self).__name__} sets renumbers, but has no renumber. Implement it.")

    def _fe_needs(self, width: int) -> BlockNeeds:
        """Its needs for values of `width` bytes. The defaults are always safe; a merger of ids holds no scores."""
        return BlockNeeds(sweeps=True, copies=0) if self.renumbers else BlockNeeds()
