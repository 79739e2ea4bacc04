"""A user's function under its slicers: arguments in, pieces to the function, outputs back in their own structure."""

import contextlib
import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from fe_slicing import nest
from fe_slicing.backend import _registry as registry
from fe_slicing.backend._left_in_training import TrainingMode
from fe_slicing.backend._places import Place, is_tensor_like, shape_of
from fe_slicing.config._arguments import Key
from fe_slicing.engine._blenders import Blenders, OuterBlenders
from fe_slicing.engine._gradients import differentiable, recomputed
from fe_slicing.engine._group import Group, cut_keys
from fe_slicing.engine._joining import JoinCheck
from fe_slicing.engine._keys import owners_of, with_arguments
from fe_slicing.engine._lists import refuse_lists_of_samples
from fe_slicing.engine._outputs import Outputs, check_rows, first_pieces, joined
from fe_slicing.engine._records import OutputKeys, refuse_listed_samples, split_records
from fe_slicing.engine._reducing import cuts_of
from fe_slicing.engine._run import RunOptions
from fe_slicing.engine._workers import Workers
from fe_slicing.errors import SlicingError, collecting_warnings, share_settled
from fe_slicing.geometry._reader import Data, ReadOptions
from fe_slicing.slicer._keys import KeyedSlicer, mask_keys


def as_data(args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[Key, Any]:
    return {**dict(enumerate(args)), **kwargs}  # type: ignore[dict-item]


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


@dataclass(eq=False)
class Function:
    """The arguments of `sliced`, which explains them. Checks and warnings come once for each of these."""

    fn: Callable[..., Any]
    slicers: Sequence[KeyedSlicer]
    slices_per_call: int | str = 1
    per_sample: Sequence[Key] = ()
    device: Any = None
    progress: bool = False
    recompute: bool = False
    join: str | None = None
    origin: str | None = None
    pad_calls: bool = False
    workers: int = 1
    memory: int | None = None
    blenders: Blenders | None = None  # Set on a copy that is the model of another sliced function.

    def slicers_for(self, data: Data) -> list[KeyedSlicer]:
        if self.origin is not None and self.origin in data:
            raise SlicingError(
                f"origin={self.origin!r} names an argument that was also passed. Leave it out of the call, or choose "
                "another name."
            )
        return with_arguments(self.slicers, data)

    def place(self) -> Place:
        """Where the pieces go."""
        return Place.for_model(self.fn, self.device)

    def threads(self, data: Data) -> contextlib.AbstractContextManager[Workers | None]:
        """Its workers, in the modes that are on now; or None if the calling thread is the only one."""
        if self.workers == 1:
            return contextlib.nullcontext()
        registry.refuse_under_tracing("workers", dict(data))
        return Workers(self.workers, self)

    def prepared(
        self, slicers: Sequence[KeyedSlicer], data: Data, gradients: bool, workers: Workers | None
    ) -> tuple["Call", RunOptions]:
        """What `run` needs for one batch."""
        place, training = self.place(), TrainingMode(self.fn, gradients, self.workers)

        def tried(group: Group, joins: bool, pads: bool, step: Callable[[Call, Group], Any]) -> Any:
            """An extra call for a check, which leaves no trace in the run."""
            with differentiable(False), collecting_warnings():
                return step(Call(replace(self, recompute=False, pad_calls=pads), slicers, data, place, joins), group)

        # In training mode, extra calls would change running statistics.
        check, rerun = None, None
        if not training.is_on:
            rerun = partial(tried, pads=False, step=Call.output_for)
            if self.slices_per_call != 1:
                trial = partial(tried, pads=self.pad_calls, step=Call.__call__)
                check = JoinCheck(self, lambda group, joins: trial(group, joins or self.pad_calls), self.pad_calls)
        reading, joins = ReadOptions(gradients, bound_for=place), self.slices_per_call != 1 or self.join == "stack"
        options = RunOptions(
            reading, self.slices_per_call, self.join, self.origin, self.progress, check_join=check, workers=workers
        )
        options = replace(options, blenders=self.blenders)
        return Call(self, slicers, data, place, joins, gradients, training, rerun), options


class Call:
    """Calls the function on one group after another of a batch.

    Args:
        training: Refuses layers that are in training mode. It is given for the calls of a run, and not of a check.
        rerun: Makes an extra call on a group, joined or not, and gives the function's output.

    Attributes:
        owners: The slicer that merges each output, once the first call has returned.
        keys: How the outputs get their keys, likewise.
    """

    keys: OutputKeys

    def __init__(
        self,
        function: Function,
        slicers: Sequence[KeyedSlicer],
        data: Data,
        place: Place,
        joins: bool,
        gradients: bool = False,
        training: TrainingMode | None = None,
        rerun: Callable[[Group, bool], Any] | None = None,
    ) -> None:
        self._is_trial, self._rerun = training is None, rerun
        self._function, self._slicers, self._place, self._joins = function, slicers, place, joins
        cut, masks = cut_keys(slicers, data), mask_keys(slicers)
        data = {key: value for key, value in data.items() if key not in masks}
        self._uncut = {key: lender(place, value) for key, value in data.items() if key not in cut}
        for key in function.per_sample:
            if key not in self._uncut:
                raise SlicingError(
                    f"per_sample names {key!r}, but the uncut arguments are {list(self._uncut)}. Name only those."
                )
        self._gaps: dict[Key, Any] = dict.fromkeys([*data, *([] if function.origin is None else [function.origin])])
        self._cut = [key for key in self._gaps if key not in self._uncut]
        fn, self._blenders = function.fn, None
        if isinstance(inner := getattr(fn, "_function", None), Function):
            fn, self._blenders = copy.copy(fn), OuterBlenders(slicers, data, function.blenders)
            vars(fn)["_function"] = told = replace(inner, blenders=self._blenders)
            share_settled(inner, told)
        for backend in registry.loaded():
            fn = backend.user_code(fn)
        self._apply: Callable[[Any], Any] = partial(apply, fn)
        if training is not None:
            self._apply = training.guarded(self._apply)
        if function.recompute and gradients:
            self._apply = partial(recomputed, self._apply)
        self.owners: dict[Key, KeyedSlicer] = {}
        self._records: list[Key] = []
        self._copiers: dict[Key, Callable[[Any], Any]] = {}
        self._bare_type: type | None = None  # That of one piece's lone tensor. Others like it need no look.

    def __call__(self, group: Group) -> Outputs:
        if self._function.pad_calls:
            call, outputs_of = self.in_steps(group)
            return outputs_of(call)
        return self._outputs(group, self._called, group, self._pieces(group))

    def output_for(self, group: Group) -> Any:
        """What the function returns for a group, as it is."""
        return self._called(group, self._pieces(group))

    def in_steps(self, group: Group) -> tuple[Callable[[], Any], Callable[[Callable[[], Any]], Outputs]]:
        """Read a group. Returns its call, which any thread may make, and what turns that into its outputs."""
        size: Any = self._function.slices_per_call
        if not self._function.pad_calls or (pieces := len(group)) == size:
            return partial(self._called, group, self._pieces(group)), partial(self._outputs, group)
        # Zeros could give NaN, or fail a check in the model. A piece that it has taken already cannot.
        call, outputs_of = self.in_steps(group.picked([min(member, pieces - 1) for member in range(size)]))
        return call, lambda output: first_pieces(outputs_of(output), pieces, size)

    def _pieces(self, group: Group) -> dict[Key, Any]:
        """The arguments in order, with a gap for each uncut one."""
        arguments = self._gaps.copy()
        if self._blenders is not None:
            self._blenders.cuts = cuts_of(group.batch)
        for key in self._cut:
            if self._joins:
                arguments[key] = group.joined(key, self._place)
                continue
            if key not in self._copiers:
                self._copiers[key] = group.copier(key, self._place)
            arguments[key] = self._copiers[key](group.view(key, 0))
        return arguments

    def _called(self, group: Group, arguments: dict[Key, Any]) -> Any:
        for key, lend in self._uncut.items():
            is_repeated = self._joins and key in self._function.per_sample
            arguments[key] = _repeated(key, lend(), group) if is_repeated else lend()
        try:
            return self._apply(arguments)
        finally:
            arguments.clear()  # This call is held until its result is merged.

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
        rows, apart = group.rows(group.batch.first_key), {}
        for key in self._records:
            name = f"{self.owners[key].name}: the output {key!r}"
            refuse_listed_samples(group.batch.data[group.batch.first_key], name)
            apart[key] = split_records(found.pop(key), len(group), rows, name)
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
        elif group.shape(group.batch.first_key)[:1] != self._first_rows:
            error.add_note(
                "fe_slicing: These pieces are shorter on axis 0 than the first. For a model with a fixed batch of n, "
                "use ConcatSlicer(1) with slices_per_call=n and pad_calls=True."
            )

    def _first(self, group: Group, output: Any) -> None:
        if output is None:
            raise SlicingError(
                "The function returned None, so there is nothing to merge. Have it return its result, and for no "
                "objects an empty array."
            )
        self.keys, self._first_rows = OutputKeys(self._slicers, output), group.shape(group.batch.first_key)[:1]
        found = self.keys.of(output)
        owners = owners_of(self._slicers, dict.fromkeys([*found, *self.keys.dropped]), self.keys.owners)
        if all(owner.drops for owner in owners.values()):
            raise SlicingError(f"DropUnslicer discards every output: {list(owners)}. Leave at least one.")
        self.owners.update({key: owners[key] for key in found})
        batch, rank = group.batch, len(group.shape(group.batch.first_key))
        cutters = {
            key: batch.cutters[n] for key, owner in self.owners.items() if (n := batch.number_of(owner)) is not None
        }
        self._row_scales = {key: cutters[key].row_scale(key, rank) if key in cutters else 1 for key in self.owners}
        self._records = [key for key, owner in self.owners.items() if owner.takes_records]
        self._bare_type = None if self._joins or registry.find(output) is None else type(output)
        if not self._is_trial:
            self._refuse_lists_of_samples(group, output)

    def _refuse_lists_of_samples(self, group: Group, output: Any) -> None:
        def without_records(output: Any) -> Any:
            if not self._records and not self.keys.dropped:
                return output
            return {key: value for key, value in self.keys.of(output).items() if key not in self._records}

        def rerun(group: Group) -> Any:
            return without_records(self._rerun(group, self._joins))  # type: ignore[misc]

        name = "The function's output"
        refuse_lists_of_samples(
            self._function, group, self._joins, name, without_records(output), self._rerun and rerun
        )


def _repeated(key: Key, value: Any, group: Group) -> Any:
    rows = group.rows(group.batch.first_key)
    for leaf in nest.leaves(value):
        if rows is not None and leaf is not None and shape_of(leaf)[:1] != (rows,):
            raise SlicingError(
                f"per_sample names {key!r}, which should have one row for each of a piece's {rows}, but has "
                f"shape {shape_of(leaf)}. Slice it along with the input, or take it out of per_sample."
            )
    return joined([value] * len(group), rows is None)
