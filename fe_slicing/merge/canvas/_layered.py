"""Rules that need every window's value for a cell before they can choose one.

The values are kept in layers, and windows that cannot overlap share a layer. So the cost depends on the amount of
overlap, and not on how many distinct values there are.
"""

import math
from collections.abc import Sequence

import numpy as np

from fe_slicing.backend import _dtypes as dtypes
from fe_slicing.backend._base import Tensor
from fe_slicing.backend._places import Workspace
from fe_slicing.merge.canvas._frame import Frame, Slot
from fe_slicing.merge.canvas._rules import Rule


class Vote(Rule):
    """The commonest label, and the smallest of those that tie. NaN counts as the largest label."""

    def __init__(self, frame: Frame, workspace: Workspace, may_skip: bool) -> None:
        super().__init__(frame, workspace, may_skip)
        highest = dtypes.extremes(workspace.dtype)[1]  # Empty cells hold this, so they sort after the real votes.
        self._layers = {layer: self._buffer("set", highest, workspace.dtype) for layer in frame.layers}

    def add(self, slots: Sequence[Slot], value: Tensor) -> None:
        self._layers[self._frame.layer(slots)].put(slots, value)
        self._count(slots)

    def values(self, start: int, stop: int, received: Tensor) -> Tensor:
        backend, workspace = self._backend, self._workspace
        counts = self.received(start, stop) if received is None else received
        votes = backend.stack([layer.take(start, stop) for layer in self._layers.values()], 0)
        if dtypes.kind(workspace.dtype) != "f":
            return self._commonest(votes, counts)[0]
        # NaN is counted apart, since it neither sorts nor equals itself.
        is_nan = votes != votes
        nans = backend.sum(backend.cast(is_nan, "float32"), [0])
        others = counts - nans
        winner, most = self._commonest(
            backend.where(is_nan, workspace.scalar(math.inf, workspace.dtype), votes), others
        )
        nan_wins = (nans > backend.cast(most, "float32")) | (others == 0)
        return backend.where(nan_wins, workspace.scalar(math.nan, workspace.dtype), winner)

    def _commonest(self, votes: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
        """Each cell's commonest label and its number of votes. Only a cell's `counts` lowest values are votes."""
        backend = self._backend
        votes = backend.sort_first_axis(votes)
        winner = votes[0]
        one = streak = longest = self._workspace.scalar(1, "int32")
        for rank in range(1, len(self._layers)):
            streak = backend.where(votes[rank] == votes[rank - 1], streak + one, one)
            leads = (streak > longest) & (counts > rank)
            winner, longest = backend.where(leads, votes[rank], winner), backend.where(leads, streak, longest)
        return winner, longest


class Nearest(Rule):
    """The mode "crop" when windows may be skipped: each cell takes its value from the nearest window that ran."""

    def __init__(self, frame: Frame, workspace: Workspace) -> None:
        super().__init__(frame, workspace, may_skip=True)
        self._key_dtype = workspace.supported("float64")
        cells = frame.cut_shape(frame.lengths)
        self._layers = {
            layer: (self._buffer("set", math.inf, self._key_dtype, cells), self._buffer("set", 0, workspace.dtype))
            for layer in frame.layers
        }

    def add(self, slots: Sequence[Slot], value: Tensor) -> None:
        keys, values = self._layers[self._frame.layer(slots)]
        values.put(slots, value)
        keys.put(slots, self._workspace.constant(self._keys(slots), self._key_dtype))
        self._count(slots)

    def _keys(self, slots: Sequence[Slot]) -> np.ndarray:
        """A sort key for each cell of the window. The window with the lowest key gets the cell.

        The key is the squared distance from the window's centre as a whole number, plus a fraction that breaks ties in
        favour of the earlier window. Cells in a core that the plan sets get negative keys, so they beat any cell
        outside a core.
        """
        keys, scale = np.zeros(()), 1.0
        for number, (slot, track) in enumerate(zip(slots, self._frame.tracks, strict=True)):
            scale /= track.windows.count
            distances = (2 * np.arange(slot.size)[slot.source] + 1 - slot.size) ** 2
            keys = keys + self._frame.along_track(number, distances) + slot.number * scale
        return keys if (core := self._frame.core(slots)) is None else np.where(core, -1 / (1 + keys), keys)

    def values(self, start: int, stop: int, received: Tensor) -> Tensor:
        backend = self._backend
        (best, chosen), *others = (
            (keys.take(start, stop), values.take(start, stop)) for keys, values in self._layers.values()
        )
        for keys, values in others:
            chosen, best = backend.where(keys < best, values, chosen), backend.minimum(keys, best)
        return chosen


class Earliest(Nearest):
    """The mode "first" when windows may be skipped: each cell takes its value from the earliest window that ran."""

    def _keys(self, slots: Sequence[Slot]) -> np.ndarray:
        counts = [track.windows.count for track in self._frame.tracks]
        turn = np.ravel_multi_index([slot.number for slot in slots], counts) if self._frame.is_grid else slots[0].number
        return np.full(self._frame.cut_shape([slot.source.stop - slot.source.start for slot in slots]), turn)
