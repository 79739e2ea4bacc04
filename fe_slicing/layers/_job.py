"""Resolving one call of `layerwise`: reading the model at the inputs' shapes, and planning within the budget."""

import contextlib
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from fe_slicing import nest
from fe_slicing.backend._places import Place
from fe_slicing.backend._registry import refuse_under_tracing
from fe_slicing.config._arguments import KeyPath
from fe_slicing.engine._auto import logger
from fe_slicing.engine._sweep import progress_bar
from fe_slicing.errors import SlicingError, blaming, warn
from fe_slicing.geometry._reader import Data
from fe_slicing.kernels._pages import Trimmer
from fe_slicing.layers import _kinds as kinds
from fe_slicing.layers._executor import Executor
from fe_slicing.layers._graph import Layer, Spec, needed_by
from fe_slicing.layers._inputs import Arguments, Input
from fe_slicing.layers._layout import calls_in
from fe_slicing.layers._odd_sizes import Fitted
from fe_slicing.layers._outputs import Output
from fe_slicing.layers._plan import Plan, Planner, TooLarge, whole_call_bytes
from fe_slicing.layers._readers import reader_for
from fe_slicing.layers._tracks import Tracks
from fe_slicing.layers._waiting import check_disk
from fe_slicing.slicer._options import ByKey
from fe_slicing.sources._described import space_of
from fe_slicing.sources._locations import Computed
from fe_slicing.store._budget import in_words
from fe_slicing.wrappers._base import applies, rewrapped
from fe_slicing.wrappers._registry import wrapper_of
from fe_slicing.wrappers._space import Space

_PLANNED = 0.85  # Of the budget. The rest is a margin for gaps in the heap and the frameworks' own buffers.
_SLABS = 1 / 16  # Of the budget, for reading lazy inputs ahead.
_MOSTLY_CALLS = 10  # A pass that is this many times slower than it could be spends its time on the calls themselves.
_MANY_CALLS = 200_000  # More such calls than this get a warning.


@dataclass(eq=False)
class Options:
    """The arguments of `layerwise`, which explains them. The check of `finish` comes once for each of these."""

    model: Any
    finish: ByKey
    device: Any
    progress: bool


class Job:
    """One call, ready to run.

    Args:
        options: Those of `layerwise`.
        given: The call's arguments.
        memory: The budget in bytes.
        sink_share: The share of it that the results' sink takes.
        in_order: Whether the first spatial axis must be the one that is swept, as a reader of a lazy result expects.

    Attributes:
        outputs: The arrays of the result, by their layers.
    """

    def __init__(self, options: Options, given: Data, memory: int, sink_share: float = 0, in_order: bool = False):
        refuse_under_tracing("layerwise", dict(given))
        self.options, self.memory, self._trimmer = options, memory, Trimmer(slack=memory / 8)
        with blaming("layerwise"):
            self.arguments = arguments = Arguments(given)
            self.reader = reader = reader_for(options.model, options.device, arguments)
            self._inputs = [Input(array, reader, f"input {n}") for n, array in enumerate(arguments.arrays)]
            self._fitted = Fitted(reader, [own.layer for own in self._inputs])
            self._find_outputs(in_order or any(isinstance(array, Computed) for array in arguments.arrays))
            self.plan = self._planned(_PLANNED - sink_share)

    def _find_outputs(self, in_order: bool) -> None:
        fitted, finish = self._fitted, self.options.finish
        paths, ends = ends_of(fitted, finish)
        self._layers = needed_by(ends)
        self._tracks = Tracks(self._layers, fitted.usual, in_order)
        self.outputs: dict[Layer, Output] = {}
        for path, layer, steps in zip(paths, ends, fitted.steps, strict=True):
            axes = list(self._tracks.of(layer).values())
            self.outputs[layer] = Output(path, layer, steps, axes, finish[path], self.options, self.reader)

    def _planned(self, share: float) -> Plan:
        lazy = [own for own in self._inputs if own.is_lazy and own.layer in self._layers]
        if whole_call_bytes(self._layers) <= share * self.memory and self.reader.can_call(self._fitted.reading.inputs):
            logger.info("layerwise: the whole call fits in %s.", in_words(self.memory))
            return self._whole_plan()
        share -= 2 * _SLABS * bool(lazy)
        for own in lazy:
            own.slab_bytes = _SLABS * self.memory / len(lazy)
            own.axis = next((track.axes[own.layer] for track in self._tracks.in_order(own.layer)), 0)
        is_on_host = self.reader.place.is_on_host
        planner = Planner(self._layers, self._tracks, list(self.outputs), [own.layer for own in lazy], is_on_host)
        try:
            plan = planner.plan(share * self.memory)
        except TooLarge as error:
            raise _refusal(error, self.memory, share) from None
        check_disk(plan.disk)
        self._report(plan)
        return plan

    def _report(self, plan: Plan) -> None:
        passes = [(step.sweep, step.layout) for step in (*plan.steps, *plan.last_steps) if step.sweep and step.layout]
        repeated = max((100 * (layout.repeat - 1) for _, layout in passes), default=0)
        message = "layerwise: %d passes, with up to %s in temporary files. Columns add up to %.0f%% to a pass."
        logger.info(message, len(passes), in_words(plan.disk), repeated)
        if (calls := sum(calls_in(*pair) for pair in passes if pair[1].time > _MOSTLY_CALLS)) > _MANY_CALLS:
            warn(
                self.options,
                "small bands",
                f"layerwise: memory={in_words(self.memory)!r} leaves room only for tiny bands, and those take about "
                f"{calls:,} calls of layers. More memory would be many times as fast.",
            )

    def _whole_plan(self) -> Plan:
        """The model's own call as one layer, from which the outputs are taken."""

        def call(*tensors: Any) -> list[Any]:
            return nest.leaves(self.reader.call([self.reader.backend.copy(own) for own in tensors]))

        reading = self._fitted.reading
        whole = kinds.unknown(Spec("the model", (), "uint8"), reading.inputs, call)
        whole.is_array = False
        places = [at for at, leaf in enumerate(reading.leaves) if isinstance(leaf, Layer)]
        outputs = {}
        for at, cells, output in zip(places, self._fitted.ends, self.outputs.values(), strict=True):
            output.layer = _cropped(kinds.unknown(reading.leaves[at].spec, [whole], operator.itemgetter(at)), cells)
            outputs[output.layer] = output
        self.outputs, layers = outputs, needed_by(outputs)
        self._tracks = Tracks(layers, {}, True)
        return Planner(layers, self._tracks, list(outputs), [], True).plan(math.inf)

    @contextlib.contextmanager
    def running(self, beside: int = 0) -> Iterator[Executor]:
        """An executor that is ready for the last steps. `beside` is the size of a result in memory."""
        plan, done = self.plan, 0.0
        total = sum(step.work for step in (*plan.steps, *plan.last_steps))
        with progress_bar(100, "%", self.options.progress) as show:

            def advance(work: float) -> None:
                nonlocal done
                done += work
                show(round(100 * done / total))

            executor = self.executor(beside, advance)
            try:
                executor.prepare()
                yield executor
            finally:
                executor.close()

    def executor(self, beside: int = 0, show: Any = lambda work: None) -> Executor:
        inputs = {own.layer: own for own in self._inputs}
        self._trimmer.room = _PLANNED * self.memory + beside
        return Executor(self.plan, self._tracks, self.reader, inputs, self.memory, self._trimmer, show)

    @property
    def home(self) -> Place:
        """Where a result in memory belongs."""
        return Place.of(self.arguments.arrays[self._fitted.main])

    @property
    def input_space(self) -> Space:
        return space_of(self.arguments.given[self._fitted.main], len(self._inputs[self._fitted.main].layer.shape))

    def space_of(self, output: Output) -> Space:
        shape = self._inputs[self._fitted.main].layer.shape
        space = self.input_space.followed(output.placed(shape, self._fitted.lopsided_axes()))
        return space.cut_along(self.reader.usual_space(len(output.shape)))

    def with_metadata(self, output: Output, result: Any) -> Any:
        like, shape = self.arguments.given[self._fitted.main], self._inputs[self._fitted.main].layer.shape
        if (wrapper := wrapper_of(like)) is None or not applies(wrapper, False):
            return result
        with blaming(f"layerwise, output {output.name!r}"):
            return rewrapped(wrapper, result, like, [like], output.placed(shape, self._fitted.lopsided_axes()))

    def rebuilt(self, arrays: Sequence[Any]) -> Any:
        """The model's own structure, with one of these for each output."""
        return self._fitted.reading.rebuilt(arrays)


def ends_of(fitted: Fitted, finish: ByKey) -> tuple[list[KeyPath], list[Layer]]:
    """For each tensor of the model's output, its path, and a layer that gives it without any padding."""
    pairs = zip(fitted.reading.structure.steps(), fitted.reading.leaves, strict=True)
    if not (paths := [path or (0,) for path, leaf in pairs if isinstance(leaf, Layer)]):
        raise SlicingError("the model gives no tensor. Have it return its result, alone or in a tuple or dict.")
    finish.check_keys(path[0] for path in paths)
    for key in {path[0] for path in paths}:
        finish.check_paths([path for path in paths if path[0] == key])
    return paths, list(map(_cropped, fitted.reading.outputs, fitted.ends))


def _cropped(layer: Layer, cells: dict[int, range]) -> Layer:
    """Always a new layer, so that no other layer reads an output."""
    part = kinds.sliced(layer.name, layer, cells)
    return kinds.identity(layer) if part.shape == layer.shape else part


def _refusal(error: TooLarge, memory: int, share: float) -> SlicingError:
    step, needed = error.step, in_words(error.step.need / share + 1)
    if step.sweep is not None:
        return SlicingError(
            f"memory={in_words(memory)!r} is too small for even the smallest band of {step.makes[0].name}. Give at "
            f"least memory={needed!r}, and far more for speed."
        )
    return SlicingError(
        f"{step.makes[0].name} is not known to work on a part of its input, so it must run whole, and that does not "
        f"fit in memory={in_words(memory)!r}. Give at least memory={needed!r}; or blend windows instead, with "
        "sliced(model, SlidingSlicer(..., overlap=0.5))."
    )
