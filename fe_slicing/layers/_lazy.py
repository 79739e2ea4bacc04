"""`Layerwise.lazy`: outputs whose last pass runs as they are read."""

import math
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from fe_slicing.backend._agreement import snapshot
from fe_slicing.backend._gradients import differentiable
from fe_slicing.geometry._reader import Data
from fe_slicing.layers._bands import Band
from fe_slicing.layers._executor import Executor
from fe_slicing.layers._graph import Box, Layer, with_cells
from fe_slicing.layers._job import Job, Options
from fe_slicing.layers._layout import columns, overlap
from fe_slicing.layers._plan import Step
from fe_slicing.layers._sinks import target_of
from fe_slicing.store._lazy import LazyResult

_RECENT_SHARE = 1 / 6


def lazy(options: Options, given: Data, memory: int) -> Any:
    """A LazyResult for each output array, in the structure that the model gives."""
    job = Job(options, given, memory, _RECENT_SHARE, in_order=True)
    rows, results = _Rows(job), []
    for layer, output in job.outputs.items():
        target, step = target_of(output, job.space_of(output)), rows.steps[layer]
        chunks = list(target.shape)
        if step.sweep is not None:  # A chunk spans the other axes, so that a reader in order keeps to one sweep.
            row_bytes = target.nbytes / chunks[axis := step.sweep.axis[layer]]
            chunks[axis] = min(chunks[axis], max(1, int(min(1 << 22, _RECENT_SHARE * memory / 8) / row_bytes)))
        results.append(LazyResult(target, tuple(chunks), job.arguments.data, partial(rows.read, layer)))
    return job.rebuilt(results)


class _Rows:
    """Answers the reads of one job's outputs. It keeps one sweep open, and the latest bands that it has finished.

    A read that begins in those bands, or just after them, lets the sweep go on. Any other read starts a new sweep,
    from its first row, over just the cross-section that it asks for.
    """

    def __init__(self, job: Job) -> None:
        self._job, self._lock = job, threading.Lock()
        self.steps = {layer: step for step in job.plan.last_steps for layer in step.makes}
        self._executor: Executor | None = None
        self._sweep: Iterator[Band] = iter(())
        self._covered: dict[Layer, Box] = {}  # The cells that the sweep has kept or has yet to make.
        self._recent: deque[tuple[Layer, Box, np.ndarray]] = deque()
        self._recent_bytes = 0

    def read(self, layer: Layer, cells: Sequence[range], into: np.ndarray) -> None:
        output, step = self._job.outputs[layer], self.steps[layer]
        box = output.box_in(layer.shape, tuple(range(own.start, own[-1] + 1) for own in cells))
        with self._lock, differentiable(False):
            try:
                self._prepare()
                parts = [{layer: layer.box}] if step.sweep is None else columns(step.sweep, step.widths, {layer: box})
                for part in parts:
                    for has, values in self._bands(step, layer, part[layer]):
                        _copy(values, output.box_in(output.shape, has), into, cells)
            except BaseException:
                self._covered = {}
                raise

    def _prepare(self) -> None:
        if self._executor is None:
            executor = self._job.executor()
            executor.prepare()
            self._executor = executor

    def _bands(self, step: Step, layer: Layer, box: Box) -> Iterator[tuple[Box, np.ndarray]]:
        """Bands that cover a box within one column."""
        if not self._reaches(step, layer, box):
            self._start(step, layer, box)
        axis = step.sweep.axis[layer] if step.sweep else None
        found = [(has, values) for own, has, values in self._recent if own is layer]
        yield from found
        while not found or (axis is not None and found[-1][0][axis].stop < box[axis].stop):
            own, has, values = self._next()
            if own is layer:
                found = [(has, values)]
                yield has, values

    def _reaches(self, step: Step, layer: Layer, box: Box) -> bool:
        if layer not in self._covered or overlap(left := self._covered[layer], box) != box:
            return False
        if step.sweep is None:
            return True
        axis = step.sweep.axis[layer]
        front = max((has[axis].stop for own, has, _ in self._recent if own is layer), default=left[axis].start)
        return box[axis].start - front <= len(box[axis])

    def _start(self, step: Step, layer: Layer, box: Box) -> None:
        """Sweep from this box to the end. If it spans the cross-section, the other outputs come along."""
        self._sweep, self._covered, self._recent_bytes = iter(()), {layer: box}, 0
        self._recent.clear()
        if step.sweep is not None:
            start, axes = box[step.sweep.axis[layer]].start, step.sweep.axis
            is_across = with_cells(box, axes[layer], layer.box[axes[layer]]) == layer.box
            for own in step.makes if is_across and len(list(columns(step.sweep, step.widths))) == 1 else [layer]:
                length = own.shape[axes[own]]
                rows = range(start * length // layer.shape[axes[layer]], length)
                self._covered[own] = with_cells(box if own is layer else own.box, axes[own], rows)
        self._sweep = self._executor.bands(step, self._covered.copy())  # type: ignore[union-attr]

    def _next(self) -> tuple[Layer, Box, np.ndarray]:
        layer, has, values = next(self._sweep)
        band = layer, has, snapshot(self._job.outputs[layer].finished(has, values)[1])
        self._job.outputs[layer].flush()
        self._recent.append(band)
        self._recent_bytes += band[2].nbytes
        while self._recent_bytes > _RECENT_SHARE * self._job.memory and len(self._recent) > 1:
            own, gone, values = self._recent.popleft()
            axis = self.steps[own].sweep.axis[own]  # type: ignore[union-attr]
            self._covered[own] = with_cells(self._covered[own], axis, range(gone[axis].stop, own.shape[axis]))
            self._recent_bytes -= values.nbytes
        return band


def _copy(values: np.ndarray, has: Box, into: np.ndarray, cells: Sequence[range]) -> None:
    """Copy those of the `cells` that lie in the box `has`. The cells may be strided."""
    source, target = [], []
    for own, wanted in zip(has, cells, strict=True):
        first, last = (max(0, math.ceil((edge - wanted.start) / wanted.step)) for edge in (own.start, own.stop))
        if not (found := wanted[first:last]):
            return
        source.append(slice(found.start - own.start, found.stop - own.start, found.step))
        target.append(slice(first, first + len(found)))
    into[tuple(target)] = values[tuple(source)]
