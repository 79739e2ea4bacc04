"""One slab: some parts of a lazy array, in memory."""

import itertools
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from typing import Any

import numpy as np

from fe_slicing.backend._functions import to_number
from fe_slicing.sources._chunks import Box, Edges, read_box, strips_of
from fe_slicing.sources._schedule import units_in


class Slab:
    """The units that some boxes touch. They lie in one array, without the stretches of each axis that none does.

    Args:
        array: What to read.
        edges: Those of the units.
        boxes: In units.
        chunks: The array's own. Within the slab, a chunk is read whole or not at all.
        earlier: A slab from which to copy what it has, if its units are the same.
    """

    def __init__(
        self, array: Any, edges: Edges, boxes: np.ndarray, chunks: Edges | None, earlier: "Slab | None"
    ) -> None:
        self._edges, self._units, places = edges, [], []
        for axis, own in enumerate(edges):
            spans = {span: units_in(span, len(own) - 1) for span in set(map(tuple, boxes[:, axis].tolist()))}
            self._units.append(units := np.unique(np.concatenate(list(spans.values()))))
            places.append({span: np.searchsorted(units, numbers) for span, numbers in spans.items()})
        self._starts = [own[units].tolist() for own, units in zip(edges, self._units, strict=True)]
        self._stops = [own[units + 1].tolist() for own, units in zip(edges, self._units, strict=True)]
        self._offsets = [
            [0, *np.subtract(*pair).cumsum().tolist()] for pair in zip(self._stops, self._starts, strict=True)
        ]
        self._has = np.zeros(list(map(len, self._units)), bool)
        for box in boxes.tolist():
            self._has[np.ix_(*(own[tuple(span)] for own, span in zip(places, box, strict=True)))] = True
        for axis, own in enumerate(chunks if chunks is not None and chunks is not edges else ()):
            numbers = np.searchsorted(own, self._starts[axis], "right")
            _, firsts, choice = np.unique(numbers, return_index=True, return_inverse=True)
            self._has = np.logical_or.reduceat(self._has, firsts, axis).take(choice, axis)
        self._is_full = bool(self._has.all())
        self.cells: Any = None
        self._fill(array, earlier if earlier is not None and earlier._edges is edges else None)

    def _fill(self, array: Any, earlier: "Slab | None") -> None:
        known = np.zeros_like(self._has)
        if earlier is not None:
            shared = (
                np.intersect1d(*pair, return_indices=True)[1:] for pair in zip(self._units, earlier._units, strict=True)
            )
            ours, theirs = (np.ix_(*own) for own in zip(*shared, strict=True))
            known[ours] = self._has[ours] & earlier._has[theirs]
        parts: list[tuple[Any, Box]] = [(earlier, box) for box in self._boxes(known)]
        parts += [(None, strip) for box in self._boxes(self._has & ~known) for strip in strips_of(array, box)]
        for source, box in parts:
            values = read_box(array, box) if source is None else source.find(box)
            if len(parts) == 1 and (source is None or values.shape == source.cells.shape):
                self.cells = values
                return
            values = to_number(values)
            if self.cells is None:
                self.cells = np.empty([offsets[-1] for offsets in self._offsets], values.dtype)
            self.find(box)[...] = values
            del values

    def _boxes(self, flags: np.ndarray) -> Iterator[tuple[range, ...]]:
        """The flagged units, as a few boxes of cells that do not overlap."""
        if not flags.any():
            return
        if not flags.ndim:
            yield ()
            return
        starts, stops = self._starts[-flags.ndim], self._stops[-flags.ndim]
        changes = (flags[1:] != flags[:-1]).any(tuple(range(1, flags.ndim))) | np.not_equal(starts[1:], stops[:-1])
        for first, last in itertools.pairwise([0, *(np.flatnonzero(changes) + 1).tolist(), len(flags)]):
            yield from ((range(starts[first], stops[last - 1]), *rest) for rest in self._boxes(flags[first]))

    def find(self, box: Box) -> Any:
        """A view of a box, or None if any of it is not here. The box may have steps, but must not be empty."""
        units, index = [], []
        for cells, starts, stops, offsets in zip(box, self._starts, self._stops, self._offsets, strict=True):
            first, last = bisect_right(stops, cells.start), bisect_left(starts, cells.stop)
            if first >= last or cells.start < starts[first] or cells.stop > stops[last - 1]:
                return None
            if stops[last - 1] - offsets[last] != (shift := starts[first] - offsets[first]):
                return None
            units.append(slice(first, last))
            index.append(slice(cells.start - shift, cells.stop - shift, cells.step))
        return self.cells[tuple(index)] if self._is_full or self._has[tuple(units)].all() else None
