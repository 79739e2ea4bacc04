"""Choosing the height of a pass's bands, and the columns into which its other tracks are cut."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fe_slicing.layers._bands import Boxes, Pass
from fe_slicing.layers._graph import Box, Layer, with_cells

# On the host, a band of about this size is fastest: it stays in the cache, and malloc reuses its pages.
_HOST_BAND, _DEVICE_BAND = 1 << 23, 1 << 28
_LEAST_GOOD_ROWS = 4
_FRESH_PAGES = 1 << 25  # glibc maps a larger block anew each time, and every page of it then takes a fault.
_CALL_IN_BYTES = 1 << 18  # Calling a layer takes about as long as writing this many bytes.


class Layout(NamedTuple):
    """How one pass is run.

    Attributes:
        rows: The height of a band, in the pass's longest layer.
        widths: A column's width in the first target, on each track but the swept one.
        need: The working memory in bytes.
        repeat: The work of all the columns over that of one. Cells near a column's border are computed twice.
        time: An estimate, as a multiple of the least possible.
    """

    rows: int
    widths: tuple[int, ...]
    need: float
    repeat: float
    time: float


def columns(sweep: Pass, widths: tuple[int, ...], within: Boxes | None = None) -> Iterator[dict[Layer, Box]]:
    """Each column's box in each target. With `within`, only its parts that lie in those boxes."""
    within = {layer: layer.box for layer in sweep.targets} if within is None else within
    counts = (-(-length // width) for length, width in zip(_lengths(sweep), widths, strict=True))
    for numbers in itertools.product(*map(range, counts)):
        column = _column(sweep, widths, numbers)
        boxes = {layer: overlap(column[layer], box) for layer, box in within.items() if layer in column}
        if boxes := {layer: box for layer, box in boxes.items() if all(box)}:
            yield boxes


def calls_in(sweep: Pass, layout: Layout) -> int:
    """About how often a pass calls a layer."""
    count = math.prod(-(-length // width) for length, width in zip(_lengths(sweep), layout.widths, strict=True))
    return count * len(sweep.layers) * sweep.length // layout.rows


def overlap(one: Box, other: Box) -> Box:
    return tuple(range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(one, other, strict=True))


def _lengths(sweep: Pass) -> list[int]:
    return [sweep.targets[0].shape[track.axes[sweep.targets[0]]] for track in sweep.tracks[1:]]


def _column(sweep: Pass, widths: tuple[int, ...], numbers: tuple[int, ...]) -> dict[Layer, Box]:
    """Targets of other resolutions are cut at the same shares of their lengths."""
    boxes = {layer: layer.box for layer in sweep.targets}
    for track, length, width, number in zip(sweep.tracks[1:], _lengths(sweep), widths, numbers, strict=True):
        for layer, box in boxes.items():
            own = layer.shape[axis := track.axes[layer]]
            start, stop = (-(-min(length, at * width) * own // length) for at in (number, number + 1))
            boxes[layer] = with_cells(box, axis, range(start, stop))
    return {layer: box for layer, box in boxes.items() if all(box)}


def choose(sweep: Pass, room: float, is_on_host: bool, most_repeat: float) -> Layout:
    """The fastest layout that fits in `room` bytes; or if none does, the smallest that was tried.

    The search for narrower columns ends once they would do more than `most_repeat` times the work.
    """
    tried: list[Layout] = []
    for widths in _narrowing(sweep):
        trial = _Trial(sweep, widths, is_on_host)
        if tried and trial.repeat > _most_worth_repeating(sweep, tried, room, most_repeat):
            break
        tried.append(trial.highest(room))
        if tried[-1].need <= room and trial.is_ideal(tried[-1].rows):
            break
    fitting = [layout for layout in tried if layout.need <= room]
    return min(fitting, key=lambda own: own.time) if fitting else min(tried, key=lambda own: own.need)


def _most_worth_repeating(sweep: Pass, tried: Sequence[Layout], room: float, limit: float) -> float:
    """If a row of the whole cross-section fits, no cell is computed twice, and no lazy chunk is read twice."""
    if tried[0].need > room:
        return min([limit, *(layout.time for layout in tried if layout.need <= room)])
    return 0 if sweep.reads_lazily else 1


def _narrowing(sweep: Pass) -> Iterator[tuple[int, ...]]:
    """Ever narrower columns. The batch is cut first, since that repeats nothing, and then the widest track."""
    lengths, tracks = _lengths(sweep), sweep.tracks[1:]
    widths = list(lengths)
    yield tuple(widths)
    while wide := [n for n, width in enumerate(widths) if width > 1]:
        n = max(wide, key=lambda n: (not tracks[n].is_spatial, widths[n]))
        width = -(-lengths[n] // math.ceil(1.4 * -(-lengths[n] // widths[n])))
        unit = 1 << max(0, width.bit_length() - 5)  # Round widths suit strides, and the chunks of a stored result.
        widths[n] = min(widths[n] - 1, -(-width // unit) * unit)
        yield tuple(widths)


class _Trial:
    """Dry runs of one column in the middle, where every border has its full overlap."""

    def __init__(self, sweep: Pass, widths: tuple[int, ...], is_on_host: bool) -> None:
        self._sweep, self._widths, self._is_on_host = sweep, widths, is_on_host
        lengths = _lengths(sweep)
        counts = [-(-length // width) for length, width in zip(lengths, widths, strict=True)]
        self._boxes, other = (_column(sweep, widths, tuple((n - back) // 2 for n in counts)) for back in (1, 0))
        regions = sweep.regions(self._boxes)
        whole = _work(sweep, {layer: layer.box for layer in sweep.targets})
        # Of two columns, the first may need no overlap where the second does.
        self.repeat = max(1, *(round(_work(sweep, own) / whole, 6) for own in (self._boxes, other))) if whole else 1
        sizes = [layer.bytes_in(box) / sweep.length for layer, box in regions.items()]
        self._row_bytes, self._mean_row_bytes = max(sizes), sum(sizes) / len(sizes)
        rows = max(_LEAST_GOOD_ROWS, int((_HOST_BAND if is_on_host else _DEVICE_BAND) / self._row_bytes))
        self._best_rows = min(sweep.length, 1 << rows.bit_length() - 1)

    def is_ideal(self, rows: int) -> bool:
        return rows >= min(self._best_rows, 2 * _LEAST_GOOD_ROWS) and not self._takes_faults(rows)

    def _takes_faults(self, rows: int) -> bool:
        return self._is_on_host and (rows + 2) * self._row_bytes > _FRESH_PAGES

    def highest(self, room: float) -> Layout:
        """The highest bands that fit, up to the best height; or else bands of one row."""
        rows = self._best_rows
        while (need := self._need(rows)) > room and rows > 1:
            rows = max(1, (1 << (rows - 1).bit_length()) // (2 if need < 4 * room else 4))
        slowing = 0.5 / rows + 0.5 * self._takes_faults(rows) + _CALL_IN_BYTES / (rows * self._mean_row_bytes)
        return Layout(rows, self._widths, need, self.repeat, self.repeat * (1 + slowing))

    def _need(self, rows: int) -> float:
        """A few bands are enough, if they span two rows of the coarsest layer."""
        sweep = self._sweep
        share = 3 * rows / sweep.length + 2 / min(layer.shape[axis] for layer, axis in sweep.axis.items())
        boxes = {}
        for layer, box in self._boxes.items():
            length = layer.shape[axis := sweep.axis[layer]]
            count = min(length, math.ceil(share * length))
            boxes[layer] = with_cells(box, axis, range((length - count) // 2, (length + count) // 2))
        return sweep.peak(boxes, rows)


def _work(sweep: Pass, boxes: Boxes) -> float:
    """The multiplications that these boxes take, for each of their cells in the first target."""
    total = sum(layer.cost * math.prod(map(len, box)) for layer, box in sweep.regions(boxes).items())
    return total / math.prod(map(len, boxes[sweep.targets[0]]))
