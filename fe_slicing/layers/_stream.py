"""`layerwise(...).stream`: reading the model for an endless input, feeding it chunks, and finishing at the end."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from fe_slicing import nest
from fe_slicing.backend._agreement import disagree, snapshot
from fe_slicing.backend._base import Tensor
from fe_slicing.backend._gradients import differentiable
from fe_slicing.backend._places import along, shape_of
from fe_slicing.backend._random import keeping_random_state
from fe_slicing.engine._sweep import progress_bar
from fe_slicing.errors import SlicingError, blaming
from fe_slicing.layers import _sinks
from fe_slicing.layers._courses import TO_SLICERS, courses_of
from fe_slicing.layers._graph import Layer, needed_by, with_cells
from fe_slicing.layers._inputs import Arguments, Input
from fe_slicing.layers._job import Options, ends_of
from fe_slicing.layers._odd_sizes import Fitted
from fe_slicing.layers._outputs import Output
from fe_slicing.layers._plan import whole_call_bytes
from fe_slicing.layers._readers import reader_for
from fe_slicing.layers._rolling import Rolling
from fe_slicing.slicer._options import ByKey
from fe_slicing.store._budget import in_words
from fe_slicing.streams._feed import Feed, joined, parse_chunks

# The graph is read at a length of about this many cells, or less if the input would have more than this many values.
# Its layers' sizes in bytes must fit in 63 bits. If they do not, it is read again at a length that is a share of that.
_MOST_CELLS, _MOST_VALUES, _SHORTER = 1 << 43, 1 << 51, 64
_ODD_FACTORS = 3 * 3 * 5 * 5 * 7  # The length has these too, as a model's strides may.
_BAND_BYTES = 1 << 23  # A long chunk goes through in bands, of which the largest layer's has this size.
_LEAST_HISTORY = 1 << 12  # Old cells of the input are let go of once this many more have come.
_CHECKED_STRIDES = 8


def stream(options: Options, chunks: Any, axis: int, memory: int) -> Iterator[Any]:
    """Check the arguments now, and return a generator that does all the work."""
    return _results(options, parse_chunks(chunks), Feed(axis, None), memory)


def _results(options: Options, chunks: Iterator[Any], feed: Feed, memory: int) -> Iterator[Any]:
    with progress_bar(None, "cell", options.progress) as show:
        run = None
        for arrays in filter(None, map(feed.add, chunks)):
            run = run or _Run(options, feed, memory)
            for start in range(0, shape_of(arrays[0])[feed.axes[0]], run.band):
                yield from run.push(feed.cut(arrays, start, start + run.band))
            run.forget()
            show(feed.seen)
        if run is not None:
            yield from run.end()


class _Run:
    """One stream's progress. No method yields, so no mode that it sets stays on in the caller's code.

    Attributes:
        band: The most cells to push at once.
    """

    def __init__(self, options: Options, feed: Feed, memory: int) -> None:
        self._options, self._feed, self._memory = options, feed, memory
        arguments = Arguments(feed.as_arguments(feed.arrays(0, 1)))
        with differentiable(False), blaming("layerwise"):
            self._reader = reader_for(options.model, options.device, arguments)
            rows = [Input(array, self._reader, f"input {n}").layer for n, array in enumerate(arguments.arrays)]
            cells = min(_MOST_CELLS, _MOST_VALUES // max(math.prod(row.shape) for row in rows))
            try:
                self._read(rows, length := _ODD_FACTORS << (cells // _ODD_FACTORS).bit_length())
            except SlicingError as error:
                if "overflow" not in str(error.__cause__):
                    raise
                self._read(rows, length // _SHORTER)
            if self._length % self._stride:
                self._read(rows, self._length + -self._length % self._stride)
            self._rolling = self._started()
        largest = max(layer.nbytes for layer in self._courses) / self._length
        self.band = max(1, int(min(_BAND_BYTES, memory / 16) / largest))
        self._start = self._forgotten_at = 0  # The first cell that the feed keeps, and the length when that was set.

    def _read(self, rows: Sequence[Layer], length: int) -> None:
        axes, options = self._feed.axes, self._options
        shapes = ((*row.shape[:at], length, *row.shape[at + 1 :]) for row, at in zip(rows, axes, strict=True))
        self._inputs = [replace(row, shape=shape, run=None) for row, shape in zip(rows, shapes, strict=True)]
        try:
            self._fitted, self._length = Fitted(self._reader, self._inputs), length
        except SlicingError as error:
            if str(length) not in str(error):
                raise
            shape = str(self._inputs[0].shape).replace(str(length), "n")
            raise SlicingError(
                f"the model does not take inputs of shape {shape} for any n. If n is not the time axis, pass that as "
                "in stream(chunks, axis=1); and check the chunks' other axes and dtype. If those are right, the model "
                "has attention, a cumulative sum or a fixed input length, which cannot run layer by layer on a stream. "
                f"It was tried with a huge n, and the error above says how it failed. {TO_SLICERS}"
            ) from error
        paths, ends = ends_of(self._fitted, options.finish)
        self._layers = needed_by(ends)
        self._courses = courses = courses_of(
            self._layers, dict(zip(self._inputs, axes, strict=True)), self._reader.backend
        )
        self._stride = math.lcm(*(course.step.numerator for course in courses.values()))
        self._outputs = []
        for path, end, steps in zip(paths, ends, self._fitted.steps, strict=True):
            if end not in courses or courses[end].is_head:
                raise SlicingError(f"the output {path} does not grow with the stream. Return only outputs that do.")
            axes = sorted({*steps, courses[end].axis})
            self._outputs.append(Output(path, end, steps, axes, options.finish[path], options, self._reader))

    def _started(self) -> Rolling:
        ends = [output.layer for output in self._outputs]
        return Rolling(self._courses, self._inputs, ends, self._reader.backend, self._memory)

    def _placed(self, arrays: Sequence[Tensor]) -> list[Tensor]:
        return [self._reader.place.put(array) for array in arrays]

    def push(self, arrays: Sequence[Tensor]) -> list[Any]:
        """What these cells make final, in the structure that the model gives, as a list of one; or an empty list."""
        if self._feed.seen > self._length // 2:
            raise SlicingError(f"layerwise: the stream is longer than the limit of {self._length // 2:,} cells.")
        with differentiable(False):
            starts, new = self._rolling.given, self._rolling.push(self._placed(arrays))
            if not any(starts) and any(self._rolling.given):
                self._check_first()
            return self._given(new, starts)

    def _check_first(self) -> None:
        """Before the first cells are given, look for a model that computes with its input's length."""
        length = self._stride * (_CHECKED_STRIDES + -(-self._rolling.pushed // self._stride))
        if self._can_call(length):
            noise = self._feed.noise(length)
            try:
                with keeping_random_state():
                    called = self._tensors_in(self._call(noise))
            except (RuntimeError, ValueError):  # That may be too short for the model. The check at the end remains.
                return
            if self._differs(noise, called):
                raise SlicingError(f"layerwise: the model's outputs depend on its input's length. {TO_SLICERS}")

    def forget(self) -> None:
        """Let go of the cells that the stream's end will not need, and refuse if the rest outgrows the budget."""
        seen, stride = self._feed.seen, self._stride
        if seen - self._forgotten_at < min(_LEAST_HISTORY, self.band):
            return
        self._forgotten_at, self._start = seen, self._rolling.first_read() // stride * stride
        self._feed.drop_before(self._start)
        history = (seen - self._start) * sum(layer.nbytes for layer in self._inputs) // self._length
        if (held := 2 * self._rolling.bytes_held + history) > self._memory:
            raise SlicingError(
                f"layerwise: memory={in_words(self._memory)!r} is too small for the rows that this stream's layers "
                f"must keep. Give more than memory={in_words(held)!r}."
            )

    def _given(self, new: Sequence[Tensor | None], starts: Sequence[int]) -> list[Any]:
        if all(values is None for values in new):
            return []
        home, results = self._feed.places[self._fitted.main], []
        for output, values, start in zip(self._outputs, new, starts, strict=True):
            axis = self._courses[output.layer].axis
            if values is None:
                shape = (*output.shape[:axis], 0, *output.shape[axis + 1 :])
                values = self._reader.backend.full(shape, 0, output.dtype, self._reader.place.device)
            else:
                rows = range(start, start + values.shape[axis])
                _, values = output.finished(with_cells(output.layer.box, axis, rows), values)
                output.flush()
            results.append(home.put(values, private=True))
        return [self._fitted.reading.rebuilt(results)]

    def end(self) -> list[Any]:
        """The last cells. They depend on how the model pads its end, so they come from a call on the last input."""
        feed, stride = self._feed, self._stride
        self._forgotten_at = -self._length
        self.forget()
        start, tail = self._start, feed.arrays(self._start, feed.seen)
        if start:  # No cell that is due reads before `start`, so noise can go there for the check.
            lead = stride * (_CHECKED_STRIDES + -(-(feed.seen - start) // stride))
            start, tail = start - lead, list(map(joined, feed.axes, zip(feed.noise(lead), tail, strict=True)))
        with differentiable(False):
            last, given = self._tensors_in(self._call_on_last(tail)), self._rolling.given
            if self._differs(tail, last):
                raise self._refusal_of_length()
            rest = []
            for output, values, done in zip(self._outputs, last, given, strict=True):
                axis, step, _ = self._courses[output.layer]
                values = values[along(axis, slice(done - int(start / step), None))]
                rest.append(values if values.shape[axis] else None)
            return self._given(rest, given)

    def _can_call(self, length: int) -> bool:
        """Whether the model can be called directly at this length, which saves reading it again."""
        fits = whole_call_bytes(self._layers) * length / self._length <= self._memory / 2
        is_unpadded = self._fitted.reading.inputs == self._inputs and not length % self._stride
        return fits and is_unpadded and self._reader.can_call(self._inputs)

    def _call(self, arrays: Sequence[Tensor]) -> Any:
        return self._reader.call([self._reader.backend.copy(own) for own in self._placed(arrays)])

    def _call_on_last(self, arrays: Sequence[Tensor]) -> Any:
        """The model's output, before `finish`. A short stream may need padding, which only a layerwise call gives."""
        if self._start and self._can_call(shape_of(arrays[0])[self._feed.axes[0]]):
            return self._call(arrays)
        plain = replace(self._options, finish=ByKey("finish", None, {}), progress=False)
        return _sinks.in_memory(plain, self._feed.as_arguments(arrays), self._memory)

    def _tensors_in(self, output: Any) -> list[Tensor]:
        place = replace(self._reader.place, floats=None)
        pairs = zip(nest.leaves(output), self._fitted.reading.leaves, strict=True)
        return [place.put(values) for values, leaf in pairs if isinstance(leaf, Layer)]

    def _differs(self, arrays: Sequence[Tensor], called: Sequence[Tensor]) -> bool:
        """Whether a new stream of these arrays gives other cells than the first of those that a call gave."""
        rolling, starts = self._started(), range(0, shape_of(arrays[0])[self._feed.axes[0]], self.band)
        bands = [rolling.push(self._placed(self._feed.cut(arrays, start, start + self.band))) for start in starts]
        for output, values, own in zip(self._outputs, called, zip(*bands, strict=True), strict=True):
            axis, parts = self._courses[output.layer].axis, [part for part in own if part is not None]
            first = snapshot(joined(axis, parts)) if parts else None
            if first is not None and disagree(first, snapshot(values[along(axis, slice(first.shape[axis]))])):
                return True
        return False

    def _refusal_of_length(self) -> SlicingError:
        remedy = f" Pad the stream to a multiple of {self._stride} cells." * (self._feed.seen % self._stride > 0)
        return SlicingError(
            f"layerwise: the stream has ended after {self._feed.seen:,} cells, and the model's first outputs depend on "
            "its input's length, as under strided layers with 'same' padding. So the cells given so far are those of a "
            f"longer input, and not of this one.{remedy}"
        )
