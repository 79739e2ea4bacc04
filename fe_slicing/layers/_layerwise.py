"""`layerwise`: a model as a callable that gives the whole call's result within a budget."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

from fe_slicing.backend import _registry as registry
from fe_slicing.backend._gradients import differentiable, wants_gradients
from fe_slicing.config._arguments import parse_memory
from fe_slicing.engine._devices import one_device
from fe_slicing.engine._function import as_data
from fe_slicing.errors import SlicingError, blaming
from fe_slicing.layers import _lazy, _sinks, _stream
from fe_slicing.layers._job import Options
from fe_slicing.slicer._options import ByKey, function

NO_GRADIENTS = (
    "layerwise gives no gradients. Train the model itself, on patches, and use layerwise to evaluate it. In a Network, "
    "give its ModelOp mode='!train', or gradients=False."
)


@registry.never_rewritten
class Layerwise:
    """A model that runs layer by layer. `layerwise` makes one, and describes the arguments.

    It reads the model anew at each call, and so follows any change to it. Threads can share it.

    Attributes:
        model: The model that it was given.
    """

    def __init__(self, options: Options, memory: int) -> None:
        self.model, self._options, self._memory = options.model, options, memory

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """What the model would return for these arguments."""
        return self._run(_sinks.in_memory, as_data(args, kwargs), self._memory)

    def store(
        self,
        out: Any,
        *args: Any,
        kwargs: Mapping[str, Any] | None = None,
        memory: int | str | None = None,
        overwrite: bool = False,
        resume: bool = False,
        job: str | None = None,
    ) -> Any:
        """Write the result band by band, as `Sliced.store` does. A path gets its name only once it is complete.

        Args:
            out: A path, a URL or an array, as for `Sliced.store`. For several outputs, a dict of those by output key.
            *args: The model's positional arguments. Any lazy array will do.
            kwargs: Its keyword arguments.
            memory: By default, that of `layerwise`.
            overwrite: Replace an existing array, once the new one is whole.
            resume: Start a job that was killed again. A finished result is compared with this job's, and is kept.
            job: Any text that names the model and the data. A finished result of that name is kept without comparing.

        Returns:
            `out`, with each path opened for reading.
        """
        budget = self._memory if memory is None else parse_memory(memory)
        return self._run(_sinks.store, as_data(args, kwargs or {}), budget, out, bool(overwrite), bool(resume), job)

    def lazy(self, /, *args: Any, **kwargs: Any) -> Any:
        """The result as a lazy array, like that of `Sliced.lazy`. Several outputs give a nest of such arrays.

        If the model has a norm or pooling over space, the first read runs all the layers up to the last of those.
        """
        return self._run(_lazy.lazy, as_data(args, kwargs), self._memory)

    def stream(self, chunks: Iterable[Any], axis: int = -1) -> Iterator[Any]:
        """Run on an input that arrives in chunks, as `Sliced.stream` does. Each cell is yielded as soon as it is final.

        Each layer keeps just the cells that it still needs, so a chunk costs the same however far the model reaches.
        A layer that reduces along the stream, such as an instance norm, is refused.

        Args:
            chunks: Arrays of any lengths along `axis`, which may never end. For a model with several inputs, each chunk
                is a tuple or a dict of arrays.
            axis: The axis of the input along which the chunks follow one another.

        Example:
            >>> import torch
            >>> model = torch.nn.Sequential(torch.nn.ZeroPad1d((8, 0)), torch.nn.Conv1d(1, 4, 3, dilation=4)).eval()
            >>> [part.shape[-1] for part in fs.layerwise(model).stream(torch.rand(1, 1, n) for n in (1, 5, 2))]
            [1, 5, 2]
        """
        return self._run(_stream.stream, chunks, axis, self._memory)

    def _run(self, sink: Callable[..., Any], *arguments: Any) -> Any:
        if wants_gradients.get():
            raise SlicingError(NO_GRADIENTS)
        with differentiable(False):
            return sink(self._options, *arguments)

    def __repr__(self) -> str:
        return f"layerwise({getattr(self.model, '__name__', type(self.model).__name__)})"


@registry.never_rewritten
def layerwise(
    model: Any,
    *,
    finish: Callable[[Any], Any] | Mapping[Any, Callable[[Any], Any]] | None = None,
    memory: int | str = "2GB",
    device: Any = None,
    progress: bool = False,
) -> Layerwise:
    """Wrap a network so that it gives the result of one whole call, on an input that is too large for that call.

    It reads the network's layers, and moves bands of rows through them. So it needs no window and no overlap, there
    are no seams, and an instance or group norm sees the statistics of the whole input. Call the result as you would
    the model, or use its `store`, `lazy` or `stream`.

    Args:
        model: A torch module, or a method or function that calls some, such as `vae.decode`; or a functional Keras
            model. It must be in inference mode.
        finish: A cell-by-cell function, such as an argmax over channels, that is applied to each band of the result.
            For several outputs it may be a dict by output key.
        memory: A bound on the memory that a call takes beside the input, the result and the model's weights, as bytes
            or a size such as "500MB". What does not fit waits in temporary files. If the whole call fits, it is made.
        device: Where the layers run, if not where the model is. The model itself is not moved.
        progress: Show a progress bar.

    Example:
        >>> import torch
        >>> layers = [torch.nn.Conv2d(1, 16, 3, padding=1), torch.nn.InstanceNorm2d(16), torch.nn.Conv2d(16, 2, 1)]
        >>> model, picture = torch.nn.Sequential(*layers).eval(), torch.rand(1, 1, 300, 200)
        >>> torch.allclose(fs.layerwise(model, memory="1MB")(picture), model(picture), atol=1e-4)
        True
    """
    if not callable(model):
        raise TypeError(f"layerwise takes a torch module or a Keras model, but got {model!r}, which cannot be called.")
    finishes = ByKey.parse(finish, "finish", partial(function, name="finish"), None)
    with blaming("layerwise"):
        one_device(device, "To use several, blend windows with sliced(..., device=[...]).")
    return Layerwise(Options(model, finishes, device, bool(progress)), parse_memory(memory))
