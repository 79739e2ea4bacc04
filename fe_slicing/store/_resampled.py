"""`resampled`: an array on another grid, computed as it is read."""

import itertools
import math
import threading
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fe_slicing.backend import _dtypes as dtypes
from fe_slicing.backend._agreement import snapshot
from fe_slicing.backend._functions import to_number
from fe_slicing.backend._gradients import differentiable
from fe_slicing.backend._numpy._arrays import NUMPY
from fe_slicing.backend._places import Place, Workspace, dtype_when_read, is_array, shape_of
from fe_slicing.backend._registry import find, named
from fe_slicing.config._arguments import choice, is_many, parse_memory
from fe_slicing.engine._function import Function
from fe_slicing.engine._keys import for_plain_calls
from fe_slicing.engine._marking import Marker, marked, spare_value
from fe_slicing.errors import SlicingError, blaming
from fe_slicing.merge._base import MergeContext
from fe_slicing.merge.canvas._finishing import Finisher
from fe_slicing.slicer._concat import ConcatSlicer
from fe_slicing.slicer._options import function, number, numbered, per_axis, sizes
from fe_slicing.sources._chunks import chunk_edges, read_box
from fe_slicing.sources._described import space_of
from fe_slicing.sources._locations import Computed, pinned
from fe_slicing.sources._missing import by_value, holes_in, missing_in, own_dtype
from fe_slicing.store._run import store
from fe_slicing.store._views import LazyArray
from fe_slicing.wrappers._base import ResultAxis
from fe_slicing.wrappers._labels import dims_of
from fe_slicing.wrappers._registry import wrapper_of

_TILE_VALUES = 1 << 18  # A tile and its temporaries stay in the processor's cache.
_CHUNK_BYTES, _SLAB_BYTES = 1 << 20, 1 << 28
_MOST_CELLS = 1 << 40


def resampled(
    source: Any,
    shape: Sequence[Any] | Mapping[str, int],
    *,
    mode: str | Sequence[str] = "linear",
    finish: Callable[[Any], Any] | None = None,
    fill: float | None = None,
) -> "Resampled":
    """An array resized to another grid over the same extent, as a lazy array that also has `store`.

    It equals torch's `interpolate` with `align_corners=False`. Given lazy class scores and an argmax as `finish`, it
    gives labels on a scan's original grid, with only one band of the scores in memory. Cells with no data are left out
    of the interpolation.

    Args:
        source: Any array, lazy or not.
        shape: The new lengths, written like a window: -1 for an axis that stays, and `...` for any number of those.
            For a DataArray it may be a dict by name.
        mode: "linear", or "nearest", which is torch's "nearest-exact" and suits labels. It may have an entry for each
            resized axis. Integers become float32, unless every mode is "nearest".
        finish: A cell-by-cell function, such as an argmax over channels. It gets tensors if the source is a tensor in
            memory, and otherwise NumPy.
        fill: The value for cells with no data, if the source may have any. By default one is chosen.

    Example:
        >>> fs.resampled(np.array([[0.0, 4.0]]), (-1, 4))[0]
        array([0., 1., 3., 4.])
    """
    with blaming("resampled"):
        return Resampled(
            source, shape, mode, function(finish, "finish"), None if fill is None else number(fill, "fill")
        )


class _Taps(NamedTuple):
    """For new cells along one axis: the old cells on either side, the weight of the later one, and the nearest one."""

    low: np.ndarray
    high: np.ndarray
    share: np.ndarray | None
    nearest: np.ndarray

    @classmethod
    def of(cls, cells: range, old: int, new: int, mode: str, is_narrow: bool) -> "_Taps":
        centres = np.arange(cells.start, cells.stop, cells.step) + 0.5
        exact = places = centres * old / new
        if is_narrow and max(old, new) < 1 << 16:  # Break ties as torch's float32 arithmetic does.
            before = (centres * float(np.float32(old) / np.float32(new)) - 0.5).astype("float32")
            places = before + np.float32(0.5)
        nearest = np.floor(places).astype(np.intp).clip(0, old - 1)
        if mode == "nearest" or old == new:
            return cls(nearest, nearest, None, nearest)
        low = (places := (exact - 0.5).clip(0)).astype(np.intp)
        return cls(low, np.minimum(low + 1, old - 1), places - low, nearest)

    @property
    def needed(self) -> range:
        return range(self.low[0], self.high[-1] + 1)

    def part(self, cells: slice) -> "_Taps":
        return _Taps(*(None if own is None else own[cells] for own in self))  # type: ignore[arg-type]

    def applied(self, x: np.ndarray, axis: int, first: int) -> np.ndarray:
        """`x` holds the old cells from `first` on."""
        result = x.take(self.low - first, axis)
        if self.share is not None:
            share = self.share.astype(x.real.dtype).reshape(-1, *[1] * (x.ndim - axis - 1))
            after = x.take(self.high - first, axis)
            result *= 1 - share
            after *= share
            result += after
        return result


class Resampled(LazyArray, Computed):
    """What `resampled` returns. Internally the resized axes come first, so that a cell's channels are contiguous."""

    _title = "Resampled array"

    def __init__(self, source: Any, shape: Any, mode: Any, finish: Callable[[Any], Any] | None, fill: Any) -> None:
        dims, (bare, missing) = dims_of(source), missing_in(source)
        bare = bare if (wrapper := wrapper_of(bare)) is None else wrapper.unwrap(bare)
        if not is_array(bare) or dtypes.kind(dtype_when_read(bare)) == "O":
            raise TypeError(
                f"it takes an array of numbers, but got a {type(source).__name__}. Of a file or an image, pass the "
                "array in it, such as image.dataobj."
            )
        if isinstance(bare, np.ma.MaskedArray) and not np.ma.is_masked(bare):
            bare, missing = bare.data, None
        self._holes: Sequence[Any] | None  # The values that mean no data.
        self.inputs, self._holes = (pinned(bare), None) if missing is None else by_value(bare, missing)
        self._old = tuple(map(int, shape_of(bare)))
        self._new, self._modes = _parsed(shape, mode, self._old, dims)
        self._order = [*self._new, *(at for at in range(len(self._old)) if at not in self._new)]
        given = "float32" if own_dtype(self.inputs) == "bfloat16" else own_dtype(self.inputs)
        is_linear = "linear" in self._modes.values()
        dtype = "float32" if is_linear and dtypes.is_exact(given) else given
        self._working = dtypes.sum_dtype(dtype) if is_linear else dtype
        lengths = [self._new.get(at, length) for at, length in enumerate(self._old)]
        self._finish, self._backend = finish, find(bare) or NUMPY
        self._start_afresh()
        if finish is not None:
            sample = self._finished(
                np.zeros([1 if at in self._new else self._old[at] for at in self._order], self._working), []
            )
            lengths, dtype = [self._new.get(at, length) for at, length in enumerate(sample.shape)], sample.dtype.name
        first = next(iter(self._new))
        rows = _CHUNK_BYTES * lengths[first] // max(1, math.prod(lengths) * np.dtype(dtype).itemsize)
        super().__init__(lengths, dtype, [*lengths[:first], min(max(1, rows), lengths[first]), *lengths[first + 1 :]])
        self.space = (
            space_of(source, self.ndim).cut_along(self._new).followed(list(map(self._placed, range(self.ndim))))
        )
        if fill is None:
            self._marker = Marker(missing and spare_value(dtype, missing.nodata, finish is None), True, True)
        else:
            self._marker = Marker(dtypes.representable(fill, dtype, "fill"), dtype != "bool", False)
        self.nodata = missing and self._marker.declared
        self.runs_model = isinstance(self.inputs, Computed) and self.inputs.runs_model

    def _start_afresh(self) -> None:
        self._lock = threading.Lock()
        self._finisher: Finisher | None = None
        self._slab: tuple[list[range], np.ndarray] | None = None  # The box of the source that was read last.

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_lock": None, "_finisher": None, "_slab": None, "_backend": self._backend.name}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _backend=named(state["_backend"]))
        self._start_afresh()

    def _placed(self, at: int) -> ResultAxis:
        step = self._old[at] / self.shape[at] if at in self._new else 1.0
        is_placed = at in self._new or self.shape[at] == self._old[at]
        return ResultAxis(self.shape[at], at, *(((step - 1) / 2, step) if is_placed else ()))

    def _read(self, cells: list[range], into: np.ndarray) -> None:
        is_narrow = self._working != "float64"
        taps = [_Taps.of(cells[at], self._old[at], new, self._modes[at], is_narrow) for at, new in self._new.items()]
        others = [cells[at] for at in self._order[len(taps) :]]
        # `finish` needs all the source's channels, even if only some of its output channels are read.
        spans = [range(self._old[at]) for at in self._order[len(taps) :]] if self._finish else list(map(_span, others))
        chosen: Any = (..., *map(_within, others, [range(0)] * len(others) if self._finish else spans))
        across, into = [*(own.needed for own in taps[1:]), *spans], into.transpose(self._order)
        with self._lock, differentiable(False), blaming("resampled"), np.errstate(invalid="ignore"):
            for parts in _tiles(taps, math.prod(map(len, spans))):
                own = list(map(_Taps.part, taps, parts))
                old = self._rows([own[0].needed, *across])
                old = old[
                    (slice(None), *(_within(part.needed, has) for part, has in zip(own[1:], across, strict=False)))
                ]
                places = [cells[at][part] for at, part in zip(self._new, parts, strict=True)]
                into[parts] = self._tile(old, own, places)[chosen]

    def _rows(self, box: list[range]) -> np.ndarray:
        """A box of the source, with the resized axes first. Rows that the previous read still holds are reused."""
        rows, kept = box[0], []
        if self._slab is not None and self._slab[0][1:] == box[1:] and rows.start in (has := self._slab[0][0]):
            kept, rows = [self._slab[1][rows.start - has.start :]], range(has.stop, rows.stop)
        if rows:
            self._slab, rows = None, self._with_whole_chunk(rows, box[1:])
            cells = dict(zip(self._order, [rows, *box[1:]], strict=True))
            new = to_number(read_box(self.inputs, [cells[at] for at in sorted(cells)])).transpose(self._order)
            values = np.empty(
                (rows.stop - box[0].start, *new.shape[1:]), self._working if self._holes is None else new.dtype
            )
            self._slab = (
                [range(box[0].start, rows.stop), *box[1:]],
                np.concatenate([*kept, new], out=values, casting="unsafe"),
            )
        held, values = self._slab  # type: ignore[misc]
        return values[_within(box[0], held[0])]

    def _with_whole_chunk(self, rows: range, across: Sequence[range]) -> range:
        """Extend the rows to the end of a stored chunk, so that it is decoded once. A lazy result has its own cache."""
        if isinstance(self.inputs, Computed) or (edges := chunk_edges(self.inputs)) is None:
            return rows
        own, most = edges[self._order[0]], _SLAB_BYTES // (4 * max(1, math.prod(map(len, across))))
        return range(rows.start, max(rows.stop, min(int(own[bisect_left(own, rows.stop)]), rows.start + most)))

    def _tile(self, old: np.ndarray, taps: Sequence[_Taps], places: Sequence[range]) -> np.ndarray:
        """The final values of one tile. `old` is just the cells that its taps need."""
        if self._holes is None:
            return self._finished(_interpolated(old, taps), places).transpose(self._order)
        holes = holes_in(old, self._holes)
        values = _interpolated(np.where(holes, 0, old).astype(self._working), taps)
        if any(own.share is not None for own in taps):
            weights = _interpolated((~holes).astype(self._working), taps)
            values /= np.where(weights == 0, 1, weights)
        for axis, own in enumerate(taps):
            holes = holes.take(own.nearest - own.needed.start, axis)
        if self._finish is not None:
            holes = holes.any(tuple(range(len(taps), holes.ndim)), keepdims=True)
        values = self._finished(values, places).transpose(self._order).astype(self.dtype)
        return marked(values, holes, self._marker)

    def _finished(self, values: np.ndarray, places: Sequence[range]) -> np.ndarray:
        """Put the axes back in the source's order, and apply `finish`."""
        values = values.transpose(np.argsort(self._order))
        if self._finish is None:
            return values
        scores = Place(self._backend).put(values, ours=True)
        workspace = Workspace(scores, False)
        if self._finisher is None:
            self._finisher = Finisher(
                self._finish, self, workspace, self._new, MergeContext(key=0, count=1, gradients=False)
            )
        try:
            result = self._finisher(workspace.take(scores), partial(_in_words, places, list(self._new)))
        except (AttributeError, TypeError) as error:
            error.add_note(f"fe_slicing: `finish` got a {type(scores).__name__}. A lazy source always gives NumPy.")
            raise
        self._finisher.flush()
        return snapshot(result)

    def store(
        self,
        out: Any,
        *,
        memory: int | str = "2GB",
        overwrite: bool = False,
        resume: bool = False,
        job: str | None = None,
    ) -> Any:
        """Write it band by band, as `Sliced.store` does, which describes the arguments.

        Example:
            >>> fs.resampled(np.array([1, 2]), (4,), mode="nearest").store(np.zeros(4, int))
            array([1, 1, 2, 2])
        """
        axis = self._order[0]
        copying = Function(_unchanged, for_plain_calls([ConcatSlicer(self.chunks[axis], axis=axis)]))
        return store(copying, out, {0: self}, parse_memory(memory), None, bool(overwrite), bool(resume), job)


def _unchanged(piece: Any) -> Any:
    return piece


def _span(cells: range) -> range:
    return range(cells[0], cells[-1] + 1)


def _within(cells: range, has: range) -> slice:
    return slice(cells.start - has.start, cells[-1] + 1 - has.start, cells.step)


def _tiles(taps: Sequence[_Taps], channels: int) -> Iterator[tuple[slice, ...]]:
    """Split the new cells into tiles, in row-major order. Both a tile and the old cells that it reads are small."""
    steps, room = list[int](), _TILE_VALUES / max(1, channels)
    for own in reversed(taps):
        old_per_new = max(1, len(own.needed) / len(own.low))
        steps.insert(0, max(1, min(len(own.low), int(room / old_per_new))))
        room /= steps[0] * old_per_new
    parts = (
        [slice(at, at + step) for at in range(0, len(own.low), step)] for own, step in zip(taps, steps, strict=True)
    )
    return itertools.product(*parts)


def _interpolated(x: np.ndarray, taps: Sequence[_Taps]) -> np.ndarray:
    """Interpolate axis by axis. Axis 1 goes last, so that upsampling's largest step works on long contiguous runs."""
    for axis in (0, *range(len(taps) - 1, 0, -1)):
        x = taps[axis].applied(x, axis, taps[axis].needed.start)
    return x


def _in_words(places: Sequence[range], axes: Sequence[int], position: Sequence[int]) -> str:
    return f"at cell {[own[at] for own, at in zip(places, position, strict=True)]} of axes {axes}"


def _parsed(shape: Any, mode: Any, old: Sequence[int], dims: Any) -> tuple[dict[int, int], dict[int, str]]:
    """The new length and the mode of each resized axis, in the order of the axes."""
    if isinstance(shape, Mapping):
        if strangers := [name for name in shape if name not in (dims or ())]:
            raise SlicingError(
                f"shape names {strangers}, but the source has the dimensions {dims}. Give it by position."
            )
        shape = [shape.get(name, -1) for name in dims]
    entries = numbered(shape := sizes(shape, "shape"))
    if len(entries) > len(old) or (... not in shape and len(entries) != len(old)):
        raise SlicingError(
            f"the source has shape {tuple(old)}, but shape has {len(entries)} entries. Give one for each axis, with -1 "
            "for an axis that stays, or `...` for any number of those."
        )
    cut = [at for at, length in entries.items() if length != -1]
    if not cut or any(old[at] == 0 for at in cut):
        raise SlicingError(
            f"shape must resize at least one axis, and none that is empty. The source's is {tuple(old)}."
        )
    if math.prod(entries[at] for at in cut) > _MOST_CELLS:
        raise SlicingError(f"shape is above the limit of {_MOST_CELLS:,} cells.")

    def check(value: Any) -> str:
        return choice(value, "mode", ("linear", "nearest"))

    is_by_resized = is_many(mode) and len(mode) == len(cut)
    modes = (
        dict(zip(cut, map(check, mode), strict=True))
        if is_by_resized
        else per_axis(mode, "mode", shape, cut, check, None)
    )
    return {at % len(old): entries[at] for at in cut}, {at % len(old): modes[at] for at in cut}
