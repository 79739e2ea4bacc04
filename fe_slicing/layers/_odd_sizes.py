"""Reading a model at lengths that it takes, and finding the cells of its outputs that belong to the unpadded input."""

import itertools
import operator
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

from fe_slicing import nest
from fe_slicing.backend import _dtypes as dtypes
from fe_slicing.errors import SlicingError
from fe_slicing.layers import _kinds as kinds
from fe_slicing.layers._graph import Layer, Reader, WrongShape, needed_by
from fe_slicing.layers._tracks import Tracks

_MOST_MULTIPLE = 1 << 16
_POWERS_OF_TWO = [1 << n for n in range(1, 9)]

Shapes = tuple[tuple[int, ...], ...]
# For some axes of an output: the input's axis that it follows, and how many input cells make one output cell.
Steps = dict[int, tuple[int, Fraction]]


class Reading(NamedTuple):
    """A model's graph for some inputs. `leaves` are those of its output, with a layer for each tensor."""

    inputs: list[Layer]
    structure: nest.Structure
    leaves: list[Any]
    tracks: Tracks

    @property
    def outputs(self) -> list[Layer]:
        return [leaf for leaf in self.leaves if isinstance(leaf, Layer)]

    def rebuilt(self, arrays: Sequence[Any]) -> Any:
        """The model's own structure, with one of these for each output."""
        rest = iter(arrays)
        return self.structure.build(next(rest) if isinstance(leaf, Layer) else leaf for leaf in self.leaves)


class Fitted:
    """Reads a model. If it fails at the inputs' own lengths, they are padded to multiples of its strides.

    Attributes:
        main: The number of the first input of the highest rank. The others are padded in step with it.
        usual: Each input's spatial axes, as far as its rank shows them.
        reading: The graph, whose inputs are the padded ones.
        steps: For each output, how its axes follow those of the main input.
        ends: For each output, the cells that do not come from padding, on the axes that have such.
    """

    def __init__(self, reader: Reader, inputs: Sequence[Layer]) -> None:
        self._reader, self._inputs = reader, inputs
        self.main = max(range(len(inputs)), key=lambda number: len(inputs[number].shape))
        self.usual = {layer: reader.usual_space(len(layer.shape)) for layer in inputs}
        self._tried: dict[Shapes, Reading | None] = {}
        self._errors: list[WrongShape] = []
        self.reading = self._first_that_works()
        padded = self.reading.inputs[self.main]
        self.steps = [self._steps_on_tracks(output, padded) for output in self.reading.outputs]
        padding = list(map(operator.sub, padded.shape, inputs[self.main].shape))
        # Unpadded axes are tried too: in a flattened picture, the padding of one axis may lie among the real cells.
        for axis in self.usual[inputs[self.main]] if any(padding) else ():
            if not all(axis in dict(steps.values()) for steps in self.steps):
                self._add_steps_by_trial(axis)
        self.ends = [
            {axis: range(max(1, output.shape[axis] - padding[at] // step)) for axis, (at, step) in steps.items()}
            for output, steps in zip(self.reading.outputs, self.steps, strict=True)
        ]

    def lopsided_axes(self) -> set[int]:
        """The axes of the main input on which the model crops or pads one end more than the other."""
        padded, tracks = self.reading.inputs[self.main], self.reading.tracks
        found = {track for output in self.reading.outputs for track in tracks.of(output) if padded in track.axes}
        return {track.axes[padded] for track in found if track.is_lopsided_after(padded)}

    def _attempt(self, shapes: Shapes) -> Reading | None:
        if shapes not in self._tried:
            inputs = [
                kinds.padded(x.name, x, [(0, new - old) for old, new in zip(x.shape, shape, strict=True)], self._reader)
                for x, shape in zip(self._inputs, shapes, strict=True)
            ]
            try:
                structure, leaves = self._reader.read(inputs)
            except WrongShape as error:
                self._tried[shapes] = None
                self._errors.append(error)
            else:
                layers = needed_by(leaf for leaf in leaves if isinstance(leaf, Layer))
                self._tried[shapes] = Reading(inputs, structure, leaves, Tracks(layers, self.usual, True))
        return self._tried[shapes]

    def _in_step(self, lengths: Mapping[int, int]) -> Shapes:
        """The shapes if the main input has these lengths, and the others of its rank grow in proportion."""
        main = self._inputs[self.main]

        def grown(x: Layer, axis: int) -> int:
            follows = axis in lengths and len(x.shape) == len(main.shape) and (x.shape[axis] > 1 or x is main)
            return -(-x.shape[axis] * lengths[axis] // main.shape[axis]) if follows else x.shape[axis]

        return tuple(tuple(grown(x, axis) for axis in range(len(x.shape))) for x in self._inputs)

    def _first_that_works(self) -> Reading:
        main = self._inputs[self.main]
        products = itertools.accumulate(self._reader.strides(), operator.mul)
        for multiple in sorted({1, *_POWERS_OF_TWO, *(own for own in products if own <= _MOST_MULTIPLE)}):
            lengths = {axis: _rounded_up(main.shape[axis], multiple) for axis in self.usual[main]}
            if reading := self._attempt(self._in_step(lengths)):
                self._multiple = multiple
                return reading if multiple == 1 else self._attempt(self._by_strides(reading)) or reading
        raise self._refusal() from self._errors[0].__cause__

    def _by_strides(self, reading: Reading) -> Shapes:
        """The shapes that the graph's own strides call for, since a multiple may have worked by chance.

        Strides differ between the axes. An input that shares no track with the main one goes by its own strides.
        """
        main, tracks = reading.inputs[self.main], reading.tracks

        def own_length(number: int, axis: int) -> int:
            stride, length = tracks.stride(reading.inputs[number], axis), self._inputs[number].shape[axis]
            return _rounded_up(length, stride if stride <= _MOST_MULTIPLE else self._multiple)

        shapes = self._in_step({axis: own_length(self.main, axis) for axis in self.usual[self._inputs[self.main]]})
        return tuple(
            tuple(
                new if new == self._inputs[n].shape[axis] or tracks.joins(x, axis, main) else own_length(n, axis)
                for axis, new in enumerate(shape)
            )
            for n, (x, shape) in enumerate(zip(reading.inputs, shapes, strict=True))
        )

    def _steps_on_tracks(self, output: Layer, source: Layer) -> Steps:
        steps = {}
        for track, axis in self.reading.tracks.of(output).items():
            if track.is_spatial and (at := track.axes.get(source)) is not None:
                steps[axis] = at, track.steps_from(source).get(output) or Fraction(source.shape[at], output.shape[axis])
        return steps

    def _add_steps_by_trial(self, axis: int) -> None:
        """Behind a layer that runs whole, no track shows where an axis went. So see which axes grow along with it."""
        padded = self.reading.inputs[self.main]
        added = max(self._multiple, self.reading.tracks.stride(padded, axis))
        lengths = {**dict(enumerate(padded.shape)), axis: padded.shape[axis] + added}
        if (longer := self._attempt(self._in_step(lengths))) is None:
            raise self._unclear()
        for steps, old, new in zip(self.steps, self.reading.outputs, longer.outputs, strict=True):
            for out, growth in enumerate(map(operator.sub, new.shape, old.shape)):
                if growth and steps.setdefault(out, (axis, Fraction(added, growth)))[0] != axis:
                    raise self._unclear()

    def _unclear(self) -> SlicingError:
        return SlicingError(
            f"the model needs its input padded to {self.reading.inputs[self.main].shape}, and there is no telling "
            "which cells of its output come from that padding. Pad the input yourself, and crop the result."
        )

    def _refusal(self) -> SlicingError:
        main, floats = self._inputs[self.main], self._reader.place.floats
        remedy = "Check that the model takes such inputs."
        if len(main.shape) < len(self.usual[main]) + 2:
            remedy = "Does the input lack an axis for the batch or the channels?"
        elif floats and dtypes.is_exact(main.dtype):
            remedy = (
                f"The input has dtype {main.dtype}: convert it, or pass a function such as lambda x: model(x.float())."
            )
        return SlicingError(
            f"the model cannot be read for inputs of shape {[x.shape for x in self._inputs]}, even if they are padded: "
            f"{self._errors[0]} {remedy} If the model cannot be exported, cut the input with a slicer instead, as in "
            "sliced(model, SlidingSlicer(...)), which runs any function."
        )


def _rounded_up(length: int, multiple: int) -> int:
    return -(-length // multiple) * multiple
