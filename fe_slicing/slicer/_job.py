"""A job: several slicers side by side on one batch."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from fe_slicing.config._arguments import Key
from fe_slicing.errors import MissingKeyError, SlicingError
from fe_slicing.slicer import _hooks as hooks
from fe_slicing.slicer._cuttings import Cutting, Data, Knife
from fe_slicing.slicer._layouts import HookLayout, Layout, PlannedLayout
from fe_slicing.slicer._nesting import cutting_for
from fe_slicing.slicer._pairing import warn_of_drift
from fe_slicing.slicer._roles import Role


class Piece(NamedTuple):
    """What goes into one call. `tickets` has one entry for each cutting."""

    number: int
    tickets: tuple[Any, ...]
    data: dict[Key, Any]
    is_skipped: bool


def require_keys(role: Role, keys: Sequence[Key], data: Data) -> None:
    if missing := [key for key in keys if key not in data]:
        raise MissingKeyError(
            f"{role.name}: the key {missing[0]!r} is to be sliced, but the keys present are {list(data)}. "
            "Correct `slice`, or add that key."
        )


def layout_without_cutting(role: Role, count: int) -> Layout:
    is_plain = hooks.merge_level(role.slicer) == hooks.PLAIN
    planned = PlannedLayout(role.slicer, None, count)
    return HookLayout(role.slicer, count, planned) if is_plain else planned


class Job:
    """Roles whose keys are all absent from `data` cut nothing. At least one role must cut."""

    def __init__(self, roles: Sequence[Role], data: Data, knife: Knife) -> None:
        self.roles, self.data = roles, data
        # Where only one level of a nesting cuts, the cutting's own role is that level.
        self._cutters = [role for role in roles if any(key in data for key in role.cuts)]
        self.cuttings = [cutting_for(role, data, knife) for role in self._cutters]
        counts = [cutting.layout.count for cutting in self.cuttings]
        if len(set(counts)) > 1:
            made = ", ".join(f"{c.role.name} cuts {list(c.data)} into {c.layout.count}" for c in self.cuttings)
            raise SlicingError(
                f"Slicers in one list run side by side and must make equal numbers of pieces, but {made}. "
                "Adjust their sizes, or use NestedSlicer to run one inside the other."
            )
        self.count = counts[0]
        for one, other in itertools.combinations(self.cuttings, 2):
            warn_of_drift(one.levels(), other.levels())
        self.cut_by: dict[Key, Cutting] = {key: cutting for cutting in self.cuttings for key in cutting.data}
        self.skippers = [
            level.slicer
            for cutting in self.cuttings
            for level in cutting.role.flattened()
            if level.slicer._fe_skip is not None
        ]
        for role, cutting in zip(self._cutters, self.cuttings, strict=True):
            cutting.check_skippers(self.skippers)
            role.slicer.minibatch_size = self.count

    def pieces(self) -> Iterator[Piece]:
        if len(self.cuttings) == 1:
            for number, (ticket, data, is_skipped) in enumerate(self.cuttings[0].cuts()):
                yield Piece(number, (ticket,), data, is_skipped)
            return
        for number, cuts in enumerate(zip(*(cutting.cuts() for cutting in self.cuttings), strict=True)):
            data = {key: value for cut in cuts for key, value in cut.data.items()}
            yield Piece(number, tuple(cut.ticket for cut in cuts), data, any(cut.is_skipped for cut in cuts))

    def layout_of(self, role: Role) -> tuple[Layout, int | None]:
        """A role's layout, and which of a piece's tickets it goes by. None stands for the piece's number."""
        for position, cutter in enumerate(self._cutters):
            if cutter is role:
                return self.cuttings[position].layout, position
        return layout_without_cutting(role, self.count), None

    def fill_for(self, key: Key) -> Any:
        """What stands in for a skipped piece in an output whose own slicer has no say in that."""
        return self.skippers[0]._fill_for(key) if self.skippers else 0
