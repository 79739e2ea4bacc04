"""A stand-in for a lazy array that loads it slab by slab, and prefetches one slab. Plain calls and `store` use it."""

import contextvars
import itertools
import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from fe_slicing.backend._functions import to_number
from fe_slicing.backend._places import cells_of, read, shape_of
from fe_slicing.errors import warn
from fe_slicing.sources._chunks import Box, Edges, chunk_edges, compressed_file, read_box, strips_of
from fe_slicing.sources._locations import Computed
from fe_slicing.sources._schedule import Pages, Schedule, schedule, units_in

_LARGE_CHUNK = 1 << 25


class Slabs:
    """A lazy array that is indexed from slabs in memory. `follow` forecasts the reads, and `hold` loads their slabs.

    Cells that no slab holds are read from the array itself, so a wrong forecast costs only time.

    Attributes:
        copies: Whether indexing returns copies instead of views. A view would keep its whole slab in memory.
    """

    def __init__(self, array: Any) -> None:
        self._array, self.shape, self.copies = array, shape_of(array), False
        self.reads_ahead = not isinstance(array, Computed)  # Two models may not be safe to run at once.
        self._chunks = chunk_edges(array)
        self._schedule = Schedule([], [], [])
        self._held: dict[int, _Slab] = {}
        self._turns = range(0)  # The turns for which `hold` has nothing to load or release.
        self._latest: _Slab | None = None
        self._ahead: dict[int, Future[_Slab]] = {}
        self._thread: ThreadPoolExecutor | None = None

    def follow(self, pages: Pages, most_bytes: int, owner: object, is_masked: bool = False) -> None:
        """Plan slabs of up to `most_bytes` for the reads in `pages`. A warning is issued only once for each `owner`."""
        self.close()
        is_scaled = compressed_file(self._array) and (self._array.slope, self._array.inter) != (1, 0)
        itemsize = 8 if is_scaled else getattr(self._array.dtype, "itemsize", 8)
        self._schedule = schedule(pages, self.shape, self._chunks, max(1, itemsize), most_bytes, is_masked)
        self._held, self._turns = {}, range(0)
        if self._chunks is not None and self._schedule.edges is not self._chunks and len(self._schedule.firsts) > 1:
            chunk_bytes = math.prod(int(np.diff(own).max()) for own in self._chunks) * itemsize
            if chunk_bytes > most_bytes and (chunk_bytes > _LARGE_CHUNK or compressed_file(self._array)):
                warn(owner, "passes", self._advice(f"{chunk_bytes / 1e6:,.1f} MB"))

    def _advice(self, chunk_size: str) -> str:
        if name := compressed_file(self._array):
            return (
                f"{name} can only be decompressed from its start, and its {chunk_size} are too many to hold, so it is "
                f"read through about {len(self._schedule.firsts)} times. Load it first, with "
                "np.asanyarray(image.dataobj); or decompress it once, to .nii or Zarr."
            )
        return (
            f"The input has chunks of {chunk_size}, which are too large to hold, so each is decoded several times. "
            "Load it first, or store it in smaller chunks."
        )

    def hold(self, first: int, last: int) -> None:
        """Load the slabs for the turns from `first` to `last` inclusive, and release earlier slabs."""
        firsts = self._schedule.firsts
        if (first in self._turns and last in self._turns) or not firsts:
            return
        low, high = (max(0, bisect_right(firsts, turn) - 1) for turn in (first, last))
        self._held = {number: slab for number, slab in self._held.items() if number >= low}
        for number in range(low, high + 1):
            if number not in self._held:
                slab = self._ahead.pop(number).result() if number in self._ahead else self._read(number, self._latest)
                self._held[number] = slab
                self._latest = slab if self._chunks is not None else None
        self._turns = range(firsts[low], firsts[low + 1] if low + 1 < len(firsts) else 1 << 62)
        if (following := max(self._held) + 1) < len(firsts) and not self._ahead and self.reads_ahead:
            self._thread = self._thread or ThreadPoolExecutor(1, thread_name_prefix="fe_slicing-reader")
            in_context = contextvars.copy_context().run
            self._ahead[following] = self._thread.submit(in_context, self._read, following, self._latest)

    def _read(self, number: int, earlier: "_Slab | None") -> "_Slab":
        return _Slab(self._array, self._schedule.edges, self._schedule.boxes[number], self._chunks, earlier)

    def close(self) -> None:
        """Stop reading ahead, but keep the slabs that are loaded."""
        if self._thread is not None:
            self._thread.shutdown(cancel_futures=True)
        self._thread, self._ahead = None, {}

    def drop(self) -> None:
        """Stop reading ahead, and release the slabs that are loaded."""
        self.close()
        self._held, self._turns, self._latest = {}, range(0), None

    @property
    def _sample(self) -> Any:
        return next((slab.cells for slab in self._held.values()), None)

    @property
    def dtype(self) -> Any:
        return self._array.dtype if self._sample is None else self._sample.dtype

    @property
    def gives_numpy(self) -> bool:
        return self._chunks is not None if self._sample is None else isinstance(self._sample, np.ndarray)

    @property
    def holds_one(self) -> bool:
        return len(self._held) == 1

    def find(self, box: Box) -> Any:
        """A view of a box, or None if no slab has all of it."""
        for slab in self._held.values():
            if (view := slab.find(box)) is not None:
                return view
        return None

    def __getitem__(self, index: Any) -> Any:
        parts = index if isinstance(index, tuple) else (index,)
        if all(part is ... or type(part) in (slice, int) for part in parts) and len(parts) <= len(self.shape) + 1:
            cells = cells_of(parts, self.shape)
            box = [range(own, own + 1) if isinstance(own, int) else own for own in cells]
            if all(own and own.step > 0 for own in box) and (view := self.find(box)) is not None:
                if box != cells:
                    view = view[(*(0 if isinstance(own, int) else slice(None) for own in cells), ...)]
                return view.copy() if self.copies and isinstance(view, np.ndarray) else view
        return read(self._array, index)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return (np.array if copy else np.asarray)(self[(slice(None),) * len(self.shape)], dtype)

    def __len__(self) -> int:
        return self.shape[0]

    def __getattr__(self, name: str) -> Any:
        """Forward to the array, since a plugin's `cut` may use its attributes as well as index it."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._array, name)


class _Slab:
    """The units that some boxes touch, packed into the array `cells`. Untouched stretches of an axis are left out.

    Args:
        array: What to read.
        edges: For each axis, the cell positions at which units start or stop.
        boxes: The boxes to hold, counted in units.
        chunks: The edges of the array's chunks. Within the slab, a chunk is read whole or not at all.
        earlier: The previous slab. If it has the same `edges`, shared cells are copied from it instead of read again.
    """

    def __init__(
        self, array: Any, edges: Edges, boxes: np.ndarray, chunks: Edges | None, earlier: "_Slab | None"
    ) -> None:
        # For each axis: the units that are held, where they start and stop in the array, and their edges in `cells`.
        self._edges, self._units, self._starts, self._stops, self._offsets, places = edges, [], [], [], [], []
        for axis, own in enumerate(edges):
            spans = {span: units_in(span, len(own) - 1) for span in set(map(tuple, boxes[:, axis].tolist()))}
            self._units.append(units := np.unique(np.concatenate(list(spans.values()))))
            self._starts.append(own[units].tolist())
            self._stops.append(own[units + 1].tolist())
            self._offsets.append([0, *(own[units + 1] - own[units]).cumsum().tolist()])
            places.append({span: np.searchsorted(units, numbers) for span, numbers in spans.items()})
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

    def _fill(self, array: Any, earlier: "_Slab | None") -> None:
        known = np.zeros_like(self._has)
        if earlier is not None:
            pairs = zip(self._units, earlier._units, strict=True)
            shared = (np.intersect1d(*pair, return_indices=True)[1:] for pair in pairs)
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
