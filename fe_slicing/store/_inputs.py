"""What a job records about its arguments, so that a resume can tell whether they are still the same.

For an input that is cut, each finished block records a checksum of the pieces that it needed. Any other argument is
described once, as a whole.
"""

import datetime
import enum
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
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
from fe_slicing.engine._job import Job
from fe_slicing.geometry._plan import has_foreign_cut, input_shape
from fe_slicing.geometry._reader import Data
from fe_slicing.sources._chunks import read_box
from fe_slicing.store._checksums import array_checksum, checksum

Read = dict[str, str]  # For each input's name, the hex checksum of the pieces that a block read.
_SAMPLE_PLACES = (0.2, 0.4, 0.5, 0.6, 0.8)
_PLAIN = (str, bytes, PurePath, enum.Enum, range, slice, np.dtype, datetime.date, datetime.time, datetime.timedelta)


def named_leaves(data: Mapping[Key, Any], keys: Iterable[Key]) -> Iterator[tuple[str, Key, Any]]:
    """For each leaf of these keys: its name in a journal, its key, and the leaf."""
    for key in keys:
        names = nest.Structure(data[key]).paths(f"input {key!r}")
        yield from ((name, key, leaf) for name, leaf in zip(names, nest.leaves(data[key]), strict=True))


class PieceChecksums:
    """The checksum of each piece of each cut array, taken as the piece is read.

    A plugin's own `cut` may be random, so arrays that it cuts get one checksum as a whole, like uncut arguments.

    Attributes:
        keys: The keys of the arrays that get checksums here.
    """

    def __init__(self, job: Job) -> None:
        self.keys = [key for key, reader in job.cut_by.items() if not has_foreign_cut(reader.plan)]
        self._names = [name for name, _, leaf in named_leaves(job.data, self.keys) if leaf is not None]
        self._kept, self._sums = job.kept, np.zeros((len(self._names), len(job.plans[0])), "<u4")

    def arrays_in(self, piece: Data) -> Iterator[np.ndarray]:
        return (np.asarray(to_number(x)) for key in self.keys for x in nest.leaves(piece[key]) if x is not None)

    def __call__(self, index: int, piece: Data) -> None:
        if self._kept is None or self._kept[index]:
            self._sums[:, index] = list(map(checksum, self.arrays_in(piece)))

    def of(self, indices: Sequence[int]) -> Read:
        """One checksum for each input, over these pieces. They must all have been read."""
        return {name: f"{checksum(row[list(indices)]):08x}" for name, row in zip(self._names, self._sums, strict=True)}


@dataclass(frozen=True)
class Inspector:
    """Describes arguments as text, reading at most `memory` bytes at a time. Warnings are given once per `owner`."""

    memory: int
    owner: object

    def in_words(self, value: Any) -> str:
        """Text that is the same for an equal argument in any process. Strings are hashed, to keep them private."""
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
        shape = tuple(map(int, shape_of(array)))
        if str(getattr(array, "dtype", "")).startswith("key<"):  # NumPy cannot take the values of a JAX random key.
            return _summed("random key", repr(array))
        try:
            running = array_checksum(array, self.memory, self.owner)
        except (TypeError, NotImplementedError):  # An uncut array may not support slicing or conversion to NumPy.
            return f"{dtype_of(array)} of shape {shape}"
        return f"{dtype_of(array)} of shape {shape} with checksum {running:08x}"


def _summed(kind: str, text: str) -> str:
    return f"a {kind} with checksum {zlib.crc32(text.encode(errors='backslashreplace')):08x}"


def cell_in(job: Job, array: Any, place: float) -> list[int]:
    """The cell at the fraction `place` of every axis. With a mask, the start of the kept piece at that fraction."""
    shape = shape_of(array)
    if job.kept is None or not job.kept.any() or len(shape) != len(whole := input_shape(job.plans[0])):
        return [int(place * length) for length in shape]
    indices = np.flatnonzero(job.kept)
    window = job.plans[0].piece(int(indices[int(place * len(indices))])).window
    return [part.start * length // of for part, length, of in zip(window, shape, whole, strict=True)]


def has_other_samples(job: Job, array: Any, samples: Sequence[str]) -> bool:
    """Whether an input differs from a version 2 journal, which records the min, mean and max of five small boxes."""
    if dtypes.kind(dtype_of(array)) == "O" or 0 in shape_of(array):
        return False
    then = np.array(samples, float)
    now = np.array([value for place in _SAMPLE_PLACES for value in _summary(array, cell_in(job, array, place))])
    slack = 1e-4 * np.abs(np.nan_to_num(then)).max()
    return disagree(then, now) or not np.allclose(then, now, 2e-3, slack, equal_nan=True)


def _summary(array: Any, corner: Sequence[int]) -> tuple[float, float, float]:
    box = [range(length)[start:][:8] for start, length in zip(corner, shape_of(array), strict=True)]
    box = [axis[:1] for axis in box[:-3]] + box[-3:]
    cells = np.real(to_number(read_box(array, box))).astype("float64")
    cells = cells[np.isfinite(cells)]
    return (cells.min(), cells.mean(), cells.max()) if cells.size else (np.nan,) * 3
