"""The cells that a DataArray declares to hold no data. They must not come back as ordinary values."""

import importlib
import math
from functools import partial
from numbers import Real
from typing import Any

import numpy as np

from fe_slicing.errors import SlicingError

_NAMES = ("_FillValue", "missing_value", "fill_value", "nodata", "nodatavals")  # Those that rioxarray reads.
_SLAB_CELLS = 1 << 22


def guarded(x: Any) -> Any:
    """`x`, unless it has cells with its nodata value. A lazy array is checked part by part, as it is read.

    What comes back declares no such value, so that it is not checked a second time.
    """
    if not (values := [value for value in _declared(x.attrs, x) if not math.isnan(value)]):
        return x
    check = partial(_refuse_nodata, values)
    if x._in_memory:
        for part in _slabs(x):
            check(part)
        x = x.copy(deep=False)
    else:
        lazily = importlib.import_module("xarray.coding.variables").lazy_elemwise_func
        x = x.copy(deep=False, data=lazily(x.variable._data, check, x.dtype))
    x.attrs = {name: value for name, value in x.attrs.items() if name not in _NAMES}
    return x


def pass_on_nan(like: Any, result: Any) -> None:
    """Declare NaN as the result's nodata if it is the raster's; or refuse a result that cannot hold its NaN."""
    is_raster = any("crs_wkt" in own.attrs or "GeoTransform" in own.attrs for own in like.coords.values())
    is_decoded = like.dtype.kind == "f" and _declared(like.encoding, like)  # xarray has made those cells NaN.
    if not is_raster or not (is_decoded or any(map(math.isnan, _declared(like.attrs, like)))):
        return
    if result.dtype.kind in "fc":
        result.attrs["nodata"] = math.nan
    elif any(np.isnan(part).any() for part in _slabs(like)):
        raise SlicingError(
            f"the raster has cells with no data, as NaN, and a result of dtype {result.dtype} would give them ordinary "
            "values. Have the model return floats, with NaN there. If the model deals with those cells, give them a "
            "value first with fillna."
        )


def _declared(attrs: Any, x: Any) -> list[Any]:
    if x.dtype.kind not in "iuf":
        return []
    values = (value for name in _NAMES if name in attrs for value in np.ravel(attrs[name]).tolist())
    return list({value for value in values if isinstance(value, Real)})


def _slabs(x: Any) -> Any:
    """The array's values, a few million at a time."""
    if not x.size or not x.ndim:
        return
    name = max(x.dims, key=x.sizes.get)
    step = max(1, _SLAB_CELLS * x.sizes[name] // x.size)
    for start in range(0, x.sizes[name], step):
        yield x.variable[{name: slice(start, start + step)}].values


def _refuse_nodata(values: list[Any], cells: Any) -> Any:
    for value in values:
        with np.errstate(over="ignore"):  # The value may be beyond the range of float32.
            is_found = (np.asarray(cells) == value).any()
        if is_found:
            raise SlicingError(
                f"the input has cells with its nodata value, {value}, which the model would take for data. Make them "
                f"NaN, with x.where(x != {value}) or by opening the file with masked=True. If the model deals with "
                "that value itself, remove it from the input's attrs, as with x.drop_attrs(deep=False)."
            )
    return cells
