"""Finding the cells of an input that hold no data, whether a mask, metadata or a given value marks them."""

import math
from collections.abc import Sequence
from functools import reduce
from operator import or_
from typing import Any, NamedTuple

import numpy as np

from fe_slicing.backend import _dtypes as dtypes
from fe_slicing.backend._base import Tensor
from fe_slicing.backend._places import cells_of, chunks_of, dtype_when_read, shape_of
from fe_slicing.backend._registry import backend_of
from fe_slicing.errors import SlicingError
from fe_slicing.sources._chunks import chunk_edges, slices_lazily
from fe_slicing.sources._described import stored_nodata
from fe_slicing.sources._locations import is_from, pinned
from fe_slicing.wrappers import _nodata as declared
from fe_slicing.wrappers._registry import wrapper_of


class Missing(NamedTuple):
    """How one array marks its cells with no data.

    Attributes:
        values: The values that mean "no data".
        nodata: The nodata value for a result to declare, if the value suits that result; or None.
        is_masked: Whether what is read from the array has a mask.
        bands: The axis of a raster's bands (its channels), or None.
    """

    values: Sequence[Any] = ()
    nodata: Any = None
    is_masked: bool = False
    bands: int | None = None


def missing_in(x: Any, given: Any = None) -> tuple[Any, Missing | None]:
    """Returns the array, less any xarray nodata attributes, and how it marks cells with no data (or None).

    `given` is a further value that means "no data".
    """
    found, bands = None, None
    if is_from(x, "xarray", "DataArray"):
        bands = x.dims.index("band") if "band" in x.dims else None
        if values := declared.nodata_values(x):
            found = Missing(values, values[0], bands=bands)
            x = declared.without_nodata(x)
    elif is_from(x, "rasterio._io", "DatasetReaderBase"):
        raster, bands = wrapper_of(x).unwrap(x), 0  # type: ignore[union-attr]
        found = Missing((), raster.nodata, True, bands) if raster.is_masked else None
    elif isinstance(x._meta if is_from(x, "dask.array", "Array") else x, np.ma.MaskedArray):
        found = Missing(is_masked=True)
    elif (value := stored_nodata(x)) is not None:
        found = Missing([value], value)
    if given is None:
        return x, found
    return x, (found or Missing(bands=bands))._replace(values=[given, *(found.values if found else ())], nodata=given)


def holes_in(x: Tensor, values: Sequence[Any]) -> Tensor:
    """A mask of the cells that have one of `values`, in the framework of `x`.

    A value that the dtype cannot hold matches no cell.
    """
    backend = backend_of(x)
    dtype, tests = backend.dtype(x), []
    for value in values:
        try:
            own = dtypes.representable(value, dtype, "nodata")
        except SlicingError:
            continue
        tests.append(x != x if math.isnan(value) else x == backend.full((), own, dtype, backend.device(x)))
    return reduce(or_, tests) if tests else backend.full(shape_of(x), False, "bool", backend.device(x))


def by_value(array: Any, missing: Missing) -> tuple[Any, Sequence[Any]]:
    """Returns an array whose cells with no data can be found by value alone, and the values that mark them.

    A mask is turned into NaN. So is a nodata value that counts only where all of a pixel's bands have it.
    """
    dtype = np.dtype(array.dtype if missing.is_masked or missing.bands is not None else "float64")
    is_picture = missing.bands is not None and declared.is_picture_value(missing.nodata, dtype)
    if not missing.is_masked and not is_picture:
        return array, missing.values
    if dtype.kind not in "biufc":
        raise TypeError(f"a masked array of {dtype} cannot be cut. Pass x.filled(value), and the mask separately.")
    return NanCoded(pinned(array), missing.values, missing.bands if is_picture else None), [math.nan]


def own_dtype(array: Any) -> str:
    """The dtype that the model should get, for an array from `by_value`: the dtype before any conversion to NaN."""
    return array.source.dtype.name if isinstance(array, NanCoded) else dtype_when_read(array)


class NanCoded:
    """A lazy array of floats, with NaN wherever the source is masked or has one of `values`.

    If `bands` is an axis, a value counts only where all the bands that are read have it.
    """

    def __init__(self, source: Any, values: Sequence[Any], bands: int | None) -> None:
        self.source, self._values, self._bands, self.shape = source, values, bands, shape_of(source)
        is_wide = source.dtype.kind in "iu" and source.dtype.itemsize == 8
        self.dtype = np.dtype(np.longdouble) if is_wide else np.result_type(source.dtype, "float32")
        self.most_bytes_per_read = getattr(source, "most_bytes_per_read", None)
        edges = None if isinstance(source, np.ndarray) else chunk_edges(source)
        self.chunks = edges and tuple(tuple(np.diff(own).tolist()) for own in edges)

    def __getitem__(self, index: Any) -> np.ndarray:
        cells = cells_of(index, self.shape)
        box = (slice(own, own + 1) if isinstance(own, int) else slice(own.start, own.stop, own.step) for own in cells)
        part = self.source[tuple(box)]
        part = np.ma.asanyarray(part.compute() if slices_lazily(part) else part)
        holes = holes_in(part.data, self._values)
        if self._bands is not None:
            holes = holes.all(self._bands, keepdims=True)
        coded = part.data.astype(self.dtype)
        np.copyto(coded, np.nan, where=holes | part.mask)
        return coded[(*(0 if isinstance(own, int) else slice(None) for own in cells), ...)]


def refusing_holes(x: Any) -> Any:
    """Wrap a stored or lazy result of this library, so that reading a cell with its nodata value raises an error.

    This is for callers that cannot leave such cells out. An array with no such value is returned as it is.
    """
    return x if (value := stored_nodata(x)) is None else _Refusing(x, value)


class _Refusing:
    def __init__(self, source: Any, nodata: Any) -> None:
        self._source, self._nodata = source, nodata
        self.shape, self.dtype, self.ndim, self.chunks = source.shape, source.dtype, source.ndim, chunks_of(source)

    def __getitem__(self, index: Any) -> Any:
        if holes_in(np.asarray(part := self._source[index]), [self._nodata]).any():
            raise SlicingError(
                f"the input has cells with its nodata value, {self._nodata}, which the model would take for data. "
                "`sliced` leaves such cells out, if the array is an argument of its own under windows, tiles or "
                "chunks. Here, give them a value first; or to pass them as they are, use dask.array.from_array(x)."
            )
        return part

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self[...], dtype)

    def __len__(self) -> int:
        return self.shape[0]
