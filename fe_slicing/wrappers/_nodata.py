"""The cells that a DataArray declares to hold no data. They must not come back as ordinary values."""

import importlib
import math
import operator
from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import partial, reduce
from numbers import Real
from typing import Any

import numpy as np

from fe_slicing.errors import SlicingError
from fe_slicing.wrappers._base import ResultAxis
from fe_slicing.wrappers._labels import in_order_of

_NAMES = ("_FillValue", "missing_value", "fill_value", "nodata", "nodatavals")  # The attributes that rioxarray reads.
_SLAB_CELLS = 1 << 22


def nodata_values(x: Any) -> list[Any]:
    """The values that mean no data: the declared values first, and then NaN.

    NaN is included only for a raster that declares nodata. A `_FillValue` of NaN is not enough by itself, since xarray
    gives one to every float variable from a file.
    """
    values = [value for value in _declared(x.attrs, x) if not math.isnan(value)]
    has_nan = x.dtype.kind == "f" and bool(grid_mapping(x) and (values or _declares_nan(x)))
    return [*values, math.nan] if has_nan else values


def without_nodata(x: Any) -> Any:
    x = x.copy(deep=False)
    x.attrs = {name: value for name, value in x.attrs.items() if name not in _NAMES}
    return x


def is_picture_value(nodata: Any, dtype: np.dtype[Any]) -> bool:
    """Whether a valid pixel may well have `nodata` in one of its bands, as a blue pixel has 0 in its red band."""
    return nodata is not None and (nodata == 0 or dtype == np.uint8)


def grid_mapping(x: Any) -> Mapping[str, Any]:
    """The attributes that place a raster on a map. Any other DataArray has none."""
    return next((own.attrs for own in x.coords.values() if {"crs_wkt", "GeoTransform"} & own.attrs.keys()), {})


def guarded(x: Any) -> Any:
    """Raise if any cell of `x` has its nodata value. A lazy array is checked part by part, as it is read.

    Returns `x` without its nodata attributes, so that it is not checked a second time.
    """
    if not (values := [value for value in _declared(x.attrs, x) if not math.isnan(value)]):
        return x
    check = partial(_refuse_nodata, values)
    if x._in_memory:
        for part in _slabs(x):
            check(part)
    else:
        lazily = importlib.import_module("xarray.coding.variables").lazy_elemwise_func
        x = x.copy(deep=False, data=lazily(x.variable._data, check, x.dtype))
    return without_nodata(x)


def pass_on_nan(inputs: Sequence[Any], like: Any, result: Any, axes: Mapping[Hashable, ResultAxis]) -> None:
    """Set the result's nodata to the value that the result has where an input raster has NaN.

    Raises if that value is also an ordinary label. `axes` says where each of the result's dimensions lies in the input
    `like`.
    """
    if not any(map(grid_mapping, inputs)):
        return
    floats = [x for x in inputs if x.dtype.kind == "f" and x.size]
    if result.dtype.kind in "fc":
        if any(map(_declares_nan, floats)):
            result.attrs["nodata"] = math.nan
        return
    label, count = None, 0
    for values in _at_holes([in_order_of(x, like) for x in floats], result, axes):
        label, count = values[0] if label is None else label, count + len(values)
        if result.dtype.kind not in "iu" or (values != label).any():
            raise _ordinary_values(result)
    if label is not None:
        if not _is_set_apart(label.item(), count, result):
            raise _ordinary_values(result)
        result.attrs["nodata"] = label.item()


def _declares_nan(x: Any) -> bool:
    """A nodata value in the encoding counts, since xarray has turned those cells into NaN."""
    return bool(_declared(x.encoding, x)) or any(map(math.isnan, _declared(x.attrs, x)))


def _ordinary_values(result: Any) -> SlicingError:
    return SlicingError(
        f"the raster has cells with no data, as NaN, and a result of dtype {result.dtype} would give them ordinary "
        "values. Give `sliced` nodata=np.nan, or have the model return floats, with NaN there. If the model deals "
        "with those cells, give them a value first with fillna. Except for store, it may also give them an integer "
        "label of their own, such as 255. "
        "If it skips NaN in some bands, as np.nanmean does, pass x.drop_attrs(deep=False).drop_encoding()."
    )


def _at_holes(inputs: Sequence[Any], result: Any, axes: Mapping[Hashable, ResultAxis]) -> Iterator[np.ndarray]:
    """The result's values, part by part, at the holes: the cells for which an input has no data.

    An input may have bands that the result lacks. If that input declares NaN as nodata, a NaN in any band makes a hole.
    Otherwise all its bands must be NaN.
    """
    if not inputs or not result.size:
        return
    centres = {name: axis.centres for name, axis in axes.items() if axis.centres is not None}
    for part in _parts({name: len(own) for name, own in centres.items()}, max(x.size for x in (result, *inputs))):
        holes = []
        for x in inputs:
            nearest = {
                name: np.rint(own[part.get(name, slice(None))]).astype(int).clip(0, x.sizes[name] - 1)
                for name, own in centres.items()
                if name in x.dims
            }
            box = {name: slice(at.min(), at.max() + 1) for name, at in nearest.items()}
            is_nan = x.variable[box].compute().isnull()
            if is_nan.any():
                bands = [name for name in x.dims if name not in nearest]
                is_nan = is_nan.any(bands) if _declares_nan(x) else is_nan.all(bands)
                holes.append(is_nan[{name: at - at.min() for name, at in nearest.items()}])
        if holes and (is_hole := reduce(operator.or_, holes)).any():
            values = result.variable[part]
            yield values.values[is_hole.set_dims(dict(values.sizes)).transpose(*values.dims).values]


def _is_set_apart(label: int, holes: int, result: Any) -> bool:
    """Whether `label`, which all the holes have, means "no data" and nothing else. `holes` is their number.

    A label from 0 to 254 must appear only in the holes. A label such as 255 or -1 may appear elsewhere too, since a
    model may spread NaN to nearby cells. The exception is a result with only two values, which is taken for a mask.
    """
    count, others = 0, set()
    for part in _slabs(result):
        rest = part[part != label]
        count += part.size - rest.size
        others |= {rest.min(), rest.max()} if rest.size else set()
    if 0 <= label < 255:
        return count == holes and bool(others)
    return count == holes or len(others) > 1


def _declared(attrs: Any, x: Any) -> list[Any]:
    if x.dtype.kind not in "iuf":
        return []
    values = (value for name in _NAMES if name in attrs for value in np.ravel(attrs[name]).tolist())
    return list(dict.fromkeys(value for value in values if isinstance(value, Real)))


def _parts(sizes: Mapping[Hashable, int], cells: int) -> Iterator[dict[Hashable, slice]]:
    """Slices along the longest dimension that split an array of `cells` cells into parts of about `_SLAB_CELLS`."""
    if not sizes:
        yield {}
        return
    name = max(sizes, key=sizes.__getitem__)
    step = max(1, _SLAB_CELLS * sizes[name] // cells)
    for start in range(0, sizes[name], step):
        yield {name: slice(start, start + step)}


def _slabs(x: Any) -> Iterator[np.ndarray]:
    if x.size:
        yield from (x.variable[part].values for part in _parts(x.sizes, x.size))


def _refuse_nodata(values: list[Any], cells: Any) -> Any:
    for value in values:
        with np.errstate(over="ignore"):  # The value may be beyond the range of float32.
            is_found = (np.asarray(cells) == value).any()
        if is_found:
            raise SlicingError(
                f"the input has cells with its nodata value, {value}, which the model would take for data. `sliced` "
                f"leaves such cells out. Here, give them a value first, as with x.where(x != {value}, 0). If the model "
                "deals with that value itself, remove it from the input's attrs, as with x.drop_attrs(deep=False)."
            )
    return cells
