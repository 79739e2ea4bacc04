"""The outputs that are maps: merging each step's cells, and holding them back while a later piece may change them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from fe_slicing import nest
from fe_slicing.backend import _dtypes as dtypes
from fe_slicing.backend._base import Tensor
from fe_slicing.backend._places import along, dtype_of, shape_of
from fe_slicing.backend._registry import find
from fe_slicing.config._arguments import Key, KeyPath
from fe_slicing.engine import _marking as marking
from fe_slicing.engine._mergers import Mergers
from fe_slicing.engine._wrapping import axes_in_input
from fe_slicing.errors import SlicingError, blaming
from fe_slicing.geometry._halos import HaloAxis
from fe_slicing.geometry._nested import touching
from fe_slicing.slicer._keys import KeyedSlicer
from fe_slicing.slicer._options import as_written
from fe_slicing.store._splits import levels_and_splits, refusal
from fe_slicing.store._targets import TrialMerge, by_name, path_of
from fe_slicing.streams._feed import joined, workable
from fe_slicing.streams._results import Results
from fe_slicing.streams._segments import Segment


@dataclass
class _Array:
    """One array of the outputs.

    Attributes:
        axis: Where the stream's axis lies in it.
        step: Its cells for each step.
        is_grid: Whether it has a cell for each piece, which no other piece can change.
        waiting: Its cells that have been merged and not yet given.
        given: How many cells have been given.
    """

    axis: int
    step: int
    is_grid: bool
    waiting: Tensor
    given: int = 0

    def rows(self, x: Tensor, start: int | None, stop: int | None) -> Tensor:
        return x[along(self.axis, slice(start, stop))]


class Cells:
    """Gives the cells of the outputs in `owners` as they become final. Make it once the first pieces have run."""

    def __init__(self, segment: Segment, results: Results, owners: Mapping[Key, KeyedSlicer]) -> None:
        job, route, sample = segment.job, segment.route, results.sample
        self._results, self._model, self._pace = results, replace(results.model, owners=owners), route.pace
        paths = {path_of(name): owners[path_of(name)[0]] for name in by_name({k: sample.values[k] for k in owners})}
        levels, splits = levels_and_splits(job, paths, 4, "stream")
        splits = [split for split in splits if (split.level, split.number) == (route.level, route.number)]
        if not splits or (splits[0].overlaps and isinstance(segment.axis, HaloAxis)):
            raise refusal(levels[route.level].slicer, "stream")
        self._overlaps, self._home = [level.overlaps for level in levels], job.place
        region = segment.region(range(sample.step, sample.step + 1), self._overlaps)
        group, _ = sample.as_group(segment, is_skipped=not list(results.of([sample.step])))
        self.arrays: dict[KeyPath, _Array] = {}
        self._structures: dict[Key, nest.Structure] = {}
        for key, owner in owners.items():
            _refuse_objects(owner, key, sample.values[key])
            trial = TrialMerge(
                Mergers(job, owners, region), key, group, sample.values[key], touching(job.plans[0], region)
            )
            self._structures[key] = nest.Structure(trial.values)
            for name, leaf in by_name({key: trial.values}).items():
                if (target := trial.target(name, leaf, levels, splits, 0)).renumbers:
                    raise refusal(owner, "stream")
                [(axis, _, step, _)], path = target.tracks, path_of(name)
                is_grid = levels[route.level].slicer.declared.makes_grid(path)
                self.arrays[path] = _Array(axis, step, is_grid, workable(leaf)[along(axis, slice(0, 0))])

    @property
    def first_open(self) -> int:
        """The first step that owns a cell which has not been given."""
        return min(array.given // array.step for array in self.arrays.values())

    def merge(self, segment: Segment, steps: range) -> None:
        """Merge the cells that these steps own. They replace any that wait from the same steps."""
        job, region = segment.job, segment.region(steps, self._overlaps)
        mergers, needed = self._model.mergers(job, region), set(touching(job.plans[0], region))
        lead = self._pace.lead * self._overlaps[segment.route.level]
        near = range(max(segment.steps.start, steps.start - lead), steps.stop)
        groups = (result.as_group(segment) for result in self._results.of(near))
        by_index = {group.indices[0]: (group, outputs) for group, outputs in groups if group.indices[0] in needed}
        for group, outputs in map(by_index.__getitem__, sorted(by_index)):
            mergers.add(group, outputs)
        if not by_index:
            mergers.add(*self._results.stand_in(segment, steps.start))
        for name, values in by_name(mergers.results()).items():
            array, values = self.arrays[path := path_of(name)], workable(values)
            if job.nodata is not None:
                values = self._marked(segment, steps, mergers, path, values)
            self._check(name, array, values)
            earlier = steps.start * array.step - array.given
            kept, new = array.rows(array.waiting, 0, max(0, earlier)), array.rows(values, max(0, -earlier), None)
            array.waiting = joined(array.axis, [kept, new]) if earlier > 0 else new

    def _check(self, name: Any, array: _Array, values: Tensor) -> None:
        forms = [(shape_of(array.rows(x, 0, 0)), dtype_of(x)) for x in (array.waiting, values)]
        if forms[0] != forms[1]:
            raise SlicingError(
                f"The output {name!r} has shape {shape_of(values)} and dtype {dtype_of(values)} here, but earlier "
                f"cells had {forms[0][0]} and {forms[0][1]}. Return the same channels and dtype for every piece."
            )

    def _marked(self, segment: Segment, steps: range, mergers: Mergers, path: KeyPath, values: Tensor) -> Tensor:
        """The values with the nodata value where the input has none."""
        job, array, owner = segment.job, self.arrays[path], self._model.owners[path[0]]
        shape, region = list(shape_of(values)), [slice(None)] * len(shape_of(values))
        start = segment.local(steps).start * array.step
        region[array.axis] = slice(start, stop := start + shape[array.axis])
        if steps.stop < segment.steps.stop:
            covered = segment.axis.length - sum(getattr(segment.axis, "lost", ()))
            stop = len(segment.steps) if array.is_grid else covered * array.step // self._pace.step
        shape[array.axis] = stop
        if (axes := axes_in_input(job, owner, path, tuple(shape))) is None:
            return values
        with blaming(f"{owner.name}, key {as_written(path)!r}"):
            marker = marking.marker_for(job, owner, path, dtype_of(values), tuple(shape))
            return marking.marked(values, marking.holes_at(job, mergers.holes.values(), axes, tuple(region)), marker)

    def take(self, stop: int | None) -> tuple[dict[Key, Any], bool]:
        """The waiting cells that lie before the input's cell `stop`, or all; and whether there are any."""
        found, has_cells = {}, False
        for path, array in self.arrays.items():
            count = shape_of(array.waiting)[array.axis]
            if stop is not None and not array.is_grid:
                count = max(0, min(count, stop * array.step // self._pace.step - array.given))
            found[path], array.waiting = array.rows(array.waiting, 0, count), array.rows(array.waiting, count, None)
            array.given += count
            has_cells |= count > 0
        if not has_cells and len(self._model.owners) == len(self._results.model.owners):
            return {}, False
        return {
            key: structure.build(self._given(found.get((key, *steps))) for steps in structure.steps())
            for key, structure in self._structures.items()
        }, has_cells

    def _given(self, values: Tensor) -> Tensor:
        """A copy, so that the caller may keep a few cells without keeping the rest."""
        return self._home.put(values, private=True)


def _is_numbers(leaf: Any) -> bool:
    return isinstance(leaf, int | float) if find(leaf) is None else dtypes.kind(dtype_of(leaf)) != "O"


def _refuse_objects(owner: KeyedSlicer, key: Key, value: Any) -> None:
    if not all(leaf is None or _is_numbers(leaf) for leaf in nest.leaves(value)):
        raise SlicingError(
            f"{owner.name}: stream joins arrays of numbers, but the output {key!r} is not one. For lists or text, add "
            "a ConcatUnslicer or a StackUnslicer."
        )
