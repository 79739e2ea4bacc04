"""Cells with no data. The model gets `pad_val` for them, and they are marked again in the result.

Each piece brings its own holes along from the read, so that no input is read a second time.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fe_slicing import nest
from fe_slicing.backend import _dtypes as dtypes
from fe_slicing.backend._functions import to_number
from fe_slicing.backend._places import as_tensor, is_array, read, shape_of
from fe_slicing.backend._registry import backend_of, find, refuse_under_tracing
from fe_slicing.config._arguments import Key
from fe_slicing.errors import SlicingError, blaming
from fe_slicing.geometry._piece import Window
from fe_slicing.geometry._plan import Plan, Shape, has_foreign_cut, input_shape
from fe_slicing.geometry._reader import Data
from fe_slicing.slicer._keys import KeyedSlicer
from fe_slicing.slicer._options import ByKey
from fe_slicing.sources._locations import is_from
from fe_slicing.sources._missing import Missing, by_value, holes_in, missing_in, own_dtype
from fe_slicing.wrappers._registry import wrapper_of

MASKED, DECLARED, FILLED = "masked", "declared", "filled"  # How a result in memory shows its holes.
_GIVE_VALUES = "Give those cells values first, as with x.filled(value) or x.fillna(value)"


class Holes(NamedTuple):
    """A piece's real cells in the first key, and which of them have no data: as packed bits, or None for none."""

    window: Window
    bits: np.ndarray | None

    def unpacked(self) -> np.ndarray:
        shape = [part.stop - part.start for part in self.window]
        return np.unpackbits(self.bits, count=math.prod(shape)).view(bool).reshape(shape)  # type: ignore[arg-type]


class _Marked(NamedTuple):
    """One cut key: the values that mean no data, and the value and dtype that the model gets."""

    values: Sequence[Any]
    pad: Any
    dtype: str
    bands: int | None


def declarations_in(slicers: Sequence[KeyedSlicer], given: Data, named: ByKey) -> tuple[Data, dict[Key, Missing]]:
    """The data without its declarations of nodata, and those by key. `named` is the argument of `sliced`."""
    named.check_keys(key for slicer in slicers for key in slicer.cuts)
    found = {}
    for slicer in slicers:
        for key in (key for key in slicer.cuts if key in given):
            is_one = not nest.is_nest(given[key]) and (is_array(given[key]) or wrapper_of(given[key]) is not None)
            if named[key] is not None and not (is_one and slicer.cuts_by_plan):
                raise SlicingError(
                    f"nodata needs one array under a slicer with a plan, but {slicer.name} cuts key {key!r}, a "
                    f"{type(given[key]).__name__}. Pass each array as an argument of its own, or give nodata by key."
                )
            x, missing = missing_in(given[key], named[key]) if is_one and slicer.cuts_by_plan else (None, None)
            if missing is not None:
                given, found[key] = {**given, key: x}, missing
    return given, found


@dataclass(frozen=True)
class NoData:
    """What a job does about cells with no data.

    Attributes:
        kind: MASKED, DECLARED or FILLED.
        value: The input's own nodata value, or None; and `dtype`, the input's.
        reducer: The name of a slicer that would count those cells, if there is one.
    """

    keys: Mapping[Key, _Marked]
    kind: str
    value: Any
    dtype: str
    reducer: str | None

    @classmethod
    def of(
        cls, found: Mapping[Key, Missing], slicers: Sequence[KeyedSlicer], given: Data, data: Data
    ) -> tuple["NoData", Data]:
        """`data` is bare. It comes back with arrays whose values alone tell the holes."""
        refuse_under_tracing("nodata", dict(data))
        first = next(key for slicer in slicers for key in slicer.cuts if key in data)
        data, keys = dict(data), {}
        for key, missing in found.items():
            cutter = next(slicer for slicer in slicers if key in slicer.cuts)
            missing = missing if key == first else missing._replace(bands=None)  # Others may have been transposed.
            with blaming(f"{cutter.name}, key {key!r}"):
                data[key], values = by_value(data[key], missing)
                dtype, pads = own_dtype(data[key]), (level.declared.pad_for(key) for level in cutter.leading)
                pad = dtypes.representable(next((own for own in pads if own != 0), 0), dtype, "pad_val")
            keys[key] = _Marked(values, pad, dtype, missing.bands)
        is_numpy = getattr(find(data[first]), "name", "np") == "np"
        declares = any(own.bands is not None or missing_in(given[key])[1] is not None for key, own in found.items())
        kind = DECLARED if is_from(given[first], "xarray", "DataArray") else MASKED if is_numpy and declares else FILLED
        main = first if first in found else next(iter(found))
        reducer = next((slicer.name for slicer in slicers if slicer.declared.reduction or slicer.declared.stacks), None)
        return cls(keys, kind, found[main].nodata, keys[main].dtype, reducer), data

    def filled(self, data: Data) -> Data:
        """The pieces, or whole arrays, as the model is to get them."""
        return {key: self.filled_in(key, value) for key, value in data.items()}

    def filled_in(self, key: Key, x: Any) -> Any:
        if (own := self.keys.get(key)) is None:
            return x
        backend = backend_of(x := as_tensor(x))
        pad = backend.full((), own.pad, backend.dtype(x), backend.device(x))
        return backend.cast(backend.where(holes_in(x, own.values), pad, x), own.dtype)

    def holes(self, arrays: Data, plan: Plan, index: int, piece: Data) -> tuple[Holes, bool]:
        """A piece's holes, and whether it has nothing else. `arrays` are the whole ones that `plan` cuts."""
        place, whole = plan.piece(index), input_shape(plan)
        window = tuple(slice(part.start, part.stop) for part in place.window)
        holes = np.zeros([part.stop - part.start for part in window], bool)
        is_plain = all(part.step in (None, 1) for part in place.window) and not has_foreign_cut(plan)
        for key, own in self.keys.items():
            offset = _offset(shape_of(arrays[key]), whole, place.axes) if key in arrays and is_plain else None
            if offset is not None:
                found = _in_window(arrays[key], own.values, offset, window, place.axes, whole)
                holes |= found if own.bands is None else found.any(own.bands, keepdims=True)
            elif to_number(holes_in(as_tensor(piece[key]), own.values)).any():
                raise SlicingError(
                    f"Key {key!r} has cells with no data, and there is no telling where they lie in the result. Cut "
                    f"it with the first key, by one slicer with plain windows. Or: {_GIVE_VALUES}."
                )
        if not holes.any():
            return Holes(window, None), False
        if self.reducer is not None:
            raise SlicingError(
                f"The input has cells with no data, which {self.reducer} cannot leave out. Work on the merged result "
                f"instead. Or: {_GIVE_VALUES}."
            )
        return Holes(window, np.packbits(holes)), bool(holes.all())


def _offset(shape: Shape, whole: Shape, cut: Sequence[int]) -> int | None:
    """How far an array's axes are shifted against the first key's: they line up at the end, or else at the start."""
    for offset in (len(shape) - len(whole), 0):
        if all(0 <= at + offset < len(shape) and shape[at + offset] == whole[at] for at in cut):
            return offset
    return None


def _in_window(
    array: Any, values: Sequence[Any], offset: int, window: Window, cut: Sequence[int], whole: Shape
) -> np.ndarray:
    """The holes of one array, in a shape that broadcasts against the first key's window."""
    shape = shape_of(array)
    index = tuple(window[at - offset] if at - offset in cut else slice(None) for at in range(len(shape)))
    holes = to_number(holes_in(as_tensor(read(array, index)), values))
    others = [at for at, n in enumerate(shape) if not 0 <= at - offset < len(whole) or n != whole[at - offset]]
    holes = holes.any(tuple(others), keepdims=True)
    return holes.reshape([holes.shape[at + offset] if 0 <= at + offset < len(shape) else 1 for at in range(len(whole))])
