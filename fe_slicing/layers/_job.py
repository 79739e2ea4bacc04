"""Resolving one call of `layerwise`: reading the model at the inputs' shapes, and planning within the budget."""

import contextlib
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from fe_slicing import nest
from fe_slicing.backend._places import Place
from fe_slicing.backend._registry import refuse_under_tracing
from fe_slicing.engine._auto import logger
from fe_slicing.engine._sweep import progress_bar
from fe_slicing.errors import SlicingError, blaming
from fe_slicing.geometry._reader import Data
from fe_slicing.kernels._pages import Trimmer
from fe_slicing.layers import _kinds as kinds
from fe_slicing.layers._executor import Executor
from fe_slicing.layers._graph import Layer, Spec, WrongShape, needed_by
from fe_slicing.layers._inputs import Arguments, Input
from fe_slicing.layers._outputs import Output, steps_of, without_padding
from fe_slicing.layers._plan import Plan, Planner, TooLarge, whole_call_bytes
from fe_slicing.layers._readers import reader_for
from fe_slicing.layers._tracks import Tracks
from fe_slicing.layers._waiting import check_disk
from fe_slicing.slicer._options import ByKey
from fe_slicing.sources._locations import Computed
from fe_slicing.store._budget import in_words
from fe_slicing.wrappers._base import applies, rewrapped
from fe_slicing.wrappers._registry import wrapper_of

# Shares of the budget. The rest of it is a margin, for the gaps in the heap and the frameworks' own buffers.
_PLANNED, _SLABS = 0.85, 1 / 16
_MOST_MULTIPLE = 1 << 16
_POWERS_OF_TWO = [1 << n for n in range(1, 9)]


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
        self.options, self.memory = options, memory
        with blaming("layerwise"):
            self.arguments = arguments = Arguments(given)
            self.reader = reader = reader_for(options.model, options.device, arguments)
            self._inputs = [Input(array, reader, f"input {n}") for n, array in enumerate(arguments.arrays)]
            self._usual = {own.layer: reader.usual_space(len(own.layer.shape)) for own in self._inputs}
            self._padded, self._structure, self._leaves = self._read()
            self._find_outputs(in_order or any(isinstance(array, Computed) for array in arguments.arrays))
            self.plan = self._planned(_PLANNED - sink_share)

    def _read(self) -> tuple[list[Layer], nest.Structure, list[Any]]:
        """Read the model. If it fails at the inputs' own lengths, pad them to multiples of its strides."""
        first = self._inputs[0].layer
        axes, tried, errors = self._usual[first], dict[tuple[int, ...], Any](), list[WrongShape]()

        def attempt(multiples: Sequence[int]) -> Any:
            lengths = tuple(-(-first.shape[axis] // n) * n for axis, n in zip(axes, multiples, strict=True))
            if lengths not in tried:
                inputs = [self._padded_like(own.layer, dict(zip(axes, lengths, strict=True))) for own in self._inputs]
                try:
                    tried[lengths] = inputs, *self.reader.read(inputs)
                except WrongShape as error:
                    tried[lengths] = None
                    errors.append(error)
            return tried[lengths]

        products = itertools.accumulate(self.reader.strides(), operator.mul)
        options = sorted({1, *_POWERS_OF_TWO, *(n for n in products if n <= _MOST_MULTIPLE)})
        if (enough := next((n for n in options if attempt([n] * len(axes))), None)) is None:
            raise SlicingError(
                f"the model cannot be read for inputs of shape {[own.layer.shape for own in self._inputs]}, even if "
                f"they are padded: {errors[0]} Check that the model takes such inputs. If it does, cut them with a "
                "slicer instead, as in sliced(model, SlidingSlicer(...)), which runs any function."
            ) from errors[0].__cause__
        found = attempt([enough] * len(axes))
        if enough == 1:
            return found
        # Strides may differ between the axes, and a length may have worked by chance.
        tracks = Tracks(needed_by(leaf for leaf in found[2] if isinstance(leaf, Layer)), self._usual, True)
        strides = [tracks.stride(found[0][0], axis) for axis in axes]
        return (max(strides) <= _MOST_MULTIPLE and attempt(strides)) or found

    def _padded_like(self, layer: Layer, lengths: dict[int, int]) -> Layer:
        """An input, padded in step with the first input if it has the same rank."""
        first, widths = self._inputs[0].layer, [(0, 0)] * len(layer.shape)
        for axis, length in lengths.items() if len(layer.shape) == len(first.shape) else ():
            if layer.shape[axis] > 1 or layer is first:
                widths[axis] = 0, -(-layer.shape[axis] * length // first.shape[axis]) - layer.shape[axis]
        return kinds.padded(layer.name, layer, widths, self.reader)

    def _find_outputs(self, in_order: bool) -> None:
        paths = [steps or (0,) for steps in self._structure.steps()]
        made = {path: leaf for path, leaf in zip(paths, self._leaves, strict=True) if isinstance(leaf, Layer)}
        if not made:
            raise SlicingError("the model gives no tensor. Have it return its result, alone or in a tuple or dict.")
        self.options.finish.check_keys(path[0] for path in made)
        for key in {path[0] for path in made}:
            self.options.finish.check_paths([path for path in made if path[0] == key])
        source, padded = self._inputs[0].layer, self._padded[0]
        tracks = Tracks(needed_by(made.values()), self._usual, in_order)
        self._steps = {path: steps_of(own, padded, tracks, self._usual[source]) for path, own in made.items()}
        padding = list(map(operator.sub, padded.shape, source.shape))
        self._cells = {path: without_padding(own, self._steps[path], padding) for path, own in made.items()}
        self._made, ends = made, {path: _cropped(own, self._cells[path]) for path, own in made.items()}
        self._layers = needed_by(ends.values())
        self._tracks = Tracks(self._layers, self._usual, in_order)
        self.outputs: dict[Layer, Output] = {}
        for path, layer in ends.items():
            axes = {*self._tracks.of(layer).values(), *self._steps[path]}
            self.outputs[layer] = Output(path, layer, list(axes), self.options.finish[path], self.options, self.reader)

    def _planned(self, share: float) -> Plan:
        lazy = [own for own in self._inputs if own.is_lazy and own.layer in self._layers]
        if whole_call_bytes(self._layers) <= share * self.memory and self.reader.can_call(self._padded):
            logger.info("layerwise: the whole call fits in %s.", in_words(self.memory))
            return self._whole_plan()
        share -= 2 * _SLABS * bool(lazy)
        for own in lazy:
            own.slab_bytes = _SLABS * self.memory / len(lazy)
            own.axis = next((track.axes[own.layer] for track in self._tracks.in_order(own.layer)), 0)
        is_on_host = self.reader.backend.is_on_host(
            self.reader.backend.full((), 0, "float32", self.reader.place.device)
        )
        planner = Planner(self._layers, self._tracks, list(self.outputs), [own.layer for own in lazy], is_on_host)
        try:
            plan = planner.plan(share * self.memory)
        except TooLarge as error:
            raise _refusal(error, self.memory, share) from None
        check_disk(plan.disk)
        passes = [step.layout for step in (*plan.steps, *plan.last_steps) if step.layout]
        repeated = max((100 * (own.repeat - 1) for own in passes), default=0)
        message = "layerwise: %d passes, with up to %s in temporary files. Columns add up to %.0f%% to a pass."
        logger.info(message, len(passes), in_words(plan.disk), repeated)
        return plan

    def _whole_plan(self) -> Plan:
        """The model's own call as one layer, from which the outputs are taken."""

        def call(*tensors: Any) -> list[Any]:
            return nest.leaves(self.reader.call([self.reader.backend.copy(own) for own in tensors]))

        whole = kinds.unknown(Spec("the model", (), "uint8"), self._padded, call)
        whole.is_array = False
        places = [at for at, leaf in enumerate(self._leaves) if isinstance(leaf, Layer)]
        outputs = {}
        for at, (path, made), output in zip(places, self._made.items(), self.outputs.values(), strict=True):
            output.layer = _cropped(kinds.unknown(made.spec, [whole], operator.itemgetter(at)), self._cells[path])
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
        return Executor(self.plan, self._tracks, self.reader, inputs, Trimmer(_PLANNED * self.memory + beside), show)

    @property
    def home(self) -> Place:
        """Where a result in memory belongs."""
        return Place.of(self.arguments.arrays[0])

    def with_metadata(self, output: Output, result: Any) -> Any:
        like = self.arguments.first
        if (wrapper := wrapper_of(like)) is None or not applies(wrapper, False):
            return result
        path = output.name if isinstance(output.name, tuple) else (output.name,)
        with blaming(f"layerwise, output {output.name!r}"):
            return rewrapped(
                wrapper, result, like, [like], output.placed(self._steps[path], self._inputs[0].layer.shape)
            )

    def rebuilt(self, arrays: Sequence[Any]) -> Any:
        """The model's own structure, with one of these for each output."""
        rest = iter(arrays)
        return self._structure.build(next(rest) if isinstance(leaf, Layer) else leaf for leaf in self._leaves)


def _cropped(layer: Layer, cells: dict[int, range]) -> Layer:
    """Always a new layer, so that no other layer reads an output."""
    shape = tuple(len(cells[axis]) if axis in cells else length for axis, length in enumerate(layer.shape))
    return (
        kinds.identity(layer) if shape == layer.shape else kinds.sliced(layer.spec._replace(shape=shape), layer, cells)
    )


def _refusal(error: TooLarge, memory: int, share: float) -> SlicingError:
    step, needed = error.step, in_words(error.step.need / share + 1)
    if step.sweep is not None:
        return SlicingError(
            f"memory={in_words(memory)!r} is too small for even the smallest band of {step.makes[0].name}. Give at "
            f"least memory={needed!r}."
        )
    return SlicingError(
        f"{step.makes[0].name} is not known to work on a part of its input, so it must run whole, and that does not "
        f"fit in memory={in_words(memory)!r}. Give at least memory={needed!r}; or blend windows instead, with "
        "sliced(model, SlidingSlicer(..., overlap=0.5))."
    )
