"""Cutting through the plain hooks, which make all the pieces at once."""

from collections.abc import Iterator, Sequence
from typing import Any

from fe_slicing import nest
from fe_slicing.backend._places import in_memory, shape_of
from fe_slicing.config._arguments import Key
from fe_slicing.errors import SlicingError
from fe_slicing.geometry._grid import Grid
from fe_slicing.slicer import _hooks as hooks
from fe_slicing.slicer._cuttings import Cut, Cutting, Data, Knife
from fe_slicing.slicer._layouts import HookLayout, PlannedLayout
from fe_slicing.slicer._memory import Record, memory_of
from fe_slicing.slicer._planned import labelled_leaves, looks_like_row, plan_for
from fe_slicing.slicer._roles import Role


class PlainCutting(Cutting):
    def __init__(self, role: Role, data: Data, knife: Knife, level: str) -> None:
        super().__init__(role, data, knife)
        memory = memory_of(role.slicer)
        with memory.holding(record=None, key=None, role=role):
            self._columns = self._by_batches() if level == hooks.BATCHES else self._by_leaves()
            record = memory.record  # Left by the built-in hook, if the override called it.
        count = len(next(iter(self._columns.values())))
        self.record = record = record or self._record_from_shapes(count)
        self.layout = (
            HookLayout(role.slicer, count, record.layout, record.tickets) if record else HookLayout(role.slicer, count)
        )
        plan = getattr(record and record.layout, "plan", None)
        if plan is not None and len(plan) == count and self._has_shapes_of(plan):
            self.plan = plan

    def _by_leaves(self) -> dict[Key, list[Any]]:
        slicer = self.role.slicer
        pieces: dict[str, list[Any]] = {}
        for key, label, leaf in labelled_leaves(self.data):
            memory_of(slicer).key = key
            pieces[label] = self._listed("_slice_batch", label, slicer._slice_batch(leaf))
        counts = {label: len(found) for label, found in pieces.items()}
        if len(set(counts.values())) != 1:
            raise SlicingError(
                f"{self.role.name}: its keys must give equal numbers of pieces, but gave {counts}. Make their "
                "lengths agree on the cut axes."
            )
        count = next(iter(counts.values()))
        columns = {}
        for key, value in self.data.items():
            structure = nest.Structure(value)
            per_leaf = [pieces.get(label, [None] * count) for label in structure.paths(repr(key))]
            columns[key] = [structure.build(leaves) for leaves in zip(*per_leaf, strict=True)]
        return columns

    def _by_batches(self) -> dict[Key, list[Any]]:
        rows = self._listed(
            "slice_batches", str(list(self.data)), self.role.slicer.slice_batches(tuple(self.data.values()))
        )
        if any(not isinstance(row, tuple | list) or len(row) != len(self.data) for row in rows):
            raise TypeError(
                f"{self.role.name}: slice_batches must return, for each piece, a tuple with one entry per key."
            )
        return {key: [row[position] for row in rows] for position, key in enumerate(self.data)}

    def _listed(self, hook: str, label: str, pieces: Any) -> list[Any]:
        if not isinstance(pieces, Sequence | Iterator):
            raise TypeError(
                f"{self.role.name}, key {label}: {hook} must return a list, but returned {type(pieces).__name__}."
            )
        if not (found := list(pieces)):
            raise SlicingError(f"{self.role.name}, key {label}: {hook} returned no pieces. Leave out empty batches.")
        return found

    def _record_from_shapes(self, count: int) -> Record | None:
        if not hooks.can_plan(self.role.slicer) or self.role.levels:
            return None
        try:
            plan = plan_for(self.role, self.data)
        except SlicingError:  # The override takes inputs that the class under it would not.
            return None
        return Record(PlannedLayout(self.role.slicer, plan, len(plan)), range(len(plan)))

    def _has_shapes_of(self, plan: Any) -> bool:
        pieces = next(iter(self._columns.values()))
        if not isinstance(plan, Grid):
            return True
        shape = shape_of(nest.leaves(next(iter(self.data.values())))[0])
        return all(shape_of(nest.leaves(piece)[0]) == plan.piece_shape(shape, i) for i, piece in enumerate(pieces))

    def cuts(self) -> Iterator[Cut]:
        for index in range(self.layout.count):
            yield self._judged(
                index,
                {key: nest.map_leaves(in_memory, column[index]) for key, column in self._columns.items()},
            )

    def loses_first_axis(self, key: Key) -> bool:
        if isinstance(self.plan, Grid):
            return 0 in self.plan.dropped
        return looks_like_row(nest.leaves(self.data[key])[0], nest.leaves(self._columns[key][0])[0])
