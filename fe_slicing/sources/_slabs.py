"""A stand-in for a lazy array, which reads it slab by slab and one slab ahead. Plain calls and `store` share it."""

import contextvars
import math
from bisect import bisect_right
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property, partial
from typing import Any

import numpy as np

from fe_slicing._files import back_in
from fe_slicing.backend._places import cells_of, read, shape_of
from fe_slicing.errors import warn
from fe_slicing.sources._chunks import Box, chunk_edges, compressed_file
from fe_slicing.sources._locations import pinned, storage_of
from fe_slicing.sources._schedule import Pages, Schedule, schedule
from fe_slicing.sources._slab import Slab

_LARGE_CHUNK = 1 << 25


class Slabs:
    """`follow` says what will be read, and `hold` whose turn it is. Anything else is read from the array itself.

    So a wrong forecast costs time, and never gives wrong values.

    Args:
        array: Any lazy array.
        directory: Where a relative path of its own starts from.

    Attributes:
        copies: Whether indexing gives copies. A view keeps its whole slab alive.
    """

    def __init__(self, array: Any, directory: str | None) -> None:
        self._directory, self.shape, self.copies = directory, shape_of(array), False
        with back_in(directory):
            self._array = pinned(array)
        self._chunks = chunk_edges(array)
        self._schedule = Schedule([], [], [])
        self._held: dict[int, Slab] = {}
        self._turns = range(0)  # Those for which nothing is to be taken up or let go.
        self._latest: Slab | None = None
        self._ahead: dict[int, Future[Slab]] = {}
        self._thread: ThreadPoolExecutor | None = None

    def follow(self, pages: Pages, most_bytes: int, owner: object) -> None:
        """Begin a job whose slabs have up to `most_bytes`. Warnings come once for `owner`."""
        self.close()
        is_scaled = compressed_file(self._array) and (self._array.slope, self._array.inter) != (1, 0)
        itemsize = 8 if is_scaled else getattr(self._array.dtype, "itemsize", 8)
        self._schedule = schedule(pages, self.shape, self._chunks, max(1, itemsize), most_bytes)
        self._held, self._turns = {}, range(0)
        if self._chunks is not None and self._schedule.edges is not self._chunks and len(self._schedule.firsts) > 1:
            chunk_bytes = math.prod(int(np.diff(own).max()) for own in self._chunks) * itemsize
            if chunk_bytes > most_bytes:
                self._warn_of_passes(chunk_bytes, owner)

    def _warn_of_passes(self, chunk_bytes: int, owner: object) -> None:
        size = f"{chunk_bytes / 1e6:,.1f} MB"
        if name := compressed_file(self._array):
            warn(
                owner,
                "passes",
                f"{name} can only be decompressed from its start, and its {size} are too many to hold, so it is read "
                f"through about {len(self._schedule.firsts)} times. Load it first, with np.asanyarray(image.dataobj); "
                "or decompress it once, to .nii or Zarr.",
            )
        elif chunk_bytes > _LARGE_CHUNK:
            warn(
                owner,
                "passes",
                f"The input has chunks of {size}, which are too large to hold, so each is decoded several times. Load "
                "it first, or store it in smaller chunks.",
            )

    def hold(self, first: int, last: int) -> None:
        """Have the slabs of these turns in memory, and let earlier ones go."""
        firsts = self._schedule.firsts
        if (first in self._turns and last in self._turns) or not firsts:
            return
        low, high = (max(0, bisect_right(firsts, turn) - 1) for turn in (first, last))
        self._held = {number: slab for number, slab in self._held.items() if number >= low}
        for number in range(low, high + 1):
            if number not in self._held:
                with back_in(self._directory):
                    slab = self._ahead.pop(number).result() if number in self._ahead else self._reading(number)()
                self._held[number] = slab
                self._latest = slab if self._schedule.edges is self._chunks else None
        self._turns = range(firsts[low], firsts[low + 1] if low + 1 < len(firsts) else 1 << 62)
        if (following := max(self._held) + 1) < len(firsts) and not self._ahead and self._may_read_ahead:
            self._thread = self._thread or ThreadPoolExecutor(1, thread_name_prefix="fe_slicing-reader")
            self._ahead[following] = self._thread.submit(contextvars.copy_context().run, self._reading(following))

    def _reading(self, number: int) -> Callable[[], Slab]:
        return partial(
            Slab, self._array, self._schedule.edges, self._schedule.boxes[number], self._chunks, self._latest
        )

    @cached_property
    def _may_read_ahead(self) -> bool:
        """A model may change directory while the thread reads. Zarr would then take every chunk for empty."""
        with back_in(self._directory):
            return self._directory is None or not storage_of(self._array).has_relative_path

    def close(self) -> None:
        """Stop reading ahead. What is held stays."""
        if self._thread is not None:
            self._thread.shutdown(cancel_futures=True)
        self._thread, self._ahead = None, {}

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
        with back_in(self._directory):
            return read(self._array, index)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return (np.array if copy else np.asarray)(self[(slice(None),) * len(self.shape)], dtype)

    def __len__(self) -> int:
        return self.shape[0]

    def __getattr__(self, name: str) -> Any:
        """A plugin's `cut` may use more of the array than its indexing."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._array, name)
