"""Reading a job's pieces in order, as groups. Lazy arrays are read in slabs, as the pieces come to need them."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from fe_slicing import nest
from fe_slicing.backend._places import is_lazy, shape_of
from fe_slicing.config._arguments import Key
from fe_slicing.engine._group import Group, Read
from fe_slicing.engine._job import Job
from fe_slicing.errors import SlicingError
from fe_slicing.geometry._footprints import footprints
from fe_slicing.geometry._plan import Plan, Shape, has_foreign_cut
from fe_slicing.geometry._reader import Data
from fe_slicing.sources._chunks import chunk_edges, slices_lazily
from fe_slicing.sources._slabs import Slabs

_PAGE = 1024


class Pieces:
    """A cursor over some of a job's pieces. `peek` gives the next group, and `advance` moves past it. Close it after.

    Args:
        job: The job.
        indices: The pieces to read, in order; by default all. Those that a mask leaves out are passed over.
        on_read: Is shown the index and the data of every piece, even one that `skip` then leaves out.
        needs_shapes: If every piece is left out, give one anyway, marked as skipped, to show what the outputs are.
        start: Pass over the pieces before this index, until `restart` asks for them.

    Attributes:
        job: The same job, with its lazy arrays read in slabs.
    """

    def __init__(
        self,
        job: Job,
        indices: Sequence[int] | None = None,
        on_read: Callable[[int, Data], Any] | None = None,
        needs_shapes: bool = True,
        start: int = 0,
    ) -> None:
        self._given = job, range(job.readers[0].count) if indices is None else indices, needs_shapes
        self._on_read = on_read
        self._slabs: list[Slabs] = []
        self.restart(start)

    def restart(self, start: int) -> None:
        """Forget what has been read, and go on from the piece with this index."""
        self.close()
        job, indices, self._needs_shapes = self._given
        self.indices = job.unmasked(indices[bisect_left(indices, start) :])
        self._is_all_masked = self._needs_shapes and not self.indices
        self.indices = [0] if self._is_all_masked else self.indices
        self.job, self._slabs = followed(job, self.indices) if job.lazy_keys else (job, list[Slabs]())
        self._on_host = None if self._on_read is None else self._for_watching()
        self._position = 0  # How many of `indices` have been advanced past, or have been read into `_waiting`.
        # A grid knows its pieces' shapes, so that a whole group can be cut at once. Other pieces are read one by one.
        self._knows_shapes = not job.may_skip and all(reader.knows_shapes for reader in job.readers)
        self._alike_until, self._rows = 0, dict[Key, int]()
        self._unread: Iterator[Read] | None = None
        self._waiting: list[Read] = []

    def _for_watching(self) -> Job | None:
        """If pieces are cut on a device, `on_read` gets its own from the host. Each download would be a wait."""
        job = self.job
        if not job.reading.sends_to_device(job.readers[0].data):
            return None
        is_repeatable = not any(map(has_foreign_cut, job.plans))
        return job.reopened(job.data, replace(job.reading, bound_for=None, skips=False)) if is_repeatable else None

    def peek(self, size: int, last: float = float("inf")) -> Group | None:
        """Up to `size` pieces of equal shape; or None if no piece up to the index `last` is left to run."""
        if not self._knows_shapes:
            return self._read_ahead(size, last)
        indices, start = self.indices, self._position
        if start == len(indices) or indices[start] > last:
            return None
        if start >= self._alike_until:
            stop = min([reader.alike_until(indices[start]) for reader in self.job.readers])
            self._alike_until, self._rows = bisect_left(indices, stop), {}
        stop = start + size if start + size < self._alike_until else self._alike_until
        for slabs in self._slabs:
            slabs.hold(start, stop - 1)
        group = Group(self.job, indices[start:stop], None, self._rows)
        if self._on_read is not None:
            watched = group if self._on_host is None else Group(self._on_host, group.indices, None, {})
            for member, index in enumerate(group.indices):
                self._on_read(index, watched.piece(member).data)
        return group

    def advance(self, group: Group) -> None:
        if self._knows_shapes:
            self._position += len(group.indices)
        else:
            del self._waiting[: len(group.indices)]

    @property
    def holds_several(self) -> bool:
        """Whether more than one piece has been read and not advanced past."""
        return len(self._waiting) > 1

    def must_merge_after(self, index: int) -> bool:
        """Whether the pieces up to this one must be merged before another is read."""
        return any(reader.must_merge_after(index) for reader in self.job.readers)

    def close(self) -> None:
        self._unread = None  # The generator holds the last piece, and this cursor too.
        for slabs in self._slabs:
            slabs.close()

    def __iter__(self) -> Iterator[Read]:
        """Every piece, the skipped ones too. Use either this or `peek`."""
        each, on_host = _each(self.job, self.indices), self._on_host and _each(self._on_host, self.indices)
        for position, index in enumerate(self.indices):
            for slabs in self._slabs:
                slabs.hold(position, position)
            data, is_skipped = next(each)
            if self._on_read is not None:
                self._on_read(index, next(on_host)[0] if on_host else data)
            holes, nodata = None, self.job.nodata
            if nodata is not None:
                holes, is_empty = nodata.holes(self.job.readers[0].data, self.job.plans[0], index, data)
                data, is_skipped = nodata.filled(data), is_skipped or is_empty
            yield Read(index, data, is_skipped or self._is_all_masked, holes)

    def _read_ahead(self, size: int, last: float) -> Group | None:
        waiting, count = self._waiting, 0
        while count < size and (count < len(waiting) or self._read_next(last)):
            if count and _shapes(waiting[count]) != _shapes(waiting[0]):
                break
            count += 1
        return Group(self.job, [piece.number for piece in waiting[:count]], waiting[:count], {}) if count else None

    def _read_next(self, last: float) -> bool:
        """Add the next piece that is to run to `_waiting`. Returns whether there is one."""
        if self._waiting and self.must_merge_after(self._waiting[-1].number):
            return False
        self._unread = self._unread or iter(self)
        while self._position < len(self.indices) and (self._waiting or self.indices[self._position] <= last):
            piece = next(self._unread)
            self._position += 1
            if not piece.is_skipped or (self._needs_shapes and self._position == len(self.indices)):
                self._waiting.append(piece)
                self._needs_shapes = False
                return True
        return False


def _each(job: Job, indices: Sequence[int]) -> Iterator[tuple[Data, bool]]:
    """The data of each piece from all the readers, and whether any of those skips it."""
    for (_, data, is_skipped), *others in zip(*(reader.pieces(indices) for reader in job.readers), strict=True):
        for _, more, is_also_skipped in others:
            data, is_skipped = {**data, **more}, is_skipped or is_also_skipped
        yield data, is_skipped


def _shapes(piece: Read) -> list[tuple[int, ...]]:
    return [shape_of(leaf) for leaf in nest.leaves(piece.data)]


def followed(job: Job, indices: Sequence[int]) -> tuple[Job, list[Slabs]]:
    """The job with Slabs in place of its chunked arrays, and those Slabs, ready for these pieces in turn."""
    data, found = dict(job.data), []
    for cutter, reader in zip(job.cutters, job.readers, strict=True):
        for key in (key for key in reader.data if key in job.lazy_keys and cutter.cuts_by_plan):
            is_foreign = has_foreign_cut(reader.plan)
            data[key] = nest.map_leaves(partial(_stand_in, is_foreign), data[key])
            cuts = [key in level.cuts for level, _ in cutter.with_plans(reader.plan)]
            for slabs in (leaf for leaf in nest.leaves(data[key]) if isinstance(leaf, Slabs)):
                slabs.copies = is_foreign or bool(job.skippers)
                slabs.reads_ahead &= job.reading.reads_ahead
                found.append((slabs, partial(_boxes_read, reader.plan, indices, slabs.shape, cuts), cutter.slicer))
    for slabs, pages, owner in found:
        slabs.follow(pages, job.reading.slab_bytes // len(found), owner, is_masked=job.kept is not None)
    return job.reopened(data, job.reading) if found else job, [slabs for slabs, _, _ in found]


def _boxes_read(
    plan: Plan, indices: Sequence[int], shape: Shape, cuts: Sequence[bool]
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Page by page, the pieces' places in `indices`, and the box that each reads of an array of this shape."""
    for start in range(0, len(indices), _PAGE):
        try:
            boxes = footprints(plan, np.array(indices[start : start + _PAGE]), shape, cuts)
        except SlicingError:  # A plugin's windows need not be boxes. They are then read one by one.
            return
        is_real = (boxes[..., 1] > boxes[..., 0]).all(1)
        yield start + np.flatnonzero(is_real), boxes[is_real]


def _stand_in(is_foreign: bool, leaf: Any) -> Any:
    """A plugin's own `cut` may count on getting a Dask array or a DataArray when it indexes one."""
    if not is_lazy(leaf) or isinstance(leaf, Slabs) or chunk_edges(leaf) is None:
        return leaf
    return leaf if is_foreign and slices_lazily(leaf) else Slabs(leaf)
