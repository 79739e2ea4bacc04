"""What a job notes of its arguments, and how a resume tells whether they are still the same.

For a cut input, each finished part of the work notes the boxes that it read, with their checksum. Any other argument
is noted whole, once.
"""

import contextlib
import datetime
import enum
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import reduce
from numbers import Number
from pathlib import PurePath
from typing import Any

import numpy as np

from fe_slicing import nest
from fe_slicing.backend import _dtypes as dtypes
from fe_slicing.backend._agreement import disagree
from fe_slicing.backend._functions import to_number
from fe_slicing.backend._kinds import Sparse
from fe_slicing.backend._places import dtype_of, is_array, shape_of
from fe_slicing.backend._registry import kind_of
from fe_slicing.config._arguments import Key
from fe_slicing.sources._chunks import Box, read_box
from fe_slicing.store._checksums import Bounds, as_box, checksum, read_in_strips

Read = dict[str, dict[str, Any]]  # By the name of an input: its "boxes", and their "checksum" in hex.
SAMPLE_PLACES = (0.2, 0.4, 0.5, 0.6, 0.8)
_WORTH_A_THREAD = 1 << 21
_PLAIN = (str, bytes, PurePath, enum.Enum, range, slice, np.dtype, datetime.date, datetime.time, datetime.timedelta)


def named_leaves(data: Mapping[Key, Any], keys: Iterable[Key]) -> Iterator[tuple[str, Key, Any]]:
    """Each leaf of these keys, after its name in a journal and its key."""
    for key in keys:
        names = nest.Structure(data[key]).paths(f"input {key!r}")
        yield from ((name, key, leaf) for name, leaf in zip(names, nest.leaves(data[key]), strict=True))


def start_noting(arrays: Mapping[str, Any], boxes: Mapping[str, list[Bounds]]) -> Callable[[], Read]:
    """Take the checksums of boxes that are in memory, while the model runs. Returns what waits for them."""
    parts = {
        name: [to_number(read_box(arrays[name], as_box(box))) for box in own] for name, own in boxes.items() if own
    }

    def notes() -> Read:
        sums = {name: reduce(lambda running, part: checksum(part, running), own, 0) for name, own in parts.items()}
        parts.clear()  # They would keep their slabs alive.
        return {name: {"boxes": boxes[name], "checksum": f"{value:08x}"} for name, value in sums.items()}

    if sum(part.nbytes for own in parts.values() for part in own) < _WORTH_A_THREAD:
        return notes().copy
    thread = ThreadPoolExecutor(1, thread_name_prefix="fe_slicing-checksums")
    future = thread.submit(notes)
    thread.shutdown(wait=False)
    return future.result


@dataclass
class Extremes:
    """Where an input has its greatest and its least value, among the cells that have been seen."""

    _best: dict[Any, tuple[Any, tuple[int, ...]]] = field(default_factory=dict)

    def see(self, strip: Box, values: np.ndarray) -> None:
        for extreme in (np.fmax, np.fmin) if values.dtype.kind in "biuf" else ():
            value = extreme.reduce(values, None)
            best = self._best[extreme][0] if extreme in self._best else None
            if value == value and (best is None or extreme(value, best) != best):
                offsets = np.unravel_index((values == value).argmax(), values.shape)
                self._best[extreme] = value, tuple(cells[at] for cells, at in zip(strip, offsets, strict=True))

    @property
    def cells(self) -> list[tuple[int, ...]]:
        return [cell for _, cell in self._best.values()]


@dataclass(frozen=True)
class Inspector:
    """Reads arguments within a budget. `directory` is where their relative paths start from."""

    memory: int
    directory: str | None
    owner: object

    def changed_box(self, array: Any, notes: Sequence[Mapping[str, Any]], extremes: Extremes) -> Bounds | None:
        """A box around the first of the noted reads that now gives other values, if any does."""
        boxes = [as_box(bounds) for note in notes for bounds in note["boxes"]]
        note_of_box = [number for number, note in enumerate(notes) for _ in note["boxes"]]
        found = [0] * len(notes)

        def first_changed(numbers: range) -> Bounds | None:
            for number in (number for number in numbers if f"{found[number]:08x}" != notes[number]["checksum"]):
                bounds = np.array(notes[number]["boxes"])
                return np.stack([bounds[..., 0].min(0), bounds[..., 1].max(0)], -1).tolist()
            return None

        checked = 0
        with contextlib.closing(read_in_strips(array, boxes, self.memory, self.directory, self.owner)) as parts:
            for box, strip, values in parts:
                number = note_of_box[box]
                if changed := first_changed(range(checked, number)):
                    return changed
                checked, found[number] = number, checksum(values, found[number])
                extremes.see(strip, values)
        return first_changed(range(checked, len(notes)))

    def in_words(self, value: Any) -> str:
        """Text that is the same for an equal argument in any process. It does not give away a string's contents."""
        if isinstance(value, np.ndarray | np.generic) and value.ndim == 0 and value.dtype.kind in "biufcSU":
            value = value.item()
        if value is None or isinstance(value, Number):
            return repr(int(value) if isinstance(value, float) and value.is_integer() else value)
        if isinstance(value, _PLAIN):
            return _summed(type(value).__name__, repr(value))
        if isinstance(value, set | frozenset):
            return _summed("set", repr(sorted(map(self.in_words, value))))
        if nest.is_nest(value) or isinstance(value, list):
            return self._nest_in_words(value)
        if (kind := kind_of(value)) is not None:
            parts = kind.entries(value) if isinstance(kind, Sparse) else value.to_list()
            return _summed(f"{kind.name} array", self.in_words((kind.shape(value), parts)))
        if hasattr(value, "iloc"):  # pandas indexes by label.
            return self.in_words(value.to_numpy())
        if isinstance(value, np.ma.MaskedArray):
            return self.in_words((value.filled(), np.ma.getmaskarray(value)))
        if not is_array(value) and any(hasattr(type(value), name) for name in ("__array__", "__array_interface__")):
            value = np.asarray(value)
        # Any other object may hold a cache or a counter. Only its effect on the result can be checked.
        return self._array_in_words(value) if is_array(value) else "an object"

    def _nest_in_words(self, value: Any) -> str:
        if isinstance(value, list | tuple):
            return _summed("sequence", repr(list(map(self.in_words, value))))
        entries = sorted((self.in_words(name), self.in_words(item)) for name, item in nest.children(value).items())
        return _summed("mapping", repr(entries))

    def _array_in_words(self, array: Any) -> str:
        shape, running = tuple(map(int, shape_of(array))), 0
        if str(getattr(array, "dtype", "")).startswith("key<"):  # NumPy cannot take the values of a JAX random key.
            return _summed("random key", repr(array))
        parts = read_in_strips(array, [list(map(range, shape))], self.memory, self.directory, self.owner)
        try:
            for _, _, values in parts:
                running = checksum(values, running)
        except (TypeError, NotImplementedError):  # It is not cut, so it need not take slices, or give NumPy values.
            return f"{dtype_of(array)} of shape {shape}"
        return f"{dtype_of(array)} of shape {shape} with checksum {running:08x}"


def _summed(kind: str, text: str) -> str:
    return f"a {kind} with checksum {zlib.crc32(text.encode(errors='backslashreplace')):08x}"


def has_other_samples(array: Any, corners: Sequence[Sequence[int]], samples: Sequence[str]) -> bool:
    """A version 2 journal has the least, mean and greatest value of a small box at each corner, as text."""
    if dtypes.kind(dtype_of(array)) == "O" or 0 in shape_of(array):
        return False
    then = np.array(samples, float)
    now = np.array([value for corner in corners for value in _summary(array, corner)])
    slack = 1e-4 * np.abs(np.nan_to_num(then)).max()
    return disagree(then, now) or not np.allclose(then, now, 2e-3, slack, equal_nan=True)


def _summary(array: Any, corner: Sequence[int]) -> tuple[float, float, float]:
    box = [range(length)[start:][:8] for start, length in zip(corner, shape_of(array), strict=True)]
    box = [axis[:1] for axis in box[:-3]] + box[-3:]
    cells = np.real(to_number(read_box(array, box))).astype("float64")
    cells = cells[np.isfinite(cells)]
    return (cells.min(), cells.mean(), cells.max()) if cells.size else (np.nan,) * 3
