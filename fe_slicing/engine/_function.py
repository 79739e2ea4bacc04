"""A user's function under its slicers and options: the job for some arguments, and what a sweep of it calls."""

import contextlib
import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from fe_slicing.backend import _registry as registry
from fe_slicing.backend._left_in_training import TrainingMode
from fe_slicing.backend._places import Place
from fe_slicing.config._arguments import Key
from fe_slicing.engine._call import Call, Site
from fe_slicing.engine._carry import check_order
from fe_slicing.engine._devices import NO_GRADIENTS, copy_on, places_for
from fe_slicing.engine._job import Job, resolve
from fe_slicing.engine._joining import JoinCheck
from fe_slicing.engine._keys import with_arguments
from fe_slicing.engine._mergers import Blenders, outer_blenders
from fe_slicing.engine._sweep import Model
from fe_slicing.engine._workers import Workers
from fe_slicing.errors import SlicingError, settled
from fe_slicing.geometry._reader import Data, ReadOptions
from fe_slicing.slicer._flip import FlipSlicer
from fe_slicing.slicer._keys import KeyedSlicer
from fe_slicing.slicer._options import ByKey
from fe_slicing.wrappers._registry import wrapper_of


def as_data(args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[Key, Any]:
    return {**dict(enumerate(args)), **kwargs}  # type: ignore[dict-item]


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

    fn: Any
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
    nodata: ByKey = field(default_factory=partial(ByKey, "nodata", None, {}))
    carry: Any = None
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
        job = resolve(with_arguments(self.slicers, data), data, options, self.join, self.origin, self.nodata)
        if self.carry is not None:
            check_order(job := replace(job, carries=True))
        if signature is not None and all(cutter.plans_by_shape for cutter in job.cutters) and job.data is data:
            job = replace(job, memo={})
            self._last = signature, replace(job, given={}, data={}, readers=(), reading=None)  # type: ignore[arg-type]
        return job

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_last": (None, None)}

    def place(self) -> Place:
        """Where the pieces go."""
        return Place.for_model(self.fn, self.device[0] if isinstance(self.device, tuple) else self.device)

    @property
    def thread_count(self) -> int:
        return self.workers * (len(self.device) if isinstance(self.device, tuple) else 1)

    def _devices(self, job: Job) -> list[Place]:
        registry.refuse_under_tracing("a list of devices", dict(job.data))
        if job.reading.gradients:
            raise SlicingError(NO_GRADIENTS)
        return places_for(self.device, self.place(), job.place)

    def threads(self, job: Job) -> contextlib.AbstractContextManager[Workers | None]:
        """Its workers, in the modes that are on now; or None if the calling thread is the only one."""
        if self.thread_count == 1:
            return contextlib.nullcontext()
        devices = self._devices(job) if isinstance(self.device, tuple) else [Place()]
        registry.refuse_under_tracing("workers", dict(job.given))
        return Workers(self.workers, self, devices)

    def model_for(self, job: Job) -> Model:
        """What a sweep of this job calls, with the checks that go with it."""
        sites, holder = list[Site](), None
        for place in self._devices(job) if isinstance(self.device, tuple) else [Place()]:
            fn = self.fn if place.backend is None else copy_on(self.fn, place)
            holder = holder if sites else fn
            sites.append(Site(_prepared(fn, self, job), place, TrainingMode(fn, job.reading.gradients, self.workers)))
        call = Call(self, job, self.slices_per_call != 1 or self.join == "stack", sites)
        check = JoinCheck(self, call.trial, self.pad_calls) if call.may_try else None
        return Model(call, call.owners, self.slices_per_call, check_join=check, blenders=self.blenders, holder=holder)


def _prepared(fn: Callable[..., Any], function: Function, job: Job) -> Callable[..., Any]:
    """The user's function, ready to call. If it is itself sliced, a copy that knows which outputs this job blends."""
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
