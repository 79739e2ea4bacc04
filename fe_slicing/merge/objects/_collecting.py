"""What the mergers of boxes and of points share: gathering the records, and giving the chosen rows back."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from fe_slicing.errors import SlicingError
from fe_slicing.geometry._piece import Piece
from fe_slicing.merge._base import MergeContext, Merger
from fe_slicing.merge.objects import _mistakes as mistakes
from fe_slicing.merge.objects import _records as records
from fe_slicing.merge.objects._found import FLOAT32_REACH, Found, Part, widened
from fe_slicing.merge.objects._records import Columns, title
from fe_slicing.merge.objects._seams import is_empty

_MOST_CHANNELS = 4
_CHECKED_IN_A_STREAM = 100  # The checks judge objects together, so in a stream they see all of the first so many.
_ENOUGH_TO_REFUSE = 10  # In a stream, the pieces with objects that must fail a check.
_MANY_PARTS = 64


class RecordMerger(Merger):
    """Keeps each piece's rows until no later piece can have seen an object better. In a call, that is the end.

    Args:
        context: The key's context.
        format: The order of the coordinates.
        argument: The name of the slicer's argument that gives `name`.
        name: The entry that has the coordinates.
        corners: How many coordinates an object has on each axis.
        check: Whether to look for common mistakes in the records.

    Attributes:
        axes: The input's axes, in the order of the coordinates.
        wrapping: Those of the axes that wrap around. `check_plan` sets it.
        masks: The entry that may have a mask for each object, or None.
        sample_span: The field of a Piece, "window" or "core", that holds the samples whose records are kept.
    """

    sample_span = "window"
    wrapping: Sequence[int] = ()
    masks: Any = None

    def __init__(self, context: MergeContext, format: str, argument: str, name: Any, corners: int, check: bool):
        self.context, self.format, self.check = context, format, check
        self._argument, self._name, self._corners = argument, name, corners
        self.axes: list[int] = []
        self._template: Any = None  # A record whose form the result takes.
        self._parts: list[Part] = []
        self._columns: list[Columns] = []
        self._first_parts: list[tuple[Part, Columns]] = []
        self._checked, self._is_in_doubt = 0, False  # How many of those a stream has checked, and if they failed.
        self._waiting = 0  # How many parts a stream kept when it last gave objects.
        self._due = -math.inf  # In a stream, no object is final before the frontier has reached this cell.

    @property
    def whole(self) -> np.ndarray:
        """The input's lengths on `axes`."""
        return np.array(self.context.shape)[self.axes]

    @property
    def width(self) -> int:
        """How many coordinates a row has."""
        return self._corners * len(self.axes)

    def kept_of(self, columns: Columns, part: Part) -> Columns:
        """What is kept of one record until the end."""
        return columns

    @abstractmethod
    def merged(self, found: Found, coordinates: np.ndarray) -> tuple[np.ndarray, np.ndarray, Columns]:
        """The rows to keep, in order; their coordinates in the whole input; and any other entries that changed."""

    @abstractmethod
    def refuse_mistakes(self, found: Found, coordinates: np.ndarray) -> None:
        """Look for the common mistakes that show in the values."""

    @abstractmethod
    def reaches(self, found: Found, coordinates: np.ndarray, column: int) -> np.ndarray:
        """For each row, the cell on one of `axes` from which on a new piece can change nothing about its object."""

    @abstractmethod
    def check_plan(self) -> None:
        """Refuse pieces that do not overlap as the objects need. It is called once `axes` is known."""

    def add(self, index: int, value: Any) -> None:
        piece, shape, samples = self.context.piece(index), self.context.piece_shape(index), records.per_sample(value)
        if not self.axes:
            self._start(piece, shape, value)
        for sample, record in self._numbered(piece, shape, value, samples):
            columns = records.columns_of(record)
            if (count := self._count(columns)) and not is_empty(piece):
                part = Part(piece, shape, sample, count)
                columns = self.kept_of(columns, part)
                if self.check and len(columns) > 1:
                    mistakes.refuse_masks(columns, part, self.axes, self.context.shape)
                self._template, self._due = self._template if self._first_parts else record, -math.inf
                if sum(own.objects for own, _ in self._first_parts) < _CHECKED_IN_A_STREAM:
                    self._first_parts.append((part, columns))
                self._parts.append(part)
                self._columns.append(columns)

    def all_skipped(self, index: int, sample: Any) -> None:
        self._start(self.context.piece(index), self.context.piece_shape(index), sample)

    def _start(self, piece: Piece, shape: Sequence[int], value: Any) -> None:
        samples, axes, whole = records.per_sample(value), list(piece.axes), self.context.shape
        self._first, self._template = value, samples[0] if samples else value
        self._listed = None if samples is None else len(samples)
        is_xy = not self.format.startswith("ij")
        if 0 in axes and len(whole) > 1 + is_xy and shape[0] == (self._listed or int(is_xy)):
            axes.remove(0)
        while is_xy and len(axes) > 2 and shape[axes[-1]] == whole[axes[-1]] <= _MOST_CHANNELS:
            axes.pop()  # The window names the channel axis too.
        if is_xy and len(whole) > 1 and (len(whole) == 2 or axes == [len(whole) - 1]):
            axes = [len(whole) - 2, len(whole) - 1]
        if len(axes) < 1 + is_xy:
            raise SlicingError(
                f"format={self.format!r} needs {'two cut axes' if is_xy else 'a cut axis'} beside any of samples, but "
                f"of shape {whole} the axes {list(piece.axes)} are cut. Give every axis of the coordinates a window, "
                f"even if it is the whole length{'; or use a format of i and j' * is_xy}."
                + f" On one axis, that is format={'ij' * self._corners!r}."
                * (is_xy and len(whole) == 1)
            )
        self.axes = axes[:-3:-1] if is_xy else axes
        self._cuts_samples = 0 in piece.axes and 0 not in self.axes and shape[0] == (self._listed or 1)
        if self.check:
            mistakes.refuse_missing_samples(shape, self.axes, self._listed)
        self.check_plan()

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
        if (listed := None if samples is None else len(samples)) != expected:
            wanted, came = ("one record" if n is None else f"a list of {n}" for n in (expected, listed))
            raise SlicingError(
                f"expected {wanted}, going by the first piece, but got {came} for piece {piece.index}. Return a "
                "record for every sample, even one without objects."
            )
        if not self._cuts_samples:
            return list(enumerate(samples or [value]))
        first, kept = piece.origin[0], getattr(piece, self.sample_span)[0]
        step = -1 if first > piece.window[0].start else 1
        numbered = zip(range(first, first + step * shape[0], step), samples or [value], strict=True)
        return [(number, record) for number, record in numbered if kept.start <= number < kept.stop]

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
        name, width = self.name_in(columns), self.width
        if len(set(counts.values())) > 1:
            raise SlicingError(f"the record's entries have the lengths {counts}. Each needs a row for each object.")
        shape = columns[name].shape
        if columns[name].dtype.kind in "OSUbc":
            raise SlicingError(f"{title(name)} has dtype {columns[name].dtype}. Give rows of real numbers, all alike.")
        if len(shape) > 2:
            raise SlicingError(
                f"{title(name)} has shape {shape}, but should have a row for each object. If its first axis is a "
                "batch, return a list with a record for each sample."
            )
        if (shape[1:] or (1,))[0] < width or (name is not None and (shape[1:] or (1,))[0] > width):
            raise SlicingError(
                f"{title(name)} has shape {shape}, but format={self.format!r} on the axes {self.axes} needs a row of "
                f"{width} coordinates for each object. Give an axis that has no coordinate a window of -1. Scores and "
                "labels belong in the same record, under one key."
            )
        return counts[name]

    def result(self) -> Any:
        return self._records(self._found(self._parts, self._columns), self.check)

    def take_final(self, axis: int, stop: int | None) -> Any:
        if axis not in self.axes:
            raise SlicingError(
                f"the stream runs along axis {axis}, for which format={self.format!r} has no coordinate. If that axis "
                "holds samples, such as frames, call the function on each chunk."
            )
        if self._seems_mistaken(has_ended=stop is None) or not self._parts:
            return None
        # All parts that wait are matched again each time. While a very long object keeps many waiting, do that seldom.
        if stop is not None and (stop < self._due or len(self._parts) < self._waiting + self._waiting // _MANY_PARTS):
            return None
        # The stream's end may have changed the latest cores. And a call takes pieces in the order of their places.
        latest, piece = self.context.indices, self.context.piece
        parts = [
            own._replace(piece=piece(own.piece.index)) if own.piece.index in latest else own for own in self._parts
        ]
        order = sorted(range(len(parts)), key=lambda at: [own.start for own in parts[at].piece.window])
        found = self._found([parts[at] for at in order], [self._columns[at] for at in order])
        if found is not None and stop is not None:
            reaches = self.reaches(found, self._coordinates(found), self.axes.index(axis))
            found, later = found.only(reaches <= stop), found.only(reaches > stop)
            self._parts, self._columns = list(later.parts), later.columns_by_part()
            self._waiting, self._due = len(self._parts), reaches[reaches > stop].min(initial=math.inf)
        else:
            self._parts, self._columns, self._waiting = [], [], 0
        if found is None or not found.parts:
            return None
        final = self._records(found, check=False)
        tables = map(records.columns_of, records.per_sample(final) or [final])
        return final if any(len(column) for table in tables for column in table.values()) else None

    def _seems_mistaken(self, has_ended: bool) -> bool:
        """Check a stream's first objects. A few may look wrong by chance, so they wait until more have come."""
        parts = self._first_parts
        if self.check and (self._checked < len(parts) or (has_ended and self._is_in_doubt)):
            self._checked, self._is_in_doubt = len(parts), False
            try:
                self._refuse_mistakes(self._found(*zip(*parts, strict=True)))
            except SlicingError:
                is_full = sum(part.objects for part, _ in parts) >= _CHECKED_IN_A_STREAM
                if has_ended or is_full or len(parts) >= _ENOUGH_TO_REFUSE:
                    raise
                self._is_in_doubt = True
        return self._is_in_doubt

    def _found(self, parts: Sequence[Part], columns: Sequence[Columns]) -> Found | None:
        """These parts as one table, without the rows that only pad a record; or None if no row is left."""
        if not parts:
            return None
        found = Found(records.stacked(columns), parts, self.axes, self.width)
        found.refuse_nan(title(self.name_in(found.columns)), coordinates := self._coordinates(found))
        corners = self._corners * len(self.axes)
        if self.check and not (is_real := ~mistakes.are_padding(found, coordinates[:, :corners])).all():
            found = found.only(is_real)
        return found if found.parts else None

    def _table(self, found: Found) -> np.ndarray:
        column = found.columns[self.name_in(found.columns)]
        return column.reshape(len(column), -1)

    def _coordinates(self, found: Found) -> np.ndarray:
        return self._table(found)[:, : self.width].astype(float)

    def _refuse_mistakes(self, found: Found | None) -> None:
        if found is not None:
            if None in found.columns and self.format.startswith("ij"):
                mistakes.refuse_uncut_axes(self._table(found), self.axes, self.context.shape, self._corners)
            self.refuse_mistakes(found, self._coordinates(found))

    def _records(self, found: Found | None, check: bool) -> Any:
        """The merged objects, as one record or as a record for each sample."""
        if check:
            self._refuse_mistakes(found)
        if found is not None:
            samples, columns = self._merged_columns(found)
        else:
            samples, columns = np.zeros(0, int), {n: c[:0] for n, c in records.columns_of(self._template).items()}
            columns |= {name: np.empty(0, object) for name in columns if name is not None and name == self.masks}
        count = self.context.shape[0] if self._cuts_samples else self._listed
        order = np.argsort(samples, kind="stable")
        made = [
            self._record({name: column[rows] for name, column in columns.items()})
            for rows in np.split(order, np.searchsorted(samples[order], range(1, count or 1)))
        ]
        return made[0] if count is None else records.like_samples(self._first, made)

    def _merged_columns(self, found: Found) -> tuple[np.ndarray, Columns]:
        name, table = self.name_in(found.columns), self._table(found)
        rows, coordinates, changed = self.merged(found, self._coordinates(found))
        table = table[rows].astype(widened(table.dtype, coordinates, self.whole.max()))
        table[:, : self.width] = coordinates
        changed[name] = table.reshape(-1, *found.columns[name].shape[1:])
        return found.samples[rows], {n: changed[n] if n in changed else c[rows] for n, c in found.columns.items()}

    def _record(self, columns: Columns) -> Any:
        record = records.like_record(self._template, columns, self.masks)
        if max(self.context.shape) > FLOAT32_REACH:
            for name, column in records.columns_of(record).items():
                if column.dtype.kind in "if" and not np.allclose(column, columns[name], 0, 0.25, equal_nan=True):
                    raise SlicingError(
                        f"{title(name)} needs 64 bits for an input of shape {self.context.shape}, and its framework "
                        f"keeps only {column.dtype}. Pass the input as NumPy, or enable 64 bits."
                    )
        return record
