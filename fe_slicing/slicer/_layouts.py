"""Layouts: how one slicer cut one batch, without the data, and the mergers that undo it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from fe_slicing.backend._base import Tensor
from fe_slicing.backend._functions import zeros_like
from fe_slicing.errors import SlicingError
from fe_slicing.geometry._plan import Plan
from fe_slicing.merge._base import MergeContext, Merger, equal_weight
from fe_slicing.merge._keyed import KeyMerger
from fe_slicing.slicer._memory import Record, memory_of

if TYPE_CHECKING:
    from fe_slicing.slicer._base import Slicer


class Layout(ABC):
    count: int

    @abstractmethod
    def merger(self, context: MergeContext) -> Merger:
        """A merger for one key, which knows pieces by their tickets."""

    def beneath(self, tickets: Sequence[Any]) -> tuple["Layout | None", Sequence[Any]]:
        """The layout under any override of the plain hooks, and these pieces' tickets there."""
        return self, tickets


@dataclass(frozen=True)
class PlannedLayout(Layout):
    """Merged through the streaming hook. Tickets are indices."""

    slicer: "Slicer"
    plan: Plan | None
    count: int

    def merger(self, context: MergeContext) -> Merger:
        slicer, own = self.slicer, replace(context, plan=self.plan, count=self.count)
        return KeyMerger(type(slicer).__name__, lambda: _checked(slicer._merger(own)), own)


def _checked(merger: Any) -> Merger:
    if not isinstance(merger, Merger):
        raise TypeError(f"_merger must return a Merger, but returned {type(merger).__name__}.")
    return merger


@dataclass(frozen=True)
class HookLayout(Layout):
    """Merged through the plain hook, which may call the built-in one under it.

    Attributes:
        under: The layout for that call, if there is one.
        tickets: Its tickets by piece index, where this layout's own are only indices.
    """

    slicer: "Slicer"
    count: int
    under: Layout | None = None
    tickets: Sequence[Any] | None = None

    def merger(self, context: MergeContext) -> Merger:
        return KeyMerger(type(self.slicer).__name__, lambda: _Collector(self, context), context)

    def beneath(self, tickets: Sequence[Any]) -> tuple[Layout | None, Sequence[Any]]:
        if self.tickets is None:
            return self.under, tickets
        is_aligned = len(self.tickets) == self.count
        return self.under, [self.tickets[index] for index in tickets] if is_aligned else self.tickets


class _Collector(Merger):
    def __init__(self, layout: HookLayout, context: MergeContext) -> None:
        self._layout, self._context = layout, context
        self._tickets: list[Any] = []
        self._values: list[Tensor] = []
        self._weights: dict[int, Any] = {}
        self._is_probe = False

    def add(self, index: Any, value: Tensor) -> None:
        self._tickets.append(index)
        self._values.append(value)
        if isinstance(index, int):
            self._weights[index] = self._context.weight(index)

    def _learn(self, index: Any, value: Tensor) -> None:
        self._is_probe = True
        self.add(index, zeros_like(value))

    def result(self) -> Tensor:
        layout = self._layout
        under, tickets = layout.beneath(self._tickets)
        if under is None and len(self._values) < layout.count:
            raise SlicingError(
                "another slicer skipped pieces, and _unslice_batch cannot be told which. Drop the skip, or "
                "give this slicer the streaming hooks."
            )
        weights = self._weights
        context = replace(self._context, weight=lambda index: weights.get(index, 1.0))
        record = Record(under or PlannedLayout(layout.slicer, None, layout.count), tickets, context, self._is_probe)
        with memory_of(layout.slicer).holding(record=record):
            return layout.slicer._unslice_batch(self._values, self._context.key)


class NestedTicket(NamedTuple):
    outer: Any
    layout: Layout
    inner: Any
    is_last: bool
    weight: float


@dataclass(frozen=True)
class NestedLayout(Layout):
    outer: Layout
    count: int
    outer_levels: Sequence[tuple["Slicer", Plan | None]]

    def merger(self, context: MergeContext) -> Merger:
        averaging = (type(slicer).__name__ for slicer, plan in self.outer_levels if slicer._averages(plan, context.key))
        return _NestedMerger(self.outer, replace(context, weight=equal_weight), next(averaging, context._averaged_by))


class _NestedMerger(Merger):
    """Holds one inner merger at a time. An outer piece whose pieces were all skipped counts as skipped."""

    _borrows = True

    def __init__(self, outer: Layout, context: MergeContext, averaged_by: str | None) -> None:
        self._outer = outer.merger(context)
        # Inner results stay where they were made, since the outer merger is still to work on them.
        self._context = replace(context, _home=None, _averaged_by=averaged_by)
        self._open: tuple[NestedTicket, Merger] | None = None

    def add(self, index: Any, value: Tensor) -> None:
        if self._open is not None and self._open[0].layout is not index.layout:
            self._close()
        if self._open is None:
            self._open = index, index.layout.merger(self._context)
        self._open[1].add(index.inner, value)
        if index.is_last:
            self._close()

    def _close(self) -> None:
        if self._open is not None:
            (ticket, inner), self._open = self._open, None
            self._outer.add(ticket.outer, inner.result())

    def _learn(self, index: Any, value: Tensor) -> None:
        inner = index.layout.merger(self._context)
        inner._learn(index.inner, value)
        self._outer._learn(index.outer, inner.result())

    def result(self) -> Tensor:
        self._close()
        return self._outer.result()
