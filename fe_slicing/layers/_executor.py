"""Running a plan's steps."""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from fe_slicing.backend._base import Tensor
from fe_slicing.backend._downloads import Downloads
from fe_slicing.backend._places import shape_of
from fe_slicing.backend._registry import is_out_of_memory
from fe_slicing.errors import SlicingError
from fe_slicing.kernels._pages import Reserve, Trimmer
from fe_slicing.layers._bands import Band, Boxes
from fe_slicing.layers._graph import Box, Layer, Reader, host_bytes, with_cells
from fe_slicing.layers._layout import columns
from fe_slicing.layers._plan import Plan, Step
from fe_slicing.layers._statistics import Statistics
from fe_slicing.layers._tracks import Tracks
from fe_slicing.layers._waiting import AsItIs, InFile, InMemory

_DOWNLOAD_SHARE = 1 / 16  # Of the budget.


class Executor:
    """Runs a plan once. Call `prepare`, and then `bands` for any of the last steps. Close it to free what it keeps.

    Args:
        inputs: For each input in memory, something that reads a box of it.
        memory: The budget in bytes.
        trimmer: Keeps the heap within it.
        show: Is told of each part of a step's `work` that is done, for a progress bar.

    Attributes:
        downloads: Brings bands from a device to the host. Whoever uses it for the last steps must flush it.
    """

    def __init__(
        self,
        plan: Plan,
        tracks: Tracks,
        reader: Reader,
        inputs: Mapping[Layer, Any],
        memory: int,
        trimmer: Trimmer,
        show: Callable[[float], Any],
    ) -> None:
        self.plan, self._tracks, self._reader, self._inputs = plan, tracks, reader, inputs
        self._memory, self._trimmer, self._show = memory, trimmer, show
        self.downloads = Downloads(reader.backend, _DOWNLOAD_SHARE * memory)
        self._kept: dict[Layer, Any] = {}
        # What a whole layer gives may be a view of what it read, so that memory must never be written again.
        self._viewed = {layer for step in plan.steps if step.sweep is None for layer in step.reads}
        self._unread: list[Layer] = []
        self._room: dict[Any, Any] = {}
        self.close = weakref.finalize(self, _close_all, self._kept)

    def prepare(self) -> None:
        """Run every step that comes before those of the outputs."""
        for step in self.plan.steps:
            self._make_room(step)
            self._run(step)
            self._unread += (layer for layer, last in self.plan.last_read.items() if last is step)
        self._make_room(None)

    def _make_room(self, step: Step | None) -> None:
        """Let go of what no step will read again. The layer that this step keeps takes over one's memory or file."""
        layer, space = step and step.keeps, None
        kind = InFile if layer in self.plan.in_files else InMemory
        needs_space = step is not None and layer is not None and (step.sweep is not None or kind is InFile)
        while self._unread:
            old = self._kept.pop(unread := self._unread.pop())
            is_free = isinstance(old, kind) and (kind is InFile or unread not in self._viewed)
            if needs_space and layer and space is None and is_free and host_bytes(unread) == host_bytes(layer):
                space = old.space
            else:
                old.close()
        if needs_space and layer:
            self._kept[layer] = kind(layer, self._order_of(layer), self._reader, space)

    def _run(self, step: Step) -> None:
        [target], reader = step.makes, self._reader
        statistics = {own: Statistics(own.reduction, target.shape, reader) for own in step.reductions if own.reduction}
        for _, box, values in self.bands(step):
            for own in statistics.values():
                own.add(box, values, self.downloads)
            if step.keeps is not None:
                self._keep(target, box, values)
            del values
        self.downloads.flush()
        for layer, own in statistics.items():
            if layer in self.plan.in_files:
                self._kept[layer] = InFile(layer, self._order_of(layer), reader)
            self._keep(layer, layer.box, reader.tensor(own.result(), layer.dtype))
        self.downloads.flush()

    def _order_of(self, layer: Layer) -> list[int]:
        """A band is one run in a file if the batch and the swept axis come first.

        On the CPU, channels are fastest innermost. A device gives the other axes in their own order.
        """
        tracks = sorted(self._tracks.in_order(layer), key=lambda track: track.is_spatial)
        leading = len(tracks) if self._reader.place.is_on_host else 1 + sum(not track.is_spatial for track in tracks)
        order = [track.axes[layer] for track in tracks[:leading]]
        return order + [axis for axis in range(len(layer.shape)) if axis not in order]

    def _keep(self, layer: Layer, box: Box, values: Any) -> None:
        if layer in self._kept:
            self.downloads.then(partial(self._kept[layer].write, box), values)
        else:
            self._kept[layer] = AsItIs(layer, values)

    def bands(self, step: Step, within: Boxes | None = None) -> Iterator[Band]:
        """Run one step, column by column. With `within`, a pass computes only those boxes of its targets."""
        if step.sweep is None or step.layout is None:
            [layer] = step.makes
            self._trimmer.check()
            values = [self._read(own.layer, own.box_for(layer.box)) for own in layer.operands]
            with _naming(layer):
                result = layer.run(values, layer.box)  # type: ignore[misc]
            del values
            if layer.is_array and shape_of(result) != layer.shape:
                raise SlicingError(
                    f"layerwise: {layer.name} declares an output of shape {layer.shape}, but gave {shape_of(result)}. "
                    "Correct its compute_output_shape, or leave it out of the model."
                )
            self._show(step.work)
            yield layer, layer.box, result
            return
        total = sum(layer.nbytes for layer in step.makes)
        with contextlib.closing(Reserve(self._room, self._memory)) as reserve:
            for boxes in columns(step.sweep, step.layout.widths, within):
                bands = step.sweep.bands(boxes, step.layout.rows, self._read, self._reader.backend, self._trimmer.check)
                while band := reserve.watched(partial(next, bands), None):
                    self._trimmer.check()
                    self._show(step.work * band[0].bytes_in(band[1]) / total)
                    yield band
                    del band

    def _read(self, layer: Layer, box: Box) -> Tensor:
        """A box of a complete layer. A box that runs past an end goes on at the other, for circular padding."""
        for axis, (cells, length) in enumerate(zip(box, layer.shape, strict=True)):
            if cells.start < 0 or cells.stop > length:
                firsts = range(cells.start // length * length, cells.stop, length)
                parts = (range(max(0, cells.start - first), min(length, cells.stop - first)) for first in firsts)
                return self._reader.backend.concat(
                    [self._read(layer, with_cells(box, axis, own)) for own in parts], axis
                )
        if layer.value is not None:
            return AsItIs(layer, layer.value).read(box)
        return (self._kept.get(layer) or self._inputs[layer]).read(box)


def _close_all(kept: dict[Layer, Any]) -> None:
    while kept:
        kept.popitem()[1].close()


@contextlib.contextmanager
def _naming(layer: Layer) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(f"fe_slicing: raised in {layer.name}, which layerwise ran whole.")
        if is_out_of_memory(error):
            error.add_note("fe_slicing: Lower `memory` to what the device has free.")
        raise
