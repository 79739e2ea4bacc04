"""A pass: moving bands of rows through some local layers, along one track."""

import itertools
import math
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from fe_slicing.backend._base import Backend, Tensor
from fe_slicing.layers._graph import Box, Layer, Operand, cropped, with_cells
from fe_slicing.layers._reach import SAME
from fe_slicing.layers._tracks import Track

Boxes = Mapping[Layer, Box]
Band = tuple[Layer, Box, Tensor]


class Pass:
    """Layers that run together. Whatever else they read is a *source*, which is complete before they start.

    Most layers are *rolling*: each row is computed once, and is held until its last reader has passed it. A layer that
    is as cheap as a copy and reads only sources is *direct*. It makes just the rows that its one reader asks for, again
    where two bands overlap, which costs less than joining old rows to new. A layer that reads an input is never direct.

    Args:
        layers: Each after its operands. All have the same tracks.
        targets: The layers whose rows are handed on. No layer of the pass reads them.
        tracks: The tracks, beginning with the one to sweep.
        readers: The layers that read lazy inputs.
    """

    def __init__(
        self, layers: Sequence[Layer], targets: Sequence[Layer], tracks: Sequence[Track], readers: Sequence[Layer]
    ) -> None:
        self.layers, self.targets, self.tracks = layers, targets, tracks
        self.axis = {layer: tracks[0].axes[layer] for layer in layers}
        self.length = max(layer.shape[axis] for layer, axis in self.axis.items())
        self._inner = {layer: [own for own in layer.operands if own.layer in self.axis] for layer in layers}
        self.sources = {own.layer for layer in layers for own in layer.operands if own.layer not in self.axis}
        self._users: dict[Layer, list[tuple[Layer, Operand]]] = {layer: [] for layer in layers}
        for layer in layers:
            for operand in self._inner[layer]:
                self._users[operand.layer].append((layer, operand))
        self.reads_lazily = any(layer in self.axis for layer in readers)
        self._direct = set[Layer]()
        for layer in layers:
            is_cheap = not layer.cost and bool(layer.operands) and len(self._users[layer]) == 1
            if is_cheap and all(own.layer in self._direct for own in self._inner[layer]):
                self._direct.add(layer)
        self._in_place = {layer for layer in layers if layer.in_place and self._owns(layer.operands[0].layer)}

    def _owns(self, operand: Layer) -> bool:
        return operand.is_fresh and len(self._users.get(operand, ())) == 1

    def regions(self, boxes: Boxes) -> dict[Layer, Box]:
        """The cells of each layer that these boxes of the targets need. A layer is whole on axes that are no track."""
        found = dict(boxes)
        for layer in reversed(self.layers):
            for operand in self._inner[layer] if layer in found else ():
                x, box = operand.layer, operand.box_for(found[layer])
                region = found.get(x)
                united = list(x.box)
                for axis in (track.axes[x] for track in self.tracks):
                    one, other = box[axis], (region or box)[axis]
                    united[axis] = range(min(one.start, other.start), max(one.stop, other.stop))
                found[x] = tuple(united)
        return found

    def _needs(self, operand: Operand, rows: range) -> range:
        link = operand.links.get(axis := self.axis[operand.layer])
        return link[1].cells(rows) if link else operand.layer.box[axis]

    def _closed(self, wishes: Mapping[Layer, int], done: Mapping[Layer, int]) -> dict[Layer, range]:
        """The rows that each layer must compute now, if some are to get as far as they wish. The last comes first."""
        stops, todo = dict(wishes), dict[Layer, range]()
        for layer in reversed(self.layers):
            if layer in self._direct:
                [(user, operand)] = self._users[layer]
                if user not in todo:
                    continue
                todo[layer] = self._needs(operand, todo[user])
            elif layer in stops and stops[layer] > done[layer]:
                todo[layer] = range(done[layer], stops[layer])
            else:
                continue
            for operand in self._inner[layer]:
                stops[operand.layer] = max(stops.get(operand.layer, 0), self._needs(operand, todo[layer]).stop)
        return todo

    def moves(self, regions: Boxes, rows: int) -> Iterator[tuple[Layer, Box, dict[Layer, float]]]:
        """What to compute, in order: a layer, a box of it, and the first row that each operand must hold afterwards.

        The targets advance by a band at a time, and that gives every earlier layer a *goal*. Say that bands have
        4 rows, and the first needs 20 rows of the first layer. That layer then gets there in 5 *turns* of 4 rows, and
        the later layers follow as far as they are due. So no layer computes much more than a band at once.

        Args:
            regions: From `regions`.
            rows: The height of a band in the longest layer.
        """
        spans = {layer: box[self.axis[layer]] for layer, box in regions.items()}
        done = {layer: span.start for layer, span in spans.items()}
        steps = {layer: rows * layer.shape[self.axis[layer]] / self.length for layer in spans}
        targets = [layer for layer in self.targets if layer in spans]
        for band in itertools.count(1):
            if all(done[layer] == spans[layer].stop for layer in targets):
                return
            fronts = {own: min(spans[own].stop, spans[own].start + round(band * steps[own])) for own in targets}
            goals = {own: new for own, new in self._closed(fronts, done).items() if own not in self._direct}
            turns = max((round((len(new) - 1) / steps[own]) for own, new in goals.items()), default=0)
            for turns_left in reversed(range(max(1, turns))):
                wishes = {own: new.stop - math.ceil(turns_left * steps[own]) for own, new in goals.items()}
                for layer, new in reversed(self._closed(wishes, done).items()):
                    done[layer] = new.stop
                    firsts = {own.layer: self._first_needed(own.layer, done, spans) for own in self._inner[layer]}
                    yield layer, with_cells(regions[layer], self.axis[layer], new), firsts

    def _first_needed(self, layer: Layer, done: Mapping[Layer, int], spans: Mapping[Layer, range]) -> float:
        users = () if layer in self._direct else self._users[layer]
        left = ((operand, range(done[user], spans[user].stop)) for user, operand in users if user in spans)
        return min((self._needs(operand, rows).start for operand, rows in left if rows), default=math.inf)

    def peak(self, boxes: Boxes, rows: int) -> float:
        """The most bytes that `bands` would hold at once, with room for the sink to make two copies of a band."""
        held, sizes, most = dict[Layer, Box](), Counter[Layer](), 0.0
        total = 0
        for layer, box, firsts in self.moves(self.regions(boxes), rows):
            size, axis = layer.bytes_in(box), self.axis[layer]
            copied = (own for own in layer.operands if own.layer.value is None and not self._is_at_hand(own))
            extra = sum(own.layer.bytes_in(own.box_for(box)) for own in copied) + size * layer.scratch
            extra += 3 * size if layer in self.targets else size * (layer not in self._in_place)
            most = max(most, total + extra)
            if layer not in self.targets:
                start = held[layer][axis].start if sizes[layer] else box[axis].start
                held[layer] = with_cells(box, axis, range(start, box[axis].stop))
            for own, first in firsts.items():
                cells = held[own][self.axis[own]]
                held[own] = with_cells(
                    held[own], self.axis[own], cells[int(min(len(cells), max(0, first - cells.start))) :]
                )
            for own in {layer, *firsts} & held.keys():
                total += (new := own.bytes_in(held[own])) - sizes[own]
                sizes[own] = new
        return most

    def _is_at_hand(self, operand: Operand) -> bool:
        """Whether a layer reads this operand just as it was computed, with no copy."""
        x = operand.layer
        is_in_step = len(self._users.get(x, ())) == 1 and all(reach is SAME for _, reach in operand.links.values())
        return x in self._direct or is_in_step

    def bands(
        self, boxes: Boxes, rows: int, read: Callable[[Layer, Box], Tensor], backend: Backend, tidy: Callable[[], Any]
    ) -> Iterator[Band]:
        """Compute these boxes of the targets, and give each band as it is finished.

        `read` reads from a source, and `tidy` is called before each layer that does real work.
        """
        held = {layer: _Rows(axis, backend) for layer, axis in self.axis.items()}
        for layer, box, firsts in self.moves(self.regions(boxes), rows):
            if layer.cost:
                tidy()
            values = [
                held[x].read(own.box_for(box)) if (x := own.layer) in held else read(x, own.box_for(box))
                for own in layer.operands
            ]
            for x, first in firsts.items():
                held[x].drop_before(first)
            result = (layer.in_place if layer in self._in_place else layer.run)(values, box)  # type: ignore[misc]
            del values
            if layer in self.targets:
                yield layer, box, result
            else:
                held[layer].parts.append((box, result))
            del result


class _Rows:
    """The rows of one layer that are still needed, in the parts in which they were computed."""

    def __init__(self, axis: int, backend: Backend) -> None:
        self._axis, self._backend = axis, backend
        self.parts: deque[tuple[Box, Tensor]] = deque()

    def read(self, box: Box) -> Tensor:
        axis, wanted, found = self._axis, box[self._axis], []
        for has, values in self.parts:
            if has[axis].start >= wanted.stop:
                break
            if rows := range(max(wanted.start, has[axis].start), min(wanted.stop, has[axis].stop)):
                found.append(cropped(values, has, with_cells(box, axis, rows)))
        return found[0] if len(found) == 1 else self._backend.concat(found, axis)

    def drop_before(self, first: float) -> None:
        axis, parts = self._axis, self.parts
        while parts and parts[0][0][axis].stop <= first:
            parts.popleft()
        if parts and (has := parts[0][0])[axis].start < first:
            rest = with_cells(has, axis, range(int(first), has[axis].stop))
            parts[0] = rest, self._backend.copy(cropped(parts[0][1], has, rest))  # A view would keep the whole part.
