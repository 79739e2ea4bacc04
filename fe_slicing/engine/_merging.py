"""Handing each call's outputs to their mergers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from fe_slicing import nest
from fe_slicing.backend._places import Place
from fe_slicing.backend._registry import find
from fe_slicing.config._arguments import Key
from fe_slicing.engine._bundles import Bundle, Joined, apart
from fe_slicing.engine._feed import Group
from fe_slicing.errors import MissingKeyError
from fe_slicing.merge._base import MergeContext, Merger
from fe_slicing.slicer._job import Job
from fe_slicing.slicer._roles import Role


@dataclass(frozen=True)
class WeightOf:
    """The key under which a step reports how much a piece counts in the mean of another key."""

    key: Key


Outputs = Mapping[Any, Bundle]


class _Weights:
    """The weights of the pieces being merged."""

    group: Group | None = None
    outputs: Outputs

    def of(self, role: Role, key: Key, number: int) -> Any:
        group = self.group
        if group is None or number not in group.numbers:
            return 1.0
        position, named = group.numbers.index(number), role.slicer._fe_weight_key
        source = WeightOf(key) if named is None else named
        if source in self.outputs:
            bundle = self.outputs[source]
            return apart(bundle)[position]
        if named is None:
            return group.weight(position)
        if named not in group.job.data:
            present = [name for name in (*self.outputs, *group.job.data) if not isinstance(name, WeightOf)]
            raise MissingKeyError(
                f"weight={named!r} is neither an output nor an input; the keys are {present}. Correct it."
            )
        return group.views(named)[position] if named in group.job.cut_by else group.job.data[named]


class Merging:
    """The mergers of one job. `owner` gives the role that merges a key, or None if the key is not merged."""

    def __init__(
        self,
        job: Job,
        owner: Callable[[Any], Role | None],
        home: Place,
        gradients: bool,
        note: Callable[[Any], None] | None = None,
    ) -> None:
        self._note = note
        self._job, self._owner, self._home, self._gradients = job, owner, home, gradients
        self._mergers: dict[Key, tuple[Merger, int | None]] | None = None
        self._weights = _Weights()

    def _open(self, key: Key, role: Role) -> tuple[Merger, int | None]:
        job = self._job
        layout, position = job.layout_of(role)
        if job.skippers and role.cuts:
            tilings = [level.slicer for level in role.cutters() if level.slicer._fe_tiles]
            for slicer in tilings or job.skippers[:1]:
                slicer._warn_of_fill(key, key in job.cut_by)
        context = MergeContext(
            key=key,
            count=job.count,
            may_skip=bool(job.skippers),
            weight=partial(self._weights.of, role, key),
            _gradients=self._gradients,
            _home=self._home,
            _fill=job.fill_for(key),
            _note=self._note,
        )
        return layout.merger(context), position

    def add(self, group: Group, outputs: Outputs) -> None:
        if self._mergers is None:
            owners = {key: self._owner(key) for key in outputs}
            self._mergers = {key: self._open(key, role) for key, role in owners.items() if role is not None}
        weights = self._weights
        weights.group, weights.outputs = group, outputs
        for key, (merger, position) in self._mergers.items():
            tickets = group.numbers if position is None else group.tickets(position)
            bundle = outputs[key]
            if group.is_probe:
                merger._learn(tickets[0], apart(bundle)[0])
            elif isinstance(bundle, Joined) and isinstance(tickets[0], int) and _is_dense(bundle.value):
                merger._add_group(tickets, bundle.value, bundle.joint.rows)
            else:
                for ticket, value in zip(tickets, apart(bundle), strict=True):
                    merger.add(ticket, value)
        weights.group, weights.outputs = None, {}

    def results(self) -> dict[Key, Any]:
        return {
            key: nest.map_leaves(self._at_home, merger.result()) for key, (merger, _) in (self._mergers or {}).items()
        }

    def _at_home(self, leaf: Any) -> Any:
        backend = find(leaf)
        if backend is not None and backend is not self._home.backend and backend.is_live(leaf, self._gradients):
            return leaf  # Another framework could not carry its gradient.
        return self._home.put(leaf, ours=True)


def _is_dense(value: Any) -> bool:
    return all(find(leaf) is not None for leaf in nest.leaves(value))
