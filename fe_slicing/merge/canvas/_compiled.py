"""Blending through the compiled loops."""

import math
from collections.abc import Sequence
from functools import lru_cache, partial, reduce
from typing import Any

import numpy as np

from fe_slicing.backend._base import Tensor
from fe_slicing.backend._places import Place, Workspace, along
from fe_slicing.geometry._corners import IRREGULAR, Corners, Page, Stretch
from fe_slicing.geometry._tapers import AxisWeights, Taper
from fe_slicing.geometry._tracks import Track
from fe_slicing.kernels import _compiled as compiled
from fe_slicing.merge.canvas._frame import Frame, Slot
from fe_slicing.merge.canvas._rules import Blend

_SHORT_ROW = 64
_PAGE_CELLS = 1 << 17


def is_compilable(workspace: Workspace, sample: Tensor) -> bool:
    if not workspace.in_place or workspace.dtype not in compiled.FLOATS:
        return False
    like_the_output = workspace.backend.buffer((1,), None, workspace.dtype, workspace.device)
    return all(workspace.backend.host_view(x) is not None for x in (workspace.take(sample), like_the_output))


class _TrackShares:
    """One track's shares (weights that are divided by each cell's total), with a cache of the latest ones."""

    def __init__(self, track: Track, shares: AxisWeights, dtype: str) -> None:
        self._variant = shares.variant
        self._of_variant = lru_cache(maxsize=32)(lambda variant: shares.of(variant).astype(dtype))
        self.table = lru_cache(maxsize=1)(partial(_table, track, self._variant, self._of_variant, dtype))

    def of(self, number: int) -> np.ndarray:
        return self._of_variant(self._variant(number))


def _table(track: Track, variant: Any, shares_of: Any, dtype: str, positions: Sequence[int]) -> np.ndarray:
    """The shares of the windows at these positions on a track, with a row for each."""
    table = np.zeros((len(positions), track.size(0)), dtype)
    for row, position in zip(table, positions, strict=True):
        shares = shares_of(variant(track.first + position))
        row[: len(shares)] = shares  # An irregular window may have fewer shares than the row holds.
    return table


class Factors:
    """Windows' weights as two small factors: the product of the outer tracks' shares, and the innermost's shares."""

    def __init__(self, frame: Frame, taper: Taper, dtype: str) -> None:
        shares = frame.weights(taper)
        self._axes, self._rank, self._dtype = frame.axes, len(frame.shape), dtype
        # The latest page and its factors. They are one tuple so that a thread never sees a mismatched pair.
        self._latest: tuple[Page | None, list[np.ndarray]] = None, []
        self._tracks = [_TrackShares(track, own, dtype) for track, own in zip(frame.tracks, shares, strict=True)]
        self._innermost = frame.axes.index(max(frame.axes))
        # If a few channels come last, repeat the shares over them, so that the loop gets one long row of cells and
        # channels instead of many short ones.
        trailing = frame.shape[max(frame.axes) + 1 :]
        self._trailing = trailing if math.prod(trailing) < _SHORT_ROW else (1,) * len(trailing)
        sizes = [track.size(0) for track in frame.tracks]
        self.cells_per_window = sizes.pop(self._innermost) * math.prod(self._trailing) + math.prod(sizes)

    def of_slots(self, slots: Sequence[Slot]) -> list[np.ndarray]:
        pairs = zip(self._tracks, slots, strict=True)
        return self._factors([shares.of(slot.number)[None, slot.source] for shares, slot in pairs])

    def of_page(self, page: Page) -> list[np.ndarray]:
        if (latest := self._latest)[0] is not page:
            pairs = zip(self._tracks, page.columns, strict=True)
            rows = [shares.table(column.positions)[column.choice] for shares, column in pairs]
            latest = self._latest = page, self._factors(rows)
        return latest[1]

    def _factors(self, rows: list[np.ndarray]) -> list[np.ndarray]:
        """The two factors, from each track's shares. Each array has one row for each window."""
        rank = self._rank
        factors = [
            own.reshape(len(own), *[1] * axis, -1, *[1] * (rank - axis - 1))
            for own, axis in zip(rows, self._axes, strict=True)
        ]
        inner = factors.pop(self._innermost)
        if math.prod(self._trailing) != 1:
            inner = inner * np.ones(self._trailing, self._dtype)
        return [reduce(np.multiply, factors) if factors else np.ones((len(inner), *[1] * rank), self._dtype), inner]


def _whole_start(track: Track, position: int) -> int:
    start, stop, _ = track.span(position)
    return start if stop - start == track.size(position) == track.size(0) else IRREGULAR


class CompiledBlend(Blend):
    """Blends a `Stretch` of consecutive windows in one compiled call, with no window-sized array of weights."""

    def __init__(self, taper: Taper, frame: Frame, workspace: Workspace, may_skip: bool, may_be_whole: bool) -> None:
        super().__init__(taper, frame, workspace, may_skip, may_be_whole)
        self._team = Place().team(workspace.origin)
        # Keep a view only of the whole output. `finish` gets a ring buffer's memory and could reallocate it, so a ring
        # is viewed afresh for each call.
        self._whole_memory = None if self.whole is None else self._backend.host_view(self.whole)
        if (name := (workspace.dtype, self.whole is None)) not in frame.memo:
            factors, fixed = Factors(frame, taper, workspace.dtype), frame.sweep + 1 if self.whole is None else 0
            starts = {axis: partial(_whole_start, track) for axis, track in zip(frame.axes, frame.tracks, strict=True)}
            page = _PAGE_CELLS // factors.cells_per_window
            frame.memo[name] = factors, Corners(len(frame.shape), frame.counts, starts, fixed, page)
        self._factors, self.corners = frame.memo[name]

    def _memories(self, values: Tensor) -> tuple[np.ndarray, np.ndarray] | None:
        target = self._backend.host_view(self._cells.array) if self.whole is None else self._whole_memory
        source = self._backend.host_view(values)
        return None if target is None or source is None else (target, source)

    def add(self, slots: Sequence[Slot], value: Tensor) -> None:
        if (memories := self._memories(value)) is None:
            return super().add(slots, value)
        target, source = memories
        corner = np.zeros((1, source.ndim), np.int64)
        for index, rows in self._cells.boxes(slots):
            self._blend(target[index], corner, [source[None], *self._factors.of_slots(slots)], rows)
        if self._tally is not None:
            self._count(slots, self._weights.of(slots))

    def add_stretch(self, stretch: Stretch, values: Tensor, indices: range) -> bool:
        """Add a stretch's windows from `values`, which holds the results of the windows `indices`.

        Returns False if the compiled loops cannot read the memory.
        """
        if (memories := self._memories(values)) is None:
            return False
        (target, source), (first, second), rows = memories, self._factors.of_page(stretch.page), stretch.rows
        own = slice(stretch.indices.start - indices.start, stretch.indices.stop - indices.start)
        corners = stretch.page.corners[rows]
        operands = [source[(own, *self._frame.unsqueeze)], first[rows], second[rows]]
        if self.whole is None:
            self._blend_in_ring(target, stretch.indices.start, corners, operands)
        else:
            self._blend(target, corners, operands, None)
        return True

    def _blend_in_ring(self, ring: np.ndarray, index: int, corners: np.ndarray, operands: list[np.ndarray]) -> None:
        """Blend windows into the ring. They must all cover the same rows of the swept axis as window `index`."""
        axis, corners = self._frame.swept_axis, corners.copy()
        corners[:, axis] = 0
        for box, rows in self._cells.boxes(self._frame.locate(index)):
            self._blend(ring[along(axis, box[axis])], corners, operands, rows)

    def _blend(self, target: np.ndarray, corners: np.ndarray, operands: list[np.ndarray], rows: slice | None) -> None:
        if rows is not None:
            axis = self._frame.swept_axis + 1
            operands = [x if x.shape[axis] == 1 else x[along(axis, rows)] for x in operands]
        values, first, second = operands
        compiled.blend(target, values, corners, first, second, self._team)
