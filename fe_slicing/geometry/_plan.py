"""The plan interface."""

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
MOST_PIECES = 100_000_000
_MOST_PADDING = 500_000_000
_CACHED = ("_fe_spans", "_fe_axes", "_fe_weighed_axes", "_fe_cores", "_fe_whole_weight", "_fe_boxes")


def check_count(count: int) -> None:
    if count > MOST_PIECES:
        raise SlicingError(
            f"this would make {count:,} pieces, and the limit is {MOST_PIECES:,}. Use larger pieces or strides."
        )


def check_padding(piece: Sequence[int], whole: Sequence[int | None]) -> None:
    """For a piece's lengths on the cut axes, and the input's."""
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
        shape: The first of those.
        keys: The keys to cut.
        rng: A NumPy generator for a random plan. It follows `np.random.seed`, is new for each batch, and starts
            alike for slicers that run side by side.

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
        """The whole value of any key of the batch, as read-only NumPy. Inside a nesting, that of the outer piece."""
        if self._read is None:
            raise SlicingError(f"the key {key!r} cannot be read, since there is no batch here. Cut one first.")
        return self._read(key)


def note_own_draws(context: PlanContext) -> None:
    """For a plan that is random without `rng`, so that it is neither traced nor shared by equal pieces."""
    context._on_draw()


class Plan(ABC):
    """Where the pieces of one batch lie. A plan never changes, and holds no data.

    Implement `__len__` and `window`. Override `cut` if a piece is more than `array[window]`, and then also `piece`
    if its first cell is not the window's.

    Example:
        >>> class Halves(fs.Plan):
        ...     def __init__(self, length): self.edges = (0, length // 2, length)
        ...     def __len__(self): return 2
        ...     def window(self, index): return (slice(*self.edges[index : index + 2]),)
        >>> list(Halves(5).windows)
        [(slice(0, 2, None),), (slice(2, 5, None),)]
    """

    _fe_shape: Shape | None = None  # The shape of the first array to cut. `make_plan` sets it.
    _fe_grid: Any = None  # The plan as a GridPlan, if it is one.
    _fe_kept: np.ndarray | None = None  # For each piece, whether the masks keep it.
    _fe_cuts_any_framework = False  # If not, a Network converts arrays to the model's before `cut` gets them.

    @abstractmethod
    def __len__(self) -> int:
        """The number of pieces."""

    @abstractmethod
    def window(self, index: int) -> Window:
        """The part of the input that piece `index` comes from, without any padding."""

    def cut(self, array: Any, index: int) -> Any:
        """Piece `index` of `array`. It may be a view."""
        window, shape = self.window(index), self._fe_shape
        if shape is not None and shape_of(array) != shape and _are_slices(window):
            # An axis that no window cuts stays whole in every array, though another may have more channels.
            uncut = {at for at, length in enumerate(shape) if window[at : at + 1] == (slice(0, length),)}
            uncut = uncut and uncut - set(self._fe_axes)
            window = tuple(slice(None) if at in uncut else part for at, part in enumerate(window))
        return array[window]

    def piece(self, index: int) -> Piece:
        """Where piece `index` lies.

        By default its origin is its window's first cell. Where the windows form a grid, its core is the cells
        nearest to its centre; otherwise its whole window, and if those overlap, reading it is refused.
        Where a Piece cannot describe the cells, as for a
        permutation, raise SlicingError here.
        """
        index = range(len(self))[index]
        cells = self._fe_cells(index)
        window = tuple(map(as_slice, cells))
        core = tuple(self._fe_cores.get((at, own), window[at]) for at, own in enumerate(cells))
        return Piece(index, self._fe_axes, window, tuple(own.start for own in cells), core)

    def weight(self, index: int) -> float:
        """How much piece `index` counts in a mean: by default, in proportion to the cells in its window."""
        cells = self._fe_cells(index)
        return math.prod(len(cells[at]) for at in self._fe_weighed_axes if len(cells[at]) < UNKNOWN // 2)

    @property
    def windows(self) -> Sequence[Window]:
        """Every window in order, each made when it is asked for."""
        return _Windows(len(self), self.window)

    @property
    def kept(self) -> Sequence[int]:
        """The indices of the pieces that no mask leaves out."""
        return range(len(self)) if self._fe_kept is None else np.flatnonzero(self._fe_kept).tolist()

    def __repr__(self) -> str:
        return f"<Plan: {summary_of(self)}>"

    # The rest is the library's own. The prefix keeps it clear of a subclass's names.

    def _fe_summary(self) -> str:
        return f"{len(self):,} piece{'s' * (len(self) != 1)}"

    def _fe_for_shape(self, shape: Shape) -> Self:
        """This plan, knowing its input's shape. A slicer may return one plan for batches of several shapes."""
        own = self if self._fe_shape in (None, shape) else copy.copy(self)
        for name in _CACHED:
            vars(own).pop(name, None)
        vars(own)["_fe_shape"] = shape
        return own

    def _fe_cells(self, index: int) -> list[range]:
        """The window, with a range for each axis."""
        window = self.window(index)
        shape = self._fe_shape or (None,) * len(window if isinstance(window, tuple) else [window])
        try:
            found = cells_of(window, tuple(UNKNOWN if length is None else length for length in shape))
        except (TypeError, ValueError, IndexError):
            raise SlicingError(
                f"{type(self).__name__} does not say where piece {index} lies: its window {window!r} is not a slice "
                f"for each axis of shape {shape}. Return slices, or override `piece` and `weight`."
            ) from None
        return [range(cells, cells + 1) if isinstance(cells, int) else cells for cells in found]

    @cached_property
    def _fe_spans(self) -> list[set[range]]:
        """For each axis, the distinct extents that windows have on it."""
        spans: list[set[range]] = [set() for _ in self._fe_cells(0)]
        for index in range(len(self)):
            for found, cells in zip(spans, self._fe_cells(index), strict=False):
                found.add(cells)
        return spans

    @cached_property
    def _fe_axes(self) -> tuple[int, ...]:
        lengths = itertools.chain(self._fe_shape or (), itertools.repeat(None))
        pairs = enumerate(zip(self._fe_spans, lengths, strict=False))
        return tuple(at for at, (spans, n) in pairs if spans != {range(UNKNOWN if n is None else n)})

    @cached_property
    def _fe_weighed_axes(self) -> set[int]:
        window = self.window(0)
        bounded = [at for at, part in enumerate(window) if part.stop is not None] if _are_slices(window) else []
        return {*self._fe_axes, *bounded}

    @cached_property
    def _fe_cores(self) -> dict[tuple[int, range], slice]:
        """The core for each axis and extent, if the windows form a grid."""
        spans = self._fe_spans
        if math.prod(map(len, spans)) != len({tuple(self._fe_cells(index)) for index in range(len(self))}):
            return {}
        cores = {}
        for at in self._fe_axes:
            row = sorted((cells.start, cells.stop) for cells in spans[at])
            if any(cells.step != 1 for cells in spans[at]) or sorted(row, key=lambda span: span[1]) != row:
                continue
            borders = [0, *itertools.starmap(border, itertools.pairwise(row)), UNKNOWN]
            for (start, stop), (low, high) in zip(row, itertools.pairwise(borders), strict=True):
                cores[at, range(start, stop)] = as_slice(range(max(start, low), min(stop, high)))
        return cores

    @cached_property
    def _fe_whole_weight(self) -> float:
        """The weight that one piece would have if it were the whole input."""
        return sum(map(self.weight, range(len(self))))

    def _fe_kept_axes(self, piece: Piece, rank: int) -> list[int]:
        """The input's axes that the piece's array has, given that array's rank."""
        axes = range(len(piece.window))
        single = [at for at in axes if len(as_range(piece.window[at])) == 1]
        for dropped in ([], [at for at in single if at in piece.axes], single):
            if len(axes) - len(dropped) == rank:
                return [at for at in axes if at not in dropped]
        raise SlicingError(
            f"{type(self).__name__} cuts a piece of rank {rank} from the window {piece.window}, so there is no "
            "telling where its parts lie. Keep the input's axes, or drop only those that are cut to one cell."
        )

    def _fe_padded_shape(self, index: int) -> Shape:
        """The piece's length on each input axis. Only its `cut` knows how far it is padded at the end."""
        if not has_own_cut(self) or self._fe_cuts_any_framework:
            return tuple(len(as_range(part)) for part in self.piece(index).window)
        return self._fe_on_input_axes(index, shape_of(self.cut(np.broadcast_to(0.0, input_shape(self)), index)))

    def _fe_on_input_axes(self, index: int, shape: Shape) -> Shape:
        """The shape of something cut from piece `index`, with a 1 for each axis that the piece lacks."""
        piece = self.piece(index)
        lengths = dict(zip(self._fe_kept_axes(piece, len(shape)), shape, strict=True))
        return tuple(lengths.get(at, 1) for at in range(len(piece.window)))

    def _fe_placed(self, index: int, inner: Piece) -> Piece:
        """A piece that was cut from piece `index`, in this plan's coordinates."""
        outer = self.piece(index)
        return placed(outer, self._fe_kept_axes(outer, len(inner.window)), inner)

    def _fe_placed_as(self) -> "Plan":
        """A plan with the same pieces, whose `cut` may be tried on made-up arrays."""
        return self

    def _fe_levels(self, index: int) -> list[tuple["Plan", int]]:
        """For each level of a nesting, outermost first, the plan that cuts the piece and its index there."""
        return [(self, index)]

    def _fe_plans(self) -> list[list["Plan"]]:
        """For each level of a nesting, its distinct plans."""
        return [[self]]


def _are_slices(window: Any) -> bool:
    return isinstance(window, tuple) and all(isinstance(part, slice) for part in window)


def for_shape(plan: Plan, shape: Shape) -> Plan:
    return plan._fe_for_shape(shape)


def summary_of(plan: Plan) -> str:
    kept = plan._fe_kept
    return plan._fe_summary() + ("" if kept is None else f", of which the mask keeps {kept.sum():,}")


def kept_of(plan: Plan) -> np.ndarray | None:
    return plan._fe_kept


def with_kept(plan: Plan, kept: np.ndarray | None) -> Plan:
    if kept is None:
        return plan
    vars(own := copy.copy(plan))["_fe_kept"] = kept
    return own


def input_shape(plan: Plan) -> Shape:
    if plan._fe_shape is None:
        raise SlicingError(f"{type(plan).__name__} has cut nothing, so its input's shape is not known. Cut first.")
    return plan._fe_shape


def whole_weight(plan: Plan) -> float:
    return plan._fe_whole_weight


def padded_shape(plan: Plan, index: int) -> Shape:
    return plan._fe_padded_shape(index)


def levels_of(plan: Plan, index: int = 0) -> list[tuple[Plan, int]]:
    return plan._fe_levels(index)


def plans_by_level(plan: Plan) -> list[list[Plan]]:
    return plan._fe_plans()


def window_lengths(plan: Plan, index: int) -> list[int]:
    return list(map(len, plan._fe_cells(index)))


def has_own_cut(plan: Plan) -> bool:
    return type(plan).cut is not Plan.cut


def has_foreign_cut(plan: Plan) -> bool:
    """Whether a plugin's code is given the whole array."""
    return has_own_cut(plan) and plan._fe_grid is None and not plan._fe_cuts_any_framework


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
