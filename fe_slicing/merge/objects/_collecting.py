"""What the mergers of boxes and of points share: gathering the records, and giving the chosen rows back."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fe_slicing.errors import SlicingError, warn
from fe_slicing.geometry._piece import Piece
from fe_slicing.merge._base import MergeContext, Merger
from fe_slicing.merge.objects import _records as records
from fe_slicing.merge.objects._records import Columns, title

_MOST_CHANNELS = 4
_FLOAT32_REACH = 1 << 21  # Beyond this, float32 is coarser than a quarter of a cell.


class Part(NamedTuple):
    """The objects that one piece found in one sample. `shape` is the piece's, with its padding."""

    piece: Piece
    shape: tuple[int, ...]
    sample: int
    objects: int


@dataclass(frozen=True)
class Found:
    """Every object of every piece. Arrays have a row for each, and a column for each of `axes`."""

    columns: Columns
    parts: Sequence[Part]
    axes: Sequence[int]

    def each(self, values: Sequence[Any]) -> np.ndarray:
        """A value for each part, as one for each object."""
        return np.repeat(np.array(values), [part.objects for part in self.parts], 0)

    @property
    def origins(self) -> np.ndarray:
        return self.each([[part.piece.origin[at] for at in self.axes] for part in self.parts])

    @property
    def lengths(self) -> np.ndarray:
        return self.each([[part.shape[at] for at in self.axes] for part in self.parts])

    @property
    def samples(self) -> np.ndarray:
        return self.each([part.sample for part in self.parts])

    def bounds(self, field: str) -> tuple[np.ndarray, np.ndarray]:
        """The starts and stops of the pieces' windows or cores."""
        spans = [[getattr(part.piece, field)[at] for at in self.axes] for part in self.parts]
        starts, stops = ([[getattr(one, end) for one in own] for own in spans] for end in ("start", "stop"))
        return self.each(starts), self.each(stops)


class RecordMerger(Merger):
    """Keeps every piece's rows until the end, since any later piece may have seen an object better.

    Args:
        owner: The slicer, for which warnings come once.
        context: That of the key.
        format: The order of the coordinates.
        argument: The name of the slicer's argument that gives `name`.
        name: The entry that has the coordinates.
        corners: How many coordinates an object has on each axis.

    Attributes:
        axes: The input's axes, in the order of the coordinates.
    """

    def __init__(self, owner: object, context: MergeContext, format: str, argument: str, name: Any, corners: int):
        self.owner, self.context, self.format = owner, context, format
        self._argument, self._name, self._corners = argument, name, corners
        self.axes: list[int] = []
        self._model: Any = None  # A record whose form the result takes.
        self._parts: list[Part] = []
        self._columns: list[Columns] = []

    @abstractmethod
    def merged(self, found: Found, coordinates: np.ndarray) -> tuple[np.ndarray, np.ndarray, Columns]:
        """The rows to keep, in order; their coordinates in the whole input; and any other entries that changed."""

    def warn(self, doubt: str, message: str) -> None:
        warn(self.owner, doubt, f"{type(self.owner).__name__}, key {self.context.key!r}: {message}")

    def add(self, index: int, value: Any) -> None:
        piece, shape, samples = self.context.piece(index), self.context.piece_shape(index), records.per_sample(value)
        if not self.axes:
            self._start(piece, shape, value)
        for sample, record in self._numbered(piece, shape, value, samples):
            columns = records.columns_of(record)
            if count := self._count(columns):
                self._model = self._model if self._parts else record
                self._parts.append(Part(piece, shape, sample, count))
                self._columns.append(columns)

    def all_skipped(self, index: int, sample: Any) -> None:
        self._start(self.context.piece(index), self.context.piece_shape(index), sample)

    def _start(self, piece: Piece, shape: Sequence[int], value: Any) -> None:
        samples, axes, whole = records.per_sample(value), list(piece.axes), self.context.shape
        self._first, self._model = value, samples[0] if samples else value
        self._listed = None if samples is None else len(samples)
        is_xy = not self.format.startswith("ij")
        if 0 in axes and len(whole) > 1 + is_xy and shape[0] == (self._listed or int(is_xy)):
            axes.remove(0)
        while is_xy and len(axes) > 2 and shape[axes[-1]] == whole[axes[-1]] <= _MOST_CHANNELS:
            axes.pop()  # A window that spells out the channels.
        if is_xy and len(whole) > 1 and (len(whole) == 2 or axes == [len(whole) - 1]):
            axes = [len(whole) - 2, len(whole) - 1]
        if len(axes) < 1 + is_xy:
            raise SlicingError(
                f"format={self.format!r} needs {'two cut axes' if is_xy else 'a cut axis'} beside any of samples, but "
                f"of shape {whole} the axes {list(piece.axes)} are cut. Give every axis of the coordinates a window, "
                f"even if it is the whole length{'; or use a format of i and j' * is_xy}."
            )
        self.axes = axes[:-3:-1] if is_xy else axes
        self._cuts_samples = 0 in piece.axes and 0 not in self.axes and shape[0] == (self._listed or 1)
        if 0 not in self.axes and len(whole) - len(self.axes) > 1 and shape[0] not in (1, self._listed):
            self.warn(
                "samples",
                f"a piece of shape {tuple(shape)} seems to hold {shape[0]} samples, but the model returned "
                f"{'one record' if samples is None else f'a list of {len(samples)}'}. Return a list with a record for "
                "every sample, even one without objects. If it is one sample, give it a first axis of length 1.",
            )

    def _numbered(
        self, piece: Piece, shape: Sequence[int], value: Any, samples: list[Any] | None
    ) -> list[tuple[int, Any]]:
        """The piece's records, each with the number of its sample."""
        if any(part.step not in (None, 1) for part in piece.window):
            raise SlicingError(f"piece {piece.index} is strided, at {piece.window}. Objects need windows without gaps.")
        for at in set(piece.axes) - set(self.axes) - ({0} if self._cuts_samples else set()):
            if shape[at] != self.context.shape[at] or piece.origin[at]:
                raise SlicingError(
                    f"axis {at} is cut too, but format={self.format!r} has coordinates for the axes {self.axes} only. "
                    "Use a format of i and j; or, for samples on axis 0, return a list with a record for each."
                )
        expected = shape[0] if self._cuts_samples and self._listed else self._listed
        if (None if samples is None else len(samples)) != expected:
            wanted, came = (
                "one record" if n is None else f"a list of {n}" for n in (expected, samples and len(samples))
            )
            raise SlicingError(
                f"expected {wanted}, going by the first piece, but got {came} for piece {piece.index}. Return a "
                "record for every sample, even one without objects."
            )
        if not self._cuts_samples:
            return list(enumerate(samples or [value]))
        real, first = piece.window[0], piece.origin[0]
        numbers = range(first, first - shape[0], -1) if first > real.start else range(first, first + shape[0])
        return [(n, record) for n, record in zip(numbers, samples or [value], strict=True) if self.keeps(piece, n)]

    def keeps(self, piece: Piece, sample: int) -> bool:
        return bool(piece.window[0].start <= sample < piece.window[0].stop)

    def name_in(self, columns: Columns) -> Any:
        if None not in columns and self._name not in columns:
            raise SlicingError(
                f"the record has no entry {self._name!r}, only {list(columns)}. Name the one with the coordinates "
                f"as `{self._argument}`." + " For np.nonzero, use np.argwhere." * (0 in columns)
            )
        return None if None in columns else self._name

    def _count(self, columns: Columns) -> int:
        counts = {name: len(column) for name, column in columns.items()}
        if not any(column.size for column in columns.values()):
            return 0
        name, width = self.name_in(columns), self._corners * len(self.axes)
        if len(set(counts.values())) > 1:
            raise SlicingError(f"the record's entries have the lengths {counts}. Each needs a row for each object.")
        shape = columns[name].shape
        if columns[name].dtype.kind in "OSUbc":
            raise SlicingError(f"{title(name)} has dtype {columns[name].dtype}. Give rows of real numbers, all alike.")
        if len(shape) > 2:
            raise SlicingError(
                f"{title(name)} has shape {shape}, but should have a row for each object. If its first axis is a "
                "batch, return a list with a record for each sample, without any rows of padding."
            )
        if (shape[1:] or (1,))[0] < width or (name is not None and (shape[1:] or (1,))[0] > width):
            raise SlicingError(
                f"{title(name)} has shape {shape}, but format={self.format!r} on the axes {self.axes} needs a row of "
                f"{width} coordinates for each object. Give an axis that has no coordinate a window of -1. Scores and "
                "labels belong in the same record, under one key."
            )
        return counts[name]

    def result(self) -> Any:
        if self._parts:
            samples, columns = self._merged_columns(Found(records.stacked(self._columns), self._parts, self.axes))
        else:
            samples, columns = np.zeros(0, int), {n: c[:0] for n, c in records.columns_of(self._model).items()}
        count = self.context.shape[0] if self._cuts_samples else self._listed
        order = np.argsort(samples, kind="stable")
        made = [
            self._record({name: column[rows] for name, column in columns.items()})
            for rows in np.split(order, np.searchsorted(samples[order], range(1, count or 1)))
        ]
        return made[0] if count is None else records.like_samples(self._first, made)

    def _merged_columns(self, found: Found) -> tuple[np.ndarray, Columns]:
        given = found.columns[name := self.name_in(found.columns)]
        table, width = given.reshape(len(given), -1), self._corners * len(self.axes)
        self.refuse_nan(found, title(name), coordinates := table[:, :width].astype(float))
        if np.abs(coordinates).max() < 1.5 and (coordinates % 1).any() and found.lengths.min() >= 4:
            self.warn(
                "normalised",
                f"no coordinate is above {coordinates.max():.3g}, in pieces of {found.lengths[0].tolist()} cells, so "
                "they look normalised. Multiply them by the piece's size in the model.",
            )
        self._warn_of_padding(found, coordinates)
        if name is None and self.format.startswith("ij"):
            self._warn_of_uncut_axes(table)
        rows, coordinates, changed = self.merged(found, coordinates)
        table = table[rows].astype(self.widened(given.dtype, coordinates))
        table[:, :width] = coordinates
        changed[name] = table.reshape(-1, *given.shape[1:])
        return found.samples[rows], {n: changed[n] if n in changed else c[rows] for n, c in found.columns.items()}

    def _warn_of_padding(self, found: Found, coordinates: np.ndarray) -> None:
        """One point at the piece's corner is ordinary."""
        is_blank = (coordinates == coordinates[:, :1]).all(1) & (coordinates[:, 0] <= 0)
        if np.bincount(found.each(range(len(found.parts))), is_blank).max() * self._corners > 1:
            self.warn(
                "padding",
                f"rows that begin {coordinates[is_blank][0].tolist()} look like padding, and each would count as an "
                "object. Have the model return only the real rows.",
            )

    def _warn_of_uncut_axes(self, table: np.ndarray) -> None:
        """Its further columns may be coordinates too, as from np.argwhere on a volume of which two axes are cut."""
        whole, cut = self.context.shape, {*self.axes}
        long = [at for at, length in enumerate(whole) if length > 1 or at in cut]
        for axes in (list(range(len(whole))), sorted({*range(1, len(whole)), *cut}), long):
            lengths = np.tile([np.inf if at in cut else whole[at] + self._corners - 1 for at in axes], self._corners)
            is_harmless = axes == self.axes or (self._corners == 1 and axes[: len(cut)] == self.axes)
            if not is_harmless and table.shape[1] == len(lengths) and ((table >= 0) & (table < lengths)).all():
                self.warn(
                    "uncut",
                    f"format={self.format!r} has coordinates for the cut axes {self.axes} only, but the rows look as "
                    f"if they had some for the axes {axes}. Give each of those a window, even if it is the whole "
                    "length. If the last columns are no coordinates, return a dict.",
                )

    def refuse_nan(self, found: Found, what: str, values: np.ndarray) -> None:
        if len(rows := np.flatnonzero(~np.isfinite(values).reshape(len(values), -1).all(1))):
            index = found.each([part.piece.index for part in found.parts])[rows[0]]
            raise SlicingError(
                f"{what} has NaN or infinity for piece {index}: {values[rows[0]]}. Drop such rows in the model."
            )

    def warn_of_strays(self, found: Found, low: np.ndarray, high: np.ndarray) -> None:
        """`low` and `high` are in the pieces' own coordinates."""
        slack = np.maximum(1, (lengths := found.lengths) / 20)
        if len(strays := np.flatnonzero(((low > lengths + slack) | (high < -slack)).any(1))):
            self.warn(
                "outside",
                f"an object at {low[strays[0]].tolist()} lies outside its piece, of {lengths[strays[0]].tolist()} "
                "cells. Give coordinates in cells of the piece, before any resizing, and check "
                f"format={self.format!r}.",
            )

    def widened(self, dtype: np.dtype[Any], coordinates: np.ndarray) -> Any:
        """The model's dtype, or a wider one if that cannot hold the whole input's coordinates."""
        longest = max(self.context.shape[at] for at in self.axes)
        if dtype.kind in "iu" and not (coordinates % 1).any():
            return dtype if np.iinfo(dtype).max >= 2 * longest and coordinates.min(initial=0) >= 0 else np.int64
        return np.float64 if dtype.itemsize > 4 or longest > _FLOAT32_REACH else np.float32

    def _record(self, columns: Columns) -> Any:
        record = records.like_record(self._model, columns)
        if max(self.context.shape) > _FLOAT32_REACH:
            for name, column in records.columns_of(record).items():
                if column.dtype.kind in "if" and not np.allclose(column, columns[name], 0, 0.25, equal_nan=True):
                    raise SlicingError(
                        f"{title(name)} needs 64 bits for an input of shape {self.context.shape}, and its framework "
                        f"keeps only {column.dtype}. Pass the input as NumPy, or enable 64 bits."
                    )
        return record
