"""A user's function under its slicers: arguments in, pieces to the function, outputs back in their own structure."""

import contextlib
import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from fe_slicing import nest
from fe_slicing.backend import _registry as registry
from fe_slicing.backend._gradients import differentiable, recomputed
from fe_slicing.backend._left_in_training import TrainingMode
from fe_slicing.backend._places import Place, is_tensor_like, shape_of
from fe_slicing.config._arguments import Key
from fe_slicing.engine._group import Group
from fe_slicing.engine._job import Job, resolve
from fe_slicing.engine._joining import JoinCheck
from fe_slicing.engine._keys import OutputKeys, owners_of, with_arguments
from fe_slicing.engine._lists import refuse_lists_of_samples
from fe_slicing.engine._mergers import Blenders, outer_blenders
from fe_slicing.engine._outputs import Outputs, check_rows, first_pieces, joined, split_records
from fe_slicing.engine._sweep import Model
from fe_slicing.engine._workers import Workers
from fe_slicing.errors import SlicingError, collecting_warnings, settled
from fe_slicing.geometry._reader import Data, ReadOptions
from fe_slicing.slicer._flip import FlipSlicer
from fe_slicing.slicer._keys import KeyedSlicer, mask_keys
from fe_slicing.wrappers._registry import wrapper_of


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


def _signature(data: Data) -> list[Any] | None:
    """All that built-in plans depend on, if every argument is a bare tensor or a scalar; otherwise None."""
    found = []
    for key, value in data.items():
        backend = None if wrapper_of(value) else registry.find(value)
        if backend is None and not isinstance(value, int | float | str | None):
            return None
        found.append((key, type(value), backend and backend.shape(value)))
    return found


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
    # The last arguments' signature, and their job without its data. A call with the same signature reuses its plans.
    _last: tuple[Any, Any] = field(default=(None, None), init=False, repr=False)

    def resolve(self, data: Data, gradients: bool = False, **reading: Any) -> Job:
        """The job for these arguments. `reading` has further ReadOptions."""
        if self.origin is not None and self.origin in data:
            raise SlicingError(
                f"origin={self.origin!r} names an argument that was also passed. Leave it out of the call, or choose "
                "another name."
            )
        options = ReadOptions(gradients, **{"bound_for": self.place(), **reading})
        signature, (earlier, job) = _signature(data), self._last
        if signature is not None and signature == earlier:
            return job.with_data(data, options)
        job = resolve(with_arguments(self.slicers, data), data, options, self.join, self.origin)
        if signature is not None and all(cutter.plans_by_shape for cutter in job.cutters) and job.data is data:
            job = replace(job, memo={})
            self._last = signature, replace(job, given={}, data={}, readers=(), reading=None)  # type: ignore[arg-type]
        return job

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_last": (None, None)}

    def place(self) -> Place:
        """Where the pieces go."""
        return Place.for_model(self.fn, self.device)

    def threads(self, data: Data) -> contextlib.AbstractContextManager[Workers | None]:
        """Its workers, in the modes that are on now; or None if the calling thread is the only one."""
        if self.workers == 1:
            return contextlib.nullcontext()
        registry.refuse_under_tracing("workers", dict(data))
        return Workers(self.workers, self)

    def model_for(self, job: Job) -> Model:
        """What a sweep of this job calls, with the checks that go with it."""
        training = TrainingMode(self.fn, job.reading.gradients, self.workers)
        call = Call(self, job, self.slices_per_call != 1 or self.join == "stack", training)
        check = JoinCheck(self, call.trial, self.pad_calls) if call.may_try else None
        return Model(call, call.owners, self.slices_per_call, check_join=check, blenders=self.blenders)


class Call:
    """Calls the function on one group after another of a job.

    Args:
        joins: Whether the function gets a group's pieces joined.
        training: Refuses layers that are in training mode. It is None for a trial, which is an extra call for a check.

    Attributes:
        owners: The slicer that merges each output, once the first call has returned.
        keys: How the outputs get their keys, likewise.
        may_try: Whether checks may make trials. In training mode, a trial would change running statistics.
    """

    keys: OutputKeys

    def __init__(self, function: Function, job: Job, joins: bool, training: TrainingMode | None = None) -> None:
        self._function, self._job, self._place, self._joins = function, job, function.place(), joins
        self._is_trial, self.may_try = training is None, training is not None and not training.is_on
        masks = mask_keys(job.slicers) if job.skippers else ()
        data = {key: value for key, value in job.given.items() if key not in masks}
        self._uncut = {key: lender(self._place, value) for key, value in data.items() if key not in job.cut_by}
        for key in function.per_sample:
            if key not in self._uncut:
                raise SlicingError(
                    f"per_sample names {key!r}, but the uncut arguments are {list(self._uncut)}. Name only those."
                )
        self._gaps: dict[Key, Any] = dict.fromkeys([*data, *([] if function.origin is None else [function.origin])])
        self._cut = [key for key in self._gaps if key not in self._uncut]
        self._apply: Callable[[Any], Any] = partial(apply, _prepared(function, job))
        if training is not None:
            self._apply = training.guarded(self._apply)
            if function.recompute and job.reading.gradients:
                self._apply = partial(recomputed, self._apply)
        self.owners: dict[Key, KeyedSlicer] = {}
        self._records: list[Key] = []
        self._copiers: dict[Key, Callable[[Any], Any]] = {}
        self._bare_type: type | None = None  # Set if the output is one tensor, so that later ones skip the checks.

    def __call__(self, group: Group) -> Outputs:
        if self._function.pad_calls:
            call, outputs_of = self.in_steps(group)
            return outputs_of(call)
        return self._outputs(group, self._called, group, self._pieces(group))

    def trial(self, group: Group, joins: bool) -> Outputs:
        """An extra call for a check, which leaves no trace in the sweep."""
        with differentiable(False), collecting_warnings():
            return Call(self._function, self._job, joins or self._function.pad_calls)(group)

    def in_steps(self, group: Group) -> tuple[Callable[[], Any], Callable[[Callable[[], Any]], Outputs]]:
        """Read a group. Returns its call, which any thread may make, and what turns that into its outputs."""
        size: Any = self._function.slices_per_call
        if not self._function.pad_calls or (pieces := len(group)) == size:
            return partial(self._called, group, self._pieces(group)), partial(self._outputs, group)
        # Zeros could give NaN, or fail a check in the model. A piece that it has taken already cannot.
        call, outputs_of = self.in_steps(group.of([group.piece(min(at, pieces - 1)) for at in range(size)]))
        return call, lambda output: first_pieces(outputs_of(output), pieces, size)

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
                trial = Call(self._function, self._job, self._joins)
                return without_records(trial._called(group, trial._pieces(group)))

        name, output = "The function's output", without_records(output)
        refuse_lists_of_samples(self._function, group, self._joins, name, output, rerun if self.may_try else None)


def _prepared(function: Function, job: Job) -> Callable[..., Any]:
    """The user's function, ready to call. If it is itself sliced, a copy that knows which outputs this job blends."""
    fn = function.fn
    if isinstance(inner := getattr(fn, "_function", None), Function):
        _refuse_votes_on_ids(job, inner)
        fn = copy.copy(fn)
        vars(fn)["_function"] = told = replace(inner, blenders=partial(outer_blenders, job, function.blenders))
        vars(told)["_fe_settled"] = settled(inner)
    for backend in registry.loaded():
        fn = backend.user_code(fn)
    return fn


def _refuse_votes_on_ids(job: Job, inner: Function) -> None:
    outer, own = (any(keyed.declared.follows_scale for keyed in found) for found in (job.slicers, inner.slicers))
    if outer and not own and any(isinstance(level.slicer, FlipSlicer) for s in inner.slicers for level in s.flattened):
        raise SlicingError(
            "The model is a sliced function with flips, whose views would vote on ids that each has numbered for "
            "itself. Use NestedSlicer(windows, FlipSlicer(...)), or give the inner function an InstanceUnslicer too."
        )


def _repeated(key: Key, value: Any, group: Group) -> Any:
    rows = group.rows(group.job.first_key)
    for leaf in nest.leaves(value):
        if rows is not None and leaf is not None and shape_of(leaf)[:1] != (rows,):
            raise SlicingError(
                f"per_sample names {key!r}, which should have one row for each of a piece's {rows}, but has "
                f"shape {shape_of(leaf)}. Slice it along with the input, or take it out of per_sample."
            )
    return joined([value] * len(group), rows is None)
