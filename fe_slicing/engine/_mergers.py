"""The mergers of one region: one for each output, made when the first result shows what the outputs are."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np

from fe_slicing import nest
from fe_slicing.backend._places import Place
from fe_slicing.backend._registry import find
from fe_slicing.config._arguments import Key, KeyPath
from fe_slicing.engine._group import Group
from fe_slicing.engine._job import Job
from fe_slicing.engine._outputs import Outputs, rows_each
from fe_slicing.engine._reducing import LooseRows, ValueCheck, check_reduction
from fe_slicing.errors import MissingKeyError
from fe_slicing.geometry._parts import Placement, Region
from fe_slicing.merge._base import MergeContext, Merger, StreamView, in_run
from fe_slicing.merge._nested import blended
from fe_slicing.slicer._keys import KeyedSlicer, skipped_fill
from fe_slicing.slicer._plain import make_merger

_ALL = slice(None)
# For an output key, the name of a slicer that mixes its values, and of one that averages even integers; or None.
Blenders = Callable[[Key], tuple[str | None, str | None]]


class Mergers:
    """Takes the results of the pieces that a region needs, and gives the region's values.

    Args:
        job: The job.
        owners: The slicer that merges each output. Other outputs are passed over.
        region: The cells to merge.
        home: Where the values go, if not where the first cut input is.
        blenders: If this job is the model of another, names the slicers there that go on to mix each output.
        orders: What SourceUnslicers have chosen in other regions of the same sweep.

    Attributes:
        by_key: Each output's merger. It is empty until a result has been added.
        holes: By index, the cells with no data in each piece that has been added, if the job looks for those.
    """

    def __init__(
        self,
        job: Job,
        owners: Mapping[Key, KeyedSlicer],
        region: Region = (),
        home: Place | None = None,
        blenders: Blenders | None = None,
        orders: dict[KeyPath, Any] | None = None,
    ) -> None:
        self._job, self._owners, self._region, self._blenders = job, owners, region, blenders
        self._home, self._orders = home or job.place, orders
        self.by_key: dict[Key, Merger] = {}
        self.holes: dict[int, Any] = {}
        self._checks: dict[Key, ValueCheck] = {}
        self._loose: LooseRows | None = None
        self._in_hand: list[Any] = []  # The group being merged and its outputs, for the weights of a mean.

    def open(
        self,
        key: Key,
        note: Callable[[KeyPath, Placement], Any] | None = None,
        may_skip: bool = False,
        view: StreamView | None = None,
    ) -> Merger:
        """A new merger for one output.

        `note` is for a trial merge, which learns how the output is laid out. `view` is for a merger that lasts through
        a whole stream.
        """
        job, owner = self._job, self._owners[key]
        context = MergeContext(
            key=key,
            count=len(job.plans[0]),
            may_skip=may_skip or job.may_skip,
            weight=partial(_weight, self._in_hand, owner.declared.weight_key, key),
            fill=skipped_fill(job.skippers, key),
            gradients=job.reading.gradients,
        )
        resizing = partial(job.cutters[0].resizing, job.plans[0])
        memo = job.memo if owner.streams and not owner.has_own_merger and not self._region else None
        known = {"home": self._home, "region": self._region, "note": note, "resizing": resizing, "memo": memo}
        known |= {"orders": self._orders, "offset": job.offset[1], "view": view}
        context = in_run(
            context, job.plans[0], has_nodata=job.nodata is not None, has_skippers=bool(job.skippers), **known
        )
        if self._blenders is not None:
            context = blended(context, *self._blenders(key))
        if (number := job.numbers.get(owner)) is not None:
            return make_merger(job.cutters[number], job.plans[number], context)
        merger = make_merger(owner, None, context)
        if check := check_reduction(owner, key, list(zip(job.cutters, job.plans, strict=True)), job.slicers):
            self._checks[key] = check
        return merger

    def add(self, group: Group, outputs: Outputs, members: slice = _ALL) -> None:
        """Merge the results of a group, or of some consecutive members of it."""
        if not self.by_key:
            self.by_key = {key: self.open(key) for key in outputs.keys if key in self._owners}
            if len(self.by_key) > 1:
                self._loose = LooseRows({key: self._owners[key] for key in self.by_key})
        self._in_hand[:] = group, outputs
        indices = group.indices[members]
        if self._job.nodata is not None and not group.is_skipped:
            self.holes.update(zip(indices, map(group.holes, range(len(group))[members]), strict=True))
        for key, check in () if group.is_skipped else self._checks.items():
            for index, value in zip(indices, group.apart(outputs, key)[members], strict=True):
                check(index, value)
        for key, merger in self.by_key.items():
            if group.is_skipped:
                merger.all_skipped(indices[0], group.apart(outputs, key)[0])
            elif len(indices) == 1 and key in outputs.apart:
                merger.add(indices[0], outputs.apart[key][members][0])
            elif key in outputs.joined and all(map(find, nest.leaves(value := outputs.joined[key]))):
                rows = rows_each(value, len(group.indices), group.stacks)
                if len(indices) < len(group.indices):
                    unit = 1 if rows is None else rows
                    value = nest.map_leaves(itemgetter(slice(members.start * unit, members.stop * unit)), value)
                merger.add_group(indices, value, rows)
            else:
                for index, value in zip(indices, group.apart(outputs, key)[members], strict=True):
                    merger.add(index, value)
        self._in_hand.clear()
        if self._loose is not None and self._loose.pairs and not group.is_skipped:
            self._loose.note(partial(group.apart, outputs))

    def results(self) -> dict[Key, Any]:
        """Each output's values; or nothing, if no piece of the region has run."""
        results = {
            key: nest.map_leaves(
                self.entry_at_home if self._owners[key].takes_records else self.at_home, merger.result()
            )
            for key, merger in self.by_key.items()
        }
        if self._loose is not None:
            self._loose.check(results)
        return results

    def entry_at_home(self, leaf: Any) -> Any:
        """`at_home` for an entry of a record. An empty array of masks stays NumPy: TensorFlow would make it text."""
        return leaf if isinstance(leaf, np.ndarray) and leaf.dtype == object and not leaf.size else self.at_home(leaf)

    def at_home(self, leaf: Any) -> Any:
        backend, home = find(leaf), self._home
        if backend is not None and backend is not home.backend and backend.is_live(leaf, self._job.reading.gradients):
            return leaf  # Another framework could not carry its gradient.
        return home.put(leaf, ours=True)


def _weight(in_hand: Sequence[Any], named: Key | None, key: Key, index: int) -> Any:
    """How much a piece of the group in hand counts in the mean of `key`. `named` is the key that says so, if any."""
    if not in_hand or index not in in_hand[0].indices:
        return 1.0
    group, outputs = in_hand
    member = group.indices.index(index)
    if named is None:
        return outputs.weights[key][member] if key in outputs.weights else group.weight(member)
    if named in outputs.keys:
        return group.apart(outputs, named)[member]
    if named not in group.job.data:
        raise MissingKeyError(
            f"weight={named!r} is neither an output nor an input; the keys are {[*outputs.keys, *group.job.data]}. "
            "Correct it."
        )
    return group.view(named, member) if named in group.job.cut_by else group.job.data[named]


def outer_blenders(job: Job, further: Blenders | None, key: Key) -> tuple[str | None, str | None]:
    """The `Blenders` of a job whose model is itself a sliced function. `further` are those of the next job out.

    The inner function refuses to have its labels or gaps blended, as the inner level of a NestedSlicer does. Plugins
    do not count here, since an inner `sliced` is the documented way to give a plugin's merger gaps.
    """
    takers = sorted((own for own in job.slicers if own.takes_the_rest), key=lambda own: own.can_cut)
    owner = next(iter([own for own in job.slicers if key in own.merges] or takers), None)
    mixing, averaging = (None, None) if further is None else further(key)
    if owner not in job.numbers:
        return mixing, averaging
    own = job.cutters[job.numbers[owner]].blenders(job.plans[job.numbers[owner]], key, with_plugins=False)
    return own[0] or mixing, own[1] or averaging
