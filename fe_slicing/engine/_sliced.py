"""`sliced`: a model and its slicers as one plain callable."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from fe_slicing import nest
from fe_slicing.backend import _registry as registry
from fe_slicing.backend._places import Place, in_memory, is_tensor_like, shape_of
from fe_slicing.config._arguments import Key, keys, listed
from fe_slicing.engine._auto import parse_slices_per_call
from fe_slicing.engine._bundles import Joint
from fe_slicing.engine._call import Call, apply, as_data, entries
from fe_slicing.engine._claims import Claims
from fe_slicing.engine._difference import largest_difference
from fe_slicing.engine._feed import Group, feed_for
from fe_slicing.engine._gradients import differentiable, recomputed, wants_gradients
from fe_slicing.engine._joining import JoinCheck, parse_join
from fe_slicing.engine._loop import run
from fe_slicing.engine._merging import Merging, Outputs
from fe_slicing.errors import SlicingError, collecting_warnings, settled, warn
from fe_slicing.geometry._plan import Plan, Window
from fe_slicing.slicer._base import Keys, Slicer
from fe_slicing.slicer._cuttings import Knife
from fe_slicing.slicer._job import Job


@registry.never_rewritten
class Sliced:
    """A function that runs piece by piece. `sliced` makes one, and describes the arguments.

    It keeps no data between calls, so threads can share it, and it can be pickled if its function can.

    Example:
        >>> double = fs.sliced(lambda x: 2 * x, fs.SlidingSlicer((4,), strides=3))
        >>> double.plan(np.ones(11))
        <Plan: 4 pieces of shape (4,) from (11,)>
        >>> double.verify(np.ones(11))
        0.0
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        slicers: Slicer | Sequence[Slicer],
        *,
        slices_per_call: int | str = 1,
        per_sample: Keys = (),
        device: Any = None,
        progress: bool = False,
        gradients: bool = False,
        recompute: bool = False,
        join: str | None = None,
    ) -> None:
        if not callable(fn):
            raise TypeError(f"sliced takes the model first and the slicers second, but got {fn!r} first.")
        self._fn, self._slicers = fn, listed(slicers)
        self._claims = Claims(self._slicers)
        self._slices_per_call = parse_slices_per_call(slices_per_call)
        self._per_sample = keys(per_sample, "per_sample")
        self._device, self._progress, self._gradients = device, bool(progress), bool(gradients or recompute)
        self._recompute = bool(recompute)
        self._join = parse_join(join)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run the function on every piece, and return the merged outputs in the structure that it gave."""
        _, call, results = self._run(as_data(args, kwargs))
        return call.restructured(results)

    def _run(self, data: Mapping[Key, Any]) -> tuple[Job, Call, dict[Key, Any]]:
        gradients = self._gradients or wants_gradients.get()
        with differentiable(gradients):
            job = self._job(data, Knife(gradients, bound_for=self._place()))
            call = self._call(job, gradients)
            merging = Merging(job, call.owners.get, _home(job), gradients)
            self._loop(job, call, merging, progress=self._progress)
            return job, call, merging.results()

    def _loop(self, job: Job, call: Callable[[Group], Outputs], merging: Merging, **options: Any) -> None:
        # Further calls would change running statistics.
        check = None if self._slices_per_call == 1 or self._is_left_in_training() else JoinCheck(self, self._try)
        run(job, call, merging, self._slices_per_call, join=self._join, check_join=check, **options)

    def _try(self, group: Group, joins: bool) -> Outputs:
        """A call whose outputs are only looked at."""
        with differentiable(False), collecting_warnings():
            return Call(self._fn, group.job, self._place(), joins, self._per_sample, None)(group)

    def _job(self, data: Mapping[Key, Any], knife: Knife) -> Job:
        return Job(self._claims.roles(data), data, knife)

    def _call(self, job: Job, gradients: bool) -> Call:
        if not gradients and "training" not in settled(self) and self._is_left_in_training():
            warn(
                self,
                "training",
                f"{type(self._fn).__name__} is in train mode and has dropout or batch norm, so pieces will not "
                "agree, and running statistics will change. Call model.eval() first.",
            )
        joins = self._slices_per_call != 1 or self._join == "stack"
        return Call(self._model(gradients), job, self._place(), joins, self._per_sample, self)

    def _model(self, gradients: bool) -> Callable[..., Any]:
        fn = self._fn
        for backend in registry.loaded():
            fn = backend.user_code(fn)
        return partial(recomputed, fn) if self._recompute and gradients else fn

    def _place(self) -> Place:
        backend = registry.of_model(self._fn)
        trainer = registry.trainer_for(backend)
        if not trainer:
            return Place(device=self._device)
        device, floats = trainer.placement(self._fn)
        return Place(backend, device if self._device is None else self._device, floats)

    def _is_left_in_training(self) -> bool:
        backend = registry.of_model(self._fn)
        trainer = registry.trainer_for(backend)
        return bool(trainer and trainer.is_left_in_training(self._fn))

    def plan(self, /, *args: Any, **kwargs: Any) -> Plan:
        """How these arguments would be cut, without calling the function. Pieces that `skip` would leave out count."""
        job = self._job(as_data(args, kwargs), Knife(gradients=False))
        return job.cuttings[0].plan or _CountOnly(job.count, job.cuttings[0].role.name)

    def verify(self, /, *args: Any, **kwargs: Any) -> float:
        """Run both whole and sliced, and return the largest absolute difference over all outputs.

        NaN in only one of them counts as infinite, and any `finish` is applied to both. Use a sample that fits in
        memory but spans several pieces.
        """
        job, call, in_pieces = self._run(as_data(args, kwargs))
        if job.count == 1:
            warn(
                self,
                "one piece",
                "verify proves nothing here: this sample is a single piece, which any model gives the same result "
                "for. Pass a larger sample, or use smaller pieces.",
            )
        with differentiable(False):
            whole = self._whole(job)
            for key, role in call.owners.items():
                for finish in filter(None, (level.slicer._finish_of(key) for level in reversed(role.cutters()))):
                    whole[key] = nest.map_leaves(lambda x, finish=finish: x if x is None else finish(x), whole[key])  # type: ignore[misc]
        return max(largest_difference(key, whole[key], value) for key, value in in_pieces.items())

    def _whole(self, job: Job) -> dict[Key, Any]:
        """The outputs of one call on everything. With join="stack" that is a batch of one, unless it is a batch."""
        place, batch = self._place(), Joint(1, None)
        data = {key: _own_copy(place, nest.map_leaves(in_memory, value)) for key, value in job.data.items()}
        if self._join != "stack" or _loses_an_axis(job):
            return entries(apply(self._fn, data))
        data.update({key: batch.join([data[key]]) for key in (*job.cut_by, *self._per_sample)})
        return {key: batch.split(value)[0] for key, value in entries(apply(self._fn, data)).items()}

    def store(
        self,
        out: Any,
        *args: Any,
        kwargs: Mapping[str, Any] | None = None,
        memory: int | str = "2GB",
        client: Any = None,
        overwrite: bool = False,
        resume: bool = False,
    ) -> Any:
        """Write the result block by block, so that neither it nor the input is ever in memory whole.

        A path gets its name only once it is complete, and a job that was killed can be resumed.

        Args:
            out: A path that ends in ".zarr" or ".npy", an array to assign to, or a dict of those by output key.
            *args: The function's positional arguments. Any lazy array will do.
            kwargs: Its keyword arguments.
            memory: The working memory for a block, beside what the model itself needs.
            client: A `dask.distributed.Client` to run the blocks on.
            overwrite: Replace an existing array, once the new one is whole.
            resume: Start the job, or do only what is missing. Another plan is refused, and a sign of another
                model or other data is warned of.

        Returns:
            `out`, with each path opened for reading.

        Example:
            >>> fs.sliced(np.square, fs.ConcatSlicer(2)).store(np.zeros(5), np.arange(5.0), memory="1MB")
            array([ 0.,  1.,  4.,  9., 16.])
        """
        from fe_slicing.store._run import store

        return store(self, out, as_data(args, kwargs or {}), memory, client, bool(overwrite), bool(resume))

    def __repr__(self) -> str:
        name = getattr(self._fn, "__name__", None) or (
            repr(self._fn) if isinstance(self._fn, Sliced) else type(self._fn).__name__
        )
        return f"sliced({name}, {self._slicers})"


def _own_copy(place: Place, value: Any) -> Any:
    return nest.map_leaves(partial(place.put, private=True), value)


def _loses_an_axis(job: Job) -> bool:
    group: Any = feed_for(job, None).peek(1)
    key = group.feed.first_key
    whole = next(leaf for leaf in nest.leaves(job.data[key]) if leaf is not None)
    return len(group.first_shape(key)) < len(shape_of(whole))


def _home(job: Job) -> Place:
    first = job.data[next(iter(job.cut_by))]
    leaves = [leaf for leaf in nest.leaves(first) if is_tensor_like(leaf)]
    return Place.of(leaves[0] if leaves else None)


class _CountOnly(Plan):
    def __init__(self, count: int, name: str) -> None:
        self._count, self._name = count, name

    def __len__(self) -> int:
        return self._count

    def window(self, index: int) -> Window:
        raise SlicingError(
            f"{self._name} cuts through the plain hook, which does not say where pieces lie. Give it a _plan."
        )

    def _summary(self) -> str:
        return f"{super()._summary()} by {self._name}"


def sliced(
    fn: Callable[..., Any],
    slicers: Slicer | Sequence[Slicer],
    *,
    slices_per_call: int | str = 1,
    per_sample: Keys = (),
    device: Any = None,
    progress: bool = False,
    gradients: bool = False,
    recompute: bool = False,
    join: str | None = None,
) -> Sliced:
    """Wrap a model so that it runs piece by piece.

    Strings name keyword arguments and the entries of a dict output; integers name positional arguments
    and the entries of a tuple output. A slicer with no keys cuts every positional array, and merges every
    output that nobody names. Results come back in the framework and on the device of the first cut input.

    Args:
        fn: Any callable. A torch module or Keras model gets its pieces in its own framework, device and
            float dtype; anything else gets the input's own kind.
        slicers: One slicer, or several that run side by side.
        slices_per_call: How many pieces to join for each call. "auto" starts high, and halves
            whenever the framework runs out of memory.
        per_sample: The uncut arguments that have one row for each sample, and must be repeated to match.
        device: Where pieces go, if not where the model is.
        progress: Show a progress bar.
        gradients: Make the result differentiable.
        recompute: Implies `gradients`, and keeps one piece's activations at a time, by running each piece again
            in the backward pass. The replay draws the same random numbers, and leaves running statistics alone.
        join: "concat" joins a call's pieces along axis 0. "stack" adds a new first axis, for one piece too, and takes
            it off the results. None stacks pieces that have lost axis 0 and concatenates others; where that axis may
            not be a batch, a few extra calls check once that joining changes no result.

    Example:
        >>> segment = fs.sliced(np.tanh, fs.SlidingSlicer((-1, -1, 32, 32), overlap=0.5), slices_per_call=4)
        >>> segment(np.zeros((1, 3, 100, 75))).shape
        (1, 3, 100, 75)
    """
    return Sliced(
        fn,
        slicers,
        slices_per_call=slices_per_call,
        per_sample=per_sample,
        device=device,
        progress=progress,
        gradients=gradients,
        recompute=recompute,
        join=join,
    )
