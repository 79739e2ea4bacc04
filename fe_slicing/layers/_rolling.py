"""Pushing the rows of a stream through a graph. Each layer computes every row as soon as its inputs allow."""

import math
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from functools import cache

import numpy as np

from fe_slicing.backend._base import Backend, Tensor
from fe_slicing.backend._places import along
from fe_slicing.errors import SlicingError
from fe_slicing.layers._courses import TO_SLICERS, Course
from fe_slicing.layers._graph import Box, Layer, Operand, cropped, needed_by, with_cells
from fe_slicing.layers._reach import SAME, Mirrored, Reach, Window


class _Node:
    """One layer, and the rows of it that a later layer still needs."""

    def __init__(self, layer: Layer, course: Course) -> None:
        self.layer, (self.axis, self.step, self.is_head) = layer, course
        self.heads: list[_Node] = []  # The heads, such as x[..., :1], that this layer must wait for.
        self.sources: list[tuple[_Node, Reach]] = []  # The operands that follow the stream, and how.
        self.users: list[tuple[_Node, Reach]] = []
        self.reads: list[Callable[[range], Tensor]] = []  # For each operand, what gives its cells for some rows.
        self.crops_end = False
        self.first = self.done = 0
        self.rows: Tensor = None  # The layer's values for the rows from `first` to `done`.

    def part(self, rows: range) -> Tensor:
        if rows.start == self.first and rows.stop == self.done:
            return self.rows
        return self.rows[along(self.axis, slice(rows.start - self.first, rows.stop - self.first))]

    def needed_from(self) -> int:
        """The first row that any user will read again."""
        first = self.done
        for user, reach in self.users:
            if not user.is_complete:
                first = min(first, _first_read(reach, user.done))
        return first

    @property
    def is_complete(self) -> bool:
        return self.is_head and self.done == self.layer.shape[self.axis]


def _first_read(reach: Reach, row: int) -> int:
    """The first cell of its operand that a layer reads for this row, or for any later one."""
    if reach is SAME:
        return row
    if isinstance(reach, Window):
        return max(0, row * reach.stride - reach.before)
    turn = reach.before if isinstance(reach, Mirrored) else 0  # Mirrored padding reads backward up to there.
    return reach.cells(range(row, max(row, turn) + 1)).start


class Rolling:
    """The state of one stream in a graph that was read at a length which the stream never reaches.

    Args:
        courses: From `courses_of`.
        inputs: The layers that stand for the chunks' arrays.
        outputs: The layers whose rows are handed on. No layer reads them.
        backend: The model's.
        memory: The most bytes that a layer which does not depend on the stream may take.
    """

    def __init__(
        self,
        courses: Mapping[Layer, Course],
        inputs: Sequence[Layer],
        outputs: Sequence[Layer],
        backend: Backend,
        memory: int,
    ) -> None:
        self._backend, self._memory = backend, memory
        nodes = {layer: _Node(layer, course) for layer, course in courses.items()}
        self._inputs, self._outputs = ([nodes[layer] for layer in own] for own in (inputs, outputs))
        self._nodes = [node for node in nodes.values() if node.layer.operands]
        self._length = self._inputs[0].layer.shape[self._inputs[0].axis]
        self._fixed: dict[Layer, Tensor] = {}
        self._heads = {layer: node for layer, node in nodes.items() if node.is_head}
        for node in self._nodes:
            for operand in node.layer.operands:
                self._connect(node, operand, None if operand.layer in self._heads else nodes.get(operand.layer))

    def _connect(self, node: _Node, operand: Operand, source: _Node | None) -> None:
        layer, axis = node.layer, node.axis
        if source is None and all(out != axis for out, _ in operand.links.values()):
            node.heads += [self._heads[own] for own in needed_by([operand.layer]) if own in self._heads]
            value = cache(lambda: self._constant(operand.layer, operand.box_for(layer.box)))
            node.reads.append(lambda rows: value())
        elif source is None:
            node.reads.append(
                lambda rows: self._constant(operand.layer, operand.box_for(with_cells(layer.box, axis, rows)))
            )
        else:
            reach, box, last = operand.links[source.axis][1], operand.box_for(layer.box), layer.box[axis][-1:]
            node.sources.append((source, reach))
            source.users.append((node, reach))
            node.crops_end |= (
                not node.is_head and source.layer.shape[source.axis] - reach.cells(last).stop >= reach.step
            )
            if with_cells(box, source.axis, last) == with_cells(source.layer.box, source.axis, last):
                node.reads.append(lambda rows: source.part(reach.cells(rows)))
            else:
                node.reads.append(lambda rows: self._across(source, box, source.part(reach.cells(rows))))

    def _across(self, source: _Node, box: Box, x: Tensor) -> Tensor:
        """The cells of `box` on the other axes. Under circular padding, those run past the ends."""
        for axis, (cells, length) in enumerate(zip(box, source.layer.shape, strict=True)):
            if axis != source.axis and cells != range(length):
                x = self._backend.take(x, np.array(cells) % length, axis)
        return x

    def _constant(self, layer: Layer, box: Box) -> Tensor:
        """A box of a layer that does not depend on the stream. It may be as long as the stream, as zeros can be."""
        if (value := self._heads[layer].rows if layer in self._heads else layer.value) is not None:
            return cropped(value, layer.box, box)
        is_small = layer.nbytes <= self._memory
        if layer not in self._fixed:
            if not is_small and any(box[at] != own for at, own in enumerate(layer.box) if at not in layer.free):
                raise SlicingError(
                    f"{layer.name} makes an array as long as the whole stream, such as a table of positions. "
                    + TO_SLICERS
                )
            wanted = layer.box if is_small else box
            values = layer.run([self._constant(own.layer, own.box_for(wanted)) for own in layer.operands], wanted)  # type: ignore[misc]
            if not is_small:
                return values
            self._fixed[layer] = values
        return cropped(self._fixed[layer], layer.box, box) if layer.is_array else self._fixed[layer]

    def push(self, arrays: Sequence[Tensor]) -> list[Tensor | None]:
        """Take the next rows of each input. Returns the new rows of each output, or None."""
        for node, values in zip(self._inputs, arrays, strict=True):
            self._append(node, values, node.done + values.shape[node.axis])
        for node in self._nodes:
            if (stop := self._stop(node)) > node.done:
                rows, layer = range(node.done, stop), node.layer
                values = layer.run([read(rows) for read in node.reads], with_cells(layer.box, node.axis, rows))  # type: ignore[misc]
                self._append(node, values, stop)
                for source, _ in node.sources:
                    self._drop(source)
        found = [node.rows for node in self._outputs]
        for node in (*self._outputs, *self._inputs):
            self._drop(node)
        return found

    def _stop(self, node: _Node) -> int:
        """How far a layer can get with the rows that its operands have."""
        stop = node.layer.shape[node.axis]
        if node.heads and not all(head.is_complete for head in node.heads):
            return 0
        if node.crops_end:  # It must not give rows that it would crop if the stream ended now.
            stop -= math.ceil((self._length - self.pushed) / node.step)
        for source, reach in node.sources:
            if reach is SAME:
                stop = min(stop, source.done)
            elif not source.done:
                return 0
            elif isinstance(reach, Window):
                stop = min(stop, (source.done + reach.before - reach.size) // reach.stride + 1)
            else:
                missing = source.layer.shape[source.axis] - source.done
                stops = range(node.done + 1, min(stop, node.layer.shape[node.axis] - int(missing / reach.step)) + 1)
                stop = node.done + bisect_right(
                    stops, source.done, key=lambda end: reach.cells(range(node.done, end)).stop
                )
        return stop

    def _append(self, node: _Node, values: Tensor, stop: int) -> None:
        node.rows = values if node.rows is None else self._backend.concat([node.rows, values], node.axis)
        node.done = stop

    def _drop(self, node: _Node) -> None:
        if (first := node.needed_from()) > node.first:
            rest = node.part(range(first, node.done)) if first < node.done else None
            # A view keeps the dropped rows in memory until the next `_append`. If they are many, copy the rest now.
            is_mostly_dropped = rest is not None and first - node.first > node.done - first
            node.rows, node.first = self._backend.copy(rest) if is_mostly_dropped else rest, first

    @property
    def pushed(self) -> int:
        return self._inputs[0].done

    @property
    def given(self) -> list[int]:
        """How many rows each output has given."""
        return [node.done for node in self._outputs]

    @property
    def bytes_held(self) -> int:
        nodes = (*self._inputs, *self._nodes)
        return sum((own.done - own.first) * own.layer.nbytes // own.layer.shape[own.axis] for own in nodes)

    def first_read(self) -> int:
        """The first cell of the stream that the last row given, or any later one, depends on."""
        firsts = {node: max(0, node.done - 1) for node in self._outputs}
        for node in filter(firsts.__contains__, reversed(self._nodes)):
            for source, reach in node.sources:
                start = _first_read(reach, firsts[node])
                if isinstance(reach, Mirrored):  # The padding at the stream's end reads backward from there.
                    after = node.layer.shape[node.axis] - reach.length - reach.before
                    start = min(start, max(0, source.done - after - 1))
                firsts[source] = min(start, firsts.get(source, start))
        # A layer that is read from its first row may also be read in its padding, which only the real start gives.
        return min(firsts[node] for node in self._inputs if node in firsts) if all(firsts.values()) else 0
