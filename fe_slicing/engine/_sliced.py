"""`sliced`: a model and its slicers as one plain callable."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from fe_slicing.backend import _registry as registry
from fe_slicing.backend._gradients import differentiable, wants_gradients
from fe_slicing.config._arguments import Key, keys, listed, parse_memory
from fe_slicing.engine._auto import parse_pad_calls, parse_slices_per_call
from fe_slicing.engine._call import Call
from fe_slicing.engine._carry import check_options
from fe_slicing.engine._devices import NO_GRADIENTS, parse_devices
from fe_slicing.engine._difference import difference, run_whole
from fe_slicing.engine._function import Function, as_data
from fe_slicing.engine._job import Job
from fe_slicing.engine._joining import parse_join, parse_origin
from fe_slicing.engine._keys import for_plain_calls
from fe_slicing.engine._sweep import sweep_into_memory
from fe_slicing.engine._workers import parse_workers
from fe_slicing.errors import SlicingError
from fe_slicing.geometry._plan import Plan, with_kept
from fe_slicing.slicer._base import Keys, Slicer
from fe_slicing.slicer._options import ByKey, number

_STORE_MEMORY = parse_memory("2GB")
_NO_BOUND_ON_GRADIENTS = (
    "memory cannot bound a call with gradients, whose graph keeps every piece. Leave it out, and pass recompute=True."
)


def _store_room() -> Any:
    """This import goes up a floor: the sinks of `store` are built on the engine, but reached from here."""
    from fe_slicing import store

    return store


@registry.never_rewritten
class Sliced:
    """A function that runs piece by piece. `sliced` makes one, and describes the arguments.

    It keeps no arrays between calls. Threads can share it, and it can be pickled if its function can.

    Example:
        >>> double = fs.sliced(lambda x: 2 * x, fs.SlidingSlicer((4,), strides=3))
        >>> double.plan(np.ones(11))
        <Plan: 4 pieces of shape (4,) from (11,)>
        >>> double.verify(np.ones(11))
        0.0
    """

    def __init__(self, function: Function, slicers: Sequence[Slicer], gradients: bool) -> None:
        self._function, self._slicers, self._gradients = function, slicers, gradients

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run the function on every piece, and return the merged outputs in the structure that it gave."""
        function, data = self._function, as_data(args, kwargs)
        if function.memory is None:
            call, results = self._swept(function.resolve(data, self._gradients or wants_gradients.get()))
            return call.keys.rebuilt(results)
        if wants_gradients.get():
            raise SlicingError(_NO_BOUND_ON_GRADIENTS)
        model, results = _store_room().in_blocks(function, data, function.memory)
        return model.call.keys.rebuilt(results)

    def _swept(self, job: Job) -> tuple[Call, dict[Key, Any]]:
        function = self._function
        with differentiable(job.reading.gradients), function.threads(job) as workers:
            model = function.model_for(job)
            return model.call, sweep_into_memory(job, model, workers, function.progress)

    def plan(self, /, *args: Any, **kwargs: Any) -> Plan:
        """How these arguments would be cut, without calling the function.

        Pieces that `skip` or a mask would leave out count. The plan's `kept` lists those that the masks keep.
        """
        job = self._function.resolve(as_data(args, kwargs), bound_for=None)
        return with_kept(job.plans[0], job.kept)

    def verify(self, /, *args: Any, **kwargs: Any) -> float:
        """Run both whole and sliced, and return the largest absolute difference over all outputs.

        NaN in only one of them counts as infinite, and any `finish` is applied to both. Objects may come in any
        order, and another number of them counts as infinite. For instance ids, it is the number of objects whose cells
        differ. Masks and `memory` are left off, cells with no data are `pad_val`, and the whole is padded to any
        `multiple` too.
        Use a sample that fits in memory but spans several pieces.
        """
        job = self._function.resolve(as_data(args, kwargs), self._gradients or wants_gradients.get(), masks=False)
        if job.count == 1:
            raise SlicingError(
                "verify can prove nothing here: this sample is a single piece, which any model gives the same result "
                "for. Pass a larger sample, or use smaller pieces."
            )
        if job.nodata is not None:
            job = replace(job.reopened(job.nodata.filled(job.data), job.reading), nodata=None, lazy_keys=())
        call, in_pieces = self._swept(replace(job, given=job.data))  # Values are compared, so they stay bare.
        try:
            whole = run_whole(self._function, job, call, in_pieces)
        except Exception as error:
            error.add_note("fe_slicing: raised on the whole sample, which verify needs the model to take too.")
            raise
        kept = [key for key in in_pieces if key not in call.keys.dropped]
        return max(difference(call.owners[key], key, whole[key], in_pieces[key]) for key in kept)

    def store(
        self,
        out: Any,
        *args: Any,
        kwargs: Mapping[str, Any] | None = None,
        memory: int | str | None = None,
        client: Any = None,
        overwrite: bool = False,
        resume: bool = False,
        job: str | None = None,
    ) -> Any:
        """Write the result block by block, so that neither it nor the input is ever in memory whole.

        Each piece runs once, if a row of pieces fits in `memory`. A path gets its name only once it is complete, and a
        job that was killed can be resumed.

        Args:
            out: A path that ends in ".zarr", ".ome.zarr", ".tif" or ".npy", or lies in a Zarr group; the URL of a
                Zarr in an object store; or an array or rasterio dataset to write to. For several outputs, a dict of
                those by output key.
            *args: The function's positional arguments. Any lazy array will do.
            kwargs: Its keyword arguments.
            memory: The working memory, beside what the model itself needs. By default it is the
                `memory` of `sliced`, or else 2 GB.
            client: A `dask.distributed.Client` to run the blocks on.
            overwrite: Replace an existing array, once the new one is whole.
            resume: Start the job, or do only what is missing. Another plan, model or input is refused.
            job: Any text that names the model and the data. A resume that gives it needs it to be equal, and then
                skips the check that runs the model.

        Returns:
            `out`, with each path opened for reading. Under windows by name, Zarr opens as a DataArray.

        Example:
            >>> fs.sliced(np.square, fs.ConcatSlicer(2)).store(np.zeros(5), np.arange(5.0), memory="1MB")
            array([ 0.,  1.,  4.,  9., 16.])
        """
        data, budget = as_data(args, kwargs or {}), self._budget if memory is None else parse_memory(memory)
        return _store_room().store(self._function, out, data, budget, client, bool(overwrite), bool(resume), job)

    def lazy(self, /, *args: Any, **kwargs: Any) -> Any:
        """The result as a lazy array, which computes the cells that are asked for and gives them as NumPy.

        It has `shape`, `dtype`, `ndim` and `chunks`, and can be the input of another call, of Dask or of a viewer.
        Read in order, it runs each piece once. Several outputs give a nest of such arrays. The model's first call is
        made now, to learn the shapes. It takes the slicers that `store` takes, except for instance ids.

        Example:
            >>> squares = fs.sliced(np.square, fs.ConcatSlicer(2)).lazy(np.arange(1000))
            >>> squares.shape, squares[10:13]
            ((1000,), array([100, 121, 144]))
        """
        return _store_room().lazy(self._function, as_data(args, kwargs), self._budget)

    def stream(self, chunks: Iterable[Any], axis: int = -1) -> Iterator[Any]:
        """Run on an input that arrives in chunks, and yield each part of the result as soon as it is final.

        Joined, the parts equal the call on the joined chunks. Under a HaloSlicer, that needs a model that stays within
        its halo. The memory does not grow with the stream, and no chunk is read before it is needed.

        Args:
            chunks: Arrays of any lengths along `axis`, which may never end. For a model with several inputs, each chunk
                is a tuple of arrays, or a dict by the keywords that `slice` names.
            axis: The axis of the input along which the chunks follow one another. A slicer must cut it.

        Yields:
            The model's structure of outputs, with the next cells of each. Boxes and points come as records, in the
            coordinates of the whole stream.

        Example:
            >>> def change(x): return np.diff(x, prepend=0)
            >>> changes = fs.sliced(change, fs.HaloSlicer((2,), halo=((1, 0),)))
            >>> list(changes.stream([np.array([1, 4, 9]), np.array([16, 25])]))
            [array([1, 3]), array([5, 7]), array([9])]
        """
        from fe_slicing import streams  # Like `store`, it is built on the engine.

        if self._gradients or wants_gradients.get():
            raise SlicingError(
                "stream gives no gradients, whose graph would keep every piece. Call the function itself."
            )
        return streams.stream(self._function, self, chunks, axis)

    @property
    def _budget(self) -> int:
        return _STORE_MEMORY if self._function.memory is None else self._function.memory

    def __repr__(self) -> str:
        fn = self._function.fn
        name = getattr(fn, "__name__", None) or (repr(fn) if isinstance(fn, Sliced) else type(fn).__name__)
        return f"sliced({name}, {self._slicers})"


@registry.never_rewritten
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
    origin: str | None = None,
    pad_calls: bool = False,
    workers: int = 1,
    memory: int | str | None = None,
    nodata: float | Mapping[Key, float] | None = None,
    carry: Any = None,
) -> Sliced:
    """Wrap a model so that it runs piece by piece.

    Strings name keyword arguments and the entries of a dict output; integers name positional arguments
    and the entries of a tuple output. A slicer with no keys cuts every positional array, and merges every
    output that nobody names. Results come back in the framework and on the device of the first cut input,
    and with whatever of its metadata still holds, if that is a MetaTensor or a DataArray under windows by name.

    Args:
        fn: Any callable. A torch module or Keras model gets its pieces in its own framework, device and
            dtype of floats (integers stay integers); anything else gets the input's own kind.
        slicers: One slicer, or several that run side by side.
        slices_per_call: How many pieces to join for each call. "auto" starts high, and halves
            whenever the framework runs out of memory.
        per_sample: The uncut arguments that have one row for each sample, and must be repeated to match.
        device: Where pieces go, if not where the model is. With a list, the devices take calls in turn, and each gets
            its own copy of a torch module. Results are merged in order, and so equal one device's.
        progress: Show a progress bar.
        gradients: Make the result differentiable. Without it, a torch module in training mode is refused.
        recompute: Implies `gradients`, and keeps one piece's activations at a time, by running each piece again
            in the backward pass. The replay draws the same random numbers, and leaves running statistics alone.
        join: "concat" joins a call's pieces along axis 0. "stack" adds a new first axis, for one piece too, and takes
            it off the results. None stacks pieces that have lost axis 0 and concatenates others, and a few extra
            calls then check once that joining changes no result.
        origin: A keyword under which `fn` is told where its pieces lie. It gets an integer array with a row for each
            piece of the call and a column for each axis of the input: where the piece's first cell is.
        pad_calls: Fill a call that has fewer than `slices_per_call` pieces up with copies of its last, whose results
            are dropped. It is for a model with a fixed batch, or one that is compiled for each shape.
        workers: How many threads call the model (on each device), in the caller's modes. It is for a model that is
            thread-safe and uses one core. Results are merged in order, and so equal one worker's.
        memory: A bound on the working memory, beside the input, the result and what the model itself needs, as bytes
            or a size such as "500MB". Each part of the result is then finished as soon as its pieces have run. If a
            row of pieces does not fit, some pieces run twice. Boxes, points and the table of ids come on top.
        nodata: The value, NaN included, that marks cells with no data in the cut arrays; or a dict of those by key. A
            masked array's mask and a raster's own nodata count without it. The model gets `pad_val` for such cells,
            and a piece with only such cells is not run. They come back masked, as the result's nodata, or as `fill`.
        carry: The first state of a model that has one, such as an RNN: any nest of arrays or other objects. `fn` then
            takes the state as its last positional argument, and returns `(output, state)`. Each call starts from a
            copy of `carry`. The pieces must follow one another along one axis, without overlap.

    Example:
        >>> segment = fs.sliced(np.tanh, fs.SlidingSlicer((-1, -1, 32, 32), overlap=0.5), slices_per_call=4)
        >>> segment(np.zeros((1, 3, 100, 75))).shape
        (1, 3, 100, 75)
    """
    if not callable(fn):
        raise TypeError(
            f"sliced takes the model first and the slicers second, but got {fn!r} first, which cannot be called. "
            "If that is the model, pass a function that runs it."
        )
    slicers, gradients = listed(slicers), bool(gradients or recompute)
    function = Function(
        fn,
        for_plain_calls(slicers),
        parse_slices_per_call(slices_per_call),
        keys(per_sample, "per_sample"),
        parse_devices(device),
        bool(progress),
        bool(recompute),
        parse_join(join),
        parse_origin(origin),
        parse_pad_calls(pad_calls, slices_per_call),
        parse_workers(workers),
        None if memory is None else parse_memory(memory),
        ByKey.parse(nodata, "nodata", lambda value: None if value is None else number(value, "nodata"), None),
        carry,
    )
    if carry is not None:
        check_options(fn, function.slices_per_call, function.thread_count)
    if gradients and isinstance(function.device, tuple):
        raise SlicingError(NO_GRADIENTS)
    if recompute and workers != 1:
        raise SlicingError(
            "recompute replays each call with the random numbers that it drew, which threads would mix up. "
            "Use workers=1."
        )
    if gradients and memory is not None:
        raise SlicingError(_NO_BOUND_ON_GRADIENTS)
    return Sliced(function, slicers, gradients)
