"""What becomes of the finished bands: arrays in memory, or files."""

import contextlib
import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fe_slicing.backend import _dtypes as dtypes
from fe_slicing.backend._agreement import disagree, snapshot
from fe_slicing.backend._base import InPlaceBackend, Tensor
from fe_slicing.backend._memory import check_fits_memory
from fe_slicing.backend._numpy._arrays import NUMPY
from fe_slicing.backend._places import Place
from fe_slicing.errors import SlicingError
from fe_slicing.geometry._reader import Data
from fe_slicing.layers._graph import Box, host_dtype, index_of, with_cells
from fe_slicing.layers._job import Job, Options
from fe_slicing.layers._outputs import Output
from fe_slicing.layers._plan import Step
from fe_slicing.store._arrays import ArrayWriter, Rounding, check_rounding
from fe_slicing.store._journal import Journal, named
from fe_slicing.store._places import Places
from fe_slicing.store._remote import journal_for
from fe_slicing.store._targets import Target
from fe_slicing.wrappers._space import Space

_BLOCK_SHARE, _MOST_BLOCK_BYTES = 1 / 24, 1 << 25
_COPIES_OF_A_BLOCK = 4  # A block is held as it is gathered, converted, and encoded.
_PLAN = {"made by": "layerwise"}


def in_memory(options: Options, given: Data, memory: int) -> Any:
    """What the model's own call returns, in the framework and on the device of the main input."""
    job = Job(options, given, memory)
    home, arrays = job.home, dict[Output, Any]()
    size = sum(target_of(output).nbytes for output in job.outputs.values())
    if home.is_on_host:  # A device refuses by itself.
        check_fits_memory(size)
    place: Any = home if isinstance(home.backend, InPlaceBackend) else Place(NUMPY)

    def write(output: Output, box: Box, values: Tensor) -> None:
        values = place.put(values)
        if output not in arrays:
            arrays[output] = place.backend.buffer(output.shape, None, place.backend.dtype(values), place.device)
        arrays[output][(*index_of(box), ...)] = values

    _run(job, write, place.is_on_host, beside=size)
    return job.rebuilt([job.with_metadata(own, home.put(arrays[own], ours=True)) for own in job.outputs.values()])


def _run(job: Job, write: Callable[[Output, Box, Tensor], Any], is_for_host: bool, beside: int = 0) -> None:
    """Give `write` each finished band of each output."""
    with job.running(beside) as executor:
        for step in job.plan.last_steps:
            for layer, box, values in executor.bands(step):
                box, values = (output := job.outputs[layer]).finished(box, values)
                if is_for_host:
                    executor.downloads.then(partial(write, output, box), values)
                else:
                    write(output, box, values)
        for output in job.outputs.values():
            output.flush()
        executor.downloads.flush()


def target_of(output: Output, space: Space | None = None) -> Target:
    """An output as `store` describes one. Each cell counts as a piece."""
    tracks = tuple((axis, output.shape[axis], 1, output.shape[axis]) for axis in output.axes)
    return Target(output.shape, host_dtype(output.dtype), tracks, 0, False, space)


def store(options: Options, given: Data, memory: int, out: Any, overwrite: bool, resume: bool, name: str | None) -> Any:
    """Write the result to files or arrays. A resume starts again, since the rows between the layers are gone.

    `name` is the argument `job`.
    """
    places = Places(out)
    job = Job(options, given, memory, _COPIES_OF_A_BLOCK * _BLOCK_SHARE)
    places.check(job.arguments.data, overwrite, resume, name)
    places.check_spaces(job.input_space)
    targets = {output.name: target_of(output, job.space_of(output)) for output in job.outputs.values()}
    places.check_names(targets)
    block_bytes = min(_MOST_BLOCK_BYTES, _BLOCK_SHARE * memory / len(job.outputs))
    roundings: dict[Any, list[Rounding]] = {}
    with contextlib.ExitStack() as stack:
        journals = {
            key: stack.enter_context(journal_for(path, overwrite, resume)) for key, path in places.paths.items()
        }
        for key, journal in journals.items():
            journal.check_job(name)
            journal.check_place(targets[key])
            if journal.record is not None and journal.record["plan"] != _PLAN:
                raise _another_job(journal.path, "it was made by a sliced function")
        made = ((job.outputs[layer], step) for step in job.plan.last_steps for layer in step.makes)
        blocks = {output: _Blocks(output, step, block_bytes) for output, step in made}
        for output, own in blocks.items():
            if (journal := journals.get(output.name)) is None:  # type: ignore[assignment]
                writer = ArrayWriter(output.name, targets[output.name], places.arrays[output.name])
                own.write = _noting(writer, roundings.setdefault(output.name, []))
            else:
                own.write = _writer(journal, targets[output.name], own.shape, name)
        if name is None or places.arrays or not all(journal.is_finished for journal in journals.values()):
            _run(job, lambda output, box, values: blocks[output].add(box, values), is_for_host=True)
        for key, found in roundings.items():
            if found:
                check_rounding(key, found)
        for key, journal in journals.items():
            journal.publish(targets[key], None)
    return places.with_opened({key: own.format.result(own.path, targets[key], None) for key, own in journals.items()})


Write = Callable[[tuple[slice, ...], np.ndarray], Any]


def _noting(writer: ArrayWriter, roundings: list[Rounding]) -> Write:
    def write(index: tuple[slice, ...], values: np.ndarray) -> None:
        if (rounding := writer.write(index, values)) is not None:
            roundings.append(rounding)

    return write


def _writer(journal: Journal, target: Target, block: list[int], name: str | None) -> Write:
    """A result that is already in place is left as it is, and is compared with this job's."""
    if not journal.is_finished:
        sizes = [block[axis] for axis, *_ in target.tracks]
        journal.start({"plan": _PLAN, "block": sizes, "arguments": {}, "weights": [], **named(name)}, target, None)
        return lambda index, values: journal.format.work.write(journal.data, index, values)
    if (earlier := journal.opened()).shape != target.shape:
        raise _another_job(journal.path, f"it has shape {earlier.shape}, and this job gives {target.shape}")

    def compare(index: tuple[slice, ...], values: np.ndarray) -> None:
        if earlier.dtype != values.dtype or disagree(earlier[index], values):
            raise _another_job(
                journal.path,
                "it holds other values than this job gives. Even another `memory` can move a label, by rounding",
            )

    return compare


def _another_job(path: Path, cause: str) -> SlicingError:
    return SlicingError(f"Cannot resume {path}, because {cause}. Pass overwrite=True, without resume, to replace it.")


class _Blocks:
    """Gathers one output's bands into blocks, since a file's chunks are higher than a band.

    Attributes:
        shape: That of a block.
        write: Set it before the first band.
    """

    write: Write

    def __init__(self, output: Output, step: Step, most_bytes: float) -> None:
        self._output, self.shape, self._axis = output, list(output.shape), None
        if step.sweep is not None and step.layout is not None:
            for track, width in zip(step.sweep.tracks[1:], step.layout.widths, strict=True):
                axis, first = track.axes[output.layer], step.makes[0]
                self.shape[axis] = -(-width * self.shape[axis] // first.shape[track.axes[first]])
            axis = self._axis = step.sweep.axis[output.layer]
            row_bytes = math.prod(self.shape) // self.shape[axis] * dtypes.bits(host_dtype(output.dtype)) / 8
            self.shape[axis] = min(self.shape[axis], 1 << max(1, int(most_bytes / row_bytes)).bit_length() - 1)
        self._open: tuple[Box, np.ndarray] | None = None

    def add(self, box: Box, values: Tensor) -> None:
        array, axis = snapshot(values), self._axis
        if axis is None:
            self.write(index_of(box), array)
            return
        rows, height = box[axis], self.shape[axis]
        for start in range(rows.start - rows.start % height, rows.stop, height):
            if self._open is None:
                block = with_cells(box, axis, range(start, min(start + height, self._output.shape[axis])))
                self._open = block, np.empty(list(map(len, block)), array.dtype)
            block, cells = self._open
            part = with_cells(box, axis, range(max(start, rows.start), min(start + height, rows.stop)))
            cells[index_of(part, block)] = array[index_of(part, box)]
            if part[axis].stop == block[axis].stop:
                self._open = None
                self.write(index_of(block), cells)
