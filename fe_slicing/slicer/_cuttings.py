"""Cuttings: one slicer at work on one batch."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from fe_slicing import nest
from fe_slicing._files import working_directory
from fe_slicing.backend._places import Place, as_tensor, dtype_of, shape_of
from fe_slicing.backend._registry import refuse_under_tracing
from fe_slicing.config._arguments import Key
from fe_slicing.errors import warn
from fe_slicing.geometry._plan import Plan
from fe_slicing.slicer._layouts import Layout
from fe_slicing.slicer._plans import GridPlan
from fe_slicing.slicer._roles import Role

Data = Mapping[Key, Any]


class Cut(NamedTuple):
    """One piece of one cutting. Its data may be views of the caller's arrays."""

    ticket: Any
    data: dict[Key, Any]
    is_skipped: bool


@dataclass(frozen=True)
class Knife:
    """How to cut.

    Attributes:
        gradients: Whether pieces must stay connected to their arrays for differentiation.
        lazily: Leave the pieces of lazy arrays lazy, because they will be cut again.
        judges: Whether to ask the slicer's `skip` about each piece.
        bound_for: Where the pieces will go, so that their arrays can be sent there slab by slab.
        directory: Where the relative paths of lazy arrays start from.
    """

    gradients: bool = True
    lazily: bool = False
    judges: bool = True
    bound_for: Place | None = None
    directory: str | None = field(default_factory=working_directory)


class Cutting(ABC):
    """The pieces of the keys that one role cuts.

    Attributes:
        layout: Makes the mergers. `layout.count` is the number of pieces.
        plan: Where the pieces lie, if that is known.
    """

    layout: Layout
    plan: Plan | None = None
    has_plain_inner = False

    def __init__(self, role: Role, data: Data, knife: Knife) -> None:
        # `skip` looks at pieces on the host, so that those it leaves out never travel.
        self.role, self.knife = role, knife if role.slicer._fe_skip is None else replace(knife, bound_for=None)
        self.data = {key: data[key] for key in role.cuts if key in data}

    @abstractmethod
    def cuts(self) -> Iterator[Cut]: ...

    def weight(self, ticket: Any) -> float:
        return 1.0 if self.plan is None else self.plan.weight(ticket)

    def levels(self) -> list[tuple[Role, Plan | None]]:
        """The roles that cut, outermost first, each with a plan of its own."""
        return [(self.role, self.plan)]

    def blends(self) -> bool:
        return self.role.slicer._blends(self.plan)

    def check_skippers(self, skippers: Sequence[Any]) -> None:  # noqa: B027 - only a nesting can object.
        """Refuse if these slicers, by skipping some of its pieces, would bend its results."""

    def whole_weight(self) -> float:
        """The weight that one piece would have if it were the whole input."""
        if isinstance(self.plan, GridPlan):
            return math.prod(axis.length for axis in self.plan.axes.values())
        return sum(map(self.weight, range(self.layout.count)))

    @abstractmethod
    def loses_first_axis(self, key: Key) -> bool: ...

    def stand_ins(self) -> Iterator[Data]:
        """Data with the shapes of the pieces, made as cheaply as can be."""
        return (cut.data for cut in self.cuts())

    def _judged(self, ticket: Any, data: dict[Key, Any]) -> Cut:
        skip = self.role.slicer._fe_skip if self.knife.judges else None
        return Cut(ticket, data, skip is not None and _verdict(self.role, skip, next(iter(data.values()))))


def _verdict(role: Role, skip: Callable[[Any], Any], piece: Any) -> bool:
    refuse_under_tracing(f"{role.name}: skip", piece)
    verdict = skip(nest.map_leaves(lambda leaf: Place().put(as_tensor(leaf), private=True), piece))
    if verdict is None or any(length != 1 for length in shape_of(verdict)):
        raise TypeError(f"{role.name}: skip must return one bool, but returned {verdict!r}. Reduce it with all or any.")
    if not isinstance(verdict, bool) and (kind := _kind_of(verdict)) != "bool":
        warn(
            role.slicer,
            "verdict",
            f"{role.name}: skip returned a value of type {kind}, not a bool, so every piece for which it is not 0 is "
            "skipped. Return a comparison, such as piece.sum() == 0.",
        )
    return bool(verdict)


def _kind_of(value: Any) -> str:
    return dtype_of(value) if hasattr(value, "dtype") else type(value).__name__
