"""The plan interface, and what the library works out about any plan."""

import copy
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np

from fe_slicing.backend._places import cells_of, shape_of
from fe_slicing.config._arguments import Key
from fe_slicing.errors import SlicingError
from fe_slicing.geometry._piece import UNKNOWN, Piece, Window, as_range, as_slice, border, placed

Shape = tuple[int, ...]
_MOST_PIECES = 100_000_000
_MOST_PADDING = 500_000_000


def check_count(count: int, estimate: int = 0) -> None:
    """Refuse too many pieces. While counting, pass an `estimate` of the total: over twice the limit refuses early."""
    count = estimate if estimate > 2 * _MOST_PIECES else count
    if count > _MOST_PIECES:
        raise SlicingError(
            f"this would make {count:,} pieces, and the limit is {_MOST_PIECES:,}. Use larger pieces or strides."
        )


def check_padding(piece: Sequence[int], whole: Sequence[int | None]) -> None:
    """Refuse a piece that is nearly all padding. Both arguments are lengths on the cut axes."""
    real = math.prod(min(size, length or size) for size, length in zip(piece, whole, strict=True))
    if math.prod(piece) - real > _MOST_PADDING:
        raise SlicingError(
            f"a piece would have the lengths {tuple(piece)} where the input has {tuple(whole)}, and the limit is "
            f"{_MOST_PADDING:,} cells of padding. Use a smaller size, halo or multiple; -1 leaves an axis whole."
        )


def draw_seed() -> tuple[int, ...]:
    return tuple(np.random.randint(1 << 31, size=4).tolist())


@dataclass(frozen=True)
class PlanContext:
    """What `Slicer._plan` is told. Later versions may add attributes.

    Attributes:
        shapes: The shape of every array to cut, under a label that names its key.
        shape: The shape of the first array.
        keys: The keys to cut.
        rng: A NumPy generator for a random plan. It is seeded from NumPy's global state, anew for each batch. Slicers
            that run side by side get the same seed.

    Example:
        >>> fs.PlanContext({"'image'": (3, 8, 8), "'mask'": (1, 8, 8)}).shape
        (3, 8, 8)
    """

    shapes: Mapping[str, Shape]
    keys: Sequence[Key] = ()
    _read: Callable[[Key], Any] | None = field(default=None, repr=False, compare=False)
    _seed: Callable[[], tuple[int, ...]] = field(default=draw_seed, repr=False, compare=False)
    _on_draw: Callable[[], Any] = field(default=lambda: None, repr=False, compare=False)

    @property
    def shape(self) -> Shape:
        return next(iter(self.shapes.values()))

    @cached_property
    def rng(self) -> "np.random.Generator":
        return np.random.default_rng(self._seed())

    def read(self, key: Key) -> Any:
        """The value of any key of the batch, as read-only NumPy. An inner slicer gets only the current outer piece."""
        if self._read is None:
            raise SlicingError(f"the key {key!r} cannot be read, since there is no batch here. Cut one first.")
        return self._read(key)


def note_own_draws(context: PlanContext) -> None:
    """Record that a plan is random without using `rng`, so that it is neither traced nor shared by equal pieces."""
    context._on_draw()


class Plan(ABC):
    """Where the pieces of one batch lie. A plan never changes, and holds no data.

    Implement `__len__` and `window`. Override `cut` if a piece is more than `array[window]`, and then also `piece`
    if the piece does not start at the window's first cell.

    Example:
        >>> class Halves(fs.Plan):
        ...     def __init__(self, length): self.edges = (0, length // 2, length)
        ...     def __len__(self): return 2
        ...     def window(self, index): return (slice(*self.edges[index : index + 2]),)
        >>> list(Halves(5).windows)
        [(slice(0, 2, None),), (slice(2, 5, None),)]
    """

    @abstractmethod
    def __len__(self) -> int:
        """The number of pieces."""

    @abstractmethod
    def window(self, index: int) -> Window:
        """The part of the input that piece `index` comes from, without any padding."""

    def cut(self, array: Any, index: int) -> Any:
        """Piece `index` of `array`. It may be a view."""
        window, shape = self.window(index), self._fe_geometry.shape
        if shape is not None and shape_of(array) != shape and _are_slices(window):
            # The window was made for the first array. Take uncut axes whole, as this array may have more channels.
            uncut = {at for at, length in enumerate(shape) if window[at : at + 1] == (slice(0, length),)}
            uncut = uncut and uncut - set(self._fe_geometry.cut_axes)
            window = tuple(slice(None) if at in uncut else part for at, part in enumerate(window))
        return array[window]

    def piece(self, index: int) -> Piece:
        """Where piece `index` lies.

        By default the origin is the window's first cell. If the windows form a grid, the core is the cells nearest to
        the window's centre. Otherwise the core is the whole window, and if windows overlap, a merger that reads `core`
        gets an error. Raise SlicingError here if a Piece cannot describe the cells, as for a permutation.
        """
        index, geometry = range(len(self))[index], self._fe_geometry
        cells = geometry.cells(index)
        window = tuple(map(as_slice, cells))
        core = tuple(geometry.cores.get((at, own), window[at]) for at, own in enumerate(cells))
        return Piece(index, geometry.cut_axes, window, tuple(own.start for own in cells), core)

    def weight(self, index: int) -> float:
        """How much piece `index` counts in a mean: by default, in proportion to the cells in its window."""
        cells, axes = self._fe_geometry.cells(index), self._fe_geometry.weighed_axes
        return math.prod(len(cells[at]) for at in axes if len(cells[at]) < UNKNOWN // 2)

    @property
    def windows(self) -> Sequence[Window]:
        """Every window in order, each made when it is asked for."""
        return _Windows(len(self), self.window)

    @property
    def kept(self) -> Sequence[int]:
        """The indices of the pieces that the masks keep. Without a mask, all of them."""
        flags = self._fe_geometry.kept_flags
        return range(len(self)) if flags is None else np.flatnonzero(flags).tolist()

    def __repr__(self) -> str:
        return f"<Plan: {summary_of(self)}>"

    @cached_property
    def _fe_geometry(self) -> "Geometry":
        return Geometry(self, None)


class Geometry:
    """What the library needs to know about a plan, worked out from the plan's windows.

    It is a separate object so that its names cannot clash with those of a user's subclass of Plan.

    Attributes:
        shape: The shape of the first array that the plan cuts, or None before it has cut anything.
        grid: The plan as a GridPlan, if it is one.
        boxes: The plan as a table of boxes, once `boxes_of` has made the table.
        kept_flags: For each piece, whether the masks keep it; or None if there is no mask.
        links: For the plan of a ChainSlicer, the plans of its slicers.
        cuts_any_framework: Whether `cut` takes any array. If not, a Network first converts the array for it.
    """

    grid: Any = None
    boxes: Any = None
    kept_flags: np.ndarray | None = None
    links: Sequence[Plan] = ()
    cuts_any_framework = False

    def __init__(self, plan: Plan, shape: Shape | None) -> None:
        self.plan, self.shape = plan, shape

    def summary(self) -> str:
        return f"{len(self.plan):,} piece{'s' * (len(self.plan) != 1)}"

    def cells(self, index: int) -> list[range]:
        """The window, with a range for each axis."""
        window = self.plan.window(index)
        shape = self.shape or (None,) * len(window if isinstance(window, tuple) else [window])
        try:
            found = cells_of(window, tuple(UNKNOWN if length is None else length for length in shape))
        except (TypeError, ValueError, IndexError):
            raise SlicingError(
                f"{type(self.plan).__name__} does not say where piece {index} lies: its window {window!r} is not a "
                f"slice for each axis of shape {shape}. Return slices, or override `piece` and `weight`."
            ) from None
        return [range(cells, cells + 1) if isinstance(cells, int) else cells for cells in found]

    @cached_property
    def spans(self) -> list[set[range]]:
        """For each axis, the distinct extents that windows have on it."""
        spans: list[set[range]] = [set() for _ in self.cells(0)]
        for index in range(len(self.plan)):
            for found, cells in zip(spans, self.cells(index), strict=False):
                found.add(cells)
        return spans

    @cached_property
    def cut_axes(self) -> tuple[int, ...]:
        lengths = itertools.chain(self.shape or (), itertools.repeat(None))
        pairs = enumerate(zip(self.spans, lengths, strict=False))
        return tuple(at for at, (spans, n) in pairs if spans != {range(UNKNOWN if n is None else n)})

    @cached_property
    def weighed_axes(self) -> set[int]:
        window = self.plan.window(0)
        bounded = [at for at, part in enumerate(window) if part.stop is not None] if _are_slices(window) else []
        return {*self.cut_axes, *bounded}

    @cached_property
    def cores(self) -> dict[tuple[int, range], slice]:
        """The core for each axis and extent, if the windows form a grid."""
        spans = self.spans
        if math.prod(map(len, spans)) != len({tuple(self.cells(index)) for index in range(len(self.plan))}):
            return {}
        cores = {}
        for at in self.cut_axes:
            row = sorted((cells.start, cells.stop) for cells in spans[at])
            if any(cells.step != 1 for cells in spans[at]) or sorted(row, key=lambda span: span[1]) != row:
                continue
            borders = [0, *itertools.starmap(border, itertools.pairwise(row)), UNKNOWN]
            for (start, stop), (low, high) in zip(row, itertools.pairwise(borders), strict=True):
                cores[at, range(start, stop)] = as_slice(range(max(start, low), min(stop, high)))
        return cores

    @cached_property
    def whole_weight(self) -> float:
        """The weight of the whole input, on the scale of `Plan.weight`."""
        return sum(map(self.plan.weight, range(len(self.plan))))

    def kept_axes(self, piece: Piece, rank: int) -> list[int]:
        """The input's axes that the piece's array has, given that array's rank."""
        axes = range(len(piece.window))
        single = [at for at in axes if len(as_range(piece.window[at])) == 1]
        for dropped in ([], [at for at in single if at in piece.axes], single):
            if len(axes) - len(dropped) == rank:
                return [at for at in axes if at not in dropped]
        raise SlicingError(
            f"{type(self.plan).__name__} cuts a piece of rank {rank} from the window {piece.window}, so there is no "
            "telling where its parts lie. Keep the input's axes, or drop only those that are cut to one cell."
        )

    def padded_shape(self, index: int) -> Shape:
        """The piece's length on each input axis. A plugin's `cut` is tried on zeros, to see how far it pads."""
        if not has_own_cut(self.plan) or self.cuts_any_framework:
            return tuple(len(as_range(part)) for part in self.plan.piece(index).window)
        return self.on_input_axes(index, shape_of(self.plan.cut(np.broadcast_to(0.0, input_shape(self.plan)), index)))

    def on_input_axes(self, index: int, shape: Shape) -> Shape:
        """The shape of something cut from piece `index`, with a 1 for each axis that the piece lacks."""
        piece = self.plan.piece(index)
        lengths = dict(zip(self.kept_axes(piece, len(shape)), shape, strict=True))
        return tuple(lengths.get(at, 1) for at in range(len(piece.window)))

    def placed(self, index: int, inner: Piece) -> Piece:
        """A piece that was cut from piece `index`, in this plan's coordinates."""
        outer = self.plan.piece(index)
        return placed(outer, self.kept_axes(outer, len(inner.window)), inner)

    def placed_as(self) -> Plan:
        """A plan with the same pieces, whose `cut` may be tried on made-up arrays."""
        return self.plan

    def levels(self, index: int) -> list[tuple[Plan, int]]:
        """For each level of a nesting, outermost first, the plan that cuts the piece and its index there."""
        return [(self.plan, index)]

    def plans(self) -> list[list[Plan]]:
        """For each level of a nesting, its distinct plans."""
        return [[self.plan]]


class BuiltInPlan(Plan, Geometry):
    """The base of the library's own plans. Users do not subclass these, so each is its own Geometry."""

    shape: Shape

    @property
    def _fe_geometry(self) -> Self:
        return self

    plan = _fe_geometry


def _are_slices(window: Any) -> bool:
    return isinstance(window, tuple) and all(isinstance(part, slice) for part in window)


def geometry_of(plan: Plan) -> Geometry:
    return plan._fe_geometry


def for_shape(plan: Plan, shape: Shape) -> Plan:
    """Record the input's shape on the plan. A user's plan that already has another shape is copied first."""
    if isinstance(plan, BuiltInPlan):
        return plan
    own = plan if plan._fe_geometry.shape in (None, shape) else copy.copy(plan)
    vars(own)["_fe_geometry"] = Geometry(own, shape)
    return own


def with_kept(plan: Plan, flags: np.ndarray | None) -> Plan:
    """A copy of the plan whose `kept` lists the flagged pieces."""
    if flags is None:
        return plan
    own = for_shape(copy.copy(plan), input_shape(plan))
    own._fe_geometry.kept_flags = flags
    return own


def summary_of(plan: Plan) -> str:
    flags = plan._fe_geometry.kept_flags
    return plan._fe_geometry.summary() + ("" if flags is None else f", of which the mask keeps {flags.sum():,}")


def input_shape(plan: Plan) -> Shape:
    if (shape := plan._fe_geometry.shape) is None:
        raise SlicingError(f"{type(plan).__name__} has cut nothing, so its input's shape is not known. Cut first.")
    return shape


def levels_of(plan: Plan, index: int = 0) -> list[tuple[Plan, int]]:
    return plan._fe_geometry.levels(index)


def plans_by_level(plan: Plan) -> list[list[Plan]]:
    return plan._fe_geometry.plans()


def has_own_cut(plan: Plan) -> bool:
    return type(plan).cut is not Plan.cut


def has_foreign_cut(plan: Plan) -> bool:
    """Whether any level has a `cut` that a user wrote. Such code may read any part of the array."""
    return any(
        any(map(has_foreign_cut, own.links)) if isinstance(own, BuiltInPlan) else has_own_cut(own)
        for level in plans_by_level(plan)
        for own in level
    )


def has_own_piece(plan: Plan) -> bool:
    return type(plan).piece is not Plan.piece


def cut_lengths(shapes: Mapping[str, Shape], positions: Sequence[int]) -> list[int]:
    """The lengths of the cut axes, on which all arrays must agree."""
    first_label, first = next(iter(shapes.items()))
    for label, shape in shapes.items():
        for position in positions:
            if not -len(shape) <= position < len(shape):
                raise SlicingError(
                    f"key {label} has shape {shape}, which has no axis {position}. Cut an axis that it has."
                )
            if shape[position] is None:
                raise SlicingError(
                    f"key {label} has an unknown length on cut axis {position}. Under tracing, cut axes must "
                    "be static: give the length in the input signature."
                )
            if shape[position] != shape[position]:
                raise SlicingError(
                    f"key {label} has an unknown length on cut axis {position}. Call its compute_chunk_sizes() first."
                )
            if shape[position] == 0:
                raise SlicingError(
                    f"key {label} has shape {shape}, which is empty on cut axis {position}. Leave out empty batches."
                )
            if shape[position] != first[position]:
                raise SlicingError(
                    f"keys {first_label} and {label} have shapes {first} and {shape}, which differ on cut axis "
                    f"{position}. Give each a slicer of its own, or make their lengths agree."
                )
    return [first[position] for position in positions]


class _Windows(Sequence[Window]):
    def __init__(self, count: int, window: Callable[[int], Window]) -> None:
        self._indices, self._window = range(count), window

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: Any) -> Any:
        chosen = self._indices[index]
        return [self._window(i) for i in chosen] if isinstance(chosen, range) else self._window(chosen)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and len(other) == len(self) and list(other) == list(self)

    def __repr__(self) -> str:
        return repr(self[:]) if len(self) <= 6 else f"[{self[0]}, {self[1]}, ..., {self[-1]}]"
