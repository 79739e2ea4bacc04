"""Calling the user's function on one group after another, and putting its outputs in the form that a sweep takes."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from fe_slicing import nest
from fe_slicing.backend import _registry as registry
from fe_slicing.backend._gradients import differentiable, recomputed
from fe_slicing.backend._left_in_training import TrainingMode
from fe_slicing.backend._places import Place, is_tensor_like, shape_of
from fe_slicing.config._arguments import Key
from fe_slicing.engine._carry import Carried
from fe_slicing.engine._devices import sending
from fe_slicing.engine._group import Group, Prepared
from fe_slicing.engine._job import Job
from fe_slicing.engine._keys import OutputKeys, owners_of
from fe_slicing.engine._lists import refuse_lists_of_samples
from fe_slicing.engine._outputs import Outputs, check_rows, joined, split_records
from fe_slicing.engine._pieces import Pieces
from fe_slicing.engine._state import ModelState, refuse_state
from fe_slicing.errors import SlicingError, collecting_warnings, settled
from fe_slicing.slicer._keys import KeyedSlicer, mask_keys

_STATELESS = "the model keeps no state"


def apply(fn: Callable[..., Any], data: Mapping[Key, Any]) -> Any:
    if len(data) == 1 and 0 in data:
        return fn(data[0])
    args = [value for key, value in data.items() if isinstance(key, int)]
    return fn(*args, **{key: value for key, value in data.items() if isinstance(key, str)})


def lender(place: Place, value: Any) -> Callable[[], Any]:
    """A function that gives each call a safe copy, or a read-only view, of an uncut argument's tensors."""
    structure = nest.Structure(value)
    leaves = nest.leaves(value)
    if not any(map(is_tensor_like, leaves)):
        return lambda: value
    lenders = [place.lender(leaf) for leaf in leaves]
    return lambda: structure.build([lend() for lend in lenders])


class Site(NamedTuple):
    """The function for one device.

    Attributes:
        fn: The user's function or a copy of it, ready to call.
        device: Where it runs, if `device` is a list; otherwise an empty Place.
        training: Refuses layers that are in training mode.
    """

    fn: Callable[..., Any]
    device: Place
    training: TrainingMode


class Call:
    """Calls the function on one group after another of a job.

    Args:
        function: The Function, for its options.
        joins: Whether the function gets a group's pieces joined.
        sites: One for each device. The calling thread uses only the first.
        is_trial: Whether this makes extra calls for a check.

    Attributes:
        fn: The function for the first device.
        owners: The slicer that merges each output, once the first call has returned.
        keys: How the outputs get their keys, likewise.
        may_try: Whether checks may make trials. In training mode, a trial would change running statistics.
    """

    keys: OutputKeys

    def __init__(self, function: Any, job: Job, joins: bool, sites: Sequence[Site], is_trial: bool = False) -> None:
        self._function, self._job, self._place, self._joins = function, job, function.place(), joins
        self.fn, self._sites, self._lanes = sites[0].fn, sites, itertools.cycle(range(len(sites)))
        self._is_trial, self.may_try = is_trial, not is_trial and not sites[0].training.is_on
        masks = mask_keys(job.slicers) if job.skippers else ()
        data = {key: value for key, value in job.given.items() if key not in masks}
        uncut = {key: value for key, value in data.items() if key not in job.cut_by}
        for key in function.per_sample:
            if key not in uncut:
                raise SlicingError(
                    f"per_sample names {key!r}, but the uncut arguments are {list(uncut)}. Name only those."
                )
        self._uncut: list[dict[Key, Callable[[], Any]]] = []
        for site in sites:
            place = replace(self._place, device=site.device.device) if self._uncut else self._place
            self._uncut.append(dict(zip(uncut, map(partial(lender, place), uncut.values()), strict=True)))
        self._gaps: dict[Key, Any] = dict.fromkeys([*data, *([] if function.origin is None else [function.origin])])
        self._cut = [key for key in self._gaps if key not in uncut]
        self._appliers = list(map(self._applier, sites))
        self._carried = Carried(function.carry, self._place) if job.carries else None
        self._state = ModelState(sites[0].fn) if sites[1:] and _STATELESS not in settled(function) else None
        self.owners: dict[Key, KeyedSlicer] = {}
        self._records: list[Key] = []
        self._copiers: dict[Key, Callable[[Any], Any]] = {}
        self._bare_type: type | None = None  # Set if the output is one tensor, so that later ones skip the checks.

    def _applier(self, site: Site) -> Callable[[Any], Any]:
        call: Callable[[Any], Any] = partial(apply, site.fn)
        if self._is_trial:
            return call
        call = site.training.guarded(call)
        return partial(recomputed, call) if self._function.recompute and self._job.reading.gradients else call

    def __call__(self, group: Group) -> Outputs:
        if self._function.pad_calls:
            return self._prepared(group, 0).run()
        return self._outputs(group, self._called, group, self._pieces(group))

    def trial(self, group: Group, joins: bool) -> Outputs:
        """An extra call for a check, which leaves no trace in the sweep."""
        with differentiable(False), collecting_warnings():
            return self._for_trial(joins or self._function.pad_calls)(group)

    def _for_trial(self, joins: bool) -> "Call":
        return Call(self._function, self._job, joins, self._sites[:1], is_trial=True)

    def prepare(self, group: Group) -> Prepared:
        """Read a group, for the device whose turn it is."""
        return self._prepared(group, next(self._lanes))

    def _prepared(self, group: Group, lane: int) -> Prepared:
        size = self._function.slices_per_call
        if self._function.pad_calls and len(group) < size:
            return self._prepared(group.padded(size), lane).for_first(len(group), size)
        if not lane:
            return Prepared(partial(self._called, group, self._pieces(group)), partial(self._outputs, group))
        arriving = [sending(self._pieces(group), self._sites[lane].device)]
        return Prepared(lambda: self._called(group, arriving.pop()(), lane), partial(self._outputs, group), lane)

    def _pieces(self, group: Group) -> dict[Key, Any]:
        """The arguments in order, with a gap for each uncut one."""
        arguments = self._gaps.copy()
        for key in self._cut:
            if self._joins:
                arguments[key] = group.joined(key, self._place)
                continue
            if key not in self._copiers:
                self._copiers[key] = group.copier(key, self._place)
            arguments[key] = self._copiers[key](group.view(key, 0))
        return arguments

    def _called(self, group: Group, arguments: dict[Key, Any], lane: int = 0) -> Any:
        for key, lend in self._uncut[lane].items():
            is_repeated = self._joins and key in self._function.per_sample
            arguments[key] = _repeated(key, lend(), group) if is_repeated else lend()
        try:
            if self._carried is None:
                return self._appliers[lane](arguments)
            # A skipped piece runs only to show the shapes, so it must not change the state.
            carried = Carried(self._function.carry, self._place) if group.is_skipped else self._carried
            return carried.run(self._appliers[lane], arguments)
        except Exception as error:
            self._note_device(error, self._sites[lane])
            raise
        finally:
            arguments.clear()  # This call is held until its result is merged.

    def _note_device(self, error: Exception, site: Site) -> None:
        if len(self._sites) == 1:
            own, given = Place.for_model(site.fn).device, self._place.device
            if own is not None and given is not None and str(own).partition(":")[0] != str(given).partition(":")[0]:
                error.add_note(
                    f"fe_slicing: The pieces went to {given}, and the model is on {own}. Move the model there; or give "
                    "device a list, and each device gets a copy."
                )
            return
        note = f"fe_slicing: This call ran on {site.device.device}."
        if all(own.fn is site.fn for own in self._sites) and site.device.backend.name == "torch":  # type: ignore[union-attr]
            note += " A torch module is copied to each device, but a function that calls one is not."
        error.add_note(note)

    def _outputs(self, group: Group, call: Callable[..., Any], *args: Any) -> Outputs:
        try:
            output = call(*args)
        except Exception as error:
            if self.owners:
                self._note_smaller_call(error, group)
            raise
        if type(output) is self._bare_type:
            return Outputs({0: [output]}, {}, {})
        if not self.owners:
            self._first(group, output)
        if (found := self.keys.of(output)).keys() != self.owners.keys():
            raise SlicingError(
                f"Expected the outputs {list(self.owners)}, like the first piece, but got {list(found)}. Return "
                "the same for every piece."
            )
        if not self._joins:
            return Outputs({key: [value] for key, value in found.items()}, {}, {})
        rows, apart = group.rows(group.job.first_key), {}
        for key in self._records:
            name = f"{self.owners[key].name}: the output {key!r}"
            apart[key] = split_records(found.pop(key), len(group), group.job.data[group.job.first_key], rows, name)
        for key, value in found.items():
            check_rows(value, len(group), rows, self._row_scales[key], f"{self.owners[key].name}: the output {key!r}")
        return Outputs(apart, found, {})

    def _note_smaller_call(self, error: Exception, group: Group) -> None:
        size, pieces = self._function.slices_per_call, len(group)
        if isinstance(size, int) and pieces < size:
            error.add_note(
                f"fe_slicing: This call had {pieces} pieces, not {size}. For a model with a fixed batch, pass "
                "pad_calls=True."
            )
        elif group.shape(group.job.first_key)[:1] != self._first_rows:
            error.add_note(
                "fe_slicing: These pieces are shorter on axis 0 than the first. For a model with a fixed batch of n, "
                "use ConcatSlicer(1) with slices_per_call=n and pad_calls=True."
            )

    def _first(self, group: Group, output: Any) -> None:
        """Learn from the first output which slicer merges each key. For a lone tensor, an earlier call may know."""
        job, is_bare = group.job, registry.find(output) is not None
        self._first_rows = group.shape(job.first_key)[:1]
        self._bare_type = type(output) if is_bare and not self._joins else None
        memo = job.memo if is_bare and job.memo is not None else {}
        if "outputs" not in memo:
            memo["outputs"] = self._assigned(group, output)
        self.keys, owners, self._row_scales, self._records = memo["outputs"]
        self.owners.update(owners)
        if not is_bare and not self._is_trial:
            self._refuse_lists_of_samples(group, output)
        if self._state is not None:
            self._refuse_state(self._state)

    def _refuse_state(self, state: ModelState) -> None:
        if state.has_changed:
            pieces, call = partial(Pieces, self._job, needs_shapes=False), partial(self.trial, joins=self._joins)
            cause = "each device gets only some of the pieces"
            refuse_state(self.fn, self._job, pieces, call, cause, "Give one device.")
        settled(self._function).add(_STATELESS)

    def _assigned(self, group: Group, output: Any) -> tuple[OutputKeys, dict[Key, KeyedSlicer], Any, list[Key]]:
        """The output's keys, their slicers, their rows for each row of a piece, and the keys of records."""
        if output is None:
            raise SlicingError(
                "The function returned None, so there is nothing to merge. Have it return its result, and for no "
                "objects an empty array."
            )
        job, keys = self._job, OutputKeys(self._job.slicers, output)
        found, rank = keys.of(output), len(group.shape(job.first_key))
        owners = owners_of(job.slicers, dict.fromkeys([*found, *keys.dropped]), keys.owners)
        if all(owner.declared.drops for owner in owners.values()):
            raise SlicingError(f"DropUnslicer discards every output: {list(owners)}. Leave at least one.")
        owners = {key: owners[key] for key in found}
        scales = {
            key: job.cutters[job.numbers[owner]].row_scale(key, rank) if owner in job.numbers else 1
            for key, owner in owners.items()
        }
        return keys, owners, scales, [key for key, owner in owners.items() if owner.takes_records]

    def _refuse_lists_of_samples(self, group: Group, output: Any) -> None:
        def without_records(output: Any) -> Any:
            if not self._records and not self.keys.dropped:
                return output
            return {key: value for key, value in self.keys.of(output).items() if key not in self._records}

        def rerun(group: Group) -> Any:
            with differentiable(False), collecting_warnings():
                trial = self._for_trial(self._joins)
                return without_records(trial._called(group, trial._pieces(group)))

        name, output = "The function's output", without_records(output)
        refuse_lists_of_samples(self._function, group, self._joins, name, output, rerun if self.may_try else None)


def _repeated(key: Key, value: Any, group: Group) -> Any:
    rows = group.rows(group.job.first_key)
    for leaf in nest.leaves(value):
        if rows is not None and leaf is not None and shape_of(leaf)[:1] != (rows,):
            raise SlicingError(
                f"per_sample names {key!r}, which should have one row for each of a piece's {rows}, but has "
                f"shape {shape_of(leaf)}. Slice it along with the input, or take it out of per_sample."
            )
    return joined([value] * len(group), rows is None)
