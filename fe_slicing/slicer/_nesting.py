"""Choosing the cutting for a role, and the cutting that runs one role on each piece of another."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fe_slicing import nest
from fe_slicing.backend._places import in_memory, shape_of
from fe_slicing.config._arguments import Key
from fe_slicing.errors import SlicingError, blame
from fe_slicing.geometry._composed import ComposedPlan
from fe_slicing.geometry._plan import MOST_PIECES, Plan, check_count
from fe_slicing.slicer import _hooks as hooks
from fe_slicing.slicer._cuttings import Cut, Cutting, Data, Knife
from fe_slicing.slicer._layouts import HookLayout, NestedLayout, NestedTicket
from fe_slicing.slicer._plain import PlainCutting
from fe_slicing.slicer._planned import PlannedCutting
from fe_slicing.slicer._roles import Role


def cutting_for(role: Role, data: Data, knife: Knife) -> Cutting:
    level = hooks.cut_level(role.slicer)
    if level in (hooks.PLAIN, hooks.BATCHES):
        return PlainCutting(role, data, knife, level)
    cutting = streaming_cutting(role, data, knife)
    if hooks.merge_level(role.slicer) == hooks.PLAIN:
        cutting.layout = HookLayout(role.slicer, cutting.layout.count, cutting.layout)
    return cutting


def streaming_cutting(role: Role, data: Data, knife: Knife) -> Cutting:
    """The cutting that the class under any override of the plain hooks would make."""
    levels = [level for level in role.levels if any(key in data for key in level.cuts)]
    if len(levels) == 2:
        return NestedCutting(role, data, knife)
    return cutting_for(levels[0], data, knife) if levels else PlannedCutting(role, data, knife)


class NestedCutting(Cutting):
    def __init__(self, role: Role, data: Data, knife: Knife) -> None:
        super().__init__(role, data, knife)
        outer, self._inner_role = role.levels
        self._outer = cutting_for(outer, self.data, replace(knife, lazily=True))
        self.has_plain_inner = self._outer.has_plain_inner or not _plans_by_shape(self._inner_role)
        self._counts, plans = self._survey()
        self.layout = NestedLayout(
            self._outer.layout, int(self._counts.sum()), [(role.slicer, plan) for role, plan in self._outer.levels()]
        )
        if self._outer.plan is not None and all(plan is not None for plan in plans):
            self.plan = ComposedPlan(self._outer.plan, plans)

    def _inner(self, piece: Data) -> Cutting:
        return cutting_for(self._inner_role, {**self.data, **piece}, self.knife)

    def _survey(self) -> tuple[np.ndarray, list[Any]]:
        """Plan every outer piece before the model runs. Equal shapes share a plan."""
        by_shape = _plans_by_shape(self._inner_role)
        seen: dict[Any, tuple[int, Plan | None]] = {}
        found, last, total = [], None, 0
        for piece in self._outer.stand_ins() if by_shape else (cut.data for cut in self._outer.cuts()):
            if piece is not last:
                last, shapes = piece, tuple(shape_of(leaf) for leaf in nest.leaves(dict(piece)))
                if shapes not in seen or not by_shape:
                    self._sample = self._inner(piece)
                    seen[shapes] = self._sample.layout.count, self._sample.plan
            found.append(seen[shapes])
            total += seen[shapes][0]
            estimate = total * self._outer.layout.count // len(found)
            self._check_count(estimate if estimate > 2 * MOST_PIECES else total)
        return np.array([count for count, _ in found]), [plan for _, plan in found]

    def _check_count(self, count: int) -> None:
        try:
            check_count(count)
        except SlicingError as error:
            blame(error, self.role.name)
            raise

    def cuts(self) -> Iterator[Cut]:
        for count, outer in zip(self._counts, self._outer.cuts(), strict=True):
            inner = self._inner(outer.data)
            if inner.layout.count != count:
                raise SlicingError(
                    f"{inner.role.name} cut one piece into {count} and then into {inner.layout.count}. "
                    "Inside a NestedSlicer, the number of pieces must be repeatable."
                )
            passed = {
                key: value if self.knife.lazily else nest.map_leaves(in_memory, value)
                for key, value in outer.data.items()
                if key not in inner.data
            }
            unit = self._outer.weight(outer.ticket) / inner.whole_weight()
            for number, cut in enumerate(inner.cuts(), 1):
                ticket = NestedTicket(
                    outer.ticket, inner.layout, cut.ticket, number == count, unit * inner.weight(cut.ticket)
                )
                yield Cut(ticket, {**passed, **cut.data}, outer.is_skipped or cut.is_skipped)

    def weight(self, ticket: Any) -> float:
        return ticket.weight

    def levels(self) -> list[tuple[Role, Plan | None]]:
        return [*self._outer.levels(), *self._sample.levels()]

    def blends(self) -> bool:
        return self._outer.blends() or self._sample.blends()

    def check_skippers(self, skippers: Sequence[Any]) -> None:
        outer = [level.slicer for level in self._outer.role.flattened()]
        others = [slicer for slicer in skippers if not any(slicer is own for own in outer)]
        if others and self._outer.blends():
            raise SlicingError(
                f"NestedSlicer: {type(others[0]).__name__} skips inner pieces, and the outer "
                f"{self._outer.role.name} would blend their fill into cells that were computed. Give skip to the "
                "outer level, or swap the levels."
            )
        self._outer.check_skippers(skippers)
        self._sample.check_skippers(others)

    def whole_weight(self) -> float:
        return self._outer.whole_weight()

    def loses_first_axis(self, key: Key) -> bool:
        return any(key in level.data and level.loses_first_axis(key) for level in (self._outer, self._sample))


def _plans_by_shape(role: Role) -> bool:
    return all(hooks.cut_level(level.slicer) == hooks.STREAMING for level in role.flattened())
